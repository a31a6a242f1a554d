"""Finds a tool call that was left in a reply's text, as the model's own markup.

Each family of models has its own markup, which the host must turn into a call. A text that only discusses
markup quotes it, or has it inside its prose, or answers a turn that showed it.
"""

import re
from collections.abc import Callable

from servedby.dialects.prompt import Prompt
from servedby.replies.damage import EXAMINED, ends_a_sentence, without_quoted

NAME_WITHIN = 160  # The tool's name stands within this many characters of the markup's start.
MOST_OPENINGS = 20

_OPENING = re.compile(
    r"""
    # A tag or a special token, such as <tool_call>, <function=…>, <invoke name=…> or [TOOL_CALLS].
    [<\[][\w:|\uff5c▁ ]{0,24}?
      (?P<tag>tool[_▁ -]?(?:call|use|code|request)|function|invoke|python_tag|start_action)
    # An address, as in gpt-oss's to=functions.save, Kimi's functions.save:0 or Gemini's default_api.save.
    | (?P<address>to=functions\.|\bfunctions\.(?=[\w-]{1,64}:\d)|\bdefault_api[.:])
    # The call's JSON with nothing around it.
    | \{\s{0,9}(?:"type":\s?"function",\s{0,9})?"(?:name|tool)":\s?
      (?="[\w.-]{1,64}",\s{0,9}"(?P<json>arguments|parameters|args|input)")
    # A whole reply that is a call in Python's form, or a tag with the tool's name.
    | \A\s{0,9}(?:\[(?=\w{1,64}\()|<(?=\w{1,64}>\s{0,9}[<{]))
    """,
    re.VERBOSE | re.IGNORECASE,
)
_GEMINI_FENCE = "```tool_code"
_NAME = re.compile(r"""(?<=[<>\[\]("'=.:\n])[A-Za-z0-9_-]+""")  # In markup, and not as a word of a sentence.


def has_leaked_call(text: str, prompt: Prompt, is_offered: Callable[[str], bool]) -> bool:
    # A model stops after its call. If it goes on to make up the result, the call has lines of its own.
    ends_in_prose = ends_a_sentence(text)
    if ends_in_prose and "\n<" not in text and not text.lstrip().startswith(("<", "[")):
        return False

    # The start is kept as well as the end, because a call's arguments can be very long.
    text = text if len(text) <= 2 * EXAMINED else text[:EXAMINED] + text[-EXAMINED:]
    text = without_quoted(text.replace(_GEMINI_FENCE, "<tool_code>")).lstrip()
    for _, opening in zip(range(MOST_OPENINGS), _OPENING.finditer(text), strict=False):
        before = text[: opening.start()]
        if ends_in_prose and before and (not before.endswith("\n") or before.rstrip().endswith(":")):
            return False  # It stands in a sentence, or is introduced as an example.
        names = _NAME.findall(text, opening.end(), opening.end() + NAME_WITHIN)
        if any(map(is_offered, names if opening["tag"] else names[:1])):
            return not _is_asked_for(opening, prompt)
    return False


def _is_asked_for(opening: re.Match[str], prompt: Prompt) -> bool:
    """Whether the request wants JSON, or its last turn speaks of this markup."""
    if opening["json"] and prompt.settings.output_format:
        return True

    sign = opening["tag"] or opening["address"] or opening["json"]
    if not sign or not prompt.raw_turns:
        return False
    last = prompt.turn(-1)
    shown = f'"{sign}"' if opening["json"] else sign if "_" in sign else opening[0]
    return any(shown in text for text in (*last.texts, *last.results))
