"""What an archive holds. These names and shapes are stored: change them only with ``archive.VERSION``."""

from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec

from servedby.audit.journal import Entry, Round
from servedby.detectors.monitor import MonitorState
from servedby.dialects.base import Json
from servedby.dialects.request import request_body
from servedby.dialects.usage import Usage
from servedby.store.traffic import TrafficTotal

SUMMARY = "summary.json"
REPORT = "report.html"
JOURNAL = "journal/"
PROBES = "probes/"

LATEST_TIME = 1e11  # Beyond the year 5000, and still a date that can be printed.
Time = Annotated[float, msgspec.Meta(ge=0, le=LATEST_TIME)]


class Subject(msgspec.Struct, frozen=True):
    """The model is the last round's. The rest is as configured at the time of the export."""

    target: str
    model: str
    upstream: str
    host: str  # The rest of the URL may hold a credential.
    interval_seconds: float
    reference: str | None


class Summary(msgspec.Struct, frozen=True):
    subject: Subject
    since: Time
    until: Time
    rounds: int
    probes: dict[str, int]  # By outcome.
    probe_input_tokens: int
    probe_output_tokens: int
    traffic: TrafficTotal  # What apps sent to this model, from the start of the period's first hour.


class Segment(msgspec.Struct, frozen=True):
    """Consecutive journal entries, and the monitor's state before the first."""

    state: MonitorState
    entries: tuple[Entry, ...]


class Exchange(msgspec.Struct, frozen=True):
    """One probe, as a provider would look it up."""

    position: int  # Of its round, in the journal.
    started_at: float
    finished_at: float
    request_id: str | None
    request: Json
    outcome: str
    reported_model: str | None
    usage: Usage
    answer: str


def journal_name(start: int) -> str:
    return f"{JOURNAL}{start:010}.json"


def probes_name(start: int) -> str:
    return f"{PROBES}{start:010}.json"


def bank_name(digest: str) -> str:
    return f"banks/{digest}.msgpack"


def rounds_of(entries: Iterable[Entry]) -> Iterator[tuple[Entry, Round]]:
    return ((entry, entry.cause) for entry in entries if isinstance(entry.cause, Round))


def exchanges(entries: Iterable[Entry]) -> list[Exchange]:
    return [
        Exchange(
            position=entry.position,
            started_at=probe.started_at,
            finished_at=probe.finished_at,
            request_id=probe.request_id,
            request=request_body(cause.settings, probe.challenge.prompt),
            outcome=probe.outcome.value,
            reported_model=probe.reported_model,
            usage=probe.usage,
            answer=probe.text,
        )
        for entry, cause in rounds_of(entries)
        for probe in cause.probes
    ]
