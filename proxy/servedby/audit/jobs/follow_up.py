"""The follow-up: one of the apps' own requests, sent again with the challenge added.

The detector's part of the verdict says which kinds of request are wanted, and how urgently.
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from servedby.audit.budget import cap_without_room, probe_cost, scheduled_per_day
from servedby.audit.jobs.base import Job, Pay, Plan, Tools
from servedby.audit.journal import FollowUpSent, Round, latest_rounds
from servedby.audit.schedule import JITTER, NextRun, Trigger
from servedby.audit.settings import TargetSettings
from servedby.audit.status import FOLLOW_UP, TargetView
from servedby.audit.status_writer import LockedTarget
from servedby.backoff import backoff
from servedby.config.schema import Target
from servedby.conversations.kind import RequestKind
from servedby.detectors.base import Policy
from servedby.detectors.traffic.follow_ups.checked_share import Checked
from servedby.dialects.follow_ups.app_request import AppRequest, ReplyFacts
from servedby.dialects.follow_ups.body import Obstacle
from servedby.dialects.follow_ups.places import Place
from servedby.errors import UserError
from servedby.probes.kinds.follow_up import ControlProbe, FollowUpProbe
from servedby.probes.result import BYTES_PER_INPUT_TOKEN, ProbeResult
from servedby.probes.sender import Sender

AGENT_TOKENS = 150_000  # Most of an agent's requests are about this long, so the forecast assumes it.

# A scorer repeats its mistakes on one wording, so follow-ups draw on this many probes' challenges.
RAW_PROBES = 4

FIRST_TRIAL_GAP = 5.0
QUICK_TRIALS = 4  # This many may follow each other at once, while they turn out to be of the wrong kind.


class FollowUpJob(Job):
    name = FOLLOW_UP
    first_retry = 60.0
    jitter = JITTER

    _probe: FollowUpProbe | ControlProbe

    def __init__(self, settings: TargetSettings, plan: Plan, tools: Tools) -> None:
        super().__init__(settings, plan, tools)
        self._held = tools.requests.held(self.target.name)
        self._with_apps_key = self.target.follow_up is not None and self.target.follow_up.key == "app"
        self.uses_probe_key = not self._with_apps_key
        self._kind: RequestKind | None = None  # None for a control.

    @staticmethod
    def plan(target: Target) -> Plan | None:
        if (follow_up := target.follow_up) is None:
            return None
        tokens = min(follow_up.max_input_tokens or AGENT_TOKENS, AGENT_TOKENS)
        note = f"follow-ups of an agent's conversation of {tokens:,} cached tokens, counted at a discount"
        return Plan(follow_up.interval, tokens, tokens, note=note)

    def next_turn(self, view: TargetView) -> NextRun | None:
        """Never without a request. Rounds that settle a doubt or learn a baseline come first."""
        is_round_due = view.next_turn.trigger is not Trigger.SCHEDULE and view.next_turn.at <= view.now
        if is_round_due or not self.has_request(view) or super().next_turn(view) is None:
            return None
        return NextRun(Trigger.INTERVAL, _due_at(view, self._plan))

    def has_request(self, view: TargetView) -> bool:
        return _checked(view).control is not None or bool(self._choices(view))

    def begin(self, state: LockedTarget, turn: NextRun, pay: Pay) -> None:
        view, raw_probes = state.view(), _raw_probes(state)
        if not raw_probes:
            return
        self._raw, self._checked = self._tools.rng.choice(raw_probes), _checked(view)
        if self._checked.control is not None:
            self.uses_probe_key = True
            pay(1, self._raw.usage.input_tokens or 0, is_urgent=True)
            return

        # One kind whose follow-ups fail, or don't fit the budget, must not keep the others from their turn.
        choices = self._choices(view)
        first = state.status.job(self.name).failures % len(choices)
        for kind in choices[first:] + choices[:first]:
            original, is_urgent = self._held[kind], kind in self._checked.urgent
            if pay(1, _input_tokens(original), self._cached_tokens(original), is_urgent=is_urgent):
                self._kind = kind
                self._tools.requests.drop(self.target.name, original)
                return

    def probes(self) -> list[FollowUpProbe | ControlProbe]:
        challenge = self._raw.challenge
        if self._kind is None:
            self._probe = ControlProbe(challenge, Place(self._checked.control or ""))
            return [self._probe]

        rotation = dict(self._checked.rotations).get(self._kind, 0)
        original = self._held[self._kind]
        probe = FollowUpProbe.of(challenge, original, with_apps_key=self._with_apps_key, rotation=rotation)
        if isinstance(probe, Obstacle):
            raise UserError(f"not sent: {self._kind} can't be followed up, since {probe}")
        self._probe = probe
        return [probe]

    def sender(self) -> Sender:
        """A stream's counts come last, and the recount needs them. So the reply is read to its end."""
        sender, probe = super().sender(), self._probe
        sender.limits = replace(sender.limits, early_stop=False)
        if isinstance(probe, ControlProbe):
            return sender
        settings = replace(sender.settings, api=probe.original.api)
        # Where the probes' limit on output was refused, ours would be too, and each would be paid for twice.
        rejected = self._tools.statuses.status(self.target.name).rejected_fields
        return Sender(probe.endpoint(sender.endpoint), settings, sender.limits, rejected)

    def entry(self, results: tuple[ProbeResult, ...], policy: Policy) -> FollowUpSent:
        probe, usage = self._probe, self._raw.usage
        is_control, held = isinstance(probe, ControlProbe), self._tools.requests.held(self.target.name)
        return FollowUpSent(
            policy=policy,
            probes=results,
            original=ReplyFacts(usage) if isinstance(probe, ControlProbe) else probe.original.reply,
            raw_input_tokens=usage.input_tokens
            if isinstance(probe, ControlProbe) or probe.keeps_count
            else None,
            request=self._kind or RequestKind(),
            place=probe.place.value,
            adds_turn=probe.place.adds_turn,
            is_control=is_control,
            waiting=tuple((kind, _input_tokens(each)) for kind, each in held.items()),
        )

    def ended(
        self, state: LockedTarget, turn: NextRun, results: Sequence[ProbeResult], failure: str | None
    ) -> None:
        """A reply with no list is no reason to back off. The detector asks for a few tries elsewhere."""
        super().ended(state, turn, results, failure)
        if any(each.shape for each in results):
            state.update_job(self.name, replace(state.status.job(self.name), due_at=None))

    def _choices(self, view: TargetView) -> list[RequestKind]:
        """The held kinds that may go when the next follow-up is due, the best first."""
        checked, held = _checked(view), self._held
        least = dict(checked.least_tokens)
        long_enough = {kind: each for kind, each in held.items() if _input_tokens(each) > least.get(kind, 0)}
        wanted = [kind for kind in checked.wanted if kind in long_enough]
        if view.now < checked.urgent_until:
            return [kind for kind in wanted if kind in checked.urgent]
        if checked.wanted and view.due_at(self.name, self._plan.interval) > view.now:
            return [kind for kind in wanted if kind in checked.urgent or self._fits(view, held[kind])]
        if checked.is_exclusive:
            return [kind for kind in checked.next_up if kind in long_enough]

        # A kind that the verdict has yet to hear of has never been tested.
        unheard = [kind for kind in held if kind not in checked.next_up]
        unheard.sort(key=lambda kind: -_input_tokens(held[kind]))
        return wanted or unheard + [kind for kind in checked.next_up if kind in held]

    def _fits(self, view: TargetView, original: AppRequest) -> bool:
        """A refusal would make all kinds back off. So what doesn't fit waits for the schedule."""
        size, cached = view.status.probe_size, self._cached_tokens(original)
        spent = view.spent.extra + probe_cost(
            self.target, _input_tokens(original), size.output_tokens, cached
        )
        return cap_without_room(self.target.budget, scheduled_per_day(self.target, size), spent) is None

    def _cached_tokens(self, original: AppRequest) -> int:
        """What the original left in the cache. Another key than the app's may not share it."""
        usage = original.reply.usage
        return (usage.cached_tokens or 0) + (usage.cache_write_tokens or 0) if self._with_apps_key else 0


