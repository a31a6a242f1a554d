"""The cache under ``data_dir/bank``, which can be deleted at any time.

Each entry is one file that starts with a checksum and is written atomically. A damaged entry counts as
missing, so a crash or a second process needs no other handling.
"""

import contextlib
import hashlib
import os
import time
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from servedby import __version__
from servedby.bank.file import Revision
from servedby.bank.fit import Fit
from servedby.bank.site import is_site, site_name
from servedby.config.schema import BankSettings
from servedby.files import write_atomically
from servedby.fingerprint.discriminant.scorer import FIT_VERSION

ENTRIES_KEPT = 8  # In each folder. That keeps about a week of revisions, which `bank.sha256` can pin.

T = TypeVar("T")


class Cached(NamedTuple):
    revision: Revision
    checked_at: float  # When it was last known to be the right one.


class Cache:
    def __init__(self, data_dir: Path) -> None:
        self._revisions = data_dir / "bank" / "revisions"
        self._fits = data_dir / "bank" / "fits"

    def revision(self, settings: BankSettings) -> Cached | None:
        """A site's pinned revision, or else its last good one. A local source is never cached."""
        if not is_site(settings.source):
            return None

        with contextlib.suppress(OSError):
            for path in sorted(self._revisions.glob("[!.]*"), key=_age):
                revision, checked_at = _read(path, Revision), path.stat().st_mtime
                if revision is None or revision.source != site_name(settings.source):
                    continue
                if settings.sha256 is None:
                    return Cached(revision, checked_at)
                if revision.has(settings.sha256):
                    with contextlib.suppress(OSError):  # Mark it as used, so that it is not pruned.
                        os.utime(path, (time.time(), checked_at))
                    return Cached(revision, time.time())  # A pinned revision can't go out of date.
        return None

    def store_revision(self, revision: Revision) -> None:
        _write(self._revisions / _key(revision.source, *(file.sha256 for file in revision.files)), revision)

    def fit(self, digest: str) -> Fit | None:
        return _read(self._fits / _key(digest, str(FIT_VERSION), __version__), Fit)

    def store_fit(self, digest: str, fit: Fit) -> None:
        _write(self._fits / _key(digest, str(FIT_VERSION), __version__), fit)


def _age(path: Path) -> float:
    return abs(time.time() - path.stat().st_mtime)  # An entry from a wrong clock must not stay the newest.


def _key(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


def _read(path: Path, kind: type[T]) -> T | None:
    checksum = hashlib.sha256(path.name.encode())
    with contextlib.suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
        stated, payload = file.read(checksum.digest_size), file.read()
        checksum.update(payload)
        if checksum.digest() == stated:
            return msgspec.msgpack.decode(payload, type=kind)
    return None


def _write(path: Path, value: object) -> None:
    payload = msgspec.msgpack.encode(value)
    write_atomically(path, hashlib.sha256(path.name.encode() + payload).digest() + payload)

    with contextlib.suppress(OSError):  # Another process may be pruning too.
        others = sorted(set(path.parent.iterdir()) - {path}, key=os.path.getatime, reverse=True)
        for unused in others[ENTRIES_KEPT - 1 :]:
            unused.unlink()
