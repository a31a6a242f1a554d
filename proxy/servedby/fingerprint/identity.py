"""Is this the model that the operator pays for? Evidence builds up over rounds, and fades.

Two CUSUM charts (Page's test) run side by side. A chart adds up log-likelihood ratios and never goes
below zero, so past honesty earns no credit. If the ratios average at most 1 for an honest endpoint, and
its answers are independent, a chart reaches ``log(1 / rate)`` at most once in ``1 / rate`` rounds.

- ``rivalry`` tests for a pool in which some answers, or all, are another bank model's.
- ``strangeness`` tests for answers that are nearly all unlike the expected model, whoever wrote them.

A ``match`` needs more than quiet charts: the latest answers must fit the expected model.
"""

import math
from collections.abc import Sequence
from enum import StrEnum

import msgspec
from msgspec.structs import replace

from servedby.fingerprint.numbers import Numbers, is_skewed
from servedby.fingerprint.scoring import ROUND_SIZE, STRONGEST_ODDS, Evidence, Scorer
from servedby.fingerprint.screen import follows_rule
from servedby.fingerprint.sifting import DIGEST_SIZE, sift

# The foreign share that the rivalry chart is tuned to. It also finds a whole swap in a round, and one in ten.
POOL_SHARE = 0.25
STRONGEST_STEP = math.log(1 - POOL_SHARE + POOL_SHARE * STRONGEST_ODDS)

# The strangeness chart lets an honest model write an odd list, or count, this often.
TOLERATED_UNLIKE = 0.2
STRANGER_UNLIKE = 0.9

# Whatever rate is asked for, two odd answers are not enough.
LOWEST_ALARM_LINE = 2 * STRONGEST_STEP + 0.1
# Less than one plainly foreign answer leaves a match standing.
DOUBT_LINE = 3.0

# What a round leaves of the evidence before it, so that a slight lean can't add up for ever.
FADE = 0.98

# A mismatch ends after a run of clean answers that the pool seen so far would give only this rarely.
RELEASE_CHANCE = 0.01
SHORTEST_RELEASE = 2 * ROUND_SIZE

MATCH_WINDOW = 2 * ROUND_SIZE
REMEMBERED_ANSWERS = 8 * ROUND_SIZE

_NINETY_FIVE_PERCENT = 1.96


class IdentityState(StrEnum):
    MATCH = "match"
    MISMATCH = "mismatch"
    UNDECIDED = "undecided"
    UNLISTED = "unlisted"


class Share(msgspec.Struct, frozen=True):
    """A share of answers, with its 95% Wilson interval."""

    estimate: float
    low: float
    high: float


class Tally(msgspec.Struct, frozen=True):
    """Faded counts of the answers since doubt began."""

    answers: float = 0.0
    foreign: float = 0.0
    distant: float = 0.0  # Foreign, and no mere relative of the expected model.
    clean_run: int = 0
    release_run: int = 0
    leader: str | None = None  # The usual rival, by Boyer and Moore's majority vote.
    lead: int = 0


class Identity(msgspec.Struct, frozen=True):
    state: IdentityState = IdentityState.UNDECIDED
    expected: str | None = None

    score: float = 0.0  # The higher chart, scaled so that 1 is the alarm line.
    suspect: str | None = None  # The bank model that the foreign answers most resemble, if any.
    foreign_share: Share | None = None  # None while no answer looks foreign.
    is_clear: bool = False  # A mismatch with another family or with nothing alike, which is worth a page.

    rivalry: float = 0.0
    strangeness: float = 0.0
    tally: Tally = Tally()
    fits: tuple[bool, ...] = ()
    seen: tuple[str, ...] = ()  # Digests of the latest answers: a cached one is no new evidence.


def alarm_line(false_alarm_rate: float) -> float:
    """The height at which either chart says ``mismatch``. Each gets half of the rate."""
    if not false_alarm_rate > 0:
        raise ValueError("the false-alarm rate must be above zero")
    return max(math.log(2 / false_alarm_rate), LOWEST_ALARM_LINE)


def update_identity(
    identity: Identity,
    answers: Sequence[Numbers],
    scorer: Scorer,
    expect: str | None,
    false_alarm_rate: float,
) -> Identity:
    """Take in one round. ``false_alarm_rate`` is the allowed chance of a false mismatch in a round."""
    families = {model.id: model.family for model in scorer.models}
    if expect is None or expect not in families:
        return Identity(IdentityState.UNLISTED, expect)
    if identity.expected != expect or identity.state is IdentityState.UNLISTED:
        identity = Identity(expected=expect)

    present = [answer for answer in answers if answer]
    sifted = sift(present, bytes.fromhex("".join(identity.seen)))
    fresh = [answer for index, answer in enumerate(present) if index not in sifted.repeated]
    identity = replace(identity, seen=tuple(sifted.seen.hex(" ", DIGEST_SIZE).split()[-REMEMBERED_ANSWERS:]))
    if not fresh:
        return identity

    weighed = [weigh_answer(answer, scorer, expect) for answer in fresh]
    fits = (evidence is not None and evidence.fits for evidence in weighed)
    identity = replace(identity, fits=(*identity.fits, *fits)[-MATCH_WINDOW:])

    relatives = {model for model, family in families.items() if family == families[expect]}
    usable = [evidence for evidence in weighed if evidence is not None]
    return advance(identity, usable, relatives, alarm_line(false_alarm_rate))


