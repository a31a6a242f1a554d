"""Acts on a mismatch, for the targets that ask for it. When in doubt, it lets a request pass."""

from collections.abc import Iterable
from typing import Protocol

import msgspec

from servedby.config import OnMismatch, Target
from servedby.traffic.faults import log_fault
from servedby.traffic.outcomes import Failure, Outcome

_MISMATCH_HEADER = b"X-Servedby-Verdict: mismatch\r\n"


class Standing(msgspec.Struct, frozen=True):
    state: str
    enforce: bool  # The mismatch is confirmed and fresh, and the guard is not suspended.
    reason: str


class Verdicts(Protocol):
    def standing(self, target: str) -> Standing | None:
        """Called on the path of a request, so it must not wait for anything."""


class Guard:
    def __init__(self, targets: Iterable[Target], verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._targets: dict[tuple[OnMismatch, str, str], list[str]] = {}
        for target in targets:
            self._targets.setdefault((target.on_mismatch, target.upstream, target.model), []).append(
                target.name
            )

        self._blocking = {upstream for action, upstream, _ in self._targets if action is OnMismatch.BLOCK}

    def may_block(self, upstream: str) -> bool:
        """Only then must a request wait until its model is known."""
        return upstream in self._blocking

    def check(self, upstream: str, model: str) -> None:
        """Raise Failure for a request that must not go out. It is a 403 because SDKs retry a 5xx."""
        for target in self._targets.get((OnMismatch.BLOCK, upstream, model), ()):
            if standing := self._enforced(target):
                message = f"requests for {model} are blocked (target {target}): {standing.reason}"
                raise Failure(Outcome.BLOCKED, 403, "model_mismatch", message)

    def header(self, upstream: str, model: str) -> bytes:
        """The line to add to a reply's head, if any."""
        targets = self._targets.get((OnMismatch.HEADER, upstream, model))
        return _MISMATCH_HEADER if targets and any(map(self._enforced, targets)) else b""

    def _enforced(self, target: str) -> Standing | None:
        try:
            standing = self._verdicts.standing(target)
            return standing if standing and standing.enforce else None
        except Exception as error:
            log_fault("reading a verdict", error)
            return None
