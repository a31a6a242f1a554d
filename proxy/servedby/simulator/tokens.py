"""Token counts that behave like real ones: exact, additive over turns, and different between families."""

import math
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SHORTEST_CACHED = 1024  # Tokens. OpenAI and Anthropic cache no shorter prompt.
MOST_CACHED = 10_000

# The median hidden reasoning at each effort, and its log-normal spread. With no effort there is none.
REASONING_TOKENS = {"minimal": 100, "low": 400, "medium": 1600, "high": 4000, "xhigh": 6000}
REASONING_SPREAD = 0.3


class ToyTokenizer(NamedTuple):
    letters: int  # A token is up to this many letters, up to three digits, or one mark.
    turn_tokens: int  # What the chat template adds to each turn.

    def count(self, text: str) -> int:
        return len(re.findall(rf"[A-Za-z]{{1,{self.letters}}}|[0-9]{{1,3}}|\S", text))

    def count_turns(self, turns: Sequence[str]) -> list[int]:
        return [self.turn_tokens + self.count(turn) for turn in turns]


_TOKENIZERS = {
    "sim-aurora": ToyTokenizer(4, 4),
    "sim-basalt": ToyTokenizer(5, 3),
    "sim-cirrus": ToyTokenizer(7, 6),
    "sim-dune": ToyTokenizer(6, 5),
}


def tokenizer_of(family: str) -> ToyTokenizer:
    every = list(_TOKENIZERS.values())
    return _TOKENIZERS.get(family) or every[zlib.crc32(family.encode()) % len(every)]


def hidden_reasoning(effort: str | None, rng: np.random.Generator) -> int:
    usual = REASONING_TOKENS.get((effort or "").lower())
    return round(rng.lognormal(math.log(usual), REASONING_SPREAD)) if usual else 0


class PromptCache:
    """Each model remembers the conversations that it has read, turn by turn."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def read(self, model: str, turns: Sequence[str], counts: Sequence[int]) -> int:
        """How many tokens of these turns were cached. From now on they all are."""
        prefixes = [hash((model, *turns[:end])) for end in range(1, len(turns) + 1)]
        cached = sum(count for prefix, count in zip(prefixes, counts, strict=True) if prefix in self._seen)

        if len(self._seen) > MOST_CACHED:
            self._seen.clear()
        self._seen.update(prefixes)
        return cached if cached >= SHORTEST_CACHED else 0
