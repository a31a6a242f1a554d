import asyncio

import pytest

from tests.traffic.sockets import LAST_CHUNK, OK, STREAM_HEAD, chunk, request, until


async def half_close(rig, app):
    app.writer.write_eof()
    await until(lambda: any(each._is_half_closed for each in rig.plane._listener._connections))


@pytest.mark.parametrize("name", ["User-Agent", "Content-Type", "ETag", "Max-Forwards", "Server"])
@pytest.mark.parametrize("cut", [0, 70])
async def test_a_repeated_header_is_passed_on_and_the_connection_goes_on_working(rig, name, cut):
    await rig.start()
    lines = [f"{name}: first".encode(), b"Accept: */*", f"{name.lower()}: second".encode()]
    app, upstream = await rig.open(request("/", b"{}"))

    for body in (b"{}", b"x" * 1_000_000):
        upstream.send(OK)
        assert (await app.read_message()).status == 200

        repeating = request("/", body, *lines)
        app.send(repeating[:cut])
        await asyncio.sleep(0.005)  # So that the head is likely to arrive in two reads.
        app.send(repeating[cut:])
        forwarded = await upstream.read_message()
        assert (forwarded.lines[1:4], forwarded.body) == (lines, body)


@pytest.mark.parametrize(
    "lines",
    [
        [b"Host: another"],
        [b"Content-Length: 5", b"Content-Length: 5"],
        [b"Content-Length: 5", b"Transfer-Encoding: chunked"],
        [b"Transfer-Encoding: chunked", b"Transfer-Encoding: chunked"],
        [b"X-Folded: a", b" b"],
        [b"X-Split: a\nContent-Length: 5"],
    ],
)
async def test_a_repeated_header_does_not_let_an_ambiguous_request_through(rig, lines):
    await rig.start()

    answer = await rig.refusal(request("/", b"", b"User-Agent: a", b"User-Agent: b", *lines) + LAST_CHUNK)

    assert (answer.status, rig.upstream.peers) == (400, [])


@pytest.mark.parametrize("requests", [1, 2])
async def test_an_app_that_has_closed_its_sending_side_gets_every_reply_unchanged(rig, requests):
    await rig.start()
    app = await rig.app(request("/", b"{}") * requests)
    await half_close(rig, app)

    upstream = await rig.upstream.accept()
    for _ in range(requests):
        await upstream.read_message()
        upstream.send(OK)

    assert await app.read_to_end() == OK * requests


async def test_an_app_may_close_its_sending_side_during_a_stream(rig):
    await rig.start()
    app, upstream = await rig.open(request("/", method="GET"))
    upstream.send(STREAM_HEAD + chunk(b"one"))
    await app.read_head()
    assert await app.read_chunk() == b"one"

    await half_close(rig, app)
    upstream.send(chunk(b"two") + LAST_CHUNK)

    assert [await app.read_chunk(), await app.read_chunk(), await app.read_to_end()] == [b"two", b"", b""]
    assert await rig.outcome() == "ok"


async def test_a_half_closed_app_gets_our_own_errors_too(rig):
    await rig.start()
    app, upstream = await rig.open()
    await half_close(rig, app)

    upstream.close()

    assert (await app.read_message()).first_line == "HTTP/1.1 502 Bad Gateway"
