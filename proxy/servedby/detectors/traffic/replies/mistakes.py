"""Does a model call tools that were not offered, or break their schemas, far more often than it should?

Honest models make both mistakes, and how often depends on the model and on the tool. So each tool's rate is
compared only with its own past, and with the same tool's rate at other upstreams.

The comparison is a likelihood-ratio test of two binomial rates, over the stretch of a tool's latest calls
that is least likely. A model often repeats a mistake, so the ratio is divided by the dispersion that a
two-state Markov chain would have. The test is stratified: the tools' evidence is added up, and never their
rates, which would rise whenever the work turned to a harder tool.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.traffic.shares import STALE_SECONDS
from servedby.detectors.verdict import Verdict
from servedby.detectors.window import CallRate, Window
from servedby.replies.result import CallOutcome, ReplyCheck

MOST_HISTORIES = 32
MOST_PEERS = 3
KEPT_MISTAKES = 40
LONGEST_PAST = 2000  # Calls. Older ones fade.
RECOVERY_CALLS = 100

# These hold for all the tools of a finding together.
LEAST_SPELLS = 9  # Mistakes over their dispersion, so that one long repeat is not a finding.
LEAST_CALLS = 30  # On each side of a comparison.
LEAST_EVIDENCE = 11  # The log of the likelihood ratio, after the cost of each tool.
TOOLS_COST = 2  # The least likely stretch of an unchanged tool has about this much by chance.
MOST_DISPERSION = 4  # With no bound, a tool that always fails would be one long repeat.

_MISTAKES = {
    CallOutcome.NOT_OFFERED: "named a tool that was not offered",
    CallOutcome.AGAINST_SCHEMA: "had arguments against their tool's schema",
}


class MistakeHistory(Struct, frozen=True, omit_defaults=True):
    """One kind of mistake with one tool, or with one app's tools."""

    # These two count what came before the latest mistakes.
    calls: int = 0
    mistakes: int = 0
    runs: tuple[int, ...] = ()  # For each of the latest mistakes, the calls from it up to the next.
    at: float = 0.0
    peers: tuple[CallRate, ...] = ()  # The rates at other upstreams, as of the latest mistake.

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


Histories = dict[str, MistakeHistory]  # By the outcome and the tool. The one that was used last stands last.


class _Excess(NamedTuple):
    evidence: float
    spells: float
    recent: CallRate
    usual: CallRate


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


def with_window(histories: Histories, window: Window, at: float) -> Histories:
    histories = dict(histories)
    for _, sample in window.samples():
        for key, is_mistake in _trials(sample.reply):
            history = histories.pop(key, MistakeHistory()).note(is_mistake, at)
            if is_mistake and not history.is_accepted:
                history = replace(history, peers=window.peers.get(key, ()))
            histories[key] = _unless_recovered(history, history.raised[1]) if history.raised else history
            if is_mistake and not history.raised:
                histories |= _newly_raised(histories, key)
    return dict(list(histories.items())[-MOST_HISTORIES:])


def accepted(histories: Histories) -> Histories:
    """A rate that was too high is learnt anew, and is no longer compared with other upstreams'."""
    return {
        key: MistakeHistory(at=each.at, is_accepted=True) if each.raised else each
        for key, each in histories.items()
    }


def finding(histories: Histories, at: float) -> tuple[CallOutcome, str] | None:
    """A mistake that is too frequent, and a sentence about it."""
    for outcome, words in _MISTAKES.items():
        if raised := [each.raised for each in _in_use(histories, outcome, at).values() if each.raised]:
            upstream = raised[0][1].upstream
            alike = (pair for pair in raised if pair[1].upstream == upstream)
            recent, usual = map(_sum_of, zip(*alike, strict=True))
            where = f"at {upstream}, which serves the same model" if upstream else "before"
            return outcome, (
                f"{recent.mistakes} of {recent.calls:,} calls {words}, "
                f"against {usual.mistakes:,} of {usual.calls:,} {where}."
            )
    return None


@functools.lru_cache(maxsize=1024)  # An agent's replies have few different checks.
def _trials(check: ReplyCheck) -> Iterable[tuple[str, bool]]:
    """Each mistake that a reply could have made, and whether it did."""
    trials: dict[str, bool] = {}
    if any(each is CallOutcome.VALID or each in _MISTAKES for each in check.calls):
        trials[f"{CallOutcome.NOT_OFFERED} {check.tool_set}"] = CallOutcome.NOT_OFFERED in check.calls
    for outcome, tool in zip(check.calls, check.tools, strict=False):
        if tool:
            key = f"{CallOutcome.AGAINST_SCHEMA} {tool}"
            trials[key] = trials.get(key, False) or outcome is CallOutcome.AGAINST_SCHEMA
    return trials.items()


def _in_use(histories: Histories, outcome: str, at: float) -> Histories:
    return {
        key: each
        for key, each in sorted(histories.items())
        if key.startswith(outcome) and at - each.at < STALE_SECONDS
    }


def _newly_raised(histories: Histories, key: str) -> Histories:
    """The tools that make a finding together with the one that has just had a mistake."""
    latest = histories[key]
    for upstream in ("", *(peer.upstream for peer in latest.peers)):
        if not _excess(latest, upstream):
            continue
        tools = _in_use(histories, key.partition(" ")[0], latest.at)
        found = {
            name: excess
            for name, each in tools.items()
            if not each.raised and (excess := _excess(each, upstream))
        }
        recent = _sum_of(each.recent for each in found.values())
        usual = _sum_of(each.usual for each in found.values())
        spells = sum(each.spells for each in found.values())
        is_long = spells >= LEAST_SPELLS and min(recent.calls, usual.calls) >= LEAST_CALLS
        if is_long and sum(each.evidence for each in found.values()) >= LEAST_EVIDENCE:
            return {
                name: replace(tools[name], raised=(each.recent, each.usual)) for name, each in found.items()
            }
    return {}


def _excess(history: MistakeHistory, upstream: str) -> _Excess | None:
    """The stretch that stands out most against an upstream's rate, or with none against the tool's past."""
    peer = next((each for each in history.peers if each.upstream == upstream), None)
    if upstream and not peer:
        return None

    total, best = history.total, None
    usual_dispersion = _dispersion(history.runs)
    for recent in history.stretches():
        usual = peer or CallRate(total.calls - recent.calls, total.mistakes - recent.mistakes)
        if usual.calls and _is_far_above(recent, usual):
            dispersion = max(_dispersion(history.runs[-recent.mistakes :]), usual_dispersion)
            evidence = _evidence(recent, usual) / dispersion - TOOLS_COST
            if evidence > (best.evidence if best else 0):
                best = _Excess(evidence, recent.mistakes / dispersion, recent, usual)
    return best


def _sum_of(rates: Iterable[CallRate]) -> CallRate:
    rates = list(rates)
    return CallRate(sum(each.calls for each in rates), sum(each.mistakes for each in rates))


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
    return _log_likelihood(first) + _log_likelihood(second) - _log_likelihood(_sum_of((first, second)))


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
