"""A request's body on its way through, and the model that it names."""

from typing import Any

import msgspec
from aiohttp import HttpVersion11, web

from servedby.dialects.base import UNREADABLE
from servedby.files import MIB
from servedby.traffic.faults import log_fault
from servedby.traffic.inflate import CORRUPT, inflater

# The SDKs write `model` after the messages, and a prompt of a million tokens is about this large.
MOST_SEARCHED_BYTES = 4 * MIB


class RequestBody:
    """Hands out every byte once, and looks for the model as they pass."""

    def __init__(self, request: web.BaseRequest) -> None:
        self.model = ""  # Until it is found.
        self.is_invited = False  # We have answered `Expect: 100-continue` ourselves.

        self._content = request.content
        self._inflate = inflater(request.headers.get("Content-Encoding", ""))  # None once the search is over.
        self._searched = bytearray()
        self._received = 0

        # Looking now names the model even of a request that never gets a connection.
        first = self._search(self._content.read_nowait())
        self._ahead = [first] if first else []

    @classmethod
    def of(cls, request: web.BaseRequest) -> "RequestBody":
        """A handler in front of the proxy must read through this, or what it reads won't be forwarded."""
        body = request.get(_BODY)
        if body is None:
            body = request[_BODY] = cls(request)
        return body

    @classmethod
    async def peek_model(cls, request: web.BaseRequest) -> str:
        """Read ahead, within the bound, until the model is known. Empty if the body does not tell."""
        body = cls.of(request)
        if body._inflate is None or request.headers.get("Content-Type", "").startswith("multipart/"):
            return body.model  # The upstream keeps its chance to refuse a file before it is sent.

        body.invite(request)
        while body._inflate is not None and not body._content.at_eof():
            body._ahead.append(body._search(await body._content.readany()))
        return body.model

    def invite(self, request: web.BaseRequest) -> None:
        """Tell an app that waits for leave to send its body."""
        if not (self._received or self.is_invited) and _waits_for_continue(request) and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.is_invited = True

    @property
    def exhausted(self) -> bool:
        return not self._ahead and self._content.at_eof()

    def read_nowait(self) -> bytes:
        """What has arrived so far."""
        arrived, self._ahead = self._ahead, []
        if not self._content.at_eof():
            arrived.append(self._search(self._content.read_nowait()))
        return b"".join(arrived)

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""
        return self.read_nowait() or self._search(await self._content.readany())

    def _search(self, chunk: bytes) -> bytes:
        self._received += len(chunk)
        try:
            if self._inflate and self._is_settled_by(self._inflate(chunk, self._room)):
                self._end_search()
        except CORRUPT:
            self._end_search()
        except Exception as error:
            log_fault("finding a request's model", error)
            self._end_search()
        return chunk

    @property
    def _room(self) -> int:
        return MOST_SEARCHED_BYTES - len(self._searched)

    def _is_settled_by(self, plain: bytes) -> bool:
        """Parse the first piece, which is usually all, and after that only once more: time stays linear."""
        is_first = not self._searched
        self._searched += plain[: self._room]
        is_last = self._content.at_eof() or not self._room or self._received >= MOST_SEARCHED_BYTES

        if is_first and plain.lstrip()[:1] not in (b"{", b""):
            return True
        if is_first or is_last:
            self.model = _model_in(self._searched)
        return is_last or bool(self.model)

    def _end_search(self) -> None:
        self._inflate = None
        self._searched = bytearray()


_BODY = web.RequestKey("body", RequestBody)


def _waits_for_continue(request: web.BaseRequest) -> bool:
    return request.version >= HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue"


class _Found(Exception):
    """Stops the decoder at the model, so the rest of the document may be missing."""


class _NamesModel(msgspec.Struct):
    model: _Found


def _stop_decoding(kind: type, value: Any) -> None:
    raise _Found(value if isinstance(value, str) else "")


_decode = msgspec.json.Decoder(_NamesModel, dec_hook=_stop_decoding).decode


def _model_in(start_of_json: bytearray) -> str:
    try:
        _decode(start_of_json)
    except _Found as found:
        return str(found)
    except UNREADABLE:
        pass
    return ""
