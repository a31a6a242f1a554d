import asyncio

from sqlalchemy import insert, select

from servedby.store import journal, leases, outbox, retention, spans, spending, tables, targets, traffic
from servedby.store.journal import SEGMENT_LENGTH, Point
from servedby.store.spending import DaySpend, Spend
from servedby.store.traffic import Slice
from servedby.totals import Totals

NOW = 1_800_000_000.0
HOUR = 3600
DAY = 24 * HOUR


async def test_of_many_who_ask_at_once_one_gets_the_lease(database):
    granted = await asyncio.gather(*(database.write(leases.acquire, "job", f"r{n}", NOW) for n in range(9)))

    assert sum(granted) == 1


async def test_a_lease_passes_on_when_it_expires_and_the_old_holder_finds_out(database):
    await database.write(leases.acquire, "job", "first", NOW)
    await database.write(leases.renew, ["first"], NOW + 8)

    assert not await database.write(leases.acquire, "job", "second", NOW + 12)
    assert await database.write(leases.acquire, "job", "second", NOW + 19)
    assert not await database.write(leases.release, "first")


async def test_a_lease_from_before_the_clock_was_set_back_holds_nobody_up(database):
    await database.write(leases.acquire, "job", "first", NOW)

    assert await database.write(leases.acquire, "job", "second", NOW - DAY)


async def test_spending_counts_for_24_hours_and_estimates_can_be_corrected(database):
    await database.write(spending.charge, "a", NOW, Spend(3, 4500, 0.5), extra=False)
    await database.write(spending.charge, "a", NOW, Spend(0, -1500, -0.25), extra=False)
    await database.write(spending.charge, "a", NOW + HOUR, Spend(3, 100, 0), extra=True)

    assert await database.read(spending.last_day, NOW + DAY, None) == {
        "a": DaySpend(Spend(6, 3100, 0.25), Spend(3, 100, 0))
    }
    assert (await database.read(spending.last_day, NOW + DAY + 60, ["a"]))["a"].total.probes == 3


async def test_traffic_totals_add_up_and_a_slice_that_is_written_again_counts_once(database):
    for start, end in (
        (NOW - DAY, NOW - DAY + 1),
        (NOW, NOW + 9),
        (NOW, NOW + 9),
        (NOW + 6, NOW + 7),
        (NOW + 20, NOW + 21),
    ):
        await database.write(traffic.add, [Slice("main", "m'; --", start, end, "", Totals(1, 10, 2**33))])

    total = await database.read(traffic.total, "main", "m'; --", NOW + 5, NOW + 20)
    assert total == Totals(2, 20, 2**34)


async def test_only_changed_statuses_are_read_again(database):
    for name in ("a", "b", "b"):
        await database.write(targets.save, name, {"of": name})

    changed = await database.read(targets.changed_since, {"a": 1, "b": 1, "new": 0, "lost": 4})

    assert changed == {"b": (2, '{"of":"b"}'), "lost": (0, None)}


def write_hourly_history(connection, segments, event_at):
    targets.save(connection, "a", {})
    for position in range(segments * SEGMENT_LENGTH):
        bank = f"bank-{position // SEGMENT_LENGTH}"
        point = Point(
            position, NOW + position * HOUR, "round", bank, None, None, None, None, "match", "stable", 0
        )
        journal.keep_bank(connection, bank, lambda: b"snapshot")
        journal.append(connection, "a", point, {"position": position}, {"before": position})
    journal.add_event(connection, "a", event_at, NOW, {})


async def test_pruning_keeps_what_an_event_rests_on_and_what_is_recent(database):
    await database.write(write_hourly_history, 7, event_at=2 * SEGMENT_LENGTH)
    now = NOW + 7 * SEGMENT_LENGTH * HOUR

    await retention.prune(database, now, retention=1.5 * SEGMENT_LENGTH * HOUR, started_at=NOW)

    kept = await database.read(
        lambda connection: list(journal.segments(connection, "a", range(7 * SEGMENT_LENGTH)))
    )
    assert [state for state, _ in kept] == [f'{{"before":{n * SEGMENT_LENGTH}}}' for n in (1, 2, 5, 6)]
    assert all(len(entries) == SEGMENT_LENGTH for _, entries in kept)

    banks = await database.read(lambda connection: connection.scalars(select(tables.banks.c.digest)).all())
    assert sorted(banks) == ["bank-1", "bank-2", "bank-5", "bank-6"]


