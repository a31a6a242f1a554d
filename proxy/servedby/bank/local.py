"""A bank in a file or a folder."""

import time
from pathlib import Path

from servedby.bank.cache import Revision
from servedby.bank.file import SIZE_LIMITS, BankFile, FileKind
from servedby.bank.reference import read_batches
from servedby.bank.schema import check_schema
from servedby.bank.site import MANIFEST
from servedby.errors import UserError
from servedby.files import KIB, os_errors, read_text
from servedby.fingerprint import modeltrace

_HEAD = 64 * KIB  # A batch names its `samples` well within this.


def read_revision(source: str) -> Revision:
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


def check_format(kind: FileKind, path: Path) -> None:
    """Refuse a file that is plainly something else. Damage deeper inside shows when it is fitted."""
    if kind is FileKind.STATISTICS:
        check_schema(read_text(path, SIZE_LIMITS[kind]), modeltrace.SCHEMA, str(path))
        return

    try:
        with path.open("rb") as file:
            first = next(read_batches(file, str(path)), None)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    if first is None:
        raise UserError(f"{path}: the file is empty")


def _kind_of(path: Path) -> FileKind:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    return FileKind.REFERENCE if path.suffix == ".jsonl" or b'"samples"' in head else FileKind.STATISTICS
