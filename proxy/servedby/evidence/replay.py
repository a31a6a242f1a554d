"""Runs the monitor again over a stretch of an archive's journal, and compares what it finds.

Entries that this release's methods made are compared whole. For those of another release, each detector whose
own version still matches is run and compared, and the findings of the others are taken as recorded.
A detector's recorded fault is replayed as a fault, since its cause may have passed.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from servedby import __version__
from servedby.audit.journal import METHODS, Entry, Methods, Restart, Round, TrafficWindow, apply, entry_of
from servedby.audit.schedule import Trigger
from servedby.bank.bank import Bank, bank_from_snapshot
from servedby.detectors.alert import Alert
from servedby.detectors.monitor import MonitorState, decode_state
from servedby.detectors.table import recomputable
from servedby.detectors.verdict import Verdict
from servedby.detectors.window import MOST_SAMPLES
from servedby.errors import UserError
from servedby.evidence import contents
from servedby.evidence.archive import Archive
from servedby.evidence.comparison import first_difference
from servedby.evidence.contents import JournalTotals, ProbeCopy, Segment
from servedby.files import decode_json
from servedby.store.journal import SEGMENT_LENGTH

# The monitor's work grows with the square of the answers that it remembers, which are never near so many.
MAX_STATE_ANSWERS = 2000
MAX_STATE_VALUES = 20_000  # Of any kind. Most are counts from the traffic.
MOST_PROBES = max(trigger.probes for trigger in Trigger)

# The monitor trusts its own state, so one that it never wrote can trip it up anywhere.
_NONSENSE = (ArithmeticError, AssertionError, LookupError, StopIteration, TypeError, ValueError)


@dataclass
class Replay:
    totals: JournalTotals
    last: Entry
    entries: int = 0  # Those for which any detector was recomputed.
    skipped: int = 0  # Those for which none could be.
    recomputed: set[str] = field(default_factory=set)  # Kinds of detector.
    changed: Counter[str] = field(default_factory=Counter)  # The entries that each kind could not recompute.
    failed: Counter[str] = field(default_factory=Counter)  # The entries on which each kind had a fault.
    banks: set[str] = field(default_factory=set)

    # The positions before which the monitor's state could only be taken as given.
    trusted_states: list[int] = field(default_factory=list)

    def extend(self, later: "Replay") -> None:
        self.totals.extend(later.totals)
        self.last = later.last
        self.entries += later.entries
        self.skipped += later.skipped
        self.recomputed |= later.recomputed
        self.changed += later.changed
        self.failed += later.failed
        self.banks |= later.banks
        self.trusted_states += later.trusted_states


def still_the_same(methods: Methods) -> frozenset[str]:
    """The detectors that this release runs just as these methods did."""
    if methods.monitor != METHODS.monitor:
        return frozenset()
    return recomputable(methods.detectors, has_same_scorer=methods.fit == METHODS.fit)


class _RecordedVerdict(msgspec.Struct):
    verdict: dict[str, Any]


class _RecordedVerdicts(msgspec.Struct):
    """A segment's verdicts, with only the fields that their release had."""

    entries: list[_RecordedVerdict]


class _AlertsOfState(msgspec.Struct):
    """The states in archives of 0.2 hold no verdict, but only its alerts."""

    alerts: dict[str, Alert] = {}
    verdict: Verdict | None = None


