"""What happens when a request is over: it is counted, and may be measured for the detectors."""

import functools
import time
from collections.abc import Callable
from http import HTTPStatus

import msgspec
import structlog
from multidict import CIMultiDictProxy

from servedby.config.schema import Config, Target
from servedby.conversations.kind import RequestKind, names_sub_agent, size_of
from servedby.detectors.window import Window, as_label
from servedby.dialects.base import Dialect
from servedby.dialects.follow_ups.app_request import ReplyFacts
from servedby.dialects.usage import Usage
from servedby.files import KIB, MIB
from servedby.http.retry_after import retry_after
from servedby.token_bucket import TokenBucket
from servedby.traffic.body import RequestBody
from servedby.traffic.faults import log_fault
from servedby.traffic.heads import RequestHead
from servedby.traffic.keys import key_header_names, offered_keys
from servedby.traffic.ledger import Ledger
from servedby.traffic.memory import Memory
from servedby.traffic.observer import Observer, observer_for
from servedby.traffic.outcomes import RequestOutcome, Route
from servedby.traffic.sampling.measure import Measurement, Measurer, Recorded, without_keys
from servedby.traffic.sampling.pins import pin_of, takers
from servedby.traffic.sampling.recent import RecentRequests
from servedby.traffic.sampling.sampler import Sampler
from servedby.traffic.sampling.worker import Worker
from servedby.traffic.tally import Tally
from servedby.units import BYTES_A_TOKEN

log = structlog.get_logger()

# Above this, no more requests are copied for measuring, so that the rest is left for reading replies.
MOST_BYTES_FOR_COPIES = 32 * MIB

# A request this long is measured even when the journal has no room for a sample, so that its conversation
# can be followed. Measuring a shorter one costs more than forwarding it, so those are rationed.
LONG_REQUEST_BYTES = 16 * KIB
SHORT_REQUESTS = TokenBucket(500, rate=20)

_UNREADABLE_REPLIES = "their replies can't be read"
_LONGER_THAN_ALLOWED = "they are longer than follow_up.max_input_tokens"

IsProbeKey = Callable[[str, str, str], bool | None]  # Upstream, model and an app's key. None: no probe key.


class Exchange(msgspec.Struct):
    """One request's facts, filled in as it goes."""

    started_at: float
    upstream: str = ""
    route: str = Route.OTHER
    dialect: Dialect | None = None
    model: str = ""
    may_run_model: bool = False  # Only such requests count for incidents and for the statement.
    accepted: bool = False  # The upstream answered with a success or an upgrade.
    # A hang-up cancels the handler, which leaves this as it is.
    outcome: RequestOutcome = RequestOutcome.CANCELLED
    told_to_wait: float | None = None  # Seconds, after a 429.
    spare: Target | None = None  # After a failover.
    observer: Observer | None = None
    head: RequestHead | None = None  # As sent to `upstream`: after a failover, with the spare's key.
    body: RequestBody | None = None
    is_copied: bool = False  # So that it can be measured.


