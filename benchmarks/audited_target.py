"""An hourly target under the real monitor, schedule and default budget, with a made-up clock and no I/O."""

import functools
import random
from collections.abc import Iterator, Sequence
from itertools import islice

from servedby.audit.budget import ProbeSize, expected_cost, false_alarm_rate, refusal
from servedby.audit.schedule import Schedule, Trigger, turn_for
from servedby.config.schema import Config, Target
from servedby.detectors.alert import Severity
from servedby.detectors.base import Answer, Context, Policy, Want
from servedby.detectors.monitor import MonitorState, observe_round
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Analysis, Scorer
from servedby.store.spending import DaySpend, Spend
from servedby.units import DAY

HOUR = 3600


class AuditedTarget:
    """`copy.copy` gives a target that goes on from the same state. Probes take no time and never fail."""

    def __init__(
        self,
        expect: str,
        scorer: Scorer | None,
        *,
        targets: int = 1,
        false_alarms_per_year: float = 1.0,
        hurries_baseline: bool = True,
        seed: int = 0,
    ) -> None:
        """Without ``hurries_baseline``, no answers are spent on rounds that only fill drift's baseline."""
        self._target = Target(model=expect, name=expect)
        self._config = Config(
            upstreams={}, targets=(self._target,) * targets, false_alarms_per_year=false_alarms_per_year
        )
        self._policy = Policy(expect, false_alarm_rate(self._config, self._target))
        self._scorer = scorer
        self._ignored = Want.NOTHING if hurries_baseline else Want.BASELINE
        self._rng = random.Random(seed)
        self._schedule = Schedule()
        # When each probe of the last day was sent.
        self._extra_at: tuple[float, ...] = ()
        self._scheduled_at: tuple[float, ...] = ()

        self.state = MonitorState()
        self.now = 0.0
        self.answers = 0
        self.intervals = 0

    @property
    def verdict(self) -> Verdict:
        return self.state.verdict

    @property
    def pages(self) -> bool:
        return self.verdict.severity is Severity.PAGE

    @property
    def is_quiet(self) -> bool:
        """Its next round is the schedule's."""
        return self._schedule.request is None

    def rounds(self, answers: Iterator[Numbers]) -> Iterator["AuditedTarget"]:
        """Send each round as it falls due, and yield after it, until the answers run out."""
        while True:
            turn = self._schedule.next_turn(HOUR, self.now)
            self.now = max(self.now, turn.at)
            probes = self._room(turn.trigger)
            if not probes:
                self._schedule = self._schedule.refused(turn, HOUR, self.now)
                continue

            given = [Answer(numbers) for numbers in islice(answers, probes)]
            if not given:
                return
            self._record(turn.trigger, given)
            yield self

    def run(self, answers: Sequence[Numbers]) -> "AuditedTarget":
        for _ in self.rounds(iter(answers)):
            pass
        return self

    def _room(self, trigger: Trigger) -> int:
        self._extra_at = tuple(at for at in self._extra_at if at > self.now - DAY)
        self._scheduled_at = tuple(at for at in self._scheduled_at if at > self.now - DAY)

        cost: Spend = expected_cost(self._target, ProbeSize())
        extra = cost * len(self._extra_at)
        spent = {self._target.name: DaySpend(extra + cost * len(self._scheduled_at), extra)}
        for probes in range(trigger.probes, 0, -1):
            if refusal(self._config, self._target, cost * probes, trigger, spent, {}) is None:
                return probes
        return 0

    def _record(self, trigger: Trigger, given: list[Answer]) -> None:
        context = Context(self.now, self._rng.getrandbits(48), self._policy, self._scorer)
        step = observe_round(self.state, given, context)
        self.state = step.state

        self.answers += len(given)
        if trigger is Trigger.SCHEDULE:
            self.intervals += 1
            self._scheduled_at += (self.now,) * len(given)
        else:
            self._extra_at += (self.now,) * len(given)

        schedule = self._schedule.after(trigger, self.now, self.now, self._rng)
        self._schedule = schedule.asking(turn_for(step.wants & ~self._ignored, self.verdict, HOUR, self.now))


class CachingScorer:
    """A scorer that works out each result once."""

    def __init__(self, scorer: Scorer) -> None:
        self.name, self.models = scorer.name, scorer.models
        self.twins, self.frequencies = scorer.twins, scorer.frequencies
        self.weigh = functools.cache(scorer.weigh)
        self._analyse = functools.lru_cache(maxsize=10_000)(scorer.analyse)

    def analyse(self, answers: Sequence[Numbers]) -> Analysis:
        return self._analyse(tuple(answers))
