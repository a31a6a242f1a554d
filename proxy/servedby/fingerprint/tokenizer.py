"""Identifying a tokenizer from the input-token counts that an endpoint reports.

A probe's text goes inside a fixed wrapper. Subtracting the bare wrapper's count removes whatever else the
endpoint adds, and leaves a number that depends on the tokenizer alone. Probes are chosen greedily, each to
split the leading classes with the greatest entropy. This assumes that the endpoint reports true counts: a
relay that estimates usage itself shows the tokenizer that it estimates with.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from servedby.units import BYTES_A_TOKEN

USUAL_PROBES = 10  # Fewer often single out a class, but could not show that the bank lacks the true one.
NEAR_SHARE = 0.8  # Endpoints tidy up white space and the like, which moves a count or two.

# The bank does not state the wrapper's own length, so hidden input can only be estimated.
CHAT_TEMPLATE_TOKENS = 8
HIDDEN_MARGIN = 20  # Chat templates differ by about this much.


class Wrapper(msgspec.Struct, frozen=True):
    prefix: str
    suffix: str


class Probe(msgspec.Struct, frozen=True):
    id: str
    text: Annotated[str, Meta(max_length=20_000)]


class TokenizerClass(msgspec.Struct, frozen=True):
    """Models whose tokenizers give the same count for every probe."""

    id: str
    counts: tuple[int, ...]
    lab_name: str | None = None
    series: str | None = None
    aliases: tuple[str, ...] = ()
    alternatives: dict[int, tuple[int, ...]] | None = None

    def accepted(self, index: int) -> tuple[int, ...]:
        return (self.counts[index], *(self.alternatives or {}).get(index, ()))


class ApiModel(msgspec.Struct, frozen=True):
    pattern: str
    class_id: str | None = msgspec.field(default=None, name="class")  # None: not published.


class TokenizerBank(msgspec.Struct, frozen=True):
    wrapper: Wrapper
    probes: Annotated[tuple[Probe, ...], Meta(min_length=1, max_length=2_000)]
    classes: Annotated[tuple[TokenizerClass, ...], Meta(min_length=1, max_length=2_000)]
    api_models: tuple[ApiModel, ...] = ()

    def __post_init__(self) -> None:
        for kind, items in (("probe", self.probes), ("class", self.classes)):
            name, uses = Counter(item.id for item in items).most_common(1)[0]
            if uses > 1:
                raise ValueError(f"the {kind} id {name!r} is used twice")

        for entry in self.classes:
            if len(entry.counts) != len(self.probes):
                raise ValueError(
                    f"class {entry.id!r} has {len(entry.counts)} counts for {len(self.probes)} probes"
                )

    def message(self, probe: Probe | None) -> str:
        return self.wrapper.prefix + (probe.text if probe else "") + self.wrapper.suffix


class TokenCount(msgspec.Struct, frozen=True):
    probe: str | None  # None: the bare wrapper.
    tokens: Annotated[int, Meta(ge=0)]


class TokenizerRecord(msgspec.Struct, frozen=True, kw_only=True):
    """A run as a report saves it."""

    schema: Literal["fpd-tokenizer-v1"] = "fpd-tokenizer-v1"
    model: str | None = None
    observations: Annotated[tuple[TokenCount, ...], Meta(max_length=1_000)] = ()


class TokenizerFinding(StrEnum):
    EXACT = "exact"  # Every count is the class's.
    NEAR = "near"
    UNKNOWN = "unknown"
    NO_USAGE = "no_usage"
    CONSTANT_USAGE = "constant_usage"  # The count ignores the text, so it is made up.
    INCOMPLETE = "incomplete"  # No probe of this bank was counted.


class Claim(StrEnum):
    """Whether the finding agrees with the model that the endpoint claims to serve."""

    CONSISTENT = "consistent"
    INCONSISTENT = "inconsistent"
    UNDECIDED = "undecided"
    UNPUBLISHED = "unpublished"  # The vendor has not published this model's tokenizer.
    UNLISTED = "unlisted"


class ClassMatch(msgspec.Struct, frozen=True):
    id: str
    lab_name: str | None
    series: str | None
    agreeing: int


class TokenizerResult(msgspec.Struct, frozen=True):
    finding: TokenizerFinding
    probes: int = 0
    classes: tuple[ClassMatch, ...] = ()  # Those that agree best; more than one on a tie.
    claim: Claim = Claim.UNDECIDED
    claimed_classes: tuple[str, ...] = ()
    wrapper_tokens: tuple[int, ...] = ()
    hidden_tokens: int | None = None  # An estimate; 0 when a chat template would explain the count.
    hidden_varies: bool | None = None  # None: the wrapper was counted only once.


def next_probe(bank: TokenizerBank, record: TokenizerRecord, failed: Collection[str] = ()) -> Probe | None:
    """The most informative probe that has not been sent, or None when more would add nothing."""
    counted = _counted(bank, record)
    unsent = [i for i, probe in enumerate(bank.probes) if i not in counted and probe.id not in failed]
    if not unsent:
        return None

    agreeing = _agreement(bank, record)
    best = max(agreeing.values())
    leaders = [entry for entry in bank.classes if agreeing[entry.id] == best]
    contenders = [entry for entry in bank.classes if agreeing[entry.id] >= best - 1]

    index = max(unsent, key=lambda i: [_entropy(group, i) for group in (leaders, contenders, bank.classes)])
    worth_splitting = best >= NEAR_SHARE * len(counted) and _entropy(leaders, index) > 0
    return bank.probes[index] if len(counted) < USUAL_PROBES or worth_splitting else None


def identify(bank: TokenizerBank, record: TokenizerRecord) -> TokenizerResult:
    wrapper, counted = _wrapper_counts(record), _counted(bank, record)
    if not any(wrapper):
        return TokenizerResult(TokenizerFinding.NO_USAGE)
    if not counted:
        return TokenizerResult(TokenizerFinding.INCOMPLETE, wrapper_tokens=wrapper)
    if len({*wrapper, *counted.values()}) == 1:
        return TokenizerResult(TokenizerFinding.CONSTANT_USAGE, len(counted), wrapper_tokens=wrapper)

    agreeing = _agreement(bank, record)
    best = max(agreeing.values())
    if best == len(counted):
        finding = TokenizerFinding.EXACT
    else:
        finding = TokenizerFinding.NEAR if best >= NEAR_SHARE * len(counted) else TokenizerFinding.UNKNOWN

    leaders = tuple(
        ClassMatch(c.id, c.lab_name, c.series, best) for c in bank.classes if agreeing[c.id] == best
    )
    varies = len(set(wrapper)) > 1 if len(wrapper) > 1 else None
    claimed = _claimed_classes(bank, record.model or "")
    return TokenizerResult(
        finding=finding,
        probes=len(counted),
        classes=leaders,
        claim=_judge_claim(claimed, finding, {leader.id for leader in leaders}, steady=varies is False),
        claimed_classes=claimed or (),
        wrapper_tokens=wrapper,
        hidden_tokens=_hidden_tokens(bank, max(wrapper)),
        hidden_varies=varies,
    )


def _wrapper_counts(record: TokenizerRecord) -> tuple[int, ...]:
    return tuple(seen.tokens for seen in record.observations if seen.probe is None)


def _counted(bank: TokenizerBank, record: TokenizerRecord) -> dict[int, int]:
    """Reported tokens by probe index. A saved record may name probes that today's bank lacks."""
    tokens = {seen.probe: seen.tokens for seen in record.observations}
    return {index: tokens[probe.id] for index, probe in enumerate(bank.probes) if probe.id in tokens}


