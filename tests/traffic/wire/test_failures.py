import asyncio
import itertools
import json
import logging
import socket

import pytest

from servedby.config.schema import Upstream
from servedby.config.values import Duration
from servedby.traffic.wire import pool
from tests.traffic import samples
from tests.traffic.rig import upstream_at
from tests.traffic.sockets import LAST_CHUNK, OK, STREAM_HEAD, Peer, chunk, request

KEY = b"sk-marked-key"
SHORT = Duration(0.1)


@pytest.mark.parametrize("leave", [Peer.close, Peer.reset])
@pytest.mark.parametrize("so_far", [b"", STREAM_HEAD + chunk(b"data")])
async def test_an_apps_hang_up_closes_the_upstream_request_while_it_is_silent(rig, leave, so_far):
    await rig.start()
    app, upstream = await rig.open()
    if so_far:
        upstream.send(so_far)
        await app.read_head()

    leave(app)

    assert await upstream.is_hung_up()
    assert await rig.outcome() == "cancelled"


async def test_half_an_upload_never_reaches_the_upstream_as_a_whole_one(rig):
    await rig.start()
    app = await rig.app(request("/v1/files", b"", b"Transfer-Encoding: chunked") + chunk(b"half"))
    upstream = await rig.upstream.accept()
    await upstream.read_head()
    await upstream.read_chunk()

    app.close()

    with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
        await upstream.read_chunk()


@pytest.mark.parametrize(
    ("so_far", "fail"),
    [
        (STREAM_HEAD + chunk(b"part"), Peer.reset),
        (STREAM_HEAD + chunk(b"part"), Peer.close),
        (STREAM_HEAD + chunk(b"part"), lambda upstream: upstream.send(b"not a chunk\r\n")),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart", Peer.close),
        (b"HTTP/1.1 200 OK\r\n\r\npart", Peer.reset),
    ],
    ids=["reset", "closed", "garbled", "short", "reset-with-no-length"],
)
async def test_a_reply_that_the_upstream_breaks_off_is_broken_for_the_app_too(rig, so_far, fail):
    await rig.start()
    app, upstream = await rig.open()
    upstream.send(so_far)
    await app.reader.readuntil(b"part")

    fail(upstream)

    assert await app.read_to_end() in (b"", b"\r\n")
    assert await rig.outcome() == "broken"


async def test_the_last_bytes_before_a_break_are_delivered(rig):
    await rig.start()
    app, upstream = await rig.open()

    upstream.send(STREAM_HEAD + chunk(b"x" * 500_000 + b"why it failed"))
    upstream.close()

    assert (await app.read_to_end()).endswith(b"why it failed\r\n")


async def test_an_http_1_0_app_learns_of_a_break_by_a_reset(rig):
    await rig.start()
    app, upstream = await rig.open(b"GET / HTTP/1.0\r\n\r\n")
    upstream.send(STREAM_HEAD + chunk(b"part"))
    await app.reader.readuntil(b"part")

    upstream.close()

    with pytest.raises(ConnectionResetError):
        await app.read_to_end()


def test_by_default_ten_silent_minutes_are_allowed_and_idle_connections_go_before_five_seconds():
    assert Upstream(url="http://upstream").read_timeout > 600
    assert pool.IDLE_SECONDS < 5


@pytest.mark.parametrize("so_far", [b"", b"HTTP/1.1 102 Processing\r\n\r\n"])
async def test_silence_past_the_read_timeout_is_a_504(rig, so_far):
    await rig.start(read_timeout=SHORT)
    app, upstream = await rig.open(b"GET / HTTP/1.0\r\n\r\n")

    upstream.send(so_far)

    assert (await app.read_message()).status == 504
    assert await upstream.is_hung_up()
    assert await rig.outcome() == "timeout"


async def test_an_upstream_that_stops_reading_an_upload_times_out(rig):
    await rig.start(read_timeout=SHORT)

    answer = await rig.refusal(request("/v1/files", b"x" * 30_000_000))

    assert answer.status == 504


async def test_a_live_stream_outlasts_the_read_timeout_and_is_broken_off_once_it_falls_silent(rig):
    await rig.start(read_timeout=Duration(2.5))
    app, upstream = await rig.open()
    upstream.send(STREAM_HEAD)
    await app.read_head()

    for _ in range(30):
        upstream.send(chunk(b"alive"))
        assert await app.read_chunk() == b"alive"
        await asyncio.sleep(0.1)

    assert await app.read_to_end() == b""
    assert await rig.outcome() == "timeout"


