"""What the schedule is going to cost, said before any of it is spent."""

import msgspec

from servedby.audit.budget import ProbeSize, exceeded_cap, scheduled_per_day
from servedby.config.schema import Budget, Config
from servedby.store.spending import Spend

DAYS_A_MONTH = 30

# Commercial models answer a probe in between about these sizes; the upper one is mostly reasoning.
TERSE_PROBE = ProbeSize(output_tokens=650)
REASONED_PROBE = ProbeSize(output_tokens=5900)


class Forecast(msgspec.Struct, frozen=True):
    summary: str
    warnings: tuple[str, ...]


def forecast(config: Config) -> Forecast:
    if not config.targets:
        return Forecast("No targets: traffic is forwarded, and nothing is probed or spent.", ())

    least, most = _per_month(config, TERSE_PROBE), _per_month(config, REASONED_PROBE)
    summary = (
        f"Expected monthly cost: {least.probes:,.0f} probes and "
        f"{least.tokens / 1e6:,.1f} to {most.tokens / 1e6:,.1f} million tokens"
    )
    if most.cost:
        priced = "" if all(target.price for target in config.targets) else " for the targets that have prices"
        summary += f", which is {least.cost:,.2f} to {most.cost:,.2f} in money{priced}"

    needs = {target.name: scheduled_per_day(target, ProbeSize()) for target in config.targets}
    accounts = [
        *((f"target {target.name}", target.budget, needs[target.name]) for target in config.targets),
        ("all targets together", config.budget, sum(needs.values(), Spend())),
    ]
    warnings = [
        f"The schedule alone exceeds {cap} for {owner}, so probing will stop for part of each day. "
        "Lengthen the interval or raise the budget."
        for owner, budget, need in accounts
        if (cap := exceeded_cap(budget, need))
    ]
    return Forecast(summary + ", depending on how long the models reason.", tuple(warnings))


def _per_month(config: Config, size: ProbeSize) -> Spend:
    days = (_capped(scheduled_per_day(target, size), target.budget) for target in config.targets)
    return _capped(sum(days, Spend()), config.budget) * DAYS_A_MONTH


def _capped(need: Spend, budget: Budget) -> Spend:
    limits = zip(
        (budget.probes_per_day, budget.tokens_per_day, budget.cost_per_day),
        (need.probes, need.tokens, need.cost),
        strict=True,
    )
    return need * min([1, *(cap / amount for cap, amount in limits if cap and amount)])
