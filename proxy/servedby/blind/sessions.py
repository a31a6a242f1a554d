"""Which target each session hides. The functions that take a connection are one transaction each."""

import hmac
import secrets
from collections.abc import Collection

from sqlalchemy import Connection

from servedby.blind.documents import NewSession, SessionRequest
from servedby.blind.refusal import Refusal
from servedby.blind.request import Opening
from servedby.config.schema import Config, Target
from servedby.dialects.base import Api
from servedby.dialects.table import DIALECTS
from servedby.store import blind as store
from servedby.store.blind import Hidden, Session

NAME_BYTES = 16

Pool = dict[Hidden, Target]


def pool_of(config: Config) -> Pool:
    chosen = config.blind.pool if config.blind else ()
    able = (target for target in config.targets if DIALECTS[target.api].has_blind_tests)
    return {hidden_as(target): target for target in able if target.name in chosen or not chosen}


def hidden_as(target: Target) -> Hidden:
    return Hidden(target.name, target.upstream, target.model)


def start(connection: Connection, pool: Pool, asked: SessionRequest, now: float) -> NewSession:
    store.lock(connection)
    candidates = _speaking(pool, asked.apis)
    if asked.other_than is not None:
        left = existing(connection, asked.other_than).hidden
        candidates = [hidden for hidden in candidates if hidden != left]
        if not candidates:
            raise Refusal(409, "no_other_model", "the pool has no other model")

    name, hidden = secrets.token_hex(NAME_BYTES), secrets.choice(candidates)
    store.begin(connection, name, hidden, pool[hidden].api, now)
    return NewSession(name, pool[hidden].api)


def enter(
    connection: Connection, pool: Pool, known_by: str | Opening, api: Api, now: float
) -> tuple[str, Target]:
    """The name and the target of a request's session, which begins now if it is new."""
    store.lock(connection)
    if isinstance(known_by, Opening):
        name = hmac.digest(store.key(connection), known_by.digest, "sha256")[:NAME_BYTES].hex()
    else:
        name = known_by

    # A client with no header can't pick another name, so its opening must not stay tied to a model that left.
    session = store.find(connection, name)
    may_begin_again = isinstance(known_by, Opening) and known_by.is_all
    if session is None or (may_begin_again and _has_left(pool, session)):
        session = store.begin(connection, name, secrets.choice(_speaking(pool, [api])), api, now)

    if session.api != api:
        raise Refusal(
            400, "wrong_api", "this session began in another API; stay in it, or start a new session"
        )
    if _has_left(pool, session):
        raise Refusal(410, "session_ended", "this session's model has left the pool; start a new session")

    store.count_request(connection, name, now)
    return name, pool[session.hidden]


def existing(connection: Connection, name: str) -> Session:
    session = store.find(connection, name)
    if session is None:
        raise Refusal(404, "no_session", f"there is no session {name}")
    return session


def _speaking(pool: Pool, apis: Collection[Api]) -> list[Hidden]:
    candidates = [hidden for hidden, target in pool.items() if target.api in apis]
    if not candidates:
        spoken = " or ".join(sorted({target.api for target in pool.values()}))
        raise Refusal(400, "wrong_api", f"no model in the pool speaks this API; use {spoken}")
    return candidates


def _has_left(pool: Pool, session: Session) -> bool:
    return session.hidden not in pool or pool[session.hidden].api != session.api
