"""One request to an upstream, under deadlines that hold however the server behaves."""

import asyncio
import time
from collections.abc import Callable

import aiohttp
import msgspec

from servedby.dialects.base import UNREADABLE, RequestSettings
from servedby.dialects.request import request_body
from servedby.dialects.table import DIALECTS
from servedby.files import KIB, MIB
from servedby.http.client import BROKEN, ReplyBody, describe
from servedby.probes.http_status import retry_after, status_failure
from servedby.probes.reply import Reply
from servedby.probes.result import Limits, Outcome, ProbeFailure

MOST_ERROR_BYTES = 64 * KIB
MOST_MODEL_LIST_BYTES = 8 * MIB
MODEL_LIST_SECONDS = 20

REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id")


def after(seconds: float) -> float:
    """A deadline on the event loop's clock, which does not jump."""
    return asyncio.get_running_loop().time() + seconds


class ProbeClient:
    """Every method raises ProbeFailure. None follows a redirect, which could take the key elsewhere."""

    def __init__(
        self, session: aiohttp.ClientSession, url: str, settings: RequestSettings, limits: Limits
    ) -> None:
        self._session = session
        self._url = url
        self._settings = settings
        self._limits = limits
        self._dialect = DIALECTS[settings.api]

    async def close(self) -> None:
        await self._session.close()

    async def ask(self, prompt: str, reply: Reply, deadline: float, on_progress: Callable[[], None]) -> None:
        """Send one prompt and fill ``reply``. On failure, it holds what had arrived."""
        limits = self._limits
        first_byte = deadline if limits.first_byte is None else min(deadline, after(limits.first_byte))
        timer = asyncio.timeout_at(first_byte)
        heard = -1

        def on_chunk() -> None:
            nonlocal heard
            if reply.finish is None and not reply.is_long_enough:
                if timer.when() != deadline:
                    timer.reschedule(deadline)
            elif reply.output_size != heard:  # Keep-alives don't renew the grace.
                timer.reschedule(min(deadline, after(limits.grace)))
                heard = reply.output_size
            on_progress()

        body = msgspec.json.encode(request_body(self._settings, prompt))
        try:
            async with timer:
                await self._post(body, reply, on_chunk)
        except BROKEN as error:
            if reply.status and reply.status >= 300:  # The status stands, though its words are lost.
                raise status_failure(reply.status, b"", self._dialect) from None

            reply.fell_silent = timer.expired() and reply.is_long_enough
            if reply.is_stream and (reply.finish or reply.fell_silent):
                return  # Only the usage is missing.

            if not timer.expired():
                outcome = Outcome.CUT_OFF if reply.output_size else Outcome.TRANSPORT
                raise ProbeFailure(outcome, describe(error)) from None
            waited = limits.deadline if timer.when() == deadline else limits.first_byte
            awaited = "the end of the stream" if reply.is_stream else "a reply"
            raise ProbeFailure(
                Outcome.TIMEOUT, f"timed out after {waited:g} s waiting for {awaited}"
            ) from None

    async def list_models(self) -> list[str]:
        url, headers = self._dialect.models_url(self._url), {"Accept": "application/json"}
        try:
            async with (
                asyncio.timeout(MODEL_LIST_SECONDS),
                self._session.get(url, headers=headers, allow_redirects=False) as response,
            ):
                body = await ReplyBody(response).read_up_to(MOST_MODEL_LIST_BYTES)
        except BROKEN as error:
            raise ProbeFailure(Outcome.TRANSPORT, describe(error)) from None

        if response.status >= 300:
            raise status_failure(response.status, body, self._dialect)
        try:
            return self._dialect.read_models(body)
        except UNREADABLE:
            raise ProbeFailure(Outcome.MALFORMED, "the reply is not a list of models") from None

    async def _post(self, body: bytes, reply: Reply, on_chunk: Callable[[], None]) -> None:
        url = self._dialect.url(self._url, self._settings)
        async with self._session.post(url, data=body, allow_redirects=False) as response:
            reply.status = response.status
            reply.request_id = next(filter(None, map(response.headers.get, REQUEST_ID_HEADERS)), None)
            reply.retry_after = retry_after(response.headers, time.time())

            if response.status >= 300:
                error = await ReplyBody(response).read_up_to(MOST_ERROR_BYTES)
                raise status_failure(response.status, error, self._dialect)
            await reply.read(ReplyBody(response), on_chunk)
