"""The dialects, by name and by path."""

from collections.abc import Container

from servedby.dialects.base import Api, Dialect
from servedby.dialects.chat import Chat
from servedby.dialects.gemini import Gemini
from servedby.dialects.messages import Messages
from servedby.dialects.responses import Responses

DIALECTS: dict[Api, Dialect] = {
    dialect.api: dialect
    for dialect in (
        Chat(),
        Responses(),
        Messages(),
        Gemini(),
    )
}


def route_of(path: str) -> tuple[Dialect, str] | None:
    """The dialect that reads the replies at a path without its query, and that path's metric label."""
    for dialect in DIALECTS.values():
        if route := dialect.route(path):
            return dialect, route
    return None


def dialect_of_path(path: str) -> Dialect | None:
    """The dialect whose own endpoint this path is."""
    found = route_of(path)
    return found[0] if found and found[1] == found[0].api else None


def dialect_of_caller(path: str, headers: Container[str]) -> Dialect:
    """The dialect in which the sender of any request expects an error."""
    by_header = (each for each in DIALECTS.values() if each.sdk_header and each.sdk_header in headers)
    return next(by_header, None) or dialect_of_path(path) or DIALECTS[Api.CHAT]
