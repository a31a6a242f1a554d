import json

import pytest

from servedby.check.monitor import FALSE_ALARM_RATE
from servedby.check.saved import SavedAnswer
from servedby.detectors import drift, monitor
from servedby.detectors.base import Answer, Context, Policy
from tests.support.cli import run
from tests.support.small_bank import outputs

BASELINE = outputs("sim-aurora-pro", 12)


@pytest.fixture
def compare(tmp_path):
    def compare(baseline, later, *options):
        (tmp_path / "baseline.json").write_text(json.dumps(baseline))
        (tmp_path / "later.json").write_text(json.dumps(later))
        return run("compare", tmp_path / "baseline.json", tmp_path / "later.json", *options)

    return compare


@pytest.mark.parametrize(
    ("model", "state", "count"), [("sim-aurora-pro", "stable", None), ("sim-dune-max", "changed", 6)]
)
def test_a_swap_is_a_change_and_the_same_model_is_not(compare, model, state, count):
    result = compare(BASELINE, outputs(model, 12, seed=1), "--json")
    assert json.loads(result.stdout) == {"state": state, "answers_to_alarm": count}


def test_the_drift_detector_of_serve_alarms_at_the_same_answer(compare):
    later = outputs("sim-aurora-pro", 4, seed=1) + outputs("sim-dune-max", 12)
    context = Context(0, 0, Policy(None, FALSE_ALARM_RATE / drift.DETECTOR.share), None)

    state, alarms = monitor.MonitorState(), []
    for each in BASELINE + later:
        state = monitor.observe_round(state, [Answer(SavedAnswer(**each).numbers())], context).state
        alarms.append(state.verdict.alert("drift") is not None)

    result = json.loads(compare(BASELINE, later, "--json").stdout)
    assert result["answers_to_alarm"] == alarms.index(True) + 1 - len(BASELINE)


def test_a_baseline_of_copies_is_too_small_and_says_why(compare):
    result = compare(BASELINE[:3] * 4, outputs("sim-dune-max", 12))

    assert result.stdout.startswith("learning: too few answers")
    assert "the files hold 3 and 12" in result.stdout
    assert "9 answers repeated an earlier one" in result.stderr
    assert result.returncode == 0
