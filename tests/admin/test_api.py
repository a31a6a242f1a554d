import json
from urllib.parse import quote

import pytest

from servedby.dialects.base import Api
from servedby.simulator.agent import Agent
from tests.support.rig import Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, Metrics

FLAGSHIP = "/api/v1/targets/flagship"


@pytest.fixture
async def rig(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as running:
        await running.idle()
        yield running


async def test_history_comes_in_pages_that_neither_skip_nor_repeat(rig):
    for _ in range(3):
        total = (await rig.next_round())["counters"]["rounds"]

    positions, query = [], ""
    while query is not None:
        page = await rig.get(f"{FLAGSHIP}/rounds?limit=2{query}")
        positions += [each["position"] for each in page["items"]]
        query = None if page["next"] is None else f"&cursor={page['next']}"

    assert positions == list(reversed(range(total)))
    assert len(await rig.get(f"{FLAGSHIP}/timeline?since=1d")) == total
    assert sum((await rig.get(f"{FLAGSHIP}/fingerprint"))["observed"]) == pytest.approx(1)


async def test_bad_requests_get_a_json_error_that_names_the_cause(rig):
    for method, path, body, status, cause in [
        ("GET", "/api/v1/targets/flagshp", None, 404, "did you mean 'flagship'?"),
        ("GET", f"{FLAGSHIP}/events?limit=0", None, 400, "limit: "),
        ("GET", f"{FLAGSHIP}/events?cursor={'9' * 30}", None, 400, "cursor: "),
        ("GET", f"{FLAGSHIP}/timeline?since=soon", None, 400, "since: "),
        ("GET", f"{FLAGSHIP}/gate?max_age=5", None, 400, "max_age: "),
        ("POST", f"{FLAGSHIP}/accept", '{"reason": " "}', 400, "reason"),
        ("POST", f"{FLAGSHIP}/accept", "[" * 50_000, 400, "the request body"),
        ("POST", f"{FLAGSHIP}/accept", " " * 100_000, 413, "size"),
        ("POST", f"{FLAGSHIP}/suspension", '{"duration": "for ever"}', 400, "duration: "),
    ]:
        got, reply = await rig.call(method, path, data=body)
        assert (got, cause in reply["error"]) == (status, True), reply


async def test_a_name_may_hold_slashes_and_quotes(tmp_path, provider):
    name = 'main/vendor/"{m}" 100%/events'
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"name": name})) as rig:
        assert (await rig.idle(quote(name, safe="")))["name"] == name
        assert (await rig.metrics()).total("servedby_attributed_model_info", target=name) == 1


async def test_a_bad_reload_keeps_the_old_configuration_and_shows_in_a_metric(rig):
    good = rig.config
    for change, cause in (({"retentoin": "1d"}, "retention"), ({"listen": "127.0.0.1:1"}, "needs a restart")):
        rig.write(good | change)
        status, reply = await rig.call("POST", "/api/v1/reload")
        assert (status, cause in reply["error"], (await rig.chat())[0]) == (400, True, 200)
        assert (await rig.metrics()).total("servedby_config_last_reload_successful") == 0

    rig.write(good | {"targets": []})
    assert (await rig.call("POST", "/api/v1/reload"))[0] == 200
    metrics = await rig.metrics()
    assert metrics.total("servedby_config_last_reload_successful") == 1
    assert metrics.series("servedby_identity_state") == []


async def test_metrics_follow_a_swap_and_drop_the_series_that_no_longer_hold(rig, provider):
    provider.swap(IMPOSTOR)
    await rig.next_round()
    metrics = await rig.metrics()

    assert [each.labels["model"] for each in metrics.series("servedby_attributed_model_info")] == [IMPOSTOR]
    assert len(metrics.series("servedby_attribution_probability")) == 5
    assert metrics.total("servedby_family_probability", family="sim-basalt") > 0.9
    assert (
        metrics.total("servedby_identity_state")
        == metrics.total("servedby_identity_state", state="mismatch")
        == 1
    )
    assert metrics.series("servedby_alarm", severity="page", **{"from": MODEL, "to": IMPOSTOR})
    assert metrics.series("servedby_probes_total", outcome="timeout")[0].value == 0


async def test_an_agents_cache_writes_cost_and_tool_calls_are_exported(tmp_path, provider):
    claude, price = "claude-opus-4-8", {"input": 5, "output": 25, "cached_input": 0.5, "cache_write": 6.25}
    target = {"model": claude, "api": "messages", "price": price}
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target=target)) as rig:
        exchanges = await Agent(Api.MESSAGES, claude, seed=1, stream=False).run(f"{rig.url}/v1", 8)
        await rig.until_metric("servedby_exchanges_measured_total", 8)
        metrics = await rig.metrics()

    replies, labels = [json.loads(each.reply) for each in exchanges], {"upstream": "main", "model": claude}
    new, output, read, written = (
        sum(reply["usage"][f"{kind}_tokens"] for reply in replies)
        for kind in ("input", "output", "cache_read_input", "cache_creation_input")
    )
    cost = (5 * new + 25 * output + 0.5 * read + 6.25 * written) / 1e6
    calls = metrics.series("servedby_tool_calls_total", **labels)

    assert metrics.total("servedby_tokens_total", kind="cache_write", **labels) == written > 0
    assert metrics.total("servedby_traffic_cost_total", **labels) == pytest.approx(cost)
    assert sum(each.value for each in calls) == str(replies).count("'type': 'tool_use'") > 0
    assert {each.labels["outcome"] for each in calls} == {"valid"}


async def test_the_status_lists_unaudited_models_and_other_keys(rig):
    await rig.chat(model="sim-dune-max")
    status = await rig.get("/api/v1/status")

    assert "model: sim-dune-max" in status["unaudited"][0]["configuration"]
    assert status["upstreams_with_other_keys"] == ["main"]


async def test_a_target_that_has_never_answered_shows_its_expected_model(tmp_path, provider):
    provider.fault("unauthorized")
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.until(lambda target: target["last_failure"])
        [info] = Metrics(await rig.get("/metrics")).series("servedby_target_info")

    assert info.labels["expected"] == MODEL
