import statistics

import pytest

from servedby.audit.schedule import LONGEST_PAUSE, Schedule, Trigger, backoff

NOW = 1_800_000_000.0
HOUR = 3600


def after_scheduled_round(pause=0):
    return Schedule().after(Schedule().turn(HOUR, NOW), NOW + 30, pause)


def test_a_new_target_is_due_at_once():
    assert Schedule().due_at(HOUR, NOW) <= NOW


def test_gaps_vary_around_the_interval():
    gaps = [after_scheduled_round().due_at(HOUR, NOW + 30) - NOW for _ in range(2000)]

    assert 0.85 * HOUR <= min(gaps) < 0.9 * HOUR < 1.1 * HOUR < max(gaps) <= 1.15 * HOUR
    assert statistics.mean(gaps) == pytest.approx(HOUR, rel=0.02)


def test_a_confirmation_runs_at_once_and_leaves_the_schedule_where_it_was():
    schedule = after_scheduled_round()
    asking = schedule.asking(Trigger.CONFIRMATION, NOW + 30)
    turn = asking.turn(HOUR, NOW + 31)
    done = asking.after(turn, NOW + 60, 0)

    assert (asking.due_at(HOUR, NOW + 31), turn.trigger) == (NOW + 31, Trigger.CONFIRMATION)
    assert done.due_at(HOUR, NOW + 60) == schedule.due_at(HOUR, NOW + 60)


def test_a_request_made_during_a_round_outlasts_it():
    asking = Schedule().asking(Trigger.CLAIM, NOW + 10)

    assert asking.after(Schedule().turn(HOUR, NOW), NOW + 30, 0).request == asking.request


def test_only_an_operator_overrides_a_pause():
    paused = after_scheduled_round(pause=600)

    assert paused.asking(Trigger.CLAIM, NOW + 40).due_at(HOUR, NOW + 40) == NOW + 630
    assert paused.asking(Trigger.OPERATOR, NOW + 40).due_at(HOUR, NOW + 40) == NOW + 40


def test_a_clock_set_back_costs_one_early_round_not_a_long_silence():
    then = NOW - 365 * 24 * HOUR
    schedule = after_scheduled_round().asking(Trigger.CONFIRMATION, NOW)
    assert schedule.due_at(HOUR, then) == then

    done = schedule.after(schedule.turn(HOUR, then), then + 30, 0)
    assert then + 0.8 * HOUR < done.due_at(HOUR, then + 30) < then + 1.2 * HOUR


def test_repeated_failure_doubles_the_pause_up_to_a_limit():
    assert [backoff(60, failures, None) for failures in range(8)] == [0, 0, 120, 240, 480, 960, 960, 960]
    assert backoff(HOUR, 5000, None) == LONGEST_PAUSE


def test_retry_after_is_honoured_within_reason():
    assert (backoff(1, 0, 90), backoff(1, 0, 1e12)) == (90, LONGEST_PAUSE)
