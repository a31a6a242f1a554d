"""Checks an archive offline: its digests, and then every verdict, by running the monitor again."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from servedby import __version__
from servedby.audit.journal import METHODS, Entry, Restart, Round, TrafficWindow, apply, entry_of
from servedby.audit.schedule import Trigger
from servedby.bank.bank import Bank, bank_from_snapshot
from servedby.detectors.monitor import MonitorState
from servedby.detectors.window import MOST_SAMPLES
from servedby.errors import UserError
from servedby.evidence import contents
from servedby.evidence.archive import MAX_ARCHIVE_BYTES, Archive, Manifest
from servedby.evidence.comparison import first_difference
from servedby.evidence.contents import ArchiveSummary, JournalTotals, ProbeCopy, Segment
from servedby.files import decode_json, read_bytes
from servedby.store.journal import SEGMENT_LENGTH

# The monitor's work grows with the square of the answers that it remembers, which are never near so many.
MAX_STATE_ANSWERS = 2000
MAX_STATE_VALUES = 20_000  # Of any kind. Most are counts from the traffic.
MOST_PROBES = max(trigger.probes for trigger in Trigger)

# The monitor trusts its own state, so one that it never wrote can trip it up anywhere.
_NONSENSE = (ArithmeticError, AssertionError, LookupError, StopIteration, TypeError, ValueError)

OnProgress = Callable[[int, int], None]


class Replay(msgspec.Struct, frozen=True):
    entries: int
    skipped: int  # Made by another release's methods.
    banks: int
    trusted_states: list[int]  # The positions before which the monitor's state could only be taken as given.
    last: Entry


class Verification(msgspec.Struct, frozen=True):
    manifest: Manifest
    summary: ArchiveSummary
    replay: Replay | None  # None: the verdicts were made by another method, so only the digests were checked.


def verify(path: Path, on_progress: OnProgress = lambda done, total: None) -> Verification:
    """Raises UserError, naming the member and the field, at the first thing that does not hold."""
    data = read_bytes(path, MAX_ARCHIVE_BYTES)
    try:
        archive = Archive(data)
        summary = archive.decode(contents.SUMMARY, ArchiveSummary)
        is_ours = archive.manifest.methods == METHODS
        replay = _Replayer(archive, summary).run(on_progress) if is_ours else None
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return Verification(archive.manifest, summary, replay)


class _Replayer:
    def __init__(self, archive: Archive, summary: ArchiveSummary) -> None:
        self._archive = archive
        self._summary = summary
        self._bank = functools.lru_cache(maxsize=1)(self._fit)

        self._state: MonitorState | None = MonitorState()  # None: it could not be recomputed.
        self._position = 0
        self._trusted_states: list[int] = []
        self._banks: set[str] = set()
        self._totals = JournalTotals(summary.since)
        self._entries = self._skipped = 0

    def run(self, on_progress: OnProgress) -> Replay:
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
        """Each release starts a segment, with the state in its own form."""
        first, before = segment.entries[0], self._state
        self._state = _saved_state(segment, name) if first.methods == METHODS else None
        if self._state is not None:
            if first.position == self._position and before is not None:
                _require_same(f"{name}: the monitor's state", self._state, before)
            elif not isinstance(first.cause, Restart):
                self._trusted_states.append(first.position)

        for entry in segment.entries:
            self._state = self._recompute(entry, name)
        self._position = segment.entries[-1].position + 1
        self._totals.add(segment.entries)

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
        copies, originals = (
            self._archive.decode(name, list[ProbeCopy]),
            contents.probe_copies(segment.entries),
        )
        if len(copies) != len(originals):
            raise UserError(f"{name}: holds {len(copies)} probes, and the journal {len(originals)}")

        # Another release may spell a request differently.
        spells_alike = self._archive.manifest.servedby == __version__
        for copy, original in zip(copies, originals, strict=True):
            for field in ProbeCopy.__struct_fields__:
                if getattr(copy, field) != getattr(original, field) and (spells_alike or field != "request"):
                    raise UserError(f"{name}: round {original.position}: `{field}` is not the journal's")

    def _check_summary(self) -> None:
        summary, totals = self._summary, self._totals
        counted = replace(
            summary,
            rounds=totals.rounds,
            probes=dict(totals.outcomes),
            probes_without_endpoint=totals.without_endpoint,
        )
        _require_same(contents.SUMMARY, summary, counted)

        if totals.last_round is None or summary.subject.model != totals.last_round.settings.model:
            raise UserError(f"{contents.SUMMARY}: its model is not the one that the last round asked for")
        if totals.endpoints != {summary.subject.host} - {""}:
            recorded = " and ".join(sorted(totals.endpoints)) or "none"
            raise UserError(
                f"{contents.SUMMARY}: its host is not the one that the probes recorded ({recorded})"
            )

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

    for entry in segment.entries:
        match entry.cause:
            case Round() as cause if max(len(cause.probes), len(cause.reference_probes)) > MOST_PROBES:
                raise UserError(f"{name}: entry {entry.position} has more than {MOST_PROBES} probes")
            case Restart() if earliest or entry.position > start:
                raise UserError(f"{name}: entry {entry.position} changes the endpoint, but is not the first")
            case TrafficWindow(window=window) if len(window.measured) > MOST_SAMPLES:
                raise UserError(f"{name}: entry {entry.position} has more than {MOST_SAMPLES:,} samples")
        if not 0 <= entry.at <= contents.LATEST_TIME:
            raise UserError(f"{name}: an entry's time is no date")


def _saved_state(segment: Segment, name: str) -> MonitorState:
    state = decode_json(bytes(segment.state), MonitorState, name)
    values = list(_values_in(msgspec.to_builtins(state, builtin_types=[bytes])))
    if len(values) > MAX_STATE_VALUES or sum(isinstance(each, bytes) for each in values) > MAX_STATE_ANSWERS:
        limit = f"{MAX_STATE_VALUES:,} values or {MAX_STATE_ANSWERS:,} answers"
        raise UserError(f"{name}: the monitor's state holds more than the limit of {limit}")
    return state


def _values_in(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _values_in(each)
    else:
        yield value


def _require_same(where: str, recorded: object, recomputed: object) -> None:
    if difference := first_difference(recorded, recomputed):
        raise UserError(f"{where}: {difference}")
