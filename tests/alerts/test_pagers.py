"""PagerDuty and Opsgenie keep an alert open until it is resolved by its key. Both are mocks on loopback."""

import socket

import pytest
from aiohttp import web
from apprise.plugins import opsgenie, pagerduty

from servedby.alerts.notify import deliver
from servedby.cli.notify import TRIAL
from tests.alerts.replica import Replica, page, ticket

PAGERS = ["pagerduty://routing-key@api-key", "opsgenie://api-key/?region=eu"]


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
        alerts[sent["alias"]] = sent["message"]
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


@pytest.mark.parametrize("url", PAGERS)
async def test_a_trial_really_arrives(tmp_path, still_open, url):
    async with Replica(tmp_path, url) as replica:
        assert await deliver(replica.board.config.notify[0], TRIAL)

    assert len(still_open) == 1
