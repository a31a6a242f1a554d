"""Token counts that behave like real ones: exact, additive over turns, and different between families."""

import math
import re
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, lru_cache

import bpe_openai
import numpy as np

# The median hidden reasoning at each effort, and its log-normal spread. With no effort there is none.
REASONING_TOKENS = {"minimal": 100, "low": 400, "medium": 1600, "high": 4000, "xhigh": 6000}
REASONING_SPREAD = 0.3

_LONGEST_PIECE = 100_000  # Characters. The library refuses a very long text.


@dataclass(frozen=True, kw_only=True)
class Counting(ABC):
    turn_tokens: int  # What the chat template adds to each turn,
    reply_tokens: int = 0  # and to what the model writes.

    def count(self, text: str) -> int:
        return _remembered_count(self, text)

    @abstractmethod
    def count_anew(self, text: str) -> int: ...


@dataclass(frozen=True)
class ToyTokenizer(Counting):
    letters: int  # A token is up to this many letters, up to three digits, or one mark.

    def count_anew(self, text: str) -> int:
        return len(re.findall(rf"[A-Za-z]{{1,{self.letters}}}|[0-9]{{1,3}}|\S", text))


@dataclass(frozen=True)
class RealTokenizer(Counting):
    """OpenAI's o200k. With a ratio, it stands in for a closed tokenizer that takes that much more."""

    ratio: float = 1

    def count_anew(self, text: str) -> int:
        pieces = (text[start : start + _LONGEST_PIECE] for start in range(0, len(text), _LONGEST_PIECE))
        return round(self.ratio * sum(len(_o200k().encode_ordinary(piece)) for piece in pieces))


@cache
def _o200k() -> bpe_openai.Encoding:
    return bpe_openai.get_encoding("o200k_base")


@lru_cache(maxsize=4096)  # A conversation sends all its turns again with each request.
def _remembered_count(tokenizer: Counting, text: str) -> int:
    return tokenizer.count_anew(text)


_TOYS = {
    "sim-aurora": ToyTokenizer(4, turn_tokens=4),
    "sim-basalt": ToyTokenizer(5, turn_tokens=3),
    "sim-cirrus": ToyTokenizer(7, turn_tokens=6),
    "sim-dune": ToyTokenizer(6, turn_tokens=5),
}

# By the start of a model's name. The first match counts.
_REAL = {
    "gpt-": RealTokenizer(turn_tokens=3, reply_tokens=4),
    "claude-opus-4-8": RealTokenizer(1.42, turn_tokens=5, reply_tokens=3),
    "claude-": RealTokenizer(1.13, turn_tokens=5, reply_tokens=3),
    "gemini-": RealTokenizer(1.1, turn_tokens=2),
}


def tokenizer_of(family: str, model: str = "") -> Counting:
    toys = list(_TOYS.values())
    real = next((each for start, each in _REAL.items() if model.startswith(start)), None)
    return real or _TOYS.get(family) or toys[zlib.crc32(family.encode()) % len(toys)]


def hidden_reasoning(effort: str | None, rng: np.random.Generator) -> int:
    usual = REASONING_TOKENS.get((effort or "").lower())
    return round(rng.lognormal(math.log(usual), REASONING_SPREAD)) if usual else 0
