"""Reads a copy of a reply, in bounded time and memory, for its usage, its labels and how it ended.

Nearly all of a stream is text that we have no use for. So only its two ends are parsed: the start, up to
the first token, and the last few events, where every dialect puts the usage and the reason for stopping.
The middle is only scanned for errors, and is kept only if the exchange is sampled.
"""

import itertools
import re
import time

from multidict import CIMultiDictProxy

from servedby.dialects.base import Dialect, Finish, Update
from servedby.dialects.decoding import MOST_OBJECTS, count_objects, is_crowded
from servedby.dialects.reader import ReplyReader
from servedby.dialects.shape import Shape
from servedby.dialects.sse import EventTooLarge, SseParser
from servedby.dialects.usage import Usage
from servedby.files import KIB, MIB
from servedby.traffic.faults import log_fault
from servedby.traffic.inflate import CORRUPT, Inflate, inflater
from servedby.traffic.memory import Hold, Memory
from servedby.traffic.outcomes import RequestOutcome

MOST_KEPT_BYTES = 4 * MIB  # A whole JSON reply, the end of a stream, or what one piece inflates to.
MOST_STREAM_BYTES = 128 * MIB  # Several times the longest reply that a model can write.
MOST_COPIED_STREAM_BYTES = 1 * MIB  # Some thousands of events.
MOST_LINES_AT_START = 4000  # Enough for half an hour of keep-alive comments, one a second.

_KEPT_LINES = 24  # At least eight events.
_START_STEP = 512  # About two events, so that little is parsed past the first token.
_TRIM_STEP = 8 * KIB

