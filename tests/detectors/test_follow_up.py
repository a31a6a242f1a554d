"""Timelines of a target's follow-ups."""

import random

import pytest
from msgspec.structs import replace

from benchmarks import follow_up_figures
from benchmarks.accuracy import PUBLISHED, read_answers
from servedby.conversations.kind import RequestKind
from servedby.detectors.traffic.follow_ups.reading import FollowUp
from servedby.detectors.window import KindInput, Labels, Sample, Window
from servedby.dialects.base import Api
from servedby.dialects.follow_ups.app_request import ReplyFacts
from servedby.dialects.shape import Shape
from servedby.dialects.usage import Usage
from servedby.fingerprint.discriminant.scorer import fit
from servedby.fingerprint.scoring import Evidence
from tests.support.timeline import BASALT, EVERY_MODEL, HOUR, MINI, PRO, Timeline

RAW = 200

CHAT = RequestKind()
TASK = RequestKind(has_tools=True, size=2)
LOOP = RequestKind(has_tools=True, ends_in_tool_result=True, size=2)
LONG_LOOP = RequestKind(has_tools=True, ends_in_tool_result=True, size=3)
SUB_AGENT = RequestKind(has_tools=True, ends_in_tool_result=True, is_sub_agent=True, size=2)


def target(model=PRO, **settings):
    return Timeline(model, follow_up_interval=6 * HOUR, **settings).serve(model, 3)


def chats():
    return traffic(target(), {CHAT: 50_000})


