"""Does the model get all of a request?

What a request holds must add to its input count. A count that is below the least that its text and images
can take shows that a part was left out. In a conversation, so does a count that fails to grow with a turn.
"""

from msgspec import Struct

from servedby.conversations.bounds import UNBOUNDED_TOKENS
from servedby.conversations.counts import FEWEST_MISSING, Billed, Counts, Growth, LeftOut
from servedby.detectors.alert import Proof
from servedby.detectors.base import Accepted, Context, Detector, Finding, Observation, Topic
from servedby.detectors.traffic.cases import Case, OpenCase
from servedby.detectors.traffic.shares import STALE_SECONDS, groups_of, suspicion_in
from servedby.detectors.window import Window

TOLERATED = 0.25

WITH_IMAGES = "requests with images"
ADD_IMAGE = "requests that add an image"
FIRST = "first requests of a conversation"
COLUMNS = ("Request", "Of", "Billed", "At least")
_LEFT_OUT = (
    "This host's usage seems to leave the cache out: a prefix is billed once, and later only what is new. "
    "So the input of such requests is not checked."
)


class ContextMemory(Struct, frozen=True, omit_defaults=True):
    case: Case = Case()
    left_out_at: float | None = None  # When a reply last showed that its usage leaves the cache out.


def step(memory: ContextMemory, seen: Observation, context: Context) -> Finding[ContextMemory]:
    case = OpenCase(memory.case, context, TOLERATED)
    left_out_at = memory.left_out_at
    if left_out_at is not None and context.at - left_out_at > STALE_SECONDS:
        left_out_at = None
    if isinstance(seen, Accepted):
        case.accept()

    for labels, sample in seen.samples() if isinstance(seen, Window) else ():
        counts = sample.counts
        if counts.left_out is LeftOut.YES or (counts.left_out and left_out_at is not None):
            left_out_at = context.at
        else:
            _note(case, groups_of(labels), counts, sample.request_id)

    alert = None
    if found := case.finding():
        summary = f"{found[0]} were billed less input than they must take: {found[1]}."
        alert = context.alert(summary, proof=Proof(COLUMNS, case.rows))
    limit = "" if left_out_at is None else _LEFT_OUT
    memory = ContextMemory(case.stored(), left_out_at)
    return Finding(memory, alert, limit=limit, suspicion=suspicion_in(memory.case.shares))


def _note(case: OpenCase, groups: tuple[str, ...], counts: Counts, request_id: str) -> None:
    whole, added = counts.input, counts.step.added if counts.step else None
    # A system prompt or an image is missed only where little other text adds its doubt to the count.
    if not counts.turn:
        groups = (*groups, FIRST)
    if whole and counts.image_tokens and (whole.is_cut or 2 * counts.image_tokens > whole.text):
        groups = (*groups, WITH_IMAGES)

    # A step that is within the bounds for its text alone says nothing about its image.
    if added and counts.step and counts.step.adds_image:
        if added.excess < 0:
            _note_short_step(case, (ADD_IMAGE,), added, request_id)
        elif added.tokens > added.most % UNBOUNDED_TOKENS:
            case.note_ordinary((ADD_IMAGE,))

    if whole and whole.is_cut:
        what = "text and images take" if counts.image_tokens else "text takes"
        example = f"the latest {whole.tokens:,} tokens, where its {what} at least {whole.least:,}"
        case.note_odd(groups, example, (request_id, "the request", whole.tokens, whole.least))
    elif added and counts.step and _has_not_grown(counts.step):
        _note_short_step(case, groups, added, request_id)
    elif whole and whole.least > FEWEST_MISSING:
        case.note_ordinary(groups)


def _note_short_step(case: OpenCase, groups: tuple[str, ...], added: Billed, request_id: str) -> None:
    example = f"the latest grew by {added.tokens:,} tokens, though at least {added.least:,} were added"
    case.note_odd(groups, example, (request_id, "what was added", added.tokens, added.least))


def _has_not_grown(step: Growth) -> bool:
    """A step to a host with a shorter template falls short too, but seldom by just what was added."""
    added = step.added
    return added.is_cut and (
        abs(added.tokens) <= FEWEST_MISSING < added.least or -added.excess > step.template
    )


DETECTOR = Detector(
    kind="cut_context",
    version=2,
    topic=Topic.TRAFFIC,
    memory=ContextMemory,
    step=step,
    advice=(
        "Run `servedby check --context N` with a large N, to see whether the model gets it all. "
        "Ask the provider whether it drops images or system prompts, or leaves cached input out of its usage."
    ),
)
