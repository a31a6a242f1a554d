"""Reading users' files within limits, and writing ours so that a crash never leaves half a file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from servedby.errors import UserError

KIB = 1024
MIB = 1024 * KIB

T = TypeVar("T")


@contextmanager
def os_errors(subject: object) -> Iterator[None]:
    """Turn an OSError into a message that starts with ``subject``, which is usually a path."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{subject}: {error.strerror}") from error


def read_bytes(path: Path, limit: int) -> bytes:
    with os_errors(path), path.open("rb") as file:
        data = file.read(limit + 1)

    if len(data) > limit:
        raise UserError(f"{path}: larger than the limit of {limit / MIB:g} MiB")
    return data


def decode_text(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{name}: not UTF-8 text (at byte {error.start}); save it as UTF-8") from error


def read_text(path: Path, limit: int) -> str:
    return decode_text(read_bytes(path, limit), str(path))


def decode_json(text: str | bytes, kind: type[T], name: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UserError(f"{name}: {error}") from error
    except RecursionError as error:
        raise UserError(f"{name}: JSON is nested too deeply") from error


def write_atomically(path: Path, data: bytes) -> None:
    """Replace ``path`` with a file that only its owner can read. Readers see the old bytes or the new."""
    with os_errors(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".tmp")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            Path(temporary).replace(path)
        finally:
            Path(temporary).unlink(missing_ok=True)
