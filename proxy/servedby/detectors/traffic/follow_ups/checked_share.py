"""The checked share: how much of the apps' recent input is in kinds of request that a follow-up has tested.

A relay can serve each kind of request differently, so a follow-up speaks only for its own kind. The same
account of where the tokens go decides which kind is followed up next.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from enum import StrEnum
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple, replace

from servedby.conversations.kind import RequestKind
from servedby.detectors.window import KindInput

VERIFIED_SHARE = 0.8

# A test of one kind lasts this many intervals, so that a few kinds can take turns on the schedule. All tests
# end much sooner once follow-ups stop. Neither time is less than the third.
TESTED_INTERVALS = 8
FRESH_INTERVALS = 3
SHORTEST_TIME = 60.0

SMALLEST_SHARE = 0.005  # A kind with less of the input is left to the schedule.
UNTESTED_SHARE = 0.05  # Follow-ups go ahead of the schedule until no more than this is waiting for one.
DOUBTED_SHARE = 0.5  # A kind that another detector doubts is chosen as often as one with this share.
MOST_TRIES = 4  # In a row, for one kind. That is enough to try each place for the challenge.

# One answer of a near relative may fit by chance, and most of the input must not rest on that. So a kind
# with more than this share needs two tests, and a new one soon after each interval.
MAIN_SHARE = 1 / 3
MAIN_TESTS = 2
MAIN_INTERVALS = 1.5

# A relay can draw its line at any length, and the larger sizes span many. There, a follow-up speaks only for
# requests that are not much longer than its own.
FIRST_WIDE_SIZE = 2
REACH = 1.25

FEW_REQUESTS = 5  # Fewer than this say little about what the apps usually send.
MOST_KINDS = 64
REASONS_SHOWN = 3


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


class Checked(Struct, frozen=True, omit_defaults=True):
    """The follow-ups' part of a verdict."""

    share: float = 0.0
    until: float = 0.0  # The share is 0 from then on, unless another follow-up has tested something.
    untested: tuple[tuple[str, float], ...] = ()  # The main reasons for the rest, each with its share.
    trouble: str = ""  # Why follow-ups can't do their work, as a sentence.

    wanted: tuple[RequestKind, ...] = ()  # To be followed up at once. The first is the most urgent.
    next_up: tuple[RequestKind, ...] = ()  # The order of choice when the schedule asks for a follow-up.
    is_exclusive: bool = False  # A kind that is not listed there would be of no use.
    rotations: tuple[tuple[RequestKind, int], ...] = ()  # Kinds whose challenge goes in a later place.
    least_tokens: tuple[tuple[RequestKind, int], ...] = ()  # Wanted kinds whose request must be this long.
    control: str | None = None  # The place of the challenge in a control, if one is wanted at once.


class _Kind(Struct, frozen=True, omit_defaults=True):
    kind: RequestKind
    bar: str  # Why these requests can't be followed up. Empty if they can.
    first_at: float
    last_at: float
    tokens: float = 0.0  # Each counts half as much after every interval.
    requests: int = 0
    above: int = 0  # If set, these are the requests of its kind that are longer than any test reaches.

    tried_at: float | None = None
    tested_at: float | None = None
    tests: int = 0  # Since it was last untested.
    reach: int = 0  # The longest input that a test speaks for.
    reach_at: float = 0.0
    setback: Setback | None = None  # Of the latest try.
    tries: int = 0  # In a row that tested nothing.
    rotation: int = 0
    is_doubted: bool = False


