"""A real PostgreSQL server on loopback, for one test."""

import os
import pwd
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.waiting import free_port


def _programs():
    on_path = shutil.which("initdb")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found:
        pytest.skip("PostgreSQL is not installed")
    return found[-1].resolve().parent


class Postgres:
    def __init__(self):
        self._programs = _programs()
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        self._port = free_port()
        self.url = f"postgresql://servedby@127.0.0.1:{self._port}/postgres"

    def start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k {self._folder} -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "-l", self._folder / "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "-m", "immediate", check=False)

    def _run(self, program, *arguments, check=True):
        command = [self._programs / program, "-D", self._folder / "data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=check, stdout=subprocess.DEVNULL)

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="servedby-postgres-"))
        if self._user:
            os.chown(self._folder, pwd.getpwnam(self._user).pw_uid, -1)

        self._run("initdb", "-U", "servedby", "--auth=trust", "--no-sync", "-E", "UTF8", "--locale=C")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)


class PgBouncer:
    """In transaction mode, with fewer server sessions than a proxy has connections."""

    def __init__(self, server):
        self._program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self._program:
            pytest.skip("PgBouncer is not installed")
        self._server, self._port = server, free_port()
        self.url = f"postgresql://servedby@127.0.0.1:{self._port}/postgres"

    def __enter__(self):
        settings = self._server._folder / "pgbouncer.ini"
        settings.write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self._server._port} user=servedby\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self._port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        log = self._server._folder / "pgbouncer.log"
        with log.open("w") as file:
            self._process = subprocess.Popen([self._program, settings], user=self._server._user, stderr=file)
        while "process up" not in log.read_text():
            assert self._process.poll() is None, log.read_text()
            time.sleep(0.01)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
