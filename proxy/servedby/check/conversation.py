"""An agent's side of a conversation, in each API's spelling.

The model's turns are written from what the proxy's reader made of its replies. Sealed reasoning goes back as
it came, since providers refuse a tool loop without it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from servedby.dialects.base import UNREADABLE, Api, Json, without
from servedby.dialects.reply import Reply
from servedby.dialects.table import DIALECTS
from servedby.dialects.turn import Reasoning, SealKind, ToolCall

_MARK = {"cache_control": {"type": "ephemeral"}}
_REASONING_FIELDS = ("thinking_blocks", "reasoning_content")

Tools = Mapping[str, tuple[str, Sequence[str]]]  # Each tool's description and string parameters.


def arguments_of(call: ToolCall) -> Json:
    """Like a real agent, it takes arguments that it can't read for an empty object."""
    try:
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    except UNREADABLE:
        return {}


class Conversation(ABC):
    def __init__(self, api: Api, tools: Tools) -> None:
        self._api = api
        self.uses_marks = api is Api.MESSAGES  # Claude caches only what a request marks.
        self._tools = tools
        self._turns: list[Json] = []
        self._is_models_turn = False
        self._returns_reasoning = True

    @staticmethod
    def of(api: Api, tools: Tools) -> "Conversation":
        return _SPELLINGS[api](api, tools)

    def clear(self) -> None:
        self._turns, self._is_models_turn = [], False

    def say(self, text: str) -> None:
        """Add a user's turn. Some servers take one only after a turn of the model's."""
        if self._is_models_turn:
            self._turns += self._reply_turns("I am listening.", [], [])
        self._is_models_turn = True
        self._turns.append(DIALECTS[self._api].new_turn(text))

    def add_reply(self, reply: Reply) -> list[ToolCall]:
        """Add the model's turn, and return the calls that await a result."""
        calls = [
            replace(call, id=call.id or f"call_{len(self._turns)}_{place}")
            for place, call in enumerate(reply.calls)
        ]
        reasoning = reply.reasoning if self._returns_reasoning else []
        self._turns += self._reply_turns((reply.commentary + reply.text).strip(), calls, reasoning)
        self._is_models_turn = bool(calls)  # Their results come first.
        return calls

    def add_results(self, calls: Sequence[ToolCall], results: Sequence[str]) -> None:
        self._turns += self._result_turns(list(zip(calls, results, strict=True)))

    def drop_reasoning(self) -> bool:
        """Remove earlier reasoning, which some hosts refuse. Return whether there was any."""
        before, self._turns = self._turns, [without(each, *_REASONING_FIELDS) for each in self._turns]
        self._returns_reasoning &= before == self._turns
        return before != self._turns

    @abstractmethod
    def fill(self, body: Json) -> Json:
        """Put the tools and the turns into a request that has a system prompt and one user's turn."""

    @abstractmethod
    def _reply_turns(self, text: str, calls: list[ToolCall], reasoning: list[Reasoning]) -> list[Json]: ...

    @abstractmethod
    def _result_turns(self, results: list[tuple[ToolCall, str]]) -> list[Json]: ...

    def _declared(self, schema_field: str) -> list[Json]:
        def schema(names: Sequence[str]) -> Json:
            properties = {name: {"type": "string"} for name in names}
            return {"type": "object", "properties": properties, "required": list(names)}

        return [
            {"name": name, "description": description, schema_field: schema(names)}
            for name, (description, names) in self._tools.items()
        ]

    def _marked(self, content: str | list[Json]) -> str | list[Json]:
        if not self.uses_marks:
            return content
        *blocks, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [*blocks, last | _MARK]

    def _marked_turns(self) -> list[Json]:
        """Like Claude Code, it moves a mark to the end of each request."""
        *earlier, last = self._turns
        return [*earlier, last | {"content": self._marked(last["content"])}]


