"""One round of a check as it is sent, and its samples as a report keeps them. Nothing is retried."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from servedby.bank.saved import SavedAnswer
from servedby.check.judge import Answered
from servedby.check.report import CheckRound, Mode, Sample, SampleState, SentChallenge
from servedby.fingerprint.challenges import Challenge
from servedby.fingerprint.numbers import Numbers, read_list
from servedby.probes.kinds.numbers import NumberProbe
from servedby.probes.result import Progress, Stage
from servedby.probes.sender import Sender


class _UncutProbe(NumberProbe):
    is_cut = False  # A report says whether a list ran on, and strict mode scores all of it.


class LiveRound:
    """The same challenges through each sender, all at once. What has arrived can be read at any moment."""

    def __init__(self, index: int, challenges: Sequence[Challenge], senders: Mapping[Mode, Sender]) -> None:
        self.index = index
        self.challenges = challenges
        self.started_at = time.time()
        self.progress: dict[Mode, list[Progress | None]] = {
            mode: [None] * len(challenges) for mode in senders
        }
        self._senders = senders

    async def send(self) -> None:
        probes = list(map(_UncutProbe, self.challenges))
        async with asyncio.TaskGroup() as group:
            for mode, sender in self._senders.items():
                group.create_task(sender.send(probes, on_progress=self.progress[mode].__setitem__))

    def answered(self, mode: Mode, *, strict: bool) -> Answered:
        samples, answers = [], []
        for challenge, progress in zip(self.challenges, self.progress[mode], strict=True):
            sample, numbers = _sample(challenge.expected_count, progress, strict)
            samples.append(sample)
            if sample.error is None:
                answers.append(numbers)

        sent = CheckRound(
            index=self.index,
            challenges=tuple(SentChallenge(c.id, c.prompt, c.expected_count) for c in self.challenges),
            outputs=tuple(SavedAnswer(s.text if s.error is None else "", s.expected_count) for s in samples),
            samples=tuple(samples),
            started_at=round(self.started_at * 1000),
            finished_at=round(time.time() * 1000),
            cancelled=any(sample.state == SampleState.CANCELLED for sample in samples),
        )
        return Answered(sent, answers)


def _sample(expected: int, progress: Progress | None, strict: bool) -> tuple[Sample, Numbers]:
    if progress is None or (result := progress.result) is None:
        return Sample(state=SampleState.CANCELLED, expected_count=expected, error="cancelled"), ()

    # A failed probe's result has no numbers, but the report counts those that came.
    listed = result.numbers if result.accepted else read_list(result.text, expected).numbers
    kept = listed if strict else listed[:expected]

    cancelled = progress.stage is Stage.CANCELLED
    if not result.accepted:
        state = SampleState.CANCELLED if cancelled else SampleState.FAILED
    else:
        state = SampleState.TRUNCATED if result.stopped_early or kept != listed else SampleState.COMPLETE

    sample = Sample(
        state=state,
        text=result.text if kept == listed else ", ".join(map(str, kept)),
        raw_text=result.text,
        count=len(kept),
        expected_count=expected,
        response_model=result.reported_model,
        error=None if result.accepted else result.detail,
        outcome=None if cancelled else result.outcome,
        request_id=result.request_id,
        input_tokens=result.usage.input_tokens,
        output_tokens=result.usage.output_tokens,
    )
    return sample, kept
