"""The scorecard: eight rows, the one verdict that they add up to, and the page that shows them."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from servedby.check.audit import Audit
from servedby.check.judge import Judge
from servedby.check.report import Mode, Report, Result, Row, RowTopic, Scorecard
from servedby.check.rows import NEEDS_AGENT, failed_row, passed_row, rows_of, untested_row
from servedby.fingerprint.identity import IdentityState
from servedby.web.markup import render, stylesheet

TITLES = {
    RowTopic.IDENTITY: "Identity",
    RowTopic.ROUTING: "Routing by request",
    RowTopic.HIDDEN_INPUT: "Hidden input",
    RowTopic.BILL: "The bill",
    RowTopic.CACHE: "The cache",
    RowTopic.TOOL_CALLS: "Tool calls",
    RowTopic.SIGNATURE: "The signature",
    RowTopic.SPEED: "Speed",
}

# Each completes the verdict "Don't buy this as it is: …".
_FAULTS = {
    RowTopic.IDENTITY: "it is not the model that it is sold as",
    RowTopic.ROUTING: "an app's requests are treated differently from plain tests",
    RowTopic.HIDDEN_INPUT: "the input is not passed on as it was sent",
    RowTopic.BILL: "it bills more tokens than the text accounts for",
    RowTopic.CACHE: "repeated input is billed as new",
    RowTopic.TOOL_CALLS: "replies or tool calls arrive broken, cut or changed",
    RowTopic.SIGNATURE: "the signatures of its thinking are not this model's",
    RowTopic.SPEED: "it is slow or unreliable",
}

# Each completes "So short a test can't show …".
LIMITS = (
    "what the provider does tomorrow, under load or with another key",
    "a swap of a small share of requests, or only of those over about 15,000 tokens",
    "a quantised copy of the right model, or a modest cut in its reasoning",
    "a hidden limit that only long replies would reach",
    "whether the invoice agrees with the token counts in the replies",
)


def scorecard(judge: Judge, audit: Audit) -> Scorecard:
    is_swapped = judge.identity.state is IdentityState.MISMATCH
    rows = _of_answers(judge, rows_of(audit, is_swapped=is_swapped))
    tokens = sum(sum(each.billed_tokens) for each in audit.results)
    return replace(_with_verdict(judge, rows), requests=audit.requests, tokens=tokens)


def rescored(judge: Judge, saved: Scorecard | None) -> Report:
    """The report of saved answers. A tool loop's exchanges are not saved, so its rows stay as they were."""
    rows = {topic: row for topic, row in (saved.checks if saved else {}).items() if not row.is_recomputed}
    card = _with_verdict(judge, _of_answers(judge, rows))
    card = replace(card, requests=saved.requests, tokens=saved.tokens) if saved else card
    return replace(judge.report(), scorecard=card)


def as_page(reports: Sequence[Report]) -> str:
    """One HTML file with no script. Each report must have a scorecard."""
    values = {"reports": reports, "titles": TITLES, "limits": LIMITS, "stylesheet": stylesheet()}
    return render(__package__, "scorecard.html", **values)


def _of_answers(judge: Judge, others: Mapping[RowTopic, Row]) -> dict[RowTopic, Row]:
    """Add what the judge knows. Where both speak of a row, a failure stands."""
    own = {RowTopic.IDENTITY: _identity(judge)}
    comparisons = [each.comparison for each in judge.rounds if each.comparison]
    if judge.conclusion != judge.raw_conclusion:
        own[RowTopic.ROUTING] = failed_row(judge.conclusion.sentence)
    elif comparisons and all(each.agree for each in comparisons):
        reason = "The same model answered with and without your prompt. Add --agent to try a tool loop too."
        own[RowTopic.ROUTING] = untested_row(reason)
    if judge.context and judge.context.loss:
        own[RowTopic.HIDDEN_INPUT] = failed_row(f"A region of a long prompt is lost. {judge.context.loss}")

    rows = dict.fromkeys(RowTopic, NEEDS_AGENT) | dict(others)
    for topic, row in own.items():
        if row.result is Result.FAILED or rows[topic] == NEEDS_AGENT:
            rows[topic] = replace(row, is_recomputed=True)
    return rows


def _identity(judge: Judge) -> Row:
    state, sentence = judge.raw_conclusion
    if not judge.has_answers:
        errors = (sample.error for each in judge.rounds for sample in each.samples)
        return untested_row(
            f"No probe brought a usable answer: {next(filter(None, errors), 'none was sent')}."
        )
    if state is IdentityState.MISMATCH and judge.request.mode is Mode.APP:
        return untested_row(f"{sentence} But an app's prompt can cause that, so confirm it with --mode both.")
    if state is IdentityState.MISMATCH:
        return failed_row(sentence)
    return passed_row(sentence) if state is IdentityState.MATCH else untested_row(sentence)


def _with_verdict(judge: Judge, rows: dict[RowTopic, Row]) -> Scorecard:
    having = {result: [topic for topic, row in rows.items() if row.result is result] for result in Result}
    if failed := having[Result.FAILED]:
        faults = _listed([_FAULTS[topic] for topic in failed], ", and ")
        return Scorecard(Result.FAILED, f"Don't buy this as it is: {faults}.", rows)

    passed, model = having[Result.PASSED], judge.identity.expected or judge.request.model
    if not judge.has_answers:
        verdict = "We can't judge it, because no probe brought a usable answer."
    elif RowTopic.IDENTITY not in passed:
        verdict = f"We can't tell whether this is {model or 'the right model'}. No check failed."
    elif judge.cancelled:
        verdict = f"It reads as {model}, but the check was cancelled before its end."
    elif RowTopic.ROUTING not in passed:
        verdict = f"Plain requests read as {model}, but we can't tell whether an agent would get it too."
    else:
        untested = [TITLES[topic].lower() for topic in having[Result.NOT_TESTABLE]]
        rest = f"No check failed; {_listed(untested, ' and ')} could not be fully tested." if untested else ""
        return Scorecard(
            Result.PASSED, f"This looks like the real {model}. {rest or 'Every check passed.'}", rows
        )
    return Scorecard(Result.NOT_TESTABLE, verdict, rows)


def _listed(words: list[str], last_joint: str) -> str:
    return last_joint.join(filter(None, (", ".join(words[:-1]), words[-1])))
