"""Follow-ups through their detector: ``SERVEDBY_CORPUS=FOLDER python -m benchmarks.follow_up_figures``.

The fingerprint is measured on real answers, which no fit here has seen. The year is simulated.
"""

import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.accuracy import DEFAULT_CORPUS, PUBLISHED, read_answers
from benchmarks.identity_figures import by_runs
from servedby.conversations.kind import RequestKind
from servedby.detectors.base import Answer, Context, Finding, Observation, Policy
from servedby.detectors.traffic.follow_ups import follow_up
from servedby.detectors.traffic.follow_ups.memory import FollowUpMemory
from servedby.detectors.traffic.follow_ups.reading import FollowUp
from servedby.detectors.verdict import TrafficState, Verdict
from servedby.detectors.window import KindInput, Window
from servedby.dialects.base import Api
from servedby.dialects.follow_ups.app_request import ReplyFacts
from servedby.dialects.shape import Shape
from servedby.dialects.usage import Usage
from servedby.fingerprint.discriminant.scorer import fit
from servedby.fingerprint.identity import IdentityState
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.scoring import Scorer
from servedby.simulator.models import MODELS
from tests.support.timeline import bank

HOUR = 3600.0
INTERVAL = 6 * HOUR
MOST_A_DAY = 28  # At the default interval, with all that doubts may ask for.
CHALLENGE_TOKENS = 200


# An agent's kinds of request, each with its share of the input and its usual size.
KINDS = {
    RequestKind(has_tools=True, ends_in_tool_result=True, size=3): (0.70, 150_000),
    RequestKind(has_tools=True, ends_in_tool_result=True, size=2): (0.16, 60_000),
    RequestKind(has_tools=True, size=3): (0.10, 150_000),
    RequestKind(has_tools=True, ends_in_tool_result=True, is_sub_agent=True, size=1): (0.04, 15_000),
}

# A host is its share, the tokens that it adds to every request and to one with tools, and its ids' prefix.
Host = tuple[float, int, int, str]
HOSTS: tuple[list[Host], ...] = (
    [(1, 0, 0, "chatcmpl-")],
    [(1, 1200, 0, "chatcmpl-")],
    [(3, 0, 0, "chatcmpl-"), (1, 30, 0, "gen-")],
    [(5, 0, 0, "gen-"), (3, 25, 0, "gen-"), (2, 70, 0, "gen-")],
    [(19, 0, 0, "gen-"), (1, 60, 0, "gen-")],
    [(1, 0, 0, "gen-"), (1, 0, 40, "gen-")],
    [(4, 0, 0, "gen-"), (1, 0, 700, "gen-")],
)


class Target:
    """The follow-up detector by itself, for a target whose probes match."""

    def __init__(self, expect: str | None, scorer: Scorer | None, targets: int) -> None:
        self._policy = Policy(expect, 1 / (365 * MOST_A_DAY * targets), follow_up_interval=INTERVAL)
        self._scorer = scorer
        self.finding = Finding(FollowUpMemory())

    def see(self, seen: Observation, at: float = 0) -> Finding[FollowUpMemory]:
        detector, alert = follow_up.DETECTOR, self.finding.alert
        verdict = Verdict(identity=IdentityState.MATCH, expected=self._policy.expect)
        context = Context(at, 0, self._policy, self._scorer).for_detector(
            detector.kind,
            self._policy.false_alarm_rate * detector.share,
            replace(verdict, alerts=(alert,) if alert else ()),
        )
        self.finding = detector.step(self.finding.memory, seen, context) or self.finding
        return self.finding


def worst_alert(answers: Iterable[Numbers], expect: str, scorer: Scorer, targets: int) -> str | None:
    target = Target(expect, scorer, targets)
    alerts = (target.see(FollowUp(each, ReplyFacts(), ReplyFacts(), None)).alert for each in answers)
    return min((each.severity.value for each in alerts if each), default=None)  # "page" sorts first.


def diverges(answers: Iterable[Numbers], expect: str, scorer: Scorer, targets: int) -> bool:
    return worst_alert(answers, expect, scorer, targets) is not None


def other_runs(corpus: Path) -> tuple[Counter[str | None], Counter[str | None]]:
    """The worst alerts of runs at another host or effort: as their own model, and as a relative's first 9."""
    split = by_runs(read_answers(corpus / PUBLISHED))
    honest, swapped = Counter[str | None](), Counter[str | None]()
    for (model, _), answers in split.runs.items():
        honest[worst_alert(answers, model.id, split.scorer, 1)] += 1
        alike = {model.id, *split.scorer.twins(model.id)}
        for other in split.scorer.models:
            if other.family == model.family and other.id not in alike:
                swapped[worst_alert(answers[:9], other.id, split.scorer, 1)] += 1
    return honest, swapped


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


