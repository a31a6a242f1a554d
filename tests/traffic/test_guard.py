import asyncio
import gzip
import json

import pytest

from servedby.files import MIB
from servedby.traffic import body
from servedby.traffic.body import MOST_SEARCHED_BYTES
from tests.traffic import samples
from tests.traffic.rig import MODEL
from tests.traffic.sockets import OK, chunk, reply, request, until

CHAT = samples.PATHS["chat"]
MISMATCH = "it answers like another model"
MULTIPART, GZIP = b"Content-Type: multipart/form-data; boundary=b", b"Content-Encoding: gzip"


@pytest.fixture
async def blocking(rig):
    rig.objections["flagship"] = MISMATCH
    return await rig.start(on_mismatch="block")


def naming(model=MODEL, *, after=0, before=0):
    return json.dumps({"input": "x" * after, "model": model, "tools": "x" * before}).encode()


def form(model):
    part = b'--b\r\nContent-Disposition: form-data; name="%b"\r\nContent-Type: a/b\r\n\r\n%b\r\n'
    return part % (b"image", b"x" * MIB) + part % (b"model", model.encode()) + b"--b--\r\n"


def websocket(target):
    return request(target, b"", b"Connection: upgrade", b"Upgrade: websocket", method="GET")


@pytest.mark.parametrize("api", samples.PATHS)
async def test_a_mismatch_is_a_403_in_the_callers_dialect_until_the_verdict_lifts(blocking, api):
    answer = await blocking.refusal(samples.ask(api))

    document = json.loads(answer.body)
    assert (answer.status, document["error"]["type"]) == (403, "permission_error")
    assert (document.get("type") == "error") == (api == "messages")
    assert MISMATCH in document["error"]["message"]
    assert blocking.upstream.peers == []
    assert await blocking.outcomes() == {(api, MODEL, "blocked"): 1}

    blocking.objections.clear()
    assert (await blocking.exchange(samples.ask(api)))[1].status == 200


@pytest.mark.parametrize("action", ["observe", "header", "block"])
async def test_a_verdict_that_is_not_to_be_enforced_changes_nothing(rig, action):
    await rig.start(on_mismatch=action)

    _, answer = await rig.exchange(samples.ask())

    assert answer.head + answer.body == OK


@pytest.mark.parametrize(("action", "verdict"), [("observe", None), ("header", "mismatch")])
async def test_header_marks_the_replies_of_that_model_alone_and_observe_marks_none(rig, action, verdict):
    rig.objections["flagship"] = MISMATCH
    await rig.start(on_mismatch=action)

    _, marked = await rig.exchange(request(CHAT, naming(after=MIB)))
    _, other = await rig.exchange(samples.ask("chat", "other"))

    assert (marked.status, marked.header("X-Servedby-Verdict")) == (200, verdict)
    assert other.header("X-Servedby-Verdict") is None


FOUND = {
    "after 32 MB": lambda: request(CHAT, naming(after=32 * MIB)),
    "escaped": lambda: request(CHAT, b' \n{"mod\\u0065l": "audited\\u002dmodel"}'),
    "after a byte order mark": lambda: request(CHAT, b"\xef\xbb\xbf" + naming()),
    "repeated, last": lambda: request(CHAT, b'{"model": "other", ' + naming(after=MIB)[1:]),
    "repeated, first": lambda: request(CHAT, naming()[:-1] + b', "model": "other"}'),
    "in capitals": lambda: request(CHAT, b'{"model": "other", "Model": "%b"}' % MODEL.encode()),
    "after a file in a form": lambda: request("/v1/images/edits", form(MODEL), MULTIPART),
    "in a compressed form": lambda: request("/v1/audio/x", gzip.compress(form(MODEL)), MULTIPART, GZIP),
    "in a plain form": lambda: request("/v1/audio/speech", b"input=a&model=audited%2Dmodel"),
    "in a Bedrock path": lambda: request(f"/model/{MODEL}/converse-stream", b"{}"),
    "in a Vertex path": lambda: request(f"/v1/publishers/a/models/{MODEL}:streamRawPredict", b"{}"),
    "in an escaped Gemini path": lambda: request("/v1beta/models/audited%2Dmodel:generateContent", b"{}"),
    "in a query": lambda: request(f"{CHAT}?model={MODEL}", naming("other")),
    "second in a WebSocket's query": lambda: websocket(f"/v1/realtime?model=other&model={MODEL}"),
    "in an Azure WebSocket's query": lambda: websocket(f"/openai/realtime?deployment={MODEL}"),
    "in an Azure path": lambda: request(f"/openai/deployments/{MODEL}/chat/completions?api-version=1", b"{}"),
    "in a WebSocket's query": lambda: websocket(f"/v1/realtime?model={MODEL}"),
}


