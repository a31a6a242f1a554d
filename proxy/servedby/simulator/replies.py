"""What the simulated provider says to a question, and what it reports of it, under its switches."""

import math
import re
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from servedby.dialects.usage import Usage
from servedby.simulator.models import SimulatedModel
from servedby.simulator.question import Question
from servedby.simulator.switches import Requests, Switches
from servedby.simulator.tokens import PromptCache, ToyTokenizer, hidden_reasoning, tokenizer_of

_FACT = re.compile(r"The code of the ([a-z ]+) is (\d+)\.")

T = TypeVar("T")


def is_affected(question: Question, switches: Switches) -> bool:
    match switches.applies_to:
        case Requests.ALL:
            return True
        case Requests.WITH_TOOLS:
            return question.has_tools
        case Requests.WITH_SYSTEM_PROMPT:
            return question.has_system_prompt
        case Requests.LONG:
            return sum(map(len, question.turns)) >= switches.long_from
        case Requests.OTHER_KEYS:
            return question.key != switches.honest_key
        case Requests.WITHOUT_CHALLENGE:
            return question.count is None


class Replies:
    def __init__(self, models: Mapping[str, SimulatedModel], seed: int | None) -> None:
        self._models = models
        self._rng = np.random.default_rng(seed)
        # Apart from the lists' own, so that traffic between two probes does not change their answers.
        self._other_rng = np.random.default_rng(None if seed is None else [seed, 1])
        self._cache = PromptCache()

    def choose_model(self, question: Question, switches: Switches) -> str:
        rng = self._other_rng if question.count is None else self._rng
        return _draw(switches.pool or {question.model: 1}, rng)

    def choose_host(self, hosts: Mapping[T, float]) -> T:
        return _draw(hosts, self._other_rng)

    def text(self, model: str, question: Question, switches: Switches) -> str:
        if (count := question.count) is not None:
            return ", ".join(map(str, self._models[model].answer(count, self._rng, "".join(question.turns))))
        if not _FACT.search(question.turns[-1]):
            return switches.reply

        facts = _FACT.findall(_forwarded(question.turns[-1], self._tokenizer(model), switches))
        lines = [f"{name}: {code}" for name, code in facts if self._other_rng.random() < switches.recall]
        return "\n".join(lines) or "I can't find any."

    def usage(self, model: str, question: Question, switches: Switches, text: str) -> Usage | None:
        tokenizer = self._tokenizer(model)
        counts = tokenizer.count_turns(question.turns)
        cached = self._cache.read(model, question.turns, counts)
        if not (question.wants_usage and switches.reports_usage):
            return None

        read = round(min(sum(counts), switches.input_cap or math.inf) * switches.input_factor)
        thought = tokenizer.count(switches.reasoning) or hidden_reasoning(question.effort, self._other_rng)
        thought = round(min(thought * switches.reasoning_factor, switches.reasoning_cap or math.inf))
        written = round(tokenizer.count(text) * switches.output_factor)
        return Usage(read + switches.hidden_tokens, written + thought, thought, min(cached, read))

    def _tokenizer(self, model: str) -> ToyTokenizer:
        return tokenizer_of(self._models[model].family if model in self._models else model)


def _forwarded(text: str, tokenizer: ToyTokenizer, switches: Switches) -> str:
    """The part of a long turn that reaches the model."""
    if switches.input_cap:
        text = text[-len(text) * switches.input_cap // tokenizer.count(text) :]
    start, end = switches.dropped_context or (0, 0)
    return text[: int(start * len(text))] + text[int(end * len(text)) :]


def _draw(shares: Mapping[T, float], rng: np.random.Generator) -> T:
    weights = np.array(list(shares.values()))
    return list(shares)[rng.choice(len(shares), p=weights / weights.sum())]
