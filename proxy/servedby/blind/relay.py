"""Asks the hidden model, and passes on its reply through a mask as it arrives."""

import asyncio
import codecs
import time
from collections.abc import AsyncIterator, Callable, Iterator

import aiohttp
import msgspec
import structlog
from aiohttp import web
from msgspec.structs import replace
from multidict import CIMultiDict

from servedby.blind.budget import RESERVED_TOKENS
from servedby.blind.documents import SESSION_HEADER
from servedby.blind.masks.base import Mask
from servedby.blind.masks.chat import ChatMask
from servedby.blind.masks.messages import MessagesMask
from servedby.blind.masks.responses import ResponsesMask
from servedby.blind.refusal import Refusal
from servedby.blind.request import BlindRequest
from servedby.config.schema import Config, Target
from servedby.dialects.base import UNREADABLE, Api, Json
from servedby.dialects.decoding import is_crowded
from servedby.dialects.reader import ReplyReader
from servedby.dialects.reply import Reply
from servedby.dialects.sse import SseParser
from servedby.dialects.table import DIALECTS
from servedby.errors import UserError
from servedby.files import MIB
from servedby.http.client import BROKEN, ReplyBody
from servedby.probes.endpoint import Endpoint
from servedby.probes.result import CHARACTERS_PER_OUTPUT_TOKEN
from servedby.probes.sender import request_settings

log = structlog.get_logger()

MOST_REPLY_BYTES = 4 * MIB
MOST_STREAM_BYTES = 64 * MIB

# Reasoning is left out, so a client could take a model that thinks for a dead connection.
KEEP_ALIVE_SECONDS = 15.0
_KEEP_ALIVE = b": waiting\n\n"

_MASKS: dict[Api, Callable[[Json, Reply], Mask]] = {
    Api.CHAT: ChatMask,
    Api.RESPONSES: ResponsesMask,
    Api.MESSAGES: MessagesMask,
}
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}

# The one header of the client's that goes upstream: fields of its body may depend on it.
_BETA_HEADER = "anthropic-beta"

_BROKEN = (*BROKEN, *UNREADABLE, UserError)


class _Unanswered(Exception):
    """Its message is our own, and goes to the log. The upstream's message might quote the prompt."""

    def __init__(self, cause: str, status: int = 502) -> None:
        super().__init__(cause)
        self.status = status


