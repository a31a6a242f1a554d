"""What the detector remembers of a target's follow-ups."""

from msgspec import Struct

from servedby.conversations.kind import RequestKind
from servedby.detectors.traffic.follow_ups.checks import Check
from servedby.detectors.traffic.follow_ups.kinds import Kinds
from servedby.detectors.traffic.follow_ups.recount import Recount

CHECKS_KEPT = 32  # It can take many answers to tell near relatives apart.


class FollowUpMemory(Struct, frozen=True, omit_defaults=True):
    latest: tuple[Check, ...] = ()
    seen: bytes = b""  # Digests of their answers.
    recount: Recount = Recount()
    kinds: Kinds = Kinds()

    suspect: RequestKind | None = None  # The kind that a doubt, the alert or an acceptance is about.
    is_urgent: bool = False  # More follow-ups of it would raise an alert, make it a page, or end it.
    in_a_row: int = 0  # Follow-ups that the present doubt has asked for.
    accepted: str | None = None  # What an operator has accepted that the apps get.

    @property
    def control(self) -> str | None:
        """The place of the challenge in a control, if a recount waits for one."""
        return next((each.place for each in self.latest if each.off_by is None), None)
