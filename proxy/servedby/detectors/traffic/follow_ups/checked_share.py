"""The checked share: how much of the apps' recent input is in kinds of request that a follow-up has tested.

The same account of where the tokens go decides which kind is followed up next.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from servedby.conversations.kind import RequestKind
from servedby.detectors.traffic.follow_ups.kinds import (
    MOST_TRIES,
    SHORTEST_TIME,
    Input,
    Kinds,
    Test,
    includes,
    patience,
    tested_for,
)
from servedby.detectors.traffic.follow_ups.kinds import Setback as Setback

VERIFIED_SHARE = 0.8

FRESH_INTERVALS = 3  # All tests end this long after the last one that passed.

SMALLEST_SHARE = 0.005  # A kind with less of the input is seldom tested again.
UNTESTED_SHARE = 0.05  # Follow-ups go ahead of the schedule until no more than this is waiting for one.
DOUBTED_SHARE = 0.5  # A kind that another detector doubts is chosen as often as one with this share.
LEAST_ATTENTION = 0.15  # A small kind is chosen as often as one with this share.

# One answer of a near relative may fit by chance, and most of the input must not rest on that. So a kind
# with more than this share needs two tests, and a new one soon after each interval.
MAIN_SHARE = 1 / 3
MAIN_TESTS = 2
MAIN_INTERVALS = 1.5

FEW_REQUESTS = 5  # Fewer than this say little about what the apps usually send.
REASONS_SHOWN = 3


class Checked(Struct, frozen=True, omit_defaults=True):
    """The follow-ups' part of a verdict."""

    share: float = 0.0
    until: float = 0.0  # The share is 0 from then on, unless another follow-up has tested something.
    untested: tuple[tuple[str, float], ...] = ()  # The main reasons for the rest, each with its share.
    reservation: str = ""  # Why the traffic is not verified although the share is enough, as a clause.
    trouble: str = ""  # Why follow-ups can't do their work, as a sentence.

    urgent: tuple[RequestKind, ...] = ()  # The wanted kinds that would settle a doubt.
    urgent_until: float = 0.0  # Until then, no other kind is followed up.
    wanted: tuple[RequestKind, ...] = ()  # To be followed up at once, in this order.
    next_up: tuple[RequestKind, ...] = ()  # The order of choice when the schedule asks for a follow-up.
    is_exclusive: bool = False  # A kind that is not listed there would be of no use.
    rotations: tuple[tuple[RequestKind, int], ...] = ()  # Kinds whose challenge goes in a later place.
    least_tokens: tuple[tuple[RequestKind, int], ...] = ()  # Wanted kinds whose request must be longer.
    control: str | None = None  # The place of the challenge in a control, if one is wanted at once.


class _Part(NamedTuple):
    """The requests of one kind that its test reaches, or those that are too long for that."""

    kind: RequestKind
    bar: str
    is_beyond: bool
    test: Test
    share: float
    requests: int
    longest: int
    first_at: float

    @property
    def has_passed(self) -> bool:
        return self.test.passed_at is not None and not (self.bar or self.is_beyond)

    @property
    def setback(self) -> Setback | None:
        """One that came beyond the test's reach says nothing of the requests within it."""
        return None if self.has_passed and self.test.setback_length > self.test.reach else self.test.setback

    @property
    def tries(self) -> int:
        return self.test.tries if self.setback else 0

    @property
    def name(self) -> str:
        above = f"those above {round(self.test.reach, -3):,} tokens among " if self.is_beyond else ""
        return f"{above}{self.kind}"


