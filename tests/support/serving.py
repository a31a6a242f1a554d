"""The real ``servedby serve`` process, with a simulated bank unless a test gives another."""

import asyncio
import functools
import json
import os
import signal
import subprocess

import aiohttp
import yaml
from prometheus_client.parser import text_string_to_metric_families

from servedby.simulator.bank import reference_file
from servedby.simulator.models import MODELS
from tests.support import cli
from tests.support.waiting import eventually

MODEL = "sim-aurora-pro"
IMPOSTOR = "sim-basalt-small"
PROBE_KEY = "sk-probe-key-7f3a9c"

# With these, a round a second is judged about as strictly as an hourly one is by default.
FAST = {"interval": "1s", "budget": {"probes_per_day": 300_000, "tokens_per_day": None}}
FAST_FALSE_ALARMS = 2000


@functools.cache
def simulated_bank():
    return reference_file(MODELS)


def settings(folder, upstream_url, *, target=None, **top):
    """A configuration with one target, `flagship`. ``target`` adds to it, and ``top`` replaces keys."""
    folder.mkdir(parents=True, exist_ok=True)
    bank = folder / "unified_reference.jsonl"
    if not bank.exists():
        bank.write_bytes(simulated_bank())

    return {
        "listen": "127.0.0.1:0",
        "admin": {"listen": "127.0.0.1:0"},
        "data_dir": str(folder / "data"),
        "bank": {"source": str(bank)},
        "upstreams": {"main": {"url": upstream_url, "api_key_env": "PROBE_KEY"}},
        "targets": [{"name": "flagship", "model": MODEL, **FAST, **(target or {})}],
        "false_alarms_per_year": FAST_FALSE_ALARMS,
        **top,
    }


class Metrics:
    def __init__(self, text):
        self.text = text
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def series(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.series(name, **labels))


class Client:
    """Calls a proxy whose ``url`` (traffic) and ``admin`` origins are set."""

    @property
    def operator(self):
        """The headers of an operator's call, with the token that the proxy generated, if it did."""
        file = self.config_file.parent / self.config.get("data_dir", "") / "admin-token"
        return {"Authorization": f"Bearer {file.read_text().strip()}"} if file.is_file() else {}

    async def call(self, method, path, **options):
        """The status and the body, decoded if it is JSON, of a call to the admin port."""
        options.setdefault("headers", self.operator)
        async with aiohttp.request(method, self.admin + path, **options) as reply:
            is_json = reply.content_type == "application/json"
            return reply.status, await (reply.json() if is_json else reply.text())

    async def get(self, path):
        status, body = await self.call("GET", path)
        assert status == 200, body
        return body

    async def target(self, name="flagship"):
        return await self.get(f"/api/v1/targets/{name}")

    async def metrics(self):
        return Metrics(await self.get("/metrics"))

    async def until(self, condition, name="flagship", timeout=90):
        """Wait until the target's document meets a condition, and return it."""

        async def reached():
            status, self.last_seen = await self.call("GET", f"/api/v1/targets/{name}")
            return status == 200 and condition(self.last_seen) and self.last_seen

        try:
            return await eventually(reached, timeout)
        except AssertionError:
            raise AssertionError(f"never reached; last seen: {self.last_seen}") from None

    async def until_verdict(self, name="flagship", **fields):
        return await self.until(lambda target: fields.items() <= target["verdict"].items(), name)

    async def until_metric(self, name, value, **labels):
        async def reached():
            series = (await self.metrics()).series(name, **labels)
            return series and sum(sample.value for sample in series) == value

        await eventually(reached)

    async def chat(self, content="Hello", model=MODEL, key="sk-app", **fields):
        """The status, headers and text of an app's request through the proxy."""
        body = {"model": model, "messages": [{"role": "user", "content": content}], **fields}
        headers = {"Authorization": f"Bearer {key}"}
        async with aiohttp.request(
            "POST", f"{self.url}/v1/chat/completions", json=body, headers=headers
        ) as reply:
            return reply.status, reply.headers, await reply.text()

    async def command(self, *arguments, env=None, stdin=""):
        """Run a command against this proxy, while the test's own servers go on answering."""
        return await asyncio.to_thread(
            cli.run, *arguments, env={"SERVEDBY_ADMIN_URL": self.admin, **(env or {})}, stdin=stdin
        )


class Served(Client):
    """``async with Served(folder, config)`` runs the process. It can be stopped and started in between."""

    def __init__(self, folder, config, *, name="servedby", env=None, arguments=None):
        self.config_file = folder / f"{name}.yaml"
        self.log_file = folder / f"{name}.log"
        self.env = {**os.environ, "PROBE_KEY": PROBE_KEY, **(env or {})}
        self.arguments = arguments or ["--config", str(self.config_file)]
        self.process = None
        self.write(config)

    def write(self, config):
        self.config = config
        self.config_file.write_text(yaml.safe_dump(config))

    def spawn(self):
        self._starts = len(self.logged("listening"))
        with self.log_file.open("a") as log:
            command = [*cli.SERVEDBY, "serve", *self.arguments]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.env)

    async def start(self):
        self.spawn()
        await eventually(
            lambda: self.process.poll() is not None or len(self.logged("listening")) > self._starts
        )
        assert self.process.poll() is None, self.log_file.read_text()

        line = self.logged("listening")[-1]
        self.url, self.admin = line["traffic"], line["admin"]
        return self

    async def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            return await asyncio.to_thread(self.process.wait, 60)
        finally:
            self.process.kill()

    async def kill(self):
        await self.stop(signal.SIGKILL)

    def logged(self, event):
        text = self.log_file.read_text() if self.log_file.exists() else ""
        lines = [
            json.loads(line) for line in text.splitlines() if line.startswith("{") and line.endswith("}")
        ]
        return [line for line in lines if line["event"].startswith(event)]

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, failure, *_):
        await self.stop()
        log = self.log_file.read_text()
        if failure:
            print(log[-3000:])
        else:
            assert "Traceback" not in log, log
