"""Says of each tool call in a reply whether it is valid, and if not, why."""

import itertools
import re
import zlib
from typing import NamedTuple

from servedby.dialects.prompt import Prompt
from servedby.dialects.reply import Reply
from servedby.dialects.tools import Tool
from servedby.dialects.turn import ToolCall
from servedby.replies.markup import has_leaked_call
from servedby.replies.result import CallOutcome
from servedby.replies.schema import LONGEST_VALUE, MOST_WORK, Skipped, first_value, fits

MOST_CALLS = 32  # In one reply. The rest count as one that was skipped.
MOST_TOOLS = 2000

# These finish reasons say that the model made a call. If the reply has none, the host could not read it.
_CALLED = ("tool_calls", "tool_use", "function_call", "malformed_function_call")
_MARKUP = re.compile("[<>{|]")


class Judged(NamedTuple):
    outcome: CallOutcome
    tool: int = 0  # A checksum of the tool, if the arguments were held to its schema.


_SKIPPED = Judged(CallOutcome.SKIPPED)


class ToolOffer:
    """The tools of a request. They are read only as far as needed, since an agent offers dozens."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._unread = itertools.islice(prompt.tools(), MOST_TOOLS)
        self._read = list(itertools.islice(self._unread, 1))
        self._by_name = {tool.name: [tool] for tool in self._read}

    @property
    def checksum(self) -> int:
        return checksum(self._read[0].name) if self._read else 0

    @property
    def may_hold_more(self) -> bool:
        """Whether the model may know tools that we don't see. Ask after a search has failed."""
        return len(self._read) >= MOST_TOOLS or not self._prompt.settings.is_whole

    def find(self, name: str, namespace: str = "") -> Tool | None:
        """The namespace only decides between tools of one name, because providers also make one up."""
        for tool in self._by_name.get(name, ()):
            if namespace in ("", tool.namespace):
                return tool

        for tool in self._unread:
            self._read.append(tool)
            self._by_name.setdefault(tool.name, []).append(tool)
            if tool.name == name and namespace in ("", tool.namespace):
                return tool
        return next(iter(self._by_name.get(name, ())), None)


def judge_calls(prompt: Prompt, reply: Reply, written: str, *, is_complete: bool) -> tuple[list[Judged], int]:
    """Return each call's outcome, and the offer's checksum. ``written`` is searched for a leaked call."""
    offer, calls = ToolOffer(prompt), reply.calls
    finished = calls if is_complete else calls[:-1]  # The last one may have been cut with the reply.

    checked = finished[:MOST_CALLS]
    sizes = itertools.accumulate(len(call.arguments) for call in checked)
    judged = [
        _judge(call, offer, MOST_WORK // len(checked)) if size <= LONGEST_VALUE else _SKIPPED
        for call, size in zip(checked, sizes, strict=True)
    ]
    if len(finished) > MOST_CALLS:
        judged.append(_SKIPPED)

    if is_complete and prompt.has_tools and prompt.settings.tool_choice != "none":
        if has_leaked_call(written, prompt, lambda name: offer.find(name) is not None):
            judged.append(Judged(CallOutcome.LEFT_IN_TEXT))
        elif reply.finish_reason in _CALLED and not calls and not reply.is_opaque:
            judged.append(Judged(CallOutcome.NOT_JSON))
    return judged, offer.checksum if judged else 0


def _judge(call: ToolCall, offer: ToolOffer, most_work: int) -> Judged:
    tool = offer.find(call.name, call.namespace)
    is_free_text = call.is_freeform or (tool is not None and tool.is_freeform)
    try:
        arguments = {} if is_free_text else _arguments_of(call)
        if tool is None:
            return _of_unknown_tool(call, offer)
        if is_free_text or not tool.schema:
            return Judged(CallOutcome.VALID)
        is_valid = fits(arguments, len(call.arguments), tool.schema, most_work)
    except ValueError:
        return Judged(CallOutcome.NOT_JSON)
    except Skipped:
        return _SKIPPED

    if not (is_valid or call.arguments.strip()):  # The tool needs arguments, and none arrived.
        return Judged(CallOutcome.NOT_JSON)
    outcome = CallOutcome.VALID if is_valid else CallOutcome.AGAINST_SCHEMA
    return Judged(outcome, checksum(tool.name, bytes(tool.schema)))


def _of_unknown_tool(call: ToolCall, offer: ToolOffer) -> Judged:
    if _MARKUP.search(call.name):  # The host has left markup in the name.
        return Judged(CallOutcome.NOT_JSON)
    return _SKIPPED if offer.may_hold_more else Judged(CallOutcome.NOT_OFFERED)


def _arguments_of(call: ToolCall) -> dict[str, object]:
    """Raises ValueError unless they are one JSON object. Hosts spell "no arguments" in several ways."""
    value, rest = first_value(call.arguments.strip() or "{}")
    if rest or not isinstance(value, dict | None):
        raise ValueError("not one object")
    return value or {}


def checksum(text: str, schema: bytes = b"") -> int:
    """It is never 0. Two bytes keep one target's tools or replies apart, and say nothing of a text."""
    return zlib.crc32(schema, zlib.crc32(text.encode(errors="replace"))) % 0xFFFF + 1
