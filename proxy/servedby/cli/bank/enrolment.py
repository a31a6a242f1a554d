"""Collecting a trusted endpoint's answers into a reference batch."""

import asyncio
import math
import random
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from servedby.bank.enrolled import Enrolled
from servedby.bank.reference import (
    Batch,
    BatchModel,
    BatchPlan,
    BatchRequest,
    BatchSample,
    BatchSource,
    reference_answers,
)
from servedby.dialects.base import RequestSettings
from servedby.dialects.table import DIALECTS
from servedby.errors import UserError
from servedby.fingerprint.challenges import BUILT_IN_WORDINGS, COUNTS, Challenge, Wording
from servedby.fingerprint.numbers import is_skewed
from servedby.fingerprint.sifting import sift
from servedby.probes.kinds.numbers import NumberProbe
from servedby.probes.result import Outcome, ProbeResult, Progress, Stage
from servedby.probes.sender import Sender

# The published format's environments that have no system prompt and no prefix.
ENVIRONMENTS = tuple(f"environment-{number:02}" for number in (1, 2, 4, 5, 6))
FEWEST_ENVIRONMENTS = 3  # Calibration holds one environment out, and needs others to fit on.

# It tells the bank that these input counts include a system prompt, which may be an app's own.
UNRECORDED_PROMPT = "(a system prompt that was not recorded)"

SPARE_SHARE = 1 / 3  # Failed probes cost money too, so a run gives up after this share of them.
LONGEST_WAIT_SECONDS = 120  # For a Retry-After. After a longer one, the run stops and can be resumed.

_PERMANENT = (Outcome.UNAUTHORIZED, Outcome.HTTP_ERROR)


class Enrolment:
    """Collects one batch. Its draft is saved after every round, and a later run carries on from it."""

    def __init__(
        self, sender: Sender, model: BatchModel, size: int, wordings: Sequence[Wording], data_dir: Path
    ) -> None:
        self._sender = sender
        self._size = size
        self._rng = random.Random()

        # Each wording stays in one environment, so that holding an environment out holds its wordings out.
        if len(wordings) < FEWEST_ENVIRONMENTS:
            wordings = (*wordings, *BUILT_IN_WORDINGS)
        names = ENVIRONMENTS[: len(wordings)]
        self._wordings = {name: wordings[index :: len(names)] for index, name in enumerate(names)}

        self._enrolled = Enrolled(data_dir)
        self._draft = self._enrolled.draft_path(model.id, _setup(sender))
        self._batch = replace(
            self._enrolled.read_draft(self._draft) or _new_batch(sender, model), model=model
        )
        self._seen = sift([answer.numbers for answer in reference_answers([self._batch])], b"").seen

    @property
    def collected(self) -> int:
        return len(self._batch.samples)

    @property
    def missing(self) -> int:
        return max(0, self._size - self.collected)

    @property
    def spare(self) -> int:
        """How many failed probes a run may replace."""
        return math.ceil(self.missing * SPARE_SHARE)

    async def collect(self, on_result: Callable[[str | None], None]) -> Path:
        """Complete the batch and add it to the bank. ``on_result`` gets each probe's failure, or None."""
        self._enrolled.write_draft(self._draft, self._batch)  # Find out before paying that we can save.
        allowance = self.missing + self.spare

        while self.missing:
            plan = self._plan(min(self._sender.limits.parallel, self.missing, allowance))
            results = await self._round(plan, on_result)
            allowance -= len(plan)

            wait = max(result.retry_after or 0 for result in results)
            is_permanent = all(result.outcome in _PERMANENT for result in results)
            if self.missing and (is_permanent or not allowance or wait > LONGEST_WAIT_SECONDS):
                raise self._stopped(results)
            await asyncio.sleep(wait)

        self._enrolled.write_draft(self._draft, self._batch)
        return self._enrolled.finish(self._draft, self._batch)

    def _plan(self, count: int) -> list[tuple[str, Challenge]]:
        """Fill the emptiest environments first, with prompts that no cache has seen from this batch."""
        filled = Counter(sample.condition for sample in self._batch.samples)
        asked = Counter(sample.prompt for sample in self._batch.samples)

        plan = []
        for _ in range(count):
            environment = min(self._wordings, key=lambda name: filled[name])
            choices = [wording.challenge(size) for wording in self._wordings[environment] for size in COUNTS]
            challenge = min(self._rng.sample(choices, len(choices)), key=lambda choice: asked[choice.prompt])

            filled[environment] += 1
            asked[challenge.prompt] += 1
            plan.append((environment, challenge))
        return plan

    async def _round(
        self, plan: Sequence[tuple[str, Challenge]], on_result: Callable[[str | None], None]
    ) -> tuple[ProbeResult, ...]:
        def take(index: int, progress: Progress) -> None:
            if progress.stage is Stage.FINISHED and progress.result:
                on_result(self._add(plan[index][0], progress.result))

        try:
            return await self._sender.send(
                [NumberProbe(challenge) for _, challenge in plan], on_progress=take
            )
        finally:
            self._enrolled.write_draft(self._draft, self._batch)

    def _add(self, environment: str, result: ProbeResult) -> str | None:
        """Add an answer to the batch, or say why not."""
        if not result.accepted:
            return result.detail or result.outcome

        sifted = sift([result.numbers], self._seen)
        if sifted.repeated:
            return "the same list again, which is a sign of caching"
        if is_skewed(result.numbers):
            return "only high numbers, which is a sign of a hidden prompt"

        self._seen = sifted.seen
        samples = (*self._batch.samples, _sample(self._batch, environment, result, self._sender.settings))
        reported = sorted({sample.response_model for sample in samples if sample.response_model})
        self._batch = replace(
            self._batch,
            samples=samples,
            request=replace(self._batch.request or BatchRequest(), response_models=tuple(reported)),
            plan=BatchPlan(challenge_ids=tuple(sample.challenge_id or "" for sample in samples)),
        )
        return None

    def _stopped(self, results: Sequence[ProbeResult]) -> UserError:
        cause = next((result.detail for result in results if result.detail), "too many answers were unusable")
        progress = f"{self.collected} of {self._size} answers"
        return UserError(f"stopped with {progress}: {cause.rstrip('.')}. Run this again to resume")


