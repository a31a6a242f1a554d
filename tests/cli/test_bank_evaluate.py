import json

import pytest

from servedby.simulator.bank import reference_file
from servedby.simulator.models import MODELS, TWINS
from tests.support.cli import run


def bank_of(folder, models, per_model):
    path = folder / "reference.jsonl"
    path.write_bytes(reference_file([MODELS[name] for name in models], per_model))
    return path


def test_the_figures_cover_every_answer_and_name_the_twins(tmp_path):
    path = bank_of(tmp_path, ["sim-aurora-pro", "sim-dune-max", *TWINS], 12)

    result = json.loads(run("bank", "evaluate", "--bank", path, "--json").stdout)

    assert [row["trials"] for row in result["accuracy"]] == [48, 48, 16]
    assert result["accuracy"][2]["correct_or_twin"] == 16
    assert result["twins"] == [list(TWINS)]
    assert result["absent"]["rounds"] == 16


@pytest.mark.parametrize("per_model", [1, 3])
def test_a_tiny_bank_gets_a_report_that_says_what_it_lacks(tmp_path, per_model):
    result = run("bank", "evaluate", bank_of(tmp_path, ["sim-aurora-pro", "sim-dune-max"], per_model))

    assert result.returncode == 0
    assert "Too few answers or environments to calibrate:\n  sim-aurora-pro" in result.stdout


def test_a_bank_of_statistics_has_no_answers_to_hold_out(corpus):
    result = run("bank", "evaluate", corpus / "unified_bank.json")

    assert result.returncode == 1
    assert "needs a unified_reference.jsonl" in result.stderr
