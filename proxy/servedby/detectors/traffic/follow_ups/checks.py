"""What each follow-up showed, and the case that a run of them makes.

The fingerprint and the recount each have a CUSUM chart, as identity has. The charts keep to their rate if
follow-ups are independent, and if each sign's odds average at most 1 for an honest upstream. For the recount
that is an assumption, which is stated below.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from servedby.conversations.kind import RequestKind
from servedby.detectors.traffic.follow_ups.kinds import Setback
from servedby.dialects.usage import Usage
from servedby.fingerprint.rivalry import DOUBT_LINE, RivalCase, case_against
from servedby.fingerprint.scoring import STRONGEST_ODDS, Evidence
from servedby.fingerprint.statistics import cusum, mixture_step

# A doubt is followed up with requests of the same kind, so about this share of them would show it.
DIVERTED_SHARE = 0.5

# Whatever the rate, an alert takes three requests.
LOWEST_LINE = 2 * mixture_step(STRONGEST_ODDS, DIVERTED_SHARE) + 0.1

# An honest upstream is assumed to have at most 1 recount in 100 off, and 1 in 500 with a second sign too.
RECOUNT_ODDS = 100.0

# Hosts of one model wrap tools in templates that differ by tens of tokens. With two such hosts, up to one
# recount in four is off in a given direction, so an offset of this size says much less.
TOOL_TEMPLATE_TOKENS = 100
TOOL_TEMPLATE_ODDS = 10.0
# It says nothing if it is under this share of the input, since another tokenizer would be much further off.
TOOL_TEMPLATE_SHARE = 0.0025

# Whatever the rate, it is an alarm if this many answers in a row favour the same other model, and together
# weigh as much as two of the strongest. By the normal curves of `fingerprint.pairs`, an honest model that has
# shifted as far as they allow gives such a run less than once in a million follow-ups.
UNANIMOUS_RUN = 6
UNANIMOUS_ODDS = STRONGEST_ODDS**2


class Check(Struct, frozen=True, omit_defaults=True):
    """What one follow-up showed."""

    at: float
    kind: RequestKind
    place: str = ""  # Of the challenge.
    adds_turn: bool = True
    request_id: str | None = None
    original_tokens: int | None = None  # The input of the app's request.
    usage: Usage = Usage()

    evidence: Evidence | None = None  # None without a list, or without a model to hold it to.
    leans_to: str | None = None  # A near relative that an alert has named, if the answer is more like it.
    surplus: int | None = None  # None if the counts can't be compared.
    off_by: int | None = 0  # 0 if the recount is within its tolerance, and None until a control has said.
    second_sign: str = ""  # Of another route, in words.
    lacks: Setback | None = None  # Why it has no evidence or no surplus.

    @property
    def reads_as(self) -> str | None:
        """Another bank model. A context can move a fingerprint, so being like no model is no sign."""
        return (self.evidence and self.evidence.odds > 1 and self.evidence.rival) or self.leans_to

    @property
    def shows_nothing(self) -> bool:
        return self.evidence is None and self.surplus is None

    @property
    def is_foreign(self) -> bool:
        return self.reads_as is not None

    @property
    def is_clean(self) -> bool:
        return self.off_by == 0 and not self.is_foreign

    @property
    def template_tolerance(self) -> float:
        return self.kind.has_tools * min(
            TOOL_TEMPLATE_TOKENS, TOOL_TEMPLATE_SHARE * (self.original_tokens or 0)
        )

    @property
    def is_slightly_off(self) -> bool:
        return self.kind.has_tools and 0 < abs(self.off_by or 0) <= TOOL_TEMPLATE_TOKENS

    @property
    def has_two_signs(self) -> bool:
        return bool(self.off_by) and not self.is_slightly_off and (bool(self.second_sign) or self.is_foreign)

    @property
    def setback(self) -> Setback | None:
        """None if it tested its kind: the answer fits the model, and the recount adds up."""
        if not self.is_clean:
            return Setback.IN_DOUBT
        return self.lacks or (None if self.evidence and self.evidence.fits else Setback.UNCLEAR)


class Charts(NamedTuple):
    """Where the charts of some follow-ups stand. A score of 1 is an alert."""

    checks: Sequence[Check]
    fingerprint: RivalCase
    recount: float
    two_signs: float

    @classmethod
    def of(cls, checks: Sequence[Check], rate: float) -> "Charts":
        counted = [each for each in checks if each.surplus is not None and each.off_by is not None]
        answers = [each.evidence for each in checks if each.evidence]
        case = case_against(answers, DIVERTED_SHARE, rate)
        if case.score < 1 and (rival := _unanimous_rival(answers[-UNANIMOUS_RUN:])):
            case = RivalCase(rival, 1.0, is_in_doubt=False)
        return cls(
            checks,
            case,
            _height(map(_recount_odds, counted)) / LOWEST_LINE,
            _height(STRONGEST_ODDS * each.has_two_signs for each in counted)
            / max(math.log(2 / rate), LOWEST_LINE),
        )

    @property
    def score(self) -> float:
        return max(self.fingerprint.score, self.recount, self.two_signs)

    @property
    def is_in_doubt(self) -> bool:
        return self.fingerprint.is_in_doubt or self.score >= 1 or self.recount * LOWEST_LINE >= DOUBT_LINE


def with_leanings(checks: Sequence[Check], named: str | None) -> tuple[Check, ...]:
    """One answer says too little about a near relative to be a sign, until many together have named it."""
    return tuple(
        replace(each, leans_to=named)
        if each.evidence and each.evidence.relatives.get(named or "", 0) > 1
        else each
        for each in checks
    )


def _unanimous_rival(answers: Sequence[Evidence]) -> str | None:
    if len(answers) < UNANIMOUS_RUN or (rival := answers[-1].rival) is None:
        return None
    odds = [max(each.relatives.get(rival, 0), each.odds * (each.rival == rival)) for each in answers]
    return rival if min(odds) > 1 and math.prod(odds) >= UNANIMOUS_ODDS else None


def _recount_odds(check: Check) -> float:
    if not check.off_by:
        return 0.0
    return TOOL_TEMPLATE_ODDS if check.is_slightly_off else RECOUNT_ODDS


def _height(odds: Iterable[float]) -> float:
    height = 0.0
    for each in odds:
        height = cusum(height, mixture_step(each, DIVERTED_SHARE))
    return height
