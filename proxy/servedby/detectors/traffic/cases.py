"""The case against a bill for one cause: a lasting share of odd requests, their proof, and their tokens."""

import operator
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple

from servedby.detectors.base import Context, Disputed
from servedby.detectors.traffic.shares import ALL, ENOUGH, OddShare, OddShares

ROWS_KEPT = 8
_NOTHING = Disputed()

Row = tuple[str | int | float | None, ...]


class Case(Struct, frozen=True, omit_defaults=True):
    shares: dict[str, OddShare] = {}
    rows: tuple[Row, ...] = ()  # The latest odd requests, for the ticket's proof.
    total: Disputed = Disputed()
    claimed: Disputed = Disputed()  # The part of the total that the statement already has.


class OpenCase:
    """A working copy. When no group has anything odd left, all that it held is forgotten."""

    def __init__(self, stored: Case, context: Context, tolerated: float, enough: float = ENOUGH) -> None:
        self._shares = OddShares(stored.shares, context, tolerated, enough)
        self.rows, self.total, self._claimed = stored.rows, stored.total, stored.claimed
        self._forget_if_over()

    @property
    def has_odd(self) -> bool:
        return bool(self._shares.shares)

    @property
    def score(self) -> float:
        return max((each.score for each in self._shares.shares.values()), default=0.0)

    @property
    def is_building(self) -> bool:
        """Whether the score over all requests is above zero."""
        return ALL in self._shares.shares

    @property
    def is_raised_for_all(self) -> bool:
        return ALL in self._shares.shares and self._shares.shares[ALL].raised

    def stored(self) -> Case:
        return Case(self._shares.shares, self.rows, self.total, self._claimed)

    def note_odd(self, groups: Iterable[str], example: str, row: Row, disputed: Disputed = _NOTHING) -> None:
        self._shares.note_odd(groups, example=example)
        self.rows = (*self.rows, row)[-ROWS_KEPT:]
        self.total = sum_of((self.total, disputed))

    def note_ordinary(self, groups: Iterable[str]) -> None:
        """When the finding for all requests ends, so do those for groups whose requests may be rare."""
        if self._shares.shares:
            was_raised = self.is_raised_for_all
            self._shares.note_ordinary(groups)
            if was_raised and not self.is_raised_for_all:
                self.close()
            elif not (self.is_building or self.finding()):  # So far it was chance, and nothing is owed.
                self.total = self._claimed = _NOTHING
            self._forget_if_over()

    def close(self) -> None:
        self._shares.shares.clear()
        self._forget_if_over()

    def accept(self) -> None:
        self._shares.accept()

    def finding(self) -> tuple[str, str] | None:
        """Words such as "12 of 14 sampled requests", and the latest example."""
        found = self._shares.finding()
        return (found[1], found[0].example) if found else None

    def claim(self) -> Disputed:
        """The tokens that are new to the statement. Call it only while the ticket stands."""
        new = Disputed(*map(operator.sub, astuple(self.total), astuple(self._claimed)))
        self._claimed = self.total
        return new

    def _forget_if_over(self) -> None:
        if not self._shares.shares:
            self.rows, self.total, self._claimed = (), _NOTHING, _NOTHING


def sum_of(parts: Iterable[Disputed]) -> Disputed:
    return Disputed(*map(sum, zip(*map(astuple, parts), strict=True)))
