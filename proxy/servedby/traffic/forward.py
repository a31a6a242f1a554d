"""The life of one request: route it, ask the guard, send it, and relay the reply."""

import contextlib
import time
from collections.abc import Callable
from typing import Protocol

import msgspec
from aiohttp import web

from servedby.traffic.body import RequestBody
from servedby.traffic.failover import Failover, reply_header
from servedby.traffic.faults import log_fault
from servedby.traffic.guard import Block, Guard
from servedby.traffic.heads import RequestHead, lines_of, wants_websocket
from servedby.traffic.memory import Memory
from servedby.traffic.observer import Observer, is_event_stream
from servedby.traffic.outcomes import Failure, RequestOutcome, Route, outcome_of_status
from servedby.traffic.routing import Router
from servedby.traffic.watcher import Passage, Watcher
from servedby.traffic.wire.downstream import Reply
from servedby.traffic.wire.pool import Link, Pool
from servedby.traffic.wire.protocol import WriteChunk
from servedby.traffic.wire.tunnel import splice
from servedby.traffic.wire.upstream import CONTINUE, SWITCHING_PROTOCOLS, Exchange, ReplyHead

# Without it, an nginx in front holds a stream back until its buffer is full.
_NO_BUFFERING = b"X-Accel-Buffering: no\r\n"


class Forward(Protocol):
    async def __call__(self, request: web.BaseRequest, reply: Reply | None = None) -> web.StreamResponse:
        """A handler in front may pass a ``reply`` of its own, to have a say in what the app is sent."""


class Plan(msgspec.Struct, frozen=True):
    """What one configuration means for forwarding. A request keeps the plan that it started with."""

    router: Router
    guard: Guard
    failover: Failover
    links: dict[str, Link]


class _Receiver(msgspec.Struct, frozen=True):
    reply: Reply
    observer: Observer | None

    def send(self, piece: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # The app has gone, which cancels the handler.
            self.reply.send(piece, last=False)

    def chunk_writer(self) -> WriteChunk | None:
        """Such chunks are noted late, which would spoil the time of the first token."""
        return None if self.observer and self.observer.awaits_first_token else self.reply.chunk_writer()

    def note(self, piece: bytes) -> bool:
        if self.observer:
            self.observer.feed(piece)
        return self.reply.keeps_up


class Forwarder:
    def __init__(self, plan: Plan, pool: Pool, watcher: Watcher, memory: Memory) -> None:
        self.plan = plan
        self.closing = False  # Replies then tell apps to take their next request elsewhere.

        self._pool = pool
        self._watcher = watcher
        self._memory = memory

    async def handle(self, request: web.BaseRequest, reply: Reply | None = None) -> web.StreamResponse:
        passage, reply = Passage(time.monotonic()), Reply(request) if reply is None else reply
        self._watcher.started()
        try:
            await self._forward(self.plan, request, reply, passage)
        except Failure as failure:
            passage.outcome = failure.outcome
            if not reply.started:
                return failure.reply(request, reply_header(passage.spare))
            reply.break_off()
        except ConnectionError:
            reply.break_off()  # The app has gone.
        except Exception as error:
            passage.outcome = RequestOutcome.BROKEN
            if not reply.started:
                raise
            log_fault("relaying a reply", error)
            reply.break_off()
        finally:
            self._watcher.finished(passage)
            RequestBody.of(request).close()
        return reply

    async def _forward(self, plan: Plan, request: web.BaseRequest, reply: Reply, passage: Passage) -> None:
        destination = plan.router.locate(request.method, request.raw_path)
        body, upgrade = RequestBody.of(request), wants_websocket(request.headers)

        def model() -> str:
            """As far as we know by now. A long body may name it late."""
            named = request.query.get("model", "") if upgrade else body.model
            return passage.spare.model if passage.spare else destination.model(named)

        passage.upstream = destination.upstream
        passage.route = Route.WEBSOCKET if upgrade else destination.route
        passage.dialect = None if upgrade else destination.dialect
        passage.head = RequestHead(request.method, destination.target, request.headers, request.raw_headers)
        try:
            await body.look()
            if block := await _block_of(request, plan.guard.blocks(destination.upstream), model):
                if block.spare is None:
                    raise block.refusal()
                passage.head = await plan.failover.readdress(request, destination, block, block.spare)
                passage.spare, passage.upstream = block.spare, block.spare.upstream

            link = plan.links[passage.upstream]
            with contextlib.closing(Exchange(link, await self._pool.connect(link))) as exchange:
                passage.model = model()
                self._watcher.sending(passage, body)
                exchange.send(passage.head, body, upgrade=upgrade)
                head = await _final_head(exchange, reply, body)

                passage.model = model()
                notice = reply_header(passage.spare) or plan.guard.header(passage.upstream, passage.model)
                own_lines = lines_of(notice) if notice else b""
                if head.code == SWITCHING_PROTOCOLS:
                    passage.accepted, passage.outcome = True, RequestOutcome.OK
                    reply.upgrade(head, own_lines)
                    await splice(request, exchange)
                else:
                    await self._relay(exchange, head, own_lines, reply, passage)
        finally:
            passage.model = model()

    async def _relay(
        self, exchange: Exchange, head: ReplyHead, own_lines: bytes, reply: Reply, passage: Passage
    ) -> None:
        passage.accepted = 200 <= head.code < 300
        observer = self._watcher.replying(passage, head.code, head.headers)

        may_trickle = is_event_stream(head.headers) or (
            "Content-Length" not in head.headers and not exchange.is_complete
        )
        if may_trickle and "X-Accel-Buffering" not in head.headers:
            own_lines += _NO_BUFFERING
        reply.begin(head, own_lines, close=self.closing)

        receiver = _Receiver(reply, observer)
        chunk = exchange.read_nowait()
        while True:
            last = exchange.is_complete
            reply.send(chunk, last=last)
            receiver.note(chunk)
            if last:
                break

            del chunk  # An idle stream must not hold on to its last piece.
            await reply.wait_for_reader()
            chunk = await exchange.read(receiver)

        passage.outcome = outcome_of_status(head.code)


async def _block_of(
    request: web.BaseRequest, blocks: dict[str, Block], model: Callable[[], str]
) -> Block | None:
    """Hold the request until its model is known. If memory is too short, it is checked on its way."""
    if not blocks:
        return None
    body = RequestBody.of(request)

    def stop_if_blocked() -> None:
        if block := blocks.get(model()):
            raise Failure.busy() if block.spare else block.refusal()  # Too late to send it elsewhere.
        if body.lacked_memory:
            raise Failure.busy()

    await RequestBody.peek_model(request)
    if body.lacked_memory and not model():
        raise Failure.busy()
    if model() not in blocks:
        body.on_searched = stop_if_blocked
    return blocks.get(model())


async def _final_head(exchange: Exchange, reply: Reply, body: RequestBody) -> ReplyHead:
    head = await exchange.read_head()
    while head.code < 200 and head.code != SWITCHING_PROTOCOLS:
        if not (head.code == CONTINUE and body.is_invited):  # Some clients take a second one for the reply.
            reply.interim(head)
        head = await exchange.read_head()
    return head
