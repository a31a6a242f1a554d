"""Reads an app's request into turns, tools and settings.

An agent sends its whole conversation with every request, and nearly all of it is old. So the body is only
cut into pieces, in one pass that builds no text, and a piece is decoded when it is asked for.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import asdict, replace

from servedby.dialects import server_state
from servedby.dialects.base import UNREADABLE, WRONG_FORM, Dialect, Json
from servedby.dialects.decoding import ABSENT, decode_bounded, is_set
from servedby.dialects.settings import COMMON_FIELDS, Settings
from servedby.dialects.tools import Tool
from servedby.dialects.turn import Role, Turn

_UNKNOWN_SETTINGS = Settings(is_whole=False, is_known=False)


class Prompt:
    """An app's request. No method raises: a part that can't be read is marked as opaque."""

    def __init__(self, dialect: Dialect, raw_turns: list[Raw], fields: dict[str, Raw]) -> None:
        self.api = dialect.api
        # These are views of the body, which can be hashed or compared without being copied.
        self.raw_turns = raw_turns
        self.raw_system = _take(fields, dialect.system_fields)
        self.raw_tools = _take(fields, dialect.tool_fields)

        self.dialect = dialect
        self._raw_fields = fields
        self._turns: dict[int, Turn] = {}

    def turn(self, index: int) -> Turn:
        index = range(len(self.raw_turns))[index]
        if index not in self._turns:
            self._turns[index] = _read_turn(self.dialect.read_turn, self.raw_turns[index], Role.USER)
        return self._turns[index]

    @functools.cached_property
    def system(self) -> Turn:
        """The system prompt that stands outside the turns. It is empty if there is none."""
        if not self.raw_system:
            return Turn(Role.SYSTEM)
        return _read_turn(self.dialect.read_system, self.raw_system, Role.SYSTEM)

    @property
    def last_role(self) -> Role | None:
        """Who spoke last, not counting the system turns that some agents put at the end."""
        roles = (self.turn(index).role for index in reversed(range(len(self.raw_turns))))
        return next((role for role in roles if role is not Role.SYSTEM), None)

    @property
    def ends_in_tool_result(self) -> bool:
        return self.last_role is Role.TOOL

    def tools(self) -> Iterator[Tool]:
        """Those at the top of the request, and then those that its turns declare or a search has found."""
        yield from self.dialect.read_tools(self.raw_tools)
        for raw in self.raw_turns:
            yield from self.dialect.tools_in_turn(raw)

    @functools.cached_property
    def has_tools(self) -> bool:
        return next(self.tools(), None) is not None

    @functools.cached_property
    def fields(self) -> Json | None:
        """The fields at the top that bear on the settings. None if one can't be read."""
        try:
            return {name: decode_bounded(raw) for name, raw in self._raw_fields.items() if raw}
        except UNREADABLE:
            return None

    @functools.cached_property
    def settings(self) -> Settings:
        if self.fields is None:
            return _UNKNOWN_SETTINGS
        try:
            settings = self.dialect.read_settings(self.fields)
        except WRONG_FORM:
            return _UNKNOWN_SETTINGS

        is_whole = settings.choices == 1 and not server_state.changes_input(self.fields)
        return replace(
            settings,
            is_whole=settings.is_whole and is_whole,
            expects_answer=settings.expects_answer and settings.output_limit != 0,
        )

    def __repr__(self) -> str:
        return "<an app's prompt>"


def read_prompt(dialect: Dialect, body: bytes) -> Prompt | None:
    """None if the body is no request of this dialect."""
    try:
        fields = asdict(_splitter(dialect)(body))
    except UNREADABLE:
        return None

    turns = fields.pop(dialect.turns_field)
    if not isinstance(turns, list):  # Responses takes a bare text, and Gemini a single turn.
        turns = [] if turns is None else [Raw(msgspec.json.encode(turns))]
    return Prompt(dialect, turns, fields)


@functools.cache
def _splitter(dialect: Dialect) -> Callable[[bytes], Any]:
    names = (*dialect.system_fields, *dialect.tool_fields, *dialect.setting_fields, *COMMON_FIELDS)
    fields: list[tuple[str, Any, Any]] = [(name, Raw, ABSENT) for name in {*names, *server_state.FIELDS}]
    fields.append((dialect.turns_field, dialect.turns_type | None, None))
    return msgspec.json.Decoder(msgspec.defstruct("Body", fields)).decode


def _take(fields: dict[str, Raw], names: tuple[str, ...]) -> Raw:
    return next(filter(is_set, [fields.pop(name) for name in names]), ABSENT)


def _read_turn(read: Callable[[Any], Turn], raw: Raw, role: Role) -> Turn:
    try:
        return read(decode_bounded(raw))
    except WRONG_FORM:
        return Turn(role, other_parts=[raw])
