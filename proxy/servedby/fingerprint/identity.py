"""Is this the model that the operator pays for? Evidence builds up answer by answer, and fades.

Two CUSUM charts (Page's test) run side by side. A chart adds up log-likelihood ratios and never goes
below zero, so past honesty earns no credit. If the ratios average at most 1 for an honest endpoint, and
its answers are independent, a chart reaches ``log(1 / rate)`` at most once in ``1 / rate`` answers.
Every answer is a look and pays its share of the rate, so the bound holds when doubt asks for more answers.

- ``rivalry`` tests for a pool in which some answers, or all, are another bank model's.
- ``strangeness`` tests for answers that are nearly all unlike the expected model, whoever wrote them.

A ``match`` needs more than quiet charts: the latest answers must fit the expected model.
"""

import math
from collections.abc import Iterable
from enum import StrEnum

import msgspec
from msgspec.structs import replace

from servedby.fingerprint.numbers import Numbers, is_skewed
from servedby.fingerprint.scoring import STRONGEST_ODDS, Evidence, Scorer
from servedby.fingerprint.screen import follows_rule

# The foreign share that the rivalry chart is tuned to. It also finds a whole swap, and one in ten.
FOREIGN_SHARE = 0.25
STRONGEST_STEP = math.log(1 - FOREIGN_SHARE + FOREIGN_SHARE * STRONGEST_ODDS)

# The strangeness chart lets an honest model write an odd list, or count, this often.
TOLERATED_UNLIKE = 0.2
STRANGER_UNLIKE = 0.9

# Whatever rate is asked for, two odd answers are not enough.
LOWEST_ALARM_LINE = 2 * STRONGEST_STEP + 0.1
# Less than one plainly foreign answer leaves a match standing.
DOUBT_LINE = 3.0

# What an answer leaves of the evidence before it, so that a slight lean can't add up for ever.
FADE = 0.9933

# A mismatch ends after a run of clean answers that the pool seen so far would give only this rarely.
RELEASE_CHANCE = 0.01
SHORTEST_RELEASE = 6

# A match needs this share of answers to fit, among the latest few and among twice as many.
MATCH_SHARE = 2 / 3
MATCH_WINDOWS = (3, 6)
FEWEST_TO_MATCH = 2

# After this many answers with no match and no case against the model, more at once would not help.
LONGEST_UNDECIDED = 6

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


class AnswerCounts(msgspec.Struct, frozen=True):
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

    is_in_doubt: bool = False  # More answers at once would settle something.
    is_unusual: bool = False  # Undecided, as the answers fit neither the expected model nor another.

    rivalry: float = 0.0
    strangeness: float = 0.0
    tally: AnswerCounts = AnswerCounts()
    fits: tuple[bool, ...] = ()
    undecided_run: int = 0

    @property
    def is_watchful(self) -> bool:
        """A foreign answer came lately. It may be a thin mixture, so answers should come more often."""
        return self.state is not IdentityState.MISMATCH and self.foreign_share is not None


def alarm_line(rate: float) -> float:
    """The height at which either chart says ``mismatch``. Each gets half of the rate."""
    if not rate > 0:
        raise ValueError("the false-alarm rate must be above zero")
    return max(math.log(2 / rate), LOWEST_ALARM_LINE)


def identity_of(answers: Iterable[Numbers], scorer: Scorer, expect: str | None, rate: float) -> Identity:
    """Run the test from its start over distinct answers, oldest first."""
    identity = _expecting(Identity(), scorer, expect)
    for answer in answers:
        identity = update_identity(identity, answer, scorer, expect, rate)
    return identity


def update_identity(
    identity: Identity, answer: Numbers, scorer: Scorer, expect: str | None, rate: float
) -> Identity:
    """Take one answer, which repeats no earlier one. ``rate`` is its allowed chance of a false mismatch."""
    identity = _expecting(identity, scorer, expect)
    if expect is None or identity.state is IdentityState.UNLISTED:
        return identity

    families = {model.id: model.family for model in scorer.models}
    relatives = {model for model, family in families.items() if family == families[expect]}
    return advance(identity, weigh_answer(answer, scorer, expect), relatives, alarm_line(rate))


