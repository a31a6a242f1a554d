"""The number list: a challenge whose answer is the model's fingerprint."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from servedby.errors import UserError
from servedby.files import MIB, decode_json, read_text
from servedby.fingerprint.challenges import Challenge, Wording, wording_of
from servedby.fingerprint.numbers import (
    MINIMUM_NUMBERS,
    MOST_CHARACTERS,
    ListReading,
    minimum_count,
    read_list,
)
from servedby.fingerprint.numbers.layout import without_echoes
from servedby.probes.kinds.base import ProbeAnswer, ProbeKind, ReplyText
from servedby.probes.result import Outcome, ProbeFailure

# How many times the requested count a list may run to before we hang up. Models lose count by a few dozen
# and then stop by themselves, which brings their usage. Until its reasoning is seen to end, a model may also
# be writing a draft, whose closing tag is worth waiting for.
OVERRUN = 1.5
OVERRUN_OF_A_DRAFT = 4

MOST_FILE_BYTES = 4 * MIB
MOST_CHALLENGES = 10_000
MOST_PROMPT_CHARACTERS = 100_000
MOST_NUMBERS = 2_000

_NUMBER = re.compile(r"\d+")


class NumberProbe(ProbeKind):
    is_cut = True  # Its numbers end at the requested count.

    def progress(self, text: str) -> int:
        return len(_NUMBER.split(text, self.challenge.expected_count)) - 1

    def runs_on(self, reply: ReplyText) -> bool:
        expected = self.challenge.expected_count
        if len(_NUMBER.split(reply.text, int(OVERRUN * expected))) < OVERRUN * expected:
            return False  # Nearly every answer, which is then parsed only once.

        reading = read_list(reply.text, expected)
        overrun = OVERRUN if _follows_reasoning(reading, reply) else OVERRUN_OF_A_DRAFT
        return len(reading.numbers) >= overrun * expected

    def read(self, reply: ReplyText) -> ProbeAnswer:
        expected = self.challenge.expected_count
        text = without_echoes(reply.text, reply.request) if reply.request else reply.text
        reading = read_list(text, expected)
        count, needed = len(reading.numbers), minimum_count(expected)
        # Unless the model has finished, words around a list may be reasoning that is yet to close.
        is_final = reply.is_finished or reading.is_bare or _follows_reasoning(reading, reply)

        failure = None
        if reading.is_ambiguous or (count >= expected and not is_final):
            failure = ProbeFailure(
                Outcome.DRAFT, "the list can't be told from a draft in the model's reasoning"
            )
        elif count < needed:
            failure = ProbeFailure(Outcome.SHORT_LIST, f"too few numbers: {count} of the {needed} needed")

        keeps_words = not reply.is_private and len(reading.text) < MOST_CHARACTERS
        numbers = reading.numbers if keeps_words else reading.numbers[:MOST_NUMBERS]
        return ProbeAnswer(
            text=reading.text if keeps_words else ", ".join(map(str, numbers)),
            numbers=numbers[:expected] if self.is_cut else numbers,
            is_whole=count >= expected,
            failure=failure,
        )


def _follows_reasoning(reading: ListReading, reply: ReplyText) -> bool:
    return reading.follows_reasoning or reply.has_reasoned


class _Written(msgspec.Struct):
    id: Annotated[str, Meta(min_length=1, max_length=200)] | int
    prompt: Annotated[str, Meta(max_length=MOST_PROMPT_CHARACTERS)]
    # An answer shorter than the minimum is never scored, so asking for one would only waste tokens.
    expected_count: Annotated[int, Meta(ge=MINIMUM_NUMBERS, le=MOST_NUMBERS)]


def load_challenges(path: Path) -> tuple[Challenge, ...]:
    """An operator's own challenges: a JSON array of ``{id, prompt, expected_count}``."""
    written = decode_json(read_text(path, MOST_FILE_BYTES), list[_Written], str(path), strict=False)
    if not 1 <= len(written) <= MOST_CHALLENGES:
        raise UserError(f"{path}: holds {len(written)} challenges; give 1 to {MOST_CHALLENGES}")

    [(commonest, uses)] = Counter(str(entry.id) for entry in written).most_common(1)
    if uses > 1:
        raise UserError(f"{path}: the id {commonest!r} is used {uses} times")

    return tuple(_challenge(entry, path) for entry in written)


def _challenge(entry: _Written, path: Path) -> Challenge:
    if not entry.prompt.strip():
        raise UserError(f"{path}: challenge {entry.id!r} has an empty prompt")
    if "\0" in f"{entry.id}{entry.prompt}":
        raise UserError(f"{path}: challenge {entry.id!r} holds a NUL character")

    # Challenges that differ only in their count share a wording, so their input tokens can be compared.
    wording = wording_of(entry.prompt, entry.expected_count) or Wording.of(entry.prompt)
    return Challenge(str(entry.id), entry.prompt, entry.expected_count, wording.id)
