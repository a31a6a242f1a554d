"""The published tokenizer bank is not at hand. These banks are built from real and toy tokenizers."""

import asyncio
import itertools
import json

import msgspec
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from servedby.bank.loader import load_tokenizer_bank, read_tokenizer_bank
from servedby.check.tokenizer import TokenizerProbe
from servedby.cli.check.tokenizer_view import print_tokenizer
from servedby.config.schema import BankSettings
from servedby.errors import UserError
from servedby.fingerprint.tokenizer import Claim, TokenizerFinding, TokenizerRecord, identify
from tests.support.site import Site
from tests.support.tokenizer_bank import TEXTS, TOY_COUNTERS, tokenizer_bank

REAL = {
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
    "bert": "google-bert/bert-base-uncased",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}


@pytest.fixture(scope="module")
def real():
    try:
        paths = {name: hf_hub_download(repository, "tokenizer.json") for name, repository in REAL.items()}
    except Exception as error:
        pytest.skip(f"the real tokenizers can't be downloaded: {type(error).__name__}")

    tokenizers = {name: Tokenizer.from_file(path).compile() for name, path in paths.items()}
    return {name: lambda text, t=tokenizer: len(t.encode(text).ids) for name, tokenizer in tokenizers.items()}


class Endpoint:
    def __init__(self, count, hidden=(7,)):
        self.count, self.hidden, self.texts = count, itertools.cycle(hidden), []

    async def __call__(self, text):
        self.texts.append(text)
        tokens = self.count(text)
        return tokens and tokens + next(self.hidden)


def read(document):
    return read_tokenizer_bank(json.dumps(document).encode(), "tokenizers.json")


async def probe(document, endpoint, model="some-model", **options):
    run = TokenizerProbe(read(document), model)
    await run.run(endpoint, **options)
    return run


async def test_each_real_tokenizer_is_identified_in_a_dozen_requests(real):
    for name, count in real.items():
        endpoint = Endpoint(count)
        result = (await probe(tokenizer_bank(real), endpoint, model=name)).result

        assert (result.finding, [match.id for match in result.classes]) == (TokenizerFinding.EXACT, [name])
        assert (result.claim, result.hidden_tokens, result.hidden_varies) == (Claim.CONSISTENT, 0, False)
        assert len(endpoint.texts) == 12


async def test_a_real_tokenizer_that_the_bank_lacks_is_unknown(real):
    for name, count in real.items():
        others = {other: real[other] for other in real if other != name}
        assert (
            await probe(tokenizer_bank(others), Endpoint(count))
        ).result.finding is TokenizerFinding.UNKNOWN


async def test_a_hidden_prompt_is_measured_and_does_not_hide_the_tokenizer(real, capsys):
    run = await probe(tokenizer_bank(real), Endpoint(real["gpt2"], hidden=[407]), model="vendor/BERT")
    print_tokenizer(run.result)

    assert run.result.hidden_tokens == pytest.approx(400, abs=10)
    assert (run.result.classes[0].id, run.result.claim) == ("gpt2", Claim.INCONSISTENT)
    assert "not the tokenizer that this model should have, which is bert" in capsys.readouterr().out


async def test_varying_hidden_input_is_reported_and_accuses_nobody(capsys):
    run = await probe(tokenizer_bank(TOY_COUNTERS), Endpoint(TOY_COUNTERS["bytes"], [50, 52]), model="words")
    print_tokenizer(run.result)

    assert (run.result.classes[0].id, run.result.hidden_varies) == ("bytes", True)
    assert run.result.claim is Claim.UNDECIDED
    assert "Hidden input varies" in capsys.readouterr().out


async def test_the_result_is_recomputed_from_the_saved_record():
    document = tokenizer_bank(TOY_COUNTERS)
    run = await probe(document, Endpoint(TOY_COUNTERS["thirds"]), model="thirds")
    saved = json.loads(msgspec.json.encode(run.record))

    assert (saved["schema"], saved["model"]) == ("fpd-tokenizer-v1", "thirds")
    assert saved["observations"][0] == saved["observations"][-1] == {"probe": None, "tokens": 24}
    assert identify(read(document), msgspec.convert(saved, TokenizerRecord)) == run.result


