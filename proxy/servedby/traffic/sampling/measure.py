"""Measures one exchange, into counts and names. Its text goes no further than this file."""

import re
import zlib
from collections.abc import Hashable
from pathlib import Path

from msgspec import Struct

from servedby.conversations.counting import Tokenizer, tokenizer_for
from servedby.conversations.counts import Counts
from servedby.conversations.families import Family, family_of
from servedby.conversations.following import Request, follow
from servedby.conversations.history import History
from servedby.conversations.kind import RequestKind, size_of
from servedby.conversations.sizes import Size, size_of_turn
from servedby.conversations.written import with_output
from servedby.detectors.window import Labels, Sample, as_label
from servedby.dialects.base import Dialect
from servedby.dialects.credentials import SHORTEST_KEY
from servedby.dialects.follow_ups.body import Obstacle, obstacle
from servedby.dialects.model_names import is_agent, names_agree
from servedby.dialects.prompt import Prompt, read_prompt
from servedby.dialects.reader import read_reply
from servedby.dialects.reply import Reply
from servedby.dialects.settings import Settings
from servedby.dialects.usage import NO_USAGE
from servedby.replies.check import check_reply
from servedby.replies.result import ReplyCheck
from servedby.traffic.sampling.pins import Pin, pin_of
from servedby.units import BYTES_A_TOKEN

_SETTING = re.compile(r"[a-zA-Z_]{1,24}|-?\d{1,7}")
_REQUEST_ID = re.compile(r"[\w.:=+/-]{1,80}", re.ASCII)


class Recorded(Struct, frozen=True):
    """An exchange that the upstream accepted."""

    dialect: Dialect
    model: str  # As it was asked for.
    request: bytes  # Inflated. Empty if no copy could be kept.
    reply: bytes | Reply  # All of it, inflated. If no copy could be kept, what its two ends have said.
    started_at: float  # In seconds, on any one clock.
    ended_at: float

    upstream: str = ""
    tokenizer: Path | None = None
    request_size: int = 0  # As it was sent.
    request_id: str = ""  # From the reply's headers.
    keys: tuple[str, ...] = ()  # The app's. Each account has a cache of its own.
    is_sub_agent: bool = False
    is_from_codex: bool = False

    def __repr__(self) -> str:
        return "<an app's exchange>"


class Measurement(Struct, frozen=True):
    labels: Labels
    sample: Sample
    is_checked: bool  # The sample holds the check of its reply.
    pin: Pin
    bar: str  # Why the request can't be followed up, if it can't.

    # As reported, or else as we count or estimate them.
    input_tokens: int
    output_tokens: int


class Measurer:
    """It remembers conversations, so give it exchanges as they end, from one thread at a time."""

    def __init__(self) -> None:
        self._history = History()
        self._tokenizers: dict[Hashable, Tokenizer] = {}

    def measure(self, exchange: Recorded) -> Measurement:
        """Raises UserError if the model's own tokenizer can't be loaded."""
        dialect, is_whole = exchange.dialect, isinstance(exchange.reply, bytes)
        prompt = read_prompt(dialect, exchange.request)
        reply = read_reply(dialect, exchange.reply) if isinstance(exchange.reply, bytes) else exchange.reply
        settings, usage = prompt.settings if prompt else Settings(), reply.usage

        reported = as_label(without_keys(reply.model or "", exchange.keys))
        is_fallback = _is_fallback(settings, exchange.model, reported)
        family = family_of(exchange.model, has_own_tokenizer=exchange.tokenizer is not None)
        tokenizer = self._tokenizer(family, exchange.tokenizer)
        written = size_of_turn(reply.as_turn(), tokenizer, family)

        pin = pin_of(prompt.settings.provider if prompt else None)
        mark, counts, estimate = (
            0,
            Counts(),
            (len(exchange.request) or exchange.request_size) // BYTES_A_TOKEN,
        )
        if prompt:
            # The counts say nothing where the server has added to the input, or run the model several times.
            is_plain = settings.is_whole and not (is_fallback or reply.is_opaque or is_agent(exchange.model))
            scope = (exchange.upstream, exchange.model, exchange.keys, pin)
            host = (reply.host, reply.shape.id_prefix, reply.shape.id_length)
            request = Request(
                prompt, scope, family, tokenizer, exchange.started_at, exchange.ended_at, written, host
            )
            followed = follow(self._history, request, usage if is_plain else NO_USAGE)
            mark, counts, estimate = followed.mark, followed.counts, _estimate(followed.size, family)
            if is_plain and is_whole and not (reply.is_malformed or followed.may_run_tools_unseen):
                declares = dialect.declares_reasoning
                counts = with_output(
                    counts, reply, written, settings, family, tokenizer, declares_reasoning=declares
                )

        input_tokens = usage.input_tokens or estimate
        labels = Labels(
            shape=reply.shape,
            model=reported,
            system_fingerprint=zlib.crc32((reply.system_fingerprint or "").encode()),
            host=zlib.crc32((reply.host or "").encode()),
            tier=_setting(reply.service_tier),
            hides_tier=exchange.is_from_codex or "attribution" in reply.shape.usage_fields,
            kind=_kind(exchange, prompt, input_tokens),
            is_fallback=is_fallback,
            asked_tier=_setting(settings.tier),
            effort=_setting(settings.thinking_budget or settings.effort),
        )
        request_id = without_keys(exchange.request_id or reply.id or "", exchange.keys)
        sample = Sample(
            request_id if _REQUEST_ID.fullmatch(request_id) else "",
            mark,
            usage,
            settings.output_limit,
            counts,
            check_reply(prompt, reply) if is_whole else ReplyCheck(),
        )
        thought = sum(tokenizer.count(each.text).all for each in reply.reasoning if not usage.output_tokens)
        output_tokens = usage.output_tokens or _estimate(written, family) + thought
        bar = obstacle(prompt) if prompt else Obstacle.UNREADABLE
        return Measurement(
            labels, sample, is_whole, pin, bar.value if bar else "", input_tokens, output_tokens
        )

    def _tokenizer(self, family: Family, file: Path | None) -> Tokenizer:
        key = file or family.vocabulary
        if key not in self._tokenizers:
            self._tokenizers[key] = tokenizer_for(family.vocabulary, file)
        return self._tokenizers[key]


def without_keys(words: str, keys: tuple[str, ...]) -> str:
    """An upstream may quote the app's key anywhere."""
    for key in keys:
        if len(key) >= SHORTEST_KEY:
            words = words.replace(key, "[key]")
    return words


def _is_fallback(settings: Settings, asked: str, reported: str) -> bool:
    if settings.allows_any_fallback:
        return bool(reported) and not names_agree(asked, reported)
    return any(names_agree(name, reported) for name in settings.fallbacks)


def _kind(exchange: Recorded, prompt: Prompt | None, input_tokens: int) -> RequestKind:
    return RequestKind(
        exchange.dialect.api,
        has_tools=prompt is not None and prompt.has_tools,
        ends_in_tool_result=prompt is not None and prompt.ends_in_tool_result,
        is_sub_agent=exchange.is_sub_agent,
        size=size_of(input_tokens),
    )


def _estimate(size: Size, family: Family) -> int:
    """Hidden reasoning can't be seen, and is left out."""
    return round(family.usual * (size.text + size.tools)) + size.images + family.turn // 2 * size.turns


def _setting(value: object) -> str:
    """A short word or number. Anything else could be an app's text, and is dropped."""
    return str(value).lower() if isinstance(value, str | int) and _SETTING.fullmatch(str(value)) else ""
