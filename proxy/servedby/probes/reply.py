"""Reading one reply to a probe, streamed or whole, in bounded memory and without blocking the event loop."""

import asyncio
import codecs
import io
from collections.abc import Callable

from servedby.dialects.base import Dialect, Finish, Update
from servedby.dialects.decoding import MOST_OBJECTS, is_crowded
from servedby.dialects.reader import ReplyReader
from servedby.dialects.sse import EventTooLarge, SseParser
from servedby.dialects.usage import Usage
from servedby.files import MIB
from servedby.http.client import CHUNK_BYTES, ReplyBody
from servedby.probes.kinds.base import ProbeKind, ReplyText
from servedby.probes.result import Limits, Outcome, ProbeFailure

MOST_TEXT_BYTES = 1 * MIB  # Reasoning counts, since it is paid for.
MOST_DOCUMENT_BYTES = 2 * MIB  # One event, or a whole JSON reply.
MOST_STREAM_BYTES = 64 * MIB  # Once inflated. Each token comes wrapped in some 300 bytes of JSON.

# The probe looks at the text each time that it has grown by this factor, which keeps the work linear.
GROWTH_BETWEEN_LOOKS = 1.2

# A piece of text this long does not start with the previous piece by chance.
SHORTEST_REPEAT = 32

_UNKNOWN_FORM = "has no answer, or has it in an unknown envelope or dialect"


class StreamedText:
    """Some servers send all the text so far in each event, or once more in the last."""

    def __init__(self) -> None:
        self._text = io.StringIO()
        self._first = self._last = ""
        self._is_cumulative = True

    def __len__(self) -> int:
        return self._text.tell()

    def __str__(self) -> str:
        return self._text.getvalue()

    def add(self, piece: str) -> None:
        self._is_cumulative &= piece.startswith(self._last)
        repeats = self._is_cumulative or (len(piece) == len(self) and piece == str(self))
        if repeats and len(piece) > max(len(self._first), SHORTEST_REPEAT):
            self._text = io.StringIO()

        self._text.write(piece)
        self._first, self._last = self._first or piece, piece


