"""The context check: a long text with facts in it, to see whether all of it reaches the model."""

import random

from servedby.audit.jobs.base import Job, Plan
from servedby.audit.journal import ContextCheck
from servedby.audit.status import CONTEXT_CHECK
from servedby.config.schema import Target
from servedby.detectors.base import Policy
from servedby.probes.kinds.context import ContextProbe
from servedby.probes.result import ProbeResult


class ContextCheckJob(Job):
    name = CONTEXT_CHECK

    @staticmethod
    def plan(target: Target) -> Plan | None:
        if (check := target.context_check) is None:
            return None
        return Plan(check.interval, check.tokens, note=f"context checks of {check.tokens:,} tokens")

    def probes(self) -> list[ContextProbe]:
        return [ContextProbe(self._plan.input_tokens, random.Random(self._tools.rng.random()))]

    def entry(self, results: tuple[ProbeResult, ...], policy: Policy) -> ContextCheck:
        return ContextCheck(tokens=self._plan.input_tokens, probes=results, policy=policy)
