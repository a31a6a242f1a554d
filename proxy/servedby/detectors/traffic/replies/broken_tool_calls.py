"""Do tool calls arrive broken?

A call that is not JSON, or that is left in the text, is the host's fault, and a lasting share is a ticket.
Honest models also call tools that were not offered, and break schemas. How often depends on the model and on
the tool. So each tool's rate is compared with its own past, and with the same tool's rate at other upstreams.

The comparison is a likelihood-ratio test of two binomial rates, over each stretch that ends at the latest
mistake. A model often repeats a mistake, so the ratio is divided by the dispersion that a two-state Markov
chain would have. The stretch must also be long, and the rate much higher.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.alert import Alert, Proof
from servedby.detectors.base import Accepted, Context, Detector, Finding, Observation, Topic
from servedby.detectors.traffic.cases import Case, OpenCase
from servedby.detectors.traffic.shares import STALE_SECONDS, groups_of, suspicion_in
from servedby.detectors.verdict import Verdict
from servedby.detectors.window import CallRate, Window
from servedby.replies.result import CallOutcome, ReplyCheck

# Four broken calls close together are a ticket, and three are not. Honest recordings have none.
ENOUGH = 3.1
TOLERATED = 0.015

MOST_HISTORIES = 32
MOST_PEERS = 3
KEPT_MISTAKES = 40
LONGEST_PAST = 2000  # Calls. Older ones fade.
LEAST_MISTAKES = 12
LEAST_CALLS = 30  # On each side of a comparison.
LEAST_EVIDENCE = 12  # The log of the likelihood ratio. Equal rates reach it about once in two million tests.
MOST_DISPERSION = 4  # With no bound, a tool that always fails would be one long repeat.
RECOVERY_CALLS = 100

_HOSTS_FAULTS = {
    CallOutcome.NOT_JSON: "had arguments that were cut or were not JSON",
    CallOutcome.LEFT_IN_TEXT: "was left in the text as markup",
}
_MISTAKES = {
    CallOutcome.NOT_OFFERED: "calls from one app named a tool that was not offered",
    CallOutcome.AGAINST_SCHEMA: "calls to one tool had arguments against its schema",
}


class MistakeHistory(Struct, frozen=True, omit_defaults=True):
    """One kind of mistake with one tool, or with one app's tools."""

    calls: int = 0  # Before the latest mistakes,
    mistakes: int = 0  # as are these.
    runs: tuple[int, ...] = ()  # For each of the latest mistakes, the calls from it up to the next.
    at: float = 0.0

    # The rate that was too high, and the one that it was above.
    raised: tuple[CallRate, CallRate] | None = None
    is_accepted: bool = False

    @property
    def total(self) -> CallRate:
        return CallRate(self.calls + sum(self.runs), self.mistakes + len(self.runs))

    def note(self, is_mistake: bool, at: float) -> Self:
        calls, mistakes, runs = self.calls, self.mistakes, self.runs
        if is_mistake:
            runs = (*runs, 1)
        elif runs:
            runs = (*runs[:-1], runs[-1] + 1)
        else:
            calls += 1

        if len(runs) > KEPT_MISTAKES or sum(runs) > LONGEST_PAST:
            if not self.raised:  # A bad time is no standard for later.
                calls, mistakes = calls + runs[0], mistakes + 1
            runs = runs[1:]
        if calls > LONGEST_PAST:
            calls, mistakes = calls // 2, math.ceil(mistakes / 2)
        return replace(self, calls=calls, mistakes=mistakes, runs=runs, at=at)

    def stretches(self) -> Iterator[CallRate]:
        """From each of the latest mistakes until now, the shortest first."""
        calls = 0
        for mistakes, run in enumerate(reversed(self.runs), 1):
            calls += run
            yield CallRate(calls, mistakes)


class CallsMemory(Struct, frozen=True, omit_defaults=True):
    faults: Case = Case()
    histories: dict[str, MistakeHistory] = {}  # The one that was used last stands last.
    skipped: int = 0
    skipped_at: float = 0.0


