"""Is some kind of request served by something else than the rest, or than the probes?

Three tests ask that, each in its own file: of the counts that jump in a conversation, of the signs that go
with one kind of request, and of the shapes of replies.
"""

from msgspec import field
from msgspec.structs import replace

from servedby.detectors.base import Accepted, Answer, Context, Detector, Finding, Observation, Topic, Want
from servedby.detectors.traffic.routes import contrasts, jumps
from servedby.detectors.traffic.routes.shapes import ShapeMemory, Shapes
from servedby.detectors.traffic.shares import groups_of
from servedby.detectors.verdict import TrafficState
from servedby.detectors.window import Window


class RouteMemory(ShapeMemory, frozen=True, omit_defaults=True):
    steps: jumps.JumpMemory = jumps.JumpMemory()
    signs: contrasts.Contrasts = field(default_factory=dict)


def step(memory: RouteMemory, seen: Observation, context: Context) -> Finding[RouteMemory]:
    shapes, steps, signs = Shapes(memory, context), memory.steps, contrasts.fresh(memory.signs, context.at)
    # A window asks for probes once, and each probe for the next.
    doubted_shapes = set() if isinstance(seen, Answer) else shapes.doubted()

    has_new_shape = False
    if isinstance(seen, Window):
        for labels, sample in seen.samples():
            has_new_shape |= shapes.note_reply(labels.shape, groups_of(labels), sample.counts.turn)
            steps = jumps.note(steps, labels, sample, context.at)
            contrasts.note(signs, labels, sample, context.at)
    elif isinstance(seen, Answer) and seen.shape:
        shapes.note_probe(seen.shape)
    elif isinstance(seen, Accepted):
        shapes.accept()
        steps, signs = jumps.accept(steps), contrasts.accept(signs)

    alert, doubts = shapes.alert(), jumps.doubted(steps, context.at)
    rule = jumps.finding(steps, context.at)
    if rule and rule.by_size and context.verdict.alert("cut_context"):
        rule = None  # A relay that drops old turns makes the count fall at one size too.
    if rule:
        alert = context.alert(rule.summary, after=rule.name, proof=rule.proof)
    elif found := contrasts.finding(signs):
        alert, doubts = context.alert(found[0], proof=found[1]), doubts | found[2]

    wants = Want.PROBE if has_new_shape or shapes.doubted() - doubted_shapes else Want.NOTHING
    if alert and doubts and not context.standing:
        wants |= Want.FOLLOW_UP

    steps = replace(steps, raised=rule.name if rule else "")
    return Finding(
        RouteMemory(shapes.probed, tuple(shapes.known.values()), shapes.leaders, steps, signs),
        alert,
        wants,
        TrafficState.DIVERGES if alert else TrafficState.UNCHECKED,
        doubts=tuple(sorted(doubts)),
    )


DETECTOR = Detector(
    kind="other_route",
    version=2,
    topic=Topic.TRAFFIC,
    memory=RouteMemory,
    step=step,
    advice=(
        "The probes' verdict may not hold for these requests. "
        "Ask the provider how it routes. If `follow_up` is on, it will name the model that apps get."
    ),
    follows_model=True,
    reads=("cut_context",),
)
