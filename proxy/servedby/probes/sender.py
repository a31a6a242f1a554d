"""Sends probes of any kind. It alone decides their order, deadlines, retries, outcomes and likely cost."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from servedby.config.schema import Config, Target
from servedby.dialects.base import UNREADABLE, Finish, RequestSettings
from servedby.dialects.table import DIALECTS
from servedby.errors import UserError
from servedby.files import KIB, MIB, read_text
from servedby.http.client import BROKEN, ReplyBody, describe
from servedby.probes.endpoint import Endpoint
from servedby.probes.http_errors import rejected_fields, retry_after, status_failure
from servedby.probes.kinds.base import ProbeAnswer, ProbeKind, ProbeRequest
from servedby.probes.reply import Reply
from servedby.probes.result import Limits, Outcome, ProbeFailure, ProbeResult, Progress, Stage

# Twice the longest real answer with its reasoning, and the most that several older models accept.
OUTPUT_LIMIT = 16_384
HIGH_EFFORT_OUTPUT_LIMIT = 32_768
HIGH_EFFORTS = ("high", "xhigh", "max")

RETRY_PAUSE_SECONDS = 0.5
MODEL_LIST_SECONDS = 20

MOST_PROMPT_BYTES = 4 * MIB
MOST_ERROR_BYTES = 64 * KIB
MOST_MODEL_LIST_BYTES = 8 * MIB
MOST_DETAIL_CHARACTERS = 300
MOST_NAME_CHARACTERS = 200
SHORTEST_QUOTE = 12  # Characters that an error shares with a system prompt only by quoting it.

REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id")

MayRetry = Callable[[], Awaitable[bool]]
OnProgress = Callable[[int, Progress], None]  # Takes the probe's place among those sent.
_Report = Callable[[Progress], None] | None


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
    """An async context manager. It follows no redirect, which could take the key elsewhere."""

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
        settings = replace(
            request_settings(target),
            system_prompt=load_system_prompt(target.system_prompt_file),
            output_limit=HIGH_EFFORT_OUTPUT_LIMIT
            if target.reasoning_effort in HIGH_EFFORTS
            else OUTPUT_LIMIT,
        )
        limits = Limits(deadline=target.timeout, parallel=target.parallel, early_stop=target.early_stop)
        return cls(Endpoint.for_target(config, target), settings, limits, without)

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
            raise UserError(self.endpoint.one_line(detail, MOST_DETAIL_CHARACTERS))
        try:
            return sorted(set(filter(None, map(self._name, self._dialect.read_models(body)))))
        except UNREADABLE:
            raise UserError("the reply is not a list of models") from None

    async def _send_one(self, probe: ProbeKind, may_retry: MayRetry | None, report: _Report) -> ProbeResult:
        """A transport failure is retried once, and a rejected field for as long as new ones are named."""
        started_at, deadline = time.time(), _after(self.limits.deadline)
        without, attempts = self._without, 0
        rejected: frozenset[str] = frozenset()
        request = probe.request(self.endpoint, self.settings, without)

        while True:
            result = await self._attempt(probe, request, deadline, report)
            attempts += 1
            rejected |= frozenset(result.rejected_fields)
            plainer = probe.request(self.endpoint, self.settings, without | rejected) if rejected else request

            is_worth_retry = result.outcome is Outcome.TRANSPORT and attempts == 1 and may_retry is not None
            if is_worth_retry and _after(RETRY_PAUSE_SECONDS) < deadline:
                await asyncio.sleep(RETRY_PAUSE_SECONDS)
            elif plainer == request:
                break
            if may_retry is not None and not await may_retry():
                break
            request = plainer

        # An error may quote the whole request. Then leaving fields out has not helped, and teaches nothing.
        is_still_refused = plainer == request and result.outcome in (Outcome.HTTP_ERROR, Outcome.UNAUTHORIZED)
        learnt = frozenset() if is_still_refused else rejected
        self._without |= learnt
        return replace(
            result, started_at=started_at, attempts=attempts, rejected_fields=tuple(sorted(learnt))
        )

    async def _attempt(
        self, probe: ProbeKind, request: ProbeRequest, deadline: float, report: _Report
    ) -> ProbeResult:
        reply = Reply(self._dialect, probe, self.limits)
        body = msgspec.json.encode(request.body)
        conclude = partial(self._result, probe, request, len(body), reply, time.time())
        timer = asyncio.timeout_at(min(deadline, _after(self.limits.first_byte or self.limits.deadline)))

        def on_chunk() -> None:
            if timer.when() != deadline:
                timer.reschedule(deadline)
            if report:
                report(_progress(probe, reply))

        try:
            if report:
                report(Progress(Stage.WAITING))
            async with timer:
                await self._post(request, body, reply, on_chunk)
        except ProbeFailure as failure:
            reply.is_abandoned = failure.outcome is Outcome.TOO_LARGE
            return conclude(failure)
        except BROKEN as error:
            reply.is_abandoned = timer.expired()
            waited = self.limits.deadline if timer.when() == deadline else self.limits.first_byte
            return conclude(self._broken(reply, error, waited))
        except asyncio.CancelledError:
            if report:
                so_far = conclude(ProbeFailure(Outcome.CUT_OFF, "cancelled"))
                report(Progress(Stage.CANCELLED, probe.progress(so_far.text), so_far))
            raise
        return conclude(None)

    async def _post(
        self, request: ProbeRequest, body: bytes, reply: Reply, on_chunk: Callable[[], None]
    ) -> None:
        posting = self._session.post(request.url, data=body, headers=request.headers, allow_redirects=False)
        async with posting as response:
            reply.status = response.status
            reply.request_id = next(filter(None, map(response.headers.get, REQUEST_ID_HEADERS)), None)
            reply.retry_after = retry_after(response.headers, time.time())

            if response.status >= 300:
                reply.error_body = await ReplyBody(response).read_up_to(MOST_ERROR_BYTES)
                raise status_failure(response.status, reply.error_body, self._dialect)
            await reply.read(ReplyBody(response), on_chunk)

    def _broken(self, reply: Reply, error: Exception, waited: float | None) -> ProbeFailure | None:
        if reply.status and reply.status >= 300:  # The status stands, though its words are lost.
            return status_failure(reply.status, b"", self._dialect)
        if reply.is_stream and reply.finish:
            return None  # Only the usage is missing.
        if not reply.is_abandoned:
            return ProbeFailure(Outcome.CUT_OFF if reply.output_size else Outcome.TRANSPORT, describe(error))

        awaited = "the end of the stream" if reply.is_stream else "a reply"
        return ProbeFailure(Outcome.TIMEOUT, f"timed out after {waited:g} s waiting for {awaited}")

    def _result(
        self,
        probe: ProbeKind,
        request: ProbeRequest,
        input_size: int,
        reply: Reply,
        started_at: float,
        failure: ProbeFailure | None,
    ) -> ProbeResult:
        heard = reply.so_far()
        is_private = probe.is_private or bool(self.settings.system_prompt)
        answer = probe.read(replace(heard, text=self.endpoint.scrub(heard.text), is_private=is_private))
        failure = failure or _unanswered(reply, answer)

        result = ProbeResult(
            challenge=probe.challenge,
            outcome=failure.outcome if failure else Outcome.ACCEPTED,
            started_at=started_at,
            finished_at=time.time(),
            text=answer.text,
            numbers=() if failure else answer.numbers,
            recalled=() if failure else answer.recalled,
            stopped_early=not (failure or reply.is_finished),
            usage=reply.usage,
            input_size=input_size,
            output_size=reply.output_size,
            endpoint=self.endpoint.address,
            reported_model=self._name(reply.model),
            system_fingerprint=None if probe.is_private else self._name(reply.system_fingerprint),
            request_id=None if probe.is_private else self._name(reply.request_id),
            shape=reply.reader.shape if reply.output_size else None,
            status=reply.status,
        )
        if reply.is_abandoned and not reply.finish:  # Several providers bill such a reply to its end.
            limit = request.output_limit or self.settings.output_limit or OUTPUT_LIMIT
            result = replace(result, most_output_tokens=limit)
        if failure is None:
            return result

        return replace(
            result,
            retry_after=reply.retry_after,
            rejected_fields=rejected_fields(failure, reply.error_body, request, self._dialect),
            detail=self._detail(probe, failure, reply.status),
        )

    def _detail(self, probe: ProbeKind, failure: ProbeFailure, status: int | None) -> str:
        detail = self.endpoint.one_line(failure.detail, MOST_DETAIL_CHARACTERS)
        if probe.is_private or _may_quote(detail, self.settings.system_prompt):
            return failure.outcome + (f" (HTTP {status})" if status else "")
        return detail

    def _name(self, text: str | None) -> str | None:
        return self.endpoint.one_line(text or "", MOST_NAME_CHARACTERS) or None


def _unanswered(reply: Reply, answer: ProbeAnswer) -> ProbeFailure | None:
    """Why a reply that came without an error is still no answer."""
    if reply.finish is Finish.REFUSAL:
        return ProbeFailure(Outcome.REFUSAL, "the model refused")
    if reply.is_finished or answer.is_whole:
        return answer.failure
    if reply.finish is Finish.LENGTH:
        return ProbeFailure(Outcome.CUT_OFF, "the reply reached the limit on output")
    return ProbeFailure(Outcome.CUT_OFF, "the reply ended before the model had finished")


def _may_quote(detail: str, prompt: str | None) -> bool:
    if not prompt:
        return False
    prompt = " ".join(prompt.split())
    size = min(SHORTEST_QUOTE, len(prompt))
    return "\\u" in detail or any(detail[at : at + size] in prompt for at in range(len(detail) - size + 1))


def _progress(probe: ProbeKind, reply: Reply) -> Progress:
    if count := probe.progress(str(reply.text)):
        return Progress(Stage.WRITING, count)
    return Progress(Stage.REASONING if reply.output_size else Stage.WAITING)


def _after(seconds: float) -> float:
    """A deadline on the event loop's clock, which does not jump."""
    return asyncio.get_running_loop().time() + seconds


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
