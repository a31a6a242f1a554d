"""Follow-ups through the monitor: ``SERVEDBY_CORPUS=FOLDER python -m benchmarks.follow_up_figures``.

The fingerprint is measured on real answers under long prompts, which no fit here has seen. The recount is
measured on simulated counts.
"""

import os
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from benchmarks.accuracy import DEFAULT_CORPUS, read_answers
from servedby.detectors.base import Answer, Context, Policy, Want
from servedby.detectors.traffic import follow_up
from servedby.detectors.traffic.follow_up import FollowUp, FollowUpMemory
from servedby.detectors.verdict import TrafficState, Verdict
from servedby.dialects.app_request import ReplyFacts
from servedby.dialects.base import Api
from servedby.dialects.shape import Shape
from servedby.dialects.usage import Usage
from servedby.fingerprint.discriminant import fit
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Scorer

HOUR = 3600.0
INTERVAL = 6 * HOUR
MOST_A_DAY = 28  # At the default interval, with all that doubts may ask for.
CHALLENGE_TOKENS = 200


def context(at: float, expect: str | None, scorer: Scorer | None, targets: int) -> Context:
    policy = Policy(expect, 1 / (365 * MOST_A_DAY * targets), follow_up_interval=INTERVAL)
    verdict = Verdict(identity=IdentityState.MATCH, expected=expect)
    rate = policy.false_alarm_rate * follow_up.DETECTOR.share
    return Context(at, 0, policy, scorer, kind=follow_up.DETECTOR.kind, rate=rate, verdict=verdict)


def diverges(answers: Iterable[Numbers], expect: str, scorer: Scorer, targets: int) -> bool:
    memory = FollowUpMemory()
    for numbers in answers:
        seen = FollowUp(numbers, ReplyFacts(), ReplyFacts(), None)
        finding = follow_up.step(memory, seen, context(0, expect, scorer, targets))
        if finding.traffic is TrafficState.DIVERGES:
            return True
        memory = finding.memory
    return False


def fingerprint_counts(corpus: Path, targets: int, orders: int = 20) -> tuple[int, int, int, int]:
    """How many runs of the right model diverge, of how many; and the same for another family's."""
    scorer, rng = fit(read_answers(corpus / "unified_reference.jsonl")), random.Random(0)
    by_model = defaultdict(list)
    for answer in read_answers(corpus / "long_contexts.jsonl"):
        by_model[answer.model].append(answer.numbers)

    honest = [
        diverges(rng.sample(own, len(own)), model.id, scorer, targets)
        for model, own in by_model.items()
        for _ in range(orders)
    ]
    foreign = [
        diverges(own, expected.id, scorer, targets)
        for model, own in by_model.items()
        for expected in scorer.models
        if expected.family != model.family
    ]
    return sum(honest), len(honest), sum(foreign), len(foreign)


def honest_year(hosts: Sequence[tuple[float, int, str]], seed: int, days: int = 365) -> Iterator[str]:
    """The severity of each alert that a simulated honest target raises by its recounts.

    A host is its share, the tokens that it adds to every request, and its ids' prefix. Each request goes to
    one at random, a tenth of the follow-ups miss the cache, and the requests' size changes every month.
    """
    rng, memory, standing = random.Random(seed), FollowUpMemory(), None

    def reply(tokens: int, cached: int = 0) -> ReplyFacts:
        [(_, added, prefix)] = rng.choices(hosts, [share for share, _, _ in hosts])
        usage = Usage(tokens + added + rng.randint(0, 1), cached_tokens=cached)
        return ReplyFacts(usage, Shape(Api.CHAT, False, prefix))

    def probe(at: float) -> ReplyFacts:
        nonlocal memory
        raw = reply(CHALLENGE_TOKENS)
        answer = Answer(
            (), f"wording {rng.randrange(15)}", input_tokens=raw.usage.input_tokens, shape=raw.shape
        )
        memory = follow_up.step(memory, answer, context(at, None, None, 20)).memory
        return raw

    for _ in range(40):
        probe(0)
    for hour in range(24 * days):
        raw, wants = probe(hour * HOUR), hour % 6 == 0
        size = 500 * random.Random(hour // 720).randint(1, 60)
        while wants:
            tokens = CHALLENGE_TOKENS if memory.needs_control else rng.randint(size, 2 * size)
            original = raw if memory.needs_control else reply(tokens, size)
            followed = reply(tokens + CHALLENGE_TOKENS + 12, tokens * (rng.random() > 0.1))
            seen = FollowUp((), followed, original, raw.usage.input_tokens, is_control=memory.needs_control)

            given = context(hour * HOUR, None, None, 20)
            verdict = msgspec.structs.replace(given.verdict, alerts=(standing,) if standing else ())
            finding = follow_up.step(memory, seen, Context(**vars(given) | {"verdict": verdict}))
            if finding.alert and (standing is None or standing.severity != finding.alert.severity):
                yield finding.alert.severity.value
            memory, standing, wants = finding.memory, finding.alert, Want.FOLLOW_UP in finding.wants


HOSTS = (
    [(1, 0, "chatcmpl-")],
    [(1, 1200, "chatcmpl-")],
    [(3, 0, "chatcmpl-"), (1, 30, "gen-")],
    [(5, 0, "gen-"), (3, 25, "gen-"), (2, 70, "gen-")],
    [(19, 0, "gen-"), (1, 60, "gen-")],
)


def main() -> None:
    corpus = Path(os.environ.get("SERVEDBY_CORPUS", DEFAULT_CORPUS))
    print("| Figure | Measured |\n| --- | --- |")
    for targets in (1, 20):
        honest, runs, caught, swaps = fingerprint_counts(corpus, targets)
        print(
            f"| The right model under long prompts diverges, {targets} targets | {honest} of {runs} orders |"
        )
        print(f"| Another family's diverges within 6 follow-ups, {targets} targets | {caught} of {swaps} |")

    alerts = [each for seed in range(20) for each in honest_year(HOSTS[seed % len(HOSTS)], seed)]
    found = f"{alerts.count('page')} pages, {alerts.count('ticket')} tickets"
    print(f"| Recounts in a simulated year of 20 honest targets, 12 with a mix of hosts | {found} |")


if __name__ == "__main__":
    main()
