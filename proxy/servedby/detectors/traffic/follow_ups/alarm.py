"""The alarm that a run of follow-ups raises, in words and with its proof."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from servedby.bank.names import are_releases
from servedby.detectors.alert import Alert, Proof
from servedby.detectors.base import Context
from servedby.detectors.traffic.follow_ups.checks import Charts, Check, with_leanings
from servedby.detectors.traffic.follow_ups.reading import probes_model

OTHER_TOKENIZER = "another tokenizer"  # Stands for the model that apps get, where only the recount shows it.

# The fingerprint leaves a relative much room for another effort, so its case can grow slowly. Half of a case
# that has lasted this many follow-ups is a ticket. It is too weak for a page.
TICKET_SCORE = 0.5
FEWEST_FOR_TICKET = 6

KINDS_NAMED = 2
PROOF_ROWS = 12
_COLUMNS = (
    "Time (UTC)",
    "Follow-up of",
    "Reads as",
    "App's input",
    "Follow-up's input",
    "Cached",
    "Recount off by",
    "Request id",
)


def alarm_of(charts: Charts, context: Context) -> Alert | None:
    rival, score = charts.fingerprint.rival, charts.fingerprint.score
    checks, model = with_leanings(charts.checks, rival), probes_model(context) or context.policy.model

    answers = sum(each.evidence is not None for each in checks)
    has_lasted = score >= TICKET_SCORE and answers >= FEWEST_FOR_TICKET
    if rival and (score >= 1 or (has_lasted and charts.score < 1)):
        found, pages = rival, score >= 1 and not are_releases(rival, model)
        summary = _other_model(checks, model, rival, is_proved=score >= 1)
    elif charts.score >= 1:
        found, pages = OTHER_TOKENIZER, charts.two_signs >= 1
        summary = _other_tokenizer(checks, has_second_sign=pages)
    else:
        return None
    return context.alert(summary, model, found, pages=pages, proof=_proof(checks, model))


def _other_model(checks: Sequence[Check], model: str, rival: str, *, is_proved: bool) -> str:
    count = sum(each.reads_as == rival for each in checks)
    return (
        f"Apps {'get' if is_proved else 'may get'} another model than the probes: {count} of the last "
        f"{len(checks)} follow-ups read as {rival}, not {model}.{_which(checks)}"
    )


def _other_tokenizer(checks: Sequence[Check], *, has_second_sign: bool) -> str:
    off, also = [each for each in checks if each.off_by], ""
    if has_second_sign:
        sign = next(each.second_sign for each in reversed(off) if each.has_two_signs)
        also = f", and {sign or 'they read as another model'}"
    return (
        f"The input counts of {len(off)} of the last {len(checks)} follow-ups don't add up, as if another "
        f"tokenizer had counted a part{also}.{_which(checks)} "
        "The upstream may give apps another model than the probes."
    )


def _which(checks: Sequence[Check]) -> str:
    kinds = [
        str(kind) for kind, _ in Counter(each.kind for each in checks if not each.is_clean).most_common()
    ]
    if len(kinds) > KINDS_NAMED:
        return f" They were of {len(kinds)} kinds, such as {kinds[0]}."
    return f" They were of {', and of '.join(kinds)}." if kinds else ""


def _proof(checks: Sequence[Check], model: str) -> Proof:
    def reading(check: Check) -> str:
        if check.evidence is None:
            return "no reading"
        return check.reads_as or (model if check.evidence.fits else "unclear")

    rows = (
        (
            f"{datetime.fromtimestamp(each.at, UTC):%Y-%m-%d %H:%M:%S}",
            str(each.kind),
            reading(each),
            each.original_tokens,
            each.usage.input_tokens,
            each.usage.cached_tokens,
            None if each.surplus is None else each.off_by,
            each.request_id,
        )
        for each in checks[-PROOF_ROWS:]
    )
    return Proof(_COLUMNS, tuple(rows))
