"""The round: a few number lists, which give the model's fingerprint. Every target has this job."""

import re
from collections.abc import Sequence
from http import HTTPStatus

from msgspec.structs import replace

from servedby.audit.jobs.base import Job, Pay, Plan
from servedby.audit.journal import Round, decode_entry
from servedby.audit.schedule import NextRun, Trigger
from servedby.audit.settings import setup_digest
from servedby.audit.status import ROUND, TargetView
from servedby.audit.status_writer import LockedTarget
from servedby.config.schema import Target
from servedby.detectors.base import Policy
from servedby.detectors.monitor import frozen_wordings
from servedby.fingerprint.challenges import ChallengePool, Wording
from servedby.probes.kinds.numbers import NumberProbe, load_challenges
from servedby.probes.result import ProbeResult
from servedby.probes.sender import Sender, load_system_prompt, request_settings
from servedby.store import journal

SEED_BITS = 48  # Any reader of JSON holds this many exactly.

# An honest model's answer now and then does not fit, and more probes follow until the doubt is settled.
PROBES_AN_INTERVAL = 1.1

# These rounds settle a doubt. A reply that we stopped early may be a draft, so theirs are read to the end.
_READ_TO_THE_END = (Trigger.CONFIRMATION, Trigger.TRAFFIC, Trigger.WATCH)

_BAD_REQUEST = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_NAMES_EFFORT = re.compile("effort|thinking", re.IGNORECASE)


