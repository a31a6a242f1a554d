"""A few recent requests of each kind that succeeded, held briefly for the targets that have follow-ups."""

import time
from collections.abc import Iterable

from servedby.conversations.kind import RequestKind
from servedby.dialects.follow_ups.app_request import AppRequest, ReplyFacts
from servedby.files import MIB
from servedby.traffic.heads import RequestHead
from servedby.traffic.memory import Memory

HELD_SECONDS = 120.0  # Well inside the five minutes of the shortest prompt cache.
HELD_OF_A_KIND = 4  # A sub-agent may be gone before its first follow-up is back. So many can prove a swap.
MOST_HELD_BYTES = 16 * MIB  # For all targets. The rest of the memory for copies is needed for measuring.


class RecentRequests:
    """A request replaces only one of its own kind, so a flood of one kind pushes out no other.

    It belongs to the event loop's thread, apart from ``held`` and ``drop``.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._held: dict[str, dict[AppRequest, RequestKind]] = {}

    def hold_for(self, targets: Iterable[str]) -> None:
        """From now on, hold requests for these targets alone. This also drops those that are too old."""
        oldest = time.monotonic() - HELD_SECONDS
        self._held = {target: self._held.get(target, {}) for target in targets}
        for target in self._held:
            for request, _ in self._ranked(target):
                if request.ended_at < oldest:
                    self.drop(target, request)

    def held(self, target: str) -> dict[RequestKind, AppRequest]:
        """The best of each kind."""
        return {kind: request for request, kind in self._ranked(target)}

    def drop(self, target: str, request: AppRequest) -> None:
        self._held.get(target, {}).pop(request, None)

    def add(self, target: str, kind: RequestKind, head: RequestHead, body: bytes, reply: ReplyFacts) -> None:
        if not (body and target in self._held and (hold := self._memory.hold()).resize(len(body))):
            return

        headers = tuple(head.headers.items())
        self._held[target][
            AppRequest(kind.api, head.target, headers, body, reply, time.monotonic(), hold)
        ] = kind
        for request in [each for each, its_kind in self._ranked(target) if its_kind == kind][
            :-HELD_OF_A_KIND
        ]:
            self.drop(target, request)
        if self._memory.used > MOST_HELD_BYTES:
            self._make_room()

    def _ranked(self, target: str) -> list[tuple[AppRequest, RequestKind]]:
        """The best come last: fresh, and then long, since a follow-up speaks for shorter requests too."""
        fresh_from = time.monotonic() - HELD_SECONDS / 2
        held = self._held.get(target, {}).copy()
        return sorted(held.items(), key=lambda each: (each[0].ended_at > fresh_from, len(each[0].body)))

    def _make_room(self) -> None:
        """The oldest spare requests go first. Then the largest do, or they could keep small kinds out."""
        held = {each: target for target in self._held for each, _ in self._ranked(target)}
        best = held.keys() & {each for target in self._held for each in self.held(target).values()}
        excess = sum(len(each.body) for each in held) - MOST_HELD_BYTES
        spare = sorted(held.keys() - best, key=lambda each: each.ended_at)
        for request in (*spare, *sorted(best, key=lambda each: -len(each.body))):
            if excess > 0:
                self.drop(held[request], request)
            excess -= len(request.body)
