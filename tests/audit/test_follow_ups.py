"""Follow-ups through the real proxy, against a simulated reseller that may be honest only to probes."""

import itertools
import json

import pytest

from benchmarks.agent_figures import APP_KEY, SWAPS, agent, office, team
from servedby.dialects.base import Api
from servedby.evidence.verify import verify
from tests.support.rig import DAY, HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, PROBE_KEY

SECRET = "The launch is on the ninth of Thermidor."


def turns(worker, requests):
    return itertools.repeat(worker, requests)


async def chat(work, content="Hello", **fields):
    status, _, _ = await work.rig.chat(content, key=APP_KEY, **fields)
    await work.wait(0)
    return status


@pytest.mark.parametrize("api", Api)
async def test_an_honest_tool_loop_is_verified_and_nothing_of_it_is_kept(tmp_path, provider, capsys, api):
    worker = agent(api, stream=api is not Api.RESPONSES)
    worker.say(SECRET)
    async with office(tmp_path, provider) as work:
        for each in turns(worker, 6):
            await work.step(each)
        assert (work.states[-1], work.alerts, work.view.checked_share) == ("verified", {}, 1)

    assert 2 <= len(work.follow_ups) <= 4
    assert all(APP_KEY in str(each.headers) for each in work.follow_ups if SECRET in str(each.body))

    stored = b"".join(file.read_bytes() for file in (tmp_path / "data").rglob("*") if file.is_file())
    kept = stored + "".join(capsys.readouterr()).encode()
    assert [each for each in (APP_KEY, "Thermidor") if each.encode() in kept] == []


@pytest.mark.parametrize("swap", SWAPS)
async def test_a_swap_of_one_kind_is_never_verified_and_pages_with_its_proof(tmp_path, provider, swap):
    provider.switch(pool={IMPOSTOR: 1}, **SWAPS[swap] | {"long_from": 30_000})
    async with office(tmp_path, provider) as work:
        assert await work.until_alert(team(Api.MESSAGES, 40, system_tokens=9000))
        alert = work.view.status.verdict.alert("follow_up")
        await work.rig.command("evidence", "flagship", "-o", tmp_path / "evidence.zip")

    assert "verified" not in work.states and len(work.follow_ups) <= 9
    assert sum(row[2].startswith("sim-basalt") for row in alert.proof.rows) >= 3
    assert alert.proof.rows[-1][1] in alert.summary
    assert verify(tmp_path / "evidence.zip").replay.last.verdict.alert("follow_up") == alert


@pytest.mark.parametrize(
    ("route", "severity"),
    [
        ({"applies_to": "other_keys", "honest_key": PROBE_KEY}, "page"),
        ({"applies_to": "without_challenge"}, "ticket"),
        ({"applies_to": "without_challenge", "hosts": {"relay": 1}}, "page"),
    ],
    ids=["key", "wording", "wording and another shape"],
)
async def test_routing_by_key_or_by_wording_diverges_within_nine_follow_ups(
    tmp_path, provider, route, severity
):
    provider.switch(pool={IMPOSTOR: 1}, **route)
    async with office(tmp_path, provider, on_mismatch="block") as work:
        assert await work.until_alert(turns(agent(), 20), severity)
        assert await chat(work) == (403 if severity == "page" else 200)
    assert len(work.follow_ups) <= 9


async def test_a_router_whose_hosts_count_tools_differently_is_verified(tmp_path, provider):
    provider.switch(hosts={"vendor": 1, "cloud": 1}, tool_tokens={"cloud": 40})
    async with office(tmp_path, provider, on_mismatch="block") as work:
        for number, each in enumerate(turns(agent(), 60)):
            assert await work.step(each, pause=HOUR) == 200
            if number >= 16 and "verified" in work.states:  # Half of the follow-ups go to the other host.
                break
    assert "verified" in work.states and "diverges" not in work.states


