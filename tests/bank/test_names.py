import pytest

from servedby.bank.names import ModelNames, Resolution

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
    assert NAMES.resolve(name) == Resolution(None)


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
