"""The operator's own batches. They are kept outside the cache, so they are never pruned."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from servedby.bank.file import BankFile, FileKind
from servedby.bank.reference import BATCH_LIMIT, Batch, read_reference
from servedby.bank.snapshot import MAX_ENROLLED
from servedby.errors import UserError
from servedby.files import os_errors, read_bytes, write_atomically


class Enrolled:
    """``*.jsonl`` files are part of the bank. A ``*.draft`` is a batch that is still being collected."""

    def __init__(self, data_dir: Path) -> None:
        self.folder = data_dir / "enrolled"

    def paths(self) -> list[Path]:
        paths = []
        with os_errors(self.folder), suppress(FileNotFoundError, NotADirectoryError):
            paths = sorted(path for path in self.folder.iterdir() if _is_batch(path))

        if len(paths) > MAX_ENROLLED:
            raise UserError(f"{self.folder}: holds more than the limit of {MAX_ENROLLED} files")
        return paths

    def pack(self) -> tuple[BankFile, ...]:
        return tuple(BankFile.from_path(FileKind.REFERENCE, path) for path in self.paths())

    def signature(self) -> object:
        """A cheap value that changes whenever a batch is added, edited or removed."""
        try:
            return [(path.name, (stat := path.stat()).st_mtime_ns, stat.st_size) for path in self.paths()]
        except (OSError, UserError) as error:
            return str(error)

    def draft_path(self, model: str, setup: str) -> Path:
        """One draft for each model and ``setup``, so that a resumed batch never mixes request settings."""
        return self.folder / f"{_file_stem(model)}-{hashlib.sha256(setup.encode()).hexdigest()[:8]}.draft"

    def read_draft(self, path: Path) -> Batch | None:
        with os_errors(path):
            if not path.exists():
                return None
        return next(iter(read_reference(read_bytes(path, BATCH_LIMIT), str(path))), None)

    def write_draft(self, path: Path, batch: Batch) -> None:
        write_atomically(path, msgspec.json.encode(batch) + b"\n")

    def finish(self, draft: Path, batch: Batch) -> Path:
        """Make a draft part of the bank."""
        path = self.folder / f"{_file_stem(batch.id or batch.model.id)}.jsonl"
        with os_errors(f"cannot write {path}"):
            return draft.replace(path)


def _file_stem(name: str) -> str:
    # The end of a batch's id is what makes it unique.
    return re.sub(r"[^A-Za-z0-9._-]+", "_", name)[-150:].lstrip(".")


def _is_batch(path: Path) -> bool:
    return path.suffix == ".jsonl" and not path.name.startswith(".")
