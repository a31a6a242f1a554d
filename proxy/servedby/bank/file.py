"""A bank's file, compressed. It is compressed and measured in blocks, so its text is never all in memory."""

import hashlib
import io
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
import zstandard

from servedby.errors import UserError
from servedby.files import MIB, decode_json, decode_text, os_errors

T = TypeVar("T")


class FileKind(StrEnum):
    """The files that we use, by the names that the site gives them."""

    REFERENCE = "unified_reference.jsonl"
    STATISTICS = "unified_bank.json"
    TOKENIZERS = "tokenizer_bank.json"


# What each file may inflate to. The published ones are about 16 MB, 23 MB and well under 1 MB.
SIZE_LIMITS = {FileKind.REFERENCE: 512 * MIB, FileKind.STATISTICS: 64 * MIB, FileKind.TOKENIZERS: 16 * MIB}


class BankFile(msgspec.Struct, frozen=True):
    kind: FileKind
    name: str  # What to call it in messages.
    sha256: str  # Of the file itself, not of the stream.
    stream: bytes

    @classmethod
    def from_stream(cls, kind: FileKind, name: str, stream: bytes) -> "BankFile":
        digest = hashlib.sha256()
        try:
            for block in _blocks(_inflate(stream), kind, name):
                digest.update(block)
        except zstandard.ZstdError as error:
            raise UserError(f"{name}: damaged: {error}") from error
        return cls(kind, name, digest.hexdigest(), stream)

    @classmethod
    def from_path(cls, kind: FileKind, path: Path) -> "BankFile":
        digest, compressor, pieces = hashlib.sha256(), zstandard.ZstdCompressor().compressobj(), []
        with os_errors(path), path.open("rb") as file:
            for block in _blocks(file, kind, str(path)):
                digest.update(block)
                pieces.append(compressor.compress(block))
        return cls(kind, str(path), digest.hexdigest(), b"".join([*pieces, compressor.flush()]))

    def size(self) -> int:
        return sum(map(len, _blocks(self.open(), self.kind, self.name)))

    def is_pinned(self, pin: str) -> bool:
        return self.sha256.startswith(pin.lower())

    def open(self) -> IO[bytes]:
        return _inflate(self.stream)


class Revision(msgspec.Struct, frozen=True):
    """A source's files at one time."""

    source: str
    fetched_at: float
    files: tuple[BankFile, ...]

    def file(self, kind: FileKind) -> BankFile | None:
        return next((file for file in self.files if file.kind is kind), None)

    def has(self, pin: str) -> bool:
        return any(file.is_pinned(pin) for file in self.files)


def _inflate(stream: bytes) -> IO[bytes]:
    return io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True))


def _blocks(file: IO[bytes], kind: FileKind, name: str) -> Iterator[bytes]:
    size = 0
    while block := file.read(MIB):
        size += len(block)
        if size > SIZE_LIMITS[kind]:
            raise UserError(f"{name}: larger than the limit of {SIZE_LIMITS[kind] // MIB} MiB")
        yield block


class _SchemaHeader(msgspec.Struct):
    schema: Any = None


def read_document(data: bytes, schema: str, kind: type[T], name: str) -> T:
    """Decode a JSON bank. One of another kind or version is not called damaged."""
    text = decode_text(data, name)
    stated = decode_json(text, _SchemaHeader, f"{name}: not a bank").schema
    if stated is None:
        raise UserError(f"{name}: not a bank: it names no schema, where {schema} is expected")
    if stated != schema:
        raise UserError(f"{name}: its schema is {stated!r:.80}, and servedby reads only {schema} here")
    return decode_json(text, kind, f"{name}: damaged")
