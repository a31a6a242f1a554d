"""Pays for one round: an estimate before it is sent, and the difference once its usage is known."""

from collections import Counter
from collections.abc import Mapping

import msgspec
from sqlalchemy import Connection

from servedby.audit import budget
from servedby.audit.budget import ProbeSize
from servedby.audit.dossier import Dossier
from servedby.audit.schedule import Trigger
from servedby.audit.status import Counters
from servedby.config.schema import PROBES_PER_ROUND, Config, Target
from servedby.probes.result import Outcome, ProbeResult
from servedby.store import spending
from servedby.store.spending import Spend
from servedby.store.statements import serialise


class Purse(msgspec.Struct, frozen=True):
    config: Config
    target: Target
    at: float  # On the steady clock.
    sizes: Mapping[str, ProbeSize]  # Of every target that shares a budget with this one, itself included.
    trigger: Trigger = Trigger.SCHEDULE

    def refusal(self, connection: Connection, probes: int) -> str | None:
        serialise(connection, "budget")
        spent = spending.last_day(connection, self.at, None if self.config.budget.is_set else self.sizes)
        amount = self._estimate() * probes
        return budget.refusal(self.config, self.target, amount, self.trigger, spent, self.sizes)

    def charge(self, connection: Connection, probes: int) -> str | None:
        """Charge probes that are about to be sent, or say why they may not be."""
        if reason := self.refusal(connection, probes):
            return reason
        self._add(connection, self._estimate() * probes)
        return None

    def settle(self, dossier: Dossier, probes: tuple[ProbeResult, ...]) -> None:
        """A first attempt that broke and was retried stays charged at the estimate."""
        size, counters = dossier.status.probe_size, dossier.status.counters
        bills = [_bill(probe, size) for probe in probes if probe.attempts]
        actual = sum((budget.probe_cost(self.target, *bill) for bill in bills), Spend())
        self._add(dossier.connection, actual - self._estimate() * PROBES_PER_ROUND)

        for probe in probes:
            if probe.accepted:
                size = size.including(*_bill(probe, size))

        totals = Counters(
            rounds=counters.rounds + 1,
            probes=dict(Counter(counters.probes) + Counter(probe.outcome.value for probe in probes)),
            input_tokens=counters.input_tokens + sum(read for read, _ in bills),
            output_tokens=counters.output_tokens + sum(written for _, written in bills),
            cost=counters.cost + actual.cost,
        )
        dossier.update(probe_size=size, counters=totals)

    def _estimate(self) -> Spend:
        return budget.expected_cost(self.target, self.sizes[self.target.name])

    def _add(self, connection: Connection, amount: Spend) -> None:
        spending.charge(
            connection, self.target.name, self.at, amount, extra=self.trigger is not Trigger.SCHEDULE
        )


def _bill(probe: ProbeResult, usual: ProbeSize) -> tuple[int, int]:
    """A reply with no usage may hide its reasoning, so it is taken to cost no less than the usual one."""
    input_tokens, output_tokens = probe.billed_tokens
    if probe.usage.output_tokens is None and (probe.accepted or probe.outcome is Outcome.TIMEOUT):
        return input_tokens, max(output_tokens, round(usual.output_tokens))
    return input_tokens, output_tokens
