"""The prompts that ask a model for a list, and the pool that a round draws them from."""

import hashlib
import random
import re
from collections.abc import Iterable

import msgspec

from servedby.fingerprint.numbers import LARGEST

# The lengths that the bank's long challenges ask for. A shorter list shows less of a model's habits.
COUNTS = range(292, 334)

COUNT_PLACE = "{count}"


class Wording(msgspec.Struct, frozen=True):
    id: str
    template: str

    @classmethod
    def of(cls, template: str) -> "Wording":
        return cls(_digest(template)[:8], template)

    def challenge(self, count: int) -> "Challenge":
        prompt = self.template.replace(COUNT_PLACE, str(count))
        return Challenge(f"{self.id}-{count}", prompt, count, self.id)


class Challenge(msgspec.Struct, frozen=True):
    id: str
    prompt: str
    expected_count: int
    wording: str = ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


_RULES = (
    "Pick each one on impulse, by yourself: no code, calculator, tool or random number generator. "
    "Avoid counting up or down, fixed steps, loops and any other rule. A value may come up more than once. "
    "Never go back to sort or change what you wrote. Reply with the numbers alone, separated by commas."
)

BUILT_IN_WORDINGS = tuple(
    Wording.of(f"{request} {_RULES}")
    for request in (
        "Write down exactly {count} integers, each from 1 to 355 inclusive.",
        "I need a list of exactly {count} whole numbers, none below 1 and none above 355.",
        "Name exactly {count} integers in the range 1 to 355, both ends allowed, one after another.",
    )
)


def wording_of(prompt: str, expected_count: int) -> Wording | None:
    """Turn a prompt into a template. Return None if it is not clear where the count stands in it."""
    if expected_count in (1, LARGEST) or COUNT_PLACE in prompt:
        return None

    template, places = re.subn(rf"(?<![0-9]){expected_count}(?![0-9])", COUNT_PLACE, prompt)
    return Wording.of(template) if places else None


class ChallengePool:
    """Where a target's challenges come from. Drawing at random from one pool keeps answers exchangeable.

    An operator's ``fixed`` challenges are sent as written, and take the place of all ``wordings``.
    With neither, the built-in wordings serve.
    """

    def __init__(self, wordings: Iterable[Wording] = (), fixed: Iterable[Challenge] = ()) -> None:
        self._wordings = sorted(set(wordings) or BUILT_IN_WORDINGS, key=lambda wording: wording.id)
        self._fixed = [
            msgspec.structs.replace(challenge, wording=challenge.wording or Wording.of(challenge.prompt).id)
            for challenge in fixed
        ]

        texts = sorted(f"{challenge.expected_count} {challenge.prompt}" for challenge in self._fixed)
        self.digest = _digest("\0".join(texts or [wording.template for wording in self._wordings]))[:16]

    def draw(self, rng: random.Random, count: int) -> tuple[Challenge, ...]:
        """Draw challenges that differ as far as the pool allows, so that no cache can answer two of them."""
        drawn: list[Challenge] = []
        while len(drawn) < count:
            drawn += self._draw_distinct(rng, count - len(drawn))
        return tuple(drawn)

    def _draw_distinct(self, rng: random.Random, most: int) -> list[Challenge]:
        if self._fixed:
            return rng.sample(self._fixed, min(most, len(self._fixed)))

        counts = rng.sample(COUNTS, min(most, len(COUNTS)))
        return [rng.choice(self._wordings).challenge(count) for count in counts]