class Kinds(Struct, frozen=True, omit_defaults=True):
    """The kinds of request in a target's recent traffic, and what follow-ups have made of each."""

    seen: tuple[_Kind, ...] = ()
    counted_at: float = 0.0

    def last_seen(self, kind: RequestKind) -> float:
        return max((each.last_at for each in self.seen if each.kind == kind), default=0.0)

    def after_traffic(
        self, inputs: Iterable[KindInput], longest: Mapping[RequestKind, int], at: float, interval: float
    ) -> Self:
        """``longest`` has each kind's longest sample. With no input, this only forgets what is old."""
        decay = 0.5 ** (max(at - self.counted_at, 0) / patience(interval))
        seen = {
            (each.kind, each.bar, bool(each.above)): replace(each, tokens=each.tokens * decay)
            for each in self.seen
            if abs(at - each.last_at) <= tested_for(interval)
        }
        for new in inputs:
            tested = seen.get((new.kind, new.bar, False))
            reach = tested.reach if tested and new.kind.size >= FIRST_WIDE_SIZE else 0
            length = max(longest.get(new.kind, 0), new.tokens / max(new.requests, 1))
            above = reach if length > reach else 0
            if tested and above:
                seen[new.kind, new.bar, False] = replace(tested, last_at=at)

            key = (new.kind, new.bar, bool(above))
            old = seen.get(key) or _Kind(new.kind, new.bar, at, at, above=above)
            seen[key] = replace(
                old, last_at=at, tokens=old.tokens + new.tokens, requests=old.requests + new.requests
            )
        return type(self)(tuple(sorted(seen.values(), key=lambda each: -each.tokens)[:MOST_KINDS]), at)

    def after_doubts(self, doubted: Container[str]) -> Self:
        """A new doubt from another detector ends a kind's test, so that it gets a new one at once."""

        def noted(each: _Kind) -> _Kind:
            is_doubted = str(each.kind) in doubted
            if is_doubted and not each.is_doubted:
                each = replace(each, tested_at=None, tries=0)
            return replace(each, is_doubted=is_doubted)

        return replace(self, seen=tuple(map(noted, self.seen)))

    def after_follow_up(
        self, kind: RequestKind, tokens: int, at: float, setback: Setback | None, interval: float
    ) -> Self:
        """``tokens`` is the input of the app's request. The window that counts it may be yet to come."""
        same = {bool(each.above): each for each in self.seen if each.kind == kind and not each.bar}
        own, longer = same.get(False) or _Kind(kind, "", at, at), same.get(True)
        others = list(self.seen)
        if longer and tokens > longer.above and setback:
            own = longer
        elif longer and tokens > longer.above:
            own = replace(own, tokens=own.tokens + longer.tokens, requests=own.requests + longer.requests)
            others.remove(longer)

        others = [each for each in others if each is not same.get(bool(own.above))]
        own = replace(own, tried_at=at, setback=setback, tries=own.tries + 1)
        if setback is None:
            own = replace(own, tested_at=at, tries=0, tests=1 if own.tested_at is None else own.tests + 1)
            if REACH * tokens >= own.reach or abs(at - own.reach_at) > tested_for(interval):
                own = replace(own, reach=round(REACH * tokens), reach_at=at)
        elif setback in _NO_USE_TO_RETRY or own.tries >= MOST_TRIES:
            own = replace(own, tested_at=None, tries=max(own.tries, MOST_TRIES))
        elif setback is Setback.IN_DOUBT:  # The other sizes of its kind may be served in the same way.
            own = replace(own, tested_at=None)
            others = [
                replace(each, tested_at=None) if replace(each.kind, size=kind.size) == kind else each
                for each in others
            ]
        if setback in _MAY_BE_THE_PLACE:
            own = replace(own, rotation=own.rotation + 1)
        return replace(self, seen=(*others, own))


def _not_yet(each: _Kind) -> str:
    if each.above:
        return f"no follow-up has tested those above {round(each.above, -3):,} tokens among {each.kind}"
    if each.tested_at is not None and each.tests < MAIN_TESTS:
        return f"only one follow-up has tested {each.kind}"
    return f"no recent follow-up has tested {each.kind}"


def patience(interval: float) -> float:
    """One interval, unless that is too short for a follow-up to go and come back."""
    return max(interval, SHORTEST_TIME)


def tested_for(interval: float) -> float:
    return max(TESTED_INTERVALS * interval, SHORTEST_TIME)


