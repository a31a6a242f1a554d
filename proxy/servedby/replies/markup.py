"""Finds a tool call that was left in a reply's text, as the model's own markup.

Each family of models has its own markup, which the host must turn into a call. A text that only discusses
markup quotes it, or has it inside its prose, or answers a turn that spoke of it.
"""

import re
from collections.abc import Callable
from itertools import islice

from servedby.dialects.prompt import Prompt
from servedby.replies.damage import EXAMINED, shown_by, without_quoted

NAME_WITHIN = 160  # The tool's name stands within this many characters of the markup's start.
MOST_OPENINGS = 20

_OPENING = re.compile(
    r"""
    # A tag or a special token, such as <tool_call>, <function=…>, <invoke name=…> or [TOOL_CALLS].
      <[\w:|\uff5c▁ ]{0,24}?(?P<tag>tool[_▁ -]?(?:call|use|code|request)|use_tool|function(?!<)|invoke)
    | <[|\uff5c](?P<token>[\w▁]{2,30})[|\uff5c]>
    | \[(?P<label>tool[_ ]?(?:call|request))
    # An address, as in gpt-oss's to=functions.save, Kimi's functions.save:0 or Gemini's default_api.save.
    | (?P<address>to=(?:functions|multi_tool_use)\.|functions\.(?=[\w-]{1,64}:\d)|default_api[.:])
    """,
    re.VERBOSE | re.IGNORECASE,
)
# A host that strips special tokens leaves only the call's JSON, or the tool's name before its arguments.
_BARE_OPENING = re.compile(
    r"""
    (?:\A|\n|[.!](?=[\[{]))(?:<\w{1,12}>\s?|&lt;\w{1,12}&gt;\s?|functools)?
      (?P<json>\[?\s{0,9}\{\s{0,9}["'](?:name|type|id|tool\w{0,9}|arguments)["']:)
    | (?:\A|\n)[\[<>]{0,3}(?:(?:call|called|action|assistant\ to)\W{1,2})?
      (?P<name>[\w.-]{1,64})(?:\W{1,4}(?:code|json|with\ args|action\ input))?
      (?:[\s:>]{0,9}[{(<]\s{0,9}["']?\w{1,64}["']?[:=>]|(?<=\w)\ \w{1,64}="(?=.{0,999}/>))
      # A type in place of a value describes the tool, and does not call it.
      (?!\ ?(?:str|string|int|integer|float|number|bool|boolean)\b)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_GEMINI_FENCE = "```tool_code"
_CLOSINGS = (">", "}", "]", ")", "`", "&gt;")

# A name counts where it is set in markup, and not as a word of a sentence.
_NAME = re.compile(r"""(?<=[<>\[\]("'=.:\n])[\w-]+|(?<=[>:] )[\w-]+(?= ?[<{(\n])""")
_NAME_FIELD = re.compile(r"""(?:name|tool)["']:\s?["'](?:functions\.)?([\w.-]{1,64})["']""")
_ARGUMENTS_FIELD = re.compile(
    r"""["'](?:arguments|parameters|args|input)["']:(?!.{0,60}"properties")""", re.S
)
_OF_CALLS = re.compile(r"(?:tool|function)[ _-]?call|markup|example|like this", re.IGNORECASE)


def has_leaked_call(text: str, prompt: Prompt, is_offered: Callable[[str], bool]) -> bool:
    # A model stops after its call. If it goes on to make up the result, the call has lines of its own.
    ends_in_markup = text.rstrip().endswith(_CLOSINGS)
    if not ends_in_markup and "\n<" not in text and not text.lstrip().startswith(("<", "[")):
        return False

    # The start is kept as well as the end, because a call's arguments can be very long.
    text = text if len(text) <= 2 * EXAMINED else text[:EXAMINED] + text[-EXAMINED:]
    text = without_quoted(text.replace(_GEMINI_FENCE, "<tool_code>")).lstrip()
    for opening in islice(_OPENING.finditer(text), MOST_OPENINGS):
        before, end = text[: opening.start()], opening.end()
        is_introduced = before.rstrip().endswith(":")
        if not ends_in_markup and before and (is_introduced or not before.endswith("\n")):
            return False  # It stands in a sentence, or is introduced as an example.
        if any(map(is_offered, _NAME.findall(text, end, end + NAME_WITHIN) + _named_in(text, end))):
            shown = shown_by(prompt)
            sign = opening[opening.lastgroup or 0]
            is_example = is_introduced and _OF_CALLS.search(before[-NAME_WITHIN:] + shown[-NAME_WITHIN:])
            return not (is_example or (sign if "_" in sign else opening[0]) in shown)
    return ends_in_markup and _has_bare_call(text, prompt, is_offered)


def _has_bare_call(text: str, prompt: Prompt, is_offered: Callable[[str], bool]) -> bool:
    """It is less certain than markup, so it counts only if nothing has introduced it or asked for it."""
    for opening in islice(_BARE_OPENING.finditer(text), MOST_OPENINGS):
        is_call = opening["json"] and _ARGUMENTS_FIELD.search(text, opening.start())
        names = _named_in(text, opening.start()) if is_call else [opening["name"]]
        if any(map(is_offered, filter(None, names))):
            sign = '"arguments"' if is_call else opening[0].strip()
            is_asked_for = prompt.settings.output_format or sign in shown_by(prompt)
            return not (is_asked_for or text[: opening.start()].rstrip().endswith(":"))
    return False


def _named_in(text: str, start: int) -> list[str]:
    """In JSON the name may follow the arguments, however long those are."""
    return [found[1] for found in islice(_NAME_FIELD.finditer(text, start), MOST_OPENINGS)]
