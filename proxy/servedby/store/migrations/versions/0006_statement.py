"""Adds what the statement needs, counts past probes for it, and lets the ranges of spells be open."""

import json
import math
from collections import Counter, defaultdict
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Connection, Double, Text, text, true

revision = "0006"
down_revision = "0005"

Json = dict[str, Any]

DAY = 86_400
NOT_YET = 1e11
MOSTLY = 0.9  # A smaller foreign share was a mix.
MOST_ANSWERS = 30  # The foreign share was worked out from about this many of the latest answers.

_COUNTS = (
    *("cache_write_tokens", "reasoning_tokens", "stated_tokens", "first_tokens", "timed_tokens"),
    *("unreported", "estimates", "estimated_input_tokens", "estimated_output_tokens"),
    *("succeeded", "failed", "checked_replies", "unusable_replies", "valid_tool_calls", "invalid_tool_calls"),
)
_AMOUNTS = {
    "traffic_slices": ("stated_cost", "first_token_seconds", "timed_seconds"),
    "spans": ("traffic_until",),
    "spells": ("evidence_from", "evidence_until"),
}


def upgrade() -> None:
    _add_columns()
    connection = op.get_bind()

    # Replies without usage were not counted, but a slice with no tokens at all had only such replies.
    op.execute("UPDATE traffic_slices SET unreported = requests WHERE input_tokens + output_tokens = 0")

    for name, stored in connection.execute(text("SELECT name, status FROM targets")).all():
        status = json.loads(stored)
        old = status.pop("record", {})
        status["incidents"] = _tracker(old, _rewrite_spells(connection, name))
        update = text("UPDATE targets SET status = :status WHERE name = :name")
        connection.execute(update, {"name": name, "status": json.dumps(status)})
        if subject := status.get("subject"):
            _charge_probes(connection, name, subject["upstream"])


