"""Finds garbled text: a tokenizer's own marks, chunks that come twice, or one token without end."""

import itertools
import operator
import re
from collections.abc import Sequence

from servedby.replies.result import Damage

EXAMINED = 16_384  # Characters. Damage of these kinds runs through a whole text.

LEAST_MARKS = 3
# A tokenizer writes these in place of a space and a line end. They are also letters in Maltese, where they
# never follow a small letter.
_STAND_INS = {
    " ": re.compile(r"(?<=[^\sA-Z\"'`\[(ĠĊ▁])[Ġ▁]+\w"),
    "\n": re.compile(r"(?<=[^\sA-Z\"'`\[(Ċ])Ċ"),
}
_RAW_BYTE = re.compile(r"<0x[0-9A-F]{2}>|\ufffd+")
_SPECIAL = r"(?:<[|\uff5c][\w▁]{2,30}[|\uff5c]>|<(?:end|start)_of_turn>)"
# Someone who writes about such a token puts it between spaces or quotes, inside a sentence.
_SPECIAL_TOKEN = re.compile(rf"\A\s*{_SPECIAL}(?! )|[\w.!?]{_SPECIAL}|\n{_SPECIAL}\s*\Z")
_QUOTED = re.compile(r"(```|~~~).*?(?:\1|\Z)|`[^`\n]*`", re.DOTALL)

LEAST_DOUBLED = 3  # Different chunks. Honest text repeats a word or a rule now and then.
LEAST_DOUBLED_SHARE = 0.03
LONGEST_CHUNK = 200
DOUBLED_START = 240  # A text that is made of doubled chunks this far is taken to go on so.

LONGEST_TOKEN = 16
ENDLESS_IF_CUT = 48  # Repeats at the end of a reply that never ended by itself,
ENDLESS = 400  # and at the end of any reply.
_LIST_ITEM = re.compile(r"(?=.*\d)(?=.*\D)", re.DOTALL)

_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f…][\"'\u201d\u2019)*_]{0,3}\s*\Z")


def text_damage(text: str, pieces: Sequence[str] = (), *, was_cut: bool = False) -> Damage | None:
    """``pieces`` are the text's chunks, if it was streamed. With ``was_cut``, the model did not end it."""
    if is_endless(text, was_cut=was_cut):
        return Damage.ENDLESS_REPEAT
    if _has_doubled_pieces(pieces[:EXAMINED]) or _is_made_of_doubles(text):
        return Damage.DOUBLED_CHUNKS
    return Damage.TOKENIZER_MARKS if _has_marks(text[-EXAMINED:]) else None


def is_endless(text: str, *, was_cut: bool) -> bool:
    """Whether the text ends in one short unit, over and over. A list of equal numbers can be honest data."""
    repeats = ENDLESS_IF_CUT if was_cut else ENDLESS
    end = len(text) - LONGEST_TOKEN  # The very end may be a full stop, or a part of the unit.
    if end < repeats - LONGEST_TOKEN:
        return False

    last = text[end - LONGEST_TOKEN : end]
    start = text.rfind(last, max(0, end - 2 * LONGEST_TOKEN), end - 1)
    if start < 0:
        return False
    unit = last[start - (end - LONGEST_TOKEN) :]
    return text.endswith(unit * (repeats - LONGEST_TOKEN // len(unit)), 0, end) and not _LIST_ITEM.match(unit)


def ends_a_sentence(text: str) -> bool:
    return bool(_SENTENCE_END.search(text[-LONGEST_TOKEN:]))


def without_quoted(text: str) -> str:
    """The text without its code blocks and inline code, in which anything may be shown."""
    return _QUOTED.sub("`", text)


def _has_marks(text: str) -> bool:
    if text.isascii() and "<" not in text:
        return False

    text = without_quoted(text)
    for real, marks in _STAND_INS.items():
        if len(marks.findall(text)) >= max(LEAST_MARKS, text.count(real)):
            return True
    return len(_RAW_BYTE.findall(text)) >= LEAST_MARKS or bool(_SPECIAL_TOKEN.search(text))


def _has_doubled_pieces(pieces: Sequence[str]) -> bool:
    """Whether a stream sent some of its chunks twice in a row."""
    if sum(map(operator.eq, pieces, pieces[1:])) < LEAST_DOUBLED:
        return False

    runs = [(piece, len(list(run))) for piece, run in itertools.groupby(pieces)]
    doubled = [
        piece for piece, length in runs if length == 2 and sum(map(str.isalnum, piece[:LONGEST_CHUNK])) > 1
    ]
    return len(set(doubled)) >= LEAST_DOUBLED and len(doubled) >= LEAST_DOUBLED_SHARE * len(runs)


def _is_made_of_doubles(text: str) -> bool:
    """Whether the text's start can be cut into chunks that each come twice. It needs no stream."""
    goal = min(len(text) - 2, DOUBLED_START)  # Spaces may have been stripped from the end.
    # These are the places that can be reached from the start, with the different chunks on the way there.
    reached: dict[int, frozenset[str]] = {0: frozenset()}
    waiting = [0]
    while waiting:
        start = waiting.pop()
        if start >= goal:
            return len(reached[start]) >= LEAST_DOUBLED

        # The shortest chunk is tried first, so that one sentence over and over counts as one chunk.
        middle = start + LONGEST_CHUNK + 1
        while (middle := text.rfind(text[start], start + 1, middle)) > 0:
            chunk, end = text[start:middle], 2 * middle - start
            if end not in reached and text.startswith(chunk, middle):
                reached[end] = reached[start] | {chunk}
                waiting.append(end)
    return False
