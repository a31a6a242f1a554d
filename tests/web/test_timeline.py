import pytest

from servedby.store.journal import Point
from servedby.units import DAY, HOUR
from servedby.web.axis import TimeAxis
from servedby.web.habits import habits
from servedby.web.markup import percent
from servedby.web.timeline import MOST_LANES, timeline

START = 1_800_000_000


def point(position, hour=None, model="a", identity="match", decision="scored", score=0.1, kind="round"):
    at = START + HOUR * (position if hour is None else hour)
    return Point(
        position, at, kind, "bank", decision, model, 0.9, "a", identity, "stable", score, "consistent"
    )


def plot(points, hours_later=0):
    return timeline(points, points[-1].at + hours_later * HOUR, 3 * HOUR, "a")


@pytest.mark.parametrize("span", [0, 60, HOUR, DAY, 7 * DAY, 30 * DAY, 365 * DAY, 36_500 * DAY])
def test_the_axis_has_a_few_distinct_labels_at_any_scale(span):
    labels = [tick.label for tick in TimeAxis.covering(START, START + span).ticks]
    assert 2 <= len(set(labels)) == len(labels) <= 7


def test_an_outage_is_a_gap_and_a_stale_verdict_is_not_drawn_up_to_now():
    drawn = plot([point(0), point(1), point(2, hour=50)], hours_later=20)

    hours = sorted(((span.start - START) / HOUR, (span.end - START) / HOUR) for span in drawn.identity)
    assert hours == [(0, 4), (50, 53)]
    assert drawn.score.count("M") == 2


def test_failed_rounds_do_not_keep_a_verdict_fresh():
    failed = [point(position, model=None, decision="unscorable") for position in range(1, 9)]
    (span,) = plot([point(0), *failed]).identity
    assert span.end == START + 3 * HOUR


def test_entries_of_other_kinds_keep_no_verdict_fresh_and_are_no_rounds():
    windows = [point(100 * hour, hour, kind="window") for hour in range(1, 9)]
    drawn = plot([point(0), *windows, point(900, hour=9)], hours_later=1)

    for spans in (drawn.identity, drawn.traffic):
        assert [(span.start - START, span.end - START) for span in spans] == [
            (0, 3 * HOUR),
            (9 * HOUR, 10 * HOUR),
        ]
    assert drawn.lanes[0].rounds == 2


def test_a_period_of_failed_rounds_alone_has_no_verdict():
    drawn = plot([point(position, model=None, decision="unscorable") for position in range(3)])
    assert (drawn.identity, drawn.drift, drawn.score) == ([], [], "")


def test_thinned_rounds_leave_no_gap_and_a_short_mismatch_stays_on_top():
    hours = sorted([*range(0, 8000, 10), 4001])
    drawn = plot([point(hour, identity="mismatch" if hour == 4000 else "match") for hour in hours])

    assert drawn.score.count("M") == 1
    assert (drawn.identity[-1].state, drawn.identity[-1].width) == ("mismatch", 0.25)


def test_the_expected_model_leads_and_rare_readings_share_a_lane():
    points = [point(index, model=f"m{index}") for index in range(10)]
    points += [point(10, decision="unknown"), point(11, decision="unknown")]
    lanes = plot([*points, point(12, model=None, decision="unscorable")]).lanes

    assert [(lane.label, lane.rounds) for lane in lanes[:2]] == [("a", 0), ("unknown or mixed", 2)]
    assert [(lane.label, lane.rounds) for lane in lanes[MOST_LANES:]] == [
        ("other models", 6),
        ("no usable answer", 1),
    ]


def test_a_huge_drift_score_does_not_flatten_the_alarm_line():
    assert plot([point(0), point(1, score=500)]).alarm_line == pytest.approx(66.7)


def test_a_value_falls_in_its_own_group_and_under_its_last_digit():
    only_seven = [float(value == 7) for value in range(1, 356)]
    by_value, by_digit = habits(only_seven, None)

    def tall_bars(histogram):
        return [index for index, bar in enumerate(histogram.observed.split("z")[:-1]) if "V100.0h" not in bar]

    assert (tall_bars(by_value), tall_bars(by_digit), by_digit.expected) == ([1], [7], None)


def test_a_probability_never_reads_as_certain():
    assert [percent(share) for share in (0, 0.5, 0.996, 1)] == ["<1%", "50%", ">99%", ">99%"]
