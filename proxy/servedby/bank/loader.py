"""Loads a bank from a file, a folder or a site, through the cache. Disk work and hashing run in threads."""

import contextlib
import time
from asyncio import to_thread
from collections.abc import Callable
from pathlib import Path

from servedby.bank.bank import Bank, BankIndex
from servedby.bank.cache import Cache, Revision
from servedby.bank.enrolled import Enrolled
from servedby.bank.file import SIZE_LIMITS, BankFile, FileKind, read_document
from servedby.bank.fit import check_format, read_entries
from servedby.bank.site import MANIFEST, OnProgress, SiteUnavailable, fetch_site, is_site, site_name
from servedby.bank.snapshot import Snapshot, take_snapshot
from servedby.bank.worker import fit_in_child
from servedby.config.schema import BankSettings
from servedby.errors import UserError
from servedby.files import KIB, os_errors, read_bytes
from servedby.fingerprint.tokenizer import TokenizerBank

TOKENIZER_SCHEMA = "tokenizer-bank-v1"
HEAD_BYTES = 64 * KIB  # A batch names its `samples` well within this.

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
        check_format(_published(settings, read_local(settings.source)).main)


def index_at_hand(settings: BankSettings, data_dir: Path) -> BankIndex | None:
    """The models of a local or cached bank, if there is one. Nothing is fetched, fitted or written."""
    if (revision := _revision_at_hand(settings, data_dir)) is None:
        return None
    return BankIndex(read_entries(_published(settings, revision).with_enrolled(Enrolled(data_dir).pack())))


async def load_bank(
    settings: BankSettings,
    data_dir: Path,
    *,
    on_progress: OnProgress | None = None,
    on_warning: OnWarning | None = None,
) -> Bank:
    """A command's bank: the cached one if it is recent, else the source's, else the last good one."""
    loader = Loader(settings, data_dir, on_warning)

    cached = await loader.cached_revision()
    if cached and 0 <= time.time() - cached[1] < settings.refresh:
        return await loader.build(cached[0])

    try:
        return await loader.refresh(on_progress)
    except UserError as error:
        if cached is None:
            raise
        loader.warn(f"using the cached bank, because it could not be refreshed: {error}")
        return await loader.build(cached[0])


async def load_tokenizer_bank(
    settings: BankSettings, data_dir: Path, path: Path | None = None
) -> TokenizerBank | None:
    """The bank at ``path``, or else the source's own. Many sources have none."""
    if path is not None:
        return read_tokenizer_bank(read_bytes(path, SIZE_LIMITS[FileKind.TOKENIZERS]), str(path))

    revision = _revision_at_hand(settings, data_dir) or await Loader(settings, data_dir).fetch()
    file = next((file for file in revision.files if file.kind is FileKind.TOKENIZERS), None)
    return read_tokenizer_bank(file.open().read(), file.name) if file else None


def read_tokenizer_bank(data: bytes, name: str) -> TokenizerBank:
    return read_document(data, TOKENIZER_SCHEMA, TokenizerBank, name)


class Loader:
    def __init__(self, settings: BankSettings, data_dir: Path, on_warning: OnWarning | None = None) -> None:
        self.warn = on_warning or (lambda message: None)
        self._settings = settings
        self._cache = Cache(data_dir)
        self._enrolled = Enrolled(data_dir)

    async def cached_revision(self) -> tuple[Revision, float] | None:
        """The cached revision that suits the settings, and when it was last known to be the right one."""
        if not is_site(self._settings.source):
            return None
        return await to_thread(self._cache.revision, site_name(self._settings.source), self._settings.sha256)

    async def is_cached(self, bank: Bank) -> bool:
        cached = await self.cached_revision()
        return cached is not None and any(file.sha256 == bank.reference_sha256 for file in cached[0].files)

    async def refresh(self, on_progress: OnProgress | None = None) -> Bank:
        """Make the bank from what the source holds now. Only a revision that gives a bank is cached."""
        if not is_site(self._settings.source):
            return await self.build(await to_thread(read_local, self._settings.source))

        cached = await self.cached_revision()
        if cached and self._settings.sha256:
            return await self.build(cached[0])

        revision = await self.fetch(cached[0] if cached else None, on_progress)
        bank = await self.build(revision)
        try:
            await to_thread(self._cache.store_revision, revision)
        except UserError as error:
            self.warn(f"the bank could not be cached: {error}")
        return bank

    async def build(self, revision: Revision) -> Bank:
        return await self.with_enrolled(_published(self._settings, revision))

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


def _published(settings: BankSettings, revision: Revision) -> Snapshot:
    snapshot = take_snapshot(revision.files, settings.scorer, revision.source, revision.fetched_at)
    if settings.sha256 and not snapshot.main.is_pinned(settings.sha256):
        raise UserError(
            f"{snapshot.main.name}: its SHA-256 is {snapshot.main.sha256}, "
            f"but bank.sha256 pins {settings.sha256}"
        )
    return snapshot


def _revision_at_hand(settings: BankSettings, data_dir: Path) -> Revision | None:
    if not is_site(settings.source):
        return read_local(settings.source)
    cached = Cache(data_dir).revision(site_name(settings.source), settings.sha256)
    return cached[0] if cached else None


def read_local(source: str) -> Revision:
    """The bank in a file or a folder."""
    path = Path(source)
    with os_errors(f"cannot read the bank {path}"):
        files = (
            {kind: path / kind for kind in FileKind if (path / kind).exists()}
            if path.is_dir()
            else {_kind_of(path): path}
        )

    if not files.keys() & {FileKind.REFERENCE, FileKind.STATISTICS}:
        is_mirror = (path / MANIFEST).exists()
        advice = "; it is a copy of a site, so serve it over HTTP and give its URL" if is_mirror else ""
        raise UserError(f"{path}: holds neither {FileKind.REFERENCE} nor {FileKind.STATISTICS}{advice}")
    return Revision(source, time.time(), tuple(BankFile.from_path(*each) for each in files.items()))


def _kind_of(path: Path) -> FileKind:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    return FileKind.REFERENCE if path.suffix == ".jsonl" or b'"samples"' in head else FileKind.STATISTICS
