"""A request's body on its way through, and the model that it names."""

import asyncio
import time
from collections import deque

from aiohttp import HttpVersion11, web

from servedby.files import KIB, MIB
from servedby.traffic.faults import log_fault
from servedby.traffic.inflate import CORRUPT, WINDOW_BYTES, inflater, unchanged
from servedby.traffic.memory import Hold, Memory
from servedby.traffic.model_finder import ModelFinder, model_of
from servedby.traffic.outcomes import Failure, RequestOutcome

MOST_SEARCHED_BYTES = 40 * MIB  # More than the 32 MB that Anthropic takes. It applies inflated, too.
MOST_COPIED_BYTES = 4 * MIB  # About a million tokens of text.

PIECE_BYTES = 256 * KIB  # Inflated or sent at once, which is about a millisecond's work.

# How long a request that the guard holds may wait for memory, and how long its app may be silent.
PATIENCE_SECONDS = 60.0
_POLL_SECONDS = 0.05
_FIRST_RESERVATION = 1 * MIB  # For a body that does not state its length.


class TooLarge(Failure):
    def __init__(self) -> None:
        message = f"while the guard acts, a request's body may not be over {MOST_SEARCHED_BYTES // MIB} MiB"
        super().__init__(RequestOutcome.BLOCKED, 413, "request_too_large", message)


