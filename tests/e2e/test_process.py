"""The process stays up, and can be stopped, whatever its surroundings do."""

import asyncio
import fcntl
import json
import os
import signal
import subprocess

from servedby.logs import MOST_WAITING_LINES
from tests.support import cli
from tests.support.serving import Served, settings
from tests.support.waiting import eventually


async def test_a_stalled_log_reader_costs_log_lines_and_nothing_else(tmp_path, provider):
    proxy = Served(tmp_path, settings(tmp_path, provider.url, targets=[]))
    command = [*cli.SERVEDBY, "serve", *proxy.arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=proxy.env) as proxy.process:
        try:
            listening = json.loads(await asyncio.to_thread(proxy.process.stderr.readline))
            proxy.url, proxy.admin = listening["traffic"], listening["admin"]
            fcntl.fcntl(proxy.process.stderr, fcntl.F_SETPIPE_SZ, 4096)

            proxy.config_file.write_text(
                "no: configuration"
            )  # Each reload then logs a line, and does no more.
            for _ in range(MOST_WAITING_LINES + 100):
                await proxy.call("POST", "/api/v1/reload")

            assert (await proxy.chat())[0] == 200
            assert (await proxy.metrics()).total("servedby_log_lines_dropped_total") > 0
        finally:
            assert await proxy.stop() == 0


async def test_sighup_during_start_up_is_a_reload(tmp_path, provider):
    proxy = Served(tmp_path, settings(tmp_path, provider.url, targets=[]))
    text = proxy.config_file.read_text()
    proxy.config_file.unlink()
    os.mkfifo(proxy.config_file)
    proxy.spawn()
    try:
        with await asyncio.to_thread(proxy.config_file.open, "w") as pipe:  # Opens as the proxy reads it.
            proxy.config_file.unlink()
            proxy.config_file.write_text(text)
            proxy.process.send_signal(signal.SIGHUP)
            pipe.write(text)
        await eventually(lambda: proxy.logged("reloaded") or proxy.process.poll() is not None)
    finally:
        assert await proxy.stop() == 0
