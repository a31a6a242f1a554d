"""Headlines, badges and the gate."""

import itertools
import re
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from servedby.audit.status import AcceptedChange, Difference
from servedby.bank.names import Resolution
from servedby.cli.gate import judge
from servedby.config.schema import ContextCheckSettings, FollowUpSettings, OnMismatch
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.base import Topic
from servedby.detectors.table import DETECTORS
from servedby.detectors.verdict import TrafficState
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.web.markup import words
from tests.admin.views import NOW, WELL, document, page_of, view_of

DAY = 86_400
REASSURING = re.compile(r"as expected|as it did|answers as|same model|nothing against|are served by a\b")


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
        {"failed_rounds": 1, "last_failure": "timeout"},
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
    page = page_of(
        document(view_of(target=settings, follow_up_failure="no key", context_failure="no budget"))
    )
    assert "follow-up failed: <bdi>no key" in page and "context check failed: <bdi>no budget" in page


def test_an_accepted_divergence_shows_its_reason_and_keeps_the_gate_closed():
    verdict = replace(WELL, traffic=TrafficState.DIVERGES)
    target = document(view_of(verdict, acceptance=AcceptedChange("agreed", NOW)))

    assert (target.condition, target.acceptance.reason, judge(target, None)[0]) == ("accepted", "agreed", 4)
    assert not REASSURING.search(target.summary)


def test_a_guard_that_has_opened_says_why():
    for cause, text in [
        ({"enforceable": True}, "a fresh verdict"),
        ({"diverged_at": NOW - DAY}, "a new follow-up"),
    ]:
        view = view_of(replace(WELL, judged_at=NOW - DAY, **cause), target={"on_mismatch": OnMismatch.BLOCK})
        assert f"lets requests pass until there is {text}" in document(view).guard.summary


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
        ("failover", IdentityState.MATCH, {}, "sending this model's requests to the spare, s."),
        ("failover", IdentityState.MISMATCH, {}, "refusing this model's requests, since the spare, s,"),
    ],
)
def test_the_guard_says_how_it_is_acting(on_mismatch, spare, status, text):
    verdict = replace(WELL, identity=IdentityState.MISMATCH, enforceable=True)
    view = view_of(verdict, target={"on_mismatch": OnMismatch(on_mismatch), "failover": "s"}, **status)
    spare = spare and view_of(replace(WELL, identity=spare), target={"name": "s"})

    assert text in document(view, spare=spare).guard.summary


@pytest.mark.parametrize(
    ("identity", "severity", "code"),
    [
        (IdentityState.MATCH, Severity.PAGE, 3),
        (IdentityState.UNLISTED, Severity.PAGE, 3),
        (IdentityState.MATCH, Severity.TICKET, 4),
        (IdentityState.MISMATCH, Severity.TICKET, 3),
    ],
)
def test_traffic_that_diverges_closes_the_gate(identity, severity, code):
    alerts = (Alert("follow_up", severity, NOW),)
    verdict = replace(WELL, identity=identity, traffic=TrafficState.DIVERGES, alerts=alerts)
    result, reason = judge(document(view_of(verdict)), None)

    assert (result, reason.startswith("Traffic diverges")) == (code, True)
