"""The simulated provider: three dialects, a list of models, and switches.

    async with Provider() as provider:
        ...  # Point a client at provider.url.
        provider.swap("sim-basalt-large")

Over HTTP, ``POST /simulator`` takes the fields of ``Switches`` as JSON, ``DELETE`` resets them and ``GET``
shows them with the counts. Add ``?model=NAME`` to change how one name alone is answered.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import msgspec
import numpy as np
from aiohttp import web
from msgspec.structs import asdict, replace

from servedby.config.values import Address
from servedby.dialects.base import UNREADABLE, Api, Dialect
from servedby.dialects.table import DIALECTS
from servedby.dialects.usage import Usage
from servedby.files import MIB
from servedby.simulator.delivery import deliver, error_response, refuse_outright
from servedby.simulator.models import MODELS, SimulatedModel
from servedby.simulator.question import Question, count_tokens
from servedby.simulator.switches import Fault, Switches
from servedby.simulator.wire import WRITERS

EVERY_MODEL = "*"
ANY_PORT = Address("127.0.0.1", 0)
MESSAGE_TOKENS = 4  # What a chat template adds to each message.
SHORT_LIST = 20
REMEMBERED_REQUESTS = 200
MOST_REQUEST_BYTES = 16 * MIB

GREETING = "Hello! I am a simulated model, and this is all that I have to say."


class Received(msgspec.Struct, frozen=True):
    path: str  # With its query.
    headers: Mapping[str, str]
    body: dict[str, Any]


class Provider:
    """With a ``key``, it refuses any other. ``tokenizer`` counts the input tokens that it reports."""

    url: str  # Once started. It ends in /v1.

    def __init__(
        self,
        models: Mapping[str, SimulatedModel] = MODELS,
        *,
        seed: int | None = 0,
        key: str | None = None,
        tokenizer: Callable[[str], int] = count_tokens,
    ) -> None:
        self._models = models
        self._rng = np.random.default_rng(seed)
        self._key = key
        self._tokenizer = tokenizer
        self._switches = {EVERY_MODEL: Switches()}

        self.requests = 0
        self.probes = 0
        self.in_flight = 0
        self.received: deque[Received] = deque(maxlen=REMEMBERED_REQUESTS)

        self.app = web.Application(client_max_size=MOST_REQUEST_BYTES)
        self.app.router.add_get("/{base:(.*/)?}models", self._list_models)
        self.app.router.add_route("*", "/simulator", self._control)
        for dialect in DIALECTS.values():
            self.app.router.add_post("/{base:(.*/)?}" + dialect.path[1:], partial(self._handle, dialect))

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
        self.mix({actual: 1}, model=model)

    def mix(self, shares: Mapping[str, float], *, model: str = EVERY_MODEL) -> None:
        self.switch(model, pool=dict(shares), replay=None)

    def replay(self, answers: Iterable[str], *, model: str = EVERY_MODEL) -> None:
        """Answer probes with these texts, each once, and then with 503."""
        self.switch(model, replay=tuple(answers))

    def fault(self, fault: Fault | str | None, *, times: int | None = None, model: str = EVERY_MODEL) -> None:
        self.switch(model, fault=fault, fault_times=times)

    def reset(self) -> None:
        self._switches = {EVERY_MODEL: Switches()}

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
            {"id": m.id, "display_name": m.display_name, **openai, **anthropic} for m in self._models.values()
        ]
        return web.json_response({"object": "list", "data": data, "has_more": False})

    async def _handle(self, dialect: Dialect, request: web.Request) -> web.StreamResponse:
        try:
            body = msgspec.json.decode(await request.read(), type=dict[str, Any])
            question = msgspec.convert(body, Question)
        except UNREADABLE as error:
            return error_response(dialect, 400, "invalid_request", str(error))

        self.received.append(Received(request.path_qs, request.headers, body))
        self.requests += 1
        self.probes += question.count is not None
        self.in_flight += 1
        try:
            return await self._answer(request, dialect, question, serial=self.requests)
        finally:
            self.in_flight -= 1

    async def _answer(
        self, request: web.Request, dialect: Dialect, question: Question, serial: int
    ) -> web.StreamResponse:
        name = question.model if question.model in self._switches else EVERY_MODEL
        switches = self._switches[name]

        key = _key_of(request)
        fault = self._take_fault(name, question) if self._key in (None, key) else Fault.UNAUTHORIZED
        if (refusal := await refuse_outright(request, dialect, fault, switches, key)) is not None:
            return refusal

        if question.model not in self._models and not switches.pool and switches.replay is None:
            return error_response(dialect, 404, "model_not_found", f"There is no model {question.model}.")
        if (text := self._take_text(name, question, fault)) is None:
            return error_response(dialect, 503, "replay_exhausted", "Every answer has been replayed.")

        writer = WRITERS[dialect.api](
            serial=serial,
            model=switches.claimed_model or question.model,
            system_fingerprint=switches.system_fingerprint,
            text=text,
            reasoning=switches.reasoning,
            usage=self._usage(dialect.api, question, switches, text),
            refused=fault is Fault.REFUSAL,
        )
        return await deliver(
            request, dialect, writer, fault, stream=bool(question.stream), pause=switches.pause
        )

    def _take_fault(self, name: str, question: Question) -> Fault | None:
        switches = self._switches[name]
        if switches.fault_times == 0 or (question.count is None and not switches.fault_hits_traffic):
            return None

        if switches.fault_times is not None:
            self._switches[name] = replace(switches, fault_times=switches.fault_times - 1)
        return switches.fault

    def _take_text(self, name: str, question: Question, fault: Fault | None) -> str | None:
        switches = self._switches[name]
        if fault is Fault.REFUSAL:
            return "I can't help with that."
        if (count := question.count) is None:
            return GREETING
        if fault is Fault.SHORT_LIST:
            return ", ".join(map(str, range(1, SHORT_LIST + 1)))

        if switches.replay is not None:
            self._switches[name] = replace(switches, replay=switches.replay[1:])
            return next(iter(switches.replay), None)

        pool = switches.pool or {question.model: 1}
        shares = np.array(list(pool.values()))
        model = self._models[self._rng.choice(list(pool), p=shares / shares.sum())]
        return ", ".join(map(str, model.answer(count, self._rng, "".join(question.texts))))

    def _usage(self, api: Api, question: Question, switches: Switches, text: str) -> Usage | None:
        options = question.stream_options
        is_unasked = api is Api.CHAT and question.stream and not (options and options.include_usage)
        if is_unasked or not switches.reports_usage:
            return None

        read = sum(MESSAGE_TOKENS + self._tokenizer(message) for message in question.texts)
        thought = count_tokens(switches.reasoning)
        return Usage(read + switches.hidden_tokens, count_tokens(text) + thought, thought)


def _key_of(request: web.Request) -> str:
    bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
    return bearer or request.headers.get("x-api-key") or request.headers.get("api-key", "")
