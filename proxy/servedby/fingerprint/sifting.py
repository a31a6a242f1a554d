"""Which answers are evidence. A repeated one counts once, and a skewed one shows only the prompt."""

import hashlib
from collections.abc import Sequence

import msgspec

from servedby.fingerprint.numbers import Numbers, is_skewed
from servedby.fingerprint.packing import pack
from servedby.fingerprint.screen import follows_rule

# A cached list is cut to each challenge's count, so only its start is compared. A model that writes
# afresh strays from its stock opening within a dozen numbers.
COMPARED = 160
DIGEST_SIZE = 6

# Enough to see a relay that cycles through several hundred stored answers, in 6 KB of state.
REMEMBERED = 1024


class Sifted(msgspec.Struct, frozen=True):
    """Positions among the answers given, and the digests to pass along with the next ones."""

    usable: tuple[int, ...]
    repeated: tuple[int, ...]
    skewed: tuple[int, ...]
    seen: bytes


def shows_only_the_prompt(answer: Numbers) -> bool:
    """A skewed answer says nothing about the model, unless it also follows a rule, as a count does."""
    return is_skewed(answer) and not follows_rule(answer)


def distinct(answers: Sequence[Numbers]) -> list[Numbers]:
    """The answers that repeat no earlier one."""
    repeated = set(sift(answers, b"").repeated)
    return [answer for index, answer in enumerate(answers) if index not in repeated]


def sift(answers: Sequence[Numbers], seen: bytes) -> Sifted:
    """Sort the answers. A list that follows a rule is always usable, since it repeats without any cache."""
    digests = dict.fromkeys(seen[start : start + DIGEST_SIZE] for start in range(0, len(seen), DIGEST_SIZE))
    usable, repeated, skewed = [], [], []

    for index, answer in enumerate(answers):
        digest = hashlib.blake2b(pack(answer[:COMPARED]), digest_size=DIGEST_SIZE).digest()
        if digest in digests and not follows_rule(answer):
            repeated.append(index)
        elif shows_only_the_prompt(answer):
            skewed.append(index)
        else:
            usable.append(index)

        # A list that keeps coming back moves to the end, and so is never forgotten.
        digests.pop(digest, None)
        digests[digest] = None

    return Sifted(tuple(usable), tuple(repeated), tuple(skewed), b"".join(list(digests)[-REMEMBERED:]))
