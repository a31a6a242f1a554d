import math
import random

import msgspec
import numpy as np
import pytest

from benchmarks.attribution_figures import mechanical_list
from servedby.fingerprint.discriminant.scorer import fit
from servedby.fingerprint.identity import (
    TOLERATED_UNLIKE,
    Identity,
    IdentityState,
    advance,
    update_identity,
)
from servedby.fingerprint.scoring import STRONGEST_ODDS, Evidence
from servedby.fingerprint.sifting import distinct, sift
from servedby.simulator.models import MODELS, TWINS, make_models
from tests.support.answers import reference, write

MATCH, MISMATCH, UNDECIDED = IdentityState.MATCH, IdentityState.MISMATCH, IdentityState.UNDECIDED
PRO, LARGE = MODELS["sim-aurora-pro"], MODELS["sim-basalt-large"]
RATE = 1 / 8760

HONEST = Evidence(odds=0.001, rival="other", is_unlike=False, fits=True)
FOREIGN = Evidence(odds=STRONGEST_ODDS, rival="other", is_unlike=True, fits=False)


@pytest.fixture(scope="module")
def scorer():
    return fit(reference(MODELS.values(), 30))


@pytest.fixture
def rng():
    return np.random.default_rng(2)


def follow(scorer, rounds, expect=PRO.id):
    """The identity after each round."""
    identity, history = Identity(), []
    for answers in rounds:
        for answer in answers:
            identity = update_identity(identity, answer, scorer, expect, RATE)
        history.append(identity)
    return history


def follow_evidence(rounds, rate=RATE):
    identity, history = Identity(), []
    for round_ in rounds:
        for evidence in round_:
            identity = advance(identity, evidence, rate)
        history.append(identity)
    return history


def states(history):
    return [identity.state for identity in history]


def test_long_honesty_does_not_hide_a_swap_and_match_returns_with_the_model(scorer, rng):
    history = follow(scorer, [write(model, rng) for model in [PRO] * 40 + [LARGE] * 10 + [PRO] * 8])

    assert history[0].state is MATCH
    assert MISMATCH not in states(history[:40])
    assert set(states(history[41:51])) == {MISMATCH}
    assert history[49].suspect == LARGE.id
    assert (history[-1].state, history[-1].foreign_share) == (MATCH, None)


def test_the_state_stops_growing_and_survives_storage(scorer, rng):
    history = follow(scorer, [write(PRO, rng) for _ in range(30)])
    early, late = (msgspec.json.encode(history[index]) for index in (10, -1))

    assert len(late) < 1.3 * len(early)
    assert msgspec.json.decode(late, type=Identity) == history[-1]


def test_a_mixed_pool_is_caught_and_its_share_estimated(scorer, rng):
    last = follow(scorer, [write(PRO, rng, 2) + write(LARGE, rng, 1) for _ in range(15)])[-1]

    assert last.state is MISMATCH
    assert 0.15 < last.foreign_share.low < 1 / 3 < last.foreign_share.high < 0.6


def test_a_twin_is_no_mismatch(scorer, rng):
    history = follow(scorer, [write(MODELS[TWINS[1]], rng) for _ in range(30)], expect=TWINS[0])

    assert MISMATCH not in states(history)
    assert states(history).count(MATCH) > 25


def test_a_substitute_from_outside_the_bank_does_not_stay_a_match(scorer, rng):
    for stranger in make_models(20, seed=5)[::4]:
        history = follow(scorer, [write(model, rng) for model in [PRO] * 2 + [stranger] * 4])
        assert MATCH not in states(history[3:])


def test_a_generator_becomes_a_mismatch_with_no_suspect(scorer, rng):
    lists = [[mechanical_list("generator", rng) for _ in range(3)] for _ in range(3)]

    history = follow(scorer, [write(PRO, rng), *lists])

    assert states(history) == [MATCH, UNDECIDED, UNDECIDED, MISMATCH]
    assert history[-1].suspect is None


def test_a_model_that_slips_into_counting_is_not_accused(scorer, rng):
    rounds = [[tuple(range(1, 290 + index)), *write(PRO, rng, 2)] for index in range(30)]

    assert MISMATCH not in states(follow(scorer, rounds))


def test_a_cached_answer_counts_once_whatever_count_it_is_cut_to(rng):
    (answer,) = write(PRO, rng, 1)

    assert distinct([answer[:count] for count in range(290, 305)]) == [answer[:290]]


def test_a_relay_that_cycles_through_hundreds_of_answers_is_seen(rng):
    stored = [tuple(rng.integers(1, 356, 300).tolist()) for _ in range(500)]

    assert sift(stored[:1], sift(stored, b"").seen).repeated == (0,)


def test_a_lone_foreign_answer_asks_for_more_at_once_and_then_more_often_for_a_while():
    history = follow_evidence([each] for each in [HONEST] * 2 + [FOREIGN] + [HONEST] * 20)

    assert [each.is_in_doubt for each in history[:10]] == [True, False, *[True] * 6, False, False]
    assert [history[at].is_watchful for at in (1, 2, 10, -1)] == [False, True, True, False]


