import random
import re

import pytest

from servedby.probes.kinds.base import ReplyText
from servedby.probes.kinds.context import FACTS, ContextProbe


@pytest.mark.parametrize("tokens", [1000, 50_000])
def test_fresh_facts_are_spread_evenly_through_a_text_of_about_that_length(tokens):
    prompt, other = (ContextProbe(tokens, random.Random(seed)).prompt for seed in (1, 2))
    codes = list(re.finditer(r"\d+", prompt))

    assert len(re.findall(r"\w+|\S", prompt)) == pytest.approx(tokens, rel=0.1)
    assert len({code[0] for code in codes} - set(re.findall(r"\d+", other))) == FACTS
    assert codes[FACTS // 2].start() / len(prompt) == pytest.approx(0.5, abs=0.03)


def test_a_fact_is_recalled_wherever_its_code_stands_and_no_text_is_kept():
    probe = ContextProbe(1000, random.Random(1))
    first, *_, last = re.findall(r"\d+", probe.prompt)
    answer = probe.read(ReplyText(f"| gate | {last} |\nI think **{first}**.", True, False))

    assert answer.recalled == (True, *[False] * (FACTS - 2), True)
    assert answer.text == probe.challenge.prompt == ""
