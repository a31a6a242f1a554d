"""Does a conversation's count jump, whenever it goes over to one kind of request?

From one request to the next, the input count grows by what was added. If it moves by more, something else
has counted the whole conversation. That is honest where a router mixes hosts whose templates differ, but then
the jumps come anywhere, and go either way. So jumps are a finding only if one rule explains them, and they
are well above those that it leaves unexplained.

A jump is firm if no honest text could cause it. A smaller one only departs from the target's own rates, as an
odd text does too, so it can only support a firm one.
"""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from msgspec import Struct
from msgspec.structs import replace

from servedby.conversations.counts import FEWEST_MISSING, Billed, Growth, Parts
from servedby.detectors.alert import Proof
from servedby.detectors.traffic.cases import Row
from servedby.detectors.traffic.rates import OUTLIER, Rates
from servedby.detectors.traffic.shares import STALE_SECONDS, TOOL_RESULTS
from servedby.detectors.window import Labels, Sample
from servedby.fingerprint.statistics import share_above

LEAST_JUMP = 0.01  # As a share of the conversation. No honest step has been off by that much.
FEWEST_TOKENS = 50  # A step can be off by less for framing that we don't know of.
OTHER_RATE = 0.07  # What another tokenizer makes of the added text alone is no jump.

KEPT = 40
ABOVE_STRAYS = 2  # The jumps that count are this many times as large as those that the rule does not explain.
CHANCES_TO_END = 2  # A jump no longer counts after this many steps at which its rule has failed.
SIZE_SLACK = 1.25  # A relay may sort requests by their bytes, so that its limit in tokens varies.
SHARE_SLACK = 3  # One tokenizer moves each conversation by about the same share, but we know it only roughly.

JUMPS_TO_RAISE = 4
JUMPS_AT_SIZE = 2
# A conversation passes a size only once. So one jump can be enough, if its share is within these, and the
# conversation then stays at the new count. A larger rise is likelier to be padding that has just begun.
CLEAR_JUMP, PADDING_JUMP = 0.03, 0.15
STEPS_TO_STAY = 8
# Rates differ above a size if this share of the pairs of a step above it and one below it says so.
PAIRS_TO_DIFFER = 0.8

# A mix of hosts is ruled out by other steps in which such a jump would have shown, and did not. Where there
# are too few of those, it takes many more jumps that agree.
CALM_KEPT = 60
CALM_STEPS = 12
JUMPS_WITHOUT_CALM = 14

COLUMNS = ("Request", "Kind", "Input before", "Input", "Expected at least", "Expected at most")


class Jump(Struct, frozen=True, array_like=True):
    at: float
    request_id: str
    kind: str
    conversation: int
    step: Growth
    tokens: int  # What it probably is.
    least: int  # Its size, whatever the text was. It is 0 if an odd text could be the cause.
    stayed: int = 0  # Later steps of its conversation that were quiet.
    quiet_borders: int = 0  # Later steps of any conversation that were quiet, to or from a tool result,
    quiet_passes: int = 0  # and past its size.

    @property
    def share(self) -> float:
        return self.tokens / self.step.before

    @property
    def is_large(self) -> bool:
        return abs(self.tokens) > max(LEAST_JUMP * self.step.before, FEWEST_TOKENS)

    @property
    def is_firm(self) -> bool:
        return self.is_large and self.least > max(FEWEST_TOKENS, _closest(self.step).odd_text / 2)

    @property
    def is_clear(self) -> bool:
        return abs(self.share) > CLEAR_JUMP and self.share < PADDING_JUMP

    @property
    def exceeds_template(self) -> bool:
        return self.is_firm and abs(self.tokens) > self.step.template


class Calm(Struct, frozen=True, array_like=True):
    """A step that crossed no border."""

    before: int
    width: int  # It would have shown any larger jump, and did not.
    tokens: int
    parts: Parts | None


class JumpMemory(Struct, frozen=True, omit_defaults=True):
    rates: Rates = Rates()
    jumps: tuple[Jump, ...] = ()
    calm: tuple[Calm, ...] = ()
    raised: str = ""  # The rule that was found.
    accepted: tuple[str, ...] = ()


