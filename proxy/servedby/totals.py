"""The sums that the ledger hands to the database. They hold counts alone, and no text."""

import operator
from collections.abc import Iterable
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple


class Totals(Struct, frozen=True):
    """Of the requests for one model at one upstream. Each field is a column, and so needs a migration."""

    requests: int = 0  # Those that the upstream accepted.

    # As the replies reported them.
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # A part of the input.
    cache_write_tokens: int = 0  # Another part of the input.
    reasoning_tokens: int = 0  # A part of the output.

    # What replies said that they cost, and the tokens of those replies.
    stated_cost: float = 0.0
    stated_tokens: int = 0

    # Replies without usage, and how many of them have an estimate.
    unreported: int = 0
    estimates: int = 0
    estimated_input_tokens: int = 0
    estimated_output_tokens: int = 0

    # Requests that the app cancelled or got wrong are in neither of the first two.
    succeeded: int = 0
    failed: int = 0
    checked_replies: int = 0
    unusable_replies: int = 0
    valid_tool_calls: int = 0
    invalid_tool_calls: int = 0

    first_tokens: int = 0
    first_token_seconds: float = 0.0
    timed_tokens: int = 0
    timed_seconds: float = 0.0

    @classmethod
    def sum(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*map(operator.sub, astuple(self), astuple(other)))
