"""What a job is: when it is due, what it may cost, what it sends, and its journal entry.

A job that goes at an interval needs only a ``name``, a ``plan`` and its ``probes``. The runner does the rest.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple, Protocol

from msgspec.structs import replace

from servedby.audit.journal import Cause, Probed
from servedby.audit.schedule import NextRun, Trigger
from servedby.audit.settings import TargetSettings
from servedby.audit.status import JobStatus, TargetView
from servedby.audit.status_cache import StatusCache
from servedby.audit.status_writer import LockedTarget
from servedby.backoff import backoff
from servedby.config.schema import Target
from servedby.conversations.kind import RequestKind
from servedby.detectors.base import Policy
from servedby.dialects.follow_ups.app_request import AppRequest
from servedby.probes.kinds.base import ProbeKind
from servedby.probes.result import ProbeResult
from servedby.probes.sender import Sender


class Plan(NamedTuple):
    """How a target's settings schedule a job."""

    interval: float
    input_tokens: int = 0  # What one run sends, beyond the prompt of a number list.
    cached_tokens: int = 0  # The part of that which should be read from a cache.
    probes: float = 1  # In an interval, on average.
    note: str = ""  # What the forecast calls the runs, such as "context checks of 50,000 tokens".


class Pay(Protocol):
    def __call__(
        self, probes: int = 1, input_tokens: int = 0, cached_tokens: int = 0, *, is_urgent: bool = False
    ) -> int:
        """Charge the budget for as many of the probes as it allows, and return that number."""


class HeldRequests(Protocol):
    """The apps' latest requests, which the data plane holds."""

    def hold_for(self, targets: Iterable[str]) -> None: ...

    def held(self, target: str) -> dict[RequestKind, AppRequest]: ...

    def drop(self, target: str, request: AppRequest) -> None: ...


class Tools(NamedTuple):
    """What any job may use."""

    statuses: StatusCache
    requests: HeldRequests
    rng: random.Random


class Job(ABC):
    """An instance is one run for one target. Its methods are called in the order in which they stand here."""

    name: ClassVar[str]  # Its key in the target's stored status.
    first_retry: ClassVar[float] = 3600.0  # Seconds after a failure. Each further one doubles it.
    jitter: ClassVar[float] = 0.0  # The share of its interval by which a run may be early or late.

    uses_probe_key = True  # A 429 then pauses all probing with that key, and not only this job.

    def __init__(self, settings: TargetSettings, plan: Plan, tools: Tools) -> None:
        self.settings = settings
        self.target = settings.target
        self._plan = plan
        self._tools = tools

    @staticmethod
    @abstractmethod
    def plan(target: Target) -> Plan | None:
        """None if the target does not have this job."""

    def next_turn(self, view: TargetView) -> NextRun | None:
        """When it may go. By default it waits for as long as the rounds bring no answer."""
        if view.status.verdict.answered_at is None or view.status.failed_rounds:
            return None
        return NextRun(Trigger.INTERVAL, view.due_at(self.name, self._plan.interval))

    def begin(self, state: LockedTarget, turn: NextRun, pay: Pay) -> None:
        """Decide what to send, and pay for it. If nothing is paid for, nothing is sent."""
        pay(1, self._plan.input_tokens, self._plan.cached_tokens)

    def refused(self, state: LockedTarget, turn: NextRun, reason: str) -> None:
        """Take note that the budget did not allow it."""
        self.ended(state, turn, (), f"not sent: {reason}")

    @abstractmethod
    def probes(self) -> Sequence[ProbeKind]:
        """This and ``sender`` run in a thread, so they may read files. Both may raise UserError."""

    def sender(self) -> Sender:
        return self._sender_at(self._tools.statuses.status(self.target.name).effort)

    def entry(self, results: tuple[ProbeResult, ...], policy: Policy) -> Cause:
        return Probed(job=self.name, probes=results, policy=policy)

    def ended(
        self, state: LockedTarget, turn: NextRun, results: Sequence[ProbeResult], failure: str | None
    ) -> None:
        """Note how the run went, and when the next is due. There are no results if nothing was sent."""
        status, interval = self._after(state, results, failure), self._plan.interval
        retry = backoff(status.failures, min(self.first_retry, interval), interval)
        stretch = self._tools.rng.uniform(1 - self.jitter, 1 + self.jitter)
        due_at = state.now + retry if retry else None
        state.update_job(self.name, replace(status, stretch=stretch, due_at=due_at))

    def recorded(self, view: TargetView) -> tuple[str, NextRun] | None:
        """Called after the run is journaled.

        It may return another target's name, and a round to ask of that target.
        """
        return None

    def _after(self, state: LockedTarget, results: Sequence[ProbeResult], failure: str | None) -> JobStatus:
        status = replace(state.status.job(self.name), was_sent=bool(results))
        if any(each.accepted for each in results):
            return replace(status, answered_at=state.now, failure=failure, failures=0)
        return replace(status, failure=failure, failures=status.failures + 1)

    def _sender_at(self, effort: str | None) -> Sender:
        statuses = self._tools.statuses
        target = replace(self.target, reasoning_effort=self.target.reasoning_effort or effort)
        return Sender.for_target(statuses.config, target, statuses.status(target.name).rejected_fields)
