"""Timelines of a target's follow-ups."""

import pytest

from benchmarks import follow_up_figures
from servedby.detectors.base import Want
from servedby.detectors.traffic.follow_up import FollowUp
from servedby.dialects.app_request import ReplyFacts
from servedby.dialects.usage import Usage
from tests.support.timeline import BASALT, EVERY_MODEL, HOUR, MINI, PRO, STRANGER, Timeline

RAW = 200


def target(model=PRO, **settings):
    return Timeline(model, follow_up_interval=6 * HOUR, **settings).serve(model, 3)


def follow(timeline, model, times=1, *, off_by=0, cached=5000, is_control=False):
    for _ in range(times):
        original = ReplyFacts(Usage(RAW) if is_control else Usage(5000, cached_tokens=4000))
        reply = ReplyFacts(Usage(original.usage.input_tokens + RAW + 12 + off_by, cached_tokens=cached))
        numbers = EVERY_MODEL[model].answer(310, timeline.rng) if model else ()
        timeline.see(FollowUp(numbers, reply, original, RAW, is_control=is_control))
    return timeline


def wants_more(timeline):
    return Want.FOLLOW_UP in timeline.steps[-1].wants


def test_two_that_fit_verify_the_traffic_for_a_while():
    timeline = follow(target(), PRO)
    assert (timeline.verdict.traffic, wants_more(timeline)) == ("consistent", False)
    assert follow(timeline, PRO).verdict.traffic == "verified"

    timeline.now += 18 * HOUR
    assert timeline.serve(PRO).verdict.traffic == "unchecked"


def test_fingerprints_verify_nothing_until_there_is_a_recount():
    timeline, uncounted = target(), ReplyFacts()
    for _ in range(3):
        timeline.see(FollowUp(EVERY_MODEL[PRO].answer(310, timeline.rng), uncounted, uncounted, RAW))
    assert (timeline.verdict.traffic, timeline.verdict.lacks_recount) == ("consistent", True)

    follow(timeline, PRO)
    assert (timeline.verdict.traffic, timeline.verdict.lacks_recount) == ("verified", False)


def test_one_foreign_answer_asks_for_more_and_raises_nothing():
    timeline = follow(follow(target(), PRO, 2), BASALT)
    assert (timeline.alerts, timeline.verdict.traffic, wants_more(timeline)) == ({}, "unchecked", True)

    follow(timeline, PRO, 6)
    assert (timeline.alerts, timeline.verdict.traffic, wants_more(timeline)) == ({}, "verified", False)


@pytest.mark.parametrize(("served", "severity"), [(BASALT, "page"), (MINI, "ticket")])
def test_another_family_pages_and_a_relative_is_a_ticket(served, severity):
    timeline = follow(target(), served, 2)
    assert timeline.alerts == {}

    verdict = follow(timeline, served, 3).verdict
    assert (timeline.alerts, verdict.alerts[0].after) == ({"follow_up": severity}, served)
    assert (verdict.identity, verdict.calls_for_guard) == ("match", severity == "page")
    assert not wants_more(timeline)


def test_being_unlike_the_expected_model_is_no_sign():
    class Unlike:
        """Reads every answer as far from the expected model, and as no other model's."""

        def __getattr__(self, name):
            return getattr(scorer, name)

        def weigh(self, answer, expect):
            return type(scorer.weigh(answer, expect))(odds=200.0, rival=None, is_unlike=True, fits=False)

    timeline = target()
    scorer, timeline.scorer = timeline.scorer, Unlike()
    assert (follow(timeline, STRANGER, 12).alerts, timeline.verdict.traffic) == ({}, "consistent")


def test_traffic_that_gets_the_same_wrong_model_as_the_probes_does_not_diverge():
    timeline = Timeline(PRO, follow_up_interval=6 * HOUR).serve(BASALT, 3)

    assert follow(timeline, BASALT, 6).verdict.traffic == "consistent"


@pytest.mark.parametrize(("cached", "severity"), [(5000, "ticket"), (0, "page")])
def test_a_recount_alone_is_a_ticket_and_with_a_lost_cache_a_page_even_with_no_bank(cached, severity):
    timeline = follow(target(has_bank=False), None, off_by=300, cached=cached)
    assert (timeline.alerts, wants_more(timeline)) == ({}, True)

    follow(follow(timeline, None, is_control=True), None, 3, off_by=-90, cached=cached)
    assert (timeline.alerts, timeline.verdict.traffic) == ({"follow_up": severity}, "diverges")

    assert follow(timeline, None, 6).alerts == {}


def test_a_control_explains_an_upstreams_own_prompt():
    timeline = follow(follow(target(), PRO, off_by=-150), PRO, off_by=-150, is_control=True)

    assert (follow(timeline, PRO, 8, off_by=-150).alerts, timeline.verdict.traffic) == ({}, "verified")


def test_a_new_system_prompt_for_the_probes_does_not_blind_the_recount():
    timeline = target(has_bank=False).serve(PRO, 6, input_tokens=RAW + 900)
    timeline.configure(setup="with no system prompt").serve(PRO, 6, input_tokens=RAW)

    follow(follow(timeline, None, is_control=True), None, 4, off_by=300)

    assert timeline.alerts == {"follow_up": "ticket"}


def test_an_acceptance_covers_what_the_apps_get_now_and_no_other_model():
    timeline = follow(follow(target(), BASALT, 4).accept(), BASALT, 8)
    assert (timeline.alerts, timeline.verdict.traffic, wants_more(timeline)) == ({}, "diverges", False)

    assert follow(timeline, "sim-dune-max", 10).alerts == {"follow_up": "page"}


def test_switching_follow_ups_off_ends_their_alert():
    timeline = follow(target(), BASALT, 4).configure(follow_up_interval=None)

    assert timeline.serve(PRO).alerts == {}


def test_real_answers_under_long_prompts_tell_their_model_from_another_familys(corpus):
    honest, _, caught, swaps = follow_up_figures.fingerprint_counts(corpus, targets=1, orders=3)

    assert honest == 0
    assert caught >= 0.9 * swaps


@pytest.mark.parametrize("hosts", follow_up_figures.HOSTS)
def test_a_month_of_honest_recounts_at_a_mix_of_hosts_raises_nothing(hosts):
    assert list(follow_up_figures.honest_year(hosts, seed=0, days=30)) == []
