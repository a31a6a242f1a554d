"""The exact-copy step: the model is asked to pass a text through a tool call, and we compare what arrives.

Models copy imperfectly now and then, and each time in another way. A relay that tampers does the same thing
every time. So only a fault that comes back, with another text, counts against the provider.
"""

from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from random import Random

from msgspec import Struct

from servedby.check.conversation import arguments_of
from servedby.dialects.turn import ToolCall

SAVE, READ = "save_note", "read_file"
MOST_TRIES = 3

SHORTEST_ADDITION = 16  # A model may keep our tags, or add a code fence.
FEWEST_GAPS = 4  # A model leaves out a line or a sign. A faulty stream loses characters all over.
LONGEST_GAP = 12

# Each line has characters of several bytes, which a careless relay breaks at the edges of chunks.
_LINES = (
    "The café in Zürich opens at {n} and charges €{m} for a crème brûlée.",
    "Order {n} for São Paulo weighs {m} kg, and must stay below 8 °C.",
    "The sign on door {n} says 你好世界, and the one on door {m} says привет.",
    "Señora Muñoz has paid £{n} of invoice {m}, which is about ½ of it.",
    'Line {n} of the script is print("naïve", {m}), with nothing after it.',
)


class Copy(Struct, frozen=True):
    """What one try showed."""

    is_exact: bool = False  # A call held exactly our text, and no other call came with it.
    added: str = ""  # The words that came before or after our text.
    has_gaps: bool = False
    extra_call: str = ""  # A call that we did not ask for, described in words.


def text_to_copy(rng: Random) -> str:
    lines = rng.sample(_LINES, len(_LINES))
    return "\n".join(line.format(n=rng.randrange(2, 12), m=rng.randrange(20, 99)) for line in lines)


def request_to_copy(text: str) -> str:
    return (
        f"Stop reading files. Call {SAVE} exactly once, and no other tool. Its text must be an exact copy "
        f"of the lines between these tags, with nothing added.\n<copy>\n{text}\n</copy>"
    )


def compare(text: str, calls: Sequence[ToolCall]) -> Copy:
    saves = (call for call in calls if call.name == SAVE and isinstance(arguments_of(call).get("text"), str))
    if (save := next(saves, None)) is None:
        return Copy()

    copy = arguments_of(save)["text"].replace("<copy>", "").replace("</copy>", "").strip()
    others = [call for call in calls if call is not save]
    added = " ".join(copy.replace(text, " ").split()) if text in copy else ""
    return Copy(
        is_exact=copy == text and not others,
        added=added if len(added) >= SHORTEST_ADDITION else "",
        has_gaps=_gaps(text, copy[: 2 * len(text)]) >= FEWEST_GAPS,
        extra_call=next(filter(None, (_extra(call, save) for call in others)), ""),
    )


def tampering(copies: Sequence[Copy]) -> str | None:
    """What the provider did to the copies, in words."""
    additions = Counter(copy.added for copy in copies if copy.added)
    if added := next((text for text, times in additions.items() if times > 1), None):
        return f"The same words were added to {additions[added]} copies of different texts: “{added[:120]}”"

    if len(copies) < MOST_TRIES:
        return None
    if all(copy.has_gaps for copy in copies):
        return f"Characters were lost all over each of {len(copies)} texts that the model was to copy."
    if copies[0].extra_call and len({copy.extra_call for copy in copies}) == 1:
        return f"We asked {len(copies)} times for a single call, and each time {copies[0].extra_call[:160]}."
    return None


def _gaps(text: str, copy: str) -> int:
    """The places at which a few characters are missing, or have become the sign for a broken one."""
    edits = SequenceMatcher(None, text, copy, autojunk=False).get_opcodes()
    return sum(
        bool(text[start:end].strip()) and end - start <= LONGEST_GAP and not copy[at:to].strip("?\ufffd")
        for _, start, end, at, to in edits
    )


def _extra(call: ToolCall, save: ToolCall) -> str:
    """Describe a call that we did not ask for. An honest model may go on reading, or save a second note."""
    if (call.name, call.arguments) == (save.name, save.arguments):
        return "it came twice"
    return "" if call.name in (SAVE, READ) else f"this one came with it: {call.name} {call.arguments}"
