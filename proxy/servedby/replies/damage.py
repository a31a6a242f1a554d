"""Finds garbled text: a tokenizer's own marks, chunks that come twice, or one token without end."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Collection, Sequence

from servedby.dialects.prompt import Prompt
from servedby.replies.result import Damage

EXAMINED = 16_384  # Characters. Damage of these kinds runs through a whole text.

LEAST_MARKS = 3
# A tokenizer writes these in place of a space and a line end. They are also capital letters in Maltese, where
# they start a word or follow an article's hyphen.
_STAND_INS = {
    " ": re.compile(r"(?<=[^\sA-Z\"'`\[(|ĠĊ▁-])[Ġ▁]+[\w\"(\[{]"),
    "\n": re.compile(r"(?<=[^\sA-Z\"'`\[(|Ċ-])Ċ"),
}
# A byte that was not decoded, or a character whose bytes are each written as a letter, as in "âĢĻ".
_RAW_BYTES = re.compile(r"(?<! )<0x[0-9A-F]{2}>|\ufffd+|(?:[à-ï][¡-¿Ģ-Ń]|[ÐÑ])[¡-¿Ģ-Ń]")
_SPECIAL_TOKEN = re.compile(
    r"""
      <(?:[|\uff5c]?[\w▁]{2,40}[|\uff5c]|/[sw]|(?:\w+:)?(?:[be]os|pad|unk)|(?:end|start)_of_turn)>
    | <(?:unused|ctrl|SPECIAL_|extra_id_)\d{1,6}> | \[(?:PAD\d*\]|UNK\]|/INST\]|e~\[)
    """,
    re.VERBOSE,
)
# A token that leaks stands where a turn starts or ends. Someone who writes about one sets it in a sentence,
# a list or a string, so that a word leads up to it or the line goes on after it.
_BEFORE_A_MENTION = re.compile(r"(?:[\w,:|*#-] |[=\uff1a]|[:>]\n+)\Z")
_AFTER_A_MENTION = re.compile(r"[^\s0-9A-Za-z<\[]")
MOST_TOKENS = 20
_QUOTED = re.compile(r"(```|~~~).*?(?:\1|\Z)|`[^`\n]*`|\n> [^\n]*|\n(?:\n(?: {4}|\t)[^\n]*)+", re.DOTALL)

# Honest text repeats a word now and then. So it takes this many different chunks, with this many words.
LEAST_DOUBLED = 3
LEAST_DOUBLED_WORDS = 5
LEAST_DOUBLED_SHARE = 0.03
MOST_LONGER_RUNS = 0.2  # For each pair. Sorted data also has runs of three and more, and a relay makes none.
LONGEST_CHUNK = 200
SHORTEST_DOUBLED = 20  # A shorter text, such as the rhyme scheme AABBCCDD, can be so by design.
DOUBLED_START = 240  # A text that is made of doubled chunks this far is taken to go on so.
_TWO_LETTERS = re.compile(r"[^\W_]{2}")

LONGEST_TOKEN = 16
ENDLESS = 400  # Repeats. Rules, padding and rows of equal values are shorter.
ENDLESS_WORD = 48  # Prose never repeats a word so often, so this is enough in a reply that was cut.
CLOSINGS = ("```", "}", "]", ">", "|")  # Code, JSON, markup and tables end in these.

_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f…][\"'\u201d\u2019)*_]{0,3}\s*\Z")


def text_damage(
    text: str, pieces: Sequence[str] = (), prompt: Prompt | None = None, *, was_cut: bool = False
) -> Damage | None:
    """``pieces`` are the text's chunks, if it was streamed. With ``was_cut``, the model did not end it."""
    if is_endless(text, was_cut=was_cut):
        return Damage.ENDLESS_REPEAT
    if _has_doubled_pieces(pieces[:EXAMINED]) or _is_made_of_doubles(text):
        return Damage.DOUBLED_CHUNKS
    mark = _mark_in(text[-EXAMINED:])
    return Damage.TOKENIZER_MARKS if mark and not (prompt and mark in shown_by(prompt)) else None


