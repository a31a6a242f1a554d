"""What the schedule is going to cost, said before any of it is spent."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

import msgspec

from servedby.audit.budget import DAY, ProbeSize, cap_without_room, exceeded_cap
from servedby.bank.bank import BankIndex
from servedby.bank.catalogue import BankEntry
from servedby.config.schema import Budget, Config, Target
from servedby.dialects.model_names import ModelName
from servedby.store.spending import Spend

DAYS_A_MONTH = 30

# An honest model's answer now and then does not fit, and more probes follow until the doubt is settled.
PROBES_AN_INTERVAL = 1.1

# Commercial models answer a probe in between about these sizes; the upper one is mostly reasoning.
TERSE_PROBE = ProbeSize(output_tokens=650)
REASONED_PROBE = ProbeSize(output_tokens=5900)

BYTES_A_TOKEN = 4  # Of prose, such as a system prompt.

# From the cheapest. None is the provider's default, which is most often medium.
_EFFORTS = ("none", "minimal", "low", None, "medium", "high", "xhigh", "max")


class Forecast(msgspec.Struct, frozen=True):
    summary: str
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # What the summary includes, and how to spend less.


def forecast(config: Config, bank: BankIndex | None = None) -> Forecast:
    if not config.targets:
        return Forecast("No targets: traffic is forwarded, and nothing is probed or spent.")

    days = [_per_day(target, bank) for target in config.targets]
    month = [_capped(sum(end, Spend()), config.budget) * DAYS_A_MONTH for end in zip(*days, strict=True)]
    summary = f"Expected monthly cost: {describe(month)}"
    if month[0].cost and not all(target.price for target in config.targets):
        summary += " for the targets that have prices"

    notes = [note for target in config.targets for note in _notes(target, bank)]
    if any(len(set(probe_costs(target, bank))) > 1 for target in config.targets):
        summary += ", depending on how long the models reason"
    return Forecast(f"{summary}.", tuple(_warnings(config, bank)), tuple(notes))


def describe(ends: Sequence[Spend]) -> str:
    """Under a cap, either end of a range may hold the larger figure."""
    probes = _span([end.probes for end in ends], 0)
    text = f"{probes} probe{'s' * (probes != '1')} and {_tokens([end.tokens for end in ends])}"
    if any(end.cost for end in ends):
        text += f", which is {_span([end.cost for end in ends], 2)} in money"
    return text


def probe_costs(target: Target, bank: BankIndex | None) -> list[Spend]:
    """The least and the most that a probe is likely to cost. They are equal if the bank has counts."""
    entry = _entry(target, bank)
    inputs = (
        [count for each in entry.counts for row in each.input_tokens.values() for count in row]
        if entry
        else []
    )
    input_tokens = fmean(inputs) if inputs else TERSE_PROBE.input_tokens
    if target.system_prompt_file and target.system_prompt_file.exists():
        input_tokens += target.system_prompt_file.stat().st_size / BYTES_A_TOKEN

    # A suffix such as `-thinking` sets an effort that we can't name.
    counts = (
        entry.counts_at(target.reasoning_effort) if entry and not ModelName.parse(target.model).mode else None
    )
    if counts and counts.output_tokens:
        return [_cost(target, input_tokens, fmean(counts.output_tokens))] * 2
    return [_cost(target, input_tokens, size.output_tokens) for size in (TERSE_PROBE, REASONED_PROBE)]


def _per_day(target: Target, bank: BankIndex | None) -> list[Spend]:
    """The least and the most, within the target's budget. The most has follow-ups of the longest requests."""
    days = []
    for is_most, probe in enumerate(probe_costs(target, bank)):
        day = probe * (PROBES_AN_INTERVAL * DAY / target.interval)
        if follow_up := target.follow_up:
            day += (probe + _input(target, is_most * follow_up.max_input_tokens)) * (DAY / follow_up.interval)
        if check := target.context_check:
            day += (probe + _input(target, check.tokens)) * (DAY / check.interval)
        days.append(_capped(day, target.budget))
    return days