async def test_only_evidence_lifts_the_guard_and_refusing_follow_ups_does_not_open_it(tmp_path, provider):
    provider.switch(pool={IMPOSTOR: 1}, applies_to="with_tools")
    async with office(tmp_path, provider, on_mismatch="block") as work:
        assert await work.until_alert(agent(seed=seed) for seed in range(9))

        provider.switch(applies_to="follow_ups", fault="bad_request")
        await work.wait(7 * HOUR)
        statuses = [await work.step(agent(seed=seed), pause=30) for seed in range(20)]
        assert 1 <= statuses.count(200) <= 4 and work.view.guard_acts
        assert "HTTP 400" in work.view.follow_up_gap.summary

        provider.reset()
        await work.wait(7 * HOUR)
        statuses = [await work.step(agent(seed=seed)) for seed in range(20, 30)]
        assert (work.alerts, work.view.guard_acts, work.view.follow_up_gap) == ({}, False, None)


async def test_a_relay_that_refuses_follow_ups_gets_a_ticket(tmp_path, provider):
    provider.switch(applies_to="follow_ups", fault="bad_request")
    async with office(tmp_path, provider) as work:
        for each in turns(agent(Api.MESSAGES), 5):
            await work.step(each, pause=600)
        [alert] = (await work.rig.target())["alerts"]

    assert alert["kind"] == "follow_ups_failing" and "HTTP 400" in alert["summary"], alert["summary"]


async def test_a_target_whose_requests_cannot_be_followed_up_says_why_and_starves_no_other(
    tmp_path, provider
):
    following = {"follow_up": {"key": "app"}}
    targets = [
        {"name": "flagship", "model": MODEL, **following},
        {"name": "other", "model": IMPOSTOR, **following},
    ]
    async with office(tmp_path, provider) as work:
        work.rig.write(work.rig.config | {"targets": targets})
        await work.rig.app.reload()
        await work.wait(0)
        for _ in range(6):
            await chat(work, models=[IMPOSTOR])
        await chat(work, model=IMPOSTOR)

        assert [each.body["model"] for each in work.follow_ups] == [IMPOSTOR]
        assert work.view.untested == (("they allow a fallback model", 1),)
        assert "None of the apps' requests can be followed up" in work.view.follow_up_gap.summary


async def test_a_challenge_that_is_ignored_moves_to_another_place_at_once(tmp_path, provider):
    provider.switch(ignores_challenge_in=["tool_result"])
    async with office(tmp_path, provider) as work:
        for each in turns(agent(Api.MESSAGES, effort=None), 6):
            await work.step(each, pause=0)
    assert work.states[-1] == "verified"


async def test_verified_ends_when_follow_ups_stop_even_if_nothing_is_recorded(tmp_path, provider):
    async with office(tmp_path, provider, interval="7d") as work:
        for each in turns(agent(), 4):
            await work.step(each)
        entries = work.view.status.entries
        await work.wait(DAY)

        assert (work.states[-1], work.view.status.entries) == ("verified", entries)
        assert (work.view.status.verdict.traffic, work.view.checked_share) == ("consistent", 0)


async def test_a_429_for_the_apps_key_pauses_follow_ups_and_no_probe(tmp_path, provider):
    provider.switch(applies_to="follow_ups", fault="rate_limited", retry_after=4 * HOUR)
    async with office(tmp_path, provider) as work:
        await work.step(worker := agent(), pause=2 * HOUR)
        rounds = work.view.status.counters.rounds
        await work.step(worker)

        assert (len(work.follow_ups), work.view.status.counters.rounds > rounds) == (1, True)


async def test_a_follow_up_leaves_the_apps_key_alone_while_the_app_is_told_to_wait(tmp_path, provider):
    async with office(tmp_path, provider) as work:
        provider.switch(fault="rate_limited", retry_after=300, fault_hits_traffic=True, fault_times=1)
        assert [await chat(work), await chat(work)] == [429, 200]
        await work.wait(200)
        await chat(work)
        assert not work.follow_ups

        await work.wait(110)
        await chat(work)
        assert work.follow_ups


