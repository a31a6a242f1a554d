"""A bank that is ready to score with."""

import os
import tempfile
import weakref
from pathlib import Path

from servedby.bank.fit import Fit, fit_snapshot
from servedby.bank.names import ModelNames, Resolution
from servedby.bank.snapshot import Snapshot


class Bank:
    """Never changes: a refresh makes a new one. Making one takes a while, so do that off the event loop."""

    def __init__(self, snapshot: Snapshot, fit: Fit, shelf: Path | None = None) -> None:
        self.digest = snapshot.digest  # Covers the published files, the enrolled batches and the scorer.
        self.reference_sha256 = snapshot.main.sha256  # What `bank.sha256` pins.
        self.reference_file = str(snapshot.main.kind)  # The file that has that digest.
        self.source = snapshot.source
        self.fetched_at = snapshot.fetched_at

        self.scorer = fit.make_scorer()
        self.wordings = fit.wordings
        self.entries = fit.entries

        self._names = ModelNames({model: entry.api_names for model, entry in fit.entries.items()})
        self._snapshot = _Shelved(snapshot.to_bytes(), shelf)

    def resolve(self, api_name: str) -> Resolution:
        """The bank's model for the name in a request."""
        return self._names.resolve(api_name)

    def resolve_expected(self, name: str) -> Resolution:
        """The bank's model for an operator's ``expect``: a bank id, or else an API name."""
        return self._names.resolve_expected(name)

    def snapshot(self) -> bytes:
        """All that ``bank_from_snapshot`` needs to make this bank again. Reads from the disk."""
        return self._snapshot.read()


def bank_from_snapshot(data: bytes) -> Bank:
    """Check a snapshot's digests and fit it afresh, in this process. Takes seconds, and writes nothing."""
    snapshot = Snapshot.from_bytes(data)
    snapshot.verify()
    return Bank(snapshot, fit_snapshot(snapshot))


class _Shelved:
    """Bytes in a file with no name, which nothing can prune and no crash can leave behind.

    Where the folder can't take them, they stay in memory.
    """

    def __init__(self, data: bytes, folder: Path | None) -> None:
        self._size = len(data)
        self._held: bytes | int = data
        if folder is None:
            return

        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(data)
                file.flush()
                self._held = os.dup(file.fileno())
        except OSError:
            return
        weakref.finalize(self, os.close, self._held)

    def read(self) -> bytes:
        return self._held if isinstance(self._held, bytes) else os.pread(self._held, self._size, 0)
