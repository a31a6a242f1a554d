"""The context check: fresh facts are spread through a long text, and the model is asked for all of them."""

import itertools
import random
import re

from servedby.fingerprint.challenges import Challenge
from servedby.probes.kinds.base import ProbeAnswer, ProbeKind, ReplyText

FACTS = 40  # One in each 2.5% of the text. They fit in the shortest check, of 1,000 tokens.
CODES = range(100_000, 1_000_000)  # Too many to guess.

# Each word is one token in current tokenizers, and so is the full stop.
_SENTENCE = (
    ["The", "Our", "That", "One", "Each", "Their", "This", "Every"],
    ["old", "new", "small", "quiet", "busy", "young", "tall", "kind", "slow", "wise", "proud", "calm"],
    ["team", "cook", "guard", "child", "crew", "guest", "judge", "guide", "nurse", "pilot", "host", "poet"],
    ["saw", "left", "found", "built", "sold", "kept", "moved", "drew", "took", "lost", "held", "made"],
    ["a", "the", "one", "some", "her", "his"],
    ["boat", "map", "lamp", "chair", "book", "coat", "bell", "rope", "cart", "drum", "flag", "vase"],
    ["near", "by", "past", "under", "behind", "beside"],
    ["the"],
    ["lake", "hill", "road", "mill", "farm", "bridge", "school", "park", "port", "wall", "town", "shop"],
)
_SENTENCE_TOKENS = len(_SENTENCE) + 1
_FACT_TOKENS = 17  # Its sentence, and its name in the two questions.

_COLOURS = ("red", "blue", "green", "black", "white", "gray", "brown", "gold")
_THINGS = ("box", "door", "gate", "desk", "safe", "case", "shed", "room")


class ContextProbe(ProbeKind):
    """Making a long one takes a good part of a second, so do it off the event loop."""

    def __init__(self, tokens: int, rng: random.Random) -> None:
        super().__init__(Challenge(f"context-{tokens}", "", FACTS))  # The text is too long to store.
        names = rng.sample([" ".join(name) for name in itertools.product(_COLOURS, _THINGS)], FACTS)
        self._codes = [str(code) for code in rng.sample(CODES, FACTS)]

        sentences = max(0, tokens - FACTS * _FACT_TOKENS) // _SENTENCE_TOKENS
        columns = [rng.choices(words, k=sentences) for words in _SENTENCE]
        filler = [" ".join(words) + "." for words in zip(*columns, strict=True)]

        paragraphs = []
        for place, (name, code) in enumerate(zip(names, self._codes, strict=True)):
            paragraph = filler[place * sentences // FACTS : (place + 1) * sentences // FACTS]
            paragraph.insert(len(paragraph) // 2, f"The code of the {name} is {code}.")
            paragraphs.append(" ".join(paragraph))

        # The question lists the facts in another order than the text does. So a model that gives up early
        # does not miss one region. The question stands at both ends, because a relay may cut off either.
        question = (
            f"From these notes, give the code of each of these, one to a line: {', '.join(sorted(names))}. "
            "Write unknown for any that you can't find."
        )
        self._prompt = "\n\n".join([question, *paragraphs, question])

    @property
    def prompt(self) -> str:
        return self._prompt

    def read(self, reply: ReplyText) -> ProbeAnswer:
        """A code anywhere in the reply shows that the model read it, so the layout does not matter."""
        written = set(re.findall(r"\d+", reply.text))
        return ProbeAnswer(recalled=tuple(code in written for code in self._codes))
