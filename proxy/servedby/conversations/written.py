"""Measures what a reply wrote, and how much it reasoned."""

from msgspec.structs import replace

from servedby.conversations import bounds
from servedby.conversations.counting import Tokenizer
from servedby.conversations.counts import Billed, Counts
from servedby.conversations.families import Family
from servedby.conversations.sizes import Size, total
from servedby.dialects.base import Finish
from servedby.dialects.reply import Reply
from servedby.dialects.settings import Settings
from servedby.dialects.turn import Reasoning

_FORM_TOKENS = 12  # A reply in a forced form begins with a few tokens that are not shown.
# What Anthropic's signature adds to the thinking, before base64.
_LEAST_ENVELOPE_BYTES, _MOST_ENVELOPE_BYTES = 150, 250
_BYTES_A_TOKEN_IN_SUMS = 3  # For each token of ours. Code takes about 4, and prose up to 5.
_SHORTEST_SEAL = 200  # A shorter one is only a signature or an id, and holds no copy of the reasoning.


def with_output(
    counts: Counts,
    reply: Reply,
    size: Size,
    settings: Settings,
    family: Family,
    tokenizer: Tokenizer,
    *,
    declares_reasoning: bool,
) -> Counts:
    """``declares_reasoning``: in this dialect, a reply that took any reasoning shows that, or counts it."""
    tokens, reported = reply.usage.output_tokens, reply.usage.reasoning_tokens
    # What was written last before a cut or a refusal may be billed and withheld.
    if not (tokens and reply.output_size) or reply.finish in (Finish.LENGTH, Finish.REFUSAL):
        return counts

    is_rounded = family.reasoning_step and not (reported or 0) % family.reasoning_step
    more = (family.reasoning_step if is_rounded else 0) + (_FORM_TOKENS if settings.output_format else 0)
    answer = bounds.output(tokens - (reported or 0), size, family, more)
    blocks = reply.reasoning
    sealed = sum(len(each.seal) for each in blocks) if all(each.seal for each in blocks) else 0

    # For Claude's thinking, gateways count the summary that they show, and leave the rest in the answer.
    is_apart = bool(reported) and (declares_reasoning or family.counts_reasoning or not blocks)
    if reported:
        counts = replace(counts, output=answer if is_apart else None, reasoning=reported)
        least = reported
    elif blocks or size.reasoning:  # It reasoned, for about as much as the answer leaves unexplained.
        counts = replace(counts, reasoning=max(tokens - (answer.least + answer.most) // 2, 0))
        least = tokens - answer.most
    else:
        # A gateway may strip the reasoning, and still bill for it.
        was_asked = bool(settings.thinking_budget) or settings.effort not in (None, "none", "disabled")
        is_counted = reported == 0 and family.is_exact
        may_hide = not is_counted and (was_asked or (family.may_reason and not declares_reasoning))
        return replace(counts, output=answer, may_hide_reasoning=may_hide, reasoning=None if may_hide else 0)

    holds_it = sealed > max(family.seal_base, _SHORTEST_SEAL, sum(len(each.text) for each in blocks))
    if holds_it and family.seals_its_text:
        billed = (least, Size()) if is_apart else (tokens, size)
        return replace(counts, sealed=_held_to_text(*billed, blocks, family, tokenizer, more))
    if holds_it and family.seal_rate and least > 0:
        return replace(counts, sealed=bounds.sealed_reasoning(least, sealed, family))
    return counts


def _held_to_text(
    tokens: int, answer: Size, blocks: list[Reasoning], family: Family, tokenizer: Tokenizer, more: int
) -> Billed:
    """The thinking that is shown can be counted. What a seal holds beyond that was left out of it."""
    text = "".join(each.text for each in blocks)
    shown = tokenizer.count(text)
    rest = sum(len(each.seal) for each in blocks) * 3 // 4 - len(text.encode())
    is_all_shown = bool(text) and rest <= _MOST_ENVELOPE_BYTES * len(blocks)
    unshown = 0 if is_all_shown else max(rest - _LEAST_ENVELOPE_BYTES * len(blocks), 0)

    # A summary hints at how dense the thinking is, but it may be in plainer words.
    density = (
        (_BYTES_A_TOKEN_IN_SUMS + len(text.encode()) / shown.all) / 2 if text else _BYTES_A_TOKEN_IN_SUMS
    )

    size = total((answer, Size(shown.all, shown.code, shown.unusual)))
    more += family.end * len(blocks)
    return bounds.output(tokens, size, family, more, round(family.most * unshown / density))
