"""Reading the files that people hand us, within limits, and writing ours so that a crash can't tear them."""

import os
import tempfile
from pathlib import Path
from typing import TypeVar

import msgspec

from servedby.errors import UserError

KIB = 1024
MIB = 1024 * KIB

T = TypeVar("T")


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error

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
    try:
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
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
