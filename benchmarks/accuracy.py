"""Print the accuracy in docs/figures.md: ``SERVEDBY_CORPUS=FOLDER python -m benchmarks.accuracy``."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import zstandard

from benchmarks import attribution_figures, drift_figures, identity_figures, monitor_figures
from benchmarks.figure import Figure, print_table
from servedby.bank.reference import read_batch, read_reference, reference_answers
from servedby.fingerprint.discriminant.evaluation import evaluate
from servedby.fingerprint.discriminant.scorer import ReferenceAnswer

DEFAULT_CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
PUBLISHED = "published/unified_reference.jsonl.zst"

LISTS_PER_KIND = 500
SAMPLED_PAIRS = 200  # Of the pairs of models from different families, for each bank.


def read_answers(path: Path) -> list[ReferenceAnswer]:
    if path.suffix == ".json":
        return reference_answers([read_batch(path.read_text(encoding="utf-8"), path.name)])
    with zstandard.open(path) if path.suffix == ".zst" else path.open("rb") as file:
        return reference_answers(read_reference(file.read(), path.name))


def figures(answers: list[ReferenceAnswer]) -> Iterator[Figure]:
    yield from attribution_figures.accuracy_figures(evaluate(answers))

    splits = identity_figures.by_environments(answers)
    yield attribution_figures.screen_figure(splits[0].scorer, LISTS_PER_KIND)
    yield from identity_figures.honest_figures(splits)
    for position in range(3):
        yield from identity_figures.other_run_figures(identity_figures.by_runs(answers, position), position)
    yield from identity_figures.near_figures(splits)
    yield from identity_figures.swap_figures(splits, SAMPLED_PAIRS)

    yield from monitor_figures.honest_figures(splits)
    yield from monitor_figures.swap_figures(splits, SAMPLED_PAIRS // 2)
    yield from monitor_figures.absent_figures(answers)
    yield from drift_figures.drift_figures(answers, SAMPLED_PAIRS // 2)


def main() -> None:
    corpus = Path(os.environ.get("SERVEDBY_CORPUS", DEFAULT_CORPUS))
    if not (corpus / PUBLISHED).is_file():
        sys.exit(f"{corpus} holds no {PUBLISHED}; set SERVEDBY_CORPUS to the corpus's folder")

    print_table(figures(read_answers(corpus / PUBLISHED)))


if __name__ == "__main__":
    main()
