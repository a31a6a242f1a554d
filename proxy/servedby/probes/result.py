"""A probe's limits, its progress and its result."""

import math
from enum import StrEnum

import msgspec

from servedby.config.schema import Target
from servedby.dialects.shape import Shape
from servedby.dialects.usage import Usage
from servedby.fingerprint.challenges import Challenge
from servedby.fingerprint.numbers import Numbers
from servedby.replies.result import ReplyCheck

# These estimate a probe that brings no usage. They err on the high side, as numbers take many tokens.
BYTES_PER_INPUT_TOKEN = 3
CHARACTERS_PER_OUTPUT_TOKEN = 2

# This is added if the reply shows no reasoning. Models that reason take about half as much on average.
HIDDEN_REASONING_TOKENS = 4096

# This is twice the longest real answer with its reasoning, and several older models accept no more.
OUTPUT_LIMIT = 16_384


class Outcome(StrEnum):
    """The values are stored, and are metric labels."""

    ACCEPTED = "accepted"

    SHORT_LIST = "short_list"
    DRAFT = "draft"  # A list that can't be told from a draft in the model's reasoning.
    DAMAGED = "damaged"  # The host garbled or lost the answer, so it is no evidence about the model.
    REFUSAL = "refusal"
    CUT_OFF = "cut_off"
    UPSTREAM_ERROR = "upstream_error"  # An error under HTTP 200.
    MALFORMED = "malformed"
    TOO_LARGE = "too_large"

    UNAUTHORIZED = "unauthorized"
    RATE_LIMITED = "rate_limited"
    SERVER_ERROR = "server_error"
    HTTP_ERROR = "http_error"  # Any other status, redirects included.

    TIMEOUT = "timeout"
    TRANSPORT = "transport"
    NOT_SENT = "not_sent"  # An earlier probe of the round was told to wait. This one cost nothing.


class ProbeFailure(Exception):
    """Ends a probe. The detail may quote the upstream, so it is scrubbed before it is kept."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(outcome)
        self.outcome = outcome
        self.detail = detail


class ProbeResult(msgspec.Struct, frozen=True, kw_only=True):
    """Its strings are short, hold no key, and are safe in JSON and in any database."""

    challenge: Challenge
    outcome: Outcome
    started_at: float
    finished_at: float

    text: str = ""  # The answer, without reasoning. If accepted, `read_answer` gives `numbers` from it.
    numbers: Numbers = ()  # Empty unless accepted.
    recalled: tuple[bool, ...] = ()  # Which facts of a context check came back, in the text's order.
    # The list was long enough, but the model had not ended it. It may be a draft, so it can raise a doubt
    # and never confirm one.
    stopped_early: bool = False
    had_draft: bool = False  # A whole list came before the answer, in the same text.
    check: ReplyCheck = ReplyCheck()
    usage: Usage = Usage()
    input_size: int = 0  # Bytes sent.
    output_size: int = 0  # Characters received, reasoning included.
    most_output_tokens: int = 0  # If we hung up: how far the model may have gone on, at our cost.
    may_hide_reasoning: bool = False  # It matters only if no usage was reported.

    endpoint: str = ""  # The host and port alone: the rest of a URL may hold a key.
    reported_model: str | None = None
    system_fingerprint: str | None = None
    request_id: str | None = None
    shape: Shape | None = None

    status: int | None = None
    retry_after: float | None = None  # Seconds from `finished_at`.
    attempts: int = 1
    rejected_fields: tuple[str, ...] = ()  # Optional fields that the upstream refused by name.
    detail: str = ""

    @property
    def failure(self) -> str | None:
        """Why it brought no answer, in words."""
        if self.accepted:
            return None
        return f"{self.outcome}: {self.detail}" if self.detail else self.outcome.value

    @property
    def accepted(self) -> bool:
        return self.outcome is Outcome.ACCEPTED

    @property
    def billed_tokens(self) -> tuple[int, int]:
        """Input and output tokens as reported, or else the most that they are likely to have been."""
        if self.outcome is Outcome.NOT_SENT or (self.status is not None and self.status >= 300):
            return 0, 0

        input_tokens = self.usage.input_tokens or math.ceil(self.input_size / BYTES_PER_INPUT_TOKEN)
        shown = math.ceil(self.output_size / CHARACTERS_PER_OUTPUT_TOKEN)
        output_tokens = self.usage.output_tokens or shown + HIDDEN_REASONING_TOKENS * self.may_hide_reasoning
        return input_tokens, max(output_tokens, self.most_output_tokens)

    @property
    def bill(self) -> tuple[int, int, int, int]:
        """The billed input and output, and how much of the input was read from a cache or written to one."""
        return *self.billed_tokens, self.usage.cached_tokens or 0, self.usage.cache_write_tokens or 0


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    deadline: float = 300  # Seconds for a whole probe, its retry included.
    first_byte: float | None = None  # Seconds to a stream's first byte, or to the end of a JSON reply.
    grace: float = 5  # Seconds of silence after a whole answer, before we stop waiting for its usage.
    parallel: int = 1
    early_stop: bool = True

    @classmethod
    def for_target(cls, target: Target) -> "Limits":
        return cls(deadline=target.timeout, parallel=target.parallel, early_stop=target.early_stop)


class Stage(StrEnum):
    WAITING = "waiting"
    REASONING = "reasoning"
    WRITING = "writing"
    FINISHED = "finished"
    CANCELLED = "cancelled"


class Progress(msgspec.Struct, frozen=True):
    stage: Stage
    count: int = 0  # How far the answer has come, as its kind counts.
    result: ProbeResult | None = None  # When finished. When cancelled, it holds what had arrived.
