"""Do apps' replies have a shape that the probes' replies never have?

A shape shows which software wrote a reply. If a router mixes hosts at random, probes meet each host about as
often as apps do. So a shape is a finding only if it leads a group of requests, with more than two thirds of
them, and a run of probes has missed it: each would do so with a chance of at most a third.
"""

import re

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.alert import Alert
from servedby.detectors.base import Context
from servedby.detectors.traffic.shares import ORDINARY_RUN, STALE_SECONDS
from servedby.dialects.shape import Shape
from servedby.units import DAY

LEAD_TO_RAISE = 15  # A reply of the leading shape adds one to its lead,
OTHER_SHAPE_COST = 2  # and any other takes this off.

MISSES_TO_RAISE = 6
MISSES_IF_PROBED = 18  # For a shape that probes have had, the test is repeated at every probe.
MOST_PROBES_ASKED = 24  # Probes that report no usage may never settle it.

# Where probes use another dialect, there is only the traffic's own past to compare with.
REPLIES_TO_SETTLE = 50
NEW_FOR_SECONDS = 7 * DAY

MOST_SHAPES = 12
ID_LENGTH_SLACK = 2  # One host's ids differ by that much.

# Usage fields that come and go with the model's reasoning or with Gemini's cache, and those that some hosts
# always send and others only for some requests.
# Codex's backend adds `attribution` unless the client asks it not to.
_COMES_AND_GOES = re.compile(
    r"(completion|output)_tokens_details|thoughts|reasoning|candidates|cached?[CT]|attribution"
)
_WITH_FEATURES = re.compile(
    r"(prompt|input)_tokens_details|(num_|prompt_)?cache|.*tool|iterations|speed|service"
)


class KnownShape(Struct, frozen=True, omit_defaults=True):
    shape: Shape
    first_at: float
    replies: int = 0
    is_newcomer: bool = False  # It appeared after another shape had settled.
    was_probed: bool = False
    misses: int = 0  # Probes with another shape, since it appeared or a probe last had it,
    probes: int = 0  # and all probes since then.
    later_replies: int = 0  # Since the first of those misses.
    absent: int = 0  # Replies of other shapes since its latest,
    gap: float = 0.0  # and a moving average of that.
    accepted: bool = False


class Leader(Struct, frozen=True, omit_defaults=True):
    shape: Shape
    seen_at: float = 0.0
    lead: int = 0
    replies: int = 0
    leads: bool = False


class ShapeMemory(Struct, frozen=True, omit_defaults=True):
    probed: tuple[Shape, ...] = ()  # The latest is last, as in `known`.
    known: tuple[KnownShape, ...] = ()
    leaders: dict[str, Leader] = {}  # By group of requests.


def could_share_route(reply: Shape, probe: Shape) -> bool:
    has_other_fields = reply.usage_fields and probe.usage_fields and _telling_fields(reply, probe)
    return _has_same_ids(reply, probe) and not has_other_fields


def _has_same_ids(first: Shape, second: Shape) -> bool:
    is_as_long = abs(first.id_length - second.id_length) <= ID_LENGTH_SLACK
    return is_as_long and (first.api, first.id_prefix) == (second.api, second.id_prefix)


def _telling_fields(reply: Shape, probe: Shape) -> list[str]:
    """Gateways rebuild the usage of a stream, so a field is missed only where both or neither are streams."""
    added = {field for field in reply.usage_fields if field not in probe.usage_fields}
    missing = set(probe.usage_fields) - set(reply.usage_fields) if reply.stream == probe.stream else set()
    telling = missing | {field for field in added if not _WITH_FEATURES.match(field)}
    return sorted(field for field in telling if not _COMES_AND_GOES.match(field))


