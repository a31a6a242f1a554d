"""What an archive holds. These names and shapes are stored: add to them, or raise ``archive.VERSION``."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated

import msgspec

from servedby.audit.journal import Entry, Round, probes_of
from servedby.dialects.base import Json
from servedby.dialects.request import request_body
from servedby.dialects.usage import Usage
from servedby.incidents.documents import Incident
from servedby.store.journal import ROUND
from servedby.totals import Totals
from servedby.web.markup import moment

SUMMARY = "summary.json"
REPORT = "report.html"
JOURNAL = "journal/"
PROBES = "probes/"

LATEST_TIME = 1e11  # Beyond the year 5000, and still a date that can be printed.
Time = Annotated[float, msgspec.Meta(ge=0, le=LATEST_TIME)]


class ArchiveSubject(msgspec.Struct, frozen=True):
    """One endpoint and model. The interval and the reference are as configured at the time of the export."""

    target: str
    model: str
    upstream: str
    host: str  # As the probes recorded it, and empty if none did. The rest of a URL may hold a credential.
    interval_seconds: float
    reference: str | None


class ArchiveSummary(msgspec.Struct, frozen=True):
    subject: ArchiveSubject
    since: Time
    until: Time
    rounds: int
    probes: dict[str, int]  # By outcome.
    probe_input_tokens: int
    probe_output_tokens: int
    traffic: Totals  # What apps sent to this model, with up to an hour more at either end.

    follows_restart: bool = False  # The period was cut to begin where the target was reconfigured.
    incidents: list[Incident] = []


class Segment(msgspec.Struct, frozen=True):
    """Consecutive journal entries, and the monitor's state before the first, in the form of its release."""

    state: msgspec.Raw
    entries: tuple[Entry, ...]


class ProbeCopy(msgspec.Struct, frozen=True):
    """One probe, as a provider would look it up."""

    position: int  # Of its entry, in the journal.
    started_at: float
    finished_at: float
    request_id: str | None
    request: Json | None  # None for a follow-up, which is an app's request, and for a context check.
    outcome: str
    reported_model: str | None
    usage: Usage
    answer: str
    kind: str = ROUND
    endpoint: str | None = None


class JournalTotals:
    """What the summary says of the journal. It is counted for the export, and again by `verify`."""

    def __init__(self, since: float) -> None:
        self._since = since
        self.rounds = self.input_tokens = self.output_tokens = 0
        self.last_round: Round | None = None
        self.outcomes: Counter[str] = Counter()
        self.kinds: Counter[str] = Counter()
        self.endpoints: set[str] = set()

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            probes = probes_of(entry)
            self.endpoints.update(probe.endpoint for probe in probes if probe.endpoint)
            if entry.at < self._since:
                continue

            self.kinds[entry.point().kind] += 1
            self.outcomes.update(probe.outcome.value for probe in probes)
            self.input_tokens += sum(probe.billed_tokens[0] for probe in probes)
            self.output_tokens += sum(probe.billed_tokens[1] for probe in probes)
            if isinstance(entry.cause, Round):
                self.rounds, self.last_round = self.rounds + 1, entry.cause

    def extend(self, later: "JournalTotals") -> None:
        self.rounds += later.rounds
        self.input_tokens += later.input_tokens
        self.output_tokens += later.output_tokens
        self.last_round = later.last_round or self.last_round
        self.outcomes += later.outcomes
        self.kinds += later.kinds
        self.endpoints |= later.endpoints


def journal_name(start: int) -> str:
    return f"{JOURNAL}{start:010}.json"


def probes_name(start: int) -> str:
    return f"{PROBES}{start:010}.json"


def requests_name(start: int) -> str:
    return f"requests/{start:010}.csv"


def bank_name(digest: str) -> str:
    return f"banks/{digest}.msgpack"


def probe_copies(entries: Iterable[Entry]) -> list[ProbeCopy]:
    return [
        ProbeCopy(
            position=entry.position,
            started_at=probe.started_at,
            finished_at=probe.finished_at,
            request_id=probe.request_id,
            request=request_body(entry.cause.settings, probe.challenge.prompt)
            if isinstance(entry.cause, Round)
            else None,
            outcome=probe.outcome.value,
            reported_model=probe.reported_model,
            usage=probe.usage,
            answer=probe.text,
            kind=entry.point().kind,
            endpoint=probe.endpoint or None,
        )
        for entry in entries
        for probe in probes_of(entry)
    ]


def earlier_evidence(restarted_at: float) -> str:
    just_before = moment(restarted_at - 0.001, "%Y-%m-%dT%H:%M:%S.%fZ")
    return f"For the endpoint or model before that, export with --until {just_before}"
