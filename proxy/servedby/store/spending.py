"""What probes have cost, summed by the minute so that a day's total stays cheap to read."""

import operator
from collections.abc import Collection
from typing import Self

import msgspec
from msgspec.structs import astuple
from sqlalchemy import Connection, func, select

from servedby.store.statements import accumulate
from servedby.store.tables import spending

MINUTES_A_DAY = 24 * 60


class Spend(msgspec.Struct, frozen=True):
    probes: float = 0
    tokens: float = 0
    cost: float = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(self.probes + other.probes, self.tokens + other.tokens, self.cost + other.cost)

    def __mul__(self, factor: float) -> Self:
        return type(self)(self.probes * factor, self.tokens * factor, self.cost * factor)

    def __sub__(self, other: Self) -> Self:
        return self + other * -1


class DaySpend(msgspec.Struct, frozen=True):
    """The last 24 hours. ``extra`` is the part of ``total`` that the schedule did not ask for."""

    total: Spend = Spend()
    extra: Spend = Spend()
    long_probes: float = 0  # The follow-ups and context checks among the extra ones.
    excess: Spend = Spend()  # The part of ``total`` that no probe can plausibly have cost,
    extra_excess: Spend = Spend()  # and that of ``extra``.

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(operator.add, astuple(self), astuple(other)))

    def plausible(self) -> Self:
        return type(self)(self.total - self.excess, self.extra - self.extra_excess, self.long_probes)


def charge(
    connection: Connection,
    target: str,
    at: float,
    amount: Spend,
    *,
    extra: bool,
    long: bool = False,
    excess: Spend | None = None,
) -> None:
    """Add to a minute's total. A negative amount corrects an estimate that was charged in that minute."""
    excess = excess or Spend()
    accumulate(
        connection,
        spending,
        target=target,
        minute=int(at // 60),
        extra=extra,
        probes=round(amount.probes),
        tokens=round(amount.tokens),
        cost=amount.cost,
        long_probes=round(amount.probes) if long else 0,
        excess_tokens=round(excess.tokens),
        excess_cost=excess.cost,
    )


def last_day(connection: Connection, now: float, targets: Collection[str] | None) -> dict[str, DaySpend]:
    """Spending by target (None is all). It looks a day ahead too, in case a replica's clock is fast."""
    if targets is not None and not targets:
        return {}

    minute, row = int(now // 60), spending.c
    amounts = (row.probes, row.tokens, row.cost, row.long_probes, row.excess_tokens, row.excess_cost)
    query = (
        select(spending.c.target, spending.c.extra, *map(func.sum, amounts))
        .where(spending.c.minute.between(minute - MINUTES_A_DAY, minute + MINUTES_A_DAY))
        .group_by(spending.c.target, spending.c.extra)
    )
    if targets is not None:
        query = query.where(spending.c.target.in_(targets))

    days: dict[str, DaySpend] = {}
    for name, is_extra, probes, tokens, cost, long_probes, excess_tokens, excess_cost in connection.execute(
        query
    ):
        amount = Spend(int(probes), int(tokens), float(cost))
        excess = Spend(0, int(excess_tokens), float(excess_cost))
        part = DaySpend(amount, amount * is_extra, int(long_probes), excess, excess * is_extra)
        days[name] = days.get(name, DaySpend()) + part
    return days