def is_endless(text: str, *, was_cut: bool) -> bool:
    """Whether the text ends in one short unit, over and over, and that is not honest data."""
    end = max(len(text) - LONGEST_TOKEN, 0)  # The very end may be a full stop, or a part of the unit.
    unit = _repeated_unit(text[max(end - 2 * LONGEST_TOKEN, 0) : end])
    if not unit:
        return False

    # Numbers may be equal at any length, and so may the items of a structure that the model went on to close.
    is_numeric = any(map(str.isdigit, unit))
    is_closed = text.rstrip().endswith(tuple(each for each in CLOSINGS if each not in unit))
    if (is_numeric and not unit.isdigit()) or (not was_cut and (is_numeric or is_closed)):
        return False

    is_word = len(unit) > 2 and " " in unit and unit.replace(" ", "").isalpha()
    repeats = ENDLESS_WORD if was_cut and is_word else ENDLESS
    return text.endswith(unit * (repeats - LONGEST_TOKEN // len(unit)), 0, end)


def _repeated_unit(tail: str) -> str:
    """The shortest unit that repeats through the last ``LONGEST_TOKEN`` characters, if there is one."""
    earlier = tail.rfind(tail[-LONGEST_TOKEN:], 0, -1)
    return tail[earlier + LONGEST_TOKEN :] if earlier >= 0 else ""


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

    tokens = itertools.islice(_SPECIAL_TOKEN.finditer(text), MOST_TOKENS)
    return next((token[0] for token in tokens if not _is_meant(token, text)), "")


def _is_meant(token: re.Match[str], text: str) -> bool:
    before, after = text[max(token.start() - 2, 0) : token.start()], text[token.end() : token.end() + 1]
    starts_a_sentence = after == " " and not before[-1:].strip()
    if starts_a_sentence or _BEFORE_A_MENTION.search(before) or _AFTER_A_MENTION.match(after):
        return True

    # One of a pair is a tag of XML, or ends reasoning that was left in the text.
    mark = token[0]
    partners = {mark.replace("</", "<"), f"</{mark[1:]}", f"<|{mark[1:-2]}>"} - {mark}
    return any(each in text for each in partners)


def _has_doubled_pieces(pieces: Sequence[str]) -> bool:
    """Whether a stream sent some of its chunks twice in a row.

    Labels, table cells and DNA come back all through a text, and often have an equal neighbour. So only the
    chunks that stand in one place count.
    """
    if sum(map(operator.eq, pieces, pieces[1:])) < LEAST_DOUBLED:
        return False

    runs = [(piece, len(list(run))) for piece, run in itertools.groupby(pieces) if _TWO_LETTERS.search(piece)]
    places = Counter(piece for piece, _ in runs)
    lengths = {piece: length for piece, length in runs if places[piece] == 1}
    doubled = [piece for piece, length in lengths.items() if length == 2]
    return (
        _are_beyond_chance(doubled)
        and len(doubled) >= LEAST_DOUBLED_SHARE * len(lengths)
        and sum(length > 2 for length in lengths.values()) < MOST_LONGER_RUNS * len(doubled)
    )


def _are_beyond_chance(doubled: Collection[str]) -> bool:
    """Data may double a few of its items, but not a word and also the full stop after it."""
    words = sum(len(chunk.split()) or 1 for chunk in doubled)
    is_sentence = any(map(_TWO_LETTERS.search, doubled)) and any(map(_SENTENCE_END.fullmatch, doubled))
    return len(doubled) >= LEAST_DOUBLED and (words >= LEAST_DOUBLED_WORDS or is_sentence)


def _is_made_of_doubles(text: str) -> bool:
    """Whether the text's start can be cut into chunks that each come twice. It needs no stream."""
    if len(text) < SHORTEST_DOUBLED:
        return False

    goal = len(text[:DOUBLED_START].rstrip())
    # A search by depth. Each place that can be reached comes with the different chunks on the way there.
    waiting, visited = [(0, frozenset[str]())], set[int]()
    while waiting:
        start, chunks = waiting.pop()
        if start >= goal:
            return _are_beyond_chance(chunks)
        if start in visited:
            continue
        visited.add(start)

        # The shortest chunk is tried first, so that one sentence over and over counts as one chunk.
        middle = start + LONGEST_CHUNK + 1
        while (middle := text.rfind(text[start], start + 1, middle)) > 0:
            if text.startswith(chunk := text[start:middle], middle):
                waiting.append((middle + len(chunk), chunks | {chunk}))
    return False