class Rule(Struct, frozen=True):
    """An explanation of some jumps."""

    name: str
    requests: str  # The requests that are counted otherwise, in words.
    jumps: list[Jump]
    by_size: bool

    @property
    def firm(self) -> int:
        return sum(jump.is_firm for jump in self.jumps)

    @property
    def summary(self) -> str:
        latest, times = self.jumps[-1], len(self.jumps)
        share = latest.share * (1 if self.by_size else latest.step.border)
        return (
            f"{self.requests.capitalize()} seem to be served by something else: the count of a conversation "
            f"jumped {'once' if times == 1 else f'{times} times'} as it went over to them or back, "
            f"and is about {abs(share):.0%} {'higher' if share > 0 else 'lower'} for them."
            f"{' The provider may also have changed how it counts at that moment.' if times == 1 else ''}"
        )

    @property
    def proof(self) -> Proof:
        rows: list[Row] = []
        for jump in self.jumps:
            added = _closest(jump.step)
            now = jump.step.before + jump.step.added.tokens
            least, most = (now - added.tokens + each for each in (added.least, added.most))
            rows.append((jump.request_id, jump.kind, jump.step.before, now, least, most))
        return Proof(COLUMNS, tuple(rows))


def note(memory: JumpMemory, labels: Labels, sample: Sample, at: float) -> JumpMemory:
    step, conversation = sample.counts.step, sample.counts.conversation
    # An image that adds nothing is `cut_context`'s to find.
    if step is None or not step.added.text or step.adds_image:
        return memory

    added, rates, slack = _closest(step), memory.rates, round(OTHER_RATE * step.added.text)
    least, most = _expected(step, rates, slack)
    excess, parts = max(abs(added.excess) - slack, 0), None if step.droppable else added.parts
    if parts and not excess:
        rates = rates.after(parts, added.tokens)

    if beyond := added.tokens - min(max(added.tokens, least), most):
        doubt = max(most - least - step.droppable, 0) // 2
        likely = beyond + (doubt if beyond > 0 else -doubt)
        jump = Jump(at, sample.request_id, str(labels.kind), conversation, step, likely, excess)
        jumps = [*(_after_smaller(each, jump) for each in memory.jumps), jump]
    else:
        jumps = [_after_quiet(each, step, most - least, conversation) for each in memory.jumps]

    width = most - least + ABOVE_STRAYS * abs(beyond)
    calm = () if step.border else (Calm(step.before, width, added.tokens, None if beyond else parts),)
    return replace(memory, rates=rates, jumps=tuple(jumps[-KEPT:]), calm=(*memory.calm, *calm)[-CALM_KEPT:])


def finding(memory: JumpMemory, at: float) -> Rule | None:
    found = (rule for rule in _rules(memory, at) if rule.name not in memory.accepted)
    return next((rule for rule in found if _stands(rule, memory) or _is_proved(rule, memory)), None)


def doubted(memory: JumpMemory, at: float) -> set[str]:
    """The kinds of request that a rule puts elsewhere, as soon as two jumps agree on it."""
    rules = [rule for rule in _rules(memory, at) if rule.name not in memory.accepted]
    likely = (rule for rule in rules if rule.firm > 1 or rule.name == memory.raised)
    return {jump.kind for rule in likely for jump in rule.jumps if rule.by_size or jump.step.border > 0}


def accept(memory: JumpMemory) -> JumpMemory:
    return replace(memory, raised="", accepted=(*memory.accepted, memory.raised)) if memory.raised else memory


def _closest(step: Growth) -> Billed:
    return step.beside_reply or step.added


def _expected(step: Growth, rates: Rates, slack: int) -> tuple[int, int]:
    """The least and the most that a step adds at this target, if the same tokenizer counts the rest."""
    added = _closest(step)
    least, most = added.least, added.most
    if added.parts:
        usual, error = rates.expected(added.parts), OUTLIER * rates.error(added.parts)
        low, high = round(usual - error) - step.droppable, round(usual + error)
        least, most = min(max(low, least), most), max(min(high, most), least)
    return least - slack, most + slack


def _after_smaller(jump: Jump, later: Jump) -> Jump:
    """A very different tokenizer also makes each later step a little odd."""
    stays = later.conversation == jump.conversation and abs(jump.tokens) > ABOVE_STRAYS * abs(later.tokens)
    return replace(jump, stayed=jump.stayed + 1) if stays else jump