@pytest.mark.parametrize("case", FOUND)
async def test_the_model_is_found(blocking, case):
    answer = await blocking.refusal(FOUND[case]())

    assert (answer.status, MISMATCH.encode() in answer.body, blocking.upstream.peers) == (403, True, [])


@pytest.mark.parametrize("encoding", samples.COMPRESSORS)
async def test_a_compressed_request_is_searched_up_to_the_bound_and_refused_beyond_it(blocking, encoding):
    declared = b"Content-Encoding: " + encoding.encode()
    near, far = (samples.COMPRESSORS[encoding](naming(after=size)) for size in (32 * MIB, 44 * MIB))

    assert (await blocking.refusal(request(CHAT, near, declared))).status == 403
    assert (await blocking.refusal(request(CHAT, far, declared))).status == 413
    assert blocking.upstream.peers == []


UNKNOWN = {
    "not a string": (403, lambda: request(CHAT, naming([MODEL]))),
    "cut off": (403, lambda: request(CHAT, naming()[:30])),
    "not UTF-8": (403, lambda: request(CHAT, naming().decode().encode("utf-16"))),
    "nested too deeply": (403, lambda: request(CHAT, b'{"a": ' + b"[" * 100_000)),
    "no body": (403, lambda: request(CHAT)),
    "an unknown encoding": (403, lambda: request(CHAT, naming(), b"Content-Encoding: compress")),
    "two encodings": (403, lambda: request("/x", gzip.compress(gzip.compress(naming())), GZIP, GZIP)),
    "falsely declared gzip": (403, lambda: request(CHAT, naming(), GZIP)),
    "a WebSocket": (426, lambda: websocket("/v1/responses?model=other")),
    "too large, before it is sent": (413, lambda: request(CHAT, b"", b"Content-Length: 99999999")),
    "too large, in chunks": (
        413,
        lambda: request(CHAT, b"", b"Transfer-Encoding: chunked") + chunk(naming(after=MOST_SEARCHED_BYTES)),
    ),
}


@pytest.mark.parametrize("case", UNKNOWN)
async def test_a_request_whose_model_cannot_be_told_goes_nowhere(blocking, case):
    status, sends = UNKNOWN[case]

    assert ((await blocking.refusal(sends())).status, blocking.upstream.peers) == (status, [])


PASSING = {
    "another model": (CHAT, naming("other")),
    "only in a prompt": (
        CHAT,
        json.dumps({"input": [{"model": MODEL}], "user": f'"model": "{MODEL}"', "model": "other"}).encode(),
    ),
    "another in a form": ("/v1/images/edits", form("other"), MULTIPART),
    "another that starts the same": (f"/model/{MODEL}-mini/converse", b"{}"),
    "no call of a model": ("/v1/responses/resp_1/cancel", b""),
    "another Azure deployment": ("/openai/deployments/other/chat/completions", naming()),
}


@pytest.mark.parametrize("case", PASSING)
async def test_a_request_that_is_not_for_the_model_passes_unchanged(blocking, case):
    forwarded, answer = await blocking.exchange(request(*PASSING[case]))

    assert (forwarded.body, answer.status) == (PASSING[case][1], 200)


async def test_the_upload_of_a_file_is_not_held_back(blocking):
    await blocking.app(request("/v1/files", b"", b"Content-Length: 1000") + b"--boundary")

    upstream = await blocking.upstream.accept()
    await upstream.read_head()
    assert await upstream.read(10) == b"--boundary"


async def test_an_app_that_waits_for_continue_is_asked_for_its_body(blocking):
    app = await blocking.app(
        request(CHAT, b"", b"Expect: 100-continue", b"Content-Length: %d" % len(naming()))
    )

    assert (await app.read_head()).status == 100
    app.send(naming())
    assert (await app.read_message()).status == 403


async def test_a_deployment_in_the_upstreams_own_url_names_the_model_of_a_request_that_names_none(rig):
    rig.objections["flagship"] = MISMATCH
    await rig.start(f"/openai/deployments/{MODEL}?api-version=1", on_mismatch="block")

    assert (await rig.refusal(request(CHAT, b"{}"))).status == 403


async def test_an_app_that_waits_for_leave_to_send_gets_it_once(blocking):
    head, _, body = request(CHAT, naming("another"), b"Expect: 100-continue").partition(b"\r\n\r\n")
    app = await blocking.app(head + b"\r\n\r\n")
    assert (await app.read_head()).status == 100
    app.send(body)

    upstream = await blocking.upstream.accept()
    await upstream.read_head()
    upstream.send(b"HTTP/1.1 100 Continue\r\n\r\n" + OK)

    assert (await app.read_head()).status == 200


