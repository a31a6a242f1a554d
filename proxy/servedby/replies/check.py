"""Runs every check on one reply."""

import re

from servedby.dialects.base import Api, Finish, Json
from servedby.dialects.prompt import Prompt
from servedby.dialects.reply import Reply
from servedby.dialects.settings import Settings
from servedby.dialects.turn import Reasoning, Role
from servedby.replies.calls import checksum, judge_calls
from servedby.replies.damage import CLOSINGS, ends_a_sentence, is_endless, shown_by, text_damage
from servedby.replies.result import COUNTING_STEP, CallOutcome, Damage, ReplyCheck
from servedby.replies.schema import LONGEST_VALUE, Skipped, first_value
from servedby.replies.signature import read_seals

MOST_BLOCKS = 64  # Of reasoning, in one reply.

# Providers stop a little short of a limit, or count in steps.
NEAR_THE_LIMIT = 0.95

# An honest empty turn is billed only its framing, which is at most this. Any more was written, and lost.
MOST_TOKENS_OF_SILENCE = 12

_NO_SETTINGS = Settings()
# Some hosts leave the reasoning in the text, between tags such as <think> or [THINK].
_THINKING = re.compile(r"\s*([<◁]|\[(?=THINK\]))((?i:(?:\w{1,12}:)?(?:think(?:ing)?|thought))[>\]▷])")


def check_reply(prompt: Prompt | None, reply: Reply) -> ReplyCheck:
    """Check a reply that came with a status of success. A probe or a follow-up has no ``prompt``.

    It looks only at the reply, at the request's settings and last turn, and at the tools that were called.
    """
    # If a part could not be read, the rest would only look broken.
    if reply.is_malformed or reply.output_size > 4 * LONGEST_VALUE:
        return ReplyCheck(calls=(CallOutcome.SKIPPED,) * reply.has_calls, is_skipped=True)

    settings = prompt.settings if prompt else _NO_SETTINGS
    is_at_limit = _is_at_limit(reply, settings.output_limit)
    is_complete = (
        reply.is_finished and reply.finish is not Finish.REFUSAL and not (reply.error or is_at_limit)
    )

    blocks = reply.reasoning[-MOST_BLOCKS:]
    seal, signed_by = read_seals(reply, blocks, is_complete=is_complete)
    if settings.fallbacks or settings.allows_any_fallback:
        signed_by = ""  # Another model may honestly have written a part of this reply.
    if settings.choices > 1:  # A stream mixes the chunks of all its answers.
        return ReplyCheck(seal=seal, signed_by=signed_by)

    text = reply.text
    answer = _answer_in(text, prompt)
    written = reply.commentary + answer if answer.strip() or reply.has_calls else _last_thought(reply, blocks)
    judged, tool_set = judge_calls(prompt, reply, written, is_complete=is_complete) if prompt else ([], 0)
    outcomes = tuple(each.outcome for each in judged)

    # The model has ended its turn with no call, so its text is all that the app gets.
    is_final = is_complete and _has_stopped(reply) and not (judged or reply.has_calls or reply.is_opaque)
    must_answer = is_complete and _must_answer(prompt, reply, blocks)
    is_silent = is_final and settings.expects_answer and not (answer.strip() or reply.has_commentary)
    must_fit_schema = is_final and settings.is_strict and bool(answer.strip()) and not settings.has_stop

    damage, is_skipped = None, False
    if is_silent and must_answer:
        has_thought = blocks or reply.usage.reasoning_tokens or text.strip()
        damage = Damage.ONLY_REASONING if has_thought else Damage.EMPTY
    elif not is_complete and _loops_outside_text(reply, blocks):
        damage = Damage.ENDLESS_REPEAT
    elif text and CallOutcome.LEFT_IN_TEXT not in outcomes:  # Leaked markup is full of a tokenizer's marks.
        damage = text_damage(text, reply.pieces, prompt, was_cut=not is_complete)

    if must_fit_schema and damage is None:
        try:
            damage = None if _has_form(answer, settings.output_schema or {}) else Damage.OFF_SCHEMA
        except Skipped:
            must_fit_schema, is_skipped = False, True

    ends_abruptly = not is_at_limit and _ends_abruptly(reply, text, outcomes)
    may_be_fixed = ends_abruptly and reply.finish is Finish.STOP and not outcomes
    return ReplyCheck(
        calls=outcomes,
        tools=tuple(each.tool for each in judged),
        tool_set=tool_set,
        damage=damage,
        is_silent=is_silent and not must_answer,
        must_answer=must_answer,
        must_fit_schema=must_fit_schema,
        has_text=bool(text),
        ends_abruptly=ends_abruptly,
        text_checksum=checksum(text.rstrip().rpartition("\n")[2]) if may_be_fixed else 0,
        is_skipped=is_skipped,
        seal=seal,
        signed_by=signed_by,
    )


