"""The dates of a spell, from the real monitor's steps over simulated answers an hour apart."""

import copy
import math
import types

import msgspec
import pytest

from servedby.audit.bookkeeping import input_of
from servedby.audit.journal import Acceptance, Restart, Round, entry_of
from servedby.audit.schedule import Trigger
from servedby.config.schema import Target
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import Grade
from servedby.detectors.monitor import MonitorState, Step
from servedby.detectors.verdict import Verdict
from servedby.dialects.base import Api, RequestSettings
from servedby.incidents.spell import DRIFT, Ending
from servedby.incidents.spell import Tested as Counted
from servedby.incidents.tracker import TrackedEntry, Tracker, advance
from tests.support.timeline import BASALT, HOUR, MINI, OTHER_STRANGER, PRO, STRANGER, Timeline

ROUND = Round(trigger=Trigger.SCHEDULE, settings=RequestSettings(api=Api.CHAT, model=PRO), probes=())
BANK = types.SimpleNamespace(digest="bank")


class Recorded(Timeline):
    tracker = Tracker()

    def ask(self, model, hours=1):
        """One answer an hour, and returns the time of the first."""
        for _ in range(hours):
            self.serve([model]).note(ROUND)
        return self.now - (hours - 1) * HOUR

    def note(self, cause, step=None):
        step = step or self.steps[-1]
        entry = entry_of(step, len(self.steps), self.now, cause, BANK)
        tracker = advance(self.tracker, input_of(entry, self.now), step, Target(model=PRO, upstream="main"))
        self.tracker = msgspec.json.decode(msgspec.json.encode(tracker, enc_hook=float), type=Tracker)

    def recover(self, model=PRO):
        back_at = self.ask(model)
        while self.spell.ended_at is None:
            assert self.ask(model) < back_at + 100 * HOUR
        return back_at

    @property
    def spell(self):
        return self.tracker.spell


@pytest.fixture(scope="module")
def after_an_honest_day():
    target = Recorded()
    target.ask(PRO, 24)
    assert target.spell is None
    return target


@pytest.fixture
def target(after_an_honest_day):
    target = copy.copy(after_an_honest_day)
    target.rng, target.steps = copy.deepcopy(target.rng), [*target.steps]
    return target


@pytest.mark.parametrize("substitute", [BASALT, MINI])
def test_a_spell_is_dated_by_its_answers_and_not_by_its_alert(target, substitute):
    swapped_at = target.ask(substitute, 12)
    assert (target.spell.ended_at, target.spell.last_bad_at) == (None, target.now)

    back_at = target.recover()
    spell = target.spell
    assert (spell.last_good_at, spell.first_bad_at) == (swapped_at - HOUR, swapped_at)
    assert (spell.last_bad_at, spell.first_good_at) == (back_at - HOUR, back_at)
    assert (spell.served, spell.ending) == (substitute, Ending.RECOVERED)
    assert spell.ended_at > back_at


@pytest.mark.parametrize(("well_for", "expected"), [(23, (1, 2)), (25, (2, 1))])
def test_a_swap_that_comes_back_within_a_day_is_another_spell(target, well_for, expected):
    target.ask(BASALT, 9)
    target.recover()
    target.ask(PRO, well_for)
    swapped_at = target.ask(BASALT, 9)

    assert (target.spell.incident, target.spell.number) == expected
    assert (target.spell.last_good_at, target.spell.first_bad_at) == (swapped_at - HOUR, swapped_at)


def test_a_lone_foreign_answer_long_ago_does_not_start_the_spell(target):
    target.ask(BASALT)
    target.ask(PRO, 48)
    assert target.spell is None

    assert target.ask(BASALT, 9) == target.spell.first_bad_at


def test_a_pool_is_one_spell_from_its_first_foreign_answer_to_its_latest(target):
    first = target.now + HOUR
    for _ in range(10):
        latest = target.ask(BASALT)
        target.ask(PRO, 2)

    spell = target.spell
    assert (spell.number, spell.first_bad_at, spell.last_bad_at, spell.ended_at) == (1, first, latest, None)
    assert 0.25 < spell.foreign_share < 0.45


@pytest.mark.parametrize(("model", "endpoint"), [(BASALT, "host"), (PRO, None)])
def test_a_spell_with_no_endpoint_on_record_gets_that_of_its_next_bad_answer(target, model, endpoint):
    target.ask(BASALT, 9)
    target.tracker = msgspec.structs.replace(target.tracker, endpoint="host")
    target.ask(model)

    assert target.spell.endpoint == endpoint


def test_a_target_that_was_never_right_has_no_last_good_answer():
    target = Recorded()

    assert (target.ask(BASALT, 9), None) == (target.spell.first_bad_at, target.spell.last_good_at)


def test_an_acceptance_ends_the_incident_and_a_third_model_starts_another(target):
    target.ask(BASALT, 12)
    target.accept().note(Acceptance(reason="planned"))
    assert (target.spell.ended_at, target.spell.ending) == (target.now, Ending.ACCEPTED)

    target.ask(BASALT, 18)
    swapped_at = target.ask(STRANGER, 18)
    assert (target.spell.incident, target.spell.number) == (2, 1)
    assert target.spell.last_good_at < swapped_at <= target.spell.first_bad_at


