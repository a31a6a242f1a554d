"""Takes each target's window of traffic from the data plane, and journals it."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from servedby.audit.journal import TrafficWindow
from servedby.audit.status import TargetView
from servedby.audit.status_writer import LockedTarget, StatusWriter
from servedby.detectors.traffic.replies.mistakes import has_mistakes, peer_rates
from servedby.detectors.window import Window
from servedby.dialects.model_names import names_agree
from servedby.token_bucket import TokenBucket

TICK_SECONDS = 3.0  # Each window costs a transaction, which takes as long as measuring several exchanges.
TARGETS_AT_ONCE = 8

# Windows are drawn from a token bucket. So occasional traffic is judged at once, and steady traffic adds
# little to the journal.
WINDOWS_AT_ONCE = 120
LONGEST_WINDOW = 300.0

TakeWindow = Callable[[str], Window | None]  # By the target's name.


class WindowRecorder:
    """Every replica records its own, even one that follows another's settings: these need no bank."""

    def __init__(self, writer: StatusWriter, take_window: TakeWindow) -> None:
        self._writer = writer
        self._take_window = take_window
        self._full_at: dict[str, float] = {}  # When each bucket will be full again.
        self._ticking = asyncio.Lock()  # A tick ends only when every window taken so far is in the journal.

    async def tick(self) -> None:
        if self._writer.database.error is not None:
            return  # The data plane holds the samples meanwhile.

        # Several targets are taken at once. Otherwise each would wait behind all the rounds that are being
        # scored.
        waiting = (view for view in self._writer.statuses.views() if view.status.subject is not None)

        async def work() -> None:
            for view in waiting:
                await self._take(view)

        async with self._ticking:
            await asyncio.gather(*(work() for _ in range(TARGETS_AT_ONCE)))

    async def _take(self, view: TargetView) -> None:
        now, name = self._writer.clock.steady(), view.target.name
        bucket = TokenBucket(WINDOWS_AT_ONCE, 1 / min(LONGEST_WINDOW, view.target.interval))
        full_at = self._full_at.get(name, 0.0)
        if bucket.left(full_at, now) >= 1 and (window := self._take_window(name)):
            self._full_at[name] = bucket.take(full_at, now)
            await self._record(view, self._with_peers(view, window) if has_mistakes(window) else window)

    def _with_peers(self, view: TargetView, window: Window) -> Window:
        """Add how often the same model makes the same mistakes at other upstreams."""
        peers = {
            each.target.upstream: each.status.verdict
            for each in self._writer.statuses.views()
            if each.target.upstream != view.target.upstream
            and names_agree(each.target.model, view.target.model)
        }
        return replace(window, peers=peer_rates(window, peers))

    async def _record(self, view: TargetView, window: Window) -> None:
        def is_same_subject(state: LockedTarget) -> bool:
            return state.status.subject == view.status.subject

        if settings := self._writer.statuses.settings.get(view.target.name):
            cause = TrafficWindow(window=window, policy=self._writer.policy(settings))
            await self._writer.record(settings, cause, first=is_same_subject)