class ProbeReply:
    """What has arrived of one reply. It stays readable after a failure."""

    def __init__(self, dialect: Dialect, probe: ProbeKind, limits: Limits) -> None:
        self._probe = probe
        self._limits = limits
        self._other_output = 0
        self._in_aside = False
        self._has_end_mark = False
        self._next_look = 0.0
        self._silent_at: float | None = None

        self.reader = ReplyReader(dialect)
        self.text = StreamedText()
        self.usage = Usage()
        self.finish: Finish | None = None
        self.model: str | None = None
        self.system_fingerprint: str | None = None
        self.id: str | None = None
        self.is_stream = False
        self.is_abandoned = False  # We stopped waiting for the rest.

    @property
    def output_size(self) -> int:
        return len(self.text) + self._other_output

    @property
    def is_finished(self) -> bool:
        """Whether the model ended its answer. Servers that give no reason mark the end in other ways."""
        return self._has_end_mark if self.finish is None else self.finish is not Finish.LENGTH

    def so_far(self) -> ReplyText:
        return ReplyText(str(self.text), self.is_finished, has_reasoned=self._other_output > 0)

    async def read(self, body: ReplyBody, on_chunk: Callable[[], None]) -> None:
        """Tell JSON from a stream by the body itself: servers answer either way, under any content type."""
        start = await _first_bytes(body)
        if start.startswith((b"{", b"[")):
            await self._read_whole(start, body)
        else:
            self.is_stream = True
            await self._read_stream(start, body, on_chunk)
            if not (self.output_size or self.finish):
                raise ProbeFailure(Outcome.MALFORMED, f"the stream {_UNKNOWN_FORM}")

    async def _read_whole(self, start: bytes, body: ReplyBody) -> None:
        data = start + await body.read_up_to(MOST_DOCUMENT_BYTES)
        if len(data) > MOST_DOCUMENT_BYTES:
            raise _too_large("the reply", MOST_DOCUMENT_BYTES)

        self._take(self.reader.read_reply(_unless_crowded(data)))
        if self.finish is None and not self.output_size:
            raise ProbeFailure(
                Outcome.MALFORMED, f"the reply {_UNKNOWN_FORM}: {data.decode(errors='replace')}"
            )

    async def _read_stream(self, chunk: bytes, body: ReplyBody, on_chunk: Callable[[], None]) -> None:
        parser = SseParser(MOST_DOCUMENT_BYTES)
        received = events = 0

        while not self.is_abandoned:
            try:
                batch = parser.feed(chunk) if chunk else parser.finish()
            except EventTooLarge:
                raise _too_large("one event of the stream", MOST_DOCUMENT_BYTES) from None

            for data in batch:
                update = self.reader.read_event(_unless_crowded(data))
                if update.malformed and not data.lstrip().startswith(b"{"):
                    continue  # A keep-alive. Broken JSON is another matter: it may have held text.
                if update.malformed and not chunk:
                    raise ProbeFailure(Outcome.CUT_OFF, "the reply broke off")

                events += 1
                self._take(update)
                if update.end:
                    return

            if not chunk:
                break
            if (received := received + len(chunk)) > MOST_STREAM_BYTES:
                raise _too_large("the stream", MOST_STREAM_BYTES)

            on_chunk()
            self.is_abandoned = self._runs_on()
            chunk = b"" if self.is_abandoned else await self._next_chunk(body)

        if not events:
            raise ProbeFailure(Outcome.MALFORMED, "the reply is neither JSON nor a stream of events")

    def _runs_on(self) -> bool:
        if not self._limits.early_stop or self.finish or len(self.text) <= self._next_look:
            return False
        self._next_look = len(self.text) * GROWTH_BETWEEN_LOOKS
        return self._probe.runs_on(self.so_far())

    async def _next_chunk(self, body: ReplyBody) -> bytes:
        """Some streams stay open after their answer. Keep-alives don't count as a sign of more to come."""
        silence = asyncio.timeout_at(self._silent_at)
        try:
            async with silence:
                return await body.read()
        except TimeoutError:
            if not silence.expired():
                raise

        self._silent_at = None
        answer = self._probe.read(self.so_far())
        self.is_abandoned = bool(self.finish) or (
            self._limits.early_stop and answer.is_whole and not answer.failure
        )
        return b"" if self.is_abandoned else await body.read()

    def _take(self, update: Update) -> None:
        self.usage = self.usage.merge(update.usage)
        self.model = update.model or self.model
        self.system_fingerprint = update.system_fingerprint or self.system_fingerprint
        self.id = self.id or update.reply_id
        if self.finish is not Finish.REFUSAL:  # A refusal in Chat Completions goes on to end with `stop`.
            self.finish = update.finish or self.finish
        if update.aside is not None:
            self._in_aside = update.aside

        self._other_output += update.other_output + (len(update.text) if self._in_aside else 0)
        if not self._in_aside and (text := update.text or ("" if self.text else update.repeated_text)):
            self.text.add(text)

        is_closing_usage = bool(self.text and update.usage and not update.has_output)
        self._has_end_mark = update.end or is_closing_usage or (self._has_end_mark and not update.has_output)
        if update.has_output or update.finish:
            self._silent_at = asyncio.get_running_loop().time() + self._limits.grace

        if update.error is not None:
            raise ProbeFailure(Outcome.UPSTREAM_ERROR, update.error)
        if update.malformed:
            raise ProbeFailure(
                Outcome.MALFORMED, f"the reply is not JSON of the {self.reader.dialect.api} API"
            )
        if self.output_size > MOST_TEXT_BYTES:
            raise _too_large("the text, with its reasoning,", MOST_TEXT_BYTES)


async def _first_bytes(body: ReplyBody) -> bytes:
    """Skip the white space that some relays send to keep a connection open."""
    for _ in range(MOST_STREAM_BYTES // CHUNK_BYTES):
        chunk = await body.read()
        if (start := chunk.removeprefix(codecs.BOM_UTF8).lstrip()) or not chunk:
            return start
    raise ProbeFailure(Outcome.MALFORMED, "the reply is nothing but white space")


def _unless_crowded(document: bytes) -> bytes:
    if is_crowded(document):
        raise ProbeFailure(Outcome.TOO_LARGE, f"the reply holds more than {MOST_OBJECTS:,} JSON objects")
    return document


def _too_large(what: str, limit: int) -> ProbeFailure:
    return ProbeFailure(Outcome.TOO_LARGE, f"{what} is larger than {limit // MIB} MiB")
