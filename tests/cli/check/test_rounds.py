import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from servedby.check.rounds import LiveRound
from servedby.cli.main import app
from servedby.fingerprint import numbers
from servedby.simulator.tokens import tokenizer_of
from tests.support.probing import KEY, MODEL
from tests.support.small_bank import as_lines, batches, outputs
from tests.support.tokenizer_bank import TOY_COUNTERS, tokenizer_bank

OTHER = "sim-dune-max"


def texts(model, count=3, seed=99):
    return [output["text"] for output in outputs(model, count, seed)]


def write_challenges(count=3):
    challenges = [
        {"id": f"c{n}", "prompt": f"List {n}: 300 numbers, 1 to 355.", "expected_count": 300}
        for n in range(count)
    ]
    Path("challenges.json").write_text(json.dumps(challenges))
    return challenges


def test_by_default_one_round_streams_from_responses_into_lmfpds_report(check, provider):
    result = check("--json", "--output", "report.json", "--no-update-check")
    report = result.report
    [entry] = report["rounds"]

    assert result.exit_code == 0
    assert [(r.path, r.body["stream"]) for r in provider.received] == [("/v1/responses", True)] * 3
    assert (report["schema"], report["cancelled"], report["bank"]["models"]) == ("fpd-detection-v1", False, 4)
    assert [report[f"{kind}_rounds"] for kind in ("requested", "completed", "scored")] == [1, 1, 1]
    assert (entry["index"], entry["analysis"]["prediction"], report["identity"]["state"]) == (
        1,
        MODEL,
        "match",
    )
    assert 1e12 < entry["startedAt"] <= entry["finishedAt"] and "error" not in entry

    for challenge, output, sample in zip(
        entry["challenges"], entry["outputs"], entry["samples"], strict=True
    ):
        assert challenge.keys() == {"id", "prompt", "expected_count"}
        assert (
            challenge["expected_count"]
            == output["expected_count"]
            == sample["expectedCount"]
            == sample["count"]
        )
        assert output["text"] == sample["text"] == sample["rawText"]
        assert (sample["state"], sample["responseModel"]) == ("complete", MODEL)

    assert json.loads(Path("report.json").read_text()) == report
    assert Path("report.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("api", "path"),
    [("cc", "chat/completions"), ("chat", "chat/completions"), ("m", "messages"), ("resp", "responses")],
)
def test_flags_win_over_the_variables(check, provider, api, path):
    connection = ["--baseurl", f"{provider.origin}/api/{path}/", "--apikey", KEY, "-m", OTHER, "-a", api]
    result = check(*connection, "-ns", "-e", "high", "-t", "fast", "--count", "1", "--json")
    [request] = provider.received

    assert (request.path, request.body["model"], request.body["stream"]) == (f"/api/{path}", OTHER, False)
    assert "high" in str(request.body) and "fast" in request.body.values()
    assert (result.exit_code, result.report["rounds"][0]["analysis"]["decision"]) == (0, "partial")


def test_a_person_sees_the_ranking_the_most_frequent_model_and_the_verdict(check, provider):
    provider.swap(OTHER)
    result = check("-n", "2")

    assert result.exit_code == 0
    for words in (f"Round 2: {OTHER}", "Similarity", "Families", "calibrated", "Identity: mismatch"):
        assert words in result.stdout
    assert f"Most frequent: {OTHER} (2 of 2" in result.stdout
    assert "Round 2, probe 3" in result.stderr and "probe 3" not in result.stdout


@pytest.mark.parametrize("fault", ["reset", "unauthorized"])
def test_with_no_retries_a_failed_round_stays_failed_and_does_not_stop_the_next(check, provider, fault):
    provider.fault(fault, times=3)
    result = check("-n", "2", "-r", "0", "-a", "responses", "--json")
    failed, scored = result.report["rounds"]

    assert (result.exit_code, provider.probes, result.report["scored_rounds"]) == (1, 6, 1)
    assert failed["error"] and "analysis" not in failed and scored["analysis"]["prediction"] == MODEL
    assert {output["text"] for output in failed["outputs"]} == {""}
    assert all(sample["state"] == "failed" and sample["error"] for sample in failed["samples"])
    assert KEY not in result.output


def test_a_failed_probe_is_sent_once_more_and_the_report_keeps_both_tries(check, provider):
    provider.fault("short_list", times=2)
    result = check("--json")
    earlier = [
        each for sample in result.report["rounds"][0]["samples"] for each in sample["previousAttempts"]
    ]

    assert (result.exit_code, [each["outcome"] for each in earlier]) == (0, ["short_list"] * 2)
    assert len({str(each.body) for each in provider.received}) == 3 and provider.probes == 5


