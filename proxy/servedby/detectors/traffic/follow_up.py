"""Do the apps' own requests get the model that the probes get?

A follow-up is an app's request with the challenge added, which leaves a relay two choices. If it treats the
follow-up as traffic, the fingerprint names the apps' model. If it spots the challenge and sends it to the
honest model, the recount is off: the input should be the original's plus a constant, and two tokenizers
differ by far more.

Each sign has a CUSUM chart over the latest follow-ups, as identity has. The charts keep to their rate if
follow-ups are independent and each sign's odds average at most 1 for an honest upstream. For the recount
that is an assumption, stated below.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import (
    Accepted,
    Answer,
    Context,
    Detector,
    Finding,
    NewSettings,
    Observation,
    Topic,
    Want,
)
from servedby.detectors.traffic.recount import Recount, surplus_of
from servedby.detectors.verdict import TrafficState
from servedby.dialects.app_request import ReplyFacts
from servedby.fingerprint.identity import IdentityState, weigh_answer
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import STRONGEST_ODDS
from servedby.fingerprint.sifting import DIGEST_SIZE, sift

CHECKS_KEPT = 16
CLEAN_TO_RESOLVE = 6
FITS_TO_VERIFY = 2  # Of the latest few, one more than this.
VERIFIED_INTERVALS = 3
VERIFIED_AT_LEAST = 60.0
MOST_AT_ONCE = 12  # Follow-ups in a row that one doubt may ask for.

# A doubt is followed up with requests of the same kind, so about this share of them would show it.
DIVERTED_SHARE = 0.5
STRONGEST_STEP = math.log(1 - DIVERTED_SHARE + DIVERTED_SHARE * STRONGEST_ODDS)
LOWEST_LINE = 2 * STRONGEST_STEP + 0.1  # Whatever the rate, it takes three requests.

# Assumed of an honest upstream: at most 1 recount in 50 is off, and 1 in 200 comes with a second sign too.
RECOUNT_ODDS = 50.0

OTHER_TOKENIZER = "another tokenizer"  # Stands for the model that apps get, where only the recount shows it.


class FollowUp(Observation, frozen=True):
    numbers: Numbers  # Empty if the reply held no list. Its count is of use all the same.
    reply: ReplyFacts
    original: ReplyFacts
    raw_input_tokens: int | None  # Of the challenge alone.
    kind: str = ""  # Of request, such as "chat, tools".
    shares_cache: bool = True  # It carried the original's key.
    is_control: bool = False


class Check(Struct, frozen=True, omit_defaults=True):
    """What one follow-up showed."""

    at: float
    kind: str
    tokens: int = 0  # Of the app's request, if its reply counted them.
    odds: float | None = None  # For another bank model. None without a list, or a model to hold it to.
    rival: str | None = None
    is_relative: bool = False
    fits: bool = False
    surplus: int | None = None
    is_off: bool | None = False  # None until a control has said.
    support: str = ""  # A second sign of another route, in words.

    @property
    def is_foreign(self) -> bool:
        return self.odds is not None and self.odds > 1

    @property
    def is_clean(self) -> bool:
        return self.is_off is False and not self.is_foreign


class FollowUpMemory(Struct, frozen=True, omit_defaults=True):
    checks: tuple[Check, ...] = ()
    seen: bytes = b""
    in_a_row: int = 0  # Follow-ups that the present doubt has asked for.
    accepted: str | None = None  # What an operator has accepted that the apps get.
    recount: Recount = Recount()

    @property
    def needs_control(self) -> bool:
        return any(check.is_off is None for check in self.checks)

    @property
    def lacks_recount(self) -> bool:
        """Then a relay that spots the challenge would pass."""
        latest = self.checks[-CLEAN_TO_RESOLVE:]
        return bool(latest) and all(check.surplus is None for check in latest)

    @property
    def last_sign(self) -> Check | None:
        """The latest follow-up that showed something, until enough clean ones have come after it."""
        return next((each for each in self.checks[::-1][:CLEAN_TO_RESOLVE] if not each.is_clean), None)


class _Heights(NamedTuple):
    """Where each sign's chart stands."""

    fingerprint: float
    other_family: float
    recount: float
    two_signs: float


