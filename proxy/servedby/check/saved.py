"""Files of saved answers, in every form that lmfpd and the reference file have."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mode
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from servedby.bank.reference import Batch, ExpectedCount, read_batch, read_reference
from servedby.dialects.base import PROVIDER_DEFAULT
from servedby.errors import UserError
from servedby.files import MIB, decode_json, read_text
from servedby.fingerprint.numbers import Numbers, read_answer
from servedby.replies.damage import text_damage
from servedby.replies.result import Damage

T = TypeVar("T")

SAVED_LIMIT = 64 * MIB  # Thousands of rounds.
REPORT_SCHEMA = "fpd-detection-v1"
BATCH_SCHEMA = "fpd-detection-batch-v1"  # One report for each of several models.
LMFPD_ROUND = 3  # The answers in a round of that format.

_FORMS = 'an array of {"text", "expected_count"}, {"outputs": [...]}, a report or a reference batch'


class SavedAnswer(msgspec.Struct, frozen=True):
    text: str
    expected_count: ExpectedCount

    @property
    def damage(self) -> Damage | None:
        return text_damage(self.text)

    def numbers(self, *, cut: bool = True) -> Numbers | None:
        """None if the list is too short, or if the text is damaged and so shows no model's habits."""
        return None if self.damage else read_answer(self.text, self.expected_count, cut=cut)


SavedRound = tuple[SavedAnswer, ...]


class Saved(msgspec.Struct, frozen=True):
    rounds: tuple[SavedRound, ...]
    # The reasoning effort of each round, which may be the provider's default. None if the file does not say.
    efforts: tuple[str | None, ...]
    strict: bool = False  # A report made in strict mode, whose lists are scored uncut.
    stopped_early: tuple[SavedAnswer, ...] = ()
    sets_reasoning: bool = False
    document: str = "{}"  # The whole file, if it is one JSON object. It may hold more than answers.

    def valid_answers(self) -> list[list[Numbers]]:
        """Each round's lists of numbers, without those that can't be scored."""
        return [
            [numbers for answer in answers if (numbers := answer.numbers(cut=not self.strict))]
            for answers in self.rounds
        ]

    def drafts(self) -> set[Numbers]:
        """The lists of the answers that were stopped early."""
        return {numbers for answer in self.stopped_early if (numbers := answer.numbers())}

    def damage(self) -> Counter[Damage]:
        return Counter(damage for answers in self.rounds for answer in answers if (damage := answer.damage))


class _Outputs(msgspec.Struct):
    outputs: SavedRound


class _ReportSample(msgspec.Struct, rename="camel"):
    stopped_early: bool = False


class _ReportRound(msgspec.Struct):
    outputs: SavedRound | None = None
    samples: tuple[_ReportSample, ...] | None = None
    error: Any = None

    def __post_init__(self) -> None:
        if self.outputs is None and self.error is None:
            raise ValueError("a round needs `outputs`")


class _ReportRequest(msgspec.Struct):
    strict: bool | None = None
    effort: str | None = None
    sets_reasoning: bool = False


class _Report(msgspec.Struct):
    rounds: list[SavedRound | _ReportRound]
    request: _ReportRequest | None = None


class _BatchReport(msgspec.Struct):
    schema: str
    results: list[msgspec.Raw]


def load_saved(path: Path) -> Saved:
    return _one_model(read_text(path, SAVED_LIMIT), str(path))


def load_each_model(path: Path) -> list[Saved]:
    """Like ``load_saved``, but it also reads the report on several models."""
    text, name = read_text(path, SAVED_LIMIT), str(path)
    try:
        batch = decode_json(text, _BatchReport, name)
    except UserError:
        batch = None
    if batch and batch.schema == BATCH_SCHEMA and batch.results:
        return [_one_model(bytes(each).decode(), name) for each in batch.results]
    return [_one_model(text, name)]


def _one_model(text: str, name: str) -> Saved:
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
            return _of_answers(decode_json(text, list[SavedAnswer], name, strict=False))
        case {"schema": schema} if schema not in (None, REPORT_SCHEMA):
            raise UserError(f"{name}: its schema is {schema!r:.80}; expected {_FORMS}")
        case {"rounds": _}:
            saved = _of_report(decode_json(text, _Report, name, strict=False))
        case {"outputs": _}:
            saved = _of_answers(decode_json(text, _Outputs, name, strict=False).outputs)
        case {"samples": _}:
            saved = _of_batches([read_batch(text, name)])
        case _:
            raise UserError(f"{name}: not saved answers; expected {_FORMS}")
    return replace(saved, document=text)


def _of_answers(answers: Sequence[SavedAnswer]) -> Saved:
    rounds = _in_rounds(answers)
    return Saved(rounds, (None,) * len(rounds))


def _of_report(report: _Report) -> Saved:
    rounds: list[SavedRound] = []
    stopped_early = []
    for entry in report.rounds:
        answers = entry if isinstance(entry, tuple) else entry.outputs or ()
        rounds.extend(_in_rounds(answers) or [()])  # A failed round keeps its place in the numbering.
        samples = () if isinstance(entry, tuple) else entry.samples or ()
        stopped_early += [
            each for each, sample in zip(answers, samples, strict=False) if sample.stopped_early
        ]

    request = report.request or _ReportRequest()
    effort = (request.effort or PROVIDER_DEFAULT) if report.request else None
    efforts = (effort,) * len(rounds)
    return Saved(tuple(rounds), efforts, bool(request.strict), tuple(stopped_early), request.sets_reasoning)


def _of_batches(batches: Sequence[Batch]) -> Saved:
    """A batch's answers that share an environment belong to one round."""
    groups: dict[tuple[int, str], list[tuple[SavedAnswer, str]]] = defaultdict(list)
    for index, batch in enumerate(batches):
        for sample in batch.samples:
            if sample.expected_count is not None:
                answer = SavedAnswer(sample.text or "", sample.expected_count)
                groups[index, sample.environment].append(
                    (answer, batch.effort_of(sample) or PROVIDER_DEFAULT)
                )

    # If a round mixes efforts, it goes by the commonest.
    rounds = [each for group in groups.values() for each in _in_rounds(group)]
    return Saved(
        tuple(tuple(answer for answer, _ in each) for each in rounds),
        tuple(mode(effort for _, effort in each) for each in rounds),
    )


def _in_rounds(answers: Sequence[T]) -> tuple[tuple[T, ...], ...]:
    starts = range(0, len(answers), LMFPD_ROUND)
    return tuple(tuple(answers[start : start + LMFPD_ROUND]) for start in starts)
