"""A check from its first request to its last. If cancelled, it gives the judge what had arrived."""

import asyncio
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack
from functools import partial

from servedby.check.judge import Judge
from servedby.check.live_round import LiveRound
from servedby.check.plan import CheckPlan
from servedby.check.report import CheckRound, ContextSample, Mode
from servedby.check.tokenizer import TokenizerProbe, count_input_tokens
from servedby.detectors.lost_context import lost_region
from servedby.probes.kinds.context import ContextProbe
from servedby.probes.sender import Sender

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
            await _probe_tokenizer(plan, judge, watch, tokenizer, max_probes)
    except asyncio.CancelledError:
        judge.cancelled = True
        raise


async def _send_rounds(
    plan: CheckPlan, judge: Judge, watch: Watch, on_round: Callable[[CheckRound], None]
) -> None:
    """A failed round does not stop the next."""
    async with AsyncExitStack() as stack:
        senders = {
            mode: await stack.enter_async_context(Sender(plan.endpoint, plan.settings_for(mode), plan.limits))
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
    async with Sender(plan.endpoint, plan.settings_for(plan.mode), plan.limits) as sender:
        for _ in range(2):
            [result] = await sender.send([ContextProbe(tokens, random.Random())])
            error = None if result.accepted else result.detail
            judge.add_context_check(tokens, ContextSample(result.recalled, result.usage.input_tokens, error))
            if not lost_region(result.recalled):
                return


async def _probe_tokenizer(
    plan: CheckPlan, judge: Judge, watch: Watch, probe: TokenizerProbe, most: int
) -> None:
    try:
        async with Sender(plan.endpoint, plan.settings, plan.limits) as sender:
            with watch(probe):
                await probe.run(partial(count_input_tokens, sender), most)
    finally:
        judge.note_tokenizer(probe.record, probe.result)
