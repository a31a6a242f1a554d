"""The detectors of traffic, on simulated windows."""

import itertools
import random

import pytest
from msgspec.structs import replace

from benchmarks.traffic_year import HOSTS, tickets_of
from servedby.conversations import bounds
from servedby.conversations.counts import Counts
from servedby.conversations.families import family_of
from servedby.conversations.kind import RequestKind, size_of
from servedby.conversations.sizes import Size
from servedby.detectors.traffic import new_backend, shares
from servedby.detectors.traffic.names import can_answer_for
from servedby.detectors.window import Labels, Sample, Window
from servedby.dialects.base import Api
from servedby.dialects.usage import Usage
from tests.support.timeline import PRO, Timeline

OWN, OTHER, THIRD = HOSTS
FAMILY = family_of(PRO)


class Traffic(Timeline):
    def __init__(self, **policy):
        super().__init__(model=PRO, **policy)
        self.random = random.Random(0)

    def sample(self, size=None):
        rng = self.random
        size, answer = size or round(10 ** rng.uniform(3, 4.5)), rng.randint(300, 900)
        given = bounds.whole_input(round(1.1 * size) + 20, Size(size, turns=1), FAMILY)
        written = bounds.output(round(1.1 * answer), Size(answer), FAMILY, 0)
        counts = Counts(input=given, output=written, reasoning=round(1200 * rng.lognormvariate(0, 0.6)))
        usage = Usage(given.tokens, written.tokens + counts.reasoning)
        kind = RequestKind(has_tools=rng.random() < 0.3, size=size_of(size))
        labels = Labels(OWN, PRO, tier="priority", asked_tier="priority", kind=kind)
        return labels, Sample("req_1", rng.getrandbits(32), usage, counts=counts)

    def send(self, count, cheat=None, where=None, size=None):
        samples = [self.sample(size) for _ in range(count)]
        samples = [cheat(*each) if cheat and (not where or where(*each)) else each for each in samples]
        self.now += 60
        return self.see(Window.of(count, samples))

    def summary(self, kind):
        return self.verdict.alert(kind).summary


def labelled(**changes):
    return lambda labels, sample: (replace(labels, **changes), sample)


def counted(**changes):
    return lambda labels, sample: (labels, replace(sample, counts=replace(sample.counts, **changes)))


def billed(side, change):
    def cheat(labels, sample):
        bill = getattr(sample.counts, side)
        return counted(**{side: replace(bill, tokens=round(change(bill.tokens)))})(labels, sample)

    return cheat


def reasoned(change):
    return lambda labels, sample: counted(reasoning=change(sample.counts.reasoning))(labels, sample)


