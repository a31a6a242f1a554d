"""Do replies name the model that was asked for, in traffic and in probes, and the same one as before?"""

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.alert import Alert
from servedby.detectors.base import (
    Accepted,
    Answer,
    Context,
    Detector,
    Finding,
    NewSettings,
    Observation,
    Topic,
    Want,
)
from servedby.detectors.streak import Streak
from servedby.detectors.traffic.names import can_answer_for
from servedby.detectors.traffic.shares import ENOUGH, OddShare, OddShares, groups_of
from servedby.detectors.verdict import TrafficState
from servedby.detectors.window import Window, as_label
from servedby.dialects.model_names import names_agree
from servedby.units import DAY

USUAL_NAMES = 6  # A pool may report several names from the start.
MOST_ACCEPTED = 16
TOLERATED = 0.03
CONSISTENT_FOR_SECONDS = DAY  # After the latest sampled request.


class NameMemory(Struct, frozen=True, omit_defaults=True):
    usual: tuple[str, ...] = ()  # The first names that probes reported.
    streak: Streak = Streak()  # The probes that reported another name.
    accepted: tuple[str, ...] = ()

    shares: dict[str, OddShare] = {}  # This field and the next two are about the traffic.
    replies: int = 0  # The replies that named the right model, counted up to `ENOUGH`.
    replied_at: float = 0.0


def step(memory: NameMemory, seen: Observation, context: Context) -> Finding[NameMemory]:
    if isinstance(seen, Accepted):
        names = [share.subject for share in memory.shares.values() if share.raised]
        names += [memory.streak.after] if memory.streak.raised else []
        memory = replace(memory, accepted=tuple(dict.fromkeys((*memory.accepted, *names)))[-MOST_ACCEPTED:])
    if isinstance(seen, Accepted | NewSettings) or _is_alias(memory.streak.after, memory, context):
        memory = replace(memory, usual=(), streak=Streak())
    if context.at - memory.replied_at > CONSISTENT_FOR_SECONDS:
        memory = replace(memory, replies=0)

    # A name may have been allowed since it was counted.
    odd = {
        group: each for group, each in memory.shares.items() if not _is_allowed(each.subject, memory, context)
    }
    shares = OddShares(odd, context, TOLERATED)

    wants = Want.NOTHING
    if isinstance(seen, Window):
        memory = _note_window(memory, seen, shares, context)
    elif isinstance(seen, Answer) and seen.reported_model and not seen.is_repeated:
        memory = _note_probe(memory, as_label(seen.reported_model), context)
        wants = Want.PROBE if memory.streak.is_in_doubt else wants

    memory = replace(memory, shares=shares.shares)
    if found := shares.finding():
        (share, requests), asked = found, context.policy.model
        summary = f"Replies to {requests} name another model than {asked}, such as {share.subject}."
        return Finding(memory, context.alert(summary, asked, share.subject), wants, TrafficState.DIVERGES)

    state = TrafficState.CONSISTENT if memory.replies >= ENOUGH else TrafficState.UNCHECKED
    suspicion = f"A probe's reply named {memory.streak.after}." if memory.streak.is_in_doubt else ""
    return Finding(memory, _probes_ticket(memory.streak, context), wants, state, suspicion=suspicion)


def _note_window(memory: NameMemory, window: Window, shares: OddShares, context: Context) -> NameMemory:
    replies = 0
    allowed = {each.model for each in window.labels if _is_allowed(each.model, memory, context)}
    for labels, _ in window.samples():
        if not labels.model or labels.is_fallback:
            continue
        if labels.model in allowed:
            shares.note_ordinary(groups_of(labels))
            replies += 1
        else:
            shares.note_odd(groups_of(labels), labels.model)
    return (
        replace(memory, replies=min(memory.replies + replies, ENOUGH), replied_at=context.at)
        if replies
        else memory
    )


def _note_probe(memory: NameMemory, name: str, context: Context) -> NameMemory:
    """A name that the asked one allows can still be a change, as when `-latest` moves to a new version."""
    if not _is_allowed(name, memory, context):
        return replace(memory, streak=memory.streak.note(True, context.policy.model, name))
    if len(memory.usual) < USUAL_NAMES:
        return replace(memory, usual=(*memory.usual, name), streak=memory.streak.note(False))

    is_usual = _is_alias(name, memory, context) or any(names_agree(name, each) for each in memory.usual)
    return replace(memory, streak=memory.streak.note(not is_usual, memory.usual[-1], name))


def _probes_ticket(streak: Streak, context: Context) -> Alert | None:
    count = f"{sum(streak.odd)} of the latest {len(streak.odd)}"
    return streak.ticket(context, f"Replies to {count} probes name the model {{after}}, not {{before}}.")


def _is_alias(name: str, memory: NameMemory, context: Context) -> bool:
    return bool(name) and any(
        names_agree(name, as_label(alias)) for alias in (*context.policy.aliases, *memory.accepted)
    )


def _is_allowed(name: str, memory: NameMemory, context: Context) -> bool:
    policy = context.policy
    if not policy.model or any(
        can_answer_for(name, asked) for asked in (policy.model, policy.expect) if asked
    ):
        return True
    return _is_alias(name, memory, context)


DETECTOR = Detector(
    kind="reported_model",
    version=3,
    topic=Topic.TRAFFIC,
    memory=NameMemory,
    step=step,
    advice=(
        "Ask the provider which model it serves, and look for a new version in its release notes. "
        "If it is another name for the right model, add it to the target's `aliases`."
    ),
    follows_model=True,
)
