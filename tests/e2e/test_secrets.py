"""Plant marked keys and a marked prompt, use everything, and search everything that comes out."""

import asyncio
import zipfile

import numpy as np

from servedby.simulator.models import MODELS
from tests.support import cli
from tests.support.serving import IMPOSTOR, MODEL, Served, settings
from tests.support.waiting import eventually, free_port
from tests.support.webhook import Webhook

MARK = "CANARY"
PROMPT = f"a {MARK} prompt"
APP_KEY, PROBE_KEY, TOKEN, GATEWAY_KEY = (
    f"sk-{MARK}-{kind}" for kind in ("app", "probe", "admin", "gateway")
)

FOLLOW_UP = {"key": "app", "interval": "1s"}
TARGET = "/api/v1/targets/flagship"
PATHS = [
    "/",
    "/targets/flagship",
    "/report",
    "/metrics",
    "/api/v1/status",
    TARGET,
    f"{TARGET}/rounds",
    f"{TARGET}/events",
]


async def send_raw(proxy, request):
    reader, writer = await asyncio.open_connection(*proxy.removeprefix("http://").split(":"))
    writer.write(request.encode())
    reply = await reader.read(65536)
    writer.close()
    return reply.decode()


async def followed_up(proxy, outcome):
    """Send the marked prompt until two more follow-ups have ended so."""

    def count():
        return sum(line["outcomes"] == [outcome] for line in proxy.logged("follow_up") if "outcomes" in line)

    async def has_ended():
        await proxy.chat(PROMPT, key=APP_KEY)
        return count() >= before + 2

    before = count()
    await eventually(has_ended)


async def test_no_key_and_no_prompt_is_logged_stored_or_shown(tmp_path, provider):
    seen, rng = {}, np.random.default_rng(0)
    output = tmp_path / "output"
    output.mkdir()
    environment = {"PROBE_KEY": PROBE_KEY, "SERVEDBY_ADMIN_TOKEN": TOKEN}

    async with Webhook() as webhook:
        config = settings(
            tmp_path,
            provider.url,
            target={"upstream": "main", "headers": {"X-Gateway-Key": GATEWAY_KEY}, "follow_up": FOLLOW_UP},
            admin={"listen": "127.0.0.1:0", "token_env": "SERVEDBY_ADMIN_TOKEN"},
            notify=[{"url": f"{webhook.url}/{MARK}"}, {"url": f"json://127.0.0.1:{free_port()}/{MARK}"}],
            heartbeat_url=f"http://127.0.0.1:{free_port()}/{MARK}",
        )
        config["upstreams"]["dead"] = {"url": f"http://127.0.0.1:{free_port()}", "prefix": "/dead"}

        async with Served(tmp_path, config, env=environment) as proxy:
            await proxy.until_verdict(attribution=MODEL)
            for stream in (True, False):
                assert (await proxy.chat(PROMPT, key=APP_KEY, stream=stream))[0] == 200

            # A follow-up's answer may quote the app, and so may its error, and the name in a reply.
            quoting = [f"You wrote {PROMPT}: {list(MODELS[MODEL].answer(340, rng))}" for _ in range(50)]
            for trick, outcome in (
                ({"replay": quoting, "claimed_model": APP_KEY}, "accepted"),
                ({"fault": "unauthorized"}, "unauthorized"),
            ):
                provider.switch(applies_to="other_keys", honest_key=PROBE_KEY, **trick)
                await followed_up(proxy, outcome)
                provider.reset()

            key_line = f"Authorization: Bearer {APP_KEY}"
            for name, origin, request in (
                ("a 502", proxy.url, f"GET /dead/?key={APP_KEY} HTTP/1.1\r\nHost: x\r\n{key_line}\r\n\r\n"),
                ("a broken request", proxy.url, f"GET / HTTP/1.1\r\n{key_line}\x01\r\n\r\n"),
            ):
                seen[name] = await send_raw(origin, request)
            # aiohttp's own 400 quotes the line back to its sender, and must put it nowhere else.
            await send_raw(proxy.admin, f"GET / HTTP/1.1\r\n{key_line}\x01\r\n\r\n")

            provider.swap(IMPOSTOR)
            await eventually(lambda: webhook.titles("page"))
            provider.fault("unauthorized")  # Its error quotes the key.
            await eventually(lambda: webhook.titles("probes failing"))

            for path in PATHS:
                status, seen[path] = await proxy.call(
                    "GET", path, headers={"Authorization": f"Bearer {TOKEN}"}
                )
                assert status == 200
            for command in (["status"], ["evidence", "flagship", "--output", output / "evidence.zip"]):
                seen[command[0]] = result = await proxy.command(*command, env=environment)
                assert result.returncode == 0, result.stderr

    flags = ["--config", proxy.config_file, "--target", "flagship", "--output", output / "report.json"]
    seen["check"] = await asyncio.to_thread(cli.run, "check", *flags, env=environment)
    seen["notices"] = webhook.notices

    with zipfile.ZipFile(output / "evidence.zip") as archive:
        seen |= {name: archive.read(name) for name in archive.namelist()}
    files = [proxy.log_file, output / "report.json", *(tmp_path / "data").rglob("*")]
    seen |= {str(path): path.read_bytes() for path in files if path.is_file()}

    assert "<secret>" in str(seen[f"{TARGET}/rounds"]), "the upstream's echo of the key reached the scrubber"
    assert [name for name, content in seen.items() if MARK in str(content)] == []
