import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedby.config.values import parse_time
from servedby.report import sentences
from servedby.report.times import Times
from servedby.units import HOUR

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()
NOW = NOON + 2 * HOUR

intervals = st.lists(st.tuples(st.integers(0, 80), st.integers(0, 80)), max_size=6)


@given(intervals, intervals)
def test_times_add_up_as_the_sets_of_their_hours_do(one, other):
    def hours(of):
        return {hour for start, end in of for hour in range(start, end)}

    def times(of):
        return Times((start * HOUR, end * HOUR) for start, end in of)

    common, found = hours(one) & hours(other), times(one) & times(other)

    assert found.seconds == len(common) * HOUR
    assert found.by_hour() == [HOUR * sum(each % 24 == hour for each in common) for hour in range(24)]


@pytest.mark.parametrize(
    ("spells", "text"),
    [
        ([], ""),
        ([(22, 27), (46, 51), (60, 60.1)], "Most often wrong from 22:00 to 03:00 UTC."),
        ([(2, 4), (20, 24)], "Most often wrong from 02:00 to 04:00 and from 20:00 to 24:00 UTC."),
        ([(3, 37)], "Wrong at all hours of the day."),
    ],
)
def test_the_hours_of_the_day_in_words(spells, text):
    by_hour = Times((start * HOUR, end * HOUR) for start, end in spells).by_hour()
    for count, expected in ((2, text), (1, "")):
        incidents = [SimpleNamespace(spells=[None] * count)]
        assert (
            sentences.hours(SimpleNamespace(wrong_seconds_by_hour=by_hour, incidents=incidents)) == expected
        )


@pytest.fixture
def in_tokyo(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("in_tokyo")
@pytest.mark.parametrize(
    "text",
    [
        *("2h", " 1h60m ago", "2026-03-01T21:00", "2026-03-01 21:00:00", "2026-03-01t12:00:00z"),
        *("2026-03-01 12:00:00 UTC", "2026-03-01T07:00:00,000000000-05:00", "20260301T130000+0100"),
        *("2026-03-01 13:00:00 +0100", f"{NOON:.0f}", f"{NOON:.9f}", f"@{NOON:.0f}\n"),
    ],
)
def test_a_time_is_read_as_people_type_it(text):
    assert parse_time(text, NOW) == NOON


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *(
            (text, "is not a time")
            for text in ("", "30", "yesterday", "2026-13-01", "03/01/2026", "nan", "-2h")
        ),
        (f"{NOON * 1000:.0f}", "epoch times are in seconds"),
        ("2026-03-01T15:00Z", "in the future"),
    ],
)
def test_other_text_is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_time(text, NOW)
