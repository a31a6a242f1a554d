import subprocess
import sys
import zlib

import numpy as np

from servedby.bank.reference import read_reference, reference_answers
from servedby.fingerprint.screen import is_mechanical
from servedby.simulator.bank import reference_file
from servedby.simulator.models import MODELS, TWINS, make_models
from tests.support.timeline import bank, written_by


def test_a_model_writes_as_many_numbers_as_asked_in_range():
    rng = np.random.default_rng(0)
    for count in (0, 1, 24, 310, 2000):
        numbers = MODELS[TWINS[0]].answer(count, rng)
        assert len(numbers) == count
        assert set(numbers) <= set(range(1, 356))


def test_no_model_passes_for_a_generator():
    rng = np.random.default_rng(0)
    assert not any(is_mechanical(model.answer(292, rng)) for model in make_models(70) for _ in range(3))


def test_one_round_shows_the_family_and_only_one_pair_are_twins():
    for name, model in MODELS.items():
        assert bank().analyse(written_by(name, 3)).results[0].family == model.family
        assert bank().twins(name) == (set(TWINS) - {name} if name in TWINS else set())


def test_the_reference_file_reads_as_a_published_one():
    answers = reference_answers(read_reference(reference_file(make_models(5), 15), "simulated"))

    assert len(answers) == 75
    assert len({answer.environment for answer in answers}) == 5


def test_another_process_writes_the_same_file():
    program = (
        "import zlib; from servedby.simulator import bank, models; "
        "print(zlib.crc32(bank.reference_file(models.MODELS, 3)))"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert int(printed) == zlib.crc32(reference_file(MODELS, 3))
