"""For the lesser signals: a few odd observations raise a ticket, and a run of ordinary ones ends it."""

from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.alert import Alert
from servedby.detectors.base import Context

OBSERVATIONS_KEPT = 12
ODD_TO_RAISE = 4  # More than are ever sent together, so that one stray backend raises nothing.


class Streak(Struct, frozen=True, omit_defaults=True):
    odd: tuple[bool, ...] = ()
    raised: bool = False
    before: str = ""
    after: str = ""

    def note(self, odd: bool, before: object = "", after: object = "", enough: int = ODD_TO_RAISE) -> Self:
        latest = (*self.odd, odd)[-OBSERVATIONS_KEPT:]
        if not any(latest):
            return type(self)()
        if odd and not self.raised:
            return type(self)(latest, sum(latest) >= enough, str(before), str(after))
        return replace(self, odd=latest)

    @property
    def is_in_doubt(self) -> bool:
        """The latest observation was odd, and there are not yet enough like it."""
        return not self.raised and self.odd[-1:] == (True,)

    def ticket(self, context: Context, sentence: str) -> Alert | None:
        summary = sentence.format(before=self.before, after=self.after)
        return context.alert(summary, self.before, self.after) if self.raised else None
