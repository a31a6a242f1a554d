"""A pure step from the monitor's findings to the spell that they are part of.

A spell opens when a page or a confirmed mismatch stands, and ends when none does. Both come some observations
after the change itself, so the dates come from the detectors' grades and not from their alerts.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from servedby.config.schema import Target
from servedby.detectors import attribution, drift, identity
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import Grade
from servedby.detectors.monitor import Step
from servedby.detectors.traffic.follow_ups import follow_up
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.drift import LONGEST, DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.incidents.spell import DRIFT, FOLLOW_UPS, IDENTITY, Ending, Spell
from servedby.incidents.trail import Trail
from servedby.units import DAY

SAME_INCIDENT_WITHIN = DAY
RECENT_FOR = 7 * DAY  # How long the overview shows an incident that is over.
MOST_TRAILS = 40  # Follow-ups have one trail for each kind of request.
CLOCK_TOLERANCE = 5.0  # Replicas' clocks differ a little.

_MISMATCH = identity.DETECTOR.kind
_ABOUT_PROBES = (_MISMATCH, attribution.DETECTOR.kind, drift.DETECTOR.kind)
_BASES = {_MISMATCH: IDENTITY, follow_up.DETECTOR.kind: FOLLOW_UPS}


class TrackedEntry(Struct, frozen=True, kw_only=True):
    """What the tracker needs to know of a journal entry, besides the monitor's step."""

    at: float  # When it was observed.
    now: float  # When it is recorded.
    endpoint: str | None = None
    is_window: bool = False
    is_acceptance: bool = False
    is_restart: bool = False


class Tracker(Struct, frozen=True, omit_defaults=True):
    """What is remembered of one target between journal entries."""

    spell: Spell | None = None  # The latest spell, whether it is open or has ended.
    trails: dict[str, Trail] = {}

    answer_times: tuple[float, ...] = ()  # When the answers in drift's longest window came.
    window_at: float = 0.0  # The next window's traffic comes after this.
    latest_at: float = 0.0

    restarted_at: float = 0.0
    floor: float = 0.0  # No new spell reaches back past the last one's end, or past a restart.
    endpoint: str | None = None
    interval: float | None = None  # It says when a verdict is stale, also after the target is removed.

    @property
    def open_spell(self) -> Spell | None:
        return self.spell if self.spell and self.spell.ended_at is None else None

    def recent_spell(self, now: float) -> Spell | None:
        """The latest spell, if it ended lately and belongs to the present endpoint."""
        ended_at = self.spell and self.spell.ended_at
        return self.spell if ended_at and ended_at > max(now - RECENT_FOR, self.restarted_at) else None

    @property
    def edges(self) -> set[float]:
        """The past times at which a spell may yet turn out to begin or to end."""
        trails = self.trails.values()
        times = ((t.last_good_at, t.first_bad_at, t.last_bad_at, t.first_good_at) for t in trails)
        return {at for each in times for at in each if at}


def advance(
    tracker: Tracker, seen: TrackedEntry, step: Step, target: Target, *, has_own_route: bool = False
) -> Tracker:
    at, verdict = seen.at, step.state.verdict
    if seen.is_restart:
        ended = end(tracker, at, Ending.RECONFIGURED).spell
        return Tracker(ended, restarted_at=at, floor=at, latest_at=at, interval=float(target.interval))

    if (step.grades or step.evidence) and seen.now < tracker.latest_at - CLOCK_TOLERANCE:
        tracker = _set_back(tracker, at)
    tracker = replace(
        tracker,
        answer_times=(*tracker.answer_times, *[at] * step.evidence)[-LONGEST:],
        latest_at=max(tracker.latest_at, at),
        endpoint=seen.endpoint or tracker.endpoint,
        interval=float(target.interval),
    )

    alerts = [each for each in verdict.alerts if each.severity is Severity.PAGE or each.kind == _MISMATCH]
    spell = tracker.open_spell or _resumed(tracker)
    grades = dict(_grades(tracker, seen, step, alerts))
    trails = _follow(tracker.trails, grades, seen, spell.bases if spell else ())
    tracker = replace(tracker, trails=trails, window_at=at if seen.is_window else tracker.window_at)
    if spell is None and not alerts:
        return tracker

    standing = _standing(alerts, trails, spell)
    bad = [basis for basis, grade in grades.items() if basis in standing and not grade.is_good]
    if spell is None and not any(each.basis in standing and each.first_bad_at for each in trails.values()):
        # The alert came with no bad observation, as it does when a new bank reads old answers anew.
        trail = trails.get(standing[0], Trail(standing[0])).after(Grade(False, False, at), at)
        tracker = replace(tracker, trails=trails | {standing[0]: trail})

    if spell is None:
        spell = _describe(_open(tracker, standing, at, verdict, target), verdict, alerts)
    elif bad:
        basis = spell.basis if spell.basis in standing else bad[0]
        spell = replace(spell, basis=basis, endpoint=spell.endpoint or tracker.endpoint)
        spell = _describe(spell, verdict, alerts)
    if any(each.severity is Severity.PAGE for each in alerts):
        spell = replace(spell, severity=Severity.PAGE)

    spell = replace(spell, bases=tuple(dict.fromkeys([*spell.bases, *standing])))
    tracker = replace(tracker, spell=_dated(spell, tracker, has_own_route))
    return (
        tracker if alerts else end(tracker, at, Ending.ACCEPTED if seen.is_acceptance else Ending.RECOVERED)
    )