def _agreement(bank: TokenizerBank, record: TokenizerRecord) -> dict[str, int]:
    """How many counts each class explains, given any overhead within the range that the wrapper showed."""
    wrapper, counted = _wrapper_counts(record), _counted(bank, record)
    overheads = range(min(wrapper, default=0), max(wrapper, default=0) + 1)
    return {
        entry.id: sum(
            any(tokens - count in overheads for count in entry.accepted(index))
            for index, tokens in counted.items()
        )
        for entry in bank.classes
    }


def _entropy(classes: Sequence[TokenizerClass], index: int) -> float:
    sizes = sorted(Counter(entry.counts[index] for entry in classes).values())
    return sum(size * math.log(len(classes) / size) for size in sizes) / len(classes)


def _hidden_tokens(bank: TokenizerBank, reported: int) -> int:
    own = len(bank.message(None).encode()) // BYTES_A_TOKEN
    excess = reported - own - CHAT_TEMPLATE_TOKENS
    return excess if excess > HIDDEN_MARGIN + own else 0


def _claimed_classes(bank: TokenizerBank, model: str) -> tuple[str, ...] | None:
    """The classes that the bank lists for a model's name, or None if its tokenizer is unpublished."""
    for api_model in bank.api_models:
        if _matches([api_model.pattern], model):
            return None if api_model.class_id is None else (api_model.class_id,)
    return tuple(entry.id for entry in bank.classes if _matches(entry.aliases, model))


def _matches(patterns: Iterable[str], model: str) -> bool:
    spellings = (model, model.rpartition("/")[2])
    for pattern in patterns:
        try:
            if any(re.search(pattern, name, re.IGNORECASE) for name in spellings):
                return True
        except re.error:
            continue  # The bank's patterns are JavaScript's, and a few of those are not Python's.
    return False


def _judge_claim(
    claimed: tuple[str, ...] | None, finding: TokenizerFinding, found: set[str], *, steady: bool
) -> Claim:
    if claimed is None:
        return Claim.UNPUBLISHED
    if not claimed:
        return Claim.UNLISTED
    if not steady:
        return Claim.UNDECIDED  # Hidden input that varies makes every count uncertain.
    if finding is not TokenizerFinding.UNKNOWN and found.intersection(claimed):
        return Claim.CONSISTENT
    return Claim.INCONSISTENT if finding is TokenizerFinding.EXACT else Claim.UNDECIDED