def _notes(target: Target, bank: BankIndex | None) -> Iterator[str]:
    if follow_up := target.follow_up:
        a_day = min(DAY / follow_up.interval, target.budget.probes_per_day or math.inf)
        count, size = DAYS_A_MONTH * a_day, follow_up.max_input_tokens
        yield f"{target.name}: this includes {count:,.0f} follow-ups of up to {size:,} tokens."
    if check := target.context_check:
        count = DAYS_A_MONTH * DAY / check.interval
        yield f"{target.name}: this includes {count:,.0f} context checks of {check.tokens:,} tokens."

    entry, own = _entry(target, bank), target.reasoning_effort
    if not (entry and entry.efforts) or not {entry.efforts[0], own} <= set(_EFFORTS):
        return
    if _EFFORTS.index(effort := entry.efforts[0]) >= _EFFORTS.index(own):
        return

    now, then = (
        _per_day(target, bank),
        _per_day(msgspec.structs.replace(target, reasoning_effort=effort), bank),
    )
    most_probes = min(now[0].probes, then[0].probes)  # A cap may let the cheaper probes run more often.
    saving = (now[1] - then[1] * min(1, most_probes / then[1].probes)) * DAYS_A_MONTH
    if saving.tokens > 0:
        change = f"`reasoning_effort: {effort}`" if effort else "no `reasoning_effort`"
        amount = "about" if len(set(probe_costs(target, bank))) == 1 else "up to"
        money = f", or {saving.cost:,.2f} in money" if saving.cost else ""
        yield (
            f"{target.name}: the bank's answers were collected with {change}. Probing so would save "
            f"{amount} {_tokens([saving.tokens])} a month{money}."
        )


def _warnings(config: Config, bank: BankIndex | None) -> Iterator[str]:
    needs = {target.name: probe_costs(target, bank)[0] * (DAY / target.interval) for target in config.targets}
    for owner, budget, need in (
        *((f"target {target.name}", target.budget, needs[target.name]) for target in config.targets),
        ("all targets together", config.budget, sum(needs.values(), Spend())),
    ):
        if cap := exceeded_cap(budget, need):
            yield (
                f"The schedule alone exceeds {cap} for {owner}, so probing will stop for part of each day. "
                "Lengthen the interval or raise the budget."
            )

    for target in config.targets:
        if check := target.context_check:
            size, budgets = _input(target, check.tokens), (target.budget, config.budget)
            caps = (cap_without_room(each, needs[target.name], size) for each in budgets)
            if cap := next(filter(None, caps), None):
                yield f"The context check of {target.name} does not fit in {cap}. Shorten it or raise that."


def _entry(target: Target, bank: BankIndex | None) -> BankEntry | None:
    return bank.entries.get(bank.expectation(target).model or "") if bank else None


def _cost(target: Target, input_tokens: float, output_tokens: float) -> Spend:
    money = target.price.of(input_tokens, output_tokens) if target.price else 0
    return Spend(1, input_tokens + output_tokens, money)


def _input(target: Target, tokens: float) -> Spend:
    """What a longer prompt adds to a probe."""
    return _cost(target, tokens, 0) - Spend(probes=1)


def _capped(need: Spend, budget: Budget) -> Spend:
    limits = zip(
        (budget.probes_per_day, budget.tokens_per_day, budget.cost_per_day),
        (need.probes, need.tokens, need.cost),
        strict=True,
    )
    return need * min([1, *(cap / amount for cap, amount in limits if cap and amount)])


def _tokens(amounts: Sequence[float]) -> str:
    if max(amounts) < 100_000:  # Which would read as 0.0 million.
        return f"{_span([round(amount, -2) for amount in amounts], 0)} tokens"
    return f"{_span([amount / 1e6 for amount in amounts], 1)} million tokens"


def _span(amounts: Sequence[float], decimals: int) -> str:
    return " to ".join(dict.fromkeys(f"{amount:,.{decimals}f}" for amount in sorted(amounts)))
