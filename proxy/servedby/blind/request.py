"""A request for the blind model: how it is read, how it starts, and what the hidden model is sent."""

import hashlib
from typing import Any

import msgspec
from aiohttp import web
from msgspec.structs import replace

from servedby.blind.refusal import Refusal
from servedby.dialects.base import Api, Json, RequestSettings, without
from servedby.dialects.request import request_body
from servedby.dialects.server_state import Task, asked_of_server
from servedby.dialects.table import DIALECTS
from servedby.files import KIB, MIB, decode_json
from servedby.probes.result import BYTES_PER_INPUT_TOKEN
from servedby.traffic.body import RequestBody
from servedby.traffic.inflate import CORRUPT, inflater

MOST_QUESTION_BYTES = 16 * MIB  # Room for a few images.
MOST_LIKELY_TOKENS = 200_000  # A larger request is mostly images, which take few tokens for their size.

_INSTRUCTION_ROLES = ("system", "developer")


async def read_body(request: web.BaseRequest, limit: int) -> bytes:
    """The whole body, inflated. Raises Refusal."""
    inflate = inflater(request.headers.get("Content-Encoding", ""))
    if inflate is None:
        raise Refusal(415, "invalid_request", "the request's Content-Encoding is not supported")

    body, plain, received = RequestBody.of(request), bytearray(), 0
    body.invite(request)
    while chunk := await body.read():
        received += len(chunk)
        try:
            plain += inflate(chunk, limit + 1 - len(plain))
        except CORRUPT:
            raise Refusal(400, "invalid_request", "the request's body can't be decompressed") from None
        if max(received, len(plain)) > limit:
            raise Refusal(413, "request_too_large", f"the request is larger than {limit // KIB:,} KiB")
    return bytes(plain)


class Opening(msgspec.Struct, frozen=True):
    digest: bytes  # Of what the user said before the first reply.
    is_all: bool  # The conversation has had no reply yet.


class BlindRequest:
    """Raises UserError or Refusal for a body that no hidden model should be sent."""

    def __init__(self, api: Api, body: bytes) -> None:
        self.api = api
        self.fields = decode_json(body, Json, "the request body")
        self.likely_tokens = min(len(body) // BYTES_PER_INPUT_TOKEN, MOST_LIKELY_TOKENS)
        self.is_stream = self.fields.get("stream") is True

        self._turns_field = DIALECTS[api].turns_field
        turns = self.fields.get(self._turns_field)
        if self._turns_field == "input" and isinstance(turns, str):
            turns = [{"role": "user", "content": turns}]
        if not (turns and isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
            raise Refusal(400, "invalid_request", f"`{self._turns_field}` must be a list of messages")
        self._turns: list[Json] = turns

        # What a provider has stored goes by ids that a blind client never learns.
        if field := asked_of_server(self.fields, Task.STORES):
            advice = "send the whole conversation with each request"
            raise Refusal(400, "invalid_request", f"the blind model has no `{field}`; {advice}")

    def opening(self) -> Opening:
        """Instructions are left out, because apps put the time in them."""
        said: list[object] = []
        is_all = True
        for turn in self._turns:
            if turn.get("role") == "user":
                said += _parts(turn.get("content"))
            elif turn.get("role") not in _INSTRUCTION_ROLES:
                is_all = False
                break

        text = msgspec.json.encode([self.api, said], order="sorted")
        return Opening(hashlib.sha256(text).digest(), is_all)

    def addressed_to(self, settings: RequestSettings) -> bytes:
        """The target's own settings fill in what the client left open: they are what was fingerprinted."""
        defaults = request_body(replace(settings, stream=False), prompt="")
        defaults.pop("stream_options", None)

        # The provider has never seen the ids that we gave its items, and would fail to find them.
        turns = [without(turn, "id") for turn in self._turns]
        fixed = {"model": settings.model, "stream": self.is_stream, self._turns_field: turns}
        return msgspec.json.encode(defaults | without(self.fields, "store") | fixed)


def _parts(content: Any) -> list[object]:
    """The same however a client spells text, and wherever it has moved its cache marker to."""
    return [
        part.get("text") or without(part, "cache_control") if isinstance(part, dict) else part
        for part in (content if isinstance(content, list) else [content])
    ]
