import asyncio
import contextlib

import pytest

from servedby.bank import keeper as keeper_module
from servedby.bank.keeper import BankKeeper
from servedby.bank.loader import load_bank
from servedby.config.schema import BankSettings
from tests.support.small_bank import REFERENCE, UNLISTED, reference

pytestmark = pytest.mark.usefixtures("fits")

OFTEN = 0.05


@pytest.fixture(autouse=True)
def _quick_clock(monkeypatch):
    monkeypatch.setattr(keeper_module, "FIRST_RETRY_SECONDS", OFTEN)
    monkeypatch.setattr(keeper_module, "ENROLLED_POLL_SECONDS", OFTEN)


@contextlib.asynccontextmanager
async def running(data_dir, on_change=lambda bank: None, **settings):
    keeper = BankKeeper(BankSettings(**settings), data_dir, on_change)
    task = asyncio.create_task(keeper.run())
    try:
        await asyncio.wait_for(keeper.settled.wait(), 60)
        yield keeper
        assert not task.done()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_cold_keeper_says_what_to_do_and_keeps_trying(site, tmp_path):
    site.fault = "down"
    async with running(tmp_path, source=site.url) as keeper:
        assert (keeper.bank, keeper.checked_at) == (None, None)
        assert "servedby bank fetch" in keeper.error

        site.fault = None
        await until(lambda: keeper.bank)
        assert keeper.error is None


async def test_a_warm_cache_serves_before_the_site_has_answered(site, tmp_path):
    cached = await load_bank(BankSettings(source=site.url), tmp_path)
    site.publish({REFERENCE: reference(seed=1)})
    site.fault = "stalled"

    async with running(tmp_path, source=site.url) as keeper:
        await until(site.stalled.is_set)
        assert keeper.bank.digest == cached.digest

        site.fault = None
        await until(lambda: keeper.bank.digest != cached.digest)


async def test_only_a_new_good_revision_is_announced(site, tmp_path):
    banks = []
    async with running(tmp_path, banks.append, source=site.url, refresh=OFTEN) as keeper:
        first_check = keeper.checked_at
        await until(lambda: keeper.checked_at > first_check)

        site.publish({REFERENCE: reference()[:-50]})
        await until(lambda: keeper.error)
        assert "unified_reference.jsonl, line 4" in keeper.error
        assert banks == [keeper.bank]

        site.publish({REFERENCE: reference(seed=1)})
        await until(lambda: len(banks) == 2)
        assert (keeper.bank, keeper.error) == (banks[1], None)


@pytest.mark.parametrize("by_reload", [False, True])
async def test_a_local_source_is_read_again(tmp_path, by_reload):
    (tmp_path / REFERENCE).write_bytes(reference())
    settings = {"source": str(tmp_path), "refresh": 3600 if by_reload else OFTEN}

    async with running(tmp_path, **settings) as keeper:
        (tmp_path / REFERENCE).write_bytes(reference() + reference((UNLISTED,)))
        if by_reload:
            keeper.reconfigure(BankSettings(**settings))
        await until(lambda: UNLISTED in keeper.bank.entries)


async def test_enrolled_batches_are_followed_even_while_the_site_is_down(site, tmp_path):
    own = tmp_path / "enrolled/own.jsonl"
    own.parent.mkdir()

    async with running(tmp_path, source=site.url) as keeper:
        site.fault = "down"
        own.write_bytes(reference((UNLISTED,)))
        await until(lambda: UNLISTED in keeper.bank.entries)

        site.fault = None
        own.write_bytes(b"damaged")
        await until(lambda: "own.jsonl, line 1" in (keeper.error or ""))
        assert UNLISTED in keeper.bank.entries

        own.unlink()
        await until(lambda: UNLISTED not in keeper.bank.entries and keeper.error is None)


async def test_new_settings_do_not_wait_for_a_stalled_fetch(site, tmp_path):
    (tmp_path / REFERENCE).write_bytes(reference(seed=1))

    async with running(tmp_path, source=site.url, refresh=OFTEN) as keeper:
        site.fault = "stalled"
        site.publish({REFERENCE: reference(seed=2)})
        await until(site.stalled.is_set)

        keeper.reconfigure(BankSettings(source=str(tmp_path)))
        await until(lambda: keeper.bank.source == str(tmp_path))
        assert keeper.error is None


async def test_a_failing_listener_does_not_end_the_keeper(site, tmp_path):
    async with running(tmp_path, lambda bank: 1 / 0, source=site.url) as keeper:
        await until(lambda: site.requests.count("manifest.json") == 2 and keeper.error is None)
        assert keeper.bank