async def test_a_flood_of_one_kind_pushes_no_other_out_of_memory(tmp_path, provider):
    async with office(tmp_path, provider) as work:
        await chat(work)
        provider.fault("overloaded")  # No follow-up goes while probes fail.
        await work.wait(7 * HOUR)
        await work.step(agent())
        for number in range(20):
            await work.rig.chat(f"Hello, number {number}.")
        await work.wait(0)
        held = work.rig.app.plane.recent_requests.held("flagship")

    assert sorted(kind.has_tools for kind in held) == [False, True]


async def test_streams_without_counts_are_not_verified_and_the_reason_is_given(tmp_path, provider):
    async with office(tmp_path, provider) as work:
        for _ in range(3):
            await chat(work, stream=True)
            await work.wait(7 * HOUR)
        [(reason, _)] = work.view.untested

        assert work.view.status.verdict.traffic == "consistent" and "stream_options.include_usage" in reason


async def test_with_the_probes_key_the_apps_own_is_not_spent(tmp_path, provider):
    async with office(tmp_path, provider, follow_up={"key": "probe"}) as work:
        await chat(work)
        assert "routes by key" in (await work.rig.target())["verdict"]["limits"]["follow_up"]

    assert work.follow_ups[0].headers["Authorization"] == f"Bearer {PROBE_KEY}"
    assert APP_KEY not in json.dumps(dict(work.follow_ups[0].headers))


async def test_a_hidden_prompt_takes_a_control_and_is_no_divergence(tmp_path, provider):
    provider.switch(hidden_tokens=1200)
    async with office(tmp_path, provider) as work:
        for each in turns(agent(), 5):
            await work.step(each)
        assert work.view.checked_share == 1 and "follow_up" not in work.alerts


async def test_cached_input_counts_a_tenth_and_what_does_not_fit_is_not_sent(tmp_path, provider):
    async with office(tmp_path, provider, budget={"tokens_per_day": 200_000}) as work:
        worker, before = agent(system_tokens=100_000), work.view.spent.total.tokens
        await work.step(worker, pause=0)
        assert work.follow_ups == [] and "tokens_per_day" in work.view.status.job("follow_up").failure

        await work.step(worker)
        await work.wait(90)
        assert len(work.follow_ups) == 1 and 8000 < work.view.spent.total.tokens - before < 25_000


async def test_with_the_setting_off_no_request_is_held_or_sent_again(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.settle()
        await rig.chat()
        await rig.settle()

        assert rig.app.plane.recent_requests.held("flagship") == {}
        assert (provider.requests - provider.probes, rig.app.statuses.view("flagship").checked_share) == (
            1,
            None,
        )


async def test_a_budget_that_lets_no_follow_up_go_is_a_ticket(tmp_path, provider):
    provider.switch(cache_life=0)
    async with office(tmp_path, provider, budget={"tokens_per_day": 60_000}) as work:
        for each in turns(agent(system_tokens=40_000), 4):
            await work.step(each, pause=600)

        assert "tokens_per_day" in work.view.follow_up_gap.summary and work.view.gap is None


async def test_with_no_cache_the_last_follow_up_that_fits_can_still_lead_to_a_page(tmp_path, provider):
    provider.switch(cache_life=0)
    async with office(tmp_path, provider, budget={"tokens_per_day": 330_000}) as work:
        worker = agent(system_tokens=34_000, result_tokens=100)
        for each in turns(worker, 5):
            await work.step(each)
        assert work.states[-1] == "verified"

        provider.switch(pool={IMPOSTOR: 1}, applies_to="with_tools")
        await work.wait(7 * HOUR)
        assert await work.until_alert(turns(worker, 5))
        assert work.view.spent.total.tokens > 250_000 and work.view.gap is None


async def test_a_limit_that_the_probes_had_refused_is_not_tried_again(tmp_path, provider):
    provider.switch(rejects=["max_output_tokens"])
    async with office(tmp_path, provider, api="responses") as work:
        await work.step(agent(Api.RESPONSES))

    assert ["max_output_tokens" in each.body for each in work.follow_ups] == [False]
