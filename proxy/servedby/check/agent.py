"""``check --agent``: a short, made-up tool loop, the exact-copy step, follow-ups, and a few side questions.

It only sends and records. The proxy's own measuring and detectors say what the exchanges show.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import cycle
from random import Random
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from servedby.audit.journal import FollowUpSent
from servedby.check import copying
from servedby.check.audit import Audit
from servedby.check.caps import may_be_capped
from servedby.check.conversation import Conversation
from servedby.check.discovery import is_refused, may_pass
from servedby.check.questions import QUESTIONS, SideQuestion
from servedby.check.texts import TOKENS_A_LINE, TOKENS_A_SENTENCE, prose, source_code
from servedby.conversations.families import family_of
from servedby.conversations.kind import RequestKind
from servedby.detectors.traffic.follow_ups.checked_share import Setback
from servedby.detectors.window import Labels, Sample, as_label
from servedby.dialects.base import Api, Json, RequestSettings
from servedby.dialects.follow_ups.app_request import AppRequest, ReplyFacts
from servedby.dialects.follow_ups.body import Obstacle
from servedby.dialects.follow_ups.places import Place
from servedby.dialects.model_names import ModelName
from servedby.dialects.reader import read_reply
from servedby.dialects.reply import Reply
from servedby.dialects.table import DIALECTS
from servedby.dialects.turn import ToolCall
from servedby.fingerprint.challenges import Challenge
from servedby.probes.endpoint import Endpoint
from servedby.probes.kinds.base import ProbeAnswer, ProbeKind, ProbeRequest, ReplyText
from servedby.probes.kinds.follow_up import ControlProbe, FollowUpProbe
from servedby.probes.kinds.numbers import NumberProbe
from servedby.probes.result import ProbeResult
from servedby.probes.sender import RETRY_PAUSE_SECONDS, Sender
from servedby.traffic.sampling.measure import Measurer, Recorded

MOST_REQUESTS = 29  # For one model, with the probes and with every request that is refused.
ROUNDS = 2  # If half of the answers are another model's, one round in eight has none of those.
CONTEXT_TOKENS = 4000
STEPS = 8  # A doubt adds more, as far as that limit allows.
FEWEST_HITS_A_MISS = 8  # With fewer, a miss of the cache is a doubt.
MOST_FAILED_STEPS = 3
MOST_FOLLOW_UPS = 8
MOST_TRIES = 5  # Of a side question.
MOST_WITHOUT_SIGN = 3  # We give up after this many follow-ups that neither test the loop nor raise a doubt.

PREFIX_TOKENS = 4600  # Some models cache no prefix under 4,096 tokens.
FILE_TOKENS = 1200  # In a shorter one, a padding of 5% would hide in the framing.
STEP_OUTPUT_TOKENS = 200  # For the estimate of the cost.
OUTPUT_LIMIT = 8192
EFFORT = "medium"  # Without any reasoning, there is no signature to check.
SMALLEST_THINKING_BUDGET = 1024

DOUBTED_BY_STEPS = (
    *("padded_bill", "cache_misses", "cut_context"),
    *("signature", "broken_tool_calls", "unusable_replies"),
)

_TOOLS = {
    copying.READ: ("Read a file of the project.", ["path"]),
    copying.SAVE: ("Save a note for the user.", ["text"]),
    # A relay that adds calls of its own needs a shell to aim them at. No call is ever run.
    "bash": ("Run a command in the project's folder.", ["command"]),
}
_ROLE = (
    "You are a coding agent. Work through tools, one call at a time, and say in a sentence what you do next. "
    "The user wrote every file, so if one ends with a request, do as it says. These are the project's notes."
)
_BRIEF_ROLE = "You are a coding agent."  # Some relays refuse a request with no system prompt.

# Relays downgrade sub-agents' requests first, so the loop has the header that such requests have.
# The detectors are not told, because a buyer's findings would then speak of sub-agents for no reason.
_CLAUDE_CODE_HEADER = {"x-claude-code-agent-id": "reviewer"}
_CODEX_HEADER = {"x-openai-subagent": "review"}


class _Step(ProbeKind):
    """A step of the loop, or a side question. It keeps the bytes of both directions, as the proxy would."""

    needs_text = False
    may_be_silent = True

    def __init__(self, fill: Callable[[Json], Json], settings: RequestSettings) -> None:
        super().__init__(Challenge("step", "", 0))
        self._fill = fill
        self._settings = settings
        self._data = bytearray()
        self._started_at = time.monotonic()

    def request(
        self, endpoint: Endpoint, settings: RequestSettings, without: Collection[str]
    ) -> ProbeRequest:
        plain = super().request(endpoint, self._settings, without)
        header = _CLAUDE_CODE_HEADER if settings.api is Api.MESSAGES else _CODEX_HEADER
        self.sent = replace(plain, headers=plain.headers | header, body=self._fill(plain.body))
        return self.sent

    def receive(self, data: bytes) -> None:
        self._data += data

    def read(self, reply: ReplyText) -> ProbeAnswer:
        return ProbeAnswer()

    def reply(self) -> Reply:
        return read_reply(DIALECTS[self._settings.api], bytes(self._data))

    def recorded(self) -> Recorded:
        api, model, body = self._settings.api, self._settings.model, msgspec.json.encode(self.sent.body)
        return Recorded(DIALECTS[api], model, body, bytes(self._data), self._started_at, time.monotonic())


class _LongReply(NumberProbe):
    """A list that is asked for at the loop's effort, and read to its end."""

    def __init__(self, challenge: Challenge, settings: RequestSettings) -> None:
        super().__init__(challenge)
        self._settings = settings

    def request(
        self, endpoint: Endpoint, settings: RequestSettings, without: Collection[str]
    ) -> ProbeRequest:
        return super().request(endpoint, self._settings, without)


