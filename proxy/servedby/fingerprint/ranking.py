"""The steps from a round's answers to an analysis that are the same for every scorer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from servedby.fingerprint.features import Floats, value_counts
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import POOL_SIZE, Analysis, Candidate, Decision, Model, Scorer
from servedby.fingerprint.screen import follows_rule
from servedby.fingerprint.sifting import sift


@dataclass(frozen=True)
class Ranking:
    """A scorer's own part of an analysis."""

    scores: Floats
    sharpness: float  # Probabilities are the softmax of the scores times this.
    is_calibrated: bool
    is_unknown: bool = False
    may_seem_random: bool = False  # Some of the leading model's own lists can't be told from a generator's.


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
    scorer: Scorer,
    shares: Floats,
    screen: Callable[[list[Numbers]], list[Numbers]],
    rank: Callable[[list[Numbers]], Ranking],
) -> Analysis:
    """Rank the answers that are evidence. ``screen`` returns those that a language model wrote."""
    present = [tuple(answer) for answer in answers if answer]
    sifted = sift(present, b"")
    usable = [present[index] for index in sifted.usable]
    written = screen(usable)

    left_out = Analysis(
        Decision.NOT_MODEL if usable else Decision.UNSCORABLE,
        scorer=scorer.name,
        skewed=len(sifted.skewed),
        duplicates=len(sifted.repeated),
        screened=len(usable) - len(written),
    )
    if not written:
        return left_out

    # A model may slip into counting once in a round. It takes a majority to accuse the endpoint.
    ranking = rank(written)
    accusing = sum(map(follows_rule, usable)) if ranking.may_seem_random else left_out.screened
    if accusing > len(written):
        return left_out

    results = _candidates(scorer.models, ranking, _similarities(written, shares))
    named = Decision.SCORED if len(written) >= POOL_SIZE else Decision.PARTIAL

    families: defaultdict[str, float] = defaultdict(float)
    for candidate in results:
        families[candidate.family] += candidate.probability

    analysis = replace(
        left_out,
        decision=Decision.UNKNOWN,
        results=results,
        families=dict(sorted(families.items(), key=lambda item: -item[1])),
        calibrated=ranking.is_calibrated,
        answers=len(written),
    )
    if ranking.is_unknown:
        return analysis

    best = results[0]
    twins = tuple(sorted(scorer.twins(best.model)))
    return replace(analysis, decision=named, prediction=best.model, probability=best.probability, twins=twins)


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
