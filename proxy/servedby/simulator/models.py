"""Simulated language models that write lists of "random" integers, each with habits of its own.

The habits are the kinds that real models show: favourite values and last digits, a stock opening,
a reluctance to repeat and a taste for long steps. A family shares most of them, and twins nearly all.
The habits vary a little with each answer and each wording, so that one answer is seldom proof.
"""

import re
import zlib
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from servedby.fingerprint.numbers import LARGEST, Numbers

# A model's habits are one vector of standard normal traits, cut into these parts.
VALUES = slice(0, LARGEST)
OPENING = slice(VALUES.stop, VALUES.stop + LARGEST)
LAST_DIGITS = slice(OPENING.stop, OPENING.stop + 10)
RANGES = slice(LAST_DIGITS.stop, LAST_DIGITS.stop + 8)
STEPS = slice(RANGES.stop, RANGES.stop + 12)
REPEATS = STEPS.stop
TRAITS = REPEATS + 1

# How strongly each part bends the choice of the next number, in log odds.
VALUE_WEIGHT = 0.8
OPENING_WEIGHT = 1.6
LAST_DIGIT_WEIGHT = 0.35
RANGE_WEIGHT = 0.15
STEP_WEIGHT = 0.45

# Where the spread of a trait comes from. Families and their members lie about as far apart as real ones.
SHARED_SPREAD = 0.7
FAMILY_SPREAD = 0.6
MEMBER_SPREAD = 0.4
TWIN_SPREAD = 0.03
WORDING_SPREAD = 0.2
ANSWER_SPREAD = 0.45

# A real model seldom writes a value this close to the last one.
SMALL_STEP = 36
SMALL_STEP_CHANCE = 0.05

# The stock opening lasts about this many numbers.
OPENING_LENGTH = 24

# The log odds of writing a value again, for a model with no leaning either way.
REPEAT_LOG_ODDS = -2.0

MODELS_PER_FAMILY = 4

_VALUES = np.arange(1, LARGEST + 1)
_LAST_DIGIT_OF = _VALUES % 10
_RANGE_OF = (_VALUES - 1) * (RANGES.stop - RANGES.start) // LARGEST
_STEP_BIN_OF = np.arange(2 * LARGEST) * (STEPS.stop - STEPS.start) // (2 * LARGEST)
_LEAPING = np.where(np.abs(np.arange(2 * LARGEST) - LARGEST) <= SMALL_STEP, SMALL_STEP_CHANCE, 1.0)

Traits = NDArray[np.float64]


@dataclass(frozen=True)
class SimulatedModel:
    id: str
    family: str
    family_name: str
    display_name: str
    traits: Traits = field(repr=False, compare=False)

    def answer(
        self, count: int, rng: np.random.Generator, prompt: str = "", spread: float = ANSWER_SPREAD
    ) -> Numbers:
        """Write `count` numbers. The prompt's wording, though not its digits, shifts the habits."""
        traits = self.traits + spread * rng.standard_normal(TRAITS)
        if prompt:
            traits += WORDING_SPREAD * _traits(f"{self.family} reads {re.sub(r'[0-9]+', '', prompt)}")

        liking = (
            VALUE_WEIGHT * traits[VALUES]
            + LAST_DIGIT_WEIGHT * traits[LAST_DIGITS][_LAST_DIGIT_OF]
            + RANGE_WEIGHT * traits[RANGES][_RANGE_OF]
        )
        writer = _Writer(traits, rng)
        writer.write_up_to(min(count, OPENING_LENGTH), liking + OPENING_WEIGHT * traits[OPENING])
        writer.write_up_to(count, liking)

        return tuple(writer.numbers)


class _Writer:
    """Rejection sampling: a value is drawn by its weight, and may be rejected for its step or a repeat."""

    def __init__(self, traits: Traits, rng: np.random.Generator) -> None:
        steps = np.exp(STEP_WEIGHT * traits[STEPS])

        self.numbers: list[int] = []
        self._rng = rng
        self._step_chance: list[float] = ((steps / steps.max())[_STEP_BIN_OF] * _LEAPING).tolist()
        self._repeat_chance = float(1 / (1 + np.exp(-REPEAT_LOG_ODDS - traits[REPEATS] / 2)))
        self._value_chance = [1.0] * (LARGEST + 1)

    def write_up_to(self, count: int, liking: Traits) -> None:
        numbers, step_chance, value_chance = self.numbers, self._step_chance, self._value_chance
        weights = np.exp(liking)

        while (missing := count - len(numbers)) > 0:
            # Drawn in bulk, because a call into numpy for each number would be ten times slower.
            proposals = np.repeat(_VALUES, self._rng.multinomial(4 * missing + 16, weights / weights.sum()))
            self._rng.shuffle(proposals)
            chances = self._rng.random(len(proposals))
            last = numbers[-1] if numbers else LARGEST // 2

            for value, chance in zip(proposals.tolist(), chances.tolist(), strict=True):
                if chance < value_chance[value] * step_chance[value - last + LARGEST]:
                    numbers.append(value)
                    value_chance[value] = self._repeat_chance
                    last = value

        del numbers[count:]


@lru_cache(maxsize=256)
def _traits(name: str) -> Traits:
    """Traits that depend on the name alone, so that every process agrees on them."""
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(TRAITS)


def _model(family: str, member: str, *, twin_of: str | None = None, seed: int = 0) -> SimulatedModel:
    traits = (
        SHARED_SPREAD * _traits("every model")
        + FAMILY_SPREAD * _traits(f"{seed} {family}")
        + MEMBER_SPREAD * _traits(f"{seed} {family} {twin_of or member}")
    )
    if twin_of:
        traits = traits + TWIN_SPREAD * _traits(f"{seed} {family} {member}")

    return SimulatedModel(
        id=f"sim-{family}-{member}",
        family=f"sim-{family}",
        family_name=f"Simulated {family.title()}",
        display_name=f"Simulated {family.title()} {member.title()}",
        traits=traits,
    )


def make_models(count: int, seed: int = 0) -> tuple[SimulatedModel, ...]:
    """Any number of models, in families of four, for large banks and for models that a bank lacks."""
    return tuple(
        _model(f"f{index // MODELS_PER_FAMILY}", f"m{index % MODELS_PER_FAMILY}", seed=seed)
        for index in range(count)
    )


MODELS: dict[str, SimulatedModel] = {
    model.id: model
    for model in (
        _model("aurora", "pro"),
        _model("aurora", "mini"),
        _model("basalt", "large"),
        _model("basalt", "small"),
        _model("cirrus", "flash"),
        _model("cirrus", "flashx", twin_of="flash"),
        _model("dune", "max"),
        _model("dune", "lite"),
    )
}

TWINS = ("sim-cirrus-flash", "sim-cirrus-flashx")


def _stand_in(name: str) -> SimulatedModel:
    family, _, member = name.partition("-")
    return replace(_model(family, member), id=name, family=family, display_name=f"Simulated {name}")


# These go by real models' names, because agents and checks treat a model by its name. They count tokens,
# cache and seal their reasoning as those models do. Their lists are as made up as the others'.
STAND_INS: dict[str, SimulatedModel] = {
    name: _stand_in(name)
    for name in (
        *("claude-opus-4-8", "claude-opus-4-5", "claude-sonnet-4-5", "claude-haiku-4-5"),
        *("gpt-6-sol", "gpt-6-luna", "gpt-5.5", "gemini-3-flash"),
    )
}
