import random
import statistics

import pytest

from servedby.audit.schedule import LONGEST_PAUSE, NextRun, Schedule, Trigger

NOW = 1_800_000_000.0
HOUR = 3600
RNG = random.Random(0)


def after_scheduled_round():
    return Schedule().after(Trigger.SCHEDULE, NOW, NOW + 30, RNG)


def test_a_new_target_is_due_at_once():
    assert Schedule().next_turn(HOUR, NOW).at <= NOW


def test_gaps_vary_around_the_interval():
    gaps = [after_scheduled_round().next_turn(HOUR, NOW + 30).at - NOW for _ in range(2000)]

    assert 0.85 * HOUR <= min(gaps) < 0.9 * HOUR < 1.1 * HOUR < max(gaps) <= 1.15 * HOUR
    assert statistics.mean(gaps) == pytest.approx(HOUR, rel=0.02)


def test_a_confirmation_runs_at_once_and_leaves_the_schedule_where_it_was():
    schedule, confirmation = after_scheduled_round(), NextRun(Trigger.CONFIRMATION, NOW + 30)
    asking = schedule.asking(confirmation)
    done = asking.after(Trigger.CONFIRMATION, NOW + 31, NOW + 60, RNG)

    assert asking.next_turn(HOUR, NOW + 31) == confirmation
    assert done.next_turn(HOUR, NOW + 60) == schedule.next_turn(HOUR, NOW + 60)


def test_the_more_urgent_request_stands():
    operator, learning = NextRun(Trigger.OPERATOR, NOW), NextRun(Trigger.LEARNING, NOW)

    assert Schedule().asking(operator).asking(learning).request == operator
    assert Schedule().asking(learning).asking(operator).request == operator


def test_a_request_made_during_a_round_outlasts_it():
    asking = Schedule().asking(NextRun(Trigger.TRAFFIC, NOW + 10))

    assert asking.after(Trigger.SCHEDULE, NOW, NOW + 30, RNG).request == asking.request


def test_a_round_that_needs_the_reference_waits_for_it():
    asking = after_scheduled_round().asking(NextRun(Trigger.CONFIRMATION, NOW + 30, awaits_reference=True))

    assert asking.next_turn(HOUR, NOW + 40, reference_is_behind=True).at > NOW + HOUR
    assert asking.next_turn(HOUR, NOW + 40).at <= NOW + 40


def test_a_new_target_waits_only_a_minute_for_its_reference():
    assert Schedule(anchor=NOW).next_turn(6 * HOUR, NOW, reference_is_behind=True).at == NOW + 60


def test_only_an_operator_overrides_a_pause():
    paused = after_scheduled_round().told_to_wait(600)

    assert paused.asking(NextRun(Trigger.CONFIRMATION, NOW + 40)).next_turn(HOUR, NOW + 40).at == NOW + 630
    assert paused.asking(NextRun(Trigger.OPERATOR, NOW + 40)).next_turn(HOUR, NOW + 40).at == NOW + 40
    assert paused.told_to_wait(1e12).pause == LONGEST_PAUSE


def test_a_clock_set_back_costs_one_early_round_not_a_long_silence():
    then = NOW - 365 * 24 * HOUR
    schedule = after_scheduled_round().asking(NextRun(Trigger.CONFIRMATION, NOW))
    assert schedule.next_turn(HOUR, then) == NextRun(Trigger.SCHEDULE, then)

    done = schedule.after(Trigger.SCHEDULE, then, then + 30, RNG)
    assert then + 0.8 * HOUR < done.next_turn(HOUR, then + 30).at < then + 1.2 * HOUR


def test_failures_are_retried_within_minutes_and_then_ever_more_rarely():
    def minutes(rounds, has_answered):
        failed = after_scheduled_round().failed(HOUR, rounds, has_answered=has_answered)
        return (failed.next_turn(HOUR, NOW + 30).at - NOW - 30) / 60

    assert [minutes(rounds, True) for rounds in (1, 2, 3, 7, 5000)] == [1, 2, 4, 64, 240]
    assert [minutes(rounds, False) for rounds in (1, 2, 3, 7, 5000)] == [1, 2, 4, 15, 15]
