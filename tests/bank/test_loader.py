import asyncio
import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import msgspec
import pytest

from servedby.bank import cache
from servedby.bank.bank import bank_from_snapshot
from servedby.bank.loader import Loader, check_source, load_bank
from servedby.bank.snapshot import Snapshot
from servedby.config.schema import BankSettings
from servedby.errors import UserError
from tests.support.small_bank import LISTED, REFERENCE, STATISTICS, UNLISTED, fresh_answers, reference

pytestmark = pytest.mark.usefixtures("fits")

SHA256 = hashlib.sha256(reference()).hexdigest()
EXPIRED = 0.0  # A refresh interval after which no cache is recent.


def settings(source, **others):
    return BankSettings(source=str(getattr(source, "url", source)), **others)


def cached_files(data_dir, folder="*"):
    return sorted(data_dir.glob(f"bank/{folder}/*"))


async def test_a_fetched_bank_scores_resolves_names_and_has_wordings(site, tmp_path):
    bank = await load_bank(settings(site), tmp_path)

    assert bank.scorer.analyse(fresh_answers("sim-dune-max")).prediction == "sim-dune-max"
    assert bank.resolve("vendor/sim-dune-max-20260101").model == "sim-dune-max"
    assert (bank.reference_sha256, bank.source, len(bank.wordings)) == (SHA256, site.url, 5)


async def test_a_recent_cache_needs_neither_the_site_nor_a_fit(site, tmp_path, fits):
    first = await load_bank(settings(site), tmp_path)
    site.requests.clear()
    second = await load_bank(settings(site), tmp_path)

    assert (site.requests, len(fits)) == ([], 1)
    assert second.scorer.analyse(fresh_answers(UNLISTED)) == first.scorer.analyse(fresh_answers(UNLISTED))


async def test_a_new_fit_version_is_fitted_again(site, tmp_path, fits, monkeypatch):
    await load_bank(settings(site), tmp_path)
    monkeypatch.setattr(cache, "FIT_VERSION", "next")
    await load_bank(settings(site), tmp_path)

    assert len(fits) == 2


async def test_a_cached_fit_that_the_scorer_cannot_read_is_made_again(site, tmp_path, fits):
    digest, store = (await load_bank(settings(site), tmp_path)).digest, cache.Cache(tmp_path)
    store.store_fit(digest, msgspec.structs.replace(store.fit(digest), parameters=b"another shape"))

    assert (await load_bank(settings(site), tmp_path)).digest == digest
    assert len(fits) == 2


@pytest.mark.parametrize("folder", ["revisions", "fits"])
@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]]
)
async def test_a_corrupt_cache_entry_is_made_again(site, tmp_path, fits, folder, damage):
    await load_bank(settings(site), tmp_path)
    [path] = cached_files(tmp_path, folder)
    path.write_bytes(damaged := damage(path.read_bytes()))
    site.requests.clear()

    assert (await load_bank(settings(site), tmp_path)).reference_sha256 == SHA256
    assert (len(fits), bool(site.part_requests)) == ((2, False) if folder == "fits" else (1, True))
    assert path.read_bytes() != damaged


@pytest.mark.parametrize("fault", ["down", "html", "corrupt", "truncated", "foreign"])
async def test_the_last_good_bank_outlives_any_failure(site, tmp_path, fault):
    await load_bank(settings(site), tmp_path)
    site.publish({REFERENCE: b'{"schema_version": 2}' if fault == "foreign" else reference(seed=1)})
    site.fault = fault

    warnings = []
    bank = await load_bank(settings(site, refresh=EXPIRED), tmp_path, on_warning=warnings.append)

    assert bank.reference_sha256 == (await load_bank(settings(site), tmp_path)).reference_sha256 == SHA256
    assert "using the cached bank" in warnings[0]


async def test_offline_with_a_cold_cache_says_what_to_do(site, tmp_path):
    site.fault = "down"

    with pytest.raises(UserError, match=r"HTTP 503.*servedby bank fetch.*local unified_reference"):
        await load_bank(settings(site), tmp_path)


async def test_a_pin_refuses_another_revision(site, tmp_path):
    with pytest.raises(UserError, match=f"SHA-256 is {SHA256}, but bank.sha256 pins 0000"):
        await load_bank(settings(site, sha256="0" * 16), tmp_path)


