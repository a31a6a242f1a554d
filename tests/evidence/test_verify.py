import dataclasses
import itertools
import json
import re

import pytest

from servedby.detectors.table import DETECTORS
from servedby.errors import UserError
from tests.evidence.conftest import APP_KEY, APP_PROMPT, HEADER_KEY, Members
from tests.evidence.test_export import download
from tests.support import cli
from tests.support.rig import Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, PROBE_KEY

FIRST, SECOND, FIRST_PROBES = "journal/0000000000.json", "journal/0000000004.json", "probes/0000000000.json"


def first_probe(segment):
    return segment["entries"][0]["cause"]["probes"][0]


def attribution_in(segment):
    return segment["state"]["memories"]["attribution_changed"]


def with_one_number_changed(text):
    return re.sub(r"\d+", lambda number: str((int(number[0]) + 100) % 355 + 1), text, count=1)


def test_every_verdict_recomputes_through_a_new_bank_a_swap_and_an_acceptance(members, check):
    replay = check(members).replay

    assert (len(replay.banks), replay.trusted_states) == (2, [])
    assert replay.entries == replay.last.position + 1
    assert replay.last.verdict.attribution == "sim-basalt-large" and replay.last.verdict.accepted


def test_a_short_period_starts_from_a_state_that_is_said_to_be_trusted(archives, check):
    result = check(Members.of(archives["10m"]))

    assert result.replay.trusted_states[0] > 0
    assert result.summary.rounds < result.replay.last.position


@pytest.mark.parametrize("kind", ["padded_bill", "attribution_changed", "identity_mismatch"])
async def test_a_fault_that_has_passed_is_named_and_all_else_recomputes(tmp_path, provider, check, kind):
    detector, calls = DETECTORS[kind], itertools.count(1)

    def sometimes(*arguments):
        if next(calls) % 4 == 0:
            raise MemoryError
        return detector.step(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(DETECTORS, kind, dataclasses.replace(detector, step=sometimes))
        async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
            await rig.idle()
            provider.swap(IMPOSTOR)
            await rig.next_round()
            members = Members(await download(rig))

    replay = check(members).replay
    assert (replay.failed.keys(), replay.entries) == ({kind}, replay.last.position + 1)
    if kind == "padded_bill":
        result = cli.run("evidence", "verify", str(tmp_path / "evidence.zip"))
        assert result.returncode == 4 and "padded_bill had failed on" in result.stdout

    members.edit(FIRST, lambda it: it["entries"][-1]["verdict"].update(attribution="another"))
    with pytest.raises(UserError, match=r"verdict\.attribution is recorded as 'another'"):
        check(members.reseal())


def test_the_archive_holds_requests_ids_and_totals_but_no_key_and_no_apps_text(members):
    probe, summary = json.loads(members[FIRST_PROBES])[0], json.loads(members["summary.json"])

    assert probe["request"]["model"] == MODEL and probe["request"]["messages"][0]["content"]
    assert probe["request_id"].encode() in members["report.html"]
    assert summary["traffic"]["requests"] == summary["probes"]["refusal"] == 1
    assert b"does not prove" in members["report.html"]
    for private in (PROBE_KEY, APP_KEY, APP_PROMPT, HEADER_KEY):
        assert not any(private.encode() in data for data in members.values())


def test_one_changed_number_fails_however_carefully_the_rest_was_made_to_match(members, check):
    changed = with_one_number_changed(first_probe(json.loads(members[FIRST]))["text"])

    members.edit(FIRST_PROBES, lambda probes: probes[0].update(answer=changed))
    with pytest.raises(UserError, match=f"{FIRST_PROBES}: changed since the export"):
        check(members)
    with pytest.raises(UserError, match=f"{FIRST_PROBES}: round 0: `answer` is not the journal's"):
        check(members.reseal())

    members.edit(FIRST, lambda segment: first_probe(segment).update(text=changed))
    with pytest.raises(UserError, match=rf"{FIRST}: entry 0: analysis\.results.* is recorded as"):
        check(members.reseal())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (FIRST, lambda it: it["entries"][1]["verdict"].update(identity="mismatch"), "1: verdict.identity"),
        (FIRST, lambda it: it["entries"][0].update(events=[]), "entry 0: events"),
        (FIRST, lambda it: it["entries"].pop(1), "missing or out of order"),
        (FIRST, lambda it: it.update(entries=[]), "missing or out of order"),
        (FIRST, lambda it: it["entries"][0].update(at=1e300), "no date"),
        (FIRST, lambda it: it["entries"][0].update(bank="0" * 64), "missing from the archive"),
        (FIRST, lambda it: it["entries"][0]["cause"].update(probes=[first_probe(it)] * 4), "more than 3"),
        (FIRST, lambda it: it["entries"][0]["cause"]["policy"].update(false_alarm_rate=-1), FIRST),
        (SECOND, lambda it: attribution_in(it)["settled"].pop(), "the monitor's state"),
        (SECOND, lambda it: attribution_in(it).update(settled=["AAAA"] * 2001), "more than the limit"),
        (FIRST_PROBES, lambda it: it[0].update(request_id="req_other"), "`request_id` is not"),
        (FIRST_PROBES, lambda it: it[0]["request"].update(model="other"), "`request` is not"),
        ("summary.json", lambda it: it["subject"].update(host="api.example.com"), "its host is not the one"),
        (FIRST_PROBES, lambda it: it[0].update(endpoint="api.example.com"), "`endpoint` is not"),
        (
            FIRST,
            lambda it: it["entries"][1].update(cause={"kind": "restart"}),
            "entry 1 changes the endpoint",
        ),
        ("summary.json", lambda it: it.update(rounds=1), "summary.json: rounds"),
        ("summary.json", lambda it: it["subject"].update(model="other"), "summary.json: .*model"),
    ],
)
def test_other_edits_fail_by_name_although_the_manifest_matches(members, check, name, change, message):
    members.edit(name, change)
    with pytest.raises(UserError, match=message):
        check(members.reseal())


