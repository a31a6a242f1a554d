"""Loads a bank from a file, a folder or a site, through the cache. Disk work and hashing run in threads."""

import contextlib
import time
from asyncio import to_thread
from collections.abc import Callable
from pathlib import Path

from servedby.bank.bank import Bank, BankIndex
from servedby.bank.cache import Cache, Cached
from servedby.bank.enrolled import Enrolled
from servedby.bank.file import SIZE_LIMITS, BankFile, FileKind, Revision, read_document
from servedby.bank.fit import check_format, read_entries
from servedby.bank.site import MANIFEST, OnProgress, SiteUnavailable, fetch_site, is_site, site_name
from servedby.bank.snapshot import Snapshot, take_snapshot
from servedby.bank.worker import fit_in_child
from servedby.config.schema import BankSettings
from servedby.errors import UserError
from servedby.files import KIB, os_errors, read_bytes
from servedby.fingerprint.tokenizer import TokenizerBank

TOKENIZER_SCHEMA = "tokenizer-bank-v1"

HEAD_BYTES = 64 * KIB  # A batch has its `samples` key well within this many bytes.

# Called with what went wrong without stopping the load, such as a cache that can't be written.
OnWarning = Callable[[str], None]

OFFLINE_ADVICE = (
    "No bank is cached yet. Run `servedby bank fetch` once the site can be reached, "
    f"or point --bank (bank.source) at a local {FileKind.REFERENCE}"
)


def check_source(settings: BankSettings) -> None:
    """Quickly refuse a source that can't work: a bad URL, or a local bank that is missing or foreign."""
    if is_site(settings.source):
        site_name(settings.source)
    else:
        check_format(take_snapshot(read_local(settings.source), settings).main)


def local_index(settings: BankSettings, data_dir: Path) -> BankIndex | None:
    """The models of a local or cached bank, if there is one. Nothing is fetched, fitted or written."""
    if (revision := _local_revision(settings, data_dir)) is None:
        return None
    return BankIndex(read_entries(take_snapshot(revision, settings).with_enrolled(Enrolled(data_dir).pack())))


async def load_bank(
    settings: BankSettings,
    data_dir: Path,
    *,
    on_progress: OnProgress | None = None,
    on_warning: OnWarning | None = None,
) -> Bank:
    """A command's bank: the cached one if it is recent, else the source's, else the last good one."""
    loader = Loader(settings, data_dir, on_warning)

    cached = await loader.cached()
    if cached and 0 <= time.time() - cached.checked_at < settings.refresh:
        return await loader.build(cached.revision)

    try:
        return await loader.refresh(on_progress)
    except UserError as error:
        if cached is None:
            raise
        loader.warn(f"using the cached bank, because it could not be refreshed: {error}")
        return await loader.build(cached.revision)


async def load_tokenizer_bank(
    settings: BankSettings, data_dir: Path, path: Path | None = None
) -> TokenizerBank | None:
    """The bank at ``path``, or else the source's own. Many sources have none."""
    if path is not None:
        return read_tokenizer_bank(read_bytes(path, SIZE_LIMITS[FileKind.TOKENIZERS]), str(path))

    revision = _local_revision(settings, data_dir) or await Loader(settings, data_dir).fetch()
    file = revision.file(FileKind.TOKENIZERS)
    return read_tokenizer_bank(file.open().read(), file.name) if file else None


def read_tokenizer_bank(data: bytes, name: str) -> TokenizerBank:
    return read_document(data, TOKENIZER_SCHEMA, TokenizerBank, name)


class Loader:
    def __init__(self, settings: BankSettings, data_dir: Path, on_warning: OnWarning | None = None) -> None:
        self.warn = on_warning or (lambda message: None)
        self._settings = settings
        self._cache = Cache(data_dir)
        self._enrolled = Enrolled(data_dir)

    async def cached(self) -> Cached | None:
        return await to_thread(self._cache.revision, self._settings)

    async def refresh(self, on_progress: OnProgress | None = None) -> Bank:
        """Make the bank from what the source holds now. Only a revision that gives a bank is cached."""
        if not is_site(self._settings.source):
            return await self.build(await to_thread(read_local, self._settings.source))

        cached = await self.cached()
        if cached and self._settings.sha256:
            return await self.build(cached.revision)

        revision = await self.fetch(cached.revision if cached else None, on_progress)
        bank = await self.build(revision)
        try:
            await to_thread(self._cache.store_revision, revision)
        except UserError as error:
            self.warn(f"the bank could not be cached: {error}")
        return bank

    async def build(self, revision: Revision) -> Bank:
        return await self.with_enrolled(take_snapshot(revision, self._settings))

    async def fetch(self, cached: Revision | None = None, on_progress: OnProgress | None = None) -> Revision:
        source, known = self._settings.source, cached.files if cached else ()

        # The reference file is never optional: without it the scorer or the wordings would change unasked.
        needed = {FileKind.REFERENCE}
        if self._settings.scorer == "modeltrace":
            needed.add(FileKind.STATISTICS)

        try:
            files = await fetch_site(source, needed, known, on_progress)
        except SiteUnavailable as error:
            if cached:
                raise
            raise UserError(f"{error}. {OFFLINE_ADVICE}") from error

        return cached if cached and files == known else Revision(site_name(source), time.time(), files)

    async def with_enrolled(self, published: Snapshot) -> Bank:
        """The bank of these published files and today's enrolled batches."""
        enrolled = await to_thread(self._enrolled.pack)
        snapshot = published.with_enrolled(enrolled)
        if enrolled and not snapshot.enrolled:
            self.warn(f"enrolled batches are left out: the {snapshot.scorer} scorer can't take more answers")

        if fit := await to_thread(self._cache.fit, snapshot.digest):
            with contextlib.suppress(ValueError):  # A fit that the scorer can't read is made again.
                return await to_thread(Bank, snapshot, fit)

        fit = await fit_in_child(snapshot)
        try:
            await to_thread(self._cache.store_fit, snapshot.digest, fit)
        except UserError as error:
            self.warn(f"the bank will be fitted again next time: {error}")
        return await to_thread(Bank, snapshot, fit)


def read_local(source: str) -> Revision:
    """Read a bank from a file or a folder."""
    path = Path(source)
    with os_errors(f"cannot read the bank {path}"):
        files = (
            {kind: path / kind for kind in FileKind if (path / kind).exists()}
            if path.is_dir()
            else {_kind_of(path): path}
        )

    if not files and (path / MANIFEST).exists():
        raise UserError(f"{path}: this is a copy of a site, so serve it over HTTP and give its URL")
    return Revision(source, time.time(), tuple(BankFile.from_path(*each) for each in files.items()))


def _kind_of(path: Path) -> FileKind:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    return FileKind.REFERENCE if path.suffix == ".jsonl" or b'"samples"' in head else FileKind.STATISTICS


def _local_revision(settings: BankSettings, data_dir: Path) -> Revision | None:
    if cached := Cache(data_dir).revision(settings):
        return cached.revision
    return None if is_site(settings.source) else read_local(settings.source)
