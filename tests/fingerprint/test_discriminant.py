import numpy as np
import pytest

from benchmarks.attribution_figures import mechanical_list
from servedby.fingerprint.discriminant.scorer import Discriminant, ReferenceAnswer, fit
from servedby.fingerprint.scoring import Decision, Model
from servedby.simulator.models import MODELS, TWINS, make_models
from tests.support.answers import reference, write

PRO, MINI, LARGE = (MODELS[f"sim-{name}"] for name in ("aurora-pro", "aurora-mini", "basalt-large"))
COUNT = tuple(range(1, 311))


@pytest.fixture(scope="module")
def answers():
    return reference(MODELS.values())


@pytest.fixture(scope="module")
def scorer(answers):
    return fit(answers)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def test_a_round_names_its_model_and_ranks_every_other(scorer, rng):
    analysis = scorer.analyse(write(PRO, rng))

    assert (analysis.decision, analysis.prediction, analysis.calibrated) == (Decision.SCORED, PRO.id, True)
    probabilities = [candidate.probability for candidate in analysis.results]
    assert probabilities == sorted(probabilities, reverse=True)
    assert len(probabilities) == len(MODELS)
    assert sum(probabilities) == pytest.approx(sum(analysis.families.values())) == pytest.approx(1)


def test_twins_come_from_the_answers(scorer):
    assert scorer.twins(TWINS[0]) == {TWINS[1]}
    assert scorer.twins(LARGE.id) <= {"sim-basalt-small"}
    assert scorer.twins("not in the bank") == set()


def test_models_that_the_bank_lacks_are_mostly_unknown_with_their_candidates_shown(scorer, rng):
    analyses = [scorer.analyse(write(model, rng)) for model in make_models(20, seed=5)]
    unknown = [analysis for analysis in analyses if analysis.decision is Decision.UNKNOWN]

    assert len(unknown) >= 15
    assert all(analysis.prediction is None and len(analysis.results) == len(MODELS) for analysis in unknown)


def test_identical_answers_count_once(scorer, rng):
    (answer,) = write(PRO, rng, 1)

    analysis = scorer.analyse([answer] * 3)

    assert (analysis.decision, analysis.answers, analysis.duplicates) == (Decision.PARTIAL, 1, 2)
    assert analysis.results == scorer.analyse([answer]).results


def test_a_cached_answer_cut_to_other_counts_is_scored_once(scorer, rng):
    (answer,) = write(PRO, rng, 1)

    analysis = scorer.analyse([answer, answer[:300], answer[:292]])

    assert (analysis.decision, analysis.answers, analysis.duplicates) == (Decision.PARTIAL, 1, 2)


def test_the_same_count_twice_is_no_cache_but_a_majority(scorer, rng):
    analysis = scorer.analyse([COUNT, COUNT, *write(PRO, rng, 1)])

    assert (analysis.decision, analysis.screened, analysis.duplicates) == (Decision.NOT_MODEL, 2, 0)


def test_one_slip_into_counting_is_set_aside_but_a_majority_is_no_model(scorer, rng):
    slip = scorer.analyse([COUNT, *write(PRO, rng, 2)])
    majority = scorer.analyse([COUNT, COUNT[:300], *write(PRO, rng, 1)])

    assert (slip.decision, slip.prediction, slip.screened) == (Decision.PARTIAL, PRO.id, 1)
    assert (majority.decision, majority.results) == (Decision.NOT_MODEL, ())


def test_a_skewed_answer_is_counted_and_left_out_of_the_ranking(scorer, rng):
    skewed = tuple(200 + number * 155 // 355 for number in PRO.answer(300, rng))
    plain = write(PRO, rng, 2)

    analysis = scorer.analyse([skewed, *plain])

    assert (analysis.skewed, analysis.answers, analysis.results) == (1, 2, scorer.analyse(plain).results)
    assert scorer.analyse([skewed]).decision is Decision.UNSCORABLE


def test_no_answer_is_unscorable(scorer):
    assert scorer.analyse([]).decision is Decision.UNSCORABLE


def test_a_bank_model_whose_lists_look_random_is_named_while_a_generator_is_not(answers, rng):
    liking = rng.standard_normal(355)

    def shuffle_with_favourites():
        return tuple((np.argsort(-liking - rng.gumbel(size=355))[:300] + 1).tolist())

    plain = Model("plain", "plain", "Plain", "Plain")
    own = [
        ReferenceAnswer(plain, f"environment-{index // 3}", shuffle_with_favourites()) for index in range(18)
    ]
    scorer = fit([*answers[:72], *own])

    assert scorer.analyse([shuffle_with_favourites() for _ in range(3)]).prediction == "plain"
    for kind in ("generator", "sample of the range"):
        assert scorer.analyse([mechanical_list(kind, rng) for _ in range(3)]).decision is Decision.NOT_MODEL


def test_the_fit_ignores_order_and_copies_and_survives_storage(answers, scorer, rng):
    stored = fit([*reversed(answers), *answers[:5]]).to_bytes()
    round_ = write(PRO, rng)

    assert stored == scorer.to_bytes()
    assert Discriminant.from_bytes(stored).analyse(round_) == scorer.analyse(round_)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: b"\x93\x01\x02\x03"]
)
def test_a_damaged_fit_is_refused(scorer, damage):
    with pytest.raises(ValueError, match="not a fitted discriminant"):
        Discriminant.from_bytes(damage(scorer.to_bytes()))


def test_a_model_with_few_answers_is_not_outvoted_by_a_relative_with_many(rng):
    others = [model for model in MODELS.values() if model is not MINI]
    scorer = fit([*reference(others, 24), *reference([MINI], 6, per_environment=2)])

    leaders = [scorer.analyse(write(MINI, rng)).results[0].model for _ in range(20)]

    assert leaders.count(MINI.id) >= 15


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("models", "per_model", "per_environment"),
    [(1, 1, 3), (1, 9, 3), (2, 1, 3), (2, 9, 3), (3, 2, 1), (8, 3, 3), (8, 9, 9)],
)
def test_a_bank_too_small_to_calibrate_says_so(models, per_model, per_environment, rng):
    scorer = fit(reference(list(MODELS.values())[:models], per_model, per_environment))

    analysis = scorer.analyse(write(PRO, rng))

    assert not analysis.calibrated
    assert sum(candidate.probability for candidate in analysis.results) == pytest.approx(1)


def test_an_empty_bank_is_refused():
    with pytest.raises(ValueError, match="no reference answer"):
        fit([])


def test_a_caricature_of_a_model_is_unknown_although_it_points_that_models_way(scorer, rng):
    favourites = np.argsort(scorer.frequencies(PRO.id))[-60:] + 1
    caricatures = [
        (*answer[:120], *rng.choice(favourites, len(answer) - 120).tolist()) for answer in write(PRO, rng)
    ]

    analysis = scorer.analyse(caricatures)

    assert (analysis.decision, analysis.results[0].model) == (Decision.UNKNOWN, PRO.id)
