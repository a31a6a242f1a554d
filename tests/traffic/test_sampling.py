import gzip
import json
import random

import msgspec
import pytest

from servedby.config.schema import Target
from servedby.detectors.window import MOST_SAMPLES, Labels, Sample, Window
from servedby.dialects.base import Api
from servedby.dialects.shape import Shape
from servedby.replies.result import ReplyCheck
from servedby.traffic.sampling import worker
from servedby.traffic.sampling.sampler import Sampler
from servedby.traffic.tally import MOST_REPORTED_MODELS
from tests.traffic import samples
from tests.traffic.rig import MODEL, upstream_at
from tests.traffic.sockets import reply, request, until
from tests.traffic.test_ledger import scrape

PROSE = "The committee met on a wet morning, and agreed to leave the harbour as it was. " * 50
USER = {"role": "user", "content": PROSE}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {}}}


def ask(api="chat", *lines, **fields):
    body = {"input" if api == "responses" else "messages": [USER]} | fields | {"model": MODEL}
    return request(samples.PATHS[api], json.dumps(body).encode(), *lines)


async def settled(rig):
    await rig.outcomes()
    await until(lambda: not rig.plane.measuring.waiting)


async def window_of(rig, sends, answer):
    await rig.exchange(sends, answer)
    await settled(rig)
    return rig.plane.take_window("flagship")


@pytest.mark.parametrize("api", samples.PATHS)
async def test_a_window_measures_a_request_and_a_whole_long_stream_and_holds_no_text(rig, api):
    await rig.start()
    events = samples.opening(api) + samples.token(api, "harbour ") * 500 + samples.ending(api)

    window = await window_of(rig, ask(api, service_tier="flex", tools=[TOOL]), samples.streamed_reply(events))

    [(labels, sample)] = window.samples()
    assert (labels.model, labels.asked_tier, labels.kind.has_tools, labels.shape.api) == (
        "v1",
        "flex",
        True,
        api,
    )
    assert (sample.counts.input.tokens, sample.counts.input.text) == (11, 901)
    assert (sample.counts.output.tokens, sample.counts.output.text) == (7, 502)

    stored = msgspec.json.encode(window)
    assert b"harbour" not in stored
    assert msgspec.json.decode(stored, type=Window) == window
    assert rig.plane.take_window("flagship") is None
    assert rig.plane.memory.used == 0


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"messages": 5, "tools": [1]}),
        ("chat", {"web_search_options": {}}),
        ("chat", {"messages": [{"role": "user", "content": [[[[[[[[[[[[]]]]]]]]]]]] * 20_000}]}),
        ("responses", {"previous_response_id": "resp_1"}),
        ("responses", {"truncation": "auto"}),
        ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
    ],
)
async def test_input_that_the_request_does_not_show_is_not_measured(rig, api, fields):
    await rig.start()

    window = await window_of(rig, ask(api, **fields), samples.whole_reply(samples.document(api)))

    assert [sample.counts.input for _, sample in window.samples()] == [None]


@pytest.mark.parametrize(("thinking", "reasoning"), [("adaptive", None), ("disabled", 0)])
async def test_output_beyond_the_text_may_be_reasoning_that_a_gateway_stripped(rig, thinking, reasoning):
    await rig.start()
    answer = samples.document("messages", usage={"input_tokens": 11, "output_tokens": 900})

    window = await window_of(rig, ask("messages", thinking={"type": thinking}), samples.whole_reply(answer))

    assert [sample.counts.reasoning for _, sample in window.samples()] == [reasoning]


async def test_neither_a_key_that_comes_back_as_the_model_nor_an_apps_words_in_a_setting_are_kept(rig):
    await rig.start()
    sends = ask("chat", b"Authorization: Bearer sk-planted-key", service_tier="a planted prompt")
    answer = samples.document(model="for sk-planted-key\n", system_fingerprint="sk-planted-key")

    window = await window_of(rig, sends, samples.whole_reply(answer))

    assert "planted" not in f"{window} {scrape(rig.ledger)}"
    assert window.labels[0].model == "for [key]"


async def test_reported_names_are_counted_up_to_a_cap(rig):
    await rig.start()

    for number in (0, *range(MOST_REPORTED_MODELS + 2)):
        await rig.exchange(ask(), samples.whole_reply(samples.document(model=f"m{number}")))
    await rig.outcomes()

    metrics = scrape(rig.ledger)
    assert metrics["servedby_reported_models_total", MODEL, "m0", "main"] == 2
    assert metrics["servedby_reported_models_total", MODEL, "other", "main"] == 2


async def test_a_refusal_is_no_sample_and_a_rate_limit_is_remembered(rig):
    await rig.start()
    assert rig.plane.take_rate_limit("main", of_probe_key=False) is None

    assert await window_of(rig, ask(), reply(status="429 Too Many Requests")) is None
    assert [rig.plane.take_rate_limit("main", of_probe_key=False) for _ in range(2)] == [0, None]


