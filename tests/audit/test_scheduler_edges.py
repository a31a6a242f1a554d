"""The audit plane when the configuration moves under it, replicas differ, or something breaks."""

import pytest

from servedby.audit import scheduler
from servedby.audit.forecast import forecast, measured_sizes
from servedby.config.loading import load_config
from servedby.detectors import monitor
from servedby.errors import UserError
from servedby.simulator.bank import reference_file
from servedby.simulator.models import MODELS
from servedby.simulator.provider import Provider
from tests.support.rig import HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL
from tests.support.waiting import eventually, free_port

BLOCK = {"on_mismatch": "block"}


@pytest.mark.parametrize(("serves", "status"), [(MODEL, 200), (IMPOSTOR, 403)])
async def test_a_new_url_is_probed_at_once_and_blocked_only_for_its_own_answers(
    tmp_path, provider, serves, status
):
    provider.swap(IMPOSTOR)
    async with Provider(seed=1) as other, Rig(tmp_path, hourly(tmp_path, provider.url, target=BLOCK)) as rig:
        other.swap(serves)
        await rig.until_verdict(enforceable=True)
        await rig.idle()

        rig.write(hourly(tmp_path, other.url, target=BLOCK))
        await rig.app.reload()
        await eventually(lambda: other.probes)
        await rig.idle()

        assert (await rig.chat())[0] == status


async def test_a_corrected_model_name_does_not_wait_out_the_back_off_of_the_wrong_one(tmp_path, provider):
    provider.fault("unauthorized")
    async with Rig(tmp_path, hourly(tmp_path, provider.url, target={"model": "sim-typo"})) as rig:
        for _ in range(3):
            failing = await rig.next_round()
        assert failing["problem"] == "probes_failing"

        provider.fault(None)
        rig.write(hourly(tmp_path, provider.url))
        await rig.app.reload()
        await rig.until_verdict(attribution=MODEL)


async def test_a_new_bank_does_not_make_fresh_a_mismatch_that_went_stale_without_one(tmp_path, provider):
    provider.swap(IMPOSTOR)
    config = hourly(tmp_path, provider.url, target=BLOCK)
    rig = Rig(tmp_path, config)
    async with rig:
        await rig.until_verdict(enforceable=True)
        await rig.idle()

    provider.reset()
    rig.clock.passed += 24 * HOUR
    rig.write(config | {"bank": {"source": f"http://127.0.0.1:{free_port()}/"}})
    async with rig:
        before = await rig.idle()
        (tmp_path / "unified_reference.jsonl").write_bytes(reference_file(MODELS, seed=5))
        rig.write(config)
        await rig.app.reload()
        after = await rig.until(lambda target: target["journal_length"] > before["journal_length"])

        assert after["fresh"] is False


async def test_a_replica_without_the_key_leaves_the_round_of_another_alone(tmp_path, provider):
    def replica(name):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "key").write_text("sk-probe")
        upstreams = {"main": {"url": provider.url, "api_key_file": "key"}}
        return Rig(folder, hourly(tmp_path, provider.url, upstreams=upstreams))

    provider.fault("silence")
    async with replica("first"):
        await eventually(lambda: provider.in_flight == 1)
        async with replica("second") as second:
            (tmp_path / "second" / "key").unlink()
            await eventually(lambda: second.app.keeper.bank)
            await second.settle()

            assert (await second.target())["last_failure"] is None


async def test_a_round_that_cannot_be_judged_counts_as_failed_and_is_not_bought_again(
    tmp_path, provider, monkeypatch
):
    monkeypatch.setattr(scheduler, "REST_AFTER_FAULT", 0)
    monkeypatch.setattr(monitor, "observe_round", lambda *_, **__: 1 / 0)
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        target = await rig.idle()

    assert (provider.probes, target["last_failure"]) == (1, "unexpected ZeroDivisionError; see the log")


async def test_a_suspension_holds_even_if_it_comes_before_the_first_round(tmp_path, provider, monkeypatch):
    monkeypatch.setattr(scheduler.Scheduler, "_is_free", lambda *_: False)
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        _, target = await rig.call("POST", "/api/v1/targets/flagship/suspension", json={"duration": "1h"})

    assert target["guard"]["suspended_until"] is not None


async def test_no_fault_in_reading_a_file_gets_past_a_reload(tmp_path, provider, monkeypatch):
    async with Rig(tmp_path, hourly(tmp_path, provider.url, targets=[])) as rig:
        monkeypatch.setattr("servedby.preflight.check", lambda *_: 1 / 0)
        with pytest.raises(UserError):
            await rig.app.reload()

        await rig.until_metric("servedby_config_last_reload_successful", 0)


async def test_config_check_goes_by_a_targets_own_probes_until_it_names_another_model(tmp_path, provider):
    def note():
        config = load_config(rig.config_file)
        return forecast(config, None, measured_sizes(config)).notes[0]

    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.idle()
        assert "its own latest probes" in note()

    rig.write(hourly(tmp_path, provider.url, target={"model": IMPOSTOR}))
    assert "neither the bank nor an earlier run" in note()
