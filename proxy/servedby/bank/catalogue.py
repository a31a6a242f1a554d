"""What a reference file says besides its answers: the models' API names, prompts and token counts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from servedby.bank.reference import Batch, BatchSample, sent_effort
from servedby.dialects.usage import read_usage
from servedby.fingerprint.challenges import COUNTS, Wording, wording_of

# Challenges run to about 700 characters. A longer prompt has a prefix, whether or not the sample says so.
LONGEST_CLEAN_PROMPT = 2000

# One wording can mislead at some providers, so probes use every one that has asked for lists this long.
SHORTEST_LIST = 200

# From the cheapest to the dearest. None is the provider's default, which is usually near `medium`.
EFFORTS = ("none", "minimal", "low", None, "medium", "high", "xhigh", "max")

# Half a run through the published suite. With this many answers, the bank knows a model at that effort.
ENOUGH_AT_AN_EFFORT = 18


class EffortCounts(msgspec.Struct):
    """A model's token counts at one reasoning effort, from prompts with no system prompt or prefix.

    A count that the provider did not report is left out, so any of these may be empty.
    """

    effort: str | None  # None: no effort was sent, so the provider's default applied.
    answers: int = 0
    input_tokens: dict[str, list[int]] = {}  # By wording id, one count for each answer.
    output_tokens: list[int] = []  # For lists as long as a probe's. Reasoning is included.
    # Somewhat shorter lists count too, since only a large ratio raises a doubt.
    reasoning_tokens: list[int] = []


class BankEntry(msgspec.Struct, frozen=True):
    """What the bank holds on one model."""

    answers: int
    api_names: tuple[str, ...]
    enrolled: bool
    counts: tuple[EffortCounts, ...]  # The cheapest effort that has enough answers comes first.

    @property
    def efforts(self) -> tuple[str | None, ...]:
        return tuple(counts.effort for counts in self.counts)

    @property
    def probe_effort(self) -> str | None:
        """The effort at which to probe this model. None is the provider's default."""
        return self.counts[0].effort if self.counts else None

    def has_effort(self, effort: str | None) -> bool:
        """Whether the bank has answers at this effort. A bank of statistics alone has none to go by."""
        return not self.counts or self.counts_at(effort) is not None

    def counts_at(self, effort: str | None) -> EffortCounts | None:
        return next((counts for counts in self.counts if counts.effort == sent_effort(effort)), None)

    def input_tokens(self, wording_id: str) -> list[int]:
        """The input counts for one wording, at any effort."""
        return [count for counts in self.counts for count in counts.input_tokens.get(wording_id, ())]


class Catalogue:
    """Collects these facts from the batches while the fit reads them."""

    def __init__(self) -> None:
        self._api_names: dict[str, set[str]] = defaultdict(set)
        self._enrolled: set[str] = set()
        self._counts: dict[str, dict[str | None, EffortCounts]] = defaultdict(dict)
        self._models_asked: dict[Wording, set[str]] = defaultdict(set)

    def note(self, batches: Iterable[Batch], *, enrolled: bool = False) -> Iterator[Batch]:
        for batch in batches:
            self._api_names[batch.model.id] |= batch.api_names
            if enrolled:
                self._enrolled.add(batch.model.id)

            for sample in batch.samples:
                wording = _clean_wording(sample)
                if batch.is_reference:
                    self._count(batch, sample, wording)
                # Enrolling one model must not change the wordings that every target is asked.
                if wording and (sample.expected_count or 0) >= SHORTEST_LIST and not enrolled:
                    self._models_asked[wording].add(batch.model.id)
            yield batch

    def entry(self, model: str, answers: int) -> BankEntry:
        counts = sorted(self._counts[model].values(), key=_preference)
        names = tuple(sorted(self._api_names[model]))
        return BankEntry(answers, names, model in self._enrolled, tuple(counts))

    def wordings(self) -> tuple[Wording, ...]:
        """The wordings that most models have answered. So one batch with a new prompt changes nothing."""
        most = max(map(len, self._models_asked.values()), default=0)
        common = (wording for wording, models in self._models_asked.items() if 2 * len(models) > most)
        return tuple(sorted(common, key=lambda wording: wording.id))

    def _count(self, batch: Batch, sample: BatchSample, wording: Wording | None) -> None:
        effort = batch.effort_of(sample)
        counts = self._counts[batch.model.id].setdefault(effort, EffortCounts(effort))
        counts.answers += 1

        usage = read_usage(msgspec.Raw(msgspec.json.encode(sample.usage)))
        if wording is None or usage is None:
            return
        if usage.input_tokens:
            counts.input_tokens.setdefault(wording.id, []).append(usage.input_tokens)
        if usage.output_tokens and _is_probe_length(sample):
            counts.output_tokens.append(usage.output_tokens)
        is_long_enough = (sample.expected_count or 0) >= SHORTEST_LIST
        if usage.output_tokens and usage.reasoning_tokens is not None and is_long_enough:
            counts.reasoning_tokens.append(usage.reasoning_tokens)


def _preference(counts: EffortCounts) -> tuple[int, int]:
    """A run that lost a few answers ranks with a whole one, so that the cheaper effort still wins."""
    cost = EFFORTS.index(counts.effort) if counts.effort in EFFORTS else len(EFFORTS)
    return -min(counts.answers, ENOUGH_AT_AN_EFFORT), cost


def _clean_wording(sample: BatchSample) -> Wording | None:
    if not sample.prompt or len(sample.prompt) > LONGEST_CLEAN_PROMPT or sample.expected_count is None:
        return None
    if sample.system_prompt or sample.user_prefix or sample.base_prompt not in (None, "", sample.prompt):
        return None
    return wording_of(sample.prompt, sample.expected_count)


def _is_probe_length(sample: BatchSample) -> bool:
    return (sample.expected_count or 0) >= COUNTS.start
