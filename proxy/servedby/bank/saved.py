"""Files of saved answers, in every form that lmfpd and the reference file have."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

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
    return read_saved(read_text(path, SAVED_LIMIT), str(path))


def read_saved(text: str, name: str) -> Saved:
    if not text.strip():
        raise UserError(f"{name}: the file is empty; expected {_FORMS}")

    if _is_json_lines(text):
        batches = read_reference(text.encode(), name)
        saved = Saved(tuple(answers for batch in batches for answers in batch_rounds(batch)))
    else:
        saved = _read_document(text, name)

    if not saved.rounds:
        raise UserError(f"{name}: holds no answers")
    return saved


def batch_rounds(batch: Batch) -> tuple[SavedRound, ...]:
    """Answers that share an environment belong to one round."""
    by_environment: dict[str | None, list[SavedAnswer]] = defaultdict(list)
    for sample in batch.samples:
        if sample.expected_count is not None:
            by_environment[sample.condition].append(SavedAnswer(sample.text or "", sample.expected_count))

    return tuple(answers for group in by_environment.values() for answers in _in_rounds(group))


def _is_json_lines(text: str) -> bool:
    """True when the first line is a whole JSON value, and more follows."""
    first, _, rest = text.strip().partition("\n")
    try:
        decode_json(first, msgspec.Raw, "the first line")
    except UserError:
        return False
    return bool(rest)


def _read_document(text: str, name: str) -> Saved:
    # For another kind of file, such as a model's reply saved as text, a JSON error would only confuse.
    document = decode_json(text, object, name) if text.lstrip().startswith(("[", "{")) else None
    if isinstance(document, list) and (not document or isinstance(document[0], dict)):
        return Saved(_in_rounds(decode_json(text, list[SavedAnswer], name)))
    if not isinstance(document, dict):
        raise UserError(f"{name}: not saved answers; expected {_FORMS}")

    if (schema := document.get("schema")) not in (None, REPORT_SCHEMA):
        raise UserError(f"{name}: its schema is {schema!r:.80}; expected {_FORMS}")
    if "rounds" in document:
        return _read_report(decode_json(text, _Report, name))
    if "outputs" in document:
        return Saved(_in_rounds(decode_json(text, _Outputs, name).outputs))
    if "samples" in document:
        return Saved(batch_rounds(read_batch(text, name)))
    raise UserError(f"{name}: not saved answers; expected {_FORMS}")


def _read_report(report: _Report) -> Saved:
    rounds: list[SavedRound] = []
    for entry in report.rounds:
        answers = entry if isinstance(entry, tuple) else entry.outputs or ()
        rounds.extend(_in_rounds(answers) or [()])  # A failed round keeps its place in the numbering.

    return Saved(tuple(rounds), strict=bool(report.request and report.request.strict))


def _in_rounds(answers: Sequence[SavedAnswer]) -> tuple[SavedRound, ...]:
    starts = range(0, len(answers), LMFPD_ROUND)
    return tuple(tuple(answers[start : start + LMFPD_ROUND]) for start in starts)
