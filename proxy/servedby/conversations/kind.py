"""The kinds of request that a relay can tell apart, and so may serve differently."""

import bisect
from collections.abc import Container

from msgspec import Struct

from servedby.dialects.base import Api

# In input tokens. There are few, because each kind costs a follow-up.
SIZE_BOUNDS = (8_000, 32_000, 100_000)
_SIZES = ("under 8,000", "8,000 to 32,000", "32,000 to 100,000", "over 100,000")

# Claude Code and Codex name a sub-agent in a header.
_SUB_AGENT_HEADERS = ("x-claude-code-agent-id", "x-openai-subagent")


class RequestKind(Struct, frozen=True, order=True, omit_defaults=True, cache_hash=True):
    """It is stored. `str(kind)` gives it in words, such as "requests of under 8,000 tokens with tools"."""

    api: Api = Api.CHAT
    has_tools: bool = False
    ends_in_tool_result: bool = False
    is_sub_agent: bool = False
    size: int = 0  # How many of the `SIZE_BOUNDS` its input reaches.

    @property
    def size_in_words(self) -> str:
        return f"{_SIZES[self.size]} tokens"

    def __str__(self) -> str:
        whose = "sub-agents' requests" if self.is_sub_agent else "requests"
        if self.ends_in_tool_result:
            return f"{whose} of {self.size_in_words} that end in a tool result"
        if self.has_tools:
            return f"{whose} of {self.size_in_words} with tools that end in a user's turn"
        return f"{whose} of {self.size_in_words} without tools"


def size_of(input_tokens: int) -> int:
    return bisect.bisect(SIZE_BOUNDS, input_tokens)


def names_sub_agent(headers: Container[str]) -> bool:
    """``headers`` must ignore case."""
    return any(name in headers for name in _SUB_AGENT_HEADERS)