def test_several_models_make_lmfpds_batch_report_which_can_be_read_again(check, provider):
    result = check("-m", f"{MODEL}, {OTHER},", "-m", "sim-dune-mix", "--json", "--output", "batch.json")
    batch = result.report

    assert (batch["schema"], result.exit_code) == ("fpd-detection-batch-v1", 1)
    assert [
        (each["schema"], each["request"]["model"], each["scored_rounds"]) for each in batch["results"]
    ] == [
        ("fpd-detection-v1", model, rounds) for model, rounds in ((MODEL, 1), (OTHER, 1), ("sim-dune-mix", 0))
    ]
    assert "lists no sim-dune-mix; did you mean 'sim-dune-max'?" in result.stderr
    again = check("--input", "batch.json", "--json").report
    assert [each["identity"] for each in again["results"]] == [each["identity"] for each in batch["results"]]


def test_with_no_api_it_finds_one_and_pays_for_no_more_probes(check, provider):
    provider.switch(rejects=["input"])
    result = check("--json")

    assert (result.exit_code, result.report["request"]["api"]) == (0, "chat")
    assert [each.path for each in provider.received] == ["/v1/responses"] * 3 + ["/v1/chat/completions"] * 3
    assert "`-a chat` saves the search" in result.stderr and "failed" not in result.stderr


@pytest.mark.parametrize(("flags", "words"), [([], "Check the base URL"), (["-a", "cc"], "Leave out --api")])
def test_a_404_gets_a_hint(check, monkeypatch, flags, words):
    monkeypatch.setattr("servedby.simulator.provider.dialect_of_path", lambda path: None)
    result = check(*flags)

    assert result.exit_code == 1 and words in result.stderr


def after_drafts(answers):
    """Each answer follows a very long draft, which has no opening tag and reads as another model."""
    drafts = (", ".join(text.strip("[]") for text in texts(OTHER, 6, seed)) for seed in range(len(answers)))
    return [f"{draft}\n</think>\n{text}" for draft, text in zip(drafts, answers, strict=True)]


def test_answers_that_were_stopped_early_are_asked_for_again_before_they_accuse(check, provider, bank_flags):
    write_challenges()
    provider.replay(after_drafts(texts(MODEL, 6)))
    provider.switch(pause=0.0001)
    report = check("--challenges", "challenges.json", "--json", "-r", "0", "--output", "r.json").report

    assert [each["analysis"]["prediction"] for each in report["rounds"][:2]] == [OTHER, MODEL]
    assert report["identity"]["state"] == "match"
    assert ["max_output_tokens" in each.body for each in provider.received] == [False] * 3 + [True] * 3

    assert check("--input", "r.json", "--json").report["identity"] == report["identity"]
    scored = CliRunner().invoke(app, ["score", "r.json", *bank_flags, "--expect", MODEL, "--json"])
    assert json.loads(scored.stdout)["identity"] == report["identity"]


def test_drafts_under_an_apps_prompt_are_not_taken_for_routing(check, provider, monkeypatch):
    write_challenges()
    Path("prompt.txt").write_text("Be brief.")
    send = LiveRound.send

    async def one_side_after_the_other(live, senders, retries, **more):
        tries, answers = {}, texts(MODEL, 6, live.index)
        provider.replay([*answers[:3], *after_drafts(answers[3:])])
        for mode, sender in senders.items():
            await send(live, {mode: sender}, retries, **more)
            tries |= live.tries
        live.tries = tries

    monkeypatch.setattr(LiveRound, "send", one_side_after_the_other)
    provider.switch(pause=0.0001)
    result = check("--challenges", "challenges.json", "--mode", "both", "--system-prompt-file", "prompt.txt")

    assert "Identity: match" in result.stdout and "The two agree" in result.stdout
    assert "route by request" not in result.stdout


def test_the_timeout_is_on_the_first_byte(check, provider):
    provider.fault("silence")
    [entry] = check("--timeout", "0.2", "--json").report["rounds"]

    assert "timed out after 0.2 s" in entry["samples"][0]["error"]
    provider.reset()
    assert check("--timeout", "0").exit_code == 0


def test_strict_mode_cuts_nothing_and_needs_three_answers(check, provider):
    challenges = write_challenges()
    long = [json.dumps(json.loads(text) * 2) for text in texts(MODEL)]
    provider.replay([*long, *long, *long[:2], "No."])

    def first_round(*flags):
        return check("--challenges", "challenges.json", "--json", *flags).report["rounds"][0]

    relaxed, strict, short = first_round(), first_round("-s"), first_round("-s")
    assert relaxed["challenges"] == challenges
    assert {(sample["state"], sample["count"]) for sample in relaxed["samples"]} == {("truncated", 300)}
    assert {(sample["state"], sample["count"]) for sample in strict["samples"]} == {("complete", 600)}
    assert "needs 3 complete answers, and got 2" in short["error"]


