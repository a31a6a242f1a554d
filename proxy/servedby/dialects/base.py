"""What all dialects have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import StrEnum
from types import MappingProxyType
from typing import Any
from urllib.parse import urlsplit

import msgspec

from servedby.dialects.content import Prompt
from servedby.dialects.usage import Usage

Json = dict[str, Any]

# lmfpd's word for "leave it to the provider", as a reasoning effort or a service tier.
PROVIDER_DEFAULT = "default"

MODELS_PATH = "/models"

# What decoding someone else's bytes can raise. msgspec's own errors and Unicode errors are ValueErrors.
UNREADABLE = (ValueError, RecursionError)

# What reading a document can raise, if it is JSON in a form that we don't know.
WRONG_FORM = (*UNREADABLE, TypeError, AttributeError, LookupError)


class Api(StrEnum):
    CHAT = "chat"
    RESPONSES = "responses"
    MESSAGES = "messages"
    GEMINI = "gemini"


class RequestSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that shapes a request's body, apart from its prompt."""

    api: Api
    model: str
    stream: bool = True
    reasoning_effort: str | None = None
    service_tier: str | None = None
    body: Json = msgspec.field(default_factory=dict)  # Extra fields.
    system_prompt: str | None = None
    output_limit: int | None = None  # Tokens, reasoning included.


class Finish(StrEnum):
    """Why the model stopped."""

    STOP = "stop"  # It had said all that it wanted to.
    LENGTH = "length"
    REFUSAL = "refusal"
    OTHER = "other"  # A tool call, or a reason that we don't know.


# Relays pass on the reason of the server behind them, so any of these can turn up in any dialect.
_FINISH_WORDS = {
    Finish.STOP: "stop stop_sequence end end_turn eos eos_token complete completed finished done normal",
    Finish.LENGTH: "length max_tokens max_output_tokens model_length model_context_window_exceeded",
    Finish.REFUSAL: "refusal content_filter sensitive safety recitation blocklist prohibited_content spii",
}
_FINISHES = {word: finish for finish, words in _FINISH_WORDS.items() for word in words.split()}


