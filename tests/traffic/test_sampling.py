import json

import msgspec
import pytest

from servedby.detectors.window import MOST_SAMPLES, Window
from servedby.files import MIB
from servedby.traffic.sampling.sampler import Sampler
from servedby.traffic.sampling.text_size import TextSize
from servedby.traffic.tally import MOST_REPORTED_MODELS
from tests.traffic import samples
from tests.traffic.rig import MODEL
from tests.traffic.sockets import reply, request
from tests.traffic.test_ledger import scrape

PROSE = "The committee met on a wet morning, and agreed to leave the harbour as it was. " * 50
USER = {"role": "user", "content": PROSE}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {}}}


def ask(api="chat", *lines, **fields):
    body = {"input" if api == "responses" else "messages": [USER]} | fields | {"model": MODEL}
    return request(samples.PATHS[api], json.dumps(body).encode(), *lines)


async def window_of(rig, sends, answer):
    await rig.exchange(sends, answer)
    await rig.outcomes()
    return rig.plane.take_window("main", MODEL)


@pytest.mark.parametrize("api", samples.PATHS)
async def test_a_window_measures_a_request_and_a_whole_long_stream_and_holds_no_text(rig, api):
    await rig.start()
    events = samples.opening(api) + samples.token(api, "harbour ") * 500 + samples.ending(api)

    window = await window_of(rig, ask(api, service_tier="flex", tools=[TOOL]), samples.streamed_reply(events))

    [(labels, measured)] = window.samples()
    assert (labels.model, labels.asked_tier, labels.has_tools, labels.shape.api) == ("v1", "flex", True, api)
    assert (measured.input.tokens, measured.input.most) == (11, round(TextSize.of(PROSE).most))
    assert (measured.output.tokens, measured.output.most) == (7, round(TextSize.of("harbour " * 500).most))

    stored = msgspec.json.encode(window)
    assert b"harbour" not in stored
    assert msgspec.json.decode(stored, type=Window) == window
    assert rig.plane.take_window("main", MODEL) is None
    assert rig.plane.memory.used == 0


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}),
        ("chat", {"messages": 5, "tools": [1]}),
        ("chat", {"web_search_options": {}}),
        ("chat", {"too_many_to_decode": [[[[[[[[[[[[]]]]]]]]]]]] * 20_000}),
        ("responses", {"previous_response_id": "resp_1"}),
        ("responses", {"truncation": "auto"}),
        ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
    ],
)
async def test_input_that_the_request_does_not_show_is_not_measured(rig, api, fields):
    await rig.start()

    window = await window_of(rig, ask(api, **fields), samples.whole_reply(samples.document(api)))

    assert [measured.input for _, measured in window.samples()] == [None]


@pytest.mark.parametrize(("thinking", "reasoning"), [("adaptive", None), ("disabled", 0)])
async def test_output_beyond_the_text_may_be_reasoning_that_a_gateway_stripped(rig, thinking, reasoning):
    await rig.start()
    answer = samples.document("messages", usage={"input_tokens": 11, "output_tokens": 900})

    window = await window_of(rig, ask("messages", thinking={"type": thinking}), samples.whole_reply(answer))

    assert [measured.reasoning for _, measured in window.samples()] == [reasoning]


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
    assert rig.plane.take_rate_limit("main") is None

    assert await window_of(rig, ask(), reply(status="429 Too Many Requests")) is None
    assert [rig.plane.take_rate_limit("main") for _ in range(2)] == [0, None]


async def test_a_reply_that_finds_no_room_in_memory_is_forwarded_unread(rig):
    await rig.start()
    rig.plane.memory.most_bytes = 30_000
    document = samples.document(padding="x" * 20_000)

    _, answer = await rig.exchange(samples.ask(), samples.whole_reply(document))

    assert (answer.body, await rig.outcome()) == (document, "ok")
    assert rig.ledger.tallies()["main", MODEL].unobserved == 1


@pytest.mark.parametrize(
    ("seconds_apart", "size", "chosen"),
    [(10, MIB, 3000), (0.01, 1000, MOST_SAMPLES + 5), (0.01, MIB, 32)],
)
def test_light_traffic_is_measured_whole_and_heavy_traffic_is_sampled(seconds_apart, size, chosen):
    now = 0
    sampler = Sampler(lambda: now)

    count = 0
    for step in range(3000):
        now = step * seconds_apart
        count += sampler.choose(size)

    assert count == chosen