CHEATS = {
    "another name": ("reported_model", labelled(model="sim-aurora-mini")),
    "input tripled": ("padded_bill", billed("input", lambda tokens: 3 * tokens)),
    "input up a third": ("padded_bill", billed("input", lambda tokens: 4 / 3 * tokens)),
    "output up a third": ("padded_bill", billed("output", lambda tokens: 4 / 3 * tokens)),
    "input capped": ("cut_context", billed("input", lambda tokens: min(tokens, 4000))),
    "reasoning cut": ("cut_reasoning", reasoned(lambda tokens: tokens // 8)),
    "reasoning capped": ("cut_reasoning", reasoned(lambda tokens: min(tokens, 1000))),
    "a lesser tier": ("lesser_tier", labelled(tier="default")),
}
VICTIMS = {
    "all": None,
    "tools": lambda labels, _: labels.kind.has_tools,
    "long": lambda labels, _: labels.kind.size > 0,
}


@pytest.mark.parametrize(("name", "victims"), list(itertools.product(CHEATS, VICTIMS)))
def test_a_cheat_on_all_or_some_requests_is_a_ticket_that_counts_them_and_ends_with_it(name, victims):
    kind, cheat = CHEATS[name]
    traffic = Traffic().send(400)
    assert (traffic.alerts, traffic.verdict.traffic) == ({}, "consistent")

    traffic.send(200, cheat, VICTIMS[victims])
    assert traffic.alerts == {kind: "ticket"}
    assert "sampled" in traffic.summary(kind)
    assert traffic.verdict.traffic == ("diverges" if kind == "reported_model" else "consistent")

    assert traffic.send(1000).alerts == {}


def test_windows_of_one_request_add_up_to_one_window_of_them_all():
    samples = [CHEATS["input tripled"][1](*Traffic().sample(size)) for size in range(1000, 4000, 100)]
    windows = [Window.of(1, [each]) for each in samples]
    apart, together = Traffic(), Traffic().see(Window.of(len(samples), samples))
    for window in windows:
        apart.see(window)

    assert apart.state == together.state
    assert together.summary("padded_bill").startswith("30 of 30 sampled requests were billed more input")


@pytest.mark.parametrize("name", CHEATS)
def test_an_accepted_ticket_does_not_come_back(name):
    kind, cheat = CHEATS[name]
    traffic = Traffic().send(400).send(200, cheat)
    assert kind in traffic.alerts

    assert traffic.accept().send(400, cheat).alerts == {}


def test_a_tenth_of_replies_with_another_name_is_a_ticket_and_a_few_strays_are_not():
    traffic, renamed = Traffic(), CHEATS["another name"][1]

    assert traffic.send(100).send(5, renamed).send(200).alerts == {}
    assert "reported_model" in traffic.send(300, renamed, lambda *_: traffic.random.random() < 0.1).alerts


def test_an_alias_ends_the_ticket_and_a_requests_own_fallback_raises_none():
    traffic = Traffic().send(20, labelled(model="house-blend"))
    assert traffic.verdict.alert("reported_model").after == "house-blend"

    assert traffic.configure(aliases=("house-blend",)).send(1, labelled(model="house-blend")).alerts == {}
    assert Traffic().send(50, labelled(model="grok-4", is_fallback=True)).alerts == {}


def test_probes_that_name_another_model_are_a_ticket_from_the_first_day_and_a_new_date_is_not():
    assert Traffic().serve(PRO, 2, reported_model="sim-aurora-mini").alerts == {"reported_model": "ticket"}
    dated = Traffic().serve(PRO, 3, reported_model=f"{PRO}-2026-01-05")
    assert dated.serve(PRO, 3, reported_model=f"vendor/{PRO}-2026-06-01").alerts == {}


def test_without_new_traffic_the_state_and_the_tickets_lapse():
    traffic = Traffic().send(20).send(20, CHEATS["a lesser tier"][1])
    traffic.now += shares.STALE_SECONDS

    assert (traffic.serve(PRO).alerts, traffic.verdict.traffic) == ({}, "unchecked")


@pytest.mark.parametrize(
    ("asked", "reported"),
    [
        ("anthropic/claude-sonnet-4.5", "anthropic/claude-4.5-sonnet-20250929"),
        ("us.anthropic.claude-opus-4-1-20250805-v1:0", "claude-opus-4-1-20250805"),
        ("[tag]claude-opus-5-thinking", "claude-opus-5"),
        ("deepseek-reasoner", "deepseek-v4-flash"),
        ("mistral-large-latest", "mistral-large-2411"),
        ("gemini-flash-latest", "gemini-2.5-flash-preview-09-2025"),
        ("gemini-2.0-flash", "gemini-2.0-flash-001"),
        ("gpt-5.6", "gpt-5.6-sol"),
        ("openai-gpt-4.1", "gpt-4.1-2025-04-14"),
        ("llama-3.3-70b", "meta-llama/Llama-3.3-70B-Instruct-FP8"),
        ("openrouter/auto", "x-ai/grok-4"),
    ],
)
def test_an_honest_reply_may_respell_and_extend_the_name(asked, reported):
    assert can_answer_for(reported, asked)


@pytest.mark.parametrize(
    ("asked", "reported"),
    [
        ("gpt-4o", "gpt-4o-mini-2024-07-18"),
        ("gpt-4o", "gpt-4"),
        ("gpt-5.6", "gpt-5.6-luna"),
        ("gpt-5.4", "gpt-5"),
        ("gpt-5-pro", "gpt-5-2025-08-07"),
        ("o3", "o4"),
        ("glm-5.3", "glm-5.3-flashx"),
        ("flagship", "flagship-mini"),
        ("claude-opus-4-8", "claude-opus-4-6"),
        ("claude-opus-4-8", "claude-sonnet-4-8"),
        ("gemini-2.5-flash", "gemini-2.5-flash-lite"),
        ("mistral-large-latest", "mistral-small-2506"),
        ("gpt-oss-120b", "gpt-oss-20b"),
        ("deepseek-reasoner", "qwen3-32b"),
        ("sim-aurora-pro", "sim-cedar-pro"),
    ],
)
def test_another_version_size_or_tier_is_another_model(asked, reported):
    assert not can_answer_for(reported, asked)


@pytest.mark.parametrize("past", [30, 300])
def test_a_change_from_prose_to_code_is_no_padding_but_a_later_rise_is(past):
    def counted_at(rate, is_code):
        def change(labels, sample):
            text = sample.counts.input.text
            size = Size(text, code=text * is_code, turns=1)
            return counted(input=bounds.whole_input(round(rate * text) + 20, size, FAMILY))(labels, sample)

        return change

    traffic = Traffic().send(past, counted_at(1.07, False))

    assert traffic.send(100, counted_at(1.38, True)).alerts == {}
    assert traffic.send(20, counted_at(1.25 * 1.38, True)).alerts == {"padded_bill": "ticket"}


def test_hidden_reasoning_that_nothing_declares_is_no_padding_but_a_steady_factor_is():
    def undeclared(change):
        return lambda *sample: counted(may_hide_reasoning=True, reasoning=None)(
            *billed("output", change)(*sample)
        )

    traffic = Traffic()
    assert (
        traffic.send(500, undeclared(lambda n: n + 900 * traffic.random.lognormvariate(0, 0.8))).alerts == {}
    )
    assert Traffic().send(20, undeclared(lambda n: 3 * n)).alerts == {"padded_bill": "ticket"}


@pytest.mark.parametrize(("expect", "alerts"), [(PRO, {}), (None, {"padded_bill": "ticket"})])
def test_a_prompt_that_the_probes_show_too_is_named_only_if_the_bank_lacks_the_model(expect, alerts):
    traffic = Traffic().configure(expect=expect)
    traffic.serve(PRO, 4, input_tokens=1350).send(50, billed("input", lambda n: n + 1200), size=300)

    assert traffic.alerts == alerts
    assert not alerts or traffic.verdict.alert("padded_bill").after == "hidden prompt"


def test_reasoning_in_steps_of_64_is_a_pile_only_if_it_is_long_and_never_varies():
    traffic = Traffic()
    assert traffic.send(200, reasoned(lambda _: traffic.random.choice((448, 512, 512, 576)))).alerts == {}
    assert Traffic().send(200, reasoned(lambda _: 256)).alerts == {}
    assert Traffic().send(60, reasoned(lambda _: 1024), size=3000).alerts == {"cut_reasoning": "ticket"}


def test_less_reasoning_is_no_finding_at_a_lower_effort_or_for_much_shorter_requests():
    def lower(*sample):
        return labelled(effort="low")(*CHEATS["reasoning cut"][1](*sample))

    assert Traffic().send(300).send(300, lower).alerts == {}
    assert Traffic().send(300, size=6000).send(300, CHEATS["reasoning cut"][1], size=500).alerts == {}


@pytest.mark.parametrize(("tools", "alerts"), [(2000, {"cut_reasoning": "ticket"}), (3000, {})])
def test_less_reasoning_is_no_finding_in_an_app_with_other_tools(tools, alerts):
    def offering(tools, reasoning):
        given = bounds.whole_input(6000, Size(3000, tools=tools, turns=1), FAMILY)
        return lambda *sample: reasoned(reasoning)(*counted(input=given)(*sample))

    traffic = Traffic().send(100, offering(2000, lambda tokens: tokens), size=3000)

    assert traffic.send(100, offering(tools, lambda tokens: tokens // 8), size=3000).alerts == alerts


@pytest.mark.parametrize("victims", VICTIMS)
@pytest.mark.parametrize(
    "shape", [THIRD, replace(OWN, stream=False, usage_fields=(*OWN.usage_fields, "claude_x"))]
)
def test_a_shape_that_only_traffic_has_asks_for_probes_and_is_then_a_ticket(victims, shape):
    traffic = Traffic().serve(PRO, shape=OWN).send(200, labelled(shape=shape), VICTIMS[victims])
    assert (traffic.wants_round, traffic.alerts) == (True, {})
    assert not traffic.send(1, labelled(shape=shape), VICTIMS[victims]).wants_round

    traffic.serve(PRO, 2, shape=OWN)
    assert (traffic.alerts, traffic.verdict.traffic) == ({"other_route": "ticket"}, "diverges")
    assert traffic.send(200).alerts == {}


def test_a_route_whose_usage_has_a_field_only_now_and_then_is_one_route():
    cached = replace(THIRD, usage_fields=(*THIRD.usage_fields, "prompt_tokens_details"))
    traffic = Traffic().serve(PRO, shape=OWN)
    for shape in (cached, THIRD) * 10:
        traffic.send(1, labelled(shape=shape))

    assert traffic.serve(PRO, 2, shape=OWN).alerts == {"other_route": "ticket"}


def test_a_new_shape_that_the_probes_have_too_is_no_finding():
    traffic = Traffic().serve(PRO, 2, shape=OWN).send(100).send(30, labelled(shape=OTHER))
    assert traffic.wants_round

    assert traffic.serve(PRO, 8, shape=OTHER).alerts == {}


def test_probes_that_change_shape_alone_are_a_ticket_only_once_traffic_has_kept_its_own():
    traffic = Traffic().serve(PRO, 2, shape=OWN).send(100).serve(PRO, 7, shape=OTHER)

    assert traffic.alerts == {}
    assert traffic.send(20).alerts == {"other_route": "ticket"}


def test_in_a_dialect_that_no_probe_uses_only_a_new_shape_that_takes_over_is_a_ticket():
    old, new = (labelled(shape=replace(shape, api=Api.MESSAGES)) for shape in (OTHER, THIRD))
    traffic = Traffic().serve(PRO, shape=OWN).send(100, old).serve(PRO, 8, shape=OWN)

    assert traffic.alerts == {}
    assert traffic.send(30, new).alerts == {"other_route": "ticket"}


def test_a_new_fingerprint_or_name_asks_for_a_probe_but_not_the_first_nor_a_known_one():
    traffic = Traffic()

    asked = [traffic.send(1, labelled(system_fingerprint=each)).wants_round for each in (1, 1, 0, 2, 1, 2)]

    assert asked == [False, False, False, True, False, False]
    assert traffic.send(1, labelled(model=f"{PRO}-2026-06-01")).wants_round


def test_a_new_fingerprint_that_had_to_wait_is_probed_later():
    traffic = Traffic()
    asked = [traffic.send(1, labelled(system_fingerprint=each)).wants_round for each in range(1, 6)]
    assert asked == [False, True, True, True, False]

    traffic.now += 1 / new_backend.PROBES.rate

    assert traffic.send(1, labelled(system_fingerprint=5)).wants_round


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 51])  # The last is a router whose templates differ widely.
def test_honest_simulated_traffic_with_changing_workloads_and_mixed_hosts_raises_nothing(seed):
    assert tickets_of(seed, days=8, samples_a_day=240, days_a_workload=2) == []
