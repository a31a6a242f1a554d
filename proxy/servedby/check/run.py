"""Sends a check, from its first request to its last. If cancelled, it gives the judge what had arrived."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from functools import partial

import msgspec
from msgspec.structs import replace

from servedby.check.judge import Answered, Judge
from servedby.check.report import CheckRound, ContextSample, Mode, Request, Sample, SampleState, SentChallenge
from servedby.check.saved import SavedAnswer
from servedby.check.tokenizer import TokenizerProbe, count_input_tokens
from servedby.detectors.lost_context import lost_region
from servedby.dialects.base import RequestSettings
from servedby.fingerprint.challenges import Challenge, ChallengePool
from servedby.fingerprint.numbers import Numbers, read_list
from servedby.probes.endpoint import Endpoint
from servedby.probes.kinds.context import ContextProbe
from servedby.probes.kinds.numbers import NumberProbe
from servedby.probes.result import Limits, Progress, Stage
from servedby.probes.sender import Sender

# After its first byte lmfpd waits for ever. We allow as long as the official SDKs do for a whole reply.
STREAM_SECONDS = 600


class CheckPlan(msgspec.Struct, frozen=True, kw_only=True):
    """What a check will send, settled before its first request."""

    endpoint: Endpoint
    settings: RequestSettings
    challenges: ChallengePool | tuple[Challenge, ...]  # A tuple is sent as it is, in every round.

    count: int
    parallel: int
    timeout: float  # Seconds to the first byte. 0 is no limit.
    strict: bool
    early_stop: bool

    mode: Mode
    system_prompt: str | None
    expect: str | None
    context_tokens: int | None

    def sender(self, mode: Mode) -> Sender:
        limits = Limits(
            first_byte=self.timeout or None,
            deadline=(self.timeout or math.inf) + STREAM_SECONDS,
            parallel=self.parallel,
            early_stop=self.early_stop and not self.strict,
        )
        prompt = self.settings.system_prompt if mode is Mode.RAW else self.system_prompt
        return Sender(self.endpoint, replace(self.settings, system_prompt=prompt), limits)

    def draw(self) -> tuple[Challenge, ...]:
        if isinstance(self.challenges, tuple):
            return self.challenges
        return self.challenges.draw(random.Random(), self.count)

    def describe(self) -> Request:
        return Request(
            base_url=self.endpoint.address,
            model=self.settings.model,
            api=self.settings.api,
            effort=self.settings.reasoning_effort,
            service_tier=self.settings.service_tier,
            stream=self.settings.stream,
            timeout=self.timeout,
            count=self.count,
            parallel=self.parallel,
            strict=self.strict,
            mode=self.mode,
            expect=self.expect,
        )


class _UncutProbe(NumberProbe):
    is_cut = False  # A report says whether a list ran on, and strict mode scores all of it.


class LiveRound:
    """The same challenges through each sender, all at once. What has arrived can be read at any moment."""

    def __init__(self, index: int, challenges: Sequence[Challenge], senders: Mapping[Mode, Sender]) -> None:
        self.index = index
        self.challenges = challenges
        self.started_at = time.time()
        self.progress: dict[Mode, list[Progress | None]] = {
            mode: [None] * len(challenges) for mode in senders
        }
        self._senders = senders

    async def send(self) -> None:
        probes = list(map(_UncutProbe, self.challenges))
        async with asyncio.TaskGroup() as group:
            for mode, sender in self._senders.items():
                group.create_task(sender.send(probes, on_progress=self.progress[mode].__setitem__))

    def answered(self, mode: Mode, *, strict: bool) -> Answered:
        samples, answers = [], []
        for challenge, progress in zip(self.challenges, self.progress[mode], strict=True):
            sample, numbers = _sample(challenge.expected_count, progress, strict)
            samples.append(sample)
            if sample.state == SampleState.COMPLETE or (sample.error is None and not strict):
                answers.append(numbers)

        sent = CheckRound(
            index=self.index,
            challenges=tuple(SentChallenge(c.id, c.prompt, c.expected_count) for c in self.challenges),
            outputs=tuple(SavedAnswer(s.text if s.error is None else "", s.expected_count) for s in samples),
            samples=tuple(samples),
            started_at=round(self.started_at * 1000),
            finished_at=round(time.time() * 1000),
            cancelled=any(sample.state == SampleState.CANCELLED for sample in samples),
        )
        return Answered(sent, answers)


# Entered for as long as a round, or the tokenizer probe, is under way.
Watch = Callable[[LiveRound | TokenizerProbe], AbstractContextManager[object]]


async def run_check(
    plan: CheckPlan,
    judge: Judge,
    *,
    tokenizer: TokenizerProbe | None,
    max_probes: int,
    watch: Watch,
    on_round: Callable[[CheckRound], None],
) -> None:
    try:
        await _send_rounds(plan, judge, watch, on_round)
        if plan.context_tokens:
            await _check_context(plan, judge, plan.context_tokens)
        if tokenizer is not None:
            async with plan.sender(Mode.RAW) as sender:
                try:
                    with watch(tokenizer):
                        await tokenizer.run(partial(count_input_tokens, sender), max_probes)
                finally:
                    judge.tokenizer, judge.tokenizer_result = tokenizer.record, tokenizer.result
    except asyncio.CancelledError:
        judge.cancelled = True
        raise


async def _send_rounds(
    plan: CheckPlan, judge: Judge, watch: Watch, on_round: Callable[[CheckRound], None]
) -> None:
    """No probe is retried, and a failed round does not stop the next."""
    async with AsyncExitStack() as stack:
        senders = {
            mode: await stack.enter_async_context(plan.sender(mode))
            for mode in (Mode.RAW, Mode.APP)
            if plan.mode in (mode, Mode.BOTH)
        }

        for index in range(1, judge.requested_rounds + 1):
            live = LiveRound(index, plan.draw(), senders)
            try:
                with watch(live):
                    await live.send()
            finally:
                on_round(judge.add(*(live.answered(mode, strict=plan.strict) for mode in senders)))


async def _check_context(plan: CheckPlan, judge: Judge, tokens: int) -> None:
    """A check that loses a region is sent once more, with new facts, to see whether it loses the same."""
    async with plan.sender(plan.mode) as sender:
        for _ in range(2):
            [result] = await sender.send([ContextProbe(tokens, random.Random())])
            error = None if result.accepted else result.detail
            judge.add_context_check(tokens, ContextSample(result.recalled, result.usage.input_tokens, error))
            if not lost_region(result.recalled):
                return


def _sample(expected: int, progress: Progress | None, strict: bool) -> tuple[Sample, Numbers]:
    if progress is None or (result := progress.result) is None:
        return Sample(state=SampleState.CANCELLED, expected_count=expected, error="cancelled"), ()

    # A failed probe's result has no numbers, but the report counts those that came.
    listed = result.numbers if result.accepted else read_list(result.text, expected).numbers
    kept = listed if strict else listed[:expected]

    cancelled = progress.stage is Stage.CANCELLED
    if not result.accepted:
        state = SampleState.CANCELLED if cancelled else SampleState.FAILED
    else:
        state = SampleState.TRUNCATED if result.stopped_early or kept != listed else SampleState.COMPLETE

    sample = Sample(
        state=state,
        text=result.text if kept == listed else ", ".join(map(str, kept)),
        raw_text=result.text,
        count=len(kept),
        expected_count=expected,
        response_model=result.reported_model,
        error=None if result.accepted else result.detail,
        outcome=None if cancelled else result.outcome,
        request_id=result.request_id,
        input_tokens=result.usage.input_tokens,
        output_tokens=result.usage.output_tokens,
    )
    return sample, kept
