import json

import pytest

from tests.support.cli import run
from tests.support.small_bank import LISTED, REFERENCE, UNLISTED, as_lines, batches, outputs, reference

MODEL = "sim-aurora-pro"


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    """Options for one bank and one cache, so that it is fitted once."""
    folder = tmp_path_factory.mktemp("bank")
    published = batches()
    for batch in published[:2]:
        batch["request"]["model"] = "shared-name"
    (folder / REFERENCE).write_bytes(as_lines(published))
    return "--bank", folder, "--data-dir", folder


@pytest.fixture
def score(tmp_path, bank):
    def score(rounds, *options):
        (tmp_path / "answers.json").write_text(json.dumps({"rounds": rounds}))
        return run("score", tmp_path / "answers.json", *bank, *options)

    return score


def test_json_has_every_round_and_every_candidate(score):
    counting = [{"text": str(list(range(start, start + 300))), "expected_count": 300} for start in (1, 2, 3)]
    result = score(
        [outputs(MODEL), outputs(MODEL, 1, seed=1), counting, [{"text": "", "expected_count": 300}]], "--json"
    )
    document = json.loads(result.stdout)
    analyses = [entry["analysis"] for entry in document["rounds"]]

    assert [analysis["decision"] for analysis in analyses] == ["scored", "partial", "not_model", "unscorable"]
    assert analyses[0]["prediction"] == analyses[0]["results"][0]["model"] == MODEL
    assert {candidate["model"] for candidate in analyses[0]["results"]} == set(LISTED)
    assert "identity" not in document
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("expect", "state"),
    [
        ("Vendor/sim-aurora-pro-20260101", "match"),
        ("sim-dune-max", "mismatch"),
        ("no-such-model", "unlisted"),
    ],
)
def test_expect_takes_an_api_name_and_covers_all_rounds(score, expect, state):
    result = score([outputs(MODEL, 9)], "--expect", expect, "--json")
    identity = json.loads(result.stdout)["identity"]

    assert identity["state"] == state
    assert list(identity) == ["state", "expected", "suspect", "foreign_share"]


def test_expect_never_guesses_between_two_models(score):
    result = score([outputs(MODEL)], "--expect", "shared-name")

    assert result.returncode == 1
    assert "could be sim-aurora-pro or sim-basalt-large" in result.stderr


def test_an_answer_repeated_across_rounds_counts_once(score):
    [answer] = outputs(MODEL, 1)
    result = score(
        [[answer | {"expected_count": count}] for count in range(292, 298)], "--expect", "sim-dune-max"
    )

    assert "5 answers repeated an earlier one" in result.stdout
    assert "Identity: undecided." in result.stdout


def test_people_get_families_similarity_calibration_and_a_verdict_in_words(score):
    text = score([outputs(MODEL, 6)], "--expect", "sim-dune-max").stdout

    for part in (
        f"Round 2: {MODEL}",
        "Similarity",
        "Families: sim-aurora",
        "are calibrated",
        f"resemble {MODEL}",
    ):
        assert part in text


def test_a_local_bank_needs_no_writable_data_folder(tmp_path):
    (tmp_path / REFERENCE).write_bytes(reference())
    (tmp_path / "answers.jsonl").write_bytes(reference(LISTED[:2], seed=5))
    options = "--bank", tmp_path / REFERENCE, "--data-dir", tmp_path / REFERENCE / "data", "--json"
    rounds = json.loads(run("score", tmp_path / "answers.jsonl", *options).stdout)["rounds"]

    assert [entry["analysis"]["prediction"] for entry in rounds] == [LISTED[0]] * 5 + [LISTED[1]] * 5


def test_a_damaged_answer_gives_no_verdict(score):
    def doubled(answer):
        return answer | {"text": "".join(2 * f"{piece} " for piece in answer["text"].strip("[]").split())}

    result = score(
        [[doubled(each) for each in outputs(MODEL, seed=seed)] for seed in range(4)], "--expect", MODEL
    )

    text = " ".join(result.stdout.split())
    assert "Set aside as damaged: 12 answers that had chunks that came twice." in text
    assert text.count("no usable answer") == 4
    assert "Identity: undecided" in text


def test_an_unknown_round_shows_no_probability_and_is_no_match(score):
    text = score([outputs(UNLISTED)], "--expect", "sim-dune-max").stdout

    assert "unknown" in text
    assert "%" not in text.partition("Identity")[0]
    assert "Identity: match" not in text
