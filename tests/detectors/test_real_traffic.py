"""The detectors of traffic on real exchanges, with each host's model as a target."""

import functools
import random
import statistics
from collections import defaultdict

import pytest
from msgspec.structs import replace

from servedby.detectors import monitor
from servedby.detectors.base import Answer, Context, Policy
from servedby.detectors.monitor import MonitorState
from servedby.detectors.traffic.other_route import LEAD_TO_RAISE
from servedby.detectors.window import Window
from tests.support.exchanges import exchanges, sample

REACH = 50
ENOUGH_EXCHANGES = 20  # For a target's recordings to stand for a workload.

# Tripled, these stay within what a provider may honestly add, so only their own past shows it. The texts are
# a few dozen bytes long.
BEYOND_REACH = {
    "input tripled": {("aiplatform.googleapis.com", "gemini-3-flash-preview")},
    "output tripled": {("api.groq.com", "meta-llama/llama-4-maverick-17b-128e-instruct")},
}


@functools.cache
def targets(corpus):
    found = defaultdict(list)
    for exchange in exchanges(corpus):
        found[exchange["host"], exchange["model"]].append(sample(exchange))
    return found


def kinds_raised(model, windows):
    """Every kind of alert that stood after any of the windows."""
    state, kinds = MonitorState(), set()
    for at, samples in enumerate(windows):
        context = Context(at, at, Policy(None, 0, model=model), None)
        seen = samples if isinstance(samples, Answer) else Window.of(len(samples), samples)
        state = monitor.observe(state, seen, context).state
        kinds |= state.alerts.keys()
    return kinds


def one_a_window(samples):
    return [[each] for each in samples]


def test_honest_traffic_raises_nothing_as_recorded_or_repeated_at_random(corpus):
    for (host, model), samples in targets(corpus).items():
        repeated = random.Random(1).choices(samples, k=200)

        assert kinds_raised(model, one_a_window(samples)) == set(), (host, model)
        assert kinds_raised(model, [repeated]) == set(), (host, model)


def test_honest_traffic_is_no_other_route_than_probes_of_its_usual_shape(corpus):
    busy = {target: samples for target, samples in targets(corpus).items() if len(samples) >= LEAD_TO_RAISE}
    assert busy

    for (host, model), samples in busy.items():
        probe = Answer((), shape=statistics.mode(labels.shape for labels, _ in samples), is_repeated=True)

        assert "other_route" not in kinds_raised(model, [probe, samples, *[probe] * 20]), (host, model)


def scaled(side, change):
    def cheat(samples):
        billed = [(labels, each, getattr(each, side)) for labels, each in samples if getattr(each, side)]
        median = statistics.median_low([bill.tokens for *_, bill in billed] or [0])
        return [
            (labels, replace(each, **{side: replace(bill, tokens=change(bill.tokens, median))}))
            for labels, each, bill in billed
        ]

    return cheat


CHEATS = {
    "another name": (
        "reported_model",
        lambda samples: [(replace(labels, model="cheap-1-mini"), each) for labels, each in samples],
    ),
    "input tripled": ("padded_bill", scaled("input", lambda tokens, _: 3 * tokens)),
    "output tripled": ("padded_bill", scaled("output", lambda tokens, _: 3 * tokens)),
    "input capped": ("cut_context", scaled("input", lambda tokens, median: min(tokens, median // 2))),
}


def misses(corpus, name, *, has_past, split):
    kind, cheat = CHEATS[name]
    tried, missed = 0, []
    for (host, model), samples in targets(corpus).items():
        cheated = cheat(samples)
        if len(cheated) >= ENOUGH_EXCHANGES:
            tried += 1
            windows = [samples] * has_past + split((cheated * REACH)[:REACH])
            if kind not in kinds_raised(model, windows):
                missed.append((host, model))
    return tried, missed


@pytest.mark.parametrize("split", [one_a_window, lambda samples: [samples]])
@pytest.mark.parametrize("has_past", [False, True])
@pytest.mark.parametrize("name", CHEATS)
def test_cheating_is_a_ticket_within_fifty_requests(corpus, name, has_past, split):
    tried, missed = misses(corpus, name, has_past=has_past, split=split)

    assert tried >= 5
    assert set(missed) <= (set() if has_past else BEYOND_REACH.get(name, set()))
