import pytest

from servedby.bank.names import ModelNames, Resolution
from servedby.dialects.model_names import names_agree

NAMES = ModelNames(
    {
        "acme-opus-4.7": ["acme/acme-opus-4.7"],
        "acme-opus-4.8": [],
        "zed-6-astra": ["zed/zed-6.1-sol"],
        "zed-6": [],
        "deep-v4.1": ["deep/deep-v4.1"],
        "deep-v4.1-1017": ["deep/deep-v4.1"],
        "deep-pro-0813": [],
    }
)


@pytest.mark.parametrize(
    "name",
    [
        "acme-opus-4.7",
        "acme-opus-4-7",
        " ACME-Opus-4_7 ",
        "relay/acme/acme-opus-4.7:free",
        "acme-opus-4-7-20260301",
        "acme-opus-4-7-2026-03-01",
        "acme-opus-4-7-0301",
        "acme-opus-4-7-latest",
        "acme-opus-4-7@20260301",
        "us.acme.acme-opus-4-7-20260301-v1:0",
        "global.acme.acme-opus-4-7-v1",
        "us-gov.acme.acme-opus-4-7-v1:0:200k",
        "acme-opus-4-7-thinking",
        "acme-opus-4-7-20260301-thinking",
        "acme-opus-4-7-thinking-20260301",
        "acme-opus-4-7-thinking-high",
        "acme-opus-4.7-high",
        "acme-opus-4-7[1m]",
        "[official]acme-opus-4-7",
        "【官转】acme/acme-opus-4-7",
        "acme/acme-opus-4.7:exacto",
        "acme/acme-4.7-opus-20260301",
    ],
)
def test_an_api_spelling_resolves_to_the_bank_id(name):
    assert NAMES.resolve(name).model == "acme-opus-4.7"


def test_the_banks_own_aliases_resolve():
    assert NAMES.resolve("zed-6-1-sol-2026-05-05").model == "zed-6-astra"


@pytest.mark.parametrize(
    "name", ["acme-opus", "acme-opus-4", "acme-opus-4.7-mini", "zed-6.1", "ft:zed-6:us", ""]
)
def test_a_name_that_is_merely_similar_is_not_guessed(name):
    resolution = NAMES.resolve(name)
    assert (resolution.model, resolution.candidates) == (None, ())


def test_a_near_miss_gets_the_nearest_ids_as_a_hint():
    assert NAMES.resolve("acme/acme-opsu-4.8").hint.startswith("similar names in the bank: acme-opus-4.8")
    assert NAMES.resolve("whisper").hint == ""


@pytest.mark.parametrize(
    ("bank", "name"),
    [
        (["acme-4.7"], "acme-7.4"),
        (["acme"], "acme-v4"),
        (["mistral"], "mistral-medium"),
        (["kimi-k2"], "kimi-k2-thinking"),
        (["acme-4-thinking"], "acme-4"),
    ],
)
def test_a_suffix_or_an_order_that_changes_the_model_is_kept(bank, name):
    assert ModelNames(dict.fromkeys(bank, ())).resolve(name).model is None


def test_a_mode_that_the_bank_lists_as_a_model_is_that_model():
    names = ModelNames({"acme-4": [], "acme-4-thinking": []})
    assert [names.resolve(name).model for name in ("acme-4-thinking", "acme-4-high")] == [
        "acme-4-thinking",
        "acme-4",
    ]


@pytest.mark.parametrize(
    "bank", [("deepseek-v4-pro",), ("deepseek-v4-pro", "deepseek-v4-pro-0813"), ("acme-4", "acme-4-0813")]
)
def test_a_reused_name_gives_candidates_and_an_id_still_means_its_model(bank):
    names = ModelNames(dict.fromkeys(bank, ()))

    assert names.resolve(bank[0]) == Resolution(None, bank)
    assert [names.resolve_expected(model).model for model in bank] == list(bank)


@pytest.mark.parametrize(
    ("asked", "reported", "same"),
    [
        ("anthropic/claude-sonnet-4.5", "anthropic/claude-4.5-sonnet-20250929", True),
        ("claude-sonnet-4-0", "claude-sonnet-4-20250514", True),
        ("claude-3-opus-latest", "claude-3-opus-20240229", True),
        ("gpt-5-high", "gpt-5-2025-08-07", True),
        ("gpt-5", "gpt-5-mini-2025-08-07", False),
        ("gpt-4o", "gpt-4.1", False),
    ],
)
def test_two_names_are_compared_without_a_bank(asked, reported, same):
    assert names_agree(asked, reported) is same


@pytest.mark.parametrize("name", ["deep-v4.1", "deep/deep-v4.1", "deep-v4-1-20261205"])
def test_a_name_that_has_covered_two_models_names_both(name):
    assert NAMES.resolve(name) == Resolution(None, ("deep-v4.1", "deep-v4.1-1017"))


def test_a_bank_id_given_as_the_expectation_means_that_model():
    assert NAMES.resolve_expected("deep-v4.1").model == "deep-v4.1"
    assert NAMES.resolve_expected("deep-v4-1-1017").model == "deep-v4.1-1017"
    assert NAMES.resolve_expected("deep/deep-v4.1").is_ambiguous


@pytest.mark.parametrize("name", ["deep-pro", "deep-pro-1120"])
def test_a_snapshot_of_another_date_is_only_a_candidate(name):
    assert NAMES.resolve(name) == Resolution(None, ("deep-pro-0813",))
