"""Reads a copy of a reply, in bounded time and memory, for its usage, its labels and how it ended.

This runs on the event loop, and nearly all of a stream is text that the counters have no use for. So only
the two ends are parsed: the start, up to the first token, and the last few events, where every dialect puts
the usage and the reason for stopping. The middle is only scanned for errors. If the exchange is sampled, all
its bytes are kept, to be read whole elsewhere.
"""

import codecs
import itertools
import math
import re
import time

from multidict import CIMultiDictProxy

from servedby.dialects.base import Dialect
from servedby.dialects.decoding import MOST_OBJECTS, count_objects, is_crowded
from servedby.dialects.reader import ReplyReader, read_reply, request_id, starts_as_json
from servedby.dialects.sse import EventTooLarge, SseParser, events_of
from servedby.dialects.table import DIALECTS
from servedby.files import KIB, MIB
from servedby.traffic.faults import log_fault
from servedby.traffic.inflate import CORRUPT, inflater
from servedby.traffic.memory import Memory
from servedby.traffic.outcomes import RequestOutcome
from servedby.units import BYTES_A_TOKEN

MOST_KEPT_BYTES = 4 * MIB  # A whole JSON reply, the end of a stream, or what one piece inflates to.
MOST_STREAM_BYTES = 128 * MIB  # Several times the longest reply that a model can write.
MOST_COPIED_STREAM_BYTES = 2 * MIB  # About ten thousand events.
MOST_LINES_AT_START = 4000  # Enough for half an hour of keep-alive comments, one a second.

_KEPT_LINES = 24  # At least eight events.
_START_STEP = 512  # About two events, so that little is parsed past the first token.
_TRIM_STEP = 8 * KIB
_SAMPLE_BYTES = 2 * KIB  # About eight events.

_STREAM_STARTS = (b":", b"data:", b"event:", b"id:", b"retry:")
_LONGEST_START = max(map(len, _STREAM_STARTS))

# Whole JSON with a list of objects, which every dialect's answer is.
_MAY_HOLD_ANSWER = re.compile(rb"(?=.*?\[\s*+\{).*[}\]]\s*+$", re.DOTALL)
_ERROR_FIELD = re.compile(rb'"error"(?!: ?null)')
_MOST_ERRORS_A_TRIM = 8


class _PastTheBound(Exception):
    pass


def observer_for(
    dialect: Dialect | None, route: str, status: int, headers: CIMultiDictProxy[str], memory: Memory
) -> "Observer | None":
    """None for a reply that has nothing to tell."""
    if dialect is None or not 200 <= status < 300:
        return None
    return Observer(dialect, headers, memory, needs_answer=route == dialect.api and status == 200)


def is_event_stream(headers: CIMultiDictProxy[str]) -> bool:
    return headers.get("Content-Type", "").lower().startswith("text/event-stream")


