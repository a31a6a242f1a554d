"""The published format of reference answers, ``unified_reference.jsonl``: one batch a line."""

import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import IO, Annotated, Any

import msgspec
from msgspec import Meta

from servedby.dialects.base import is_chosen
from servedby.errors import UserError
from servedby.files import MIB, decode_json, decode_text
from servedby.fingerprint.discriminant.scorer import ReferenceAnswer
from servedby.fingerprint.numbers import LARGEST, read_answer
from servedby.fingerprint.scoring import Model

SCHEMA_VERSION = 1
REFERENCE_PURPOSE = "reference"
BATCH_LIMIT = 32 * MIB  # A published batch is about a quarter of a MiB.

_NUMBERED_ENVIRONMENT = re.compile(r"environment-[0-9]+")

# Python makes a new object for each number above 256. A large bank's answers share these instead.
_SHARED_NUMBERS = tuple(range(LARGEST + 1))

Label = Annotated[str, Meta(max_length=200)]
ExpectedCount = Annotated[int, Meta(gt=0, le=100_000)]


class BatchModel(msgspec.Struct, frozen=True, omit_defaults=True):
    id: Annotated[Label, Meta(min_length=1)]
    family: Label | None = None
    family_name: Label | None = None
    display_name: Label | None = None

    def __post_init__(self) -> None:
        # Names reach terminals, logs and metric labels.
        for name in filter(None, msgspec.structs.astuple(self)):
            if any(unicodedata.category(character) == "Cc" for character in name):
                raise ValueError(f"the name {name!r} holds a control character")

    def as_model(self) -> Model:
        """A model of no stated family is a family of its own."""
        family = self.family or self.id
        return Model(
            id=self.id,
            family=family,
            family_name=self.family_name or family,
            display_name=self.display_name or self.id,
        )


class BatchSource(msgspec.Struct, frozen=True):
    channel: str | None = None
    endpoint: str | None = None


class BatchRequest(msgspec.Struct, frozen=True):
    model: str | None = None
    format: str | None = None
    stream: bool | None = None
    reasoning_effort: str | None = None
    response_models: tuple[str | None, ...] | None = None


class BatchPlan(msgspec.Struct, frozen=True):
    suite_sha256: str | None = None
    challenge_ids: tuple[str, ...] | None = None


class BatchSample(msgspec.Struct, frozen=True, kw_only=True):
    """One answer. The publisher writes null for whatever it does not know."""

    id: str | None = None
    challenge_id: str | None = None
    condition: str | None = None
    expected_count: ExpectedCount | None
    system_prompt: str | None = None
    prompt: str | None = None
    base_prompt: str | None = None
    user_prefix: str | None = None
    text: str | None
    completion: str | None = None
    finish_reason: str | None = None
    response_model: str | None = None
    reasoning_effort: Any = None
    usage: dict[str, Any] | None = None

    @property
    def environment(self) -> str:
        """The publisher marks a variant of an environment with a suffix, which is left out here."""
        numbered = _NUMBERED_ENVIRONMENT.match(self.condition or "")
        return numbered[0] if numbered else self.condition or ""


class Batch(msgspec.Struct, frozen=True, kw_only=True):
    """One model's answers, collected in one run."""

    schema_version: int = SCHEMA_VERSION
    purpose: str | None = REFERENCE_PURPOSE
    id: str | None = None
    created_at: str | None = None
    model: BatchModel
    source: BatchSource | None = None
    request: BatchRequest | None = None
    plan: BatchPlan | None = None
    samples: tuple[BatchSample, ...]

    @property
    def is_reference(self) -> bool:
        return self.purpose in (REFERENCE_PURPOSE, None)

    def effort_of(self, sample: BatchSample) -> str | None:
        """The reasoning effort that was sent for a sample. None is the provider's default."""
        return sent_effort(sample.reasoning_effort or (self.request or BatchRequest()).reasoning_effort)

    @property
    def api_names(self) -> set[str]:
        """The names under which this model was asked, and under which it answered."""
        request = self.request or BatchRequest()
        return {name for name in (request.model, *(request.response_models or ())) if name}


def sent_effort(stated: object) -> str | None:
    """The reasoning effort that a file or a setting stands for. None is the provider's default."""
    return stated if isinstance(stated, str) and is_chosen(stated) else None


class _BatchHeader(msgspec.Struct):
    """Enough of a line to tell another format from a damaged batch."""

    schema: Any = None
    schema_version: Any = SCHEMA_VERSION


def read_reference(data: bytes, name: str) -> tuple[Batch, ...]:
    return tuple(read_batches(io.BytesIO(data), name))


def read_batches(file: IO[bytes], name: str) -> Iterator[Batch]:
    """Read a line at a time, so that the whole file is never in memory as text."""
    for number, line in enumerate(iter(lambda: file.readline(BATCH_LIMIT + 1), b""), start=1):
        place = f"{name}, line {number}"
        if len(line) > BATCH_LIMIT:
            raise UserError(f"{place}: longer than the limit of {BATCH_LIMIT // MIB} MiB for a batch")

        if text := decode_text(line, place).strip():
            yield read_batch(text, place)


def read_batch(text: str, name: str) -> Batch:
    header = decode_json(text, _BatchHeader, f"{name}: not a reference batch")
    if header.schema is not None:
        raise UserError(f"{name}: not a reference batch: its schema is {header.schema!r:.80}")
    if header.schema_version != SCHEMA_VERSION:
        raise UserError(
            f"{name}: schema_version is {header.schema_version!r:.80}, "
            f"and this release reads only version {SCHEMA_VERSION}"
        )
    return decode_json(text, Batch, f"{name}: not a reference batch")


def reference_answers(batches: Iterable[Batch]) -> list[ReferenceAnswer]:
    """The answers to fit on.

    A model's first batch settles its family. A repeated answer counts once, because a copy in the training
    folds would make every held-out figure too good.
    """
    models: dict[str, Model] = {}
    answers: dict[object, ReferenceAnswer] = {}

    for batch in batches:
        if not batch.is_reference:
            continue

        model = models.setdefault(batch.model.id, batch.model.as_model())
        for sample in batch.samples:
            if not (sample.text and sample.expected_count):
                continue
            if numbers := read_answer(sample.text, sample.expected_count):
                numbers = tuple(map(_SHARED_NUMBERS.__getitem__, numbers))
                answer = ReferenceAnswer(model, sample.environment, numbers, batch.id or "")
                answers.setdefault((model.id, numbers), answer)

    return list(answers.values())
