"""Where a follow-up puts its challenge in an app's conversation.

Every place leaves the request as a relay would sort it: one that ended in a tool's result still does. None
changes anything before the model's latest turn, so what the original read from the cache is read again.
"""

from enum import StrEnum
from typing import Any

from msgspec import Raw

from servedby.dialects.decoding import decode_bounded
from servedby.dialects.prompt import Prompt
from servedby.dialects.turn import Role

SEPARATOR = "\n\n"


class Place(StrEnum):
    """The values are stored."""

    NEW_TURN = "new_turn"  # One more turn of the user's.
    USER_TURN = "user_turn"  # At the end of the user's last turn, or of the one that holds the results.
    SYSTEM_TURN = "system_turn"  # At the end of the system turn that ends the request.
    TOOL_RESULT = "tool_result"  # At the end of the last result.
    BEFORE_CALL = "before_call"  # A system turn of its own, before the model's latest calls.

    @property
    def adds_turn(self) -> bool:
        """A turn of its own costs a few more tokens than the same text in another turn."""
        return self in (Place.NEW_TURN, Place.BEFORE_CALL)


def placings(prompt: Prompt, text: str) -> dict[Place, list[Any]]:
    """The request's turns with the text in each place that fits, the best first.

    Raises one of ``WRONG_FORM``. Turns that stay as they are stay undecoded.
    """
    dialect, turns = prompt.dialect, prompt.raw_turns
    last = _before(prompt, len(turns), Role.SYSTEM)
    if last < 0 or prompt.turn(last).role is Role.ASSISTANT:
        return {}

    def with_turn(index: int, turn: Any) -> list[Any]:
        return [*turns[:index], turn, *turns[index + 1 :]]

    def with_text(index: int) -> list[Any]:
        return with_turn(index, dialect.with_text(_decoded(turns[index]), SEPARATOR + text))

    found: dict[Place, list[Any]] = {}
    if last < len(turns) - 1 and not prompt.turn(-1).is_opaque:  # Anthropic refuses a user's turn after it.
        found[Place.SYSTEM_TURN] = with_text(len(turns) - 1)

    if prompt.turn(last).role is Role.USER:
        if last == len(turns) - 1:
            found[Place.NEW_TURN] = [*with_turn(last, _decoded(turns[last])), dialect.new_turn(text)]
        return found | {Place.USER_TURN: with_text(last)}

    if result := dialect.with_text_in_result(decode_bounded(turns[last]), SEPARATOR + text):
        found[Place.TOOL_RESULT] = with_turn(last, result)
    if dialect.system_role is None:
        return found | {Place.USER_TURN: with_text(last)}

    # A user's turn here would make the server drop the model's earlier reasoning.
    start = _before(prompt, _before(prompt, last, Role.TOOL) + 1, Role.ASSISTANT) + 1
    return found | {
        Place.BEFORE_CALL: [*turns[:start], dialect.new_turn(text, dialect.system_role), *turns[start:]]
    }


def drops_reasoning(prompt: Prompt, place: Place) -> bool:
    """Whether the server may take the text for a user's turn, and drop the reasoning of the tool loop."""
    if place is not Place.USER_TURN or not prompt.ends_in_tool_result or prompt.settings.keeps_reasoning:
        return False
    for turn in map(prompt.turn, reversed(range(len(prompt.raw_turns)))):
        if turn.reasoning or turn.role is Role.USER:
            return bool(turn.reasoning)
    return False


def _before(prompt: Prompt, end: int, skipped: Role) -> int:
    """The index of the last turn before ``end`` that has another role, or -1."""
    return next((index for index in reversed(range(end)) if prompt.turn(index).role is not skipped), -1)


def _decoded(raw: Raw) -> Any:
    """Responses takes a bare text for a conversation of one turn."""
    turn = decode_bounded(raw)
    return {"role": "user", "content": turn} if isinstance(turn, str) else turn
