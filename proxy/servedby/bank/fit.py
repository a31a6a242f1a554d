"""Fits a scorer to a snapshot. This is the slow step, which ``worker`` runs."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from servedby.bank.catalogue import BankEntry, Catalogue
from servedby.bank.file import BankFile, FileKind, read_document
from servedby.bank.reference import Batch, read_batches, reference_answers
from servedby.bank.snapshot import Snapshot
from servedby.config.schema import ScorerName
from servedby.errors import UserError
from servedby.fingerprint.challenges import Wording
from servedby.fingerprint.discriminant import scorer as discriminant
from servedby.fingerprint.modeltrace import SCHEMA, ModelTraceBank, ModelTraceScorer
from servedby.fingerprint.scoring import Scorer

# The published bank has about 90 models and 4,400 answers.
MAX_MODELS = 2_000
MAX_ANSWERS = 100_000


class Fit(msgspec.Struct, frozen=True):
    scorer: ScorerName
    parameters: bytes
    entries: dict[str, BankEntry]
    wordings: tuple[Wording, ...]

    def make_scorer(self) -> Scorer:
        if self.scorer == "discriminant":
            return discriminant.Discriminant.from_bytes(self.parameters)
        return ModelTraceScorer(msgspec.msgpack.decode(self.parameters, type=ModelTraceBank))


def fit_snapshot(snapshot: Snapshot) -> Fit:
    catalogue = Catalogue()
    try:
        if snapshot.scorer == "discriminant":
            parameters, answers = _fit_discriminant(snapshot, catalogue)
        else:
            parameters, answers = _check_statistics(snapshot, catalogue)
    except ValueError as error:
        raise UserError(f"{snapshot.main.name}: not a usable bank: {error}") from error

    entries = {model: catalogue.entry(model, count) for model, count in answers.items()}
    return Fit(snapshot.scorer, parameters, entries, catalogue.wordings())


def check_format(file: BankFile) -> None:
    """Refuse a file that is plainly something else. Damage deeper inside shows when it is fitted."""
    if file.kind is FileKind.STATISTICS:
        read_document(file.open().read(), SCHEMA, msgspec.Raw, file.name)
    elif next(_batches(file), None) is None:
        raise UserError(f"{file.name}: the file is empty")


def read_entries(snapshot: Snapshot) -> dict[str, BankEntry]:
    """The entries without the fit. Their counts of answers include those that a fit would leave out."""
    if snapshot.scorer != "discriminant":
        return fit_snapshot(snapshot).entries  # Statistics need no fitting.

    catalogue, counts = Catalogue(), Counter[str]()
    for batch in _noted_batches(snapshot, catalogue):
        counts[batch.model.id] += len(batch.samples) if batch.is_reference else 0
    return {model: catalogue.entry(model, count) for model, count in counts.items() if count}


def _noted_batches(snapshot: Snapshot, catalogue: Catalogue) -> Iterator[Batch]:
    yield from catalogue.note(_batches(snapshot.main))
    for file in snapshot.enrolled:
        yield from catalogue.note(_batches(file), enrolled=True)


def _fit_discriminant(snapshot: Snapshot, catalogue: Catalogue) -> tuple[bytes, dict[str, int]]:
    answers = reference_answers(_noted_batches(snapshot, catalogue))
    counts = Counter(answer.model.id for answer in answers)
    if not answers:
        raise ValueError("it holds no valid reference answer")
    if len(counts) > MAX_MODELS or len(answers) > MAX_ANSWERS:
        raise ValueError(f"it passes the limit of {MAX_MODELS:,} models or {MAX_ANSWERS:,} answers")

    fitted = discriminant.fit(answers)
    return fitted.to_bytes(), {model.id: counts[model.id] for model in fitted.models}


def _check_statistics(snapshot: Snapshot, catalogue: Catalogue) -> tuple[bytes, dict[str, int]]:
    statistics = read_document(snapshot.main.open().read(), SCHEMA, ModelTraceBank, snapshot.main.name)
    ModelTraceScorer(statistics)  # Checks the shapes.

    if snapshot.reference:
        for _ in catalogue.note(_batches(snapshot.reference)):
            pass

    counts = {model.id: model.response_count or 0 for model in statistics.models}
    return msgspec.msgpack.encode(statistics), counts


def _batches(file: BankFile) -> Iterator[Batch]:
    return read_batches(file.open(), file.name)
