import asyncio
import hashlib
import random
import socket
import struct

import pytest

from servedby.files import KIB, MIB
from servedby.traffic.wire.upstream import UpstreamCall
from tests.traffic import samples
from tests.traffic.rig import upstream_at
from tests.traffic.sockets import (
    LAST_CHUNK,
    OK,
    PATIENCE,
    STREAM_HEAD,
    chunk,
    reply,
    request,
    soon,
    write_until_stalled,
)

# Far more than the kernel buffers on four loopback sockets.
FLOOD = 256 * MIB


@pytest.mark.parametrize("encoding", ["gzip", "br", "zstd"])
async def test_compressed_bodies_pass_byte_for_byte_even_when_they_are_corrupt(rig, encoding):
    await rig.start()
    declared = b"Content-Encoding: " + encoding.encode()

    for body in (samples.COMPRESSORS[encoding](samples.document()), random.Random(0).randbytes(300 * KIB)):
        forwarded, answer = await rig.exchange(
            request(samples.PATHS["chat"], body, declared), reply(body, declared)
        )

        assert forwarded.body == answer.body == body
        assert forwarded.header("Content-Encoding") == answer.header("Content-Encoding") == encoding


async def test_a_multipart_upload_of_512_mb_arrives_whole(rig):
    await rig.start()
    piece, pieces = random.Random(0).randbytes(MIB), 512
    lines = [b"Content-Type: multipart/form-data; boundary=x", b"Content-Length: %d" % (pieces * MIB)]
    app = await rig.app(request("/v1/files", b"", *lines))
    upstream = await rig.upstream.accept()
    assert (await upstream.read_head()).lines[1:] == lines

    for number in range(pieces):
        numbered = b"%8d" % number + piece[8:]
        app.send(numbered)
        assert await upstream.read(MIB) == numbered

    upstream.send(OK)
    assert (await app.read_message()).body == b"ok"


async def test_a_chunked_upload_goes_out_as_it_arrives(rig):
    await rig.start()
    app = await rig.app(request("/v1/chat/completions", b"", b"Transfer-Encoding: chunked"))
    upstream = await rig.upstream.accept()
    assert (await upstream.read_head()).lines[1:] == [b"Transfer-Encoding: chunked"]

    for piece in (b'{"mod', b'el": "late"}', b""):
        app.send(chunk(piece))
        assert await upstream.read_chunk() == piece

    upstream.send(samples.whole_reply(samples.document()))
    await app.read_message()
    assert await rig.outcomes() == {("chat", "late", "ok"): 1}


async def test_each_piece_of_a_stream_goes_out_before_the_next_comes_even_half_a_character(rig):
    await rig.start()
    app, upstream = await rig.open()

    upstream.send(STREAM_HEAD)
    assert (await app.read_head()).header("X-Accel-Buffering") == "no"

    for piece in (b"data: \xe6", b"\xa8", b"\xa1\r", b"\n\r\n", b": comment\n\n", b""):
        upstream.send(chunk(piece))
        assert await app.read_chunk() == piece


async def test_a_stream_line_of_2_mb_passes_and_the_usage_after_it_is_counted(rig):
    await rig.start()
    body = (
        samples.opening("chat")
        + samples.token("chat")
        + samples.token("chat", "x" * 2 * MIB)
        + samples.ending("chat")
    )

    _, answer = await rig.exchange(samples.ask(), samples.streamed_reply(body))

    assert hashlib.sha256(answer.body).digest() == hashlib.sha256(body).digest()
    assert await rig.outcome() == "ok"
    assert [total.output_tokens for total in rig.ledger.take_totals().values()] == [7]


async def test_a_slow_reader_stalls_its_upstream_and_then_gets_every_byte(rig):
    await rig.start()
    app, upstream = await rig.open()
    piece = chunk(b"x" * MIB)

    upstream.send(STREAM_HEAD)
    written = await write_until_stalled(upstream, piece, FLOOD)
    upstream.send(LAST_CHUNK)

    assert written < FLOOD
    assert len((await app.read_message()).body) == written // len(piece) * MIB


async def test_a_slow_upstream_stalls_an_upload(rig):
    await rig.start()
    app = await rig.app(request("/v1/files", b"", b"Content-Length: %d" % FLOOD))

    assert await write_until_stalled(app, b"x" * MIB, FLOOD) < FLOOD


async def test_a_reply_that_ends_with_its_connection_is_chunked_for_the_app(rig):
    await rig.start()
    app, upstream = await rig.open()

    upstream.send(b"HTTP/1.0 200 OK\r\n\r\n" + samples.document())
    upstream.close()

    assert (await app.read_message()).body == samples.document()
    assert await rig.outcome() == "ok"


async def test_an_http_1_0_app_gets_a_stream_without_chunks(rig):
    await rig.start()
    app, upstream = await rig.open(b"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")

    upstream.send(STREAM_HEAD + chunk(b"all of it") + LAST_CHUNK)

    assert (await app.read_head()).header("Connection") == "close"
    assert await app.read_to_end() == b"all of it"