class Observer:
    """``feed`` and ``close`` never raise."""

    def __init__(
        self, dialect: Dialect, headers: CIMultiDictProxy[str], memory: Memory, *, needs_answer: bool
    ) -> None:
        self._reader = ReplyReader(dialect)
        self.reply = self._reader.reply  # Of a stream, it holds only the text at the two ends.
        self.first_token_at: float | None = None  # On the monotonic clock.
        self.keeps_copy = False  # Set it before the first piece.
        self.body = b""  # After `close`: the whole reply, inflated, if it was kept.

        self._headers = headers
        self._needs_answer = needs_answer
        self._inflate = inflater(headers.get("Content-Encoding", ""))
        self._kept = bytearray()
        self._hold = memory.hold()

        # A stream may come under any content type or none, so its first bytes decide.
        self._is_stream: bool | None = True if is_event_stream(headers) else None
        self._start = SseParser() if self._is_stream else None  # None once the start has been read.
        self._lines_at_start = 0
        self._length = 0
        self._sample = b""  # Of the middle, to tell how much of the stream is text.
        self._objects_read = 0
        self._trim_at = _TRIM_STEP

    @property
    def gave_up(self) -> bool:
        return self._inflate is None

    @property
    def awaits_first_token(self) -> bool:
        return not self.gave_up and (self._start is not None or self._is_stream is None)

    @property
    def request_id(self) -> str | None:
        return request_id(self._headers)

    @property
    def estimated_output_tokens(self) -> int:
        """For a reply that reports no usage. Reasoning that it does not show is not in it."""
        size = self.reply.output_size
        if sampled := self._sample and read_reply(DIALECTS[self.reply.api], self._sample).output_size:
            size = sampled * self._length // len(self._sample)
        return math.ceil(size / BYTES_A_TOKEN)

    def feed(self, chunk: bytes) -> None:
        if self._inflate is None or not chunk:
            return
        try:
            plain = self._inflate(chunk, MOST_KEPT_BYTES)
            if len(plain) >= MOST_KEPT_BYTES:
                raise _PastTheBound
            if self._is_stream:
                self._take_events(plain)
            else:
                self._take_document(plain)
        except Exception as error:
            self._give_up(error)

    def close(self) -> None:
        try:
            if not self.gave_up:
                (self._read_end if self._is_stream else self._read_document)()
        except Exception as error:
            self._give_up(error)
        self._kept = bytearray()
        self._hold.release()

    def judge(self, outcome: RequestOutcome) -> RequestOutcome:
        """Correct what the status and the connection suggested by what the body said."""
        reply = self.reply
        if reply.error is not None:
            return RequestOutcome.REPLY_ERROR
        if outcome is RequestOutcome.CANCELLED and reply.has_ended:
            # SDKs hang up on the last event, without waiting for the end of the HTTP reply.
            return RequestOutcome.OK
        if outcome is not RequestOutcome.OK or self.gave_up:
            return outcome

        if self._needs_answer and self._lacks_answer():
            return RequestOutcome.REPLY_ERROR
        is_cut = self._is_stream and not (reply.finish or reply.has_ended)
        return RequestOutcome.INCOMPLETE if is_cut else outcome

    def _lacks_answer(self) -> bool:
        reply = self.reply
        if self._is_stream:  # One that just stops is incomplete, which says more.
            return reply.is_foreign or (reply.has_ended and not (reply.output_size or reply.finish))
        return reply.is_foreign or reply.is_malformed or reply.lacks_answer

    def _give_up(self, error: Exception) -> None:
        self._inflate = self._start = None
        self._kept = bytearray()
        self._hold.release()
        if not isinstance(error, (_PastTheBound, EventTooLarge, *CORRUPT)):
            log_fault("observing a reply", error)

    def _take_document(self, plain: bytes) -> None:
        self._kept += plain
        if self._is_stream is None:
            self._is_stream = False if self._kept[:1] == b"{" else _starts_as_stream(self._kept)
        if self._is_stream:
            start, self._kept, self._start = bytes(self._kept), bytearray(), SseParser()
            self._take_events(start)
        elif len(self._kept) > MOST_KEPT_BYTES or not self._hold.resize(len(self._kept)):
            raise _PastTheBound

    def _read_document(self) -> None:
        if is_crowded(self._kept):
            raise _PastTheBound

        body = bytes(self._kept)
        if not self._reader.read_whole(body).is_malformed:
            self.body = body if self.keeps_copy else b""
        elif starts_as_json(body) and _MAY_HOLD_ANSWER.match(body):
            raise _PastTheBound  # The app's SDK may well read what we can't.

    def _take_events(self, plain: bytes) -> None:
        self._length += len(plain)
        if self._length > MOST_STREAM_BYTES:
            raise _PastTheBound

        if self._start:
            self._read_start(self._start, plain)

        self._kept += plain
        if len(self._kept) > self._trim_at:
            self.keeps_copy = (
                self.keeps_copy and len(self._kept) <= MOST_COPIED_STREAM_BYTES and self._reserve()
            )
            if not self.keeps_copy:
                self._trim()

    def _reserve(self) -> bool:
        """Make room up to the next trim. Doubling keeps the time linear in a long line."""
        self._trim_at = _TRIM_STEP + 2 * len(self._kept)
        # The parser of the start holds a second copy of an unfinished event.
        return self._hold.resize(self._trim_at * (2 if self._start else 1))

    def _read_start(self, parser: SseParser, plain: bytes) -> None:
        for offset in range(0, len(plain), _START_STEP):
            step = plain[offset : offset + _START_STEP]
            self._lines_at_start += len(step.splitlines())

            self._read(parser.feed(step))
            if self.reply.output_size:
                self.first_token_at = time.monotonic()
            if self.first_token_at or self._lines_at_start > MOST_LINES_AT_START:
                self._start = None
                return

    def _trim(self) -> None:
        lines = self._kept.rsplit(b"\n", _KEPT_LINES)
        if len(lines) > _KEPT_LINES:
            if b"error" in lines[0]:  # Several times as fast as the pattern.
                self._read_errors(lines[0])
            self._sample = bytes(lines[0][-_SAMPLE_BYTES:])
            del self._kept[: len(lines[0]) + 1]

        if len(self._kept) > MOST_KEPT_BYTES or not self._reserve():
            raise _PastTheBound

    def _read_errors(self, lines: bytearray) -> None:
        for match in itertools.islice(_ERROR_FIELD.finditer(lines), _MOST_ERRORS_A_TRIM):
            start, end = lines.rfind(b"\n", 0, match.start()) + 1, lines.find(b"\n", match.end())
            self._read([bytes(lines[start : end if end >= 0 else None]).removeprefix(b"data:")])

    def _read_end(self) -> None:
        if self.keeps_copy and len(self._kept) <= MOST_COPIED_STREAM_BYTES:
            self.body = bytes(self._kept)
        whole = bytes(self._kept) if self._length <= _TRIM_STEP else b""
        self._trim()
        self._sample = whole or self._sample
        if self._kept.count(b"\r") > MOST_LINES_AT_START:  # Trimming does not see lines that end in CR alone.
            raise _PastTheBound

        # In a short stream the two ends overlap. Reading an event twice changes only the text.
        self._read(events_of(bytes(self._kept)))

    def _read(self, events: list[bytes]) -> None:
        for event in events:
            self._objects_read += count_objects(event)
            if self._objects_read > MOST_OBJECTS:
                raise _PastTheBound
            self._reader.read_event(event)


def _starts_as_stream(first: bytearray) -> bool | None:
    """None until enough has come to tell. Some relays send white space first."""
    start = first[:_TRIM_STEP].removeprefix(codecs.BOM_UTF8).lstrip()
    if start.startswith(_STREAM_STARTS):
        return True
    return False if len(start) >= _LONGEST_START or len(first) >= _TRIM_STEP else None
