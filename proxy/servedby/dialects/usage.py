"""Token counts. Relays mix OpenAI's spelling with Anthropic's, so one reader takes both."""

from typing import Annotated

import msgspec
from msgspec.structs import astuple

# Far above any context window, and low enough that counts fit a 32-bit column.
MOST_TOKENS = 500_000_000

Count = Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)] | None


class Usage(msgspec.Struct, frozen=True, gc=False):
    """None is "not reported", which is not the same as zero."""

    input_tokens: int | None = None  # Cached input included.
    output_tokens: int | None = None  # Reasoning included.
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None  # The part of the input that was read from a cache.

    def merge(self, later: "Usage | None") -> "Usage":
        """Counts in a stream are cumulative, but some servers repeat one as zero, so the larger stands."""
        if later is None:
            return self
        return Usage(
            _larger(self.input_tokens, later.input_tokens),
            _larger(self.output_tokens, later.output_tokens),
            _larger(self.reasoning_tokens, later.reasoning_tokens),
            _larger(self.cached_tokens, later.cached_tokens),
        )


class _Details(msgspec.Struct):
    cached_tokens: Count = None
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


_NO_DETAILS = _Details()
_decode = msgspec.json.Decoder(_Reported, strict=False).decode


def read_usage(field: msgspec.Raw) -> Usage | None:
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
    return usage if max([0, *filter(None, astuple(usage))]) <= MOST_TOKENS else None


def _usage(reported: _Reported) -> Usage:
    cached = _larger(
        (reported.prompt_tokens_details or reported.input_tokens_details or _NO_DETAILS).cached_tokens,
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
    elif reasoning and reasoning > (written or 0):  # Then it can't be a part of the completion.
        written = _sum(written, reasoning)
    return Usage(None if read is None else read + left_out, written, reasoning, cached)


def _larger(*counts: int | None) -> int | None:
    largest = None
    for count in counts:  # A generator would cost each forwarded reply several times as much.
        if count is not None and (largest is None or count > largest):
            largest = count
    return largest


def _sum(first: int | None, second: int | None) -> int | None:
    return second if first is None else first + (second or 0)
