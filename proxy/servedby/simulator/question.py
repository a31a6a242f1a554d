"""A request to the simulated provider, in any API."""

import re
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from servedby.dialects.base import Api, Json
from servedby.fingerprint.challenges import COUNTS
from servedby.fingerprint.numbers import LARGEST, MINIMUM_NUMBERS
from servedby.simulator.seals import sealed_tokens

LONGEST_CHALLENGE = 2000  # A challenge is looked for in this many characters at the end of a block.
SUB_AGENT_HEADERS = ("x-claude-code-agent-id", "x-openai-subagent")

_SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction")
_CONTENT_FIELDS = ("thinking_blocks", "text", "content", "parts", "output", "tool_calls")
_SCHEMA_FIELDS = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")
_RESULT_TYPES = ("tool_result", "function_call_output", "custom_tool_call_output")
_CALL_TYPES = ("tool_use", "function_call", "custom_tool_call")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_NUMBERS = re.compile("integer|number|数", re.IGNORECASE)


class Speaker(StrEnum):
    TOOLS = "tools"  # Their definitions.
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL_RESULT = "tool_result"


_ROLES = {
    "system": Speaker.SYSTEM,
    "developer": Speaker.SYSTEM,
    "assistant": Speaker.ASSISTANT,
    "model": Speaker.ASSISTANT,
    "tool": Speaker.TOOL_RESULT,
}


class PromptPiece(msgspec.Struct, frozen=True):
    """One piece of what the model reads."""

    role: Speaker
    text: str = ""
    opens_turn: bool = False
    is_call: bool = False
    is_image: bool = False
    reasoning_tokens: int = 0  # Of sealed reasoning that was sent back.
    is_marked: bool = False  # The request asks to cache everything up to its end.


class OfferedTool(msgspec.Struct, frozen=True):
    name: str
    schema: Json | None  # None for a tool that takes free text.
    namespace: str = ""