def step(memory: FollowUpMemory, seen: Observation, context: Context) -> Finding[FollowUpMemory] | None:
    match seen:
        case Answer() | FollowUp() if context.policy.follow_up_interval is None:
            return Finding(FollowUpMemory())
        case Answer():
            memory = replace(memory, recount=memory.recount.after_probe(seen))
            return Finding(memory, context.standing, traffic=_state(memory, context.standing, context))
        case NewSettings():  # The probes' counts now differ for a reason, which is no mix of hosts.
            return Finding(replace(memory, recount=Recount()), context.standing)
        case Accepted():
            memory = replace(memory, accepted=context.standing.after if context.standing else memory.accepted)
            return Finding(memory, traffic=_state(memory, None, context))
        case FollowUp(is_control=True):
            return _conclude(_take_control(memory, seen, context), context)
        case FollowUp():
            return _conclude(_take(memory, seen, context), context)
    return None


def _take(memory: FollowUpMemory, seen: FollowUp, context: Context) -> FollowUpMemory:
    check = Check(context.at, seen.kind, seen.original.usage.input_tokens or 0)
    if seen.numbers:
        sifted = sift([seen.numbers], memory.seen)
        memory = replace(memory, seen=sifted.seen[-CHECKS_KEPT * DIGEST_SIZE :])
        check = _weigh(check, seen.numbers, context) if sifted.usable else check

    recount, surplus = memory.recount, surplus_of(seen.reply, seen.original, seen.raw_input_tokens)
    if surplus is not None and recount.can_compare(seen.reply, seen.original):
        support = recount.support(seen.reply, seen.original, shares_cache=seen.shares_cache)
        recount = recount.after_follow_up(surplus, seen.reply)
        check = replace(check, surplus=surplus, is_off=recount.is_off(surplus, context.at), support=support)

    if check.odds is None and check.surplus is None:
        return memory
    return replace(memory, checks=(*memory.checks, check)[-CHECKS_KEPT:], recount=recount)


def _take_control(memory: FollowUpMemory, seen: FollowUp, context: Context) -> FollowUpMemory:
    """A control that brought no count voids the recounts that waited for it."""
    usual = surplus_of(seen.reply, seen.original, seen.raw_input_tokens)
    if usual is not None:
        memory = replace(memory, recount=replace(memory.recount, surplus=usual, controlled_at=context.at))

    def decided(check: Check) -> Check:
        if usual is None or check.surplus is None:
            return replace(check, surplus=None, is_off=False)
        return replace(check, is_off=memory.recount.is_off(check.surplus, context.at))

    checks = (decided(each) if each.is_off is None else each for each in memory.checks)
    return replace(memory, checks=tuple(checks))


def _weigh(check: Check, numbers: Numbers, context: Context) -> Check:
    """Against the probes' model. A context can move a fingerprint, so being unlike it is no sign."""
    scorer, model = context.scorer, _probes_model(context)
    families = {each.id: each.family for each in scorer.models} if scorer else {}
    evidence = weigh_answer(numbers, scorer, model) if scorer and model in families else None
    if evidence is None:
        return check

    odds = evidence.odds if evidence.rival else min(evidence.odds, 1.0)
    is_relative = families.get(evidence.rival or "") == families[model]
    return replace(check, odds=odds, rival=evidence.rival, is_relative=is_relative, fits=evidence.fits)


def _probes_model(context: Context) -> str:
    verdict = context.verdict
    return (verdict.attribution if verdict.identity is IdentityState.MISMATCH else verdict.expected) or ""


def _conclude(memory: FollowUpMemory, context: Context) -> Finding[FollowUpMemory]:
    if memory.last_sign is None:
        # What is over must not add to a later doubt.
        memory = replace(memory, checks=memory.checks[-CLEAN_TO_RESOLVE:], in_a_row=0, accepted=None)
        return Finding(memory, traffic=_state(memory, None, context))

    found = _alert(memory, context)
    if found and memory.accepted not in (None, found.after):
        memory = replace(memory, accepted=None)
    alert = None if memory.accepted else found or context.standing

    wants = Want.NOTHING
    if not memory.accepted and memory.in_a_row < MOST_AT_ONCE and _is_in_doubt(memory, alert):
        memory, wants = replace(memory, in_a_row=memory.in_a_row + 1), Want.FOLLOW_UP
    elif alert and not memory.checks[-1].is_clean and alert.severity is Severity.PAGE:
        memory = replace(memory, in_a_row=0)
    return Finding(memory, alert, wants, _state(memory, alert, context))


