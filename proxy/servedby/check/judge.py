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
    CheckRequest,
    CheckRound,
    ContextReport,
    ContextSample,
    Frequent,
    IdentityVerdict,
    Report,
    ReportAnalysis,
)
from servedby.check.saved import LMFPD_ROUND, REPORT_SCHEMA
from servedby.detectors import lost_context
from servedby.detectors.lost_context import Recall
from servedby.dialects.base import PROVIDER_DEFAULT
from servedby.dialects.model_names import ModelName
from servedby.fingerprint.identity import Identity, IdentityState
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.reading import in_words, named
from servedby.fingerprint.scoring import Analysis, Decision, Scorer
from servedby.fingerprint.tokenizer import TokenizerRecord, TokenizerResult


class Answered(NamedTuple):
    """A round before it is scored, with its usable answers as numbers."""

    round: CheckRound
    answers: list[Numbers]
    effort: str | None = None  # If saved answers state their own.

    @property
    def drafts(self) -> list[Numbers]:
        """The lists that we stopped early. They may be drafts, so they can't confirm a mismatch."""
        pairs = zip(self.round.outputs, self.round.samples, strict=False)
        return [numbers for each, sample in pairs if sample.stopped_early and (numbers := each.numbers())]


class Conclusion(NamedTuple):
    """The one verdict on a model. Nothing else that a check shows may contradict it."""

    state: IdentityState
    sentence: str


class Judge:
    """Takes rounds in order, and keeps the verdict on all of them."""

    def __init__(self, bank: Bank, request: CheckRequest, requested_rounds: int) -> None:
        self.bank = bank
        self.request = request
        self.requested_rounds = requested_rounds
        self.rounds: list[CheckRound] = []
        self.resolution = _resolve(bank, request)
        self._monitor = OneOffMonitor(
            bank,
            self.resolution.model if self.resolution else None,
            sets_reasoning=request.sets_reasoning or bool(ModelName.parse(request.model or "").mode),
        )
        self.context: ContextReport | None = None
        self.tokenizer: TokenizerRecord | None = None  # For the report alone. No verdict depends on it.
        self.tokenizer_result: TokenizerResult | None = None
        self.cancelled = False
        self._created_at = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

    @property
    def identity(self) -> Identity:
        return self._monitor.identity

    @property
    def has_answers(self) -> bool:
        return any(each.analysis for each in self.rounds)

    @property
    def raw_conclusion(self) -> Conclusion:
        return conclude(self._monitor, self.bank)

    @property
    def conclusion(self) -> Conclusion:
        """The identity of the raw answers, unless most rounds under an app's prompt got another family."""
        raw = self.raw_conclusion
        # A round that may hold drafts never counts as routed, so it has no vote.
        whole = [each for each in self.rounds if each.app and not each.may_hold_drafts]
        routed = [each.app for each in whole if each.app and each.comparison and each.comparison.other_family]
        analysis = routed[-1].analysis if 2 * len(routed) > len(whole) else None
        if analysis is None or raw.state is IdentityState.MISMATCH:
            return raw

        other = named(analysis.prediction or "", self.bank.scorer)
        return Conclusion(
            IdentityState.MISMATCH,
            f"With the app's prompt, the answers read as {other}, which is of another family than the raw "
            "answers. The provider may choose the model by the request.",
        )

    def add(self, answered: Answered, with_app_prompt: Answered | None = None) -> CheckRound:
        judged = self._score(answered.round, answered.answers)
        if with_app_prompt is not None:
            app = self._score(with_app_prompt.round, with_app_prompt.answers)
            comparison = compare(judged, app, self.bank.scorer)
            judged = replace(
                judged, app=app, comparison=comparison, cancelled=judged.cancelled or app.cancelled
            )

        # A live check that sends no effort gets the provider's default. Bare saved answers name no model.
        effort = answered.effort or self.request.effort or (PROVIDER_DEFAULT if self.request.model else None)
        self._monitor.add_round(answered.answers if judged.analysis else [], effort, answered.drafts)
        self.rounds.append(judged)
        return judged

    def add_context_check(self, tokens: int, check: ContextSample) -> None:
        if check.error is None:
            self._monitor.add(Recall(tokens, check.recalled))
        alert = self._monitor.alert(lost_context.DETECTOR.kind)
        earlier = self.context.checks if self.context else ()
        self.context = ContextReport(tokens, (*earlier, check), alert.summary if alert else None)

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
            most_frequent=_most_frequent(self.rounds, bank.scorer, self.identity.expected),
            identity=IdentityVerdict.of(self.identity) if self.resolution is not None else None,
            context=self.context,
            tokenizer=self.tokenizer,
            tokenizer_result=self.tokenizer_result,
        )

    def _score(self, answered: CheckRound, answers: list[Numbers]) -> CheckRound:
        if self.request.strict and len(answers) < LMFPD_ROUND:
            return replace(
                answered, error=f"strict mode needs {LMFPD_ROUND} complete answers, and got {len(answers)}"
            )
        if not answers:
            damage = next((each.damage.words for each in answered.outputs if each.damage), None)
            return replace(
                answered, error=f"no usable answer: a reply {damage}" if damage else "no usable answer"
            )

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


