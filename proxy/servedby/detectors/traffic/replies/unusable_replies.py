"""Is a lasting share of replies empty, off their strict schema, garbled, or cut at one length?

All of these come with a status of success. Each is counted only among the replies that could have shown it.

An empty turn after a tool's result can be honest, and some models end every task with one. So a share of
such turns counts only beside a reply that was certainly a fault, and only while it is new to the target.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.alert import Alert, Proof
from servedby.detectors.base import Accepted, Context, Detector, Finding, Observation, ProbeReplies, Topic
from servedby.detectors.traffic.cases import ROWS_KEPT, Case, OpenCase, Row
from servedby.detectors.traffic.piles import LOWEST_LIMIT, Pile
from servedby.detectors.traffic.replies.past import Skips, faded
from servedby.detectors.traffic.shares import STALE_SECONDS, groups_of, suspicion_in
from servedby.detectors.window import Sample, Window
from servedby.replies.result import Damage, ReplyCheck

ENOUGH = 4.1  # Five close together.
TOLERATED = 0.05  # Honest models now and then say nothing, or fall into a loop.
HABIT = 15  # After this many empty turns with no certain fault beside them, they are the model's own.

# The problems that a ticket can name. Kinds of damage that share a cause are counted together.
EMPTY, OFF_SCHEMA, GARBLED, CUT_SHORT = "empty", "off_schema", "garbled", "cut_short"
SILENT = "silent"  # The empty replies, with those that can be honest.
_PROBLEMS = {Damage.EMPTY: EMPTY, Damage.ONLY_REASONING: EMPTY, Damage.OFF_SCHEMA: OFF_SCHEMA}


class Lengths(Struct, frozen=True, omit_defaults=True):
    pile: Pile = Pile()
    at: float = 0.0
    request_ids: tuple[str, ...] = ()  # Of the latest replies that ended at the pile's limit.
    accepted: int = 0


class RepliesMemory(Struct, frozen=True, omit_defaults=True):
    cases: dict[str, Case] = {}
    silences: float = 0.0  # A fading count of the empty turns that had no certain fault beside them.
    lengths: Lengths = Lengths()
    skips: Skips = Skips()


class _Reply(Struct, frozen=True):
    groups: tuple[str, ...]
    request_id: str
    check: ReplyCheck


def step(memory: RepliesMemory, seen: Observation, context: Context) -> Finding[RepliesMemory]:
    cases = {
        problem: OpenCase(memory.cases.get(problem, Case()), context, TOLERATED, ENOUGH)
        for problem in (EMPTY, SILENT, OFF_SCHEMA, GARBLED)
    }
    lengths, silences = memory.lengths, memory.silences
    if context.at - lengths.at >= STALE_SECONDS:
        lengths = Lengths(accepted=lengths.accepted)

    if isinstance(seen, Accepted):
        for case in cases.values():
            case.accept()
        lengths = replace(lengths, accepted=lengths.pile.limit or lengths.accepted)

    skipped = 0
    is_quiet = not (memory.cases or silences)  # Until a reply is odd, there is nothing to count.
    for reply in _replies_in(seen):
        is_quiet = is_quiet and not (reply.check.damage or reply.check.is_silent)
        if not is_quiet:
            _note_reply(reply, cases)
            silences = faded(silences, adds_one=reply.check.is_silent and not cases[EMPTY].has_odd)
        skipped += reply.check.is_skipped
    for _, sample in seen.samples() if isinstance(seen, Window) else ():
        lengths = _note_length(lengths, sample, context.at)

    kept = {problem: case.stored() for problem, case in cases.items() if case.has_odd}
    # Silences speak only for a case of empty replies that is still open, and only if they are no habit.
    if silences >= HABIT or not cases[EMPTY].has_odd or cases[EMPTY].finding():
        del cases[SILENT]

    skips = memory.skips.plus(skipped, context.at)
    return Finding(
        RepliesMemory(kept, silences, lengths, skips),
        _ticket(cases, lengths, context),
        limit=f"{skips.count:,} sampled replies were too large or too odd to check." if skips.count else "",
        suspicion=suspicion_in(*(case.shares for problem, case in kept.items() if problem in cases)),
    )


def _replies_in(seen: Observation) -> Iterator[_Reply]:
    if isinstance(seen, Window):
        for labels, sample in seen.samples():
            yield _Reply(groups_of(labels), sample.request_id, sample.reply)
    elif isinstance(seen, ProbeReplies):
        groups = ("follow-ups" if seen.are_follow_ups else "probes",)
        yield from (_Reply(groups, each.request_id, each.check) for each in seen.replies)


def _note_reply(reply: _Reply, cases: dict[str, OpenCase]) -> None:
    check, damage = reply.check, reply.check.damage
    found = _PROBLEMS.get(damage, GARBLED) if damage else None
    tested = {EMPTY: check.must_answer, OFF_SCHEMA: check.must_fit_schema, GARBLED: check.has_text}
    for problem, is_tested in tested.items():
        if damage and problem == found:
            cases[problem].note_odd(reply.groups, damage.words, (reply.request_id, damage.value))
        elif is_tested:
            cases[problem].note_ordinary(reply.groups)

    if check.is_silent or found == EMPTY:
        cases[SILENT].note_odd(reply.groups, "had no answer", (reply.request_id, str(damage or Damage.EMPTY)))
    elif check.has_text or check.calls:
        cases[SILENT].note_ordinary(reply.groups)


def _note_length(lengths: Lengths, sample: Sample, at: float) -> Lengths:
    """A reply that ends cleanly can speak against a limit, but not for one. A fixed answer has one length."""
    count = sample.usage.output_tokens or 0
    if count < LOWEST_LIMIT or (not sample.reply.ends_abruptly and count in dict(lengths.pile.latest)):
        return lengths

    pile = lengths.pile.note(count, sample.reply.text_checksum or sample.request, may_be_in_steps=False)
    ids = (*lengths.request_ids, sample.request_id) if count == pile.limit else lengths.request_ids
    return Lengths(pile, at, ids[-ROWS_KEPT:] if pile.limit else (), lengths.accepted)


def _ticket(cases: dict[str, OpenCase], lengths: Lengths, context: Context) -> Alert | None:
    """It names every problem that has a lasting share."""
    sentences, rows = {}, list[Row]()
    for problem, case in cases.items():
        if found := case.finding():
            sentences[EMPTY if problem == SILENT else problem] = (
                f"Replies to {found[0]} were unusable: the latest {found[1]}."
            )
            rows += case.rows

    pile = lengths.pile
    if pile.limit not in (0, lengths.accepted):
        sentences[CUT_SHORT] = (
            f"{pile.requests} of the latest {len(pile.latest)} long replies were cut short at exactly "
            f"{pile.limit:,} output tokens, a limit that their requests did not set."
        )
        rows += [(request_id, CUT_SHORT) for request_id in lengths.request_ids]

    if not sentences:
        return None
    proof = Proof(("Request", "Its reply"), tuple(rows))
    return context.alert(" ".join(sentences.values()), after=next(iter(sentences)), proof=proof)


DETECTOR = Detector(
    kind="unusable_replies",
    version=1,
    topic=Topic.TRAFFIC,
    memory=RepliesMemory,
    step=step,
    advice=(
        "Send the provider the requests' ids. If replies are cut short, set an output limit in the request, "
        "since the host may have a low default."
    ),
)
