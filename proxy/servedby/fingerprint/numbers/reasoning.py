"""Telling a reply's answer from the reasoning that some servers leave in its text, between tags."""

import itertools
import re
from typing import NamedTuple

MOST_TAGS = 4_000  # A list set as an HTML table has six a number. The limit bounds the work.

# <think>, </seed:think>, <|end_of_thought|>, <channel|>, ◁think▷, [THINK] and their like.
_TAG = re.compile(
    r"(?:[<◁《\uff1c]|&lt;)[|\uff5c]?/?[|\uff5c]? ?(?P<name>[^\W\d][\w:.▁-]{0,60}+(?: [^\W\d]{2,20}+){0,3}?)"
    r"(?: [^<>\n]{0,80}=[^<>\n]{0,80})? ?/?[|\uff5c]?(?:[>▷》\uff1e]|&gt;)"
    r"|[\[【](?=(?:/|begin|start|end)|\w++[\]】])/?(?P<word>[^\W\d]{2,20}+(?: [^\W\d]{2,20}+){0,2})[\]】]",
    re.IGNORECASE,
)
_OPENS, _CLOSES = "begin|start|prefix", "end|stop|suffix"
_TAG_NAME = re.compile(
    rf"(?:(?:{_OPENS}|(?P<first>{_CLOSES}))(?:[_▁ -]?of)?(?:[_▁ -]|$|(?=th|reason|text)))?"
    rf"(?P<name>.*?)(?:[_▁ -](?:{_OPENS}|(?P<last>{_CLOSES})))?"
)
_FINAL_CHANNEL = re.compile(r"<\|channel\|>\s*final")  # gpt-oss opens its answer with the reasoning's tag.
_FENCED_REASONING = re.compile(r"```(?:think|thought|reason)\w{0,9}\n((?:[^`]++|`(?!``))*+)(```)?")

_REASONING = re.compile(r"think|thought|reason|analy|scratch|draft|reflect|channel|思")
_ANSWER = re.compile(r"(final[_-]?)?(answer|output|response|result|solution)|final|答案")
_LAYOUT = re.compile(
    r"|s|eos|eot\w*|im|turn|text|sentence|message|return"  # End tokens that a server lets through.
    r"|n|num|numbers?|integers?|values?|items?|list|sequence|row|array|json|data|box"
    r"|p|b|i|br|em|strong|div|span|pre|code|ol|ul|li|table|thead|tbody|tr|th|td"
)


class AnswerText(NamedTuple):
    text: str
    follows_reasoning: bool  # The reasoning has ended, so what follows is no part of it.
    in_unknown_tag: bool  # A tag is still open, and may yet turn out to hold reasoning.
    unknown: str  # What stood between tags that may mean reasoning or the answer.
    unclosed: str  # What followed a reasoning tag that never closed.


def without_reasoning(reply: str) -> AnswerText:
    """Any tag holds reasoning unless it is known to hold the answer or to lay it out.

    A server may put the opening tag in the prompt, so a closing tag alone drops all that came before it.
    """
    reply = _FINAL_CHANNEL.sub("</channel>", reply, count=1)
    reply = _FENCED_REASONING.sub(r"<think>\1</think>", reply, count=MOST_TAGS)
    kept: list[str] = []
    opened: dict[str, int] = {}  # Where in `kept` each open tag began.
    unknown, follows_reasoning, position = "", False, 0

    for tag in itertools.islice(_TAG.finditer(reply), MOST_TAGS):
        kept.append(reply[position : tag.start()])
        position = tag.end()
        name, closes = _name(tag)

        if _ANSWER.fullmatch(name) and not closes and not any(map(_REASONING.search, opened)):
            kept.append("\nFinal answer:\n")
        elif _ANSWER.fullmatch(name) or _LAYOUT.fullmatch(name):
            kept.append(" " if name in ("td", "th") else "\n")
        elif not closes:
            opened.setdefault(name, len(kept))
            kept.append("\n\n")  # It may be a closing tag of a form that we don't know.
        else:
            start = opened.get(name, 0)
            unknown = unknown if _REASONING.search(name) else "".join(kept[start:])
            kept[start:] = ["\n"]
            while opened and next(reversed(opened.values())) >= start:
                opened.popitem()
            follows_reasoning = True

    kept.append(reply[position:])
    end = min((index for name, index in opened.items() if _REASONING.search(name)), default=len(kept))
    text, unclosed = "".join(kept[:end]).strip(), "".join(kept[end:])
    return AnswerText(text, follows_reasoning, bool(opened), unknown, unclosed)


def _name(tag: re.Match[str]) -> tuple[str, bool]:
    """A tag's name, and whether it closes."""
    text, parts = tag[0], _TAG_NAME.fullmatch((tag["name"] or tag["word"]).lower())
    assert parts is not None
    is_mirrored = text.endswith("|>") and not text.startswith("<|")
    has_slash = "/" in text[: text.index(tag["name"] or tag["word"])]
    return parts["name"], has_slash or is_mirrored or bool(parts["first"] or parts["last"])