def conclude(monitor: OneOffMonitor, bank: Bank) -> Conclusion:
    """Put a monitor's identity into words. ``score`` uses this too."""
    identity = monitor.identity
    if identity.state is IdentityState.UNLISTED:
        reading = monitor.reading
        seen = f" The answers read as {in_words(reading.label, reading.twins)}." if reading else ""
        lacks = f"The bank lacks {identity.expected or 'the expected model'}, so it can't be checked."
        return Conclusion(identity.state, f"{lacks}{seen} `servedby bank enroll` can add it.")

    expected = identity.expected or ""
    sentence = _sentence(identity, expected, bank.scorer)
    if monitor.is_shifted:
        usual = bank.entries[expected].probe_effort or PROVIDER_DEFAULT
        sentence += (
            f" The bank knows {expected} at the effort `{usual}`, and these answers had another, "
            "so near relatives may pass for it."
        )
    return Conclusion(identity.state, sentence)


def _sentence(identity: Identity, expected: str, scorer: Scorer) -> str:
    suspect = identity.suspect and named(identity.suspect, scorer)
    if identity.state is IdentityState.MATCH:
        inseparable = " No number of answers can tell twins apart." if scorer.twins(expected) else ""
        return f"The answers fit {named(expected, scorer)}.{inseparable}"
    if identity.is_unusual:
        return (
            f"The answers are unusual for {expected}, but are not like another model's either. "
            "A reseller's own prompt or sampling settings can cause this."
        )
    if identity.state is IdentityState.UNDECIDED:
        lean = f" Some lean towards {suspect}." if suspect else ""
        return f"These answers neither confirm {expected} nor rule it out.{lean} More rounds may settle it."

    is_mix = identity.foreign_share is not None and identity.foreign_share.estimate < 1
    sentences = [f"These are not {'all ' * is_mix}{expected}'s answers."]
    if share := identity.foreign_share:
        sentences.append(
            f"About {share.estimate:.0%} look foreign (95% interval: {share.low:.0%} to {share.high:.0%})."
        )
    if suspect:
        release = "" if identity.is_clear else ", another release of it, so this may be only an update"
        sentences.append(f"They most resemble {suspect}{release}.")
    return " ".join(sentences)


def _resolve(bank: Bank, request: CheckRequest) -> Resolution | None:
    """The bank's name for the model that should have answered. None if saved answers name no model."""
    if request.expect:
        return bank.resolve_expected(request.expect)
    return bank.resolve(request.model) if request.model else None


def _most_frequent(rounds: Sequence[CheckRound], scorer: Scorer, expected: str | None) -> Frequent | None:
    """A round that resembles no bank model votes for `unknown`, so that one odd round can't decide.

    Twins share their votes, under the expected model's name if it is one of them.
    """
    analyses = [entry.analysis for entry in rounds if entry.is_ranked and entry.analysis]
    labels = [analysis.prediction or Decision.UNKNOWN.value for analysis in analyses]
    votes = Counter(
        min({label, *scorer.twins(label)}, key=lambda each: (each != expected, each)) for label in labels
    )
    if not votes:
        return None

    most = max(votes.values())
    return Frequent(tuple(model for model, count in votes.items() if count == most), most)
