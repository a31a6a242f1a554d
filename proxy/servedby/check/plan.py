"""What a check will send, and what that is likely to cost."""

import math
import random

import msgspec
from msgspec.structs import replace

from servedby.audit.budget import probe_cost
from servedby.audit.costs import probe_costs
from servedby.bank.bank import Bank, sets_reasoning
from servedby.check import agent
from servedby.check.questions import QUESTIONS
from servedby.check.report import CheckRequest, Mode
from servedby.config.schema import Price, Target
from servedby.conversations.families import family_of
from servedby.dialects.base import Api, RequestSettings
from servedby.fingerprint.challenges import Challenge, ChallengePool
from servedby.probes.endpoint import Endpoint
from servedby.probes.result import Limits
from servedby.probes.sender import Sender
from servedby.store.spending import Spend

# After its first byte lmfpd waits for ever. We allow as long as the official SDKs do for a whole reply.
STREAM_SECONDS = 600


class CheckPlan(msgspec.Struct, frozen=True, kw_only=True):
    """What a check will send, settled before its first request."""

    endpoint: Endpoint
    settings: RequestSettings
    apis: tuple[Api, ...]  # They are tried in this order, in place of the settings' own.
    banks_effort: str | None  # It is asked for if the settings have none, and dropped if it is refused.
    challenges: ChallengePool | tuple[Challenge, ...]  # A tuple is sent as it is, in every round.

    rounds: int
    count: int
    parallel: int
    retries: int
    timeout: float  # Seconds to the first byte. 0 is no limit.
    strict: bool
    early_stop: bool

    mode: Mode
    system_prompt: str | None
    expect: str | None
    context_tokens: int | None
    max_probes: int  # The most requests that the tokenizer test may send.

    tests_agents: bool
    has_scorecard: bool
    price: Price | None
    currency: str | None

    @property
    def modes(self) -> list[Mode]:
        return [Mode.RAW, Mode.APP] if self.mode is Mode.BOTH else [self.mode]

    def settings_for(self, mode: Mode) -> RequestSettings:
        return self.settings if mode is Mode.RAW else replace(self.settings, system_prompt=self.system_prompt)

    def sender(self, mode: Mode) -> Sender:
        limits = Limits(
            first_byte=self.timeout or None,
            deadline=(self.timeout or math.inf) + STREAM_SECONDS,
            parallel=self.parallel,
            early_stop=self.early_stop and not self.strict,
        )
        return Sender(self.endpoint, self.settings_for(mode), limits)

    def likely_cost(self, bank: Bank) -> list[Spend]:
        """The least and the most, if no doubt arises."""
        model, effort = self.settings.model, self.settings.reasoning_effort or self.banks_effort
        target = Target(model=model, expect=self.expect, reasoning_effort=effort, price=self.price)
        probes = self.rounds * self.count * len(self.modes)

        others = probe_cost(target, self.context_tokens, 0) if self.context_tokens else Spend()
        if self.tests_agents:
            probes += 1  # The follow-up's answer is as long as a probe's.
            ratio = family_of(model).usual
            sizes = [
                ratio * (agent.PREFIX_TOKENS + step * agent.FILE_TOKENS) for step in range(agent.STEPS + 2)
            ]
            written, read = sizes[-1], sum(sizes[:-1])
            questions = sum(each.applies_to(model, self.apis[0]) for each in QUESTIONS)
            output = agent.STEP_OUTPUT_TOKENS * (len(sizes) + questions)
            money = probe_cost(target, read + written, output, read, written).cost
            others += Spend(len(sizes) - 1 + questions, round(read + written + output), money)
        return [each * probes + others for each in probe_costs(target, bank)]

    def draw(self) -> tuple[Challenge, ...]:
        if isinstance(self.challenges, tuple):
            return self.challenges
        return self.challenges.draw(random.Random(), self.count)

    def describe(self) -> CheckRequest:
        return CheckRequest(
            base_url=self.endpoint.address,
            model=self.settings.model,
            api=self.settings.api,
            effort=self.settings.reasoning_effort,
            service_tier=self.settings.service_tier,
            stream=self.settings.stream,
            timeout=self.timeout,
            count=self.count,
            parallel=self.parallel,
            retries=self.retries,
            strict=self.strict,
            mode=self.mode,
            expect=self.expect,
            sets_reasoning=sets_reasoning(Target(model=self.settings.model, body=self.settings.body)),
        )
