import pytest

from servedby.config.schema import Target
from servedby.traffic import results
from servedby.traffic.outcomes import outcome_of_status
from servedby.traffic.results import Results
from tests.traffic import samples
from tests.traffic.sockets import reply


def after(statuses):
    found = Results([Target(name="flagship", upstream="main", model="m")])
    for status in statuses:
        found.add("main", "m", outcome_of_status(status), status)
    return found.failing("flagship")


async def test_five_errors_in_a_row_show_at_once_and_ask_for_a_probe(rig):
    await rig.start()
    for _ in range(5):
        assert not rig.plane.wants_probe("flagship")
        await rig.exchange(samples.ask(), reply(status="529 Overloaded"))
        await rig.outcomes()

    failing = rig.plane.results.failing("flagship")
    assert (failing.in_a_row, failing.cause) == (5, "the upstream answered 529")
    assert rig.plane.wants_probe("flagship")


@pytest.mark.parametrize(
    ("statuses", "is_failing"),
    [
        ([200] * 50 + [500] * 3, False),
        ([500] + [200] * 50 + [500] * 5, True),
        ([500, 200] * 20, True),
        ([500, 200, 200, 200] * 20, False),
        ([400] * 50, False),
        ([529] * 385 + [200] * 5, False),
    ],
)
def test_traffic_is_failing_while_its_errors_are_frequent(statuses, is_failing):
    assert (after(statuses) is not None) == is_failing


@pytest.mark.parametrize(("status", "word"), [(429, "limit"), (401, "keys")])
def test_a_rate_limit_or_a_refused_key_shows_and_asks_for_no_probe(status, word):
    failing = after([status] * 385)
    assert (failing.in_a_row, word in failing.remedy, failing.wants_probe) == (385, True, False)


def test_failures_are_forgotten_when_no_more_requests_come(monkeypatch):
    monkeypatch.setattr(results, "RECENT_SECONDS", 0)
    assert after([529] * 385) is None
