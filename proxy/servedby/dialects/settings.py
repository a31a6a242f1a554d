"""What an app's request asks of the provider, apart from its turns and tools."""

from typing import Annotated, Any, Literal

import msgspec

from servedby.dialects.base import Json
from servedby.dialects.decoding import dig
from servedby.dialects.turn import cache_seconds

MOST_FALLBACKS = 10

ToolChoice = Literal["auto", "none", "required"]
Limit = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]  # Any such number can be used as a float.

# The fields that `common_settings` reads. Gateways take them in any dialect.
COMMON_FIELDS = (
    *("model", "provider", "service_tier", "models", "fallbacks", "tool_choice", "function_call"),
    *("stop", "stop_sequences"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "background"),
)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    is_known: bool = True  # False if they are of a form that we can't read.
    output_limit: Limit | None = None
    effort: str | None = None  # A level of reasoning.
    thinking_budget: Limit | None = None  # In tokens.
    tier: str | None = None
    provider: Any = None  # The hosts that it asks a router for.

    fallbacks: tuple[str, ...] = ()  # Other models that may answer.
    allows_any_fallback: bool = False  # The provider chooses them.

    tool_choice: ToolChoice = "auto"
    output_format: Any = None  # The form of JSON that the answer must have, as the request gives it.
    output_schema: Json | None = None
    is_strict: bool = False  # The provider promises that the answer fits the schema.
    has_stop: bool = False  # Some text ends the answer.
    choices: int = 1  # How many answers it asks for. A stream then mixes their chunks.

    cache_seconds: int | None = None  # How long the request as a whole asks to be cached.
    cache_key: str | None = None  # Requests with different keys need not share a cache.
    caches_only_marks: bool = False  # Automatic caching is turned off.

    is_whole: bool = True  # The model reads what the request holds, once, and nothing else.
    keeps_reasoning: bool = False  # Earlier reasoning stays in the input after a user's turn.
    expects_answer: bool = True
    wants_media: bool = False  # It asks for audio or an image.


def common_settings(fields: Json, **own: Any) -> Settings:
    """The settings that every dialect spells alike, with a dialect's own. Raises one of ``WRONG_FORM``."""
    caching = fields.get("prompt_cache_options") or {}
    mark = fields.get("cache_control") or caching
    ttl = dig(mark, "ttl") or fields.get("prompt_cache_retention")

    choice = fields.get("tool_choice") or fields.get("function_call") or "auto"
    mode = choice if isinstance(choice, str) else choice.get("mode") or choice.get("type")

    common = {
        "tier": fields.get("service_tier"),
        "provider": fields.get("provider"),
        "fallbacks": _fallbacks(fields),
        "allows_any_fallback": isinstance(fields.get("fallbacks"), str),
        "tool_choice": mode if mode in ("auto", "none") else "required",
        "has_stop": bool(fields.get("stop") or fields.get("stop_sequences")),
        "cache_seconds": cache_seconds(ttl) if mark or ttl else None,
        "cache_key": fields.get("prompt_cache_key"),
        "caches_only_marks": caching.get("mode") == "explicit",
        "expects_answer": not (caching.get("prewarm") or fields.get("background")),
    }
    return msgspec.convert(common | own, Settings, strict=False)


def output_form(given: Json | None) -> Json:
    """The settings for an output format of OpenAI's, which Chat Completions puts one level down."""
    if not given or given.get("type") in (None, "text"):
        return {}
    inner = given.get("json_schema") or given
    schema = inner.get("schema")
    return {
        "output_format": given,
        "output_schema": schema if isinstance(schema, dict) else None,
        "is_strict": bool(inner.get("strict")),
    }


def _fallbacks(fields: Json) -> list[str]:
    """OpenRouter's `models` and others' `fallbacks` hold names, or objects with a name."""
    lists = (fields.get("models"), fields.get("fallbacks"))
    names = (dig(each, "model") or each for given in lists if isinstance(given, list) for each in given)
    return [name for name in names if isinstance(name, str)][:MOST_FALLBACKS]
