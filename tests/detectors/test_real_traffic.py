"""The detectors of traffic on real exchanges, with each host's model as a target."""

import functools
import json
import random
import statistics

import pytest
from msgspec.structs import replace

from benchmarks.bill_figures import as_writes, ends_in_result, input_of, scaled
from benchmarks.conversations import Watch, replay_session
from servedby.detectors.base import Answer
from servedby.detectors.traffic.routes.shapes import LEAD_TO_RAISE
from tests.support.exchanges import exchanges, recorded


@functools.cache
def targets(corpus):
    """Each one's samples."""
    watches, found = {}, {}
    for exchange in (*exchanges(corpus), *exchanges(corpus, "mirascope.jsonl.zst")):
        key = exchange["host"], exchange["model"]
        if "count" not in exchange["path"].lower() and not exchange["path"].endswith("input_tokens"):
            watch = watches[key] = watches.get(key) or Watch(exchange["model"])
            request, reply = json.dumps(exchange["request"]).encode(), exchange["body"].encode()
            found.setdefault(key, []).append(watch.measure(exchange["path"], request, reply))
    return found


def raised(model, samples, size=10):
    watch = Watch(model)
    for start in range(0, len(samples), size):
        watch.take(samples[start : start + size])
    return watch.raised


def test_honest_traffic_raises_nothing_as_recorded_or_repeated_at_random(corpus):
    for (host, model), samples in targets(corpus).items():
        assert raised(model, samples, size=1) == {}, (host, model)
        assert raised(model, random.Random(1).choices(samples, k=300), size=20) == {}, (host, model)


def test_honest_traffic_is_no_other_route_than_probes_of_its_usual_shape(corpus):
    busy = {target: samples for target, samples in targets(corpus).items() if len(samples) >= LEAD_TO_RAISE}
    assert busy

    for (host, model), samples in busy.items():
        probe = Answer((), shape=statistics.mode(labels.shape for labels, _ in samples), is_repeated=True)
        watch = Watch(model)
        watch.see(probe)
        watch.take(samples)
        for _ in range(20):
            watch.see(probe)

        assert "other_route" not in watch.raised, (host, model)


@pytest.mark.parametrize(("side", "factor", "within"), [("sealed", 2, 30), ("output", 1.1, 25)])
def test_real_counts_that_are_padded_are_a_ticket(corpus, side, factor, within):
    tried = 0
    for (host, model), samples in targets(corpus).items():
        padded = [
            (
                labels,
                replace(
                    each,
                    counts=replace(each.counts, **{side: replace(bill, tokens=round(factor * bill.tokens))}),
                ),
            )
            for labels, each in samples
            if (bill := getattr(each.counts, side)) and bill.tokens >= 100
        ]
        is_known = model.startswith(("gpt-5", "gemini") if side == "sealed" else "gpt-4")
        if is_known and len(padded) >= 5:
            tried += 1
            assert "padded_bill" in raised(model, (padded * within)[:within], size=1), (host, model)
    assert tried >= 2


def session(corpus, length, *change):
    return replay_session(Watch("claude-opus-4-5"), recorded(corpus, "agent_session.jsonl")[:length], *change)


def test_a_real_session_raises_nothing_and_every_step_is_followed(corpus):
    watch = session(corpus, None)

    assert watch.raised == {}
    assert all(sample.counts.step for _, sample in watch.samples[1:])


@pytest.mark.parametrize("factor", [0.95, 1.05])
@pytest.mark.parametrize(
    ("is_hit", "words"),
    [
        (lambda line, _: ends_in_result(line), "Requests that end in a tool result"),
        (
            lambda _, usage: input_of(usage) > 100_000,
            "Requests of over about 99,000 tokens",
        ),
        # The step that passes this size adds a reply of 15,000 tokens.
        (lambda _, usage: input_of(usage) > 60_000, "Requests of over about 51,000 tokens"),
    ],
)
def test_a_kind_of_request_in_a_real_session_that_counts_a_twentieth_off_diverges(
    corpus, factor, is_hit, words
):
    watch = session(
        corpus, 70, lambda _, line, usage: scaled(usage, factor) if is_hit(line, usage) else usage
    )

    assert watch.raised.keys() == {"other_route"}
    assert watch.alerts["other_route"].summary.startswith(words)
    assert watch.state.verdict.traffic == "diverges"


@pytest.mark.parametrize(
    ("kind", "length", "change"),
    [
        ("cache_misses", 30, lambda _, __, usage: as_writes(usage)),
        ("cache_misses", 30, lambda number, _, usage: as_writes(usage) if number % 5 < 3 else usage),
        ("padded_bill", 30, lambda _, __, usage: scaled(usage, 1.4)),
        ("padded_bill", 30, lambda _, __, usage: scaled(usage, 1.5, ["output_tokens"])),
        ("padded_bill", 70, lambda number, _, usage: scaled(usage, 1.25, usage) if number >= 30 else usage),
        ("padded_bill", 70, lambda at, _, usage: scaled(usage, 1.25 if at >= 30 else 1, ["output_tokens"])),
        ("cut_context", 50, lambda _, __, usage: scaled(usage, min(1, 70_000 / input_of(usage)))),
    ],
)
def test_cheating_in_a_real_session_is_a_ticket(corpus, kind, length, change):
    assert kind in session(corpus, length, change).alerts
