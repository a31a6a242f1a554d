"""The dialects, by name and by path."""

from servedby.dialects.base import Api, Dialect
from servedby.dialects.chat import Chat
from servedby.dialects.messages import Messages
from servedby.dialects.responses import Responses

DIALECTS: dict[Api, Dialect] = {Api.CHAT: Chat(), Api.RESPONSES: Responses(), Api.MESSAGES: Messages()}


def dialect_of_path(path: str) -> Dialect | None:
    """The dialect whose endpoint this path, without its query, ends in."""
    return next((dialect for dialect in DIALECTS.values() if path.endswith(dialect.path)), None)
