"""A recent request of each kind that succeeded. It is held briefly, and only if a follow-up may need it."""

import time
from collections.abc import Container, Mapping

from servedby.conversations.kind import RequestKind
from servedby.dialects.follow_ups.app_request import AppRequest, ReplyFacts
from servedby.files import MIB
from servedby.traffic.heads import RequestHead
from servedby.traffic.memory import Memory

HELD_SECONDS = 120.0  # Well inside the five minutes of the shortest prompt cache.
MOST_HELD_BYTES = 16 * MIB  # For all targets. The rest of the memory for copies is needed for measuring.


class RecentRequests:
    """A request replaces only the earlier one of its own kind, so a flood of one kind pushes out no other.

    It belongs to the event loop's thread, apart from ``drop``.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._skipped: Mapping[str, Container[RequestKind]] = {}
        self._held: dict[str, dict[RequestKind, AppRequest]] = {}

    def hold_for(self, skipped: Mapping[str, Container[RequestKind]]) -> None:
        """From now on, hold requests for these targets alone, and not the kinds that are named for each."""
        oldest = time.monotonic() - HELD_SECONDS
        self._skipped, self._held = skipped, {target: self._held.get(target, {}) for target in skipped}
        for target in skipped:
            for kind, request in self.held(target).items():
                if kind in skipped[target] or request.ended_at < oldest:
                    self.drop(target, kind)

    def held(self, target: str) -> dict[RequestKind, AppRequest]:
        return self._held.get(target, {}).copy()

    def drop(self, target: str, kind: RequestKind) -> None:
        self._held.get(target, {}).pop(kind, None)

    def wants(self, target: str) -> bool:
        return target in self._held

    def add(self, target: str, kind: RequestKind, head: RequestHead, body: bytes, reply: ReplyFacts) -> None:
        if not (body and self.wants(target)) or kind in self._skipped[target]:
            return

        if _is_better(self._held[target].get(kind), kind, body):
            return

        self.drop(target, kind)
        if (hold := self._memory.hold()).resize(len(body)):
            headers = tuple(head.headers.items())
            self._held[target][kind] = AppRequest(
                kind.api, head.target, headers, body, reply, time.monotonic(), hold
            )
        if self._memory.used > MOST_HELD_BYTES:
            self._make_room()

    def _make_room(self) -> None:
        """The largest requests go first, so that they can't keep the small kinds out."""
        held = [
            (len(each.body), target, kind)
            for target in self._held
            for kind, each in self.held(target).items()
        ]
        excess = sum(size for size, _, _ in held) - MOST_HELD_BYTES
        for size, target, kind in sorted(held, reverse=True):
            if excess > 0:
                self.drop(target, kind)
            excess -= size


def _is_better(held: AppRequest | None, kind: RequestKind, body: bytes) -> bool:
    """A follow-up speaks for shorter requests too, so a longer one is kept for half of its time."""
    if held is None or not kind.size:
        return False
    return len(held.body) > len(body) and time.monotonic() - held.ended_at < HELD_SECONDS / 2