# A stream under another content type, or whole JSON with a list of objects, which every dialect's answer is.
_MAY_HOLD_ANSWER = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*(?::|data:|event:|(?=[{\[])(?=.*?\[\s*+\{).*[}\]]\s*+$)", re.DOTALL
)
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

    kind = _StreamObserver if is_event_stream(headers) else Observer
    return kind(
        dialect,
        inflater(headers.get("Content-Encoding", "")),
        memory.hold(),
        needs_answer=route == dialect.api and status == 200,
    )


def is_event_stream(headers: CIMultiDictProxy[str]) -> bool:
    return headers.get("Content-Type", "").lower().startswith("text/event-stream")


class Observer:
    """Reads a reply that is one JSON document. ``feed`` and ``close`` never raise."""

    def __init__(self, dialect: Dialect, inflate: Inflate | None, hold: Hold, *, needs_answer: bool) -> None:
        self.usage: Usage | None = None
        self.model: str | None = None
        self.system_fingerprint: str | None = None
        self.service_tier: str | None = None
        self.finish: Finish | None = None
        self.first_token_at: float | None = None  # On the monotonic clock.
        self.keeps_copy = False  # Set it before the first piece.

        self._reader = ReplyReader(dialect)
        self._needs_answer = needs_answer
        self._has_answer = False
        self._inflate = inflate
        self._kept = bytearray()
        self._hold = hold
        self._copy = b""
        self._failed = False
        self._ended = False

    @property
    def gave_up(self) -> bool:
        return self._inflate is None

    @property
    def awaits_first_token(self) -> bool:
        return False

    @property
    def shape(self) -> Shape:
        return self._reader.shape

    @property
    def copy_size(self) -> int:
        return len(self._copy)

    def copy(self) -> list[bytes]:
        """After ``close``: the reply, or the data of each of its events. Empty if it was not kept."""
        return [self._copy] if self._copy else []

    def feed(self, chunk: bytes) -> None:
        if self._inflate is None or not chunk:
            return
        try:
            plain = self._inflate(chunk, MOST_KEPT_BYTES)
            if len(plain) >= MOST_KEPT_BYTES:
                raise _PastTheBound
            self._take(plain)
        except Exception as error:
            self._give_up(error)

    def close(self) -> None:
        try:
            if not self.gave_up:
                self._read_kept()
        except Exception as error:
            self._give_up(error)
        self._kept = bytearray()
        self._hold.release()

    def judge(self, outcome: RequestOutcome) -> RequestOutcome:
        """Correct what the status and the connection suggested by what the body said."""
        if self._failed:
            return RequestOutcome.REPLY_ERROR
        if outcome is RequestOutcome.OK and self._needs_answer and not self.gave_up and self._lacks_answer():
            return RequestOutcome.REPLY_ERROR
        if outcome is RequestOutcome.CANCELLED and self._ended:
            # SDKs hang up on the last event, without waiting for the end of the HTTP reply.
            return RequestOutcome.OK
        return outcome

    def _lacks_answer(self) -> bool:
        return self._reader.is_foreign or not self._has_answer

    def _take(self, plain: bytes) -> None:
        self._kept += plain
        if len(self._kept) > MOST_KEPT_BYTES or not self._hold.resize(len(self._kept)):
            raise _PastTheBound

    def _read_kept(self) -> None:
        if is_crowded(self._kept):
            raise _PastTheBound

        body = bytes(self._kept)
        update = self._reader.read_reply(body)
        if not update.malformed:
            self._note(update)
            self._has_answer = not update.no_answer
            self._copy = body if self.keeps_copy else b""
        elif _MAY_HOLD_ANSWER.match(body):  # The app's SDK may well read what we can't.
            raise _PastTheBound

    def _note(self, update: Update) -> None:
        if update.usage:
            self.usage = self.usage.merge(update.usage) if self.usage else update.usage
        self.model = update.model or self.model
        self.system_fingerprint = update.system_fingerprint or self.system_fingerprint
        self.service_tier = update.service_tier or self.service_tier
        self.finish = update.finish or self.finish
        self._failed |= update.error is not None
        self._ended |= update.end

    def _give_up(self, error: Exception) -> None:
        self._inflate = None
        self._kept = bytearray()
        self._hold.release()
        if not isinstance(error, (_PastTheBound, EventTooLarge, *CORRUPT)):
            log_fault("observing a reply", error)


class _StreamObserver(Observer):
    def __init__(self, dialect: Dialect, inflate: Inflate | None, hold: Hold, *, needs_answer: bool) -> None:
        super().__init__(dialect, inflate, hold, needs_answer=needs_answer)
        self._start: SseParser | None = SseParser()  # None once the start has been read.
        self._lines_at_start = 0
        self._length = 0
        self._objects_read = 0
        self._trim_at = _TRIM_STEP

    @property
    def awaits_first_token(self) -> bool:
        return self._start is not None

    def judge(self, outcome: RequestOutcome) -> RequestOutcome:
        outcome = super().judge(outcome)
        if outcome is RequestOutcome.OK and not (self.finish or self._ended or self.gave_up):
            return RequestOutcome.INCOMPLETE
        return outcome

    def copy(self) -> list[bytes]:
        parser = SseParser()
        return parser.feed(self._copy) + parser.finish()

    def _give_up(self, error: Exception) -> None:
        self._start = None
        super()._give_up(error)

    def _lacks_answer(self) -> bool:
        """A stream that just stops is incomplete, which says more."""
        return self._reader.is_foreign or (self._ended and not (self._has_answer or self.finish))

    def _take(self, plain: bytes) -> None:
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

            if self._read(parser.feed(step)):
                self.first_token_at = time.monotonic()
            if self.first_token_at or self._lines_at_start > MOST_LINES_AT_START:
                self._start = None
                return

    def _trim(self) -> None:
        lines = self._kept.rsplit(b"\n", _KEPT_LINES)
        if len(lines) > _KEPT_LINES:
            if b"error" in lines[0]:  # Several times as fast as the pattern.
                self._read_errors(lines[0])
            del self._kept[: len(lines[0]) + 1]

        if len(self._kept) > MOST_KEPT_BYTES or not self._reserve():
            raise _PastTheBound

    def _read_errors(self, lines: bytearray) -> None:
        for match in itertools.islice(_ERROR_FIELD.finditer(lines), _MOST_ERRORS_A_TRIM):
            start = lines.rfind(b"\n", 0, match.start()) + 1
            line = bytes(lines[start:].partition(b"\n")[0])
            self._read([line.removeprefix(b"data:")])

    def _read_kept(self) -> None:
        if self.keeps_copy and len(self._kept) <= MOST_COPIED_STREAM_BYTES:
            self._copy = bytes(self._kept)
        self._trim()
        if self._kept.count(b"\r") > MOST_LINES_AT_START:  # Trimming does not see lines that end in CR alone.
            raise _PastTheBound

        # In a short stream, the two ends overlap. Noting an event twice changes nothing.
        parser = SseParser()
        self._read(parser.feed(bytes(self._kept)) + parser.finish())

    def _read(self, events: list[bytes]) -> bool:
        """Return whether any of them held output."""
        has_output = False
        for event in events:
            self._objects_read += count_objects(event)
            if self._objects_read > MOST_OBJECTS:
                raise _PastTheBound

            update = self._reader.read_event(event)
            self._note(update)
            has_output |= update.has_output
        self._has_answer |= has_output
        return has_output
