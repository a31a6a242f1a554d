"""The state of the proxy as a whole, and the faults that follow from it."""

from collections.abc import Iterator

import msgspec

from servedby.alerts.incidents import Fault, Incident, fault_incident
from servedby.config.values import Duration

BANK_GRACE_SECONDS = 600.0  # Time to download and fit a bank on a cold start.
STALE_AFTER_REFRESHES = 3


class BankHealth(msgspec.Struct, frozen=True):
    digest: str
    scorer: str
    models: int
    checked_at: float | None  # When its source last answered.


class Health(msgspec.Struct, frozen=True):
    now: float
    uptime: float
    bank: BankHealth | None
    bank_error: str | None
    bank_refresh: float
    database_error: str | None
    corrupt_databases: int
    reload_error: str | None
    undelivered_notices: int

    def incidents(self) -> Iterator[Incident]:
        if self.bank is None:
            detail = f"Drift is watched, but identity can't be judged: {self.bank_error or 'still loading'}"
            yield fault_incident(Fault.BANK_MISSING, detail, ripe=self.uptime > BANK_GRACE_SECONDS)
        elif (age := self.now - (self.bank.checked_at or self.now)) > self._stale_after:
            detail = f"The bank was last refreshed {Duration(age)} ago: {self.bank_error or 'trying now'}"
            yield fault_incident(Fault.BANK_STALE, detail, ripe=self.bank_error is not None)

        if self.reload_error is not None:
            yield fault_incident(Fault.RELOAD_FAILED, f"The old configuration stays: {self.reload_error}")
        if self.corrupt_databases:
            yield fault_incident(Fault.DATABASE_CORRUPT, str(self.database_error))

    @property
    def _stale_after(self) -> float:
        return max(STALE_AFTER_REFRESHES * self.bank_refresh, BANK_GRACE_SECONDS)