def test_an_answer_is_parsed_once(check, monkeypatch):
    check("--json")  # The bank is fitted first, which parses its own answers.
    parsed, find_runs = [], numbers.find_runs
    monkeypatch.setattr(numbers, "find_runs", lambda text: parsed.append(text) or find_runs(text))

    assert (check("--json").exit_code, len(parsed)) == (0, 3)


def test_lists_that_no_model_wrote_leave_a_round_unscored(check, provider):
    provider.replay(str(list(range(start, 350))) for start in (1, 2, 3))
    result = check("--json")

    assert (result.exit_code, result.report["rounds"][0]["analysis"]["decision"]) == (1, "not_model")


def test_a_target_gives_the_connection_and_the_variables_are_ignored(check, provider, monkeypatch):
    monkeypatch.setenv("BASE_URL", f"{provider.origin}/elsewhere")
    Path("key").write_text(KEY)
    upstream = {"url": f"{provider.url}?code=marked-query-secret", "api_key_file": "key"}
    target = {"name": "t", "model": OTHER, "expect": MODEL, "headers": {"X-Team": "marked-header"}}
    Path("c.yaml").write_text(
        json.dumps({"upstreams": {"u": upstream}, "targets": [{"model": MODEL}, target]})
    )

    result = check("--config", "c.yaml", "--target", "t", "--json")

    assert {(r.path, r.body["model"], r.headers["X-Team"]) for r in provider.received} == {
        ("/v1/chat/completions?code=marked-query-secret", OTHER, "marked-header")
    }
    assert result.report["identity"]["state"] == "mismatch" and "marked" not in result.output
    assert f"has u/{MODEL}, t" in check("--config", "c.yaml").error


@pytest.fixture
def bank_at_low_effort():
    published = batches()
    for sample in published[0]["samples"]:
        sample["reasoning_effort"] = "low"
    Path("low.jsonl").write_bytes(as_lines(published))
    return "--bank", "low.jsonl"


def configured(provider, **target):
    upstreams = {"u": {"url": provider.url, "api_key_env": "API_KEY"}}
    Path("c.yaml").write_text(json.dumps({"upstreams": upstreams, "targets": [{"model": MODEL} | target]}))
    return "--config", "c.yaml"


def test_a_target_and_a_scorecard_are_probed_at_the_banks_effort(check, provider, bank_at_low_effort):
    def effort(*flags):
        check(*bank_at_low_effort, "-a", "chat", *flags)
        return provider.received[-1].body.get("reasoning_effort")

    assert effort(*configured(provider)) == effort("--output", "card.html") == "low"
    assert effort(*configured(provider, reasoning_effort="high")) == "high"
    assert effort() is effort(*configured(provider, reasoning_effort="default")) is None


def test_a_body_that_sets_the_reasoning_is_another_effort_live_and_saved(check, provider, bank_flags):
    live = check(*configured(provider, body={"enable_thinking": True}), "--output", "report.json")
    scored = CliRunner().invoke(app, ["score", "report.json", "--expect", MODEL, *bank_flags])

    for result in (live, check("--input", "report.json"), scored):
        assert "these answers had another" in result.stdout
    assert "these answers had another" not in check(*configured(provider)).stdout


def test_both_modes_get_the_same_challenges_and_the_prompt_is_not_kept(check, provider):
    Path("prompt.txt").write_text("Our marked\nprompt.\n", encoding="utf-8-sig", newline="\r\n")
    provider.replay(f"Our marked prompt says {text}" for text in texts(MODEL, 6))
    write_challenges()
    flags = ["--mode", "both", "--system-prompt-file", "prompt.txt", "--challenges", "challenges.json"]
    [entry] = check(*flags, "--json").report["rounds"]

    sent = sorted((r.body.get("instructions", ""), r.body["input"][0]["content"]) for r in provider.received)
    assert sent == [
        (system, c["prompt"]) for system in ("", "Our marked\nprompt.") for c in entry["challenges"]
    ]
    assert entry["comparison"] == {"agree": True, "ambiguous": False, "prompt_tokens": 10}
    assert "marked" not in str(entry["app"])


