"""Is a lasting share of requests odd, among all of them or in one group?

Each group has a CUSUM: an odd request adds one, an ordinary one takes a little off, and a ticket is raised at
a fixed score. Honest oddities are assumed to be rare, and to come in runs shorter than that score.
"""

import functools
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from servedby.conversations.kind import RequestKind
from servedby.detectors.base import Context
from servedby.detectors.window import Labels
from servedby.fingerprint.statistics import cusum
from servedby.units import DAY

ENOUGH = 10
SUSPECT_SCORE = 1.1  # Two odd requests close together.
STALE_SECONDS = 3 * DAY  # A finding ends after three days with no new case.

# A ticket ends after this many ordinary requests, and as many times the usual gap between odd ones. If the
# cause were still there, such a run would have a chance of about one in 20,000.
ORDINARY_RUN = 10

ALL = "requests"
TOOL_RESULTS = "requests that end in a tool result"
SUB_AGENTS = "sub-agents' requests"


def groups_of(labels: Labels) -> tuple[str, ...]:
    """In words, the widest first. A relay may treat any of these differently from the rest."""
    return _groups(labels.kind, labels.shape.stream)


@functools.cache
def _groups(kind: RequestKind, is_stream: bool) -> tuple[str, ...]:
    tools = "requests with tools" if kind.has_tools else "requests without tools"
    form = "streamed requests" if is_stream else "requests that were not streamed"
    groups = [ALL, tools, form]
    groups += [TOOL_RESULTS] * kind.ends_in_tool_result + [SUB_AGENTS] * kind.is_sub_agent
    return (*groups, str(kind))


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

    @property
    def sampled(self) -> int:
        return self.seen + self.ordinary


class OddShares:
    """A working copy of a detector's shares. A group with nothing odd has none."""

    def __init__(
        self, stored: dict[str, OddShare], context: Context, tolerated: float, enough: float = ENOUGH
    ) -> None:
        """A share of odd requests below ``tolerated`` does not build up. ``enough`` in a row raise it."""
        self._at = at = context.at
        self.shares = {}
        for group, each in stored.items():
            if at - each.odd_at < STALE_SECONDS:
                self.shares[group] = each
        line = context.policy.highest_line
        self._enough = line if line and line < enough else enough
        self._drift = tolerated / (1 - tolerated)

    def note_odd(self, groups: Iterable[str], subject: str = "", example: str = "") -> None:
        for group in groups:
            share = self.shares.get(group, OddShare())
            self.shares[group] = replace(
                share,
                score=cusum(share.score, 1, self._enough),
                odd=share.odd + 1,
                seen=share.sampled + 1,
                ordinary=0,
                odd_at=self._at,
                subject=share.subject if share.raised else subject,
                example=example,
                raised=share.raised or share.score + 1 >= self._enough,
            )

    def note_ordinary(self, groups: Iterable[str]) -> None:
        for group in groups if self.shares else ():
            if share := self.shares.get(group):
                share = replace(share, score=cusum(share.score, -self._drift), ordinary=share.ordinary + 1)
                is_long_run = share.ordinary >= ORDINARY_RUN * (1 + share.seen / share.odd)
                has_ended = is_long_run if share.raised else not share.score
                if has_ended:
                    del self.shares[group]
                else:
                    self.shares[group] = share

    def accept(self) -> None:
        """What is odd now raises no ticket until it has ended."""
        if any(share.raised for share in self.shares.values()):
            self.shares = {group: replace(share, accepted=True) for group, share in self.shares.items()}

    def finding(self) -> tuple[OddShare, str] | None:
        """The raised share that explains the most, and words such as "12 of 14 sampled requests"."""
        if not self.shares:
            return None
        raised = [(group, each) for group, each in self.shares.items() if each.raised and not each.accepted]
        if not raised:
            return None
        group, share = max(raised, key=lambda item: (item[1].odd ** 2 / item[1].sampled, -len(item[0])))
        return share, f"{share.odd:,} of {share.sampled:,} sampled {group}"


def suspicion_in(*groups: Mapping[str, OddShare]) -> str:
    """The strongest of these shares as a sentence, if a few more requests could raise it."""
    suspect = (each for shares in groups for each in shares.values() if each.score >= SUSPECT_SCORE)
    if (share := max(suspect, key=lambda each: each.score, default=None)) is None:
        return ""
    example = share.example or share.subject
    return f"{share.odd} replies were odd{f' ({example})' if example else ''}."
