"""A simulated coding agent: one conversation, which runs a tool loop against any base URL.

    agent = Agent(Api.MESSAGES, "claude-opus-4-8")
    exchanges = await agent.run(provider.url, 30)

It runs no tool. Each call gets made-up source code as its result, and each answer gets a new task.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from random import Random
from typing import Any, NamedTuple

import aiohttp
import msgspec

from servedby.check.texts import TOKENS_A_LINE, TOKENS_A_SENTENCE, prose, source_code
from servedby.dialects.base import Api, Json
from servedby.simulator.question import SUB_AGENT_HEADERS

OUTPUT_LIMIT = 32_000

_MARK = {"cache_control": {"type": "ephemeral"}}
_TOOLS = {
    "bash": ("Run a command in the project's folder.", ["command"]),
    "read_file": ("Read a file.", ["path"]),
    "write_file": ("Write a text to a file.", ["path", "text"]),
}


class AgentExchange(NamedTuple):
    path: str  # Below the base URL, and without its query.
    headers: Mapping[str, str]
    request: bytes
    status: int
    reply: bytes


class Agent:
    """Agents with different seeds have different conversations."""

    def __init__(
        self,
        api: Api,
        model: str,
        *,
        key: str = "agent-key",
        seed: int = 0,
        stream: bool = True,
        effort: str | None = "low",
        system_tokens: int = 2500,
        result_tokens: int = 400,
        is_sub_agent: bool = False,
    ) -> None:
        """The sizes are rough. A tool's result has ``result_tokens`` on average."""
        self._rng = Random(seed)
        self._result_lines = max(1, result_tokens // TOKENS_A_LINE)
        system = f"You are a coding agent. {prose(system_tokens // TOKENS_A_SENTENCE, self._rng)}"
        self._conversation = _CONVERSATIONS[Api(api)](model, system, effort, stream)

        self.path = self._conversation.path
        self.headers = {"content-type": "application/json"} | self._conversation.key_headers(key)
        if is_sub_agent:
            self.headers[SUB_AGENT_HEADERS[api != Api.MESSAGES]] = f"helper-{seed}"
        self.say(prose(2, self._rng))

    def say(self, text: str) -> None:
        """Add a user's turn."""
        self._conversation.add_user_turn(text)

    def request(self) -> bytes:
        return msgspec.json.encode(self._conversation.body())

    def receive(self, reply: bytes) -> None:
        """Take the body of a successful reply, and prepare the next request."""
        if reply.startswith(b"{"):
            documents = [msgspec.json.decode(reply)]
        else:
            lines = (
                line.removeprefix(b"data: ") for line in reply.splitlines() if line.startswith(b"data: {")
            )
            documents = [msgspec.json.decode(line) for line in lines]

        calls = self._conversation.add_reply(documents)
        if calls:
            sizes = [self._rng.randint(1, 2 * self._result_lines) for _ in calls]
            self._conversation.add_results(calls, [source_code(lines, self._rng) for lines in sizes])
        else:
            self.say(prose(2, self._rng))

    async def step(self, http: aiohttp.ClientSession, base_url: str) -> AgentExchange:
        """Send one request. After an error, the next step sends the same one again."""
        request, url = self.request(), base_url.rstrip("/") + self.path + self._conversation.query
        async with http.post(url, data=request, headers=self.headers) as response:
            reply = await response.read()
        if response.ok:
            self.receive(reply)
        return AgentExchange(self.path, self.headers, request, response.status, reply)

    async def run(self, base_url: str, requests: int) -> list[AgentExchange]:
        """The base URL ends in ``/v1``."""
        async with aiohttp.ClientSession() as http:
            return [await self.step(http, base_url) for _ in range(requests)]

    def step_offline(self, respond: Callable[[str, Mapping[str, str], bytes], bytes]) -> AgentExchange:
        """One exchange with no socket, given a provider's ``respond``."""
        request = self.request()
        reply = respond(self.path, self.headers, request)
        self.receive(reply)
        return AgentExchange(self.path, self.headers, request, 200, reply)


class _Conversation(ABC):
    """The turns so far, in one API's spelling."""

    path: str
    query = ""

    def __init__(self, model: str, system: str, effort: str | None, stream: bool) -> None:
        self._model, self._system, self._effort, self._stream = model, system, effort, stream
        self._turns: list[Json] = []

    def key_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"}

    def add_user_turn(self, text: str) -> None:
        self._turns.append({"role": "user", "content": text})

    @abstractmethod
    def body(self) -> Json: ...

    @abstractmethod
    def add_reply(self, documents: list[Json]) -> list[Json]:
        """Add the model's turn, from a whole reply or from all its events. Returns its calls."""

    @abstractmethod
    def add_results(self, calls: list[Json], results: list[str]) -> None: ...


class _Chat(_Conversation):
    path = "/chat/completions"

    def body(self) -> Json:
        # Gateways pass a mark on to Claude, which caches nothing without one.
        extras: Json = _MARK if "claude" in self._model else {}
        extras = extras | ({"stream_options": {"include_usage": True}} if self._stream else {})
        return extras | {
            "model": self._model,
            "stream": self._stream,
            **({"reasoning_effort": self._effort} if self._effort else {}),
            "tools": [{"type": "function", "function": tool} for tool in _tools("parameters")],
            "messages": [{"role": "system", "content": self._system}, *self._turns],
        }

    def add_reply(self, documents: list[Json]) -> list[Json]:
        turn: Json = {"role": "assistant", "content": "", "thinking_blocks": [], "tool_calls": []}
        for choice in (choice for document in documents for choice in document.get("choices", ())):
            part = choice.get("delta") or choice.get("message") or {}
            turn["content"] += part.get("content") or ""
            turn["thinking_blocks"] += part.get("thinking_blocks") or []
            for call in part.get("tool_calls") or ():
                if call.get("id"):
                    turn["tool_calls"].append({name: call[name] for name in ("id", "type", "function")})
                else:
                    turn["tool_calls"][-1]["function"]["arguments"] += call["function"]["arguments"]

        self._turns.append({name: value for name, value in turn.items() if value != []})
        return list(turn["tool_calls"])

    def add_results(self, calls: list[Json], results: list[str]) -> None:
        for call, result in zip(calls, results, strict=True):
            self._turns.append({"role": "tool", "tool_call_id": call["id"], "content": result})


class _Responses(_Conversation):
    path = "/responses"

    def body(self) -> Json:
        return {
            "model": self._model,
            "stream": self._stream,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            **({"reasoning": {"effort": self._effort}} if self._effort else {}),
            "instructions": self._system,
            "tools": [{"type": "function"} | tool for tool in _tools("parameters")],
            "input": self._turns,
        }

    def add_reply(self, documents: list[Json]) -> list[Json]:
        output = documents[-1].get("response", documents[-1]).get("output", [])
        self._turns += output
        return [item for item in output if item["type"] == "function_call"]

    def add_results(self, calls: list[Json], results: list[str]) -> None:
        for call, result in zip(calls, results, strict=True):
            self._turns.append({"type": "function_call_output", "call_id": call["call_id"], "output": result})


class _Messages(_Conversation):
    path = "/messages"

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-api-key": key, "anthropic-version": "2023-06-01"}

    def add_user_turn(self, text: str) -> None:
        self._turns.append({"role": "user", "content": [{"type": "text", "text": text}]})

    def body(self) -> Json:
        # Like Claude Code, it moves a mark to the end of each request.
        *earlier, last = self._turns
        *blocks, last_block = last["content"]
        thinking = {"thinking": {"type": "adaptive"}, "output_config": {"effort": self._effort}}
        return {
            "model": self._model,
            "stream": self._stream,
            "max_tokens": OUTPUT_LIMIT,
            **(thinking if self._effort else {}),
            "system": [{"type": "text", "text": self._system} | _MARK],
            "tools": _tools("input_schema"),
            "messages": [*earlier, last | {"content": [*blocks, last_block | _MARK]}],
        }

    def add_reply(self, documents: list[Json]) -> list[Json]:
        blocks: list[Json] = documents[0].get("content", [])
        for event in documents:
            if event["type"] == "content_block_start":
                blocks.append(event["content_block"])
            elif event["type"] == "content_block_delta":
                for name in event["delta"].keys() - {"type"}:
                    blocks[-1][name] = blocks[-1].get(name, "") + event["delta"][name]

        calls = [block for block in blocks if block["type"] == "tool_use"]
        for call in calls:
            call["input"] = _object_in(call.pop("partial_json", call["input"]))
        self._turns.append({"role": "assistant", "content": blocks})
        return calls

    def add_results(self, calls: list[Json], results: list[str]) -> None:
        content = [
            {"type": "tool_result", "tool_use_id": call["id"], "content": result}
            for call, result in zip(calls, results, strict=True)
        ]
        self._turns.append({"role": "user", "content": content})


class _Gemini(_Conversation):
    def __init__(self, model: str, system: str, effort: str | None, stream: bool) -> None:
        super().__init__(model, system, effort, stream)
        self.path = f"/models/{model}:{'streamGenerateContent' if stream else 'generateContent'}"
        self.query = "?alt=sse" if stream else ""

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key}

    def add_user_turn(self, text: str) -> None:
        self._turns.append({"role": "user", "parts": [{"text": text}]})

    def body(self) -> Json:
        return {
            **(
                {"generationConfig": {"thinkingConfig": {"thinkingLevel": self._effort}}}
                if self._effort
                else {}
            ),
            "systemInstruction": {"parts": [{"text": self._system}]},
            "tools": [{"functionDeclarations": _tools("parametersJsonSchema")}],
            "contents": self._turns,
        }

    def add_reply(self, documents: list[Json]) -> list[Json]:
        parts: list[Json] = []
        for candidate in (each for document in documents for each in document.get("candidates", ())):
            for part in candidate["content"]["parts"]:
                if parts and part.keys() == parts[-1].keys() == {"text"}:
                    parts[-1]["text"] += part["text"]
                else:
                    parts.append(part)

        self._turns.append({"role": "model", "parts": parts})
        return [part["functionCall"] for part in parts if "functionCall" in part]

    def add_results(self, calls: list[Json], results: list[str]) -> None:
        parts = [
            {"functionResponse": {"name": call["name"], "response": {"output": result}}}
            for call, result in zip(calls, results, strict=True)
        ]
        self._turns.append({"role": "user", "parts": parts})


_CONVERSATIONS: dict[Api, type[_Conversation]] = {
    Api.CHAT: _Chat,
    Api.RESPONSES: _Responses,
    Api.MESSAGES: _Messages,
    Api.GEMINI: _Gemini,
}


def _tools(schema_field: str) -> list[Json]:
    def schema(names: list[str]) -> Json:
        return {
            "type": "object",
            "properties": {name: {"type": "string"} for name in names},
            "required": names,
        }

    return [
        {"name": name, "description": description, schema_field: schema(parameters)}
        for name, (description, parameters) in _TOOLS.items()
    ]


def _object_in(arguments: Any) -> Any:
    """Like a real agent, it sends arguments that it can't read back as an empty object."""
    try:
        return msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except msgspec.DecodeError:
        return {}
