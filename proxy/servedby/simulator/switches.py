"""The ways in which the simulated provider can be told to misbehave."""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta


class Fault(StrEnum):
    UNAUTHORIZED = "unauthorized"  # 401, quoting the key back, as some providers do.
    RATE_LIMITED = "rate_limited"  # 429 with Retry-After.
    OVERLOADED = "overloaded"  # 529.
    HTML = "html"  # A web page under HTTP 200.
    RESET = "reset"  # The connection drops before any reply.
    SILENCE = "silence"  # No reply, ever.

    REFUSAL = "refusal"
    SHORT_LIST = "short_list"
    CUT_OFF = "cut_off"  # The connection drops near the end of the answer.
    ERROR_UNDER_200 = "error_under_200"

    ENDLESS_LIST = "endless_list"
    ENDLESS_STREAM = "endless_stream"  # Words, never a list.
    ENDLESS_REASONING = "endless_reasoning"
    TRICKLE = "trickle"  # Keep-alive comments, and nothing else.


class Switches(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How requests for one model name are answered. The defaults are an honest, healthy provider."""

    # Who really answers: the next replayed text, else a model drawn by its share, else the one asked for.
    replay: tuple[str, ...] | None = None
    pool: dict[str, Annotated[float, Meta(gt=0, le=1e6)]] = msgspec.field(default_factory=dict)

    claimed_model: str | None = None  # None: the name that was asked for.
    system_fingerprint: str = "fp_simulated"
    hidden_tokens: Annotated[int, Meta(ge=0)] = 0  # Input that a relay adds.
    reasoning: str = ""  # Sent before each answer.
    reports_usage: bool = True
    pause: Annotated[float, Meta(ge=0, le=3600)] = 0  # Seconds between the events of a stream.

    fault: Fault | None = None
    fault_times: Annotated[int, Meta(ge=0)] | None = None  # None: until it is switched off.
    fault_hits_traffic: bool = False  # Otherwise it hits probes alone.
    retry_after: Annotated[int, Meta(ge=0)] = 2
