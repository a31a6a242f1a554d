"""Fixtures that run ``servedby check`` against the simulated provider."""

import json
import signal

import pytest
from typer.testing import CliRunner

from benchmarks.scorecard_figures import on_a_thread
from servedby.cli.main import app
from servedby.errors import UserError
from servedby.simulator.provider import Provider
from tests.support.probing import KEY, MODEL
from tests.support.small_bank import REFERENCE, reference


@pytest.fixture(scope="session")
def bank_flags(tmp_path_factory):
    """One bank and one cache, so that it is fitted once."""
    folder = tmp_path_factory.getbasetemp() / "check-bank"
    folder.mkdir(exist_ok=True)
    (folder / REFERENCE).write_bytes(reference())
    return ["--bank", str(folder), "--data-dir", str(folder)]


@pytest.fixture
def provider():
    with on_a_thread(Provider(key=KEY)) as provider:
        yield provider


@pytest.fixture
def check(provider, bank_flags, tmp_path, monkeypatch):
    """Run the command in this process, in a folder of its own. lmfpd's variables give the connection."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("servedby.check.rounds.RETRY_SECONDS", 0)
    for name, value in {"BASE_URL": provider.origin, "API_KEY": KEY, "MODEL": MODEL, "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)

    def check(*flags):
        result = CliRunner().invoke(app, ["check", *bank_flags, *flags])
        if isinstance(result.exception, UserError):
            result.error = str(result.exception)
        elif not isinstance(result.exception, SystemExit | None):
            raise result.exception
        elif "--json" in flags:
            result.report = json.loads(result.stdout)
        return result

    handler = signal.getsignal(signal.SIGTERM)
    yield check
    signal.signal(signal.SIGTERM, handler)
