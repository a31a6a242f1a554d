"""Are more tokens billed than the text can account for?

Where the tokenizer is public, our count is exact. Where it is closed, a count is held to the most that its
family is known to take, and to the target's own past. Reasoning is held to the size of its sealed copy.
Each cause has a case of its own, so that accepting one does not hide the next.
"""

from enum import StrEnum

from msgspec import Struct

from servedby.conversations.bounds import UNBOUNDED_TOKENS
from servedby.conversations.counts import Billed, Counts, Parts
from servedby.conversations.families import family_of
from servedby.detectors.alert import Proof
from servedby.detectors.base import Accepted, Answer, Context, Detector, Disputed, Finding, Observation, Topic
from servedby.detectors.traffic.cases import Case, OpenCase, sum_of
from servedby.detectors.traffic.rates import Rates
from servedby.detectors.traffic.shares import groups_of, suspicion_in
from servedby.detectors.window import Labels, Sample, Window

TOLERATED = 0.25
# A short text hides in what a host may add to it, and many such must not outweigh the others.
LONG_ENOUGH = "requests with enough text to tell"
TEXT_TO_FRAMING = 5
MOSTLY_FRAMING = 3  # A step with this many times as much framing as text is not judged at all.

# A rise by a quarter must show. From one piece of work to the next, the ratio moves by about a tenth.
RISE = 1.16
LEAST_PADDING = 1.25  # A count in which this much would not show is left out.
SHORTEST_TEXT = 40  # A shorter text can be off by as much for one odd word, or another tool's framing.
SETTLED = 0.04  # The past is known once it tells a count to within this share.

USUAL_PROBE = 150  # In tokens.
LONGEST_PROBE = 450  # With any tokenizer.
SHORTEST_HIDDEN_PROMPT = 50
HIDDEN_SLACK = 0.1  # How much the excess varies where one hidden prompt is its cause.

# A reply in Chat Completions may bill for reasoning that it neither shows nor counts. That varies widely from
# one reply to the next, while padding multiplies each by the same factor.
STEADY_RATIOS = 5
STEADY_SPREAD = 1.3
SHORTEST_REASONING = 20  # A thought of a few tokens is about the same every time.

COST_SLACK = 1.02  # A stated cost is rounded, and so are the prices that people copy.
DOLLARS = ("USD", "$", "US$")  # Replies state their cost in these.

COLUMNS = ("Request", "Of", "Billed", "At most")
ABOVE_BOUND = "the latest {billed} tokens, where its text takes at most {most}"


