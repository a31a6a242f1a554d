"""Reading a bank from a file or a folder."""

import time
from pathlib import Path

from servedby.bank.file import BankFile, FileKind, Revision
from servedby.bank.site import MANIFEST
from servedby.errors import UserError
from servedby.files import KIB, os_errors

HEAD_BYTES = 64 * KIB  # A batch names its `samples` well within this.


def read_local(source: str) -> Revision:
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
