"""Which earlier exchange a request continues, and what is then measured."""

import copy
import json
import random

import pytest

from benchmarks.conversations import Loop, Watch, text_of
from servedby.conversations import history
from servedby.conversations.counting import load_tokenizer, tokenizer_for
from servedby.conversations.families import family_of
from servedby.dialects.base import Api
from servedby.errors import UserError
from servedby.traffic.sampling.measure import Measurer
from tests.support.exchanges import recorded

CLAUDE = "claude-opus-4-5"
MARK = {"cache_control": {"type": "ephemeral"}}
MODELS = {
    Api.CHAT: "gpt-6-sol",
    Api.RESPONSES: "gpt-6-sol",
    Api.MESSAGES: CLAUDE,
    Api.GEMINI: "gemini-3-flash",
}


def said(role, tokens, seed=0):
    return {"role": role, "content": text_of(tokens, random.Random(seed))}


def marked(turn):
    return turn | {"content": [{"type": "text", "text": turn["content"]} | MARK]}


def send(watch, turns, tokens=100, keys=(), **fields):
    request = {"model": watch.model, "max_tokens": 99, "messages": turns} | fields
    usage = {"input_tokens": tokens, "output_tokens": 3}
    reply = {"type": "message", "content": [{"type": "text", "text": "Yes"}], "usage": usage}
    return watch.exchange(
        "/v1/messages", json.dumps(request).encode(), json.dumps(reply).encode(), keys=keys
    ).counts


def chat(length):
    return [said(("user", "assistant")[number % 2], 50, number) for number in range(length)]


@pytest.mark.parametrize("api", Api)
def test_every_step_of_a_tool_loop_is_followed_and_within_its_bounds(api):
    loop = Loop(api, MODELS[api]).run(24, stream=True)
    steps = [sample.counts.step for _, sample in loop.samples[1:]]

    assert [step.added.excess for step in steps] == [0] * 23
    assert [step.border for step in steps[:11]] == [1, *[0] * 8, -1, 1]
    assert [sample.counts.turn for _, sample in loop.samples] == list(range(24))


@pytest.mark.parametrize("length", [1, 41])
def test_a_moved_cache_mark_and_a_new_billing_line_change_nothing(length):
    watch, turns = Watch(CLAUDE), chat(length + 2)

    def system(line):
        return [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {line}", "Be brief.")
        ]

    send(watch, [*turns[: length - 1], marked(turns[length - 1])], 5000, system=system("cch=1"))
    counts = send(watch, [*turns[:-1], marked(turns[-1])], 5120, system=system("cch=2"))

    assert (counts.step.before, counts.step.added.tokens, counts.step.added.text) == (5000, 120, 100)


@pytest.mark.parametrize("change", ["an old turn", "the account", "the effort", "the key", "the tools"])
def test_counts_are_not_compared_across_a_change(change):
    watch, turns = Watch(CLAUDE), chat(43)
    send(watch, turns[:41], 2500)

    turns[3] = said("assistant", 5) if change == "an old turn" else turns[3]
    fields = {
        "the account": {"keys": ("sk-other",)},
        "the effort": {"output_config": {"effort": "high"}},
        "the key": {"prompt_cache_key": "other"},
        "the tools": {"tools": [{"name": "look", "input_schema": {}}]},
    }
    counts = send(watch, turns, 2620, **fields.get(change, {}))

    assert counts.step is None
    assert counts.input.text == 43 * 50 - 45 * (change == "an old turn")


def without_old_reasoning(agent):
    request = json.loads(agent.request())
    for turn in request["messages"][:-2]:
        turn["content"] = [block for block in turn["content"] if block["type"] != "thinking"]
    return json.dumps(request).encode()


