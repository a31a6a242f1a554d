"""Incidents in words, for the terminal, the pages and the evidence report. Times are in UTC."""

from servedby.fingerprint.reading import in_words
from servedby.incidents.documents import Caveat, Incident, Range
from servedby.incidents.spell import DRIFT, FOLLOW_UPS, IDENTITY, Ending, Spell
from servedby.web.markup import moment, money

SPELLS_LISTED = 5
MOSTLY = 0.8  # A smaller foreign share is described as a mixed pool, not as a swap.

_MAY_BE_HIGHER = " The true figures may be higher."  # It follows ranges that are open.
_TO_THE_MINUTE = "%Y-%m-%d %H:%M"
_UNENDED = {
    Ending.ACCEPTED: "an operator accepted the change",
    Ending.RECONFIGURED: "the target was reconfigured",
    Ending.REMOVED: "the target left the configuration",
}
_CAVEATS = {
    Caveat.START: "It may have begun earlier than the good answers can show.",
    Caveat.UNFINISHED: "The other model was still answering when the count stopped.",
    Caveat.SHORT: "So few answers can't rule out a mix that went on after the first good one.",
    Caveat.CRASH: "A proxy crashed in this time, and its last counts were lost.",
    Caveat.ESTIMATED: "Some replies had no usage, so their tokens are estimated, without hidden reasoning.",
    Caveat.UNCOUNTED: "Some replies had no usage, and their tokens are not counted.",
}


def served(incident: Incident) -> str:
    bought, spell = incident.expected or incident.model, incident.spells[-1]
    other = " and ".join(map(in_words, incident.served)) or "another model"
    if spell.basis not in (IDENTITY, DRIFT):
        return f"Some or all of the apps' requests were answered by {other}, not by {bought}."
    if not incident.served:
        return f"The answers were no longer those that {bought} had been giving."
    if spell.foreign_share is not None and spell.foreign_share < MOSTLY:
        return f"About {spell.foreign_share:.0%} of the answers came from {other}, not from {bought}."
    return f"The answers came from {other}, not from {bought}."


def state(incident: Incident) -> str:
    """What follows its number in a heading."""
    if incident.ending is Ending.ACCEPTED:
        return ", accepted"
    return {None: ", not over", Ending.RECOVERED: ""}.get(incident.ending, ", no longer watched")


def start(incident: Incident) -> str:
    first, first_bad = incident.spells[0], f"{moment(incident.first_bad_at)} (the first bad answer)"
    if incident.last_good_at is None:
        of_its_kind = " to that kind of request" if first.basis == FOLLOW_UPS else ""
        return f"By {first_bad}. No good answer{of_its_kind} came before it."
    if first.is_mix:
        counts_from = moment(first.not_before)
        return f"By {first_bad}. A mix gives good answers too, so traffic counts from {counts_from}."

    last_good = "the last good answer" if first.basis != DRIFT else "the last answer known to be good"
    return f"Between {moment(incident.last_good_at)} ({last_good}) and {first_bad}."


def end(incident: Incident) -> str:
    if incident.spells[-1].basis == DRIFT:
        last_bad = f"The answers were bad until at least {moment(incident.last_bad_at)}."
    else:
        last_bad = f"The last bad answer came at {moment(incident.last_bad_at)}."

    if incident.ended_at is None or incident.ending is None:
        return f"Not yet. {last_bad}"
    if incident.ending is Ending.RECOVERED:
        return f"At {moment(incident.ended_at)}, when good answers had cleared the alarm. {last_bad}"
    stop = f"The count stops at {moment(incident.ended_at)}, when {_UNENDED[incident.ending]}."
    return f"It was not seen to end. {stop} {last_bad}"


def traffic(incident: Incident) -> str:
    if not incident.requests.most:
        return "No request from an app is on record."

    requests = f"{counts(incident.requests).capitalize()} request{'s' * (incident.requests.most != 1)}"
    if not incident.input_tokens.most and Caveat.UNCOUNTED in incident.caveats:
        return f"{requests}, with an unknown number of tokens."
    tokens = f"{counts(incident.input_tokens)} input and {counts(incident.output_tokens)} output tokens"
    estimated = ", by an estimate" * (Caveat.ESTIMATED in incident.caveats)
    return f"{requests}, with {tokens}{estimated}." + _MAY_BE_HIGHER * bool(incident.caveats)


def cost(incident: Incident, currency: str | None) -> str:
    if incident.cost is None:
        return "Unknown, because the target has no price."
    if not incident.cost.most and incident.cost.is_open:
        return "Unknown, because no tokens were counted."
    return (
        f"{sums(incident.cost, currency)}, at the configured price." + _MAY_BE_HIGHER * incident.cost.is_open
    )


def method(incident: Incident) -> str:
    """What the lower figure rests on, and why the truth may be above the higher one."""
    tested = [each.tested for each in incident.spells if each.tested]
    if not tested:
        least = "Nothing shows what share of the requests got the other model."
    else:
        bad, good = sum(each.bad for each in tested), sum(each.good for each in tested)
        share = f"{bad:,} of {good + bad:,} answers were bad"
        least = f"{share}, and the lower figure is the least share of the traffic that fits this."
    return " ".join([least, *(_CAVEATS[each] for each in incident.caveats)])


def facts(incident: Incident, currency: str | None) -> dict[str, str]:
    upstream = f", as upstream {incident.upstream}" if incident.upstream else ""
    found = {"Endpoint": f"{incident.endpoint or 'Its host was not recorded'}{upstream}."}
    found |= {"Began": start(incident), "Ended": end(incident)}
    for each in incident.spells[-SPELLS_LISTED:] if len(incident.spells) > 1 else ():
        found[f"Spell {each.number}"] = f"From {moment(each.first_bad_at)} to {moment(each.last_bad_at)}."

    found["Traffic"] = traffic(incident)
    if incident.requests.most:
        found |= {"Cost": cost(incident, currency), "Range": method(incident)}
    return found


def spell_news(spell: Spell) -> str:
    """What follows an incident's number beside its target's verdict."""
    if spell.ended_at is None or spell.ending is None:
        again = f"is back, in spell {spell.number}, since" if spell.number > 1 else "has lasted since"
        return f"{again} {moment(spell.first_bad_at, _TO_THE_MINUTE)} UTC."

    at = f"{moment(spell.ended_at, _TO_THE_MINUTE)} UTC"
    other = in_words(spell.served) if spell.served else "another model"
    if spell.ending is Ending.RECOVERED:
        spells = f", after {spell.number} spells" if spell.number > 1 else ""
        return f"ended at {at}{spells}: {other} had been answering."
    return f"was closed at {at}, when {_UNENDED[spell.ending]}. At that time {other} was still answering."


def counts(amount: Range[int]) -> str:
    if amount.least == 0 < amount.most and not amount.is_open:
        return f"up to {amount.most:,}"
    return _between(f"{amount.least:,}", f"{amount.most:,}")


def sums(amount: Range[float], currency: str | None) -> str:
    return f"{_between(money(amount.least), money(amount.most))} {currency or ''}".rstrip()


def _between(least: str, most: str) -> str:
    return least if least == most else f"{least} to {most}"
