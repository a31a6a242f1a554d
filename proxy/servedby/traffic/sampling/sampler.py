"""Gathers a target's measurements into windows. While traffic is light, every exchange becomes a sample."""

import time
from collections import Counter, deque
from collections.abc import Callable

from msgspec.structs import replace

from servedby.conversations.kind import RequestKind, size_of
from servedby.detectors.window import MOST_SAMPLES, KindInput, Labels, Sample, Window
from servedby.token_bucket import TokenBucket
from servedby.traffic.sampling.surprises import Surprises

# Samples are journaled. Past a first burst, a busy target stores about a megabyte of them a day.
SAMPLES = TokenBucket(MOST_SAMPLES, rate=1 / 30)

# After a surprise, the next exchanges all become samples, whatever they show, so that shares stay unbiased.
CLOSER_LOOK = 150
RESERVE = TokenBucket(MOST_SAMPLES, rate=1 / 30)


class Sampler:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._full_at = self._reserve_full_at = 0.0
        self._surprises = Surprises()
        self._to_look_at = 0
        self._since_sample = 0

        self._requests = 0
        self._samples: deque[tuple[Labels, Sample]] = deque(maxlen=MOST_SAMPLES)
        self._inputs: dict[tuple[RequestKind, str], tuple[int, int]] = {}
        self._unmeasured = Counter[int]()  # Input tokens, by size.

    def has_room(self) -> bool:
        return self._to_look_at > 0 or SAMPLES.left(self._full_at, self._clock()) >= 1

    def add_unmeasured(self, input_tokens: int) -> None:
        """Its input is put down to the kind of the next request of its size that is measured."""
        self._requests += 1
        self._since_sample += 1
        self._unmeasured[size_of(input_tokens)] += input_tokens

    def add_input(self, kind: RequestKind, bar: str, input_tokens: int) -> None:
        self._requests += 1
        self._since_sample += 1
        requests, tokens = self._inputs.get((kind, bar), (0, 0))
        self._inputs[kind, bar] = (requests + 1, tokens + input_tokens)

    def add(self, labels: Labels, sample: Sample, bar: str, input_tokens: int) -> None:
        self.add_input(labels.kind, bar, input_tokens + self._unmeasured.pop(labels.kind.size, 0))
        now, is_rare_jump = self._clock(), self._surprises.is_rare_jump(sample)
        is_surprise = self._surprises.note(labels, sample)
        if is_rare_jump:
            self._look_closer(now)

        if self._to_look_at:
            self._to_look_at -= 1
            self._reserve_full_at = RESERVE.take(self._reserve_full_at, now)
            self._keep(labels, sample, 1)
        elif self.has_room():
            self._full_at = SAMPLES.take(self._full_at, now)
            self._keep(labels, sample, self._since_sample)

        if is_surprise:
            self._look_closer(now)

    def take_window(self) -> Window | None:
        """None while there is no sample. The requests then count toward the next window."""
        if not self._samples:
            return None

        inputs = [KindInput(*key, *counts) for key, counts in self._inputs.items()]
        window = Window.of(self._requests, list(self._samples), inputs)
        self._requests = 0
        self._samples.clear()
        self._inputs.clear()
        return window

    def _keep(self, labels: Labels, sample: Sample, weight: int) -> None:
        self._samples.append((labels, replace(sample, weight=weight)))
        self._since_sample = 0

    def _look_closer(self, now: float) -> None:
        """While ordinary samples would do as well, the reserve is saved."""
        if SAMPLES.left(self._full_at, now) < CLOSER_LOOK:
            self._to_look_at = min(CLOSER_LOOK, int(RESERVE.left(self._reserve_full_at, now)))
