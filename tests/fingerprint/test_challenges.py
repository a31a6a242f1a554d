import random

import pytest

from servedby.fingerprint.challenges import BUILT_IN_WORDINGS, COUNTS, Challenge, ChallengePool, wording_of


def test_a_round_asks_for_different_counts_and_says_them():
    drawn = ChallengePool().draw(random.Random(0), 3)

    assert len({challenge.expected_count for challenge in drawn}) == 3
    for challenge in drawn:
        assert challenge.expected_count in COUNTS
        assert f" {challenge.expected_count} " in challenge.prompt
        assert challenge.wording in {wording.id for wording in BUILT_IN_WORDINGS}


def test_a_wording_changes_the_count_and_nothing_else():
    wording = wording_of("请给出300个 {braces} from 1 to 355, not 3000.", 300)

    assert wording.challenge(311).prompt == "请给出311个 {braces} from 1 to 355, not 3000."


@pytest.mark.parametrize(("prompt", "count"), [("Some numbers.", 300), ("Give 355 from 1 to 355.", 355)])
def test_a_prompt_with_no_plain_place_for_the_count_is_no_wording(prompt, count):
    assert wording_of(prompt, count) is None


def test_an_operators_challenges_are_sent_as_written_and_repeat_only_when_they_run_out():
    fixed = [Challenge("a", "First {count}", 300), Challenge("b", "Second", 310)]

    drawn = ChallengePool(BUILT_IN_WORDINGS, fixed).draw(random.Random(0), 3)

    assert {challenge.prompt for challenge in drawn[:2]} == {"First {count}", "Second"}
    assert len(drawn) == 3


def test_the_digest_follows_the_content_and_not_its_order():
    digest = ChallengePool(BUILT_IN_WORDINGS).digest

    assert ChallengePool(reversed(BUILT_IN_WORDINGS)).digest == digest
    assert ChallengePool(BUILT_IN_WORDINGS[:2]).digest != digest
    assert ChallengePool(fixed=[Challenge("a", "First", 300)]).digest != digest
