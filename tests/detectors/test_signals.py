"""The lesser signals, through the monitor."""

import random

from servedby.detectors.base import Answer
from servedby.detectors.input_tokens import MOST_WORDINGS
from tests.support.timeline import PRO, Timeline, written_by


def target():
    return Timeline(has_bank=False)


def test_input_tokens_that_move_are_a_ticket_until_they_move_back():
    timeline = target().serve(PRO, 6, input_tokens=214).serve(PRO, input_tokens=209)
    assert timeline.alerts == {}

    (alarm,) = timeline.serve(PRO, input_tokens=209).verdict.alerts
    assert (alarm.kind, alarm.severity, alarm.before, alarm.after) == ("input_tokens", "ticket", "214", "209")

    assert timeline.serve(PRO, 4, input_tokens=214).alerts == {}
    assert len(timeline.events("signal")) == 1


def test_a_token_or_two_and_missing_usage_are_no_evidence():
    timeline = target().serve(PRO, 6, input_tokens=214)
    assert timeline.serve(PRO, 3, input_tokens=216).serve(PRO, 3).serve(PRO, 3, input_tokens=0).alerts == {}

    timeline.serve(PRO, 2, input_tokens=300).serve(PRO, 6)
    assert timeline.alerts == {"input_tokens": "ticket"}


def test_each_wording_has_its_own_count_and_their_number_is_bounded():
    timeline = target()
    for index, numbers in enumerate(written_by(PRO, MOST_WORDINGS + 8)):
        timeline.observe([Answer(numbers, f"wording {index}", input_tokens=100 + 10 * index)])

    assert timeline.alerts == {}
    assert len(timeline.state.memories.input_tokens.usual) == MOST_WORDINGS


def test_reasoning_that_stops_is_a_ticket():
    timeline = target().serve(PRO, 9, reasoning_tokens=2000).serve(PRO, 4, reasoning_tokens=0)
    assert timeline.alerts == {"reasoning_tokens": "ticket"}

    assert timeline.accept().serve(PRO, 12, reasoning_tokens=0).alerts == {}


def test_reasoning_with_two_modes_is_no_signal():
    timeline, rng = target(), random.Random(0)
    for _ in range(60):
        timeline.serve([PRO], reasoning_tokens=rng.choice([0, rng.randint(800, 1100)]))

    assert timeline.events("signal") == []


def test_a_new_reported_name_is_a_ticket_and_names_known_from_the_start_are_not():
    timeline = target()
    for name in "ababab":
        timeline.serve(PRO, reported_model=name)
    assert timeline.alerts == {}

    (alarm,) = timeline.serve(PRO, 2, reported_model="{c}" * 1000).verdict.alerts
    assert (alarm.kind, alarm.severity, len(alarm.after)) == ("reported_model", "ticket", 100)


def test_an_answer_repeated_from_an_earlier_round_is_a_ticket():
    (numbers,) = written_by(PRO, 1, seed=5)
    timeline = target().observe([Answer(numbers)]).serve(PRO, 3).observe([Answer(numbers)])
    assert timeline.alerts == {"cached_answers": "ticket"}

    assert timeline.serve(PRO, 4).alerts == {}


def test_skewed_answers_are_a_ticket_and_no_evidence():
    def skewed(count, rng):
        return tuple(rng.integers(200, 356, count).tolist())

    timeline = Timeline().serve(PRO, 8).serve(skewed, 4)
    assert (timeline.alerts, timeline.verdict.attribution) == ({"skewed_answers": "ticket"}, PRO)
