"""What all dialects have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw

if TYPE_CHECKING:  # These modules import this one.
    from servedby.dialects.reply import Reply
    from servedby.dialects.settings import Settings
    from servedby.dialects.tools import Tool
    from servedby.dialects.turn import Turn

Json = dict[str, Any]

# lmfpd's word for "leave it to the provider", as a reasoning effort or a service tier.
PROVIDER_DEFAULT = "default"

HIGH_EFFORTS = ("high", "xhigh", "max")

# The fields that change how a model samples, and so its fingerprint, and those that force an answer's form.
SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
FORM_FIELDS = ("n", "stop", "stop_sequences", "response_format")
# A follow-up leaves these out, and the names that single servers have for the same things.
DISTORTING_FIELDS = (
    *(*SAMPLING_FIELDS, "top_a", "typical_p", "random_seed", "repeat_penalty"),
    *(*FORM_FIELDS, "stop_token_ids", "output_format", "grammar", "json_schema", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "prediction"),
    *("dry_multiplier", "xtc_probability", "mirostat", "dynatemp_range"),
)
_PASSED_ON = ("extra_body", "options")  # Gateways hand the fields in these to the server behind them.

MODELS_PATH = "/models"
AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")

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


class _ListedModel(msgspec.Struct):
    id: Any = None


class _ModelList(msgspec.Struct):
    data: list[_ListedModel | None]


class Dialect(ABC):
    """The defaults are OpenAI's conventions, which most APIs follow."""

    api: Api
    title: str  # For messages.
    batch_format: str  # Its name in a bank's batches.
    path: str  # Below the base URL.
    routes: Mapping[str, str]  # The endings of the paths whose replies it reads, with their metric labels.
    companions: tuple[str, ...] = ()  # Endpoints below `path` that take the same request, and store nothing.
    turns_field = "messages"  # Holds a request's conversation.
    turns_type: Any = list[Raw]
    # The other fields of a request that it reads. Where there are two for one thing, either may be used.
    system_fields: tuple[str, ...] = ()
    tool_fields: tuple[str, ...] = ("tools",)
    setting_fields: tuple[str, ...]
    has_blind_tests = True
    declares_reasoning = True  # A reply that took any reasoning shows that, or counts it.

    key_headers: tuple[str, ...] = ("Authorization",)
    azure_key_headers: tuple[str, ...] = ("api-key",)
    azure_root = "/openai"  # Where an Azure resource has this API.
    sdk_header: str | None = None  # A request with this header expects errors in this dialect.

    # The fields of `body` that a probe can do without. An upstream may reject them by name.
    optional_fields: tuple[str, ...] = ()
    limit_fields: tuple[str, ...]  # The names of the limit on output.

    # What a follow-up must know of the API.
    text_type = "text"  # Of a block of text in a request.
    system_role: str | None = None  # Set if any model takes a system turn in the middle of a conversation.
    forbids_server_tools = False  # A tool choice of none stops them too, and leaves the prompt as it is.

    def url(self, base: str, settings: RequestSettings) -> str:
        """Where to post a request, given a base URL or a whole endpoint."""
        return self._below(base, self.path)

    def models_url(self, base: str) -> str:
        return self._below(base, MODELS_PATH)

    def read_models(self, data: bytes) -> list[str]:
        """The names in a list of models. Raises one of ``UNREADABLE``."""
        listed = msgspec.json.decode(data, type=_ModelList | list[_ListedModel | None])
        models = listed if isinstance(listed, list) else listed.data  # Together's list is a bare array.
        return [model.id for model in models if model and isinstance(model.id, str)]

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

    def with_options(self, body: Json, options: Json) -> Json:
        return body | options

    def limit_fields_for(self, model: str) -> tuple[str, ...]:
        """The names of the limit on output, in the order in which to try them."""
        return self.limit_fields

    def limit_fields_in(self, body: Json, model: str) -> tuple[str, ...]:
        """The names under which a request limits its output, or else the name that suits the model."""
        options = self.options(body)
        used = tuple(name for name in self.limit_fields if options.get(name) is not None)
        return used or self.limit_fields_for(model)[:1]

    def sends_tier(self, tier: str) -> bool:
        return True

    def headers(self, settings: RequestSettings) -> dict[str, str]:
        """The headers that this dialect needs, apart from the key."""
        return {}

    @abstractmethod
    def body(self, settings: RequestSettings, prompt: str) -> Json:
        """A request with one user message, without the settings' extra fields."""

    @abstractmethod
    def read_event(self, data: bytes, reply: "Reply") -> None:
        """Add the data of one server-sent event to a reply. Raises one of ``UNREADABLE``."""

    @abstractmethod
    def read_whole(self, data: bytes, reply: "Reply") -> None:
        """Read a whole JSON reply, or the body of an HTTP error. Raises one of ``UNREADABLE``."""

    @abstractmethod
    def read_turn(self, turn: Any) -> "Turn":
        """Read one decoded turn of an app's request. Raises one of ``WRONG_FORM``."""

    def read_system(self, system: Any) -> "Turn":
        return self.read_turn({"role": "system", "content": system})

    @abstractmethod
    def read_settings(self, fields: Json) -> "Settings":
        """Raises one of ``WRONG_FORM``."""

    @abstractmethod
    def read_tools(self, field: Raw) -> Iterable["Tool"]:
        """Read the list of tools at the top of a request. It never raises."""

    def tools_in_turn(self, turn: Raw) -> Iterable["Tool"]:
        """The tools that one turn declares. It never raises."""
        return ()

    def new_turn(self, text: str, role: str = "user") -> Json:
        return {"role": role, "content": text}

    def with_text(self, turn: Json, text: str) -> Json:
        """A turn with more text at its end."""
        return turn | {"content": self._extended(turn.get("content"), text)}

    def with_text_in_result(self, turn: Json, text: str) -> Json | None:
        """A turn with more text at the end of its last tool result. None if that can't hold text."""
        return self.with_text(turn, text)

    def with_tool_choice(self, body: Json, choice: str) -> Json:
        """``choice`` is auto or none."""
        return body | {"tool_choice": choice}

    def without_distortions(self, body: Json) -> Json:
        """An app's request that stores nothing, and leaves sampling and the answer's form alone."""
        nested = {name: body[name] for name in _PASSED_ON if isinstance(body.get(name), dict)}
        inner = {name: without(fields, *DISTORTING_FIELDS) for name, fields in nested.items()}
        return without(body, *DISTORTING_FIELDS) | inner

    @abstractmethod
    def error_body(self, status: int, code: str, message: str) -> bytes:
        """An error as this dialect's SDK expects it."""

    def _extended(self, content: Any, text: str) -> Any:
        """Add text to a turn's content. In a list it gets a new block, which comes after any cache mark."""
        if isinstance(content, list):
            return [*content, {"type": self.text_type, "text": text}]
        return (content or "") + text

    def _below(self, base: str, path: str) -> str:
        """An origin gets the path of its API, and the query is kept."""
        parts = urlsplit(base)
        root = parts.path.rstrip("/")
        is_dated = root == "/openai" and "api-version=20" in parts.query  # Azure's /v1 refuses such versions.
        if (parts.hostname or "").endswith(AZURE_HOSTS) and root in ("", self.azure_root) and not is_dated:
            root = f"{self.azure_root}/v1"
        return parts._replace(path=(root or "/v1").removesuffix(self.path) + path).geturl()


def read_finish(reason: str) -> Finish:
    return _FINISHES.get(reason.lower(), Finish.OTHER)


def without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def is_chosen(setting: str | None) -> bool:
    return bool(setting) and setting != PROVIDER_DEFAULT
