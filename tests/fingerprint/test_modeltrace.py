import json

import msgspec
import numpy as np
import pytest

from benchmarks.accuracy import read_answers
from servedby.fingerprint.identity import IdentityState, identity_of
from servedby.fingerprint.modeltrace import ModelTraceBank, ModelTraceScorer
from servedby.fingerprint.numbers import read_answer
from servedby.fingerprint.scoring import Decision


@pytest.fixture
def document(corpus):
    return json.loads((corpus / "unified_bank.json").read_bytes())


@pytest.fixture
def rounds(corpus):
    vectors = json.loads((corpus / "modeltrace_vectors.json").read_bytes())
    return [([read_answer(o["text"], o["expected_count"]) for o in one["outputs"]], one) for one in vectors]


def scorer_of(document):
    return ModelTraceScorer(msgspec.convert(document, ModelTraceBank))


def test_scores_and_probabilities_are_the_published_formulas(document, rounds):
    scorer = scorer_of(document)

    for answers, expected in rounds:
        results = scorer.analyse(answers).results
        assert {r.model: r.score for r in results} == pytest.approx(expected["scores"], abs=1e-9, rel=0)
        assert {r.model: r.probability for r in results} == pytest.approx(
            expected["probabilities"], abs=1e-9, rel=0
        )


def test_similarity_is_one_minus_the_jensen_shannon_distance(document, rounds):
    answers, _ = rounds[2]
    entry = document["models"][0]
    pooled = np.bincount(np.concatenate(answers), minlength=356)[1:] / sum(map(len, answers))
    shares = (np.array(entry["counts"]) + 0.5) / (sum(entry["counts"]) + 177.5)

    def entropy(distribution):
        return -sum(share * np.log2(share) for share in distribution if share)

    divergence = entropy((pooled + shares) / 2) - (entropy(pooled) + entropy(shares)) / 2
    found = {r.model: r.similarity for r in scorer_of(document).analyse(answers).results}
    assert found[entry["id"]] == pytest.approx(1 - divergence**0.5, abs=1e-9)


def test_a_count_is_not_attributed(document):
    assert scorer_of(document).analyse([tuple(range(1, 311))]).decision is Decision.NOT_MODEL


def test_an_old_bank_with_no_family_accuracy_or_nuisance_still_scores(document, rounds):
    for entry in document["models"]:
        del entry["family"], entry["family_name"]
    document["calibration"]["3"]["cv_accuracy"] = None
    document["robust"]["hellinger"]["nuisance_basis"] = []

    analysis = scorer_of(document).analyse(rounds[2][0])

    assert (analysis.decision, analysis.calibrated) == (Decision.SCORED, False)
    assert {"gpt", "claude"} <= analysis.families.keys()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda bank: bank.update(schema="absolute-dominance-v6-bank"), "absolute-dominance-v6-bank"),
        (lambda bank: bank["robust"]["model_order"].reverse(), "model_order"),
        (lambda bank: bank["models"][0]["counts"].pop(), "counts"),
        (lambda bank: bank["robust"]["hellinger"]["centroids"].pop(), "hellinger.centroids"),
        (lambda bank: bank["robust"]["hellinger"].update(feature_scale=[0] * 355), "feature_scale"),
        (
            lambda bank: bank["robust"]["ordered_blocks"].update(environment_centroids=[]),
            "environment_centroids",
        ),
        (lambda bank: bank["calibration"].pop("2"), "beta for 2"),
    ],
)
def test_a_damaged_bank_is_refused_with_its_cause(document, damage, cause):
    damage(document)

    with pytest.raises(ValueError, match=cause):
        scorer_of(document)


def test_identity_holds_for_repeats_and_fails_for_every_other_family(corpus, document):
    scorer = scorer_of(document)

    paths = list((corpus / "repeats").glob("*.json"))
    assert paths

    for path in paths:
        answers = read_answers(path)
        writer = answers[0].model
        for expect in (model for model in scorer.models if model == writer or model.family != writer.family):
            identity = identity_of([answer.numbers for answer in answers], scorer, expect.id, 1 / 8760)

            assert (identity.state is IdentityState.MATCH) == (expect.id == writer.id), expect.id
