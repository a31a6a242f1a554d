"""Reading users' files within limits, and writing ours so that a crash never leaves half a file."""

import os
import re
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
    text = decode_text(read_bytes(path, limit), str(path))
    if "\0" in text:
        raise UserError(f"{path}: holds NUL characters, as UTF-16 does; save it as UTF-8 text")
    return text


def decode_json(text: str | bytes, kind: type[T], name: str, *, strict: bool = True) -> T:
    """Unless ``strict``, an integer may be written 300.0 or "300", as exports from a spreadsheet have it."""
    try:
        return msgspec.json.decode(text, type=kind, strict=strict)
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = _with_line(str(error), text) if text.strip() else "it is empty"
        raise UserError(f"{name}: {cause}") from error
    except RecursionError as error:
        raise UserError(f"{name}: JSON is nested too deeply") from error


def _with_line(cause: str, text: str | bytes) -> str:
    """msgspec gives a byte's offset, which no editor shows."""
    offset = re.search(r"\(byte (\d+)\)$", cause)
    if not (offset and isinstance(text, str) and "\n" in text.strip()):
        return cause
    line = text.encode().count(b"\n", 0, int(offset[1])) + 1
    return cause.replace(offset[0], f"(line {line})")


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
