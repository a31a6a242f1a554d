import asyncio

import pytest

from tests.traffic.sockets import LAST_CHUNK, OK, request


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


async def test_an_app_that_closes_its_sending_side_has_hung_up(rig):
    await rig.start()
    app, upstream = await rig.open()

    app.writer.write_eof()

    assert await upstream.is_hung_up()
    assert await rig.outcome() == "cancelled"
