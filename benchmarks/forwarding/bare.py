"""The barest aiohttp proxy, as a yardstick: it routes nothing, observes nothing and has no timeouts."""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web

SMALL_BODY = 2**20  # Reading a small body whole is faster than streaming it.


async def serve(port: int, upstream_port: int) -> None:
    session = aiohttp.ClientSession(
        f"http://127.0.0.1:{upstream_port}",
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )

    async def forward(request: web.BaseRequest) -> web.StreamResponse:
        body = await request.read() if (request.content_length or 0) < SMALL_BODY else request.content
        async with session.request(
            request.method, request.rel_url, headers=request.headers, data=body
        ) as reply:
            if reply.content_length is not None:
                return web.Response(status=reply.status, headers=reply.headers, body=await reply.read())

            response = web.StreamResponse(status=reply.status, headers=reply.headers)
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    factory = web.Server(forward, access_log=None, handler_cancellation=True)
    server = await asyncio.get_running_loop().create_server(factory, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(*map(int, sys.argv[1:])))
