"""A real Prometheus and a real Alertmanager on loopback, for one test."""

import asyncio
import shutil
import subprocess
import time

import aiohttp
import pytest
import yaml

from tests.conftest import ROOT
from tests.support.waiting import eventually, free_port

SHIPPED = ROOT / "deploy" / "prometheus"


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        pytest.skip(f"{names[-1]} is not installed")
    return found


def shipped(name):
    return yaml.safe_load((SHIPPED / name).read_text())


class _Server:
    def __init__(self, folder, command, config):
        self.address = f"127.0.0.1:{free_port()}"
        self._log = folder / "log"

        folder.mkdir(exist_ok=True)
        (folder / "config.yml").write_text(yaml.safe_dump(config))
        self._command = [*command, "--config.file=config.yml", f"--web.listen-address={self.address}"]

    async def call(self, method, path, **options):
        async with aiohttp.request(method, f"http://{self.address}{path}", **options) as reply:
            assert reply.status == 200, await reply.text()
            return await reply.json() if reply.content_type == "application/json" else None

    async def _is_ready(self):
        assert self._process.poll() is None, self._log.read_text()
        try:
            async with aiohttp.request("GET", f"http://{self.address}/-/ready") as reply:
                return reply.status == 200
        except aiohttp.ClientError:
            return False

    async def __aenter__(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(self._command, cwd=self._log.parent, stdout=log, stderr=log)
        try:
            await eventually(self._is_ready)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        self._process.kill()
        await asyncio.to_thread(self._process.wait)


class Prometheus(_Server):
    """Scrapes ``replicas``, a mapping from instance label to address, every second."""

    def __init__(self, folder, replicas, *, rules=None, alertmanager=None):
        config = shipped("prometheus.yml")
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "500ms"}
        config["scrape_configs"][0]["static_configs"] = [
            {"targets": [address], "labels": {"instance": instance}} for instance, address in replicas.items()
        ]
        receivers = [{"static_configs": [{"targets": [alertmanager.address]}]}] if alertmanager else []
        config["alerting"] = {"alertmanagers": receivers}

        super().__init__(folder, [program("prometheus"), "--storage.tsdb.path=data"], config)
        (folder / "rules.yml").write_text(yaml.safe_dump(rules or {"groups": []}))

    async def query(self, expression):
        reply = await self.call("POST", "/api/v1/query", data={"query": expression})
        return reply["data"]["result"]

    async def query_range(self, expression, seconds=300):
        now = int(time.time())
        period = {"start": now - seconds, "end": now, "step": 1}
        reply = await self.call("POST", "/api/v1/query_range", data={"query": expression, **period})
        return reply["data"]["result"]

    async def until(self, expression):
        async def found():
            return await self.query(expression)

        try:
            return await eventually(found, timeout=90)
        except AssertionError as error:
            raise AssertionError(f"{expression}: {error}") from None


class Alertmanager(_Server):
    """The shipped routing with shorter waits. Every receiver posts to ``webhook``."""

    def __init__(self, folder, webhook):
        config = shipped("alertmanager.yml")
        for route in (config["route"], *config["route"]["routes"]):
            route.update({wait: "1s" for wait in ("group_wait", "group_interval") if wait in route})
        for receiver in config["receivers"]:
            receiver["webhook_configs"] = [{"url": webhook.origin}]

        binary = program("prometheus-alertmanager", "alertmanager")
        super().__init__(folder, [binary, "--storage.path=data", "--cluster.listen-address="], config)

    async def alerts(self):
        return await self.call("GET", "/api/v2/alerts")

    async def fire(self, *label_sets):
        await self.call("POST", "/api/v2/alerts", json=[{"labels": labels} for labels in label_sets])