async def test_a_reply_that_finds_no_room_in_memory_is_forwarded_unread(rig):
    await rig.start()
    rig.plane.memory.most_bytes = 30_000
    document = samples.document(padding="x" * 20_000)

    _, answer = await rig.exchange(samples.ask(), samples.whole_reply(document))

    assert (answer.body, await rig.outcome()) == (document, "ok")
    assert rig.ledger.tallies()["main", MODEL].unobserved == 1

    window = await window_of(rig, samples.ask(), samples.whole_reply(samples.document()))
    assert window.inputs[0].bar == "their replies can't be read"


@pytest.mark.parametrize(("seconds_apart", "sampled"), [(30, 3000), (0.05, MOST_SAMPLES + 4)])
def test_heavy_traffic_is_sampled_for_the_journal_and_all_its_input_is_counted(seconds_apart, sampled):
    now, windows = 0, []
    sampler = Sampler(lambda: now)
    for step in range(3000):
        now = step * seconds_apart
        sampler.add_unmeasured(5)
        sampler.add(Labels(Shape(Api.CHAT, False)), Sample(), "", 10)
        windows.append(sampler.take_window() if step % 600 == 599 else None)

    windows = list(filter(None, windows))
    assert sum(len(window.sampled) for window in windows) == sampled
    assert sum(each.tokens for window in windows for each in window.inputs) == 45_000


async def test_targets_that_are_pinned_to_different_hosts_get_only_their_own_traffic(rig):
    rig.upstream = await rig.server()
    pins = {"fast": {"order": ["Groq"]}, "cheap": {"only": ["deepinfra"]}, "any": None}
    targets = [
        Target(model=MODEL, name=name, body={"provider": pin} if pin else {}) for name, pin in pins.items()
    ]
    await rig.serve({"main": upstream_at(rig.upstream.url)}, targets)

    for pin in ({"only": ["groq"], "allow_fallbacks": False}, pins["fast"], pins["cheap"], {"sort": "price"}):
        await rig.exchange(ask(provider=pin), samples.whole_reply(samples.document()))
    await settled(rig)

    assert [rig.plane.take_window(name).requests for name in pins] == [2, 1, 1]


@pytest.mark.parametrize("is_measured", [True, False])
async def test_a_stream_without_usage_is_estimated_even_if_the_queue_drops_it(rig, monkeypatch, is_measured):
    monkeypatch.setattr(worker, "MOST_WAITING", int(is_measured))
    await rig.start()
    events = samples.opening("chat") + samples.token("chat", " word") * 500 + b"data: [DONE]\n\n"

    await window_of(rig, ask(), samples.streamed_reply(events))

    tally, measuring = rig.ledger.tallies()["main", MODEL], rig.plane.measuring
    assert (tally.unreported, tally.estimates, tally.input_tokens) == (1, 1, 0)
    assert tally.estimated_input_tokens == pytest.approx(901, rel=0.15)
    assert tally.estimated_output_tokens == pytest.approx(500, rel=0.1 if is_measured else 0.25)
    assert (measuring.measured, measuring.dropped) == (is_measured, not is_measured)


async def test_a_compressed_request_is_counted_with_the_models_own_tokenizer(rig, tmp_path):
    words = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    file = tmp_path / "tokenizer.json"
    file.write_text(
        json.dumps({"version": "1.0", "model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}})
    )
    rig.upstream = await rig.server()
    await rig.serve(
        {"main": upstream_at(rig.upstream.url)}, [Target(model=MODEL, name="flagship", tokenizer=file)]
    )
    body = gzip.compress(json.dumps({"model": MODEL, "messages": [USER]}).encode())

    sends = request(samples.PATHS["chat"], body, b"Content-Encoding: gzip")
    [(_, sample)] = (await window_of(rig, sends, samples.whole_reply(samples.document()))).samples()

    assert sample.counts.input.text == len(PROSE.split())
    assert sample.counts.input.least > 0.97 * len(PROSE.split())


def kept_of(sampler, checks):
    for check in checks:
        sampler.add(Labels(Shape(Api.CHAT, False)), Sample(reply=check), "", 10)
    window = sampler.take_window()
    return [sample for _, sample in window.samples()] if window else []


def test_a_busy_target_journals_every_exchange_for_a_while_once_something_new_shows():
    sampler, honest, swapped = Sampler(lambda: 0), ReplyCheck(signed_by="a"), ReplyCheck(signed_by="b")
    kept_of(sampler, [honest] * 1500)

    kept = kept_of(sampler, [swapped] * 2 + [honest, swapped] * 20)
    assert [(each.reply, each.weight) for each in kept] == [(honest, 1), (swapped, 1)] * 20
    assert len(kept_of(sampler, [swapped] * 5000)) < MOST_SAMPLES


def test_a_steady_share_of_odd_exchanges_adds_little_to_the_journal():
    sampler, rng = Sampler(lambda: 0), random.Random(0)
    checks = [ReplyCheck(ends_abruptly=rng.random() < 0.05) for _ in range(8000)]
    kept_of(sampler, checks[:2000])

    assert len(kept_of(sampler, checks[2000:])) <= 300
