"""Notices when a target's exchanges begin to show something that they seldom did.

A busy target journals only a few of its exchanges, and its detectors would need minutes to see a change. This
judges nothing. It only says when they should be given every exchange for a while.
"""

import math
from collections.abc import Hashable, Iterator

from servedby.detectors.window import Labels, Sample
from servedby.replies.result import CallOutcome, Seal

# Each sign has a CUSUM of the odds that its share has tripled, or has reached a tenth. For a sign that was
# never seen, two cases close together are enough. A steady sign sets it off once in thousands of exchanges.
RISE = 3
LEAST_NEW_SHARE = 0.1
RAREST, COMMONEST = 0.0005, 0.3
LOG_ODDS = 7.0
PAST_EXCHANGES = 500  # The usual share is a moving average over about this many.

MOST_SIGNS = 64
NEAR_THE_BOUND = 0.2  # Of the width of a count's bounds.
JUMP_SHARE = 0.02  # Of a conversation.


class Surprises:
    def __init__(self) -> None:
        self._signs: dict[Hashable, tuple[float, float]] = {}  # Each one's usual share, and its score.
        self._seen = 0

    def note(self, labels: Labels, sample: Sample) -> bool:
        """Return whether some sign has just become clearly more common."""
        shown = set(_signs_of(labels, sample))
        self._seen = min(self._seen + 1, PAST_EXCHANGES)
        for sign in shown:
            if len(self._signs) < MOST_SIGNS:
                self._signs.setdefault(sign, (0.0, 0.0))

        is_surprise = False
        for sign, (share, score) in list(self._signs.items()):
            if share < COMMONEST:
                usual = max(share, RAREST)
                new = max(RISE * usual, LEAST_NEW_SHARE)
                score = max(score + math.log(new / usual if sign in shown else (1 - new) / (1 - usual)), 0.0)
            if score >= LOG_ODDS:
                is_surprise, score = True, 0.0

            share += ((sign in shown) - share) / self._seen
            self._signs[sign] = (share, score)
            if share < RAREST:
                del self._signs[sign]
        return is_surprise

    def is_rare_jump(self, sample: Sample) -> bool:
        """A conversation passes a size only once, so there may be no second case to wait for."""
        return _has_jumped(sample) and self._signs.get("jump", (0.0, 0.0))[0] < 2 / PAST_EXCHANGES


def _has_jumped(sample: Sample) -> bool:
    step = sample.counts.step
    return step is not None and abs(step.added.excess) > JUMP_SHARE * step.before


def _signs_of(labels: Labels, sample: Sample) -> Iterator[Hashable]:
    counts, reply = sample.counts, sample.reply
    yield labels.model, labels.shape.id_prefix, labels.tier
    yield from (each for each in reply.calls if each is not CallOutcome.VALID)
    yield from filter(None, (reply.damage, reply.signed_by, reply.seal is not Seal.SIGNED and reply.seal))
    if reply.ends_abruptly:
        yield "abrupt end"
    if counts.prefix and not counts.prefix.may_be_lost and counts.prefix.is_missed(sample.usage):
        yield "miss"
    if _has_jumped(sample):
        yield "jump"

    for side, billed in enumerate(
        (counts.input, counts.step and counts.step.added, counts.output, counts.sealed)
    ):
        if billed and billed.tokens > billed.most - NEAR_THE_BOUND * billed.width:
            yield side, "too high" if billed.excess else "high"
        elif billed and billed.excess:
            yield side, "too low"
