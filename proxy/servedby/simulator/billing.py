"""What the simulated provider bills for an exchange: its counts, its cache, and tricks with both."""

import math
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from servedby.simulator.output import Output
from servedby.simulator.question import PromptPiece, Question, Speaker
from servedby.simulator.replies import written_tokens
from servedby.simulator.switches import Host, StatedPrice, Switches
from servedby.simulator.tokens import Counting

IMAGE_TOKENS = 1200
SHORTEST_CACHED = 1024  # Tokens. OpenAI and Anthropic cache no shorter prompt.
CACHE_STEP = 1024  # Characters. A cache that needs no marks can end within a block, at a multiple of this.
MOST_CACHED = 500_000

_KEEPS_REASONING = "claude-opus-"  # Other models drop their earlier reasoning at a user's turn.


class Bill(msgspec.Struct, frozen=True, kw_only=True):
    new_input: int  # Neither read from the cache nor written to it.
    cache_read: int = 0
    cache_write: int = 0
    visible_output: int
    reasoning: int
    cost: float | None = None

    @property
    def input(self) -> int:
        return self.new_input + self.cache_read + self.cache_write

    @property
    def output(self) -> int:
        return self.visible_output + self.reasoning


class _Prefix(NamedTuple):
    digest: int
    tokens: int
    is_marked: bool


class Billing:
    def __init__(self, clock: Callable[[], float], seed: int | None) -> None:
        self._clock = clock
        self._rng = Random(seed)
        self._expiry: dict[int, float] = {}  # Of each cached prefix. Each model has its own at each host.

    def usage(
        self,
        model: str,
        tokenizer: Counting,
        host: Host,
        question: Question,
        switches: Switches,
        reply: Output,
    ) -> Bill:
        blocks = _blocks_read(model, question, switches)
        prefixes = list(_prefixes(hash((model, host)), blocks, tokenizer, switches.tool_tokens.get(host, 0)))
        needs_marks = model.startswith("claude") or any(block.is_marked for block in blocks)
        read, written = self._use_cache(prefixes, switches, needs_marks=needs_marks)

        def billed(tokens: int) -> int:
            """A hidden prompt stands first, so it is a part of any prefix."""
            padded = round(min(tokens, switches.input_cap or math.inf) * switches.input_factor)
            return padded + switches.hidden_tokens if tokens else 0

        whole = billed(prefixes[-1].tokens) if prefixes else 0
        usage = Bill(
            new_input=whole - billed(read + written),
            cache_read=billed(read),
            cache_write=billed(read + written) - billed(read),
            visible_output=round(written_tokens(reply, tokenizer) * switches.output_factor),
            reasoning=round(reply.reasoning_tokens * switches.billed_reasoning_factor),
        )
        return _with_cost(_with_cache_tricks(usage, switches), switches.price, switches.cost_factor)

    def _use_cache(
        self, prefixes: list[_Prefix], switches: Switches, *, needs_marks: bool
    ) -> tuple[int, int]:
        """How many tokens are read from the cache, and how many are billed as written to it."""
        kept = [
            each
            for each in prefixes
            if each.tokens >= SHORTEST_CACHED and (each.is_marked or not needs_marks)
        ]
        if not kept or not switches.cache_life:
            return 0, 0

        now, end = self._clock(), kept[-1].tokens
        hits = [each for each in prefixes if each.tokens <= end and self._expiry.get(each.digest, now) > now]
        is_lost = self._rng.random() < switches.lost_cache_share
        read = hits[-1].tokens if hits and not is_lost else 0

        if len(self._expiry) > MOST_CACHED:
            self._expiry.clear()
        self._expiry.update((each.digest, now + switches.cache_life) for each in (*hits, *kept))
        return read, end - read if needs_marks else 0


def _blocks_read(model: str, question: Question, switches: Switches) -> list[PromptPiece]:
    keeps_reasoning = question.keeps_reasoning or model.startswith(_KEEPS_REASONING)
    earlier = 0 if keeps_reasoning else len(question.blocks) - len(question.since(Speaker.USER))
    return [
        replace(block, reasoning_tokens=0) if block.reasoning_tokens and place < earlier else block
        for place, block in enumerate(question.blocks)
        if not (switches.drops_images and block.is_image)
        and not (switches.drops_system_prompt and block.role is Speaker.SYSTEM)
    ]


def _prefixes(
    digest: int, blocks: Sequence[PromptPiece], tokenizer: Counting, tool_tokens: int
) -> Iterator[_Prefix]:
    """Each place at which a cached prefix can end. The last is the whole input."""
    total = 0
    for block in blocks:
        total += tokenizer.turn_tokens * block.opens_turn + tool_tokens * (block.role is Speaker.TOOLS)
        total += block.reasoning_tokens + IMAGE_TOKENS * block.is_image
        digest = hash((digest, block.role, total))

        text, tokens = block.text, tokenizer.count(block.text)
        for start in range(0, len(text) or 1, CACHE_STEP):
            end = start + CACHE_STEP
            digest = hash((digest, text[start:end]))
            if end < len(text):
                yield _Prefix(digest, total + tokens * end // len(text), False)
        total += tokens
        yield _Prefix(digest, total, block.is_marked)


def _with_cache_tricks(usage: Bill, switches: Switches) -> Bill:
    if switches.bills_reads_as_writes:
        return replace(usage, cache_read=0, cache_write=usage.cache_read + usage.cache_write)
    if switches.counts_input_twice:
        return replace(usage, new_input=usage.input)
    if switches.leaves_cache_out:
        return replace(usage, new_input=usage.new_input + usage.cache_write, cache_read=0, cache_write=0)
    return usage


def _with_cost(usage: Bill, price: StatedPrice | None, factor: float) -> Bill:
    if price is None:
        return usage
    millionths = (
        usage.new_input * price.input
        + usage.cache_read * (price.input if price.cached_input is None else price.cached_input)
        + usage.cache_write * (price.input if price.cache_write is None else price.cache_write)
        + usage.output * price.output
    )
    return replace(usage, cost=factor * millionths / 1e6)
