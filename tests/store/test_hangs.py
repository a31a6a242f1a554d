"""A database that neither answers nor fails."""

import signal
import socket
import threading

import pytest

from servedby.store import database as module
from servedby.store import targets
from servedby.store.database import Database, StoreError
from tests.support.serving import Served, settings
from tests.support.waiting import free_port


async def test_a_hang_is_an_outage_which_ends_with_it(tmp_path, monkeypatch):
    database, thaw = Database(None, tmp_path), threading.Event()
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="has not answered"):
        patch.setattr(module, "STALL_SECONDS", 0.1)
        await database.write(lambda _: thaw.wait(10))
    assert database.error is not None

    thaw.set()
    await database.write(targets.save, "flagship", {})
    await database.close()
    assert (database.error, database.is_busy) == (None, False)


async def test_sigterm_ends_a_proxy_whose_database_hangs(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://servedby@127.0.0.1:{silent.getsockname()[1]}/db?connect_timeout=3600"
        config = settings(tmp_path, f"http://127.0.0.1:{free_port()}", database=url)
        proxy = await Served(tmp_path, config).start()

        assert await proxy.stop(signal.SIGTERM) == 0
    assert "Traceback" not in proxy.log_file.read_text()
