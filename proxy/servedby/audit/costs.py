"""What a probe is likely to cost, and a cost in words. It avoids the jobs, which are slow to import."""

from collections.abc import Sequence
from statistics import fmean

from msgspec.structs import replace

from servedby.audit.budget import ProbeSize, expected_cost
from servedby.bank.bank import BankIndex, sets_reasoning
from servedby.config.schema import Target
from servedby.store.spending import Spend
from servedby.units import BYTES_A_TOKEN

# Commercial models answer a probe in between about these sizes. The upper one is mostly reasoning.
TERSE_PROBE = ProbeSize(output_tokens=650)
REASONED_PROBE = ProbeSize(output_tokens=5900)

Sizes = tuple[ProbeSize, ProbeSize]  # The least and the most that a target's probe is likely to take.


def describe(ends: Sequence[Spend], currency: str | None = None) -> str:
    """Put a range of costs into words. If a budget caps them, either end may hold the larger figure."""
    probes = _span([end.probes for end in ends], 0)
    text = f"{probes} probe{'s' * (probes != '1')} and {_tokens([end.tokens for end in ends])}"
    if any(costs := [end.cost for end in ends]):
        amount = _span(costs, 0 if min(costs) >= 10 else 2)  # An estimate is not exact to the cent.
        text += f", which is {amount} {currency}" if currency else f", which is {amount} at the given prices"
    return text


def probe_costs(target: Target, bank: BankIndex | None) -> list[Spend]:
    """The least and the most that a probe is likely to cost. They are equal if the bank has counts."""
    return [expected_cost(target, size) for size in probe_sizes(target, bank, None)[0]]


def probe_sizes(target: Target, bank: BankIndex | None, measured: ProbeSize | None) -> tuple[Sizes, str]:
    """The least and the largest likely size, and a phrase that says where they come from."""
    if measured and measured.measured:
        return (measured, measured), "going by its own latest probes"

    entry = bank.entries.get(bank.expectation(target).model or "") if bank else None
    rows = [row for each in (entry.counts if entry else ()) for row in each.input_tokens.values()]
    input_tokens = fmean(count for row in rows for count in row) if rows else TERSE_PROBE.input_tokens
    if target.system_prompt_file and target.system_prompt_file.exists():
        input_tokens += target.system_prompt_file.stat().st_size / BYTES_A_TOKEN

    effort = bank.probe_effort(target) if bank else None
    counts = entry.counts_at(effort) if entry and not sets_reasoning(target) else None
    if counts and counts.output_tokens:
        size = ProbeSize(input_tokens, fmean(counts.output_tokens))
        return (size, size), f"going by the bank's answers at {effort or 'the default'} effort"

    least, most = (replace(each, input_tokens=input_tokens) for each in (TERSE_PROBE, REASONED_PROBE))
    return (least, most), "since neither the bank nor an earlier run shows how long it reasons"


def _tokens(amounts: Sequence[float]) -> str:
    if max(amounts) < 100_000:  # This would read as 0.0 million.
        return f"{_span([round(amount, -2) for amount in amounts], 0)} tokens"
    return f"{_span([amount / 1e6 for amount in amounts], 1)} million tokens"


def _span(amounts: Sequence[float], decimals: int) -> str:
    return " to ".join(dict.fromkeys(f"{amount:,.{decimals}f}" for amount in sorted(amounts)))