def end(tracker: Tracker, at: float, ending: Ending) -> Tracker:
    """End the open spell, if there is one."""
    if (spell := tracker.open_spell) is None:
        return tracker

    at = max(at, spell.last_bad_at)
    ended = replace(spell, ended_at=at, ending=ending)
    if ending is Ending.REMOVED:  # The trails stay, in case the target comes back.
        return replace(tracker, spell=ended)

    trails = {
        key: Trail(each.basis, (at,)) if each.basis in spell.bases and each.first_bad_at else each.cleared()
        for key, each in tracker.trails.items()
    }
    trails |= {basis: Trail(basis, (at,)) for basis in (IDENTITY, DRIFT)}
    return replace(tracker, spell=ended, trails=trails, floor=at)


def _resumed(tracker: Tracker) -> Spell | None:
    """The spell of a target that was removed, and is audited again."""
    spell = tracker.spell
    if spell and spell.ending is Ending.REMOVED and spell.first_bad_at >= tracker.restarted_at:
        return replace(spell, ended_at=None, ending=None)
    return None


def _set_back(tracker: Tracker, now: float) -> Tracker:
    """The clock was ahead, so some of the times that are remembered lie in the future."""
    spell = tracker.spell
    if spell and spell.ended_at and spell.ended_at > now:
        first, last = min(spell.first_bad_at, now), min(spell.last_bad_at, now)
        spell = replace(spell, first_bad_at=first, last_bad_at=last, first_good_at=None, ended_at=now)
    return replace(
        tracker,
        spell=spell,
        trails={key: each.set_back(now) for key, each in tracker.trails.items()},
        answer_times=tuple(at for at in tracker.answer_times if at <= now),
        window_at=0.0,
        latest_at=now,
        restarted_at=min(tracker.restarted_at, now),
        floor=min(tracker.floor, now),
    )


def _grades(
    tracker: Tracker, seen: TrackedEntry, step: Step, alerts: list[Alert]
) -> Iterator[tuple[str, Grade]]:
    """Yield each grade of this step, with the basis that it belongs to."""
    for kind, grade in step.grades.items():
        if seen.is_window:  # All that is known of its requests is that they came after the last window.
            grade = replace(grade, at=tracker.window_at, scope=grade.scope or "traffic")
        yield _BASES.get(kind, kind), grade

    if step.evidence:
        verdict = step.state.verdict
        has_alert = any(each.kind in _ABOUT_PROBES for each in alerts)
        is_steady = verdict.drift in (DriftState.LEARNING, DriftState.STABLE) and not has_alert
        grade = Grade(is_steady, is_steady, tracker.answer_times[0])
        yield DRIFT, grade
        # After an acceptance no answer fits the expected model, so drift grades the answers for identity too.
        if verdict.suppressed_by:
            yield IDENTITY, grade


