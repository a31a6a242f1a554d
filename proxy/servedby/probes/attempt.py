"""One request of a probe and its result, within deadlines that hold whatever the server does."""

import asyncio
import time
from collections.abc import Callable

import aiohttp
import msgspec
from msgspec.structs import replace

from servedby.dialects.base import Finish, RequestSettings
from servedby.dialects.reader import request_id
from servedby.dialects.table import DIALECTS
from servedby.files import KIB
from servedby.http.client import BROKEN, ReplyBody, describe
from servedby.http.retry_after import retry_after
from servedby.probes.endpoint import Endpoint
from servedby.probes.http_errors import rejected_fields, status_failure
from servedby.probes.kinds.base import ProbeAnswer, ProbeKind, ProbeRequest
from servedby.probes.receiver import Receiver
from servedby.probes.result import OUTPUT_LIMIT, Limits, Outcome, ProbeFailure, ProbeResult, Progress, Stage
from servedby.replies.check import check_reply
from servedby.replies.result import Damage, ReplyCheck

MOST_ERROR_BYTES = 64 * KIB
SHORTEST_QUOTE = 12  # An error that shares this many characters with a system prompt is quoting it.

ShowProgress = Callable[[Progress], None]


class Attempt:
    def __init__(
        self,
        probe: ProbeKind,
        request: ProbeRequest,
        endpoint: Endpoint,
        settings: RequestSettings,
        limits: Limits,
    ) -> None:
        self._probe = probe
        self._request = request
        self._endpoint = endpoint
        self._settings = settings
        self._limits = limits

        self._dialect = DIALECTS[settings.api]
        self._body = msgspec.json.encode(request.body)
        self._receiver = Receiver(self._dialect, probe, limits)
        self._reply = self._receiver.reply
        self._started_at = time.time()
        self._status: int | None = None
        self._retry_after: float | None = None
        self._request_id: str | None = None
        self._error_body = b""

    async def run(
        self, session: aiohttp.ClientSession, deadline: float, show: ShowProgress | None
    ) -> ProbeResult:
        limits = self._limits
        timer = asyncio.timeout_at(min(deadline, after(limits.first_byte or limits.deadline)))

        def on_chunk() -> None:
            if timer.when() != deadline:
                timer.reschedule(deadline)
            if show:
                show(self._progress())

        try:
            if show:
                show(self._progress())
            async with timer:
                await self._post(session, on_chunk)
        except ProbeFailure as failure:
            self._receiver.is_abandoned = failure.outcome is Outcome.TOO_LARGE
            return self._result(failure)
        except BROKEN as error:
            self._receiver.is_abandoned = timer.expired()
            waited = limits.deadline if timer.when() == deadline else limits.first_byte
            return self._result(self._broken(error, waited))
        except asyncio.CancelledError:
            if show:
                so_far = self._result(ProbeFailure(Outcome.CUT_OFF, "cancelled"))
                show(Progress(Stage.CANCELLED, self._progress().count, so_far))
            raise
        return self._result(None)

    async def _post(self, session: aiohttp.ClientSession, on_chunk: Callable[[], None]) -> None:
        """A redirect is never followed, because it could take the key elsewhere."""
        url, headers = self._request.url, self._request.headers
        async with session.post(url, data=self._body, headers=headers, allow_redirects=False) as response:
            self._status = response.status
            self._request_id = request_id(response.headers)
            self._retry_after = retry_after(response.headers, time.time())

            if response.status >= 300:
                self._error_body = await ReplyBody(response).read_up_to(MOST_ERROR_BYTES)
                raise status_failure(response.status, self._error_body, self._dialect)
            await self._receiver.read(ReplyBody(response), on_chunk)

    def _progress(self) -> Progress:
        if count := self._probe.progress(self._reply.text):
            return Progress(Stage.WRITING, count)
        return Progress(Stage.REASONING if self._reply.output_size else Stage.WAITING)

    def _broken(self, error: Exception, waited: float | None) -> ProbeFailure | None:
        reply = self._reply
        if self._status and self._status >= 300:  # The status is known, though the message is lost.
            return status_failure(self._status, b"", self._dialect)
        if reply.is_stream and reply.finish:
            return None  # Only the usage is missing.
        if not self._receiver.is_abandoned:
            return ProbeFailure(Outcome.CUT_OFF if reply.output_size else Outcome.TRANSPORT, describe(error))

        awaited = "the end of the stream" if reply.is_stream else "a reply"
        return ProbeFailure(Outcome.TIMEOUT, f"timed out after {waited:g} s waiting for {awaited}")

    def _unanswered(self, answer: ProbeAnswer, damage: Damage | None) -> ProbeFailure | None:
        """Why a reply that came without an error is still no answer."""
        reply = self._reply
        if reply.finish is Finish.REFUSAL:
            return ProbeFailure(Outcome.REFUSAL, "the model refused")
        if damage and self._probe.needs_text:
            return ProbeFailure(Outcome.DAMAGED, f"the reply {damage.words}")
        if reply.is_finished or answer.is_whole:
            return answer.failure
        if reply.finish is Finish.LENGTH:
            return ProbeFailure(Outcome.CUT_OFF, "the reply reached the limit on output")
        return ProbeFailure(Outcome.CUT_OFF, "the reply ended before the model had finished")

    def _result(self, failure: ProbeFailure | None) -> ProbeResult:
        probe, reply, endpoint = self._probe, self._reply, self._endpoint
        is_private = probe.is_private or bool(self._settings.system_prompt)
        text, request = endpoint.scrub(reply.text), self._body.decode() if is_private else ""
        answer = probe.read(
            replace(self._receiver.so_far(), text=text, is_private=is_private, request=request)
        )
        check = self._check() if reply.output_size or failure is None else ReplyCheck()
        failure = failure or self._unanswered(answer, check.damage)

        # Several providers bill a reply to its end, even after we have hung up.
        limit = self._request.output_limit(self._dialect) or self._settings.output_limit or OUTPUT_LIMIT
        result = ProbeResult(
            challenge=probe.challenge,
            outcome=Outcome.ACCEPTED,
            started_at=self._started_at,
            finished_at=time.time(),
            text=answer.text,
            check=check,
            usage=reply.usage,
            input_size=len(self._body),
            output_size=reply.output_size,
            most_output_tokens=limit if self._receiver.is_abandoned and not reply.finish else 0,
            may_hide_reasoning=self._may_hide_reasoning(),
            endpoint=endpoint.host,
            reported_model=endpoint.name(reply.model),
            system_fingerprint=None if probe.is_private else endpoint.name(reply.system_fingerprint),
            request_id=self._id_to_look_up(),
            shape=reply.shape if reply.output_size else None,
            status=self._status,
        )
        if failure is None:
            before_answer = reply.text[: -len(answer.text)] if reply.is_finished else ""
            return replace(
                result,
                numbers=answer.numbers,
                recalled=answer.recalled,
                stopped_early=not reply.is_finished,
                had_draft=0 < probe.challenge.expected_count <= probe.progress(before_answer),
            )
        return replace(
            result,
            outcome=failure.outcome,
            text="" if is_private else answer.text,  # Numbers that are no answer may be the app's own.
            retry_after=self._retry_after,
            rejected_fields=rejected_fields(failure, self._error_body, self._request, self._dialect),
            detail=self._detail(failure),
        )

    def _check(self) -> ReplyCheck:
        check = check_reply(None, self._reply)
        if not self._probe.may_be_silent:
            return check
        is_silent = check.damage in (Damage.EMPTY, Damage.ONLY_REASONING)
        return replace(check, must_answer=False, damage=None if is_silent else check.damage)

    def _may_hide_reasoning(self) -> bool:
        """Whether the model may have reasoned more than it showed. Sealed reasoning shows only a summary."""
        reply = self._reply
        is_shown = (reply.is_thinking or "</think>" in reply.text) and not reply.has_seal
        has_worked = reply.output_size > 0 or reply.finish is not None
        return has_worked and not is_shown and self._settings.reasoning_effort != "none"

    def _id_to_look_up(self) -> str | None:
        """A private request keeps only the id from the header, and only if that quotes nothing sent."""
        if not self._probe.is_private:
            return self._endpoint.name(self._request_id or self._reply.id)
        found = self._endpoint.name(self._request_id)
        sent = " ".join([*self._request.headers.values(), self._body.decode()])
        return found if found and found.isascii() and not _may_quote(found, sent) else None

    def _detail(self, failure: ProbeFailure) -> str:
        detail = self._endpoint.one_line(failure.detail)
        if failure.outcome is Outcome.DAMAGED:  # These words are our own.
            return detail
        if self._probe.is_private or _may_quote(detail, self._settings.system_prompt):
            return f"HTTP {self._status}" if self._status else ""
        return detail


def after(seconds: float) -> float:
    """A deadline on the event loop's clock, which does not jump."""
    return asyncio.get_running_loop().time() + seconds


def _may_quote(detail: str, prompt: str | None) -> bool:
    if not prompt:
        return False
    prompt = " ".join(prompt.split())
    size = min(SHORTEST_QUOTE, len(prompt))
    return "\\u" in detail or any(detail[at : at + size] in prompt for at in range(len(detail) - size + 1))
