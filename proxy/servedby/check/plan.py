"""What a check will send, settled before its first request."""

import math
import random

import msgspec

from servedby.check.report import Mode, Request
from servedby.dialects.base import RequestSettings
from servedby.fingerprint.challenges import Challenge, ChallengePool
from servedby.probes.endpoint import Endpoint
from servedby.probes.result import Limits

# After its first byte lmfpd waits for ever. We allow as long as the official SDKs do for a whole reply.
STREAM_SECONDS = 600


class CheckPlan(msgspec.Struct, frozen=True, kw_only=True):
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

    @property
    def limits(self) -> Limits:
        return Limits(
            first_byte=self.timeout or None,
            deadline=(self.timeout or math.inf) + STREAM_SECONDS,
            parallel=self.parallel,
            early_stop=self.early_stop and not self.strict,
        )

    def settings_for(self, mode: Mode) -> RequestSettings:
        if mode is Mode.RAW:
            return self.settings
        return msgspec.structs.replace(self.settings, system_prompt=self.system_prompt)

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
