"""The shared database for replicas."""

from importlib.util import find_spec

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from servedby.errors import UserError
from servedby.secret import Secret

# A server or another replica that hangs may block a worker thread for seconds only.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "tcp_user_timeout": "15000",
}
# Set in each transaction, because PgBouncer refuses start-up options and shares sessions between clients.
_TIMEOUTS = "SET LOCAL lock_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout = '120s'"


class PostgresServer:
    def __init__(self, url: Secret) -> None:
        self._url = _parse(url)

    def connect(self) -> Engine:
        no_prepared_statements = {"prepare_threshold": None}  # They belong to a session too.
        engine = create_engine(
            self._url, connect_args=no_prepared_statements, pool_pre_ping=True, hide_parameters=True
        )
        if "options" not in self._url.query:
            event.listen(engine, "begin", _set_timeouts)
        return engine


def _set_timeouts(connection: Connection) -> None:
    connection.exec_driver_sql(_TIMEOUTS)


def _parse(secret: Secret) -> URL:
    wrong = UserError("not a URL such as postgresql://user@host/servedby; leave it out to use SQLite")
    try:
        url = make_url(secret.reveal())
    except (ArgumentError, ValueError):
        raise wrong from None

    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise wrong
    if "@" in (url.host or ""):  # Errors quote the host, which would then hold a part of the password.
        raise UserError("write an @ in the password as %40")
    if find_spec("psycopg") is None:
        raise UserError("PostgreSQL needs its driver; install servedby with the extra `postgres`")
    return url.set(drivername="postgresql+psycopg", query={**_DEFAULTS, **url.query})
