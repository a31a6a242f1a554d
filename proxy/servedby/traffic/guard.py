"""Acts on a mismatch for the targets that ask for it, and on a block by hand."""

from collections.abc import Collection, Iterable
from typing import Protocol

import msgspec

from servedby.config.schema import OnMismatch, Target
from servedby.traffic.faults import log_fault
from servedby.traffic.outcomes import Failure, RequestOutcome

MISMATCH_HEADER = {"X-Servedby-Verdict": "mismatch"}


class Objection(msgspec.Struct, frozen=True):
    reason: str
    action: OnMismatch


class Verdicts(Protocol):
    """Requests call these methods on their way, so none of them may wait."""

    def doubted_targets(self) -> Collection[str]:
        """The targets that may have an objection. Every request asks this, and usually there are none."""

    def objection(self, target: str) -> Objection | None:
        """There is one during a block by hand, and during a mismatch unless the guard is suspended."""

    def has_mismatch(self, target: str) -> bool:
        """Whether the target has a mismatch, even one that the guard does not act on."""

    def takes_trial(self, target: str) -> bool:
        """Whether one request is to pass the guard now, so that a follow-up of it can bring new evidence."""


class Block(msgspec.Struct, frozen=True):
    """A target whose upstream must not get its model's requests."""

    target: Target
    reason: str
    spare: Target | None = None

    def refusal(self, no_failover_because: str = "") -> Failure:
        """It is a 403 because SDKs retry a 5xx."""
        message = f"requests for {self.target.model} are blocked (target {self.target.name}): {self.reason}"
        if no_failover_because:
            message += f" Not sent to {self.target.failover} instead, because {no_failover_because}."
        return Failure(RequestOutcome.BLOCKED, 403, "model_mismatch", message)


class Guard:
    def __init__(self, targets: Iterable[Target], verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._targets = {target.name: target for target in targets}

    def blocks(self, upstream: str) -> dict[str, Block]:
        """The blocks at this upstream, by model."""
        blocks: dict[str, Block] = {}
        for target, objection in self._objections(upstream):
            if objection.action is OnMismatch.FAILOVER:
                spare = self._targets.get(target.failover or "")
                blocks[target.model] = Block(target, objection.reason, spare)
            elif objection.action is OnMismatch.BLOCK:
                blocks.setdefault(target.model, Block(target, objection.reason))
        return blocks

    def takes_trial(self, block: Block) -> bool:
        return self._verdicts.takes_trial(block.target.name)

    def header(self, upstream: str, model: str) -> dict[str, str]:
        """The header to add to a reply, if there is one."""
        for target, objection in self._objections(upstream):
            if target.model == model and objection.action is OnMismatch.HEADER:
                return MISMATCH_HEADER
        return {}

    def may_stand_in(self, spare: Target) -> bool:
        return not (self._verdicts.has_mismatch(spare.name) or spare.model in self.blocks(spare.upstream))

    def _objections(self, upstream: str) -> list[tuple[Target, Objection]]:
        found = []
        try:
            for name in self._verdicts.doubted_targets():
                target = self._targets.get(name)
                if target and target.upstream == upstream and (objection := self._verdicts.objection(name)):
                    found.append((target, objection))
        except Exception as error:
            log_fault("reading a verdict", error)
        return found
