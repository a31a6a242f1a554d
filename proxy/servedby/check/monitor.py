"""The detectors of ``serve``, for a command that has no schedule and no journal."""

import dataclasses
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from servedby.bank.bank import Bank
from servedby.detectors import identity, monitor
from servedby.detectors.alert import Alert
from servedby.detectors.base import Answer, Context, Observation, Policy
from servedby.fingerprint.drift import ROUNDS_IN_A_YEAR
from servedby.fingerprint.identity import Identity, IdentityState, Share
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.packing import Packed, pack
from servedby.fingerprint.reading import Reading, are_alike, read, with_twins

# With no schedule to go by: one false alarm in a year of hourly probes.
FALSE_ALARM_RATE = 1 / ROUNDS_IN_A_YEAR

# So many of the latest answers are read together.
ANSWERS_READ = 12


class OneOffMonitor:
    def __init__(self, bank: Bank, expect: str | None, *, sets_reasoning: bool = False) -> None:
        # Identity is the only verdict here that could be a false alarm, so it gets the whole rate.
        rate = FALSE_ALARM_RATE / identity.DETECTOR.share
        policy = Policy(expect, rate, checks_context=True, sets_reasoning=sets_reasoning)
        self._bank = bank
        self._context = Context(0.0, 0, policy, bank.scorer)
        self._state = monitor.change_bank(monitor.MonitorState(), self._context).state
        self._whole: list[Packed] = []
        self._drafts: list[Packed] = []
        self.is_shifted = False  # Some answers were asked for at an effort that the bank lacks for the model.

    @property
    def reading(self) -> Reading | None:
        """What the bank makes of the latest answers together. Possible drafts count only if no other came."""
        latest = (self._whole or self._drafts)[-ANSWERS_READ:]
        scorer, expect = self._bank.scorer, self._context.policy.expect
        return with_twins(read(latest, scorer), scorer, expect) if latest else None

    @property
    def identity(self) -> Identity:
        """No more answers will come to settle a doubt, so a match must agree with the reading too."""
        verdict = self._state.verdict
        share, interval = verdict.foreign_share, verdict.foreign_interval
        found = Identity(
            verdict.identity,
            verdict.expected,
            suspect=verdict.suspected,
            foreign_share=Share(share, *interval) if share is not None and interval else None,
            is_clear=verdict.clear_mismatch,
            is_unusual=verdict.unusual,
        )

        reading = self.reading if found.state is IdentityState.MATCH else None
        if reading is None or are_alike(found.expected, reading.label, self._bank.scorer):
            return found
        suspect = reading.label if reading.family else None
        return replace(found, state=IdentityState.UNDECIDED, suspect=suspect, is_unusual=suspect is None)

    def alert(self, kind: str) -> Alert | None:
        return self._state.verdict.alert(kind)

    def add_round(
        self, answers: Sequence[Numbers], effort: str | None = None, stopped_early: Collection[Numbers] = ()
    ) -> None:
        """If ``effort`` is None, we assume that the answers were given at the bank's own effort."""
        policy = replace(self._context.policy, reasoning_effort=effort)
        context = dataclasses.replace(
            self._context, policy=policy, entries=self._bank.entries if effort else {}
        )
        self.is_shifted |= identity.is_shifted(context, policy.expect)

        given = [Answer(numbers, stopped_early=numbers in stopped_early) for numbers in answers]
        step = monitor.observe_round(self._state, given, context)
        self._state = step.state
        for answer in given if step.evidence else ():
            (self._drafts if answer.stopped_early else self._whole).append(pack(answer.numbers))

    def add(self, observation: Observation) -> None:
        self._state = monitor.observe(self._state, observation, self._context).state
