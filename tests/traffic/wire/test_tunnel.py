import random

import aiohttp
import pytest
from aiohttp import web

from servedby.files import MIB
from tests.traffic.rig import upstream_at
from tests.traffic.sockets import OK, reply, request, soon, until, write_until_stalled

UPGRADE = (b"Connection: Upgrade", b"Upgrade: websocket")
HANDSHAKE = request("/v1/realtime?model=voice", b"", *UPGRADE, b"Sec-WebSocket-Key: a2V5", method="GET")
ACCEPTED = b"\r\n".join([b"HTTP/1.1 101 Switching Protocols", b"Sec-WebSocket-Accept: x", *UPGRADE, b"", b""])


@pytest.fixture
async def echo(rig, aiohttp_server):
    """Opens WebSockets to an upstream that echoes, closes when told to, and lists the close codes it got."""
    codes = []

    async def handle(request):
        socket = web.WebSocketResponse(protocols=["realtime"], max_msg_size=0)
        await socket.prepare(request)
        while (message := await socket.receive()).type is not aiohttp.WSMsgType.CLOSE:
            if message.data == "close":
                await socket.close(code=4001, message=b"session over")
                return socket
            await socket.send_bytes(message.data)
        codes.append((message.data, message.extra))
        return socket

    application = web.Application()
    application.router.add_get("/v1/realtime", handle)
    await rig.serve({"main": upstream_at(str((await aiohttp_server(application)).make_url("/v1")))})

    async with aiohttp.ClientSession() as session:
        yield lambda **options: session.ws_connect(rig.url + "/v1/realtime", max_msg_size=0, **options), codes


async def test_a_subprotocol_large_messages_and_the_apps_close_code_pass(echo):
    connect, codes = echo
    message = random.Random(0).randbytes(9 * MIB)

    async with connect(protocols=["other", "realtime"]) as socket:
        await socket.send_bytes(message)
        assert await soon(socket.receive_bytes()) == message
        assert socket.protocol == "realtime"
        await socket.close(code=4002, message=b"bye")

    await until(lambda: codes)
    assert codes == [(4002, "bye")]


async def test_compression_and_the_upstreams_close_code_pass(echo):
    async with echo[0](compress=15) as socket:
        await socket.send_str("close")
        closing = await soon(socket.receive())

        assert (socket.compress, closing.data, closing.extra) == (15, 4001, "session over")


async def test_bytes_sent_with_the_handshake_or_just_before_closing_are_not_lost(rig):
    await rig.start()
    app, upstream = await rig.open(HANDSHAKE + b"early")

    upstream.send(ACCEPTED + b"greeting")
    assert await app.read(len(ACCEPTED) + 8) == ACCEPTED + b"greeting"

    app.send(b"x" * 300_000 + b"last")
    app.close()
    assert await upstream.read_to_end() == b"early" + b"x" * 300_000 + b"last"
    assert await rig.outcomes() == {("websocket", "voice", "ok"): 1}


async def test_an_upstream_that_closes_right_after_its_handshake_is_heard_out(rig):
    await rig.start()
    app, upstream = await rig.open(HANDSHAKE)

    upstream.send(ACCEPTED + b"close frame")
    upstream.close()

    assert await app.read_to_end() == ACCEPTED + b"close frame"


async def test_a_slow_end_stalls_the_other(rig):
    await rig.start()
    app, upstream = await rig.open(HANDSHAKE)
    upstream.send(ACCEPTED)
    await app.read_head()

    for sender, receiver in ((upstream, app), (app, upstream)):
        written = await write_until_stalled(sender, b"x" * MIB, 256 * MIB)
        assert written < 256 * MIB
        await receiver.read(written)


async def test_a_refused_handshake_is_an_ordinary_reply(rig):
    await rig.start()
    app, upstream = await rig.open(HANDSHAKE)

    upstream.send(reply(b"bad key", status="401 Unauthorized"))
    assert (await app.read_message()).body == b"bad key"

    app.send(request())
    await upstream.read_message()
    upstream.send(OK)
    assert (await app.read_message()).status == 200
