import asyncio
import gzip
import json

import pytest

from servedby.files import MIB
from servedby.traffic import body
from servedby.traffic.body import MOST_SEARCHED_BYTES
from tests.traffic import samples
from tests.traffic.rig import MODEL
from tests.traffic.sockets import OK, reply, request, until

CHAT = samples.PATHS["chat"]
MISMATCH = "it answers like another model"


@pytest.fixture
async def blocking(rig):
    rig.objections["flagship"] = MISMATCH
    return await rig.start(on_mismatch="block")


def naming(model=MODEL, *, after=0, before=0):
    return json.dumps({"input": "x" * after, "model": model, "tools": "x" * before}).encode()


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
    "before more than the bound": lambda: request(CHAT, naming(before=MOST_SEARCHED_BYTES)),
    "escaped": lambda: request(CHAT, b' \n{"mod\\u0065l": "audited\\u002dmodel"}'),
    "after a byte order mark": lambda: request(CHAT, b"\xef\xbb\xbf" + naming()),
    "in an Azure path": lambda: request(f"/openai/deployments/{MODEL}/chat/completions?api-version=1", b"{}"),
    "in a WebSocket's query": lambda: request(
        f"/v1/realtime?model={MODEL}", b"", b"Connection: upgrade", b"Upgrade: websocket", method="GET"
    ),
}


@pytest.mark.parametrize("case", FOUND)
async def test_the_model_is_found(blocking, case):
    assert (await blocking.refusal(FOUND[case]())).status == 403


@pytest.mark.parametrize("encoding", samples.COMPRESSORS)
async def test_a_compressed_request_is_searched_up_to_the_bound_and_passes_beyond_it(blocking, encoding):
    declared = b"Content-Encoding: " + encoding.encode()
    near, far = (samples.COMPRESSORS[encoding](naming(after=size)) for size in (32 * MIB, 44 * MIB))

    assert (await blocking.refusal(request(CHAT, near, declared))).status == 403
    assert (await blocking.exchange(request(CHAT, far, declared)))[0].body == far


PASSING = {
    "another model": (CHAT, naming("other")),
    "only in a prompt": (
        CHAT,
        json.dumps({"input": [{"model": MODEL}], "user": f'"model": "{MODEL}"'}).encode(),
    ),
    "not a string": (CHAT, naming([MODEL])),
    "not JSON": (CHAT, b"model=" + MODEL.encode()),
    "cut off": (CHAT, naming()[:30]),
    "not UTF-8": (CHAT, b'{"model": "\xff"}'),
    "nested too deeply": (CHAT, b'{"a": ' + b"[" * 100_000),
    "no body": (CHAT, b""),
    "another Azure deployment": ("/openai/deployments/other/chat/completions", naming()),
    "an unknown encoding": (CHAT, naming(), b"Content-Encoding: compress"),
    "falsely declared gzip": (CHAT, naming(), b"Content-Encoding: gzip"),
}


@pytest.mark.parametrize("case", PASSING)
async def test_a_request_passes_unchanged_unless_it_surely_names_the_model(blocking, case):
    forwarded, answer = await blocking.exchange(request(*PASSING[case]))

    assert (forwarded.body, answer.status) == (PASSING[case][1], 200)


async def test_an_upload_that_is_not_json_is_not_held_back(blocking):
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


async def test_slow_uploads_make_room_so_that_a_blocked_request_still_goes_nowhere(blocking, monkeypatch):
    monkeypatch.setattr(body, "PATIENCE_SECONDS", 1)
    memory = blocking.plane.memory
    memory.most_bytes = 8 * MIB
    slow = request(CHAT, naming("other", after=3 * MIB))
    apps = [await blocking.app(slow[:-100]) for _ in range(8)]
    await until(lambda: memory.is_full)
    assert memory.used < 2 * memory.most_bytes

    async def answer():
        upstream = await blocking.upstream.accept()
        assert (await upstream.read_message()).body == naming("other", after=3 * MIB)
        upstream.send(reply(b"", b"Connection: close"))

    answers = asyncio.gather(*(answer() for _ in apps))
    await until(lambda: not memory.is_short)
    assert (await blocking.refusal(request(CHAT, naming(after=MIB)))).status == 403

    for app in apps:
        app.send(slow[-100:])
    await answers
    assert [(await app.read_message()).status for app in apps] == [200] * len(apps)
    assert len(blocking.upstream.peers) == len(apps)
    await until(lambda: memory.used == 0)


@pytest.fixture
def no_memory(blocking, monkeypatch):
    monkeypatch.setattr(body, "PATIENCE_SECONDS", 0)
    blocking.plane.memory.most_bytes = 0


async def test_with_no_memory_a_blocked_request_is_stopped_before_it_is_whole(blocking, no_memory):
    app = await blocking.app(request(CHAT, naming(after=2 * MIB)))

    upstream = await blocking.upstream.accept()
    with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
        await upstream.read_message()
    assert (await app.read_message()).status == 403
    assert await blocking.outcomes() == {("chat", MODEL, "blocked"): 1}


async def test_with_no_memory_to_inflate_a_request_the_app_is_told_to_try_again(blocking, no_memory):
    compressed = samples.COMPRESSORS["zstd"](naming(after=8 * MIB))

    assert (await blocking.refusal(request(CHAT, compressed, b"Content-Encoding: zstd"))).status == 503
    assert blocking.upstream.peers == []
