"""Blind tests in front of the real data plane and database, with no audit running."""

import contextlib
import socket
from types import SimpleNamespace

import aiohttp
import pytest
import yaml

from servedby.audit.clock import Clock
from servedby.audit.status_cache import StatusCache
from servedby.blind.documents import MODEL, SESSION_HEADER
from servedby.blind.front import BlindTests
from servedby.config.loading import load_config
from servedby.store.database import Database
from servedby.traffic.plane import DataPlane
from tests.blind.telltale import MARK, Telltale
from tests.support.serving import PROBE_KEY

TOKEN = "blind-token-51c2"
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
TARGETS = [
    {"name": f"{api}-{number}", "model": f"{MARK}-{api}-{number}", "api": api}
    for api, number in [("chat", 1), ("chat", 2), ("responses", 1), ("messages", 1)]
]


class Front:
    def __init__(self, folder, upstream_url):
        self.folder = folder
        self.upstream_url = upstream_url
        self.budget = {}

    def load(self, pool=(), targets=TARGETS, **upstream):
        settings = {
            "data_dir": "data",
            "bank": {"source": "no-bank"},
            "upstreams": {"main": {"url": self.upstream_url, "api_key_env": "PROBE_KEY", **upstream}},
            "targets": targets,
            "blind": {"token_file": "token", "pool": list(pool), "budget": self.budget},
        }
        (self.folder / "servedby.yaml").write_text(yaml.safe_dump(settings))
        return load_config(self.folder / "servedby.yaml")

    def reload(self, **changes):
        self.blind.reconfigure(self.load(**changes))

    async def start(self):
        config, clock = self.load(), Clock()
        self.database = Database(None, config.data_dir)
        self.blind = BlindTests(config, self.database, StatusCache(config, self.database, clock), clock)
        self.blind.read_token()
        self.plane = DataPlane(
            config,
            verdicts=None,
            is_probe_key=lambda *_: None,
            wrap=self.blind.wrap,
        )
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        await self.plane.start(listener)

    async def stop(self):
        await self.plane.drain(0)
        await self.database.close()

    def open(self, method, path, *, key=TOKEN, session=None, headers=(), **options):
        headers = {"Authorization": f"Bearer {key}", **dict(headers)}
        if session:
            headers[SESSION_HEADER] = session
        return aiohttp.request(method, self.url + path, headers=headers, **options)

    async def call(self, method, path, **options):
        async with self.open(method, path, **options) as reply:
            text, document = await reply.text(), None
            with contextlib.suppress(ValueError, aiohttp.ContentTypeError):
                document = await reply.json()
            return SimpleNamespace(status=reply.status, headers=reply.headers, text=text, json=document)

    async def ask(self, api="chat", turns=None, *, session=None, key=TOKEN, **fields):
        return await self.call(
            "POST", PATHS[api], json=question(api, turns, **fields), session=session, key=key
        )


def question(api="chat", turns=None, **fields):
    turns = turns or [{"role": "user", "content": "Weather in Oslo?"}]
    return {"input" if api == "responses" else "messages": turns, "model": MODEL, **fields}


@pytest.fixture
async def upstream(aiohttp_raw_server):
    telltale = Telltale()
    server = await aiohttp_raw_server(telltale.handle)
    telltale.url = str(server.make_url("/v1"))
    return telltale


@pytest.fixture
async def front(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("PROBE_KEY", PROBE_KEY)
    (tmp_path / "token").write_text(f"{TOKEN}\n")

    running = Front(tmp_path, upstream.url)
    await running.start()
    yield running
    await running.stop()
