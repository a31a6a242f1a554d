"""The rows of a scorecard that rest on the proxy's detectors and measurements.

A row fails only on a fault that came back. It passes only if the check brought something that could have
shown the fault. Anything else is not testable, and says why.
"""

import re
from http import HTTPStatus
from statistics import median

from msgspec.structs import replace

from servedby.check.audit import Audit
from servedby.check.caps import cap_found
from servedby.check.copying import tampering
from servedby.check.report import Result, Row, RowTopic
from servedby.conversations.families import family_of
from servedby.detectors.alert import Alert
from servedby.detectors.input_tokens import LONGEST_EFFORT_PROMPT
from servedby.detectors.traffic.bills.padded_bill import Cause
from servedby.detectors.traffic.follow_ups.follow_up import OTHER_TOKENIZER
from servedby.detectors.traffic.follow_ups.recount import TOLERANCE, USUAL_SURPLUS
from servedby.probes.result import Outcome
from servedby.replies.result import CallOutcome
from servedby.web.markup import counted

FEWEST_CASES = 4  # Fewer exchanges than this could not have failed a row, and so don't pass it.
PROOF_ROWS = 3  # On a phone, each takes several lines.
SLOWEST_TOKENS_A_SECOND = 10  # At this speed, one ordinary file takes an agent several minutes.
MOST_UNCHECKED_SHARE = 0.1  # A bill does not pass if more of its output is reasoning that we can't check.

_UNAVAILABLE = (Outcome.SERVER_ERROR, Outcome.TIMEOUT, Outcome.TRANSPORT, Outcome.UPSTREAM_ERROR)
_FILTERED = re.compile("filter|policy|safety|moderat|jailbreak|injection", re.IGNORECASE)

NEEDS_AGENT = Row(Result.NOT_TESTABLE, "This takes a live check with --agent.")
_NO_USAGE = Row(Result.NOT_TESTABLE, "The replies report no token counts.")
_OTHER_MODEL = Row(Result.NOT_TESTABLE, "Another model answered, which may count tokens in its own way.")


def rows_of(audit: Audit, *, is_swapped: bool) -> dict[RowTopic, Row]:
    """The judge fills the identity row. It is returned here only if the replies name another model."""
    if not any(each.accepted or each.output_size for each in audit.results):
        topics = (topic for topic in RowTopic if topic is not RowTopic.IDENTITY)
        return dict.fromkeys(topics, untested_row("No request was answered."))
    return _Rows(audit, is_swapped=is_swapped).all()


