"""The one place that wires the parts together, and that starts, reloads and stops them."""

import asyncio
import contextlib
import random
import socket
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import structlog

from servedby.admin import sentences
from servedby.admin.server import AdminPort
from servedby.alerts import heartbeat
from servedby.alerts.dispatcher import Dispatcher
from servedby.alerts.health import Health
from servedby.audit import windows
from servedby.audit.clock import Clock
from servedby.audit.forecast import forecast
from servedby.audit.operator import Operator
from servedby.audit.scheduler import Scheduler
from servedby.audit.status_cache import StatusCache
from servedby.audit.status_writer import StatusWriter
from servedby.bank.keeper import BankKeeper
from servedby.config.failover import failover_warnings
from servedby.config.loading import check_reloadable
from servedby.config.schema import Config
from servedby.config.values import Address
from servedby.errors import UserError
from servedby.fingerprint.identity import IdentityState
from servedby.probes.keys import ProbeKeys
from servedby.report.recorder import COUNT_SECONDS, JOIN_SECONDS, Recorder
from servedby.store import retention
from servedby.store.database import CLOSE_SECONDS, Database, StoreError
from servedby.store.running import RunningTargets
from servedby.traffic.guard import Objection
from servedby.traffic.plane import DataPlane

if TYPE_CHECKING:
    from servedby.blind.front import BlindTests

log = structlog.get_logger()

# A baseline keeps the wordings that it began with, and the bank's are worth this long a wait.
BANK_WAIT_SECONDS = 45.0

VERDICTS_WAIT_SECONDS = 2.0  # A database that hangs may delay the start by no more than this.

SECRETS_SECONDS = 10.0
PRUNE_SECONDS = 3600.0
RESTART_SECONDS = 5.0


