"""One round of a check while it is sent, with its retries, and as the report keeps it."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from servedby.check.discovery import LONGEST_WAIT_SECONDS, may_be_wrong_api, may_pass
from servedby.check.judge import Answered
from servedby.check.report import CheckRound, Mode, ReportSample, SampleState, SentChallenge
from servedby.check.saved import SavedAnswer
from servedby.fingerprint.challenges import Challenge
from servedby.fingerprint.numbers import Numbers, read_list
from servedby.probes.kinds.numbers import NumberProbe
from servedby.probes.result import ProbeResult, Progress, Stage
from servedby.probes.sender import Sender

RETRY_SECONDS = 1.0  # As in lmfpd.


class _UncutProbe(NumberProbe):
    is_cut = False  # A report says whether a list ran on, and strict mode scores all of it.


class LiveRound:
    """The same challenges through each sender, all at once. What has arrived can be read at any moment."""

    def __init__(self, index: int, challenges: Sequence[Challenge], modes: Sequence[Mode]) -> None:
        self.index = index
        self.challenges = challenges
        self.started_at = time.time()
        # The latest progress of each try of each probe.
        self.tries: dict[Mode, list[list[Progress | None]]] = {
            mode: [[None] for _ in challenges] for mode in modes
        }

    def results(self, *modes: Mode) -> list[ProbeResult]:
        """Those of every try that has ended."""
        progress = (each for mode in modes for tries in self.tries[mode] for each in tries if each)
        return [each.result for each in progress if each.result and each.stage is Stage.FINISHED]

    async def send(self, senders: Mapping[Mode, Sender], retries: int, *, is_api_known: bool = True) -> None:
        self.tries = {mode: [[None] for _ in self.challenges] for mode in senders}
        async with asyncio.TaskGroup() as group:
            for mode, sender in senders.items():
                group.create_task(self._send(sender, self.tries[mode], retries, is_api_known))

    async def _send(
        self, sender: Sender, tries: list[list[Progress | None]], retries: int, is_api_known: bool
    ) -> None:
        def note(place: int, progress: Progress) -> None:
            tries[places[place]][-1] = progress

        places = list(range(len(self.challenges)))
        for retries_left in reversed(range(retries + 1)):
            results = await sender.send([_UncutProbe(self.challenges[at]) for at in places], on_progress=note)
            places = [
                at
                for at, each in zip(places, results, strict=True)
                if not each.accepted and (is_api_known or may_pass(each) or not may_be_wrong_api(each))
            ]
            wait = max(each.retry_after or RETRY_SECONDS for each in results)
            if not (places and retries_left) or wait > LONGEST_WAIT_SECONDS:
                return
            await asyncio.sleep(wait)
            for at in places:
                tries[at].append(None)

    def answered(self, mode: Mode, *, strict: bool) -> Answered:
        samples, answers = [], []
        for challenge, (*earlier, last) in zip(self.challenges, self.tries[mode], strict=True):
            sample, numbers = _sample(challenge.expected_count, last, strict)
            previous = tuple(_sample(challenge.expected_count, each, strict)[0] for each in earlier)
            samples.append(replace(sample, previous_attempts=previous))
            if sample.state == SampleState.COMPLETE or (sample.error is None and not strict):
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


def _sample(expected: int, progress: Progress | None, strict: bool) -> tuple[ReportSample, Numbers]:
    if progress is None or (result := progress.result) is None:
        return ReportSample(state=SampleState.CANCELLED, expected_count=expected, error="cancelled"), ()

    # A failed probe's result has no numbers, but the report counts those that came.
    listed = result.numbers if result.accepted else read_list(result.text, expected).numbers
    kept = listed if strict else listed[:expected]

    cancelled = progress.stage is Stage.CANCELLED
    if not result.accepted:
        state = SampleState.CANCELLED if cancelled else SampleState.FAILED
    else:
        state = SampleState.TRUNCATED if result.stopped_early or kept != listed else SampleState.COMPLETE

    sample = ReportSample(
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
        stopped_early=result.stopped_early,
    )
    return sample, kept
