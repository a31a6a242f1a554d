"""The audit tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "targets",
        Column("name", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False),
        Column("status", Text, nullable=False),
        Column("memory", Text),
    )
    op.create_table(
        "journal",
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
        Index("journal_by_time", "target", "at"),
        Index("journal_by_bank", "bank"),
    )
    op.create_table(
        "checkpoints",
        Column("target", Text, primary_key=True),
        Column("position", BigInteger, primary_key=True),
        Column("document", Text, nullable=False),
    )
    op.create_table(
        "events",
        Column("id", Integer, primary_key=True),
        Column("target", Text, nullable=False),
        Column("position", BigInteger, nullable=False),
        Column("at", Double, nullable=False),
        Column("document", Text, nullable=False),
        Index("events_by_target", "target", "id"),
    )
    op.create_table(
        "banks",
        Column("digest", Text, primary_key=True),
        Column("snapshot", LargeBinary, nullable=False),
    )
    op.create_table(
        "spending",
        Column("target", Text, primary_key=True),
        Column("minute", BigInteger, primary_key=True),
        Column("extra", Boolean, primary_key=True),
        Column("probes", BigInteger, nullable=False),
        Column("tokens", BigInteger, nullable=False),
        Column("cost", Double, nullable=False),
    )
    op.create_table(
        "traffic",
        Column("upstream", Text, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("hour", BigInteger, primary_key=True),
        Column("requests", BigInteger, nullable=False),
        Column("input_tokens", BigInteger, nullable=False),
        Column("output_tokens", BigInteger, nullable=False),
    )
    op.create_table(
        "leases",
        Column("name", Text, primary_key=True),
        Column("holder", Text, nullable=False),
        Column("until", Double, nullable=False),
    )
    op.create_table(
        "incidents",
        Column("key", Text, primary_key=True),
        Column("document", Text, nullable=False),
    )
    op.create_table(
        "notices",
        Column("id", Integer, primary_key=True),
        Column("notifier", Text, nullable=False),
        Column("at", Double, nullable=False),
        Column("document", Text, nullable=False),
    )
