"""Print the accuracy in docs/figures.md: ``SERVEDBY_CORPUS=FOLDER python -m benchmarks.accuracy``."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from benchmarks import (
    attribution_figures,
    channel_figures,
    drift_figures,
    identity_figures,
    monitor_figures,
    nested_figures,
)
from benchmarks.figure import Figure, print_table
from servedby.bank.reference import read_batch, read_reference, reference_answers
from servedby.fingerprint.discriminant import ReferenceAnswer, fit
from servedby.fingerprint.evaluation import evaluate
from servedby.fingerprint.modeltrace import ModelTraceBank, ModelTraceScorer

DEFAULT_CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
LISTS_PER_KIND = 500


def read_answers(path: Path) -> list[ReferenceAnswer]:
    if path.suffix == ".jsonl":
        return reference_answers(read_reference(path.read_bytes(), path.name))
    return reference_answers([read_batch(path.read_text(encoding="utf-8"), path.name)])


def other_channels(corpus: Path) -> list[ReferenceAnswer]:
    return read_answers(corpus / "other_channels.jsonl") + read_answers(corpus / "long_contexts.jsonl")


def figures(corpus: Path) -> Iterator[Figure]:
    answers = read_answers(corpus / "unified_reference.jsonl")
    repeats = [read_answers(path) for path in sorted((corpus / "repeats").glob("*.json"))]
    statistics = msgspec.json.decode((corpus / "unified_bank.json").read_bytes(), type=ModelTraceBank)
    whole = fit(answers)

    yield from nested_figures.nested_figures(answers)
    yield from attribution_figures.accuracy_figures(evaluate(answers, absent_groups=len(whole.models)))
    yield from attribution_figures.repeat_figures(whole, [answer for batch in repeats for answer in batch])
    yield from attribution_figures.screen_figures(
        [whole, ModelTraceScorer(statistics)], read_answers(corpus / "ragged.jsonl"), LISTS_PER_KIND
    )

    held_out = identity_figures.hold_out(answers)
    repeated = {batch[0].model.id: [answer.numbers for answer in batch] for batch in repeats}
    yield from identity_figures.honest_figures(held_out, whole, repeated)
    yield from identity_figures.swap_figures(held_out)
    yield from identity_figures.half_bank_figures(answers)
    yield identity_figures.resampled_year_figure(held_out)
    yield from channel_figures.channel_figures(whole, other_channels(corpus))
    yield from drift_figures.drift_figures(answers, repeated)

    yield from monitor_figures.cost_figures(held_out, whole, repeated)
    yield from monitor_figures.swap_figures(held_out)
    yield from monitor_figures.mixture_figures(answers, held_out)
    yield from monitor_figures.half_bank_figures(answers)
    yield monitor_figures.absent_model_figure(answers)


def main() -> None:
    corpus = Path(os.environ.get("SERVEDBY_CORPUS", DEFAULT_CORPUS))
    if not (corpus / "unified_reference.jsonl").is_file():
        sys.exit(f"{corpus} holds no unified_reference.jsonl; set SERVEDBY_CORPUS to the corpus's folder")

    print_table(figures(corpus))


if __name__ == "__main__":
    main()
