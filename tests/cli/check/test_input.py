import json
import re
from pathlib import Path

import pytest

from servedby.simulator.models import TWINS
from servedby.simulator.wire import ChatWriter
from tests.support.probing import MODEL
from tests.support.small_bank import batches, outputs, reference


def save(document):
    Path("saved.json").write_text(json.dumps(document, indent=1), encoding="utf-8-sig", newline="\r\n")
    return "saved.json"


@pytest.mark.parametrize("flags", [[], ["-s"], ["--mode", "both", "--system-prompt-file", "prompt.txt"]])
def test_a_report_recomputes_to_itself_with_no_request(check, provider, flags):
    Path("prompt.txt").write_text("Be brief.")
    provider.fault("cut_off", times=1)
    first = check("-n", "2", "--output", "report.json", "--json", *flags)
    sent = provider.requests

    again = check("--input", "report.json", "--json")
    assert again.report | {"created_at": ""} == first.report | {"created_at": ""}
    assert (again.exit_code, provider.requests) == (first.exit_code, sent)


@pytest.mark.parametrize(
    "document",
    [outputs(MODEL), {"outputs": outputs(MODEL)}, {"rounds": [outputs(MODEL)]}, batches(seed=5)[0]],
    ids=["array", "outputs", "report", "batch"],
)
def test_every_form_of_saved_answers_is_ranked(check, document):
    result = check("--input", save(document), "--json")
    assert (result.exit_code, result.report["most_frequent"]["models"]) == (0, [MODEL])


def test_strict_mode_refuses_a_list_that_the_model_did_not_end_both_live_and_saved(check, monkeypatch):
    monkeypatch.setattr(ChatWriter, "end", lambda writer: writer._delta({}, "length"))
    assert check("-a", "cc").exit_code == 0
    live = check("-a", "cc", "-s", "--output", "report.json", "--json")
    again = check("--input", "report.json", "--json")

    assert [run.report["scored_rounds"] for run in (live, again)] == [0, 0]


def test_strict_mode_takes_only_complete_answers(check):
    samples = [{"state": state} for state in ("complete", "truncated", "complete")]
    report = save({"rounds": [{"outputs": outputs(MODEL), "samples": samples}]})
    assert [check("--input", report, *flags).exit_code for flags in ([], ["-s"])] == [0, 1]

    batch = batches(seed=5)[0]
    batch["samples"][0]["completion"] = "truncated"
    assert check("--input", save(batch), "-s", "--json").report["scored_rounds"] == 4


@pytest.mark.parametrize(
    ("raw", "app", "said", "unsaid"),
    [
        (outputs(MODEL), outputs(MODEL, seed=1), "The two agree.", "ambiguous"),
        (outputs(MODEL), outputs("sim-aurora-mini"), "Trust the raw one", "ambiguous"),
        (outputs(MODEL), outputs("sim-dune-max"), "may route by request", "Trust"),
        (outputs(MODEL, 1), outputs("sim-aurora-mini"), "This sample is ambiguous", "agree.\n"),
        (outputs(MODEL), [], "can't be compared", "Trust"),
    ],
)
def test_the_two_modes_are_compared_in_words(check, raw, app, said, unsaid):
    printed = check("--input", save({"rounds": [{"outputs": raw, "app": {"outputs": app}}]})).stdout
    assert said in printed and unsaid not in printed


def test_twins_are_shown_and_counted_as_one_model(check):
    Path("twins.jsonl").write_bytes(reference((MODEL, "sim-dune-max", *TWINS)))
    rounds = [outputs(twin, seed=seed) for seed, twin in enumerate(TWINS * 2, 50)]
    flags = "--input", save({"rounds": rounds}), "--bank", "twins.jsonl", "--expect"

    printed = " ".join(check(*flags, MODEL).stdout.split())
    both = f"{TWINS[0]} or its twin {TWINS[1]}"
    assert f"Most frequent: {both} (4 of 4" in printed
    assert re.search(r"resemble \S+ or its twin", printed)
    assert not re.search(rf"(?<!twin )({'|'.join(TWINS)}) sim-cirrus [\d<>]", printed)
    assert check(*flags, TWINS[1], "--json").report["most_frequent"] == {"models": [TWINS[1]], "rounds": 4}


def test_a_model_that_the_bank_lacks_gets_no_verdict(check):
    assert (
        "The bank lacks private-1" in check("--input", save(outputs(MODEL)), "--expect", "private-1").stdout
    )


@pytest.mark.parametrize(
    "document", [{"rounds": [{"outputs": [{"text": 5}]}]}, {"rounds": [outputs(MODEL)], "tokenizer": 7}, 3]
)
def test_a_malformed_report_is_refused_by_name(check, document):
    assert check("--input", save(document)).error.startswith("saved.json: ")


def test_a_mistyped_expect_is_shown_the_nearest_name(check):
    result = check("--input", save(outputs(MODEL)), "--expect", "sim-auroar-pro")

    assert f"the nearest name in it is {MODEL}" in result.stderr
    assert "Identity: unlisted." in result.stdout
