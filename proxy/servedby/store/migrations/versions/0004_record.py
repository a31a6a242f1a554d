"""The record, filled in from the journal as far as retention has left it, and traffic in slices of time."""

import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Connection, Double, Integer, Row, Table, Text, text

revision = "0004"
down_revision = "0003"

Json = dict[str, Any]
Entry = Row[Any]

DAY = 86_400
NOT_YET = 1e11
FRESH_INTERVALS, FRESH_AT_LEAST = 3, 10.0

ENTRIES = text("""
    SELECT position, at, kind, decision, prediction, attribution, identity, drift FROM journal
    WHERE target = :target ORDER BY position
""")


def upgrade() -> None:
    _slice_traffic()
    runs = op.create_table(
        "runs", Column("replica", Text, primary_key=True), *_times("started_at", "ended_at")
    )
    spans = op.create_table(
        "spans",
        Column("target", Text, primary_key=True),
        Column("position", BigInteger, primary_key=True),
        Column("is_verified", Boolean, nullable=False),
        *_times("started_at", "renewed_at", "ended_at"),
    )
    spells = op.create_table(
        "spells",
        Column("target", Text, primary_key=True),
        Column("incident", Integer, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("upstream", Text, nullable=False),
        Column("model", Text, nullable=False),
        *_times("certain_from", "certain_until", "possible_from", "possible_until"),
        Column("document", Text, nullable=False),
    )

    connection = op.get_bind()
    for name, status in connection.execute(text("SELECT name, status FROM targets")).all():
        _fill_in(connection, name, json.loads(status), spans, spells)

    # Nothing says when the proxy was stopped, so only stale verdicts make that time unwatched.
    first, last = connection.execute(text("SELECT min(at), max(at) FROM journal")).one()
    if first is not None:
        op.bulk_insert(runs, [{"replica": "before the upgrade", "started_at": first, "ended_at": last}])


def _times(*names: str) -> list[Column[float]]:
    return [Column(name, Double, nullable=False) for name in names]


def _slice_traffic() -> None:
    amounts = ("requests", "input_tokens", "output_tokens", "cached_tokens")
    op.create_table(
        "traffic_slices",
        Column("upstream", Text, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("started_at", Double, primary_key=True),
        *_times("ended_at"),
        *(Column(name, BigInteger, nullable=False) for name in amounts),
    )
    op.execute("""
        INSERT INTO traffic_slices
        SELECT upstream, model, hour * 3600, (hour + 1) * 3600, requests, input_tokens, output_tokens, 0
        FROM traffic
    """)
    op.drop_table("traffic")


def _fill_in(connection: Connection, name: str, status: Json, spans: Table, spells: Table) -> None:
    def document(entry: Entry) -> Json:
        query = text("SELECT document FROM journal WHERE target = :target AND position = :position")
        found = connection.scalar(query, {"target": name, "position": entry.position})
        return dict(json.loads(found or "{}"))

    entries = connection.execute(ENTRIES, {"target": name}).all()
    eventful = set(connection.scalars(text("SELECT position FROM events WHERE target = :t"), {"t": name}))

    # Documents are large. An alarm comes or goes with an event, or a round after a mismatch.
    alarms: list[list[Json]] = []
    standing: list[Json] = []
    for entry in entries:
        if entry.position in eventful or (entry.identity == "mismatch" and not _wrong(standing)):
            standing = document(entry).get("verdict", {}).get("alarms", [])
        alarms.append(standing)

    # The interval was not stored, and most rounds were scheduled ones.
    gaps = [later.at - each.at for each, later in pairwise(each for each in entries if each.kind == "round")]
    interval = statistics.median_high(gaps) if gaps else 0
    fresh_for = max(FRESH_INTERVALS * interval, FRESH_AT_LEAST)
    op.bulk_insert(spans, [span | {"target": name} for span in _spans(entries, alarms, fresh_for)])

    found = list(_spells(entries, alarms, document, (status["subject"] or {}).get("upstream", "")))
    op.bulk_insert(spells, [_row(name, spell) for spell in found])

    last_good, first_bad = _onset(entries, len(entries))
    onset = {"last_good_at": last_good and last_good.at, "first_bad_at": first_bad and first_bad.at}
    status["record"] = {
        "spell": found[-1] if found else None,
        "onsets": {"identity": onset, "drift": onset},
        "restarted_at": max((each.at for each in entries if each.kind == "restart"), default=0),
        "interval": interval or None,
    }
    update = text("UPDATE targets SET status = :status WHERE name = :name")
    connection.execute(update, {"name": name, "status": json.dumps(status)})


def _wrong(alarms: list[Json]) -> list[Json]:
    return [each for each in alarms if each["severity"] == "page" or each["kind"] == "identity_mismatch"]


def _has_answer(entry: Entry) -> bool:
    return bool(entry.kind == "round" and entry.decision != "unscorable")


def _spans(entries: Sequence[Entry], alarms: list[list[Json]], fresh_for: float) -> list[Json]:
    spans: list[Json] = []
    stale_at = 0.0
    for entry, standing in zip(entries, alarms, strict=True):
        at = entry.at
        if entry.kind == "restart":
            stale_at = at
        elif _has_answer(entry):
            stale_at = at + fresh_for

        kinds = {each["kind"] for each in standing}
        is_verified = entry.identity == "match" and kinds.isdisjoint(("attribution_changed", "drift"))
        if spans and spans[-1]["renewed_at"] <= at <= spans[-1]["ended_at"]:
            goes_on = spans[-1]["is_verified"] == is_verified
            spans[-1].update(renewed_at=at, ended_at=max(stale_at, at) if goes_on else at)
            if goes_on:
                continue
        if stale_at > at:
            times = {"started_at": at, "renewed_at": at, "ended_at": stale_at}
            spans.append({"position": entry.position, "is_verified": is_verified, **times})
    return spans


def _onset(entries: Sequence[Entry], end: int, start: int = 0) -> tuple[Entry | None, Entry | None]:
    """The last round before ``end`` that raised no doubt, and the round after that one."""
    first_bad = None
    for entry in (entries[index] for index in reversed(range(start, end))):
        if entry.kind == "restart":
            break
        is_same = entry.identity == "unlisted" and entry.attribution in (entry.prediction, "unknown", None)
        is_quiet = (entry.identity == "match" or is_same) and entry.drift in ("learning", "stable")
        if entry.kind == "acceptance" or (_has_answer(entry) and is_quiet):
            return entry, first_bad
        first_bad = entry if _has_answer(entry) else first_bad
    return None, first_bad


def _spells(
    entries: Sequence[Entry], alarms: list[list[Json]], document: Callable[[Entry], Json], upstream: str
) -> Iterator[Json]:
    is_wrong = [False, *(bool(_wrong(each)) for each in alarms), False]
    edges = [index for index, (before, now) in enumerate(pairwise(is_wrong)) if before != now]
    spell: Json = {"incident": 0, "ending": None}
    earlier_end = 0

    for start, end in zip(edges[::2], edges[1::2], strict=True):
        opening, closing = entries[start], entries[end] if end < len(entries) else None
        last_good, first_bad = _onset(entries, start, earlier_end)
        first_bad, earlier_end = first_bad or opening, end

        stored, wrong = document(opening), [each for at in range(start, end) for each in _wrong(alarms[at])]
        expected = stored.get("verdict", {}).get("expected")
        right = expected or (last_good and last_good.attribution)
        rounds = [each for each in entries[start : end + 1] if _has_answer(each)]
        last_bad = next((each for each in reversed(rounds) if each.prediction != right), opening)

        is_back = spell["ending"] == "recovered" and first_bad.at - spell["ended_at"] <= DAY
        is_back = is_back and all(each.kind != "restart" for each in entries[spell.get("end", 0) : start])
        endings = {"acceptance": "accepted", "restart": "reconfigured"}
        spell = {
            "incident": spell["incident"] + (not is_back),
            "number": spell["number"] + 1 if is_back else 1,
            "upstream": upstream if all(each.kind != "restart" for each in entries[start:]) else "",
            "model": stored.get("cause", {}).get("settings", {}).get("model", ""),
            "basis": "drift" if opening.identity == "unlisted" else "identity",
            "severity": "page" if any(each["severity"] == "page" for each in wrong) else "ticket",
            "expected": expected,
            "served": next((each["after"] for each in wrong if each["kind"] != "drift"), None),
            "foreign_share": stored.get("verdict", {}).get("foreign_share"),
            "last_good_at": last_good.at if last_good else spell.get("ended_at") if is_back else None,
            "first_bad_at": first_bad.at,
            "last_bad_at": last_bad.at,
            "first_good_at": next((each.at for each in rounds if each.position > last_bad.position), None),
            "ended_at": closing and closing.at,
            "ending": closing and endings.get(closing.kind, "recovered"),
            "end": end,
        }
        yield {key: value for key, value in spell.items() if key != "end"}


def _row(target: str, spell: Json) -> Json:
    return {key: spell[key] for key in ("incident", "number", "upstream", "model")} | {
        "target": target,
        "certain_from": spell["first_bad_at"],
        "certain_until": spell["last_bad_at"],
        "possible_from": spell["last_good_at"] or spell["first_bad_at"],
        "possible_until": spell["first_good_at"] or spell["ended_at"] or NOT_YET,
        "document": json.dumps(spell),
    }
