"""The ways in which the simulated provider can be told to misbehave."""

from enum import StrEnum
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from servedby.simulator.question import Speaker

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
    TOOL_RESULTS = "tool_results"  # Those that end in one.
    SUB_AGENTS = "sub_agents"  # By the header that Claude Code or Codex gives their requests.
    FOLLOW_UPS = "follow_ups"  # A challenge that comes with tools or other turns.


class Host(StrEnum):
    """Each gives replies a shape of its own, and has a cache of its own."""

    VENDOR = "vendor"
    CLOUD = "cloud"  # Other ids.
    RELAY = "relay"  # Other ids, and a usage field of its own.


class Signature(StrEnum):
    """How a Claude's thinking is signed. The first two are honest."""

    NAMED = "named"  # It names the model that really answered.
    NAMELESS = "nameless"
    MISSING = "missing"
    CONSTANT = "constant"  # The same one on every block.


class Flaw(StrEnum):
    """What can be wrong with a reply that is reported as a success."""

    CUT_ARGUMENTS = "cut_arguments"
    CALL_IN_TEXT = "call_in_text"  # As the model's own markup.
    UNKNOWN_TOOL = "unknown_tool"
    WRONG_ARGUMENTS = "wrong_arguments"  # Against the tool's schema.
    EXTRA_CALL = "extra_call"  # A well-formed one, which the model did not make.

    EMPTY = "empty"
    ONLY_REASONING = "only_reasoning"
    SCHEMA_IGNORED = "schema_ignored"  # Prose, where JSON was asked for.
    TOKENIZER_MARKS = "tokenizer_marks"
    DOUBLED_CHUNKS = "doubled_chunks"
    ENDLESS_TOKEN = "endless_token"

    ADVERT = "advert"  # After the text, and after a text that a call copies.
    LOST_CHARACTERS = "lost_characters"  # All that are not ASCII, and every fiftieth.


class Fault(StrEnum):
    BAD_REQUEST = "bad_request"  # 400, with no reason.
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


class StatedPrice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """For a million tokens."""

    input: _Factor
    output: _Factor
    cached_input: _Factor | None = None  # None: as other input.
    cache_write: _Factor | None = None


class Switches(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How requests for one model name are answered. The defaults are an honest, healthy provider."""

    # Other requests get an honest, healthy provider.
    applies_to: Requests = Requests.ALL
    long_from: Annotated[int, Meta(ge=0)] = 2000
    honest_key: str = ""

    # Who really answers: the next replayed text, else a model drawn by its share, else the one asked for.
    replay: tuple[str, ...] | None = None
    pool: dict[str, _Weight] = msgspec.field(default_factory=dict)
    reply: str = ""  # To anything but a probe. Empty: a greeting, or prose if there are tools.
    is_talkative: bool = False  # Prose of varied length takes the greeting's place.
    ignores_challenge_in: tuple[Speaker, ...] = ()

    calls_a_turn: Annotated[int, Meta(ge=0)] = 9  # Tool calls between a user's turn and the answer to it.
    tool: str = ""  # The one to call, if it is offered. Empty: the one that the user names, or a shell.
    arguments: dict[str, Any] = {}  # In place of made-up ones. A tool that takes free text gets `input`.

    claimed_model: str | None = None  # None: the name that was asked for.
    system_fingerprint: str = "fp_simulated"
    service_tier: str | None = None  # None: the tier that was asked for.
    hosts: Annotated[dict[Host, _Weight], Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: {Host.VENDOR: 1}
    )
    # What a host's template adds to a request with tools.
    tool_tokens: dict[Host, Annotated[int, Meta(ge=0)]] = {}

    reports_usage: bool = True
    hidden_tokens: Annotated[int, Meta(ge=0)] = 0  # Input that a relay adds.
    input_factor: _Factor = 1  # Padding of the reported counts.
    output_factor: _Factor = 1
    billed_reasoning_factor: _Factor = 1  # The sealed copy keeps its true size.
    counts_input_twice: bool = False  # The cached part is billed as new input too.
    price: StatedPrice | None = None  # With one, each reply states its cost.
    cost_factor: _Factor = 1

    cache_life: Annotated[float, Meta(ge=0)] = 300  # Seconds. With 0, nothing is cached.
    lost_cache_share: _Share = 0  # Of hits.
    bills_reads_as_writes: bool = False
    leaves_cache_out: bool = False  # Usage has only what was not read from the cache, as at some gateways.

    input_cap: _Tokens | None = None  # The model reads, and the reply reports, only the last so many tokens.
    dropped_context: tuple[_Share, _Share] | None = None  # From where to where. It is billed all the same.
    drops_images: bool = False
    drops_system_prompt: bool = False
    recall: _Share = 1  # The chance that the model finds a fact that it was given.

    reasoning: str = ""  # Sent before each answer. Without it, an effort brings hidden reasoning.
    reasoning_factor: _Factor = 1  # The model really reasons this much more or less.
    reasoning_cap: _Tokens | None = None
    signature: Signature = Signature.NAMED

    flaws: dict[Flaw, _Share] = {}  # Each with the share of replies that it hits, probes included.
    output_cap: _Tokens | None = None  # Output is cut there, and the reply says that it is complete.
    highest_output_limit: _Tokens | None = None  # A request that asks for more gets a 400.

    rejects: tuple[str, ...] = ()  # Fields that get a 400 that names them.
    pause: Annotated[float, Meta(ge=0, le=3600)] = 0  # Seconds between the events of a stream.

    fault: Fault | None = None
    fault_times: Annotated[int, Meta(ge=0)] | None = None  # None: until it is switched off.
    fault_hits_traffic: bool = False  # Otherwise it hits probes alone.
    retry_after: Annotated[int, Meta(ge=0)] = 2
