"""A quick, seeded part of the benchmarks."""

from benchmarks import drift_figures, simulated_year
from benchmarks.accuracy import read_answers


def count(figure):
    return int(figure.measured.split()[0])


def test_drift_on_real_answers_finds_swaps_and_spares_honest_models(corpus):
    batches = [read_answers(path) for path in sorted((corpus / "repeats").glob("*.json"))]
    repeats = {batch[0].model.id: [answer.numbers for answer in batch] for batch in batches}
    answers = read_answers(corpus / "unified_reference.jsonl")

    _, strangers, relatives, honest = drift_figures.drift_figures(answers, repeats, most_pairs=40, shuffles=2)
    assert count(strangers) >= 39
    assert relatives.is_met
    assert count(honest) == 0


def test_a_real_swap_is_one_change_within_nine_answers(corpus):
    answers = read_answers(corpus / "unified_reference.jsonl")

    named, changed, paged = map(count, drift_figures.monitor_figures(answers, most_pairs=15))
    assert min(named, changed) >= 14
    assert paged >= 13


def test_honest_simulated_targets_raise_no_page():
    pages, _, changes, _ = simulated_year.honest_figures(rounds=60, distinct=60, targets=5)
    assert (count(pages), count(changes)) == (0, 0)