class App:
    """``load`` reads and checks the configuration anew, for a reload."""

    def __init__(
        self,
        config: Config,
        load: Callable[[], Config],
        clock: Clock | None = None,
        rng: random.Random | None = None,
    ) -> None:
        self.config = config
        self._load = load
        self.clock = clock or Clock()
        self._started_at = self.clock.steady()
        self._reloading = asyncio.Lock()
        self._probe_keys = ProbeKeys()
        self._running = RunningTargets()

        self.database = Database(config.database, config.data_dir)
        self.statuses = StatusCache(config, self.database, self.clock)
        self.blind = self._blind_tests()
        self.plane = DataPlane(
            config,
            verdicts=self,
            is_probe_key=self._probe_keys.matches,
            wrap=self.blind.wrap if self.blind else None,
        )

        self.recorder = Recorder(self.database, self.statuses, self.clock, self.plane.ledger.take_totals)
        writer = StatusWriter(self.database, self.statuses, self.clock)
        self.scheduler = Scheduler(writer, self.plane, rng or random.Random())
        self.operator = Operator(writer)
        self.keeper = BankKeeper(config.bank, config.data_dir, self.scheduler.use_bank)
        self.windows = windows.WindowRecorder(writer, self.plane.take_window)
        self.health = Health(self.database, self.statuses, self.keeper, self.clock)
        self.dispatcher = Dispatcher(self.database, self.statuses, self.health, self.clock)

        self._admin = AdminPort(self)
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> "App":
        with contextlib.ExitStack() as sockets:
            listen = self.config.listen
            traffic_socket = sockets.enter_context(_bind(listen, "listen")) if listen else None
            admin_socket = sockets.enter_context(_bind(self.config.admin.listen, "admin.listen"))
            self.address = Address(*traffic_socket.getsockname()[:2]) if traffic_socket else None
            self.admin_address = Address(*admin_socket.getsockname()[:2])

            self._running.register(self.config)
            self._read_secrets()
            await self._read_verdicts()
            await self.plane.start(traffic_socket)
            await self._admin.start(admin_socket)
            sockets.pop_all()

        traffic_url = f"http://{self.address}" if self.address else None
        log.info("listening", traffic=traffic_url, admin=f"http://{self.admin_address}")
        _log_warnings(self.config)
        self._tasks = [
            asyncio.create_task(_repeat(job, pause))
            for job, pause in (
                (self.keeper.run, RESTART_SECONDS),
                (self.scheduler.run, RESTART_SECONDS),
                (self.windows.tick, windows.TICK_SECONDS),
                (self.dispatcher.run, RESTART_SECONDS),
                (self.recorder.count, COUNT_SECONDS),
                (self.recorder.save, COUNT_SECONDS),
                (self.recorder.join, JOIN_SECONDS),
                (self._reread_secrets, SECRETS_SECONDS),
                (self._prune, PRUNE_SECONDS),
                (self._send_heartbeat, heartbeat.HEARTBEAT_SECONDS),
            )
        ]
        self._tasks.append(asyncio.create_task(self._wait_for_bank()))
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        self._running.release()
        await self.plane.drain(self.config.drain_timeout)
        await asyncio.wait(self._tasks)

        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(CLOSE_SECONDS):
                await self.recorder.stop()
        await self._admin.stop()
        await self.database.close()

    async def reload(self) -> None:
        async with self._reloading:
            try:
                config = await asyncio.to_thread(self._load)
                check_reloadable(self.config, config)
                await self.plane.reconfigure(config)
            except UserError as error:
                raise self._refuse_reload(str(error)) from None
            except Exception as error:  # Whatever a file holds, it must not end the process.
                log.exception("the configuration could not be read")
                raise self._refuse_reload(f"unexpected {type(error).__name__}; see the log") from None

            self.config, self.health.reload_error = config, None
            self.scheduler.reconfigure(config)
            self.keeper.reconfigure(config.bank)
            if self.blind:
                self.blind.reconfigure(config)
            await asyncio.to_thread(self._read_secrets)
            await asyncio.to_thread(self._running.register, config, is_reload=True)

        log.info("reloaded")
        _log_warnings(config)
        self._log_forecast()

    def doubted_targets(self) -> list[str]:
        return self.statuses.guarded

    def objection(self, target: str) -> Objection | None:
        view = self.statuses.view(target)
        if view is None or not view.guard_acts:
            return None
        by_hand = "An operator has blocked it for a while."
        reason = by_hand if view.is_blocked_by_hand else sentences.summary(view, self.keeper.bank)
        return Objection(reason, view.guard_action)

    def has_mismatch(self, target: str) -> bool:
        verdict = view.status.verdict if (view := self.statuses.view(target)) else None
        if verdict is None:
            return False
        return verdict.calls_for_guard or (
            verdict.identity is IdentityState.MISMATCH and not verdict.accepted
        )

    def takes_trial(self, target: str) -> bool:
        return self.scheduler.trials.take(target)

    def _refuse_reload(self, cause: str) -> UserError:
        self.health.reload_error = cause
        log.error("reload refused; the old configuration stays", cause=cause)
        return UserError(cause)

    def _blind_tests(self) -> "BlindTests | None":
        if self.config.blind is None:
            return None

        from servedby.blind.front import BlindTests  # Only now, so that most proxies never load it.

        return BlindTests(self.config, self.database, self.statuses, self.clock)

    def _read_secrets(self) -> None:
        """Those that requests are compared with. Their files may have been replaced."""
        self._probe_keys.read(self.config)
        if self.blind:
            self.blind.read_token()

    async def _read_verdicts(self) -> None:
        """Before the first request is taken, or a restart would let some pass a block."""
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(VERDICTS_WAIT_SECONDS):
                await self.statuses.refresh()

    async def _wait_for_bank(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(BANK_WAIT_SECONDS):
                await self.keeper.settled.wait()
        self.scheduler.start_probing()
        self._log_forecast()

    def _log_forecast(self) -> None:
        """It needs the bank and each target's past, to give the same figures as ``config check``."""
        history = {view.target.name: view.status.probe_size for view in self.statuses.views()}
        expected = forecast(self.config, self.keeper.bank, history)
        log.info(expected.summary)
        for warning in expected.warnings:
            log.warning(warning)

    async def _reread_secrets(self) -> None:
        await asyncio.to_thread(self._read_secrets)

    async def _prune(self) -> None:
        await retention.prune(self.database, self.clock.steady(), self.config.retention, self._started_at)

    async def _send_heartbeat(self) -> None:
        if self.config.heartbeat_url is not None:
            await heartbeat.beat(self.config.heartbeat_url)


async def _repeat(job: Callable[[], Awaitable[None]], pause: float) -> None:
    """Run a background job for ever. Its faults are logged, and never reach the data plane."""
    while True:
        try:
            await job()
        except StoreError:
            pass  # The database reports its own outages, once.
        except Exception:
            log.exception("a background job failed and will run again", job=job.__qualname__)
        await asyncio.sleep(pause)


def _bind(address: Address, key: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise UserError(f"{key}: cannot listen on {address}: {cause}") from None


def _log_warnings(config: Config) -> None:
    if config.listen is None:
        log.info("auditing only: `listen` is null, so there is no traffic port")
    if config.admin.public_url is None and config.admin.listen.is_wildcard:
        log.warning("links in alerts will not work until admin.public_url says where the status page is")
    for warning in failover_warnings(config):
        log.warning(warning)
