"""The parts of an app's request that must not be sent a second time, known by their names.

Every gateway has its own spelling, and takes it in a header, in the query or in the body.
"""

import re
from collections.abc import Iterable
from typing import Any

from servedby.dialects.base import Json

# These call someone, bill someone else, or are good for one request only.
_HAS_EFFECT = re.compile(
    r"webhook|callback|notif(y|ication).?ur[il]|post.?url|idempotency|resumption|credit.?token"
    r"|^billing$|billing.?(policy|account|id)|bill.?to|(customer|end.?user).?id|user.?profile|on.?behalf",
    re.IGNORECASE,
)

# A server may keep the chat under one of these, and would add our turn to it.
_NAMES_CHAT = re.compile(
    r"(conversation|thread|session|chat|memory|parent.?message).?(id|uuid|key)?$", re.IGNORECASE
)

# Coding agents name their session in these, so that a relay keeps it on one account and its cache.
_ROUTES = re.compile(r"x-(claude-code|codex|opencode)-.*|session[-_]id|x-session-affinity", re.IGNORECASE)
_ROUTING_FIELDS = ("prompt_cache_key", "client_metadata")

# Fields by which gateways search, or hand the request to an agent. Leaving one out may not turn it off.
_STARTS_WORK = re.compile(r"mcp|plugin|search|agent|assistant", re.IGNORECASE)


class Effects:
    """Sorts the headers, parameters and fields of one request."""

    def __init__(self, headers: Iterable[tuple[str, str]], fields: Json) -> None:
        routes = [value for name, value in headers if _ROUTES.fullmatch(name)]
        # Codex adds the number of a window to its thread's id.
        self._routes = [fields.get("prompt_cache_key"), *routes, *(each.partition(":")[0] for each in routes)]
        self.has_dropped_chat = False

    def allows_header(self, name: str, value: str) -> bool:
        if name.lower() == "cookie":
            return all(self.allows(*each.strip().partition("=")[::2]) for each in value.split(";"))
        return bool(_ROUTES.fullmatch(name)) or self.allows(name, value)

    def repeats_session(self, value: Any) -> bool:
        return value in self._routes

    def allows(self, name: str, value: Any) -> bool:
        """An id of a chat stays only if it repeats one that an agent routes by."""
        if _HAS_EFFECT.search(name):
            return False
        names_chat = bool(value and _NAMES_CHAT.search(name)) and not self.repeats_session(value)
        self.has_dropped_chat |= names_chat
        return not names_chat

    def harmless(self, fields: Json) -> Json:
        """The fields without those that have an effect, however deep they stand."""
        return {
            name: self.harmless(value) if isinstance(value, dict) and name not in _ROUTING_FIELDS else value
            for name, value in fields.items()
            if self.allows(name, value)
        }


def starts_work(fields: Json) -> bool:
    return any(_STARTS_WORK.search(name) for name, value in fields.items() if value not in (None, False, []))
