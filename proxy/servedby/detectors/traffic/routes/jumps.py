"""Does a conversation's count jump, whenever it goes over to one kind of request?

From one request to the next, the input count grows by what was added. If it moves by more, something else
has counted the whole conversation. That is honest where a router mixes hosts whose templates differ, but then
the jumps come anywhere, and go either way. So jumps are a finding only if one rule explains them, and they
are well above those that it leaves unexplained.
"""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from msgspec import Struct
from msgspec.structs import replace

from servedby.conversations.counts import Growth
from servedby.detectors.alert import Proof
from servedby.detectors.traffic.cases import Row
from servedby.detectors.traffic.shares import STALE_SECONDS, TOOL_RESULTS
from servedby.detectors.window import Labels, Sample

LEAST_JUMP = 0.01  # As a share of the conversation. No honest step has been off by that much.
FEWEST_TOKENS = 50  # A step can be off by less for framing that we don't know of.

KEPT = 40
ABOVE_STRAYS = 2  # The jumps that count are this many times as large as those that the rule does not explain.
CHANCES_TO_END = 2  # A jump no longer counts after this many steps at which its rule has failed.
SIZE_SLACK = 1.25  # A relay may sort requests by their bytes, so that its limit in tokens varies.

JUMPS_TO_RAISE = 4
JUMPS_AT_SIZE = 2
# A conversation passes a size only once. So one jump is enough, if it is this large a share, and no template
# could explain it. Either way, a conversation must then stay at the new count for this many steps.
CLEAR_JUMP = 0.03
STEPS_TO_STAY = 8
PADDING_JUMP = (
    0.15  # One rise this large is likelier to be padding that has just begun, which is `padded_bill`'s.
)

# A mix of hosts is ruled out by other steps in which such a jump would have shown, and did not. Where there
# are too few of those, it takes many more jumps that agree.
CALM_KEPT = 30
CALM_STEPS = 12
JUMPS_WITHOUT_CALM = 14

COLUMNS = ("Request", "Kind", "Input before", "Input", "Expected at least", "Expected at most")


class Jump(Struct, frozen=True, array_like=True):
    at: float
    request_id: str
    kind: str
    conversation: int
    step: Growth
    stayed: int = 0  # Later steps of its conversation that were quiet.
    quiet_borders: int = 0  # Later steps of any conversation that were quiet, to or from a tool result,
    quiet_passes: int = 0  # and past its size.

    @property
    def tokens(self) -> int:
        return self.step.added.excess

    @property
    def share(self) -> float:
        return self.tokens / self.step.before

    @property
    def likely_tokens(self) -> int:
        """Its size, from the middle of its step's bounds."""
        return abs(self.tokens) + self.step.added.width // 2

    @property
    def is_large(self) -> bool:
        return abs(self.tokens) > max(LEAST_JUMP * self.step.before, FEWEST_TOKENS)


class JumpMemory(Struct, frozen=True, omit_defaults=True):
    jumps: tuple[Jump, ...] = ()
    calm: tuple[int, ...] = ()  # The widths of the bounds of the latest quiet steps that crossed no border.
    raised: str = ""  # The rule that was found.
    accepted: tuple[str, ...] = ()


class Rule(Struct, frozen=True):
    """An explanation of some jumps."""

    name: str
    requests: str  # The requests that are counted otherwise, in words.
    jumps: list[Jump]
    by_size: bool

    @property
    def summary(self) -> str:
        latest, times = self.jumps[-1], len(self.jumps)
        share = latest.share * (1 if self.by_size else latest.step.border)
        return (
            f"{self.requests.capitalize()} seem to be served by something else: the count of a conversation "
            f"jumped {'once' if times == 1 else f'{times} times'} as it went over to them or back, "
            f"and is at least {abs(share):.0%} {'higher' if share > 0 else 'lower'} for them."
            f"{' The provider may also have changed how it counts at that moment.' if times == 1 else ''}"
        )

    @property
    def proof(self) -> Proof:
        rows: list[Row] = []
        for jump in self.jumps:
            before, added = jump.step.before, jump.step.added
            counts = (before + each for each in (0, added.tokens, added.least, added.most))
            rows.append((jump.request_id, jump.kind, *counts))
        return Proof(COLUMNS, tuple(rows))


def note(memory: JumpMemory, labels: Labels, sample: Sample, at: float) -> JumpMemory:
    step, conversation = sample.counts.step, sample.counts.conversation
    # An image that adds nothing is `cut_context`'s to find.
    if step is None or not step.added.text or step.adds_image:
        return memory

    if step.added.excess:
        jump = Jump(at, sample.request_id, str(labels.kind), conversation, step)
        return replace(memory, jumps=(*memory.jumps, jump)[-KEPT:])

    jumps = tuple(_after_quiet(jump, step, conversation) for jump in memory.jumps)
    calm = memory.calm if step.border else (*memory.calm, step.added.width)[-CALM_KEPT:]
    return replace(memory, jumps=jumps, calm=calm)


def finding(memory: JumpMemory, at: float) -> Rule | None:
    found = (rule for rule in _rules(memory, at) if rule.name not in memory.accepted)
    return next((rule for rule in found if _stands(rule, memory) or _is_proved(rule, memory)), None)