def _follow(
    before: dict[str, Trail], grades: dict[str, Grade], seen: TrackedEntry, in_spell: tuple[str, ...]
) -> dict[str, Trail]:
    trails = dict(before)
    for basis, grade in grades.items():
        if grade.is_good and grade.clears and basis not in in_spell:
            trails = {key: each.cleared() if each.basis == basis else each for key, each in trails.items()}
        key = f"{basis}: {grade.scope}" if grade.scope else basis
        trails[key] = trails.pop(key, Trail(basis)).after(grade, seen.at)

    unsuspected = [key for key, each in trails.items() if each.first_bad_at is None]
    for key in unsuspected[: max(len(trails) - MOST_TRAILS, 0)]:
        del trails[key]
    return trails


def _standing(alerts: list[Alert], trails: dict[str, Trail], spell: Spell | None) -> list[str]:
    """The bases of these alerts. The alerts about probes share one, which stays the same for a spell."""
    has_misfit = IDENTITY in trails and trails[IDENTITY].first_bad_at
    chosen = (each for each in (spell.bases if spell else ()) if each in (IDENTITY, DRIFT))
    of_probes = next(chosen, IDENTITY if has_misfit else DRIFT)
    return [of_probes if each.kind in _ABOUT_PROBES else _BASES.get(each.kind, each.kind) for each in alerts]


def _open(tracker: Tracker, standing: list[str], at: float, verdict: Verdict, target: Target) -> Spell:
    suspected = (each for each in tracker.trails.values() if each.basis in standing)
    first_bad_at = min(each.first_bad_at or at for each in suspected)

    earlier = tracker.spell
    incident, number = (earlier.incident + 1 if earlier else 1), 1
    counts_from = max(first_bad_at - SAME_INCIDENT_WITHIN, tracker.restarted_at)
    if earlier and earlier.ending is Ending.RECOVERED and (earlier.ended_at or 0) >= counts_from:
        incident, number = earlier.incident, earlier.number + 1

    return Spell(
        incident=incident,
        number=number,
        upstream=target.upstream,
        model=target.model,
        endpoint=tracker.endpoint,
        price=target.price,
        basis=standing[0],
        severity=Severity.TICKET,
        expected=verdict.expected,
        last_good_at=None,
        first_bad_at=first_bad_at,
        last_bad_at=first_bad_at,
    )


def _dated(spell: Spell, tracker: Tracker, has_own_route: bool) -> Spell:
    trails = [each for each in tracker.trails.values() if each.basis in spell.bases and each.first_bad_at]
    first_bad_at = min(each.first_bad_at or 0 for each in trails)

    # A good observation of one kind of request says nothing about another kind. A kind that has had none
    # leaves the start open, and if no kind has had one, all earlier traffic is in question.
    bounded = [each for each in trails if each.good_at and min(each.good_at) < first_bad_at]
    last_good_at = min(
        (max(at for at in each.good_at if at < first_bad_at) for each in bounded), default=None
    )
    not_before = min((each.earliest_start[0] for each in bounded), default=0.0)
    recoveries = [each.first_good_at or 0 for each in trails]

    # Follow-ups go where the doubt is, so they are no fair sample. Drift alone can't tell a mix from a swap.
    # The traffic of a target with its own host, key or API is counted together with that of the others.
    unfair = (FOLLOW_UPS,) if spell.served else (FOLLOW_UPS, DRIFT)
    fair = [each for each in trails if each.basis not in unfair and not has_own_route]
    return replace(
        spell,
        tested=max(fair, key=lambda each: each.bad).tested if fair else None,
        not_before=max(min(not_before, last_good_at or 0.0), tracker.floor),
        is_start_open=not bounded
        or any(each.earliest_start[1] for each in trails if each.basis == spell.basis),
        last_good_at=last_good_at,
        first_bad_at=first_bad_at,
        last_bad_at=max(each.last_bad_at for each in trails),
        first_good_at=max(recoveries) if all(recoveries) else None,
    )


def _describe(spell: Spell, verdict: Verdict, alerts: list[Alert]) -> Spell:
    """Name the other model and its share. This is done on bad observations only, as recovery blurs both."""
    naming = (each for each in alerts if each.kind != drift.DETECTOR.kind)
    names = (each.after for each in naming if each.after not in ("", follow_up.OTHER_TOKENIZER))
    share = verdict.foreign_share if verdict.identity is IdentityState.MISMATCH else spell.foreign_share
    return replace(spell, served=next(names, spell.served), foreign_share=share)
