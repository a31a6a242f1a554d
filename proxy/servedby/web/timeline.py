"""A target's verdicts over time, as coordinates. Both directions run from 0 to 100, and y runs downwards."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise

import msgspec

from servedby.fingerprint.reading import NOT_MODEL, UNKNOWN
from servedby.fingerprint.scoring import Decision
from servedby.store.journal import NO_EVIDENCE, ROUND, TIMELINE_POINTS, Point
from servedby.web.axis import TimeAxis
from servedby.web.markup import model_name

MOST_LANES = 6
SHORTEST_MARK = 0.15  # As a share of a lane's height. An unsure reading must still show.
NARROWEST_SPAN = 0.25  # So that an hour's mismatch still shows in a year.
DENSE_FROM = 150  # With more points than this, thick strokes would run together.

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
    traffic: list[Span]
    score: str  # An SVG path.
    highest_score: float
    alarm_line: float
    is_dense: bool


class _Held(msgspec.Struct, frozen=True):
    point: Point
    until: float


def timeline(points: Sequence[Point], now: float, fresh_for: float, expected: str | None) -> Timeline | None:
    """A verdict is drawn until the next, or until its evidence went stale. So an outage shows as a gap."""
    if not points:
        return None

    # Half a step of room, so that the first mark does not sit on the frame.
    first = min(point.at for point in points)
    axis = TimeAxis.covering(first - (now - first) / len(points) / 2, now)
    stretches = _unbroken(_held(points, axis, fresh_for))

    highest = max(point.drift_score for point in points)
    ceiling = min(max(1.1 * highest, LOWEST_CEILING), HIGHEST_CEILING)
    return Timeline(
        axis=axis,
        lanes=_lanes(points, _spans(stretches, axis, lambda point: point.attribution), axis, expected),
        identity=_spans(stretches, axis, lambda point: point.identity),
        drift=_spans(stretches, axis, lambda point: point.drift),
        traffic=_spans(stretches, axis, lambda point: point.traffic),
        score="".join(_score_line(stretch, axis, ceiling) for stretch in stretches),
        highest_score=highest,
        alarm_line=_height(1 / ceiling),
        is_dense=len(points) > DENSE_FROM,
    )


def _held(points: Sequence[Point], axis: TimeAxis, fresh_for: float) -> list[_Held]:
    """Only a round with evidence keeps a verdict fresh."""
    answered = [point for point in points if point.kind == ROUND and point.decision != NO_EVIDENCE]
    stale_after = {point.position: point.at + fresh_for for point in answered}

    # Thinning leaves up to two slices of time between rounds. Such a gap is no outage, and is a pixel or two.
    thinned_gap = 2 * (axis.end - axis.start) / TIMELINE_POINTS
    for point, later in pairwise(answered):
        if later.at - point.at <= fresh_for + thinned_gap:
            stale_after[point.position] = max(later.at, point.at + fresh_for)

    held, stale_at = [], 0.0
    for point, ends_at in zip(points, [*(each.at for each in points[1:]), axis.end], strict=True):
        stale_at = stale_after.get(point.position, stale_at)
        if point.at < stale_at:
            held.append(_Held(point, min(ends_at, stale_at)))
    return held


def _unbroken(held: list[_Held]) -> list[list[_Held]]:
    stretches: list[list[_Held]] = []
    for each in held:
        if not stretches or stretches[-1][-1].until < each.point.at:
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
    if failed := [point for point in rounds if point.decision == NO_EVIDENCE]:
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
