"""Notices from a whole proxy."""

from servedby.alerts import health, notify
from servedby.alerts.notify import Notice, Tone
from servedby.audit.status import FAILING_AFTER_ROUNDS
from servedby.config.schema import Notifier
from servedby.secret import Secret
from tests.support.rig import HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL
from tests.support.waiting import eventually, free_port
from tests.support.webhook import Webhook


async def test_a_swap_is_announced_once_and_resolved_once(tmp_path, provider, webhook):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, notify=[{"url": webhook.url}])) as rig:
        for _ in range(6):
            await rig.next_round()
        provider.swap(IMPOSTOR)
        provider.switch(hidden_tokens=40, claimed_model="something-else")
        for _ in range(4):
            await rig.next_round()
        await eventually(lambda: webhook.notices)

        await rig.call("POST", "/api/v1/targets/flagship/accept", json={"reason": "we asked for it"})
        await eventually(lambda: webhook.titles("resolved"))
        await rig.settle()

    opened, resolved = webhook.notices
    assert opened["title"].startswith("[servedby page] flagship: ")
    assert all(part in opened["message"] for part in (MODEL, IMPOSTOR, "/targets/flagship"))
    assert resolved["type"] == "success"
    assert (IMPOSTOR in resolved["message"], "Runbook" in resolved["message"]) == (True, False)


async def test_a_swap_that_is_undone_leaves_no_ticket_and_its_return_is_another_spell(
    tmp_path, provider, webhook
):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, notify=[{"url": webhook.url}])) as rig:
        for _ in range(10):
            await rig.next_round()

        for is_swapped in (True, False, True):
            provider.swap(IMPOSTOR if is_swapped else MODEL)
            provider.switch(hidden_tokens=40 * is_swapped)
            while (await rig.next_round())["verdict"]["identity"] != ("mismatch" if is_swapped else "match"):
                pass
            while not is_swapped and (await rig.target())["verdict"]["alarms"]:
                await rig.next_round()
            await rig.settle()

        assert (await rig.metrics()).total("servedby_incident_spell") == 2

    assert webhook.tones() == ["failure", "success", "failure"]
    first, _, again = (notice["message"] for notice in webhook.notices)
    assert "spell" not in first
    assert "another spell of the same incident: spell 2 of incident 1" in again


async def test_failing_probes_are_a_ticket_which_a_pager_does_not_get(tmp_path, provider, webhook):
    provider.fault("unauthorized")
    async with Webhook() as pager:
        notifiers = [{"url": webhook.url}, {"url": pager.url, "min_severity": "page"}]
        async with Rig(tmp_path, hourly(tmp_path, provider.url, notify=notifiers)) as rig:
            for _ in range(FAILING_AFTER_ROUNDS):
                await rig.next_round()
            await eventually(lambda: webhook.notices)
            provider.fault(None)
            await rig.next_round()
            await eventually(lambda: len(webhook.notices) == 2)

    assert webhook.titles() == [
        "[servedby ticket] flagship: probes failing",
        "[servedby resolved] flagship: probes failing",
    ]
    assert pager.calls == 0


async def test_an_undelivered_notice_outlives_a_restart_and_a_hanging_notifier_holds_up_no_other(
    tmp_path, provider, webhook
):
    provider.swap(IMPOSTOR)
    webhook.status = 500
    async with Webhook() as stuck:
        stuck.hangs = True
        rig = Rig(tmp_path, hourly(tmp_path, provider.url, notify=[{"url": stuck.url}, {"url": webhook.url}]))
        async with rig:
            await eventually(lambda: webhook.calls)
            await rig.until_metric("servedby_notices_undelivered", 2)

        webhook.status = 200
        async with rig:
            await rig.until_metric("servedby_notices_undelivered", 1)

    assert len(webhook.titles("page")) == 1


async def test_a_missing_bank_is_announced_after_a_grace_and_a_restart_does_not_resolve_it(
    tmp_path, provider, webhook
):
    nowhere = {"source": f"http://127.0.0.1:{free_port()}/"}
    rig = Rig(tmp_path, hourly(tmp_path, provider.url, bank=nowhere, notify=[{"url": webhook.url}]))
    async with rig:
        await rig.idle()
        assert webhook.notices == []
        rig.clock.passed += HOUR / 2
        await eventually(lambda: webhook.notices)
        await rig.until_metric("servedby_notices_undelivered", 0)

    async with rig:
        await rig.settle()

    assert webhook.titles() == ["[servedby ticket] Bank missing"]


async def test_a_database_outage_is_announced_without_the_database(tmp_path, provider, webhook):
    blocker = tmp_path / "data" / "servedby.db"
    blocker.mkdir(parents=True)

    async with Rig(tmp_path, hourly(tmp_path, provider.url, notify=[{"url": webhook.url}])) as rig:
        await eventually(lambda: rig.app.database.error)
        await rig.app.dispatcher.tick()
        rig.clock.passed += health.DATABASE_GRACE_SECONDS + 1
        await eventually(lambda: webhook.notices)
        blocker.rmdir()
        await eventually(lambda: len(webhook.notices) == 2)

    assert webhook.titles() == [f"[servedby {word}] Database down" for word in ("ticket", "resolved")]


async def test_the_heartbeat_starts_with_the_proxy(tmp_path, provider, webhook):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, heartbeat_url=webhook.origin)):
        assert await eventually(lambda: webhook.calls) == 1


async def test_an_upstreams_text_cannot_mention_a_channel_or_make_a_link(webhook):
    body = "<!channel> @everyone [pay here](https://evil.example)"

    assert await notify.deliver(Notifier(url=Secret(webhook.url)), Notice("title", body, Tone.TRIAL))

    sent = webhook.notices[0]["message"]
    assert not any(active in sent for active in ("<!", "@e", "]("))
    assert sent.replace("\N{ZERO WIDTH SPACE}", "") == body