async def test_pipelined_requests_are_answered_in_order(rig):
    await rig.start()
    app = await rig.app(request("/1", b"one") + request("/2", b"two"))
    upstream = await rig.upstream.accept()

    for _ in range(2):
        upstream.send(reply((await upstream.read_message()).body))

    assert [(await app.read_message()).body for _ in range(2)] == [b"one", b"two"]


async def test_the_upstream_decides_whether_an_upload_may_continue(rig):
    await rig.start()
    app = await rig.app(request("/v1/files", b"", b"Expect: 100-continue", b"Content-Length: 4"))
    upstream = await rig.upstream.accept()
    assert (await upstream.read_head()).header("Expect") == "100-continue"

    upstream.send(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
    assert [(await app.read_head()).status for _ in range(2)] == [100, 103]

    app.send(b"file")
    assert await upstream.read(4) == b"file"
    upstream.send(OK)
    assert (await app.read_message()).status == 200


async def test_interim_replies_do_not_pile_up_for_an_app_that_is_not_reading(rig):
    await rig.start()
    app = await rig.app(request())
    upstream = await rig.upstream.accept()
    await upstream.read_head()

    hint, sent = b"HTTP/1.1 103 Early Hints\r\nLink: <%b>\r\n\r\n" % (b"a" * 16 * KIB), 4000
    for _ in range(sent):
        upstream.send(hint)
        await soon(upstream.writer.drain())
    upstream.send(OK)

    passed = 0
    while (await app.read_head()).status == 103:
        passed += 1
    assert 0 < passed < sent / 2
    assert await app.read(2) == b"ok"


async def test_an_upload_goes_on_when_the_upstream_never_says_continue(rig):
    await rig.start()

    forwarded, _ = await rig.exchange(request("/v1/files", b"file", b"Expect: 100-continue"))

    assert forwarded.body == b"file"


async def test_an_early_refusal_of_an_upload_reaches_the_app_and_neither_connection_is_reused(rig):
    await rig.start()
    app = await rig.app(request("/v1/files", b"", b"Content-Length: %d" % FLOOD) + b"x" * 4 * MIB)
    upstream = await rig.upstream.accept()
    await upstream.read_head()

    upstream.send(reply(b"too large", status="413 Content Too Large"))
    answer = await app.read_message()

    assert (answer.status, answer.body, answer.header("Connection")) == (413, b"too large", "close")
    assert await upstream.is_hung_up()


async def test_there_is_no_cap_on_open_requests(rig):
    await rig.start()
    count = 300  # aiohttp's pool stops at 100.

    apps = await soon(asyncio.gather(*(rig.app(request()) for _ in range(count))))
    upstreams = [await rig.upstream.accept() for _ in range(count)]
    for upstream in upstreams:
        await upstream.read_message()
        upstream.send(OK)

    assert {(await app.read_message()).status for app in apps} == {200}


async def test_trailers_are_dropped_and_do_not_turn_up_in_the_next_message(rig):
    await rig.start()
    rig.link.keeps_open_after_streams = True
    with_trailer = chunk(b"body") + b"0\r\nX-Sum: 1\r\n\r\n"
    app, upstream = await rig.open(request("/", b"", b"Transfer-Encoding: chunked") + with_trailer)
    upstream.send(STREAM_HEAD + with_trailer)
    answer = await app.read_message()
    assert (answer.body, answer.header("Connection")) == (b"body", "close")

    app = await rig.app(request())
    assert (await upstream.read_message()).header("X-Sum") is None
    upstream.send(OK)
    assert await app.read(len(OK)) == OK


@pytest.mark.parametrize("size", [10, 1_000_000])
async def test_an_offer_of_http_2_as_java_makes_it_is_dropped_and_the_body_passes(rig, size):
    await rig.start()
    offer = (b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAEAAEAA")
    app, upstream = await rig.app(), None

    for _ in range(2):
        app.send(request("/v1/files", b"x" * size, *offer))
        upstream = upstream or await rig.upstream.accept()
        forwarded = await upstream.read_message()
        upstream.send(OK)

        assert (len(forwarded.body), len(forwarded.lines)) == (size, 2)
        assert (await app.read_message()).status == 200


async def test_a_refusal_is_read_though_the_next_write_meets_the_closed_connection(rig, monkeypatch):
    write = UpstreamCall._write

    def refuse_first(exchange, head, data, *, last):
        """The worst moment: the loop has polled, and is about to write."""
        if data == b"second":
            upstream.sendall(reply(b"too large", status="413 Too Large"))
            upstream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            upstream.close()
        write(exchange, head, data, last=last)

    def accept():
        accepted, _ = listening.accept()
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        accepted.recv(1)
        return accepted

    monkeypatch.setattr(UpstreamCall, "_write", refuse_first)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        await rig.serve({"main": upstream_at(url)})
        app = await rig.app(request("/v1/files", b"", b"Content-Length: 99") + b"first")
        listening.settimeout(PATIENCE)
        upstream = await asyncio.to_thread(accept)

    app.send(b"second")

    answer = await app.read_message()
    assert (answer.status, answer.body) == (413, b"too large")
