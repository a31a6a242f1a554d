"""What probing costs, whether a round may be sent, and each round's share of the false alarms."""

from collections.abc import Mapping
from typing import Self

import msgspec

from servedby.audit.schedule import Trigger
from servedby.config.schema import PROBES_PER_ROUND, Budget, Config, Target
from servedby.store.spending import DaySpend, Spend

DAY = 86_400

# Bounds the looks at a target's data even where its budget is generous, and so its false alarms.
EXTRA_ROUNDS_A_DAY = 24

# Rounds that an upstream's claims set off may use this much of the leftover. Confirmations keep the rest.
CLAIM_SHARE = 0.5

NEWEST_PROBE_WEIGHT = 0.2

# An estimate that no budget fits would stop the very probes that correct it. Real probes stay far below this.
LARGEST_ESTIMATE_TOKENS = 100_000


class ProbeSize(msgspec.Struct, frozen=True):
    """A running mean of one target's probes. It starts at the size of a prompt and a list, unreasoned."""

    input_tokens: float = 250
    output_tokens: float = 1250
    measured: int = 0

    def including(self, input_tokens: int, output_tokens: int) -> Self:
        input_tokens = min(input_tokens, LARGEST_ESTIMATE_TOKENS)
        output_tokens = min(output_tokens, LARGEST_ESTIMATE_TOKENS)
        weight = max(NEWEST_PROBE_WEIGHT, 1 / (self.measured + 1))
        return type(self)(
            self.input_tokens + weight * (input_tokens - self.input_tokens),
            self.output_tokens + weight * (output_tokens - self.output_tokens),
            self.measured + 1,
        )


def probe_cost(target: Target, input_tokens: float, output_tokens: float) -> Spend:
    money = target.price.of(input_tokens, output_tokens) if target.price else 0
    return Spend(1, round(input_tokens + output_tokens), money)


def expected_cost(target: Target, size: ProbeSize) -> Spend:
    return probe_cost(target, size.input_tokens, size.output_tokens)


def scheduled_per_day(target: Target, size: ProbeSize) -> Spend:
    return expected_cost(target, size) * (PROBES_PER_ROUND * DAY / target.interval)


def exceeded_cap(budget: Budget, spend: Spend) -> str | None:
    """The name of a cap that this much spending in a day would break."""
    for name, cap, amount in (
        ("probes_per_day", budget.probes_per_day, spend.probes),
        ("tokens_per_day", budget.tokens_per_day, spend.tokens),
        ("cost_per_day", budget.cost_per_day, spend.cost),
    ):
        if cap is not None and round(amount, 9) > cap:
            return name
    return None


class Account(msgspec.Struct, frozen=True):
    """One budget, with what was spent under it and what the schedule needs of it."""

    owner: str
    budget: Budget
    spent: DaySpend
    scheduled: Spend

    def refusal(self, amount: Spend, trigger: Trigger) -> str | None:
        if cap := exceeded_cap(self.budget, self.spent.total + amount):
            return f"{self.owner} {cap} is spent"
        if trigger in (Trigger.SCHEDULE, Trigger.OPERATOR):
            return None

        extra = (self.spent.extra + amount) * (1 / _share(trigger))
        if cap := exceeded_cap(self.budget, self.scheduled + extra):
            return f"the schedule needs the rest of {self.owner} {cap}"
        return None


def refusal(
    config: Config,
    target: Target,
    amount: Spend,
    trigger: Trigger,
    spent: Mapping[str, DaySpend],
    sizes: Mapping[str, ProbeSize],
) -> str | None:
    """Why ``amount`` may not be spent on this target now, or None if it may."""

    def scheduled(each: Target) -> Spend:
        return scheduled_per_day(each, sizes.get(each.name, ProbeSize()))

    own = spent.get(target.name, DaySpend())
    extra_rounds = (own.extra + amount).probes / PROBES_PER_ROUND
    is_automatic = trigger not in (Trigger.SCHEDULE, Trigger.OPERATOR)
    if is_automatic and extra_rounds > EXTRA_ROUNDS_A_DAY * _share(trigger):
        return "the day's extra rounds are used up"

    if reason := Account("the target's", target.budget, own, scheduled(target)).refusal(amount, trigger):
        return reason
    if not config.budget.is_set:
        return None

    everyone = sum(spent.values(), DaySpend()), sum(map(scheduled, config.targets), Spend())
    return Account("the shared", config.budget, *everyone).refusal(amount, trigger)


def false_alarm_rate(config: Config, target: Target) -> float:
    """The chance of a false page that one round may take: an equal share a target, spread over its rounds."""
    caps = (target.budget.probes_per_day, config.budget.probes_per_day)
    rounds_a_day = min(
        [DAY / target.interval + EXTRA_ROUNDS_A_DAY, *(cap / PROBES_PER_ROUND for cap in caps if cap)]
    )
    return min(config.false_alarms_per_year / len(config.targets) / (365 * rounds_a_day), 0.05)


def _share(trigger: Trigger) -> float:
    return CLAIM_SHARE if trigger is Trigger.CLAIM else 1
