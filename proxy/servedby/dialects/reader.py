"""Reads one reply, even if it comes in another dialect than the request's, or wrapped in an envelope."""

from collections.abc import Callable

import msgspec
from msgspec import Raw

from servedby.dialects.base import UNREADABLE, Dialect, Update
from servedby.dialects.decoding import ABSENT
from servedby.dialects.shape import Shape
from servedby.dialects.table import DIALECTS

# A stream shows its dialect in its first events. After these, the search would only cost time.
MOST_EVENTS_SEARCHED = 8


class _Envelope(msgspec.Struct, gc=False):
    """The fields in which gateways put the reply of the server behind them."""

    data: Raw = ABSENT
    result: Raw = ABSENT
    response: Raw = ABSENT
    body: Raw = ABSENT


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class ReplyReader:
    """Has a dialect's two reading methods, and like them never raises."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect  # The reply's own, once that is known.
        self.envelope: str | None = None  # The field that holds the reply.

        self._asked = dialect
        self._searches_left = MOST_EVENTS_SEARCHED
        self._is_stream = False
        self._reply_id = ""
        self._usage_fields: tuple[str, ...] = ()

    @property
    def is_foreign(self) -> bool:
        """Whether the SDK of the request's dialect could not read this reply."""
        return self.envelope is not None or self.dialect is not self._asked

    @property
    def shape(self) -> Shape:
        return Shape.of(self.dialect.api, self._is_stream, self._reply_id, self._usage_fields)

    def read_event(self, data: bytes) -> Update:
        self._is_stream = True
        update = self.dialect.read_event(_opened(data, self.envelope) or data)
        if self._searches_left:
            self._searches_left -= 1
            if _is_recognised(update):
                self._searches_left = 0
            else:
                update = self._search(data, lambda each: each.read_event, _is_recognised) or update
        return self._note(update)

    def read_reply(self, data: bytes) -> Update:
        update = self.dialect.read_reply(data)
        if (update.no_answer or update.malformed) and update.error is None:
            update = self._search(data, lambda each: each.read_reply, _has_answer) or update
        return self._note(update)

    def _search(
        self,
        data: bytes,
        reader_of: Callable[[Dialect], Callable[[bytes], Update]],
        fits: Callable[[Update], bool],
    ) -> Update | None:
        for envelope in (None, *_Envelope.__struct_fields__):
            if inner := _opened(data, envelope):
                for dialect in DIALECTS.values():
                    if fits(update := reader_of(dialect)(inner)):
                        self.dialect, self.envelope, self._searches_left = dialect, envelope, 0
                        return update
        return None

    def _note(self, update: Update) -> Update:
        self._reply_id = self._reply_id or update.reply_id or ""
        # Messages repeats only some of the fields at the end of a stream.
        if len(update.usage_fields) > len(self._usage_fields):
            self._usage_fields = update.usage_fields
        return update


def _opened(data: bytes, envelope: str | None) -> bytes:
    try:
        return bytes(getattr(_decode_envelope(data), envelope)) if envelope else data
    except UNREADABLE:
        return b""


def _has_answer(update: Update) -> bool:
    return update.has_output or update.finish is not None


def _is_recognised(update: Update) -> bool:
    return _has_answer(update) or update.model is not None or update.error is not None