def test_answers_that_fit_no_model_well_are_unusual_and_stop_asking():
    odd = Evidence(odds=0.5, rival="other", is_unlike=False, fits=False)
    first, *_, last = follow_evidence([[odd]] * 50)

    assert (first.is_in_doubt, first.is_unusual) == (True, False)
    assert (last.state, last.is_in_doubt, last.is_unusual) == (UNDECIDED, False, True)


def test_the_same_constant_every_time_becomes_a_mismatch(scorer):
    assert follow(scorer, [[(7,) * 300] * 3] * 3)[-1].state is MISMATCH


@pytest.mark.parametrize(
    ("model", "count", "state"),
    [(PRO, 1, UNDECIDED), (PRO, 2, MATCH), (LARGE, 1, UNDECIDED), (LARGE, 2, UNDECIDED)],
)
def test_two_answers_can_match_but_not_mismatch_and_one_decides_nothing(scorer, rng, model, count, state):
    assert states(follow(scorer, [write(model, rng, count)])) == [state]


def test_no_bank_model_is_blamed_for_a_substitute_from_outside_the_bank(scorer, rng):
    last = follow(scorer, [write(make_models(20, seed=5)[0], rng) for _ in range(5)])[-1]

    assert (last.state, last.suspect) == (MISMATCH, None)


@pytest.mark.parametrize(("bank", "state"), [([PRO], UNDECIDED), ([PRO, LARGE], MATCH)])
def test_identity_takes_a_second_model_in_the_bank(rng, bank, state):
    assert follow(fit(reference(bank)), [write(PRO, rng) for _ in range(3)])[-1].state is state


@pytest.mark.parametrize("expect", [None, "private-model"])
def test_a_model_that_the_bank_lacks_is_unlisted(scorer, rng, expect):
    assert states(follow(scorer, [write(PRO, rng)], expect)) == [IdentityState.UNLISTED]


def test_evidence_about_one_expected_model_is_not_held_against_another(scorer, rng):
    accused = follow(scorer, [write(LARGE, rng) for _ in range(3)])[-1]

    assert accused.state is MISMATCH
    assert update_identity(accused, *write(LARGE, rng, 1), scorer, LARGE.id, RATE).score == 0


def test_a_model_with_three_reference_answers_stays_undecided(rng):
    thin = fit([*reference([PRO], 3), *reference(list(MODELS.values())[2:6], 12)])

    assert set(states(follow(thin, [write(model, rng) for model in [PRO] * 3 + [LARGE] * 3]))) == {UNDECIDED}


@pytest.mark.parametrize("rate", [1, RATE])
def test_two_odd_answers_make_no_mismatch_at_any_rate(rate):
    assert MISMATCH not in states(follow_evidence([[FOREIGN, FOREIGN]], rate))


@pytest.mark.parametrize(("rate", "rounds"), [(RATE, 1), (1e-8, 2)])
def test_a_stricter_rate_asks_for_more_evidence(rate, rounds):
    assert states(follow_evidence([[FOREIGN] * 3] * 3, rate)).index(MISMATCH) + 1 == rounds


def test_a_thin_pool_stays_a_mismatch_through_its_clean_rounds():
    history = follow_evidence(([[FOREIGN, HONEST, HONEST]] + [[HONEST] * 3] * 2) * 30)

    assert set(states(history[30:])) == {MISMATCH}


def test_slight_leans_add_up_only_if_they_are_all_to_one_relative():
    def lean(towards):
        odds = {name: 3.0 if name == towards else 0.2 for name in ("near", "nearer")}
        return Evidence(odds=0.9, rival=towards, is_unlike=False, fits=True, relatives=odds)

    steady = follow_evidence([lean("near")] for _ in range(20))
    wavering = follow_evidence([lean("near"), lean("nearer")] for _ in range(200))

    assert (steady[3].state, steady[3].is_in_doubt) == (UNDECIDED, True)
    assert (steady[-1].state, steady[-1].suspect, steady[-1].foreign_share.high) == (MISMATCH, "near", 1)
    assert set(states(wavering)) == {MATCH}


def test_an_entry_that_is_slightly_off_does_not_add_up_to_a_mismatch():
    """A rival explains one answer in five better, and one in ten is unlike the model: far worse than real."""
    rng = random.Random(0)

    def answer():
        odds = min(rng.lognormvariate(-4, 2.4), STRONGEST_ODDS)
        return Evidence(odds, "other", is_unlike=rng.random() < 0.1, fits=True)

    assert MISMATCH not in states(follow_evidence([answer(), answer(), answer()] for _ in range(5000)))


def test_the_worst_honest_model_passes_a_low_line_no_more_often_than_the_bound():
    """All its odds average exactly 1, and it is unlike itself as often as is tolerated."""
    rng, line, charts, answers = random.Random(0), 6, 4, 20_000
    identity, alarms = Identity(), 0
    for _ in range(answers):
        odds, *near = (30 * (rng.random() < 1 / 30) for _ in range(3))
        evidence = Evidence(
            odds, "other", rng.random() < TOLERATED_UNLIKE, True, dict(zip("ab", near, strict=True))
        )
        identity = advance(identity, evidence, RATE)
        if max([identity.strangeness, *identity.charts.values()]) >= line:
            identity, alarms = Identity(), alarms + 1

    assert 0 < alarms <= charts * answers * math.exp(-line)
