"""The tools that a request offers. Their schemas stay undecoded until someone needs one."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Raw

from servedby.dialects.decoding import ABSENT, decoder_of, is_set

_DEFINED_BY_APP = (None, "function", "custom")

# The provider defines these tools, and the app runs them. Anthropic adds a date to each type.
_RUN_BY_APP = ("bash_2", "text_editor_2", "computer", "memory_2", "local_shell", "apply_patch")


class Tool(msgspec.Struct, frozen=True):
    name: str
    raw: Raw  # Its whole definition.
    schema: Raw = ABSENT  # Of its arguments.
    namespace: str = ""
    type: str = "function"
    is_freeform: bool = False  # It takes any text.
    is_builtin: bool = False  # The provider defines it, so the request does not show its prompt.
    is_run_by_server: bool = False


class _Environment(msgspec.Struct, gc=False):
    type: str | None = None


class _Definition(msgspec.Struct, gc=False):
    type: str | None = None
    name: str | None = None
    parameters: Raw = ABSENT
    input_schema: Raw = ABSENT
    execution: str | None = None
    environment: _Environment | str | None = None
    tools: Raw = ABSENT  # Of a namespace.
    # Chat Completions puts the definition one level down.
    function: "_Definition | None" = None
    custom: "_Definition | None" = None


class _Holder(msgspec.Struct, gc=False):
    tools: Raw = ABSENT


_decode_holder = decoder_of(_Holder, _Holder())
_decode = decoder_of(_Definition, _Definition(type="unreadable"))
decode_list = decoder_of(list[Raw], [])


def tools_field_of(turn: Raw) -> Raw:
    """The tools that a turn of OpenAI's declares, or that a search has found."""
    return _decode_holder(turn).tools


def read_tools(definitions: Iterable[Raw], namespace: str | None = None) -> Iterator[Tool]:
    """Read tools in OpenAI's or Anthropic's spelling."""
    for raw in definitions:
        given = _decode(raw)
        if given.type == "namespace" and namespace is None:
            yield from read_tools(decode_list(given.tools), given.name or "")
            continue

        inner = given.function or given.custom or given
        schema = inner.parameters or inner.input_schema
        yield Tool(
            name=inner.name or given.type or "",
            raw=raw,
            schema=schema if is_set(schema) else ABSENT,
            namespace=namespace or "",
            type=given.type or "function",
            is_freeform=given.type == "custom" and not schema,
            is_builtin=given.type not in _DEFINED_BY_APP,
            is_run_by_server=not _is_run_by_app(given),
        )


def _is_run_by_app(tool: _Definition) -> bool:
    return (
        tool.type in _DEFINED_BY_APP
        or (tool.type or "").startswith(_RUN_BY_APP)
        or tool.execution == "client"
        or (tool.type == "shell" and tool.environment in (None, _Environment("local")))
    )
