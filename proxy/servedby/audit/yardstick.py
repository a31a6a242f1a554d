"""What a target's drift is measured against: its own baseline, or a trusted target."""

from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from servedby.audit.signals import Answer
from servedby.fingerprint.drift import Drift, DriftState, update_drift, update_paired_drift
from servedby.fingerprint.numbers import Numbers


class Yardstick(Struct, frozen=True, omit_defaults=True):
    own: Drift = field(default_factory=Drift)
    paired: Drift | None = None  # None without a reference.
    # The target differs from its reference with the operator's consent. Until the two agree again, it is
    # held to a baseline of its own, so that a third model does not pass under the same consent.
    apart: bool = False

    @property
    def follows_reference(self) -> bool:
        return self.paired is not None and not self.apart

    @property
    def drift(self) -> Drift:
        return self.paired if self.paired is not None and not self.apart else self.own

    @property
    def is_changed(self) -> bool:
        return self.drift.state is DriftState.CHANGED


def new_yardstick(*, has_reference: bool) -> Yardstick:
    return Yardstick(paired=Drift() if has_reference else None)


def update_yardstick(
    yardstick: Yardstick, answers: Sequence[Answer], reference: Sequence[Answer], rate: float, seed: int
) -> Yardstick:
    if yardstick.paired is not None:
        paired = yardstick.paired
        for own, trusted in _pair(answers, reference):
            paired = update_paired_drift(paired, own, trusted, rate, seed)
        if not yardstick.apart or paired.state is not DriftState.CHANGED:
            return Yardstick(paired=paired)
        yardstick = replace(yardstick, paired=paired)

    for each in answers:
        yardstick = replace(yardstick, own=update_drift(yardstick.own, each.numbers, rate, seed))
    return yardstick


def accept_yardstick(yardstick: Yardstick, *, alarmed: bool) -> Yardstick:
    paired = yardstick.paired
    if paired is not None and (alarmed or yardstick.apart):
        # A difference can be accepted before this test has had the rounds to prove it. If there is
        # none, the next round says so.
        return Yardstick(paired=replace(paired, state=DriftState.CHANGED), apart=True)
    return new_yardstick(has_reference=paired is not None)


def _pair(answers: Sequence[Answer], reference: Sequence[Answer]) -> list[tuple[Numbers, Numbers]]:
    """Only challenges that both sides answered, so that wording can't tell the sides apart."""
    trusted = {(each.wording, each.expected_count): each.numbers for each in reference}
    return [
        (each.numbers, other)
        for each in answers
        if (other := trusted.pop((each.wording, each.expected_count), None))
    ]
