"""The detectors of ``serve``, for a command that has no schedule and no journal."""

from collections.abc import Sequence

from servedby.detectors import identity, monitor
from servedby.detectors.alert import Alert
from servedby.detectors.base import Answer, Context, Observation, Policy
from servedby.detectors.rules import Models
from servedby.fingerprint.drift import ROUNDS_IN_A_YEAR
from servedby.fingerprint.identity import Identity
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Scorer

# With no schedule to go by: one false alarm in a year of hourly probes.
FALSE_ALARM_RATE = 1 / ROUNDS_IN_A_YEAR


class OneOffMonitor:
    def __init__(self, scorer: Scorer, expect: str | None) -> None:
        # Identity is the only verdict here that could be a false alarm, so it gets the whole rate.
        policy = Policy(expect, FALSE_ALARM_RATE / identity.DETECTOR.share, checks_context=True)
        self._context = Context(0.0, 0, policy, scorer)
        self._state = monitor.change_bank(monitor.MonitorState(), self._context).state

    @property
    def identity(self) -> Identity:
        return Models(self._state.memories).identity.identity

    def alert(self, kind: str) -> Alert | None:
        return self._state.alerts.get(kind)

    def add_round(self, answers: Sequence[Numbers]) -> None:
        self._state = monitor.observe_round(self._state, list(map(Answer, answers)), self._context).state

    def add(self, observation: Observation) -> None:
        self._state = monitor.observe(self._state, observation, self._context).state
