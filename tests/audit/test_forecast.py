import re

import pytest
import yaml

from servedby.audit.budget import ProbeSize
from servedby.audit.forecast import forecast
from servedby.bank.bank import BankIndex
from servedby.bank.catalogue import BankEntry, EffortCounts
from servedby.config.loading import load_config

LOW = EffortCounts("low", 2, {"wording": [200]}, [700, 900])
DEFAULT = EffortCounts(None, 1, {}, [4800])
BANK = BankIndex(
    {"both-1": BankEntry(3, (), False, (LOW, DEFAULT)), "low-1": BankEntry(2, (), False, (LOW,))}
)


@pytest.fixture
def expect(tmp_path):
    def expect(model, history=None, **target):
        config = {
            "upstreams": {"main": {"url": "http://a.example"}},
            "targets": [{"name": model, "model": model, **target}],
        }
        (tmp_path / "servedby.yaml").write_text(yaml.safe_dump(config | {"currency": "EUR"}))
        return forecast(load_config(tmp_path / "servedby.yaml"), BANK, history)

    return expect


def test_a_model_that_the_bank_has_measured_gets_one_figure_at_the_banks_effort(expect):
    expected = expect("both-1", price={"input": 10, "output": 100})

    figure = "792 probes and 0.8 million tokens, which is 65 EUR"
    assert expected.summary == f"Expected monthly cost: {figure}."
    assert expected.notes == (f"both-1: {figure}, going by the bank's answers at low effort.",)


def test_a_target_that_has_been_audited_gets_the_figure_of_its_own_probes(expect):
    expected = expect("unknown", history={"unknown": ProbeSize(200, 2300, measured=5)})

    assert expected.notes == ("unknown: 792 probes and 2.0 million tokens, going by its own latest probes.",)


@pytest.mark.parametrize(("model", "tokens"), [("unknown", "0.7 to 4.9"), ("both-1-thinking", "0.7 to 4.8")])
def test_any_other_gets_a_range(expect, model, tokens):
    assert f"792 probes and {tokens} million tokens, depending on" in expect(model).summary


@pytest.mark.parametrize(
    "budget", [{"cost_per_day": 0.5}, {"tokens_per_day": 10_000}, {"probes_per_day": 12}]
)
def test_a_range_under_a_cap_rises_or_is_one_figure(expect, budget):
    expected = expect("unknown", interval="5m", budget=budget, price={"input": 1, "output": 10})

    ranges = re.findall(r"([\d.]+) to ([\d.]+)", expected.summary.replace(",", ""))
    assert ranges and all(float(least) < float(most) for least, most in ranges)
    assert "The schedule alone exceeds" in expected.warnings[0]


def test_follow_ups_and_context_checks_are_included(expect):
    expected = expect(
        "both-1", reasoning_effort="low", follow_up={"key": "app"}, context_check={"tokens": 50_000}
    )

    assert "942 probes and 4.2 million tokens" in expected.summary
    assert "120 follow-ups" in expected.notes[0] and "30 context checks" in expected.notes[0]
    assert (
        "do not fit in tokens_per_day" in expect("unknown", context_check={"tokens": 2_000_000}).warnings[0]
    )
