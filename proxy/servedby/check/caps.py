"""Looks for a hidden limit on output or reasoning in all of a check's replies, with the proxy's test."""

from collections.abc import Iterator

from servedby.check.audit import Audit
from servedby.conversations.families import family_of
from servedby.detectors.traffic.piles import LOWEST_LIMIT, Pile
from servedby.probes.result import Outcome


def cap_found(audit: Audit) -> str | None:
    """The limit, as a sentence."""
    for what, counts, may_be_in_steps in _counts(audit):
        pile = Pile()
        for place, count in counts.items():
            pile = pile.note(count, place, may_be_in_steps=may_be_in_steps)
        if pile.limit:
            return f"{pile.requests} {what} at exactly {pile.limit:,} tokens, a limit that we did not set."
    return None


def may_be_capped(audit: Audit) -> bool:
    """Whether the highest count has come twice, and is not yet known to be a limit."""
    tops = (sorted(counts.values())[-2:] for _, counts, _ in _counts(audit) if len(counts) > 1)
    return any(LOWEST_LIMIT <= second == first for second, first in tops) and not cap_found(audit)


def _counts(audit: Audit) -> Iterator[tuple[str, dict[int, int], bool]]:
    """Each kind of count in words, the counts by a mark of their reply, and whether they come in steps."""
    # A whole list has the length that it was asked to have. One that is reported as cut hides nothing.
    short = {
        each.check.text_checksum or -place: each.usage.output_tokens or 0  # One fixed answer counts once.
        for place, each in enumerate(audit.results)
        if each.check.ends_abruptly
        and len(each.numbers) < each.challenge.expected_count
        and each.outcome is not Outcome.CUT_OFF
    }
    yield "long replies stopped short", short, False

    # A count that never varies was made up by a relay, and says nothing of the model.
    thoughts = dict(enumerate(filter(None, (each.usage.reasoning_tokens for each in audit.results))))
    if len(set(thoughts.values())) > 1 and not (audit.sets_budget or audit.policy.adds_input):
        yield "replies stopped reasoning", thoughts, bool(family_of(audit.policy.model).reasoning_step)
