"""The steps from a round's answers to an analysis that are the same for every scorer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from servedby.fingerprint.features import Floats, value_counts
from servedby.fingerprint.numbers import Numbers, is_skewed
from servedby.fingerprint.scoring import POOL_SIZE, Analysis, Candidate, Decision, Model
from servedby.fingerprint.sifting import distinct


@dataclass(frozen=True)
class Ranking:
    """A scorer's own part of an analysis."""

    scores: Floats
    sharpness: float  # Probabilities are the softmax of the scores times this.
    is_calibrated: bool
    is_unknown: bool = False


def softmax(scores: Floats) -> Floats:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return shares


def smoothed_shares(counts: Floats) -> Floats:
    """Each model's share of each value, with half a count added to every one."""
    shares: Floats = (counts + 0.5) / (counts + 0.5).sum(axis=1, keepdims=True)
    return shares


def analyse_round(
    answers: Sequence[Numbers],
    scorer: str,
    models: Sequence[Model],
    shares: Floats,
    is_mechanical: Callable[[Numbers], bool],
    rank: Callable[[Sequence[Numbers]], Ranking],
) -> Analysis:
    """Set aside duplicates and mechanical lists, and have ``rank`` score the rest."""
    present = [tuple(answer) for answer in answers if answer]
    fresh = distinct(present)
    written = [answer for answer in fresh if not is_mechanical(answer)]

    skewed = sum(map(is_skewed, fresh))
    duplicates = len(present) - len(fresh)
    screened = len(fresh) - len(written)

    # A model may slip into counting once in a round. It takes a majority to accuse the endpoint.
    if not written or screened > len(written):
        decision = Decision.NOT_MODEL if screened else Decision.UNSCORABLE
        return Analysis(decision, scorer=scorer, skewed=skewed, duplicates=duplicates, screened=screened)

    ranking = rank(written)
    results = _candidates(models, ranking, _similarities(written, shares))
    named = Decision.SCORED if len(written) >= POOL_SIZE else Decision.PARTIAL

    families: defaultdict[str, float] = defaultdict(float)
    for candidate in results:
        families[candidate.family] += candidate.probability

    return Analysis(
        decision=Decision.UNKNOWN if ranking.is_unknown else named,
        prediction=None if ranking.is_unknown else results[0].model,
        probability=None if ranking.is_unknown else results[0].probability,
        results=results,
        families=dict(sorted(families.items(), key=lambda item: -item[1])),
        calibrated=ranking.is_calibrated,
        scorer=scorer,
        answers=len(written),
        skewed=skewed,
        duplicates=duplicates,
        screened=screened,
    )


def _candidates(models: Sequence[Model], ranking: Ranking, similarities: Floats) -> tuple[Candidate, ...]:
    probabilities = softmax(ranking.sharpness * ranking.scores)
    columns = zip(models, ranking.scores.tolist(), probabilities.tolist(), similarities.tolist(), strict=True)
    candidates = [Candidate(model.id, model.family, *figures) for model, *figures in columns]
    return tuple(sorted(candidates, key=lambda candidate: -candidate.score))


def _similarities(answers: Sequence[Numbers], shares: Floats) -> Floats:
    """One minus the Jensen-Shannon distance between the answers' pooled values and each model's."""
    counts = value_counts([number for answer in answers for number in answer])
    pooled = counts / counts.sum()
    middle = (pooled + shares) / 2

    seen = counts > 0
    from_answers = (pooled[seen] * np.log(pooled[seen] / middle[:, seen])).sum(axis=1)
    from_models = (shares * np.log(shares / middle)).sum(axis=1)
    similarities: Floats = 1 - np.sqrt(np.maximum(from_answers + from_models, 0) / (2 * np.log(2)))
    return similarities
