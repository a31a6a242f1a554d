"""What a released version stored must open, whole, in every later one.

Each folder under `fixtures` was written by the version that it is named after, from simulated data: a target
that was swapped and then accepted, a blind rating, a report and an enrolled model. Never regenerate one.
"""

import json
import math
import shutil
from pathlib import Path

import pytest

from servedby.audit.journal import METHODS
from servedby.evidence.verify import verify
from tests.support import cli
from tests.support.rig import Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL

RELEASES = sorted(Path(__file__).with_name("fixtures").iterdir())
TARGET = "/api/v1/targets/flagship"

pytestmark = pytest.mark.parametrize("stored", RELEASES, ids=lambda folder: folder.name)


def holds(found, expected):
    """Later versions may add fields."""
    if isinstance(expected, dict):
        return all(key in found and holds(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(holds, found, expected))
    if isinstance(expected, float):  # The last digits of a computed figure differ between Pythons.
        return math.isclose(found, expected, rel_tol=1e-12)
    return found == expected


async def test_the_database_opens_with_its_history_and_its_audit_goes_on(
    stored, tmp_path, provider, monkeypatch
):
    expected = json.loads((stored / "database.json").read_text())
    (tmp_path / "data").mkdir()
    shutil.copy(stored / "servedby.db", tmp_path / "data")
    shutil.copy(stored / "unified_reference.jsonl", tmp_path)

    monkeypatch.setenv("BLIND_TOKEN", "token")
    rig = Rig(tmp_path, hourly(tmp_path, provider.url, blind={"token_env": "BLIND_TOKEN"}))
    rig.clock.passed = expected["now"] - rig.clock.now()
    provider.swap(IMPOSTOR)

    async with rig:
        assert holds(await rig.target(), expected["target"])
        assert holds((await rig.get(f"{TARGET}/events"))["items"], expected["events"])
        assert holds(await rig.get("/api/v1/blind/ratings"), expected["ratings"])

        rounds = (await rig.get(f"{TARGET}/rounds?limit=200"))["items"]
        assert len(rounds) == expected["target"]["counters"]["rounds"]
        assert all(probe["text"] for each in rounds for probe in each["cause"]["probes"])

        later = await rig.next_round()

    assert later["counters"]["rounds"] > len(rounds)
    assert holds(later["verdict"], {"attribution": IMPOSTOR, "attribution_changes": 1, "alarms": []})


def test_the_report_recomputes(stored):
    result = cli.run("check", "--input", stored / "report.json", "--bank", stored, "--json")

    assert result.returncode == 0, result.stderr
    assert [each["analysis"]["results"][0]["model"] for each in json.loads(result.stdout)["rounds"]] == [
        MODEL
    ]


def test_the_evidence_verifies_and_replays_for_as_long_as_the_method_is_the_same(stored):
    result = verify(stored / "evidence.zip")

    assert result.summary.subject.model == MODEL
    if result.manifest.methods == METHODS:
        assert result.replay.last.verdict.attribution == IMPOSTOR


def test_the_enrolled_batch_is_laid_over_the_bank(stored, tmp_path):
    shutil.copytree(stored / "enrolled", tmp_path / "enrolled")
    (batch,) = (stored / "enrolled").iterdir()

    result = cli.run("score", batch, "--bank", stored, "--data-dir", tmp_path, "--json")

    assert {each["analysis"]["results"][0]["model"] for each in json.loads(result.stdout)["rounds"]} == {
        "sim-dune-max"
    }
