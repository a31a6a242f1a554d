"""Headlines, badges and the gate."""

import itertools
import re
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from servedby.admin.gate import judge
from servedby.admin.metrics import target_metrics
from servedby.audit.status import AcceptedChange, Difference, JobStatus, Wait, WaitCause
from servedby.bank.names import Resolution
from servedby.cli.shared.target_view import print_target
from servedby.config.schema import Config, ContextCheckSettings, FollowUpSettings, OnMismatch
from servedby.detectors.alert import Alert, Proof, Severity
from servedby.detectors.base import Topic
from servedby.detectors.table import DETECTORS
from servedby.detectors.traffic.follow_ups.checked_share import Checked
from servedby.detectors.verdict import DetectorFault, TrafficState
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.scoring import Analysis, Candidate, Decision
from servedby.web.markup import words
from servedby.web.twins import Twins
from tests.admin.views import NOW, WELL, document, page_of, view_of
from tests.support.serving import Metrics

DAY = 86_400
REASSURING = re.compile(r"as expected|as it did|answers as|same model|right name|are served by a\b")


def is_green(page):
    return bool(re.search(r'class="[^"]*\bgood\b', page))


def every_state():
    for identity, drift, traffic, accepted, judged_at in itertools.product(
        IdentityState, DriftState, TrafficState, (False, True), (NOW, None)
    ):
        yield replace(
            WELL, identity=identity, drift=drift, traffic=traffic, accepted=accepted, judged_at=judged_at
        )


def assert_not_reassuring(view):
    target = document(view)
    assert target.condition in ("page", "ticket")
    assert not REASSURING.search(target.summary), target.summary
    assert not is_green(page_of(target))
    return target


def test_a_target_that_is_well_is_green_and_says_so():
    target = document(view_of())
    assert target.condition == "match" and REASSURING.search(target.summary) and is_green(page_of(target))


@pytest.mark.parametrize("kind", DETECTORS)
def test_nothing_is_green_or_reassuring_while_an_alert_stands(kind):
    for verdict, severity in itertools.product(every_state(), Severity):
        alert = Alert(kind, severity, NOW, summary="Something was found.")
        target = assert_not_reassuring(view_of(replace(verdict, alerts=(alert,))))

        assert target.condition == severity and words(kind) in target.summary
        assert DETECTORS[kind].topic is not Topic.MODEL or "match a" not in target.summary


@pytest.mark.parametrize(
    "status",
    [
        {"jobs": {"round": JobStatus(failures=1, failure="timeout")}},
        {"budget_refusal": "the budget is spent"},
        {"blocked_until": NOW + DAY},
    ],
    ids=lambda status: next(iter(status)),
)
def test_nothing_is_green_or_reassuring_after_a_failure_or_under_a_block(status):
    for verdict in every_state():
        assert_not_reassuring(view_of(verdict, **status))


def test_a_stale_target_is_green_nowhere_even_if_no_bank_ever_judged_it():
    for verdict in every_state():
        old = replace(verdict, answered_at=NOW - DAY, judged_at=verdict.judged_at and NOW - DAY)
        target = assert_not_reassuring(view_of(old))
        assert target.stale and "Out of date" in target.summary


def test_follow_ups_are_offered_only_where_they_are_off_and_there_is_traffic():
    following = view_of(target={"follow_up": FollowUpSettings(key="app")})

    assert "follow_up" in document(view_of()).summary
    assert "follow_up" not in document(following).summary + document(view_of(), listen=None).summary


@pytest.mark.parametrize(
    ("on_mismatch", "listen", "commands"),
    [
        ("observe", "here", ["evidence", "block", "accept"]),
        ("header", "here", ["evidence", "block", "accept"]),
        ("block", "here", ["evidence", "suspend", "accept"]),
        ("observe", None, ["evidence", "accept"]),
    ],
)
def test_a_page_says_how_to_change_what_apps_get_and_has_no_step_for_a_lesser_sign(
    on_mismatch, listen, commands
):
    alerts = (Alert("identity_mismatch", Severity.PAGE, NOW), Alert("input_tokens", Severity.TICKET, NOW))
    verdict = replace(WELL, identity=IdentityState.MISMATCH, enforceable=True, alerts=alerts)
    target = document(view_of(verdict, target={"on_mismatch": OnMismatch(on_mismatch)}), listen=listen)

    assert [step.command.split()[1] for step in target.advice] == commands


def test_a_failed_follow_up_or_context_check_is_shown():
    settings = {"follow_up": FollowUpSettings(key="app"), "context_check": ContextCheckSettings()}
    jobs = {"follow_up": JobStatus(failure="no key"), "context_check": JobStatus(failure="no budget")}
    page = page_of(document(view_of(target=settings, jobs=jobs)))
    assert "follow-up failed: no key" in page and "context check failed: no budget" in page


