import pytest

from servedby.bank.fit import fit_snapshot
from tests.support.site import Site
from tests.support.small_bank import REFERENCE, reference


@pytest.fixture
def site():
    with Site({REFERENCE: reference()}, part_size=4096) as site:
        yield site


@pytest.fixture
def fits(monkeypatch):
    """Fit in this process, which saves starting one for each bank, and list what was fitted."""
    fitted = []

    async def fit_here(snapshot):
        fitted.append(snapshot)
        return fit_snapshot(snapshot)

    monkeypatch.setattr("servedby.bank.loader.fit_in_child", fit_here)
    return fitted
