"""A bank in a file or a folder."""

from pathlib import Path

from servedby.bank.packed import SIZE_LIMITS, Kind, Packed
from servedby.bank.reference import read_batches
from servedby.bank.schema import check_schema
from servedby.bank.site import MANIFEST
from servedby.errors import UserError
from servedby.files import KIB, read_text
from servedby.fingerprint import modeltrace

_HEAD = 64 * KIB  # A batch names its `samples` well within this.


def find_files(source: str) -> dict[Kind, Path]:
    path = Path(source)
    try:
        if not path.is_dir():
            return {_kind_of(path): path}
        files = {kind: path / kind for kind in Kind if (path / kind).exists()}
    except OSError as error:
        raise UserError(f"cannot read the bank {path}: {error.strerror}") from error

    if not files.keys() & {Kind.REFERENCE, Kind.STATISTICS}:
        is_mirror = (path / MANIFEST).exists()
        advice = "; it is a copy of a site, so serve it over HTTP and give its URL" if is_mirror else ""
        raise UserError(f"{path}: holds neither {Kind.REFERENCE} nor {Kind.STATISTICS}{advice}")
    return files


def pack_files(source: str) -> tuple[Packed, ...]:
    return tuple(Packed.from_path(kind, path) for kind, path in find_files(source).items())


def check_format(kind: Kind, path: Path) -> None:
    """Refuse a file that is plainly something else. Damage deeper inside shows when it is fitted."""
    if kind is Kind.STATISTICS:
        check_schema(read_text(path, SIZE_LIMITS[kind]), modeltrace.SCHEMA, str(path))
        return

    try:
        with path.open("rb") as file:
            first = next(read_batches(file, str(path)), None)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    if first is None:
        raise UserError(f"{path}: the file is empty")


def _kind_of(path: Path) -> Kind:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    return Kind.REFERENCE if path.suffix == ".jsonl" or b'"samples"' in head else Kind.STATISTICS
