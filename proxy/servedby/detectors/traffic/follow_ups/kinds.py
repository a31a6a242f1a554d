"""The kinds of request in a target's recent traffic, and what follow-ups have made of each.

A relay can serve each kind differently, so a follow-up speaks only for its own kind. A relay can also draw
its line at any length, so a follow-up speaks only for requests that are not much longer than its own.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from enum import StrEnum
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from servedby.conversations.kind import SIZE_BOUNDS, RequestKind
from servedby.detectors.window import Window

# A test of one kind lasts this many intervals, so that a few kinds can take turns on the schedule.
TESTED_INTERVALS = 8
SHORTEST_TIME = 60.0  # A follow-up may need this long to go and come back.

MOST_TRIES = 4  # In a row, for one kind. That is enough to try each place for the challenge.

# A follow-up speaks for requests that are longer than its own by this share, or by the smallest size.
REACH = 0.25
# It never speaks across one of these lengths. Context windows end and prices rise there, so relays do change.
COMMON_LINES = (64_000, 128_000, 200_000, 256_000, 272_000)

LENGTH_STEP = 1.1  # Lengths are counted in bands, each this many times as long as the one before.
MOST_INPUTS = 96


class Setback(StrEnum):
    """Why a follow-up did not test its kind of request."""

    FAILED = "their follow-ups fail"
    NO_LIST = "the model does not answer the challenge in them"
    NO_COUNTS = (
        "their replies have no token counts "
        "(a Chat Completions stream has them only if the app sets stream_options.include_usage)"
    )
    NO_RECOUNT = "their follow-ups' token counts can't be compared with theirs"
    OTHER_HOST = "their follow-ups went to another host"
    NO_MODEL = "the bank has no model to hold their follow-ups to"
    UNCLEAR = "their follow-ups' answers fit no model clearly"
    IN_DOUBT = "their follow-ups have raised a doubt"


_NO_USE_TO_RETRY = (Setback.NO_COUNTS, Setback.NO_MODEL)
_MAY_BE_THE_PLACE = (Setback.FAILED, Setback.NO_LIST, Setback.NO_RECOUNT)


class Input(Struct, frozen=True, omit_defaults=True):
    """The recent requests of one kind and of about one length."""

    kind: RequestKind
    bar: str  # Why these requests can't be followed up. Empty if they can.
    longest: int
    first_at: float
    last_at: float
    tokens: float = 0.0  # Each counts half as much after every interval.
    requests: float = 0.0


class Test(Struct, frozen=True, omit_defaults=True):
    """What the follow-ups of one kind have shown."""

    kind: RequestKind
    tried_at: float = 0.0
    passed_at: float | None = None  # None unless a pass still stands.
    passes: int = 0
    reach: int = 0  # The longest input that those passes speak for.
    reach_at: float = 0.0

    setback: Setback | None = None  # It stands until a pass reaches the length at which it came.
    setback_length: int = 0
    tries: int = 0  # In a row that tested nothing.
    rotation: int = 0  # Of the challenge's place.

    def after_pass(self, tokens: int, at: float, interval: float) -> Self:
        test = replace(self, tried_at=at, passed_at=at, passes=self.passes + 1)
        if reach_of(tokens) >= self.reach or abs(at - self.reach_at) > tested_for(interval):
            test = replace(test, reach=reach_of(tokens), reach_at=at)
        return replace(test, setback=None, tries=0) if self.setback_length <= test.reach else test

    def after_setback(self, setback: Setback, tokens: int, at: float) -> Self:
        """Earlier passes still speak for shorter requests, and outlast a few tries that showed nothing."""
        tries = max(self.tries + 1, MOST_TRIES * (setback in _NO_USE_TO_RETRY))
        rotation = self.rotation + (setback in _MAY_BE_THE_PLACE)
        test = replace(
            self, tried_at=at, setback=setback, setback_length=tokens, tries=tries, rotation=rotation
        )
        ends_passes = setback is Setback.IN_DOUBT or tries >= MOST_TRIES
        return test.without_passes() if ends_passes and tokens <= self.reach else test

    def without_passes(self) -> Self:
        return replace(self, passed_at=None, passes=0, reach=0)


class Kinds(Struct, frozen=True, omit_defaults=True):
    inputs: tuple[Input, ...] = ()
    tests: tuple[Test, ...] = ()
    doubted: tuple[RequestKind, ...] = ()  # By other detectors.
    counted_at: float = 0.0

    def test_of(self, kind: RequestKind) -> Test:
        """A new test puts its challenge where the latest one did for requests that end in the same way."""
        ending, rotation = (kind.api, kind.ends_in_tool_result), 0
        for each in self.tests:
            if each.kind == kind:
                return each
            if (each.kind.api, each.kind.ends_in_tool_result) == ending:
                rotation = each.rotation
        return Test(kind, rotation=rotation)

    def last_seen(self, kind: RequestKind) -> float:
        return max((each.last_at for each in self.inputs if each.kind == kind), default=0.0)

    def after_traffic(self, window: Window, at: float, interval: float) -> Self:
        """With an empty window, this only forgets what is old."""
        decay = 0.5 ** (max(at - self.counted_at, 0) / patience(interval))
        inputs = {
            _key(each): replace(each, tokens=each.tokens * decay)
            for each in self.inputs
            if abs(at - each.last_at) <= tested_for(interval)
        }
        for new in _by_length(window, at):
            old = inputs.get(_key(new), replace(new, tokens=0.0, requests=0.0))
            inputs[_key(new)] = replace(
                old,
                longest=max(old.longest, new.longest),
                last_at=at,
                tokens=old.tokens + new.tokens,
                requests=old.requests + new.requests,
            )

        heaviest = tuple(sorted(inputs.values(), key=lambda each: -each.tokens)[:MOST_INPUTS])
        kinds = {each.kind for each in heaviest}
        tests = tuple(each for each in self.tests if each.kind in kinds or _is_recent(each, at, interval))
        return replace(self, inputs=heaviest, tests=tests, counted_at=at)

    def after_doubts(self, names: Container[str]) -> Self:
        """A new doubt from another detector ends a kind's test, so that it gets a new one at once."""
        doubted = tuple(sorted({each.kind for each in self.inputs if str(each.kind) in names}))
        new = set(doubted) - set(self.doubted)
        tests = (replace(each.without_passes(), tries=0) if each.kind in new else each for each in self.tests)
        return replace(self, tests=tuple(tests), doubted=doubted)

    def after_change(self, by: float) -> Self:
        """The upstream has changed its ways by this time, so earlier passes say nothing of it now."""
        tests = (each.without_passes() if (each.passed_at or 0) < by else each for each in self.tests)
        return replace(self, tests=tuple(tests))

    def after_requests(self, requests: Iterable[tuple[RequestKind, int]], at: float) -> Self:
        """Note the kind and length of requests whose window may be yet to come. It will count them."""
        inputs = (*(Input(kind, "", tokens, at, at) for kind, tokens in requests), *self.inputs)
        return replace(self, inputs=tuple({_key(each): each for each in inputs}.values()))

    def after_follow_up(
        self, kind: RequestKind, tokens: int, at: float, setback: Setback | None, interval: float
    ) -> Self:
        """``tokens`` is the input of the app's request."""
        test = self.test_of(kind)
        test = test.after_setback(setback, tokens, at) if setback else test.after_pass(tokens, at, interval)
        return replace(self, tests=(*(each for each in self.tests if each.kind != kind), test))