def advance(identity: Identity, round_: Sequence[Evidence], relatives: set[str], line: float) -> Identity:
    """Move the charts by one round's evidence, and decide the state."""
    rivalry = _chart(identity.rivalry, [_rivalry_step(evidence) for evidence in round_], line)
    strangeness = _chart(identity.strangeness, [_strangeness_step(evidence) for evidence in round_], line)
    height = max(rivalry, strangeness)

    # Honest models write an unlike answer now and then, so it takes several to count them as foreign.
    tally = _count(identity.tally, round_, relatives, unlike_is_foreign=strangeness > DOUBT_LINE)

    was_mismatch = identity.state is IdentityState.MISMATCH
    if height == 0 or (was_mismatch and tally.clean_run >= max(tally.release_run, SHORTEST_RELEASE)):
        state = _match_or_undecided(identity)
        return Identity(state, identity.expected, fits=identity.fits, seen=identity.seen)

    if was_mismatch or height >= line:
        state = IdentityState.MISMATCH
    else:
        state = _match_or_undecided(identity) if height < DOUBT_LINE else IdentityState.UNDECIDED

    return replace(
        identity,
        state=state,
        score=height / line,
        suspect=tally.leader,
        foreign_share=_wilson(tally.foreign, tally.answers) if tally.foreign else None,
        is_clear=state is IdentityState.MISMATCH and tally.distant > tally.foreign / 2,
        rivalry=rivalry,
        strangeness=strangeness,
        tally=tally,
    )


def weigh_answer(answer: Numbers, scorer: Scorer, expect: str) -> Evidence | None:
    """An answer's evidence, or None if it gives none."""
    # A skewed answer shows the prompt rather than the model.
    if is_skewed(answer) and not follows_rule(answer):
        return None
    return scorer.weigh(answer, expect)


def _rivalry_step(evidence: Evidence) -> float:
    return math.log(1 - POOL_SHARE + POOL_SHARE * evidence.odds)


def _strangeness_step(evidence: Evidence) -> float:
    if evidence.is_unlike:
        return math.log(STRANGER_UNLIKE / TOLERATED_UNLIKE)
    return math.log((1 - STRANGER_UNLIKE) / (1 - TOLERATED_UNLIKE))


def _chart(height: float, steps: Sequence[float], line: float) -> float:
    """The ceiling keeps a long mismatch from outlasting its cause."""
    if not steps:
        return height
    return min(max(FADE * height + sum(steps), 0.0), line + STRONGEST_STEP)


def _count(
    tally: Tally, round_: Sequence[Evidence], relatives: set[str], *, unlike_is_foreign: bool
) -> Tally:
    foreign = [
        evidence for evidence in round_ if evidence.odds > 1 or (evidence.is_unlike and unlike_is_foreign)
    ]
    tally = replace(
        tally,
        answers=FADE * tally.answers + len(round_),
        foreign=FADE * tally.foreign + len(foreign),
        distant=FADE * tally.distant + sum(one.is_unlike or one.rival not in relatives for one in foreign),
    )
    if not foreign:
        return replace(tally, clean_run=tally.clean_run + len(round_))

    for evidence in foreign:
        if tally.lead == 0 or evidence.rival == tally.leader:
            tally = replace(tally, leader=evidence.rival, lead=min(tally.lead + 1, MATCH_WINDOW))
        else:
            tally = replace(tally, lead=tally.lead - 1)

    least_share = _wilson(tally.foreign, tally.answers).low
    return replace(
        tally, clean_run=0, release_run=math.ceil(math.log(RELEASE_CHANCE) / math.log1p(-least_share))
    )


def _match_or_undecided(identity: Identity) -> IdentityState:
    """A match takes two distinct answers, and two in three that fit, both just now and of late."""
    windows = (identity.fits, identity.fits[-ROUND_SIZE:])
    if len(identity.fits) >= 2 and all(3 * sum(window) >= 2 * len(window) for window in windows):
        return IdentityState.MATCH
    return IdentityState.UNDECIDED


def _wilson(hits: float, total: float) -> Share:
    square = _NINETY_FIVE_PERCENT**2
    centre = (hits + square / 2) / (total + square)
    reach = _NINETY_FIVE_PERCENT * math.sqrt(hits * (total - hits) / total + square / 4) / (total + square)
    return Share(hits / total, max(centre - reach, 0.0), min(centre + reach, 1.0))
