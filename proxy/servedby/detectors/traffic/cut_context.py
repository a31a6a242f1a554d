"""Does the model get all of a long request?

There are two signs that it does not: an input count below what any tokenizer could make of the text, and a
plateau, where requests of very different sizes all get the highest count that any gets.
"""

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.base import Accepted, Context, Detector, Finding, Observation, Topic
from servedby.detectors.traffic.shares import STALE_SECONDS, OddShare, OddShares, groups_of
from servedby.detectors.window import Billed, Window

TOLERATED = 0.25
SHORTEST_TEXT = 50  # In tokens. The lower bound says little of less.

# A plateau's tolerance in tokens, and how many times larger its largest request must be than its smallest.
EXACT = (0.0, 1.2)
# A relay that drops whole messages never lands on one count. Neither does an app that fills a budget of
# tokens, but texts of one kind and one count don't differ this much in size.
ROUGH = (0.06, 1.6)

REQUESTS_TO_RAISE = 8
SIZES_TO_RAISE = 4  # Two requests can have the same count by chance, and apps repeat requests.
HIGHER_TO_END = 3
# A count may be one that requests no longer reach. It is dropped after this many below it, for each size.
PATIENCE = 10


class Plateau(Struct, frozen=True, omit_defaults=True):
    tokens: int
    kind: str
    sizes: tuple[int, ...]  # Sorted. The smallest, the largest and a few between.
    reached_at: float
    requests: int = 1
    lower: int = 0  # Requests with another count, since the latest on the plateau.
    higher: int = 0
    raised: bool = False


class ContextMemory(Struct, frozen=True, omit_defaults=True):
    shares: dict[str, OddShare] = {}
    plateaus: dict[str, Plateau] = {}
    accepted: int = 0  # The count at which an operator allows input to stop.


def step(memory: ContextMemory, seen: Observation, context: Context) -> Finding[ContextMemory]:
    shares = OddShares(memory.shares, context.at, TOLERATED)
    plateaus = {
        key: each for key, each in memory.plateaus.items() if context.at - each.reached_at < STALE_SECONDS
    }
    accepted = memory.accepted
    if isinstance(seen, Accepted):
        shares.accept()
        accepted = max((each.tokens for each in plateaus.values() if each.raised), default=accepted)
        plateaus = {}

    for labels, measured in seen.samples() if isinstance(seen, Window) else ():
        billed = measured.input
        if billed is None or abs(billed.tokens - accepted) < 2 * ROUGH[0] * accepted:
            continue
        groups = groups_of(labels, measured)
        if billed.least >= SHORTEST_TEXT and billed.tokens < billed.least:
            example = (
                f"the latest {billed.tokens:,} tokens, where any tokenizer makes at least {billed.least:,}"
            )
            shares.note_odd(groups, example=example)
        elif billed.least >= SHORTEST_TEXT:
            shares.note_ordinary(groups)

        for group in groups[:2]:  # Not by size, which is what must vary.
            for rule in (EXACT, ROUGH) if billed.extra < billed.most / 2 else (EXACT,):
                key = f"{group} {rule[0]}"
                plateaus[key] = _advance(plateaus.get(key), billed, rule, context.at)

    summary = _summary(shares, [each for each in plateaus.values() if each.raised])
    return Finding(
        ContextMemory(shares.shares, plateaus, accepted), context.alert(summary) if summary else None
    )


def _advance(plateau: Plateau | None, billed: Billed, rule: tuple[float, float], at: float) -> Plateau:
    (tolerance, spread), size = rule, billed.most + billed.extra
    new = Plateau(billed.tokens, billed.kind, (size,), at)
    if plateau is None:
        return new

    if billed.tokens > plateau.tokens * (1 + tolerance):
        stands = plateau.raised and plateau.higher + 1 < HIGHER_TO_END
        return replace(plateau, higher=plateau.higher + 1) if stands else new
    if billed.tokens < plateau.tokens * (1 - tolerance) or (tolerance and billed.kind != plateau.kind):
        stands = plateau.raised or plateau.lower < PATIENCE * len(plateau.sizes)
        return replace(plateau, lower=plateau.lower + 1) if stands else new

    sizes = sorted({*plateau.sizes, size})
    if len(sizes) > SIZES_TO_RAISE:
        del sizes[1]
    is_flat = len(sizes) >= SIZES_TO_RAISE and sizes[-1] >= spread * sizes[0]
    requests = plateau.requests + 1
    return replace(
        plateau,
        sizes=tuple(sizes),
        reached_at=at,
        requests=requests,
        lower=0,
        higher=0,
        raised=is_flat and requests >= REQUESTS_TO_RAISE,
    )


def _summary(shares: OddShares, plateaus: list[Plateau]) -> str | None:
    if plateaus:
        plateau = max(plateaus, key=lambda each: each.requests)
        spread = plateau.sizes[-1] / plateau.sizes[0]
        return (
            f"Input counts stop at about {plateau.tokens:,} tokens: {plateau.requests:,} sampled requests "
            f"got that count, though the largest was {spread:.1f} times the smallest."
        )
    if found := shares.finding():
        return f"{found[1]} were billed less input than their text must take: {found[0].example}."
    return None


DETECTOR = Detector(
    kind="cut_context",
    version=1,
    topic=Topic.TRAFFIC,
    memory=ContextMemory,
    step=step,
    advice="Run `servedby check --context N` with a large N, to see whether the model gets it all.",
)
