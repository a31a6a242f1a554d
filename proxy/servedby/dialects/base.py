"""What the three dialects have in common."""

from enum import StrEnum
from typing import Any, Protocol

import msgspec

from servedby.dialects.usage import Usage

Json = dict[str, Any]

# lmfpd's word for "leave it to the provider", as a reasoning effort or a service tier.
PROVIDER_DEFAULT = "default"

# What decoding someone else's bytes can raise. msgspec's own errors and Unicode errors are ValueErrors.
UNREADABLE = (ValueError, RecursionError)


class Api(StrEnum):
    CHAT = "chat"
    RESPONSES = "responses"
    MESSAGES = "messages"


class RequestSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that shapes a request's body, apart from its prompt."""

    api: Api
    model: str
    stream: bool = True
    reasoning_effort: str | None = None
    service_tier: str | None = None
    body: Json = msgspec.field(default_factory=dict)  # Extra fields.
    system_prompt: str | None = None  # Only for measuring what an app's prompt does. Audits send none.


class Finish(StrEnum):
    """Why the model stopped."""

    STOP = "stop"  # It had said all that it wanted to.
    LENGTH = "length"
    REFUSAL = "refusal"
    OTHER = "other"  # A tool call, or a reason that we don't know.


class Update(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What one stream event, or one whole reply, says. A default means that it says nothing of that."""

    text: str = ""  # More of the answer.
    repeated_text: str = ""  # The answer once more, whole. It matters only if no `text` came.
    other_output: int = 0  # Characters of output that are not the answer: reasoning, tool calls, refusals.
    aside: bool | None = None  # Whether the text from here on is the model's commentary, and not its answer.
    usage: Usage | None = None  # Combine with `Usage.merge`.
    model: str | None = None
    system_fingerprint: str | None = None
    reply_id: str | None = None
    finish: Finish | None = None
    end: bool = False  # The reply is over: nothing follows, not even usage.
    error: str | None = None
    malformed: bool = False  # Not JSON, or not this dialect's.

    @property
    def has_output(self) -> bool:
        return bool(self.text or self.other_output)


NOTHING = Update()
MALFORMED = Update(malformed=True)
DONE = Update(end=True)


class Dialect(Protocol):
    api: Api
    path: str  # Below the base URL.
    key_headers: tuple[str, ...]

    def headers(self, settings: RequestSettings) -> dict[str, str]:
        """The headers that this dialect needs, apart from the key."""

    def body(self, settings: RequestSettings, prompt: str) -> Json:
        """A request with one user message, without the settings' extra fields."""

    def read_event(self, data: bytes) -> Update:
        """Read the data of one server-sent event."""

    def read_reply(self, data: bytes) -> Update:
        """Read a whole JSON reply, or the body of an HTTP error."""

    def error_body(self, status: int, code: str, message: str) -> bytes:
        """An error as this dialect's SDK expects it."""


def is_chosen(setting: str | None) -> bool:
    return bool(setting) and setting != PROVIDER_DEFAULT


def not_json(data: bytes) -> Update:
    """The one event that is not JSON by design ends a stream. Relays send it in every dialect."""
    return DONE if data.startswith(b"[DONE]") else MALFORMED
