"""Reads a target's journal back, for pages, the API and evidence."""

from collections.abc import Iterable

import msgspec
from sqlalchemy import Connection

from servedby.audit.entries import Entry, Round, answers, decode_entry
from servedby.audit.verdicts import Event
from servedby.bank.bank import Bank
from servedby.fingerprint.numbers import LARGEST
from servedby.store import journal

FINGERPRINT_ROUNDS = 8  # Enough for a shape to show, few enough for a swap to show soon.


class RecordedEvent(msgspec.Struct, frozen=True):
    id: int
    position: int
    event: Event


class Fingerprint(msgspec.Struct, frozen=True):
    """The share of each value from 1 to 355."""

    answers: int
    observed: list[float]
    expected_model: str | None
    expected: list[float] | None


def rounds(connection: Connection, target: str, limit: int, before: int | None) -> list[Entry]:
    return [decode_entry(text) for text in journal.latest_rounds(connection, target, limit, before)]


def events(connection: Connection, target: str, limit: int, before: int | None) -> list[RecordedEvent]:
    return [
        RecordedEvent(event_id, position, msgspec.json.decode(text, type=Event))
        for event_id, position, text in journal.latest_events(connection, target, limit, before)
    ]


def fingerprint(entries: Iterable[Entry], bank: Bank | None, expected: str | None) -> Fingerprint:
    """The habits in these entries' answers, beside the expected model's if the bank has it."""
    causes = [entry.cause for entry in entries]
    recent = [answer for cause in causes if isinstance(cause, Round) for answer in answers(cause.probes)]

    counts = [0] * LARGEST
    for answer in recent:
        for value in answer.numbers:
            counts[value - 1] += 1
    total = sum(counts) or 1
    observed = [count / total for count in counts]

    if bank is None or expected is None or expected not in bank.entries:
        return Fingerprint(len(recent), observed, None, None)
    return Fingerprint(len(recent), observed, expected, list(bank.scorer.frequencies(expected)))