class _Chat(Conversation):
    def fill(self, body: Json) -> Json:
        system = {"role": "system", "content": self._marked(body["messages"][0]["content"])}
        tools = [{"type": "function", "function": tool} for tool in self._declared("parameters")]
        return body | {"tools": tools, "messages": [system, *self._marked_turns()]}

    def _reply_turns(self, text: str, calls: list[ToolCall], reasoning: list[Reasoning]) -> list[Json]:
        written: list[Json] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _as_json(call)}}
            for call in calls
        ]
        if written and (signature := _thought_signature(reasoning)):
            written[0]["extra_content"] = {"google": {"thought_signature": signature}}

        fields = {
            "tool_calls": written,
            "thinking_blocks": _thinking_blocks([each for each in reasoning if each.seal]),
            # DeepSeek and Kimi refuse a tool loop without it.
            "reasoning_content": "".join(each.text for each in reasoning if not each.seal),
        }
        return [
            {"role": "assistant", "content": text} | {name: each for name, each in fields.items() if each}
        ]

    def _result_turns(self, results: list[tuple[ToolCall, str]]) -> list[Json]:
        return [{"role": "tool", "tool_call_id": call.id, "content": text} for call, text in results]


class _Responses(Conversation):
    def fill(self, body: Json) -> Json:
        tools = [{"type": "function"} | tool for tool in self._declared("parameters")]
        return body | {"tools": tools, "input": list(self._turns)}

    def _reply_turns(self, text: str, calls: list[ToolCall], reasoning: list[Reasoning]) -> list[Json]:
        items: list[Json] = [
            {"type": "reasoning", "summary": [], "encrypted_content": each.seal}
            for each in reasoning
            if each.seal
        ]
        if text:
            items.append({"type": "message", "role": "assistant", "content": text})
        return items + [
            {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": _as_json(call)}
            for call in calls
        ]

    def _result_turns(self, results: list[tuple[ToolCall, str]]) -> list[Json]:
        return [
            {"type": "function_call_output", "call_id": call.id, "output": text} for call, text in results
        ]


class _Messages(Conversation):
    def fill(self, body: Json) -> Json:
        tools, system = self._declared("input_schema"), self._marked(body["system"])
        return body | {"tools": tools, "system": system, "messages": self._marked_turns()}

    def _reply_turns(self, text: str, calls: list[ToolCall], reasoning: list[Reasoning]) -> list[Json]:
        blocks = _thinking_blocks(reasoning) + ([{"type": "text", "text": text}] if text else [])
        blocks += [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_of(call)}
            for call in calls
        ]
        return [{"role": "assistant", "content": blocks}]

    def _result_turns(self, results: list[tuple[ToolCall, str]]) -> list[Json]:
        blocks = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call, text in results]
        return [{"role": "user", "content": blocks}]


class _Gemini(Conversation):
    def fill(self, body: Json) -> Json:
        tools = [{"functionDeclarations": self._declared("parameters")}]
        return body | {"tools": tools, "contents": list(self._turns)}

    def _reply_turns(self, text: str, calls: list[ToolCall], reasoning: list[Reasoning]) -> list[Json]:
        parts: list[Json] = [{"text": text}] if text else []
        parts += [{"functionCall": {"name": call.name, "args": arguments_of(call)}} for call in calls]
        if signature := _thought_signature(reasoning):  # It belongs to the first call, if there is one.
            parts[-len(calls)]["thoughtSignature"] = signature
        return [{"role": "model", "parts": parts}]

    def _result_turns(self, results: list[tuple[ToolCall, str]]) -> list[Json]:
        parts = [
            {"functionResponse": {"name": call.name, "response": {"output": text}}} for call, text in results
        ]
        return [{"role": "user", "parts": parts}]


_SPELLINGS: dict[Api, type[Conversation]] = {
    Api.CHAT: _Chat,
    Api.RESPONSES: _Responses,
    Api.MESSAGES: _Messages,
    Api.GEMINI: _Gemini,
}


def _as_json(call: ToolCall) -> str:
    return call.arguments if arguments_of(call) else "{}"


def _thinking_blocks(reasoning: list[Reasoning]) -> list[Json]:
    return [
        {"type": "redacted_thinking", "data": each.seal}
        if each.kind is SealKind.REDACTED
        else {"type": "thinking", "thinking": each.text, "signature": each.seal}
        for each in reasoning
        if each.kind in (SealKind.SIGNATURE, SealKind.REDACTED)
    ]


def _thought_signature(reasoning: list[Reasoning]) -> str:
    return next((each.seal for each in reasoning if each.kind is SealKind.THOUGHT_SIGNATURE), "")
