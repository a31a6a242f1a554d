"""Talks to the blind model and its API, on a running proxy's traffic port."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from servedby.blind.documents import (
    MODEL,
    RATINGS_PATH,
    SESSION_HEADER,
    SESSIONS_PATH,
    NewSession,
    RatingReceipt,
    RatingRequest,
    Ratings,
    SessionRequest,
)
from servedby.cli.shared.calling import Caller, ErrorReply, read_token
from servedby.cli.shared.terminal import printable
from servedby.config.loading import load_config
from servedby.config.schema import Config
from servedby.dialects.base import Api, Json, RequestSettings
from servedby.dialects.reader import ReplyReader, read_reply
from servedby.dialects.reply import Reply
from servedby.dialects.sse import SseParser
from servedby.dialects.table import DIALECTS
from servedby.errors import UserError
from servedby.files import decode_json
from servedby.secret import SecretSource

TOKEN_VARIABLE = "SERVEDBY_BLIND_TOKEN"
SILENCE_SECONDS = 600  # A model may reason for minutes before its first word.

_OWN_ERROR = "servedby: "  # How the proxy starts its own errors.

T = TypeVar("T")


class BlindClient:
    """Every method raises UserError."""

    def __init__(self, url: str | None, config_file: Path | None) -> None:
        config = load_config(config_file) if config_file else Config(upstreams={})
        if config_file and config.blind is None:
            raise UserError(f"{config_file}: there is no `blind` section")

        token = read_token(TOKEN_VARIABLE, config.blind.token if config.blind else SecretSource())
        if token is None:
            raise UserError(f"put the blind access token in {TOKEN_VARIABLE}, or give --config")
        assert config.listen is not None  # Loading refuses `blind` without it.
        self._caller = Caller("--url", url, config.listen, token)

    def start(self, other_than: NewSession | None = None) -> NewSession:
        """Offering every API makes the whole pool eligible. Which one was drawn is never shown."""
        asked = SessionRequest(frozenset(Api), other_than.session if other_than else None)
        return self._call(SESSIONS_PATH, NewSession, asked)

    def rate(self, session: NewSession, score: int, note: str) -> RatingReceipt:
        return self._call(RATINGS_PATH, RatingReceipt, RatingRequest(session.session, score, note))

    def ratings(self, session: NewSession) -> Ratings:
        return self._call(RATINGS_PATH, Ratings, session=session)

    def ask(self, session: NewSession, turns: Sequence[Json]) -> Iterator[Reply]:
        """Yield the reply so far, after each of its events."""
        dialect = DIALECTS[session.api]
        body = dialect.body(RequestSettings(api=session.api, model=MODEL), prompt="")
        body[dialect.turns_field] = turns

        parser, reader = SseParser(), ReplyReader(dialect)
        for chunk in self._send(f"/v1{dialect.path}", body, session):
            for data in parser.feed(chunk):
                reader.read_event(data)
                if reader.reply.error is not None:
                    raise _refusal(reader.reply.error)
                yield reader.reply
                if reader.reply.has_ended:
                    return
        raise UserError("the reply broke off")

    def _call(self, path: str, kind: type[T], body: object = None, session: NewSession | None = None) -> T:
        reply = b"".join(self._send(path, body, session))
        return decode_json(reply, kind, f"the reply from {self._caller.url}")

    def _send(self, path: str, body: object, session: NewSession | None) -> Iterator[bytes]:
        method = "GET" if body is None else "POST"
        headers = {SESSION_HEADER: session.session} if session else None
        try:
            yield from self._caller.call(method, path, body, SILENCE_SECONDS, headers)
        except ErrorReply as error:
            words = read_reply(DIALECTS[Api.CHAT], error.body).error or ""
            if words.startswith(_OWN_ERROR):
                raise _refusal(words) from None
            advice = "is it the traffic port of a proxy with a `blind` section?"
            raise UserError(f"{self._caller.url} answered HTTP {error.status}; {advice}") from None


def _refusal(words: str) -> UserError:
    return UserError(printable(words.removeprefix(_OWN_ERROR)))
