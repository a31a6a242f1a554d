"""Finds garbled text: a tokenizer's own marks, chunks that come twice, or one token without end."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Sequence

from servedby.dialects.prompt import Prompt
from servedby.replies.result import Damage

EXAMINED = 16_384  # Characters. Damage of these kinds runs through a whole text.

LEAST_MARKS = 3
# A tokenizer writes these in place of a space and a line end. They are also letters in Maltese, where they
# never follow a small letter.
_STAND_INS = {
    " ": re.compile(r"(?<=[^\sA-Z\"'`\[(ĠĊ▁])[Ġ▁]+[\w\"(\[{]"),
    "\n": re.compile(r"(?<=[^\sA-Z\"'`\[(Ċ])Ċ"),
}
# A byte that was not decoded, or a character whose bytes are each written as a letter, as in "âĢĻ".
_RAW_BYTES = re.compile(r"<0x[0-9A-F]{2}>|\ufffd+|(?:[à-ï][¡-¿Ģ-Ń]|[ÐÑ])[¡-¿Ģ-Ń]")
_SPECIAL_TOKEN = re.compile(
    r"""
      <(?:[|\uff5c]?[\w▁]{2,40}[|\uff5c]|/[sw]|(?:\w+:)?(?:[be]os|pad|unk)|(?:end|start)_of_turn)>
    | <(?:unused|ctrl|SPECIAL_|extra_id_)\d{1,6}> | \[(?:PAD\d*\]|UNK\]|/INST\]|e~\[)
    """,
    re.VERBOSE,
)
# Someone who writes about such a token puts it after a word and a space, or in quotes or brackets.
_BEFORE_A_MENTION = re.compile(r"""(?:[\w,:|*-] |[\s(\[{]["'\u201c]|[(\[{=*]|[:>]\n+)\Z""")
MOST_TOKENS = 20
_QUOTED = re.compile(r"(```|~~~).*?(?:\1|\Z)|`[^`\n]*`|\n> [^\n]*", re.DOTALL)

LEAST_DOUBLED = 3  # Different chunks. Honest text repeats a word or a rule now and then.
LEAST_DOUBLED_SHARE = 0.03
TIMES_CHANCE = 5  # A text of few different chunks, such as DNA, has many equal neighbours by chance.
NEARLY_ALL = 0.9  # Chance never doubles so many.
LONGEST_CHUNK = 200
SHORTEST_DOUBLED = 20  # A shorter text, such as the rhyme scheme AABBCCDD, can be so by design.
DOUBLED_START = 240  # A text that is made of doubled chunks this far is taken to go on so.
_TWO_LETTERS = re.compile(r"[^\W_]{2}")

LONGEST_TOKEN = 16
ENDLESS_IF_CUT = 48  # Repeats at the end of a reply that never ended by itself,
ENDLESS = 400  # and at the end of any reply.
_LIST_ITEM = re.compile(r"(?=.*\d)(?=.*\D)", re.DOTALL)

_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f…][\"'\u201d\u2019)*_]{0,3}\s*\Z")


def text_damage(
    text: str, pieces: Sequence[str] = (), prompt: Prompt | None = None, *, was_cut: bool = False
) -> Damage | None:
    """``pieces`` are the text's chunks, if it was streamed. With ``was_cut``, the model did not end it."""
    if is_endless(text, was_cut=was_cut):
        return Damage.ENDLESS_REPEAT
    if _has_doubled_pieces(pieces[:EXAMINED]) or (
        len(text) >= SHORTEST_DOUBLED and _is_made_of_doubles(text)
    ):
        return Damage.DOUBLED_CHUNKS
    mark = _mark_in(text[-EXAMINED:])
    return Damage.TOKENIZER_MARKS if mark and not (prompt and mark in shown_by(prompt)) else None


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
    """The text without its code and its quoted lines, in which anything may be shown."""
    return _QUOTED.sub("`", text)


def shown_by(prompt: Prompt) -> str:
    """The text of a request's last turn. A reply that repeats something odd from it is not at fault."""
    last = prompt.turn(-1) if prompt.raw_turns else prompt.system
    return "\n".join((*last.results, *last.texts))


def _mark_in(text: str) -> str:
    """One of a tokenizer's own marks, if the text has them where they can't be meant."""
    if text.isascii() and "<" not in text and "[" not in text:
        return ""

    # Where no space is left, the marks run through any code too.
    text = without_quoted(text) if " " in text else text
    if not text.isascii():
        for real, marks in _STAND_INS.items():
            if len(found := marks.findall(text)) >= max(LEAST_MARKS, text.count(real)):
                return str(found[0][0])
    if ("<0x" in text or not text.isascii()) and len(found := _RAW_BYTES.findall(text)) >= LEAST_MARKS:
        return str(found[0][:1] if found[0].startswith("\ufffd") else found[0])

    for token in itertools.islice(_SPECIAL_TOKEN.finditer(text), MOST_TOKENS):
        mark, start = token[0], token.start()
        is_mention = _BEFORE_A_MENTION.search(text[max(start - 2, 0) : start]) or (
            text.startswith(" ", token.end()) and not text[max(start - 1, 0) : start].strip()
        )
        # One of a pair is a tag of XML, or ends reasoning that was left in the text.
        partners = {mark.replace("</", "<"), f"</{mark[1:]}", f"<|{mark[1:-2]}>"} - {mark}
        if not (is_mention or any(each in text for each in partners)):
            return mark
    return ""


def _has_doubled_pieces(pieces: Sequence[str]) -> bool:
    """Whether a stream sent some of its chunks twice in a row."""
    if sum(map(operator.eq, pieces, pieces[1:])) < LEAST_DOUBLED:
        return False

    runs = [(piece, len(list(run))) for piece, run in itertools.groupby(pieces)]
    words = [(piece, length) for piece, length in runs if _TWO_LETTERS.search(piece)]
    doubled = [piece for piece, length in words if length == 2]
    by_chance = sum(count * (count - 1) for count in Counter(piece for piece, _ in words).values()) / len(
        runs
    )
    least = max(LEAST_DOUBLED_SHARE * len(runs), min(TIMES_CHANCE * by_chance, NEARLY_ALL * len(words)))
    return len(set(doubled)) >= LEAST_DOUBLED and len(doubled) >= least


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