def test_one_bank_cannot_stand_in_for_another(members, check):
    one, other = (name for name in members if name.startswith("banks/"))
    members[one] = members[other]
    with pytest.raises(UserError, match="not the bank that the journal names"):
        check(members.reseal())


def test_another_machines_rounding_is_tolerated(members, check, tmp_path):
    def nudge(segment):
        for candidate in segment["entries"][0]["analysis"]["results"]:
            candidate["score"] += 2e-4

    members.edit(FIRST, nudge)
    path = members.reseal().save(tmp_path / "evidence.zip")

    # On x86 this makes OpenBLAS sum as a much older processor would.
    result = cli.run("evidence", "verify", path, env={"OPENBLAS_CORETYPE": "Nehalem"})
    assert result.returncode == 0, result.stderr
    assert "every verdict recomputes" in result.stdout and "does not prove" in result.stdout


def test_a_period_that_spans_an_upgrade_is_neither_passed_nor_called_forged(members, tmp_path):
    members.edit(FIRST, lambda it: it["entries"][0].update(methods={"monitor": 0, "fit": 1}))
    members.reseal()

    result = cli.run("evidence", "verify", members.save(tmp_path / "mixed.zip"))

    assert (result.returncode, "from before an upgrade" in result.stdout) == (4, True)


def test_another_methods_verdicts_are_neither_passed_nor_called_forged(members, check, tmp_path):
    members[FIRST] = b'{"a shape": "that this release does not know"}'
    members.reseal().edit("manifest.json", lambda it: it.update(methods={"monitor": 0, "fit": 1}))

    result = cli.run("evidence", "verify", members.save(tmp_path / "old.zip"))
    assert result.returncode == 4
    assert "digests match" in result.stdout and "another method (monitor 0, fit 1)" in result.stdout

    members[FIRST] += b" "
    with pytest.raises(UserError, match="changed since the export"):
        check(members)


def made_by_older(members, *kinds):
    """The archive as a release would have written it in which these detectors had another version."""

    def age(document):
        for each in document.get("entries", [document]):
            each["methods"]["detectors"].update(dict.fromkeys(kinds, 0))

    for name in ("manifest.json", *(name for name in members if name.startswith("journal/"))):
        members.edit(name, age)
    return members.reseal()


def test_a_changed_detector_is_named_and_the_others_still_catch_an_edit(members, check, tmp_path):
    members.edit(SECOND, lambda it: it["state"]["memories"].update(padded_bill="a shape of the past"))
    made_by_older(members, "padded_bill")

    result = cli.run("evidence", "verify", members.save(tmp_path / "older.zip"))
    agreeing, changed = result.stdout.split("have changed since")
    assert (result.returncode, "identity_mismatch" in agreeing, "padded_bill" in agreeing) == (4, True, False)
    assert ": padded_bill." in changed

    members.edit(FIRST, lambda it: it["entries"][1]["verdict"].update(identity="mismatch"))
    with pytest.raises(UserError, match=r"entry 1: verdict\.identity"):
        check(members.reseal())


def test_a_detector_that_reads_a_changed_one_is_not_recomputed(members, check):
    replay = check(made_by_older(members, "attribution_changed")).replay

    assert {"attribution_changed", "identity_mismatch"} <= replay.changed.keys()
    assert "cached_answers" in replay.recomputed


def test_several_processes_find_what_one_does(members, check, monkeypatch):
    alone = check(members).replay
    monkeypatch.setattr("servedby.evidence.verify.BYTES_FOR_A_PROCESS", 1)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    shared = check(members).replay

    assert (shared.entries, shared.last, shared.banks) == (alone.entries, alone.last, alone.banks)
