"""Token counts, in any dialect's spelling."""

from typing import Annotated

import msgspec

# Far above any context window, and low enough that counts fit a 32-bit column.
MOST_TOKENS = 500_000_000

_Count = Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)] | None


class Usage(msgspec.Struct, frozen=True, gc=False):
    """None is "not reported", which is not the same as zero."""

    input_tokens: int | None = None  # Cached input included.
    output_tokens: int | None = None
    reasoning_tokens: int | None = None

    def merge(self, later: "Usage | None") -> "Usage":
        """Counts in a stream are cumulative, but some servers repeat one as zero, so the larger stands."""
        if later is None:
            return self
        return Usage(
            _larger(self.input_tokens, later.input_tokens),
            _larger(self.output_tokens, later.output_tokens),
            _larger(self.reasoning_tokens, later.reasoning_tokens),
        )


class _OutputDetails(msgspec.Struct):
    reasoning_tokens: _Count = None
    thinking_tokens: _Count = None


class _Reported(msgspec.Struct):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    completion_tokens_details: _OutputDetails | None = None

    input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    cache_read_input_tokens: _Count = None
    output_tokens: _Count = None
    output_tokens_details: _OutputDetails | None = None


_decode = msgspec.json.Decoder(_Reported, strict=False).decode


def read_usage(field: msgspec.Raw) -> Usage | None:
    """Read a ``usage`` field. None if there is none, or if its counts can't be true."""
    if len(field) <= len(b"null"):
        return None
    try:
        reported = _decode(field)
    except (ValueError, RecursionError):
        return None

    # Only Messages counts cached input apart from the rest.
    uncached = reported.input_tokens
    cached = (reported.cache_creation_input_tokens or 0) + (reported.cache_read_input_tokens or 0)
    details = reported.completion_tokens_details or reported.output_tokens_details or _OutputDetails()

    return Usage(
        _larger(reported.prompt_tokens, None if uncached is None else uncached + cached),
        _larger(reported.completion_tokens, reported.output_tokens),
        _larger(details.reasoning_tokens, details.thinking_tokens),
    )


def _larger(first: int | None, second: int | None) -> int | None:
    if first is None or second is None:
        return second if first is None else first
    return max(first, second)
