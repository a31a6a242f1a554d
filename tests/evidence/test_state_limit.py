import random

import msgspec

from servedby.detectors.window import MOST_SAMPLES, Billed, Labels, Measured, Window
from servedby.dialects.base import Api
from servedby.dialects.shape import Shape
from servedby.evidence.contents import Segment
from servedby.evidence.verify import _saved_state
from tests.support.timeline import PRO, Timeline


def varied_sample(rng):
    shape = Shape(Api.CHAT, rng.random() < 0.5, f"id{rng.randrange(20)}-", 24, tuple("abcdefghijklmnop"))
    labels = Labels(
        shape,
        model=f"model-{rng.randrange(40)}",
        system_fingerprint=rng.getrandbits(30),
        effort=rng.choice(["low", "high"]),
        has_tools=rng.random() < 0.5,
    )
    billed = Billed(rng.randrange(900, 1100), 500, 2000, 50, f"kind {rng.randrange(40)}")
    return labels, Measured(rng.randrange(1000, 32_000), billed, billed, rng.randrange(200, 4000))


def test_the_state_of_a_target_with_the_most_varied_traffic_is_within_the_limit():
    rng, target = random.Random(0), Timeline(model=PRO, api="chat").serve(PRO, 6)
    for _ in range(3):
        target.see(Window.of(MOST_SAMPLES, [varied_sample(rng) for _ in range(MOST_SAMPLES)]))

    segment = Segment(msgspec.Raw(msgspec.json.encode(target.state)), ())
    assert len(target.state.memories.cut_reasoning.groups) == 8
    assert _saved_state(segment, "journal") == target.state