def test_an_app_side_of_another_family_is_not_dismissed(check, provider):
    Path("prompt.txt").write_text("Be brief.")
    provider.switch(applies_to="with_system_prompt", pool={"sim-basalt-large": 1})
    result = check("--mode", "both", "--system-prompt-file", "prompt.txt", "--output", "report.json")

    assert "may route by request" in result.stdout and "Trust the raw one" not in result.stdout
    assert "Identity: mismatch" in result.stdout
    assert json.loads(Path("report.json").read_text())["rounds"][0]["comparison"]["other_family"] is True


def test_a_lost_region_of_context_is_confirmed_and_saved(check, provider):
    whole = check("--context", "4000")
    assert "recalled 40 of 40 facts" in whole.stdout and "No region was lost" in whole.stdout

    provider.switch(dropped_context=(0.3, 0.6))
    cut = check("--context", "4000", "--output", "report.json")
    context = json.loads(Path("report.json").read_text())["context"]

    assert "A region of the context is lost" in cut.stdout and len(context["checks"]) == 2
    assert check("--input", "report.json").stdout == cut.stdout
    assert provider.requests == 4 + 5


def test_app_mode_sends_nothing_raw_and_says_what_it_is_worth(check, provider):
    Path("prompt.txt").write_text("Be brief.")
    result = check("--mode", "app", "--system-prompt-file", "prompt.txt", "-a", "message")

    assert [request.body["system"] for request in provider.received] == ["Be brief."] * 3
    assert "Confirm with --mode both" in result.stdout


def test_headers_are_sent_and_not_reported(check, provider):
    result = check("-H", "X-Team: marked-team", "--header", "X-Url:http://a:1", "--json")

    assert {(r.headers["x-team"], r.headers["x-url"]) for r in provider.received} == {
        ("marked-team", "http://a:1")
    }
    assert "marked-team" not in result.output


def test_the_tokenizer_stands_apart_and_is_saved(check, provider):
    Path("t.json").write_text(
        json.dumps(tokenizer_bank(TOY_COUNTERS | {"toy": tokenizer_of("sim-aurora").count}))
    )
    provider.switch(hidden_tokens=500)
    result = check("--tokenizer-bank", "t.json", "--max-probes", "6", "--output", "report.json")
    report = json.loads(Path("report.json").read_text())

    assert "Matches toy" in result.stdout and "Hidden input: about" in result.stdout
    assert (provider.requests, len(report["tokenizer"]["observations"])) == (9, 6)
    assert check("--input", "report.json", "--tokenizer-bank", "t.json").stdout == result.stdout
    assert provider.requests == 9

    lacking = check("--tokenizer")
    assert "no tokenizer bank" in lacking.stdout and lacking.exit_code == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-a", "x"], "--api: 'x' is not"),
        (["-b", "no-scheme"], "--base-url: not a URL"),
        (["-b", "{url}/messages", "-a", "cc"], "does not match --api"),
        (["-k", "a\nb"], "--api-key: holds a line break"),
        (["-H", "no-colon"], "--header: give a name"),
        (["-m", " "], "give the model"),
        (["-m", "a,b", "--expect", MODEL], "can't go with several"),
        (["--timeout", "nan"], "--timeout"),
        (["-s", "--count", "2"], "--strict needs --count 3"),
        (["--mode", "both"], "needs --system-prompt-file"),
        (["--mode", "app", "--system-prompt-file", "absent"], "absent: No such file"),
        (["--target", "t"], "--target needs --config"),
        (["--challenges", "challenges.json"], "holds 2 challenges, but --count is 3"),
        (["--tokenizer-bank", "challenges.json"], "challenges.json"),
        (["--bank", "absent"], "absent"),
        (["--output", "."], "is not a file"),
        (["--output", "challenges.json/report"], "cannot write in"),
        (["--input", "challenges.json", "--output", "./challenges.json"], "would be overwritten"),
    ],
)
def test_bad_input_is_refused_before_any_request(check, provider, flags, cause):
    write_challenges(2)
    result = check(*(flag.format(url=provider.url) for flag in flags))

    assert cause in result.error
    assert provider.requests == 0


def test_an_expected_name_that_fits_two_models_is_refused_before_any_request(check, provider, tmp_path):
    shared = [batch | {"request": {"model": "shared-name"}} for batch in batches()[:2]]
    (tmp_path / "two.jsonl").write_bytes(as_lines(shared))

    assert "name one of them" in check("--bank", "two.jsonl", "--expect", "shared-name").error
    assert provider.requests == 0


@pytest.mark.parametrize(
    "flags", [["--what"], ["--count", "4"], ["-t", "slow"], ["--max-probes", "3"], ["-m"]]
)
def test_a_wrong_flag_exits_1_as_in_lmfpd(check, flags):
    assert check(*flags).exit_code == 1
