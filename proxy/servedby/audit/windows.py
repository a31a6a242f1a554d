"""Takes each target's window of traffic from the data plane, and journals it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from servedby.audit.journal import TrafficWindow
from servedby.audit.state import States, TargetState
from servedby.audit.status import TargetView
from servedby.detectors.window import Window

TICK_SECONDS = 1.0
MODELS_AT_ONCE = 8

# A token bucket. Occasional traffic is judged at once, and steady traffic adds little to the journal.
WINDOWS_AT_ONCE = 120
LONGEST_WINDOW = 300.0

TakeWindow = Callable[[str, str], Window | None]


class WindowRecorder:
    """Every replica records its own, even one that follows another's settings: these need no bank."""

    def __init__(self, states: States, take_window: TakeWindow) -> None:
        self._states = states
        self._take_window = take_window
        self._full_at: dict[tuple[str, str], float] = {}  # When each bucket will be full again.

    async def tick(self) -> None:
        if self._states.database.error is not None:
            return  # The data plane holds the samples meanwhile.

        by_model: defaultdict[tuple[str, str], list[TargetView]] = defaultdict(list)
        for view in self._states.board.views():
            if view.status.subject is not None:
                by_model[view.target.upstream, view.target.model].append(view)

        # Side by side, or each would wait its own turn behind all the rounds that are being scored.
        waiting = iter(by_model.items())

        async def work() -> None:
            for key, views in waiting:
                await self._take(key, views)

        await asyncio.gather(*(work() for _ in range(MODELS_AT_ONCE)))

    async def _take(self, key: tuple[str, str], views: list[TargetView]) -> None:
        now = self._states.clock.steady()
        length = min(LONGEST_WINDOW, *(view.target.interval for view in views))
        full_at = max(self._full_at.get(key, now), now)
        if full_at - now < WINDOWS_AT_ONCE * length and (window := self._take_window(*key)):
            self._full_at[key] = full_at + length
            for view in views:
                await self._record(view, window)

    async def _record(self, view: TargetView, window: Window) -> None:
        def is_same_subject(state: TargetState) -> bool:
            return state.status.subject == view.status.subject

        if settings := self._states.board.settings.get(view.target.name):
            cause = TrafficWindow(window=window, policy=self._states.policy(settings))
            await self._states.record(settings, cause, first=is_same_subject)