def traffic(timeline, tokens, bar=""):
    """So many tokens of each kind, in short requests."""
    inputs = (KindInput(kind, bar, max(10, each // 5000), each) for kind, each in tokens.items())
    return timeline.see(Window(inputs=tuple(inputs)))


def requests(timeline, kind, *lengths):
    samples = [(Labels(Shape(Api.CHAT, False), kind=kind), Sample(usage=Usage(each))) for each in lengths]
    return timeline.see(Window.of(len(lengths), samples, [KindInput(kind, "", len(lengths), sum(lengths))]))


def follow(timeline, model, times=1, kind=CHAT, *, tokens=5000, off_by=0, cached=5000, ids="a-", **facts):
    for _ in range(times):
        usage = Usage(RAW) if facts.get("is_control") else Usage(tokens, cached_tokens=4000)
        counted = (
            Usage() if off_by is None else Usage(usage.input_tokens + RAW + 12 + off_by, cached_tokens=cached)
        )
        original, reply = (
            ReplyFacts(usage, Shape(Api.CHAT, False, "a-")),
            ReplyFacts(counted, Shape(Api.CHAT, False, ids)),
        )
        numbers = EVERY_MODEL[model].answer(310, timeline.rng) if model else ()
        timeline.see(FollowUp(numbers, reply, original, RAW, kind, **facts))
    return timeline


def wanted(timeline):
    return timeline.verdict.checked.wanted


def test_two_that_fit_verify_the_traffic_for_a_while():
    timeline = follow(chats(), PRO)
    assert (timeline.verdict.traffic, wanted(timeline)) == ("consistent", (CHAT,))
    assert follow(timeline, PRO).verdict.traffic == "verified"

    timeline.now += 18 * HOUR
    assert (timeline.serve(PRO).verdict.traffic, timeline.verdict.checked.share) == ("consistent", 0)


def test_a_follow_up_speaks_for_its_kind_alone_and_the_heaviest_is_wanted_first():
    timeline = follow(traffic(target(), {TASK: 100_000, LOOP: 300_000, LONG_LOOP: 600_000}), PRO, 3, TASK)
    checked = timeline.verdict.checked
    assert (timeline.verdict.traffic, checked.share, checked.wanted) == ("consistent", 0.1, (LONG_LOOP, LOOP))
    assert checked.untested[0] == (f"no recent follow-up has tested {LONG_LOOP}", 0.6)

    assert follow(follow(timeline, PRO, 1, LONG_LOOP), PRO, 1, LOOP).verdict.checked.share == 0.4
    follow(timeline, PRO, 1, LONG_LOOP)
    assert (timeline.verdict.traffic, timeline.verdict.checked.share) == ("verified", 1)


@pytest.mark.parametrize(("barred", "state"), [(19_000, "verified"), (21_000, "consistent")])
def test_verified_needs_four_fifths_of_the_input(barred, state):
    timeline = traffic(traffic(target(), {LOOP: 100_000 - barred}), {LOOP: barred}, bar="they are odd")

    assert follow(timeline, PRO, 2, LOOP).verdict.traffic == state
    assert timeline.verdict.checked.untested == (("they are odd", barred / 100_000),)


@pytest.mark.parametrize(
    ("tested", "reach"), [(10_000, 18_000), (80_000, 100_000), (110_000, 128_000), (190_000, 200_000)]
)
def test_a_follow_up_speaks_for_no_request_that_is_much_longer_or_past_a_common_line(tested, reach):
    timeline = follow(requests(target(), LOOP, *[tested] * 9), PRO, 2, LOOP, tokens=tested)
    assert requests(timeline, LOOP, reach).verdict.traffic == "verified"

    verdict = requests(timeline, LOOP, reach + 1).verdict
    assert (verdict.traffic, verdict.checked.least_tokens) == ("consistent", ((LOOP, reach),))
    assert follow(timeline, PRO, 1, LOOP, tokens=tested).verdict.traffic == "consistent"
    assert follow(timeline, PRO, 1, LOOP, tokens=reach + 1).verdict.traffic == "verified"


def test_short_follow_ups_do_not_speak_for_the_long_requests_that_came_before_them():
    timeline = requests(target(), LONG_LOOP, 110_000, 110_000, 110_000, 170_000)
    verdict = follow(timeline, PRO, 2, LONG_LOOP, tokens=110_000).verdict

    assert (verdict.traffic, verdict.checked.share) == ("consistent", 0.66)
    assert "above 128,000 tokens" in verdict.checked.untested[0][0]


def test_refusing_only_long_follow_ups_is_trouble_that_short_ones_do_not_end():
    timeline = follow(requests(target(), LONG_LOOP, 110_000, 170_000), PRO, 2, LONG_LOOP, tokens=110_000)
    for _ in range(4):
        timeline.see(FollowUp((), ReplyFacts(), ReplyFacts(Usage(170_000)), RAW, LONG_LOOP))

    assert "above 128,000" in follow(timeline, PRO, 1, LONG_LOOP, tokens=110_000).verdict.checked.trouble


def test_a_kind_that_no_test_includes_goes_before_heavier_ones_and_before_any_second_test():
    timeline = traffic(target(), {LONG_LOOP: 700_000, LOOP: 280_000, SUB_AGENT: 20_000})

    assert wanted(follow(timeline, PRO, 1, LONG_LOOP)) == (SUB_AGENT, LOOP, LONG_LOOP)


def test_a_doubt_has_the_follow_ups_to_itself_for_a_minute_with_the_kinds_that_include_it():
    timeline = traffic(target(), {LONG_LOOP: 90_000, TASK: 9000, LOOP: 9000, SUB_AGENT: 1000})
    checked = follow(timeline, BASALT, 1, LOOP).verdict.checked
    assert (set(checked.urgent), checked.urgent_until) == ({LOOP, LONG_LOOP, SUB_AGENT}, timeline.now + 60)

    assert follow(timeline, PRO, 1, LONG_LOOP).verdict.checked.urgent == (LOOP,)


def test_a_page_leaves_the_sizes_that_passed_tested():
    timeline = follow(traffic(target(), {LOOP: 90_000, LONG_LOOP: 10_000}), PRO, 2, LOOP)
    checked = follow(timeline, BASALT, 4, LONG_LOOP).verdict.checked

    assert timeline.alerts == {"follow_up": "page"}
    assert (checked.share, checked.untested) == (0.9, (("their follow-ups have raised a doubt", 0.1),))


def test_a_page_about_a_kind_that_had_passed_ends_the_tests_from_before_it():
    timeline = follow(traffic(target(), {LOOP: 90_000, LONG_LOOP: 10_000}), PRO, 2, LOOP)
    assert follow(timeline, PRO, 1, LONG_LOOP).verdict.checked.share == 1

    timeline.now += HOUR
    assert follow(timeline, BASALT, 4, LONG_LOOP).verdict.checked.share == 0


def test_one_clean_follow_up_refutes_a_recount_that_a_template_could_explain():
    timeline = follow(follow(target(), PRO, is_control=True), PRO, 1, TASK, off_by=40)
    assert timeline.verdict.checked.urgent == (TASK,)

    assert follow(timeline, PRO, 1, LOOP).verdict.checked.urgent == ()


def test_the_main_kind_is_wanted_again_if_the_schedule_has_passed_it_over():
    timeline = follow(follow(traffic(target(), {LOOP: 9000, TASK: 1000}), PRO, 2, LOOP), PRO, 1, TASK)

    assert wanted(follow(timeline.serve(PRO, 10), PRO, 1, TASK)) == (LOOP,)


def test_a_small_new_kind_holds_the_verdict_back_for_an_interval_at_most():
    timeline = follow(traffic(target(), {LOOP: 97_000, SUB_AGENT: 3000}), PRO, 2, LOOP)
    assert (timeline.verdict.traffic, wanted(timeline)) == ("consistent", (SUB_AGENT,))
    assert timeline.verdict.checked.reservation.startswith(f"{SUB_AGENT} are new")

    assert timeline.serve(PRO, 7).verdict.traffic == "verified"


def test_a_new_kind_holds_the_verdict_back_however_small_and_before_any_window_has_counted_it():
    timeline = follow(traffic(target(), {LOOP: 1_000_000}), PRO, 2, LOOP, waiting=((SUB_AGENT, 2000),))
    assert (timeline.verdict.traffic, wanted(timeline)) == ("consistent", (SUB_AGENT,))

    assert traffic(timeline, {SUB_AGENT: 2000}).verdict.traffic == "consistent"
    assert follow(timeline, PRO, 1, SUB_AGENT).verdict.traffic == "verified"


def test_a_new_kind_starts_from_the_place_that_worked_for_requests_with_the_same_ending():
    timeline = follow(follow(target(), None, 1, LOOP), PRO, 1, LOOP)

    checked = traffic(timeline, {LOOP: 9000, LONG_LOOP: 9000, TASK: 9000}).verdict.checked
    assert dict(checked.rotations) == {LOOP: 1, LONG_LOOP: 1}


def test_a_ticket_asks_for_no_retries_of_the_kinds_that_bear_it_out():
    timeline = follow(traffic(target(), {LOOP: 9000, TASK: 9000}), PRO, is_control=True)
    follow(follow(follow(timeline, PRO, 4, LOOP, off_by=300), PRO, 1, TASK, off_by=300), PRO, 1, off_by=300)

    assert (timeline.alerts, wanted(timeline)) == ({"follow_up": "ticket"}, ())
    assert "They were of 3 kinds" in timeline.verdict.alerts[0].summary


def test_a_kind_that_another_detector_doubts_is_tested_again_at_once():
    timeline = follow(follow(traffic(target(), {LOOP: 9000, TASK: 1}), PRO, 2, LOOP), PRO, 1, TASK)
    verdict = replace(timeline.verdict, doubts={"another": (str(TASK),)})
    timeline.state = replace(timeline.state, verdict=verdict)

    assert wanted(timeline.serve(PRO)) == (TASK,)
    assert wanted(follow(timeline, PRO, 1, TASK)) == ()


def test_refusing_the_follow_ups_of_one_kind_ends_its_test_and_is_trouble():
    timeline = follow(follow(traffic(target(), {LOOP: 9000, TASK: 1000}), PRO, 2, LOOP), PRO, 1, TASK)
    for _ in range(4):
        timeline.see(FollowUp((), ReplyFacts(), ReplyFacts(Usage(5000)), RAW, LOOP))
    checked = follow(timeline, PRO, 1, TASK).verdict.checked

    assert (timeline.verdict.traffic, checked.untested) == ("consistent", (("their follow-ups fail", 0.9),))
    assert str(LOOP) in checked.trouble


@pytest.mark.parametrize(
    ("shape", "is_trouble"), [(None, True), (Shape(Api.CHAT, False), False)], ids=["refused", "ignored"]
)
def test_refusing_all_follow_ups_of_a_small_kind_is_trouble_and_ignoring_them_is_not(shape, is_trouble):
    timeline = follow(traffic(target(), {LOOP: 97_000, SUB_AGENT: 3000}), PRO, 2, LOOP)
    for _ in range(4):
        timeline.see(FollowUp((), ReplyFacts(shape=shape), ReplyFacts(Usage(5000)), RAW, SUB_AGENT))

    assert (str(SUB_AGENT) in timeline.verdict.checked.trouble) is is_trouble


def test_fingerprints_verify_nothing_until_there_is_a_recount():
    timeline = follow(chats(), PRO, 3, off_by=None)
    assert (timeline.verdict.traffic, timeline.verdict.checked.share) == ("consistent", 0)

    assert follow(timeline, PRO, 2).verdict.traffic == "verified"


def test_one_foreign_answer_asks_for_more_of_its_kind_and_raises_nothing():
    timeline = follow(follow(chats(), PRO, 2), BASALT)
    assert (timeline.alerts, timeline.verdict.traffic, wanted(timeline)) == ({}, "unchecked", (CHAT,))

    follow(timeline, PRO, 12)
    assert (timeline.alerts, timeline.verdict.traffic, wanted(timeline)) == ({}, "verified", ())


@pytest.mark.parametrize("served", [BASALT, MINI])
def test_another_model_pages_also_inside_the_family(served):
    timeline = follow(target(), served, 2)
    assert timeline.alerts == {}

    verdict = follow(timeline, served, 4).verdict
    assert (timeline.alerts, verdict.alerts[0].after) == ({"follow_up": "page"}, served)
    assert (verdict.identity, verdict.calls_for_guard, wanted(timeline)) == ("match", True, ())


def test_honest_kinds_neither_hide_a_swapped_one_nor_end_its_page():
    timeline = traffic(target(), {LOOP: 9000, SUB_AGENT: 1000})
    for _ in range(3):
        follow(follow(timeline, PRO, 8, LOOP), BASALT, 1, SUB_AGENT)
    assert follow(timeline, PRO, 40, LOOP).alerts == {"follow_up": "page"}

    assert follow(timeline, PRO, 6, SUB_AGENT).alerts == {}


@pytest.mark.parametrize(("model", "off_by"), [(None, 0), (PRO, None)], ids=["no list", "no counts"])
def test_follow_ups_that_withhold_something_end_no_page(model, off_by):
    assert follow(follow(target(), BASALT, 4), model, 40, off_by=off_by).alerts == {"follow_up": "page"}


def test_longer_requests_can_end_a_page_once_the_shorter_have_stopped():
    timeline = follow(traffic(target(), {LOOP: 9000, LONG_LOOP: 9000}), BASALT, 4, LOOP)
    assert timeline.verdict.checked.next_up == (LOOP,)

    traffic(timeline.serve(PRO, 7), {LONG_LOOP: 9000})
    assert follow(timeline, PRO, 6, LONG_LOOP).alerts == {}


def test_traffic_that_gets_the_same_wrong_model_as_the_probes_does_not_diverge():
    timeline = Timeline(PRO, follow_up_interval=6 * HOUR).serve(BASALT, 3)

    assert follow(timeline, BASALT, 6).verdict.traffic == "consistent"


@pytest.mark.parametrize(
    ("signs", "severity"), [({}, "ticket"), ({"cached": 0}, "ticket"), ({"ids": "b-"}, "page")]
)
def test_a_recount_pages_only_with_a_second_sign_which_a_lost_cache_is_not(signs, severity):
    timeline = follow(target(has_bank=False), None, off_by=300, **signs)
    assert (timeline.alerts, timeline.verdict.checked.control) == ({}, "")

    follow(follow(timeline, None, is_control=True), None, 3, off_by=280, **signs)
    assert (timeline.alerts, timeline.verdict.traffic) == ({"follow_up": severity}, "diverges")

    assert follow(timeline, None, 6).alerts == {}


@pytest.mark.parametrize(
    ("offsets", "alerts"), [([40] * 4 + [0, -40] + [40] * 9, {}), ([40] * 7, {"follow_up": "ticket"})]
)
def test_recounts_that_are_off_both_ways_show_a_router(offsets, alerts):
    timeline = follow(target(), PRO, is_control=True)
    for off_by in offsets:
        assert follow(timeline, PRO, 1, LOOP, off_by=off_by, cached=0).alerts in ({}, alerts)
    assert timeline.alerts == alerts


@pytest.mark.parametrize(
    ("tokens", "off_by", "is_clean"), [(150_000, 40, True), (150_000, 120, False), (5000, 40, False)]
)
def test_a_template_of_tools_raises_no_doubt_about_a_long_request(tokens, off_by, is_clean):
    timeline = follow(target(), PRO, is_control=True)

    assert (
        follow(timeline, PRO, 1, LOOP, tokens=tokens, off_by=off_by).verdict.checked.urgent == ()
    ) is is_clean


def test_a_control_explains_an_upstreams_own_prompt():
    timeline = follow(follow(chats(), PRO, off_by=-150), PRO, off_by=-150, is_control=True)

    assert (follow(timeline, PRO, 8, off_by=-150).alerts, timeline.verdict.traffic) == ({}, "verified")


def test_a_new_system_prompt_for_the_probes_does_not_blind_the_recount():
    timeline = target(has_bank=False).serve(PRO, 6, input_tokens=RAW + 900)
    timeline.configure(setup="with no system prompt").serve(PRO, 6, input_tokens=RAW)

    follow(follow(timeline, None, is_control=True), None, 4, off_by=300)

    assert timeline.alerts == {"follow_up": "ticket"}


def test_an_acceptance_covers_what_the_apps_get_now_and_no_other_model():
    timeline = follow(follow(target(), BASALT, 4).accept(), BASALT, 8)
    assert (timeline.alerts, timeline.verdict.traffic, wanted(timeline)) == ({}, "diverges", ())

    assert follow(timeline, "sim-dune-max", 10).alerts == {"follow_up": "page"}


def test_switching_follow_ups_off_ends_their_alert():
    timeline = follow(target(), BASALT, 4).configure(follow_up_interval=None)

    assert timeline.serve(PRO).alerts == {}


def test_real_answers_under_long_prompts_tell_their_model_from_another_familys(corpus):
    honest, _, caught, swaps = follow_up_figures.fingerprint_counts(corpus, targets=1, orders=3)

    assert honest == 0
    assert caught >= 0.9 * swaps


@pytest.mark.parametrize("targets", [1, 10_000])
def test_six_real_answers_of_the_cheaper_model_of_a_family_page_at_any_rate(corpus, targets):
    in_bank = read_answers(corpus / "unified_reference.jsonl")
    scorer, seen, rng = fit(in_bank), {each.numbers for each in in_bank}, random.Random(0)
    answers = [each.numbers for each in read_answers(corpus / PUBLISHED) if each.model.id == "gpt-6-luna"]
    unseen = [each for each in answers if each not in seen]

    runs = (rng.sample(unseen, 6) for _ in range(20))
    assert {follow_up_figures.worst_alert(each, "gpt-6-sol", scorer, targets) for each in runs} == {"page"}


def test_real_answers_that_lean_to_the_cheaper_model_are_a_ticket_and_ask_for_more(corpus):
    target = follow_up_figures.Target("gpt-6-sol", fit(read_answers(corpus / "unified_reference.jsonl")), 1)
    answers = [
        each for each in read_answers(corpus / "other_channels.jsonl") if each.model.id == "gpt-6-luna"
    ]
    for answer in answers:
        finding = target.see(FollowUp(answer.numbers, ReplyFacts(), ReplyFacts(), None))

    assert (finding.alert.after, finding.part["checked"].wanted) == ("gpt-6-luna", (CHAT,))


def test_a_near_relative_that_no_one_answer_shows_keeps_its_page():
    class Leaning:
        odds = 6.0

        def __getattr__(self, name):
            return getattr(scorer, name)

        def weigh(self, *_):
            return Evidence(0.9, MINI, is_unlike=False, fits=True, relatives={MINI: self.odds})

    timeline = target()
    scorer, timeline.scorer = timeline.scorer, Leaning()
    states = [follow(timeline, PRO).alerts for _ in range(60)]
    assert states[15:] == [{"follow_up": "page"}] * 45
    assert "32 of the last 32" in timeline.verdict.alerts[0].summary

    timeline.scorer.odds = 0.2
    assert follow(timeline, PRO, 6).alerts == {}


@pytest.mark.parametrize("hosts", follow_up_figures.HOSTS)
def test_a_month_of_honest_follow_ups_at_a_mix_of_hosts_pages_nobody(hosts):
    month = follow_up_figures.honest_year(hosts, PRO, seed=0, days=30)

    assert month["page"] == 0 and month["verified"] > 0.8 * month["intervals"]


def test_a_doubt_about_a_rare_kind_holds_up_neither_the_others_nor_the_verdict_for_long():
    timeline = follow(traffic(target(), {LOOP: 99_000, TASK: 1000}), BASALT, 1, TASK)
    assert wanted(timeline) == (TASK, LOOP)

    assert follow(timeline, PRO, 2, LOOP).verdict.traffic == "unchecked"
    assert f"a doubt about {TASK}" in timeline.verdict.checked.reservation
    assert (timeline.serve(PRO, 7).verdict.traffic, wanted(timeline)) == ("verified", (TASK,))


def test_a_relay_that_spots_the_challenge_and_refuses_controls_ends_no_page():
    timeline = follow(target(), BASALT, 4)
    for _ in range(8):
        follow(follow(timeline, PRO, off_by=300), None, off_by=None, is_control=True)

    assert timeline.alerts == {"follow_up": "page"}


def test_follow_ups_that_show_nothing_do_not_keep_a_doubt_urgent():
    timeline = follow(follow(target(), BASALT, 4), PRO)
    assert wanted(timeline) == (CHAT,)

    assert wanted(follow(timeline, None, 12, off_by=None)) == ()
