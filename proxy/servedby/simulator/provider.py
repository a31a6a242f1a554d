"""The simulated provider: every dialect, a list of models, and switches.

    async with Provider() as provider:
        ...  # Point a client at provider.url.
        provider.swap("sim-basalt-large")

Over HTTP, ``POST /simulator`` takes the fields of ``Switches`` as JSON, ``DELETE`` resets them and ``GET``
shows them with the counts. Add ``?model=NAME`` to change how one name alone is answered.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import msgspec
from aiohttp import web
from msgspec.structs import asdict, replace

from servedby.config.values import Address
from servedby.dialects.base import UNREADABLE, WRONG_FORM, Api, Dialect
from servedby.dialects.table import DIALECTS, dialect_of_path
from servedby.files import MIB
from servedby.simulator.billing import Billing
from servedby.simulator.delivery import deliver, error_response, events, refuse_outright
from servedby.simulator.models import MODELS, STAND_INS, SimulatedModel
from servedby.simulator.question import Question
from servedby.simulator.replies import GREETING as GREETING
from servedby.simulator.replies import Replies, is_affected
from servedby.simulator.switches import Fault, Switches
from servedby.simulator.wire import WRITERS, Writer

EVERY_MODEL = "*"
ANY_PORT = Address("127.0.0.1", 0)
REMEMBERED_REQUESTS = 200
MOST_REQUEST_BYTES = 16 * MIB

HONEST = Switches()


class Received(msgspec.Struct, frozen=True):
    path: str  # With its query.
    headers: Mapping[str, str]
    body: dict[str, Any]


class Provider:
    """With a ``key``, it refuses any other. It lists its ``models``, and answers for the stand-ins too."""

    url: str  # Once started. It ends in /v1.

    def __init__(
        self,
        models: Mapping[str, SimulatedModel] = MODELS,
        *,
        seed: int | None = 0,
        key: str | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._listed = models
        self._models = STAND_INS | dict(models)
        self._replies = Replies(self._models, seed)
        self._billing = Billing(clock, seed)
        self._key = key
        self._switches = {EVERY_MODEL: Switches()}

        self.requests = 0
        self.probes = 0
        self.in_flight = 0
        self.received: deque[Received] = deque(maxlen=REMEMBERED_REQUESTS)

        self.app = web.Application(client_max_size=MOST_REQUEST_BYTES)
        self.app.router.add_get("/{base:(.*/)?}models", self._list_models)
        self.app.router.add_route("*", "/simulator", self._control)
        self.app.router.add_post("/{path:.*}", self._handle)

    async def start(self, address: Address = ANY_PORT) -> Self:
        self._runner = web.AppRunner(
            self.app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, address.host, address.port).start()

        self.origin = f"http://{Address(address.host, self._runner.addresses[0][1])}"
        self.url = f"{self.origin}/v1"
        return self

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def switches(self, model: str = EVERY_MODEL) -> Switches:
        return self._switches.get(model, self._switches[EVERY_MODEL])

    def switch(self, model: str = EVERY_MODEL, /, **changes: object) -> None:
        """Change fields of ``Switches``, for one model name or for all. Raises ValueError."""
        self._switches.setdefault(model, self._switches[EVERY_MODEL])
        for name in list(self._switches) if model == EVERY_MODEL else [model]:
            switches = msgspec.convert(asdict(self._switches[name]) | changes, Switches)
            if unknown := switches.pool.keys() - self._models.keys():
                raise ValueError(f"{min(unknown)} is not one of {', '.join(self._models)}")
            self._switches[name] = switches

    def swap(self, actual: str, *, model: str = EVERY_MODEL) -> None:
        self.switch(model, pool={actual: 1}, replay=None)

    def replay(self, answers: Iterable[str], *, model: str = EVERY_MODEL) -> None:
        """Answer probes with these texts, each once, and then with 503."""
        self.switch(model, replay=tuple(answers))

    def fault(self, fault: Fault | str | None, *, times: int | None = None, model: str = EVERY_MODEL) -> None:
        self.switch(model, fault=fault, fault_times=times)

    def reset(self) -> None:
        self._switches = {EVERY_MODEL: Switches()}

    def respond(self, path: str, headers: Mapping[str, str], body: bytes) -> bytes:
        """The body of the reply to a valid request, with no socket in between. Faults are left out."""
        dialect = dialect_of_path(path)
        assert dialect is not None
        question = Question.read(dialect.api, path, headers, msgspec.json.decode(body), "")
        self.requests += 1
        writer = self._writer(question, self._switches_for(question), None, self.requests)
        return b"".join(events(writer)) if question.stream else msgspec.json.encode(writer.whole())

    async def _control(self, request: web.Request) -> web.Response:
        if request.method == "DELETE":
            self.reset()
        elif request.method == "POST":
            try:
                changes = msgspec.json.decode(await request.read(), type=dict[str, Any])
                self.switch(request.query.get("model", EVERY_MODEL), **changes)
            except UNREADABLE as error:
                return error_response(DIALECTS[Api.CHAT], 400, "bad_switch", str(error))

        counts = {"requests": self.requests, "probes": self.probes, "in_flight": self.in_flight}
        return web.json_response(counts | {"switches": msgspec.to_builtins(self._switches)})

    async def _list_models(self, request: web.Request) -> web.Response:
        openai = {"object": "model", "created": 0, "owned_by": "simulator"}
        anthropic = {"type": "model", "created_at": "2026-01-01T00:00:00Z"}
        data = [
            {"id": m.id, "display_name": m.display_name, **openai, **anthropic} for m in self._listed.values()
        ]
        gemini = [{"name": f"models/{name}"} for name in self._listed]
        return web.json_response({"object": "list", "data": data, "has_more": False, "models": gemini})

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if (dialect := dialect_of_path(request.path)) is None:
            raise web.HTTPNotFound
        try:
            body = msgspec.json.decode(await request.read(), type=dict[str, Any])
            question = Question.read(dialect.api, request.path, request.headers, body, _key_of(request))
        except WRONG_FORM as error:
            return error_response(dialect, 400, "invalid_request", str(error))

        self.received.append(Received(request.path_qs, request.headers, body))
        self.requests += 1
        self.probes += question.challenge is not None
        if rejected := [field for field in self.switches(question.model).rejects if field in body]:
            return error_response(dialect, 400, "unknown_parameter", f"Unknown parameter: {rejected[0]}")

        self.in_flight += 1
        try:
            return await self._answer(request, dialect, question, serial=self.requests)
        finally:
            self.in_flight -= 1

    async def _answer(
        self, request: web.Request, dialect: Dialect, question: Question, serial: int
    ) -> web.StreamResponse:
        switches = self._switches_for(question)
        is_authorized = self._key in (None, question.key)
        fault = self._take_fault(question, switches) if is_authorized else Fault.UNAUTHORIZED
        if (refusal := await refuse_outright(request, dialect, fault, switches, question.key)) is not None:
            return refusal

        if question.model not in self._models and not switches.pool and switches.replay is None:
            return error_response(dialect, 404, "model_not_found", f"There is no model {question.model}.")
        if objection := question.objection or _objection_to_limit(question, switches):
            return error_response(dialect, 400, "invalid_request", objection)
        if question.challenge and switches.replay == () and fault not in (Fault.REFUSAL, Fault.SHORT_LIST):
            return error_response(dialect, 503, "replay_exhausted", "Every answer has been replayed.")

        writer = self._writer(question, switches, fault, serial)
        return await deliver(request, dialect, writer, fault, stream=question.stream, pause=switches.pause)

    def _writer(self, question: Question, switches: Switches, fault: Fault | None, serial: int) -> Writer:
        model = self._replies.choose_model(question, switches)
        host = self._replies.choose_host(switches.hosts)
        reply = self._replies.write(model, question, switches, fault)
        if switches.replay and reply.is_replayed:
            self._change(question, replay=switches.replay[1:])

        usage = self._billing.usage(model, self._replies.tokenizer(model), host, question, switches, reply)
        return WRITERS[question.api](
            serial=serial,
            host=host,
            model=switches.claimed_model or question.model,
            system_fingerprint=switches.system_fingerprint,
            service_tier=switches.service_tier or question.service_tier,
            reply=reply,
            usage=usage if question.wants_usage and switches.reports_usage else None,
        )

    def _switches_for(self, question: Question) -> Switches:
        switches = self.switches(question.model)
        return switches if is_affected(question, switches) else HONEST

    def _change(self, question: Question, **changes: object) -> None:
        name = question.model if question.model in self._switches else EVERY_MODEL
        self._switches[name] = replace(self._switches[name], **changes)

    def _take_fault(self, question: Question, switches: Switches) -> Fault | None:
        if switches.fault_times == 0 or not (question.challenge or switches.fault_hits_traffic):
            return None

        if switches.fault_times is not None:
            self._change(question, fault_times=switches.fault_times - 1)
        return switches.fault


def _objection_to_limit(question: Question, switches: Switches) -> str | None:
    asked, highest = question.output_limit, switches.highest_output_limit
    if asked and highest and asked > highest:
        return f"max_tokens: {asked} > {highest}, which is the maximum allowed number of output tokens."
    return None


def _key_of(request: web.Request) -> str:
    bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
    others = map(request.headers.get, ("x-api-key", "api-key", "x-goog-api-key"))
    return bearer or next(filter(None, others), request.query.get("key", ""))
