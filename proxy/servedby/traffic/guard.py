"""Acts on a mismatch, for the targets that ask for it. When in doubt, it lets a request pass."""

from collections.abc import Iterable
from typing import Protocol

from servedby.config.schema import OnMismatch, Target
from servedby.traffic.faults import log_fault
from servedby.traffic.outcomes import Failure, Outcome

_MISMATCH_HEADER = b"X-Servedby-Verdict: mismatch\r\n"


class Verdicts(Protocol):
    def objection(self, target: str) -> str | None:
        """The reason to act, while a mismatch is confirmed and fresh and the guard is not suspended.

        Called on the path of a request, so it must not wait for anything.
        """


class Guard:
    def __init__(self, targets: Iterable[Target], verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._targets: dict[tuple[OnMismatch, str, str], list[str]] = {}
        for target in targets:
            self._targets.setdefault((target.on_mismatch, target.upstream, target.model), []).append(
                target.name
            )

        self._blocking: dict[str, list[str]] = {}
        for (action, upstream, _), names in self._targets.items():
            if action is OnMismatch.BLOCK:
                self._blocking.setdefault(upstream, []).extend(names)

    def may_block(self, upstream: str) -> bool:
        """Only then must a request wait until its model is known."""
        return any(map(self._objection, self._blocking.get(upstream, ())))

    def check(self, upstream: str, model: str) -> None:
        """Raise Failure for a request that must not go out. It is a 403 because SDKs retry a 5xx."""
        for target in self._targets.get((OnMismatch.BLOCK, upstream, model), ()):
            if reason := self._objection(target):
                message = f"requests for {model} are blocked (target {target}): {reason}"
                raise Failure(Outcome.BLOCKED, 403, "model_mismatch", message)

    def header(self, upstream: str, model: str) -> bytes:
        """The line to add to a reply's head, if any."""
        targets = self._targets.get((OnMismatch.HEADER, upstream, model))
        return _MISMATCH_HEADER if targets and any(map(self._objection, targets)) else b""

    def _objection(self, target: str) -> str | None:
        try:
            return self._verdicts.objection(target)
        except Exception as error:
            log_fault("reading a verdict", error)
            return None
