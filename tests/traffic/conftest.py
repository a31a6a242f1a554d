import asyncio

import pytest
import uvloop

from servedby.traffic import faults
from servedby.traffic.wire import listener
from tests.traffic.rig import Rig


def pytest_asyncio_loop_factories(config, item):
    """The two loops close, reset and buffer sockets differently, and the proxy may run on either."""
    if item.path.parent.name == "wire":
        return {"uvloop": uvloop.new_event_loop, "asyncio": asyncio.new_event_loop}
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
def logged_faults(monkeypatch):
    found = []
    monkeypatch.setattr(faults, "_log_once", lambda *fault: found.append(fault))
    return found


@pytest.fixture
async def rig(logged_faults, monkeypatch):
    """Fails the test on any fault that the data plane swallowed, unless the test clears it."""
    monkeypatch.setattr(listener, "_DRAIN_POLL_SECONDS", 0.005)
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: logged_faults.append(context))

    rig = Rig()
    yield rig
    await rig.stop()
    assert logged_faults == []
