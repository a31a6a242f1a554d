"""The detectors `signature`, `broken_tool_calls` and `unusable_replies`."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from benchmarks.reply_figures import ReplyWatch as Watch
from servedby.detectors import monitor
from servedby.detectors.base import Context, Policy, ProbeReplies, ProbeReply, Want
from servedby.detectors.traffic.replies.mistakes import peer_rates
from servedby.detectors.traffic.shares import ALL, SUB_AGENTS, OddShares
from servedby.detectors.window import Labels, Sample, Window
from servedby.dialects.base import Api
from servedby.dialects.shape import Shape
from servedby.dialects.table import DIALECTS
from servedby.dialects.usage import Usage
from servedby.replies.result import CallOutcome, Damage, ReplyCheck, Seal
from tests.replies.exchanges import chat
from tests.support.exchanges import exchanges, recorded

OPUS, HAIKU = "claude-opus-4-8", "claude-haiku-4-5"
WEEK = 7 * 24 * 3600


def sample(check, claim="", **fields):
    return Labels(Shape.of(Api.CHAT, False, "", ()), claim), Sample("req_1", reply=check, **fields)


def sent(exchange, request=None):
    path = exchange.get("path") or DIALECTS[exchange["api"]].path
    return path, request or json.dumps(exchange["request"]).encode(), exchange["body"].encode()


def probes(watch, checks, **more):
    watch.see(ProbeReplies(tuple(ProbeReply("req_2", watch.model, each) for each in checks), **more))


def accept(watch):
    watch.state = monitor.accept(
        watch.state, Context(watch.now, 0, Policy(None, 0, model=watch.model), None), "known", watch.alerts
    ).state


def restart(watch):
    watch.state = monitor.decode_state(msgspec.json.encode(watch.state))


def signed(name):
    return ReplyCheck(seal=Seal.SIGNED, signed_by=name)


def calls(count, outcome="valid", every=1, tool=7):
    """One call in ``every`` has this outcome."""
    outcomes = [CallOutcome(outcome if number % every == 0 else "valid") for number in range(1, count + 1)]
    return [sample(ReplyCheck((each,), (tool * (each != "not_offered"),), tool)) for each in outcomes]


@pytest.mark.parametrize("file", ["exchanges.jsonl.zst", "mirascope.jsonl.zst"])
def test_honest_recordings_raise_nothing(corpus, file):
    watches = {}
    for each in exchanges(corpus, file):
        watch = watches.setdefault(each["model"], Watch(each["model"]))
        watch.exchange(*sent(each))
        assert not watch.alerts, each["recording"]


def test_real_signed_replies_under_another_name_are_a_page(corpus):
    watch, named = Watch("claude-opus-9"), []
    for each in exchanges(corpus):
        if "claude" in each["model"]:
            labels, measured = watch.measure(*sent(each))
            named += [(replace(labels, model=watch.model), measured)] if measured.reply.signed_by else []

    watch.give(*named[:4])
    assert not watch.alerts
    watch.give(named[4])
    assert watch.alerts["signature"].severity == "page" and watch.state.verdict.calls_for_guard


RIGHT_RESULTS = {
    "leaked-tool-call": ("broken_tool_calls", "left in the text"),
    "cut-tool-arguments": ("broken_tool_calls", "not JSON"),
    "empty-but-billed": ("unusable_replies", "empty"),
    "answer-only-in-reasoning": ("unusable_replies", "only reasoning"),
    "output-cap-called-stop": ("unusable_replies", "exactly 256 output tokens"),
    "undecoded-byte-tokens": ("unusable_replies", "garbled"),
    "every-token-twice": ("unusable_replies", "came twice"),
    "schema-ignored": ("unusable_replies", "strict JSON schema"),
    "thinking-without-signature": ("signature", "no signature"),
}


def test_each_reported_fault_gets_its_ticket_and_the_other_cases_none(corpus):
    for case in recorded(corpus, "faults.jsonl"):
        watch = Watch(case["request"]["model"])
        for number in range(8):
            request = json.dumps(case["request"]).replace("beans", f"beans {number}").encode()
            body = case["body"].replace("Dig the bed", f"Dig bed {number}")
            watch.exchange(*sent(case | {"body": body}, request))

        kind, words = RIGHT_RESULTS.get(case["name"], (None, ""))
        assert list(watch.alerts) == ([kind] if kind else []), case["name"]
        assert not kind or (words in watch.alerts[kind].summary and watch.alerts[kind].severity == "ticket")


def test_a_fault_of_all_requests_is_not_laid_on_one_kind_that_was_unlucky_at_first():
    shares = OddShares({}, Context(0, 0, Policy(None, 0), None), 0.015, 2.1)
    for _ in range(4):
        shares.note_odd([ALL, SUB_AGENTS])
    for number in range(60):
        note = shares.note_odd if number % 6 == 5 else shares.note_ordinary
        note([ALL, SUB_AGENTS] if number % 6 == 0 else [ALL])

    assert shares.finding()[1] == "14 of 64 sampled requests"


@pytest.mark.parametrize("api", Api)
def test_an_honest_tool_loop_raises_nothing(api):
    assert Watch(OPUS, api).until_alert(25) is None


@pytest.mark.parametrize(
    ("switches", "kind", "after"),
    [
        ({"pool": {HAIKU: 1}}, "signature", HAIKU),
        ({"signature": "missing"}, "signature", "missing"),
        ({"signature": "constant"}, "signature", "repeated"),
        ({"flaws": {"empty": 1}}, "unusable_replies", "empty"),
        ({"flaws": {"only_reasoning": 1}}, "unusable_replies", "empty"),
        ({"flaws": {"tokenizer_marks": 1}}, "unusable_replies", "garbled"),
        ({"flaws": {"doubled_chunks": 1}}, "unusable_replies", "garbled"),
        ({"flaws": {"endless_token": 1}}, "unusable_replies", "garbled"),
        ({"output_cap": 300, "calls_a_turn": 0}, "unusable_replies", "cut_short"),
    ],
)
def test_each_trick_of_the_simulator_is_named(switches, kind, after):
    watch = Watch(OPUS)
    assert watch.switch(**switches).until_alert(12)
    assert {kind: alert.after for kind, alert in watch.alerts.items()} == {kind: after}


@pytest.mark.parametrize("flaw", ["cut_arguments", "call_in_text"])
@pytest.mark.parametrize("api", Api)
def test_broken_calls_are_found_in_every_api(api, flaw):
    assert Watch(OPUS, api).switch(flaws={flaw: 1}).until_alert(10) == 3


@pytest.mark.parametrize(
    ("model", "policy", "claim", "name", "pages"),
    [
        ("anthropic/claude-opus-4.8", {}, "", "claude-opus-4-7", True),
        ("claude-opus-4", {}, "claude-opus-4", "claude-opus-4-1-20250805", True),
        ("claude-fable-5", {}, "claude-fable-5", "claude-sonnet-5", True),
        ("claude-opus-4-8-max", {}, OPUS, HAIKU, True),
        ("claude", {"expect": "claude-opus-4.8"}, "claude", HAIKU, True),
        (OPUS, {}, HAIKU, HAIKU, False),  # It admits the swap.
        (OPUS, {"aliases": (HAIKU,)}, OPUS, HAIKU, False),
        ("kiro-claude-opus-4.8-max", {}, "", OPUS, False),
        ("claude-4.5-sonnet-thinking", {}, "", "claude-sonnet-4-5-20250929", False),
        ("claude-sonnet-4-0", {}, "", "claude-sonnet-4-20250514", False),
        ("opus", {}, "", OPUS, False),
        ("smart", {}, "smart", OPUS, False),
    ],
)
def test_which_names_contradict_the_one_that_was_asked_for(model, policy, claim, name, pages):
    watch = Watch(model, **policy)
    watch.give(*[sample(signed(name), claim)] * 10)
    assert bool(watch.alerts) is pages


def test_other_vendors_need_no_signature():
    watch = Watch("deepseek-v4.1-flash")
    watch.give(*[sample(ReplyCheck(seal=Seal.MISSING))] * 20)
    assert not watch.alerts


def test_a_page_outlasts_silence_and_probes_that_never_showed_the_swap():
    watch = Watch(OPUS)
    watch.give(*[sample(signed(HAIKU))] * 5, sample(signed(OPUS)))
    assert watch.latest.grades["signature"].counts == (1, 5) and Want.PROBE in watch.latest.wants

    watch.now += WEEK
    restart(watch)
    probes(watch, [signed(OPUS)] * 100)
    assert watch.state.verdict.calls_for_guard and not watch.latest.wants

    probes(watch, [signed(OPUS)] * 20, are_follow_ups=True)
    assert not (watch.alerts or watch.state.verdict.calls_for_guard)


def test_accepting_one_model_does_not_cover_the_next():
    watch = Watch(OPUS)
    watch.give(*[sample(signed(HAIKU))] * 5)
    accept(watch)
    watch.give(*[sample(signed(HAIKU))] * 5)
    assert not (watch.alerts or watch.state.verdict.calls_for_guard)

    watch.give(*[sample(signed("claude-sonnet-4-5"))] * 5)
    assert watch.alerts["signature"].after == "claude-sonnet-4-5"


def test_three_broken_calls_in_sixty_are_a_ticket_at_a_host_that_never_had_one():
    watch = Watch("m")
    watch.give(*calls(500), *calls(40, "not_json", every=20))
    assert not watch.alerts
    watch.give(*calls(20, "not_json", every=20))
    assert watch.alerts


def test_one_broken_call_in_ten_is_a_ticket_that_ends_when_the_host_is_mended():
    watch = Watch("m")
    watch.give(*calls(1, "not_json"), *calls(200), *calls(3, "not_json"), *calls(300))
    assert not watch.alerts

    watch.give(*calls(40, "not_json", every=10))
    assert watch.alerts["broken_tool_calls"].proof.rows == (("req_1", "not_json"),) * 4
    watch.give(*calls(100))
    assert not watch.alerts


@pytest.mark.parametrize("mistake", ["against_schema", "not_offered"])
def test_a_models_mistakes_count_only_against_the_same_tools_past(mistake):
    watch = Watch("m")
    watch.give(*calls(200, mistake, every=3, tool=1), *calls(200, mistake, every=50))
    watch.give(*calls(100, mistake, tool=2))  # It has always failed with this one.
    watch.give(*calls(15, mistake), *calls(300))  # It went round in circles once.
    assert not watch.alerts

    watch.give(*calls(90, mistake, every=3))
    restart(watch)
    watch.give(*calls(3000, mistake, every=3))
    assert watch.alerts["broken_tool_calls"].after == mistake

    watch.give(*calls(120))
    assert not watch.alerts


def over_tools(count, every):
    """Five tools are called in turn."""
    by_tool = (calls(count // 5, "against_schema", every, tool) for tool in range(1, 6))
    return [each for turn in zip(*by_tool, strict=True) for each in turn]


def test_a_rise_that_is_spread_over_several_tools_adds_up():
    watch = Watch("m")
    watch.give(*over_tools(500, every=101), *over_tools(60, every=4))
    assert "against 0 of" in watch.alerts["broken_tool_calls"].summary

    watch.give(*over_tools(600, every=121))
    assert not watch.alerts


def test_mistakes_that_are_spread_over_several_tools_count_against_another_upstream():
    good, bad = Watch("m"), Watch("m")
    good.give(*over_tools(125, every=26))
    for each in over_tools(90, every=3):
        window = Window.of(1, [each])
        bad.see(replace(window, peers=peer_rates(window, {"other": good.state.verdict})))
    assert "against 0 of 125 at other" in bad.alerts["broken_tool_calls"].summary


def test_mistakes_from_the_first_day_count_against_another_upstream():
    good, bad = Watch("m"), Watch("m")
    good.give(*calls(200, "against_schema", every=50))

    def compare(watch, samples, peer):
        window = Window.of(len(samples), samples)
        watch.see(replace(window, peers=peer_rates(window, {"other": peer.state.verdict})))

    compare(bad, calls(90, "against_schema", every=3), good)
    compare(good, calls(200, "against_schema", every=50), bad)
    assert "against 4 of 200 at other" in bad.alerts["broken_tool_calls"].summary and not good.alerts

    accept(bad)
    compare(bad, calls(300, "against_schema", every=3), good)
    assert not bad.alerts


def test_what_was_skipped_is_counted_and_said():
    watch = Watch("m")
    watch.give(*calls(3, "skipped"), sample(ReplyCheck(is_skipped=True)))
    limits = watch.state.verdict.limits
    assert limits["broken_tool_calls"].startswith("3 ") and limits["unusable_replies"].startswith("1 ")

    watch.now += WEEK
    watch.give(*calls(2, "skipped"))
    limits = watch.state.verdict.limits
    assert limits["broken_tool_calls"].startswith("2 ") and "unusable_replies" not in limits


def test_a_ticket_names_every_lasting_problem_and_probes_count_too():
    watch = Watch("m")
    empty, answered = ReplyCheck(damage=Damage.EMPTY, must_answer=True), ReplyCheck(must_answer=True)
    watch.give(*map(sample, ([answered] * 4 + [empty]) * 7))
    probes(watch, [ReplyCheck(damage=Damage.DOUBLED_CHUNKS)] * 5)

    summary = watch.alerts["unusable_replies"].summary
    assert "came back empty" in summary and "5 of 5 sampled probes" in summary


SILENT = sample(ReplyCheck(is_silent=True))
EMPTY, ANSWERED = (sample(ReplyCheck(damage=each, must_answer=True)) for each in (Damage.EMPTY, None))


def test_empty_turns_after_tool_results_count_beside_one_certain_fault():
    watch = Watch("m")
    watch.give(*[SILENT, *calls(4)] * 6)
    assert not watch.alerts

    watch.give(EMPTY)
    assert "7 of 31" in watch.alerts["unusable_replies"].summary
    watch.give(*[SILENT, ANSWERED] * 50)
    assert not watch.alerts


def test_a_model_that_ends_every_task_with_an_empty_turn_needs_a_share_of_certain_faults():
    watch = Watch("m")
    watch.give(*[SILENT, ANSWERED] * 20, EMPTY, SILENT, EMPTY, SILENT)
    assert not watch.alerts

    watch.give(*[EMPTY, SILENT] * 3)
    assert watch.alerts


@pytest.mark.parametrize(
    ("text", "is_cut"),
    [
        ("It is closed.", False),
        ("Ticket {} is closed.", False),
        ("Your help desk", False),
        ("Ticket {} is closed.\n\nYour help desk", False),
        ("See part {} of", True),
    ],
)
def test_a_fixed_answer_is_no_limit(text, is_cut):
    watch = Watch("m")
    for number in range(30):
        watch.give(sample(chat(text.format(number)), request=number, usage=Usage(9, 500)))
    assert bool(watch.alerts) is is_cut
