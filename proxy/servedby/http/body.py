"""The body of a reply to a request of our own, read in small pieces, and never waited for in vain."""

import asyncio

import aiohttp
from aiohttp.http import HttpProcessingError

from servedby.files import KIB

CHUNK_BYTES = 8 * KIB  # How much is handled before traffic gets the event loop back.

# OSError covers TimeoutError. aiohttp raises ValueError for a header or a host name that it cannot send.
BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError, ValueError)


class ReplyBody:
    """After a malformed chunk, aiohttp closes the connection and does not tell the body.

    A reader that was waiting would then wait for ever, and one that came later would get a RuntimeError.
    """

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._content = response.content
        self._has_begun = False

        protocol = response.connection and response.connection.protocol
        if protocol is not None and (closed := protocol.closed):
            closed.add_done_callback(self._on_closed)

    @property
    def received(self) -> int:
        return self._content.total_bytes

    async def read(self) -> bytes:
        """The next bytes, or none at the end. Raises one of BROKEN."""
        if self._has_begun:
            await asyncio.sleep(0)  # Reading does not yield while bytes are waiting.
        self._has_begun = True

        try:
            return await self._content.read(CHUNK_BYTES)
        except RuntimeError:
            raise aiohttp.ClientPayloadError from None

    async def read_up_to(self, limit: int) -> bytes:
        """Read to the end, or to just past ``limit``."""
        data = bytearray()
        while len(data) <= limit and (chunk := await self.read()):
            data += chunk
        return bytes(data)

    def _on_closed(self, closed: asyncio.Future[None]) -> None:
        if not closed.cancelled():
            closed.exception()  # Or asyncio would log it as unheard.
        if not (self._content.is_eof() or self._content.exception()):
            self._content.set_exception(aiohttp.ClientPayloadError())
