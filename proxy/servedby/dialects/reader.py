"""Reads one reply, even if it comes in another dialect than the request's, or wrapped in an envelope."""

import codecs
import contextlib
import re
from collections.abc import Callable, Mapping

import msgspec
from msgspec import Raw

from servedby.dialects.base import Dialect
from servedby.dialects.decoding import ABSENT, is_crowded
from servedby.dialects.reply import Reply
from servedby.dialects.sse import events_of
from servedby.dialects.table import DIALECTS

# A stream shows its dialect in its first events. After these, the search would only cost time.
MOST_EVENTS_SEARCHED = 8

_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id", "x-oneapi-request-id")
_STARTS_AS_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*[{\[]")

# Each gateway has a field of its own for Claude's signature, so it is also looked for by its form.
_SIGNATURE = re.compile(rb'"(E[\w+/-]{100,}=*)"')
_SHORTEST_SIGNED = 300  # Bytes. Most events are shorter, and need no search.

# Any other error is a bug of ours, and must not pass for a malformed reply.
_NOT_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)

_Read = Callable[[bytes, Reply], None]


class _Envelope(msgspec.Struct, gc=False):
    """The fields in which gateways put the reply of the server behind them."""

    data: Raw = ABSENT
    result: Raw = ABSENT
    response: Raw = ABSENT
    body: Raw = ABSENT


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class ReplyReader:
    """Gathers a reply's events, or its one document, in ``reply``. It never raises."""

    def __init__(self, dialect: Dialect) -> None:
        self.reply = Reply(dialect.api)
        self._dialect = dialect
        self._envelope: str | None = None  # The field that holds the reply.
        self._searches_left = MOST_EVENTS_SEARCHED

    def read_event(self, data: bytes) -> bool:
        """Return whether the event could be read."""
        reply = self.reply
        if not reply.text_size and len(data) > _SHORTEST_SIGNED:  # Thinking comes before the answer.
            self._look_for_signature(data)
        try:
            inner = (_opened(data, self._envelope) or data) if self._envelope else data
            self._dialect.read_event(inner, reply)
            is_read = True
        except _NOT_JSON:
            is_read = False

        if self._searches_left:
            reply.is_stream = True
            self._searches_left = 0 if _is_recognised(reply) else self._searches_left - 1
            if not _is_recognised(reply):
                is_read |= self._search(data, lambda each: each.read_event, _is_recognised)
        return is_read or self._read_other_event(data)

    def read_whole(self, data: bytes) -> Reply:
        """Read a reply that is one JSON document, or the body of an HTTP error."""
        reply = self.reply
        try:
            self._dialect.read_whole(data, reply)
            reply.has_ended = True
        except _NOT_JSON:
            reply.is_malformed = True

        self._look_for_signature(data)
        is_unread = (reply.lacks_answer or reply.is_malformed) and reply.error is None
        if is_unread and self._search(data, lambda each: each.read_whole, _has_answer):
            reply.is_malformed, reply.has_ended = False, True
        return reply

    def _look_for_signature(self, data: bytes) -> None:
        if not (self.reply.stray_signature or self.reply.has_seal) and (found := _SIGNATURE.search(data)):
            self.reply.stray_signature = found[1].decode()

    def _read_other_event(self, data: bytes) -> bool:
        """One event is not JSON by design, and ends the stream. Relays send it in every dialect."""
        if data.startswith(b"[DONE]"):
            self.reply.has_ended = True
            return True
        # Anything else that is not JSON is a keep-alive. Broken JSON may have held text.
        self.reply.is_malformed |= data.lstrip().startswith(b"{")
        return False

    def _search(
        self, data: bytes, reader_of: Callable[[Dialect], _Read], fits: Callable[[Reply], bool]
    ) -> bool:
        """Look for the dialect and the envelope that fit the data, and read it in those."""
        for envelope in (None, *_Envelope.__struct_fields__):
            inner = _opened(data, envelope) if envelope else data
            for dialect in DIALECTS.values() if inner else ():
                trial = Reply(dialect.api)
                with contextlib.suppress(*_NOT_JSON):
                    reader_of(dialect)(inner, trial)
                if fits(trial):
                    self._dialect, self._envelope, self._searches_left = dialect, envelope, 0
                    self.reply.api, self.reply.is_foreign = dialect.api, True
                    reader_of(dialect)(inner, self.reply)
                    return True
        return False


def read_reply(dialect: Dialect, body: bytes) -> Reply:
    """Read all of a reply from its bytes, which say whether it is a stream."""
    reader = ReplyReader(dialect)
    is_json = starts_as_json(body)
    for data in [body] if is_json else events_of(body):
        if is_crowded(data):
            reader.reply.is_malformed = True
        elif is_json:
            reader.read_whole(data.removeprefix(codecs.BOM_UTF8))
        else:
            reader.read_event(data)

    reader.reply.is_malformed |= not (is_json or reader.reply.is_stream)
    return reader.reply


def starts_as_json(start: bytes | bytearray) -> bool:
    """Servers send JSON and streams under any content type, or under none."""
    return _STARTS_AS_JSON.match(start) is not None


def request_id(headers: Mapping[str, str]) -> str | None:
    """The id under which the provider can look an exchange up, from the headers of its reply."""
    return next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), None)


def _opened(data: bytes, envelope: str) -> bytes:
    try:
        return bytes(getattr(_decode_envelope(data), envelope))
    except _NOT_JSON:
        return b""


def _has_answer(reply: Reply) -> bool:
    return reply.output_size > 0 or reply.finish is not None


def _is_recognised(reply: Reply) -> bool:
    return _has_answer(reply) or reply.model is not None or reply.error is not None
