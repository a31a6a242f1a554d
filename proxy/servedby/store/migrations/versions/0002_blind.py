"""Blind sessions and their ratings."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table("blind_key", Column("secret", LargeBinary, primary_key=True))
    op.create_table(
        "blind_sessions",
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
    op.create_table(
        "blind_ratings",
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
