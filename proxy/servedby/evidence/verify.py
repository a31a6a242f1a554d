"""Checks an archive offline: its digests, and then every verdict, by running the monitor again."""

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from servedby import __version__
from servedby.audit.journal import METHODS, Entry, apply, entry_of
from servedby.bank.bank import Bank, bank_from_snapshot
from servedby.config.schema import PROBES_PER_ROUND
from servedby.detectors.monitor import MonitorState
from servedby.errors import UserError
from servedby.evidence import contents
from servedby.evidence.archive import MAX_ARCHIVE_BYTES, Archive, Manifest
from servedby.evidence.comparison import first_difference
from servedby.evidence.contents import Exchange, Segment, Summary
from servedby.files import read_bytes
from servedby.store.journal import SEGMENT_LENGTH

# The monitor's work grows with the square of the answers that it remembers, which are never near so many.
MAX_STATE_VALUES = 2000

# The monitor trusts its own state, so one that it never wrote can trip it up anywhere.
_NONSENSE = (ArithmeticError, AssertionError, LookupError, StopIteration, TypeError, ValueError)

Progress = Callable[[int, int], None]


class Replay(msgspec.Struct, frozen=True):
    entries: int
    skipped: int  # Made by an earlier release's method, or in a segment that began under one.
    banks: int
    trusted_states: list[int]  # The positions before which the monitor's state could only be taken as given.
    last: Entry


class Verification(msgspec.Struct, frozen=True):
    manifest: Manifest
    summary: Summary
    replay: Replay | None  # None: the verdicts were made by another method, so only the digests were checked.


def verify(path: Path, on_progress: Progress = lambda done, total: None) -> Verification:
    """Raises UserError, naming the member and the field, at the first thing that does not hold."""
    data = read_bytes(path, MAX_ARCHIVE_BYTES)
    try:
        archive = Archive(data)
        summary = archive.decode(contents.SUMMARY, Summary)
        is_ours = archive.manifest.methods == METHODS
        replay = _Replayer(archive, summary).run(on_progress) if is_ours else None
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return Verification(archive.manifest, summary, replay)


class _Replayer:
    def __init__(self, archive: Archive, summary: Summary) -> None:
        self._archive = archive
        self._summary = summary
        self._bank = functools.lru_cache(maxsize=1)(self._fit)

        self._state: MonitorState | None = MonitorState()  # None: it could not be recomputed.
        self._position = 0
        self._trusted_states: list[int] = []
        self._banks: set[str] = set()
        self._outcomes: Counter[str] = Counter()
        self._entries = self._skipped = self._rounds = 0
        self._model: str | None = None

    def run(self, on_progress: Progress) -> Replay:
        names = self._archive.names_in(contents.JOURNAL)
        if not names or len(names) != len(self._archive.names_in(contents.PROBES)):
            raise UserError(f"{contents.JOURNAL}: empty, or not matched one to one by {contents.PROBES}")

        for done, name in enumerate(names):
            on_progress(done, len(names))
            segment = self._archive.decode(name, Segment)
            try:
                _check_shape(segment, name, self._position)
                self._replay(segment, name)
                self._check_probes(segment)
            except _NONSENSE as error:
                raise UserError(
                    f"{name}: not a journal that the monitor can have written ({error!r})"
                ) from error

        self._check_summary()
        return Replay(
            self._entries, self._skipped, len(self._banks), self._trusted_states, segment.entries[-1]
        )

    def _replay(self, segment: Segment, name: str) -> None:
        start = segment.entries[0].position
        if start == self._position and self._state is not None:
            _require_same(f"{name}: the monitor's state", segment.state, self._state)
        else:
            self._trusted_states.append(start)

        self._state = segment.state
        for entry in segment.entries:
            self._state = self._recompute(entry, name)
        self._position = segment.entries[-1].position + 1

        for entry, cause in contents.rounds_of(segment.entries):
            if entry.at >= self._summary.since:
                self._rounds, self._model = self._rounds + 1, cause.settings.model
                self._outcomes.update(probe.outcome.value for probe in cause.probes)

    def _recompute(self, entry: Entry, name: str) -> MonitorState | None:
        if self._state is None or entry.methods != METHODS:
            self._skipped += 1
            return None

        bank = self._bank(entry.bank) if entry.bank else None
        step = apply(self._state, entry.cause.reread(), entry.at, bank)
        recomputed = entry_of(step, entry.position, entry.at, entry.cause, bank)
        _require_same(f"{name}: entry {entry.position}", entry, recomputed)
        self._entries += 1
        return step.state

    def _check_probes(self, segment: Segment) -> None:
        """The readable copy of each probe must be the journal's own, to the letter."""
        name = contents.probes_name(segment.entries[0].position)
        copies, originals = self._archive.decode(name, list[Exchange]), contents.exchanges(segment.entries)
        if len(copies) != len(originals):
            raise UserError(f"{name}: holds {len(copies)} probes, and the journal {len(originals)}")

        # Another release may spell a request differently.
        spells_alike = self._archive.manifest.servedby == __version__
        for copy, original in zip(copies, originals, strict=True):
            for field in Exchange.__struct_fields__:
                if getattr(copy, field) != getattr(original, field) and (spells_alike or field != "request"):
                    raise UserError(f"{name}: round {original.position}: `{field}` is not the journal's")

    def _check_summary(self) -> None:
        counted = replace(self._summary, rounds=self._rounds, probes=dict(self._outcomes))
        _require_same(contents.SUMMARY, self._summary, counted)
        if self._summary.subject.model != self._model:
            raise UserError(f"{contents.SUMMARY}: its model is not the one that the last round asked for")

    def _fit(self, digest: str) -> Bank:
        name = contents.bank_name(digest)
        snapshot = self._archive.read(name)
        try:
            bank = bank_from_snapshot(snapshot)
        except UserError as error:
            raise UserError(f"{name}: {error}") from error

        if bank.digest != digest:
            raise UserError(f"{name}: not the bank that the journal names")
        self._banks.add(digest)
        return bank


def _check_shape(segment: Segment, name: str, earliest: int) -> None:
    positions = [entry.position for entry in segment.entries]
    start = positions[0] if positions else -1
    is_in_order = start >= earliest and positions == list(range(start, start + len(positions)))
    if not is_in_order or name != contents.journal_name(start) or len(positions) > SEGMENT_LENGTH:
        raise UserError(f"{name}: its entries are missing or out of order")

    for entry, cause in contents.rounds_of(segment.entries):
        if max(len(cause.probes), len(cause.reference_probes)) > PROBES_PER_ROUND:
            raise UserError(f"{name}: entry {entry.position} has more than {PROBES_PER_ROUND} probes")
    if not all(0 <= entry.at <= contents.LATEST_TIME for entry in segment.entries):
        raise UserError(f"{name}: an entry's time is no date")
    if _values_in(msgspec.to_builtins(segment.state)) > MAX_STATE_VALUES:
        raise UserError(
            f"{name}: the monitor's state holds more than the limit of {MAX_STATE_VALUES:,} values"
        )


def _values_in(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_values_in, value.values()))
    return sum(map(_values_in, value)) if isinstance(value, list | tuple) else 1


def _require_same(where: str, recorded: object, recomputed: object) -> None:
    if difference := first_difference(recorded, recomputed):
        raise UserError(f"{where}: {difference}")