class Cause(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    ADDED = "added input"
    INPUT_ROSE = "input rose"
    OUTPUT_ROSE = "output rose"
    REASONING_ROSE = "reasoning rose"
    TWICE = "input counted twice"
    HIDDEN = "hidden prompt"
    REASONING = "reasoning"
    COST = "cost"


_SENTENCES = {
    Cause.INPUT: "were billed more input than their text accounts for",
    Cause.OUTPUT: "were billed more output than their text accounts for",
    Cause.ADDED: "were billed more input than was added to their conversation",
    Cause.INPUT_ROSE: "were billed more input than such text usually takes",
    Cause.OUTPUT_ROSE: "were billed more output than such text usually takes",
    Cause.REASONING_ROSE: "were billed more output with reasoning than such text usually takes",
    Cause.TWICE: "had their cached input counted twice",
    Cause.HIDDEN: "were billed for hidden input, such as a hidden prompt",
    Cause.REASONING: "were billed more reasoning than its sealed copy can hold",
    Cause.COST: "stated a higher cost than the target's `price` gives",
}

# These are finer tests for the same causes. Honest counts fail them more often: a step of a conversation does
# whenever it goes to a host whose template is longer. So most requests must fail.
_FINER = {
    Cause.ADDED: Cause.INPUT,
    Cause.INPUT_ROSE: Cause.INPUT,
    Cause.OUTPUT_ROSE: Cause.OUTPUT,
    Cause.REASONING_ROSE: Cause.REASONING,
}
TOLERATED_IF_FINER = 0.6
_ROSE = {Cause.INPUT: (Cause.INPUT_ROSE,), Cause.OUTPUT: (Cause.OUTPUT_ROSE, Cause.REASONING_ROSE)}
_NO_PAST = Rates()


class BillMemory(Struct, frozen=True, omit_defaults=True):
    cases: dict[Cause, Case] = {}
    pasts: dict[Cause, Rates] = {}  # Of the input and of the output.
    unexplained: tuple[float, ...] = ()  # The latest ratios of replies that may hide their reasoning.

    own_prompt: int = 0  # The tokens before every probe of a model in the bank. `input_tokens` judges those.
    hidden: int = 0  # The size of any other hidden prompt.
    last_excess: tuple[int, int] = (0, 0)  # The latest input that was too high: its bound, and its excess.


def step(memory: BillMemory, seen: Observation, context: Context) -> Finding[BillMemory]:
    bills = _Bills(memory, context)
    if isinstance(seen, Window):
        for labels, sample in seen.samples():
            bills.note(labels, sample)
    elif isinstance(seen, Answer) and seen.input_tokens and not context.policy.adds_input:
        bills.note_probe(seen.input_tokens)
    elif isinstance(seen, Accepted):
        bills.accept()

    found = bills.findings()
    if not found:
        memory = bills.memory()
        return Finding(memory, suspicion=suspicion_in(*(case.shares for case in memory.cases.values())))

    cases = [bills.cases[cause] for cause in found]
    alert = context.alert(
        " ".join(f"{share} {_SENTENCES[cause]}: {example}." for cause, (share, example) in found.items()),
        after=" and ".join(dict.fromkeys(_FINER.get(cause, cause) for cause in found)),
        proof=Proof(COLUMNS, tuple(row for case in cases for row in case.rows)),
    )
    disputed = sum_of(case.claim() for case in cases)
    return Finding(bills.memory(), alert, disputed=disputed)


class _Bills:
    """A working copy of the memory."""

    def __init__(self, memory: BillMemory, context: Context) -> None:
        self.cases = {
            cause: OpenCase(
                memory.cases.get(cause, Case()),
                context,
                TOLERATED_IF_FINER if cause in _FINER else TOLERATED,
            )
            for cause in Cause
        }
        self._context = context
        self._pasts = dict(memory.pasts)
        self._unexplained = memory.unexplained
        self._own_prompt, self._hidden = memory.own_prompt, memory.hidden
        self._last_excess = memory.last_excess

    def memory(self) -> BillMemory:
        cases = {cause: each.stored() for cause, each in self.cases.items() if each.has_odd}
        return BillMemory(
            cases, self._pasts, self._unexplained, self._own_prompt, self._hidden, self._last_excess
        )

    def accept(self) -> None:
        if self.findings().keys() & {*_FINER, *_FINER.values()}:
            self._pasts.clear()
        for case in self.cases.values():
            case.accept()

    def findings(self) -> dict[Cause, tuple[str, str]]:
        """One cause is given once, in its plainest form."""
        found = {cause: words for cause, case in self.cases.items() if (words := case.finding())}
        if self._context.verdict.alert("input_tokens"):
            found.pop(Cause.HIDDEN, None)
        plainest: dict[Cause, Cause] = {}
        for cause in found:
            plainest.setdefault(_FINER.get(cause, cause), cause)
        return {cause: found[cause] for cause in plainest.values()}

    def note_probe(self, tokens: int) -> None:
        policy = self._context.policy
        most = LONGEST_PROBE + family_of(policy.model).template
        is_in_bank = policy.expect is not None
        self._own_prompt = tokens if is_in_bank and tokens > most else 0
        if tokens > most and not is_in_bank:
            self._hidden = tokens - USUAL_PROBE
            example = f"the latest took {tokens:,} tokens, where a probe takes at most {most:,}"
            self.cases[Cause.HIDDEN].note_odd(["probes"], example, ("a probe", "input", tokens, most))
        else:
            self.cases[Cause.HIDDEN].note_ordinary(["probes"])

    def note(self, labels: Labels, sample: Sample) -> None:
        counts, groups = sample.counts, groups_of(labels)
        # A finer test adds nothing while the plain one has the finding, and must not outlast it.
        for finer, plain in _FINER.items():
            if self.cases[plain].is_raised_for_all:
                self.cases[finer].close()

        if counts.input or counts.step:
            self._note_input(groups, sample)
        if counts.output:
            self._note_output(groups, sample, counts.output)
        if sealed := counts.sealed:
            example = "the latest {billed} tokens, where the seal leaves room for {most}"
            self._judge(Cause.REASONING, groups, sample, sealed, sealed.most, example)
            self._note_rates(Cause.REASONING_ROSE, groups, sample, sealed)
        if counts.input and counts.input.framing < UNBOUNDED_TOKENS:  # Media and servers' tools cost extra.
            self._note_cost(groups, sample)

    def _note_input(self, groups: tuple[str, ...], sample: Sample) -> None:
        counts, cached = sample.counts, sample.usage.cached_tokens or 0
        whole, added = counts.input, counts.step.added if counts.step else None
        if whole and whole.framing < UNBOUNDED_TOKENS:
            most = whole.most + self._own_prompt
            if whole.tokens > most and 0 < cached <= most and whole.least <= whole.tokens - cached <= most:
                example = "the latest {billed} tokens, though the {most} beside the cache are all of its text"
                self._judge(Cause.TWICE, groups, sample, whole, whole.tokens - cached, example)
                return
            if cached:
                self.cases[Cause.TWICE].note_ordinary(groups)

            # One odd text looks like a hidden prompt, and it comes again with each step of its conversation.
            odd = whole.odd_text
            most += self._note_hidden(groups, sample, whole, whole.tokens - most - odd)
            most += odd if self._hidden or (added and added.excess <= 0) else 0
            self._judge(Cause.INPUT, groups, sample, whole, most)

        # What was added is known more exactly than the whole, whose tools each host writes in its own way.
        if counts.step and counts.step.droppable:
            return
        if added and added.framing < MOSTLY_FRAMING * added.text:
            example = "the latest grew by {billed} tokens, where what was added takes at most {most}"
            self._judge(Cause.ADDED, groups, sample, added, added.most, example)
        if (billed := added or whole) and not (self._hidden or self._own_prompt):
            self._note_rates(Cause.INPUT_ROSE, groups, sample, billed)

    def _note_hidden(self, groups: tuple[str, ...], sample: Sample, whole: Billed, excess: int) -> int:
        """Return the tokens that a hidden prompt explains. Padding grows with the text, and that does not."""
        if excess > SHORTEST_HIDDEN_PROMPT:
            if _is_constant(sample.counts, whole, excess, self._last_excess):
                self._hidden = max(self._hidden, excess)
            self._last_excess = (whole.most, excess)

        case, most = self.cases[Cause.HIDDEN], whole.tokens - excess
        if self._hidden and excess > 0:
            hidden = min(excess, round(self._hidden * (1 + HIDDEN_SLACK)))
            example = f"about {self._hidden:,} tokens more than their text, whatever its length"
            row = (sample.request_id, "input", whole.tokens, most)
            case.note_odd(groups, example, row, Disputed(input_tokens=sample.weight * hidden))
            return hidden

        if whole.width < self._hidden:  # It would have shown.
            case.note_ordinary(groups)
            self._hidden = self._hidden if case.has_odd else 0
        return 0

    def _note_output(self, groups: tuple[str, ...], sample: Sample, output: Billed) -> None:
        if sample.counts.may_hide_reasoning:
            past = self._pasts.get(Cause.OUTPUT)
            usual = max(past.expected(output.parts), 1) if past and output.parts else output.most
            self._unexplained = (*self._unexplained, round(output.tokens / usual, 3))[-STEADY_RATIOS:]
            if 0 < output.excess < SHORTEST_REASONING or not _is_steady(self._unexplained):
                for cause in (Cause.OUTPUT, Cause.OUTPUT_ROSE):
                    self.cases[cause].note_ordinary((*groups, LONG_ENOUGH))
                if not output.excess and (parts := _parts_of(output)):
                    self._learn(Cause.OUTPUT, parts, output.tokens)
                return
        self._judge(Cause.OUTPUT, groups, sample, output, output.most)
        self._note_rates(Cause.OUTPUT_ROSE, groups, sample, output)

    def _note_rates(self, cause: Cause, groups: tuple[str, ...], sample: Sample, billed: Billed) -> None:
        side = Cause.INPUT if cause is Cause.INPUT_ROSE else Cause.OUTPUT
        if billed.tokens < billed.least:  # A router's hosts make a count jump down as often as up.
            self.cases[cause].note_ordinary((*groups, LONG_ENOUGH))
        if not (parts := _parts_of(billed)):
            return

        past = self._pasts.get(side, _NO_PAST)
        is_step = side is Cause.INPUT and sample.counts.step is not None
        most, case = _most_by_past(billed, parts, past, is_step=is_step), self.cases[cause]
        if billed.tokens > most and any(row[2] == billed.tokens for row in case.rows):
            return  # One odd text is no stronger evidence for coming again.
        if (billed.tokens > most or case.has_odd) and billed.text >= SHORTEST_TEXT:
            usual = past.expected(parts)
            if most < LEAST_PADDING * usual and past.doubt(parts) < SETTLED * usual:
                example = f"the latest {{billed}} tokens, where it used to take about {usual:,.0f}"
                self._judge(cause, groups, sample, billed, most, example if most > usual else ABOVE_BOUND)
                if billed.tokens > most:
                    return
        self._learn(side, parts, billed.tokens)

    def _learn(self, side: Cause, parts: Parts, tokens: int) -> None:
        """What may be padded must not become the past."""
        for cause in _ROSE[side]:
            if self.cases[cause].has_odd and self.cases[cause].score > 1:
                return
        self._pasts[side] = self._pasts.get(side, _NO_PAST).after(parts, tokens)

    def _note_cost(self, groups: tuple[str, ...], sample: Sample) -> None:
        policy, usage = self._context.policy, sample.usage
        price, written = policy.price, usage.cache_write_tokens or 0
        if price is None or usage.cost is None or (written and price.cache_write is None):
            return
        if policy.currency and policy.currency.upper() not in DOLLARS:
            return

        due = price.of(usage.input_tokens or 0, usage.output_tokens or 0, usage.cached_tokens or 0, written)
        if usage.cost > COST_SLACK * due + 1e-6:
            example = f"the latest {usage.cost:.6f}, where its tokens cost {due:.6f}"
            row = (sample.request_id, Cause.COST.value, usage.cost, round(due, 6))
            self.cases[Cause.COST].note_odd(groups, example, row)
        else:
            self.cases[Cause.COST].note_ordinary(groups)

    def _judge(
        self,
        cause: Cause,
        groups: tuple[str, ...],
        sample: Sample,
        billed: Billed,
        most: int,
        example: str = ABOVE_BOUND,
    ) -> None:
        case = self.cases[cause]
        if billed.framing and billed.text >= TEXT_TO_FRAMING * billed.framing:
            groups = (*groups, LONG_ENOUGH)
        if billed.tokens <= most:
            case.note_ordinary(groups)
            return

        tokens = sample.weight * (billed.tokens - most)
        is_output = _FINER.get(cause, cause) in (Cause.OUTPUT, Cause.REASONING)
        case.note_odd(
            groups,
            example.format(billed=f"{billed.tokens:,}", most=f"{most:,}"),
            (sample.request_id, _FINER.get(cause, cause).value, billed.tokens, most),
            Disputed(output_tokens=tokens) if is_output else Disputed(input_tokens=tokens),
        )


def _parts_of(billed: Billed) -> Parts | None:
    """An exact count needs no past, and one that is too low says nothing of it."""
    return billed.parts if billed.text and billed.tokens >= billed.least and not billed.is_exact else None


def _most_by_past(billed: Billed, parts: Parts, past: Rates, *, is_step: bool) -> int:
    """The past also tells how this host frames a text.

    That brings the family's bound closer, even where the past itself was padded.
    """
    text, code, turns, calls, _, reasoning = past.shares(parts)
    framing = turns + calls
    most = min(RISE * (text + code), billed.most - billed.framing) + RISE * framing

    # Tools and reasoning may take all that they are allowed, since a new setting can change their rates.
    # But a step with no room for the reasoning that was sent back shows that this host leaves it out.
    is_left_out = is_step and RISE * billed.tokens < text + code + framing + parts.reasoning
    return round(most + parts.tools + (RISE * max(reasoning, 0) if is_left_out else parts.reasoning))


def _is_constant(counts: Counts, whole: Billed, excess: int, last: tuple[int, int]) -> bool:
    """Whether an excess can be told not to grow with the text."""
    if excess > 3 * whole.most:  # More than any padding that could hope to pass.
        return True
    if counts.step:  # What was added is billed rightly, though padding would show in it.
        added = counts.step.added
        would_exceed = added.least * whole.tokens > added.most * whole.most
        is_low = added.least > 2 * added.framing and added.tokens < added.least + added.width / 2
        return added.excess == 0 and (would_exceed or is_low)

    is_other_size = max(last[0], whole.most) > 1.5 * min(last[0], whole.most)
    return is_other_size and abs(excess - last[1]) <= HIDDEN_SLACK * excess


def _is_steady(ratios: tuple[float, ...]) -> bool:
    """One of them may stray."""
    if len(ratios) < STEADY_RATIOS:
        return False
    low = sorted(ratios)
    return low[-2] <= STEADY_SPREAD * low[0] or low[-1] <= STEADY_SPREAD * low[1]


DETECTOR = Detector(
    kind="padded_bill",
    version=2,
    topic=Topic.TRAFFIC,
    memory=BillMemory,
    step=step,
    advice=(
        "Send the provider the request ids and counts, and ask about the difference. "
        "A new tokenizer can cause it too. For an open model, set `tokenizer` to make the count exact."
    ),
    follows_model=True,
    reads=("input_tokens",),
)
