import random

import msgspec

from servedby.audit.journal import Restart, entry_of
from servedby.conversations.counts import Billed, Counts, Growth, Parts, Prefix
from servedby.conversations.kind import RequestKind
from servedby.detectors.table import DETECTORS
from servedby.detectors.window import MOST_SAMPLES, Labels, Sample, Window
from servedby.dialects.base import Api
from servedby.dialects.shape import Shape
from servedby.dialects.usage import Usage
from servedby.evidence.contents import Segment
from servedby.evidence.replay import _saved_state
from tests.support.timeline import PRO, Timeline


def varied_sample(rng):
    shape = Shape(Api.CHAT, rng.random() < 0.5, f"id{rng.randrange(20)}-", 24, tuple("abcdefghijklmnop"))
    labels = Labels(
        shape,
        model=f"model-{rng.randrange(40)}",
        system_fingerprint=rng.getrandbits(30),
        effort=rng.choice(["low", "high"]),
        kind=RequestKind(Api.CHAT, *(rng.random() < 0.5 for _ in range(3)), size=rng.randrange(4)),
    )
    billed = Billed(rng.randrange(100, 4000), 1000, 900, 1500, 50, Parts(1000, 500, 20, 30, 0, 0))
    step, prefix = Growth(20_000, billed, rng.randint(-1, 1), 500), Prefix(20_000, False)
    counts = Counts(
        rng.getrandbits(32), 0, billed, step, prefix, output=billed, reasoning=billed.tokens, sealed=billed
    )
    return labels, Sample(
        "r" * 80, rng.getrandbits(32), Usage(rng.randrange(300_000), cached_tokens=10), None, counts
    )


def test_the_state_of_a_target_with_the_most_varied_traffic_is_within_the_limit():
    rng, target = random.Random(0), Timeline(model=PRO, api="chat").serve(PRO, 6)
    for _ in range(3):
        target.see(Window.of(MOST_SAMPLES, [varied_sample(rng) for _ in range(MOST_SAMPLES)]))

    segment = Segment(
        msgspec.Raw(msgspec.json.encode(target.state)), (entry_of(target.steps[-1], 0, 0, Restart(), None),)
    )
    assert len(target.state.memories.cut_reasoning.groups) == 8
    assert _saved_state(segment, "journal", frozenset(DETECTORS)) == target.state
