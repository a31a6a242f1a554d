"""Do replies report a lesser service tier than their requests asked for?"""

from msgspec import Struct

from servedby.detectors.base import Accepted, Context, Detector, Finding, Observation, Topic
from servedby.detectors.traffic.shares import OddShare, OddShares, groups_of
from servedby.detectors.window import Window

TOLERATED = 0.3  # Providers openly serve some priority requests at the standard tier when they are busy.

# `auto` leaves the choice to the provider, so it has no rank.
_TIERS = (
    "flex batch on_demand_flex on_demand_offpeak",
    "default standard standard_only on_demand",
    "priority fast ultrafast performance on_demand_priority",
)
_RANKS = {tier: rank for rank, tiers in enumerate(_TIERS) for tier in tiers.split()}

_HIDES_TIER = "ChatGPT's Codex backend reports one tier whatever was asked, so Codex's tier is not checked."


class TierMemory(Struct, frozen=True, omit_defaults=True):
    shares: dict[str, OddShare] = {}
    hides_tier: bool = False


def step(memory: TierMemory, seen: Observation, context: Context) -> Finding[TierMemory]:
    shares = OddShares(memory.shares, context, TOLERATED)
    hides_tier = memory.hides_tier
    if isinstance(seen, Accepted):
        shares.accept()

    for labels, _ in seen.samples() if isinstance(seen, Window) else ():
        asked, served = _RANKS.get(labels.asked_tier), _RANKS.get(labels.tier)
        if not asked or served is None:  # Nothing is below the lowest tier.
            continue
        if labels.hides_tier:
            hides_tier = True
        elif served < asked:
            shares.note_odd(groups_of(labels), f"{labels.asked_tier} {labels.tier}")
        else:
            hides_tier = False
            shares.note_ordinary(groups_of(labels))

    alert = None
    if found := shares.finding():
        (before, after), requests = found[0].subject.split(), found[1]
        summary = f"{requests} were served at a lesser tier than they asked for: {after}, not {before}."
        alert = context.alert(summary, before, after)
    return Finding(TierMemory(shares.shares, hides_tier), alert, limit=_HIDES_TIER if hides_tier else "")


DETECTOR = Detector(
    kind="lesser_tier",
    version=2,
    topic=Topic.TRAFFIC,
    memory=TierMemory,
    step=step,
    advice="Check that your account may use the tier that apps ask for, and which tier the bill shows.",
)