def has_mistakes(window: Window) -> bool:
    return any(outcome in _MISTAKES for _, sample in window.samples() for outcome in sample.reply.calls)


def peer_rates(window: Window, peers: Mapping[str, Verdict]) -> dict[str, tuple[CallRate, ...]]:
    """What other upstreams with the same model have shown, for each kind of mistake that this window holds.

    The window carries them into the journal, so that a replay needs no other target.
    """
    keys = {key for _, sample in window.samples() for key, is_mistake in _trials(sample.reply) if is_mistake}
    found = {}
    for key in sorted(keys)[:MOST_HISTORIES]:
        rates = [
            CallRate(*each.call_rates[key], upstream)
            for upstream, each in peers.items()
            if key in each.call_rates
        ]
        if rates:
            found[key] = tuple(sorted(rates, key=lambda rate: rate.share)[:MOST_PEERS])
    return found


def step(memory: CallsMemory, seen: Observation, context: Context) -> Finding[CallsMemory]:
    faults = OpenCase(memory.faults, context, TOLERATED, ENOUGH)
    if isinstance(seen, Accepted):
        faults.accept()
        histories = {
            key: MistakeHistory(at=each.at, is_accepted=True) if each.raised else each
            for key, each in memory.histories.items()
        }
        memory = replace(memory, histories=histories)
    elif isinstance(seen, Window):
        memory = _note_mistakes(_note_faults(memory, seen, faults, context.at), seen, context.at)

    # Probes come here too, so that a finding ends on time even if no traffic follows.
    has_skipped = context.at - memory.skipped_at < STALE_SECONDS
    memory = replace(memory, faults=faults.stored(), skipped=memory.skipped if has_skipped else 0)
    limit = (
        f"{memory.skipped:,} sampled tool calls were too large to check, or had a schema that we can't use."
    )
    alert = _faults_ticket(faults, context) or _mistakes_ticket(memory, context)
    totals = ((key, each.total) for key, each in memory.histories.items())
    rates = {key: (total.calls, total.mistakes) for key, total in totals if total.calls >= LEAST_CALLS}
    return Finding(
        memory,
        alert,
        limit=limit if memory.skipped else "",
        suspicion=suspicion_in(memory.faults.shares),
        part={"call_rates": rates},
    )


def _note_faults(memory: CallsMemory, window: Window, faults: OpenCase, at: float) -> CallsMemory:
    """A reply counts once, because one fault can break all its calls."""
    skipped = 0
    for labels, sample in window.samples():
        calls = sample.reply.calls
        skipped += calls.count(CallOutcome.SKIPPED)
        if fault := next((each for each in calls if each in _HOSTS_FAULTS), None):
            faults.note_odd(groups_of(labels), _HOSTS_FAULTS[fault], (sample.request_id, fault.value))
        elif calls:
            faults.note_ordinary(groups_of(labels))
    return replace(memory, skipped=memory.skipped + skipped, skipped_at=at) if skipped else memory


def _trials(check: ReplyCheck) -> Iterable[tuple[str, bool]]:
    """Each mistake that a reply could have made, and whether it did."""
    trials: dict[str, bool] = {}
    if not {*check.calls} <= {CallOutcome.SKIPPED, *_HOSTS_FAULTS}:
        trials[f"{CallOutcome.NOT_OFFERED} {check.tool_set}"] = CallOutcome.NOT_OFFERED in check.calls
    for outcome, tool in zip(check.calls, check.tools, strict=False):
        if tool:
            key = f"{CallOutcome.AGAINST_SCHEMA} {tool}"
            trials[key] = trials.get(key, False) or outcome is CallOutcome.AGAINST_SCHEMA
    return trials.items()


