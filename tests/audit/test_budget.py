import pytest

from servedby.audit import budget
from servedby.audit.schedule import Trigger
from servedby.config.loading import complete
from servedby.config.schema import Budget, Config, Price, Target, TargetBudget, Upstream
from servedby.config.values import Duration, HttpUrl
from servedby.store.spending import DaySpend, Spend

PROBE = Spend(1, 1500, 0.01)


def configure(count=1, shared=None, **fields):
    targets = tuple(Target(name=f"t{n}", model="m", **fields) for n in range(count))
    upstreams = {"main": Upstream(url=HttpUrl("https://api.example.com"))}
    return complete(Config(upstreams=upstreams, targets=targets, budget=shared or Budget()))


def allowed(config, trigger, others=None):
    spent = DaySpend()
    for count in range(1000):
        if budget.refusal(config, config.targets[0], PROBE, trigger, {"t0": spent, **(others or {})}, {}):
            return count
        spent += DaySpend(PROBE, Spend() if trigger is Trigger.SCHEDULE else PROBE)
    return None


@pytest.mark.parametrize(
    ("caps", "probes"),
    [({}, 120), ({"probes_per_day": 11}, 11), ({"tokens_per_day": 10_000}, 6), ({"cost_per_day": 0.15}, 15)],
)
def test_the_schedule_runs_until_the_first_cap(caps, probes):
    config = configure(budget=TargetBudget(**caps), price=Price(input=1, output=1))

    assert allowed(config, Trigger.SCHEDULE) == probes


@pytest.mark.parametrize(("cached_input", "money"), [(None, 3.0), (0.5, 1.8)])
def test_cached_input_has_its_own_price_if_one_is_given(cached_input, money):
    [target] = configure(price=Price(input=2, output=10, cached_input=cached_input)).targets

    assert budget.probe_cost(target, 1e6, 1e5, 8e5).cost == pytest.approx(money)


def test_the_shared_budget_counts_every_targets_spending():
    config = configure(2, shared=Budget(probes_per_day=30))

    assert allowed(config, Trigger.SCHEDULE, {"t1": DaySpend(PROBE * 18)}) == 12


def test_targets_with_absurd_bills_share_one_cap_and_leave_the_others_alone():
    config, bill = configure(3, shared=Budget(tokens_per_day=300_000)), Spend(3, 180_000)
    absurd = DaySpend(bill, bill, excess=bill - PROBE * 3, extra_excess=bill - PROBE * 3)

    def refusal(trigger, *names):
        return budget.refusal(config, config.targets[0], PROBE, trigger, dict.fromkeys(names, absurd), {})

    assert refusal(Trigger.SCHEDULE, "t0") is None
    assert refusal(Trigger.SCHEDULE, "t0", "t1") == "the shared tokens_per_day is spent"
    assert refusal(Trigger.LEARNING, "t1", "t2") is None


@pytest.mark.parametrize(("tokens", "usual", "urgent"), [(150_000, 4, 6), (165_000, 3, 5), (100, 24, 28)])
def test_only_a_run_that_settles_a_doubt_takes_what_is_kept_for_one(tokens, usual, urgent):
    config, run = configure(), Spend(1, tokens)

    def fits(count, is_urgent):
        spent = {"t0": DaySpend(run * count, run * count, count)}
        return not budget.refusal(
            config, config.targets[0], run, Trigger.INTERVAL, spent, {}, 28, is_urgent=is_urgent
        )

    assert [sum(fits(count, each) for count in range(40)) for each in (False, True)] == [usual, urgent]


def test_confirming_comes_before_the_schedule():
    config = configure(interval=Duration.parse("2h"), budget=TargetBudget(probes_per_day=12))

    assert (allowed(config, Trigger.CONFIRMATION), allowed(config, Trigger.LEARNING)) == (12, 0)


@pytest.mark.parametrize("trigger", [Trigger.LEARNING, Trigger.TRAFFIC, Trigger.RETRY])
def test_rounds_that_can_wait_leave_room_for_the_schedule_and_for_confirmations(trigger):
    assert 0 < allowed(configure(), trigger) < allowed(configure(), Trigger.CONFIRMATION)
    assert allowed(configure(2, shared=Budget(probes_per_day=54)), trigger) == 4


def test_a_schedule_that_exceeds_its_budget_still_leaves_room_to_learn():
    assert allowed(configure(interval=Duration.parse("10m")), Trigger.LEARNING) == 30


def test_extra_probes_are_bounded_with_no_budget_at_all():
    config = configure(budget=TargetBudget(probes_per_day=None, tokens_per_day=None))

    assert allowed(config, Trigger.CONFIRMATION) == budget.EXTRA_PROBES_A_DAY


@pytest.mark.parametrize(("count", "interval"), [(1, "1h"), (20, "1h"), (1, "1s"), (1, "12h")])
def test_all_the_answers_that_targets_can_get_share_the_years_false_alarms(count, interval):
    config = configure(count, interval=Duration.parse(interval))
    scheduled = 86_400 / config.targets[0].interval
    most_a_day = min(scheduled + allowed(config, Trigger.CONFIRMATION), allowed(config, Trigger.SCHEDULE))

    rate = budget.false_alarm_rate(config, config.targets[0])
    assert rate * most_a_day * 365 * count == pytest.approx(config.false_alarms_per_year)


def test_an_absurd_report_of_usage_does_not_move_the_estimate():
    assert budget.ProbeSize().including(400_000_000, 400_000_000) == budget.ProbeSize()