class Replayer:
    def __init__(self, archive: Archive, since: float) -> None:
        self._archive = archive
        self._since = since
        self._names = archive.names_in(contents.JOURNAL)
        self._bank = functools.lru_cache(maxsize=1)(self._fit)

    def run(self, stretch: range) -> Replay:
        """Replay these of the journal's segments, and check that the next one starts from where they end."""
        found: Replay | None = None
        state: MonitorState | None = MonitorState()  # None: it could not be recomputed whole.
        position = 0

        for index in range(stretch.start, min(stretch.stop + 1, len(self._names))):
            name = self._names[index]
            segment = self._archive.decode(name, Segment)
            try:
                _check_shape(segment, name, position, is_first=index == 0)
                found = found or Replay(JournalTotals(self._since), segment.entries[-1])
                kinds = still_the_same(segment.entries[0].methods)
                start = _saved_state(segment, name, kinds) if kinds else None

                if start and (index == 0 or index > stretch.start):
                    _check_start(
                        segment,
                        name,
                        start,
                        state if segment.entries[0].position == position else None,
                        found,
                    )
                if index in stretch:
                    state = self._replay(segment, name, start, kinds, found)
                    self._check_probes(segment)
            except _NONSENSE as error:
                raise UserError(
                    f"{name}: not a journal that the monitor can have written ({error!r})"
                ) from error
            position = segment.entries[-1].position + 1

        assert found is not None
        return found

    def _replay(
        self, segment: Segment, name: str, state: MonitorState | None, kinds: frozenset[str], found: Replay
    ) -> MonitorState | None:
        entries, methods = segment.entries, segment.entries[0].methods
        found.totals.add(entries)
        found.last = entries[-1]
        found.changed.update(dict.fromkeys(methods.detectors.keys() - kinds, len(entries)))

        # Each release starts a segment of its own, so entries of two methods in one can't be replayed.
        if state is None or any(each.methods != methods for each in entries):
            found.skipped += len(entries)
            return None

        found.entries += len(entries)
        found.recomputed |= kinds
        found.failed.update(
            kind for each in entries for kind in kinds & {fault.kind for fault in each.faults}
        )
        found.banks.update(each.bank for each in entries if each.bank)
        if methods != METHODS:
            self._replay_some(segment, name, state, kinds)
            return None

        for entry in entries:
            bank = self._bank(entry.bank) if entry.bank else None
            step = apply(state, entry.cause.reread(), entry.at, bank, faults=entry.faults)
            recomputed = entry_of(step, entry.position, entry.at, entry.cause, bank)
            require_same(f"{name}: entry {entry.position}", entry, recomputed)
            state = step.state
        return state

    def _replay_some(self, segment: Segment, name: str, state: MonitorState, kinds: frozenset[str]) -> None:
        """Compare these detectors' alerts, and the fields of the verdict to which they give values."""
        fields: set[str] = set()
        recorded = self._archive.decode(name, _RecordedVerdicts).entries
        for entry, stored in zip(segment.entries, recorded, strict=True):
            bank = self._bank(entry.bank) if entry.bank else None
            step = apply(state, entry.cause.reread(), entry.at, bank, kinds, entry.faults)
            fields |= step.fields & stored.verdict.keys()

            ours, theirs = (_findings(each, kinds, fields) for each in (step.state.verdict, entry.verdict))
            require_same(f"{name}: entry {entry.position}", {"verdict": theirs}, {"verdict": ours})
            own = {each: getattr(step.state.verdict, each) for each in step.fields - fields}
            state = replace(step.state, verdict=replace(entry.verdict, **own))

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
        manifest = self._archive.manifest
        spells_alike = (manifest.servedby, manifest.methods) == (__version__, METHODS)
        for copy, original in zip(copies, originals, strict=True):
            for part in ProbeCopy.__struct_fields__:
                if getattr(copy, part) != getattr(original, part) and (spells_alike or part != "request"):
                    raise UserError(f"{name}: round {original.position}: `{part}` is not the journal's")

    def _fit(self, digest: str) -> Bank:
        name = contents.bank_name(digest)
        snapshot = self._archive.read(name)
        try:
            bank = bank_from_snapshot(snapshot)
        except UserError as error:
            raise UserError(f"{name}: {error}") from error

        if bank.digest != digest:
            raise UserError(f"{name}: not the bank that the journal names")
        return bank


def _check_shape(segment: Segment, name: str, earliest: int, *, is_first: bool) -> None:
    positions = [entry.position for entry in segment.entries]
    start = positions[0] if positions else -1
    is_in_order = start >= earliest and positions == list(range(start, start + len(positions)))
    if not is_in_order or name != contents.journal_name(start) or len(positions) > SEGMENT_LENGTH:
        raise UserError(f"{name}: its entries are missing or out of order")

    for entry in segment.entries:
        match entry.cause:
            case Round() as cause if max(len(cause.probes), len(cause.reference_probes)) > MOST_PROBES:
                raise UserError(f"{name}: entry {entry.position} has more than {MOST_PROBES} probes")
            case Restart() if not is_first or entry.position > start:
                raise UserError(f"{name}: entry {entry.position} changes the endpoint, but is not the first")
            case TrafficWindow(window=window) if len(window.sampled) > MOST_SAMPLES:
                raise UserError(f"{name}: entry {entry.position} has more than {MOST_SAMPLES:,} samples")
        if not 0 <= entry.at <= contents.LATEST_TIME:
            raise UserError(f"{name}: an entry's time is no date")


def _check_start(
    segment: Segment, name: str, saved: MonitorState, replayed: MonitorState | None, found: Replay
) -> None:
    first = segment.entries[0]
    if replayed is not None and (first.methods == METHODS or first.position == 0):
        require_same(f"{name}: the monitor's state", saved, replayed)
    elif not isinstance(first.cause, Restart):
        found.trusted_states.append(first.position)


def _findings(verdict: Verdict, kinds: frozenset[str], fields: set[str]) -> dict[str, object]:
    """An alert's severity is left out, since another detector can explain a page away."""
    alerts = {each.kind: each for each in verdict.alerts if each.kind in kinds}
    brief = {
        kind: {"since": each.since, "before": each.before, "after": each.after}
        for kind, each in alerts.items()
    }
    return {"alarms": brief} | {name: getattr(verdict, name) for name in sorted(fields)}


def _saved_state(segment: Segment, name: str, kinds: frozenset[str]) -> MonitorState:
    text, first = bytes(segment.state), segment.entries[0]
    stored = decode_json(text, _AlertsOfState, name)
    state = decode_state(text, kinds)
    values = _values_in(msgspec.to_builtins(state, builtin_types=[bytes]))
    if len(values) > MAX_STATE_VALUES or list(map(type, values)).count(bytes) > MAX_STATE_ANSWERS:
        limit = f"{MAX_STATE_VALUES:,} values or {MAX_STATE_ANSWERS:,} answers"
        raise UserError(f"{name}: the monitor's state holds more than the limit of {limit}")

    if stored.verdict is None and first.position and first.methods != METHODS:
        return replace(state, verdict=replace(first.verdict, alerts=tuple(stored.alerts.values())))
    return state


def _values_in(document: object) -> list[object]:
    values, waiting = [], [document]
    for each in waiting:  # It grows as it is read.
        if type(each) is dict:
            waiting += each.values()
        elif type(each) is list or type(each) is tuple:
            waiting += each
        else:
            values.append(each)
    return values


def require_same(where: str, recorded: object, recomputed: object) -> None:
    if difference := first_difference(recorded, recomputed):
        raise UserError(f"{where}: {difference}")
