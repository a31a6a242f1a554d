"""Does one kind of request keep showing a sign that the other requests, meanwhile, do not?

The signs are a lost cache and, where our count is exact, a count that is off. A fault of the whole endpoint
shows in every kind alike, so only the contrast is a finding here.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from servedby.conversations.counts import Billed
from servedby.detectors.alert import Proof
from servedby.detectors.traffic.cases import ROWS_KEPT, Row
from servedby.detectors.traffic.shares import STALE_SECONDS, SUB_AGENTS, TOOL_RESULTS
from servedby.detectors.window import Labels, Sample
from servedby.fingerprint.statistics import cusum

# In a CUSUM for each side, a request that fits the contrast adds one, and any other takes this off. So four
# in five must fit. Signs that fall at random, at any rate, then seldom reach both scores.
MISFIT_COST = 4
SCORE_TO_RAISE = 16
OTHERS_TO_RAISE = 6

# A relay's limit lies somewhere between two of these, so requests just below each are left out.
SIZES = (2_000, 4_000, 8_000, 16_000, 32_000, 64_000, 128_000, 256_000)

WIDEST_EXACT = 0.09  # Of a count's bounds, as a share of it. An honest count lies near their middle.

LOST_CACHE, MISCOUNT = "lose the cache", "are counted by another tokenizer"
COLUMNS = ("Request", "Kind", "Of", "Billed", "Expected")


class KindContrast(Struct, frozen=True, omit_defaults=True):
    score: float = 0.0
    others: float = 0.0  # The score of the other requests, since the first sign.
    odd_at: float = 0.0
    rows: tuple[Row, ...] = ()
    raised: bool = False
    accepted: bool = False

    @property
    def kinds(self) -> set[str]:
        return {str(row[1]) for row in self.rows}


Contrasts = dict[str, KindContrast]  # By a sentence that says what contrasts. The widest group is first.


def fresh(contrasts: Contrasts, at: float) -> Contrasts:
    return {name: each for name, each in contrasts.items() if at - each.odd_at < STALE_SECONDS}


def note(contrasts: Contrasts, labels: Labels, sample: Sample, at: float) -> None:
    for sign, odd in _signs(sample):
        if not (odd or contrasts):
            continue
        for group, is_inside in _sides(labels, sample):
            name = f"{group} {sign}"
            contrast = contrasts.get(name, KindContrast())
            if is_inside:
                score = cusum(contrast.score, 1 if odd else -MISFIT_COST, SCORE_TO_RAISE)
                contrast = replace(contrast, score=score)
                if odd:
                    rows = (*contrast.rows, (sample.request_id, str(labels.kind), *odd))[-ROWS_KEPT:]
                    contrast = replace(contrast, odd_at=at, rows=rows)
            else:
                others = cusum(contrast.others, -MISFIT_COST if odd else 1, SCORE_TO_RAISE)
                contrast = replace(contrast, others=others)

            is_proved = contrast.score >= SCORE_TO_RAISE and contrast.others >= OTHERS_TO_RAISE
            if contrast.score:
                contrasts[name] = replace(
                    contrast, raised=is_proved or (contrast.raised and contrast.others > 0)
                )
            else:
                contrasts.pop(name, None)


def finding(contrasts: Contrasts) -> tuple[str, Proof, set[str]] | None:
    """A summary, its proof, and the kinds of request in it."""
    for name, each in contrasts.items():
        if each.raised and not each.accepted:
            summary = f"{name.capitalize()}, and other requests do not. Something else seems to serve them."
            return summary, Proof(COLUMNS, each.rows), each.kinds
    return None


def accept(contrasts: Contrasts) -> Contrasts:
    if finding(contrasts) is None:
        return contrasts
    return {name: replace(each, accepted=True) for name, each in contrasts.items()}


def _signs(sample: Sample) -> Iterator[tuple[str, Row]]:
    """Each sign that this exchange could have shown, with the counts if it did."""
    counts, usage = sample.counts, sample.usage
    if counts.prefix and usage.cached_tokens is not None:
        row = ("cache read", usage.cached_tokens, counts.prefix.tokens)
        yield LOST_CACHE, row if counts.prefix.is_missed(usage) else ()

    # A step over the border has jumped for `jumps` to judge, and one between hosts by their templates.
    step = counts.step
    is_plain = step and not step.border and abs(step.added.excess) < step.added.text / 2
    sides = (("input", counts.input), ("added", step.added if step and is_plain else None))
    exact = [(name, each) for name, each in (*sides, ("output", counts.output)) if each and _is_exact(each)]
    if exact and not any(each.is_cut for _, each in exact):
        rows = [(name, each.tokens, each.text) for name, each in exact if each.excess]
        yield MISCOUNT, rows[0] if rows else ()


def _is_exact(billed: Billed) -> bool:
    """Whether another tokenizer would show."""
    return billed.width < WIDEST_EXACT * billed.text


def _sides(labels: Labels, sample: Sample) -> Iterator[tuple[str, bool]]:
    yield TOOL_RESULTS, labels.kind.ends_in_tool_result
    yield SUB_AGENTS, labels.kind.is_sub_agent
    tokens = sample.usage.input_tokens or 0
    for size in SIZES:
        if not size / 2 <= tokens < size:
            yield f"requests of over {size:,} tokens", tokens >= size
