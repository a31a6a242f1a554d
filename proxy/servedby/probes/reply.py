"""Reading one reply to a probe, streamed or whole, in bounded memory and without hogging the event loop."""

import asyncio
import codecs
import math
from collections.abc import Callable

from servedby.dialects.base import Dialect, Finish, Update
from servedby.dialects.decoding import MOST_OBJECTS, is_crowded
from servedby.dialects.sse import EventTooLarge, SseParser
from servedby.dialects.usage import Usage
from servedby.files import KIB, MIB
from servedby.http.client import CHUNK_BYTES, ReplyBody
from servedby.probes.kinds.answer_text import AnswerText
from servedby.probes.result import Outcome, ProbeFailure

MOST_TEXT_BYTES = 1 * MIB  # Reasoning counts, since it is paid for.
MOST_DOCUMENT_BYTES = 2 * MIB  # One event, or a whole JSON reply.
MOST_STREAM_BYTES = 64 * MIB  # Once inflated. Each token comes wrapped in some 300 bytes of JSON.

# How much is handled before traffic gets the event loop back: about a millisecond's work.
SLICE_CHARACTERS = 1 * KIB

# Models lose count by a few dozen and then stop by themselves, which brings their usage.
OVERRUN = 1.5


class Reply:
    """Gathers a reply. With an ``enough`` count, it stops reading a stream whose list runs well past that."""

    def __init__(self, dialect: Dialect, enough: int | None = None) -> None:
        self._dialect = dialect
        self._enough = math.inf if enough is None else enough
        self._text_bytes = 0
        self._in_aside = False
        self._ended = False

        self.answer = AnswerText()
        self.output_size = 0
        self.usage = Usage()
        self.finish: Finish | None = None
        self.model: str | None = None
        self.system_fingerprint: str | None = None
        self.request_id: str | None = None
        self.status: int | None = None
        self.retry_after: float | None = None
        self.is_stream = False
        self.fell_silent = False  # After a list that was long enough.

    @property
    def is_long_enough(self) -> bool:
        return self.answer.count >= self._enough

    @property
    def is_running_on(self) -> bool:
        return self.finish is None and self.answer.count >= self._enough * OVERRUN

    async def read(self, body: ReplyBody, on_chunk: Callable[[], None]) -> None:
        """Tell JSON from a stream by the body itself: servers answer either way, under any content type."""
        start = await _first_bytes(body)
        if start.startswith(b"{"):
            await self._read_whole(start, body)
        else:
            self.is_stream = True
            await self._read_stream(start, body, on_chunk)

    async def _read_whole(self, start: bytes, body: ReplyBody) -> None:
        data = start + await body.read_up_to(MOST_DOCUMENT_BYTES)
        if len(data) > MOST_DOCUMENT_BYTES:
            raise _too_large("the reply", MOST_DOCUMENT_BYTES)

        await self._take(self._dialect.read_reply(_unless_crowded(data)))
        if self.finish is None and not self.output_size:
            raise ProbeFailure(Outcome.MALFORMED, f"no answer in the reply: {data.decode(errors='replace')}")

    async def _read_stream(self, chunk: bytes, body: ReplyBody, on_chunk: Callable[[], None]) -> None:
        parser = SseParser(MOST_DOCUMENT_BYTES)
        received = events = 0

        while True:
            try:
                batch = parser.feed(chunk) if chunk else parser.finish()
            except EventTooLarge:
                raise _too_large("one event of the stream", MOST_DOCUMENT_BYTES) from None

            for data in batch:
                events += 1
                update = self._dialect.read_event(_unless_crowded(data))
                if update.malformed and not chunk:
                    return  # The stream was cut inside this event.
                await self._take(update)
                if self._ended or self.is_running_on:
                    return

            if not chunk:
                break
            if (received := received + len(chunk)) > MOST_STREAM_BYTES:
                raise _too_large("the stream", MOST_STREAM_BYTES)

            on_chunk()
            chunk = await body.read()

        if not events:
            raise ProbeFailure(Outcome.MALFORMED, "the reply is neither JSON nor a stream of events")

    async def _take(self, update: Update) -> None:
        self.usage = self.usage.merge(update.usage)
        self.model = update.model or self.model
        self.system_fingerprint = update.system_fingerprint or self.system_fingerprint
        self.request_id = self.request_id or update.reply_id
        if self.finish is not Finish.REFUSAL:  # A refusal in Chat Completions goes on to end with `stop`.
            self.finish = update.finish or self.finish
        self._ended = update.end

        if update.aside is not None:
            self._in_aside = update.aside

        text = update.text or ("" if self._text_bytes else update.repeated_text)
        if self._in_aside:
            text = ""
            self.output_size += len(update.text)
        self._text_bytes += len(text.encode())
        self.output_size += len(text) + update.other_output

        if update.error is not None:
            raise ProbeFailure(Outcome.UPSTREAM_ERROR, update.error)
        if update.malformed:
            raise ProbeFailure(Outcome.MALFORMED, f"the reply is not JSON of the {self._dialect.api} API")
        if max(self._text_bytes, self.output_size) > MOST_TEXT_BYTES:
            raise _too_large("the text, with its reasoning,", MOST_TEXT_BYTES)

        for offset in range(0, len(text), SLICE_CHARACTERS):
            if offset:
                await asyncio.sleep(0)
            self.answer.add(text[offset : offset + SLICE_CHARACTERS])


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
