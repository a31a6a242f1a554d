"""Timelines of the audit plane: the real app and database, a simulated provider, and a clock that we move."""

import json
from collections import Counter

import pytest

from servedby.simulator.provider import Provider
from tests.support.rig import DAY, HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, PROBE_KEY
from tests.support.waiting import eventually, free_port


def used(target, unit):
    return next(each["used"] for each in target["budget"] if each["unit"] == unit)


def prompts(provider):
    return [each.body["messages"][0]["content"] for each in provider.received]


async def test_an_attribution_and_a_swap_are_each_confirmed_at_once_not_an_interval_later(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        first = await rig.idle()
        provider.swap(IMPOSTOR)
        swapped = await rig.next_round()
        rounds = (await rig.get("/api/v1/targets/flagship/rounds"))["items"]

    assert (first["verdict"]["attribution"], first["verdict"]["drift"]) == (MODEL, "stable")
    assert (swapped["verdict"]["attribution"], swapped["verdict"]["attribution_changes"]) == (IMPOSTOR, 1)
    later = [each["cause"] for each in reversed(rounds) if each["position"] >= first["journal_length"]]
    assert [(each["trigger"], len(each["probes"])) for each in later[:2]] == [
        ("schedule", 1),
        ("confirmation", 2),
    ]


async def test_a_quiet_target_sends_one_probe_an_interval(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.idle()
        learned, started = provider.probes, rig.clock.now()
        for _ in range(6):
            await rig.next_round()

    assert provider.probes - learned == 6
    assert rig.clock.now() - started > 5 * HOUR


async def test_a_restart_keeps_the_verdict_the_counters_and_the_budget_and_sends_no_round(tmp_path, provider):
    rig = Rig(tmp_path, hourly(tmp_path, provider.url))
    async with rig:
        await rig.idle()
        provider.swap(IMPOSTOR)
        before, probes = await rig.next_round(), provider.probes

    async with rig:
        await eventually(lambda: rig.app.keeper.bank)
        await rig.settle()
        after = await rig.target()

    assert provider.probes == probes == used(after, "probes")
    assert [after[key] for key in ("verdict", "counters")] == [before[key] for key in ("verdict", "counters")]


async def test_probing_stops_at_the_cap_whatever_the_wall_clock_says_and_resumes_after_a_day(
    tmp_path, provider
):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"budget": {"probes_per_day": 7}})) as rig:
        spent = await rig.next_round()
        assert (provider.probes, spent["problem"]) == (7, "budget_spent")
        assert (await rig.call("POST", "/api/v1/targets/flagship/probe"))[0] == 409

        for jump in (400 * DAY, -400 * DAY, 0):
            rig.clock.jumped = jump
            await rig.settle()
        assert provider.probes == 7

        rig.clock.passed += DAY
        rounds = spent["counters"]["rounds"]
        await rig.until(lambda target: target["problem"] is None and target["counters"]["rounds"] > rounds)


async def test_a_budget_of_one_probe_a_day_buys_one_each_day(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"budget": {"probes_per_day": 1}})) as rig:
        await rig.until(lambda target: target["counters"]["rounds"] == 1)
        await rig.settle()
        assert provider.probes == 1

        rig.clock.passed += DAY + HOUR
        await rig.until(lambda target: target["counters"]["rounds"] == 2)
        await rig.settle()
        assert provider.probes == 2


async def test_a_probe_is_charged_before_it_is_sent_and_shutdown_leaves_no_late_result(tmp_path, provider):
    provider.fault("silence")
    rig = Rig(tmp_path, hourly(tmp_path, provider.url))
    async with rig:
        await eventually(lambda: provider.in_flight == 1)
        assert used(await rig.target(), "probes") == 1
    await eventually(lambda: provider.in_flight == 0)

    provider.fault(None)
    async with rig:
        target = await rig.idle()

    assert used(target, "probes") == provider.probes == 1 + sum(target["counters"]["probes"].values())


async def test_reported_usage_replaces_the_estimate_and_is_priced(tmp_path, provider):
    config = hourly(tmp_path, provider.url, target={"price": {"input": 2, "output": 10}})
    async with Rig(tmp_path, config) as rig:
        target = await rig.idle()
        rounds = (await rig.get("/api/v1/targets/flagship/rounds?limit=50"))["items"]

    usage = [probe["usage"] for each in rounds for probe in each["cause"]["probes"]]
    read, written = (sum(each[kind] for each in usage) for kind in ("input_tokens", "output_tokens"))
    assert used(target, "tokens") == read + written
    assert used(target, "cost") == pytest.approx((2 * read + 10 * written) / 1e6)


async def test_a_probe_with_no_usage_is_charged_an_estimate_and_a_retry_is_charged_too(tmp_path, provider):
    provider.switch(reports_usage=False)
    provider.fault("reset", times=1)
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        target = await rig.idle()

    assert used(target, "probes") == provider.probes == sum(target["counters"]["probes"].values()) + 1
    assert used(target, "tokens") > 1000 * provider.probes


async def test_retry_after_holds_back_the_next_round(tmp_path, provider):
    provider.switch(fault="rate_limited", retry_after=2 * HOUR)
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        target = await rig.idle()

    assert target["next_round_at"] - rig.clock.now() == pytest.approx(2 * HOUR, abs=60)
    assert target["verdict"]["attribution"] is None