def _is_in_doubt(memory: FollowUpMemory, alert: Alert | None) -> bool:
    """Whether more follow-ups at once would raise an alert, make it a page, or end it."""
    latest = memory.checks[-1]
    if latest.is_clean and alert is None:
        return max(_heights(memory.checks)) > 0
    if latest.is_clean or alert is None or memory.needs_control:
        return True
    return alert.severity is Severity.TICKET and bool(
        latest.support or (latest.is_foreign and not latest.is_relative)
    )


def _alert(memory: FollowUpMemory, context: Context) -> Alert | None:
    checks, model = memory.checks, _probes_model(context) or context.policy.model
    height, line = _heights(checks), max(math.log(2 / context.rate), LOWEST_LINE)
    foreign, off = [each for each in checks if each.is_foreign], [each for each in checks if each.is_off]
    of_all = f"of the last {len(checks)} follow-ups"

    if height.fingerprint >= line:
        [(rival, _)] = Counter(each.rival for each in foreign).most_common(1)
        summary = (
            f"Apps get another model than the probes: {len(foreign)} {of_all} read as {rival}, not {model}."
        )
        return context.alert(summary, model, rival, pages=height.other_family >= line)
    if height.recount < LOWEST_LINE:
        return None

    summary = (
        f"The input counts of {len(off)} {of_all} don't add up, as if another tokenizer had counted a part"
    )
    if height.two_signs >= line:
        support = next(
            each.support or "they read as another model" for each in off[::-1] if _has_second_sign(each)
        )
        summary += f", and {support}"
    summary += ". The upstream may give apps another model than the probes."
    return context.alert(summary, model, OTHER_TOKENIZER, pages=height.two_signs >= line)


def _has_second_sign(check: Check) -> bool:
    return bool(check.support) or check.is_foreign


def _heights(checks: Sequence[Check]) -> _Heights:
    weighed = [(each.odds, each.is_relative) for each in checks if each.odds is not None]
    counted = [each for each in checks if each.surplus is not None and each.is_off is not None]
    return _Heights(
        fingerprint=_cusum(odds for odds, _ in weighed),
        other_family=_cusum(min(odds, 1) if is_relative else odds for odds, is_relative in weighed),
        recount=_cusum(RECOUNT_ODDS if each.is_off else 0 for each in counted),
        two_signs=_cusum(STRONGEST_ODDS if each.is_off and _has_second_sign(each) else 0 for each in counted),
    )


def _cusum(odds: Iterable[float]) -> float:
    height = 0.0
    for each in odds:
        height = max(height + math.log(1 - DIVERTED_SHARE + DIVERTED_SHARE * each), 0.0)
    return height


def _state(memory: FollowUpMemory, alert: Alert | None, context: Context) -> TrafficState:
    if alert or (memory.accepted and memory.last_sign):
        return TrafficState.DIVERGES

    lasts = max(VERIFIED_INTERVALS * (context.policy.follow_up_interval or 0), VERIFIED_AT_LEAST)
    recent = [each for each in memory.checks[-FITS_TO_VERIFY - 1 :] if context.at - each.at <= lasts]
    if not recent or not all(each.is_clean for each in recent):
        return TrafficState.UNCHECKED

    is_match = context.verdict.identity is IdentityState.MATCH
    is_verified = (
        is_match and sum(each.fits for each in recent) >= FITS_TO_VERIFY and not memory.lacks_recount
    )
    return TrafficState.VERIFIED if is_verified else TrafficState.CONSISTENT


DETECTOR = Detector(
    kind="follow_up",
    version=1,
    topic=Topic.TRAFFIC,
    memory=FollowUpMemory,
    step=step,
    advice="Move the apps to another upstream, save the evidence, and ask the provider what served them.",
    share=0.1,
)