class Relay:
    """One request to one hidden model. The path comes from the dialect, never from the client."""

    def __init__(self, request: web.BaseRequest, question: BlindRequest, session: str) -> None:
        self._request = request
        self._question = question
        self._dialect = DIALECTS[question.api]
        self._reader = ReplyReader(self._dialect)
        self._reply = self._reader.reply
        self._mask = _MASKS[question.api](question.fields, self._reply)
        self._headers = {SESSION_HEADER: session, "Server": "servedby"}
        self._stream = web.StreamResponse(headers=self._headers | _STREAM_HEADERS)
        self._was_refused = False  # The upstream did no work, and so bills nothing.

    @property
    def billed_tokens(self) -> tuple[int, int]:
        """As reported, or else estimated. A reply that was not read to its end may be billed to its end."""
        if self._was_refused:
            return 0, 0
        usage, estimate = self._reply.usage, self._reply.output_size // CHARACTERS_PER_OUTPUT_TOKEN
        output_tokens = usage.output_tokens or estimate
        if not (self._reply.has_ended or self._mask.is_whole):
            output_tokens = max(output_tokens, estimate, RESERVED_TOKENS)
        return usage.input_tokens or self._question.likely_tokens, output_tokens

    async def run(self, config: Config, target: Target) -> web.StreamResponse:
        try:
            return await self._ask(config, target)
        except _Unanswered as error:
            cause, refusal = str(error), _refusal(error.status)
        except _BROKEN as error:
            self._was_refused = isinstance(error, UserError | aiohttp.ClientConnectorError)
            cause = str(error) if isinstance(error, UserError) else type(error).__name__
            refusal = _refusal(502)

        if self._request.transport is None or self._request.transport.is_closing():
            return self._stream  # It was the client that left.
        log.warning("a hidden model did not answer", target=target.name, cause=cause)

        if self._stream.prepared:
            body = self._dialect.error_body(refusal.status, refusal.code, f"servedby: {refusal}")
            await self._stream.write(self._mask.error_event(body))
            return self._stream

        reply = refusal.reply(self._request)
        reply.headers.update(self._headers)
        return reply

    async def _ask(self, config: Config, target: Target) -> web.StreamResponse:
        settings = replace(request_settings(target), stream=self._question.is_stream)
        endpoint = await asyncio.to_thread(Endpoint.for_target, config, target)
        beta = self._request.headers.get(_BETA_HEADER) if self._dialect.sdk_header else None
        headers = CIMultiDict(endpoint.request_headers(settings))
        headers.update({_BETA_HEADER: beta} if beta else {})
        silence = config.upstreams[target.upstream].read_timeout

        async with (
            await endpoint.open_session() as session,
            session.post(
                self._dialect.url(endpoint.url, settings),
                data=self._question.addressed_to(settings),
                headers=headers,
                timeout=aiohttp.ClientTimeout(connect=endpoint.connect_timeout, sock_read=silence),
                allow_redirects=False,  # A redirect could take the key elsewhere.
            ) as answer,
        ):
            if answer.status >= 300:
                self._was_refused = True
                raise _Unanswered(f"HTTP {answer.status}", answer.status)
            return await (self._pass_stream if settings.stream else self._pass_whole)(ReplyBody(answer))

    async def _pass_whole(self, content: ReplyBody) -> web.Response:
        data = await content.read_up_to(MOST_REPLY_BYTES)
        if len(data) > MOST_REPLY_BYTES or is_crowded(data):
            raise _Unanswered("the reply is too large")

        data = data.removeprefix(codecs.BOM_UTF8)
        self._reader.read_whole(data)
        self._raise_failure()
        body = msgspec.json.encode(self._mask.reply(data))
        return web.Response(body=body, headers=self._headers, content_type="application/json")

    async def _pass_stream(self, content: ReplyBody) -> web.StreamResponse:
        sent_at = time.monotonic()
        async for arrived in _events_of(content):
            for event in self._masked(arrived):
                await self._send(event)
                sent_at = time.monotonic()

            if self._reply.has_ended:
                break
            if time.monotonic() - sent_at >= KEEP_ALIVE_SECONDS:
                await self._send(_KEEP_ALIVE)
                sent_at = time.monotonic()

        if not self._mask.is_whole:
            raise _Unanswered("the stream ended early")
        await self._send(b"".join(self._mask.ending()))
        return self._stream

    def _masked(self, events: list[bytes]) -> Iterator[bytes]:
        for data in events:
            if is_crowded(data):
                raise _Unanswered("an event is too large")

            is_read = self._reader.read_event(data)
            self._raise_failure()
            if is_read and not data.startswith(b"[DONE]"):
                yield from self._mask.events(data)
            if self._reply.has_ended:
                return

    def _raise_failure(self) -> None:
        if self._reply.error is not None:
            raise _Unanswered("the reply holds an error")
        if self._reply.is_malformed or self._reply.is_foreign:
            raise _Unanswered("the reply is malformed")

    async def _send(self, data: bytes) -> None:
        """The head waits for the first event, so that an early failure still gets its HTTP status."""
        await self._stream.prepare(self._request)
        await self._stream.write(data)


async def _events_of(content: ReplyBody) -> AsyncIterator[list[bytes]]:
    parser = SseParser(MOST_REPLY_BYTES)
    while chunk := await content.read():
        if content.received > MOST_STREAM_BYTES:
            raise _Unanswered("the stream is too large")
        yield parser.feed(chunk)
    yield parser.finish()


def _refusal(status: int) -> Refusal:
    """Three kinds only, because a status such as 529 names its provider."""
    if status in (400, 413, 422):
        advice = "it may be too long, or use a parameter that this model lacks"
        return Refusal(400, "request_refused", f"the hidden model refused the request; {advice}")
    if status == 429:
        return Refusal(429, "rate_limited", "the hidden model is busy; try again shortly")
    return Refusal(502, "model_failed", "the hidden model failed to answer; the proxy's log says why")
