"""Finds the earlier exchange that a request continues, so that only what was added must be read.

A request is a list of pieces: its tools, its system prompt and its turns. Each piece has two checksums. One
is of its bytes, and is cheap. The other is of what it says, and stays the same when a cache mark moves. They
live in memory alone, and are never stored.
"""

import hashlib
import secrets
from array import array
from collections import OrderedDict
from collections.abc import Hashable

from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from servedby.conversations.sizes import Size
from servedby.dialects.prompt import Prompt
from servedby.dialects.turn import Role, Turn

MOST_BYTES = 40_000_000  # Enough for 10,000 conversations of 300 turns.
_BYTES_AN_ENTRY = 1200  # Measured, without its checksums.
KEPT_SECONDS = 2 * 3600  # Agents pause while their users think, and the longest common cache lives an hour.

TOOLS, SYSTEM, FIRST_TURN = range(3)

# Agents put their cache marks on the last few turns, so the middle of a longer list keeps its bytes.
_SHORT_LIST = 16

# Claude Code begins its system prompt with this line, which can change with every request.
_BILLING_LINE = "x-anthropic-billing-header"

_KEY = secrets.token_bytes(16)


class Earlier(Struct, gc=False):
    """An exchange, or only the opening of its request: the tools and the system prompt."""

    size: Size
    seen_at: float
    conversation: int = 0  # The mark of its first request.
    turn: int = 0  # How many exchanges came before it.

    settings: int = 0  # A checksum of those that can change the count or empty the cache.
    input_tokens: int = 0  # As reported. 0 if that is no count of the whole request.
    most_reasoning: int | None = None  # Of its reply, in tokens.
    long_reply: tuple[int, int] | None = None  # Its text as we count it, and its billed tokens.
    ends_in_tool_result: bool = False
    has_tool_results: bool = False
    was_billed_in_full: bool = False

    cacheable: int = 0  # The tokens that the provider should now have in its cache,
    cached_from: float = 0.0  # and for how long.
    cached_until: float = 0.0
    was_cached: bool = False  # A reply to this very request has reported a read or a write.
    hosts: bytes = b""  # A byte for each host that has served all of it, since each has its own cache.
    opening: "Earlier | None" = None

    raw: bytes = b""  # The two checksums of each piece.
    said: bytes = b""


class Pieces:
    """A request's pieces. One is decoded only when its bytes are not enough to recognise it."""

    def __init__(self, prompt: Prompt, scope: Hashable) -> None:
        """Requests of different scopes never continue one another."""
        self._prompt = prompt
        self._scope = scope
        pieces = (prompt.raw_tools, prompt.raw_system, *prompt.raw_turns)
        self.raw = array("I", [_checksum(piece) for piece in pieces])
        self._said = {TOOLS: self.raw[TOOLS]}
        self._known = array("I")  # What the first pieces say, from an earlier request that had them.

    def __len__(self) -> int:
        return len(self.raw)

    def turn(self, index: int) -> Turn:
        return self._prompt.system if index == SYSTEM else self._prompt.turn(index - FIRST_TURN)

    @property
    def opening_length(self) -> int:
        turns = range(FIRST_TURN, min(len(self), _SHORT_LIST))
        return next((index for index in turns if self.turn(index).role is not Role.SYSTEM), turns.stop)

    def said(self, index: int) -> int:
        if index not in self._said:
            turn = self.turn(index)
            if index == SYSTEM:
                turn = Turn(turn.role, [text for text in turn.texts if not text.startswith(_BILLING_LINE)])
            # An app that leaves earlier reasoning out has changed what is counted.
            reasoning = sum(len(each.seal or each.text) for each in turn.reasoning)
            self._said[index] = _checksum(turn.canonical(), reasoning)
        return self._said[index]

    def all_said(self, length: int) -> bytes:
        return (self._known + array("I", map(self.said, range(len(self._known), length))))[:length].tobytes()

    def mark(self) -> int:
        """A number that is the same when the request comes again, and that may be stored.

        It is made with a key that only this process has, so nobody can test a guess at the text against it.
        """
        digest = hashlib.blake2b(self.all_said(len(self)), key=_KEY, digest_size=4).digest()
        return int.from_bytes(digest)

    def key(self, length: int) -> int:
        """Where the first ``length`` pieces are filed. Other pieces may have the same key."""
        if length <= _SHORT_LIST:
            return hash((self._scope, *map(self.said, range(length))))
        return hash((self._scope, length, self.raw[TOOLS], self.raw[length // 2], self.said(length - 1)))

    def begin_with(self, earlier: Earlier) -> bool:
        raw, said = array("I", earlier.raw), array("I", earlier.said)
        changed = (index for index, (old, new) in enumerate(zip(raw, self.raw, strict=False)) if old != new)
        if len(raw) > len(self) or any(self.said(index) != said[index] for index in changed):
            return False
        self._known = said
        return True


class History:
    """The latest exchange of each conversation, in bounded memory. The longest unused goes first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[int, Earlier] = OrderedDict()
        self._bytes = 0

    def longest_prefix(self, pieces: Pieces) -> tuple[int, Earlier | None]:
        """The most pieces at the start of a request that were seen before, and their entry."""
        for length in range(len(pieces), SYSTEM, -1):
            earlier = self._entries.get(pieces.key(length))
            if earlier and pieces.begin_with(earlier):
                return length, earlier
        return 0, None

    def forget(self, pieces: Pieces, length: int) -> None:
        self._remove(pieces.key(length))

    def remember(self, pieces: Pieces, length: int, entry: Earlier) -> None:
        entry.raw, entry.said = pieces.raw[:length].tobytes(), pieces.all_said(length)
        key = pieces.key(length)
        self._remove(key)
        self._entries[key] = entry
        self._bytes += _weight(entry)

        while self._entries:
            key, oldest = next(iter(self._entries.items()))
            if self._bytes <= MOST_BYTES and entry.seen_at - oldest.seen_at < KEPT_SECONDS:
                break
            self._remove(key)

    def _remove(self, key: int) -> None:
        if entry := self._entries.pop(key, None):
            self._bytes -= _weight(entry)


def _checksum(data: bytes | Raw, seed: int = 0) -> int:
    """32 bits are enough, since a checksum is only compared with the one in the same place."""
    return xxh3_64_intdigest(data, seed) & 0xFFFFFFFF


def _weight(entry: Earlier) -> int:
    return _BYTES_AN_ENTRY + len(entry.raw) + len(entry.said)
