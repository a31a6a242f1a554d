"""Is a prefix that was sent moments ago billed as new, again and again?

The test is a CUSUM of log-likelihood ratios: that most hits are being lost, against the share of misses that
this target has had while all was well. Misses are assumed to be independent, except for a restart.
"""

import math

from msgspec import Struct

from servedby.conversations.counts import Prefix
from servedby.conversations.families import family_of
from servedby.detectors.alert import Alert, Proof
from servedby.detectors.base import Accepted, Context, Detector, Disputed, Finding, Observation, Topic
from servedby.detectors.traffic.cases import Case, OpenCase
from servedby.detectors.traffic.shares import groups_of, suspicion_in
from servedby.detectors.window import Labels, Sample, Window

LOST_SHARE = 0.5  # Of the hits. The test is quickest for this loss, and finds one from about half of it.
# Inside a tool loop, a vendor's own cache misses once in 500 requests. Honest misses come in runs, though.
LEAST_USUAL, MOST_USUAL = 0.06, 0.6
PAST_REQUESTS = 200  # The usual share is a moving average over about this many,
FIRST_REQUESTS = 12  # and starts as if this many had gone as at the vendor.

# Every request is a chance for a false ticket. So the odds that are needed grow with the number so far.
ODDS_A_REQUEST = 5000
MOST_COUNTED = 10_000

# When a provider restarts, every live conversation misses once. A ticket needs a second miss of one
# prefix, or more misses than that is likely to explain.
MISSES_AT_ONCE = 25
MOST_ROUTES = 32
UNCACHED_TO_TELL = 7

COLUMNS = ("Request", "Sent before", "Read from the cache", "Written to it", "Input")
_NEVER_CACHES = "No reply has reported any use of a cache, so repeated input seems to be billed in full."


class CacheMemory(Struct, frozen=True, omit_defaults=True):
    case: Case = Case()
    missed: tuple[int, ...] = ()  # The conversations of the case's latest misses.

    past: tuple[float, float] = (0.0, 0.0)  # Misses and requests, while no ticket stood.
    pending: tuple[int, int] = (0, 0)  # The same since the case began. They join the past if it ends quietly.
    counted: int = 0  # The requests that have joined it, up to `MOST_COUNTED`.

    caching: tuple[str, ...] = ()  # The routes that have reported a read or a write.
    uncached: int = 0  # Repeated prefixes, up to `UNCACHED_TO_TELL`, while there is no such route.


def step(memory: CacheMemory, seen: Observation, context: Context) -> Finding[CacheMemory]:
    cache = _Cache(memory, context)
    if isinstance(seen, Accepted):
        cache.case.accept()
    elif isinstance(seen, Window):
        for labels, sample in seen.samples():
            cache.note(labels, sample)

    alert = cache.alert()
    disputed = cache.case.claim() if alert else None
    limit = _NEVER_CACHES if cache.uncached >= UNCACHED_TO_TELL and not cache.caching else ""
    memory = cache.memory()
    return Finding(memory, alert, limit=limit, suspicion=suspicion_in(memory.case.shares), disputed=disputed)