async def test_a_new_name_in_forwarded_replies_starts_a_round_and_a_flapping_one_does_not(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        before = (await rig.idle())["counters"]["rounds"]
        for name in ["fp_a", "fp_b"] * 10:
            provider.switch(system_fingerprint=name)
            await rig.chat()

        await rig.until(lambda target: target["counters"]["rounds"] > before)
        await rig.settle()
        await rig.idle()
        rounds = (await rig.get("/api/v1/targets/flagship/rounds"))["items"]

    # An odd answer among them may bring a confirming round as well.
    assert [each["cause"]["trigger"] for each in rounds].count("claim") == 1


async def test_a_bank_that_arrives_late_judges_the_rounds_that_came_before_it(tmp_path, provider):
    config = hourly(tmp_path, provider.url)
    async with Rig(tmp_path, config | {"bank": {"source": f"http://127.0.0.1:{free_port()}/"}}) as rig:
        assert (await rig.chat())[0] == 200
        assert "no bank" in (await rig.idle())["summary"]

        rig.write(config)
        await rig.app.reload()
        target = await rig.until_verdict(attribution=MODEL)

    assert (target["verdict"]["alarms"], target["verdict"]["attribution_changes"]) == ([], 0)


async def test_pointing_a_target_at_another_model_starts_over_with_no_alarm(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.idle()
        rig.write(hourly(tmp_path, provider.url, target={"model": IMPOSTOR}))
        await rig.app.reload()
        assert (await rig.target())["verdict"]["attribution"] != MODEL

        target = await rig.until_verdict(attribution=IMPOSTOR)

    assert (target["verdict"]["alarms"], target["verdict"]["attribution_changes"]) == ([], 0)


async def test_keys_rotate_with_no_reload_and_a_missing_one_costs_nothing(tmp_path, provider):
    key = tmp_path / "key"
    key.write_text(f"{PROBE_KEY}\n")
    config = hourly(tmp_path, provider.url, upstreams={"main": {"url": provider.url, "api_key_file": "key"}})

    async with Rig(tmp_path, config) as rig:
        before = await rig.idle()
        key.unlink()
        without = await rig.next_round()
        key.write_text("sk-rotated\n")
        await rig.next_round()

    assert (used(without, "probes"), "No such file" in without["last_failure"]) == (
        used(before, "probes"),
        True,
    )
    assert provider.received[-1].headers["Authorization"] == "Bearer sk-rotated"


async def test_an_operators_challenges_are_sent_as_written(tmp_path, provider):
    own = [
        {"id": f"c{n}", "prompt": f"List {n} integers from 1 to 355.", "expected_count": n}
        for n in (300, 310, 320)
    ]
    (tmp_path / "own.json").write_text(json.dumps(own))

    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"challenges": "own.json"})) as rig:
        await rig.idle()

    assert set(prompts(provider)) == {each["prompt"] for each in own}


async def test_a_reseller_that_was_wrong_from_the_start_differs_from_its_reference(tmp_path, provider):
    provider.swap(IMPOSTOR)
    async with Provider(seed=1) as vendor:
        config = hourly(tmp_path, provider.url, bank={"source": f"http://127.0.0.1:{free_port()}/"})
        config["upstreams"]["vendor"] = {"url": vendor.url, "prefix": "/vendor"}
        config["targets"] = [
            {"name": "flagship", "upstream": "main", "model": MODEL, "reference": "genuine"},
            {"name": "genuine", "upstream": "vendor", "model": MODEL},
        ]

        async with Rig(tmp_path, config) as rig:
            await rig.until_verdict(drift="changed")
            await rig.settle()

            # No probe was paid for that the reference had not answered.
            assert not Counter(prompts(provider)) - Counter(prompts(vendor))
            assert (await rig.target("genuine"))["verdict"]["drift"] == "stable"


async def test_the_guard_blocks_a_mismatch_until_evidence_or_the_operator_lifts_it(tmp_path, provider):
    async def status():
        return (await rig.chat())[0]

    provider.swap(IMPOSTOR)
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"on_mismatch": "block"})) as rig:
        await rig.idle()
        code, _, body = await rig.chat()
        assert code == 403
        assert IMPOSTOR in body

        await rig.call("POST", "/api/v1/targets/flagship/suspension", json={"duration": "10m"})
        assert await status() == 200
        rig.clock.passed += 601
        assert await status() == 403

        provider.fault("overloaded")
        rig.clock.passed += 4 * HOUR
        await rig.idle()
        assert await status() == 403, "silence is no evidence"

        provider.reset()
        for _ in range(4):
            await rig.next_round()
        assert await status() == 200
        events = (await rig.get("/api/v1/targets/flagship/events?limit=100"))["items"]

    assert [each["event"]["summary"] for each in events[::-1] if "guard" in each["event"]["kind"]] == [
        "The guard now blocks requests.",
        "An operator suspended the guard for 10m.",
        "The guard now lets requests pass.",
    ]


async def test_a_hidden_prompt_from_the_first_day_is_a_ticket(tmp_path, provider):
    provider.switch(hidden_tokens=4000)
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        (alert,) = (await rig.idle())["verdict"]["alarms"]

    assert (alert["kind"], alert["severity"]) == ("input_tokens", "ticket")
    assert "extra input of about 4000 tokens" in alert["summary"]
