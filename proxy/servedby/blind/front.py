"""Sees each request before forwarding, and takes only those that belong to blind tests."""

import asyncio
from typing import TypeVar

import msgspec
import structlog
from aiohttp import hdrs, web
from sqlalchemy import Connection

from servedby.audit.clock import Clock
from servedby.audit.status_cache import StatusCache
from servedby.blind import budget, sessions
from servedby.blind.documents import (
    MODEL,
    RATINGS_PATH,
    SESSION_HEADER,
    SESSIONS_PATH,
    RatingRequest,
    Ratings,
    SessionName,
    SessionRequest,
)
from servedby.blind.model_list import ENTRY, LIST_OF_ONE, ListReply, ModelList
from servedby.blind.ratings import RatingBook
from servedby.blind.refusal import Refusal
from servedby.blind.relay import Relay
from servedby.blind.request import MOST_QUESTION_BYTES, BlindRequest, read_body
from servedby.config.schema import BlindBudget, Config, Target
from servedby.dialects.table import dialect_of_path
from servedby.errors import UserError
from servedby.files import KIB, decode_json
from servedby.secret import Secret
from servedby.store.database import Database, StoreError
from servedby.traffic.body import RequestBody
from servedby.traffic.keys import key_header_names, offered_keys
from servedby.traffic.outcomes import Failure
from servedby.traffic.plane import Forward, Handler

log = structlog.get_logger()

MOST_API_BYTES = 64 * KIB

T = TypeVar("T")


class BlindTests:
    def __init__(self, config: Config, database: Database, statuses: StatusCache, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._book = RatingBook(database, statuses, clock)
        self.spending = budget.BlindSpending(database)
        self._token: Secret | None = None
        # While closed, the last token is still recognised, so that it never reaches an upstream.
        self._is_closed = False
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self._config = config
        self._pool = sessions.pool_of(config)
        self._model_list = ModelList(config)
        self._key_headers = key_header_names(config.upstreams.values())

    def read_token(self) -> None:
        """Every request is compared with the token, so it is kept in memory and read again now and then."""
        try:
            self._token = self._config.blind.token.read() if self._config.blind else None
            self._is_closed = False
        except UserError as error:
            if not self._is_closed:
                log.error("blind tests are closed until their token can be read", cause=str(error))
            self._is_closed = True

    async def ratings(self, asking_session: str | None = None) -> Ratings:
        return await self._book.summary(list(self._pool), asking_session)

    def wrap(self, forward: Forward) -> Handler:
        async def handle(request: web.BaseRequest) -> web.StreamResponse:
            if handler := await self._handler_of(request):
                return await _answer(handler, request)
            reply = ListReply(request) if self._model_list.lists_models(request) else None
            return await forward(request, reply)

        return handle

    async def _handler_of(self, request: web.BaseRequest) -> Handler | None:
        """None for ordinary traffic. A request with the token is never forwarded, as that would leak it."""
        is_get, model_list = request.method == hdrs.METH_GET, self._model_list
        if is_get and request.path in model_list.entry_paths:
            return _constant(ENTRY)

        if self._has_token(request):
            return _constant(LIST_OF_ONE) if is_get and request.path in model_list.list_paths else self._serve
        if model_list.lists_models(request) and not model_list.has_upstream(request):
            return _constant(LIST_OF_ONE)

        is_model_call = request.method == hdrs.METH_POST and dialect_of_path(request.path) is not None
        if request.path in (SESSIONS_PATH, RATINGS_PATH) or (
            is_model_call and await RequestBody.peek_model(request) == MODEL
        ):
            return _ask_for_token
        return None

    def _has_token(self, request: web.BaseRequest) -> bool:
        token = self._token
        return token is not None and any(map(token.matches, offered_keys(request.headers, self._key_headers)))

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        if self._is_closed:
            raise Refusal(503, "token_unavailable", "blind tests are closed until their token can be read")

        route = (request.method, request.path)
        if route == (hdrs.METH_POST, SESSIONS_PATH):
            asked = await _document(request, SessionRequest, "the session request")
            return _json(
                await self._database.write(sessions.start, self._pool, asked, self._clock.now()), 201
            )
        if route == (hdrs.METH_POST, RATINGS_PATH):
            return _json(await self._book.add(await _document(request, RatingRequest, "the rating")), 201)
        if route == (hdrs.METH_GET, RATINGS_PATH):
            return _json(await self.ratings(_named_session(request)))
        return await self._call_model(request)

    async def _call_model(self, request: web.BaseRequest) -> web.StreamResponse:
        dialect = dialect_of_path(request.path)
        if dialect is None or not dialect.has_blind_tests or request.method != hdrs.METH_POST:
            raise Refusal(404, "no_route", "the blind token is for Chat Completions, Responses and Messages")

        question = BlindRequest(dialect.api, await read_body(request, MOST_QUESTION_BYTES))
        if question.fields.get("model") != MODEL:
            raise Refusal(403, "wrong_model", f"the blind token is for the model {MODEL} alone")

        config, pool = self._config, self._pool  # A reload may come while we wait.
        known_by = _named_session(request) or question.opening()
        caps = config.blind.budget if config.blind else BlindBudget()
        at, reserved = self._clock.steady(), question.likely_tokens + budget.RESERVED_TOKENS

        def admit(connection: Connection) -> tuple[str, Target]:
            budget.reserve(connection, caps, reserved, at)
            return sessions.enter(connection, pool, known_by, question.api, self._clock.now())

        try:
            name, target = await self._database.write(admit)
        except Refusal as refusal:
            self.spending.requests["refused"] += refusal.code == "budget_spent"
            raise

        self.spending.requests["sent"] += 1
        relay = Relay(request, question, name)
        try:
            return await relay.run(config, target)
        finally:
            await asyncio.shield(self.spending.settle(at, reserved, *relay.billed_tokens))


async def _answer(handler: Handler, request: web.BaseRequest) -> web.StreamResponse:
    try:
        reply = await handler(request)
    except Failure as failure:
        return failure.reply(request)
    except StoreError:
        return Refusal(503, "database_unavailable", "blind tests wait for the database").reply(request)
    except UserError as error:
        return Refusal(400, "invalid_request", str(error)).reply(request)

    if hdrs.TRANSFER_ENCODING in request.headers:
        reply.force_close()  # aiohttp would give a chunked body's trailer to the next request.
    return reply


async def _ask_for_token(_request: web.BaseRequest) -> web.StreamResponse:
    raise Refusal(401, "invalid_api_key", "blind tests need the blind access token as the API key")


def _constant(document: object) -> Handler:
    async def handle(_request: web.BaseRequest) -> web.Response:
        return _json(document)

    return handle


def _named_session(request: web.BaseRequest) -> str | None:
    name = request.headers.get(SESSION_HEADER)
    try:
        return msgspec.convert(name, SessionName) if name else None
    except (msgspec.ValidationError, UnicodeError):
        raise UserError(f"{SESSION_HEADER}: use up to 128 letters, digits and the marks . _ : -") from None


async def _document(request: web.BaseRequest, kind: type[T], name: str) -> T:
    return decode_json(await read_body(request, MOST_API_BYTES) or b"{}", kind, name)


def _json(document: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), status=status, content_type="application/json")
