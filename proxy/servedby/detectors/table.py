"""The detectors, in the order in which they run. Each sees the verdict as those above it have left it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from servedby.detectors import (
    attribution,
    bank_changed_verdict,
    cached_answers,
    drift,
    identity,
    input_tokens,
    lost_context,
    reasoning_tokens,
    reported_model,
    skewed_answers,
)
from servedby.detectors.base import SCORER, Detector
from servedby.detectors.traffic import lesser_tier, new_backend
from servedby.detectors.traffic.bills import cache_misses, cut_context, cut_reasoning, padded_bill
from servedby.detectors.traffic.follow_ups import follow_up
from servedby.detectors.traffic.replies import broken_tool_calls, signature, unusable_replies
from servedby.detectors.traffic.routes import other_route

_ROWS: tuple[Detector[Any], ...] = (
    attribution.DETECTOR,
    identity.DETECTOR,
    drift.DETECTOR,
    bank_changed_verdict.DETECTOR,
    cached_answers.DETECTOR,
    skewed_answers.DETECTOR,
    input_tokens.DETECTOR,
    reasoning_tokens.DETECTOR,
    reported_model.DETECTOR,
    signature.DETECTOR,
    other_route.DETECTOR,
    new_backend.DETECTOR,
    padded_bill.DETECTOR,
    cache_misses.DETECTOR,
    cut_context.DETECTOR,
    cut_reasoning.DETECTOR,
    lesser_tier.DETECTOR,
    broken_tool_calls.DETECTOR,
    unusable_replies.DETECTOR,
    lost_context.DETECTOR,
    follow_up.DETECTOR,
)

DETECTORS = {detector.kind: detector for detector in _ROWS}


def recomputable(versions: Mapping[str, int], *, has_same_scorer: bool) -> frozenset[str]:
    """The detectors that still have these versions, and read only from others that do."""
    same = {kind for kind, each in DETECTORS.items() if versions.get(kind) == each.version}
    same |= {SCORER} if has_same_scorer else set()
    while lost := {each.kind for each in _ROWS if each.kind in same and not same.issuperset(each.reads)}:
        same -= lost
    return frozenset(same - {SCORER})


# A struct with a field for each detector's memory. One that a stored state lacks starts from its defaults.
if TYPE_CHECKING:
    Memories = Any
else:
    Memories = msgspec.defstruct(
        "Memories",
        [(each.kind, each.memory, msgspec.field(default_factory=each.memory)) for each in _ROWS],
        frozen=True,
    )
