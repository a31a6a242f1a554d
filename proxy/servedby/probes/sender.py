"""Sends probes. It alone decides their order, their retry and their outcomes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Self

from msgspec.structs import replace

from servedby.config.schema import Config, Target
from servedby.dialects.base import Finish, RequestSettings
from servedby.dialects.table import DIALECTS
from servedby.errors import UserError
from servedby.fingerprint.challenges import Challenge
from servedby.fingerprint.numbers import minimum_count, parse_numbers, read_answer
from servedby.probes.client import ProbeClient, after
from servedby.probes.endpoint import Endpoint
from servedby.probes.reply import Reply
from servedby.probes.result import Limits, Outcome, ProbeFailure, ProbeResult, Progress, Stage

MOST_DETAIL_CHARACTERS = 300
MOST_NAME_CHARACTERS = 200
RETRY_PAUSE_SECONDS = 0.5

MayRetry = Callable[[], Awaitable[bool]]
OnProgress = Callable[[int, Progress], None]  # Takes the challenge's place in the round.


def request_settings(target: Target) -> RequestSettings:
    return RequestSettings(
        api=target.api,
        model=target.model,
        stream=target.stream,
        reasoning_effort=target.reasoning_effort,
        service_tier=target.service_tier,
        body=target.body,
    )


class Prober:
    """An async context manager, which owns an HTTP session."""

    def __init__(self, endpoint: Endpoint, settings: RequestSettings, limits: Limits | None = None) -> None:
        self.endpoint = endpoint
        self.settings = settings
        self.limits = limits or Limits()
        self._dialect = DIALECTS[settings.api]

    @classmethod
    def for_target(cls, config: Config, target: Target) -> Self:
        """Raises UserError if the key can't be read, as entering does if the CA file can't."""
        limits = Limits(deadline=target.timeout, parallel=target.parallel, early_stop=target.early_stop)
        return cls(Endpoint.for_target(config, target), request_settings(target), limits)

    async def __aenter__(self) -> Self:
        session = await self.endpoint.open_session(self.settings)
        self._client = ProbeClient(session, self.endpoint.url, self.settings, self.limits)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def round(
        self,
        challenges: Sequence[Challenge],
        *,
        may_retry: MayRetry | None = None,
        on_progress: OnProgress | None = None,
    ) -> tuple[ProbeResult, ...]:
        """One result for each challenge, in order. Cancelling closes every request and returns nothing.

        ``may_retry`` is asked before the one retry of a transport failure. Without it there is no retry.
        """
        results: dict[int, ProbeResult] = {}
        queue = iter(enumerate(challenges))

        async def work() -> None:
            for index, challenge in queue:
                report = partial(on_progress or _ignore, index)
                if any(result.retry_after for result in results.values()):
                    result = _not_sent(challenge)
                else:
                    result = await self._probe(challenge, may_retry, report)

                results[index] = result
                report(Progress(Stage.FINISHED, len(result.numbers), result))

        async with asyncio.TaskGroup() as group:
            for _ in range(self.limits.parallel):
                group.create_task(work())
        return tuple(results[index] for index in range(len(challenges)))

    async def count_input_tokens(self, text: str) -> int | None:
        """Send ``text`` as the only message. None if the upstream reports no usage."""
        reply = Reply(self._dialect)
        try:
            await self._client.ask(text, reply, after(self.limits.deadline), lambda: None)
        except ProbeFailure as failure:
            raise UserError(self._detail(failure.detail)) from None
        return reply.usage.input_tokens or None

    async def list_models(self) -> list[str]:
        try:
            names = await self._client.list_models()
        except ProbeFailure as failure:
            raise UserError(self._detail(failure.detail)) from None
        return sorted(set(filter(None, map(self._name, names))))

    async def _probe(
        self, challenge: Challenge, may_retry: MayRetry | None, report: Callable[[Progress], None]
    ) -> ProbeResult:
        deadline = after(self.limits.deadline)
        first = await self._attempt(challenge, deadline, report)

        has_time = after(RETRY_PAUSE_SECONDS) < deadline
        if first.outcome is not Outcome.TRANSPORT or not has_time or may_retry is None:
            return first

        await asyncio.sleep(RETRY_PAUSE_SECONDS)
        if not await may_retry():
            return first
        return replace(
            await self._attempt(challenge, deadline, report), started_at=first.started_at, attempts=2
        )

    async def _attempt(
        self, challenge: Challenge, deadline: float, report: Callable[[Progress], None]
    ) -> ProbeResult:
        reply = Reply(self._dialect, challenge.expected_count if self.limits.early_stop else None)
        conclude = partial(self._result, challenge, reply, time.time())
        report(Progress(Stage.WAITING))

        try:
            await self._client.ask(challenge.prompt, reply, deadline, lambda: report(_progress(reply)))
        except ProbeFailure as failure:
            return conclude(failure)
        except asyncio.CancelledError:
            so_far = conclude(ProbeFailure(Outcome.CUT_OFF, "cancelled"))
            report(Progress(Stage.CANCELLED, reply.answer.count, so_far))
            raise
        return conclude(_unfinished(reply))

    def _result(
        self, challenge: Challenge, reply: Reply, started_at: float, failure: ProbeFailure | None
    ) -> ProbeResult:
        finished = reply.finish in (Finish.STOP, Finish.REFUSAL)
        text = self.endpoint.scrub(reply.answer.text(finished=finished))

        numbers = None if failure else read_answer(text, challenge.expected_count)
        if failure is None and numbers is None:
            count, needed = len(parse_numbers(text)), minimum_count(challenge.expected_count)
            failure = ProbeFailure(Outcome.SHORT_LIST, f"too few numbers: {count} of the {needed} needed")

        return ProbeResult(
            challenge=challenge,
            outcome=failure.outcome if failure else Outcome.ACCEPTED,
            started_at=started_at,
            finished_at=time.time(),
            text=text,
            numbers=numbers or (),
            stopped_early=not (failure or finished),
            usage=reply.usage,
            output_size=reply.output_size,
            reported_model=self._name(reply.model),
            system_fingerprint=self._name(reply.system_fingerprint),
            request_id=self._name(reply.request_id),
            status=reply.status,
            retry_after=reply.retry_after if failure else None,
            detail=self._detail(failure.detail) if failure else "",
        )

    def _detail(self, text: str) -> str:
        return self.endpoint.one_line(text, MOST_DETAIL_CHARACTERS)

    def _name(self, text: str | None) -> str | None:
        return self.endpoint.one_line(text or "", MOST_NAME_CHARACTERS) or None


def _unfinished(reply: Reply) -> ProbeFailure | None:
    """Why a reply that came without an error is still no answer."""
    if reply.finish is Finish.REFUSAL:
        return ProbeFailure(Outcome.REFUSAL, "the model refused")
    if reply.finish is Finish.STOP or reply.is_running_on or reply.fell_silent:
        return None
    if reply.finish is Finish.LENGTH:
        failure = ProbeFailure(Outcome.CUT_OFF, "the reply reached the upstream's limit on output")
        return None if reply.is_long_enough else failure
    return ProbeFailure(Outcome.CUT_OFF, "the reply ended before the model had finished")


def _ignore(index: int, progress: Progress) -> None:
    pass


def _progress(reply: Reply) -> Progress:
    if reply.answer.count:
        return Progress(Stage.WRITING, reply.answer.count)
    return Progress(Stage.REASONING if reply.output_size else Stage.WAITING)


def _not_sent(challenge: Challenge) -> ProbeResult:
    now = time.time()
    return ProbeResult(
        challenge=challenge,
        outcome=Outcome.NOT_SENT,
        started_at=now,
        finished_at=now,
        attempts=0,
        detail="not sent, because the upstream asked us to wait",
    )
