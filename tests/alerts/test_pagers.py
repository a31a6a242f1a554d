"""A pager keeps an alert open until it is resolved by its key. All of them are mocks on loopback."""

import socket

import pytest
import requests
from aiohttp import web
from apprise.plugins import jira, opsgenie, pagerduty

from servedby.alerts.notify import Notice, Tone, deliver
from servedby.cli.notify import TRIAL
from servedby.config.schema import Notifier
from servedby.secret import Secret
from tests.alerts.replica import Replica, page, ticket

PAGERS = ["pagerduty://routing-key@api-key", "opsgenie://api-key/?region=eu", "jira://api-key"]


@pytest.fixture(autouse=True)
async def still_open(aiohttp_server, monkeypatch):
    """The open alerts of either service, by key."""
    alerts = {}

    async def event(request):
        sent = await request.json()
        if sent["event_action"] == "resolve":
            del alerts[sent["dedup_key"]]
        else:
            alerts[sent["dedup_key"]] = sent["payload"]["summary"]
        return web.json_response({"status": "success"}, status=202)

    async def create(request):
        sent = await request.json()
        alerts[sent["alias"]] = f"{sent['priority']} {sent['message']}"
        return web.json_response({"requestId": "not-the-alerts-id"}, status=202)

    async def close(request):
        assert request.query["identifierType"] == "alias"
        assert request.headers["Authorization"] == "GenieKey api-key"
        del alerts[request.match_info["alias"]]
        return web.json_response({"requestId": "another"}, status=202)

    application = web.Application()
    application.add_routes(
        [web.post("/enqueue", event), web.post("/alerts", create), web.post("/alerts/{alias}/close", close)]
    )
    server = await aiohttp_server(application)

    for urls, path in (
        (pagerduty.PAGERDUTY_API_LOOKUP, "/enqueue"),
        (opsgenie.OPSGENIE_API_LOOKUP, "/alerts"),
        (jira.JIRA_API_LOOKUP, "/alerts"),
    ):
        for region in urls:
            monkeypatch.setitem(urls, region, str(server.make_url(path)))

    # Should apprise come to keep its URLs elsewhere, nothing leaves this machine: no proxy, and no name.
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    return alerts


@pytest.mark.parametrize("url", PAGERS)
async def test_each_page_is_resolved_by_itself_even_after_a_restart(tmp_path, still_open, url):
    async with Replica(tmp_path, url) as first:
        await first.raises(page("drift"))
        await first.raises(page("drift"), name="spare")
    assert len(still_open) == 2

    async with Replica(tmp_path, url, clock=first.clock) as second:
        await second.tick(60)
        await second.raises()
        assert second.health.undelivered_notices == 0

    [left] = still_open.values()
    assert "spare" in left


@pytest.mark.parametrize("url", PAGERS)
async def test_a_ticket_that_grew_into_a_page_is_closed_with_it(tmp_path, still_open, url):
    async with Replica(tmp_path, url) as replica:
        await replica.raises(ticket("drift"))
        await replica.raises(page("drift"))
        assert len(still_open) == 2
        await replica.raises()

    assert still_open == {}


@pytest.mark.parametrize("service", ["opsgenie", "jira"])
@pytest.mark.parametrize(
    ("tone", "query", "priority"),
    [(Tone.PAGE, "", "P1"), (Tone.TICKET, "", "P3"), (Tone.PAGE, "?priority=2", "P2")],
)
async def test_a_page_has_the_top_priority_unless_the_url_sets_one(
    still_open, service, tone, query, priority
):
    assert await deliver(Notifier(url=Secret(f"{service}://api-key/{query}")), Notice("title", "body", tone))

    assert [alert.split()[0] for alert in still_open.values()] == [priority]


@pytest.mark.parametrize("url", PAGERS)
async def test_a_trial_really_arrives(tmp_path, still_open, url):
    async with Replica(tmp_path, url) as replica:
        assert await deliver(replica.statuses.config.notify[0], TRIAL)

    assert len(still_open) == 1


@pytest.mark.parametrize(
    ("url", "key", "field", "resolves"),
    [
        ("firehydrant://token", "idempotency_key", "status", "CLOSED"),
        ("goalert://127.0.0.1/ab12cd34-ab12-4c5d-8e9f-0123456789ab", "dedup", "action", "close"),
        ("ilert://key", "alertKey", "eventType", "RESOLVE"),
        ("incidentio://01GW2G3V0S59R238FAHPDS1R66/token", "deduplication_key", "status", "resolved"),
        ("opsimate://key@127.0.0.1", "id", "status", "resolved"),
        ("pagertree://int_abcdefghijk", "id", "event_type", "resolve"),
        ("signl4://secret", "X-S4-ExternalID", "X-S4-Status", "resolved"),
        ("splunk://routing@key", "entity_id", "message_type", "RECOVERY"),
        ("squadcast://key", "event_id", "status", "resolve"),
    ],
)
async def test_other_pagers_open_and_resolve_by_the_notices_key(
    webhook, monkeypatch, url, key, field, resolves
):
    post = requests.post
    monkeypatch.setattr(requests, "post", lambda _url, **options: post(webhook.origin, **options))

    notice = Notice("[servedby page] flagship: drift", "It changed.", Tone.PAGE, key="servedby-1")
    for each in (notice, notice.resolved()):
        assert await deliver(Notifier(url=Secret(url)), each)

    sent = [(each[key], each.get(field) == resolves) for each in webhook.notices]
    assert sent == [(notice.key, False), (notice.key, True)]