def test_a_check_that_has_failed_is_counted_and_is_shown_for_a_day():
    verdict = replace(WELL, faults={"padded_bill": DetectorFault(3, NOW - 600, "KeyError")})
    target = assert_not_reassuring(view_of(verdict))
    assert "The padded bill check failed 10 min ago (KeyError)" in page_of(target)

    metrics = Metrics("".join(target_metrics(Config(upstreams={}), [view_of(verdict)], None)))
    assert metrics.total("servedby_detector_faults_total", target="t", kind="padded_bill") == 3

    long_ago = replace(WELL, faults={"padded_bill": DetectorFault(3, NOW - 2 * DAY, "KeyError")})
    assert document(view_of(long_ago)).condition == "match"


def test_an_alarms_proof_and_what_cannot_be_checked_are_on_the_page_and_in_the_terminal(capsys):
    proof = Proof(("request", "tokens"), (("<req-1>", 152_000), ("req-2", None)))
    alert = Alert("follow_up", Severity.PAGE, NOW, proof=proof)
    target = document(view_of(replace(WELL, alerts=(alert,), limits={"cache": "This host never caches."})))
    print_target(target)
    page, printed = page_of(target), capsys.readouterr().out

    assert '<bdi>&lt;req-1&gt;</bdi></td><td data-label="tokens" class="short"><bdi>152,000</bdi>' in page
    assert "request  tokens\n      <req-1>  152,000\n      req-2    -\n" in printed
    assert "never caches" in page and "never caches" in printed


def test_an_honest_twin_is_named_as_one_and_no_probability_is_given_for_either_alone():
    verdict = replace(WELL, attribution="a", probability=0.999, twins=("b",))
    ranking = (Candidate("b", "f", 1, 0.995, 0.9), Candidate("a", "f", 1, 0.004, 0.9))
    analysis = Analysis(Decision.SCORED, prediction="b", probability=0.995, results=ranking, twins=("a",))
    target = document(view_of(verdict, analysis=analysis))
    twins = Twins({"a": ["b"], "b": ["a"]}.get, expected="a")
    text = " ".join(re.sub(r"<[^>]+>", "", page_of(target, twins.ranking(ranking))).split())

    assert "served by a, as expected, or its twin b: no probe can tell which" in target.summary
    assert "attribution a or its twin b" in target.details[0]
    assert re.findall(r"(\S+ \S+ \S+ \S+ \S+) &gt;99%", text) == ["a or its twin b;", "a or its twin b"]


@pytest.mark.parametrize(
    ("wait", "cause", "when"),
    [
        (Wait(WaitCause.RATE_LIMITED, NOW + 1800, "other"), "told other to wait", "next round in 30 min"),
        (Wait(WaitCause.PROBE_RUNNING, NOW + 240), "has not finished answering", "times out in 4 min"),
    ],
)
@pytest.mark.parametrize("age", [0, DAY])
def test_a_round_that_is_held_up_gives_its_cause_once_and_its_true_time(wait, cause, when, age):
    view = view_of(replace(WELL, answered_at=NOW - age, judged_at=NOW - age))
    page = page_of(document(replace(view, wait=wait)))

    assert (page.count(cause), when in page) == (1, True)
    assert "next round now" not in page and "skewed" not in page


def test_a_probe_that_has_only_just_gone_gets_no_remark():
    view = view_of()
    target = document(replace(view, wait=Wait(WaitCause.PROBE_RUNNING, NOW + view.target.timeout - 2)))
    assert not target.remarks and "a probe is under way" in page_of(target)


@pytest.mark.parametrize(("size", "said"), [(43, "43 of 44 answers"), (44, "too few answers since")])
def test_drift_that_is_learning_says_what_it_still_lacks(size, said):
    verdict = replace(WELL, drift=DriftState.LEARNING, baseline_size=size, baseline_needed=44)
    assert said in page_of(document(view_of(verdict)))


def following(traffic, **checked):
    verdict = replace(WELL, traffic=traffic, checked=Checked(until=NOW + 60, **checked))
    return document(view_of(verdict, target={"follow_up": FollowUpSettings(key="app")}))


def test_the_checked_share_is_given_with_the_reasons_for_the_rest_and_is_never_rounded_up(capsys):
    untested = (("they allow a fallback model", 0.15), ("their follow-ups fail", 0.05))
    target = following(TrafficState.CONSISTENT, share=0.799, untested=untested)
    print_target(target)

    assert "not verified: follow-ups speak for 79%" in target.summary
    assert "15% of the input are not verified, because they allow a fallback model" in target.summary
    for text in (page_of(target), capsys.readouterr().out):
        assert "79% checked" in text and [text.count(reason) for reason, _ in untested] == [1, 1]
    diverging = following(TrafficState.DIVERGES, share=0.799, untested=untested)
    assert [reason in " ".join(diverging.limits) for reason, _ in untested] == [True, True]
    assert "the same model for 94%" in following(TrafficState.VERIFIED, share=0.94).summary


def test_the_headline_says_why_traffic_is_not_verified_when_the_share_does_not():
    waiting = following(TrafficState.CONSISTENT, share=0.97, reservation="sub-agents are new")
    assert "speak for 97% of apps' recent input tokens, but sub-agents are new." in waiting.summary
    assert "no recent request has come" in following(TrafficState.UNCHECKED).summary


