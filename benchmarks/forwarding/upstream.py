"""An upstream that costs as little as Python allows, and a simulated provider to answer probes."""

import asyncio
import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import msgspec
import uvloop

from servedby.config.values import Address
from servedby.simulator.models import make_models
from servedby.simulator.provider import Provider

BANK_MODELS = make_models(70)
MODEL = "benchmark-model"
EVENTS_A_STREAM = 200
PACE_SECONDS = 0.05
AGENT_PACE_SECONDS = 0.002  # Long enough for each event to be read on its own.

_USAGE = {"prompt_tokens": 500, "completion_tokens": 20, "completion_tokens_details": {"reasoning_tokens": 0}}


def _completion(choices: list[object], usage: object = None) -> bytes:
    identity = {"id": "chatcmpl-" + "0" * 29, "object": "chat.completion", "created": 1_800_000_000}
    claims = {"model": MODEL, "system_fingerprint": "fp_0123456789"}
    return json.dumps(
        identity | claims | {"choices": choices, "usage": usage}, separators=(",", ":")
    ).encode()


def _event(data: bytes) -> bytes:
    return _chunk(b"data: %b\n\n" % data)


def _chunk(content: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(content), content)


_DOCUMENT = _completion([{"index": 0, "message": {"content": "word " * 20}, "finish_reason": "stop"}], _USAGE)
_HEAD = b"HTTP/1.1 200 OK\r\nDate: Fri, 01 Jan 2027 00:00:00 GMT\r\nX-Request-Id: req_0123456789\r\n"
REPLY = _HEAD + b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (
    len(_DOCUMENT),
    _DOCUMENT,
)

STREAM_HEAD = _HEAD + b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
TOKEN = _event(_completion([{"index": 0, "delta": {"content": " word"}, "finish_reason": None}]))


def _events() -> list[bytes]:
    usage = _USAGE | {"completion_tokens": EVENTS_A_STREAM}
    finish = _completion([{"index": 0, "delta": {}, "finish_reason": "stop"}])
    ending = [_event(finish), _event(_completion([], usage)), _event(b"[DONE]") + _chunk(b"")]
    return [TOKEN] * (EVENTS_A_STREAM - len(ending)) + ending


STREAM = STREAM_HEAD + b"".join(_events())

_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
_STEP = re.compile(rb"x-step: (\d+)", re.IGNORECASE)


@functools.cache
def _agent_replies(file: Path) -> list[list[bytes]]:
    replies = msgspec.msgpack.decode(file.read_bytes())
    return [[*map(_chunk, events), _chunk(last) + _chunk(b"")] for *events, last in replies]


class Canned(asyncio.Protocol):
    """The request picks its reply.

    ``?burst`` is a whole stream at once, and ``?paced`` never ends. The header ``X-Step`` names one of the
    replies to agents, which is sent with one event in each packet.
    """

    def __init__(self, replies: Path) -> None:
        self._replies = replies

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._head = b""
        self._unread: int | None = None

    def data_received(self, data: bytes) -> None:
        if self._unread is None:
            self._head, blank_line, data = (self._head + data).partition(b"\r\n\r\n")
            if not blank_line:
                return
            length = _LENGTH.search(self._head)
            self._unread = int(length[1]) if length else 0

        self._unread -= len(data)
        if self._unread == 0:
            self._answer(self._head.partition(b"\r\n")[0])
            self._head, self._unread = b"", None

    def _answer(self, request_line: bytes) -> None:
        if b"?paced" in request_line:
            self._transport.write(STREAM_HEAD)
            self._send_token()
        elif step := _STEP.search(self._head):
            self._transport.write(STREAM_HEAD)
            self._send_each(iter(_agent_replies(self._replies)[int(step[1])]))
        else:
            self._transport.write(STREAM if b"?burst" in request_line else REPLY)

    def _send_each(self, events: Iterator[bytes]) -> None:
        if (event := next(events, None)) and not self._transport.is_closing():
            self._transport.write(event)
            asyncio.get_running_loop().call_later(AGENT_PACE_SECONDS, self._send_each, events)

    def _send_token(self) -> None:
        if not self._transport.is_closing():
            self._transport.write(TOKEN)
            asyncio.get_running_loop().call_later(PACE_SECONDS, self._send_token)


async def serve(port: int, provider_port: int, replies: Path) -> None:
    await Provider({model.id: model for model in BANK_MODELS}).start(Address("127.0.0.1", provider_port))
    server = await asyncio.get_running_loop().create_server(
        lambda: Canned(replies), "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])))
