"""What an app's system prompt does to a fingerprint, and what it costs."""

import statistics

from servedby.check.report import CheckRound, ModeComparison, ReportAnalysis
from servedby.fingerprint.scoring import Analysis, Decision, Scorer

# A leader below this is wrong so often that a difference, or an agreement, may well be chance.
CLEAR_LEAD = 0.8


def compare(raw: CheckRound, app: CheckRound, scorer: Scorer) -> ModeComparison:
    """Compare two scored rounds of the same challenges."""
    added = [
        prompted.input_tokens - bare.input_tokens
        for bare, prompted in zip(raw.samples, app.samples, strict=False)
        if bare.input_tokens and prompted.input_tokens
    ]
    prompt_tokens = statistics.median_low(added) if added else None

    if raw.analysis is None or app.analysis is None or not raw.is_ranked:
        return ModeComparison(None, True, prompt_tokens)

    first, second = raw.analysis.prediction, app.analysis.prediction
    are_twins = first is not None and second in scorer.twins(first)
    # If the raw answers clearly fit a model and the app's fit none, that is not chance.
    is_clear = _is_clear(raw.analysis) and (second is None or _is_clear(app.analysis))
    is_whole = not (raw.may_hold_drafts or app.may_hold_drafts)
    other_family = is_whole and _is_other_family(raw.analysis, app.analysis)
    ambiguous = (are_twins or not (is_clear and is_whole)) and not other_family
    return ModeComparison(first == second and app.is_ranked, ambiguous, prompt_tokens, other_family)


def _is_other_family(raw: Analysis, app: ReportAnalysis) -> bool:
    """A prompt may blur a fingerprint, or move it to a relative, but seldom to another family."""
    family = app.family_prediction or ""
    return app.families.get(family, 0) >= CLEAR_LEAD and raw.families.get(family, 0) <= 1 - CLEAR_LEAD


def _is_clear(analysis: Analysis) -> bool:
    return analysis.decision is Decision.SCORED and (analysis.probability or 0) >= CLEAR_LEAD
