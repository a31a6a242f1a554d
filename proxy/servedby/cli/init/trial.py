"""Finds each model's dialect and effort with one paid probe. Requests that are refused cost nothing."""

import asyncio
import random
import re
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from servedby.config.schema import MOST_PARALLEL, Config, Target
from servedby.dialects.base import Api
from servedby.fingerprint.challenges import ChallengePool, Wording
from servedby.probes.kinds.numbers import NumberProbe
from servedby.probes.remedies import remedy
from servedby.probes.result import Outcome, ProbeResult
from servedby.probes.sender import RETRY_PAUSE_SECONDS, Sender

LONGEST_WAIT_SECONDS = 60  # For a Retry-After.

# The model itself replied, so the request was right.
_ANSWERED = (
    Outcome.ACCEPTED,
    Outcome.SHORT_LIST,
    Outcome.DRAFT,
    Outcome.REFUSAL,
    Outcome.CUT_OFF,
    Outcome.TOO_LARGE,
)
# How upstreams refuse a field that they don't know. Some relays call it a server error.
_REFUSED = (Outcome.HTTP_ERROR, Outcome.UPSTREAM_ERROR, Outcome.SERVER_ERROR)
# Another dialect may be served on another route, and takes its key in another header.
_WRONG_DIALECT = (*_REFUSED, Outcome.MALFORMED, Outcome.UNAUTHORIZED)
_MAY_PASS = (Outcome.RATE_LIMITED, Outcome.SERVER_ERROR, Outcome.TRANSPORT)
_NO_SUCH_ROUTE = (404, 405)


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
    config: Config, apis: Sequence[Api], wordings: Sequence[Wording], on_trial: Callable[[Trial], None]
) -> None:
    pool, slots = ChallengePool(wordings), asyncio.Semaphore(MOST_PARALLEL)

    async def try_one(target: Target) -> None:
        async with slots:
            on_trial(await _settle(config, target, apis, NumberProbe(pool.draw(random.Random(), 1)[0])))

    await asyncio.gather(*map(try_one, config.targets))


async def _settle(config: Config, wanted: Target, apis: Sequence[Api], probe: NumberProbe) -> Trial:
    failures = []
    for api in apis:
        target = replace(wanted, api=api)
        trial = Trial(target, await _send(config, target, probe))
        is_refused = _is_among(trial.result, _REFUSED) and trial.result.status not in _NO_SUCH_ROUTE
        if wanted.reasoning_effort and is_refused:
            target = replace(target, reasoning_effort=None)
            trial = Trial(target, await _send(config, target, probe), wanted.reasoning_effort)

        if not _is_among(trial.result, _WRONG_DIALECT):
            return trial
        failures.append(trial)

    # An error from a route that exists is the most helpful.
    return min(failures, key=lambda trial: _lacks_route(trial.result))


def _lacks_route(result: ProbeResult) -> bool:
    """A route that exists answers 404 too, for a model that it lacks."""
    return result.status in _NO_SUCH_ROUTE and not re.search(r"\bmodel\b", result.detail, re.IGNORECASE)


def _is_among(result: ProbeResult, outcomes: Sequence[Outcome]) -> bool:
    """An error that came after some output was paid for, and is not followed by another request."""
    return result.outcome in outcomes and not result.output_size


async def _send(config: Config, target: Target, probe: NumberProbe) -> ProbeResult:
    async with Sender.for_target(config, target) as sender:
        [result] = await sender.send([probe])
        wait = result.retry_after or RETRY_PAUSE_SECONDS
        if _is_among(result, _MAY_PASS) and wait <= LONGEST_WAIT_SECONDS:
            await asyncio.sleep(wait)
            [result] = await sender.send([probe])
        return result
