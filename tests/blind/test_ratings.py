import itertools
import math
from collections import Counter

import pytest
from msgspec.structs import replace

from servedby.audit.status import StoredStatus
from servedby.audit.status_cache import StatusCache
from servedby.blind.documents import RATINGS_PATH, SESSIONS_PATH
from servedby.blind.ratings import summarise
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.identity import IdentityState


async def rate(front, session, score, **fields):
    return await front.call("POST", RATINGS_PATH, json={"session": session, "score": score, **fields})


async def table(front, session=None):
    ratings = (await front.call("GET", RATINGS_PATH, session=session)).json
    rows = {each["target"]: each["scores"] for each in ratings["models"]} | {"all": ratings["overall"]}
    return {name: (scores["count"], scores["mean"]) for name, scores in rows.items() if scores["count"]}


async def test_each_session_counts_once_with_its_latest_score(front):
    for session, api, score in [("a", "messages", 1), ("b", "messages", 4), ("c", "responses", 3)]:
        await front.ask(api, session=session)
        assert (await rate(front, session, score)).json == {"replaced": False}
    assert (await rate(front, "a", 5)).json == {"replaced": True}
    front.reload(pool=["chat-1"])

    assert await table(front) == {"messages-1": (2, 4.5), "responses-1": (1, 3), "all": (3, 4)}


async def test_a_session_sees_the_same_rows_before_and_after_its_own_rating(front):
    await front.ask(session="mine")
    before = (await front.call("GET", RATINGS_PATH, session="mine")).json
    await rate(front, "mine", 5)
    after = (await front.call("GET", RATINGS_PATH, session="mine")).json

    assert after["models"] == before["models"]
    assert (after["overall"]["mean"], after["withheld"]) == (5, 1)


async def test_ratings_keep_what_the_fingerprint_said_when_they_were_given(front, monkeypatch):
    honest = StoredStatus(verdict=Verdict(attribution="paid-for", identity=IdentityState.MATCH))
    swapped = StoredStatus(verdict=Verdict(attribution="cheap", identity=IdentityState.MISMATCH))
    view = StatusCache.view

    for number, (status, score) in enumerate(
        [
            (honest, 5),
            (honest, 4),
            (swapped, 2),
            (replace(honest, verdict=replace(honest.verdict, judged_at=0)), 3),
        ]
    ):
        monkeypatch.setattr(StatusCache, "view", lambda *of, status=status: replace(view(*of), status=status))
        await front.ask("messages", session=f"s{number}")
        await rate(front, f"s{number}", score, note=None)

    rated, *_ = (await front.call("GET", RATINGS_PATH)).json["models"]
    means = {
        (each["attribution"], each["identity"]): each["scores"]["mean"] for each in rated["fingerprints"]
    }
    assert means == {("paid-for", "match"): 4.5, ("cheap", "mismatch"): 2, ("paid-for", "stale"): 3}


async def test_a_malformed_rating_is_refused_by_name(front):
    await front.ask(session="a")
    unused = (await front.call("POST", SESSIONS_PATH)).json["session"]
    cases = [
        *(({"score": score}, 400, "score") for score in (0, 6, 4.5, "4", True, None)),
        *(({"note": note}, 400, "note") for note in ("x" * 1001, "\0", 7)),
        ({"note": "\ud800"}, 400, "the rating"),
        ({"note": "x" * 70_000}, 413, "larger than"),
        ({"stars": 3}, 400, "stars"),
        ({"session": "a\n"}, 400, "session"),
        ({"session": "b"}, 404, "no session b"),
        ({"session": unused}, 409, "ask the model"),
    ]
    for change, status, words in cases:
        reply = await rate(front, **{"session": "a", "score": 3} | change)
        assert (reply.status, words in reply.json["error"]["message"]) == (status, True), reply.text
    assert await table(front) == {}


def test_ratings_that_agree_still_leave_doubt():
    # With the padding the scores are 1, 1, 5, 5, 5, 5, 5: mean 27/7, variance 80/21.
    low, high = summarise(Counter({5: 3})).interval
    assert (low, high) == (pytest.approx(27 / 7 - 1.96 * math.sqrt(80 / 21 / 7)), 5)


@pytest.mark.parametrize(
    "shares", [(0.2,) * 5, (0.5, 0, 0, 0, 0.5), (0.1, 0, 0, 0.1, 0.8), (0, 0.05, 0.15, 0.5, 0.3)]
)
def test_the_interval_covers_the_true_mean_about_as_often_as_it_says(shares):
    chance_of = {score: share for score, share in enumerate(shares, 1) if share}
    truth = sum(score * share for score, share in chance_of.items())

    for size in (1, 3, 10):
        coverage = 0
        for scores in map(Counter, itertools.combinations_with_replacement(chance_of, size)):
            low, high = summarise(scores).interval
            terms = (chance_of[score] ** count / math.factorial(count) for score, count in scores.items())
            coverage += math.factorial(size) * math.prod(terms) * (low <= truth <= high)
        assert coverage >= 0.93