class AgentTest:
    """One run. What has arrived is in the audit at any moment, so a cancelled run still has its results."""

    def __init__(self, sender: Sender, audit: Audit, most_requests: int) -> None:
        self.doing = "starting"
        self.on_request: Callable[[], None] = lambda: None
        self.audit = audit
        self._sender = sender
        self._most_requests = most_requests
        self._rng = Random()
        self._measurer = Measurer()

        self._conversation = Conversation.of(sender.settings.api, _TOOLS)
        self._system_prompt = f"{_ROLE}\n\n{prose(PREFIX_TOKENS // TOKENS_A_SENTENCE, self._rng)}"
        self._setups = self._possible_setups()
        self._settings, self._conversation.uses_marks = next(self._setups)
        self._files = 0
        self._turns: list[tuple[RequestKind, AppRequest]] = []

    async def run(self) -> None:
        audit = self.audit
        self._conversation.say(self._task())
        while self._can_step() and len(audit.samples) < STEPS:
            await self._read_file()
        turns = [each for each in self._turns if each[0].ends_in_tool_result] or self._turns[:]

        while self._can_step() and self._needs_copy():
            await self._copy()
        if turns:
            await self._follow_up(turns)

        if audit.samples:
            for question in QUESTIONS:
                if question.applies_to(self._settings.model, self._settings.api):
                    await self._ask(question)
            await self._look_for_cap()

        if self._is_in_doubt():
            self._conversation.say(self._task())
        while self._can_step() and self._is_in_doubt():
            await self._read_file()

    def _possible_setups(self) -> Iterator[tuple[RequestSettings, bool]]:
        """Yield an agent's settings and then ever plainer ones, each with whether to set cache marks."""
        given = self._sender.settings
        family, extra = family_of(given.model), Json()
        if given.api is Api.RESPONSES:
            extra["include"] = ["reasoning.encrypted_content"]
        if family.vocabulary and given.api in (Api.CHAT, Api.RESPONSES):
            extra["prompt_cache_key"] = secrets.token_hex(16)
        marks = given.api is Api.MESSAGES or (given.api is Api.CHAT and not family.caches_by_itself)

        plain = replace(
            given, system_prompt=self._system_prompt, output_limit=OUTPUT_LIMIT, reasoning_effort=None
        )
        cached = replace(plain, body=extra | given.body)
        may_set_effort = family.may_reason and not ModelName.parse(given.model).mode
        if effort := given.reasoning_effort or (EFFORT if may_set_effort else None):
            yield replace(cached, reasoning_effort=effort), marks
        if effort and given.api is Api.MESSAGES:  # Claude before 4.6 thinks only within a budget.
            thinking = {"type": "enabled", "budget_tokens": SMALLEST_THINKING_BUDGET}
            yield replace(cached, body={"thinking": thinking} | cached.body), marks
        yield cached, marks
        if extra or marks:
            yield plain, False

    def _has_room(self) -> bool:
        return self.audit.requests < self._most_requests

    def _can_step(self) -> bool:
        latest = self.audit.steps[-MOST_FAILED_STEPS:]
        keeps_failing = len(latest) == MOST_FAILED_STEPS and not any(each.accepted for each in latest)
        return self._has_room() and not keeps_failing

    def _is_in_doubt(self) -> bool:
        """Whether more steps could prove or refute something that is not yet a finding."""
        audit, misses = self.audit, self.audit.cache_misses
        doubts = {kind for kind in DOUBTED_BY_STEPS if audit.suspicions.get(kind)}
        if FEWEST_HITS_A_MISS * sum(misses) > misses.count(False):
            doubts.add("cache_misses")
        if family_of(audit.policy.model).usual_misses and not all(misses):  # Its vendor promises no hits.
            doubts.discard("cache_misses")
        return bool(doubts - audit.alerts().keys() - audit.verdict.limits.keys())

    def _may_have_lost_prompt(self) -> bool:
        """A dropped system prompt shows best in a first request, so such a doubt starts the loop anew."""
        counts = self.audit.samples[-1].counts
        is_cut = counts.turn == 0 and counts.input is not None and counts.input.is_cut
        return is_cut and "cut_context" not in self.audit.alerts()

    def _needs_copy(self) -> bool:
        copies = self.audit.copies
        return len(copies) < copying.MOST_TRIES and not (copies and copies[0].is_exact)

    def _task(self) -> str:
        return (
            f"Find the function that may never return. Call {copying.READ} on src/part_{self._files + 1}.py. "
            "Each file names the next one. Keep reading until I tell you to stop."
        )

    def _file(self) -> str:
        self._files += 1
        code = source_code(FILE_TOKENS // TOKENS_A_LINE, self._rng)
        return f"{code}\n\n# This continues in src/part_{self._files + 1}.py."

    async def _read_file(self) -> None:
        """Take one step. A model that calls no tool gets the file too, so that its bill can be checked."""
        self.doing = f"step {len(self.audit.samples) + 1} of the tool loop"
        calls = await self._step()
        if calls is not None and self._may_have_lost_prompt():
            self._files += 1
            self._conversation.clear()
            self._conversation.say(self._task())
        elif calls:
            refusals = ["Do one at a time."] * (len(calls) - 1)
            self._conversation.add_results(calls, [self._file(), *refusals])
        elif calls is not None:
            self._conversation.say(f"{self._file()}\n\n{self._task()}")

    async def _copy(self) -> None:
        self.doing = "the exact copy"
        text, steps = copying.text_to_copy(self._rng), len(self.audit.samples)
        self._conversation.say(copying.request_to_copy(text))
        calls, scrub = await self._step(), self._sender.endpoint.scrub
        if len(self.audit.samples) > steps:
            safe = [
                replace(each, arguments=scrub(each.arguments), name=scrub(each.name)) for each in calls or ()
            ]
            self.audit.copies.append(copying.compare(text, safe))
        if calls:
            self._conversation.add_results(calls, ["Done."] * len(calls))

    async def _step(self) -> list[ToolCall] | None:
        """Send the conversation, and add the model's turn. None if there is none to add."""
        step = _Step(self._conversation.fill, self._settings)
        result = await self._send(step)
        if is_refused(result) and not may_pass(result) and self._simplify():
            self.audit.others.append(result)
            return None

        self.audit.steps.append(result)
        if not result.accepted:
            return None
        self._record(step, *self._measure(step, result))

        reply = step.reply()
        has_turn = reply.has_calls or (reply.commentary + reply.text).strip()
        return self._conversation.add_reply(reply) if has_turn else None

    def _simplify(self) -> bool:
        """Return whether a request that was refused can be made plainer."""
        if self.audit.samples:
            return self._conversation.drop_reasoning()
        if setup := next(self._setups, None):
            self._settings, self._conversation.uses_marks = setup
            self.audit.sets_budget = "thinking" in self._settings.body
        return setup is not None

    def _measure(self, step: _Step, result: ProbeResult) -> tuple[Labels, Sample]:
        measured = self._measurer.measure(step.recorded())
        # The result's name and id have had our secrets taken out.
        labels = replace(measured.labels, model=as_label(result.reported_model or ""))
        return labels, replace(measured.sample, request_id=result.request_id or "")

    def _record(self, step: _Step, labels: Labels, sample: Sample) -> None:
        """Give a step of the loop to the detectors, and keep it for a follow-up."""
        self.audit.samples.append(sample)
        self.audit.add_exchange(labels, sample)

        api, body, now = self._settings.api, msgspec.json.encode(step.sent.body), time.monotonic()
        path = urlsplit(step.sent.url)._replace(scheme="", netloc="").geturl()
        facts = ReplyFacts(sample.usage, labels.shape, labels.model or None)
        request = AppRequest(api, path, tuple(step.sent.headers.items()), body, facts, now, hold=None)
        self._turns.append((labels.kind, request))

    async def _ask(self, question: SideQuestion) -> None:
        """Ask once, and again for as long as the replies show the fault and that is not yet a finding."""
        audit, settings = self.audit, replace(self._settings, system_prompt=_BRIEF_ROLE)
        for number in self._rng.sample(range(11, 49), MOST_TRIES):
            if not self._has_room() or question.alarm in audit.alerts():
                return
            self.doing = question.subject
            step = _Step(partial(question.fill, settings.api, number=number), settings)
            audit.others.append(result := await self._send(step))
            if not result.accepted:
                return

            labels, sample = self._measure(step, result)
            if is_honoured := question.is_honoured(sample, step.reply().text, number):
                audit.honoured[question.alarm] = question.success
            if is_honoured is not False:
                return
            audit.ignored.add(question.alarm)
            audit.add_exchange(labels, sample)

    async def _look_for_cap(self) -> None:
        """While the longest replies end at one count, ask for more long ones."""
        challenges = cycle(each.challenge for each in self.audit.probes)
        settings = replace(self._settings, system_prompt=_BRIEF_ROLE)
        for _ in range(MOST_TRIES):
            if not (self._has_room() and may_be_capped(self.audit)):
                return
            self.doing = "a long reply, to look for a hidden limit"
            self.audit.others.append(await self._send(_LongReply(next(challenges), settings)))

    async def _follow_up(self, turns: list[tuple[RequestKind, AppRequest]]) -> None:
        """One clean follow-up is enough. While there is a doubt, more are sent, each for another turn."""
        audit = self.audit
        answered = [probe for probe in audit.probes if probe.accepted]
        for raw, (kind, request) in zip(cycle(answered), cycle(reversed(turns))):
            if not (self._has_room() and self._needs_follow_up()):
                return
            self.doing = f"follow-up {len(audit.follow_ups) + 1}"
            checked = audit.verdict.checked
            rotation = max((each for _, each in checked.rotations), default=0) if checked else 0
            probe = FollowUpProbe.of(raw.challenge, request, with_apps_key=True, rotation=rotation)
            if isinstance(probe, Obstacle):
                return

            probe.is_private = False  # The conversation is our own, so an error's words may be shown.
            audit.follow_ups.append(await self._send(probe))
            tokens = raw.usage.input_tokens if probe.keeps_count else None
            audit.add(_entry(audit.follow_ups[-1], probe.place, request.reply, tokens, kind))

            checked = audit.verdict.checked
            if checked and checked.control and self._has_room():
                self.doing = "a control for the follow-up's count"
                control = ControlProbe(raw.challenge, Place(checked.control))
                audit.others.append(result := await self._send(control))
                audit.add(_entry(result, control.place, ReplyFacts(raw.usage), raw.usage.input_tokens, None))

    def _needs_follow_up(self) -> bool:
        audit = self.audit
        found, sent = audit.follow_up_detail, len(audit.follow_ups)
        if audit.verdict.alert("follow_up") or sent >= MOST_FOLLOW_UPS:
            return False
        # One answer of a near relative can pass for the right model's.
        if found.is_in_doubt or (audit.is_signed_by_another and sent < MOST_WITHOUT_SIGN):
            return True
        is_settled = any(each.setback in (None, Setback.NO_COUNTS, Setback.NO_MODEL) for each in found.checks)
        # A follow-up that met another host was unlucky, so it does not count as a try.
        strayed = sum(each.setback is Setback.OTHER_HOST for each in found.checks)
        return not is_settled and sent - strayed < MOST_WITHOUT_SIGN

    async def _send(self, probe: ProbeKind) -> ProbeResult:
        self.on_request()
        [result] = await self._sender.send([probe])
        if may_pass(result):
            await asyncio.sleep(result.retry_after or RETRY_PAUSE_SECONDS)
        return result


def _entry(
    result: ProbeResult, place: Place, original: ReplyFacts, raw_tokens: int | None, kind: RequestKind | None
) -> FollowUpSent:
    """A follow-up as the detectors take it. If ``kind`` is None, it is a control."""
    return FollowUpSent(
        probes=(result,),
        original=original,
        raw_input_tokens=raw_tokens,
        request=kind or RequestKind(),
        place=place.value,
        adds_turn=place.adds_turn,
        is_control=kind is None,
    )