class Shapes:
    """A working copy of the memory."""

    def __init__(self, memory: ShapeMemory, context: Context) -> None:
        self.probed = memory.probed
        self.known = {each.shape: each for each in memory.known}
        self.leaders = {
            group: each for group, each in memory.leaders.items() if context.at - each.seen_at < STALE_SECONDS
        }
        self._context = context

    def note_probe(self, probe: Shape) -> None:
        self.probed = (*(each for each in self.probed if each != probe), probe)[-MOST_SHAPES:]
        for shape, known in self.known.items():
            if shape.api is not probe.api:
                continue
            if not could_share_route(shape, probe):
                self.known[shape] = replace(known, misses=known.misses + 1, probes=known.probes + 1)
            elif _is_confirmed_by(shape, probe):
                self.known[shape] = replace(known, was_probed=True, misses=0, probes=0, later_replies=0)
            else:
                self.known[shape] = replace(known, probes=known.probes + 1)

    def note_reply(self, shape: Shape, groups: tuple[str, ...], turn: int) -> bool:
        """Return whether a new shape has just taken over."""
        known = self._recognise(shape)
        # A router keeps a conversation on one of its hosts, so only the first request is a draw from its mix.
        gain = not (known.was_probed and turn)
        has_taken_over = False
        for group in groups:
            before = self.leaders.get(group) or Leader(known.shape)
            if before.shape != known.shape:
                if before.lead > OTHER_SHAPE_COST:
                    self.leaders[group] = replace(before, lead=before.lead - OTHER_SHAPE_COST)
                    continue
                before = Leader(known.shape)

            lead = before.lead + gain if before.lead < LEAD_TO_RAISE else LEAD_TO_RAISE
            leads = before.leads or lead == LEAD_TO_RAISE
            self.leaders[group] = Leader(known.shape, self._context.at, lead, before.replies + 1, leads)
            has_taken_over |= leads and not before.leads and self._is_new(known) and not known.was_probed
        return has_taken_over

    def accept(self) -> None:
        for _, _, known in self._leading():
            if self._is_unexplained(known):
                self.known[known.shape] = replace(known, accepted=True)

    def doubted(self) -> set[Shape]:
        """The leading shapes that more probes would settle."""
        return {
            known.shape
            for _, _, known in self._leading()
            if self._is_comparable(known)
            and not (known.accepted or self._is_unexplained(known))
            and known.probes < MOST_PROBES_ASKED
            and (not known.was_probed or min(known.misses, known.later_replies) >= MISSES_TO_RAISE)
        }

    def alert(self) -> Alert | None:
        found = [
            (group, leader, known) for group, leader, known in self._leading() if self._is_unexplained(known)
        ]
        if not found:
            return None

        group, leader, known = max(found, key=lambda each: (each[1].replies, -len(each[0])))
        if self._is_comparable(known):
            other, whose = self.probed[-1], f"the latest {known.misses} probes"
        else:
            others = (each for each in self.known.values() if each.shape.api is known.shape.api)
            other, whose = min(others, key=lambda each: each.first_at).shape, "earlier requests"

        difference = f"{known.shape}, not {other}"
        if _has_same_ids(known.shape, other):
            difference = (
                f"they differ in the usage's {', '.join(_telling_fields(known.shape, other)) or 'fields'}"
            )
        summary = f"Replies to {leader.replies:,} sampled {group} have another shape than those to {whose}"
        return self._context.alert(f"{summary}: {difference}.", after=known.shape)

    def _recognise(self, shape: Shape) -> KnownShape:
        if shape in self.known:
            known = self.known.pop(shape)
        elif alike := [each for each in self.known if self._is_alike(shape, each)]:
            known = self.known.pop(alike[0])
        else:
            earlier = sum(each.replies for each in self.known.values() if each.shape.api is shape.api)
            known = KnownShape(
                shape, self._context.at, 0, earlier >= REPLIES_TO_SETTLE, self._has_probe(shape)
            )

        for other, each in self.known.items():
            self.known[other] = replace(each, absent=each.absent + 1)
        known = self.known[known.shape] = replace(
            known,
            replies=known.replies + 1,
            later_replies=known.later_replies + bool(known.misses),
            absent=0,
            gap=round(known.gap + (known.absent - known.gap) / LEAD_TO_RAISE, 2),
        )
        if len(self.known) > MOST_SHAPES:
            del self.known[next(iter(self.known))]
        return known

    def _has_probe(self, shape: Shape) -> bool:
        return any(could_share_route(shape, each) and _is_confirmed_by(shape, each) for each in self.probed)

    def _is_alike(self, shape: Shape, known: Shape) -> bool:
        """They differ at most in fields that only some requests bring, and probes match both or neither."""
        differing = set(shape.usage_fields) ^ set(known.usage_fields) if shape.usage_fields else ()
        return (
            _has_same_ids(shape, known)
            and all(_WITH_FEATURES.match(field) or _COMES_AND_GOES.match(field) for field in differing)
            and (not differing or self._has_probe(shape) == self._has_probe(known))
        )

    def _leading(self) -> list[tuple[str, Leader, KnownShape]]:
        """A group with few requests keeps its leader long after that shape has gone, so that is checked."""
        return [
            (group, leader, known)
            for group, leader in self.leaders.items()
            if leader.leads
            and (known := self.known.get(leader.shape))
            and known.absent < ORDINARY_RUN * (1 + known.gap)
        ]

    def _is_comparable(self, known: KnownShape) -> bool:
        return bool(self.probed) and self.probed[-1].api is known.shape.api

    def _is_new(self, known: KnownShape) -> bool:
        return known.is_newcomer and self._context.at - known.first_at < NEW_FOR_SECONDS

    def _is_unexplained(self, known: KnownShape) -> bool:
        if known.accepted:
            return False
        if not self._is_comparable(known):
            return bool(self.probed) and self._is_new(known)
        if known.was_probed:  # The provider may have changed for everyone while no requests came.
            return known.misses >= MISSES_IF_PROBED and known.later_replies >= LEAD_TO_RAISE
        return known.misses >= MISSES_TO_RAISE


def _is_confirmed_by(shape: Shape, other: Shape) -> bool:
    """A reply without usage says nothing of another's usage fields."""
    return bool(other.usage_fields) or not shape.usage_fields