def _is_at_limit(reply: Reply, limit: int | None) -> bool:
    if not limit:
        return False
    tokens = reply.usage.output_tokens or 0
    return tokens >= NEAR_THE_LIMIT * limit or (
        reply.finish is Finish.LENGTH and tokens + COUNTING_STEP > limit
    )


def _has_stopped(reply: Reply) -> bool:
    """Whether a model has ended its turn. An embedding or a queued response has no such end."""
    if reply.finish is not None:
        return reply.finish is Finish.STOP
    return reply.is_stream or (reply.api is Api.CHAT and reply.usage.output_tokens is not None)


def _answer_in(text: str, prompt: Prompt | None) -> str:
    """The text after any reasoning that was left in it. A chat template may have written the opening tag."""
    if tag := _THINKING.match(text):
        answer = text.partition(f"{tag[1]}/{tag[2]}")[2]
        return text if not answer.strip() and prompt and tag[0].strip() in shown_by(prompt) else answer
    return "" if text.rstrip().endswith("</think>") else text


def _last_thought(reply: Reply, blocks: list[Reasoning]) -> str:
    """A host that misses the end of the reasoning leaves the model's call in it."""
    return reply.commentary or (blocks[-1].text if blocks else "")


def _must_answer(prompt: Prompt | None, reply: Reply, blocks: list[Reasoning]) -> bool:
    """Whether an empty reply would be a fault."""
    if prompt is None:
        return True
    if not prompt.settings.expects_answer:
        return False

    # A model may have nothing to add to a tool's result or to its own words, or may start with a stop text.
    if prompt.last_role is Role.USER and not prompt.settings.has_stop:
        return True
    if prompt.settings.tool_choice == "required":
        return True
    billed = (reply.usage.output_tokens or 0) - (reply.usage.reasoning_tokens or 0)
    return billed > MOST_TOKENS_OF_SILENCE and not blocks


def _loops_outside_text(reply: Reply, blocks: list[Reasoning]) -> bool:
    """A model can also fall into a loop in its reasoning or in a call, and then never ends its reply."""
    if reply.has_calls:
        return is_endless(reply.calls[-1].arguments, was_cut=True)
    return bool(blocks) and is_endless(blocks[-1].text, was_cut=True)


def _has_form(answer: str, schema: Json) -> bool:
    """Whether it is JSON with the required fields. Providers differ in what else they enforce.

    What follows the first value is let pass, because gpt-4o can write it twice. Raises ``Skipped``.
    """
    try:
        value, _ = first_value(answer)
    except ValueError:
        return False
    if not isinstance(value, dict):  # Prose can start with a number, or with words in quotes.
        return value is None or str(schema.get("type")).lower() != "object"
    required = schema.get("required")
    return not isinstance(required, list) or all(str(name) in value for name in required)


def _ends_abruptly(reply: Reply, text: str, outcomes: tuple[CallOutcome, ...]) -> bool:
    if reply.finish is Finish.LENGTH or outcomes[-1:] == (CallOutcome.NOT_JSON,):
        return True
    is_open = bool(text) and not ends_a_sentence(text) and not text.rstrip().endswith(CLOSINGS)
    return is_open and reply.finish is Finish.STOP and not outcomes and not _ends_in_equal_lines(text)


def _ends_in_equal_lines(text: str) -> bool:
    """An answer of a fixed form, such as a list of grades, has one length and no full stop."""
    lines = text.rstrip().rsplit("\n", 2)
    return len(lines) == 3 and abs(len(lines[1]) - len(lines[2])) <= 1
