"""Token counts that are wrong from the first day, against the bank's and a reference's."""

import random
from itertools import cycle, islice

import msgspec
import pytest
from msgspec.structs import replace

from servedby.audit.settings import settings_of
from servedby.bank.catalogue import BankEntry, Catalogue, EffortCounts
from servedby.bank.reference import read_batch, read_reference
from servedby.config.schema import Config, Target, Upstream
from servedby.config.values import HttpUrl
from servedby.detectors.base import Answer
from tests.support.timeline import BASALT, OTHER_TWIN, TWIN, Timeline, written_by

COUNTS = {"one": 140, "two": 180, "three": 150}
THOUGHTS = [1800, 2500, 1900, 3100, 2200, 2000]


def entry(counts, thoughts):
    inputs = {wording: [count] for wording, count in counts.items()}
    return BankEntry(18, (), False, (EffortCounts("low", 18, inputs, [], thoughts),))


ENTRIES = {
    TWIN: entry(COUNTS, THOUGHTS),
    OTHER_TWIN: entry({wording: count + 5 for wording, count in COUNTS.items()}, [0] * 6),
    BASALT: entry({"one": 171, "two": 176, "three": 184}, []),
}


def target(**policy):
    timeline = Timeline(TWIN, **{"reasoning_effort": "low", **policy})
    timeline.entries = ENTRIES
    return timeline


def answer(timeline, count, counted=lambda usual: usual, thought=lambda usual: usual, trusted=None, **claims):
    """The target reports `counted` of the bank's input, and the reference `trusted` of both counts."""
    seed = len(timeline.steps)
    asked = zip(
        cycle(COUNTS), cycle(THOUGHTS), written_by(TWIN, count, seed), written_by(TWIN, count, seed + 500)
    )
    for wording, usual, own, other in islice(asked, count):
        reference = [Answer(other, wording, 0, trusted(COUNTS[wording]), trusted(usual))] if trusted else []
        timeline.observe(
            [Answer(own, wording, 0, counted(COUNTS[wording]), thought(usual), **claims)], reference
        )
    return timeline


