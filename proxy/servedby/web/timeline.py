"""A target's verdicts over time, as coordinates. Both directions run from 0 to 100, and y runs downwards."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise

import msgspec

from servedby.fingerprint.reading import NOT_MODEL, UNKNOWN
from servedby.fingerprint.scoring import Decision
from servedby.store.journal import ROUND, Point
from servedby.web.axis import TimeAxis
from servedby.web.markup import model_name

MOST_LANES = 6
SHORTEST_MARK = 0.15  # Of a lane's height, so that an unsure reading still shows.
NARROWEST_SPAN = 0.25  # So that an hour's mismatch still shows in a year.

# The drift score's alarm line is at 1. The plot leaves room above it, and cuts off what would flatten it.
LOWEST_CEILING, HIGHEST_CEILING = 1.4, 3.0

_WITHOUT_MODEL: dict[str | None, str] = {Decision.UNKNOWN: UNKNOWN, Decision.NOT_MODEL: NOT_MODEL}


class Span(msgspec.Struct, frozen=True):
    """A stretch of time in one state."""

    state: str
    start: float
    end: float
    place: float
    width: float


class Lane(msgspec.Struct, frozen=True):
    """The rounds that read as one model, and the stretches for which it was the confirmed attribution."""

    label: str
    rounds: int
    marks: str  # An SVG path.
    confirmed: list[Span]
    is_expected: bool = False


class Timeline(msgspec.Struct, frozen=True):
    axis: TimeAxis
    lanes: list[Lane]
    identity: list[Span]
    drift: list[Span]
    score: str  # An SVG path.
    highest_score: float
    alarm_line: float
    is_thinned: bool
    is_dense: bool


class _Held(msgspec.Struct, frozen=True):
    point: Point
    until: float


def timeline(points: Sequence[Point], now: float, fresh_for: float, expected: str | None) -> Timeline | None:
    """A verdict is drawn until the next, or until it went stale. So an outage shows as a gap."""
    if not points:
        return None

    # Half a step of room, so that the first mark does not sit on the frame.
    first = min(point.at for point in points)
    axis = TimeAxis.covering(first - (now - first) / len(points) / 2, now)
    stretches = _unbroken(_held(points, axis.end, fresh_for))

    highest = max(point.drift_score for point in points)
    ceiling = min(max(1.1 * highest, LOWEST_CEILING), HIGHEST_CEILING)
    return Timeline(
        axis=axis,
        lanes=_lanes(points, _spans(stretches, axis, lambda point: point.attribution), axis, expected),
        identity=_spans(stretches, axis, lambda point: point.identity),
        drift=_spans(stretches, axis, lambda point: point.drift),
        score="".join(_score_line(stretch, axis, ceiling) for stretch in stretches),
        highest_score=highest,
        alarm_line=_height(1 / ceiling),
        is_thinned=points[-1].position - points[0].position >= len(points),
        is_dense=len(points) > 150,
    )


def _held(points: Sequence[Point], end: float, fresh_for: float) -> list[_Held]:
    """Rounds that were thinned out are taken to have kept the verdict fresh. A failed one does not."""
    held, stale_at, skipped = [], 0.0, True
    for point, later in zip(points, [*points[1:], None], strict=True):
        steps = later.position - point.position if later else 1
        if point.decision != Decision.UNSCORABLE or skipped or steps > 1:
            stale_at = point.at + steps * fresh_for
        if point.at < stale_at:
            held.append(_Held(point, min(later.at if later else end, stale_at)))
        skipped = steps > 1
    return held


def _unbroken(held: list[_Held]) -> list[list[_Held]]:
    stretches = [[held[0]]]
    for earlier, each in pairwise(held):
        if earlier.until < each.point.at:
            stretches.append([])
        stretches[-1].append(each)
    return stretches


def _spans(
    stretches: list[list[_Held]], axis: TimeAxis, state_of: Callable[[Point], str | None]
) -> list[Span]:
    spans = []
    for stretch in stretches:
        for state, group in groupby(stretch, lambda each: state_of(each.point)):
            run = list(group)
            start, end = run[0].point.at, run[-1].until
            width = round(max(axis.place(end) - axis.place(start), NARROWEST_SPAN), 2)
            if state is not None:
                spans.append(Span(state, start, end, min(axis.place(start), 100 - width), width))

    # A short span is drawn wider than it was, so it must come after the neighbours that it overlaps.
    return sorted(spans, key=lambda span: -span.width)


def _lanes(
    points: Sequence[Point], confirmed: list[Span], axis: TimeAxis, expected: str | None
) -> list[Lane]:
    rounds = [point for point in points if point.kind == ROUND]
    readings = Counter(name for point in rounds if (name := _reading(point)))
    attributed = {span.state for span in confirmed}
    ranked = sorted(
        attributed | readings.keys() | ({expected} if expected else set()),
        key=lambda name: (name != expected, name not in attributed, -readings[name], name),
    )
    named, others = ranked[:MOST_LANES], set(ranked[MOST_LANES:])

    def lane(label: str, names: set[str]) -> Lane:
        own = [point for point in rounds if _reading(point) in names]
        spans = [span for span in confirmed if span.state in names]
        return Lane(label, len(own), _marks(own, axis), spans, is_expected=names == {expected})

    lanes = [lane(model_name(name), {name}) for name in named]
    if others:
        lanes.append(lane("other models", others))
    if failed := [point for point in rounds if point.decision == Decision.UNSCORABLE]:
        lanes.append(Lane("no usable answer", len(failed), _marks(failed, axis), []))
    return lanes


def _reading(point: Point) -> str | None:
    return _WITHOUT_MODEL.get(point.decision, point.prediction)


def _marks(rounds: Sequence[Point], axis: TimeAxis) -> str:
    """An upright stroke for each round, as tall as the bank was sure."""

    def share(point: Point) -> float:
        is_named = point.probability is not None and point.decision not in _WITHOUT_MODEL
        return max(point.probability or 0, SHORTEST_MARK) if is_named else 1

    return "".join(f"M{axis.place(point.at):g} 100V{_height(share(point)):g}" for point in rounds)


def _score_line(stretch: list[_Held], axis: TimeAxis, ceiling: float) -> str:
    corners = [(each.point.at, each.point.drift_score) for each in stretch]
    corners.append((stretch[-1].until, stretch[-1].point.drift_score))
    return "M" + "L".join(f"{axis.place(at):g} {_height(score / ceiling):g}" for at, score in corners)


def _height(share: float) -> float:
    return round(100 * (1 - min(max(share, 0), 1)), 1)
