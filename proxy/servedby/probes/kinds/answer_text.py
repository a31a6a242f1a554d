"""An answer as it arrives: what is reasoning, and how long the list is, at a cost linear in the text."""

import itertools
import re
import string

from servedby.fingerprint.numbers import LARGEST, parse_numbers

_TAG = re.compile(r"<(/?)think(?:ing)?>")
_LONGEST_TAG = len("</thinking>")

# Several times the longest list that a challenge may ask for. Past it, the list alone is kept.
MOST_KEPT_CHARACTERS = 32 * 1024


class AnswerText:
    """Inline reasoning may lack its opening tag, so a closing tag discards all that came before it."""

    def __init__(self) -> None:
        self._recent = ""  # A tag may be cut between pieces.
        self._restart(thinking=False)

    def _restart(self, *, thinking: bool) -> None:
        self._thinking = thinking
        self._pieces: list[str] = []
        self._digits = ""
        self._current: list[int] = []
        self._longest = self._current

    @property
    def count(self) -> int:
        """The length of the longest list, without a last number that may be unfinished."""
        return len(self._longest)

    def add(self, piece: str) -> None:
        window = self._recent + piece
        for tag in _TAG.finditer(window):
            self._restart(thinking=not tag[1])
            piece = window[tag.end() :]
            self._recent = ""
        self._recent = (self._recent + piece)[1 - _LONGEST_TAG :]

        if not self._thinking:
            self._pieces.append(piece)
            self._extend_lists(piece)

    def text(self, *, finished: bool) -> str:
        """The answer so far, of bounded size. Digits at the end of an unfinished one are dropped."""
        if finished:
            self._extend_lists(" ")

        text = "".join(self._pieces)
        if len(text) > MOST_KEPT_CHARACTERS:
            return ", ".join(map(str, self._longest[: MOST_KEPT_CHARACTERS // len(f"{LARGEST}, ")]))
        return text if finished else text.rstrip(string.digits)

    def _extend_lists(self, piece: str) -> None:
        text = self._digits + piece
        settled = text.rstrip(string.digits)
        # One digit more than the largest value has is enough to rule a run of digits out.
        self._digits = text[len(settled) :].lstrip("0")[: len(str(LARGEST)) + 1]

        for is_word, characters in itertools.groupby(settled, str.isalpha):
            if is_word:
                self._current = []
                continue

            self._current += parse_numbers("".join(characters))
            if len(self._current) > len(self._longest):
                self._longest = self._current