class Update(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What one stream event, or one whole reply, says. A default means that it says nothing of that."""

    text: str = ""  # More of the answer.
    repeated_text: str = ""  # The answer once more, whole. It matters only if no `text` came.
    other_output: int = 0  # Characters of output that are not the answer: reasoning, tool calls, refusals.
    aside: bool | None = None  # Whether the text from here on is the model's commentary, and not its answer.
    usage: Usage | None = None  # Combine with `Usage.merge`.
    usage_fields: tuple[str, ...] = ()  # Their names, as the upstream spells them.
    service_tier: str | None = None
    model: str | None = None
    system_fingerprint: str | None = None
    reply_id: str | None = None
    finish: Finish | None = None
    end: bool = False  # The reply is over: nothing follows, not even usage.
    error: str | None = None
    malformed: bool = False  # Not JSON, or not this dialect's.
    no_answer: bool = False  # A whole reply that lacks the field in which this dialect puts its answer.

    @property
    def has_output(self) -> bool:
        return bool(self.text or self.other_output)


NOTHING = Update()
MALFORMED = Update(malformed=True)
DONE = Update(end=True)


class _ListedModel(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_ListedModel]


class Dialect(ABC):
    """The defaults are OpenAI's conventions, which most APIs follow."""

    api: Api
    title: str  # For messages.
    batch_format: str  # Its name in a bank's batches.
    path: str  # Below the base URL.
    routes: Mapping[str, str]  # The endings of the paths whose replies it reads, with their metric labels.
    companions: tuple[str, ...] = ()  # Endpoints below `path` that take the same request, and store nothing.
    turns_field = "messages"  # Holds a request's conversation.
    has_blind_tests = True
    declares_reasoning = True  # A reply that took any reasoning shows that, or counts it.

    key_headers: tuple[str, ...] = ("Authorization",)
    azure_key_headers: tuple[str, ...] = ("api-key",)
    sdk_header: str | None = None  # A request with this header expects errors in this dialect.

    # The fields of `body` that a probe can do without. An upstream may reject them by name.
    optional_fields: tuple[str, ...] = ()
    # When the upstream rejects a field, it may know it by an older name.
    older_names: Mapping[str, str] = MappingProxyType({})

    def url(self, base: str, settings: RequestSettings) -> str:
        """Where to post a request, given a base URL or a whole endpoint."""
        return self._below(base, self.path)

    def models_url(self, base: str) -> str:
        return self._below(base, MODELS_PATH)

    def read_models(self, data: bytes) -> list[str]:
        """The names in a list of models. Raises one of ``UNREADABLE``."""
        return [model.id for model in msgspec.json.decode(data, type=_ModelList).data]

    def route(self, path: str) -> str | None:
        """The label of a path without its query, if this dialect reads the replies there."""
        return next((label for ending, label in self.routes.items() if path.endswith(ending)), None)

    def model_in_path(self, path: str) -> str:
        """Empty for a dialect that names the model in the body."""
        return ""

    def model_name(self, written: str) -> str:
        """A model's name as requests give it."""
        return written

    def extra_fields(self, body: Mapping[str, object]) -> Mapping[str, str]:
        """Those fields of an extra body that OpenAI spells otherwise, under OpenAI's names."""
        return {}

    def options(self, body: Json) -> Json:
        """The object in a request's body that holds its optional fields and its output limit."""
        return body

    def sends_tier(self, tier: str) -> bool:
        return True

    def headers(self, settings: RequestSettings) -> dict[str, str]:
        """The headers that this dialect needs, apart from the key."""
        return {}

    @abstractmethod
    def body(self, settings: RequestSettings, prompt: str) -> Json:
        """A request with one user message, without the settings' extra fields."""

    @abstractmethod
    def read_event(self, data: bytes) -> Update:
        """Read the data of one server-sent event."""

    @abstractmethod
    def read_reply(self, data: bytes) -> Update:
        """Read a whole JSON reply, or the body of an HTTP error."""

    @abstractmethod
    def prompt(self, request: Json) -> Prompt:
        """Read an app's request. One of the wrong form may raise one of ``WRONG_FORM``."""

    @abstractmethod
    def followed(self, request: Json, text: str, least_limit: int) -> Json | None:
        """An app's request with one more user's turn, which stores nothing and has room for an answer.

        None unless it ends in a user's turn, has only tools that the app runs, and lets the model reply in
        words. Raises like ``prompt``.
        """

    @abstractmethod
    def output(self, documents: list[Json]) -> list[Any]:
        """The parts that the model wrote, from a whole reply or all its events. Raises like ``prompt``."""

    @abstractmethod
    def error_body(self, status: int, code: str, message: str) -> bytes:
        """An error as this dialect's SDK expects it."""

    def _below(self, base: str, path: str) -> str:
        """An origin gets ``/v1``, and the query is kept."""
        parts = urlsplit(base)
        root = (parts.path.rstrip("/") or "/v1").removesuffix(self.path)
        return parts._replace(path=root + path).geturl()


def read_finish(reason: str | None) -> Finish | None:
    return _FINISHES.get(reason.lower(), Finish.OTHER) if reason else None


def raised_limits(fields: Json, least: int, *names: str) -> Json:
    """Those of the named limits on output that are lower, at ``least``."""
    return {name: least for name in names if (fields.get(name) or least) < least}


def is_chosen(setting: str | None) -> bool:
    return bool(setting) and setting != PROVIDER_DEFAULT


def not_json(data: bytes) -> Update:
    """The one event that is not JSON by design ends a stream. Relays send it in every dialect."""
    return DONE if data.startswith(b"[DONE]") else MALFORMED
