"""A memory for each detector, and freshness in the monitor's state. The journal stays as it was written."""

import hashlib
import json
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text, text

revision = "0003"
down_revision = "0002"

Json = dict[str, Any]

ANSWERS_A_ROUND = 3  # In revision 0002.
FAILING_BEFORE, FAILING_NOW = 2, 4  # The failed rounds that raise a ticket. One that stands must stay.

# The keys of announced notices whose group has a new name.
_GROUPS = {"blind": "gap", "attribution_changed": "shift", "identity_mismatch": "shift", "drift": "shift"}


def upgrade() -> None:
    _upgrade_notices()
    op.add_column("spending", Column("excess_tokens", BigInteger, nullable=False, server_default="0"))
    op.add_column("spending", Column("excess_cost", Double, nullable=False, server_default="0"))
    op.add_column("spending", Column("long_probes", BigInteger, nullable=False, server_default="0"))
    op.add_column("journal", Column("traffic", Text))
    op.create_index("journal_by_kind", "journal", ["target", "kind", "position", "at", "decision"])
    op.create_table(
        "blind_spending",
        Column("minute", BigInteger, primary_key=True, autoincrement=False),
        Column("requests", BigInteger, nullable=False),
        Column("tokens", BigInteger, nullable=False),
    )

    connection = op.get_bind()
    for name, status_text, memory_text in connection.execute(
        text("SELECT name, status, memory FROM targets")
    ).all():
        status = json.loads(status_text)
        monitor = _monitor(json.loads(memory_text), status) if memory_text else None
        row = {"name": name, "status": json.dumps(_status(status)), "memory": monitor and json.dumps(monitor)}
        connection.execute(
            text("UPDATE targets SET status = :status, memory = :memory WHERE name = :name"), row
        )


def _upgrade_notices() -> None:
    """What was announced is now kept as its notice, and a notice has a key that its resolution shares."""
    op.rename_table("incidents", "announced")
    connection = op.get_bind()

    announced = {}
    for key, document in connection.execute(text("SELECT key, document FROM announced ORDER BY key")).all():
        old, (prefix, colon, target) = json.loads(document), key.partition(":")
        title = f"[servedby {old['severity']}] {old['title']}"
        tone = "failure" if old["severity"] == "page" else "warning"
        announced[_GROUPS.get(prefix, prefix) + colon + target] = _notice(title, old["body"], tone)

    connection.execute(text("DELETE FROM announced"))
    for key, notice in announced.items():
        connection.execute(
            text("INSERT INTO announced VALUES (:key, :notice)"), {"key": key, "notice": notice}
        )

    for number, document in connection.execute(text("SELECT id, document FROM notices")).all():
        row = {"id": number, "notice": _notice(**json.loads(document))}
        connection.execute(text("UPDATE notices SET document = :notice WHERE id = :id"), row)


def _notice(title: str, body: str, tone: str) -> str:
    key = "servedby-" + hashlib.sha256(title.partition("] ")[2].encode()).hexdigest()[:24]
    severity = "page" if tone == "failure" else "ticket"
    return json.dumps({"title": title, "body": body, "tone": tone, "key": key, "severity": severity})


def _freshness(status: Json) -> Json:
    paged = status["last_paged"]
    return {
        "answered_at": status["last_round_at"],
        "judged_at": status["last_judged_at"],
        "answers_since_page": None if paged is None else ANSWERS_A_ROUND * (status["entries"] - 1 - paged),
    }


def _status(old: Json) -> Json:
    verdict = old["verdict"] | _freshness(old)
    if old["mismatch_is_inherited"]:  # It was found at another URL, so nothing is known of this one yet.
        verdict["judged_at"] = None

    failed = old["failed_rounds"]
    dropped = ("last_round_at", "last_judged_at", "last_paged", "url_digest", "mismatch_is_inherited")
    return {key: value for key, value in old.items() if key not in dropped} | {
        "subject": old["subject"] and old["subject"] | {"url_digest": old["url_digest"] or ""},
        "verdict": verdict,
        "failed_rounds": failed if failed < FAILING_BEFORE else max(failed, FAILING_NOW),
    }


def _monitor(memory: Json, status: Json) -> Json:
    old = memory["monitor"]
    track, claim, signals = (old.get(key, {}) for key in ("track", "claim", "signals"))
    streaks, alerts = signals.get("watches", {}), {each["kind"]: each for each in old.get("alarms", ())}

    groups = [_renamed(each, dissents="disagrees") for each in track.get("recent", ())]
    departure = track.get("departure") and _renamed(track["departure"], grave="pages")
    label, renaming = track.get("attribution", {}).get("label"), alerts.get("bank_changed_verdict", {})

    memories = {
        "attribution_changed": track | {"recent": groups, "departure": departure},
        "identity_mismatch": _renamed(claim, pardon="suppressed_by"),
        "drift": old.get("yardstick", {}) | {"of_substitute": old.get("baseline_is_strangers", False)},
        "bank_changed_verdict": {
            "attribution": label,
            "renamed_from": renaming.get("before") if renaming.get("after") == label else None,
            "renamed_at": renaming.get("since", 0),
        },
        "cached_answers": streaks.get("cached_answers", {}),
        "skewed_answers": streaks.get("skewed_answers", {}),
        "input_tokens": {"usual": signals.get("input_tokens", {}), "streak": streaks.get("input_tokens", {})},
        "reasoning_tokens": {
            "usual": signals.get("usual_reasoning", []),
            "recent": signals.get("recent_reasoning", []),
            "streak": streaks.get("reasoning_tokens", {}),
        },
        "reported_model": {"usual": signals.get("names", []), "streak": streaks.get("reported_model", {})},
    }
    answers = [*track.get("settled", ()), *(answer for each in groups for answer in each["answers"])]
    return {
        "memories": memories,
        "alerts": alerts,
        "setup": old.get("setup"),
        "wordings": memory["wordings"],
        "seen": old.get("seen", ""),
        "latest": answers[-ANSWERS_A_ROUND:],
        "reference_changed_too": old.get("vouched_for", False),
        **_freshness(status),
    }


def _renamed(fields: Json, **names: str) -> Json:
    return {names.get(key, key): value for key, value in fields.items()}
