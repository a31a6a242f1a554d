"""What probes cost, whether they may be sent, and each answer's share of the false alarms."""

from collections.abc import Iterable, Mapping
from typing import Self

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from servedby.audit.schedule import Trigger
from servedby.config.schema import Budget, Config, Target
from servedby.store import spending
from servedby.store.spending import DaySpend, Spend
from servedby.store.statements import serialise
from servedby.units import DAY

# The most that may be sent beyond the schedule. Each answer is a chance of a false alarm, so these limits
# hold even where the budget is generous.
EXTRA_PROBES_A_DAY = 72
EXTRA_RUNS_A_DAY = 24  # For all the jobs that are not rounds, together.
RUNS_FOR_A_DOUBT = 4  # Of those. So many follow-ups are enough to prove most swaps.

# Rounds that can wait may use this share of the extra probes, and of the budget that the schedule leaves. The
# rest is kept for confirming a doubt.
SPARE_SHARE = 2 / 3
_CANNOT_WAIT = (Trigger.CONFIRMATION, Trigger.CONFIGURATION)

# If the schedule alone exceeds the budget, it pauses every day anyway. Rounds that can wait then get this
# share.
OVERDRAWN_SHARE = 1 / 4

# What a cached token counts for, unless the target's price says. Most providers charge this share.
CACHED_WEIGHT = 0.1

# This is several times what any model spends on a probe. In a shared budget, a larger bill counts only
# against the targets that have had one, so that one upstream can't stop the auditing of all.
LARGEST_PLAUSIBLE_TOKENS = 50_000

NEWEST_PROBE_WEIGHT = 0.2
HIGHEST_FALSE_ALARM_RATE = 0.05


class ProbeSize(msgspec.Struct, frozen=True):
    """A running mean of one target's probes. It starts at the size of a probe with no reasoning."""

    input_tokens: float = 250
    output_tokens: float = 1250
    measured: int = 0

    def including(self, input_tokens: int, output_tokens: int) -> Self:
        """An implausible size is left out, or the estimate would stop the probes that could correct it."""
        if input_tokens + output_tokens > LARGEST_PLAUSIBLE_TOKENS:
            return self

        weight = max(NEWEST_PROBE_WEIGHT, 1 / (self.measured + 1))
        return type(self)(
            self.input_tokens + weight * (input_tokens - self.input_tokens),
            self.output_tokens + weight * (output_tokens - self.output_tokens),
            self.measured + 1,
        )


def probe_cost(
    target: Target,
    input_tokens: float,
    output_tokens: float,
    cached_tokens: float = 0,
    written_tokens: float = 0,
) -> Spend:
    """Cached tokens are a part of the input. The budget counts them by what they cost beside the rest."""
    price, weight = target.price, CACHED_WEIGHT
    if price and price.input and price.cached_input is not None:
        weight = price.cached_input / price.input

    tokens = input_tokens + output_tokens - (1 - weight) * min(cached_tokens, input_tokens)
    money = price.of(input_tokens, output_tokens, cached_tokens, written_tokens) if price else 0
    return Spend(1, round(tokens), money)


def expected_cost(target: Target, size: ProbeSize) -> Spend:
    return probe_cost(target, size.input_tokens, size.output_tokens)


def scheduled_per_day(target: Target, size: ProbeSize) -> Spend:
    return expected_cost(target, size) * (DAY / target.interval)


def extra_probes_a_day(target: Target) -> float:
    return max(EXTRA_PROBES_A_DAY, DAY / target.interval)


def false_alarm_rate(config: Config, target: Target) -> float:
    """The chance of a false page that one answer may take.

    Each target gets an equal share, spread over the most answers that it can get. So the bound holds
    however many of them a doubt asks for.
    """
    return rate_a_look(config, target, DAY / target.interval + extra_probes_a_day(target))


def rate_a_look(config: Config, target: Target, looks_a_day: float) -> float:
    most = min([looks_a_day, *filter(None, (target.budget.probes_per_day, config.budget.probes_per_day))])
    return min(config.false_alarms_per_year / len(config.targets) / (365 * most), HIGHEST_FALSE_ALARM_RATE)


def by_unit(budget: Budget, spend: Spend) -> list[tuple[str, float | None, float]]:
    """Each unit's name, its cap for a day, and the amount that is spent in it."""
    return [
        ("probes", budget.probes_per_day, spend.probes),
        ("tokens", budget.tokens_per_day, spend.tokens),
        ("cost", budget.cost_per_day, spend.cost),
    ]


def exceeded_cap(budget: Budget, spend: Spend) -> str | None:
    """The name of a cap that this much spending in a day would break."""
    for unit, cap, amount in by_unit(budget, spend):
        if cap is not None and round(amount, 9) > cap:
            return f"{unit}_per_day"
    return None