async def test_the_upstream_may_still_refuse_a_file_before_it_is_sent(blocking):
    lines = (b"Expect: 100-continue", b"Content-Type: multipart/form-data", b"Content-Length: 9")
    app = await blocking.app(request("/v1/files", b"", *lines))

    upstream = await blocking.upstream.accept()
    await upstream.read_head()
    upstream.send(reply(status="413 Too Large"))

    assert (await app.read_head()).status == 413


async def test_nothing_is_held_back_while_nothing_is_blocked(rig):
    await rig.start(on_mismatch="block")
    await rig.app(request(CHAT, naming(after=1000))[:-500])

    upstream = await rig.upstream.accept()
    await upstream.read_head()
    assert await upstream.read(100) == naming(after=1000)[:100]


async def test_a_small_request_that_inflates_to_a_huge_model_is_searched_in_short_steps(
    blocking, monkeypatch
):
    blocking.objections.clear()
    turns, turn_of_each_step, feed = [0], [], body.ModelFinder.feed

    def count_turn():
        turns[:] = turns[0] + 1, asyncio.get_running_loop().call_soon(count_turn)

    def note_step(finder, data, *, last):
        turn_of_each_step.extend(turns[:1] * (len(data) // body.PIECE_BYTES))
        feed(finder, data, last=last)

    monkeypatch.setattr(body.ModelFinder, "feed", note_step)
    bomb = gzip.compress(b'{"model": [' + b"[]," * MIB + b"[]]}")
    count_turn()
    forwarded, _ = await blocking.exchange(request(CHAT, bomb, b"Content-Encoding: gzip"))
    turns[1].cancel()

    assert forwarded.body == bomb
    assert len(set(turn_of_each_step)) == len(turn_of_each_step) == 3 * MIB // body.PIECE_BYTES


async def test_large_requests_wait_for_memory_and_only_those_for_other_models_go_on(blocking):
    memory = blocking.plane.memory
    memory.most_bytes = 8 * MIB
    sends = [request(CHAT, naming(model, after=3 * MIB)) for model in (MODEL, "other") * 4]
    apps = [await blocking.app(each[:-100]) for each in sends]
    await until(lambda: blocking.ledger.in_flight == len(apps) and memory.used > 3 * MIB)
    assert (await blocking.refusal(request(CHAT, naming()))).status == 403
    assert blocking.upstream.peers == []

    for app, each in zip(apps, sends, strict=True):
        app.send(each[-100:])
    for _ in range(4):
        upstream = await blocking.upstream.accept()
        assert memory.used < 2 * memory.most_bytes
        assert ((await upstream.read_message()).body == naming("other", after=3 * MIB)) is True
        upstream.send(reply(b"", b"Connection: close"))

    assert [(await app.read_message()).status for app in apps] == [403, 200] * 4
    assert len(blocking.upstream.peers) == 4
    await until(lambda: memory.used == 0)


@pytest.mark.parametrize(("room", "status"), [(0, 503), (8 * MIB, 408)])
async def test_a_request_waits_neither_for_memory_nor_for_its_app_for_ever(
    blocking, monkeypatch, room, status
):
    monkeypatch.setattr(body, "PATIENCE_SECONDS", 0.1)
    blocking.plane.memory.most_bytes = room

    answer = await blocking.refusal(request(CHAT, naming(after=2 * MIB))[:-100])

    assert (answer.status, blocking.upstream.peers) == (status, [])


async def test_a_trial_is_one_marked_request_that_calls_the_model(blocking):
    blocking.trials = 1

    assert (await blocking.refusal(request("/v1/messages/count_tokens", naming()))).status == 403
    _, answer = await blocking.exchange(request(CHAT, naming()))
    assert (answer.status, answer.header("X-Servedby-Verdict")) == (200, "mismatch")
    assert (await blocking.refusal(request(CHAT, naming()))).status == 403


@pytest.mark.parametrize(("target", "goes_on"), [("/v1/responses", b""), ("/v1/realtime?model=a", b"next")])
async def test_an_open_websocket_ends_when_the_guard_acts_if_its_messages_name_the_model(
    rig, target, goes_on
):
    await rig.start(on_mismatch="block")
    app, upstream = await rig.open(websocket(target))
    upstream.send(b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
    await app.read_head()
    app.send(b"first")
    assert await upstream.read(5) == b"first"

    rig.objections["flagship"] = MISMATCH
    app.send(b"next")
    app.close()

    assert await upstream.read_to_end() == goes_on