def doubted(memory: JumpMemory, at: float) -> set[str]:
    """The kinds of request that a rule puts elsewhere, as soon as two jumps agree on it."""
    rules = [rule for rule in _rules(memory, at) if rule.name not in memory.accepted]
    likely = (rule for rule in rules if len(rule.jumps) > 1 or rule.name == memory.raised)
    return {jump.kind for rule in likely for jump in rule.jumps if rule.by_size or jump.step.border > 0}


def accept(memory: JumpMemory) -> JumpMemory:
    return replace(memory, raised="", accepted=(*memory.accepted, memory.raised)) if memory.raised else memory


def _after_quiet(jump: Jump, step: Growth, conversation: int) -> Jump:
    stays = conversation == jump.conversation and jump.stayed < STEPS_TO_STAY
    would_show = step.added.width < jump.likely_tokens * min(step.before / jump.step.before, 1)
    is_border = would_show and bool(step.border) and jump.quiet_borders < CHANCES_TO_END
    passes = would_show and step.before <= jump.step.before < step.before + step.added.tokens
    passes = passes and conversation != jump.conversation and jump.quiet_passes < CHANCES_TO_END
    if not (stays or is_border or passes):
        return jump
    return replace(
        jump,
        stayed=jump.stayed + stays,
        quiet_borders=jump.quiet_borders + is_border,
        quiet_passes=jump.quiet_passes + passes,
    )


def _rules(memory: JumpMemory, at: float) -> Iterator[Rule]:
    large = [jump for jump in memory.jumps if jump.is_large and at - jump.at < STALE_SECONDS]

    def standing_out(fits: Callable[[Jump], bool], *, strays_allowed: int) -> list[Jump]:
        strays = sorted((abs(jump.tokens) for jump in memory.jumps if not fits(jump)), reverse=True)
        floor = ABOVE_STRAYS * strays[strays_allowed] if len(strays) > strays_allowed else 0
        return [jump for jump in large if fits(jump) and abs(jump.tokens) > floor]

    for sign in (1, -1) if large else ():
        jumps = standing_out(partial(_is_at_border, sign), strays_allowed=1)
        if jumps := [jump for jump in jumps if jump.quiet_borders < CHANCES_TO_END]:
            yield Rule("tool results", TOOL_RESULTS, jumps, by_size=False)

    if large:
        largest = max(large, key=lambda jump: abs(jump.tokens))
        alike = [jump for jump in large if _is_at_same_size(jump, largest)]
        # A router that stays with each host for a while makes small jumps, a few of which agree by chance.
        is_firm = len(alike) > JUMPS_AT_SIZE and abs(largest.tokens) > largest.step.template
        jumps = standing_out(partial(_is_at_same_size, largest), strays_allowed=is_firm)
        if jumps := [jump for jump in jumps if jump.quiet_passes < CHANCES_TO_END]:
            size = float(f"{min(jump.step.before for jump in jumps):.2g}")
            yield Rule("size", f"requests of over about {size:,.0f} tokens", jumps, by_size=True)


def _is_at_border(sign: int, jump: Jump) -> bool:
    """Whether it fits the rule that tool results count higher, or for a negative sign lower."""
    return sign * jump.tokens * jump.step.border > 0


def _is_at_same_size(jump: Jump, other: Jump) -> bool:
    """Whether they go the same way, and the sizes that their steps passed overlap."""
    start = max(jump.step.before, other.step.before)
    end = min(each.step.before + each.step.added.most for each in (jump, other))
    return jump.tokens * other.tokens > 0 and start <= SIZE_SLACK * end


def _stands(rule: Rule, memory: JumpMemory) -> bool:
    """A finding from one jump ends as soon as another conversation passes that size quietly."""
    return rule.name == memory.raised and (len(rule.jumps) > 1 or not rule.jumps[0].quiet_passes)


def _is_proved(rule: Rule, memory: JumpMemory) -> bool:
    size = median(jump.likely_tokens for jump in rule.jumps)
    if sum(width < size for width in memory.calm) < CALM_STEPS:
        return len(rule.jumps) >= JUMPS_WITHOUT_CALM
    if len(rule.jumps) >= JUMPS_TO_RAISE or not rule.by_size:
        return len(rule.jumps) >= JUMPS_TO_RAISE

    # Fewer jumps are enough for a size, unless a template could explain them and the router has made others.
    has_others = sum(abs(jump.tokens) > FEWEST_TOKENS for jump in memory.jumps) > len(rule.jumps)
    telling = (jump for jump in rule.jumps if not has_others or abs(jump.tokens) > jump.step.template)
    conversations = {jump.conversation for jump in telling if jump.stayed}
    return len(conversations) >= JUMPS_AT_SIZE or any(map(_speaks_alone, rule.jumps))


def _speaks_alone(jump: Jump) -> bool:
    is_large = abs(jump.share) > CLEAR_JUMP and abs(jump.tokens) > jump.step.template
    return is_large and jump.share < PADDING_JUMP and jump.stayed >= STEPS_TO_STAY and not jump.quiet_passes