class RoundJob(Job):
    name = ROUND

    _effort: str | None = None  # What its probes ask for, if the target sets no effort.

    @staticmethod
    def plan(target: Target) -> Plan:
        return Plan(target.interval, probes=PROBES_AN_INTERVAL)

    def next_turn(self, view: TargetView) -> NextRun:
        return view.next_turn

    def begin(self, state: LockedTarget, turn: NextRun, pay: Pay) -> None:
        self._trigger, self._status = turn.trigger, state.status
        self._monitor, self._reference = state.monitor(), state.reference()
        self._reference_round, trusted = _unmatched_reference_probes(state)

        most = min(turn.trigger.probes, len(trusted)) if turn.awaits_reference else turn.trigger.probes
        self._count = pay(max(most, 1))
        self._trusted = trusted[: self._count]
        if turn.trigger is Trigger.SCHEDULE:
            state.update(budget_refusal=None)

    def refused(self, state: LockedTarget, turn: NextRun, reason: str) -> None:
        state.update(schedule=state.status.schedule.refused(turn, self.target.interval, state.now))
        if turn.trigger is Trigger.SCHEDULE:
            state.update(budget_refusal=reason)

    def probes(self) -> list[NumberProbe]:
        """The operator's files are read anew each time, so that they can change with no reload."""
        config, monitor = self._tools.statuses.config, self._monitor
        source = config.target(self.target.reference or self.target.name) or self.target
        own = load_challenges(source.challenges) if source.challenges else ()
        system_prompt = load_system_prompt(self.target.system_prompt_file)

        for wordings, effort in self._ways_to_ask():
            pool, self._effort = ChallengePool(wordings, own), effort
            self._setup = setup_digest(config, self._asked_target(), pool, system_prompt)
            if self._setup == monitor.setup:
                break
        self._new_wordings = () if self._setup == monitor.setup else wordings

        fresh = pool.draw(self._tools.rng, self._count - len(self._trusted))
        return [NumberProbe(each) for each in (*(probe.challenge for probe in self._trusted), *fresh)]

    def sender(self) -> Sender:
        sender = self._sender_at(self._effort)
        if self._trigger in _READ_TO_THE_END or self._status.writes_drafts:
            sender.limits = replace(sender.limits, early_stop=False)
        return sender

    def entry(self, results: tuple[ProbeResult, ...], policy: Policy) -> Round:
        asked = self._asked_target()
        return Round(
            trigger=self._trigger,
            settings=request_settings(asked),
            policy=replace(policy, setup=self._setup, reasoning_effort=asked.reasoning_effort),
            seed=self._tools.rng.getrandbits(SEED_BITS),
            probes=results,
            reference_probes=self._trusted,
            wordings=self._new_wordings,
        )

    def ended(
        self, state: LockedTarget, turn: NextRun, results: Sequence[ProbeResult], failure: str | None
    ) -> None:
        status = self._after(state, results, failure)
        state.update_job(self.name, status)
        started_at = status.started_at or state.now
        if results:
            self._learn(state, results, state.now - started_at)

        schedule = state.status.schedule.after(turn.trigger, started_at, state.now, self._tools.rng)
        if status.failures == 1 and state.status.effort_is_refused:
            schedule = schedule.asking(NextRun(Trigger.RETRY, state.now))
        elif status.failures:
            has_answered = state.status.verdict.answered_at is not None
            schedule = schedule.failed(self.target.interval, status.failures, has_answered=has_answered)
        state.update(schedule=schedule)

    def recorded(self, view: TargetView) -> tuple[str, NextRun] | None:
        """Ask the reference for a round, since drift can only be tested on answers that both have given."""
        request = view.status.schedule.request
        if self.target.reference and request and request.awaits_reference and view.reference_is_behind:
            return self.target.reference, NextRun(request.trigger, request.at)
        return None

    def _ways_to_ask(self) -> list[tuple[tuple[Wording, ...], str | None]]:
        """The wordings and the effort of the present baseline, and then those that a new one would have.

        Drift needs all probes to be asked alike, so a baseline keeps both through any change of the bank.
        """
        bank, status = self._tools.statuses.bank, self._status
        kept, new = status.effort, bank.probe_effort(self.target) if bank else status.effort
        if status.effort_is_refused:
            new = None
        if self._reference and self.settings.is_asked_like_reference:
            kept = new = self._reference.effort

        frozen, fresh = frozen_wordings(self._monitor), bank.wordings if bank else self._monitor.wordings
        return [(fresh, new)] if frozen is None else [(frozen, kept), (fresh, new)]

    def _asked_target(self) -> Target:
        return replace(self.target, reasoning_effort=self.target.reasoning_effort or self._effort)

    def _learn(self, state: LockedTarget, results: Sequence[ProbeResult], seconds: float) -> None:
        """Keep what these probes show of how the next should be asked, and of what they will cost."""
        status, size = state.status, state.status.probe_size
        for probe in results:
            if probe.accepted and not probe.most_output_tokens:
                size = size.including(*probe.billed_tokens)
        state.update(
            probe_size=size,
            counters=replace(status.counters, rounds=status.counters.rounds + 1),
            writes_drafts=status.writes_drafts or any(probe.had_draft for probe in results),
            rejected_fields=status.rejected_fields.union(*(probe.rejected_fields for probe in results)),
        )

        chosen = None if self.target.reasoning_effort else self._effort
        if any(probe.accepted for probe in results):
            longest = len(results) * self.target.timeout  # The clock may have jumped meanwhile.
            state.update(
                effort=chosen,
                latest_round=status.entries,
                reference_round=self._reference_round,
                round_seconds=min(max(seconds, 0), longest),
            )
        elif self._setup != self._monitor.setup and any(map(_may_refuse_effort, results)):
            # An error need not name its cause, so rounds go with and without the bank's effort in turn. This
            # applies only before a baseline exists, or an upstream could end one by answering with errors.
            state.update(effort_is_refused=chosen is not None)


def _may_refuse_effort(probe: ProbeResult) -> bool:
    """Some relays report a field that they don't know as a server error, or under HTTP 200."""
    return probe.status in _BAD_REQUEST or bool(_NAMES_EFFORT.search(probe.detail))


def _unmatched_reference_probes(state: LockedTarget) -> tuple[int | None, tuple[ProbeResult, ...]]:
    """The reference's latest round, and its answers if they are new to this target."""
    reference = state.reference()
    if reference is None or reference.latest_round is None or state.status.is_ahead_of(reference):
        return state.status.reference_round, ()

    text = journal.read_entry(state.connection, state.target.reference or "", reference.latest_round)
    cause = decode_entry(text).cause if text else None
    probes = cause.reread().probes if isinstance(cause, Round) else ()
    return reference.latest_round, tuple(probe for probe in probes if probe.numbers)
