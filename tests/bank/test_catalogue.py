import json

from servedby.bank.catalogue import Catalogue
from servedby.bank.reference import read_batch
from servedby.fingerprint.challenges import Wording

WORDING = Wording.of("Give {count} numbers.")


def sample(usage, count=300, **fields):
    return {
        "expected_count": count,
        "prompt": WORDING.challenge(count).prompt,
        "text": "",
        "usage": usage,
    } | fields


def batch(effort, *samples):
    document = {"model": {"id": "m"}, "request": {"reasoning_effort": effort}, "samples": samples}
    return read_batch(json.dumps(document), "a test")


def entry(*published, enrolled=()):
    catalogue = Catalogue()
    list(catalogue.note(published))
    list(catalogue.note(enrolled, enrolled=True))
    return catalogue.entry("m", 0)


def test_counts_are_kept_by_effort_in_either_spelling_and_from_enrolled_batches():
    chat = {
        "prompt_tokens": 140,
        "completion_tokens": 900,
        "completion_tokens_details": {"reasoning_tokens": 40},
    }
    responses = {
        "input_tokens": 141,
        "output_tokens": 5000,
        "output_tokens_details": {"reasoning_tokens": 4000},
    }

    held = entry(
        batch(None, sample(responses), sample(chat, reasoning_effort="low")),
        enrolled=[batch("low", sample(chat))],
    )

    assert held.efforts == ("low", None)
    assert (held.counts_at("low").output_tokens, held.counts_at("low").reasoning_tokens) == (
        [900, 900],
        [40, 40],
    )
    assert held.counts_at(None).reasoning_tokens == [4000]
    assert held.counts_at("high") is None
    assert held.input_tokens(WORDING.id) == [140, 140, 141]


def test_only_clean_prompts_count_and_a_short_list_gives_only_its_input():
    held = entry(
        batch(
            "low",
            sample({"input_tokens": 900, "output_tokens": 800}, system_prompt="Be brief."),
            sample({"input_tokens": 140, "output_tokens": 400}, count=220),
            sample({"input_tokens": 0, "output_tokens": 0}),
            sample({"input_tokens": "many"}),
            sample(None),
        )
    )

    assert held.input_tokens(WORDING.id) == [140]
    assert (held.counts_at("low").output_tokens, held.counts_at("low").reasoning_tokens) == ([], [])


def test_reasoning_counts_from_every_list_that_is_nearly_as_long_as_a_probes():
    usage = {"output_tokens": 900, "output_tokens_details": {"reasoning_tokens": 40}}
    counts = entry(batch("low", *(sample(usage, count) for count in (50, 220, 300)))).counts_at("low")

    assert (counts.output_tokens, counts.reasoning_tokens) == ([900], [40, 40])
