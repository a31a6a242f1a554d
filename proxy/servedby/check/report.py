"""The report, in lmfpd's ``fpd-detection-v1`` format, whose mix of spellings it keeps.

Fields that lmfpd lacks are additions. Every later release must read these shapes, so add and never change.
"""

from enum import StrEnum

import msgspec

from servedby.check.saved import SavedAnswer
from servedby.detectors.alert import Proof
from servedby.fingerprint.identity import Identity, IdentityState, Share
from servedby.fingerprint.scoring import Analysis
from servedby.fingerprint.tokenizer import TokenizerRecord, TokenizerResult


class Mode(StrEnum):
    RAW = "raw"
    APP = "app"
    BOTH = "both"


class CheckRequest(msgspec.Struct, frozen=True, kw_only=True):
    """The settings. Never the key, a header, a URL's query or an app's prompt."""

    base_url: str | None = None
    model: str | None = None
    api: str | None = None
    effort: str | None = None
    service_tier: str | None = None
    stream: bool | None = None
    timeout: float | None = None
    count: int | None = None
    parallel: int | None = None
    retries: int | None = None
    strict: bool | None = None
    mode: Mode = Mode.RAW
    expect: str | None = None
    sets_reasoning: bool = False  # By the model's name or a target's `body`, at an effort that we can't name.


class BankInfo(msgspec.Struct, frozen=True):
    reference_sha256: str
    models: int
    digest: str


class SentChallenge(msgspec.Struct, frozen=True):
    id: str | int
    prompt: str
    expected_count: int


class SampleState(StrEnum):
    COMPLETE = "complete"
    TRUNCATED = "truncated"
    FAILED = "failed"
    CANCELLED = "cancelled"


class ReportSample(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    state: str  # A SampleState. A report that lmfpd saved may have others.
    text: str = ""
    raw_text: str = ""
    count: int = 0
    expected_count: int = 0
    response_model: str | None = None
    error: str | None = None

    outcome: str | None = None
    request_id: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    stopped_early: bool = False  # We hung up once the list was long enough, so it may be a draft.
    previous_attempts: "tuple[ReportSample, ...]" = ()


class ReportAnalysis(Analysis, frozen=True, kw_only=True):
    """With the fields that scripts written for lmfpd read."""

    prediction_name: str | None
    family_prediction: str | None
    family_prediction_name: str | None
    probability_status: str
    used_outputs: int


class ModeComparison(msgspec.Struct, frozen=True, omit_defaults=True):
    agree: bool | None  # None: one side has no ranking.
    ambiguous: bool
    prompt_tokens: int | None  # The input tokens that the app's prompt added to a request.
    other_family: bool = False  # The app's side is clearly another family's: the relay may route by request.


class ContextSample(msgspec.Struct, frozen=True):
    recalled: tuple[bool, ...]  # For each fact, in their order in the text.
    input_tokens: int | None = None
    error: str | None = None


class ContextReport(msgspec.Struct, frozen=True):
    tokens: int
    checks: tuple[ContextSample, ...]
    loss: str | None = None  # The region that was lost repeatedly, in words.


class CheckRound(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    index: int
    challenges: tuple[SentChallenge, ...]
    outputs: tuple[SavedAnswer, ...]
    samples: tuple[ReportSample, ...]
    started_at: int | None = None  # Epoch milliseconds.
    finished_at: int | None = None
    cancelled: bool = False

    analysis: ReportAnalysis | None = None
    error: str | None = None

    # The same challenges under an app's prompt. Kept apart, so that no reader mistakes them for raw answers.
    app: "CheckRound | None" = None
    comparison: ModeComparison | None = None

    @property
    def is_ranked(self) -> bool:
        return self.error is None and self.analysis is not None

    @property
    def may_hold_drafts(self) -> bool:
        """Whether we stopped an answer early, with or without the app's prompt."""
        samples = (*self.samples, *(self.app.samples if self.app else ()))
        return any(sample.stopped_early for sample in samples)


class IdentityVerdict(msgspec.Struct, frozen=True):
    state: IdentityState
    expected: str | None
    suspect: str | None
    foreign_share: Share | None

    @classmethod
    def of(cls, identity: Identity) -> "IdentityVerdict":
        """Without the test's working state, which scripts must not come to rely on."""
        return cls(identity.state, identity.expected, identity.suspect, identity.foreign_share)


class Frequent(msgspec.Struct, frozen=True):
    models: tuple[str, ...]  # More than one on a tie.
    rounds: int


class Result(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_TESTABLE = "not_testable"


class RowTopic(StrEnum):
    """The rows of a scorecard, in their order."""

    IDENTITY = "identity"
    ROUTING = "routing"
    HIDDEN_INPUT = "hidden_input"
    BILL = "bill"
    CACHE = "cache"
    TOOL_CALLS = "tool_calls"
    SIGNATURE = "signature"
    SPEED = "speed"


class Row(msgspec.Struct, frozen=True, omit_defaults=True):
    result: Result
    reason: str
    proof: Proof | None = None
    is_recomputed: bool = False  # It rests on the report's answers alone, so `--input` judges it again.


class Scorecard(msgspec.Struct, frozen=True):
    result: Result
    verdict: str
    checks: dict[RowTopic, Row]
    requests: int = 0  # It and the tokens are 0 for answers that were saved without a scorecard.
    tokens: int = 0


class Report(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    schema: str
    created_at: str
    request: CheckRequest
    bank: BankInfo
    cancelled: bool
    requested_rounds: int
    completed_rounds: int
    scored_rounds: int
    rounds: tuple[CheckRound, ...]

    most_frequent: Frequent | None = None
    identity: IdentityVerdict | None = None
    context: ContextReport | None = None
    tokenizer: TokenizerRecord | None = None
    tokenizer_result: TokenizerResult | None = None
    scorecard: Scorecard | None = None

    @property
    def is_fully_ranked(self) -> bool:
        app_rounds = [entry.app for entry in self.rounds if entry.app]
        return all(entry.is_ranked for entry in (*self.rounds, *app_rounds))


class BatchReport(msgspec.Struct, frozen=True):
    """The report on several models."""

    schema: str
    results: tuple[Report, ...]