async def test_an_idle_connection_is_reused_and_then_dropped(rig, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 2.5)
    await rig.start()
    rig.link.keeps_open_after_streams = True
    app, upstream = await rig.open(request() + request())

    upstream.send(STREAM_HEAD + LAST_CHUNK)
    await upstream.read_message()
    upstream.send(OK)

    assert await upstream.is_hung_up()
    assert [(await app.read_message()).status for _ in range(2)] == [200, 200]


@pytest.mark.parametrize("spoil", [Peer.close, lambda peer: peer.send(OK.replace(b"200", b"408"))])
async def test_an_idle_connection_that_the_upstream_closed_or_wrote_to_is_passed_over(rig, spoil):
    await rig.start()
    app, upstream = await rig.open()
    upstream.send(OK)
    await app.read_message()

    spoil(upstream)
    _, answer = await rig.exchange(request())

    assert answer.status == 200


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "POST"])
async def test_a_request_that_was_written_is_never_sent_again(rig, method):
    await rig.start()
    app, upstream = await rig.open()
    upstream.send(OK)
    await app.read_message()

    app.send(request(method=method))
    await upstream.read_message()
    upstream.close()

    assert (await app.read_message()).status == 502
    assert len(rig.upstream.peers) == 1


@pytest.mark.parametrize(
    "answer", [b"<html>", b"HTTP/1.1 101 Switching\r\nUpgrade: x\r\nConnection: upgrade\r\n\r\n"]
)
async def test_an_answer_that_is_not_an_http_reply_is_a_502(rig, answer):
    await rig.start()
    app, upstream = await rig.open()

    upstream.send(answer)

    assert (await app.read_message()).status == 502
    assert await upstream.is_hung_up()


@pytest.mark.parametrize(("api", "kind"), [("chat", "server_error"), ("messages", "api_error")])
async def test_an_unreachable_upstream_is_a_502_in_the_callers_dialect_with_no_key(rig, api, kind):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}/v1?key={KEY.decode()}"
        await rig.serve({"main": upstream_at(url)})

        answer = await rig.refusal(samples.ask(api, "any", b"Authorization: Bearer " + KEY))

    assert (answer.status, answer.header("Content-Type")) == (502, "application/json")
    assert json.loads(answer.body)["error"]["type"] == kind
    assert KEY not in answer.head + answer.body
    assert await rig.outcome() == "unreachable"


async def test_a_handshake_that_never_ends_is_a_504(rig):
    silent = await rig.server()
    await rig.serve({"main": upstream_at(f"https://127.0.0.1:{silent.port}", connect_timeout=SHORT)})

    assert (await rig.refusal(request())).status == 504


@pytest.mark.parametrize(
    "line", [b"Authorization: %b\x01" % KEY, b"Authorization: " + KEY * 10_000, KEY + b" x"], ids=len
)
async def test_a_malformed_request_is_quoted_neither_in_the_reply_nor_in_a_log(rig, caplog, line):
    caplog.set_level(logging.DEBUG)
    await rig.start()

    answer = await rig.refusal(request("/", b"", line))

    assert (answer.status, json.loads(answer.body)["error"]["code"]) == (400, "invalid_request")
    assert KEY.decode() not in answer.body.decode() + caplog.text


@pytest.mark.parametrize("second", [b"Transfer-Encoding: chunked", b"Content-Length: 5"])
async def test_a_message_with_two_lengths_is_passed_on_in_neither_direction(rig, second):
    await rig.start()
    assert (await rig.refusal(request("/", LAST_CHUNK + b"more", second))).status == 400

    for lines in itertools.permutations([b"Content-Length: 9", second]):
        answer = b"\r\n".join([b"HTTP/1.1 200 OK", *lines, b"", LAST_CHUNK])
        assert (await rig.exchange(request(), answer))[1].status == 502


async def test_an_upload_that_turns_into_garbage_ends_on_both_sides(rig):
    await rig.start()
    app = await rig.app(request("/v1/files", b"", b"Transfer-Encoding: chunked") + chunk(b"half"))
    upstream = await rig.upstream.accept()

    app.send(b"not a chunk\r\n")

    assert await app.is_hung_up()
    assert await upstream.is_hung_up()
