"""Fixtures and rules for the whole suite."""

import os
import ssl
from pathlib import Path

import pytest
import trustme
from hypothesis import settings

# Before numpy loads: the suite already runs one process a core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def corpus():
    """The folder of real answers, which is not part of this project."""
    folder = Path(os.environ.get("SERVEDBY_CORPUS", ROOT.parent / "shared" / "corpus"))
    if not (folder / "unified_reference.jsonl").is_file():
        pytest.skip("no corpus of real answers; set SERVEDBY_CORPUS to its folder")
    return folder.resolve()


@pytest.fixture(scope="module")
def private_ca(tmp_path_factory):
    authority, file = trustme.CA(), tmp_path_factory.mktemp("ca") / "ca.pem"
    authority.cert_pem.write_to_path(file)

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    return file, tls


@pytest.fixture(autouse=True)
def _private_data_folder(tmp_path_factory, monkeypatch):
    """Keep the default data folder away from the user's own."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data-home")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so a skip there means that something went untested."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture
async def provider():
    """The simulated provider, on loopback."""
    from servedby.simulator.provider import Provider  # Loads numpy.

    async with Provider() as running:
        yield running
