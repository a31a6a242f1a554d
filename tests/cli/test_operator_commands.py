"""The commands that talk to a running proxy, and those that check a configuration."""

import asyncio
import json
import socket

import pytest
import yaml

from tests.support import cli
from tests.support.rig import Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, settings
from tests.support.waiting import free_port
from tests.support.webhook import Webhook

NOWHERE = f"http://127.0.0.1:{free_port()}/v1"


async def test_an_operator_sees_probes_gates_and_accepts_a_swap(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.until_verdict(identity="match")
        await rig.idle()
        assert f"served by {MODEL}, as expected" in (await rig.command("status")).stdout
        assert (await rig.command("gate", "flagship", "--max-age", "2h")).returncode == 0

        rig.clock.passed += 600
        assert (await rig.command("gate", "flagship", "--max-age", "5m")).returncode == 4

        provider.swap(IMPOSTOR)
        probed = await rig.command("probe", "flagship")
        assert (probed.returncode, f"nearest: {IMPOSTOR}" in probed.stdout) == (0, True)
        assert probed.stdout.count(": accepted") == 3  # Its own round, and none that confirmed it.

        await rig.idle()
        assert (await rig.command("gate", "flagship")).returncode == 3
        assert "suspended for" in (await rig.command("suspend", "flagship", "--for", "1h")).stdout

        accepted = await rig.command("accept", "flagship", "--reason", "cheaper on purpose")
        assert (accepted.returncode, "A new baseline starts" in accepted.stdout) == (0, True)
        (target,) = json.loads((await rig.command("status", "--json")).stdout)["targets"]
        history = await rig.get("/api/v1/targets/flagship/events")

    assert (target["verdict"]["alarms"], target["verdict"]["drift"]) == ([], "learning")
    assert "which was accepted" in target["summary"]
    assert "cheaper on purpose" in json.dumps(history)


async def test_accepting_one_kind_keeps_the_baseline_and_a_wrong_kind_is_explained(tmp_path, provider):
    provider.switch(claimed_model="another-name")
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        while not (before := await rig.next_round())["alerts"]:
            assert before["counters"]["rounds"] < 30
        assert "--kind reported_model" in before["advice"][-1]["command"]

        for kind, cause in [
            ("reported-model", "did you mean 'reported_model'?"),
            ("drift", "no drift alarm to accept; its alarms are: reported_model"),
        ]:
            wish = {"reason": "agreed", "kind": kind}
            status, reply = await rig.call("POST", "/api/v1/targets/flagship/accept", json=wish)
            assert (status, cause in reply["error"]) == (400, True), reply

        result = await rig.command("accept", "flagship", "--kind", "reported_model", "--reason", "agreed")
        after = await rig.target()

    assert result.stdout.startswith("Accepted: reported model. The baseline is kept.")
    assert (after["alerts"], after["verdict"]["baseline_size"]) == ([], before["verdict"]["baseline_size"])


def test_with_no_proxy_the_gate_cannot_tell():
    result = cli.run("gate", "flagship", "--admin", f"127.0.0.1:{free_port()}")

    assert (result.returncode, "no proxy answers" in result.stdout) == (4, True)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{", "the reply broke off"),
        (b"SSH-2.0-OpenSSH\r\n", "no valid HTTP exchange"),
        (b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n", "answered HTTP 502"),
    ],
)
async def test_after_a_broken_reply_the_gate_cannot_tell(reply, cause):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        admin = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        ignored = {"http_proxy": NOWHERE, "no_proxy": ""}
        result = await asyncio.to_thread(cli.run, "gate", "flagship", "--admin", admin, env=ignored)

    assert (result.returncode, cause in result.stdout) == (4, True), result


async def test_notify_test_tries_every_notifier_and_names_the_one_that_fails(tmp_path):
    async with Webhook() as webhook:
        notifiers = [{"url": webhook.url}, {"url": f"json://127.0.0.1:{free_port()}/hunter2"}]
        file = tmp_path / "servedby.yaml"
        file.write_text(
            yaml.safe_dump(settings(tmp_path, NOWHERE, notify=notifiers, heartbeat_url=webhook.origin))
        )
        result = await asyncio.to_thread(cli.run, "notify", "test", "--config", file)

    assert result.returncode == 1
    assert [line.endswith("delivered") for line in result.stdout.splitlines()] == [True, False, True]
    assert len(webhook.notices) == 1
    assert "hunter2" not in result.stdout + result.stderr


def test_config_check_prints_the_cost_or_the_mistake(tmp_path):
    file = tmp_path / "servedby.yaml"
    file.write_text(yaml.safe_dump(hourly(tmp_path, NOWHERE, target={"interval": "1m"})))

    valid = cli.run("config", "check", file, env={"PROBE_KEY": "key"})
    keyless = cli.run("config", "check", file)

    assert (valid.returncode, "monthly cost" in valid.stdout, "exceeds" in valid.stderr) == (0, True, True)
    assert (keyless.returncode, "PROBE_KEY is not set" in keyless.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give --upstream URL or --config FILE"),
        (["--upstream", "api.example.com"], "--upstream: not a URL"),
        (["--upstream", NOWHERE, "--model", "m", "--api-key-env", "NO_SUCH"], "NO_SUCH is not set"),
        (["--upstream", NOWHERE, "--listen", "127.0.0.1:{busy}"], "Address already in use"),
        (["--upstream", "http://localhost:{busy}/v1", "--listen", "127.0.0.1:{busy}"], "proxy's own address"),
    ],
)
def test_serve_exits_before_listening_on_bad_input(flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = [flag.format(busy=busy.getsockname()[1]) for flag in flags]
        result = cli.run("serve", "--bank", NOWHERE, *flags)

    assert (result.returncode, cause in result.stderr, "listening" in result.stderr) == (1, True, False)
