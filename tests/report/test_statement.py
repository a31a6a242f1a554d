"""The statement and the upstreams side by side, held against the simulated provider's own log."""

import csv
import io
import json

import pytest

from servedby.dialects.base import Api
from servedby.evidence.verify import verify
from servedby.report.documents import Offer, Service, TimeSplit
from servedby.report.period import _best_first
from servedby.simulator.agent import Agent
from servedby.store import charges
from servedby.store.charges import Kind
from servedby.totals import Totals
from servedby.web.markup import moment, money
from tests.audit.apps import prose, send
from tests.evidence.test_export import download, report_of
from tests.incidents.provider_log import PRICE, LoggingProvider
from tests.report.test_report import database  # noqa: F401
from tests.support.rig import DAY, MovableClock, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL


@pytest.fixture
async def provider():
    async with LoggingProvider() as running:
        yield running


def at_noon():
    clock = MovableClock()
    clock.passed = -clock.now() % DAY - 9.5 * DAY
    return clock


async def cached_requests(rig, count, prefix=""):
    """The first writes a long prefix to the cache, and the others read it."""
    system = [{"type": "text", "text": prose(1500, 0), "cache_control": {"type": "ephemeral"}}]
    await rig.app.recorder.count()
    for number in range(count):
        messages = [{"role": "user", "content": prose(20, number)}]
        body = {"model": MODEL, "system": system, "messages": messages, "max_tokens": 500, "stream": True}
        await send(rig, f"{prefix}/v1/messages", body)
    await rig.settle()
    await rig.app.recorder.count()


async def test_each_days_line_is_the_providers_bill_at_that_days_price(tmp_path, provider, database):  # noqa: F811
    config = hourly(tmp_path, provider.url, target={"price": PRICE}, currency="EUR", **database)
    async with Rig(tmp_path, config, at_noon()) as rig:
        await rig.idle()
        await cached_requests(rig, 3)
        first_day = [*provider.log]
        metrics = await rig.metrics()

        doubled = {kind: 2 * price for kind, price in PRICE.items()}
        rig.write(config | {"targets": [config["targets"][0] | {"price": doubled}]})
        await rig.app.reload()
        rig.clock.passed += DAY
        await rig.settle()
        await cached_requests(rig, 2)
        found = await rig.get("/api/v1/report")
        rows = list(csv.DictReader(io.StringIO(await rig.get("/api/v1/statement.csv"))))

    (first, second), (total,) = found["statement"]["days"], found["statement"]["totals"]
    of_apps = [each for each in first_day if not each.is_probe]
    for ours, theirs in {
        "new_input": "new_input",
        "cached_input": "cache_read",
        "cache_write": "cache_write",
        "output": "output",
    }.items():
        assert first[ours]["tokens"] == sum(getattr(each.usage, theirs) for each in of_apps) > 0

    assert metrics.total("servedby_traffic_cost_total") == pytest.approx(sum(each.cost for each in of_apps))
    assert first["cost"] == pytest.approx(sum(each.cost for each in first_day))
    assert second["cost"] == pytest.approx(2 * sum(each.cost for each in provider.log[len(first_day) :]))
    assert (total["requests"], total["cost"]) == (5, pytest.approx(first["cost"] + second["cost"]))
    assert [(row["day"], row["currency"], float(row["cost"])) for row in rows] == [
        (each["day"], "EUR", pytest.approx(each["cost"])) for each in (first, second)
    ]