class Watcher:
    def __init__(self, config: Config, ledger: Ledger, memory: Memory, is_probe_key: IsProbeKey) -> None:
        self._ledger = ledger
        self._memory = memory
        self.recent = RecentRequests(memory)
        self.worker = Worker(memory)
        self._samplers: dict[str, Sampler] = {}  # By target.
        self._subjects: dict[str, object] = {}  # What each of them has sampled.
        self._short_full_at = 0.0
        self._rate_limits: dict[tuple[str, bool], float] = {}  # By upstream, and whether probes use the key.
        self._is_probe_key = is_probe_key
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self._targets: dict[tuple[str, str], list[Target]] = {}
        for target in config.targets:
            self._targets.setdefault((target.upstream, target.model), []).append(target)
        self._audited_upstreams = {upstream for upstream, _ in self._targets}

        # What one endpoint replied says nothing of another, and its requests must go to no other.
        self.recent.hold_for({})
        self.worker.measurer = Measurer()
        self._configured_at = time.monotonic()
        subjects: dict[str, object] = {
            each.name: (config.upstreams[each.upstream].url, each.model, pin_of(each.body.get("provider")))
            for each in config.targets
        }
        self._samplers = {
            name: self._samplers[name] if self._subjects.get(name) == subject else Sampler()
            for name, subject in subjects.items()
        }
        self._subjects = subjects

        self._key_headers = {name: key_header_names([each]) for name, each in config.upstreams.items()}
        self._warned: set[str] = set()

    def take_window(self, target: str) -> Window | None:
        sampler = self._samplers.get(target)
        return sampler.take_window() if sampler else None

    def take_rate_limit(self, upstream: str, *, of_probe_key: bool) -> float | None:
        return self._rate_limits.pop((upstream, of_probe_key), None)

    def started(self) -> None:
        self._ledger.in_flight += 1

    def sending(self, exchange: Exchange, body: RequestBody) -> None:
        """Copy a request that may be measured. A long one may not have named its model yet."""
        exchange.body = body
        if not (exchange.upstream in self._audited_upstreams and _calls_model(exchange)):
            return
        if exchange.model and not self._is_wanted(exchange, body):
            return

        if self._memory.used < MOST_BYTES_FOR_COPIES:
            exchange.is_copied = True
            body.keep_copy()
        else:
            self.worker.dropped += 1

    def replying(self, exchange: Exchange, status: int, headers: CIMultiDictProxy[str]) -> Observer | None:
        """Return what must be fed the reply."""
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            exchange.told_to_wait = retry_after(headers, time.time()) or 0.0

        observer = exchange.observer = observer_for(
            exchange.dialect, exchange.route, status, headers, self._memory
        )
        exchange.is_copied &= (exchange.upstream, exchange.model) in self._targets
        if observer:
            observer.keeps_copy = exchange.is_copied
        return observer

    def finished(self, exchange: Exchange) -> None:
        """Never raises, and one step's fault does not cost us the next."""
        self._ledger.in_flight -= 1
        head, names = exchange.head, self._key_headers.get(exchange.upstream, ())
        keys = tuple(offered_keys(head.headers, names, head.target)) if head else ()
        try:
            self._record(exchange, keys)
        except Exception as error:
            log_fault("recording a request", error)

        try:
            # A key that the upstream refused says nothing about how apps are served.
            if exchange.accepted and keys and not self._has_probe_key(exchange, keys):
                self._note_foreign_key(exchange.upstream)
            if exchange.told_to_wait is not None:
                limited = exchange.upstream, self._has_probe_key(exchange, keys or ("",))
                self._rate_limits[limited] = max(exchange.told_to_wait, self._rate_limits.get(limited, 0.0))
        except Exception as error:
            log_fault("comparing keys", error)

    def _is_wanted(self, exchange: Exchange, body: RequestBody) -> bool:
        targets = self._targets.get((exchange.upstream, exchange.model), ())
        if not targets or any(self._samplers[each.name].has_room() for each in targets):
            return bool(targets)

        length = exchange.head.headers.get("Content-Length") if exchange.head else None
        if length is None or body.encoding or int(length) >= LONG_REQUEST_BYTES:
            return True

        if SHORT_REQUESTS.left(self._short_full_at, exchange.started_at) < 1:
            return False
        self._short_full_at = SHORT_REQUESTS.take(self._short_full_at, exchange.started_at)
        return True

    def _record(self, exchange: Exchange, keys: tuple[str, ...]) -> None:
        tally = self._ledger.tally(exchange.upstream, exchange.model, accepted=exchange.accepted)
        observer, seconds = exchange.observer, time.monotonic() - exchange.started_at
        if observer:
            observer.close()
            exchange.outcome = observer.judge(exchange.outcome)
            tally.unobserved += observer.gave_up
            tally.add_usage(observer.reply.usage)
            if observer.first_token_at:
                tally.first_token.add(observer.first_token_at - exchange.started_at)
            if observer.reply.model:
                tally.add_reported(as_label(without_keys(observer.reply.model, keys)))

        tally.requests[exchange.route, exchange.outcome] += 1
        is_ok = exchange.outcome is RequestOutcome.OK
        if is_ok and exchange.route is not Route.WEBSOCKET:
            tally.duration.add(seconds)
        if exchange.may_run_model:
            tally.add_call(exchange.outcome, accepted=exchange.accepted)
            tally.unreported += exchange.accepted and not observer  # Such as a WebSocket, or a compaction.
        if not (observer and _calls_model(exchange)):
            return

        if is_ok:
            tally.add_speed(observer.reply.usage, seconds)
        lacks_usage = _lacks_usage(observer.reply.usage)
        tally.unreported += lacks_usage
        if not ((is_ok or lacks_usage) and self._measure(exchange, observer, keys, tally)):
            self._note_unmeasured(exchange, observer, tally)

    def _measure(self, exchange: Exchange, observer: Observer, keys: tuple[str, ...], tally: Tally) -> bool:
        """Return whether the worker has taken it."""
        dialect, head, body = exchange.dialect, exchange.head, exchange.body
        targets = self._targets.get((exchange.upstream, exchange.model))
        if not (exchange.is_copied and dialect and head and body and targets) or observer.gave_up:
            return False

        recorded = Recorded(
            dialect,
            exchange.model,
            body.sent_copy() or b"",
            observer.body or observer.reply,
            exchange.started_at,
            time.monotonic(),
            upstream=exchange.upstream,
            tokenizer=next((each.tokenizer for each in targets if each.tokenizer), None),
            request_size=body.size,
            request_id=observer.request_id or "",
            keys=keys,
            is_sub_agent=names_sub_agent(head.headers),
            is_from_codex=head.headers.get("originator", "").startswith("codex"),
        )
        samplers = {each.name: self._samplers[each.name] for each in targets}
        done = functools.partial(self._note_measured, exchange, observer, tally, targets, samplers)
        return self.worker.offer(recorded, body.encoding, done)

    def _note_unmeasured(self, exchange: Exchange, observer: Observer, tally: Tally) -> None:
        usage, estimate = observer.reply.usage, exchange.body.size // BYTES_A_TOKEN if exchange.body else 0
        if _lacks_usage(usage):
            tally.add_estimate(estimate, observer.estimated_output_tokens)
        if exchange.outcome is not RequestOutcome.OK or exchange.dialect is None:
            return

        targets = self._targets.get((exchange.upstream, exchange.model), ())
        tokens = usage.input_tokens or estimate
        if observer.gave_up:  # A relay could hide a swap in such replies, so no follow-up speaks for them.
            kind = RequestKind(exchange.dialect.api, size=size_of(tokens))
            for target in targets:
                self._samplers[target.name].add_input(kind, _UNREADABLE_REPLIES, tokens)
        elif len(targets) == 1:  # Among several, it is not known to whose host it was pinned.
            self._samplers[targets[0].name].add_unmeasured(tokens)

    def _note_measured(
        self,
        exchange: Exchange,
        observer: Observer,
        tally: Tally,
        targets: list[Target],
        samplers: dict[str, Sampler],
        recorded: Recorded,
        measured: Measurement | None,
    ) -> None:
        """The targets and their samplers are as they were when the exchange ended."""
        if measured is None:
            self._note_unmeasured(exchange, observer, tally)
            return

        labels, sample = measured.labels, measured.sample
        if _lacks_usage(observer.reply.usage):
            tally.add_estimate(measured.input_tokens, measured.output_tokens)
        if exchange.outcome is not RequestOutcome.OK:
            return
        if measured.is_checked:
            tally.add_check(sample.reply.calls, is_unusable=sample.reply.damage is not None)

        names = takers({each.name: pin_of(each.body.get("provider")) for each in targets}, measured.pin)
        for target in (each for each in targets if each.name in names):
            limit = target.follow_up and target.follow_up.max_input_tokens
            bar = measured.bar or (_LONGER_THAN_ALLOWED if limit and measured.input_tokens > limit else "")
            samplers[target.name].add(labels, sample, bar, measured.input_tokens)

            if exchange.head and not bar and exchange.started_at > self._configured_at:
                facts = ReplyFacts(sample.usage, labels.shape, labels.model or None)
                self.recent.add(target.name, labels.kind, exchange.head, recorded.request, facts)

    def _has_probe_key(self, exchange: Exchange, keys: tuple[str, ...]) -> bool:
        """If probes have no key, nothing shows that the upstream tells them from apps."""
        return any(self._is_probe_key(exchange.upstream, exchange.model, key) is not False for key in keys)

    def _note_foreign_key(self, upstream: str) -> None:
        self._ledger.note_foreign_key(upstream)
        if upstream not in self._warned:
            self._warned.add(upstream)
            log.warning("apps use a key other than the probes'; a relay may route by key", upstream=upstream)


def _calls_model(exchange: Exchange) -> bool:
    return exchange.dialect is not None and exchange.route == exchange.dialect.api


def _lacks_usage(usage: Usage) -> bool:
    """Some relays report zeros when they don't count."""
    return not (usage.input_tokens or usage.output_tokens)
