"""Sends probes of any kind. It alone decides their order, deadlines, retries, outcomes and likely cost."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from servedby.config.schema import Config, Target
from servedby.dialects.base import HIGH_EFFORTS, UNREADABLE, RequestSettings
from servedby.dialects.table import DIALECTS
from servedby.errors import UserError
from servedby.files import MIB, read_text
from servedby.http.client import BROKEN, ReplyBody, describe
from servedby.probes.attempt import Attempt, ShowProgress, after
from servedby.probes.endpoint import Endpoint
from servedby.probes.http_errors import status_failure
from servedby.probes.kinds.base import ProbeKind
from servedby.probes.result import OUTPUT_LIMIT, Limits, Outcome, ProbeResult, Progress, Stage

HIGH_EFFORT_OUTPUT_LIMIT = 2 * OUTPUT_LIMIT

RETRY_PAUSE_SECONDS = 0.5
MODEL_LIST_SECONDS = 20

MOST_PROMPT_BYTES = 4 * MIB
MOST_MODEL_LIST_BYTES = 8 * MIB

MayRetry = Callable[[], Awaitable[bool]]
OnProgress = Callable[[int, Progress], None]  # Takes the probe's place among those sent.


def request_settings(target: Target) -> RequestSettings:
    """What is stored with a target's probes. It leaves out the system prompt, which may be an app's."""
    return RequestSettings(
        api=target.api,
        model=target.model,
        stream=target.stream,
        reasoning_effort=target.reasoning_effort,
        service_tier=target.service_tier,
        body=target.body,
    )


def load_system_prompt(path: Path | None) -> str | None:
    if path is None:
        return None
    if prompt := read_text(path, MOST_PROMPT_BYTES).replace("\r\n", "\n").strip():
        return prompt
    raise UserError(f"{path}: the system prompt is empty")


class Sender:
    """An async context manager."""

    def __init__(
        self,
        endpoint: Endpoint,
        settings: RequestSettings,
        limits: Limits | None = None,
        without: Collection[str] = (),
    ) -> None:
        self.endpoint = endpoint
        self.settings = settings
        self.limits = limits or Limits()
        self._without = frozenset(without)  # Optional fields that the upstream has rejected.
        self._dialect = DIALECTS[settings.api]

    @classmethod
    def for_target(cls, config: Config, target: Target, without: Collection[str] = ()) -> Self:
        """Raises UserError if the key or the system prompt can't be read, as entering does for a CA file."""
        prompt = load_system_prompt(target.system_prompt_file)
        limit = HIGH_EFFORT_OUTPUT_LIMIT if target.reasoning_effort in HIGH_EFFORTS else OUTPUT_LIMIT
        settings = replace(request_settings(target), system_prompt=prompt, output_limit=limit)
        return cls(Endpoint.for_target(config, target), settings, Limits.for_target(target), without)

    async def __aenter__(self) -> Self:
        self._session = await self.endpoint.open_session()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def send(
        self,
        probes: Sequence[ProbeKind],
        *,
        may_retry: MayRetry | None = None,
        on_progress: OnProgress | None = None,
    ) -> tuple[ProbeResult, ...]:
        """One result for each probe, in order. Cancelling closes every request and returns nothing.

        ``may_retry`` is asked before any further request. Without it, a transport failure is not retried.
        """
        results: dict[int, ProbeResult] = {}
        queue = iter(enumerate(probes))

        async def work() -> None:
            for index, probe in queue:
                report = partial(on_progress, index) if on_progress else None
                must_wait = any(result.retry_after for result in results.values())
                result = _not_sent(probe) if must_wait else await self._send_one(probe, may_retry, report)
                results[index] = result
                if report:
                    report(Progress(Stage.FINISHED, len(result.numbers), result))

        async with asyncio.TaskGroup() as group:
            for _ in range(self.limits.parallel):
                group.create_task(work())
        return tuple(results[index] for index in range(len(probes)))

    async def list_models(self) -> list[str]:
        """Raises UserError."""
        url = self._dialect.models_url(self.endpoint.url)
        headers = self.endpoint.request_headers(replace(self.settings, stream=False))
        try:
            async with (
                asyncio.timeout(MODEL_LIST_SECONDS),
                self._session.get(url, headers=headers, allow_redirects=False) as response,
            ):
                body = await ReplyBody(response).read_up_to(MOST_MODEL_LIST_BYTES)
        except BROKEN as error:
            raise UserError(describe(error)) from None

        if response.status >= 300:
            detail = status_failure(response.status, body, self._dialect).detail
            raise UserError(self.endpoint.one_line(detail))
        try:
            return sorted(set(filter(None, map(self.endpoint.name, self._dialect.read_models(body)))))
        except UNREADABLE:
            raise UserError("the reply is not a list of models") from None

    async def _send_one(
        self, probe: ProbeKind, may_retry: MayRetry | None, report: ShowProgress | None
    ) -> ProbeResult:
        """A transport failure is retried once, and a rejected field for as long as new ones are named."""
        started_at, deadline = time.time(), after(self.limits.deadline)
        without, attempts = self._without, 0
        rejected: frozenset[str] = frozenset()
        request = probe.request(self.endpoint, self.settings, without)

        while True:
            attempt = Attempt(probe, request, self.endpoint, self.settings, self.limits)
            result = await attempt.run(self._session, deadline, report)
            attempts += 1
            rejected |= frozenset(result.rejected_fields)
            reduced = probe.request(self.endpoint, self.settings, without | rejected) if rejected else request

            is_worth_retry = result.outcome is Outcome.TRANSPORT and attempts == 1 and may_retry is not None
            if is_worth_retry and after(RETRY_PAUSE_SECONDS) < deadline:
                await asyncio.sleep(RETRY_PAUSE_SECONDS)
            elif reduced == request:
                break
            if may_retry is not None and not await may_retry():
                break
            request = reduced

        # An error may quote the whole request. If leaving fields out did not help, they are not remembered.
        remembered = frozenset() if reduced == request and not result.output_size else rejected
        self._without |= remembered
        return replace(
            result, started_at=started_at, attempts=attempts, rejected_fields=tuple(sorted(remembered))
        )


def _not_sent(probe: ProbeKind) -> ProbeResult:
    now = time.time()
    return ProbeResult(
        challenge=probe.challenge,
        outcome=Outcome.NOT_SENT,
        started_at=now,
        finished_at=now,
        attempts=0,
        detail="not sent, because the upstream asked us to wait",
    )