async def test_disputed_tokens_are_priced_apart_and_two_targets_do_not_double_them(tmp_path, provider):
    config = hourly(tmp_path, provider.url, target={"price": PRICE})
    config["targets"].append(config["targets"][0] | {"name": "again"})

    def dispute(connection):
        for target in rig.app.config.targets:
            charges.add(connection, target, rig.clock.now(), Kind.PADDING, Totals(output_tokens=100))
            lost = Totals(input_tokens=3000, cache_write_tokens=1000)
            charges.add(connection, target, rig.clock.now(), Kind.LOST_CACHE, lost)

    async with Rig(tmp_path, config, at_noon()) as rig:
        await rig.settle()
        await rig.app.database.write(dispute)
        assert "No incident, but part of the bill is disputed" in await rig.get("/report")
        provider.swap(IMPOSTOR)
        for _ in range(2):
            await cached_requests(rig, 2)
            rig.clock.passed += 5000
            await rig.settle()
        (line,) = (await rig.get("/api/v1/report"))["statement"]["days"]
        page = await rig.get("/report")

        for name in ("flagship", "again"):
            await rig.call("POST", f"/api/v1/targets/{name}/accept", json={"reason": "refunded"})
        rig.clock.passed += 600
        later = await rig.get("/api/v1/report?since=5m")

    # The statement has the whole day, even when the period begins after the day's incident.
    assert not any(each["incidents"] for each in later["targets"])
    assert later["statement"]["days"][0]["disputed"]["wrong_model_requests"]["most"] == 4

    disputed, truth = line["disputed"], provider.wrongly_served()
    assert disputed["padding"] == {"tokens": 100, "cost": 1.5}
    assert disputed["lost_cache"] == {"tokens": 3000, "cost": pytest.approx(2 * (3 - 0.3) + (3.75 - 0.3))}
    assert disputed["wrong_model_requests"] == {"least": 0, "most": 4}
    assert disputed["wrong_model_cost"]["most"] == pytest.approx(truth["cost"])
    assert "1.50 for 100 tokens" in page and "up to 4 requests" in page.lower()
    assert 'href="#disputed"' in page and 'id="disputed"' in page
    assert "Wrong time by hour" not in page  # One spell shows no pattern.


async def test_the_statement_rounds_no_count_and_gives_a_single_day_once(tmp_path, provider):
    provider.switch(applies_to="with_system_prompt", input_factor=999)
    async with Rig(tmp_path, hourly(tmp_path, provider.url), at_noon()) as rig:
        await rig.settle()
        await cached_requests(rig, 2)
        text, page = (await rig.command("report")).stdout, await rig.get("/report")

    read = sum(each.usage.cache_read for each in provider.log)
    assert read > 1e6 and f"{read:,}" in page
    assert [line.split()[:3] for line in text.splitlines() if f"{read:,}" in line] == [[MODEL, "at", "main"]]


async def test_an_upstream_with_several_models_has_a_total(tmp_path, provider):
    provider.swap(MODEL)  # So that it accepts any name.
    config = hourly(tmp_path, provider.url, target={"price": PRICE})
    config["targets"].append(config["targets"][0] | {"name": "second", "model": "small"})
    async with Rig(tmp_path, config, at_noon()) as rig:
        for name in (MODEL, "small", "small"):
            await rig.chat(model=name)
        await rig.settle()
        await rig.app.recorder.count()
        (total,) = (await rig.get("/api/v1/report"))["statement"]["upstreams"]
        assert not (await rig.get("/api/v1/report?target=second"))["statement"]["upstreams"]
        assert "All models at main" in (await rig.command("report")).stdout
        assert "All models" in await rig.get("/report")

    assert (total["requests"], total["cost"]) == (3, pytest.approx(sum(each.cost for each in provider.log)))


async def test_a_models_name_is_no_formula_in_the_csv(tmp_path, provider):
    names = ['=HYPERLINK("a";"b")', " @SUM(1)", "+1", "plain;=1"]
    provider.swap(MODEL)  # So that it accepts any name.
    async with Rig(tmp_path, hourly(tmp_path, provider.url), at_noon()) as rig:
        for name in names:
            await rig.chat(model=name)
        text = (await rig.command("report", "--csv")).stdout

    rows = {row["model"]: row for row in csv.DictReader(io.StringIO(text)) if row["model"] != MODEL}
    assert rows.keys() == {*(f"'{name}" for name in names[:3]), names[3]} and '"plain;=1"' in text
    assert {(row["requests"], row["cost"]) for row in rows.values()} == {("1", "")}


def test_a_host_that_breaks_calls_ranks_last_however_its_doubted_minutes_fell():
    def offer(name, verified, valid, price):
        service = Service(failed_share=0, valid_tool_call_share=valid, price_per_million=price)
        return Offer(name, name, TimeSplit(verified, 1 - verified, 0, 0), 0, 0, service)

    offers = [offer("broken", 0.996, 0.85, 0.7), offer("dear", 0.995, 1, 0.9), offer("good", 0.99, 1, 0.7)]
    assert [each.upstream for each in sorted(offers, key=_best_first)] == ["good", "dear", "broken"]