def honest_year(hosts: Sequence[Host], model: str | None, seed: int, days: int = 365) -> Counter[str]:
    """Count the pages, tickets, follow-ups and verified intervals of an honest target with agents.

    Each request goes to a host at random, and one follow-up in twenty brings no list.
    """
    rng, lists, counts = random.Random(seed), np.random.default_rng(seed), Counter[str]()
    target = Target(model, bank() if model else None, 20)
    traffic = Window(
        inputs=tuple(
            KindInput(kind, "", round(1e7 * share / size), round(1e7 * share))
            for kind, (share, size) in KINDS.items()
        )
    )

    def reply(tokens: int, *, has_tools: bool = False) -> ReplyFacts:
        [(_, added, for_tools, prefix)] = rng.choices(hosts, [host[0] for host in hosts])
        usage = Usage(tokens + added + for_tools * has_tools + rng.randint(0, 1))
        return ReplyFacts(usage, Shape(Api.CHAT, False, prefix))

    def probe(at: float) -> ReplyFacts:
        raw, wording = reply(CHALLENGE_TOKENS), f"wording {rng.randrange(15)}"
        target.see(Answer((), wording, input_tokens=raw.usage.input_tokens, shape=raw.shape), at)
        return raw

    def follow(kind: RequestKind | None, raw: ReplyFacts) -> FollowUp:
        """A control has no kind."""
        tokens = KINDS[kind][1] if kind else CHALLENGE_TOKENS
        original = reply(tokens, has_tools=True) if kind else raw
        followed = reply(tokens + CHALLENGE_TOKENS + 12, has_tools=kind is not None)
        numbers = MODELS[model].answer(310, lists) if model and kind and rng.random() > 0.05 else ()
        return FollowUp(
            numbers, followed, original, raw.usage.input_tokens, kind or RequestKind(), is_control=not kind
        )

    for _ in range(40):
        probe(0)
    for at in np.arange(INTERVAL, days * 24 * HOUR, INTERVAL).tolist():
        raw = [probe(at) for _ in range(round(INTERVAL / HOUR))][-1]
        checked = target.see(traffic, at).part["checked"]
        for sent in range(MOST_A_DAY):
            if sent and not checked.wanted and checked.control is None:
                break
            kind, before = (*checked.wanted, *checked.next_up)[0], target.finding.alert
            found = target.see(follow(kind if checked.control is None else None, raw), at + sent)
            checked = found.part["checked"]
            counts["follow-ups"] += 1
            if found.alert and (before is None or before.severity != found.alert.severity):
                counts[found.alert.severity.value] += 1
        counts["intervals"] += 1
        counts["verified"] += target.finding.traffic is TrafficState.VERIFIED
    return counts


def main() -> None:
    corpus = Path(os.environ.get("SERVEDBY_CORPUS", DEFAULT_CORPUS))
    print("| Figure | Measured |\n| --- | --- |")
    for targets in (1, 20):
        honest, runs, caught, swaps = fingerprint_counts(corpus, targets)
        print(
            f"| The right model under long prompts diverges, {targets} targets | {honest} of {runs} orders |"
        )
        print(f"| Another family's diverges within 6 follow-ups, {targets} targets | {caught} of {swaps} |")

    cases = ("Honest runs at another host or effort", "A relative's such runs, within 9 follow-ups")
    for case, found in zip(cases, other_runs(corpus), strict=True):
        print(f"| {case} | {found['page']} pages and {found['ticket']} tickets in {found.total()} |")

    models = list(MODELS)
    years = [honest_year(HOSTS[seed % len(HOSTS)], models[seed % len(models)], seed) for seed in range(20)]
    year, mixed = sum(years, Counter()), sum(len(HOSTS[seed % len(HOSTS)]) > 1 for seed in range(20))
    print(
        f"| A simulated year of 20 honest targets, {mixed} with a mix of hosts | {year['page']} pages, "
        f"{year['ticket']} tickets, {year['follow-ups'] / 20 / 365:.1f} follow-ups a day for each, "
        f"verified {year['verified'] / year['intervals']:.1%} of the time |"
    )


if __name__ == "__main__":
    main()
