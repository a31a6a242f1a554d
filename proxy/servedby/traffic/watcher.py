"""What happens when a request is over: it is counted, and what it revealed is reported."""

import time
from collections.abc import Callable

import msgspec
import structlog
from multidict import CIMultiDictProxy

from servedby.config.schema import Config
from servedby.dialects.base import Dialect
from servedby.traffic.claims import Claims
from servedby.traffic.faults import log_fault
from servedby.traffic.heads import RequestHead
from servedby.traffic.keys import key_header_names, offered_keys
from servedby.traffic.ledger import Ledger
from servedby.traffic.observer import Observer
from servedby.traffic.outcomes import Outcome, Route

log = structlog.get_logger()

OnClaimChange = Callable[[str, str, str], None]  # The upstream, the model, and what changed in words.
IsProbeKey = Callable[[str, str, str], bool | None]  # Upstream, model and an app's key. None: no probe key.


class Passage(msgspec.Struct):
    """One request's facts, filled in as it goes."""

    started_at: float
    upstream: str = ""
    route: str = Route.OTHER
    dialect: Dialect | None = None
    model: str = ""
    accepted: bool = False  # The upstream answered with a success or an upgrade.
    outcome: Outcome = Outcome.CANCELLED  # A hang-up cancels the handler, which leaves this as it is.
    observer: Observer | None = None
    head: RequestHead | None = None  # As sent to `upstream`: after a failover, with the spare's key.


class Watcher:
    def __init__(
        self, config: Config, ledger: Ledger, on_claim_change: OnClaimChange, is_probe_key: IsProbeKey
    ) -> None:
        self._ledger = ledger
        self._on_claim_change = on_claim_change
        self._is_probe_key = is_probe_key
        self._claims: dict[tuple[str, str], Claims] = {}
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        audited = {(target.upstream, target.model) for target in config.targets}
        self._claims = {key: self._claims.get(key) or Claims() for key in audited}
        self._key_headers = {name: key_header_names([each]) for name, each in config.upstreams.items()}
        self._warned: set[str] = set()

    def started(self) -> None:
        self._ledger.in_flight += 1

    def finished(self, passage: Passage, request_headers: CIMultiDictProxy[str]) -> None:
        """Never raises, and one step's fault does not cost us the next."""
        self._ledger.in_flight -= 1
        try:
            self._count(passage)
            self._notice_claims(passage)
        except Exception as error:
            log_fault("recording a request", error)

        try:
            # A key that the upstream refused says nothing about how apps are served.
            if passage.accepted:
                self._compare_key(passage.upstream, passage.model, request_headers)
        except Exception as error:
            log_fault("comparing keys", error)

    def _count(self, passage: Passage) -> None:
        tally = self._ledger.tally(passage.upstream, passage.model, accepted=passage.accepted)

        outcome = passage.outcome
        if observer := passage.observer:
            observer.close()
            outcome = observer.judge(outcome)
            tally.unobserved += observer.gave_up
            if observer.usage:
                tally.add_usage(observer.usage)
            if observer.first_token_at:
                tally.first_token.add(observer.first_token_at - passage.started_at)

        tally.requests[passage.route, outcome] += 1
        tally.accepted += passage.accepted
        if outcome is Outcome.OK and passage.route is not Route.WEBSOCKET:
            tally.duration.add(time.monotonic() - passage.started_at)

    def _notice_claims(self, passage: Passage) -> None:
        claims, observer = self._claims.get((passage.upstream, passage.model)), passage.observer
        if claims and observer and (change := claims.notice(observer.model, observer.system_fingerprint)):
            self._on_claim_change(passage.upstream, passage.model, change)

    def _compare_key(self, upstream: str, model: str, headers: CIMultiDictProxy[str]) -> None:
        keys = offered_keys(headers, self._key_headers.get(upstream, ()))
        for key in keys:
            if self._is_probe_key(upstream, model, key) is not False:
                return

        if keys:
            self._ledger.note_foreign_key(upstream)
            if upstream not in self._warned:
                self._warned.add(upstream)
                log.warning(
                    "apps use a key other than the probes'; a relay may route by key", upstream=upstream
                )