class _Rows:
    def __init__(self, audit: Audit, *, is_swapped: bool) -> None:
        self._audit = audit
        self._alerts = audit.alerts()
        self._samples = audit.samples
        self._is_swapped = is_swapped
        self._family = family_of(audit.policy.model)

        padded = self._alerts.get("padded_bill")
        self._causes = set(padded.after.split(" and ")) if padded else set()

        # One cheat sets off several detectors. A recount means nothing where the counts themselves are wrong.
        lacks_input = "cut_context" in self._alerts or "cut_context" in audit.verdict.limits
        follow_up = self._alerts.get("follow_up")
        if follow_up and follow_up.after == OTHER_TOKENIZER and (lacks_input or Cause.TWICE in self._causes):
            del self._alerts["follow_up"]

        # Token counts are no evidence once another model is known to answer.
        self._is_other_model = is_swapped or audit.is_signed_by_another or "follow_up" in self._alerts

    def all(self) -> dict[RowTopic, Row]:
        rows = {
            RowTopic.ROUTING: self._routing(),
            RowTopic.HIDDEN_INPUT: self._hidden_input(),
            RowTopic.BILL: self._bill(),
            RowTopic.CACHE: self._cache(),
            RowTopic.TOOL_CALLS: self._tool_calls(),
            RowTopic.SIGNATURE: self._signature(),
            RowTopic.SPEED: self._speed(),
        }
        # A reseller's own name for a model, such as `smart`, does not say what its replies should claim.
        if self._audit.policy.expect and (claim := self._finding("reported_model")):
            rows[RowTopic.IDENTITY] = claim
        return rows

    def _routing(self) -> Row:
        sent, checks = self._audit.follow_ups, self._audit.follow_up_detail.checks
        if self._is_swapped:
            return untested_row("Plain probes already get another model, so they are no standard for a loop.")
        if found := self._finding("follow_up", "other_route"):
            return found
        if not sent:
            return self._lack_of_loop() or untested_row(
                "No probe brought an answer to compare the loop with."
            )

        details = [each.detail for each in sent if each.status == HTTPStatus.BAD_REQUEST]
        if len(details) == len(sent) > 1 and not any(map(_FILTERED.search, details)):
            return failed_row(
                f"The provider answered the tool loop, and refused all {len(sent)} copies of its requests "
                f"that had a test added ({details[-1]}). So nobody can check which model an agent gets."
            )

        clean = next((each for each in reversed(checks) if each.setback is None), None)
        if self._audit.follow_up_detail.is_in_doubt:
            odd = sum(not each.is_clean for each in checks)
            return untested_row(
                f"{odd} of {counted(len(sent), 'follow-up')} looked odd, which proves nothing yet."
            )
        if self._audit.is_signed_by_another:
            return untested_row("Follow-ups did not tell the loop's model from the one that probes get.")
        if clean:
            where = "after a tool's result" if clean.kind.ends_in_tool_result else "that offers tools"
            return passed_row(
                f"A request {where} got the same model as plain probes, and its count added up."
            )
        why = next((each.setback for each in reversed(checks)), None) or sent[-1].detail or "no clear answer"
        return untested_row(f"We added a test to {counted(len(sent), 'request')} of the loop, but: {why}.")

    def _hidden_input(self) -> Row:
        added = self._added_input()
        if not any(each.usage.input_tokens for each in self._audit.probes):
            return _NO_USAGE
        if added and added > LONGEST_EFFORT_PROMPT + self._family.template:
            return failed_row(f"About {added:,} tokens that we did not send are billed with every request.")
        if self._is_other_model:
            return _OTHER_MODEL

        if Cause.HIDDEN in self._causes:
            return _failure(self._alerts["padded_bill"])
        if self._probes_count_high() and self._is_extra_input():
            return _failure(self._alerts["input_tokens"])
        if found := self._finding("cut_context"):
            unseen = "The model said that it got no image. " if "cut_context" in self._audit.ignored else ""
            return replace(found, reason=unseen + found.reason)
        if Cause.INPUT in self._causes:
            return untested_row("Too much input is billed, which may be padding or a prompt that is added.")
        if suspicion := self._audit.suspicions.get("input_tokens"):
            return untested_row(f"{suspicion} One more round (-n 2) would show whether that lasts.")

        if added is not None:
            more = f"only {added} tokens added, as a chat template may" if added else "no input added"
            return self._doubt("cut_context") or self._passed(
                f"The token counts show {more}, and none cut.", "cut_context"
            )
        if not self._audit.input_detail.has_odd and any(
            map(self._audit.is_counted_in_bank, self._audit.probes)
        ):
            return self._passed(
                "The probes count as many input tokens as at the bank's sources.", "cut_context"
            )
        return untested_row("Neither the bank's counts nor a follow-up's show what the input should be.")

    def _added_input(self) -> int | None:
        """The size of a hidden prompt, or None if it could not be measured.

        A follow-up joins the texts of two requests. Each of those was billed for the hidden prompt, but the
        follow-up is billed for it only once. So its count falls short of their sum by that prompt's size.
        """
        surplus = self._audit.follow_up_detail.surplus
        if surplus is None or self._audit.policy.adds_input:
            return None
        return 0 if surplus >= USUAL_SURPLUS.start else -surplus

    def _probes_count_high(self) -> bool:
        """Except at OpenAI, a host's chat template may differ from the bank's by a few tokens."""
        alert = self._alerts.get("input_tokens")
        allowed = 0 if self._family.is_exact else TOLERANCE
        return alert is not None and int(alert.after) - int(alert.before) > allowed

    def _is_extra_input(self) -> bool:
        """Whether probes that count too high have a prompt added. Otherwise their counts are scaled."""
        added = self._added_input()
        return self._audit.input_detail.extra > 0 if added is None else added > 0

    def _bill(self) -> Row:
        if self._is_other_model:
            return _OTHER_MODEL
        explained = {Cause.HIDDEN, Cause.INPUT} if self._added_input() else {Cause.HIDDEN}
        if self._causes - explained:
            return _failure(self._alerts["padded_bill"])
        if self._probes_count_high() and not self._is_extra_input():
            return _failure(self._alerts["input_tokens"])

        if lack := self._lack_of_loop():
            return lack
        if not any(each.counts.input for each in self._samples):
            return _NO_USAGE
        if not self._causes and (doubt := self._doubt("padded_bill")):
            return doubt

        measured = sum(bool(each.counts.input and each.counts.output) for each in self._samples)
        outputs = "input and output" if measured >= FEWEST_CASES else "input"
        fitted = f"In {len(self._samples)} exchanges, the billed {outputs} fitted our own count of the text"
        fitted += ", apart from the hidden input." if self._causes else "."
        fitted += "" if self._family.is_exact else " Its tokenizer is not public, so modest padding can pass."

        # Only a seal limits what reasoning may be billed. Claude's size varies so much that padding can hide.
        counts = (
            each.counts for each in self._samples if self._family.seals_its_text or not each.counts.sealed
        )
        reasoning = sum(each.reasoning or 0 for each in counts)
        if reasoning > MOST_UNCHECKED_SHARE * sum(each.usage.output_tokens or 0 for each in self._samples):
            return untested_row(
                f"{fitted} Another {reasoning:,} tokens were billed as reasoning, and we can't tell "
                "whether those are padded."
            )
        return passed_row(fitted)

    def _cache(self) -> Row:
        if lack := self._lack_of_loop():
            return lack
        if limit := self._audit.verdict.limits.get("cut_context"):
            return untested_row(limit)
        if all(each.usage.cached_tokens is each.usage.cache_write_tokens is None for each in self._samples):
            return untested_row("The replies don't say how much of their input was read from a cache.")

        misses = self._audit.cache_misses
        if len(misses) < FEWEST_CASES:
            return untested_row("Too few requests repeated a prefix that the provider had to have cached.")

        of_all = f"of {len(misses)} requests that repeated a long prefix"
        reason = f"{sum(misses)} {of_all} were billed for it as new, and not as a read from the cache."
        if "cache_misses" in self._audit.verdict.limits:  # No reply has reported any use of a cache.
            return failed_row(reason)
        if any(misses) and not all(misses) and self._family.usual_misses:
            return untested_row(f"{reason} But this model's own vendor promises no hits.")
        if alert := self._alerts.get("cache_misses"):
            return replace(_failure(alert), reason=reason)
        if all(misses):
            return untested_row(f"{reason} That is too few to rule out chance.")
        reads = f"{misses.count(False)} {of_all} read it from the cache."
        return self._doubt("cache_misses") or passed_row(reads)

    def _tool_calls(self) -> Row:
        copies = self._audit.copies
        if found := self._finding("broken_tool_calls", "unusable_replies"):
            return found
        if cap := cap_found(self._audit):
            return failed_row(cap)
        reasons_less = self._audit.reasons_less and not self._is_other_model
        if reasons_less and (found := self._finding("reasoning_tokens")):
            return found
        if lack := self._lack_of_loop():
            return lack
        if tampered := tampering(copies):
            return failed_row(tampered)

        # Honest models make these mistakes too, but not in most calls to tools as plain as ours.
        replies = [each.reply.calls for each in self._samples if each.reply.calls]
        wrong = sum(
            not {CallOutcome.NOT_OFFERED, CallOutcome.AGAINST_SCHEMA}.isdisjoint(each) for each in replies
        )
        if wrong >= max(FEWEST_CASES, len(replies) / 2):
            return failed_row(
                f"{wrong} of {len(replies)} replies called a tool that was not offered, or broke its schema."
            )

        if doubt := self._doubt("broken_tool_calls", "unusable_replies"):
            return doubt
        if not replies:
            return untested_row("The model answered in words, and called no tool.")
        valid = sum(each.count(CallOutcome.VALID) for each in replies)
        calls = f"{valid} of {counted(sum(map(len, replies)), 'call')} were well formed"
        if any(each.is_exact for each in copies):
            return self._passed(
                f"{calls}, and a text came through a call exactly as we sent it.", "unusable_replies"
            )
        return untested_row(
            f"{calls}. But the model did not copy a text exactly in a single call, which may be its own "
            "doing, so changes to its calls could not be ruled out."
        )

    def _signature(self) -> Row:
        if found := self._finding("signature") or self._doubt("signature"):
            return found
        checks = [each.reply for each in self._samples] + [each.check for each in self._audit.probes]
        names = [each.signed_by for each in checks if each.signed_by]
        grade = self._audit.grades.get("signature")  # None if the model's name does not say who should sign.
        if names and grade and grade.clears:
            return passed_row(
                f"{counted(len(names), 'signature')} of its thinking named {names[-1]}. "
                "A relay could forge that, so it proves little by itself."
            )
        if names:
            return untested_row(f"Its thinking is signed by {' and '.join(dict.fromkeys(names))}.")
        if any(each.seal for each in checks):
            return untested_row("Its thinking is signed, but the signatures name no model that we can read.")
        return untested_row("No reply had signed thinking. Only Claude's can name the model that wrote it.")

    def _speed(self) -> Row:
        audit = self._audit
        sent = [*audit.probes, *audit.steps]
        lost = [each for each in sent if each.outcome in _UNAVAILABLE]
        speeds = [
            each.usage.output_tokens / max(each.finished_at - each.started_at, 0.001)
            for each in audit.probes
            if each.accepted and each.usage.output_tokens
        ]
        waits = [each.finished_at - each.started_at for each in audit.steps if each.accepted]
        if found := self._finding("lesser_tier"):
            return found
        if len(lost) >= max(FEWEST_CASES, len(sent) / 4):
            return failed_row(
                f"{len(lost)} of {len(sent)} requests failed, the latest with {lost[-1].detail}."
            )

        sentences = [f"A step of the tool loop took {median(waits):.1f} s."] if waits else []
        if not speeds:
            return untested_row(" ".join(["No long reply reported its tokens.", *sentences]))
        sentences.insert(0, f"Long replies came at {median(speeds):,.0f} tokens a second, waiting included.")
        is_slow = median(speeds) < SLOWEST_TOKENS_A_SECOND
        return Row(Result.FAILED if is_slow else Result.PASSED, " ".join(sentences))

    def _finding(self, *kinds: str) -> Row | None:
        return next((_failure(self._alerts[kind]) for kind in kinds if kind in self._alerts), None)

    def _passed(self, reason: str, kind: str) -> Row:
        return passed_row(f"{reason} {self._audit.honoured.get(kind, '')}".rstrip())

    def _doubt(self, *kinds: str) -> Row | None:
        if suspicion := next(filter(None, map(self._audit.suspicions.get, kinds)), None):
            return untested_row(f"{suspicion} That is too few to rule out chance.")
        return None

    def _lack_of_loop(self) -> Row | None:
        steps = self._audit.steps
        if not steps:
            return NEEDS_AGENT
        if len(self._samples) < FEWEST_CASES:
            why = steps[-1].detail or "it was cancelled"
            return untested_row(f"The tool loop ended after {counted(len(self._samples), 'step')}: {why}.")
        return None


def _failure(alert: Alert) -> Row:
    """An alert speaks of sampled requests. That word is dropped, since a check looks at all of them."""
    proof = alert.proof and replace(alert.proof, rows=alert.proof.rows[-PROOF_ROWS:])
    return Row(Result.FAILED, alert.summary.replace("sampled ", ""), proof)


def passed_row(reason: str) -> Row:
    return Row(Result.PASSED, reason)


def failed_row(reason: str) -> Row:
    return Row(Result.FAILED, reason)


def untested_row(reason: str) -> Row:
    return Row(Result.NOT_TESTABLE, re.sub(r"\.+$", ".", reason))  # It may end in an upstream's sentence.
