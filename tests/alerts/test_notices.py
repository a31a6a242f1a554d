"""What is announced, when, and in which words."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from servedby.alerts import groups, health
from servedby.alerts.dispatcher import ABANDONED_SECONDS
from servedby.alerts.notify import identify
from servedby.audit.schedule import NextRun, Schedule, Trigger
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.table import DETECTORS
from servedby.detectors.verdict import Verdict
from tests.alerts.replica import ADMIN, Replica, page, ticket
from tests.conftest import ROOT
from tests.support.rig import DAY, Rig, hourly
from tests.support.serving import IMPOSTOR
from tests.support.waiting import free_port
from tests.support.webhook import Webhook

CONFIRMING = Schedule(request=NextRun(Trigger.CONFIRMATION, 0))


@pytest.fixture
async def replica(tmp_path, webhook):
    async with Replica(tmp_path, webhook.url) as running:
        yield running


@pytest.mark.parametrize("first", ["drift", "identity_mismatch", "input_tokens"])
async def test_a_ticket_that_grows_into_a_page_is_not_resolved_and_the_page_is_once(replica, webhook, first):
    await replica.raises(ticket(first))
    await replica.raises(page("drift"))
    assert webhook.tones() == ["warning", "failure"]

    await replica.raises()
    assert webhook.titles("resolved") == ["[servedby resolved] flagship: drift"]


async def test_a_resolution_says_when_the_other_model_is_still_there(tmp_path, provider, webhook):
    config = hourly(tmp_path, provider.url, notify=[{"url": webhook.url}])
    config["targets"].append(config["targets"][0] | {"name": "dropped"})
    provider.swap(IMPOSTOR)
    async with Rig(tmp_path, config) as rig:
        await rig.settle()
        await rig.call("POST", "/api/v1/targets/flagship/accept", json={"reason": "agreed"})
        rig.write(config | {"targets": config["targets"][:1]})
        await rig.app.reload()
        await rig.settle()

    said = {
        each["title"].split()[2]: each["message"] for each in webhook.notices if each["type"] == "success"
    }
    assert f"accepted the change. At that time {IMPOSTOR} was still answering." in said["flagship:"]
    assert said["dropped:"].startswith("The target has left the configuration")


async def test_a_page_covers_its_tickets_and_their_aftermath(replica, webhook):
    await replica.raises(page("drift"), ticket("input_tokens"))
    for answers in (0, groups.AFTERMATH_ANSWERS - 1):
        await replica.raises(ticket("input_tokens"), verdict=Verdict(answers_since_page=answers))
    assert webhook.tones() == ["failure", "success"]

    await replica.raises(ticket("input_tokens"), verdict=Verdict(answers_since_page=groups.AFTERMATH_ANSWERS))
    assert webhook.titles("ticket") == ["[servedby ticket] flagship: input tokens"]


async def test_a_twin_is_one_ticket_that_covers_its_token_count_but_not_a_cache(replica, webhook):
    await replica.raises(ticket("attribution_changed"), ticket("input_tokens"))
    await replica.raises(*map(ticket, ("identity_mismatch", "drift", "input_tokens", "cached_answers")))

    assert webhook.titles() == [
        "[servedby ticket] flagship: attribution changed",
        "[servedby ticket] flagship: cached answers",
    ]


async def test_a_kind_that_only_a_newer_replica_knows_is_a_lesser_signal(replica, webhook):
    await replica.raises(ticket("drift"), ticket("brand_new"))

    assert webhook.notices[1]["message"].endswith("#servedbylessersignal")


async def test_a_pager_gets_pages_and_their_resolutions_only(tmp_path, webhook):
    async with Replica(tmp_path, webhook.url) as replica:
        config = replica.statuses.config
        pager = replace(config.notify[0], min_severity="page")
        replica.statuses.reconfigure(replace(config, notify=(pager,)))
        for alerts in ([ticket("cached_answers")], [], [page("drift")], []):
            await replica.raises(*alerts)

    assert webhook.tones() == ["failure", "success"]


async def test_a_first_sign_waits_for_its_confirmation_but_not_for_ever(replica, webhook):
    sign = Alert("input_tokens", Severity.TICKET, replica.clock.now())
    await replica.raises(sign, schedule=CONFIRMING)
    assert webhook.notices == []

    await replica.tick(groups.LONGEST_CONFIRMATION + 1)
    assert webhook.tones() == ["warning"]


async def test_a_notice_has_its_advice_and_links_to_the_page_and_the_runbook(replica, webhook):
    await replica.raises(page("drift"))
    replica.health.reload_error = "line 3"
    await replica.tick()

    target, proxy = (notice["message"].splitlines() for notice in webhook.notices)
    assert target == [
        "A page for drift.",
        DETECTORS["drift"].advice,
        f"{ADMIN}/targets/flagship",
        f"Runbook: {ADMIN}/runbooks#servedbymodelchanged",
    ]
    assert proxy[-1] == f"Runbook: {ADMIN}/runbooks#servedbyreloadfailed"


async def test_a_page_about_traffic_says_that_the_probes_differ(replica, webhook):
    await replica.raises(page("follow_up"))
    await replica.raises(page("drift"), page("follow_up"), name="spare")

    assert webhook.titles() == [
        "[servedby page] flagship: apps' traffic gets another model than the probes",
        "[servedby page] spare: drift",
    ]


async def test_a_page_about_signatures_does_not_clear_the_probes(replica, webhook):
    await replica.raises(page("signature"))

    assert webhook.titles() == ["[servedby page] flagship: the replies are signed by another model"]


@pytest.mark.parametrize(
    ("guard", "is_confirmed", "words"),
    [
        ({"on_mismatch": "block"}, True, "The guard is acting: it refuses"),
        (
            {"on_mismatch": "failover", "failover": "spare"},
            True,
            "is acting: it sends this model's requests to",
        ),
        ({"on_mismatch": "block"}, False, "Once the other model is confirmed, the guard refuses"),
    ],
)
async def test_a_page_says_what_the_guard_does(tmp_path, webhook, guard, is_confirmed, words):
    async with Replica(tmp_path, webhook.url, api_key_env="PATH", **guard) as replica:
        await replica.raises(page("identity_mismatch"), verdict=Verdict(enforceable=is_confirmed))

    assert words in webhook.notices[0]["message"]


async def test_a_block_by_hand_is_announced_and_so_is_its_end(replica, webhook):
    await replica.raises(blocked_until=replica.clock.now() + 60)
    await replica.tick(61)

    assert webhook.tones() == ["warning", "success"]
    assert "The guard is acting: it refuses" in webhook.notices[0]["message"]


async def test_a_notice_that_is_always_rejected_blocks_no_later_page_and_is_given_up(replica, webhook):
    webhook.rejects = "cached answers"
    await replica.raises(ticket("cached_answers"), name="spare")
    await replica.raises(page("drift"))
    assert webhook.tones() == ["failure"]
    assert replica.health.undelivered_notices == 1

    await replica.raises()
    await replica.raises(page("drift"))
    assert webhook.tones() == ["failure", "success", "failure"]
    assert replica.health.undelivered_notices == 0


async def test_a_rejected_page_blocks_no_later_page_of_the_same_target(replica, webhook):
    webhook.rejects = "drift"
    await replica.raises(page("drift"))
    await replica.raises()
    await replica.raises(page("identity_mismatch"))
    for _ in range(6):
        await replica.tick(300)

    assert webhook.titles() == ["[servedby page] flagship: identity mismatch"]
    assert replica.health.undelivered_notices == 0


async def test_a_long_outage_of_the_service_loses_no_notice_and_keeps_their_order(replica, webhook):
    webhook.status = 503
    for alerts in ([page("drift")], [], [page("drift")]):
        await replica.raises(*alerts)
    for _ in range(10):
        await replica.tick(300)
    assert [alert.kind for alert in replica.health.alerts()] == ["notices_undelivered"]

    webhook.status = 200
    await replica.tick(300)
    assert [each["type"] for each in webhook.notices if "drift" in each["title"]] == [
        "failure",
        "success",
        "failure",
    ]
    assert replica.health.alerts() == []


async def test_nothing_is_undelivered_once_the_last_notifier_is_removed(replica, webhook):
    webhook.status = 500
    await replica.raises(page("drift"))
    assert replica.health.undelivered_notices == 1

    replica.statuses.reconfigure(replica.config())
    await replica.tick()
    assert (replica.health.undelivered_notices, replica.health.alerts()) == (0, [])


async def test_a_mended_notifier_hears_of_what_stands_and_the_others_hear_it_once(replica, webhook):
    replica.statuses.reconfigure(replica.config(webhook.url, f"json://127.0.0.1:{free_port()}/mistyped"))
    await replica.raises(page("drift"))

    async with Webhook() as mended:
        replica.statuses.reconfigure(replica.config(webhook.url, mended.url))
        await replica.tick()
        await replica.raises()

    assert webhook.tones() == mended.tones() == ["failure", "success"]


async def test_processes_with_other_targets_in_one_database_each_tell_their_own_notifiers(
    tmp_path, replica, webhook
):
    async with (
        Webhook() as its_own,
        Replica(tmp_path, its_own.url, clock=replica.clock, name="a:b") as other,
    ):
        await replica.raises(page("drift"))  # It now holds the lease.
        await other.raises(page("identity_mismatch"), name="a:b")
        for each in (replica, other):
            await each.tick()
        assert its_own.tones() == ["failure"]

        await other.raises(name="a:b")
        for each in (replica, other):
            await each.tick()

    assert its_own.titles() == [f"[servedby {word}] a:b: identity mismatch" for word in ("page", "resolved")]
    assert webhook.titles() == ["[servedby page] flagship: drift"]


@pytest.mark.parametrize("end", ["recovers", "is removed", "never returns"])
async def test_the_alerts_of_a_proxy_that_stopped_are_not_resolved_by_another(
    tmp_path, replica, webhook, end
):
    def another(name):
        return Replica(tmp_path, webhook.url, clock=replica.clock, admin="http://other.test", name=name)

    await replica.tick()  # It now holds the lease.
    async with another("its-own") as other:
        other.health.reload_error = "a mistake"
        await other.raises(page("drift"), name="its-own")
    await replica.tick(3600)
    assert sorted(webhook.tones()) == ["failure", "warning"]

    if end == "never returns":
        await replica.tick(ABANDONED_SECONDS)
    else:
        name = "its-own" if end == "recovers" else "new"
        async with another(name) as other:
            await other.raises(name=name)
        await replica.tick()
    assert {"[servedby resolved] its-own: drift", "[servedby resolved] Reload failed"} <= {*webhook.titles()}


async def test_a_corrupt_database_is_announced_at_once_and_the_notice_is_retried(tmp_path, webhook):
    (tmp_path / "servedby.db").write_bytes(b"cut short")
    webhook.status = 500
    async with Replica(tmp_path, webhook.url) as replica:
        await replica.dispatcher.tick()
        await replica.tick()
        webhook.status = 200
        await replica.tick(10)

    assert webhook.titles() == ["[servedby ticket] Database corrupt"]
    assert "auditing has stopped" in webhook.notices[0]["message"]


@pytest.mark.parametrize(
    ("kind", "grace"),
    [("settings_differ", health.ROLLOUT_GRACE_SECONDS), ("bank_differs", DAY + health.BANK_GRACE_SECONDS)],
)
async def test_a_replica_that_differs_says_so_at_once_and_is_a_ticket_if_it_lasts(
    tmp_path, replica, webhook, kind, grace
):
    await replica.raises()
    changed = {"expect": "another"} if kind == "settings_differ" else {}
    async with Replica(tmp_path, webhook.url, clock=replica.clock, **changed) as other:
        if kind == "bank_differs":
            other.statuses.bank.digest = "a newer bank"

        async def both_tick(seconds):
            for each, passed in ((replica, seconds), (other, 0), (replica, 0)):
                await each.tick(passed)

        with capture_logs() as logged:
            await both_tick(0)
            await both_tick(0)
        [alert] = other.health.alerts()
        assert (alert.kind, replica.health.alerts()) == (kind, [])
        assert [line["detail"] for line in logged if "detail" in line] == [alert.summary]

        await both_tick(grace - 60)
        assert webhook.notices == []
        await both_tick(120)
        await both_tick(0)
        assert webhook.tones() == ["warning"]

        await other.raises()
        replica.statuses.bank.digest = other.statuses.bank.digest
        replica.statuses.reconfigure(other.statuses.config)
        await both_tick(0)
        assert webhook.tones() == ["warning", "success"]


async def test_a_replica_with_another_url_resolves_no_page(tmp_path, replica, webhook):
    async with Replica(tmp_path, webhook.url, clock=replica.clock, url="http://127.0.0.1:9/other") as other:
        await other.tick()  # It now holds the lease.
        await replica.raises(page("drift"))
        await other.tick()

    assert webhook.tones() == ["failure"]


async def test_what_version_0_1_announced_is_not_repeated_or_lost_and_resolves_later(tmp_path, webhook):
    shutil.copy(ROOT / "tests" / "fixtures" / "0.1.0" / "servedby.db", tmp_path)
    announced = {"page:flagship": "page", "drift:spare": "ticket", "blind:spare": "ticket"}
    waiting = {"title": "[servedby ticket] blind:spare", "body": "Old words.", "tone": "warning"}

    async with Replica(tmp_path, webhook.url) as replica:
        with closing(sqlite3.connect(tmp_path / "servedby.db")) as old, old:
            old.executescript("DELETE FROM incidents; DELETE FROM notices")
            for key, severity in announced.items():
                document = {
                    "key": key,
                    "severity": severity,
                    "title": key,
                    "body": "Old words.",
                    "ripe": True,
                }
                old.execute("INSERT INTO incidents VALUES (?, ?)", (key, json.dumps(document)))
            name = identify(replica.statuses.config.notify[0])
            old.execute("INSERT INTO notices VALUES (1, ?, 0, ?)", (name, json.dumps(waiting)))

        config = replica.statuses.config
        replica.statuses.reconfigure(replica.config())
        await replica.raises(page("drift"))
        await replica.raises(ticket("drift"), name="spare", budget_refusal="a cap")
        replica.statuses.reconfigure(config)
        await replica.tick()
        assert webhook.titles() == [waiting["title"]]

        await replica.raises()
        await replica.raises(name="spare")

    assert sorted(webhook.titles()[1:]) == sorted(f"[servedby resolved] {key}" for key in announced)
