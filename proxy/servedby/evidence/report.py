"""The archive's readable part: one HTML file that needs nothing else."""

from collections import defaultdict, deque
from collections.abc import Sequence

import msgspec

from servedby import __version__
from servedby.audit import histogram
from servedby.audit.journal import METHODS, Entry, FollowUpSent, Round, probes_of
from servedby.bank.bank import Bank
from servedby.detectors.alert import Alert
from servedby.detectors.verdict import Event
from servedby.evidence.contents import ArchiveSummary, JournalTotals, earlier_evidence, probes_name
from servedby.fingerprint.scoring import Analysis
from servedby.incidents import sentences
from servedby.incidents.documents import Incident
from servedby.incidents.spell import DRIFT, FOLLOW_UPS, IDENTITY
from servedby.report import sentences as report_sentences
from servedby.report.documents import StatementLine
from servedby.store.journal import NO_EVIDENCE, Point
from servedby.web.habits import habits
from servedby.web.markup import render, stylesheet
from servedby.web.timeline import timeline

MOST_EVENTS = 200
MOST_CITATIONS = 60
MOST_ENDED_ALERTS = 20
IDS_A_SPELL = 6
LEAD_UP = 3  # Entries with probes before an event, which are what it rests on.

_SHOWN_BY = {IDENTITY: Round, DRIFT: Round, FOLLOW_UPS: FollowUpSent}  # By a spell's basis.

CANNOT_SHOW = (
    "That the answers came from this provider. Providers sign nothing, and whoever holds an archive can "
    "rebuild all of it. The provider can look up the request ids in its own logs.",
    "Which model served any one request of an app. Only probes and follow-ups are fingerprinted. Other "
    "traffic is judged by its names, counts and signatures, and a relay that forges all of them can cheat.",
    "Certainty. Verdicts are statistical, near-twins can't be told apart, and a bank can be mislabelled.",
    "Why a model changed. A vendor's own update can look like a swap.",
)


class Citation(msgspec.Struct, frozen=True):
    """An entry that the report points to. It quotes no answer, for `verify` could not check the quote."""

    at: float
    kind: str
    has_evidence: bool
    analysis: Analysis | None
    state: str  # Of identity after a round, and of the traffic after anything else.
    request_ids: list[str | None]
    member: str
    position: int


class ReportFacts:
    """What the report needs of the entries, gathered in bounded memory as they pass."""

    def __init__(self, since: float, incidents: Sequence[Incident]) -> None:
        self._since = since
        self._spells = [spell for incident in incidents for spell in incident.spells]
        self._recent: deque[Citation] = deque(maxlen=LEAD_UP + 1)
        self._cited: dict[int, Citation] = {}

        self._proven: dict[tuple[str, float], Alert] = {}  # Those that stand, by kind and start.
        self.ended_alerts: deque[tuple[float, Alert]] = deque(maxlen=MOST_ENDED_ALERTS)  # With their ends.

        self.totals = JournalTotals(since)
        self.banks: set[str] = set()
        self.last: Entry | None = None
        self.evidence_at: float | None = None
        self.has_requests = False
        self.event_count = 0
        self.events: deque[Event] = deque(maxlen=MOST_EVENTS)
        self.rounds: deque[Entry] = deque(maxlen=histogram.FINGERPRINT_ANSWERS)
        self.bad_rounds: deque[Entry] = deque(maxlen=histogram.FINGERPRINT_ANSWERS)  # Those inside a spell.
        self.spell_ids: defaultdict[tuple[int, int], list[str]] = defaultdict(list)  # By incident and number.

    def add(self, segment: Sequence[Entry]) -> None:
        self.totals.add(segment)
        self.banks.update(entry.bank for entry in segment if entry.bank)
        self.last = segment[-1]

        for entry in segment:
            is_round = isinstance(entry.cause, Round)
            has_evidence = entry.point().decision != NO_EVIDENCE and any(p.accepted for p in probes_of(entry))
            if is_round and has_evidence:
                self.evidence_at = entry.at
            if entry.at < self._since:
                continue

            if is_round:
                self.rounds.append(entry)
            if probes_of(entry):
                self._cite(entry, has_evidence, probes_name(segment[0].position))
            standing = {(each.kind, each.since): each for each in entry.verdict.alerts}
            for key in [key for key in self._proven if key not in standing]:
                self.ended_alerts.append((entry.at, self._proven.pop(key)))
            self._proven |= {key: each for key, each in standing.items() if each.proof}
            if entry.events:
                self.events.extend(entry.events)
                self.event_count += len(entry.events)
                self._cited = {each.position: each for each in self.citations}

    @property
    def citations(self) -> list[Citation]:
        """The entries that led up to events, and the latest ones, oldest first."""
        return list((self._cited | {each.position: each for each in self._recent}).values())[-MOST_CITATIONS:]

    def _cite(self, entry: Entry, has_evidence: bool, member: str) -> None:
        state = entry.verdict.identity if isinstance(entry.cause, Round) else entry.verdict.traffic
        ids = [probe.request_id for probe in probes_of(entry)]
        kind = entry.point().kind
        self._recent.append(
            Citation(entry.at, kind, has_evidence, entry.analysis, state, ids, member, entry.position)
        )

        for spell in self._spells:
            shows_it = isinstance(entry.cause, _SHOWN_BY.get(spell.basis, ()))
            if shows_it and has_evidence and spell.first_bad_at <= entry.at <= spell.last_bad_at:
                quoted = self.spell_ids[spell.incident, spell.number]
                quoted[:] = [*quoted, *filter(None, ids)][:IDS_A_SPELL]
                if isinstance(entry.cause, Round):
                    self.bad_rounds.append(entry)


def write_report(
    summary: ArchiveSummary,
    facts: ReportFacts,
    points: Sequence[Point],
    fresh_for: float,
    bank: Bank | None,
    currency: str | None,
    disputed: Sequence[StatementLine],
) -> str:
    expected = facts.rounds[-1].verdict.expected
    fingerprint = histogram.fingerprint(reversed(facts.bad_rounds or facts.rounds), bank, expected)
    return render(
        __package__,
        "report.html",
        stylesheet=stylesheet(),
        tell=sentences,
        say=report_sentences,
        currency=currency,
        disputed=disputed,
        summary=summary,
        facts=facts,
        is_stale=facts.evidence_at is None or summary.until - facts.evidence_at > fresh_for,
        earlier_evidence=earlier_evidence(summary.since),
        timeline=timeline(points, summary.until, fresh_for, expected),
        fingerprint=fingerprint,
        habits=habits(fingerprint.observed, fingerprint.expected),
        release=__version__,
        methods=METHODS,
        cannot_show=CANNOT_SHOW,
    )
