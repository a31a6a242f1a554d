"""The reasoning effort at which a model is probed and judged."""

import json

import pytest

from servedby.bank.bank import BankIndex
from servedby.bank.catalogue import Catalogue
from servedby.bank.reference import read_batch
from servedby.check.saved import load_saved
from servedby.config.schema import Target
from servedby.detectors.base import Context, Policy
from servedby.detectors.identity import is_shifted


def batch(effort, answers=36):
    samples = [{"text": "", "expected_count": 300}] * answers
    return {"model": {"id": "m-1"}, "request": {"reasoning_effort": effort}, "samples": samples}


def index(*batches):
    catalogue = Catalogue()
    list(catalogue.note(read_batch(json.dumps(each), "test") for each in batches))
    return BankIndex({"m-1": catalogue.entry("m-1", 36)})


@pytest.mark.parametrize(
    ("batches", "effort"),
    [
        ([batch("max"), batch("low", 35), batch("high")], "low"),
        ([batch("low", 3), batch("high")], "high"),
        ([batch("default"), batch("high")], None),
    ],
)
def test_probes_go_at_the_cheapest_effort_that_the_bank_knows_well(batches, effort):
    assert index(*batches).probe_effort(Target(model="m-1")) == effort


@pytest.mark.parametrize(
    ("target", "effort"),
    [
        (Target(model="m-1", reasoning_effort="high"), "high"),
        (Target(model="m-1", reasoning_effort="default"), "default"),
        (Target(model="m-1-thinking"), None),
        (Target(model="m-1", body={"thinking": {"type": "enabled"}}), None),
        (Target(model="unlisted"), None),
    ],
)
def test_a_target_that_sets_its_reasoning_keeps_it(target, effort):
    assert index(batch("low")).probe_effort(target) == effort


@pytest.mark.parametrize(
    ("in_bank", "asked", "shifted"),
    [
        ("low", {"reasoning_effort": "low"}, False),
        ("low", {"reasoning_effort": "high"}, True),
        ("low", {}, True),
        (None, {"reasoning_effort": "default"}, False),
        (None, {"sets_reasoning": True}, True),
    ],
)
def test_answers_at_an_effort_that_the_bank_lacks_get_room(in_bank, asked, shifted):
    context = Context(0, 0, Policy("m-1", 1e-4, **asked), None, index(batch(in_bank)).entries)

    assert is_shifted(context, "m-1") is shifted


@pytest.mark.parametrize(
    ("document", "effort"),
    [
        (batch("high", 3), "high"),
        (batch(None, 3), "default"),
        ({"rounds": [batch(None, 3)["samples"]], "request": {"effort": "low"}}, "low"),
        (batch(None, 3)["samples"], None),
    ],
)
def test_saved_answers_bring_their_effort(tmp_path, document, effort):
    (path := tmp_path / "saved.json").write_text(json.dumps(document))

    assert load_saved(path).efforts == (effort,)
