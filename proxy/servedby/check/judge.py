"""Scores answers into rankings and a verdict. Fresh answers and saved ones get the same results."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import asdict, replace

from servedby.bank.bank import Bank
from servedby.bank.names import Resolution
from servedby.check.app_prompt import compare
from servedby.check.monitor import OneOffMonitor
from servedby.check.report import (
    BankInfo,
    CheckRound,
    ContextReport,
    ContextSample,
    Frequent,
    IdentityVerdict,
    Report,
    ReportAnalysis,
    Request,
)
from servedby.check.saved import LMFPD_ROUND, REPORT_SCHEMA
from servedby.detectors import lost_context
from servedby.detectors.lost_context import Recall
from servedby.fingerprint.identity import Identity
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Analysis, Decision
from servedby.fingerprint.tokenizer import TokenizerRecord, TokenizerResult


class Answered(NamedTuple):
    """A round before it is scored, with its usable answers as numbers."""

    round: CheckRound
    answers: list[Numbers]


class Judge:
    """Takes rounds in order, and keeps the verdict on all of them."""

    def __init__(self, bank: Bank, request: Request, requested_rounds: int) -> None:
        self.bank = bank
        self.request = request
        self.requested_rounds = requested_rounds
        self.rounds: list[CheckRound] = []
        self.resolution = _resolve(bank, request)
        self._monitor = OneOffMonitor(bank.scorer, self.resolution.model if self.resolution else None)
        self._context: ContextReport | None = None
        self.tokenizer: TokenizerRecord | None = None  # For the report alone. No verdict depends on it.
        self.tokenizer_result: TokenizerResult | None = None
        self.cancelled = False
        self._created_at = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

    @property
    def identity(self) -> Identity:
        return self._monitor.identity

    def add(self, answered: Answered, with_app_prompt: Answered | None = None) -> CheckRound:
        judged = self._score(*answered)
        if with_app_prompt is not None:
            app = self._score(*with_app_prompt)
            comparison = compare(judged, app, self.bank.scorer)
            judged = replace(
                judged, app=app, comparison=comparison, cancelled=judged.cancelled or app.cancelled
            )

        self._monitor.add_round(answered.answers if judged.analysis else [])
        self.rounds.append(judged)
        return judged

    def add_context_check(self, tokens: int, check: ContextSample) -> None:
        if check.error is None:
            self._monitor.add(Recall(tokens, check.recalled))
        alert = self._monitor.alert(lost_context.DETECTOR.kind)
        earlier = self._context.checks if self._context else ()
        self._context = ContextReport(tokens, (*earlier, check), alert.summary if alert else None)

    def report(self) -> Report:
        bank = self.bank
        return Report(
            schema=REPORT_SCHEMA,
            created_at=self._created_at,
            request=self.request,
            bank=BankInfo(bank.reference_sha256, len(bank.scorer.models), bank.digest),
            cancelled=self.cancelled,
            requested_rounds=self.requested_rounds,
            completed_rounds=sum(not entry.cancelled for entry in self.rounds),
            scored_rounds=sum(entry.is_ranked for entry in self.rounds),
            rounds=tuple(self.rounds),
            most_frequent=_most_frequent(self.rounds),
            identity=IdentityVerdict.of(self.identity) if self.resolution is not None else None,
            context=self._context,
            tokenizer=self.tokenizer,
            tokenizer_result=self.tokenizer_result,
        )

    def _score(self, answered: CheckRound, answers: list[Numbers]) -> CheckRound:
        if self.request.strict and len(answers) < LMFPD_ROUND:
            return replace(
                answered, error=f"strict mode needs {LMFPD_ROUND} complete answers, and got {len(answers)}"
            )
        if not answers:
            return replace(answered, error="no usable answer")

        analysis = self.bank.scorer.analyse(answers)
        errors = {
            Decision.NOT_MODEL: "no language model wrote these lists",
            Decision.UNSCORABLE: "no usable answer",
        }
        return replace(answered, analysis=self._for_report(analysis), error=errors.get(analysis.decision))

    def _for_report(self, analysis: Analysis) -> ReportAnalysis:
        model = next((model for model in self.bank.scorer.models if model.id == analysis.prediction), None)
        return ReportAnalysis(
            **asdict(analysis),
            prediction_name=model.display_name if model else None,
            family_prediction=model.family if model else None,
            family_prediction_name=model.family_name if model else None,
            probability_status="reference_calibrated" if analysis.calibrated else "unavailable",
            used_outputs=analysis.answers,
        )


def _resolve(bank: Bank, request: Request) -> Resolution | None:
    """The bank's name for the model that should have answered. None if saved answers name no model."""
    if request.expect:
        return bank.resolve_expected(request.expect)
    return bank.resolve(request.model) if request.model else None


def _most_frequent(rounds: Sequence[CheckRound]) -> Frequent | None:
    """A round that resembles no bank model votes for `unknown`, so that one odd round can't decide."""
    analyses = [entry.analysis for entry in rounds if entry.is_ranked and entry.analysis]
    votes = Counter(analysis.prediction or Decision.UNKNOWN.value for analysis in analyses)
    if not votes:
        return None

    most = max(votes.values())
    return Frequent(tuple(model for model, count in votes.items() if count == most), most)
