"""Are more tokens billed than the text can account for?

A count is odd if it is above what any tokenizer could make of the text, or well above the median for earlier
texts of the same kind and size. The second test assumes that such texts take about as many tokens a byte.
"""

import statistics
from collections.abc import Iterator

from msgspec import Struct

from servedby.detectors.base import Accepted, Answer, Context, Detector, Finding, Observation, Topic
from servedby.detectors.traffic.shares import OddShare, OddShares, groups_of
from servedby.detectors.window import Billed, Labels, Measured, Window

TOLERATED = 0.25

# A rise by a third must show. A change of workload alone moves the ratio by less than a tenth.
RISE = 1.22
# The provider's own additions are known only roughly, so a count that is all additions must double.
RISE_OF_ADDITIONS = 0.8

FEWEST_USUAL = 8
MOST_USUAL = 24  # After these, the past stays as it is, so that a slow rise shows too.
MOST_KINDS = 32

# A probe takes 130 to 220 tokens. Above this, the vendor or the relay puts a prompt of its own before every
# request. The detectors of the probes' input judge that, and it is allowed for here.
LONGEST_BARE_PROBE = 700

# A Chat Completions reply may bill for reasoning that it neither shows nor counts. That varies widely from
# one reply to the next, while padding multiplies each by the same factor.
STEADY_RATIOS = 5
STEADY_SPREAD = 1.3


class BillMemory(Struct, frozen=True, omit_defaults=True):
    input: dict[str, OddShare] = {}
    output: dict[str, OddShare] = {}
    # Ratios of tokens to their bound, by kind. The latest used is last.
    usual: dict[str, tuple[float, ...]] = {}
    unexplained: tuple[float, ...] = ()  # The latest ratios of replies that do not declare their reasoning.
    own_prompt: int = 0


def step(memory: BillMemory, seen: Observation, context: Context) -> Finding[BillMemory]:
    bills = _Bills(memory, context)
    if isinstance(seen, Window):
        for labels, measured in seen.samples():
            bills.note(labels, measured)
    elif isinstance(seen, Answer) and seen.input_tokens and not context.policy.adds_input:
        bills.own_prompt = seen.input_tokens if seen.input_tokens > LONGEST_BARE_PROBE else 0
    elif isinstance(seen, Accepted):
        bills.accept()

    found = dict(bills.findings())
    alert = context.alert(" ".join(found.values()), after=" and ".join(found)) if found else None
    return Finding(bills.memory(), alert)


class _Bills:
    """A working copy of the memory."""

    def __init__(self, memory: BillMemory, context: Context) -> None:
        self.own_prompt = memory.own_prompt
        self._input = OddShares(memory.input, context.at, TOLERATED)
        self._output = OddShares(memory.output, context.at, TOLERATED)
        self._usual = dict(memory.usual)
        self._unexplained = memory.unexplained

    def memory(self) -> BillMemory:
        return BillMemory(
            self._input.shares, self._output.shares, self._usual, self._unexplained, self.own_prompt
        )

    def accept(self) -> None:
        if any(self.findings()):
            self._usual.clear()
        self._input.accept()
        self._output.accept()

    def findings(self) -> Iterator[tuple[str, str]]:
        for side, shares in (("input", self._input), ("output", self._output)):
            if found := shares.finding():
                share, requests = found
                yield (
                    side,
                    f"{requests} were billed more {side} than their text accounts for: {share.example}.",
                )

    def note(self, labels: Labels, measured: Measured) -> None:
        groups = groups_of(labels, measured)
        if billed := measured.input:
            kind = f"input {labels.shape.api} {labels.has_tools:d}"
            self._count(self._input, groups, billed, self._excess(kind, billed, self.own_prompt))

        if billed := measured.output:
            excess = self._excess("output", billed, 0)
            if measured.reasoning is None:
                ratio = billed.tokens / (billed.most + billed.extra)
                self._unexplained = (*self._unexplained, round(ratio, 3))[-STEADY_RATIOS:]
                excess = excess if _is_steady(self._unexplained) else None
            self._count(self._output, groups, billed, excess)

    def _count(self, shares: OddShares, groups: tuple[str, ...], billed: Billed, excess: str | None) -> None:
        # A short text hides in what the provider may add. Many such must not outweigh the others.
        if billed.most > billed.extra:
            groups = (*groups, "requests with enough text to tell")
        if excess:
            shares.note_odd(groups, example=excess)
        else:
            shares.note_ordinary(groups)

    def _excess(self, kind: str, billed: Billed, own_prompt: int) -> str | None:
        """In words, if there is any. A count without one joins the past."""
        additions = billed.extra + own_prompt
        bound = billed.most + additions
        if billed.tokens > bound:
            return f"the latest {billed.tokens:,} tokens, where no tokenizer makes more than about {bound:,}"

        # Each step of size is a factor of four.
        share = additions / bound
        text = billed.kind if billed.most > additions else ""
        key = f"{kind} {bound.bit_length() // 2} {round(4 * share)} {text}"
        usual = self._usual[key] = self._usual.pop(key, ())
        if len(self._usual) > MOST_KINDS:
            del self._usual[next(iter(self._usual))]

        if len(usual) >= FEWEST_USUAL:
            expected = statistics.median(usual) * bound
            if billed.tokens > max(expected * (RISE + RISE_OF_ADDITIONS * share**2), max(usual) * bound):
                return f"the latest {billed.tokens:,} tokens, where such text used to take {expected:,.0f}"
        if len(usual) < MOST_USUAL:
            self._usual[key] = (*usual, round(billed.tokens / bound, 3))
        return None


def _is_steady(ratios: tuple[float, ...]) -> bool:
    """One of them may stray."""
    if len(ratios) < STEADY_RATIOS:
        return False
    low = sorted(ratios)
    return low[-2] <= STEADY_SPREAD * low[0] or low[-1] <= STEADY_SPREAD * low[1]


DETECTOR = Detector(
    kind="padded_bill",
    version=1,
    topic=Topic.TRAFFIC,
    memory=BillMemory,
    step=step,
    advice=(
        "Count one request's tokens with the vendor's tokenizer, and ask the provider about the difference. "
        "A hidden prompt, a new tokenizer or a move to another language can cause it too."
    ),
    follows_model=True,
)
