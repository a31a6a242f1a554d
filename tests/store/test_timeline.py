from servedby.store import journal
from servedby.store.journal import NO_EVIDENCE, ROUND, Point

ROUNDS = range(0, 200, 5)  # The entries between them are of another kind.
FAILED, EVENTFUL, VERIFIED, LAST = 55, 101, 123, 199


def write_history(connection):
    for position in range(200):
        kind = ROUND if position in ROUNDS else "window"
        decision = NO_EVIDENCE if position == FAILED else "scored"
        traffic = "verified" if position >= VERIFIED else None
        point = Point(
            position, 60.0 * position, kind, None, decision, "a", 1, "a", "match", "stable", 0, traffic
        )
        journal.append(connection, "t", point, {}, {})
    journal.add_event(connection, "t", EVENTFUL, 0, {})


async def test_a_timeline_is_made_of_rounds_and_thinning_keeps_failures_events_and_the_newest(database):
    await database.write(write_history)

    whole = [point.position for point in await database.read(journal.timeline, "t", 0, len(ROUNDS))]
    thinned = {point.position for point in await database.read(journal.timeline, "t", 0, 4)}

    assert whole == sorted([*ROUNDS, EVENTFUL, VERIFIED, LAST])
    assert {FAILED, EVENTFUL, VERIFIED, ROUNDS[-1], LAST} < thinned < set(whole) and len(thinned) <= 9
