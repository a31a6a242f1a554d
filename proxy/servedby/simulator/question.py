"""A request to the simulated provider, in any dialect."""

import re

import msgspec

from servedby.fingerprint.challenges import COUNTS
from servedby.fingerprint.numbers import LARGEST, MINIMUM_NUMBERS


class _Part(msgspec.Struct):
    text: str = ""


_Content = str | list[_Part] | None


class _Turn(msgspec.Struct):
    role: str = ""
    content: _Content = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False


class Question(msgspec.Struct):
    model: str
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    system: _Content = None
    instructions: str | None = None
    messages: list[_Turn] = []
    input: str | list[_Turn] = []

    @property
    def texts(self) -> list[str]:
        """All that the model reads, in order."""
        turns = [_Turn("user", self.input)] if isinstance(self.input, str) else self.input
        contents = [self.system, self.instructions, *(turn.content for turn in self.messages + turns)]
        return [_text(content) for content in contents if content] or [""]

    @property
    def count(self) -> int | None:
        """How many numbers the last message asks for. None means that this is no probe."""
        mentioned = [int(digits) for digits in re.findall(r"(?<![0-9])[0-9]{2,4}(?![0-9])", self.texts[-1])]
        counts = [number for number in mentioned if number >= MINIMUM_NUMBERS and number != LARGEST]
        if LARGEST not in mentioned or not counts:
            return None
        return next((count for count in counts if count in COUNTS), counts[0])


def count_tokens(text: str) -> int:
    """A toy tokenizer: up to four letters, up to three digits, or one mark."""
    return len(re.findall(r"[A-Za-z]{1,4}|[0-9]{1,3}|\S", text))


def _text(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)
