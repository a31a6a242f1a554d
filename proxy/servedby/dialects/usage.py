"""Token counts. Relays mix OpenAI's spelling with Anthropic's, so one reader takes both."""

from typing import Annotated, Any, cast

import msgspec
from msgspec import Raw
from msgspec.structs import astuple

from servedby.dialects.decoding import ABSENT, decoder_of

# Far above any context window, and low enough that counts fit a 32-bit column.
MOST_TOKENS = 500_000_000

Count = Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)] | None


class Usage(msgspec.Struct, frozen=True, gc=False):
    """None is "not reported", which is not the same as zero."""

    input_tokens: int | None = None  # Cached input included.
    output_tokens: int | None = None  # Reasoning included.
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None  # The part of the input that was read from a cache.
    cache_write_tokens: int | None = None  # The part of the input that was written to one.
    cost: float | None = None  # What the reply itself says that it cost.

    def merge(self, later: "Usage | None") -> "Usage":
        """Counts in a stream are cumulative, but some servers repeat one as zero, so the larger stands."""
        if later is None:
            return self
        return Usage(*map(_larger, astuple(self), astuple(later)))


NO_USAGE = Usage()


class _Details(msgspec.Struct):
    cached_tokens: Count = None
    cache_write_tokens: Count = None
    cache_creation_tokens: Count = None  # LiteLLM's name for the same.
    reasoning_tokens: Count = None
    thinking_tokens: Count = None


class _Reported(msgspec.Struct):
    prompt_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    completion_tokens: Count = None
    completion_tokens_details: _Details | None = None
    total_tokens: Count = None

    input_tokens: Count = None
    input_tokens_details: _Details | None = None
    cache_creation_input_tokens: Count = None
    cache_read_input_tokens: Count = None
    output_tokens: Count = None
    output_tokens_details: _Details | None = None
    iterations: "list[_Reported] | None" = None
    type: str | None = None  # Of an iteration.

    # Other hosts' own names: SGLang's, DeepSeek's, Mistral's and Together's.
    reasoning_tokens: Count = None
    prompt_cache_hit_tokens: Count = None
    num_cached_tokens: Count = None
    cached_tokens: Count = None

    # OpenRouter's and Perplexity's, DeepInfra's, and xAI's.
    cost: Raw = ABSENT
    estimated_cost: Raw = ABSENT
    cost_in_usd_ticks: Raw = ABSENT


class _Costs(msgspec.Struct):
    total_cost: float | None = None


_TICKS_IN_A_DOLLAR = 1e10
_decode_cost = decoder_of(cast(type[float | _Costs | None], float | _Costs | None), None)
_NO_DETAILS = _Details()
_decode = msgspec.json.Decoder(_Reported, strict=False).decode


def read_usage(field: Raw) -> Usage | None:
    """Read a ``usage`` field. None if there is none, or if its counts can't be true."""
    if len(field) <= len(b"null"):
        return None
    try:
        reported = _decode(field)
    except (ValueError, RecursionError):
        return None

    usage = _usage(reported)
    for iteration in reported.iterations or ():
        if iteration.type == "compaction":  # Anthropic bills these, but leaves them out of the totals.
            usage = Usage(*map(_sum, astuple(usage), astuple(_usage(iteration))))
    return usage if max(usage.input_tokens or 0, usage.output_tokens or 0) <= MOST_TOKENS else None


def _usage(reported: _Reported) -> Usage:
    of_input = reported.prompt_tokens_details or reported.input_tokens_details or _NO_DETAILS
    cache_writes = _larger(
        reported.cache_creation_input_tokens, of_input.cache_write_tokens, of_input.cache_creation_tokens
    )
    cached = _larger(
        of_input.cached_tokens,
        reported.cache_read_input_tokens,
        reported.prompt_cache_hit_tokens,
        reported.num_cached_tokens,
        reported.cached_tokens,
    )
    # Only Messages counts cached input apart from the rest.
    apart = (reported.cache_creation_input_tokens or 0) + (reported.cache_read_input_tokens or 0)
    uncached = reported.input_tokens
    read = _larger(reported.prompt_tokens, None if uncached is None else uncached + apart)

    details = reported.completion_tokens_details or reported.output_tokens_details or _NO_DETAILS
    reasoning = _larger(details.reasoning_tokens, details.thinking_tokens, reported.reasoning_tokens)
    written = _larger(reported.completion_tokens, reported.output_tokens)

    rest = (reported.total_tokens or 0) - read - (written or 0) if read else 0
    # A relay that translates Messages may leave the cache out of the input, and out of the total or not.
    left_out = cached if cached and read is not None and cached > read else 0
    if read and rest > 0 and rest in (apart, left_out):
        read, left_out = read + rest, 0
    elif rest > 0:  # Gemini counts thinking only in the total, and xAI beside the completion.
        written, reasoning = _sum(written, rest), reasoning or rest
    elif reasoning and reasoning > (written or 0):
        if read and written and reported.total_tokens == read + written:
            reasoning = written  # The total shows that it was not billed beside the completion.
        else:
            written = _sum(written, reasoning)
    read = None if read is None else read + left_out
    return Usage(read, written, reasoning, cached, cache_writes, _cost(reported))


def _cost(reported: _Reported) -> float | None:
    stated = reported.cost or reported.estimated_cost
    if not (stated or reported.cost_in_usd_ticks):
        return None

    cost = _decode_cost(stated or reported.cost_in_usd_ticks)
    if isinstance(cost, _Costs):
        cost = cost.total_cost
    if cost is not None and not stated:
        cost /= _TICKS_IN_A_DOLLAR
    return cost if cost is not None and 0 <= cost <= MOST_TOKENS else None


def _larger(*counts: Any) -> Any:
    largest = None
    for count in counts:  # A generator would cost each forwarded reply several times as much.
        if count is not None and (largest is None or count > largest):
            largest = count
    return largest


def _sum(first: int | None, second: int | None) -> int | None:
    return second if first is None else first + (second or 0)