def test_retries_branches_sub_agents_compaction_dropped_reasoning_and_another_replica_cause_no_finding():
    loop, rng = Loop(Api.MESSAGES, CLAUDE), random.Random(0)
    agents, replicas = [loop.agent(), loop.agent(is_sub_agent=True)], (Measurer(), Measurer())
    for _ in range(150):
        loop.measurer, agent, luck = rng.choice(replicas), rng.choice(agents), rng.random()
        if luck < 0.1:  # The reply is thrown away, and the request comes again later.
            loop.step(copy.deepcopy(agent))
        elif luck < 0.15:
            agents.append(copy.deepcopy(agent))
        elif luck < 0.18:  # Compaction begins a conversation anew.
            agents[agents.index(agent)] = loop.agent()
        elif luck < 0.3:
            request = without_old_reasoning(agent)
            loop.exchange("/v1/messages", request, loop.provider.respond(agent.path, agent.headers, request))
        else:
            loop.step(agent)

    steps = [sample.counts.step for _, sample in loop.samples if sample.counts.step]
    assert len(steps) > 40
    assert ({step.added.excess for step in steps}, loop.raised) == ({0}, {})


def test_a_prefix_is_expected_in_the_cache_only_if_it_was_marked_and_is_still_alive():
    def expected(turn, seconds):
        watch = Watch(CLAUDE)
        send(watch, [turn], 6000)
        watch.now += seconds
        prefix = send(watch, [turn], 6000).prefix
        return prefix and prefix.tokens

    turn = said("user", 5000)
    assert [expected(marked(turn), 10), expected(marked(turn), 300), expected(turn, 10)] == [6000, None, None]


def test_the_longest_unused_conversations_are_forgotten_first(monkeypatch):
    monkeypatch.setattr(history, "MOST_BYTES", 10_000)
    watch = Watch(CLAUDE)
    for seed in range(20):
        send(watch, [said("user", 50, seed)])

    assert [send(watch, [said("user", 50, seed)]).step is not None for seed in (19, 0)] == [True, False]


def test_the_kind_of_every_real_agents_request_is_read(corpus):
    for line in recorded(corpus, "agent_requests.jsonl"):
        request = json.dumps(line["body"]).encode()
        labels, _ = Watch(line["body"]["model"]).measure(line["path"].partition("?")[0], request, b"{}")

        assert labels.kind.has_tools, line["name"]
        assert labels.kind.ends_in_tool_result == line["name"].endswith("tool-result-turn"), line["name"]


@pytest.mark.parametrize(
    ("text", "style"),
    [
        ("The harbour was closed for repairs, and nobody had told the pilots. ", "prose"),
        ("def add(a, b):\n    return [x + b for x in a]\n", "code"),
        ("MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ", "unusual"),
        ("Pelabuhan itu ditutup untuk perbaikan, dan tidak ada yang memberi tahu para pemandu. ", "unusual"),
        ("港口因维修而关闭。", "unusual"),
    ],
)
def test_a_ratio_to_a_closed_tokenizer_is_trusted_only_on_english_and_code(text, style):
    tokens = tokenizer_for(None, None).count(text * 20)

    assert (tokens.code, tokens.unusual) == (
        tokens.all * (style == "code"),
        tokens.all * (style == "unusual"),
    )


@pytest.mark.parametrize(
    ("model", "most"),
    [
        ("claude-sonnet-4-20250514", 1.5),
        ("anthropic/claude-4.5-sonnet", 1.5),
        ("us.anthropic.claude-opus-4-6-v1", 1.5),
        ("claude-opus-4-8", 1.8),
        ("claude-opus-5.5", 1.8),
        ("openai/o3", 1.01),
        ("marco-o1", 1.8),
        ("my-finetune-of-something", 1.8),
    ],
)
def test_the_name_gives_the_family(model, most):
    assert family_of(model).most == most


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"model": {"type": "Other"}}', "version https://git-lfs"])
def test_a_file_that_is_no_tokenizer_is_refused_by_name(tmp_path, text):
    (tmp_path / "tokenizer.json").write_text(text)

    with pytest.raises(UserError, match=r"tokenizer\.json: not a Hugging Face tokenizer"):
        load_tokenizer(tmp_path / "tokenizer.json")
