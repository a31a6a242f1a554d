"""The whole proxy inside the test's own process, on a clock that the test moves."""

import asyncio
import contextlib
import os
import random
from collections import Counter

import pytest
import yaml

from servedby import preflight
from servedby.alerts import dispatcher
from servedby.app import App
from servedby.audit import scheduler
from servedby.audit.clock import Clock
from servedby.bank import loader
from servedby.bank.fit import fit_snapshot
from servedby.config.loading import load_config
from tests.support.serving import PROBE_KEY, Client, settings
from tests.support.waiting import eventually

HOUR = 3600
DAY = 24 * HOUR

_starts = Counter()
_fits = {}
_running = set()
_patch = pytest.MonkeyPatch()


def _seeded():
    """The same in every run of a test, but another after a restart, which must not repeat challenges."""
    test = os.environ.get("PYTEST_CURRENT_TEST")  # Benchmarks and the README's picture use a rig too.
    _starts[test] += 1
    return random.Random(f"{test} {_starts[test]}")


async def _fit_once(snapshot):
    """Most tests have the same bank. Those that run the real process fit it in a child."""
    if snapshot.digest not in _fits:
        _fits[snapshot.digest] = await asyncio.to_thread(fit_snapshot, snapshot)
    return _fits[snapshot.digest]


@contextlib.contextmanager
def _patched(rig):
    """Rigs stop in any order, so the patches stay until the last one has stopped."""
    _patch.setenv("PROBE_KEY", PROBE_KEY)
    _patch.setattr("servedby.app.BANK_WAIT_SECONDS", 120)  # A busy machine fits a bank slowly.
    _patch.setattr(loader, "fit_in_child", _fit_once)
    _patch.setattr(scheduler, "POLL_SECONDS", 0.05)
    _patch.setattr(dispatcher, "TICK_SECONDS", 0.05)
    _running.add(rig)
    try:
        yield
    finally:
        _running.discard(rig)
        if not _running:
            _patch.undo()


class MovableClock(Clock):
    def __init__(self):
        super().__init__()
        self.passed = 0.0
        self.jumped = 0.0  # The wall clock's error.

    def now(self):
        return super().now() + self.passed + self.jumped

    def steady(self):
        return super().steady() + self.passed


def hourly(folder, upstream_url, *, target=None, **top):
    """Like ``settings``, with the default interval, budget and false alarms."""
    target = {"interval": "1h", "budget": {}, **(target or {})}
    return settings(folder, upstream_url, target=target, **{"false_alarms_per_year": 1, **top})


class Rig(Client):
    def __init__(self, folder, config, clock=None):
        self.clock = clock or MovableClock()
        self.config_file = folder / "servedby.yaml"
        self.write(config)

    def write(self, config):
        self.config = config
        self.config_file.write_text(yaml.safe_dump(config))

    async def idle(self, name="flagship"):
        """Wait until no round is due, and return the target's document."""
        return await self.until(lambda target: target["next_round_at"] > self.clock.now(), name)

    async def next_round(self, name="flagship"):
        """Move on to the next scheduled round, and wait for it and for its confirmations."""
        self.clock.passed += (await self.idle(name))["next_round_at"] - self.clock.now() + 1
        return await self.idle(name)

    async def settle(self):
        """Have the scheduler and the dispatcher do all that is due, so that a test need not sleep."""

        async def is_quiet():
            await self.app.scheduler.tick()
            return not self.app.scheduler.busy_targets

        async def is_measured():
            return not self.app.plane.measuring.waiting

        async def is_announced():
            return not await self.app.dispatcher.tick()

        await self.app.keeper.settled.wait()
        self.app.scheduler.start_probing()
        await eventually(is_measured)
        await self.app.windows.tick()
        await eventually(is_quiet)
        await eventually(is_announced)

    def _load(self):
        config = load_config(self.config_file)
        preflight.check(config, str(self.config_file))
        return config

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(_patched(self))
            self.app = await stack.enter_async_context(App(self._load(), self._load, self.clock, _seeded()))
            self._stack = stack.pop_all()

        self.url, self.admin = f"http://{self.app.address}", f"http://127.0.0.1:{self.app.admin_address.port}"
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()
