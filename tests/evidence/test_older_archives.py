"""An archive that version 0.2.0 exported from simulated data. Never regenerate it."""

import json
from pathlib import Path

import pytest

from servedby.audit.journal import METHODS
from servedby.errors import UserError
from tests.evidence.conftest import Members

ARCHIVE = Path(__file__).parent.parent / "fixtures" / "0.2.0" / "evidence.zip"


def test_it_opens_with_its_incident_and_each_detector_is_recomputed_or_named(check):
    result = check(Members.of(ARCHIVE.read_bytes()))
    replay, versions = result.replay, result.manifest.methods.detectors

    (incident,) = result.summary.incidents
    assert (incident.served, incident.requests.most) == (["sim-basalt-small"], 4)
    assert (replay.entries, replay.skipped) == (replay.last.position + 1, 0)
    assert replay.recomputed | replay.changed.keys() == versions.keys()
    assert replay.changed.keys() >= {
        kind for kind in versions if versions[kind] != METHODS.detectors.get(kind)
    }
    assert "cached_answers" in replay.recomputed


def test_an_alarm_that_was_added_to_it_is_found(check):
    members = Members.of(ARCHIVE.read_bytes())
    alarm = {"kind": "cached_answers", "severity": "ticket", "since": 1}
    name = "journal/0000000000.json"
    assert json.loads(members[name])["entries"][5]["verdict"]["alarms"] == []

    members.edit(name, lambda segment: segment["entries"][5]["verdict"].update(alarms=[alarm]))
    with pytest.raises(UserError, match=r"entry 5: verdict\.alarms\.cached_answers"):
        check(members.reseal())
