"""Measures what a reply wrote, and how much it reasoned."""

from msgspec.structs import replace

from servedby.conversations import bounds
from servedby.conversations.counting import Tokenizer
from servedby.conversations.counts import Counts
from servedby.conversations.families import Family
from servedby.conversations.sizes import Size
from servedby.dialects.base import Finish
from servedby.dialects.reply import Reply
from servedby.dialects.settings import Settings
from servedby.dialects.turn import Reasoning

_FORM_TOKENS = 12  # A reply in a forced form begins with a few tokens that are not shown.
_ENVELOPE_BYTES = 70  # The least that Anthropic's signature adds to the thinking, before base64.
_LEAST_BYTES_A_TOKEN = 1.5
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

    if reported:
        # For Claude's thinking, gateways count the summary that they show, and leave the rest in the answer.
        is_guess = bool(blocks) and not (declares_reasoning or family.counts_reasoning)
        counts = replace(counts, output=None if is_guess else answer, reasoning=reported)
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
    if holds_it and family.seal_rate and least > 0:
        billed = bounds.sealed_reasoning(least, sealed, family)
        if family.seals_its_text:
            billed = replace(billed, most=min(billed.most, _most_by_text(blocks, family, tokenizer)))
        return replace(counts, sealed=billed)
    return counts


def _most_by_text(blocks: list[Reasoning], family: Family, tokenizer: Tokenizer) -> int:
    """The text that is shown can be counted. What a seal holds beyond that was left out of it."""
    text = "".join(each.text for each in blocks)
    shown = tokenizer.count(text)
    unshown = sum(len(each.seal) * 3 // 4 - _ENVELOPE_BYTES for each in blocks) - len(text.encode())
    size = Size(shown.all, shown.code, shown.unusual)
    return bounds.output(0, size, family, round(max(unshown, 0) / _LEAST_BYTES_A_TOKEN)).most
