"""The ways in which the simulated provider can be told to misbehave."""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

_Weight = Annotated[float, Meta(gt=0, le=1e6)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Factor = Annotated[float, Meta(ge=0, le=1000)]
_Tokens = Annotated[int, Meta(gt=0)]


class Requests(StrEnum):
    """The ways in which a relay can tell apps' traffic from probes."""

    ALL = "all"
    WITH_TOOLS = "with_tools"
    WITH_SYSTEM_PROMPT = "with_system_prompt"
    LONG = "long"  # From `long_from` characters.
    OTHER_KEYS = "other_keys"  # Any key but `honest_key`.
    WITHOUT_CHALLENGE = "without_challenge"  # It knows the challenge's wording, wherever that stands.


class Host(StrEnum):
    """Each gives replies a shape of its own."""

    VENDOR = "vendor"
    CLOUD = "cloud"  # Other ids.
    RELAY = "relay"  # Other ids, and a usage field of its own.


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

    # Other requests get an honest, healthy provider.
    applies_to: Requests = Requests.ALL
    long_from: Annotated[int, Meta(ge=0)] = 2000
    honest_key: str = ""

    # Who really answers: the next replayed text, else a model drawn by its share, else the one asked for.
    replay: tuple[str, ...] | None = None
    pool: dict[str, _Weight] = msgspec.field(default_factory=dict)
    reply: str = ""  # To anything but a probe. Empty: a greeting.

    claimed_model: str | None = None  # None: the name that was asked for.
    system_fingerprint: str = "fp_simulated"
    service_tier: str | None = None  # None: the tier that was asked for.
    hosts: Annotated[dict[Host, _Weight], Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: {Host.VENDOR: 1}
    )

    reports_usage: bool = True
    hidden_tokens: Annotated[int, Meta(ge=0)] = 0  # Input that a relay adds.
    input_factor: _Factor = 1  # Padding of the reported counts.
    output_factor: _Factor = 1

    input_cap: _Tokens | None = None  # The model reads, and the reply reports, only the last so many tokens.
    dropped_context: tuple[_Share, _Share] | None = None  # From where to where. It is billed all the same.
    recall: _Share = 1  # The chance that the model finds a fact that it was given.

    reasoning: str = ""  # Sent before each answer. Without it, an effort brings hidden reasoning.
    reasoning_factor: _Factor = 1
    reasoning_cap: _Tokens | None = None

    rejects: tuple[str, ...] = ()  # Fields that get a 400 that names them.
    pause: Annotated[float, Meta(ge=0, le=3600)] = 0  # Seconds between the events of a stream.

    fault: Fault | None = None
    fault_times: Annotated[int, Meta(ge=0)] | None = None  # None: until it is switched off.
    fault_hits_traffic: bool = False  # Otherwise it hits probes alone.
    retry_after: Annotated[int, Meta(ge=0)] = 2
