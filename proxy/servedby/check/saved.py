"""Files of saved answers, in every form that lmfpd and the reference file have."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from servedby.bank.reference import Batch, ExpectedCount, read_batch, read_reference
from servedby.errors import UserError
from servedby.files import MIB, decode_json, read_text
from servedby.fingerprint.numbers import Numbers, read_answer

SAVED_LIMIT = 64 * MIB  # Thousands of rounds.
REPORT_SCHEMA = "fpd-detection-v1"
LMFPD_ROUND = 3  # The answers in a round of that format.

_FORMS = 'an array of {"text", "expected_count"}, {"outputs": [...]}, a report or a reference batch'


class SavedAnswer(msgspec.Struct, frozen=True):
    text: str
    expected_count: ExpectedCount

    def numbers(self, *, cut: bool = True) -> Numbers | None:
        return read_answer(self.text, self.expected_count, cut=cut)


SavedRound = tuple[SavedAnswer, ...]


class Saved(msgspec.Struct, frozen=True):
    rounds: tuple[SavedRound, ...]
    strict: bool = False  # A report made in strict mode, whose lists are scored uncut.
    document: str = "{}"  # The whole file, if it is one JSON object. It may hold more than answers.

    def valid_answers(self) -> list[list[Numbers]]:
        """Each round's lists of numbers, without those that are too short to score."""
        return [
            [numbers for answer in answers if (numbers := answer.numbers(cut=not self.strict))]
            for answers in self.rounds
        ]


class _Outputs(msgspec.Struct):
    outputs: SavedRound


class _ReportRound(msgspec.Struct):
    outputs: SavedRound | None = None
    error: Any = None

    def __post_init__(self) -> None:
        if self.outputs is None and self.error is None:
            raise ValueError("a round needs `outputs`")


class _ReportRequest(msgspec.Struct):
    strict: bool | None = None


class _Report(msgspec.Struct):
    rounds: list[SavedRound | _ReportRound]
    request: _ReportRequest | None = None


def load_saved(path: Path) -> Saved:
    text, name = read_text(path, SAVED_LIMIT), str(path)
    saved = _of_batches(read_reference(text.encode(), name)) if _is_json_lines(text) else _read(text, name)
    if not saved.rounds:
        raise UserError(f"{name}: holds no answers")
    return saved


def _is_json_lines(text: str) -> bool:
    """True when the first line is a whole JSON value, and more follows."""
    first, _, rest = text.strip().partition("\n")
    try:
        decode_json(first, msgspec.Raw, "the first line")
    except UserError:
        return False
    return bool(rest)


def _read(text: str, name: str) -> Saved:
    if not text.strip():
        raise UserError(f"{name}: the file is empty; expected {_FORMS}")

    # For another kind of file, such as a model's reply saved as text, a JSON error would only confuse.
    match decode_json(text, object, name) if text.lstrip().startswith(("[", "{")) else None:
        case [] | [dict(), *_]:
            return Saved(_in_rounds(decode_json(text, list[SavedAnswer], name, strict=False)))
        case {"schema": schema} if schema not in (None, REPORT_SCHEMA):
            raise UserError(f"{name}: its schema is {schema!r:.80}; expected {_FORMS}")
        case {"rounds": _}:
            saved = _of_report(decode_json(text, _Report, name, strict=False))
        case {"outputs": _}:
            saved = Saved(_in_rounds(decode_json(text, _Outputs, name, strict=False).outputs))
        case {"samples": _}:
            saved = _of_batches([read_batch(text, name)])
        case _:
            raise UserError(f"{name}: not saved answers; expected {_FORMS}")
    return replace(saved, document=text)


def _of_report(report: _Report) -> Saved:
    rounds: list[SavedRound] = []
    for entry in report.rounds:
        answers = entry if isinstance(entry, tuple) else entry.outputs or ()
        rounds.extend(_in_rounds(answers) or [()])  # A failed round keeps its place in the numbering.

    return Saved(tuple(rounds), strict=bool(report.request and report.request.strict))


def _of_batches(batches: Sequence[Batch]) -> Saved:
    """A batch's answers that share an environment belong to one round."""
    groups: dict[tuple[int, str | None], list[SavedAnswer]] = defaultdict(list)
    for index, batch in enumerate(batches):
        for sample in batch.samples:
            if sample.expected_count is not None:
                groups[index, sample.condition].append(SavedAnswer(sample.text or "", sample.expected_count))

    return Saved(tuple(answers for group in groups.values() for answers in _in_rounds(group)))


def _in_rounds(answers: Sequence[SavedAnswer]) -> tuple[SavedRound, ...]:
    starts = range(0, len(answers), LMFPD_ROUND)
    return tuple(tuple(answers[start : start + LMFPD_ROUND]) for start in starts)
