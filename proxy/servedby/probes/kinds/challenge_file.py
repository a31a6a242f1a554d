"""An operator's own challenges: a JSON array of ``{id, prompt, expected_count}``."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from servedby.errors import UserError
from servedby.files import MIB, decode_json, read_text
from servedby.fingerprint.challenges import Challenge, Wording, wording_of
from servedby.fingerprint.numbers import MINIMUM_NUMBERS

MOST_FILE_BYTES = 4 * MIB
MOST_CHALLENGES = 10_000
MOST_PROMPT_CHARACTERS = 100_000
MOST_NUMBERS = 2_000


class _Written(msgspec.Struct):
    id: Annotated[str, Meta(min_length=1, max_length=200)] | int
    prompt: Annotated[str, Meta(max_length=MOST_PROMPT_CHARACTERS)]
    # An answer shorter than the minimum is never scored, so asking for one would only waste tokens.
    expected_count: Annotated[int, Meta(ge=MINIMUM_NUMBERS, le=MOST_NUMBERS)]


def load_challenges(path: Path) -> tuple[Challenge, ...]:
    written = decode_json(read_text(path, MOST_FILE_BYTES), list[_Written], str(path))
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