class Coverage:
    """Where the kinds stand at one moment."""

    def __init__(self, kinds: Kinds, at: float, interval: float) -> None:
        self._doubted, self._at, self._interval = kinds.doubted, at, interval
        passes = [each.passed_at for each in kinds.tests if each.passed_at is not None]
        self._until = max(passes) + max(FRESH_INTERVALS * interval, SHORTEST_TIME) if passes else 0.0

        self._parts = sorted(self._split(kinds), key=lambda each: -self._weight(each))
        self._passed = [each for each in self._parts if each.has_passed]
        self._tested = [each for each in self._passed if not self._needs_second_pass(each)]
        self._untested = [each for each in self._parts if each not in self._tested]
        self._waiting = [each for each in self._untested if not each.bar and each.tries < MOST_TRIES]

    @property
    def is_enough(self) -> bool:
        return _share(self._tested) >= VERIFIED_SHARE

    def reservation(self) -> str:
        """Why the traffic may not be called verified yet, whatever its share.

        The share alone would let a relay swap a small kind, such as sub-agents. So a kind that is unlike all
        the tested ones holds the verdict back, for an interval at most, while it has requests to try. So do
        the results that the first few requests with tools are likely to bring.
        """
        for each in self._waiting:
            if self._is_new(each) and self._is_young(each) and each.tries < max(each.requests, 1):
                return f"{each.name} are new, and no follow-up of them has passed yet"
        if not any(each.kind.ends_in_tool_result for each in self._parts) and any(
            each.kind.has_tools and each.requests < FEW_REQUESTS and self._is_young(each)
            for each in self._parts
        ):
            return "the apps have only begun to use tools, and no tool result has come yet"
        return ""

    def checked(self) -> Checked:
        reasons = defaultdict[str, float](float)
        for each in self._untested:
            reasons[_why_untested(each)] += each.share
        main = sorted(reasons.items(), key=lambda each: -each[1])[:REASONS_SHOWN]
        rounded = ((reason, round(share, 3)) for reason, share in main)

        wanted = list(self._wanted())
        at_any_length = {each.kind for each in wanted if not each.is_beyond}
        longer = (each for each in wanted if each.kind not in at_any_length)
        followable = sorted((each for each in self._parts if not each.bar), key=self._urgency, reverse=True)
        return Checked(
            share=round(_share(self._tested), 3),
            until=self._until,
            untested=tuple(each for each in rounded if each[1]),
            trouble=self._trouble(),
            wanted=_kinds(wanted),
            least_tokens=tuple((each.kind, each.test.reach) for each in longer),
            next_up=_kinds(followable),
            rotations=tuple(
                {each.kind: each.test.rotation for each in followable if each.test.rotation}.items()
            ),
        )

    def _split(self, kinds: Kinds) -> Iterator[_Part]:
        tests = {kind: self._standing(kinds.test_of(kind)) for kind in {each.kind for each in kinds.inputs}}
        groups = defaultdict[tuple[RequestKind, str, bool], list[Input]](list)
        for each in kinds.inputs:
            reach = 0 if each.bar else tests[each.kind].reach
            groups[each.kind, each.bar, 0 < reach < each.longest].append(each)

        total = sum(each.tokens for each in kinds.inputs) or 1.0
        for (kind, bar, is_beyond), inputs in groups.items():
            yield _Part(
                kind,
                bar,
                is_beyond,
                Test(kind) if bar else tests[kind],
                share=sum(each.tokens for each in inputs) / total,
                requests=round(sum(each.requests for each in inputs)),
                longest=max(each.longest for each in inputs),
                first_at=min(each.first_at for each in inputs),
            )

    def _standing(self, test: Test) -> Test:
        """The test without its passes, if those are too old."""
        is_old = self._at > self._until or abs(self._at - (test.passed_at or 0)) > tested_for(self._interval)
        return test.without_passes() if is_old else test

    def _wanted(self) -> Iterator[_Part]:
        """What could show a swap comes first: a doubt or a retry, then a new kind, and then the share."""
        first = [each for each in self._waiting if each.kind in self._doubted or each.tries]
        new = [each for each in self._waiting if self._is_new(each) and each not in first]
        yield from first
        yield from sorted(new, key=self._is_included)

        rest = [each for each in self._waiting if each not in first + new]
        left = _share(rest)
        for each in rest:
            # The first turn of a conversation may be the only one of its kind.
            if left > UNTESTED_SHARE and each.requests > 1:
                left -= each.share
                yield each

        # The schedule takes whatever request comes first, which is seldom of the main kind.
        for each in self._tested:
            is_old = self._at - each.test.tried_at > MAIN_INTERVALS * patience(self._interval)
            if each.tries or (is_old and each.share > MAIN_SHARE):
                yield each

    def _trouble(self) -> str:
        barred = [each for each in self._untested if each.bar]
        if _share(barred) > 1 - SMALLEST_SHARE and sum(each.requests for each in barred) >= FEW_REQUESTS:
            return f"None of the apps' requests can be followed up: {barred[0].bar}."

        # A relay may refuse only the follow-ups of the kinds that it cheats on, however small they are.
        stuck = [each for each in self._untested if each.tries >= MOST_TRIES]
        silent = [each for each in stuck if each.setback in (Setback.FAILED, Setback.NO_LIST)]
        refused = [each for each in silent if each.setback is Setback.FAILED and self._is_new(each)]
        for parts, most in ((silent, 1 - VERIFIED_SHARE), (refused, SMALLEST_SHARE)):
            if _share(parts) > most:
                return f"Follow-ups of {parts[0].name} keep bringing no answer."
        return ""

    def _needs_second_pass(self, part: _Part) -> bool:
        return part.test.passes < MAIN_TESTS and part.share > MAIN_SHARE

    def _is_new(self, part: _Part) -> bool:
        """Whether it has an API, a size, a length or another trait that no test has met."""
        if part.is_beyond:
            return not self._is_included(part)
        met = {trait for each in self._passed for trait in enumerate(astuple(each.kind))}
        return not met >= set(enumerate(astuple(part.kind)))

    def _is_included(self, part: _Part) -> bool:
        """Whether a relay that swaps these requests would likely have swapped one that has passed."""
        return any(
            includes(each.kind, part.kind) and each.test.reach >= part.longest for each in self._passed
        )

    def _is_young(self, part: _Part) -> bool:
        return self._at - part.first_at <= patience(self._interval)

    def _urgency(self, part: _Part) -> float:
        """This visits a kind as often as the root of its share, which finds a swapped token soonest."""
        weight, age = self._weight(part), min(abs(self._at - part.test.tried_at), tested_for(self._interval))
        attention = weight if weight < SMALLEST_SHARE else max(weight, LEAST_ATTENTION)
        return attention * (age + self._interval) ** 2

    def _weight(self, part: _Part) -> float:
        return max(part.share, DOUBTED_SHARE * (part.kind in self._doubted))


def _why_untested(part: _Part) -> str:
    if reason := part.bar or part.setback:
        return str(reason)
    if part.has_passed:
        return f"only one follow-up has tested {part.name}"
    return f"no {'' if part.is_beyond else 'recent '}follow-up has tested {part.name}"


def _share(parts: Iterable[_Part]) -> float:
    return sum(each.share for each in parts)


def _kinds(parts: Iterable[_Part]) -> tuple[RequestKind, ...]:
    return tuple(dict.fromkeys(each.kind for each in parts))
