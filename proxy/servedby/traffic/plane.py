"""The data plane as the rest of the product sees it."""

import socket
from collections.abc import Awaitable, Callable

from aiohttp import web

from servedby.config.schema import Config
from servedby.detectors.window import Window
from servedby.traffic.body import RequestBody
from servedby.traffic.failover import Failover
from servedby.traffic.forward import Forward, Forwarder, ForwardingPlan
from servedby.traffic.guard import Guard, Verdicts
from servedby.traffic.ledger import Ledger
from servedby.traffic.memory import Memory
from servedby.traffic.results import Results
from servedby.traffic.routing import Router
from servedby.traffic.sampling.recent import RecentRequests
from servedby.traffic.sampling.worker import Worker
from servedby.traffic.watcher import IsProbeKey, Watcher
from servedby.traffic.wire.listener import Handler, Listener
from servedby.traffic.wire.pool import Link, Pool

__all__ = ["DataPlane", "Forward", "Handler"]


class DataPlane:
    """``is_probe_key`` runs on the event loop as a request ends, so it must not wait. It may raise.

    ``wrap`` puts a handler in front of forwarding. It must read requests through ``body.RequestBody``.
    """

    def __init__(
        self,
        config: Config,
        *,
        verdicts: Verdicts,
        is_probe_key: IsProbeKey,
        wrap: Callable[[Forward], Handler] | None = None,
    ) -> None:
        self.ready = False
        self.ledger = Ledger(config)
        self.memory = Memory()
        self.results = Results(config.targets)

        self._config = config
        self._verdicts = verdicts
        self._wrap = wrap
        self._watcher = Watcher(config, self.ledger, self.memory, is_probe_key)

    @property
    def recent_requests(self) -> RecentRequests:
        return self._watcher.recent

    @property
    def measuring(self) -> Worker:
        return self._watcher.worker

    async def start(self, sock: socket.socket | None) -> None:
        """Serve on a bound socket, if there is one. Raises UserError for an unusable CA file or proxy."""
        plan = await self._plan(self._config)
        self._pool = Pool()
        self._forwarder = Forwarder(plan, self._pool, self._watcher, self.results)

        handler = self._wrap(self._forwarder.handle) if self._wrap else self._forwarder.handle

        def handle(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
            RequestBody.attach(request, self.memory)
            return handler(request)

        self._listener = Listener(web.Server(handle, handler_cancellation=True))
        if sock:
            await self._listener.start(sock)
        self.ready = True

    async def reconfigure(self, config: Config) -> None:
        """Requests in flight go on as they began. After a UserError, nothing has changed."""
        self._forwarder.plan = await self._plan(config)
        self.ledger.reconfigure(config)
        self._watcher.reconfigure(config)
        self.results.reconfigure(config.targets)

    def take_window(self, target: str) -> Window | None:
        """What a target's traffic has shown since the last call. Call it on the event loop."""
        return self._watcher.take_window(target)

    def take_rate_limit(self, upstream: str, *, of_probe_key: bool) -> float | None:
        """The longest wait that it has asked of apps with the probes' key, or with another, since last time.

        None if no such app got a 429.
        """
        return self._watcher.take_rate_limit(upstream, of_probe_key=of_probe_key)

    def wants_probe(self, target: str) -> bool:
        """Whether the target's traffic is failing in a way that a probe could explain."""
        failing = self.results.failing(target)
        return failing is not None and failing.wants_probe

    async def drain(self, timeout: float) -> None:
        """Stop accepting, let requests finish for up to ``timeout`` seconds, and break off the rest."""
        if not self.ready:
            return
        self.ready = False
        self._forwarder.closing = True

        await self._listener.drain(timeout)
        await self._pool.close()
        await self._watcher.worker.close()

    async def _plan(self, config: Config) -> ForwardingPlan:
        links = {name: await Link.prepare(name, upstream) for name, upstream in config.upstreams.items()}
        guard = Guard(config.targets, self._verdicts)
        return ForwardingPlan(Router(config.upstreams), guard, Failover(config, guard), links)
