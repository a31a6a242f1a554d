"""The session that probes and blind tests share."""

import asyncio

from servedby.dialects.base import Api, RequestSettings
from servedby.http.body import ReplyBody
from servedby.probes.endpoint import Endpoint
from tests.traffic.sockets import LAST_CHUNK, STREAM_HEAD, Server, chunk, soon


async def test_a_burst_that_arrives_with_the_close_waits_whole_for_a_slow_reader(private_ca):
    file, tls = private_ca
    server = await Server().start(tls)
    endpoint = Endpoint(url=server.url, ca_file=file)

    async with await endpoint.open_session(RequestSettings(api=Api.CHAT, model="m")) as session:
        # The small buffer makes aiohttp's parser pause within one read, as a long backlog would.
        asking = asyncio.ensure_future(session.get(server.url, read_bufsize=100))
        upstream = await server.accept()
        await upstream.read_head()
        upstream.send(STREAM_HEAD)
        body = ReplyBody(await soon(asking))

        upstream.send(chunk(b"x" * 100) * 50 + LAST_CHUNK)
        upstream.close()
        await soon(upstream.writer.wait_closed())
        server.stop()

        assert await body.read_up_to(10_000) == b"x" * 5000
