"""Is this the model that the operator pays for? Evidence builds up answer by answer, and fades.

Two tests run side by side, and each gets at most half of the false-alarm rate:

- ``rivalry`` tests for a pool in which some answers, or all, are another bank model's.
- *Strangeness* is one more CUSUM chart. It tests for answers that are nearly all unlike the expected model,
  whoever wrote them.

A ``match`` needs more than quiet charts. The latest answers must also fit the expected model.
"""

import math
from collections.abc import Iterable
from enum import StrEnum

import msgspec
from msgspec.structs import replace

from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.reading import is_listed
from servedby.fingerprint.rivalry import ANY_RIVAL, DOUBT_LINE, FADE, Rivalry, suspected_relative
from servedby.fingerprint.scoring import POOL_SIZE, Evidence, Scorer
from servedby.fingerprint.sifting import shows_only_the_prompt
from servedby.fingerprint.statistics import Z_95, cusum

# The charts are tuned to this share of foreign answers. They also find a whole swap, or one answer in ten.
FOREIGN_SHARE = 0.25

# The strangeness chart lets an honest model write an odd list, or count, this often.
TOLERATED_UNLIKE = 0.2
STRANGER_UNLIKE = 0.9

# A mismatch ends after a run of clean answers that the pool seen so far would give only this rarely.
RELEASE_CHANCE = 0.01
SHORTEST_RELEASE = 6
# A whole swap can turn into a mix, so a mismatch that lasted more than one round needs this longer run of
# clean answers. A mix with three foreign answers in ten gives such a run once in 1,800 tries. After
# `SHORTEST_RELEASE` clean answers, the rest are asked for at once.
RELEASE_AFTER_A_SWAP = 21

# A match needs this share of answers to fit, among the latest few and among twice as many.
MATCH_SHARE = 2 / 3
MATCH_WINDOWS = (3, 6)
FEWEST_TO_MATCH = 2

# After this many answers with no match and no case against the model, more at once would not help.
LONGEST_UNDECIDED = 6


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
    """Counts of the answers since a doubt began. Older answers count for less."""

    answers: float = 0.0
    foreign: float = 0.0
    clean_run: int = 0
    release_run: int = 0
    leader: str | None = None  # The usual rival, by Boyer and Moore's majority vote.
    lead: int = 0


class Identity(msgspec.Struct, frozen=True):
    state: IdentityState = IdentityState.UNDECIDED
    expected: str | None = None

    score: float = 0.0  # The highest chart, scaled so that 1 is the alarm line.
    suspect: str | None = None  # The bank model that the foreign answers most resemble, if any.
    foreign_share: Share | None = None  # None while no answer looks foreign.
    is_clear: bool = False  # A mismatch that is worth a page. The detector decides that.

    is_in_doubt: bool = False  # More answers at once would settle something.
    is_unusual: bool = False  # Undecided, as the answers fit neither the expected model nor another.

    charts: dict[str, float] = {}  # The heights of the charts in `rivalry`.
    strangeness: float = 0.0
    tally: AnswerCounts = AnswerCounts()
    fits: tuple[bool, ...] = ()
    undecided_run: int = 0

    @property
    def is_watchful(self) -> bool:
        """A foreign answer came lately. It may be a thin mixture, so answers should come more often."""
        return self.state is not IdentityState.MISMATCH and self.foreign_share is not None


def identity_of(
    answers: Iterable[Numbers], scorer: Scorer, expect: str | None, rate: float, *, is_shifted: bool = False
) -> Identity:
    """Run the test from its start over distinct answers, oldest first."""
    identity = _expecting(Identity(), scorer, expect)
    for answer in answers:
        identity = update_identity(identity, answer, scorer, expect, rate, is_shifted=is_shifted)
    return identity


def update_identity(
    identity: Identity,
    answer: Numbers,
    scorer: Scorer,
    expect: str | None,
    rate: float,
    *,
    is_shifted: bool = False,
) -> Identity:
    """Take one answer, which repeats no earlier one. ``rate`` is its allowed chance of a false mismatch."""
    identity = _expecting(identity, scorer, expect)
    if expect is None or identity.state is IdentityState.UNLISTED:
        return identity

    evidence = weigh_answer(answer, scorer, expect, is_shifted=is_shifted)
    return advance(identity, evidence, rate) if evidence else replace(identity, is_in_doubt=False)