class RequestBody:
    """Hands out every byte once, and looks for the model as they pass. What it keeps counts in ``Memory``."""

    model = ""  # Until it is found.
    size = 0  # Bytes received so far, as they were sent.
    is_invited = False  # We have answered `Expect: 100-continue` ourselves.

    _has_all = False
    _is_searching = True
    _search: "_Search | None" = None  # Only a body that is compressed or comes in pieces needs one.
    _ahead_bytes = 0
    _ahead_hold: Hold | None = None  # Only a body that is read ahead needs one. Others keep a single piece.
    _copy: list[bytes] | None = None
    _copy_hold: Hold

    def __init__(self, request: web.BaseRequest, memory: Memory) -> None:
        self.encoding = ", ".join(request.headers.getall("Content-Encoding", ())).lower()

        self._content = request.content
        self._memory = memory
        self._ahead: deque[bytes] = deque()  # Received, and not yet handed out.

    @classmethod
    def attach(cls, request: web.BaseRequest, memory: Memory) -> None:
        request[_BODY] = cls(request, memory)

    @staticmethod
    def of(request: web.BaseRequest) -> "RequestBody":
        """A handler in front of the proxy must read through this, or what it reads won't be forwarded."""
        return request[_BODY]

    @classmethod
    async def peek_model(cls, request: web.BaseRequest) -> str:
        """Read ahead until the model is known. Empty if the body does not tell, or memory is short."""
        body = cls.of(request)
        await body.look()
        while body._is_searching and not body._memory.is_short:
            body._hold()
            body.invite(request)
            await body._take(await body._content.readany())
        return body.model

    async def peek_all(self, request: web.BaseRequest) -> list[bytes]:
        """Read the whole body ahead, and return its pieces. The caller finds the model. Raises Failure.

        Memory is reserved before the body is read, so that half-read bodies never wait for each other.
        """
        self._is_searching, self._search = False, None
        expected = request.content_length or _FIRST_RESERVATION
        while max(expected, self.size) <= MOST_SEARCHED_BYTES:
            if self._has_all:
                self._hold().force(self._ahead_bytes)
                return list(self._ahead)

            await self.reserve(expected if self.size <= expected else MOST_SEARCHED_BYTES)
            self.invite(request)
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await self._take(await self._content.readany())
            except TimeoutError:
                message = "the request's body stopped arriving"
                raise Failure(RequestOutcome.REJECTED, 408, "request_timeout", message) from None
        raise TooLarge

    async def reserve(self, size: int) -> None:
        """Wait until there is memory for a body of this size. Raises Failure if that takes too long."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        hold = self._hold()
        while size > hold.size and not hold.resize(size):
            if time.monotonic() > deadline:
                raise Failure.busy()
            await asyncio.sleep(_POLL_SECONDS)

    def replace(self, plain: bytes) -> None:
        """After ``peek_all``, hand out these bytes instead. They are not compressed."""
        self._ahead = deque(plain[at : at + PIECE_BYTES] for at in range(0, len(plain), PIECE_BYTES))
        self.size = self._ahead_bytes = len(plain)
        self._hold().force(self.size)
        self.encoding = ""

    def invite(self, request: web.BaseRequest) -> None:
        """Send `100 Continue`, if the app waits for it."""
        if not (self.size or self.is_invited) and _waits_for_continue(request) and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.is_invited = True

    def keep_copy(self) -> None:
        """Call it before the first byte is handed out."""
        self._copy, self._copy_hold = [], self._memory.hold()

    def sent_copy(self) -> bytes | None:
        """The whole body as it was sent. None if it was too large or cut short, or memory was short."""
        if self._copy is None or not self.exhausted:
            return None
        self._copy[:] = [b"".join(self._copy)]
        return self._copy[0]

    @property
    def exhausted(self) -> bool:
        return self._has_all and not self._ahead

    async def look(self) -> None:
        """Search what has arrived, so that even a request which never gets a connection has a model."""
        if not self.size:
            await self._take(self._content.read_nowait())

    def read_nowait(self) -> bytes:
        """The next bytes that have been searched, if there are any."""
        if not self._ahead:
            return b""
        piece = self._ahead.popleft()
        self._ahead_bytes -= len(piece)
        if self._ahead_hold:
            self._ahead_hold.force(self._ahead_bytes)

        if self._copy is not None:
            self._copy.append(piece)
            copied = self._copy_hold.size + len(piece)
            if copied > MOST_COPIED_BYTES or not self._copy_hold.resize(copied):
                self._drop_copy()
        return piece

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""
        if not self._ahead:
            await self._take(await self._content.readany())
        return self.read_nowait()

    def close(self) -> None:
        """Free the memory now, because aiohttp keeps a request until the next one comes on its connection."""
        self._ahead.clear()
        self._search = None
        if self._ahead_hold:
            self._ahead_hold.release()
        if self._copy is not None:
            self._drop_copy()

    def _hold(self) -> Hold:
        self._ahead_hold = self._ahead_hold or self._memory.hold(for_guard=True)
        return self._ahead_hold

    def _drop_copy(self) -> None:
        self._copy = None
        self._copy_hold.release()

    async def _take(self, piece: bytes) -> None:
        self.size += len(piece)
        self._has_all = self._content.at_eof()
        if piece:
            self._ahead.append(piece)
            self._ahead_bytes += len(piece)
            if self._ahead_hold and self._ahead_bytes > self._ahead_hold.size:
                self._ahead_hold.force(self._ahead_bytes)
        if not self._is_searching:
            return

        try:
            if self._has_all and self.size == len(piece) and not self.encoding:
                self.model = model_of(piece)
            else:
                search = self._search = self._search or _Search(self.encoding, self._memory)
                if not await search.ends_with(piece, self._has_all or self.size > MOST_SEARCHED_BYTES):
                    return
                self.model = search.finder.model
        except CORRUPT:
            pass
        except Exception as error:
            log_fault("finding a request's model", error)
        self._is_searching, self._search = False, None


class _Search:
    def __init__(self, encoding: str, memory: Memory) -> None:
        self.finder = ModelFinder(memory.hold())

        self._inflate = inflater(encoding)
        self._inflated = 0
        self._window = WINDOW_BYTES.get(encoding, WINDOW_BYTES["gzip"])
        self._window_hold = memory.hold(for_guard=True)

    async def ends_with(self, piece: bytes, is_last: bool) -> bool:
        """A few bytes can inflate to megabytes, so other requests get the event loop between the steps."""
        if self._inflate is None:
            return True
        if self._inflate is unchanged:
            self.finder.feed(piece, last=is_last)
            return self.finder.is_done

        while plain := self._inflate(piece, PIECE_BYTES):
            self.finder.feed(plain, last=False)
            self._inflated += len(plain)
            if self.finder.is_done or self._inflated > MOST_SEARCHED_BYTES:
                return True
            if not self._window_hold.resize(min(self._inflated, self._window)):
                is_last = True
                break

            piece = plain = b""
            await asyncio.sleep(0)

        self.finder.feed(b"", last=is_last)
        return self.finder.is_done


_BODY = web.RequestKey("body", RequestBody)


def _waits_for_continue(request: web.BaseRequest) -> bool:
    return request.version >= HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue"
