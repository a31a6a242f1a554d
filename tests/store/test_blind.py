import asyncio

from servedby.blind.budget import reserve
from servedby.blind.refusal import Refusal
from servedby.config.schema import BlindBudget
from servedby.store import blind
from servedby.store.blind import Hidden, Note, RatedVerdict, ScoreCount

HIDDEN = Hidden("flagship", "main", "a-model")
VERDICT = RatedVerdict(None, "undecided", "learning")


async def test_writers_that_race_agree_on_one_key(database):
    def key(connection):
        blind.lock(connection)
        return blind.key(connection)

    (shared,) = set(await asyncio.gather(*(database.write(key) for _ in range(6))))
    assert len(shared) == blind.KEY_BYTES


async def test_the_session_unused_for_longest_is_forgotten_and_its_rating_stays(database, monkeypatch):
    monkeypatch.setattr(blind, "MOST_SESSIONS", 2)
    first = await database.write(blind.begin, "first", HIDDEN, "chat", 1)
    second = await database.write(blind.begin, "second", HIDDEN, "chat", 2)
    await database.write(blind.rate, first, 2, "", VERDICT, 3)
    await database.write(blind.rate, second, 4, "Crisp", VERDICT, 3)
    await database.write(blind.count_request, "first", 4)

    await database.write(blind.begin, "third", HIDDEN, "chat", 5)

    assert await database.read(blind.find, "second") is None
    assert await database.read(blind.score_counts, "first") == [
        ScoreCount(HIDDEN, VERDICT, score=4, count=1, is_withheld=False),
        ScoreCount(HIDDEN, VERDICT, score=2, count=1, is_withheld=True),
    ]
    assert await database.read(blind.notes, 10, 0) == [Note(3, "flagship", 4, "Crisp")]


async def test_requests_at_once_cannot_pass_a_cap_which_lifts_after_a_day(database):
    budget, now = BlindBudget(requests_per_day=3), 1_800_000_000
    asked = [database.write(reserve, budget, 100, now) for _ in range(9)]
    results = await asyncio.gather(*asked, return_exceptions=True)

    assert sum(isinstance(each, Refusal) for each in results) == 6
    await database.write(reserve, budget, 100, now + 86_400 + 60)
