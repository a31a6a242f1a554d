"""Is a lasting share of requests odd, among all of them or in one group?

Each group has a CUSUM: an odd request adds one, an ordinary one takes a little off, and a ticket is raised at
a fixed score. Honest oddities are assumed to be rare, and to come in runs shorter than that score.
"""

import bisect
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.window import Labels, Measured

ENOUGH = 10
STALE_SECONDS = 3 * 24 * 3600  # What no request has shown for longer than a weekend is forgotten.

# A ticket ends after this many ordinary requests, and as many times the usual gap between odd ones. If the
# cause were still there, such a run would have a chance of about one in 20,000.
ORDINARY_RUN = 10

_KILOBYTES = (2, 8, 32, 128, 512)
_SIZES = ("under 2 KB", "2 to 8 KB", "8 to 32 KB", "32 to 128 KB", "128 to 512 KB", "over 512 KB")


def groups_of(labels: Labels, measured: Measured) -> tuple[str, ...]:
    """In words, the widest first. A relay may treat any of these differently from the rest."""
    tools = "requests with tools" if labels.has_tools else "requests without tools"
    size = _SIZES[bisect.bisect(_KILOBYTES, measured.request_bytes / 1024)]
    form = "streamed requests" if labels.shape.stream else "requests that were not streamed"
    return "requests", tools, form, f"{tools} ({size})"


class OddShare(Struct, frozen=True, omit_defaults=True):
    score: float = 0.0
    odd: int = 0
    seen: int = 0  # From the first odd request to the latest,
    ordinary: int = 0  # and since then.
    odd_at: float = 0.0
    subject: str = ""  # What was odd about the request that raised it. It then stays the same.
    example: str = ""  # The latest odd request, in words.
    raised: bool = False
    accepted: bool = False


class OddShares:
    """A working copy of a detector's shares. A group with nothing odd has none."""

    def __init__(self, stored: dict[str, OddShare], at: float, tolerated: float) -> None:
        """A share of odd requests below ``tolerated`` does not build up."""
        self.shares = {group: each for group, each in stored.items() if at - each.odd_at < STALE_SECONDS}
        self._at = at
        self._drift = tolerated / (1 - tolerated)

    def note_odd(self, groups: Iterable[str], subject: str = "", example: str = "") -> None:
        for group in groups:
            share = self.shares.get(group, OddShare())
            self.shares[group] = replace(
                share,
                score=min(share.score + 1, ENOUGH),
                odd=share.odd + 1,
                seen=share.seen + share.ordinary + 1,
                ordinary=0,
                odd_at=self._at,
                subject=share.subject if share.raised else subject,
                example=example,
                raised=share.raised or share.score + 1 >= ENOUGH,
            )

    def note_ordinary(self, groups: Iterable[str]) -> None:
        for group in groups:
            if share := self.shares.get(group):
                share = replace(share, score=max(share.score - self._drift, 0), ordinary=share.ordinary + 1)
                has_ended = share.ordinary >= ORDINARY_RUN * (1 + share.seen / share.odd)
                if has_ended or not (share.score or share.raised):
                    del self.shares[group]
                else:
                    self.shares[group] = share

    def accept(self) -> None:
        """What is odd now raises no ticket until it has ended."""
        if any(share.raised for share in self.shares.values()):
            self.shares = {group: replace(share, accepted=True) for group, share in self.shares.items()}

    def finding(self) -> tuple[OddShare, str] | None:
        """The raised share that explains the most, and words such as "12 of 14 sampled requests"."""
        raised = [(group, each) for group, each in self.shares.items() if each.raised and not each.accepted]
        if not raised:
            return None
        group, share = max(raised, key=lambda item: (item[1].odd ** 2 / item[1].seen, -len(item[0])))
        return share, f"{share.odd:,} of {share.seen + share.ordinary:,} sampled {group}"