def refusal(
    config: Config,
    target: Target,
    amount: Spend,
    trigger: Trigger,
    spent: Mapping[str, DaySpend],
    sizes: Mapping[str, ProbeSize],
    runs_a_day: float = 0,
    *,
    is_urgent: bool = False,
) -> str | None:
    """Why ``amount`` may not be spent on this target now, or None if it may.

    ``runs_a_day`` is the most that the jobs which are not rounds may send. A run that ``is_urgent``
    settles a doubt, so it may take what is kept for that, apart from one confirming round.
    """
    own = spent.get(target.name, DaySpend())
    is_automatic = trigger not in (Trigger.SCHEDULE, Trigger.OPERATOR)
    can_wait = is_automatic and trigger not in _CANNOT_WAIT
    if trigger is Trigger.INTERVAL:
        sent, most = own.long_probes, runs_a_day - (0 if is_urgent else RUNS_FOR_A_DOUBT)
    else:
        sent = own.extra.probes - own.long_probes
        most = extra_probes_a_day(target) * (SPARE_SHARE if can_wait else 1)
    if is_automatic and sent + amount.probes > most:
        return "the day's extra probes are used up"

    sharing = config.targets if config.budget.is_set else ()
    shared = sum(spent.values(), DaySpend())
    for owner, budget, day, targets in (
        ("the target's", target.budget, own, (target,)),
        ("the shared", config.budget, shared if own.excess.tokens else shared.plausible(), sharing),
    ):
        if cap := exceeded_cap(budget, day.total + amount):
            return f"{owner} {cap} is spent"

        needs = (scheduled_per_day(each, sizes.get(each.name, ProbeSize())) for each in targets)
        extra = day.extra + amount
        if is_urgent:
            size = sizes.get(target.name, ProbeSize())
            extra = (extra + expected_cost(target, size) * Trigger.CONFIRMATION.probes) * SPARE_SHARE
        if can_wait and (cap := cap_without_room(budget, sum(needs, Spend()), extra)):
            return f"the schedule needs the rest of {owner} {cap}"
    return None


def cap_without_room(budget: Budget, schedule: Spend, extra: Spend) -> str | None:
    """The name of a cap in which a day's schedule leaves too little for probes that can wait."""
    if exceeded_cap(budget, schedule):
        return exceeded_cap(budget, extra * (1 / OVERDRAWN_SHARE))
    return exceeded_cap(budget, schedule + extra * (1 / SPARE_SHARE))


class Reservation(msgspec.Struct, frozen=True):
    """Probes are charged an estimate before they are sent, and the difference once their usage is known."""

    config: Config
    target: Target
    trigger: Trigger
    at: float  # On the steady clock.
    sizes: Mapping[str, ProbeSize]  # Those of this target, and of all that share a budget with it.
    runs_a_day: float = 0  # These two are as for ``refusal``.
    is_urgent: bool = False
    input_tokens: int = 0  # What each probe sends beyond a number list's prompt.
    cached_tokens: int = 0  # The part of that which should be read from a cache.
    probes: int = 0  # How many have been charged.

    @property
    def estimate(self) -> Spend:
        """The cost of one probe."""
        size = self.sizes[self.target.name]
        input_tokens = size.input_tokens + self.input_tokens
        return probe_cost(self.target, input_tokens, size.output_tokens, self.cached_tokens)

    def room(self, connection: Connection, most: int) -> tuple[int, str | None]:
        """How many of ``most`` probes the budgets allow, and if none, why not."""
        serialise(connection, "budget")
        sharing = None if self.config.budget.is_set else self.sizes
        spent = spending.last_day(connection, self.at, sharing)

        reason = None
        for probes in range(most, 0, -1):
            amount = self.estimate * probes
            reason = refusal(
                self.config,
                self.target,
                amount,
                self.trigger,
                spent,
                self.sizes,
                self.runs_a_day,
                is_urgent=self.is_urgent,
            )
            if reason is None:
                return probes, None
        return 0, reason

    def charge(self, connection: Connection, most: int) -> Self | str:
        """Charge as many of ``most`` probes as fit, or say why none does."""
        probes, reason = self.room(connection, most)
        if reason is not None:
            return reason
        self._add(connection, self.estimate * probes)
        return replace(self, probes=probes)

    def settle(self, connection: Connection, bills: Iterable[tuple[int, ...]]) -> Spend:
        """Replace the estimate by each probe's tokens, as ``probe_cost`` takes them. Returns their cost."""
        costs = [probe_cost(self.target, *each) for each in bills]
        largest = LARGEST_PLAUSIBLE_TOKENS + 2 * (self.estimate.tokens + self.cached_tokens)
        excess = sum((cost - self.estimate for cost in costs if cost.tokens > largest), Spend())

        actual = sum(costs, Spend())
        self._add(connection, actual - self.estimate * self.probes, excess)
        return actual

    def _add(self, connection: Connection, amount: Spend, excess: Spend | None = None) -> None:
        is_extra = self.trigger is not Trigger.SCHEDULE
        spending.charge(
            connection,
            self.target.name,
            self.at,
            amount,
            extra=is_extra,
            long=self.trigger is Trigger.INTERVAL,
            excess=excess,
        )
