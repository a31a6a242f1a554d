"""Asks for a probe when replies report a new model name or system fingerprint. It raises no alert."""

import zlib

from msgspec import Struct

from servedby.detectors.base import Context, Detector, Finding, Observation, Topic, Want
from servedby.detectors.window import Window
from servedby.token_bucket import TokenBucket

MOST_VALUES = 64  # A large provider has a few dozen fingerprints in service for one model.

# A deployment or two is probed at once, and a value that never settles six times a day.
PROBES = TokenBucket(3, rate=1 / (4 * 3600))


class BackendMemory(Struct, frozen=True, omit_defaults=True):
    names: tuple[int, ...] = ()  # Checksums.
    fingerprints: tuple[int, ...] = ()
    full_at: float = 0.0  # When the bucket is full again.


def step(memory: BackendMemory, window: Observation, context: Context) -> Finding[BackendMemory] | None:
    if not isinstance(window, Window):
        return None

    names = _with(memory.names, [zlib.crc32(labels.model.encode()) for labels in window.labels])
    fingerprints = _with(memory.fingerprints, [labels.system_fingerprint for labels in window.labels])
    # A field's first value is no change.
    if not any(
        len(new) > 1 and new != old
        for old, new in ((memory.names, names), (memory.fingerprints, fingerprints))
    ):
        return Finding(BackendMemory(names, fingerprints, memory.full_at))

    if PROBES.left(memory.full_at, context.at) < 1:
        return None  # It is not remembered, so it is probed later if it is still there.
    full_at = PROBES.take(memory.full_at, context.at)
    return Finding(BackendMemory(names, fingerprints, full_at), wants=Want.PROBE)


def _with(known: tuple[int, ...], values: list[int]) -> tuple[int, ...]:
    """Zero is the checksum of a value that was not given."""
    return tuple(dict.fromkeys((*known, *filter(None, values))))[-MOST_VALUES:]


DETECTOR = Detector(
    kind="new_backend",
    version=1,
    topic=Topic.TRAFFIC,
    memory=BackendMemory,
    step=step,
    advice="Nothing: it only asks for a probe.",
)
