import asyncio
import hashlib
import json
import subprocess

import pytest

from servedby.simulator.provider import Provider
from tests.support.cli import SERVEDBY, run
from tests.support.site import Site
from tests.support.small_bank import LISTED, REFERENCE, UNLISTED, reference

SHA256 = hashlib.sha256(reference()).hexdigest()


@pytest.fixture
def site():
    with Site({REFERENCE: reference()}) as site:
        yield site


def start_fetch(site, data_dir):
    command = [*SERVEDBY, "bank", "fetch", "--bank", site.url, "--data-dir", data_dir]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def test_a_fetched_bank_is_shown_offline_with_the_digest_to_pin(site, tmp_path):
    options = "--bank", site.url, "--data-dir", tmp_path
    fetched = run("bank", "fetch", *options, "--json")
    assert json.loads(fetched.stdout)["sha256"] == SHA256
    assert "Fetching the bank" in fetched.stderr

    site.fault = "down"
    shown = run("bank", "info", *options).stdout
    assert all(
        text in shown for text in (SHA256, "bank.sha256", "4 models in 4 families, 60 answers", *LISTED)
    )

    failed = run("bank", "fetch", *options)
    assert (failed.returncode, failed.stderr) == (1, f"error: {site.url}manifest.json: HTTP 503\n")


def test_fetch_fails_if_it_cannot_fill_the_cache(site, tmp_path):
    (tmp_path / "file").touch()
    result = run("bank", "fetch", "--bank", site.url, "--data-dir", tmp_path / "file")

    assert result.returncode == 1
    assert "choose another --data-dir" in result.stderr


def test_two_fetches_share_a_folder_and_a_killed_one_leaves_it_good(site, tmp_path):
    assert [process.wait() for process in [start_fetch(site, tmp_path) for _ in range(2)]] == [0, 0]

    site.publish({REFERENCE: reference(seed=1)})
    site.fault = "stalled"
    with start_fetch(site, tmp_path) as process:
        stalled = site.stalled.wait(60)
        process.kill()

    site.fault = "down"
    shown = run("bank", "info", "--bank", site.url, "--data-dir", tmp_path, "--json")
    assert stalled
    assert json.loads(shown.stdout)["sha256"] == SHA256


async def test_a_target_is_enrolled_after_its_cost_is_accepted(tmp_path):
    (tmp_path / REFERENCE).write_bytes(reference())
    config = tmp_path / "servedby.yaml"
    enroll = "bank", "enroll", "--config", config, "--target", "own", "--answers", 12

    async with Provider() as provider:
        target = {"name": "own", "model": UNLISTED, "price": {"input": 0, "output": 100}}
        settings = {"upstreams": {"main": {"url": provider.url}}, "targets": [target], "currency": "USD"}
        config.write_text(json.dumps(settings | {"data_dir": "data", "bank": {"source": REFERENCE}}))

        declined = await asyncio.to_thread(run, *enroll, stdin="n\n")
        assert "12 probes and 10,800 to 73,800 tokens, which is 0.78 to 7.08 USD" in declined.stderr
        assert (declined.returncode, len(provider.received)) == (1, 0)

        accepted = await asyncio.to_thread(run, *enroll, stdin="y\n")
        assert (accepted.returncode, len(provider.received)) == (0, 12)

    models = json.loads(run("bank", "info", "--config", config, "--json").stdout)["models"]
    assert [(m["id"], m["family"], m["answers"]) for m in models if m["enrolled"]] == [
        (UNLISTED, "sim-dune", 12)
    ]


async def test_flags_name_the_endpoint_and_enrolling_does_not_need_the_site(site, tmp_path):
    site.fault = "down"
    async with Provider(key="sk-marked-key") as provider:
        connection = "-b", provider.url, "-k", "sk-marked-key", "-m", UNLISTED, "-a", "messages"
        (tmp_path / "agent.txt").write_text("Our marked prompt.")
        connection += "-H", "X-Team: a", "--system-prompt-file", tmp_path / "agent.txt"
        options = "--id", "private-1", "--answers", 12, "--bank", site.url, "--data-dir", tmp_path, "--yes"
        result = await asyncio.to_thread(run, "bank", "enroll", *connection, *options)

    [batch] = tmp_path.glob("enrolled/private-1-*.jsonl")
    assert json.loads(batch.read_text())["request"]["format"] == "messages"
    assert "built-in wordings" in result.stderr
    assert "marked" not in result.stdout + result.stderr + batch.read_text()
    assert {(r.headers["x-team"], r.body["system"]) for r in provider.received} == {
        ("a", "Our marked prompt.")
    }
