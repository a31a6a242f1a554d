"""Checks an archive offline: its digests, and then every verdict, by running the monitor again."""

import functools
import gc
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec
from msgspec.structs import replace

from servedby.errors import UserError
from servedby.evidence import contents
from servedby.evidence.archive import MAX_ARCHIVE_BYTES, Archive, Manifest
from servedby.evidence.contents import ArchiveSummary, JournalTotals
from servedby.evidence.replay import Replay, Replayer, require_same, still_the_same
from servedby.files import MIB, read_bytes

# Another process takes a second or two to start, and must fit the banks for itself.
BYTES_FOR_A_PROCESS = 24 * MIB
MOST_PROCESSES = 8  # Each holds the archive in memory.
STRETCHES = 32  # Enough to show progress, and to keep every process busy until the end.

OnProgress = Callable[[int, int], None]


class Verification(msgspec.Struct, frozen=True):
    manifest: Manifest
    summary: ArchiveSummary
    replay: Replay | None  # None: no detector is as it was then, so only the digests were checked.


def verify(path: Path, on_progress: OnProgress = lambda done, total: None) -> Verification:
    """Raises UserError, naming the member and the field, at the first thing that does not hold."""
    data = read_bytes(path, MAX_ARCHIVE_BYTES)
    try:
        archive = Archive(data)
        archive.check_digests()
        summary = archive.decode(contents.SUMMARY, ArchiveSummary)
        can_replay = still_the_same(archive.manifest.methods)
        replay = _replay(path, archive, summary, on_progress) if can_replay else None
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return Verification(archive.manifest, summary, replay)


def _replay(path: Path, archive: Archive, summary: ArchiveSummary, on_progress: OnProgress) -> Replay:
    """Each segment has the state that it starts from, so stretches of them can be replayed side by side."""
    names = archive.names_in(contents.JOURNAL)
    if not names or len(names) != len(archive.names_in(contents.PROBES)):
        raise UserError(f"{contents.JOURNAL}: empty, or not matched one to one by {contents.PROBES}")

    length = math.ceil(len(names) / STRETCHES)
    stretches = [range(len(names))[at : at + length] for at in range(0, len(names), length)]
    processes = min(archive.size_of(names) // BYTES_FOR_A_PROCESS, os.cpu_count() or 1, MOST_PROCESSES)
    if processes > 1 and path.is_file():  # A pipe can't be read twice.
        parts = _side_by_side(path, archive.manifest, summary.since, stretches, processes)
    else:
        parts = map(Replayer(archive, summary.since).run, stretches)

    on_progress(0, len(stretches))
    whole = next(parts)
    for done, part in enumerate(parts, 2):
        whole.extend(part)
        on_progress(done, len(stretches))
    _check_summary(summary, whole.totals)
    return whole


def _side_by_side(
    path: Path, manifest: Manifest, since: float, stretches: list[range], processes: int
) -> Iterator[Replay]:
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(functools.partial(_replay_in_child, path, manifest, since), stretches)


def _replay_in_child(path: Path, manifest: Manifest, since: float, stretch: range) -> Replay:
    opened, replayer = _open_in_child(path, since)
    if opened != manifest:
        raise UserError("the file changed while it was being checked")
    return replayer.run(stretch)


@functools.cache
def _open_in_child(path: Path, since: float) -> tuple[Manifest, Replayer]:
    archive = Archive(read_bytes(path, MAX_ARCHIVE_BYTES))
    gc.set_threshold(100_000)  # A replay makes millions of short-lived objects, and hardly a cycle.
    return archive.manifest, Replayer(archive, since)


def _check_summary(summary: ArchiveSummary, totals: JournalTotals) -> None:
    require_same(
        contents.SUMMARY, summary, replace(summary, rounds=totals.rounds, probes=dict(totals.outcomes))
    )

    if totals.last_round is None or summary.subject.model != totals.last_round.settings.model:
        raise UserError(f"{contents.SUMMARY}: its model is not the one that the last round asked for")
    if totals.endpoints != {summary.subject.host} - {""}:
        recorded = " and ".join(sorted(totals.endpoints)) or "none"
        raise UserError(f"{contents.SUMMARY}: its host is not the one that the probes recorded ({recorded})")
