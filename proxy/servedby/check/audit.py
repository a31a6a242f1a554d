"""One check's probes, exchanges and follow-ups, put through the detectors of ``serve``."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from servedby.audit.journal import Cause, Round, TrafficWindow, apply
from servedby.audit.schedule import Trigger
from servedby.bank.bank import Bank, sets_reasoning
from servedby.check.copying import Copy
from servedby.config.schema import Price, Target
from servedby.detectors.alert import Alert
from servedby.detectors.base import Grade, Policy
from servedby.detectors.input_tokens import InputDetail
from servedby.detectors.monitor import MonitorState
from servedby.detectors.traffic.follow_ups.follow_up import FollowUpDetail
from servedby.detectors.verdict import Verdict
from servedby.detectors.window import Labels, Sample, Window
from servedby.dialects.base import RequestSettings
from servedby.probes.result import ProbeResult

# The chance of a false finding that each answer may take. A check has a dozen answers, and not a year's.
FALSE_ALARM_RATE = 0.01

# The detectors count odd requests, less a little for each ordinary one. Their own lines, of up to 10, must
# hold through years of traffic. In one short loop, four close together are a finding.
FINDING_SCORE = 3.1

_ANY_INTERVAL = 3600.0  # It turns the follow-up detector on. Nothing in a check is old enough to expire.


class Audit:
    def __init__(
        self,
        bank: Bank,
        settings: RequestSettings,
        expect: str | None,
        price: Price | None,
        currency: str | None,
    ) -> None:
        self.policy = Policy(
            expect,
            FALSE_ALARM_RATE,
            model=settings.model,
            api=settings.api,
            reasoning_effort=settings.reasoning_effort,
            adds_input=bool(settings.system_prompt or settings.body),
            sets_reasoning=sets_reasoning(Target(model=settings.model, body=settings.body)),
            follow_up_interval=_ANY_INTERVAL,
            price=price,
            currency=currency,
            highest_line=FINDING_SCORE,
        )
        self._state = MonitorState()
        self.grades: dict[str, Grade] = {}  # This and `suspicions` hold each detector's latest.
        self.suspicions: dict[str, str] = {}
        self.input_detail = InputDetail()
        self.follow_up_detail = FollowUpDetail()

        self.probes: list[ProbeResult] = []
        self.steps: list[ProbeResult] = []  # Each request of the tool loop, also those that failed.
        self.samples: list[Sample] = []  # Of the steps that were answered.
        self.copies: list[Copy] = []
        self.follow_ups: list[ProbeResult] = []
        self.others: list[ProbeResult] = []
        self.honoured: dict[str, str] = {}  # What the side questions have shown to work, by kind of alarm.
        self.ignored: set[str] = set()  # The kinds whose side question was not honoured.
        self.sets_budget = False  # The loop's own requests limit its reasoning.

        self._bank = bank
        self._settings = settings

    @property
    def verdict(self) -> Verdict:
        return self._state.verdict

    @property
    def results(self) -> list[ProbeResult]:
        return [*self.probes, *self.steps, *self.follow_ups, *self.others]

    @property
    def requests(self) -> int:
        return sum(each.attempts for each in self.results)

    @property
    def wants_probes(self) -> bool:
        """Whether the probes had an odd count or name, which another round would settle."""
        is_odd = self.suspicions.get("input_tokens") or self.suspicions.get("reported_model")
        return bool(is_odd) or (self.reasons_less and not self.verdict.alert("reasoning_tokens"))

    @property
    def reasons_less(self) -> bool:
        """Whether each probe took less reasoning than any of the bank's at the effort that we asked for."""
        effort, entry = self.policy.reasoning_effort, self._bank.entries.get(self.policy.expect or "")
        usual = entry.counts_at(effort) if entry and effort else None
        counts = [count for each in self.probes if (count := each.usage.reasoning_tokens)]
        return bool(usual and counts and max(counts) < min(usual.reasoning_tokens, default=0))

    @property
    def is_signed_by_another(self) -> bool:
        alert = self.verdict.alert("signature")
        return bool(alert and alert.before)

    @property
    def cache_misses(self) -> list[bool]:
        """For each step whose prefix had to be in the cache, whether it was billed as new."""
        return [
            prefix.is_missed(each.usage)
            for each in self.samples
            if (prefix := each.counts.prefix) and not (prefix.may_be_lost or each.counts.left_out)
        ]

    def add_round(self, results: Sequence[ProbeResult]) -> None:
        self.probes += results
        self.add(Round(trigger=Trigger.SCHEDULE, settings=self._settings, probes=tuple(results)))

    def add_exchange(self, labels: Labels, sample: Sample) -> None:
        self.add(TrafficWindow(window=Window.of(1, [(labels, sample)])))

    def add(self, cause: Cause) -> None:
        step = apply(self._state, replace(cause, policy=self.policy), time.time(), self._bank)
        for error in step.errors.values():
            raise error  # A row must not pass because its detector has failed.
        self._state = step.state
        self.grades |= step.grades

        for kind, finding in step.findings.items():
            self.suspicions[kind] = finding.suspicion
            if isinstance(finding.detail, InputDetail):
                self.input_detail = finding.detail
            elif isinstance(finding.detail, FollowUpDetail):
                self.follow_up_detail = finding.detail

    def is_counted_in_bank(self, probe: ProbeResult) -> bool:
        entry = None if self.policy.adds_input else self._bank.entries.get(self.policy.expect or "")
        return bool(entry and probe.accepted and entry.input_tokens(probe.challenge.wording))

    def alerts(self) -> dict[str, Alert]:
        return {alert.kind: alert for alert in self.verdict.alerts}
