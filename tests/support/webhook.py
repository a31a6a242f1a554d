"""A receiver for notices, which can refuse them or hang."""

import asyncio

from aiohttp import web
from aiohttp.test_utils import TestServer


class Webhook:
    def __init__(self):
        self.notices = []
        self.status = 200
        self.hangs = False
        self.rejects = None  # Words that no notice may hold.
        self.calls = 0

    def titles(self, containing=""):
        return [notice["title"] for notice in self.notices if containing in notice["title"]]

    def tones(self):
        return [notice["type"] for notice in self.notices]

    async def _receive(self, request):
        self.calls += 1
        while self.hangs:
            await asyncio.sleep(0.1)
        if self.rejects and self.rejects in await request.text():
            return web.Response(status=400)
        if self.status == 200 and request.method == "POST":
            self.notices.append(await request.json())
        return web.Response(status=self.status)

    async def __aenter__(self):
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", self._receive)
        self._server = TestServer(application)
        await self._server.start_server()

        self.origin = f"http://127.0.0.1:{self._server.port}"
        self.url = f"json://127.0.0.1:{self._server.port}/hook"
        return self

    async def __aexit__(self, *_):
        self.hangs = False
        await self._server.close()
