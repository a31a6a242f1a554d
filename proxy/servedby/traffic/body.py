"""A request's body on its way through, and the model that it names."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from aiohttp import HttpVersion11, web

from servedby.files import KIB, MIB
from servedby.traffic.faults import log_fault
from servedby.traffic.inflate import CORRUPT, WINDOW_BYTES, Inflate, inflate_whole, inflater, unchanged
from servedby.traffic.memory import Memory
from servedby.traffic.model_finder import ModelFinder

MOST_SEARCHED_BYTES = 40 * MIB  # Above the 32 MB that Anthropic takes. Both as sent and as inflated.
MOST_COPIED_BYTES = 4 * MIB  # About a million tokens of text.

PIECE_BYTES = 256 * KIB  # Inflated or sent at once: about a millisecond's work.

# While memory is short, a request that is still arriving after this long makes room for the others.
PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.1


class RequestBody:
    """Hands out every byte once, and looks for the model as they pass. All that it keeps is under the cap."""

    def __init__(self, request: web.BaseRequest, memory: Memory) -> None:
        self.model = ""  # Until it is found.
        self.size = 0  # Bytes received so far, as they were sent.
        self.encoding = request.headers.get("Content-Encoding", "").lower()
        self.is_invited = False  # We have answered `Expect: 100-continue` ourselves.
        self.lacked_memory = False  # The search ended for that reason.

        # Called when the search ends, before the bytes that ended it are handed out. It may raise.
        self.on_searched: Callable[[], None] | None = None

        self._content = request.content
        self._has_all = False
        self._memory = memory
        self._ahead, self._ahead_hold = bytearray(), memory.hold(for_guard=True)
        self._copy: bytearray | None = None
        self._copy_hold = memory.hold()

        inflate = inflater(self.encoding)
        self._search = _Search(inflate, self.encoding, memory) if inflate else None  # None once it is over.

    @classmethod
    def attach(cls, request: web.BaseRequest, memory: Memory) -> None:
        request[_BODY] = cls(request, memory)

    @staticmethod
    def of(request: web.BaseRequest) -> "RequestBody":
        """A handler in front of the proxy must read through this, or what it reads won't be forwarded."""
        return request[_BODY]

    @classmethod
    async def peek_model(cls, request: web.BaseRequest) -> str:
        """Read ahead until the model is known. Empty if the body does not tell, or memory is too short."""
        body = cls.of(request)
        await body.look()

        # The upstream keeps its chance to refuse a file before it is sent.
        if body._search and not request.headers.get("Content-Type", "").startswith("multipart/"):
            body.invite(request)
            await body._read_ahead(lambda: body._search is None)
        return body.model

    async def peek_all(self, request: web.BaseRequest) -> bytearray | None:
        """The whole body as it was sent. None if it is too large, or memory is too short."""
        self.invite(request)
        await self._read_ahead(lambda: self.size > MOST_SEARCHED_BYTES)
        return self._ahead if self._has_all else None

    def replace(self, plain: bytes) -> bool:
        """After ``peek_all``: hand out these bytes instead, which are not compressed. False for no room."""
        if not self._ahead_hold.resize(len(plain)):
            return False
        self._ahead, self.size, self.encoding = bytearray(plain), len(plain), ""
        return True

    def invite(self, request: web.BaseRequest) -> None:
        """Tell an app that waits for leave to send its body."""
        if not (self.size or self.is_invited) and _waits_for_continue(request) and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.is_invited = True

    def keep_copy(self) -> None:
        """Call it before the first byte is handed out."""
        self._copy = bytearray()

    def copy(self) -> bytes | None:
        """The whole body, inflated. None if it was too large or cut short, or there was no room for it."""
        if self._copy is None or not self.exhausted:
            return None
        return inflate_whole(bytes(self._copy), self.encoding, MOST_COPIED_BYTES)

    @property
    def exhausted(self) -> bool:
        return self._has_all and not self._ahead

    async def look(self) -> None:
        """Search what has arrived, which names the model even of a request that never gets a connection."""
        if not self.size:
            await self._take(self._content.read_nowait())

    def read_nowait(self) -> bytes:
        """The next bytes that have been searched, if there are any."""
        piece = bytes(memoryview(self._ahead)[:PIECE_BYTES])
        del self._ahead[:PIECE_BYTES]
        self._ahead_hold.force(len(self._ahead))

        if self._copy is not None:
            self._copy += piece
            if len(self._copy) > MOST_COPIED_BYTES or not self._copy_hold.resize(len(self._copy)):
                self._drop_copy()
        return piece

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""
        if not self._ahead:
            await self._take(await self._content.readany())
        return self.read_nowait()

    def close(self) -> None:
        """aiohttp keeps a request until the next one comes on the same connection."""
        self._ahead.clear()
        self._ahead_hold.release()
        self._drop_copy()
        self._search = self.on_searched = None

    def _drop_copy(self) -> None:
        self._copy = None
        self._copy_hold.release()

    async def _read_ahead(self, is_enough: Callable[[], bool]) -> None:
        impatient_at = time.monotonic() + PATIENCE_SECONDS
        while not (is_enough() or self._has_all):
            if self._memory.is_short and time.monotonic() > impatient_at:
                return
            if self._memory.is_full:
                await asyncio.sleep(_POLL_SECONDS)
                continue

            piece = b""
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    piece = await self._content.readany()
            await self._take(piece)

    async def _take(self, piece: bytes) -> None:
        self.size += len(piece)
        self._has_all = self._content.at_eof()
        self._ahead += piece
        self._ahead_hold.force(len(self._ahead))

        search = self._search
        if search and await search.ends_with(piece, self._has_all or self.size > MOST_SEARCHED_BYTES):
            self.model, self.lacked_memory, self._search = search.finder.model, search.lacked_memory, None
            if self.on_searched:
                self.on_searched()


class _Search:
    def __init__(self, inflate: Inflate, encoding: str, memory: Memory) -> None:
        self.finder = ModelFinder(memory.hold())
        self.lacked_memory = False

        self._inflate = inflate
        self._inflated = 0
        if inflate is not unchanged:
            self._window = WINDOW_BYTES.get(encoding, WINDOW_BYTES["gzip"])
            self._window_hold = memory.hold(for_guard=True)

    async def ends_with(self, piece: bytes, is_last: bool) -> bool:
        try:
            if self._inflate is unchanged:
                self.finder.feed(piece, last=is_last)
                return self.finder.is_done
            return await self._ends_with_compressed(piece, is_last)
        except CORRUPT:
            return True
        except Exception as error:
            log_fault("finding a request's model", error)
            return True

    async def _ends_with_compressed(self, piece: bytes, is_last: bool) -> bool:
        """A few bytes can inflate to megabytes, so other requests get the event loop between the steps."""
        while plain := self._inflate(piece, PIECE_BYTES):
            self.finder.feed(plain, last=False)
            self._inflated += len(plain)
            if self.finder.is_done or self._inflated > MOST_SEARCHED_BYTES:
                return True
            if not self._window_hold.resize(min(self._inflated, self._window)):
                self.lacked_memory = is_last = True
                break

            piece = plain = b""
            await asyncio.sleep(0)

        self.finder.feed(b"", last=is_last)
        return self.finder.is_done


_BODY = web.RequestKey("body", RequestBody)


def _waits_for_continue(request: web.BaseRequest) -> bool:
    return request.version >= HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue"
