"""The tokenizer probe against the published `tokenizer_bank.json`."""

import bpe_openai
import pytest

from servedby.bank.loader import read_tokenizer_bank
from servedby.fingerprint.tokenizer import TokenCount, TokenizerRecord, identify, next_probe

CHAT_TEMPLATE = 7


@pytest.fixture(scope="module")
def bank(corpus):
    return read_tokenizer_bank((corpus / "published" / "tokenizer_bank.json").read_bytes(), "published")


def probe(bank, count, model=None):
    """`count` takes a probe, or None for the bare wrapper."""
    seen = [TokenCount(None, count(None))] * 2
    while each := next_probe(bank, record := TokenizerRecord(model=model, observations=tuple(seen))):
        seen.append(TokenCount(each.id, count(each)))
    return identify(bank, record)


@pytest.mark.parametrize(
    ("tokenizer", "model", "claim"),
    [
        ("o200k", "openai/gpt-6-sol", "consistent"),
        ("cl100k", "gpt-4-0613", "consistent"),
        ("cl100k", "gpt-6-sol", "inconsistent"),
        ("o200k", "claude-opus-5", "unpublished"),
    ],
)
def test_a_real_tokenizer_is_identified_and_held_to_the_models_name(bank, tokenizer, model, claim):
    encoding = bpe_openai.get_encoding(f"{tokenizer}_base")

    result = probe(bank, lambda each: len(encoding.encode(bank.message(each))) + CHAT_TEMPLATE, model)

    assert (result.finding, [each.id for each in result.classes]) == ("exact", [tokenizer])
    assert (result.claim, result.hidden_tokens) == (claim, 0)


def test_every_class_is_told_from_all_the_others_in_a_dozen_probes(bank):
    for entry in bank.classes:
        counts = dict(zip(bank.probes, entry.counts, strict=True))

        result = probe(bank, lambda each, counts=counts: 20 + counts.get(each, 0))

        assert [each.id for each in result.classes] == [entry.id]
        assert result.probes <= 12