def _setup(sender: Sender) -> str:
    """What a resumed run must share with the first. An output limit does not change the answers."""
    settings = asdict(sender.settings)
    del settings["output_limit"]
    return msgspec.json.encode([sender.endpoint.address, settings], order="sorted").decode()


def _new_batch(sender: Sender, model: BatchModel) -> Batch:
    now, settings = datetime.now(UTC), sender.settings
    return Batch(
        id=f"{model.id}-enrolled-{now:%Y%m%d}-{secrets.token_hex(3)}",
        created_at=f"{now:%Y-%m-%dT%H:%M:%SZ}",
        model=model,
        source=BatchSource(channel="enrolled", endpoint=sender.endpoint.address),
        request=BatchRequest(
            settings.model,
            DIALECTS[settings.api].batch_format,
            settings.stream,
            settings.reasoning_effort,
            (),
        ),
        plan=BatchPlan(challenge_ids=()),
        samples=(),
    )


def _sample(batch: Batch, environment: str, result: ProbeResult, settings: RequestSettings) -> BatchSample:
    usage = {
        "input_tokens": result.usage.input_tokens,
        "output_tokens": result.usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": result.usage.reasoning_tokens},
    }
    return BatchSample(
        id=f"{batch.id}:{len(batch.samples) + 1}",
        challenge_id=result.challenge.id,
        condition=environment,
        expected_count=result.challenge.expected_count,
        system_prompt=UNRECORDED_PROMPT if settings.system_prompt else "",
        prompt=result.challenge.prompt,
        text=result.text,
        completion="truncated" if result.stopped_early else "complete",
        response_model=result.reported_model,
        usage=usage if result.usage.input_tokens or result.usage.output_tokens else None,
    )
