"""Blind sessions and their ratings."""

import secrets

import msgspec
from msgspec.structs import asdict
from sqlalchemy import Connection, delete, func, insert, select, update

from servedby.store.spending import MINUTES_A_DAY
from servedby.store.statements import accumulate, put, serialise
from servedby.store.tables import blind_key, blind_ratings, blind_sessions, blind_spending

MOST_SESSIONS = 50_000  # Past this, the ones unused for longest are forgotten. Their ratings stay.
KEY_BYTES = 32


class Hidden(msgspec.Struct, frozen=True, order=True):
    """A target as it was configured. With another model or upstream, it is rated separately."""

    target: str
    upstream: str
    model: str


class Session(msgspec.Struct, frozen=True):
    id: str  # Unlike a name, never used again.
    hidden: Hidden
    api: str
    requests: int


class RatedVerdict(msgspec.Struct, frozen=True):
    """What the fingerprint said of a model."""

    attribution: str | None
    identity: str
    drift: str


class ScoreCount(msgspec.Struct, frozen=True):
    hidden: Hidden
    verdict: RatedVerdict
    score: int
    count: int
    is_withheld: bool


class Note(msgspec.Struct, frozen=True):
    at: float
    target: str
    score: int
    note: str


def lock(connection: Connection) -> None:
    """Keeps two replicas from drawing two models for one session, making two keys, or passing the cap."""
    serialise(connection, "blind")


def key(connection: Connection) -> bytes:
    """The key of derived session names, made on first use."""
    found: bytes | None = connection.scalar(select(blind_key.c.secret))
    if found is None:
        found = secrets.token_bytes(KEY_BYTES)
        connection.execute(insert(blind_key).values(secret=found))
    return found


def find(connection: Connection, name: str) -> Session | None:
    row = connection.execute(select(blind_sessions).where(blind_sessions.c.name == name)).first()
    if row is None:
        return None
    return Session(row.id, Hidden(row.target, row.upstream, row.model), row.api, row.requests)


def begin(connection: Connection, name: str, hidden: Hidden, api: str, now: float) -> Session:
    """Start a session, in place of any that had this name."""
    used_at = blind_sessions.c.used_at
    oldest = select(blind_sessions.c.name).order_by(used_at.desc()).offset(MOST_SESSIONS - 1)
    connection.execute(delete(blind_sessions).where(blind_sessions.c.name.in_(oldest)))

    session = Session(secrets.token_hex(16), hidden, api, requests=0)
    put(
        connection,
        blind_sessions,
        name=name,
        id=session.id,
        api=api,
        requests=0,
        used_at=now,
        **asdict(hidden),
    )
    return session


def count_request(connection: Connection, name: str, now: float) -> None:
    statement = update(blind_sessions).where(blind_sessions.c.name == name)
    connection.execute(statement.values(requests=blind_sessions.c.requests + 1, used_at=now))


def charge(connection: Connection, at: float, requests: int, tokens: int) -> None:
    """A negative amount corrects an estimate that was charged at that time."""
    accumulate(connection, blind_spending, minute=int(at // 60), requests=requests, tokens=tokens)


def last_day(connection: Connection, now: float) -> tuple[int, int]:
    """Requests and tokens. It looks a day ahead too, in case a replica's clock is fast."""
    minute, row = int(now // 60), blind_spending.c
    query = select(func.sum(row.requests), func.sum(row.tokens))
    requests, tokens = connection.execute(
        query.where(row.minute.between(minute - MINUTES_A_DAY, minute + MINUTES_A_DAY))
    ).one()
    return int(requests or 0), int(tokens or 0)


def rate(
    connection: Connection, session: Session, score: int, note: str, verdict: RatedVerdict, now: float
) -> bool:
    """Keep one rating a session, and say whether this one replaced another."""
    lock(connection)
    earlier = connection.execute(delete(blind_ratings).where(blind_ratings.c.session == session.id))

    about = asdict(session.hidden) | asdict(verdict)
    connection.execute(
        insert(blind_ratings).values(session=session.id, at=now, score=score, note=note, **about)
    )
    return earlier.rowcount > 0


def score_counts(connection: Connection, asking_session: str | None) -> list[ScoreCount]:
    """How often each model got each score under each verdict."""
    asking = find(connection, asking_session) if asking_session else None
    names = ("target", "upstream", "model", "attribution", "identity", "drift", "score")
    columns = [blind_ratings.c[name] for name in names]
    counts = select(*columns, func.count().label("ratings")).group_by(*columns)

    is_own = blind_ratings.c.session == (asking.id if asking else "")
    return [
        ScoreCount(Hidden(*row[:3]), RatedVerdict(*row[3:6]), row.score, row.ratings, is_withheld)
        for is_withheld in (False, True)
        for row in connection.execute(counts.where(is_own if is_withheld else ~is_own))
    ]


def notes(connection: Connection, limit: int, offset: int) -> list[Note]:
    """Newest first."""
    rating = blind_ratings.c
    written = select(rating.at, rating.target, rating.score, rating.note).where(rating.note != "")
    page = written.order_by(rating.at.desc(), rating.session).limit(limit).offset(offset)
    return [Note(*row) for row in connection.execute(page)]
