"""What attribution, identity and drift mean for each other. No detector reads another's memory."""

from collections.abc import Iterator

from servedby.detectors import attribution, drift, identity
from servedby.detectors.alert import Alert
from servedby.detectors.base import Context, NewBank, NewBaseline, Observation, OtherModel
from servedby.detectors.table import Memories
from servedby.fingerprint.drift import LONGEST, SHORTEST, DriftState
from servedby.fingerprint.identity import IdentityState, identity_of
from servedby.fingerprint.packing import unpack
from servedby.fingerprint.reading import UNKNOWN, is_listed, read, same_model
from servedby.fingerprint.scoring import POOL_SIZE, Scorer


class Models:
    """The memories of the three detectors that judge the model."""

    def __init__(self, memories: Memories) -> None:
        self.attribution = attribution.DETECTOR.memory_in(memories)
        self.identity = identity.DETECTOR.memory_in(memories)
        self.drift = drift.DETECTOR.memory_in(memories)

    def new_bank(self, *, is_first: bool) -> NewBank:
        recent = attribution.answers_of(self.attribution.recent) + self.attribution.ungrouped
        return NewBank(is_first, self.attribution.settled, recent)

    def new_baseline(self, reason: str) -> NewBaseline:
        return NewBaseline(reason, of_substitute=self.attribution.departure is not None)

    def consequences(self, old: "Models") -> Iterator[Observation]:
        """When another model starts to answer, an acceptance ends, and a half-learned baseline is spoiled."""
        has_changed = self.attribution.changes > old.attribution.changes
        if has_changed or (self.drift.drift.clear and not old.drift.drift.clear):
            latest = (self.attribution.answers + self.attribution.ungrouped)[-SHORTEST:]
            yield OtherModel(latest, is_attributed=has_changed)

        substitute_left = self.drift.of_substitute and self.attribution.departure is None
        is_back = old.attribution.departure is not None and self.attribution.departure is None
        was_learning = old.drift.drift.state is DriftState.LEARNING and not is_back
        if has_changed and not self.drift.follows_reference and (substitute_left or was_learning):
            yield self.new_baseline("another model answers than the one it was learned from")

    def may_page(self, alert: Alert, context: Context, *, was_explained: bool) -> bool:
        """A change that the reference made too, or that the bank explains, can wait for the morning."""
        scorer = context.scorer
        if alert.kind == drift.DETECTOR.kind:
            # A bank that is briefly missing must not turn the ticket that it explained into a page.
            return not (self._bank_explains_drift(scorer) if scorer else was_explained)
        if alert.kind in (attribution.DETECTOR.kind, identity.DETECTOR.kind):
            return not (scorer and self.reference_left(alert.before, scorer, context))
        return True

    @property
    def names_the_substitute(self) -> bool:
        """Traffic is never refused over `unknown`: that may be the expected model after a vendor's update."""
        reading = self.attribution.attribution
        if reading is None or reading.label == UNKNOWN:
            return False
        return self.identity.identity.suspect is not None or reading.label != self.identity.expect

    def reference_left(self, model: str | None, scorer: Scorer, context: Context) -> bool:
        """Whether the reference no longer serves this model either, and the target answers as it does."""
        paired = self.drift.drift
        if not self.drift.follows_reference or paired.state is DriftState.CHANGED or not paired.baseline:
            return False

        trusted = paired.baseline[-LONGEST:]
        if not same_model(model, read(trusted[-POOL_SIZE:], scorer).label, scorer):
            return True

        rate = context.policy.false_alarm_rate * identity.DETECTOR.share
        judged = identity_of([unpack(answer) for answer in trusted], scorer, model, rate)
        return is_listed(model, scorer) and judged.state is not IdentityState.MATCH

    def _bank_explains_drift(self, scorer: Scorer) -> bool:
        """Whether the drift is inside a family, or towards the expected model."""
        found, follows_reference = self.drift.drift, self.drift.follows_reference
        before = read(found.baseline[-LONGEST:], scorer)

        # One misreading in a month of standing as a ticket must not page, so a confirmed change counts too.
        readings = [read(found.recent[-SHORTEST:], scorer)]
        if self.attribution.attribution and (self.attribution.departure or follows_reference):
            readings.append(self.attribution.attribution)

        expect = self.identity.expect
        was_wrong = not follows_reference and not same_model(expect, before.label, scorer)
        return any(
            now.shares_family(before) or (was_wrong and same_model(expect, now.label, scorer))
            for now in readings
        )
