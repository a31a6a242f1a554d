"""What a released version stored must open, whole, in every later one.

Each folder under `fixtures` was written by the version that it is named after, from simulated data: a target
that was swapped and then accepted, a blind rating, a report and an enrolled model. Never regenerate one.
"""

import json
import shutil
from pathlib import Path

import pytest

from servedby.errors import UserError
from servedby.evidence.verify import verify
from tests.evidence.conftest import Members
from tests.support import cli
from tests.support.serving import MODEL

RELEASES = sorted(file.parent for file in Path(__file__).with_name("fixtures").glob("*/report.json"))

pytestmark = pytest.mark.parametrize("stored", RELEASES, ids=lambda folder: folder.name)


def test_the_report_recomputes(stored):
    result = cli.run("check", "--input", stored / "report.json", "--bank", stored, "--json")

    assert result.returncode == 0, result.stderr
    assert [each["analysis"]["results"][0]["model"] for each in json.loads(result.stdout)["rounds"]] == [
        MODEL
    ]


def test_the_archive_has_its_digests_checked_and_names_the_release_that_can_recompute_it(stored, tmp_path):
    result = cli.run("evidence", "verify", stored / "evidence.zip")

    assert result.returncode == 4, result.stderr
    for phrase in (f"flagship: {MODEL} at", "All 5 digests match", f"verify with servedby {stored.name}"):
        assert phrase in result.stdout

    members = Members.of((stored / "evidence.zip").read_bytes())
    members["journal/0000000000.json"] += b" "
    with pytest.raises(UserError, match="changed since the export"):
        verify(members.save(tmp_path / "changed.zip"))


def test_the_enrolled_batch_is_laid_over_the_bank(stored, tmp_path):
    shutil.copytree(stored / "enrolled", tmp_path / "enrolled")
    (batch,) = (stored / "enrolled").iterdir()

    result = cli.run("score", batch, "--bank", stored, "--data-dir", tmp_path, "--json")

    assert {each["analysis"]["results"][0]["model"] for each in json.loads(result.stdout)["rounds"]} == {
        "sim-dune-max"
    }
