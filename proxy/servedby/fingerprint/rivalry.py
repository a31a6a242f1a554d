"""Adds up the evidence that another bank model wrote some answers. Probes and follow-ups both use it.

Each CUSUM chart adds up log-likelihood ratios. If the ratios average at most 1 for an honest endpoint, and
its answers are independent, a chart reaches ``log(1 / rate)`` at most once in ``1 / rate`` answers. Every
answer pays its share of the rate, so the bound holds when a doubt asks for more answers.

One chart takes the best of all rivals at each answer, and so finds a mix of several. That costs a discount
on every answer, which would drown the little that one answer says about a near relative. So each near
relative has a chart of its own, and pays for it once, with a higher line.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from servedby.fingerprint.scoring import MOST_RELATIVES, STRONGEST_ODDS, Evidence
from servedby.fingerprint.statistics import cusum, mixture_step

ANY_RIVAL = ""  # The key of the first chart. A relative's key is its id.

# A near relative shows only if it writes most of the answers, so its chart is tuned to this share.
RELATIVE_SHARE = 0.9

# A chart raises a doubt from this height, which one clearly foreign answer reaches.
DOUBT_LINE = 3.0

# Each answer multiplies the earlier evidence by this, so that a slight bias can't add up for ever.
FADE = 0.9933

Charts = Mapping[str, float]  # A chart that stands at zero is left out.


class RivalCase(NamedTuple):
    """The strongest case against the expected model."""

    rival: str | None
    score: float  # 1 or more is an alarm.
    is_in_doubt: bool  # More answers at once would prove it or refute it.


class Rivalry(NamedTuple):
    share: float  # The share of foreign answers to which the first chart is tuned.
    rate: float  # The chance of a false alarm that each answer may take.

    @property
    def strongest_step(self) -> float:
        return mixture_step(STRONGEST_ODDS, self.share)

    def line(self, key: str = ANY_RIVAL) -> float:
        """The first chart gets half of the rate, and the relatives share the rest.

        Whatever the rate is, two odd answers are not enough.
        """
        if not self.rate > 0:
            raise ValueError("the false-alarm rate must be above zero")

        parts, share = (2, self.share) if key == ANY_RIVAL else (2 * MOST_RELATIVES, RELATIVE_SHARE)
        return max(math.log(parts / self.rate), 2 * mixture_step(STRONGEST_ODDS, share) + 0.1)

    def advance(self, charts: Charts, evidence: Evidence) -> dict[str, float]:
        steps = {key: mixture_step(odds, RELATIVE_SHARE) for key, odds in evidence.relatives.items()}
        steps[ANY_RIVAL] = mixture_step(evidence.odds, self.share)

        # An answer that gives no odds for a relative, such as a count, is evidence against that relative.
        silent = mixture_step(0, RELATIVE_SHARE)
        heights = {
            key: cusum(
                FADE * charts.get(key, 0), steps.get(key, silent), self.line(key) + self.strongest_step
            )
            for key in (*steps, *charts)
        }
        return {key: height for key, height in heights.items() if height}

    def score(self, charts: Charts) -> float:
        """The chart that is nearest to its line, scaled so that 1 is the line."""
        return max((height / self.line(key) for key, height in charts.items()), default=0.0)


def suspected_relative(charts: Charts) -> str | None:
    """The near relative whose chart is highest, if it raises a doubt."""
    doubted = {key: height for key, height in charts.items() if key != ANY_RIVAL and height >= DOUBT_LINE}
    return max(doubted, key=doubted.__getitem__, default=None)


def case_against(evidence: Iterable[Evidence], share: float, rate: float) -> RivalCase:
    """Add up answers, oldest first, of which about ``share`` would be a substitute's.

    ``rate`` is the chance of a false alarm that each answer may take. A lean that raises no doubt scores 0.
    An answer counts only if it is like a bank model, since a request's own context can make it like none.
    """
    rivalry, charts, rivals = Rivalry(share, rate), dict[str, float](), Counter[str]()
    for each in evidence:
        charts = rivalry.advance(charts, each if each.rival else replace(each, odds=min(each.odds, 1)))
        if ANY_RIVAL not in charts:
            rivals.clear()
        elif each.rival and each.odds > 1:
            rivals[each.rival] += 1

    if max(charts.values(), default=0) < DOUBT_LINE:
        return RivalCase(None, 0.0, is_in_doubt=False)

    score = rivalry.score(charts)
    rival = max(rivals, key=rivals.__getitem__, default=None) or suspected_relative(charts)
    return RivalCase(rival, score, is_in_doubt=score < 1)