class Question(msgspec.Struct, frozen=True, kw_only=True):
    api: Api
    model: str
    key: str = ""
    stream: bool = False
    wants_usage: bool = True
    service_tier: str | None = None
    is_from_sub_agent: bool = False

    effort: str | None = None
    thinking_budget: int | None = None
    hides_thinking: bool = False
    keeps_reasoning: bool = False  # Even from before the user's latest turn.
    output_limit: int | None = None
    output_schema: Json | None = None

    tools: tuple[OfferedTool, ...] = ()  # Those that the app runs, and that the model may call now.
    forced_tool: str | None = None
    blocks: tuple[PromptPiece, ...]

    @classmethod
    def read(cls, api: Api, path: str, headers: Mapping[str, str], body: Json, key: str) -> Self:
        """Raises ValueError, TypeError or AttributeError if a field has the wrong type."""
        turns = body.get("messages") or body.get("input") or body.get("contents") or [""]
        turns = turns if isinstance(turns, list) else [turns]
        declared = [body, *(turn for turn in turns if isinstance(turn, dict))]
        tools = [tool for each in declared for tool in _tools(each.get("tools") or [])]

        in_path = re.search(r"models/(.+):\w+$", path)
        stream = bool(body.get("stream")) or "streamGenerateContent" in path
        is_unasked = stream and api is Api.CHAT and not _object(body, "stream_options").get("include_usage")
        choice = body.get("tool_choice") or _object(body, "toolConfig").get("functionCallingConfig")
        choice = choice if isinstance(choice, dict) else {"type": choice}
        forbids_tools = choice.get("type") == "none" or choice.get("mode") == "NONE"

        fields = {
            "api": api,
            "model": in_path[1] if in_path else body.get("model"),
            "key": key,
            "stream": stream,
            "wants_usage": not is_unasked,
            "service_tier": body.get("service_tier") or body.get("serviceTier"),
            "is_from_sub_agent": any(name in headers for name in SUB_AGENT_HEADERS),
            "tools": [] if forbids_tools else tools,
            "forced_tool": choice.get("name") or _object(choice, "function").get("name"),
            "blocks": _blocks(body, turns),
        }
        return msgspec.convert(fields | _reasoning_settings(body) | _output_settings(body), cls)

    def has(self, role: Speaker) -> bool:
        return any(block.role is role for block in self.blocks)

    def since(self, role: Speaker) -> tuple[PromptPiece, ...]:
        """The blocks after the last one in this role."""
        places = [index for index, block in enumerate(self.blocks) if block.role is role]
        return self.blocks[places[-1] + 1 :] if places else self.blocks

    @property
    def ends_in_tool_result(self) -> bool:
        """A system turn may follow it, and so may text within the same turn."""
        turns = [block.role for block in self.blocks if block.opens_turn and block.role is not Speaker.SYSTEM]
        return turns[-1:] == [Speaker.TOOL_RESULT]

    @property
    def challenge(self) -> tuple[Speaker, int] | None:
        """Where a list is asked for since the model last answered, and how many numbers it is to have."""
        latest = self.since(Speaker.ASSISTANT)
        if self.ends_in_tool_result:  # A system turn can also stand just before the model's calls.
            earlier = reversed(self.blocks[: -len(latest)])
            before = next((block for block in earlier if block.role is not Speaker.ASSISTANT), None)
            latest = (before, *latest) if before and before.role is Speaker.SYSTEM else latest

        for block in reversed(latest):
            if count := _count_asked_in(block):
                return block.role, count
        return None

    @property
    def is_follow_up(self) -> bool:
        """A challenge that comes with more than a probe has."""
        return (
            self.challenge is not None and sum(block.role is not Speaker.SYSTEM for block in self.blocks) > 1
        )

    @property
    def objection(self) -> str | None:
        """Why Anthropic would answer 400."""
        turns = [block.role for block in self.blocks if block.opens_turn]
        if self.api is not Api.MESSAGES:
            return None
        if turns[-2:] == [Speaker.SYSTEM, Speaker.USER] and Speaker.USER in turns[:-2]:
            return "A user message cannot follow a system message."
        if self.thinking_budget and self.output_limit and self.output_limit <= self.thinking_budget:
            return "`max_tokens` must be greater than `thinking.budget_tokens`."
        return None