def _after_quiet(jump: Jump, step: Growth, width: int, conversation: int) -> Jump:
    stays = conversation == jump.conversation and jump.stayed < STEPS_TO_STAY
    passes = step.before <= jump.step.before < step.before + step.added.tokens
    if not (stays or passes or step.border):
        return jump

    would_show = width < abs(jump.tokens) * min(step.before / jump.step.before, 1)
    is_border = would_show and bool(step.border) and jump.quiet_borders < CHANCES_TO_END
    passes = (
        passes and would_show and conversation != jump.conversation and jump.quiet_passes < CHANCES_TO_END
    )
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
        strays = sorted(abs(jump.tokens) for jump in memory.jumps if jump.least and not fits(jump))[::-1]
        floor = ABOVE_STRAYS * strays[strays_allowed] if len(strays) > strays_allowed else 0
        return [jump for jump in large if fits(jump) and abs(jump.tokens) > floor]

    at_borders: list[Jump] = []
    for sign in (1, -1) if large else ():
        jumps = standing_out(partial(_is_at_border, sign), strays_allowed=1)
        jumps = [jump for jump in jumps if jump.quiet_borders < CHANCES_TO_END]
        at_borders += jumps
        if jumps := [jump for jump in jumps if jump.is_firm]:
            yield Rule("tool results", TOOL_RESULTS, jumps, by_size=False)

    if large:
        # A conversation passes a size once. Padding makes it jump at every step, and so leaves strays.
        *_, largest = ranked = sorted(large, key=lambda jump: (jump.least, abs(jump.share)))
        alike = {jump.conversation: jump for jump in ranked if _is_at_same_size(jump, largest)}
        # A router that stays with each host for a while makes small jumps, a few of which agree by chance.
        is_sure = len(alike) > JUMPS_AT_SIZE and largest.exceeds_template
        jumps = standing_out(lambda jump: alike.get(jump.conversation) is jump, strays_allowed=is_sure)
        jumps = [jump for jump in jumps if jump.quiet_passes < CHANCES_TO_END]
        # An agent's conversations all get their first tool result at about one size.
        if len(jumps) == 1 or any(jump not in at_borders for jump in jumps):
            size = float(f"{min(jump.step.before for jump in jumps):.2g}")
            yield Rule("size", f"requests of over about {size:,.0f} tokens", jumps, by_size=True)


def _is_at_border(sign: int, jump: Jump) -> bool:
    """Whether it fits the rule that tool results count higher, or for a negative sign lower."""
    return sign * jump.tokens * jump.step.border > 0


def _is_at_same_size(jump: Jump, other: Jump) -> bool:
    """Whether their shares are alike, and the sizes that their steps passed overlap."""
    start = max(jump.step.before, other.step.before)
    end = min(each.step.before + each.step.added.most for each in (jump, other))
    return 1 / SHARE_SLACK < jump.share / other.share < SHARE_SLACK and start <= SIZE_SLACK * end


def _stands(rule: Rule, memory: JumpMemory) -> bool:
    """A finding from one jump ends as soon as another conversation passes that size quietly."""
    return rule.name == memory.raised and (len(rule.jumps) > 1 or not rule.jumps[0].quiet_passes)


def _is_proved(rule: Rule, memory: JumpMemory) -> bool:
    size, firm = median(abs(jump.tokens) for jump in rule.jumps), rule.firm
    if sum(each.width < size for each in memory.calm) < CALM_STEPS:
        return firm >= JUMPS_WITHOUT_CALM
    if not rule.by_size:
        return firm >= JUMPS_TO_RAISE

    # Fewer jumps are enough for a size, if their conversations have stayed at the new count. But they tell
    # nothing if a template could explain them, and the router has made others.
    others = (jump for jump in memory.jumps if jump not in rule.jumps)
    has_others = sum(jump.least > FEWEST_MISSING or jump.is_clear for jump in others) > 1
    telling = (jump for jump in rule.jumps if jump.exceeds_template or (jump.is_clear and not has_others))
    lasting = [jump for jump in telling if jump.stayed]
    if firm >= JUMPS_TO_RAISE or (firm and len(lasting) >= JUMPS_AT_SIZE):
        return True
    return not has_others and any(_speaks_alone(jump, memory) for jump in lasting)


def _speaks_alone(jump: Jump, memory: JumpMemory) -> bool:
    if not (jump.is_firm and jump.is_clear) or jump.stayed < STEPS_TO_STAY or jump.quiet_passes:
        return False
    return jump.exceeds_template or _has_other_rate(jump, memory)


def _has_other_rate(jump: Jump, memory: JumpMemory) -> bool:
    """Whether the steps above its size are off by as much as the jump. No template explains both."""
    above, below = list[float](), list[float]()
    for each in memory.calm:
        if each.parts and (usual := memory.rates.expected(each.parts)) > 0:
            (above if each.before > jump.step.before else below).append(each.tokens / usual / jump.share)

    if min(len(above), len(below)) < STEPS_TO_STAY:
        return False
    return share_above(above, below) >= PAIRS_TO_DIFFER and 1 / 2 < median(above) - median(below) < 2
