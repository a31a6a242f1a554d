"""Rewrites the stored documents of 0.2: statuses, monitors' states, notices and probes."""

import json
from collections.abc import Callable
from typing import Any

from alembic import op
from sqlalchemy import text

revision = "0005"
down_revision = "0004"

Json = dict[str, Any]

_NOW_IN_THE_VERDICT = ("alerts", "answered_at", "judged_at", "answers_since_page", "reference_changed_too")
_ROWS_AT_ONCE = 500
_SHARES = (
    ("reported_model", "shares"),
    ("lesser_tier", "shares"),
    ("cut_context", "shares"),
    ("padded_bill", "input"),
    ("padded_bill", "output"),
)


def upgrade() -> None:
    connection = op.get_bind()
    for name, status, memory in connection.execute(text("SELECT name, status, memory FROM targets")).all():
        row = {
            "name": name,
            "status": json.dumps(_status(json.loads(status))),
            "memory": memory and json.dumps(_monitor(json.loads(memory), json.loads(status))),
        }
        connection.execute(
            text("UPDATE targets SET status = :status, memory = :memory WHERE name = :name"), row
        )

    # A notice of 0.1 does not say which notifiers were told of it. All were, which "*" stands for.
    for table, key in (("announced", "key"), ("notices", "id")):
        update = text(f"UPDATE {table} SET document = :document WHERE {key} = :key")
        for value, document in connection.execute(text(f"SELECT {key}, document FROM {table}")).all():
            if (notice := json.loads(document)).get("told") is None:
                connection.execute(update, {"key": value, "document": json.dumps(notice | {"told": ["*"]})})

    if connection.dialect.name == "sqlite":  # Or the text that is cleared would stay in the file.
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
    _rewrite_journal("kind IN ('round', 'follow_up') AND document NOT LIKE '%\"input_size\"%'", _with_sizes)
    _rewrite_journal("kind = 'follow_up'", _without_apps_numbers)


def _status(old: Json) -> Json:
    """Each kind of job had fields of its own."""
    jobs = {
        "round": {"failures": old.get("failed_rounds", 0), "failure": old.get("last_failure")},
        "follow_up": {
            "started_at": old.get("followed_up_at"),
            "due_at": old.get("follow_up_wanted_at"),
            "failure": old.get("follow_up_failure"),
        },
        "context_check": {"started_at": old.get("context_checked_at"), "failure": old.get("context_failure")},
    }
    return old | {"jobs": jobs, "verdict": _verdict(old)}


def _verdict(status: Json) -> Json:
    """A page that follow-ups raised goes on guarding."""
    verdict = status["verdict"]
    guarded_by = {} if verdict.get("diverged_at") is None else {"follow_up": True}
    return dict(verdict, guarded_by=guarded_by, traffic=_unverified(verdict.get("traffic", "unchecked")))


def _unverified(traffic: str) -> str:
    """`verified` now needs a share of the traffic to be tested, which 0.2 did not count."""
    return "consistent" if traffic == "verified" else traffic


def _monitor(old: Json, status: Json) -> Json:
    """The state now holds the verdict, which used to be worked out from the detectors' memories."""
    verdict = _verdict(status) | {"reference_changed_too": old.get("reference_changed_too", False)}
    kept = {key: value for key, value in old.items() if key not in _NOW_IN_THE_VERDICT}
    kept["traffic"] = {kind: _unverified(each) for kind, each in old.get("traffic", {}).items()}
    if memories := old.get("memories"):
        for kind, field in _SHARES:
            if field in memories.get(kind, {}):
                memories[kind][field] = _without_sizes(memories[kind][field])
        kept["memories"] = _bills(memories)
    return kept | {"verdict": verdict}


def _without_sizes(shares: Json) -> Json:
    """Groups such as "requests with tools (2 to 8 KB)" are gone, so no request could end their findings.

    Each joins the wider group, and takes its place if only the narrow one was raised.
    """
    kept = {group: share for group, share in shares.items() if " (" not in group}
    for group, share in shares.items():
        wider = group.partition(" (")[0]
        if share.get("raised") and not kept.get(wider, {}).get("raised"):
            kept[wider] = share
    return kept


def _bills(memories: Json) -> Json:
    """The detectors of the bill now measure in another way. They keep their standing findings."""
    bill, context = memories.get("padded_bill", {}), memories.get("cut_context", {})
    cases = {side: {"shares": bill[side]} for side in ("input", "output") if side in bill}

    shares = context.get("shares", {})
    for plateau in context.get("plateaus", {}).values():
        if plateau.get("raised"):
            odd, example = plateau.get("requests", 1), f"counts stop at about {plateau['tokens']:,} tokens"
            share = {"odd": odd, "seen": odd, "odd_at": plateau["reached_at"], "example": example}
            shares = shares | {"requests": share | {"raised": True}}

    for group in memories.get("cut_reasoning", {}).get("groups", {}).values():
        if limit := group.get("pile"):
            latest = [[each[0], index] for index, each in enumerate(group["usual"] + group.get("recent", []))]
            group["counts"] = {"latest": latest[-24:], "limit": limit}
    return memories | {"padded_bill": bill | {"cases": cases}, "cut_context": {"case": {"shares": shares}}}


def _with_sizes(probe: Json) -> Json:
    """Version 0.1 did not store the size of a request, and took that of its prompt."""
    return probe | {"input_size": len(probe["challenge"]["prompt"].encode())}


def _without_apps_numbers(probe: Json) -> Json:
    """A reply that was not accepted as a list may have quoted numbers from the app's prompt."""
    return probe if probe["outcome"] == "accepted" else probe | {"text": ""}


def _rewrite_journal(condition: str, change: Callable[[Json], Json]) -> None:
    """Change each probe of the entries that meet the condition, a few entries at a time."""
    connection = op.get_bind()
    query = text(f"""
        SELECT target, position, document FROM journal
        WHERE (target, position) > (:target, :position) AND {condition}
        ORDER BY target, position LIMIT {_ROWS_AT_ONCE}
    """)
    update = text("UPDATE journal SET document = :document WHERE target = :target AND position = :position")

    after = {"target": "", "position": -1}
    while rows := connection.execute(query, after).all():
        for target, position, document in rows:
            after, entry = {"target": target, "position": position}, json.loads(document)
            probes = list(map(change, entry["cause"]["probes"]))
            if probes != entry["cause"]["probes"]:
                entry["cause"]["probes"] = probes
                connection.execute(update, after | {"document": json.dumps(entry, ensure_ascii=False)})
