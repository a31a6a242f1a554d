"""A verdict belongs to one endpoint, and is only as fresh as the last answer that was evidence."""

import numpy as np
import pytest

from servedby.simulator.provider import Provider
from tests.support.rig import HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL
from tests.support.waiting import eventually, free_port


async def test_another_url_has_no_verdict_until_it_has_answered(tmp_path, provider):
    rig = Rig(tmp_path, hourly(tmp_path, provider.url))
    async with rig:
        await rig.until_verdict(identity="match")

    async with Provider(seed=1) as other:
        other.fault("unauthorized")
        rig.write(hourly(tmp_path, other.url))
        async with rig:
            at_once = await rig.until(lambda target: True)
            await rig.until(lambda target: target["last_failure"])
            gate = await rig.command("gate", "flagship")

            other.fault(None)
            started = rig.clock.now()
            answered = await rig.next_round()

    assert (at_once["verdict"]["identity"], at_once["age_seconds"], gate.returncode) == ("undecided", None, 4)
    assert (answered["verdict"]["identity"], rig.clock.now() - started < 300) == ("match", True)


@pytest.mark.parametrize(
    ("served", "drift", "condition", "consequence"),
    [
        (MODEL, "stable", "unsure", "so the two are not being compared."),
        (IMPOSTOR, "changed", "page", "and the drift alarm can't end until it does."),
    ],
)
async def test_a_target_says_when_its_reference_gives_no_answer(
    tmp_path, provider, served, drift, condition, consequence
):
    provider.swap(served)
    async with Provider(seed=1) as vendor:
        config = hourly(tmp_path, provider.url, bank={"source": f"http://127.0.0.1:{free_port()}/"})
        config["upstreams"]["vendor"] = {"url": vendor.url, "prefix": "/vendor"}
        config["targets"] = [
            {"name": "flagship", "upstream": "main", "model": MODEL, "reference": "genuine"},
            {"name": "genuine", "upstream": "vendor", "model": MODEL},
        ]
        async with Rig(tmp_path, config) as rig:
            await rig.until_verdict(drift=drift)
            await rig.settle()
            compared = await rig.target()

            vendor.fault("unauthorized")
            await rig.next_round("genuine")
            alone = await rig.next_round()

            vendor.fault(None)
            await rig.next_round("genuine")
            again = await rig.target()

    sentence = f"The reference, genuine, has given no usable answer lately, {consequence}"
    assert [sentence in each["limits"] for each in (compared, alone, again)] == [False, True, False]
    assert alone["condition"] == condition


@pytest.mark.parametrize("trick", ["replayed", "skewed"])
async def test_answers_that_are_no_evidence_leave_the_verdict_to_age(tmp_path, provider, trick):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        before = await rig.idle()
        rounds = (await rig.get("/api/v1/targets/flagship/rounds"))["items"]
        rng = np.random.default_rng(0)
        texts = {
            "replayed": [probe["text"] for each in rounds for probe in each["cause"]["probes"]],
            "skewed": [", ".join(map(str, rng.integers(200, 356, 320))) for _ in range(20)],
        }

        provider.switch(replay=texts[trick])
        for _ in range(5):
            after = await rig.next_round()

    assert after["counters"]["probes"]["accepted"] >= before["counters"]["probes"]["accepted"] + 5
    assert (after["last_round_at"], after["fresh"]) == (before["last_round_at"], False)
    assert after["age_seconds"] > 4 * HOUR


async def test_a_bank_neither_resets_a_baseline_nor_clears_a_page(tmp_path, provider):
    config = hourly(tmp_path, provider.url)
    async with Rig(tmp_path, config | {"bank": {"source": f"http://127.0.0.1:{free_port()}/"}}) as rig:
        await rig.idle()
        provider.swap(IMPOSTOR)
        while not (paged := (await rig.next_round())["verdict"])["alarms"]:
            pass
        await rig.idle()

        rig.write(config)
        await rig.app.reload()
        await eventually(lambda: rig.app.keeper.bank)
        for _ in range(3):
            later = (await rig.next_round())["verdict"]

    drift = [[each for each in verdict["alarms"] if each["kind"] == "drift"] for verdict in (paged, later)]
    assert (later["drift"], later["baseline_size"]) == ("changed", paged["baseline_size"])
    assert [each["severity"] for each in drift[1]] == ["page"]
