"""What happens when a request is over: it is counted, and may be sampled for the detectors."""

import time
from collections.abc import Callable
from http import HTTPStatus

import msgspec
import structlog
from multidict import CIMultiDictProxy

from servedby.config.schema import Config, Target
from servedby.detectors.window import LONGEST_LABEL, Window
from servedby.dialects.app_request import ReplyFacts
from servedby.dialects.base import Dialect
from servedby.dialects.usage import Usage
from servedby.files import MIB
from servedby.http.retry_after import retry_after
from servedby.traffic.body import RequestBody
from servedby.traffic.faults import log_fault
from servedby.traffic.heads import RequestHead
from servedby.traffic.keys import SHORTEST_KEY, key_header_names, offered_keys
from servedby.traffic.ledger import Ledger
from servedby.traffic.memory import Memory
from servedby.traffic.observer import Observer, observer_for
from servedby.traffic.outcomes import RequestOutcome, Route
from servedby.traffic.sampling.measure import measure
from servedby.traffic.sampling.recent import RecentRequests
from servedby.traffic.sampling.sampler import Sampler

log = structlog.get_logger()

# Above this, no more requests are copied for samples, so that the rest is left for reading replies.
MOST_BYTES_FOR_SAMPLES = 16 * MIB

IsProbeKey = Callable[[str, str, str], bool | None]  # Upstream, model and an app's key. None: no probe key.


class Passage(msgspec.Struct):
    """One request's facts, filled in as it goes."""

    started_at: float
    upstream: str = ""
    route: str = Route.OTHER
    dialect: Dialect | None = None
    model: str = ""
    accepted: bool = False  # The upstream answered with a success or an upgrade.
    # A hang-up cancels the handler, which leaves this as it is.
    outcome: RequestOutcome = RequestOutcome.CANCELLED
    spare: Target | None = None  # After a failover.
    observer: Observer | None = None
    head: RequestHead | None = None  # As sent to `upstream`: after a failover, with the spare's key.
    copied: RequestBody | None = None  # The request, if the exchange may be sampled,
    sampler: Sampler | None = None  # and what takes the sample, once it is chosen.


class Watcher:
    def __init__(self, config: Config, ledger: Ledger, memory: Memory, is_probe_key: IsProbeKey) -> None:
        self._ledger = ledger
        self._memory = memory
        self.recent = RecentRequests(memory)
        self._samplers: dict[tuple[str, str], Sampler] = {}
        self._urls: dict[str, str] = {}
        self._rate_limits: dict[str, float] = {}
        self._is_probe_key = is_probe_key
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        audited = {(target.upstream, target.model) for target in config.targets}

        # What one endpoint replied says nothing of another, and its requests must go to no other.
        self.recent.hold_for(())
        self._configured_at = time.monotonic()
        urls = {name: str(upstream.url) for name, upstream in config.upstreams.items()}
        kept = {key: each for key, each in self._samplers.items() if self._urls[key[0]] == urls.get(key[0])}
        self._samplers, self._urls = {key: kept.get(key) or Sampler() for key in audited}, urls
        self._sampled_upstreams = {upstream for upstream, _ in audited}

        self._key_headers = {name: key_header_names([each]) for name, each in config.upstreams.items()}
        self._warned: set[str] = set()

    def take_window(self, upstream: str, model: str) -> Window | None:
        sampler = self._samplers.get((upstream, model))
        return sampler.take_window() if sampler else None

    def take_rate_limit(self, upstream: str) -> float | None:
        return self._rate_limits.pop(upstream, None)

    def started(self) -> None:
        self._ledger.in_flight += 1

    def sending(self, passage: Passage, body: RequestBody) -> None:
        """Copy a request that may be sampled. A long one may not have named its model yet."""
        sampler = self._samplers.get((passage.upstream, passage.model))
        may_be_chosen = sampler.has_room() if sampler else not passage.model
        may_be_chosen = may_be_chosen or self.recent.wants(passage.upstream, passage.model)
        has_memory = self._memory.used < MOST_BYTES_FOR_SAMPLES
        if (
            may_be_chosen
            and has_memory
            and passage.upstream in self._sampled_upstreams
            and _calls_model(passage)
        ):
            passage.copied = body
            body.keep_copy()

    def replying(self, passage: Passage, status: int, headers: CIMultiDictProxy[str]) -> Observer | None:
        """Return what must be fed the reply."""
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            wait = retry_after(headers, time.time()) or 0.0
            self._rate_limits[passage.upstream] = max(wait, self._rate_limits.get(passage.upstream, 0.0))

        observer = passage.observer = observer_for(
            passage.dialect, passage.route, status, headers, self._memory
        )
        sampler = self._samplers.get((passage.upstream, passage.model))
        if observer and sampler and passage.copied and sampler.choose(passage.copied.size):
            passage.sampler, observer.keeps_copy = sampler, True
        return observer

    def finished(self, passage: Passage) -> None:
        """Never raises, and one step's fault does not cost us the next."""
        self._ledger.in_flight -= 1
        head, names = passage.head, self._key_headers.get(passage.upstream, ())
        keys = offered_keys(head.headers, names, head.target) if head else []
        try:
            self._record(passage, keys)
        except Exception as error:
            log_fault("recording a request", error)

        try:
            # A key that the upstream refused says nothing about how apps are served.
            if passage.accepted:
                self._compare_key(passage.upstream, passage.model, keys)
        except Exception as error:
            log_fault("comparing keys", error)

    def _record(self, passage: Passage, keys: list[str]) -> None:
        tally = self._ledger.tally(passage.upstream, passage.model, accepted=passage.accepted)

        reported = ""
        if observer := passage.observer:
            observer.close()
            passage.outcome = observer.judge(passage.outcome)
            tally.unobserved += observer.gave_up
            if observer.usage:
                tally.add_usage(observer.usage)
            if observer.first_token_at:
                tally.first_token.add(observer.first_token_at - passage.started_at)
            if observer.model:
                tally.add_reported(reported := _as_label(observer.model, keys))

        tally.requests[passage.route, passage.outcome] += 1
        tally.accepted += passage.accepted
        if passage.outcome is RequestOutcome.OK and passage.route is not Route.WEBSOCKET:
            tally.duration.add(time.monotonic() - passage.started_at)
            self._sample(passage, reported)

    def _sample(self, passage: Passage, reported: str) -> None:
        if sampler := self._samplers.get((passage.upstream, passage.model)):
            sampler.count()

        dialect, body, reply = passage.dialect, passage.copied, passage.observer
        if not (dialect and body and reply and passage.head) or reply.gave_up:
            return

        facts = ReplyFacts(reply.usage or Usage(), reply.shape, reported or None)
        if passage.started_at > self._configured_at:
            self.recent.add(passage.upstream, passage.model, dialect.api, passage.head, body, facts)
        if passage.sampler:
            request = body.copy() or b""
            sample = measure(dialect, passage.model, request, body.size, reply, reported)
            passage.sampler.add(
                *sample, inflated_by=max(len(request) - body.size, 0), reply_bytes=reply.copy_size
            )

    def _compare_key(self, upstream: str, model: str, keys: list[str]) -> None:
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


def _calls_model(passage: Passage) -> bool:
    return passage.dialect is not None and passage.route == passage.dialect.api


def _as_label(reported: str, keys: list[str]) -> str:
    """An upstream's words, fit for metrics and the journal."""
    for key in keys:
        if len(key) >= SHORTEST_KEY:
            reported = reported.replace(key, "[key]")
    label = reported[:LONGEST_LABEL]
    return label if label.isprintable() else "".join(filter(str.isprintable, label))