@pytest.mark.parametrize(("recovers", "ending"), [(False, Ending.RECONFIGURED), (True, Ending.RECOVERED)])
def test_another_endpoint_never_continues_an_incident(target, recovers, ending):
    target.ask(BASALT, 9)
    if recovers:
        target.recover()

    target.now, target.state = target.now + 1, MonitorState()
    target.note(Restart(), Step(target.state))
    assert target.spell.ending is ending
    assert target.tracker.recent_spell(target.now) is None

    target.ask(BASALT, 9)
    assert (target.spell.incident, target.spell.last_good_at) == (2, None)


def test_with_no_identity_the_dates_still_enclose_the_swap():
    target = Recorded(expect=None)
    target.ask(STRANGER, 48)
    swapped_at = target.ask(OTHER_STRANGER, 30)
    back_at = target.recover(STRANGER)

    spell = target.spell
    assert spell.basis == DRIFT
    assert spell.last_good_at < swapped_at <= spell.first_bad_at < spell.last_bad_at < back_at
    assert back_at <= spell.not_after(target.now)


def graded(tracker, kind, at, *, is_good, pages=False, is_window=False, **grade):
    """One step in which a detector grades an observation."""
    alerts = (Alert(kind, Severity.PAGE, at, after=BASALT),) if pages else ()
    step = Step(
        MonitorState(verdict=Verdict(alerts=alerts)), grades={kind: Grade(is_good, is_good, at, **grade)}
    )
    return advance(tracker, TrackedEntry(at=at, now=at, is_window=is_window), step, Target(model=PRO))


@pytest.mark.parametrize(("scope", "expected"), [("tools", (100, 100, False)), ("long", (None, 0, True))])
def test_only_a_good_follow_up_of_the_same_kind_dates_a_spell(scope, expected):
    tracker = graded(Tracker(), "follow_up", 100, is_good=True, scope="tools")
    tracker = graded(tracker, "follow_up", 200, is_good=True, scope="chat")
    spell = graded(tracker, "follow_up", 300, is_good=False, scope=scope, pages=True).spell

    assert (spell.last_good_at, spell.not_before, spell.is_start_open) == expected
    assert (spell.basis, spell.tested) == ("follow_ups", None)


def test_any_detector_that_pages_opens_a_spell_and_a_window_is_dated_by_its_safe_ends():
    tracker = Tracker()
    for at in (100, 200, 300, 400, 500):
        counts = (10, 0) if at < 300 else (0, 10)
        tracker = graded(
            tracker, "signature", at, is_good=at < 300, pages=at >= 300, is_window=True, counts=counts
        )

    spell = tracker.spell
    assert (spell.basis, spell.served, spell.not_before) == ("signature", BASALT, 100)
    assert spell.tested == Counted(since=300, until=400, good=0, bad=30)


def test_a_mix_counts_from_before_the_good_answers_that_it_could_have_given(target):
    began_at = target.ask(PRO, 3)
    for _ in range(10):
        target.ask(BASALT)
        target.ask(PRO)

    spell = target.spell
    assert spell.not_before < began_at < spell.last_good_at and not spell.is_start_open
    assert 0.1 < spell.tested.least_share(requests=1000) < 0.5


@pytest.mark.parametrize(
    ("good", "bad", "requests", "least"),
    [
        (0, 7, 10**6, 0.01 ** (1 / 5)),  # With no good answer, the Clopper-Pearson bound has this form.
        (0, 102, 10**6, 0.01 ** (1 / 100)),
        (5, 7, 10**6, 0.1504),  # That bound for five in ten.
        (0, 7, 5, 0.2),  # Five bad answers and no bad request come once in 252 tries.
        (0, 2, 100, 0),
        (0, 30, 0, 0),
    ],
)
def test_the_least_share_is_the_exact_bound(good, bad, requests, least):
    assert Counted(0, 1, good, bad).least_share(requests) == pytest.approx(least, abs=1e-3)


@pytest.mark.parametrize("share", [0.5, 0.8, 0.9, 0.97])
@pytest.mark.parametrize("answers", [4, 12, 40])
def test_the_least_share_of_a_mix_is_too_high_once_in_a_hundred_times_at_most(share, answers):
    too_high = sum(
        math.comb(answers, bad) * share**bad * (1 - share) ** (answers - bad)
        for bad in range(answers + 1)
        if Counted(0, 1, answers - bad, bad + 2).least_share(10**6) > share
    )
    assert too_high <= 0.01


def test_one_good_answer_does_not_stop_the_count_of_an_open_spell(target):
    target.ask(BASALT, 12)
    back_at = target.ask(PRO)
    assert target.spell.not_after(back_at + HOUR) == back_at + HOUR

    target.recover()
    assert (target.spell.not_after(target.now), target.spell.may_have_gone_on) == (back_at, False)