def _add_columns() -> None:
    for name in _COUNTS:
        op.add_column("traffic_slices", Column(name, BigInteger, nullable=False, server_default="0"))
    for table, names in _AMOUNTS.items():
        for name in names:
            op.add_column(table, Column(name, Double, nullable=False, server_default="0"))
    op.add_column("traffic_slices", Column("price", Text, nullable=False, server_default=""))
    op.add_column("traffic_slices", Column("is_joined", Boolean, nullable=False, server_default=true()))
    op.add_column("runs", Column("is_stopped", Boolean, nullable=False, server_default=true()))

    op.create_index("traffic_to_join", "traffic_slices", ["is_joined", "ended_at"])
    op.create_index("journal_by_traffic", "journal", ["target", "position", "traffic"])
    counts = ("requests", "input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
    op.create_table(
        "charges",
        Column("day", BigInteger, primary_key=True),
        *(Column(name, Text, primary_key=True) for name in ("upstream", "model", "price", "target", "kind")),
        *(Column(name, BigInteger, nullable=False) for name in counts),
    )


def _charge_probes(connection: Connection, target: str, upstream: str) -> None:
    """The journal is read backwards, because a restart names the upstream before it. 0.1's name none."""
    query = text("""
        SELECT at, document FROM journal
        WHERE target = :target AND kind IN ('round', 'follow_up', 'context_check', 'restart')
        ORDER BY position DESC
    """)
    days: defaultdict[tuple[int, str, str], Counter[str]] = defaultdict(Counter)
    for at, document in connection.execute(query, {"target": target}):
        cause = json.loads(document)["cause"]
        if cause["kind"] == "restart":
            upstream = cause.get("earlier_upstream", "")
        elif upstream:
            model = cause["settings"]["model"] if "settings" in cause else cause["policy"]["model"]
            for probe in cause["probes"]:
                if probe["outcome"] != "not_sent" and (probe.get("status") or 0) < 300:
                    days[int(at // DAY), upstream, model].update(_bill(probe))

    insert = text("""
        INSERT INTO charges
        VALUES (:day, :upstream, :model, '', :target, 'probes', :requests, :input, :output, :cached, 0)
    """)
    for (day, upstream, model), bill in days.items():
        connection.execute(
            insert, {"day": day, "upstream": upstream, "model": model, "target": target, **bill}
        )


def _bill(probe: Json) -> dict[str, int]:
    """As 0.2 charged it to the budget."""
    usage = probe.get("usage", {})
    output = usage.get("output_tokens") or math.ceil(probe.get("output_size", 0) / 2)
    return {
        "requests": 1,
        "input": usage.get("input_tokens") or math.ceil(probe.get("input_size", 0) / 3),
        "output": max(output, probe.get("most_output_tokens", 0)),
        "cached": usage.get("cached_tokens") or 0,
    }


def _rewrite_spells(connection: Connection, target: str) -> Json | None:
    """Returns the target's latest spell, if it has one."""
    query = text("SELECT document FROM spells WHERE target = :target ORDER BY incident, number")
    update = text("""
        UPDATE spells SET document = :document, possible_from = :not_before, possible_until = :not_after,
            evidence_from = :evidence_from, evidence_until = :evidence_until
        WHERE target = :target AND incident = :incident AND number = :number
    """)

    spell: Json | None = None
    for document in connection.scalars(query, {"target": target}).all():
        spell = _spell(connection, target, json.loads(document), spell["ended_at"] if spell else None)
        # One good answer may be part of a mix. It is the end only if the spell then recovered.
        is_clean_end = spell["ending"] == "recovered" and not (spell["tested"] and spell["tested"]["good"])
        row = {key: spell[key] for key in ("incident", "number", "not_before")} | {
            "target": target,
            "document": json.dumps(spell),
            "not_after": (spell["first_good_at"] if is_clean_end else None) or spell["ended_at"] or NOT_YET,
            "evidence_from": spell["last_good_at"] or spell["first_bad_at"],
            "evidence_until": spell["ended_at"] or NOT_YET,
        }
        connection.execute(update, row)
    return spell


def _spell(connection: Connection, target: str, old: Json, earlier_end: float | None) -> Json:
    times = {"target": target, "since": old["first_bad_at"], "until": old["last_bad_at"]}
    restart = "SELECT max(at) FROM journal WHERE target = :target AND kind = 'restart' AND at <= :since"
    rounds = """
        SELECT count(*) FROM journal
        WHERE target = :target AND kind = 'round' AND at BETWEEN :since AND :until
    """
    floor = max(connection.scalar(text(restart), times) or 0.0, earlier_end or 0.0)

    # Answers were not counted. Each round had at least one, and the foreign share says how many were bad.
    share = old["foreign_share"] or 1.0
    answers = min(max(connection.scalar(text(rounds), times), 1), MOST_ANSWERS)
    bad = answers if share >= MOSTLY else min(round(share * answers), answers - 1)
    tested = {"since": old["first_bad_at"], "until": old["last_bad_at"], "good": answers - bad, "bad": bad}

    # Follow-ups are not a fair sample, and drift that names no model can't tell a mix from a swap.
    is_fair = old["basis"] == "identity" or (old["basis"] == "drift" and old["served"])
    return old | {
        "bases": [old["basis"]],
        "not_before": old["last_good_at"] or floor,
        "is_start_open": old["last_good_at"] is None or share < MOSTLY,
        "tested": tested if is_fair else None,
    }


def _tracker(old: Json, spell: Json | None) -> Json:
    trails = {
        basis: {
            "basis": basis,
            "good_at": [onset["last_good_at"]] if onset.get("last_good_at") else [],
            "first_bad_at": onset.get("first_bad_at"),
            "last_bad_at": onset.get("first_bad_at") or 0.0,
            "counted_from": onset.get("first_bad_at") or 0.0,
            "bad": int(bool(onset.get("first_bad_at"))),
        }
        for basis, onset in old.get("onsets", {}).items()
    }
    if spell and spell["ended_at"] is None:
        counts = {key: spell["tested"][key] for key in ("good", "bad")} if spell["tested"] else {}
        trails[spell["basis"]] = counts | {
            "basis": spell["basis"],
            "good_at": [spell["last_good_at"]] if spell["last_good_at"] else [],
            "counted_from": spell["first_bad_at"],
            **{key: spell[key] for key in ("first_bad_at", "last_bad_at", "first_good_at")},
        }

    kept = {key: old[key] for key in ("answer_times", "restarted_at", "endpoint", "interval") if key in old}
    return kept | {"spell": spell, "trails": trails, "floor": _floor(old, spell)}


def _floor(old: Json, spell: Json | None) -> float:
    if spell and spell["ended_at"] is None:
        return float(spell["not_before"])
    return float(max(old.get("restarted_at", 0.0), spell["ended_at"] if spell else 0.0))
