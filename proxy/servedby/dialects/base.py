"""What the three dialects have in common."""

from enum import StrEnum


class Api(StrEnum):
    CHAT = "chat"
    RESPONSES = "responses"
    MESSAGES = "messages"
