"""The trial probe of each model, which settles its API and its effort."""

import asyncio
import random
from collections.abc import Callable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from servedby.check.discovery import find_api, may_pass
from servedby.config.schema import MOST_PARALLEL, Config, Target
from servedby.dialects.base import PROVIDER_DEFAULT, Api
from servedby.fingerprint.challenges import ChallengePool, Wording
from servedby.probes.kinds.numbers import NumberProbe
from servedby.probes.remedies import remedy
from servedby.probes.result import Outcome, ProbeResult
from servedby.probes.sender import RETRY_PAUSE_SECONDS, Sender

# The model itself replied, so the request was right.
_ANSWERED = (
    Outcome.ACCEPTED,
    Outcome.SHORT_LIST,
    Outcome.DRAFT,
    Outcome.DAMAGED,
    Outcome.REFUSAL,
    Outcome.CUT_OFF,
    Outcome.TOO_LARGE,
)


class Trial(msgspec.Struct, frozen=True):
    target: Target  # With the settings that the result came from.
    result: ProbeResult
    refused_effort: str | None = None

    @property
    def answered(self) -> bool:
        return self.result.outcome in _ANSWERED

    @property
    def summary(self) -> str:
        if not self.answered:
            failure = f"{self.result.outcome}: {self.result.detail}"
            return f"left out: {self.result.detail.rstrip('.')}. {remedy(failure)}"

        text = f"answers with api {self.target.api}"
        if self.refused_effort:
            text += f", but refuses the bank's effort, {self.refused_effort}"
        elif self.target.reasoning_effort:
            text += f" at effort {self.target.reasoning_effort}"
        return text if self.result.accepted else f"{text}; its answer could not be used: {self.result.detail}"


async def try_targets(
    config: Config,
    apis: Mapping[str, Sequence[Api]],
    wordings: Sequence[Wording],
    on_trial: Callable[[Trial], None],
) -> None:
    """``apis`` has the APIs to try for each target's name, in their order."""
    pool, slots = ChallengePool(wordings), asyncio.Semaphore(MOST_PARALLEL)

    async def try_one(wanted: Target) -> None:
        probe = NumberProbe(pool.draw(random.Random(), 1)[0])

        async def send(api: Api, effort: str | None) -> ProbeResult:
            return await _send(config, replace(wanted, api=api, reasoning_effort=effort), probe)

        async with slots:
            found = await find_api(send, apis[wanted.name], wanted.reasoning_effort)
        # A target that sets no effort would be probed at the bank's, which was just refused.
        refused = None if found.effort else wanted.reasoning_effort
        effort = PROVIDER_DEFAULT if refused else found.effort
        on_trial(Trial(replace(wanted, api=found.api, reasoning_effort=effort), found.result, refused))

    await asyncio.gather(*map(try_one, config.targets))


async def _send(config: Config, target: Target, probe: NumberProbe) -> ProbeResult:
    async with Sender.for_target(config, target) as sender:
        [result] = await sender.send([probe])
        if may_pass(result):
            await asyncio.sleep(result.retry_after or RETRY_PAUSE_SECONDS)
            [result] = await sender.send([probe])
        return result
