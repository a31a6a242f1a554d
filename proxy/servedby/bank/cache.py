"""The cache under ``data_dir/bank``, which can be deleted at any time.

Each entry is one file, written atomically and sealed with a digest that every read checks. A damaged
entry is a missing one. That is all the coordination that a crash, or a second process, needs.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from servedby import __version__
from servedby.bank.file import BankFile
from servedby.bank.fit import Fit
from servedby.files import write_atomically
from servedby.fingerprint.discriminant import FIT_VERSION

ENTRIES_KEPT = 8  # In each folder, by last use: about a week of revisions to roll back to.
ABANDONED_SECONDS = 3600  # No write takes this long, so an older temporary file was left by a crash.

_SEAL_SIZE = hashlib.sha256().digest_size

T = TypeVar("T")


class Revision(msgspec.Struct, frozen=True):
    """A source's files at one time."""

    source: str
    fetched_at: float
    files: tuple[BankFile, ...]


class _Latest(msgspec.Struct, frozen=True):
    revision: str
    checked_at: float


class Cache:
    def __init__(self, data_dir: Path) -> None:
        self.folder = data_dir / "bank"

    def latest(self, site: str) -> tuple[Revision, float] | None:
        """The site's last good revision, and when the site was last seen to serve it."""
        latest = _read(self.folder / "sites" / _key(site), _Latest)
        if latest is None:
            return None

        revision = _read(self.folder / "revisions" / latest.revision, Revision)
        return (revision, latest.checked_at) if revision else None

    def pinned(self, site: str, pin: str) -> Revision | None:
        """The site's revision, perhaps an earlier one, that has a file with this digest."""
        for path in _by_last_use(self.folder / "revisions"):
            revision = _read(path, Revision, mark_used=False)
            if revision and revision.source == site and any(file.is_pinned(pin) for file in revision.files):
                _mark_used(path)
                return revision
        return None

    def store_revision(self, revision: Revision, checked_at: float) -> None:
        name = _key(revision.source, *(file.sha256 for file in revision.files))
        path = self.folder / "revisions" / name
        if _read(path, Revision) != revision:
            _write(path, revision)
        _write(self.folder / "sites" / _key(revision.source), _Latest(name, checked_at))

    def fit(self, digest: str) -> Fit | None:
        return _read(self._fit_path(digest), Fit)

    def store_fit(self, digest: str, fit: Fit) -> None:
        _write(self._fit_path(digest), fit)

    def _fit_path(self, digest: str) -> Path:
        return self.folder / "fits" / _key(digest, str(FIT_VERSION), __version__)


def _key(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


def _seal(path: Path, payload: bytes | memoryview) -> bytes:
    seal = hashlib.sha256(path.name.encode())
    seal.update(payload)
    return seal.digest()


def _read(path: Path, kind: type[T], *, mark_used: bool = True) -> T | None:
    try:
        data = memoryview(path.read_bytes())
        if data[:_SEAL_SIZE] != _seal(path, data[_SEAL_SIZE:]):
            return None
        value = msgspec.msgpack.decode(data[_SEAL_SIZE:], type=kind)
    except (OSError, msgspec.DecodeError):
        return None

    if mark_used:
        _mark_used(path)
    return value


def _write(path: Path, value: object) -> None:
    payload = msgspec.msgpack.encode(value)
    write_atomically(path, b"".join((_seal(path, payload), payload)))
    _prune(path)


def _mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _by_last_use(folder: Path) -> list[Path]:
    entries = sorted(_modified(folder), reverse=True)
    return [path for _, path in entries if not path.name.startswith(".")]


def _prune(written: Path) -> None:
    others = [path for path in _by_last_use(written.parent) if path != written]
    abandoned = [
        path
        for modified, path in _modified(written.parent)
        if path.name.startswith(".") and time.time() - modified > ABANDONED_SECONDS
    ]

    for path in others[ENTRIES_KEPT - 1 :] + abandoned:
        with contextlib.suppress(OSError):
            path.unlink()


def _modified(folder: Path) -> Iterator[tuple[float, Path]]:
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            with contextlib.suppress(OSError):  # Another process may be pruning too.
                yield path.stat().st_mtime, path