class Coverage:
    """Where the kinds stand at one moment."""

    def __init__(self, kinds: Kinds, at: float, interval: float) -> None:
        self._all, self._at, self._interval = kinds.seen, at, interval
        self._total = sum(each.tokens for each in kinds.seen) or 1.0

        latest = max((each.tested_at for each in kinds.seen if each.tested_at is not None), default=None)
        self._until = 0.0 if latest is None else latest + max(FRESH_INTERVALS * interval, SHORTEST_TIME)
        self._tested = [each for each in kinds.seen if self._is_tested(each)]
        self._untested = sorted(
            (each for each in kinds.seen if not self._is_tested(each)), key=lambda each: -self._weight(each)
        )
        self._waiting = [each for each in self._untested if not each.bar and each.tries < MOST_TRIES]

    @property
    def is_enough(self) -> bool:
        """Whether the traffic may be called verified.

        The share alone would let a relay swap a small kind, such as sub-agents. So a kind that is unlike all
        the tested ones holds the verdict back, for as long as its first follow-up may take. So do the results
        that the first few requests with tools are likely to bring.
        """
        pending = [each for each in self._waiting if self._is_new(each)]
        if not any(each.kind.ends_in_tool_result for each in self._all):
            pending += [each for each in self._all if each.kind.has_tools and each.requests < FEW_REQUESTS]

        is_pending = any(self._at - each.first_at <= patience(self._interval) for each in pending)
        return self._share(self._tested) >= VERIFIED_SHARE and not is_pending

    def checked(self) -> Checked:
        reasons = defaultdict[str, float](float)
        for each in self._untested:
            reason = each.bar or each.setback or _not_yet(each)
            reasons[reason] += each.tokens / self._total
        main = sorted(reasons.items(), key=lambda each: -each[1])[:REASONS_SHOWN]
        rounded = ((str(reason), round(share, 3)) for reason, share in main)

        wanted = list(self._wanted())
        plain = {each.kind for each in wanted if not each.above}
        followable = [each for each in self._all if not (each.bar or each.above)]
        return Checked(
            share=round(self._share(self._tested), 3),
            until=self._until,
            untested=tuple(each for each in rounded if each[1]),
            trouble=self._trouble(),
            wanted=tuple(dict.fromkeys(each.kind for each in wanted)),
            least_tokens=tuple(
                (each.kind, each.above) for each in wanted if each.above and each.kind not in plain
            ),
            next_up=tuple(each.kind for each in sorted(followable, key=lambda each: -self._urgency(each))),
            rotations=tuple((each.kind, each.rotation) for each in followable if each.rotation),
        )

    def _wanted(self) -> Iterable[_Kind]:
        """The heaviest first. Once little is left untested, only a doubt, a retry or a new kind is urgent."""
        left = self._share(self._waiting)
        for each in self._waiting:
            if each.is_doubted or self._is_new(each) or left > UNTESTED_SHARE:
                left -= each.tokens / self._total
                yield each

        # The schedule takes whatever request comes first, which is seldom of the main kind.
        for each in self._tested:
            is_old = self._at - (each.tried_at or 0) > MAIN_INTERVALS * patience(self._interval)
            if each.tries or (is_old and self._share([each]) > MAIN_SHARE):
                yield each

    def _trouble(self) -> str:
        barred = [each for each in self._untested if each.bar]
        if self._share(barred) > 1 - SMALLEST_SHARE and sum(each.requests for each in barred) >= FEW_REQUESTS:
            return f"None of the apps' requests can be followed up: {barred[0].bar}."

        # A relay may refuse only the follow-ups of the kinds that it cheats on.
        failing = [
            each
            for each in self._untested
            if each.tries >= MOST_TRIES and each.setback in (Setback.FAILED, Setback.NO_LIST)
        ]
        if self._share(failing) > 1 - VERIFIED_SHARE:
            return f"Follow-ups of {failing[0].kind} keep bringing no answer."
        return ""

    def _is_tested(self, each: _Kind) -> bool:
        if each.tested_at is None or self._at > self._until:
            return False
        if each.tests < MAIN_TESTS and self._share([each]) > MAIN_SHARE:
            return False
        return abs(self._at - each.tested_at) <= tested_for(self._interval)

    def _is_new(self, each: _Kind) -> bool:
        """Whether it matters, and has an API, a size or another trait that no tested kind has."""
        traits = {trait for tested in self._tested for trait in enumerate(astuple(tested.kind))}
        is_unlike = each.above > 0 or not traits >= set(enumerate(astuple(each.kind)))
        return self._weight(each) >= SMALLEST_SHARE and is_unlike

    def _urgency(self, each: _Kind) -> float:
        """This visits a kind as often as the root of its share, which finds a swapped token soonest."""
        age = tested_for(self._interval) if each.tried_at is None else self._at - each.tried_at
        return self._weight(each) * (abs(age) + self._interval) ** 2

    def _weight(self, each: _Kind) -> float:
        return max(each.tokens / self._total, DOUBTED_SHARE * each.is_doubted)

    def _share(self, kinds: Iterable[_Kind]) -> float:
        return sum(each.tokens for each in kinds) / self._total