def advance(identity: Identity, evidence: Evidence, rate: float) -> Identity:
    """Move the charts by one answer's evidence, and decide the state."""
    rivalry = Rivalry(FOREIGN_SHARE, rate / 2)
    charts = rivalry.advance(identity.charts, evidence)
    line = rivalry.line()
    strangeness = cusum(
        FADE * identity.strangeness, _strangeness_step(evidence), line + rivalry.strongest_step
    )

    relative = suspected_relative(charts)
    tally = _count(identity.tally, evidence, relative, strangeness)
    is_quiet = ANY_RIVAL not in charts and not strangeness and relative is None

    was_mismatch = identity.state is IdentityState.MISMATCH
    shortest = RELEASE_AFTER_A_SWAP if tally.foreign > POOL_SIZE else SHORTEST_RELEASE
    if was_mismatch and tally.clean_run >= max(0 if is_quiet else tally.release_run, shortest):
        charts, strangeness, tally, was_mismatch = {}, 0.0, AnswerCounts(), False
    elif is_quiet and not was_mismatch:
        tally = AnswerCounts()

    score = max(rivalry.score(charts), strangeness / line)
    is_doubted = max((strangeness, *charts.values())) >= DOUBT_LINE
    fits = (*identity.fits, evidence.fits)[-max(MATCH_WINDOWS) :]
    if was_mismatch or score >= 1:
        state = IdentityState.MISMATCH
    else:
        state = IdentityState.MATCH if _is_match(fits) and not is_doubted else IdentityState.UNDECIDED

    undecided_run = identity.undecided_run + 1 if state is IdentityState.UNDECIDED else 0
    is_unexplained = state is IdentityState.UNDECIDED and not is_doubted
    is_settled = (
        (state is IdentityState.MISMATCH and not SHORTEST_RELEASE <= tally.clean_run < shortest)
        or (state is IdentityState.MATCH and evidence.fits)
        or (is_unexplained and undecided_run >= LONGEST_UNDECIDED)
    )
    return Identity(
        state,
        identity.expected,
        score=score,
        suspect=tally.leader,
        foreign_share=_foreign_share(tally, is_near=tally.leader in evidence.relatives),
        is_in_doubt=not is_settled,
        is_unusual=is_unexplained and not tally.foreign and len(fits) == max(MATCH_WINDOWS),
        charts=charts,
        strangeness=strangeness,
        tally=tally,
        fits=fits,
        undecided_run=undecided_run,
    )


def weigh_answer(
    answer: Numbers, scorer: Scorer, expect: str, *, is_shifted: bool = False
) -> Evidence | None:
    """An answer's evidence, or None if it gives none. ``Scorer.weigh`` says what ``is_shifted`` means."""
    return None if shows_only_the_prompt(answer) else scorer.weigh(answer, expect, is_shifted)


def _expecting(identity: Identity, scorer: Scorer, expect: str | None) -> Identity:
    """Evidence about one expected model is not held against another."""
    if not is_listed(expect, scorer):
        return Identity(IdentityState.UNLISTED, expect)
    if identity.expected != expect or identity.state is IdentityState.UNLISTED:
        return Identity(expected=expect)
    return identity


def _strangeness_step(evidence: Evidence) -> float:
    if evidence.is_unlike:
        return math.log(STRANGER_UNLIKE / TOLERATED_UNLIKE)
    return math.log((1 - STRANGER_UNLIKE) / (1 - TOLERATED_UNLIKE))


def _count(tally: AnswerCounts, evidence: Evidence, relative: str | None, strangeness: float) -> AnswerCounts:
    """Count an answer.

    Honest answers can be unusual or lean to a relative, so that is foreign only during a doubt.
    """
    leans = evidence.relatives.get(relative or "", 0) > 1
    is_foreign = evidence.odds > 1 or leans or (evidence.is_unlike and strangeness > DOUBT_LINE)
    rival = relative if leans else evidence.rival

    tally = replace(tally, answers=FADE * tally.answers + 1, foreign=FADE * tally.foreign + is_foreign)
    if not is_foreign:
        return replace(tally, clean_run=tally.clean_run + 1)

    if tally.lead == 0 or rival == tally.leader:
        tally = replace(tally, leader=rival, lead=min(tally.lead + 1, max(MATCH_WINDOWS)))
    else:
        tally = replace(tally, lead=tally.lead - 1)

    least_share = _wilson(tally.foreign, tally.answers).low
    return replace(
        tally, clean_run=0, release_run=math.ceil(math.log(RELEASE_CHANCE) / math.log1p(-least_share))
    )


def _foreign_share(tally: AnswerCounts, *, is_near: bool) -> Share | None:
    """Many of a near relative's answers pass for the model's own, so its share has no upper bound."""
    if not tally.foreign:
        return None
    share = _wilson(tally.foreign, tally.answers)
    return replace(share, high=1.0) if is_near else share


def _is_match(fits: tuple[bool, ...]) -> bool:
    windows = [fits[-size:] for size in MATCH_WINDOWS]
    return len(fits) >= FEWEST_TO_MATCH and all(sum(each) / len(each) >= MATCH_SHARE for each in windows)


def _wilson(hits: float, total: float) -> Share:
    square = Z_95**2
    centre = (hits + square / 2) / (total + square)
    reach = Z_95 * math.sqrt(hits * (total - hits) / total + square / 4) / (total + square)
    return Share(hits / total, max(centre - reach, 0.0), min(centre + reach, 1.0))
