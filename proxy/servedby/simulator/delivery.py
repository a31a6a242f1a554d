"""Sending a simulated reply, whole or streamed, with or without a fault."""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from aiohttp import web

from servedby.dialects.base import Dialect
from servedby.simulator.output import pieces
from servedby.simulator.switches import Fault, Switches
from servedby.simulator.wire import Writer

CUT_OFF_SHARE = 0.8  # Enough numbers to score, though a list that was cut off must not be.
TRICKLE_SECONDS = 0.1
ENDLESS_PAUSE_SECONDS = 0.001

OVERLOADED = "The simulated provider is overloaded."
_FILLER = "and on it goes " * 100
_ENDLESS = {Fault.ENDLESS_LIST, Fault.ENDLESS_STREAM, Fault.ENDLESS_REASONING, Fault.TRICKLE}


def error_response(dialect: Dialect, status: int, code: str, message: str) -> web.Response:
    body = dialect.error_body(status, code, message)
    return web.Response(status=status, body=body, content_type="application/json")


async def refuse_outright(
    request: web.Request, dialect: Dialect, fault: Fault | None, switches: Switches, key: str
) -> web.Response | None:
    """The response for a fault that comes before any model is asked."""
    match fault:
        case Fault.BAD_REQUEST:
            return error_response(dialect, 400, "invalid_request", "The request could not be processed.")
        case Fault.UNAUTHORIZED:
            return error_response(dialect, 401, "invalid_api_key", f"Incorrect API key provided: {key}")
        case Fault.RATE_LIMITED:
            response = error_response(dialect, 429, "rate_limit_exceeded", "Too many requests.")
            response.headers["Retry-After"] = str(switches.retry_after)
            return response
        case Fault.OVERLOADED:
            return error_response(dialect, 529, "overloaded", OVERLOADED)
        case Fault.HTML:
            return web.Response(text="<html><h1>Down for maintenance</h1></html>", content_type="text/html")
        case Fault.RESET:
            _hang_up(request)
            return web.Response()
        case Fault.SILENCE:
            await asyncio.Event().wait()
    return None


async def deliver(
    request: web.Request, dialect: Dialect, writer: Writer, fault: Fault | None, *, stream: bool, pause: float
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"x-request-id": f"req_{writer.serial}"})

    if stream or fault in _ENDLESS:
        response.content_type = "text/event-stream"
        chunks = events(writer, fault)
    else:
        response.content_type = "application/json"
        body = msgspec.json.encode(writer.whole())
        if fault is Fault.ERROR_UNDER_200:
            body = dialect.error_body(529, "overloaded", OVERLOADED)
        chunks = iter([body[: len(body) // 2] if fault is Fault.CUT_OFF else body])

    if fault in _ENDLESS:
        pause = max(pause, TRICKLE_SECONDS if fault is Fault.TRICKLE else ENDLESS_PAUSE_SECONDS)

    with suppress(ConnectionError):
        await response.prepare(request)
        for chunk in filter(None, chunks):
            await response.write(chunk)
            await asyncio.sleep(pause)

    if fault is Fault.CUT_OFF:
        _hang_up(request)
    return response


def events(writer: Writer, fault: Fault | None = None) -> Iterator[bytes]:
    reply = writer.reply
    yield writer.start()
    if fault is Fault.TRICKLE:
        yield from itertools.repeat(b": keep-alive\n\n")
    if fault is Fault.ENDLESS_REASONING:
        yield from map(writer.think, itertools.repeat(_FILLER))

    yield from map(writer.think, pieces(reply.reasoning))
    yield writer.open_answer()
    if fault is Fault.ENDLESS_STREAM:
        yield from map(writer.say, itertools.repeat(_FILLER))
    if fault is Fault.ENDLESS_LIST:
        yield from map(writer.say, itertools.cycle(pieces(f"{reply.text}, ")))

    breaks = fault in (Fault.CUT_OFF, Fault.ERROR_UNDER_200)
    end = int(len(reply.text) * CUT_OFF_SHARE) if breaks else None
    for piece in pieces(reply.text[:end]):
        yield from map(writer.say, [piece, piece] if reply.is_doubled else [piece])

    if not breaks:
        yield from writer.call_tools()
        yield writer.end()
    elif fault is Fault.ERROR_UNDER_200:
        yield writer.fail(OVERLOADED)


def _hang_up(request: web.Request) -> None:
    if request.transport is not None:
        request.transport.close()
