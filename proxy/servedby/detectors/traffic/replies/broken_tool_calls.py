"""Do tool calls arrive broken?

A call that is not JSON, or that is left in the text, is the host's fault, and a lasting share is a ticket.
Honest models make other ``mistakes``, which are a ticket only when they are far more frequent than usual.
"""

from msgspec import Struct
from msgspec.structs import replace

from servedby.detectors.alert import Alert, Proof
from servedby.detectors.base import Accepted, Context, Detector, Finding, Observation, Topic
from servedby.detectors.traffic.cases import Case, OpenCase
from servedby.detectors.traffic.replies import mistakes
from servedby.detectors.traffic.replies.past import Skips, faded
from servedby.detectors.traffic.shares import groups_of, suspicion_in
from servedby.detectors.window import Labels, Sample, Window
from servedby.replies.result import CallOutcome

# No honest recording has a broken call, so three in sixty are a ticket. A host that breaks one now and then
# would reach that by chance in a year, and needs four.
ENOUGH = 2.1
ENOUGH_AFTER_STRAYS = 3.1
TOLERATED = 0.015

FEWEST_SHARED_CALLS = 5  # A rate from fewer calls is of no use to other upstreams' targets.

_HOSTS_FAULTS = {
    CallOutcome.NOT_JSON: "had a garbled name, or arguments that were cut or were not JSON",
    CallOutcome.LEFT_IN_TEXT: "was left in the text as markup",
}


class CallsMemory(Struct, frozen=True, omit_defaults=True):
    faults: Case = Case()
    strays: float = 0.0  # A fading count of the cases that ended with no ticket.
    histories: mistakes.Histories = {}
    skips: Skips = Skips()


def step(memory: CallsMemory, seen: Observation, context: Context) -> Finding[CallsMemory]:
    skipped = 0
    if isinstance(seen, Window):
        for labels, sample in seen.samples():
            calls = sample.reply.calls
            skipped += calls.count(CallOutcome.SKIPPED)
            # Until a call is broken, there is nothing to count.
            if calls and (memory.faults.shares or memory.strays or _HOSTS_FAULTS.keys() & calls):
                memory = _with_calls(memory, labels, sample, context)
        memory = replace(memory, histories=mistakes.with_window(memory.histories, seen, context.at))

    # Probes come here too, so that a finding ends on time even if no traffic follows.
    faults = _faults_in(memory, context)
    if isinstance(seen, Accepted):
        faults.accept()
        memory = replace(memory, histories=mistakes.accepted(memory.histories))
    skips = memory.skips.plus(skipped, context.at)
    memory = replace(memory, faults=faults.stored(), skips=skips)

    limit = f"{skips.count:,} sampled tool calls were too large to check, or had a schema that we can't use."
    totals = ((key, each.total) for key, each in memory.histories.items())
    rates = {key: (each.calls, each.mistakes) for key, each in totals if each.calls >= FEWEST_SHARED_CALLS}
    return Finding(
        memory,
        _ticket(faults, memory, context),
        limit=limit if skips.count else "",
        suspicion=suspicion_in(memory.faults.shares),
        part={"call_rates": rates},
    )


def _faults_in(memory: CallsMemory, context: Context) -> OpenCase:
    return OpenCase(memory.faults, context, TOLERATED, ENOUGH_AFTER_STRAYS if memory.strays else ENOUGH)


def _with_calls(memory: CallsMemory, labels: Labels, sample: Sample, context: Context) -> CallsMemory:
    """A reply counts once, because one fault can break all its calls."""
    calls, faults = sample.reply.calls, _faults_in(memory, context)
    was_in_doubt = faults.is_building and not faults.is_raised_for_all
    if fault := next((each for each in calls if each in _HOSTS_FAULTS), None):
        faults.note_odd(groups_of(labels), _HOSTS_FAULTS[fault], (sample.request_id, fault.value))
    else:
        faults.note_ordinary(groups_of(labels))
    strays = faded(memory.strays, adds_one=was_in_doubt and not faults.is_building)
    return replace(memory, faults=faults.stored(), strays=strays)


def _ticket(faults: OpenCase, memory: CallsMemory, context: Context) -> Alert | None:
    if found := faults.finding():
        requests, latest = found
        summary = f"Replies to {requests} had a tool call that no app could run. The latest {latest}."
        return context.alert(summary, after="unreadable", proof=Proof(("Request", "Its call"), faults.rows))
    if excess := mistakes.finding(memory.histories, context.at):
        outcome, summary = excess
        return context.alert(summary, after=outcome.value)
    return None


DETECTOR = Detector(
    kind="broken_tool_calls",
    version=1,
    topic=Topic.TRAFFIC,
    memory=CallsMemory,
    step=step,
    advice=(
        "Send the provider the requests' ids, and ask it to check its tool parser and chat template. "
        "`servedby report` compares the hosts of one model."
    ),
)
