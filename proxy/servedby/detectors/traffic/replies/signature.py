"""Do the signatures of Claude's thinking name the right model, and is there one of its own on each block?

A signature can't be verified offline, so a relay can forge one. It can accuse, and it never vouches for
traffic. No honest signature has been seen to name another model, so a few of them are enough for a page.
"""

import functools
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.alert import Alert, Proof
from servedby.detectors.base import (
    Accepted,
    Context,
    Detector,
    Finding,
    Grade,
    Observation,
    Policy,
    ProbeReplies,
    Topic,
    Want,
)
from servedby.detectors.traffic.names import can_answer_for
from servedby.detectors.traffic.shares import OddShare, OddShares, suspicion_in
from servedby.detectors.verdict import TrafficState
from servedby.detectors.window import Window
from servedby.dialects.model_names import ModelName, names_agree
from servedby.replies.result import ReplyCheck, Seal

ENOUGH = 5
TOLERATED_NAMES = 0.01  # It is low, so that a swap of one rare kind of request adds up too.
TOLERATED_SEALS = 0.05
MOST_CASES = 8
MOST_ACCEPTED = 16

PROBES = "probes"
REQUESTS = "requests"  # Apps' requests, and follow-ups of them.

_CLAUDE_WORDS = frozenset(("claude", "opus", "sonnet", "haiku", "fable", "mythos"))
_OTHER_VENDORS_WORDS = frozenset(("gpt", "gemini", "grok", "deepseek", "kimi", "glm", "qwen", "minimax"))
_SEAL_WORDS = {
    Seal.MISSING: "had thinking with no signature, which Anthropic would refuse on the next turn",
    Seal.REPEATED: "had a signature that had come before with other thinking",
}


class SignatureMemory(Struct, frozen=True, omit_defaults=True):
    names: dict[str, OddShare] = {}
    cases: tuple[tuple[str, str, str], ...] = ()  # The latest: a request's id, the claim and the name signed.
    probes_showed_it: bool = False
    accepted: tuple[str, ...] = ()
    seals: dict[str, OddShare] = {}


class _Reply(Struct, frozen=True):
    source: str
    request_id: str
    claim: str
    check: ReplyCheck


def step(memory: SignatureMemory, seen: Observation, context: Context) -> Finding[SignatureMemory] | None:
    if not isinstance(seen, Window | ProbeReplies | Accepted):
        return None

    seals = OddShares(memory.seals, context, TOLERATED_SEALS, ENOUGH)
    if isinstance(seen, Accepted):
        raised = [share.subject for share in memory.names.values() if share.raised]
        memory = replace(memory, accepted=(*memory.accepted, *raised)[-MOST_ACCEPTED:])
        seals.accept()

    # A page ends by evidence and never by age, or an upstream could lift the guard by signing nothing.
    standing = {
        source: replace(share, odd_at=context.at) if share.raised else share
        for source, share in memory.names.items()
        if not _is_right(share.subject, context.policy, memory.accepted)
    }
    names = OddShares(standing, context, TOLERATED_NAMES, ENOUGH)

    replies = [each for each in _replies_in(seen) if not _admits_another(each.claim, context.policy)]
    # Other vendors' Messages endpoints honestly have no signature.
    if _has_word(context.policy, _CLAUDE_WORDS):
        _note_seals(replies, seals)
    # A reseller's own name, such as `smart`, does not say which model should sign.
    can_tell = _has_word(context.policy, _CLAUDE_WORDS | _OTHER_VENDORS_WORDS)
    named = [each for each in replies if can_tell and each.check.signed_by]
    memory, wrong = _note_names(replace(memory, seals=seals.shares), named, names, context.policy)

    page = _page(names, memory, context)
    is_of_traffic = page is not None and REQUESTS in names.shares
    is_new_page = page is not None and context.kind not in context.verdict.guarded_by
    return Finding(
        memory,
        page or _ticket(seals, context),
        _wants(seen, memory, is_new_page=is_new_page) if named else Want.NOTHING,
        TrafficState.DIVERGES if is_of_traffic else TrafficState.UNCHECKED,
        guards=page is not None,
        suspicion=suspicion_in(memory.names, memory.seals),
        grade=_grade(seen, len(named), wrong, memory, context.at) if named else None,
    )


def _replies_in(seen: Observation) -> Iterator[_Reply]:
    if isinstance(seen, Window):
        for labels, sample in seen.samples():
            if sample.reply.seal and not labels.is_fallback:
                yield _Reply(REQUESTS, sample.request_id, labels.model, sample.reply)
    elif isinstance(seen, ProbeReplies):
        source = REQUESTS if seen.are_follow_ups else PROBES
        for each in seen.replies:
            if each.check.seal:
                yield _Reply(source, each.request_id, each.reported_model, each.check)


