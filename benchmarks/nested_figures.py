"""Attribution with the features, the shrinkage and the line for unknown chosen inside the training folds.

Nested cross-validation. The search sees training answers alone, and judges each choice by its log loss
on their own held-out environments. It costs about thirty fits, which is why ``fit`` does not run it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.candidate_blocks import ORDER_BLOCKS, VALUE_BLOCKS
from benchmarks.figure import Figure
from servedby.fingerprint.calibration import leader_likeness
from servedby.fingerprint.discriminant import ReferenceAnswer, distinct_answers, split_into_folds
from servedby.fingerprint.evaluation import rounds_of
from servedby.fingerprint.features import Integers, Layout, Rows
from servedby.fingerprint.fitting import HeldOut, Linear, fit_linear, hold_out, likeness_of
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.ranking import softmax
from servedby.fingerprint.scoring import POOL_SIZE

BLOCKS = VALUE_BLOCKS + ORDER_BLOCKS
SHRINKAGES = (0.1, 0.3, 0.5, 0.7, 0.9)
FIRST_SHRINKAGE = 0.5

# Factors on scores of unit spread, so that no choice is favoured by the scale of its scores.
SHARPNESSES = np.geomspace(0.5, 50, 61)

# The share of a known model's rounds that may be called unknown.
UNKNOWN_RATE = 4 / 134


@dataclass(frozen=True)
class Choice:
    blocks: tuple[int, ...]
    shrinkage: float


@dataclass(frozen=True)
class Chosen:
    """A discriminant, with all that was chosen for it."""

    choice: Choice
    models: Sequence[str]
    linear: Linear
    unknown_line: float

    def judge(self, answers: Sequence[Numbers]) -> tuple[str, bool]:
        """The leading model, and whether a round of three would be called unknown."""
        rows, _ = _join(_describe(answers), self.choice)
        scores = self.linear.score(rows).mean(axis=0)
        best = int(scores.argmax())
        return self.models[best], bool(likeness_of(scores, self.linear.lengths)[best] < self.unknown_line)


def choose(training: Sequence[ReferenceAnswer]) -> Chosen:
    """One pass of backward elimination over the blocks, largest first, and then the shrinkage."""
    models, labels = np.unique([answer.model.id for answer in training], return_inverse=True)
    folds, _ = split_into_folds(training)
    blocks = _describe([answer.numbers for answer in training])

    def held_out(choice: Choice) -> HeldOut:
        rows, layout = _join(blocks, choice)
        return hold_out(rows, labels, folds, len(models), layout, choice.shrinkage)

    best = Choice(tuple(range(len(blocks))), FIRST_SHRINKAGE)
    losses = {best: _log_loss(held_out(best), labels)}

    def better(one: Choice, other: Choice) -> Choice:
        if other not in losses:
            losses[other] = _log_loss(held_out(other), labels)
        return min(one, other, key=losses.__getitem__)

    for dropped in sorted(best.blocks, key=lambda block: -blocks[block].shape[1]):
        if rest := tuple(block for block in best.blocks if block != dropped):
            best = better(best, Choice(rest, best.shrinkage))
    for shrinkage in SHRINKAGES:
        best = better(best, Choice(best.blocks, shrinkage))

    inner = held_out(best)
    line = float(np.quantile(leader_likeness(inner, inner.usable, POOL_SIZE), UNKNOWN_RATE))
    rows, layout = _join(blocks, best)
    return Chosen(best, models.tolist(), fit_linear(rows, labels, len(models), layout, best.shrinkage), line)


def _describe(answers: Sequence[Numbers]) -> list[Rows]:
    lists = [np.array(answer) for answer in answers]
    return [np.array([block(values) for values in lists], dtype=np.float32) for block in BLOCKS]


def _join(blocks: Sequence[Rows], choice: Choice) -> tuple[Rows, Layout]:
    sizes = tuple(blocks[block].shape[1] for block in choice.blocks)
    values = sum(block < len(VALUE_BLOCKS) for block in choice.blocks)
    return np.hstack([blocks[block] for block in choice.blocks]), Layout(sizes[:values], sizes[values:])


def _log_loss(held_out: HeldOut, labels: Integers) -> float:
    """Of single answers, at the temperature that suits them best."""
    rows = np.concatenate(held_out.usable)
    scores = held_out.scores[rows] / held_out.scores[rows].std(axis=1).mean()
    truth = softmax(SHARPNESSES[:, None, None] * scores)[:, np.arange(len(rows)), labels[rows]]
    return float(-np.log(truth + 1e-300).mean(axis=1).max())


def nested_figures(reference: Sequence[ReferenceAnswer]) -> Iterator[Figure]:
    answers = distinct_answers(reference)
    folds, _ = split_into_folds(answers)

    choices, singles, rounds = [], [], []
    for fold in np.unique(folds):
        chosen = choose([answers[row] for row in np.flatnonzero(folds != fold)])
        tested = [answers[row] for row in np.flatnonzero(folds == fold)]
        choices.append(chosen.choice)
        singles += [chosen.judge([answer.numbers])[0] == answer.model.id for answer in tested]
        rounds += _judge_rounds(chosen, tested)

    strangers = []
    for model in dict.fromkeys(answer.model for answer in answers):
        chosen = choose([answer for answer in answers if answer.model != model])
        strangers += _judge_rounds(chosen, [answer for answer in answers if answer.model == model])

    correct, unknown = np.sum(rounds, axis=0).tolist()
    absent = sum(is_unknown for _, is_unknown in strangers)
    yield Figure.count("Nested: top-1, one answer", sum(singles), len(singles))
    yield Figure.count("Nested: top-1, three answers", correct, len(rounds))
    yield Figure.count("Nested: rounds called unknown, the model left out", absent, len(strangers))
    yield Figure.count("Nested: rounds called unknown, the model in the bank", unknown, len(rounds))

    picks = "; ".join(f"{len(choice.blocks)}, {choice.shrinkage}" for choice in choices)
    yield Figure(f"Nested: blocks kept of {len(BLOCKS)}, and shrinkage, in each fold", picks)


def _judge_rounds(chosen: Chosen, tested: Sequence[ReferenceAnswer]) -> list[tuple[bool, bool]]:
    """For each whole round, whether its model leads, and whether it is called unknown."""
    rounds = [round_ for round_ in rounds_of(tested) if len(round_.answers) == POOL_SIZE]
    judged = ((round_.model.id, *chosen.judge(round_.answers)) for round_ in rounds)
    return [(leader == model, is_unknown) for model, leader, is_unknown in judged]
