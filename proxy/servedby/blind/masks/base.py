"""What the three masks have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from servedby.dialects.base import Json
from servedby.dialects.reply import Reply
from servedby.dialects.sse import encode_event

# Clients send a call's id back, and Mistral takes exactly nine letters or digits. Others take any.
CALL_ID_LENGTH = 9


class Mask(ABC):
    """Rebuilds one reply. Its methods raise ValueError or RecursionError for what is not of this dialect."""

    def __init__(self, request: Json, reply: Reply) -> None:
        """``reply`` is what has arrived so far. The caller keeps it up to date."""
        self.is_whole = False  # The stream has said why it stopped.

        self._request = request
        self._reply = reply
        self._id = secrets.token_hex(12)
        self._created = int(time.time())

    @abstractmethod
    def reply(self, data: bytes) -> Json:
        """Rebuild a whole JSON reply."""

    @abstractmethod
    def events(self, data: bytes) -> Iterator[bytes]:
        """The events to send for one that arrived."""

    def ending(self) -> Iterator[bytes]:
        """The events that close a whole stream."""
        yield from ()

    def error_event(self, error_body: bytes) -> bytes:
        """The event that closes a stream that failed."""
        return encode_event(error_body, "error")

    @property
    def _tokens(self) -> tuple[int, int]:
        return self._reply.usage.input_tokens or 0, self._reply.usage.output_tokens or 0


class Gaps:
    """Renumbers a stream's blocks, so that those left out leave no gap."""

    def __init__(self) -> None:
        self._left_out: set[int] = set()

    def leave_out(self, index: int) -> None:
        self._left_out.add(index)

    def position(self, index: int) -> int | None:
        """None for a block that was left out."""
        return None if index in self._left_out else index - sum(gap < index for gap in self._left_out)


def new_call_id() -> str:
    return secrets.token_hex(CALL_ID_LENGTH)[:CALL_ID_LENGTH]
