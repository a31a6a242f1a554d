import pytest

from servedby.audit import budget
from servedby.audit.forecast import forecast
from servedby.audit.schedule import Trigger
from servedby.config.loading import complete
from servedby.config.schema import Budget, Config, Price, Target, TargetBudget, Upstream
from servedby.config.values import Duration, HttpUrl
from servedby.store.spending import DaySpend, Spend

ROUND = Spend(3, 4500, 0.03)


def configure(count=1, shared=None, **fields):
    targets = tuple(Target(name=f"t{n}", model="m", **fields) for n in range(count))
    upstreams = {"main": Upstream(url=HttpUrl("https://api.example.com"))}
    return complete(Config(upstreams=upstreams, targets=targets, budget=shared or Budget()))


def rounds_allowed(config, trigger, others=None):
    spent = DaySpend()
    for count in range(1000):
        if budget.refusal(config, config.targets[0], ROUND, trigger, {"t0": spent, **(others or {})}, {}):
            return count
        spent += DaySpend(ROUND, Spend() if trigger is Trigger.SCHEDULE else ROUND)
    return None


@pytest.mark.parametrize(
    ("caps", "rounds"),
    [({}, 40), ({"probes_per_day": 11}, 3), ({"tokens_per_day": 10_000}, 2), ({"cost_per_day": 0.15}, 5)],
)
def test_the_schedule_runs_until_the_first_cap(caps, rounds):
    config = configure(budget=TargetBudget(**caps), price=Price(input=1, output=1))

    assert rounds_allowed(config, Trigger.SCHEDULE) == rounds


def test_the_shared_budget_counts_every_targets_spending():
    config = configure(2, shared=Budget(probes_per_day=30))

    assert rounds_allowed(config, Trigger.SCHEDULE, {"t1": DaySpend(ROUND * 6)}) == 4


def test_extra_rounds_spend_only_what_the_schedule_leaves_over():
    assert rounds_allowed(configure(), Trigger.CONFIRMATION) == 40 - 24
    assert rounds_allowed(configure(interval=Duration.parse("30m")), Trigger.CONFIRMATION) == 0
    assert rounds_allowed(configure(2, shared=Budget(probes_per_day=150)), Trigger.CONFIRMATION) == 50 - 48


def test_an_upstreams_claims_leave_room_for_confirmations():
    assert rounds_allowed(configure(), Trigger.CLAIM) == 8


def test_extra_rounds_are_bounded_with_no_budget_at_all():
    config = configure(budget=TargetBudget(probes_per_day=None, tokens_per_day=None))

    assert rounds_allowed(config, Trigger.CONFIRMATION) == budget.EXTRA_ROUNDS_A_DAY


@pytest.mark.parametrize(
    ("count", "interval", "rounds_a_day"), [(1, "1h", 40), (20, "1h", 40), (1, "1s", 40), (1, "12h", 26)]
)
def test_false_alarms_are_shared_between_targets_and_the_rounds_that_they_can_run(
    count, interval, rounds_a_day
):
    config = configure(count, interval=Duration.parse(interval))

    assert budget.false_alarm_rate(config, config.targets[0]) == pytest.approx(
        1 / (count * 365 * rounds_a_day)
    )


def test_the_forecast_gives_a_months_tokens_and_money():
    expected = forecast(configure(price=Price(input=2, output=10)))

    assert (
        "2,160 probes and 1.9 to 13.3 million tokens, which is 15.12 to 128.52 in money" in expected.summary
    )
    assert expected.warnings == ()


def test_the_forecast_warns_of_a_schedule_that_exceeds_its_cap_and_counts_only_up_to_it():
    expected = forecast(configure(interval=Duration.parse("5m")))

    assert "3,600 probes" in expected.summary
    assert "exceeds probes_per_day for target t0" in expected.warnings[0]
