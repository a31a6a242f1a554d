"""The container: a zip whose manifest gives every member's digest. Nothing is ever extracted to disk."""

import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Iterable
from typing import IO, TypeVar

import msgspec

from servedby.audit.journal import Methods
from servedby.errors import UserError
from servedby.files import MIB, decode_json
from servedby.web.markup import moment

SCHEMA = "servedby-evidence"
VERSION = 1
MANIFEST = "manifest.json"

# Both sides keep to these, so that whatever was exported can be verified. A busy year is about 200 MB.
MAX_ARCHIVE_BYTES = 512 * MIB
MAX_INFLATED_BYTES = 2048 * MIB
MAX_MEMBER_BYTES = 64 * MIB
MAX_JSON_BYTES = 16 * MIB  # Decoded, it can take thirty times as much.
MAX_MEMBERS = 10_000

COMPRESSION = 3  # The usual level takes much longer, and saves little.

_DIRECTORY_RECORD = b"PK\x01\x02"
_DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)

T = TypeVar("T")


class _Format(msgspec.Struct, frozen=True):
    schema: str
    version: int


class Manifest(_Format, frozen=True):
    servedby: str
    methods: Methods
    sha256: dict[str, str]  # Of every other member, by name.


class ArchiveWriter:
    def __init__(self, zip_file: zipfile.ZipFile) -> None:
        self._zip = zip_file
        self._digests: dict[str, str] = {}
        self._packed = self._inflated = 0

    def add(self, name: str, data: bytes) -> None:
        self._zip.writestr(name, data)
        self._digests[name] = hashlib.sha256(data).hexdigest()
        self._packed += self._zip.getinfo(name).compress_size
        self._inflated += len(data)

        # The spare member's worth of room is for the manifest and the zip's own directory.
        if (
            len(data) > _limit_for(name)
            or len(self._digests) >= MAX_MEMBERS
            or self._packed > MAX_ARCHIVE_BYTES - MAX_MEMBER_BYTES
            or self._inflated > MAX_INFLATED_BYTES - MAX_MEMBER_BYTES
        ):
            raise UserError(f"the archive would pass its limits of size at {name}; choose a shorter period")

    def seal(self, release: str, methods: Methods) -> None:
        self._zip.writestr(MANIFEST, readable(Manifest(SCHEMA, VERSION, release, methods, self._digests)))


class Archive:
    """Opening one checks its limits, and reading a member checks its digest. Both raise UserError."""

    def __init__(self, data: bytes) -> None:
        # zipfile lists every member before we can count them, which a crafted directory makes dear.
        if data.count(_DIRECTORY_RECORD) > 2 * MAX_MEMBERS:
            raise UserError(f"more than the limit of {MAX_MEMBERS:,} members")
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(data))
        except _DAMAGED as error:
            raise UserError(f"not a zip archive, or a damaged one ({error})") from error

        self._names = _checked_names([member for member in self._zip.infolist() if not member.is_dir()])
        self.manifest = self._read_manifest()
        if unlisted := self._names - {MANIFEST, *self.manifest.sha256}:
            raise UserError(f"{min(unlisted)}: not in the manifest")

    def check_digests(self) -> None:
        for name in self.manifest.sha256:
            self.read(name)

    def size_of(self, names: Iterable[str]) -> int:
        return sum(self._zip.getinfo(name).file_size for name in names)

    def names_in(self, folder: str) -> list[str]:
        return sorted(name for name in self._names if name.startswith(folder))

    def read(self, name: str) -> bytes:
        if name not in self._names:
            raise UserError(f"{name}: missing from the archive")
        try:
            with self._zip.open(name) as member:
                data = member.read(MAX_MEMBER_BYTES)
        except _DAMAGED as error:
            raise UserError(f"{name}: damaged ({error})") from error

        if name != MANIFEST and hashlib.sha256(data).hexdigest() != self.manifest.sha256[name]:
            raise UserError(f"{name}: changed since the export; its digest is not the manifest's")
        return data

    def decode(self, name: str, kind: type[T]) -> T:
        return decode_json(self.read(name), kind, name)

    def _read_manifest(self) -> Manifest:
        header = self.decode(MANIFEST, _Format)
        if header.schema != SCHEMA:
            raise UserError(f"{MANIFEST}: not that of a servedby evidence archive")
        if header.version != VERSION:
            raise UserError(
                f"{MANIFEST}: format {header.version} is not one that this release reads; upgrade it"
            )
        return self.decode(MANIFEST, Manifest)


def file_name(target: str, at: float) -> str:
    plain = re.sub(r"[^A-Za-z0-9.]+", "-", target).strip("-.")[:80] or "target"
    return f"evidence-{plain}-{moment(at, '%Y%m%dT%H%M%SZ')}.zip"


def new_zip(file: IO[bytes]) -> zipfile.ZipFile:
    return zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=COMPRESSION)


def readable(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def _limit_for(name: str) -> int:
    return MAX_JSON_BYTES if name.endswith(".json") else MAX_MEMBER_BYTES


def _checked_names(members: list[zipfile.ZipInfo]) -> set[str]:
    """Stated sizes can be trusted, because zipfile never inflates a member beyond its own."""
    if len(members) > MAX_MEMBERS:
        raise UserError(f"more than the limit of {MAX_MEMBERS:,} members")
    if sum(member.file_size for member in members) > MAX_INFLATED_BYTES:
        raise UserError(f"inflates beyond the limit of {MAX_INFLATED_BYTES // MIB:,} MiB")

    names: set[str] = set()
    for member in members:
        name = member.filename
        if name in names:
            raise UserError(f"{name}: occurs twice, so two readers could see different contents")
        if member.file_size > _limit_for(name):
            raise UserError(f"{name}: inflates beyond the limit of {_limit_for(name) // MIB} MiB")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UserError(f"{name}: compressed by a method other than deflate")
        names.add(name)
    return names