class _Cache:
    """A working copy of the memory."""

    def __init__(self, memory: CacheMemory, context: Context) -> None:
        self._context = context
        self._past, self._pending, self._missed = memory.past, memory.pending, memory.missed
        self._counted, self.caching, self.uncached = memory.counted, memory.caching, memory.uncached
        self._open(memory.case)

    def memory(self) -> CacheMemory:
        past = (self._past, self._pending, self._counted)
        return CacheMemory(self.case.stored(), self._missed, *past, self.caching, self.uncached)

    def note(self, labels: Labels, sample: Sample) -> None:
        usage, prefix = sample.usage, sample.counts.prefix
        route = f"{labels.shape.api} {labels.shape.id_prefix} {labels.host}"
        if (usage.cached_tokens or usage.cache_write_tokens) and route not in self.caching:
            self.caching = (*self.caching, route)[-MOST_ROUTES:]

        if prefix is None or sample.counts.left_out:
            return
        if route not in self.caching:
            self.uncached = min(self.uncached + 1, UNCACHED_TO_TELL)
        if route not in self.caching or prefix.may_be_lost:
            return

        if not self.case.has_odd:
            self._missed = ()
        has_missed = prefix.is_missed(usage)
        if has_missed:
            self._note_miss(groups_of(labels), sample, prefix)
        else:
            self.case.note_ordinary(groups_of(labels))
        self._learn(has_missed)

    def alert(self) -> Alert | None:
        found = self.case.finding()
        is_repeated = len(set(self._missed)) < len(self._missed) or len(self._missed) >= MISSES_AT_ONCE
        if not (found and (is_repeated or self._context.standing)):
            return None

        summary = f"{found[0]} repeated a recent prefix, and were billed for it as new: {found[1]}."
        return self._context.alert(f"{summary} {self._cost()}", proof=Proof(COLUMNS, self.case.rows))

    def _open(self, case: Case) -> None:
        expected = FIRST_REQUESTS * family_of(self._context.policy.model).usual_misses
        usual = (self._past[0] + expected) / (self._past[1] + FIRST_REQUESTS)
        usual = min(max(usual, LEAST_USUAL), MOST_USUAL)
        of_miss, of_hit = math.log(1 + LOST_SHARE * (1 - usual) / usual), -math.log(1 - LOST_SHARE)
        needed = math.log(ODDS_A_REQUEST * (self._counted + FIRST_REQUESTS))
        self.case = OpenCase(case, self._context, of_hit / (of_hit + of_miss), needed / of_miss)

    def _note_miss(self, groups: tuple[str, ...], sample: Sample, prefix: Prefix) -> None:
        read, written = sample.usage.cached_tokens or 0, sample.usage.cache_write_tokens or 0
        lost = prefix.tokens - read
        rewritten = min(lost, written)
        self._missed = (*self._missed, prefix.conversation)[-MISSES_AT_ONCE:]
        self.case.note_odd(
            groups,
            f"the latest read {read:,} of {prefix.tokens:,} tokens from the cache",
            (sample.request_id, prefix.tokens, read, written, sample.usage.input_tokens),
            Disputed(
                uncached_tokens=sample.weight * (lost - rewritten), rewritten_tokens=sample.weight * rewritten
            ),
        )

    def _learn(self, has_missed: bool) -> None:
        misses, requests = self._pending[0] + has_missed, self._pending[1] + 1
        if self.case.finding():
            self._pending = (0, 0)
        elif self.case.is_building:
            self._pending = (misses, requests)
        else:
            kept = (1 - 1 / PAST_REQUESTS) ** requests
            self._past = (round(kept * self._past[0] + misses, 2), round(kept * self._past[1] + requests, 2))
            self._pending, self._counted = (0, 0), min(self._counted + requests, MOST_COUNTED)
            self._open(self.case.stored())

    def _cost(self) -> str:
        policy, total = self._context.policy, self.case.total
        tokens = total.uncached_tokens + total.rewritten_tokens
        so_far = f"So far that is {tokens:,} tokens"
        if policy.price is None or policy.price.cached_input is None:
            return f"{so_far}. Set `price`, with `cached_input` and `cache_write`, to see their cost."

        extra = policy.price.of(tokens, 0, 0, total.rewritten_tokens) - policy.price.of(tokens, 0, tokens)
        amount = f"{extra:,.2f}" if extra >= 0.1 else f"{extra:.4f}"
        money = f"{amount} {policy.currency}" if policy.currency else amount
        return f"{so_far}, which cost {money} more than reading them from the cache."


DETECTOR = Detector(
    kind="cache_misses",
    version=1,
    topic=Topic.TRAFFIC,
    memory=CacheMemory,
    step=step,
    advice=(
        "Send the provider the request ids, and ask it to keep each conversation on one account and host. "
        "`servedby report` shows what the lost cache has cost."
    ),
)
