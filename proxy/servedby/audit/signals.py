"""Lesser signals: what a reply says about itself, and answers that are no use as evidence.

An upstream can forge or innocently change any of these, so they are only ever tickets. Each one makes a
run of observations, odd or ordinary. A few odd ones raise it, and a run of ordinary ones resolves it.
"""

import statistics
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from servedby.audit.verdicts import Alarm, AlarmKind, Severity
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.sifting import Sifted

OBSERVATIONS_KEPT = 12

# More than a round has, so that a further round always confirms. One repeated list, though, is no accident.
ODD_TO_RAISE = 4
ODD_TO_RAISE_CACHED = 1

# The count in a prompt can change its length by a token or two. Close models differ by five.
INPUT_TOKEN_TOLERANCE = 2
MOST_WORDINGS = 64

# Reasoning lengths scatter widely and often have two modes, so they are compared by rank (Mann-Whitney):
# nearly every recent one must lie on one side of the usual ones, and the medians must be far apart.
USUAL_REASONING = 18
RECENT_REASONING = 9
REASONING_RANK_SHARE = 0.95
REASONING_RATIO = 1.5
REASONING_SLACK = 32

# A pool may report several names from the start. Those in the first two rounds are the usual ones.
NAMES_LEARNED_FROM = 6
LONGEST_NAME = 100

SUMMARIES = {
    AlarmKind.INPUT_TOKENS: "The same prompt now counts as {after} input tokens, not {before}.",
    AlarmKind.REASONING_TOKENS: "An answer now takes about {after} reasoning tokens, not {before}.",
    AlarmKind.REPORTED_MODEL: "Replies now name the model {after}, not {before}.",
    AlarmKind.CACHED_ANSWERS: "The same answer came more than once, so something may be caching replies.",
    AlarmKind.SKEWED_ANSWERS: "Answers hold only large numbers, so something may be altering the prompt.",
}


class Answer(Struct, frozen=True):
    """An accepted probe, as the monitor sees it. A missing count or name is no evidence either way."""

    numbers: Numbers
    wording: str = ""
    expected_count: int = 0
    input_tokens: int | None = None
    reasoning_tokens: int | None = None
    reported_model: str | None = None


class Watch(Struct, frozen=True, omit_defaults=True):
    odd: tuple[bool, ...] = ()
    raised: bool = False
    before: str = ""
    after: str = ""


class Signals(Struct, frozen=True, omit_defaults=True):
    input_tokens: dict[str, int] = {}
    usual_reasoning: tuple[int, ...] = ()
    recent_reasoning: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    # Only signals with an odd observation among their latest have an entry.
    watches: dict[AlarmKind, Watch] = {}


def update_signals(signals: Signals, answers: Sequence[Answer], sifted: Sifted) -> Signals:
    for index, answer in enumerate(answers):
        signals = _note(signals, AlarmKind.CACHED_ANSWERS, index in sifted.repeated)
        signals = _note(signals, AlarmKind.SKEWED_ANSWERS, index in sifted.skewed)
        if index in sifted.repeated:
            continue

        # Some relays report zero when they don't count.
        if answer.input_tokens and answer.wording:
            signals = _watch_input(signals, answer.wording, answer.input_tokens)
        if answer.reasoning_tokens is not None:
            signals = _watch_reasoning(signals, answer.reasoning_tokens)
        if answer.reported_model:
            signals = _watch_name(signals, answer.reported_model[:LONGEST_NAME])

    return signals


def signal_alarms(signals: Signals, at: float) -> list[Alarm]:
    return [
        Alarm(
            kind,
            Severity.TICKET,
            since=at,
            before=watch.before,
            after=watch.after,
            summary=SUMMARIES[kind].format(before=watch.before, after=watch.after),
        )
        for kind, watch in signals.watches.items()
        if watch.raised
    ]


def _watch_input(signals: Signals, wording: str, tokens: int) -> Signals:
    usual = signals.input_tokens.get(wording)
    if usual is not None:
        return _note(
            signals, AlarmKind.INPUT_TOKENS, abs(tokens - usual) > INPUT_TOKEN_TOLERANCE, usual, tokens
        )

    # While counts are off, a wording met for the first time would teach the wrong one.
    watch = signals.watches.get(AlarmKind.INPUT_TOKENS, Watch())
    if watch.raised or any(watch.odd[-ODD_TO_RAISE:]) or len(signals.input_tokens) >= MOST_WORDINGS:
        return signals
    return replace(signals, input_tokens={**signals.input_tokens, wording: tokens})


def _watch_reasoning(signals: Signals, tokens: int) -> Signals:
    usual = signals.usual_reasoning
    if len(usual) < USUAL_REASONING:
        return replace(signals, usual_reasoning=(*usual, tokens))

    recent = (*signals.recent_reasoning, tokens)[-RECENT_REASONING:]
    signals = replace(signals, recent_reasoning=recent)
    if len(recent) < RECENT_REASONING:
        return signals

    before, after = statistics.median_low(usual), statistics.median_low(recent)
    odd = max(before, after) > REASONING_RATIO * min(before, after) + REASONING_SLACK
    if odd and not signals.watches.get(AlarmKind.REASONING_TOKENS, Watch()).raised:
        above = statistics.fmean((new > old) + (new == old) / 2 for new in recent for old in usual)
        odd = max(above, 1 - above) >= REASONING_RANK_SHARE

    return _note(signals, AlarmKind.REASONING_TOKENS, odd, before, after)


def _watch_name(signals: Signals, name: str) -> Signals:
    if len(signals.names) < NAMES_LEARNED_FROM:
        return replace(signals, names=(*signals.names, name))
    return _note(signals, AlarmKind.REPORTED_MODEL, name not in signals.names, signals.names[-1], name)


def _note(signals: Signals, kind: AlarmKind, odd: bool, before: object = "", after: object = "") -> Signals:
    if not odd and kind not in signals.watches:
        return signals

    watches = dict(signals.watches)
    watch = watches.get(kind, Watch())
    latest = (*watch.odd, odd)[-OBSERVATIONS_KEPT:]
    enough = ODD_TO_RAISE_CACHED if kind is AlarmKind.CACHED_ANSWERS else ODD_TO_RAISE

    if not any(latest):
        del watches[kind]
    elif odd and not watch.raised:
        watches[kind] = Watch(latest, sum(latest) >= enough, str(before), str(after))
    else:
        watches[kind] = replace(watch, odd=latest)

    return replace(signals, watches=watches)
