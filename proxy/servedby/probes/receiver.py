"""Receives the reply to a probe, streamed or whole, in bounded memory and without blocking the loop."""

import asyncio
import codecs
from collections.abc import Callable

from servedby.dialects.base import Dialect
from servedby.dialects.decoding import MOST_OBJECTS, is_crowded
from servedby.dialects.reader import ReplyReader, starts_as_json
from servedby.dialects.sse import EventTooLarge, SseParser
from servedby.files import MIB
from servedby.http.client import CHUNK_BYTES, ReplyBody
from servedby.probes.kinds.base import ProbeKind, ReplyText
from servedby.probes.result import Limits, Outcome, ProbeFailure

MOST_TEXT_BYTES = 1 * MIB  # Reasoning counts, since it is paid for.
MOST_DOCUMENT_BYTES = 2 * MIB  # One event, or a whole JSON reply.
MOST_STREAM_BYTES = 64 * MIB  # After inflating. Each token comes in about 300 bytes of JSON.

# The probe looks at the text each time that it has grown by this factor, which keeps the work linear.
GROWTH_BETWEEN_LOOKS = 1.2

_UNKNOWN_FORM = "has no answer, or has it in an unknown envelope or dialect"


class Receiver:
    """Reads one reply within a probe's limits. What has arrived stays readable after a failure."""

    def __init__(self, dialect: Dialect, probe: ProbeKind, limits: Limits) -> None:
        self._probe = probe
        self._limits = limits
        self._next_look = 0.0
        self._silent_at: float | None = None
        self._reader = ReplyReader(dialect)

        self.reply = self._reader.reply
        self.is_abandoned = False  # We stopped waiting for the rest.

    def so_far(self) -> ReplyText:
        return ReplyText(self.reply.text, self.reply.is_finished, has_reasoned=self.reply.other_size > 0)

    async def read(self, body: ReplyBody, on_chunk: Callable[[], None]) -> None:
        start = await _first_bytes(body)
        if starts_as_json(start):
            await self._read_whole(start, body)
        else:
            self.reply.is_stream = True
            await self._read_stream(start, body, on_chunk)
            if not (self.reply.output_size or self.reply.finish):
                raise ProbeFailure(Outcome.MALFORMED, f"the stream {_UNKNOWN_FORM}")

    async def _read_whole(self, start: bytes, body: ReplyBody) -> None:
        data = start + await body.read_up_to(MOST_DOCUMENT_BYTES)
        if len(data) > MOST_DOCUMENT_BYTES:
            raise _too_large("the reply", MOST_DOCUMENT_BYTES)

        self._probe.receive(data)
        reply = self._reader.read_whole(_unless_crowded(data))
        self._raise_failure()
        if reply.finish is None and not reply.output_size:
            raise ProbeFailure(
                Outcome.MALFORMED, f"the reply {_UNKNOWN_FORM}: {data.decode(errors='replace')}"
            )

    async def _read_stream(self, chunk: bytes, body: ReplyBody, on_chunk: Callable[[], None]) -> None:
        reply, parser = self.reply, SseParser(MOST_DOCUMENT_BYTES)
        received = events = 0

        while not self.is_abandoned:
            self._probe.receive(chunk)
            try:
                batch = parser.feed(chunk) if chunk else parser.finish()
            except EventTooLarge:
                raise _too_large("one event of the stream", MOST_DOCUMENT_BYTES) from None

            before = (reply.output_size, reply.finish)
            for data in batch:
                events += self._reader.read_event(_unless_crowded(data))
                if reply.is_malformed and not chunk:
                    raise ProbeFailure(Outcome.CUT_OFF, "the reply broke off")
                self._raise_failure()
                if reply.has_ended:
                    return
            if (reply.output_size, reply.finish) != before:
                self._silent_at = asyncio.get_running_loop().time() + self._limits.grace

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
        if not self._limits.early_stop or self.reply.finish or self.reply.text_size <= self._next_look:
            return False
        self._next_look = self.reply.text_size * GROWTH_BETWEEN_LOOKS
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
        self.is_abandoned = bool(self.reply.finish) or (
            self._limits.early_stop and answer.is_whole and not answer.failure
        )
        return b"" if self.is_abandoned else await body.read()

    def _raise_failure(self) -> None:
        reply = self.reply
        if reply.error is not None:
            raise ProbeFailure(Outcome.UPSTREAM_ERROR, reply.error)
        if reply.is_malformed:
            raise ProbeFailure(Outcome.MALFORMED, f"the reply is not JSON of the {reply.api} API")
        if reply.output_size > MOST_TEXT_BYTES:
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
