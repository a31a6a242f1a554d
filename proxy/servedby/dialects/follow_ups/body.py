"""Turns the body of an app's request into that of a follow-up, or says why that can't be done."""

from collections.abc import Iterable
from enum import StrEnum

import msgspec
from msgspec import Raw

from servedby.dialects.base import HIGH_EFFORTS, WRONG_FORM, Dialect, Json
from servedby.dialects.decoding import decode_bounded
from servedby.dialects.follow_ups.effects import starts_work
from servedby.dialects.follow_ups.places import Place, drops_reasoning, placings
from servedby.dialects.model_names import is_agent
from servedby.dialects.prompt import Prompt, read_prompt
from servedby.dialects.server_state import Task, asked_of_server, stored_state
from servedby.dialects.settings import Settings
from servedby.dialects.tools import Tool
from servedby.dialects.turn import Role

LIST_TOKENS = 4096  # Room for a list that runs to several times its length.
OUTPUT_LIMIT = 8192  # It includes reasoning that has no budget. The bank was collected with this limit.


class Obstacle(StrEnum):
    """Why requests can't be followed up. The values are stored, and shown to users."""

    UNREADABLE = "they can't be read"
    STORED_STATE = "they depend on state that the server keeps"
    SERVER_WORK = "they make the server search or call out, and that can't be turned off"
    FALLBACKS = "they allow a fallback model"
    NO_TEXT = "they ask for no answer in text"
    PREFILL = "they end in the model's own turn"


class FollowUpBody(msgspec.Struct, frozen=True, kw_only=True):
    body: Json  # With the app's own limit on output.
    place: Place
    output_limit: int
    has_history: bool  # It carries the model's earlier turns itself.
    ends_in_tool_result: bool
    keeps_count: bool  # Its input is the original's and the text, and nothing else.

    def __repr__(self) -> str:
        return "<a follow-up's body>"


def obstacle(prompt: Prompt) -> Obstacle | None:
    """Why a request can't be followed up, going only by its settings and last turn, which is cheap."""
    fields, settings = prompt.fields, prompt.settings
    if fields is None or not settings.is_known or prompt.last_role is None:
        return Obstacle.UNREADABLE
    if asked_of_server(fields, Task.STORES):
        return Obstacle.STORED_STATE

    is_acting = asked_of_server(fields, Task.ACTS) or is_agent(str(fields.get("model")))
    if is_acting or not _can_forbid(prompt.dialect, prompt.dialect.read_tools(prompt.raw_tools)):
        return Obstacle.SERVER_WORK
    if settings.fallbacks or settings.allows_any_fallback:  # Another model would be an honest answer.
        return Obstacle.FALLBACKS
    if not settings.expects_answer or settings.wants_media:
        return Obstacle.NO_TEXT
    return Obstacle.PREFILL if prompt.last_role is Role.ASSISTANT else None


def followed(
    dialect: Dialect, body: bytes, text: str, rotation: int, *, with_apps_key: bool
) -> FollowUpBody | Obstacle:
    """The request with the text in one of its places, and with nothing that would distort a list."""
    prompt = read_prompt(dialect, body)
    if prompt is None:
        return Obstacle.UNREADABLE
    try:
        return obstacle(prompt) or _followed(prompt, _fields(dialect, body), text, rotation, with_apps_key)
    except WRONG_FORM:
        return Obstacle.UNREADABLE


def _followed(
    prompt: Prompt, fields: Json, text: str, rotation: int, has_key: bool
) -> FollowUpBody | Obstacle:
    dialect, settings = prompt.dialect, prompt.settings
    server_tools = [tool for tool in prompt.tools() if tool.is_run_by_server]
    if starts_work(fields) or not _can_forbid(dialect, server_tools):
        return Obstacle.SERVER_WORK
    # Reading a stored file or item harms nothing, but another key can't read it.
    parts = (*prompt.raw_turns, *(tool.raw for tool in server_tools))
    if not has_key and any(stored_state({"part": decode_bounded(part)}) for part in parts):
        return Obstacle.STORED_STATE

    places = placings(prompt, text)
    place = list(places)[rotation % len(places)]
    body = dialect.without_distortions(fields) | {dialect.turns_field: places[place]}

    choice = (
        "none" if server_tools else "auto" if settings.tool_choice == "required" else settings.tool_choice
    )
    if choice != settings.tool_choice:
        body = dialect.with_tool_choice(body, choice)

    # Providers write a forced form or tool into the prompt.
    is_forced = settings.output_format is not None or settings.tool_choice == "required"
    keeps_count = settings.is_whole and not is_forced and not drops_reasoning(prompt, place)
    roles = (prompt.turn(index).role for index in range(len(prompt.raw_turns)))
    return FollowUpBody(
        body=body,
        place=place,
        output_limit=_output_limit(settings),
        has_history=Role.ASSISTANT in roles,
        ends_in_tool_result=prompt.ends_in_tool_result,
        keeps_count=keeps_count,
    )


def _fields(dialect: Dialect, body: bytes) -> Json:
    """The long fields stay undecoded, so they are sent byte for byte as the app sent them."""
    long = (dialect.turns_field, *dialect.system_fields, *dialect.tool_fields)
    fields = msgspec.json.decode(body, type=dict[str, Raw])
    return {name: raw if name in long else decode_bounded(raw) for name, raw in fields.items()}


def _can_forbid(dialect: Dialect, tools: Iterable[Tool]) -> bool:
    """The server connects to an MCP server for its list of tools, even if none may be called."""
    return all(
        dialect.forbids_server_tools and not tool.type.startswith("mcp")
        for tool in tools
        if tool.is_run_by_server
    )


def _output_limit(settings: Settings) -> int:
    if settings.thinking_budget and settings.thinking_budget > 0:
        return max(settings.thinking_budget + LIST_TOKENS, OUTPUT_LIMIT)
    return 2 * OUTPUT_LIMIT if (settings.effort or "").endswith(HIGH_EFFORTS) else OUTPUT_LIMIT