async def test_the_one_probe_that_separates_two_close_classes_is_found():
    document = tokenizer_bank(
        {**TOY_COUNTERS, "sibling": lambda text: len(text.encode()) + (TEXTS[-1] in text)}
    )
    run = await probe(document, Endpoint(TOY_COUNTERS["bytes"]), max_probes=4)

    assert [match.id for match in run.result.classes] == ["bytes"]
    assert len(run.record.observations) == 4


async def test_one_odd_count_is_near_unless_the_bank_accepts_it():
    document = tokenizer_bank(TOY_COUNTERS)
    document["probes"] = document["probes"][:10]
    for entry in document["classes"]:
        entry["counts"] = entry["counts"][:10]

    def count(text):
        return len(text.encode()) + (TEXTS[2] in text)

    assert (await probe(document, Endpoint(count))).result.finding is TokenizerFinding.NEAR

    document["classes"][0]["alternatives"] = {"2": [document["classes"][0]["counts"][2] + 1]}
    assert (await probe(document, Endpoint(count))).result.finding is TokenizerFinding.EXACT


@pytest.mark.parametrize(
    ("model", "claim"),
    [("Closed-2", Claim.UNPUBLISHED), ("open-1", Claim.CONSISTENT), ("other", Claim.UNLISTED)],
)
async def test_a_name_is_looked_up_among_the_api_models(model, claim):
    api_models = [
        {"pattern": "(?<javascript>only)", "vendor": "a", "class": "words"},
        {"pattern": "^closed-", "vendor": "a", "class": None},
        {"pattern": "^open-", "vendor": "b", "class": "bytes"},
    ]
    run = await probe(tokenizer_bank(TOY_COUNTERS, api_models), Endpoint(TOY_COUNTERS["bytes"]), model)
    assert run.result.claim is claim


@pytest.mark.parametrize(("tokens", "requests", "message"), [(None, 1, "no usage"), (5, 12, "made up")])
async def test_useless_usage_gets_a_plain_message(tokens, requests, message, capsys):
    endpoint = Endpoint(lambda text: tokens)
    print_tokenizer((await probe(tokenizer_bank(TOY_COUNTERS), endpoint)).result)

    assert message in capsys.readouterr().out
    assert len(endpoint.texts) == requests


async def test_a_failing_endpoint_is_given_up_on_and_its_error_is_shown(capsys):
    def count(text):
        if len(endpoint.texts) > 1:
            raise UserError("HTTP 503 \x1b[2J")
        return 20

    endpoint = Endpoint(count)
    run = await probe(tokenizer_bank(TOY_COUNTERS), endpoint)
    print_tokenizer(run.result, run.error)

    assert (len(endpoint.texts), run.result.finding) == (4, TokenizerFinding.INCOMPLETE)
    assert "A request failed: HTTP 503 \N{REPLACEMENT CHARACTER}[2J" in capsys.readouterr().out


async def test_a_cancelled_run_keeps_what_has_arrived():
    def count(text):
        if len(endpoint.texts) > 3:
            raise asyncio.CancelledError
        return len(text.encode())

    endpoint, run = Endpoint(count), TokenizerProbe(read(tokenizer_bank(TOY_COUNTERS)), "bytes")
    with pytest.raises(asyncio.CancelledError):
        await run.run(endpoint)

    assert (len(run.record.observations), run.result.hidden_varies) == (3, None)


async def test_the_tokenizer_bank_comes_from_the_site_if_it_has_one(tmp_path, capsys):
    with Site({"tokenizer_bank.json": json.dumps(tokenizer_bank(TOY_COUNTERS)).encode()}) as site:
        settings = BankSettings(source=site.url)
        assert len((await load_tokenizer_bank(settings, tmp_path)).classes) == 3

        site.publish({})
        assert await load_tokenizer_bank(settings, tmp_path) is None

    print_tokenizer(None)
    assert "no tokenizer bank" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda bank: bank.update(schema="tokenizer-bank-v2"), "tokenizer-bank-v2"),
        (lambda bank: bank["classes"][1]["counts"].pop(), "'thirds' has 15 counts for 16 probes"),
        (lambda bank: bank["probes"][1].update(id="p0"), "'p0' is used twice"),
        (lambda bank: bank.pop("wrapper"), "wrapper"),
    ],
)
def test_a_damaged_tokenizer_bank_is_refused_by_name(damage, cause):
    document = tokenizer_bank(TOY_COUNTERS)
    damage(document)

    with pytest.raises(UserError, match=rf"tokenizers\.json.*{cause}"):
        read(document)
