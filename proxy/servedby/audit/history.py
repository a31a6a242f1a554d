"""Reads a target's journal back, for pages, the API and evidence."""

import msgspec
from sqlalchemy import Connection

from servedby.audit.entries import Entry, Round, answers, decode_entry
from servedby.audit.verdicts import Event
from servedby.fingerprint.numbers import LARGEST
from servedby.store import journal

FINGERPRINT_ROUNDS = 8  # Enough for a shape to show, few enough for a swap to show soon.


class RecordedEvent(msgspec.Struct, frozen=True):
    id: int
    position: int
    event: Event


def rounds(connection: Connection, target: str, limit: int, before: int | None) -> list[Entry]:
    return [decode_entry(text) for text in journal.latest_rounds(connection, target, limit, before)]


def events(connection: Connection, target: str, limit: int, before: int | None) -> list[RecordedEvent]:
    return [
        RecordedEvent(event_id, position, msgspec.json.decode(text, type=Event))
        for event_id, position, text in journal.latest_events(connection, target, limit, before)
    ]


def observed_frequencies(connection: Connection, target: str) -> tuple[int, list[float]]:
    """How many recent answers there are, and each value's share in them."""
    causes = [entry.cause for entry in rounds(connection, target, FINGERPRINT_ROUNDS, None)]
    recent = [answer for cause in causes if isinstance(cause, Round) for answer in answers(cause.probes)]

    counts = [0] * LARGEST
    for answer in recent:
        for value in answer.numbers:
            counts[value - 1] += 1
    total = sum(counts) or 1
    return len(recent), [count / total for count in counts]
