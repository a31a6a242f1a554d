"""Everything that a bank is made from, in one value. Evidence archives keep it, so its shape is versioned."""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from servedby.bank.file import BankFile, FileKind, Revision
from servedby.config.schema import BankSettings, ScorerName
from servedby.errors import UserError
from servedby.files import MIB

MAX_ENROLLED = 1000
MAX_TOTAL_BYTES = 1024 * MIB

_MADE_FROM = {"discriminant": FileKind.REFERENCE, "modeltrace": FileKind.STATISTICS}


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    source: str
    fetched_at: float
    scorer: ScorerName
    main: BankFile  # The file that the scorer is made from.
    reference: BankFile | None = None  # With ModelTrace's statistics, this file gives the names and prompts.
    enrolled: Annotated[tuple[BankFile, ...], Meta(max_length=MAX_ENROLLED)] = ()

    @property
    def files(self) -> tuple[BankFile, ...]:
        return tuple(file for file in (self.main, self.reference, *self.enrolled) if file)

    @property
    def digest(self) -> str:
        """Depends on the content alone: the same files give the same digest, wherever they came from."""
        parts = [self.scorer, *(file.sha256 for file in self.files)]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def with_enrolled(self, enrolled: Iterable[BankFile]) -> "Snapshot":
        """ModelTrace's statistics are already fitted, so only the discriminant can take more answers."""
        usable = tuple(enrolled) if self.scorer == "discriminant" else ()
        return msgspec.structs.replace(self, enrolled=usable)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def from_bytes(data: bytes) -> "Snapshot":
        try:
            return msgspec.msgpack.decode(data, type=Snapshot)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise UserError(f"the bank's snapshot is damaged, or from a newer release: {error}") from error

    def verify(self) -> None:
        """Check that each file has the digest that is stated for it, and is within its limit."""
        room = MAX_TOTAL_BYTES
        for file in self.files:
            if BankFile.from_stream(file.kind, file.name, file.stream) != file:
                raise UserError(f"the bank's snapshot is damaged: {file.name!r} does not match its digest")
            if (room := room - file.size()) < 0:
                raise UserError(
                    f"the bank's files inflate to more than {MAX_TOTAL_BYTES // MIB} MiB together"
                )


def take_snapshot(revision: Revision, settings: BankSettings) -> Snapshot:
    """With no scorer chosen, the discriminant is used wherever there are reference answers."""
    source, reference = revision.source, revision.file(FileKind.REFERENCE)
    scorer = settings.scorer or ("discriminant" if reference else "modeltrace")

    main = revision.file(_MADE_FROM[scorer])
    if main is None and settings.scorer is None:
        raise UserError(f"{source}: holds neither {FileKind.REFERENCE} nor {FileKind.STATISTICS}")
    if main is None:
        raise UserError(f"{source}: the {scorer} scorer needs a {_MADE_FROM[scorer]}, and this has none")
    if settings.sha256 and not main.is_pinned(settings.sha256):
        raise UserError(f"{main.name}: its SHA-256 is {main.sha256}, but bank.sha256 pins {settings.sha256}")

    beside = None if reference is main else reference
    return Snapshot(source=source, fetched_at=revision.fetched_at, scorer=scorer, main=main, reference=beside)
