"""The latest requests that succeeded, held briefly, and only while a follow-up is about to be due."""

import time
from collections import deque
from collections.abc import Collection

from servedby.dialects.app_request import AppRequest, ReplyFacts
from servedby.dialects.base import Api
from servedby.traffic.body import RequestBody
from servedby.traffic.heads import RequestHead
from servedby.traffic.memory import Memory

MOST_HELD = 16  # For each target's model.
HELD_SECONDS = 120.0  # Well inside the five minutes of the shortest prompt cache.
SHORTEST_GAP = 0.1  # Between two that are taken once enough are held, since each is a copy.


class RecentRequests:
    """It belongs to the event loop's thread."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._held: dict[tuple[str, str], deque[AppRequest]] = {}
        self._upstreams: set[str] = set()

    def hold_for(self, models: Collection[tuple[str, str]]) -> None:
        """From now on for these upstreams and models alone. Old requests and all others are dropped."""
        oldest = time.monotonic() - HELD_SECONDS
        self._upstreams = {upstream for upstream, _ in models}
        self._held = {
            key: deque((each for each in self._held.get(key, ()) if each.ended_at > oldest), MOST_HELD)
            for key in models
        }

    def held(self, upstream: str, model: str) -> list[AppRequest]:
        return list(self._held.get((upstream, model), ()))

    def drop(self, upstream: str, model: str, requests: Collection[AppRequest]) -> None:
        if (upstream, model) in self._held:
            gone = set(map(id, requests))
            kept = (each for each in self._held[upstream, model] if id(each) not in gone)
            self._held[upstream, model] = deque(kept, MOST_HELD)

    def wants(self, upstream: str, model: str) -> bool:
        """An empty ``model`` is one that a long request has not named yet."""
        held = self._held.get((upstream, model))
        if held is None:
            return not model and upstream in self._upstreams
        return len(held) < MOST_HELD or time.monotonic() - held[-1].ended_at > SHORTEST_GAP

    def add(
        self, upstream: str, model: str, api: Api, head: RequestHead, body: RequestBody, reply: ReplyFacts
    ) -> None:
        if not (model and self.wants(upstream, model)):
            return

        copy, hold = body.copy(), self._memory.hold()
        if copy and hold.resize(len(copy)):
            headers = tuple(head.headers.items())
            request = AppRequest(api, head.target, headers, copy, reply, time.monotonic(), hold)
            self._held[upstream, model].append(request)