async def test_a_good_a_broken_and_an_overpriced_upstream_have_different_rows(tmp_path, provider):
    async with LoggingProvider() as broken, LoggingProvider() as dear:
        hosts = {"good": provider, "broken": broken, "dear": dear}
        config = hourly(tmp_path, provider.url, currency="USD")
        config["upstreams"] = {
            name: {"url": host.url, "api_key_env": "PROBE_KEY", "prefix": f"/{name}"}
            for name, host in hosts.items()
        }
        config["targets"] = [
            {"name": name, "upstream": name, "model": MODEL, "price": PRICE} for name in hosts
        ]
        dear.switch(cache_life=0)

        async with Rig(tmp_path, config, at_noon()) as rig:
            await rig.settle()
            broken.switch(fault="overloaded", fault_times=1, fault_hits_traffic=True)
            for name in hosts:
                await cached_requests(rig, 4, f"/{name}")
            broken.switch(flaws={"cut_arguments": 1})
            for name in ("good", "broken"):
                await Agent(Api.MESSAGES, MODEL, system_tokens=50).run(f"{rig.url}/{name}/v1", 1)
            rig.clock.passed += 600  # Or the first seconds of doubt, which vary, would decide the order.
            await rig.settle()
            found = await rig.get("/api/v1/report")
            shown = [(await rig.command("report")).stdout, await rig.get("/report")]

    served = {each["upstream"]: each["service"] for each in found["models"][0]["offers"]}
    assert {name: each["failed_share"] for name, each in served.items()} == {
        "good": 0,
        "broken": 0.2,
        "dear": 0,
    }
    assert list(served) == ["good", "dear", "broken"]
    assert [served[name]["valid_tool_call_share"] for name in hosts] == [1, 0, None]
    assert served["good"]["first_token_seconds"] > 0 and served["good"]["output_tokens_per_second"] > 0
    for name, host in hosts.items():
        billed = [each for each in host.log if not each.is_probe]
        read, written = (sum(getattr(each.usage, kind) for each in billed) for kind in ("input", "output"))
        price = 1e6 * sum(each.cost for each in billed) / (read + written)

        assert served[name]["cache_share"] == pytest.approx(
            sum(each.usage.cache_read for each in billed) / read
        )
        assert served[name]["price_per_million"] == pytest.approx(price)
        assert all(f"{price:,.2f} USD" in text for text in shown)


async def test_an_agents_lost_cache_is_disputed_and_its_evidence_has_ids_and_no_text(tmp_path, provider):
    provider.switch(bills_reads_as_writes=True)
    agent = Agent(Api.MESSAGES, MODEL)
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"price": PRICE}), at_noon()) as rig:
        await rig.settle()
        sent = await agent.run(f"{rig.url}/v1", 30)
        await rig.settle()
        (line,) = (await rig.get("/api/v1/report"))["statement"]["days"]
        members = await download(rig)
        rig.clock.passed += 120
        await rig.call("POST", "/api/v1/targets/flagship/accept", json={"reason": "refunded"})
        ended = report_of(await download(rig)).partition("Alarms that ended")[2].partition("</section>")[0]
        accepted_at = (await rig.get("/api/v1/targets/flagship/events"))["items"][0]["event"]["at"]

    # Each request should have read from the cache all that the one before it had sent.
    billed = [each.usage for each in provider.log if not each.is_probe]
    overcharge = (
        sum(each.cache_write for each in billed[:-1]) * (PRICE["cache_write"] - PRICE["cached_input"]) / 1e6
    )
    assert 0.7 * overcharge < line["disputed"]["lost_cache"]["cost"] <= overcharge * 1.001
    lost = line["disputed"]["lost_cache"]
    assert f"{money(lost['cost'])} for {lost['tokens']:,} tokens" in report_of(members)

    (listed,) = (data for name, data in members.items() if name.startswith("requests/"))
    rows = list(csv.DictReader(io.StringIO(listed.decode())))
    assert [int(row["cache_write_tokens"]) for row in rows] == [each.cache_write for each in billed]
    assert all(row["request_id"].startswith("req_") for row in rows)
    assert any(f">{row['request_id']}<" in report_of(members).partition("Cache misses")[2] for row in rows)

    assert any(f">{row['request_id']}<" in ended for row in rows)
    assert moment(accepted_at, "%H:%M:%S") in ended.partition("<small>From")[2].partition(" to ")[2]

    prompt = json.loads(sent[0].request)["system"][0]["text"][:40].encode()
    assert not any(prompt in data for data in members.values())
    assert verify(members.save(tmp_path / "bill.zip")).replay.last.verdict.alert("cache_misses")
