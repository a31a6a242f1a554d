"""The archive's readable part: one HTML file that needs nothing else."""

from collections import Counter, deque
from collections.abc import Sequence

import msgspec
from sqlalchemy import Connection

from servedby import __version__
from servedby.audit import histogram
from servedby.audit.journal import METHODS, Entry, Round
from servedby.audit.status import TargetView
from servedby.bank.bank import Bank
from servedby.detectors.verdict import Event
from servedby.evidence.contents import Summary, probes_name
from servedby.fingerprint.scoring import Analysis
from servedby.store import journal
from servedby.web.habits import habits
from servedby.web.markup import render, stylesheet
from servedby.web.timeline import timeline

MOST_EVENTS = 200
MOST_ROUNDS = 60
LEAD_UP = 3  # Rounds before an event, which are what it rests on.

CANNOT_SHOW = (
    "That the answers came from this provider. Providers sign nothing, and whoever holds an archive can "
    "rebuild all of it. The provider can look up the request ids in its own logs.",
    "Which model served the apps. Only probes are judged, and a relay that spots them can cheat.",
    "Certainty. Verdicts are statistical, near-twins can't be told apart, and a bank can be mislabelled.",
    "Why a model changed. A vendor's own update can look like a swap.",
)


class Citation(msgspec.Struct, frozen=True):
    """A round that the report points to. It quotes no answer, for `verify` could not check the quote."""

    at: float
    analysis: Analysis | None
    identity: str
    request_ids: list[str | None]
    member: str
    position: int


class Findings:
    """What the report needs of the period's entries, gathered in bounded memory as they pass."""

    def __init__(self, since: float) -> None:
        self._since = since
        self._recent: deque[Citation] = deque(maxlen=LEAD_UP + 1)
        self._cited: dict[int, Citation] = {}

        self.rounds = self.input_tokens = self.output_tokens = self.event_count = 0
        self.last_round: Round | None = None
        self.outcomes: Counter[str] = Counter()
        self.events: deque[Event] = deque(maxlen=MOST_EVENTS)
        self.latest: deque[Entry] = deque(maxlen=histogram.FINGERPRINT_ANSWERS)

    def add(self, segment: Sequence[Entry]) -> None:
        for entry in segment:
            if entry.at < self._since:
                continue

            self.latest.append(entry)
            if isinstance(entry.cause, Round):
                self._add_round(entry, entry.cause, probes_name(segment[0].position))
            if entry.events:
                self.events.extend(entry.events)
                self.event_count += len(entry.events)
                self._cited = {each.position: each for each in self.citations}

    @property
    def citations(self) -> list[Citation]:
        """The rounds that led up to events, and the latest ones, oldest first."""
        return list((self._cited | {each.position: each for each in self._recent}).values())[-MOST_ROUNDS:]

    def _add_round(self, entry: Entry, cause: Round, member: str) -> None:
        self.rounds += 1
        self.last_round = cause
        self.outcomes.update(probe.outcome.value for probe in cause.probes)
        self.input_tokens += sum(probe.billed_tokens[0] for probe in cause.probes)
        self.output_tokens += sum(probe.billed_tokens[1] for probe in cause.probes)

        ids = [probe.request_id for probe in cause.probes]
        self._recent.append(
            Citation(entry.at, entry.analysis, entry.verdict.identity, ids, member, entry.position)
        )


def write_report(
    connection: Connection,
    view: TargetView,
    bank: Bank | None,
    summary: Summary,
    findings: Findings,
    banks: list[str],
) -> str:
    last = findings.latest[-1]
    points = journal.timeline(connection, view.target.name, summary.since)
    fingerprint = histogram.fingerprint(reversed(findings.latest), bank, last.verdict.expected)

    return render(
        __package__,
        "report.html",
        stylesheet=stylesheet(),
        summary=summary,
        findings=findings,
        last=last,
        timeline=timeline(points, summary.until, view.fresh_for, last.verdict.expected),
        fingerprint=fingerprint,
        habits=habits(fingerprint.observed, fingerprint.expected),
        banks=banks,
        release=__version__,
        methods=METHODS,
        cannot_show=CANNOT_SHOW,
    )
