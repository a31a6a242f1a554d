"""The values in a target's latest answers, for the plots of its fingerprint."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

import msgspec

from servedby.audit.journal import Entry, Round, answers
from servedby.bank.bank import Bank
from servedby.fingerprint.numbers import LARGEST

FINGERPRINT_ANSWERS = 24  # Enough for a shape to show, few enough for a swap to show soon.


class Fingerprint(msgspec.Struct, frozen=True):
    """The share of each value from 1 to 355."""

    answers: int
    observed: list[float]
    expected_model: str | None
    expected: list[float] | None


def fingerprint(newest_first: Iterable[Entry], bank: Bank | None, expected: str | None) -> Fingerprint:
    """The values in these entries' answers, beside the expected model's if the bank has it."""
    rounds = (entry.cause.reread() for entry in newest_first if isinstance(entry.cause, Round))
    latest = list(islice((answer for each in rounds for answer in answers(each.probes)), FINGERPRINT_ANSWERS))

    counts = Counter(value for answer in latest for value in answer.numbers)
    observed = [counts[value] / (counts.total() or 1) for value in range(1, LARGEST + 1)]

    if bank is None or expected is None or expected not in bank.entries:
        return Fingerprint(len(latest), observed, None, None)
    return Fingerprint(len(latest), observed, expected, list(bank.scorer.frequencies(expected)))
