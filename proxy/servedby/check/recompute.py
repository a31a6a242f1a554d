"""Saved answers as rounds to judge again, with all that a report or a batch says about them."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from servedby.check.judge import Answered, Judge
from servedby.check.report import (
    CheckRequest,
    CheckRound,
    ContextReport,
    ReportSample,
    SampleState,
    Scorecard,
    SentChallenge,
)
from servedby.check.saved import Saved, SavedAnswer
from servedby.files import decode_json
from servedby.fingerprint.tokenizer import TokenizerBank, TokenizerRecord, identify


class _SavedRound(msgspec.Struct, rename="camel"):
    challenges: tuple[SentChallenge, ...] = ()
    outputs: tuple[SavedAnswer, ...] | None = None
    samples: tuple[ReportSample, ...] = ()
    started_at: float | None = None
    finished_at: float | None = None
    cancelled: bool = False
    app: "_SavedRound | None" = None


class _BatchSample(msgspec.Struct):
    text: str | None = None
    completion: str | None = None


class _Notes(msgspec.Struct):
    """What a report, or a reference batch, holds beside its answers."""

    request: CheckRequest | None = None
    rounds: list[_SavedRound | list[SavedAnswer]] = []
    samples: list[_BatchSample] = []
    cancelled: bool = False
    requested_rounds: int | None = None
    tokenizer: TokenizerRecord | None = None
    context: ContextReport | None = None
    scorecard: Scorecard | None = None


class SavedCheck:
    def __init__(self, saved: Saved, name: str, *, strict: bool) -> None:
        """A report that was made in strict mode stays strict."""
        self._saved = saved
        self._strict = strict or self._saved.strict
        self.notes = decode_json(self._saved.document, _Notes, name, strict=False)
        self.request = replace(self.notes.request or CheckRequest(), strict=self._strict)
        self.requested_rounds = self.notes.requested_rounds or len(self._saved.rounds)

    def replay(
        self, judge: Judge, tokenizers: TokenizerBank | None, on_round: Callable[[CheckRound], None]
    ) -> None:
        notes, rounds = self.notes, self._saved.rounds
        incomplete = {sample.text for sample in notes.samples if sample.completion != SampleState.COMPLETE}

        for index, outputs in enumerate(rounds, start=1):
            # Rounds of more than three answers have been regrouped, and then the notes no longer fit.
            noted = notes.rounds[index - 1] if len(notes.rounds) == len(rounds) else None
            note = noted if isinstance(noted, _SavedRound) else _SavedRound()
            if self._strict:
                outputs = tuple(
                    replace(each, text="") if each.text in incomplete else each for each in outputs
                )

            app = _round(index, note.app.outputs or (), note.app, self._strict) if note.app else None
            raw = _round(index, outputs, note, self._strict)._replace(effort=self._saved.efforts[index - 1])
            on_round(judge.add(raw, app))

        judge.cancelled = notes.cancelled
        if notes.context is not None:
            for sample in notes.context.checks:
                judge.add_context_check(notes.context.tokens, sample)
        if notes.tokenizer is not None:
            judge.tokenizer = notes.tokenizer
            judge.tokenizer_result = identify(tokenizers, notes.tokenizer) if tokenizers else None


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