def count_rows(connection):
    kept = tables.journal, tables.spending, tables.notices, tables.traffic, tables.banks
    return [len(connection.execute(select(table)).all()) for table in kept]


async def test_starts_on_a_clock_a_year_ahead_prune_nothing_that_a_right_clock_keeps(database):
    await database.write(write_hourly_history, 5, event_at=0)
    now = NOW + 5 * SEGMENT_LENGTH * HOUR
    await database.write(spending.charge, "a", now - HOUR, Spend(1, 100, 0), extra=False)
    await database.write(outbox.enqueue, "slack", now - HOUR, "opened")
    await database.write(traffic.add, [Slice("main", "m", now - HOUR, now, "", Totals(1))])

    for start in (now + 365 * DAY, now + 365 * DAY + HOUR):
        await database.write(spending.charge, "a", start, Spend(1, 100, 0), extra=False)
        before = await database.read(count_rows)
        await retention.prune(database, start + 60, 90 * DAY, started_at=start)
        assert await database.read(count_rows) == before

    await retention.prune(database, now + 100 * DAY, 90 * DAY, started_at=now)
    assert await database.read(count_rows) == [2 * SEGMENT_LENGTH, 2, 0, 0, 2]


async def test_a_checkpoint_between_two_others_starts_a_segment_and_is_pruned_with_its_neighbour(database):
    def write(connection):
        write_hourly_history(connection, 3, event_at=2 * SEGMENT_LENGTH)
        connection.execute(insert(tables.checkpoints).values(target="a", position=5, document="upgraded"))

    def lengths(connection, wanted):
        return [len(entries) for _, entries in journal.segments(connection, "a", wanted)]

    await database.write(write)
    assert await database.read(lengths, range(6, SEGMENT_LENGTH + 2)) == [SEGMENT_LENGTH - 5, 2]

    await retention.prune(database, NOW + 400 * DAY, DAY, started_at=0)
    assert await database.read(lengths, range(3 * SEGMENT_LENGTH)) == [SEGMENT_LENGTH, SEGMENT_LENGTH]


async def test_a_clock_that_goes_back_shortens_no_verdicts_time(database):
    for position, (at, is_verified) in enumerate(
        [(100, True), (120, True), (130, False), (140, True), (160, True)]
    ):
        await database.write(
            spans.note_verdict, "a", position, spans.VerdictSpan(at, at + 30, is_verified, 0)
        )
    await database.write(spans.note_verdict, "a", 5, spans.VerdictSpan(150, 180, False, 0))

    found = sorted(each[:3] for each in (await database.read(spans.read_spans, 0, "a"))["a"])
    assert found == [(100, 130, True), (130, 140, False), (140, 190, True), (150, 180, False)]


async def test_joined_slices_keep_their_sum_and_never_reach_across_a_cut_an_hour_or_a_price(database):
    hour = NOW - NOW % HOUR
    seconds = [*range(-3, 10), 700]
    slices = [Slice("main", "m", hour + at, hour + at + 1, "a" * (at == 9), Totals(1)) for at in seconds]
    await database.write(traffic.add, slices)

    ((*product, since),) = await database.read(traffic.to_join, hour + 100)
    await database.write(traffic.join, *product, since, hour + 100, {hour + 2, hour + 5.5})

    def read(connection):
        rows = connection.execute(tables.traffic.select().order_by("started_at"))
        return [(row.started_at - hour, row.requests) for row in rows]

    assert await database.read(read) == [(-3, 3), (0, 2), (2, 3), (5, 1), (6, 3), (9, 1), (700, 1)]
    assert await database.read(traffic.to_join, hour + 100) == []
