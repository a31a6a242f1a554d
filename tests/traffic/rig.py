"""A real data plane on a loopback port, between an app and an upstream that the test plays."""

import asyncio
import socket

from servedby.config.loading import complete
from servedby.config.schema import Config, OnMismatch, Target, Upstream
from servedby.config.values import HttpUrl
from servedby.traffic.guard import Objection
from servedby.traffic.plane import DataPlane
from tests.traffic.sockets import OK, Peer, Server, request, until

MODEL = "audited-model"
PROBE_KEY = "sk-probe-key"


def upstream_at(url, **settings):
    return Upstream(url=HttpUrl.parse(url), **settings)


def configuration(upstreams, targets=()):
    return complete(Config(upstreams=upstreams, targets=tuple(targets)))


class Rig:
    def __init__(self):
        self.plane = None
        self.objections = {}
        self.mismatches = set()
        self.trials = 0
        self._servers = []
        self._apps = []

    async def server(self, tls=None):
        self._servers.append(await Server().start(tls))
        return self._servers[-1]

    async def start(self, path="", *, on_mismatch="observe", tls=None, **settings):
        """One upstream, with one target."""
        self.upstream = await self.server(tls)
        target = Target(model=MODEL, name="flagship", on_mismatch=OnMismatch(on_mismatch))
        return await self.serve({"main": upstream_at(self.upstream.url + path, **settings)}, [target])

    async def serve(self, upstreams, targets=(), wrap=None):
        self.config = configuration(upstreams, targets)
        self.plane = DataPlane(
            self.config,
            verdicts=self,
            is_probe_key=lambda upstream, model, key: self.is_probe_key(upstream, key),
            wrap=wrap,
        )
        self.ledger = self.plane.ledger

        with socket.create_server(("127.0.0.1", 0)) as listening:
            self.port = listening.getsockname()[1]
            self.url = f"http://127.0.0.1:{self.port}"
            await self.plane.start(listening.dup())
        return self

    @property
    def link(self):
        return self.plane._forwarder.plan.links["main"]

    def objection(self, target):
        return Objection(self.objections[target], self.config.target(target).on_mismatch)

    def doubted_targets(self):
        return self.objections

    def has_mismatch(self, target):
        return target in self.mismatches

    def takes_trial(self, target):
        self.trials -= 1
        return self.trials >= 0

    def is_probe_key(self, upstream, key):
        return key == PROBE_KEY

    async def app(self, sends=b""):
        self._apps.append(Peer(*await asyncio.open_connection("127.0.0.1", self.port, limit=2**18)))
        self._apps[-1].send(sends)
        return self._apps[-1]

    async def open(self, sends=None):
        """Both ends of a request that has reached the upstream and awaits its reply."""
        app = await self.app(sends or request())
        upstream = await self.upstream.accept()
        await upstream.read_message()
        return app, upstream

    async def exchange(self, sends, answer=OK, server=None):
        """What the upstream and the app each received, on connections of their own."""
        app = await self.app(sends)
        upstream = await (server or self.upstream).accept()
        forwarded = await upstream.read_message()
        upstream.send(answer.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
        return forwarded, await app.read_message()

    async def refusal(self, sends):
        return await (await self.app(sends)).read_message()

    async def outcomes(self):
        """The count of each (route, model, outcome), once every request is over."""
        await until(lambda: self.ledger.in_flight == 0)
        return {
            (route, model, outcome.value): count
            for (_, model), tally in self.ledger.tallies().items()
            for (route, outcome), count in tally.requests.items()
            if count
        }

    async def outcome(self):
        [(_, _, outcome)] = await self.outcomes()
        return outcome

    async def stop(self):
        for app in self._apps:
            app.writer.transport.abort()
        if self.plane:
            await self.plane.drain(0)
        for server in self._servers:
            server.stop()
