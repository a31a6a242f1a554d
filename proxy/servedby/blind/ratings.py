"""Stores ratings beside the fingerprint's verdict, and summarises them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from servedby.audit.clock import Clock
from servedby.audit.status_cache import StatusCache
from servedby.blind import sessions
from servedby.blind.documents import (
    HIGHEST_SCORE,
    LOWEST_SCORE,
    Fingerprinted,
    ModelRatings,
    RatingReceipt,
    RatingRequest,
    Ratings,
    RatingSummary,
)
from servedby.blind.refusal import Refusal
from servedby.fingerprint.statistics import Z_95
from servedby.store import blind as store
from servedby.store.blind import Hidden, RatedVerdict, ScoreCount
from servedby.store.database import Database

PADDING = Counter({LOWEST_SCORE: 2, HIGHEST_SCORE: 2})

_NOT_AUDITED = RatedVerdict(attribution=None, identity="unaudited", drift="unaudited")


class RatingBook:
    """Every method raises StoreError while the database is unavailable."""

    def __init__(self, database: Database, statuses: StatusCache, clock: Clock) -> None:
        self._database = database
        self._statuses = statuses
        self._clock = clock

    async def add(self, rating: RatingRequest) -> RatingReceipt:
        note = (rating.note or "").strip()
        if "\0" in note:  # PostgreSQL can't store it.
            raise Refusal(400, "invalid_request", "the rating: `note` holds a NUL character")

        session = await self._database.read(sessions.existing, rating.session)
        if not session.requests:
            raise Refusal(409, "nothing_to_rate", "ask the model something before you rate it")

        await self._statuses.refresh()
        verdict = self._verdict(session.hidden)
        return RatingReceipt(
            await self._database.write(store.rate, session, rating.score, note, verdict, self._clock.now())
        )

    async def summary(self, pool: Iterable[Hidden], asking_session: str | None = None) -> Ratings:
        """The asking session's own rating stays out of its model's row, where it would reveal the model."""
        counts = await self._database.read(store.score_counts, asking_session)

        by_model: dict[Hidden, list[ScoreCount]] = {hidden: [] for hidden in pool}
        for each in counts:
            if not each.is_withheld:
                by_model.setdefault(each.hidden, []).append(each)

        models = [_of_model(hidden, by_model[hidden]) for hidden in sorted(by_model)]
        models.sort(key=lambda model: -(model.scores.mean or 0))
        return Ratings(models, _of_counts(counts), sum(each.is_withheld for each in counts))

    def _verdict(self, hidden: Hidden) -> RatedVerdict:
        view = self._statuses.view(hidden.target)
        if view is None or sessions.hidden_as(view.target) != hidden:
            return _NOT_AUDITED

        verdict = view.status.verdict
        is_stale = view.identity_age is not None and not view.is_fresh
        return RatedVerdict(
            verdict.attribution, "stale" if is_stale else verdict.identity.value, verdict.drift.value
        )


def summarise(scores: Counter[int]) -> RatingSummary:
    """The mean of these counts of scores, with a 95% interval that assumes independent ratings.

    The interval is the normal one after adding two ratings at each end of the scale, as Agresti and Coull do
    for a proportion. Student's would have no width at all for three ratings of 5.
    """
    if not scores.total():
        return RatingSummary(count=0)

    padded = scores + PADDING
    mean, centre = _mean(scores), _mean(padded)
    variance = sum(count * (score - centre) ** 2 for score, count in padded.items()) / (padded.total() - 1)
    margin = Z_95 * math.sqrt(variance / padded.total())

    low = max(min(centre - margin, mean), LOWEST_SCORE)
    high = min(max(centre + margin, mean), HIGHEST_SCORE)
    return RatingSummary(scores.total(), mean, (float(low), float(high)))


def _mean(scores: Counter[int]) -> float:
    return sum(score * count for score, count in scores.items()) / scores.total()


def _of_counts(counts: Iterable[ScoreCount]) -> RatingSummary:
    return summarise(sum((Counter({each.score: each.count}) for each in counts), Counter[int]()))


def _of_model(hidden: Hidden, counts: Sequence[ScoreCount]) -> ModelRatings:
    by_verdict: defaultdict[RatedVerdict, list[ScoreCount]] = defaultdict(list)
    for each in counts:
        by_verdict[each.verdict].append(each)

    fingerprints = [
        Fingerprinted(verdict.attribution, verdict.identity, verdict.drift, _of_counts(alike))
        for verdict, alike in by_verdict.items()
    ]
    fingerprints.sort(key=lambda each: -each.scores.count)
    return ModelRatings(hidden.target, hidden.upstream, hidden.model, _of_counts(counts), fingerprints)
