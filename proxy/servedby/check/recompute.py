"""Saved answers as rounds to judge again, with all that a report or a batch says about them."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from servedby.bank.saved import SAVED_LIMIT, SavedAnswer, read_saved
from servedby.check.judge import Answered
from servedby.check.report import CheckRound, ContextReport, Request, Sample, SampleState, SentChallenge
from servedby.files import decode_json, read_text
from servedby.fingerprint.tokenizer import TokenizerRecord


class _SavedRound(msgspec.Struct, rename="camel"):
    challenges: tuple[SentChallenge, ...] = ()
    outputs: tuple[SavedAnswer, ...] | None = None
    samples: tuple[Sample, ...] = ()
    started_at: float | None = None
    finished_at: float | None = None
    cancelled: bool = False
    app: "_SavedRound | None" = None


class _BatchSample(msgspec.Struct):
    text: str | None = None
    completion: str | None = None


class _Beside(msgspec.Struct):
    """What a report, or a reference batch, holds beside its answers."""

    request: Request | None = None
    rounds: list[_SavedRound | list[SavedAnswer]] = []
    samples: list[_BatchSample] = []
    cancelled: bool = False
    requested_rounds: int | None = None
    tokenizer: TokenizerRecord | None = None
    context: ContextReport | None = None


class Recalled(msgspec.Struct, frozen=True):
    request: Request
    rounds: list[list[Answered]]  # Each without an app's prompt, and then with it if that was sent too.
    requested_rounds: int
    cancelled: bool
    tokenizer: TokenizerRecord | None
    context: ContextReport | None


def recall(path: Path, *, strict: bool) -> Recalled:
    """A report that was made in strict mode stays strict."""
    text = read_text(path, SAVED_LIMIT)
    saved, beside = read_saved(text, str(path)), _read_beside(text, str(path))
    strict = strict or saved.strict

    # A file that packs more than three answers into a round has been regrouped, and its notes no longer fit.
    notes = beside.rounds if len(beside.rounds) == len(saved.rounds) else [[]] * len(saved.rounds)
    incomplete = {sample.text for sample in beside.samples if sample.completion != SampleState.COMPLETE}

    rounds = []
    for index, (outputs, note) in enumerate(zip(saved.rounds, notes, strict=True), start=1):
        if strict:
            outputs = tuple(
                replace(output, text="") if output.text in incomplete else output for output in outputs
            )
        note = note if isinstance(note, _SavedRound) else _SavedRound()
        app = [_round(index, note.app.outputs or (), note.app, strict)] if note.app else []
        rounds.append([_round(index, outputs, note, strict), *app])

    return Recalled(
        request=replace(beside.request or Request(), strict=strict),
        rounds=rounds,
        requested_rounds=beside.requested_rounds or len(rounds),
        cancelled=beside.cancelled,
        tokenizer=beside.tokenizer,
        context=beside.context,
    )


def _read_beside(text: str, name: str) -> _Beside:
    try:
        msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError:
        return _Beside()  # A bare array, or a batch on each line.
    return decode_json(text, _Beside, name)


def _round(index: int, outputs: tuple[SavedAnswer, ...], note: _SavedRound, strict: bool) -> Answered:
    if strict and len(note.samples) == len(outputs):
        outputs = tuple(
            output if sample.state == SampleState.COMPLETE else replace(output, text="")
            for output, sample in zip(outputs, note.samples, strict=True)
        )

    saved = CheckRound(
        index=index,
        challenges=note.challenges,
        outputs=outputs,
        samples=note.samples,
        started_at=round(note.started_at) if note.started_at else None,
        finished_at=round(note.finished_at) if note.finished_at else None,
        cancelled=note.cancelled,
    )
    return Answered(saved, [numbers for output in outputs if (numbers := output.numbers(cut=not strict))])
