"""Counts the tokens of a text, with one of OpenAI's public vocabularies or an open model's own file.

Nothing is loaded before it is first needed.
"""

import functools
import importlib.util
import string
import time
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from servedby.errors import UserError
from servedby.files import MIB, read_text

Count = Callable[[str], int]

YARDSTICK = "o200k_base"
OLDER_VOCABULARY = "cl100k_base"

MOST_FILE_BYTES = 128 * MIB  # The largest tokenizers take about 35 MB.

# The public tokenizer holds the GIL, so it gets half a millisecond's work at a time. A cut adds a token.
_SLICE_CHARACTERS = 20_000

# A reply comes back as a turn, and many conversations begin alike, so the counts of long texts are kept.
_SHORTEST_KEPT = 100
_MOST_KEPT = 10_000

_SAMPLE_CHARACTERS = 600  # A text's style is judged by this much of its middle.
_DIGITS_AND_CAPITALS = (string.digits + string.ascii_uppercase).encode()
_CODE_SIGNS = b"{}[]()<>=;_/\\|\n\t"
_MOST_DIGITS_AND_CAPITALS = 0.25  # Code with line numbers has less. Tables, hashes and proteins have more.
_MOST_SIGNS_IN_PROSE = 0.04
_MOST_DISAGREEMENT = 1.08  # Of the two public vocabularies. On languages other than English it is higher.


class Tokens(NamedTuple):
    """`code` and `unusual` are parts of `all`. The rest is English prose."""

    all: int = 0
    code: int = 0
    unusual: int = 0  # Text on which tokenizers differ widely, such as digits or another language.


class Tokenizer:
    """Only one thread at a time may use it."""

    def __init__(self, count: Count, *, is_yardstick: bool) -> None:
        """A yardstick stands in for a closed tokenizer, so the style of each text matters."""
        self._count = count
        self._is_yardstick = is_yardstick
        self._kept: dict[int, Tokens] = {}

    def count(self, text: str) -> Tokens:
        if len(text) < _SHORTEST_KEPT:
            return self._measure(text)

        digest = xxh3_64_intdigest(text.encode())
        tokens = self._kept.pop(digest) if digest in self._kept else self._measure(text)
        self._kept[digest] = tokens
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return tokens

    def _measure(self, text: str) -> Tokens:
        tokens = self._count(text[:_SLICE_CHARACTERS])
        for start in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            time.sleep(0)  # Hand the GIL to the event loop, if it waits.
            tokens += self._count(text[start : start + _SLICE_CHARACTERS])
        return self._styled(text, tokens) if self._is_yardstick else Tokens(tokens)

    def _styled(self, text: str, tokens: int) -> Tokens:
        start = max(len(text) - _SAMPLE_CHARACTERS, 0) // 2
        sample = text[start : start + _SAMPLE_CHARACTERS]
        data = sample.encode()
        if _share(_DIGITS_AND_CAPITALS, data) > _MOST_DIGITS_AND_CAPITALS:
            return Tokens(tokens, unusual=tokens)

        is_code = _share(_CODE_SIGNS, data) > _MOST_SIGNS_IN_PROSE
        if not (sample.isascii() and (is_code or " the " in sample)):  # It may be another language.
            sampled = tokens if len(sample) == len(text) else self._count(sample)
            if _public(OLDER_VOCABULARY)(sample) > _MOST_DISAGREEMENT * sampled + 1:
                return Tokens(tokens, unusual=tokens)
        return Tokens(tokens, code=tokens if is_code else 0)


def tokenizer_for(vocabulary: str | None, file: Path | None) -> Tokenizer:
    """With neither, the model's tokenizer is closed, and the yardstick stands in for it."""
    if file:
        return Tokenizer(load_tokenizer(file), is_yardstick=False)
    return Tokenizer(_public(vocabulary or YARDSTICK), is_yardstick=vocabulary is None)


def load_tokenizer(path: Path) -> Count:
    """Read a Hugging Face `tokenizer.json`, or raise UserError. The library releases the GIL as it works."""
    import tokenizers

    tokenizers.set_max_threads(1)
    try:
        compiled = tokenizers.Tokenizer.from_str(read_text(path, MOST_FILE_BYTES)).compile()
    except ValueError as error:
        raise UserError(f"{path}: not a Hugging Face tokenizer.json: {error}") from None
    return lambda text: len(compiled.encode(text, add_special_tokens=False, padding=None, truncation=None))


@functools.cache
def _public(vocabulary: str) -> Count:
    """Loading holds the GIL once, for some tens of milliseconds.

    The package's Python half would take ten times as long and 45 MB, to build tables that counting never
    uses. So only its compiled module is loaded.
    """
    package = importlib.util.find_spec("bpe_openai")
    spec = package and PathFinder.find_spec("bpe_openai._bindings", package.submodule_search_locations)
    if not (spec and spec.loader):
        raise ImportError("bpe-openai is not installed")

    bindings = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bindings)
    count: Count = bindings.tokenizer_for_encoding(vocabulary).count
    return count


def _share(members: bytes, data: bytes) -> float:
    return 1 - len(data.translate(None, members)) / len(data) if data else 0.0