async def test_a_pin_rolls_back_to_a_cached_revision_that_the_site_has_dropped(site, tmp_path):
    await load_bank(settings(site), tmp_path)
    site.publish({REFERENCE: reference(seed=1)})
    assert (await load_bank(settings(site, refresh=EXPIRED), tmp_path)).reference_sha256 != SHA256

    site.requests.clear()
    bank = await Loader(settings(site, sha256=SHA256[:16].upper()), tmp_path).refresh()
    assert (bank.reference_sha256, site.requests) == (SHA256, [])


async def test_old_entries_and_a_crashs_leftovers_are_pruned(site, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "ENTRIES_KEPT", 2)
    leftover = tmp_path / "bank/revisions/.half-written.tmp"
    leftover.parent.mkdir(parents=True)
    leftover.touch()
    os.utime(leftover, (0, 0))

    banks = []
    for padding in range(3):
        site.publish({REFERENCE: reference() + b"\n" * padding})
        banks.append(await Loader(settings(site), tmp_path).refresh())

    assert len(cached_files(tmp_path, "revisions")) == len(cached_files(tmp_path, "fits")) == 2
    assert not leftover.exists()
    assert Snapshot.from_bytes(banks[0].snapshot.to_bytes()).digest == banks[0].digest


async def test_an_unwritable_data_folder_costs_only_the_cache(site, tmp_path):
    (tmp_path / "file").touch()
    warnings = []
    bank = await load_bank(settings(site), tmp_path / "file/data", on_warning=warnings.append)

    assert Snapshot.from_bytes(bank.snapshot.to_bytes()).digest == bank.digest
    assert "could not be cached" in warnings[-1]


async def test_a_full_disk_leaves_the_cache_as_it_was(site, tmp_path, monkeypatch):
    await load_bank(settings(site), tmp_path)
    before = cached_files(tmp_path)

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)
    site.publish({REFERENCE: reference(seed=1)})

    assert (await Loader(settings(site), tmp_path).refresh()).reference_sha256 != SHA256
    assert cached_files(tmp_path) == before
    assert (await load_bank(settings(site), tmp_path)).reference_sha256 == SHA256


async def test_a_file_a_folder_and_a_site_give_the_same_bank(site, tmp_path):
    (tmp_path / REFERENCE).write_bytes(reference())
    (tmp_path / "renamed").write_bytes(reference())
    sources = site, tmp_path, tmp_path / REFERENCE, tmp_path / "renamed"
    banks = await asyncio.gather(*(load_bank(settings(source), tmp_path) for source in sources))

    assert len({bank.digest for bank in banks}) == 1


async def test_enrolled_batches_are_laid_over_every_revision(site, tmp_path):
    plain = await load_bank(settings(site), tmp_path)
    (tmp_path / "enrolled").mkdir()
    (tmp_path / "enrolled/own.jsonl").write_bytes(reference((UNLISTED,)))
    (tmp_path / "enrolled/unfinished.draft").write_bytes(reference(("sim-aurora-mini",)))
    laid_over = await load_bank(settings(site), tmp_path)

    site.publish({REFERENCE: reference(seed=1)})
    refreshed = await Loader(settings(site), tmp_path).refresh()

    assert (laid_over.reference_sha256, laid_over.wordings) == (plain.reference_sha256, plain.wordings)
    assert laid_over.digest != plain.digest
    assert {model: entry.enrolled for model, entry in refreshed.entries.items()} == {
        **dict.fromkeys(LISTED, False),
        UNLISTED: True,
    }


async def test_a_batch_enrolled_by_the_first_release_still_opens(site, tmp_path):
    shutil.copytree(Path(__file__).parent / "stored", tmp_path / "enrolled")
    bank = await load_bank(settings(site), tmp_path)

    entry = bank.entries[UNLISTED]
    assert (entry.answers, entry.api_names, entry.enrolled) == (12, (UNLISTED,), True)


async def test_a_snapshot_gives_the_same_bank_with_nothing_else(site, tmp_path):
    (tmp_path / "enrolled").mkdir()
    (tmp_path / "enrolled/own.jsonl").write_bytes(reference((UNLISTED,)))
    bank = await load_bank(settings(site), tmp_path)
    shutil.rmtree(tmp_path)
    again = bank_from_snapshot(bank.snapshot.to_bytes())

    assert again.digest == bank.digest
    assert again.scorer.analyse(fresh_answers(UNLISTED)) == bank.scorer.analyse(fresh_answers(UNLISTED))