def patience(interval: float) -> float:
    """One interval, unless that is too short for a follow-up to go and come back."""
    return max(interval, SHORTEST_TIME)


def tested_for(interval: float) -> float:
    return max(TESTED_INTERVALS * interval, SHORTEST_TIME)


def reach_of(tokens: int) -> int:
    """The longest input that a follow-up of this length speaks for."""
    reach = tokens + max(round(REACH * tokens), SIZE_BOUNDS[0])
    return min([reach, *(line for line in COMMON_LINES if line >= tokens)])


def shortest_to_reach(tokens: int) -> int:
    """A follow-up must be longer than this to speak for an input of this length."""
    shortest = min(round(tokens / (1 + REACH)), tokens - SIZE_BOUNDS[0])
    return max([shortest, 0, *(line for line in COMMON_LINES if line < tokens)])


def includes(kind: RequestKind, other: RequestKind) -> bool:
    """Whether ``kind`` is all that ``other`` is, or more. A relay that swaps ``other`` likely swaps both."""
    return (
        kind.api is other.api
        and kind.size >= other.size
        and kind.has_tools >= other.has_tools
        and kind.ends_in_tool_result >= other.ends_in_tool_result
        and kind.is_sub_agent >= other.is_sub_agent
    )


def _is_recent(test: Test, at: float, interval: float) -> bool:
    return abs(at - test.tried_at) <= tested_for(interval)


def _key(each: Input) -> tuple[RequestKind, str, int, int]:
    """Lengths are kept together if they are within one step, and no common line parts them."""
    band = round(math.log(max(each.longest, SIZE_BOUNDS[0]), LENGTH_STEP))
    return each.kind, each.bar, band, sum(line < each.longest for line in COMMON_LINES)


def _by_length(window: Window, at: float) -> Iterator[Input]:
    """Split each kind's input by the lengths of its samples. Or else it has its mean length."""
    sampled = defaultdict[RequestKind, Counter[int]](Counter)
    for labels, sample in window.samples():
        if length := sample.usage.input_tokens:
            sampled[labels.kind][length] += length * max(sample.weight, 1)

    barred = {each.kind for each in window.inputs if each.bar}  # A sample does not say whether it is barred.
    for each in window.inputs:
        lengths = sampled[each.kind]
        if each.kind in barred or not lengths:
            lengths = Counter([each.tokens // max(each.requests, 1)])
        total = lengths.total()
        for length, tokens in lengths.items():
            share = tokens / total
            yield Input(each.kind, each.bar, length, at, at, share * each.tokens, share * each.requests)
