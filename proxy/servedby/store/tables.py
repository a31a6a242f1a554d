"""The schema as the queries see it. Every change to it needs a migration. Times are epoch seconds."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    true,
)

from servedby.totals import Totals

metadata = MetaData()

# What is known of each target now. `status` is small and every replica polls it; `memory` is the monitor's.
targets = Table(
    "targets",
    metadata,
    Column("name", Text, primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("status", Text, nullable=False),
    Column("memory", Text),
)

# Every input to a target's monitor, in order. The columns before `document` repeat what plots need from it.
journal = Table(
    "journal",
    metadata,
    Column("target", Text, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("at", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("bank", Text),
    Column("decision", Text),
    Column("prediction", Text),
    Column("probability", Double),
    Column("attribution", Text),
    Column("identity", Text, nullable=False),
    Column("drift", Text, nullable=False),
    Column("drift_score", Double, nullable=False),
    Column("document", Text, nullable=False),
    Column("traffic", Text),
    Index("journal_by_time", "target", "at"),
    # Rounds are a small part of a busy target's journal. This finds them without reading any other row.
    Index("journal_by_kind", "target", "kind", "position", "at", "decision"),
    Index("journal_by_traffic", "target", "position", "traffic"),
    Index("journal_by_bank", "bank"),
)

# The monitor's state just before a journal position, from which later verdicts can be recomputed.
checkpoints = Table(
    "checkpoints",
    metadata,
    Column("target", Text, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("document", Text, nullable=False),
)

events = Table(
    "events",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("target", Text, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
    Column("document", Text, nullable=False),
    Index("events_by_target", "target", "id"),
)

# Each bank revision that a stored verdict used, because the published site keeps no old ones.
banks = Table(
    "banks",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("snapshot", LargeBinary, nullable=False),
)

spending = Table(
    "spending",
    metadata,
    Column("target", Text, primary_key=True),
    Column("minute", BigInteger, primary_key=True),
    Column("extra", Boolean, primary_key=True),
    Column("probes", BigInteger, nullable=False),
    Column("tokens", BigInteger, nullable=False),
    Column("cost", Double, nullable=False),
    # The part of the two above that no probe can plausibly have cost.
    Column("excess_tokens", BigInteger, nullable=False, server_default="0"),
    Column("excess_cost", Double, nullable=False, server_default="0"),
    Column("long_probes", BigInteger, nullable=False, server_default="0"),  # Follow-ups and context checks.
)

# Apps' traffic. A slice is first a second long, and is later joined with its neighbours.
traffic = Table(
    "traffic_slices",
    metadata,
    Column("upstream", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("started_at", Double, primary_key=True),
    Column("ended_at", Double, nullable=False),
    Column("price", Text, nullable=False, server_default=""),  # The target's at the time, if it had one.
    Column("is_joined", Boolean, nullable=False, server_default=true()),
    *(
        Column(name, Double if kind is float else BigInteger, nullable=False, server_default="0")
        for name, kind in Totals.__annotations__.items()
    ),
    Index("traffic_to_join", "is_joined", "ended_at"),
)

# What the statement needs besides the traffic: each day's probes, and the tokens that are disputed.
charges = Table(
    "charges",
    metadata,
    Column("day", BigInteger, primary_key=True),  # Since the epoch, in UTC.
    Column("upstream", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("price", Text, primary_key=True),
    Column("target", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("cache_write_tokens", BigInteger, nullable=False),
)

# The times for which a target had a fresh verdict. The latest ends when it will be stale, which may be ahead.
spans = Table(
    "spans",
    metadata,
    Column("target", Text, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("is_verified", Boolean, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("renewed_at", Double, nullable=False),
    Column("ended_at", Double, nullable=False),
    Column("traffic_until", Double, nullable=False, server_default="0"),  # Follow-ups verified it until then.
)

# The times for which a target served the wrong model. The columns repeat what finds a spell's traffic
# and its evidence.
spells = Table(
    "spells",
    metadata,
    Column("target", Text, primary_key=True),
    Column("incident", Integer, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("upstream", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("certain_from", Double, nullable=False),
    Column("certain_until", Double, nullable=False),
    Column("possible_from", Double, nullable=False),
    Column("possible_until", Double, nullable=False),
    Column("evidence_from", Double, nullable=False, server_default="0"),
    Column("evidence_until", Double, nullable=False, server_default="0"),
    Column("document", Text, nullable=False),
)

# The time for which each process ran.
runs = Table(
    "runs",
    metadata,
    Column("replica", Text, primary_key=True),
    Column("started_at", Double, nullable=False),
    Column("ended_at", Double, nullable=False),
    Column("is_stopped", Boolean, nullable=False, server_default=true()),  # It saved all that it had counted.
)

leases = Table(
    "leases",
    metadata,
    Column("name", Text, primary_key=True),
    Column("holder", Text, nullable=False),
    Column("until", Double, nullable=False),
)

# The notice of each group of alerts that was announced and is not yet resolved.
announced = Table(
    "announced",
    metadata,
    Column("key", Text, primary_key=True),
    Column("document", Text, nullable=False),
)

# Undelivered notices. `notifier` is a digest, since the URL itself is a credential.
notices = Table(
    "notices",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("notifier", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("document", Text, nullable=False),
)

# One row: the key with which a blind session's name is derived from a conversation's start.
blind_key = Table("blind_key", metadata, Column("secret", LargeBinary, primary_key=True))

blind_sessions = Table(
    "blind_sessions",
    metadata,
    Column("name", Text, primary_key=True),
    Column("id", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("upstream", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("api", Text, nullable=False),
    Column("requests", BigInteger, nullable=False),
    Column("used_at", Double, nullable=False),
    Index("blind_sessions_by_use", "used_at"),
)

# Apart from `spending`, so that blind tests and probes never use up each other's budget.
blind_spending = Table(
    "blind_spending",
    metadata,
    Column("minute", BigInteger, primary_key=True, autoincrement=False),
    Column("requests", BigInteger, nullable=False),
    Column("tokens", BigInteger, nullable=False),
)

# A rating outlives its session, so it repeats the model. The last three columns are the verdict at the time.
blind_ratings = Table(
    "blind_ratings",
    metadata,
    Column("session", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("target", Text, nullable=False),
    Column("upstream", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("score", Integer, nullable=False),
    Column("note", Text, nullable=False),
    Column("attribution", Text),
    Column("identity", Text, nullable=False),
    Column("drift", Text, nullable=False),
)
