import asyncio

from servedby.store import blind
from servedby.store.blind import Hidden, Note, RatedVerdict, ScoreCount

HIDDEN = Hidden("flagship", "main", "a-model")
FINDING = RatedVerdict(None, "undecided", "learning")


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
    await database.write(blind.rate, first, 2, "", FINDING, 3)
    await database.write(blind.rate, second, 4, "Crisp", FINDING, 3)
    await database.write(blind.count_request, "first", 4)

    await database.write(blind.begin, "third", HIDDEN, "chat", 5)

    assert await database.read(blind.find, "second") is None
    assert await database.read(blind.tallies, "first") == [
        ScoreCount(HIDDEN, FINDING, score=4, count=1, is_withheld=False),
        ScoreCount(HIDDEN, FINDING, score=2, count=1, is_withheld=True),
    ]
    assert await database.read(blind.notes, 10, 0) == [Note(3, "flagship", 4, "Crisp")]