@pytest.mark.parametrize(
    ("counted", "words"),
    [
        (lambda usual: usual + 4000, "extra input of about 4000 tokens"),
        (lambda usual: usual + 40, "extra input of about 40 tokens"),
        (lambda usual: usual * 4 // 3, "another tokenizer"),
        (lambda usual: usual + 5, f"{OTHER_TWIN} counts the same way"),
    ],
)
def test_an_odd_input_count_asks_for_more_and_the_ticket_says_what_was_seen(counted, words):
    timeline = answer(target(), 4, counted)

    assert timeline.alerts == {"input_tokens": "ticket"}
    assert words in timeline.verdict.alerts[0].summary
    assert answer(timeline, 12).alerts == {}
    assert not timeline.wants_round
    assert answer(timeline, 1, counted).wants_round


def test_a_targets_own_system_prompt_is_no_extra_input_but_a_later_change_is():
    timeline = answer(target(adds_input=True), 9, lambda usual: usual + 4000)
    assert timeline.alerts == {}
    assert answer(timeline, 4, lambda usual: usual + 4050).alerts == {"input_tokens": "ticket"}


@pytest.mark.parametrize(("extra", "is_ticket"), [(50, False), (4000, True), (5, True)])
def test_another_effort_excuses_only_a_short_prompt_that_no_other_model_explains(extra, is_ticket):
    timeline = answer(
        target(reasoning_effort="high"), 9, lambda usual: usual + extra, lambda usual: 9 * usual
    )
    assert list(timeline.alerts) == ["input_tokens"] * is_ticket


@pytest.mark.parametrize("effort", [None, "default"])
def test_the_default_effort_excuses_no_prompt_if_the_bank_has_that_effort(effort):
    timeline = target(reasoning_effort=effort)
    counts = replace(ENTRIES[TWIN].counts[0], effort=None)
    timeline.entries = ENTRIES | {TWIN: replace(ENTRIES[TWIN], counts=(counts,))}

    assert answer(timeline, 9, lambda usual: usual + 50).alerts == {"input_tokens": "ticket"}


def test_an_eighth_of_the_reasoning_is_a_ticket_until_it_is_put_right():
    timeline = answer(target(), 9, thought=lambda usual: usual // 8)

    assert timeline.alerts == {"reasoning_tokens": "ticket"}
    assert answer(timeline, 36).alerts == {}
    assert len(timeline.events("signal")) == 1


def test_reasoning_names_the_likelier_twin():
    (alert,) = answer(target(), 9, thought=lambda usual: 0).verdict.alerts
    assert OTHER_TWIN in alert.summary


def test_reasoning_that_is_billed_but_not_counted_apart_is_no_ticket():
    assert answer(target(), 12, thought=lambda usual: 0, output_tokens=3000).alerts == {}


def test_accepted_counts_become_the_standard():
    def wrong(timeline, extra):
        return answer(timeline, 12, lambda usual: usual + extra, lambda usual: usual // 8)

    timeline = wrong(target(), 4000)
    assert len(timeline.alerts) == 2
    assert wrong(timeline.accept(), 4000).alerts == {}
    assert wrong(timeline, 5000).alerts == {"input_tokens": "ticket"}


@pytest.mark.parametrize(("own", "tickets"), [(4, 0), (1 / 4, 2)])
def test_a_reference_that_is_asked_alike_outranks_the_bank(own, tickets):
    def scaled(usual):
        return int(usual * own)

    timeline = target(has_reference=True, is_asked_like_reference=True)
    assert len(answer(timeline, 12, scaled, scaled, trusted=lambda usual: 4 * usual).alerts) == tickets


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"body": {"provider": {"order": ["a"]}}}, (False, False, True)),
        ({"body": {"instructions": "Be brief."}}, (True, False, False)),
        ({"body": {"thinking": {"type": "enabled"}}}, (False, True, False)),
        ({"model": "model-2-thinking"}, (False, True, False)),
        ({"reasoning_effort": "high"}, (False, False, False)),
    ],
)
def test_the_settings_that_bear_on_counts(changes, expected):
    vendor = Target(model="model-2", name="vendor", upstream="main")
    reseller = msgspec.structs.replace(vendor, name="reseller", reference="vendor", **changes)

    config = Config(upstreams={"main": Upstream(url=HttpUrl("http://127.0.0.1"))}, targets=(vendor, reseller))
    policy = settings_of(config)["reseller"].policy(None)
    assert (policy.adds_input, policy.sets_reasoning, policy.is_asked_like_reference) == expected


def test_honest_counts_from_other_channels_raise_no_ticket(corpus):
    def entries(batches):
        catalogue = Catalogue()
        return {batch.model.id: catalogue.entry(batch.model.id, 0) for batch in list(catalogue.note(batches))}

    def read(name):
        return read_reference((corpus / name).read_bytes(), name)

    in_bank, tested = entries(read("unified_reference.jsonl")), 0
    repeats = [
        read_batch(path.read_text(encoding="utf-8"), path.name) for path in corpus.glob("repeats/*.json")
    ]
    for model, found in entries([*repeats, *read("other_channels.jsonl")]).items():
        timeline = Timeline(model, has_bank=False, reasoning_effort=found.efforts[0])
        timeline.entries = in_bank
        counts, rng = found.counts[0], random.Random(0)
        inputs = [(wording, count) for wording, each in counts.input_tokens.items() for count in each]

        for (wording, count), numbers in zip(inputs, written_by(TWIN, len(inputs)), strict=True):
            timeline.observe(
                [Answer(numbers, wording, 0, count, rng.choice(counts.reasoning_tokens or [None]))]
            )
            assert timeline.state.memories.input_tokens.odd == {}
            tested += 1
        assert timeline.events("signal") == []
    assert tested > 25
