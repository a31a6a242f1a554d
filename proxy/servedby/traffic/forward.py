"""The life of one request: route it, ask the guard, send it, and relay the reply."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable
from typing import Protocol

import msgspec
from aiohttp import web

from servedby.config.schema import Target
from servedby.traffic.body import RequestBody
from servedby.traffic.failover import Failover, Stays, reply_header
from servedby.traffic.faults import log_fault
from servedby.traffic.guard import MISMATCH_HEADER, Block, Guard
from servedby.traffic.heads import RequestHead, lines_of, wants_websocket
from servedby.traffic.holding import named_models, websocket_models
from servedby.traffic.observer import Observer, is_event_stream
from servedby.traffic.outcomes import BUSY, Failure, RequestOutcome, Route, outcome_of_status
from servedby.traffic.results import FailoverResult, Results, result_at_spare
from servedby.traffic.routing import Destination, Router
from servedby.traffic.watcher import Exchange, Watcher
from servedby.traffic.wire.downstream import DownstreamReply
from servedby.traffic.wire.pool import Link, Pool
from servedby.traffic.wire.protocol import WriteChunk
from servedby.traffic.wire.tunnel import splice
from servedby.traffic.wire.upstream import CONTINUE, SWITCHING_PROTOCOLS, ReplyHead, UpstreamCall

# Without this header, an nginx in front holds a stream back until its buffer is full.
_NO_BUFFERING = b"X-Accel-Buffering: no\r\n"


class Forward(Protocol):
    def __call__(
        self, request: web.BaseRequest, reply: DownstreamReply | None = None
    ) -> Awaitable[web.StreamResponse]:
        """A handler in front may pass a ``reply`` of its own, to change what the app is sent."""


class ForwardingPlan(msgspec.Struct, frozen=True):
    """What one configuration means for forwarding. A request keeps the plan that it started with."""

    router: Router
    guard: Guard
    failover: Failover
    links: dict[str, Link]


class _Receiver(msgspec.Struct, frozen=True):
    reply: DownstreamReply
    observer: Observer | None

    def send(self, piece: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # The app has gone, which cancels the handler.
            self.reply.send(piece, last=False)

    def chunk_writer(self) -> WriteChunk | None:
        """Chunks that are sent this way are noted late, which would spoil the time of the first token."""
        return None if self.observer and self.observer.awaits_first_token else self.reply.chunk_writer()

    def note(self, piece: bytes) -> bool:
        if self.observer:
            self.observer.feed(piece)
        return self.reply.keeps_up


class Forwarder:
    def __init__(self, plan: ForwardingPlan, pool: Pool, watcher: Watcher, results: Results) -> None:
        self.plan = plan
        self.closing = False  # Replies then tell apps to take their next request elsewhere.

        self.pool = pool
        self.watcher = watcher
        self.results = results

    def handle(
        self, request: web.BaseRequest, reply: DownstreamReply | None = None
    ) -> Awaitable[web.StreamResponse]:
        return _Forwarding(self, request, DownstreamReply(request) if reply is None else reply).run()


class _Forwarding:
    """Forwards one request, and holds what its steps share."""

    _status = 0  # The upstream's, once it has answered.
    _failed_over = ""  # The target whose spare got the request.
    _notice: dict[str, str] | None = None  # A header of our own for the reply.

    def __init__(self, forwarder: Forwarder, request: web.BaseRequest, reply: DownstreamReply) -> None:
        self._forwarder = forwarder
        self._plan = forwarder.plan
        self._request = request
        self._body = RequestBody.of(request)
        self._reply = reply
        self._exchange = Exchange(time.monotonic())

    async def run(self) -> web.StreamResponse:
        exchange, reply, watcher = self._exchange, self._reply, self._forwarder.watcher
        watcher.started()
        try:
            await self._forward()
        except Failure as failure:
            exchange.outcome = failure.outcome
            if not reply.started:
                return failure.reply(self._request, self._notice)
            reply.break_off()
        except ConnectionError:
            reply.break_off()  # The app has gone.
        except Exception as error:
            exchange.outcome = RequestOutcome.BROKEN
            if not reply.started:
                raise
            log_fault("relaying a reply", error)
            reply.break_off()
        finally:
            # Counting waits until the other replies that have arrived have gone out.
            asyncio.get_running_loop().call_soon(self._finish)
        return reply

    async def _forward(self) -> None:
        plan, request, body, exchange = self._plan, self._request, self._body, self._exchange
        destination = plan.router.locate(request.method, request.raw_path)
        upgrade = wants_websocket(request.headers)

        def model() -> str:
            """The model as far as we know by now. A long body may name it late."""
            named = request.query.get("model", "") if upgrade else body.model
            return exchange.spare.model if exchange.spare else destination.model(named)

        exchange.upstream = destination.upstream
        exchange.route = Route.WEBSOCKET if upgrade else destination.route
        exchange.may_run_model = bool(upgrade) or destination.may_run_model
        exchange.dialect = None if upgrade else destination.dialect
        exchange.head = RequestHead(request.method, destination.target, request.headers, request.raw_headers)
        try:
            await body.look()
            if blocks := plan.guard.blocks(destination.upstream):
                await self._ask_guard(destination, blocks, model())

            link = plan.links[exchange.upstream]
            call = UpstreamCall(link, await self._forwarder.pool.connect(link))
            try:
                exchange.model = model()
                self._forwarder.watcher.sending(exchange, body)
                call.send(exchange.head, body, upgrade=upgrade)
                head = await _final_head(call, self._reply, body)

                exchange.model, self._status = model(), head.code
                notice = self._notice or plan.guard.header(exchange.upstream, exchange.model)
                own_lines = lines_of(notice) if notice else b""
                if head.code == SWITCHING_PROTOCOLS:
                    await self._tunnel(call, head, own_lines, destination)
                else:
                    await self._relay(call, head, own_lines)
            finally:
                call.close()
        finally:
            exchange.model = model()

    async def _ask_guard(self, destination: Destination, blocks: dict[str, Block], known: str) -> None:
        """Return if the request may go on, either to its upstream or readdressed to a spare."""
        guard, exchange = self._plan.guard, self._exchange
        block = blocks.get(known)
        if block is None:
            try:
                names = await named_models(self._request, destination)
            except Failure as failure:
                for each in blocks.values():
                    self._note_unheld(each, failure, FailoverResult.MODEL_UNKNOWN)
                raise
            blocks = guard.blocks(destination.upstream)  # They may have changed while we waited.
            block = next((blocks[name] for name in names if name in blocks), None)
        if block is None:
            return

        if exchange.dialect and exchange.route == exchange.dialect.api and guard.takes_trial(block):
            self._notice = MISMATCH_HEADER
        elif block.spare is None:
            raise block.refusal()
        else:
            await self._fail_over(destination, block, block.spare)

    async def _fail_over(self, destination: Destination, block: Block, spare: Target) -> None:
        try:
            moved = await self._plan.failover.readdress(self._request, destination, block.target, spare)
        except Stays as stays:
            self._forwarder.results.add_failover(block.target.name, stays.result)
            raise block.refusal(str(stays)) from None
        except Failure as failure:
            self._note_unheld(block, failure, FailoverResult.UNFIT_BODY)
            raise

        exchange = self._exchange
        exchange.head, exchange.spare, exchange.upstream = moved.head, spare, spare.upstream
        self._reply.scrubber = moved.scrubber
        self._failed_over, self._notice = block.target.name, reply_header(spare)

    async def _tunnel(self, call: UpstreamCall, head: ReplyHead, own_lines: bytes, to: Destination) -> None:
        """A WebSocket whose messages can name any model is closed once the guard acts at its upstream."""
        self._exchange.accepted, self._exchange.outcome = True, RequestOutcome.OK
        self._reply.upgrade(head, own_lines)
        has_one_model = bool(websocket_models(self._request, to))
        await splice(
            self._request, call, lambda: has_one_model or not self._forwarder.plan.guard.blocks(to.upstream)
        )

    async def _relay(self, call: UpstreamCall, head: ReplyHead, own_lines: bytes) -> None:
        exchange, reply = self._exchange, self._reply
        exchange.accepted = 200 <= head.code < 300
        observer = self._forwarder.watcher.replying(exchange, head.code, head.headers)

        may_trickle = is_event_stream(head.headers) or (
            "Content-Length" not in head.headers and not call.is_complete
        )
        if may_trickle and "X-Accel-Buffering" not in head.headers:
            own_lines += _NO_BUFFERING
        reply.begin(head, own_lines, close=self._forwarder.closing)

        receiver = _Receiver(reply, observer)
        chunk = call.read_nowait()
        while True:
            last = call.is_complete
            reply.send(chunk, last=last)
            receiver.note(chunk)
            if last:
                break

            del chunk  # An idle stream must not hold on to its last piece.
            await reply.wait_for_reader()
            chunk = await call.read(receiver)

        exchange.outcome = outcome_of_status(head.code)

    def _note_unheld(self, block: Block, failure: Failure, otherwise: FailoverResult) -> None:
        if block.spare:
            result = FailoverResult.BUSY if failure.code == BUSY else otherwise
            self._forwarder.results.add_failover(block.target.name, result)

    def _finish(self) -> None:
        exchange, results = self._exchange, self._forwarder.results
        self._forwarder.watcher.finished(exchange)
        self._body.close()
        if exchange.may_run_model:
            results.add(exchange.upstream, exchange.model, exchange.outcome, self._status)
        if self._failed_over and (result := result_at_spare(exchange.outcome, self._status)):
            results.add_failover(self._failed_over, result)


async def _final_head(call: UpstreamCall, reply: DownstreamReply, body: RequestBody) -> ReplyHead:
    head = await call.read_head()
    while head.code < 200 and head.code != SWITCHING_PROTOCOLS:
        if not (head.code == CONTINUE and body.is_invited):  # Some clients take a second one for the reply.
            reply.interim(head)
        head = await call.read_head()
    return head