def test_follow_ups_that_cannot_be_sent_close_the_gate_with_their_cause():
    assert judge(following(TrafficState.CONSISTENT)).result == "match"

    found = judge(following(TrafficState.CONSISTENT, trouble="No request can be followed up."))
    assert (found.result, "No request can be followed up." in found.reason) == ("cannot_tell", True)


def test_a_guard_that_traffic_raised_says_that_it_lets_trials_through():
    for cause, has_trials in (({"guarded_by": {"follow_up": True}}, True), ({"enforceable": True}, False)):
        view = view_of(replace(WELL, **cause), target={"on_mismatch": OnMismatch.BLOCK})
        assert ("lets one through" in document(view).guard.summary) == has_trials


def test_an_accepted_divergence_shows_its_reason_and_keeps_the_gate_closed():
    verdict = replace(WELL, traffic=TrafficState.DIVERGES)
    target = document(view_of(verdict, acceptance=AcceptedChange("agreed", NOW)))

    assert (target.condition, target.acceptance.reason, judge(target).result) == (
        "accepted",
        "agreed",
        "cannot_tell",
    )
    assert not REASSURING.search(target.summary)


def test_unusual_answers_a_name_that_the_bank_lacks_and_another_replicas_verdict_are_explained():
    unusual = replace(WELL, identity=IdentityState.UNDECIDED, unusual=True)
    assert "unusual for a, but are not like another model's" in document(view_of(unusual)).summary

    bank = SimpleNamespace(expectation=lambda target: Resolution(None, similar=("a-1", "a-2")))
    unlisted = view_of(replace(WELL, identity=IdentityState.UNLISTED, expected=None))
    assert "similar names in the bank: a-1, a-2" in document(unlisted, bank=bank).summary

    assert "differ in their bank" in page_of(document(view_of(difference=Difference.BANK)))


@pytest.mark.parametrize(
    ("on_mismatch", "spare", "status", "text"),
    [
        ("header", None, {}, "marking this model's replies"),
        ("block", None, {}, "refusing this model's requests."),
        ("block", None, {"guard_suspended_until": NOW + 1800}, "suspended for another 30 min"),
        (
            "observe",
            None,
            {"blocked_until": NOW + 7200},
            "by hand until 2027-01-15 10:00 UTC. The guard is refus",
        ),
        ("failover", IdentityState.MATCH, {}, "to the spare, s, but none has come lately."),
        ("failover", IdentityState.MISMATCH, {}, "refusing this model's requests, since the spare, s,"),
    ],
)
def test_the_guard_says_how_it_is_acting(on_mismatch, spare, status, text):
    verdict = replace(WELL, identity=IdentityState.MISMATCH, enforceable=True)
    view = view_of(verdict, target={"on_mismatch": OnMismatch(on_mismatch), "failover": "s"}, **status)
    spare = spare and view_of(replace(WELL, identity=spare), target={"name": "s"})

    assert text in document(view, spare=spare).guard.summary


@pytest.mark.parametrize(
    ("identity", "severity", "result"),
    [
        (IdentityState.MATCH, Severity.PAGE, "mismatch"),
        (IdentityState.UNLISTED, Severity.PAGE, "mismatch"),
        (IdentityState.MATCH, Severity.TICKET, "cannot_tell"),
        (IdentityState.MISMATCH, Severity.TICKET, "mismatch"),
    ],
)
def test_traffic_that_diverges_closes_the_gate(identity, severity, result):
    alerts = (Alert("follow_up", severity, NOW),)
    verdict = replace(WELL, identity=identity, traffic=TrafficState.DIVERGES, alerts=alerts)
    found = judge(document(view_of(verdict)))

    assert (found.result, found.reason.startswith("Traffic diverges")) == (result, True)


@pytest.mark.parametrize("kind", [*DETECTORS, "of_a_newer_replica"])
def test_any_page_closes_the_gate(kind):
    for verdict in every_state():
        paging = replace(verdict, alerts=(Alert(kind, Severity.PAGE, NOW),))
        silent = replace(paging, answered_at=NOW - 10**6, judged_at=NOW - 10**6)
        assert {judge(document(view_of(each))).result for each in (paging, silent)} == {"mismatch"}


@pytest.mark.parametrize(
    ("served", "words"),
    [
        ("gpt-6-luna", "apps get gpt-6-luna in place of gpt-6-sol."),
        ("another tokenizer", "apps may get another"),
    ],
)
def test_a_page_about_traffic_names_the_model_that_apps_get(served, words):
    alerts = (Alert("follow_up", Severity.PAGE, NOW, "gpt-6-sol", served),)
    verdict = replace(WELL, traffic=TrafficState.DIVERGES, alerts=alerts, guarded_by={"follow_up": True})

    assert judge(document(view_of(verdict))).reason.startswith(f"Traffic diverges: {words}")