def _has_word(policy: Policy, words: frozenset[str]) -> bool:
    return any(
        words.intersection(ModelName.parse(name).words) for name in (policy.model, policy.expect) if name
    )


def _admits_another(claim: str, policy: Policy) -> bool:
    """Such a reply is `reported_model`'s concern."""
    return claim not in ("", policy.model) and not _is_right(claim, policy)


@functools.lru_cache(maxsize=1024)
def _is_right(name: str, policy: Policy, accepted: tuple[str, ...] = ()) -> bool:
    asked = [each for each in (policy.model, policy.expect) if each]
    asked = [each for each in asked if ModelName.parse(each).version] or asked  # `opus` fits too many models.
    is_asked = any(can_answer_for(name, each) or _may_be_one_claude(name, each) for each in asked)
    return is_asked or any(names_agree(name, other) for other in (*policy.aliases, *accepted))


def _may_be_one_claude(name: str, asked: str) -> bool:
    """Resellers add words of their own to a name, so only the line and the version can contradict it."""
    got, wanted = ModelName.parse(name), ModelName.parse(asked)
    version, wanted_version = ("".join(filter(str.isdecimal, each.version[:2])) for each in (got, wanted))
    words = _CLAUDE_WORDS.intersection(wanted.words)
    return bool(words) and words <= {*got.words} and wanted_version in ("", version)


def _note_seals(replies: list[_Reply], seals: OddShares) -> None:
    for reply in replies:
        if reply.check.seal is Seal.SIGNED:
            seals.note_ordinary([reply.source])
        else:
            seals.note_odd([reply.source], str(reply.check.seal))


def _note_names(
    memory: SignatureMemory, named: list[_Reply], names: OddShares, policy: Policy
) -> tuple[SignatureMemory, int]:
    """Also returns how many name another model."""
    wrong, probes_showed_it = [], memory.probes_showed_it
    for reply in named:
        if not _is_right(reply.check.signed_by, policy, memory.accepted):
            names.note_odd([reply.source], reply.check.signed_by)
            wrong.append((reply.request_id, reply.claim, reply.check.signed_by))
            probes_showed_it |= reply.source == PROBES
        elif reply.source == PROBES and probes_showed_it:
            # While the guard holds traffic back, probes may be all the evidence that comes. They speak for
            # traffic only if the swap has hit them too.
            names.note_ordinary([PROBES, REQUESTS])
        else:
            names.note_ordinary([reply.source])

    cases = (*memory.cases, *wrong)[-MOST_CASES:] if names.shares else ()
    probes_showed_it &= bool(names.shares)
    return replace(memory, names=names.shares, cases=cases, probes_showed_it=probes_showed_it), len(wrong)


def _wants(seen: Observation, memory: SignatureMemory, *, is_new_page: bool) -> Want:
    """Ask for the replies that can settle a fresh suspicion, or end a page whose cause seems to be gone."""
    if is_new_page and not memory.probes_showed_it:
        return Want.PROBE  # Probes can lift the page later only if they show the swap now.
    if not isinstance(seen, ProbeReplies) or not any(map(_is_unsettled, memory.names.values())):
        return Want.NOTHING
    if seen.are_follow_ups:
        return Want.FOLLOW_UP
    return Want.PROBE if memory.probes_showed_it else Want.NOTHING


def _is_unsettled(share: OddShare) -> bool:
    """A page whose next wrong name is overdue, or a suspicion whose latest name was wrong."""
    return share.ordinary >= share.seen / share.odd if share.raised else not share.ordinary


def _grade(seen: Observation, named: int, wrong: int, memory: SignatureMemory, at: float) -> Grade:
    scope = ""
    if isinstance(seen, ProbeReplies):
        scope = "follow-ups" if seen.are_follow_ups else PROBES
    return Grade(not wrong, not memory.names, at, scope, counts=(named - wrong, wrong))


def _page(names: OddShares, memory: SignatureMemory, context: Context) -> Alert | None:
    if (found := names.finding()) is None:
        return None
    (share, replies), asked = found, context.policy.model
    summary = (
        f"Replies to {replies} claim to be from {asked}, but the signatures of their thinking name "
        f"{share.subject}."
    )
    proof = Proof(("Request", "The reply claims", "Its signature names"), memory.cases)
    return context.alert(summary, asked, share.subject, pages=True, proof=proof)


def _ticket(seals: OddShares, context: Context) -> Alert | None:
    if (found := seals.finding()) is None:
        return None
    share, replies = found
    return context.alert(f"Replies to {replies} {_SEAL_WORDS[Seal(share.subject)]}.", after=share.subject)


DETECTOR = Detector(
    kind="signature",
    version=1,
    topic=Topic.TRAFFIC,
    memory=SignatureMemory,
    step=step,
    advice=(
        "Ask the provider which model it serves, and whether it changes thinking blocks. "
        "If the signed name is the model that you bought, add it to the target's `aliases`."
    ),
)