class Trials:
    """A guard that the traffic raised stops the very requests that could clear it.

    So single requests are let through on trial, when a follow-up is due if there are any. The gap between
    them doubles until a follow-up is answered, so an upstream gains next to nothing by refusing follow-ups.
    """

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._taken: dict[str, tuple[int, float]] = {}  # For each target, how many, and the time of the last.

    def take(self, name: str) -> bool:
        """Probes go on by themselves, so a guard that they or the operator raised lets nothing through."""
        view = self._tools.statuses.view(name)
        if view is None or view.is_blocked_by_hand or view.status.verdict.enforceable:
            return False
        plan = FollowUpJob.plan(view.target)
        if plan and not self._lacks_only_a_request(view, plan):
            return False

        count, last_at = self._taken.get(name, (0, 0.0))
        raised_at = max((each.since for each in view.status.verdict.alerts), default=0)
        if max(view.status.job(FOLLOW_UP).answered_at or 0, raised_at) > last_at:
            count = 0

        gap = backoff(count, FIRST_TRIAL_GAP, plan.interval if plan else view.target.interval)
        was_wrong_kind = count < QUICK_TRIALS and self._tools.requests.held(name)
        if abs(view.now - last_at) < gap and not was_wrong_kind:
            return False
        self._taken[name] = (count + 1, view.now)
        return True

    def _lacks_only_a_request(self, view: TargetView, plan: Plan) -> bool:
        name, statuses = view.target.name, self._tools.statuses
        if (
            view.status.failed_rounds
            or statuses.is_running(name, FOLLOW_UP)
            or _due_at(view, plan) > view.now
        ):
            return False
        return not FollowUpJob(statuses.settings[name], plan, self._tools).has_request(view)


def _checked(view: TargetView) -> Checked:
    return view.status.verdict.checked or Checked()


def _due_at(view: TargetView, plan: Plan) -> float:
    """At once for a kind that is wanted, unless the latest follow-up failed or was told to wait."""
    status, checked, due_at = (
        view.status.job(FOLLOW_UP),
        _checked(view),
        view.due_at(FOLLOW_UP, plan.interval),
    )
    if status.due_at or not (checked.wanted or checked.control is not None):
        return due_at
    return min(due_at, max(view.now, status.paused_until))


def _input_tokens(request: AppRequest) -> int:
    return request.reply.usage.input_tokens or math.ceil(len(request.body) / BYTES_PER_INPUT_TOKEN)


def _raw_probes(state: LockedTarget) -> list[ProbeResult]:
    """The latest raw probes. Their challenges are used again, because their counts are known."""
    entries = latest_rounds(state.connection, state.target.name, RAW_PROBES, None)
    since = state.status.since or 0
    rounds = [each.cause for each in entries if isinstance(each.cause, Round) and each.at >= since]
    alike = (each for each in rounds if each.policy.setup == rounds[0].policy.setup)
    answered = [probe for each in alike for probe in each.probes if probe.accepted]
    counted = [probe for probe in answered if probe.usage.input_tokens]
    return (counted or answered)[:RAW_PROBES]