def compact(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _count_asked_in(block: PromptPiece) -> int | None:
    ending = block.text[-LONGEST_CHALLENGE:]
    if block.role is not Speaker.USER and not _NUMBERS.search(ending):
        return None  # A listing with numbered lines is no challenge.

    mentioned = [int(digits) for digits in re.findall(r"(?<![0-9])[0-9]{2,4}(?![0-9])", ending)]
    counts = [number for number in mentioned if number >= MINIMUM_NUMBERS and number != LARGEST]
    if block.role is Speaker.TOOLS or LARGEST not in mentioned or not counts:
        return None
    return next((count for count in reversed(counts) if count in COUNTS), counts[0])


def _object(parent: Json, field: str) -> Json:
    found: Json = parent.get(field) or {}
    return found


def _reasoning_settings(body: Json) -> Json:
    thinking, reasoning = _object(body, "thinking"), _object(body, "reasoning")
    edits = body["context_management"] if isinstance(body.get("context_management"), dict) else {}
    return {
        "effort": body.get("reasoning_effort")
        or reasoning.get("effort")
        or _object(body, "output_config").get("effort")
        or _object(_object(body, "generationConfig"), "thinkingConfig").get("thinkingLevel")
        or ("medium" if thinking.get("type") in ("enabled", "adaptive") else None),
        "thinking_budget": thinking.get("budget_tokens"),
        "hides_thinking": thinking.get("display") == "omitted",
        "keeps_reasoning": reasoning.get("context") == "all_turns"
        or any(edit.get("keep") == "all" for edit in edits.get("edits", ())),
    }


def _output_settings(body: Json) -> Json:
    generation = _object(body, "generationConfig")
    limits = map(body.get, ("max_tokens", "max_completion_tokens", "max_output_tokens"))
    output_format = (
        _object(_object(body, "response_format"), "json_schema")
        or _object(_object(body, "text"), "format")
        or _object(_object(body, "output_config"), "format")
    )
    return {
        "output_limit": next(filter(None, limits), generation.get("maxOutputTokens")),
        "output_schema": output_format.get("schema")
        or generation.get("responseJsonSchema")
        or generation.get("responseSchema"),
    }


def _tools(definitions: list[Json], namespace: str = "") -> Iterator[OfferedTool]:
    for definition in definitions:
        kind, function = definition.get("type"), definition.get("function") or definition
        schema: Json = next(filter(None, map(function.get, _SCHEMA_FIELDS)), {})
        if kind == "namespace":
            yield from _tools(definition["tools"], definition["name"])
        elif "functionDeclarations" in definition:
            yield from _tools(definition["functionDeclarations"])
        elif kind in (None, "function", "custom") and "name" in function:
            yield OfferedTool(
                function["name"], None if kind == "custom" and not schema else schema, namespace
            )


def _blocks(body: Json, turns: list[Any]) -> list[PromptPiece]:
    system = [{"role": "system", "content": body[field]} for field in _SYSTEM_FIELDS if body.get(field)]
    tools = [{"tools": body["tools"]}] if body.get("tools") else []

    blocks: list[PromptPiece] = []
    for turn in (*tools, *system, *turns):
        first, *rest = list(_read(turn, Speaker.USER)) or [PromptPiece(Speaker.USER)]
        # Responses gives the model's one turn as several items.
        goes_on = bool(blocks) and blocks[-1].role is first.role is Speaker.ASSISTANT
        blocks += [replace(first, opens_turn=not goes_on), *rest]

    if body.get("cache_control"):
        blocks[-1] = replace(blocks[-1], is_marked=True)
    return blocks


def _read(node: Any, role: Speaker) -> Iterator[PromptPiece]:
    if isinstance(node, str):
        yield PromptPiece(role, node)
    elif isinstance(node, list):
        for item in node:
            yield from _read(item, role)
    elif isinstance(node, dict):
        blocks = list(_read_object(node, _ROLES.get(node.get("role", ""), role)))
        if blocks and node.get("cache_control"):
            blocks[-1] = replace(blocks[-1], is_marked=True)
        yield from blocks


def _read_object(node: Json, role: Speaker) -> Iterator[PromptPiece]:
    kind = node.get("type")
    seal = node.get("signature") or node.get("encrypted_content") or node.get("thoughtSignature")
    if tokens := sealed_tokens(seal or ""):
        yield PromptPiece(Speaker.ASSISTANT, reasoning_tokens=tokens)

    if kind in ("thinking", "reasoning") or node.get("thought"):
        yield PromptPiece(Speaker.ASSISTANT)
    elif tools := node.get("tools"):
        unmarked = [
            {name: value for name, value in tool.items() if name != "cache_control"} for tool in tools
        ]
        yield PromptPiece(Speaker.TOOLS, compact(unmarked), is_marked=unmarked != tools)
    elif call := (node if kind in _CALL_TYPES else node.get("function") or node.get("functionCall")):
        arguments = call.get("arguments") or call.get("input") or call.get("args") or {}
        yield PromptPiece(Speaker.ASSISTANT, f"{call.get('name')} {compact(arguments)}", is_call=True)
    elif kind in _IMAGE_TYPES or "inlineData" in node:
        yield PromptPiece(role, is_image=True)
    elif result := node.get("functionResponse"):
        yield PromptPiece(Speaker.TOOL_RESULT, "\n".join(map(compact, _object(result, "response").values())))
    else:
        role = Speaker.TOOL_RESULT if kind in _RESULT_TYPES else role
        yield from _read([node.get(field) for field in _CONTENT_FIELDS], role)
