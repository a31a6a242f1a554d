"""Which alerts stand for this replica of the proxy itself."""

from collections.abc import Iterator

import structlog

from servedby.alerts.groups import AlertGroup
from servedby.alerts.kinds import ProxyKind
from servedby.audit.clock import Clock
from servedby.audit.status import Difference
from servedby.audit.status_cache import StatusCache
from servedby.bank.keeper import BankKeeper
from servedby.config.values import Duration
from servedby.detectors.alert import Alert, Severity
from servedby.store.database import Database

log = structlog.get_logger()

DATABASE_GRACE_SECONDS = 120.0  # A database that restarts is not worth a ticket.
BANK_GRACE_SECONDS = 600.0  # Time to download and fit a bank.
ROLLOUT_GRACE_SECONDS = 600.0  # Replicas get a new configuration one after another.
DELIVERY_GRACE_SECONDS = 1800.0  # Notices are kept, so a service's short outage loses none.

STALE_AFTER_REFRESHES = 3
MOST_NAMES = 5  # The most targets that one sentence names.

_DIFFERENCES = {Difference.SETTINGS: ProxyKind.SETTINGS_DIFFER, Difference.BANK: ProxyKind.BANK_DIFFERS}


class Health:
    def __init__(self, database: Database, statuses: StatusCache, keeper: BankKeeper, clock: Clock) -> None:
        self._database = database
        self._statuses = statuses
        self._keeper = keeper
        self._clock = clock
        self._since: dict[ProxyKind, float] = {}

        self.reload_error: str | None = None
        self.undelivered_notices = 0
        self.failed_notices = 0  # The undelivered notices that have been tried at least once.

    def alerts(self) -> list[Alert]:
        """All that stands now, also what is too new to be worth a ticket."""
        found, now = dict(self._faults()), self._clock.now()
        for kind in (found.keys() - self._since.keys()) & set(_DIFFERENCES.values()):
            log.warning("this replica differs from another", detail=found[kind])

        self._since = {kind: self._since.get(kind, now) for kind in found}
        return [Alert(kind.value, Severity.TICKET, self._since[kind], summary=found[kind]) for kind in found]

    def groups(self) -> list[AlertGroup]:
        groups = [AlertGroup(alert.kind, (alert,), self._is_due(alert)) for alert in self.alerts()]
        if self._keeper.bank is None:  # Its age is not known yet, so a restart must not resolve that ticket.
            unknown = Alert(ProxyKind.BANK_STALE.value, Severity.TICKET, self._clock.now())
            groups.append(AlertGroup(unknown.kind, (unknown,), is_due=False))
        return groups

    def _is_due(self, alert: Alert) -> bool:
        if alert.kind == ProxyKind.BANK_STALE:
            return self._keeper.error is not None  # A proxy that was switched off has yet to try.

        grace = {
            ProxyKind.DATABASE_DOWN: DATABASE_GRACE_SECONDS,
            ProxyKind.BANK_MISSING: BANK_GRACE_SECONDS,
            ProxyKind.SETTINGS_DIFFER: ROLLOUT_GRACE_SECONDS,
            # Each replica fetches a new bank at its own time.
            ProxyKind.BANK_DIFFERS: self._statuses.config.bank.refresh + BANK_GRACE_SECONDS,
            ProxyKind.NOTICES_UNDELIVERED: DELIVERY_GRACE_SECONDS,
        }.get(ProxyKind(alert.kind))
        return grace is None or self._clock.now() - alert.since > grace

    def _faults(self) -> Iterator[tuple[ProxyKind, str]]:
        if error := self._database.error:
            kind = ProxyKind.DATABASE_CORRUPT if self._database.is_corrupt else ProxyKind.DATABASE_DOWN
            yield kind, f"Traffic flows, but nothing is audited: {error}"

        keeper, now = self._keeper, self._clock.now()
        stale_after = max(STALE_AFTER_REFRESHES * self._statuses.config.bank.refresh, BANK_GRACE_SECONDS)
        if keeper.bank is None:
            cause = keeper.error or "still loading"
            yield ProxyKind.BANK_MISSING, f"Drift is watched, but identity can't be judged: {cause}"
        elif (age := now - (keeper.checked_at or now)) > stale_after:
            cause = keeper.error or "trying now"
            yield ProxyKind.BANK_STALE, f"The bank was last refreshed {Duration(age)} ago: {cause}"

        if self.reload_error is not None:
            yield (
                ProxyKind.RELOAD_FAILED,
                f"The reload failed, so the old configuration is still in use: {self.reload_error}",
            )
        if self.failed_notices:
            yield ProxyKind.NOTICES_UNDELIVERED, "A notifier is failing. Its notices are kept and retried."
        yield from self._differences()

    def _differences(self) -> Iterator[tuple[ProxyKind, str]]:
        views = self._statuses.views()
        for difference, kind in _DIFFERENCES.items():
            names = [view.target.name for view in views if view.difference is difference]
            if names and (self._keeper.bank or difference is not Difference.BANK):
                listed = ", ".join(names[:MOST_NAMES]) + (" and more" if len(names) > MOST_NAMES else "")
                yield (
                    kind,
                    f"Another replica audits {listed}. The two replicas differ in their {difference}.",
                )