def _note_mistakes(memory: CallsMemory, window: Window, at: float) -> CallsMemory:
    histories = dict(memory.histories)
    for _, sample in window.samples():
        for key, is_mistake in _trials(sample.reply):
            history = histories.pop(key, MistakeHistory()).note(is_mistake, at)
            if history.raised:
                history = _unless_recovered(history, history.raised[1])
            elif is_mistake:
                peers = () if history.is_accepted else window.peers.get(key, ())
                history = replace(history, raised=_clear_excess(history, peers))
            histories[key] = history
    return replace(memory, histories=dict(list(histories.items())[-MOST_HISTORIES:]))


def _clear_excess(history: MistakeHistory, peers: Iterable[CallRate]) -> tuple[CallRate, CallRate] | None:
    total = history.total
    for recent in history.stretches():
        if recent.mistakes < LEAST_MISTAKES or recent.calls < LEAST_CALLS:
            continue
        needed = LEAST_EVIDENCE * _dispersion(history.runs[-recent.mistakes :])
        past = CallRate(total.calls - recent.calls, total.mistakes - recent.mistakes)
        for usual in (past, *peers):
            if (
                usual.calls >= LEAST_CALLS
                and _is_far_above(recent, usual)
                and _evidence(recent, usual) >= needed
            ):
                return recent, usual
    return None


def _dispersion(runs: tuple[int, ...]) -> float:
    """By how much repeats widen the variance of the rate, from the correlation of each call with the next."""
    spells = sum(run > 1 for run in runs)  # Each ends with a valid call.
    if not spells:
        return MOST_DISPERSION
    correlation = 1 - spells / len(runs) - spells / (sum(runs) - len(runs))
    return min(max((1 + correlation) / (1 - correlation), 1), MOST_DISPERSION)


def _is_far_above(rate: CallRate, usual: CallRate) -> bool:
    """Twice as high and five points more. A smaller rise can come from a change of work."""
    return rate.share >= 2 * usual.share + 0.05


def _evidence(first: CallRate, second: CallRate) -> float:
    pooled = CallRate(first.calls + second.calls, first.mistakes + second.mistakes)
    return _log_likelihood(first) + _log_likelihood(second) - _log_likelihood(pooled)


def _log_likelihood(rate: CallRate) -> float:
    return sum(
        count * math.log(count / rate.calls) for count in (rate.mistakes, rate.calls - rate.mistakes) if count
    )


def _unless_recovered(history: MistakeHistory, usual: CallRate) -> MistakeHistory:
    """The ticket ends once the latest calls are well below the rate that would raise it."""
    if sum(history.runs) < RECOVERY_CALLS:
        return history
    mistakes = sum(each.calls <= RECOVERY_CALLS for each in history.stretches())
    if mistakes >= min(KEPT_MISTAKES, RECOVERY_CALLS * (1.25 * usual.share + 0.02)):
        return history
    return replace(history, runs=(), raised=None)


def _faults_ticket(faults: OpenCase, context: Context) -> Alert | None:
    if (found := faults.finding()) is None:
        return None
    requests, latest = found
    summary = f"Replies to {requests} had a tool call that no app could run. The latest {latest}."
    return context.alert(summary, after="unreadable", proof=Proof(("Request", "Its call"), faults.rows))


def _mistakes_ticket(memory: CallsMemory, context: Context) -> Alert | None:
    for key, history in sorted(memory.histories.items()):
        if history.raised and context.at - history.at < STALE_SECONDS:
            (recent, usual), outcome = history.raised, CallOutcome(key.partition(" ")[0])
            where = f"at {usual.upstream}, which serves the same model" if usual.upstream else "before"
            summary = (
                f"{recent.mistakes} of {recent.calls:,} {_MISTAKES[outcome]}, "
                f"against {usual.mistakes:,} of {usual.calls:,} {where}."
            )
            return context.alert(summary, after=outcome.value)
    return None


DETECTOR = Detector(
    kind="broken_tool_calls",
    version=1,
    topic=Topic.TRAFFIC,
    memory=CallsMemory,
    step=step,
    advice=(
        "Send the provider the requests' ids, and ask it to check its tool parser and chat template. "
        "`servedby report` compares the hosts of one model."
    ),
)
