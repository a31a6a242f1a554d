"""Simulator, proxy, Prometheus, Alertmanager and a webhook, with the shipped rules and routing."""

import aiohttp

from tests.support.prometheus import Alertmanager, Prometheus, shipped
from tests.support.serving import IMPOSTOR, MODEL, Served, settings
from tests.support.waiting import eventually, free_port
from tests.support.webhook import Webhook


async def test_a_swap_is_one_page_that_outlasts_a_restart_and_ends_when_accepted(tmp_path, provider):
    pods = {name: f"127.0.0.1:{free_port()}" for name in ("old", "new")}
    old, new = (
        Served(tmp_path, settings(tmp_path, provider.url, admin={"listen": address}), name=name)
        for name, address in pods.items()
    )

    async with (
        Webhook() as webhook,
        Alertmanager(tmp_path / "alertmanager", webhook) as alertmanager,
        Prometheus(
            tmp_path / "prometheus", pods, rules=shipped("rules.yml"), alertmanager=alertmanager
        ) as prometheus,
    ):

        async def nothing_fires():
            return not await alertmanager.alerts()

        async with old:
            await old.until_verdict(attribution=MODEL, identity="match", drift="stable")
            await prometheus.until("servedby_target_info")
            assert not webhook.notices

            provider.switch(pool={IMPOSTOR: 1}, hidden_tokens=40)
            await prometheus.until('count(servedby_alarm{severity="page"}) == 3')
            await prometheus.until('servedby_alert{kind="input_tokens"} == 0')

            [alert] = (await eventually(lambda: webhook.notices))[0]["alerts"]
            assert alert["labels"] == {
                "alertname": "ServedbyModelChanged",
                "job": "servedby",
                "severity": "page",
                "target": "flagship",
            }
            words = alert["annotations"]
            assert "False pages allowed a year" in words["description"]
            assert words["status_url"] == f"{old.admin}/targets/flagship"

            async with aiohttp.request("GET", words["runbook_url"]) as runbook:
                assert 'id="servedbymodelchanged"' in await runbook.text()

        await prometheus.until("max(max_over_time(up[4s])) == 0")

        async with new:
            await prometheus.until('count_over_time(servedby_alarm{instance="new"}[1m]) >= 3')
            assert len(webhook.notices) == 1

            [standing] = [
                alert["annotations"]["description"]
                for alert in (await prometheus.call("GET", "/api/v1/alerts"))["data"]["alerts"]
                if alert["labels"]["alertname"] == "ServedbyModelChanged"
            ]
            assert f"attribution changed: {MODEL} → {IMPOSTOR} (" in standing

            status, _ = await new.call("POST", "/api/v1/targets/flagship/accept", json={"reason": "agreed"})
            assert status == 200
            await eventually(nothing_fires)
            await eventually(lambda: len(webhook.notices) > 1)

    told = [(notice["receiver"], notice["status"], len(notice["alerts"])) for notice in webhook.notices]
    assert told == [("pages", "firing", 1), ("pages", "resolved", 1)]
