import pytest
import yaml
from typer.testing import CliRunner

from servedby.bank.loader import load_bank
from servedby.cli.main import app
from servedby.config.schema import BankSettings
from tests.support.site import Site
from tests.support.small_bank import REFERENCE, UNLISTED, reference


@pytest.fixture
def check(tmp_path):
    (tmp_path / REFERENCE).write_bytes(reference())

    def check(source=REFERENCE, **target):
        config = {
            "upstreams": {"main": {"url": "http://127.0.0.1:9"}},
            "targets": [{"model": "m", **target}],
            "bank": {"source": source},
            "data_dir": "data",
        }
        (tmp_path / "servedby.yaml").write_text(yaml.safe_dump(config))
        result = CliRunner().invoke(app, ["config", "check", str(tmp_path / "servedby.yaml")])
        return str(result.exception) if result.exit_code else result.output

    return check


def test_an_expect_that_a_local_bank_lacks_is_refused_with_a_hint(check, tmp_path):
    assert "is valid" in check(expect="sim-dune-max")
    assert not (tmp_path / "data").exists()

    refusal = check(expect="sim-dune-maxx")
    assert "targets[0].expect: the bank has no" in refusal and "in the bank: sim-dune-max" in refusal


def test_an_enrolled_model_may_be_expected(check, tmp_path):
    (tmp_path / "data/enrolled").mkdir(parents=True)
    (tmp_path / "data/enrolled/own.jsonl").write_bytes(reference((UNLISTED,)))

    assert "is valid" in check(expect=UNLISTED)


async def test_a_sites_bank_counts_once_it_is_cached_and_is_never_fetched(check, tmp_path):
    with Site({REFERENCE: reference()}) as site:
        assert "is valid" in check(site.url, expect="nothing")
        assert site.requests == []

        await load_bank(BankSettings(source=site.url), tmp_path / "data")
        assert "targets[0].expect" in check(site.url, expect="nothing")


def test_a_model_that_the_bank_lacks_is_pointed_out(check):
    assert "only drift is watched (similar names in the bank: sim-dune-max" in check(model="sim-dune-maxx")