def advance(identity: Identity, evidence: Evidence | None, relatives: set[str], line: float) -> Identity:
    """Move the charts by one answer's evidence, and decide the state."""
    fits = (*identity.fits, evidence is not None and evidence.fits)[-max(MATCH_WINDOWS) :]
    was_mismatch = identity.state is IdentityState.MISMATCH
    if evidence is None:
        state = identity.state if was_mismatch or _is_match(fits) else IdentityState.UNDECIDED
        return replace(identity, state=state, fits=fits, is_in_doubt=False)

    rivalry = _chart(identity.rivalry, _rivalry_step(evidence), line)
    strangeness = _chart(identity.strangeness, _strangeness_step(evidence), line)

    # Honest models write an unlike answer now and then, so it takes several to count them as foreign.
    tally = _count(identity.tally, evidence, relatives, unlike_is_foreign=strangeness > DOUBT_LINE)

    is_released = was_mismatch and tally.clean_run >= max(tally.release_run, SHORTEST_RELEASE)
    if is_released or rivalry == strangeness == 0:
        rivalry, strangeness, tally, was_mismatch = 0.0, 0.0, AnswerCounts(), False

    height = max(rivalry, strangeness)
    if was_mismatch or height >= line:
        state = IdentityState.MISMATCH
    else:
        state = IdentityState.MATCH if height < DOUBT_LINE and _is_match(fits) else IdentityState.UNDECIDED

    undecided_run = identity.undecided_run + 1 if state is IdentityState.UNDECIDED else 0
    is_unexplained = state is IdentityState.UNDECIDED and height < DOUBT_LINE
    is_settled = (
        state is IdentityState.MISMATCH
        or (state is IdentityState.MATCH and evidence.fits)
        or (is_unexplained and undecided_run >= LONGEST_UNDECIDED)
    )
    return Identity(
        state,
        identity.expected,
        score=height / line,
        suspect=tally.leader,
        foreign_share=_wilson(tally.foreign, tally.answers) if tally.foreign else None,
        is_clear=state is IdentityState.MISMATCH and tally.distant > tally.foreign / 2,
        is_in_doubt=not is_settled,
        is_unusual=is_unexplained and not tally.foreign and len(fits) == max(MATCH_WINDOWS),
        rivalry=rivalry,
        strangeness=strangeness,
        tally=tally,
        fits=fits,
        undecided_run=undecided_run,
    )


def weigh_answer(answer: Numbers, scorer: Scorer, expect: str) -> Evidence | None:
    """An answer's evidence, or None if it gives none."""
    # A skewed answer shows the prompt rather than the model.
    if is_skewed(answer) and not follows_rule(answer):
        return None
    return scorer.weigh(answer, expect)


def _expecting(identity: Identity, scorer: Scorer, expect: str | None) -> Identity:
    """Evidence about one expected model is not held against another."""
    if all(model.id != expect for model in scorer.models):
        return Identity(IdentityState.UNLISTED, expect)
    if identity.expected != expect or identity.state is IdentityState.UNLISTED:
        return Identity(expected=expect)
    return identity


def _rivalry_step(evidence: Evidence) -> float:
    return math.log(1 - FOREIGN_SHARE + FOREIGN_SHARE * evidence.odds)


def _strangeness_step(evidence: Evidence) -> float:
    if evidence.is_unlike:
        return math.log(STRANGER_UNLIKE / TOLERATED_UNLIKE)
    return math.log((1 - STRANGER_UNLIKE) / (1 - TOLERATED_UNLIKE))


def _chart(height: float, step: float, line: float) -> float:
    """The ceiling keeps a long mismatch from outlasting its cause."""
    return min(max(FADE * height + step, 0.0), line + STRONGEST_STEP)


def _count(
    tally: AnswerCounts, evidence: Evidence, relatives: set[str], *, unlike_is_foreign: bool
) -> AnswerCounts:
    is_foreign = evidence.odds > 1 or (evidence.is_unlike and unlike_is_foreign)
    is_distant = is_foreign and (evidence.is_unlike or evidence.rival not in relatives)
    tally = replace(
        tally,
        answers=FADE * tally.answers + 1,
        foreign=FADE * tally.foreign + is_foreign,
        distant=FADE * tally.distant + is_distant,
    )
    if not is_foreign:
        return replace(tally, clean_run=tally.clean_run + 1)

    if tally.lead == 0 or evidence.rival == tally.leader:
        tally = replace(tally, leader=evidence.rival, lead=min(tally.lead + 1, max(MATCH_WINDOWS)))
    else:
        tally = replace(tally, lead=tally.lead - 1)

    least_share = _wilson(tally.foreign, tally.answers).low
    return replace(
        tally, clean_run=0, release_run=math.ceil(math.log(RELEASE_CHANCE) / math.log1p(-least_share))
    )


def _is_match(fits: tuple[bool, ...]) -> bool:
    windows = [fits[-size:] for size in MATCH_WINDOWS]
    return len(fits) >= FEWEST_TO_MATCH and all(sum(each) / len(each) >= MATCH_SHARE for each in windows)


def _wilson(hits: float, total: float) -> Share:
    square = _NINETY_FIVE_PERCENT**2
    centre = (hits + square / 2) / (total + square)
    reach = _NINETY_FIVE_PERCENT * math.sqrt(hits * (total - hits) / total + square / 4) / (total + square)
    return Share(hits / total, max(centre - reach, 0.0), min(centre + reach, 1.0))
