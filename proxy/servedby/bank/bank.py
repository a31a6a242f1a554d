"""A bank that is ready to score with."""

import re

from servedby.bank.catalogue import BankEntry
from servedby.bank.fit import Fit, fit_snapshot
from servedby.bank.names import ModelNames, Resolution
from servedby.bank.snapshot import Snapshot
from servedby.config.schema import Target
from servedby.dialects.model_names import ModelName

# Parts of the names of fields by which a target's `body` can set the reasoning.
REASONING_FIELDS = re.compile("reason|think|effort", re.IGNORECASE)


def sets_reasoning(target: Target) -> bool:
    """Whether a target sets the reasoning by its model's name or by its body, at an effort we can't name."""
    return bool(ModelName.parse(target.model).mode or REASONING_FIELDS.search(str(target.body)))


class BankIndex(ModelNames):
    """A bank's models by name. Unlike a scorer, this is quick to make."""

    def __init__(self, entries: dict[str, BankEntry]) -> None:
        super().__init__({model: entry.api_names for model, entry in entries.items()})
        self.entries = entries

    def expectation(self, target: Target) -> Resolution:
        """The bank's model that should be serving a target."""
        return self.resolve_expected(target.expect) if target.expect else self.resolve(target.model)

    def probe_effort(self, target: Target) -> str | None:
        """The effort at which a new baseline is probed: the target's own, or else the bank's for its model.

        A fingerprint moves with the effort, so probes are best asked as the bank's answers were.
        """
        entry = self.entries.get(self.expectation(target).model or "")
        if target.reasoning_effort or entry is None or sets_reasoning(target):
            return target.reasoning_effort
        return entry.probe_effort


class Bank(BankIndex):
    """A bank never changes, so a refresh makes a new one. That is slow, and belongs off the event loop."""

    def __init__(self, snapshot: Snapshot, fit: Fit) -> None:
        super().__init__(fit.entries)
        self.digest = snapshot.digest  # Covers the published files, the enrolled batches and the scorer.
        self.reference_sha256 = snapshot.main.sha256  # What `bank.sha256` pins.
        self.source = snapshot.source
        self.scorer = fit.make_scorer()
        self.wordings = fit.wordings
        self.snapshot = snapshot


def bank_from_snapshot(data: bytes) -> Bank:
    """Check a snapshot's digests and fit it afresh, in this process. Takes seconds, and writes nothing."""
    snapshot = Snapshot.from_bytes(data)
    snapshot.verify()
    return Bank(snapshot, fit_snapshot(snapshot))