async def test_an_altered_snapshot_is_refused(site, tmp_path):
    data = (await load_bank(settings(site), tmp_path)).snapshot.to_bytes()
    snapshot = Snapshot.from_bytes(data)
    forged = msgspec.structs.replace(snapshot, main=msgspec.structs.replace(snapshot.main, sha256="0" * 64))

    for damaged in (data[:-100], forged.to_bytes(), b""):
        with pytest.raises(UserError, match="snapshot is damaged"):
            bank_from_snapshot(damaged)


async def test_the_scorer_is_the_best_that_the_files_allow_unless_one_is_chosen(corpus, tmp_path):
    alone = await load_bank(settings(corpus / STATISTICS), tmp_path)
    chosen = await load_bank(settings(corpus, scorer="modeltrace"), tmp_path)

    assert (alone.scorer.name, alone.wordings) == ("modeltrace", ())
    assert (chosen.scorer.name, bool(chosen.wordings)) == ("modeltrace", True)
    assert bank_from_snapshot(chosen.snapshot.to_bytes()).digest == chosen.digest
    with pytest.raises(UserError, match=r"the discriminant scorer needs a unified_reference\.jsonl"):
        await load_bank(settings(corpus / STATISTICS, scorer="discriminant"), tmp_path)


async def test_statistics_of_the_wrong_shape_are_refused_by_name(corpus, tmp_path):
    document = json.loads((corpus / STATISTICS).read_bytes())
    document["robust"]["hellinger"]["centroids"].pop()
    (tmp_path / STATISTICS).write_text(json.dumps(document))

    with pytest.raises(UserError, match=r"unified_bank\.json: .*centroids"):
        await load_bank(settings(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("missing.jsonl", None, "No such file"),
        (".", None, "holds neither"),
        (STATISTICS, b'{"schema": "absolute-dominance-v6-bank"}', "absolute-dominance-v6-bank"),
        (STATISTICS, b'{"name": "some-package"}', "not a bank"),
        (STATISTICS, b"", "it is empty"),
        (STATISTICS, b"<html>", "not a bank"),
        (REFERENCE, b"\n", "empty|no valid reference answer"),
        (REFERENCE, b'{"prompt": "hello"}\n', "line 1: not a reference batch"),
    ],
)
async def test_a_missing_or_foreign_source_is_refused_by_the_quick_check_too(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)

    with pytest.raises(UserError, match=f"{tmp_path / name}.*({cause})"):
        check_source(settings(tmp_path / name))
    with pytest.raises(UserError, match=f"{tmp_path / name}.*({cause})"):
        await load_bank(settings(tmp_path / name), tmp_path / "data")


def test_the_quick_check_passes_a_good_source_without_the_network(site, tmp_path):
    (tmp_path / REFERENCE).write_bytes(reference())
    check_source(settings(tmp_path, sha256=SHA256))
    check_source(settings(site))

    assert site.requests == []
    with pytest.raises(UserError, match="not a URL"):
        check_source(settings("ftp://127.0.0.1/data"))


async def test_a_snapshot_whose_files_together_inflate_past_the_limit_is_refused(tmp_path, monkeypatch):
    (tmp_path / "unified_reference.jsonl").write_bytes(reference())
    bank = await load_bank(BankSettings(source=str(tmp_path)), tmp_path / "data")
    monkeypatch.setattr("servedby.bank.snapshot.MAX_TOTAL_BYTES", 1000)

    with pytest.raises(UserError, match="MiB together"):
        bank_from_snapshot(bank.snapshot.to_bytes())


def test_a_copy_of_a_site_in_a_folder_is_called_that(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")

    with pytest.raises(UserError, match="serve it over HTTP"):
        check_source(BankSettings(source=str(tmp_path)))


async def test_a_revision_cached_on_a_wrong_clock_does_not_stay_the_latest(site, tmp_path):
    await load_bank(settings(site), tmp_path)
    [path] = cached_files(tmp_path, "revisions")
    os.utime(path, (0, path.stat().st_mtime + 365 * 86_400))
    site.publish({REFERENCE: reference(seed=1)})
    newer = await load_bank(settings(site), tmp_path)
    site.fault = "down"

    assert (await load_bank(settings(site), tmp_path)).digest == newer.digest
