"""Measures one exchange. The text goes no further than this file."""

import re
import zlib
from typing import Any

import msgspec

from servedby.detectors.window import Billed, Labels, Measured
from servedby.dialects.base import WRONG_FORM, Dialect, Finish, Json
from servedby.dialects.content import CLIENT_TOOLS, Content, Prompt, as_json
from servedby.dialects.decoding import has_more_values
from servedby.dialects.model_names import is_agent, same_model
from servedby.dialects.usage import Usage
from servedby.traffic.observer import Observer
from servedby.traffic.sampling.overhead import Overhead, overhead_of
from servedby.traffic.sampling.text_size import TextSize

MOST_FALLBACKS = 10

_SERVER_TOOL_TOKENS = 5000  # The most for its instructions, which the request does not show.
_TOKENS_A_REASONING_BYTE = (
    0.4  # Earlier reasoning may count as input. Encrypted, it is longer than in the clear.
)

_SETTING = re.compile(r"[a-zA-Z_]{1,24}|-?\d{1,7}")
_NO_PROMPT = Prompt(parts=[], is_whole=False)


def measure(
    dialect: Dialect, model: str, request: bytes, size: int, reply: Observer, reported: str
) -> tuple[Labels, Measured]:
    """``request`` is empty if no copy could be kept. ``size`` is its length as it was sent."""
    try:
        prompt = dialect.prompt(_decode(request))
        given = Content(prompt.parts)
    except WRONG_FORM:
        prompt, given = _NO_PROMPT, Content([])

    labels = Labels(
        shape=reply.shape,
        model=reported,
        system_fingerprint=zlib.crc32((reply.system_fingerprint or "").encode()),
        tier=_setting(reply.service_tier),
        is_fallback=any(same_model(name, reported) for name in prompt.fallbacks[:MOST_FALLBACKS]),
        asked_tier=_setting(prompt.tier),
        effort=_setting(prompt.effort),
        has_tools=bool(prompt.tools),
    )

    unmeasured = Measured(len(request) or size)
    overhead = overhead_of(model)
    if reply.usage is None or is_agent(model) or prompt is _NO_PROMPT or labels.is_fallback:
        return labels, unmeasured
    if not (pieces := reply.copy()):
        return labels, Measured(unmeasured.request_bytes, reasoning=reply.usage.reasoning_tokens)

    try:
        written = Content(dialect.output(_documents(pieces)))
        billed = _input(overhead, prompt, given, reply.usage) if written.is_all_text else None
        output, reasoning = _output(dialect, overhead, prompt, written, reply.usage)
    except WRONG_FORM:
        return labels, unmeasured

    if reply.finish in (Finish.LENGTH, Finish.REFUSAL):  # What was written last may be billed and withheld.
        output = reasoning = None
    return labels, Measured(unmeasured.request_bytes, billed, output, reasoning)


def _input(overhead: Overhead, prompt: Prompt, given: Content, usage: Usage) -> Billed | None:
    if not (usage.input_tokens and prompt.is_whole and given.is_all_text):
        return None
    if any("</think>" in text for text in given.texts):  # Templates drop earlier reasoning from the text.
        return None

    extra = overhead.template + overhead.part * given.parts + overhead.call * given.calls
    extra += round(_TOKENS_A_REASONING_BYTE * given.reasoning_bytes)
    if prompt.tools or prompt.output_format or given.calls:
        extra += overhead.tool_prompt

    # A provider rewrites schemas or leaves them out, so they are sure to count only for the upper bound.
    schemas = [*prompt.tools, prompt.output_format] if prompt.output_format else prompt.tools
    extra += round(overhead.schema * TextSize.of("".join(map(as_json, schemas))).most)
    extra += _SERVER_TOOL_TOKENS * sum(tool.get("type") not in CLIENT_TOOLS for tool in prompt.tools)
    return _billed(usage.input_tokens, given, extra)


def _output(
    dialect: Dialect, overhead: Overhead, prompt: Prompt, written: Content, usage: Usage
) -> tuple[Billed | None, int | None]:
    """The answer's tokens, and the reasoning's."""
    if not (usage.output_tokens and written.is_all_text):
        return None, None

    reasoning = usage.reasoning_tokens
    extra = overhead.end + overhead.call * written.calls + (overhead.before_call if written.calls else 0)
    answer = _billed(usage.output_tokens - (reasoning or 0), written, extra)
    is_estimated = overhead.shows_summary and written.reasoning_bytes and not dialect.declares_reasoning
    sure = answer if prompt.is_whole and answer.most and not is_estimated else None

    if reasoning or (reasoning == 0 and dialect.declares_reasoning):
        return sure, reasoning
    if written.reasoning_bytes:  # Shown but not counted, so it is about what the answer leaves unexplained.
        return None, max(answer.tokens - answer.most // 2, 0)

    was_asked = prompt.effort not in (None, "none", "disabled")
    if dialect.declares_reasoning:  # Yet a gateway may strip the reasoning that the request asked for.
        return sure, None if was_asked and answer.tokens > answer.most + answer.extra else 0
    if was_asked:  # A gateway may bill for it, and count it as zero.
        return None, reasoning
    return sure, reasoning if overhead.may_reason else 0


def _billed(tokens: int, content: Content, extra: int) -> Billed:
    size = TextSize.of("".join(content.texts))
    return Billed(tokens, round(size.least), round(size.most), extra, size.kind)


def _documents(pieces: list[bytes]) -> list[Json]:
    """A whole reply is one piece, which may be an array of chunks. A stream has a piece for each event."""
    joined = b",".join(piece for piece in pieces if not piece.startswith(b"[DONE]"))
    documents = _decode(b"[%b]" % joined)
    return list(documents[0] if isinstance(documents[0], list) else documents)


def _decode(data: bytes) -> Any:
    if has_more_values(data):
        raise ValueError("too many values")
    return msgspec.json.decode(data)


def _setting(value: object) -> str:
    """A short word or number. Anything else could be an app's text, and is dropped."""
    return str(value).lower() if isinstance(value, str | int) and _SETTING.fullmatch(str(value)) else ""
