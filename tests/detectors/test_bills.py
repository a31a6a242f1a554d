"""The bill's detectors, on simulated agents and on made-up exchanges after public reports."""

import base64
import json
import random
import struct

import pytest

from benchmarks.conversations import Loop, Watch, text_of
from servedby.config.schema import Price
from servedby.detectors import monitor
from servedby.detectors.base import Context, Policy
from servedby.dialects.base import Api
from tests.support.exchanges import recorded

CLAUDE, GPT = (Api.MESSAGES, "claude-opus-4-5"), (Api.RESPONSES, "gpt-6-sol")
PRICE = {"input": 5, "output": 25, "cached_input": 0.5, "cache_write": 6.25}
TWO_HOSTS = {"hosts": {"vendor": 1, "cloud": 1}, "tool_tokens": {"cloud": 400}}


@pytest.mark.parametrize(
    ("target", "switches", "kind", "within", "words"),
    [
        (
            CLAUDE,
            {"applies_to": "tool_results", "input_factor": 1.05},
            "other_route",
            50,
            "end in a tool result",
        ),
        (
            GPT,
            {"applies_to": "long", "long_from": 50_000, "input_factor": 0.95},
            "other_route",
            80,
            "of over about",
        ),
        (CLAUDE, {"bills_reads_as_writes": True}, "cache_misses", 15, "billed for it as new"),
        (GPT, {"lost_cache_share": 0.6}, "cache_misses", 30, "billed for it as new"),
        (CLAUDE, {"input_factor": 1.5}, "padded_bill", 20, "more input than their text"),
        (GPT, {"input_factor": 1.1}, "padded_bill", 25, "more input"),
        (GPT, {"billed_reasoning_factor": 2}, "padded_bill", 20, "sealed copy"),
        (CLAUDE, {"counts_input_twice": True}, "padded_bill", 15, "counted twice"),
        (GPT, {"hidden_tokens": 4400}, "padded_bill", 15, "hidden prompt"),
        (CLAUDE, {"price": PRICE, "cost_factor": 1.1}, "padded_bill", 15, "a higher cost"),
        (CLAUDE, {"input_cap": 8000}, "cut_context", 25, "less input"),
    ],
)
def test_each_trick_in_a_tool_loop_is_named_with_request_ids(target, switches, kind, within, words):
    loop = Loop(*target, price=Price(**PRICE)).switch(**switches).run(within)

    assert kind in loop.raised
    assert words in loop.alerts[kind].summary
    assert {row[0] for row in loop.alerts[kind].proof.rows} <= {
        each.request_id for _, each in loop.samples
    } - {""}
    assert kind == "other_route" or loop.raised.keys() == {kind}


@pytest.mark.parametrize("target", [CLAUDE, GPT])
@pytest.mark.parametrize(
    ("switches", "limits"),
    [
        (TWO_HOSTS | {"price": PRICE}, set()),
        ({"cache_life": 0}, {"cache_misses"}),
        ({"leaves_cache_out": True}, {"cut_context"}),
    ],
)
def test_an_honest_host_is_not_accused_and_what_cannot_be_checked_is_said(target, switches, limits):
    loop = Loop(*target, price=Price(**PRICE)).switch(**switches).run(60, turns=30)

    assert (loop.raised, loop.state.verdict.limits.keys()) == ({}, limits)


def test_claude_padded_by_a_quarter_after_an_honest_past_is_a_ticket():
    loop = Loop(*CLAUDE).run(40).switch(input_factor=1.25).run(40)

    assert "used to" in loop.alerts["padded_bill"].summary
    assert "other_route" not in loop.raised


@pytest.mark.parametrize("target", [CLAUDE, GPT])
def test_padding_that_begins_is_not_taken_for_another_route_above_a_size(target):
    loop = Loop(*target).run(45, turns=8).switch(input_factor=1.3, output_factor=1.3).run(40, turns=8)

    assert loop.raised.keys() == {"padded_bill"}


@pytest.mark.parametrize(("target", "past"), [(CLAUDE, 20), (GPT, 20), (GPT, 0)])
def test_tool_results_that_count_otherwise_are_not_named_by_the_size_at_which_they_first_come(target, past):
    loop = Loop(*target).run(past, turns=5).switch(applies_to="tool_results", input_factor=1.25)
    while "other_route" not in loop.raised and len(loop.samples) < 100:
        loop.run(5)

    assert "end in a tool result" in loop.alerts["other_route"].summary


def test_a_public_tokenizers_output_padded_by_a_tenth_is_a_ticket():
    loop = Loop(Api.CHAT, "gpt-6-sol").switch(output_factor=1.1, calls_a_turn=0, is_talkative=True).run(25)

    assert loop.alerts["padded_bill"].after == "output"


def test_a_dropped_system_prompt_is_a_cut_context():
    assert "cut_context" in Loop(*CLAUDE).switch(drops_system_prompt=True).run(30, turns=3).alerts


@pytest.mark.parametrize(("image_tokens", "alerts"), [(0, {"cut_context"}), (85, set())])
def test_an_image_in_a_long_conversation_must_add_to_its_count(image_tokens, alerts):
    png = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1000, 800)).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}}
    watch, rng = Watch("gpt-6-sol"), random.Random(0)
    turns, tokens = [{"role": "user", "content": text_of(20_000, rng)}], 20_007
    for _ in range(15):
        plain(watch, turns, tokens)
        text = {"type": "text", "text": text_of(200, rng)}
        turns += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": [text, image]}]
        tokens += 209 + image_tokens

    assert watch.raised.keys() == alerts


@pytest.mark.parametrize("shown_share", [1, 0.3])
@pytest.mark.parametrize(("tokens", "alerts"), [(480, set()), (960, {"padded_bill"})])
def test_claudes_thinking_is_held_to_its_text_and_to_what_the_signature_holds(shown_share, tokens, alerts):
    watch, rng = Watch(CLAUDE[1]), random.Random(shown_share * tokens)  # No signature may come twice.
    request = {"model": watch.model, "max_tokens": 9000, "messages": [{"role": "user", "content": "Why?"}]}
    for _ in range(12):
        thought = text_of(400, rng)
        signature = base64.b64encode(rng.randbytes(len(thought) + 170)).decode()
        content = [
            {
                "type": "thinking",
                "thinking": thought[: int(shown_share * len(thought))],
                "signature": signature,
            },
            {"type": "text", "text": "So."},
        ]
        reply = {
            "content": content,
            "stop_reason": "end_turn",
            "usage": {"input_tokens": 10, "output_tokens": tokens},
        }
        watch.exchange("/v1/messages", json.dumps(request).encode(), json.dumps(reply).encode())

    assert watch.raised.keys() == alerts


def test_a_routers_host_that_never_caches_is_told_from_the_others_by_its_name():
    watch, rng = Watch("gpt-6-sol"), random.Random(0)
    request = {"model": watch.model, "messages": [{"role": "user", "content": text_of(2000, rng)}]}
    for host, cached in (("Groq", 0), ("Azure", 1920), ("Groq", 0)) * 12:
        usage = {
            "prompt_tokens": 2007,
            "completion_tokens": 2,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        reply = {"provider": host, "choices": [{"message": {"content": "Yes"}}], "usage": usage}
        watch.exchange("/v1/chat/completions", json.dumps(request).encode(), json.dumps(reply).encode())

    assert watch.raised == {}


@pytest.mark.parametrize(("first_cached", "alerts"), [(0, set()), (1920, {"cache_misses"})])
def test_a_repeated_request_may_get_a_gateways_stored_reply_with_its_first_usage(first_cached, alerts):
    watch, rng = Watch("gpt-6-sol"), random.Random(0)
    plain(watch, text_of(2000, rng), 2007, cached=1920)
    text = text_of(2000, rng)
    for cached in (first_cached, *[0] * 15):
        plain(watch, text, 2007, cached)

    assert watch.raised.keys() == alerts


def test_a_host_need_not_have_cached_the_turns_that_another_host_served():
    loop = Loop(*CLAUDE).switch(**TWO_HOSTS).run(30)
    prefixes = [(each.counts.prefix, each.usage) for _, each in loop.samples[1:]]
    expected = [(prefix, usage) for prefix, usage in prefixes if prefix and not prefix.may_be_lost]

    assert expected
    assert all(usage.cached_tokens >= prefix.tokens for prefix, usage in expected)


def test_sub_agents_that_alone_lose_the_cache_diverge_and_a_follow_up_of_one_is_asked_for():
    loop = Loop(*CLAUDE).switch(applies_to="sub_agents", cache_life=0)
    agents = loop.agent(), loop.agent(is_sub_agent=True)
    for agent in agents * 25:
        loop.step(agent)

    assert loop.alerts["other_route"].summary.startswith("Sub-agents' requests lose the cache")
    assert all(kind.startswith("sub-agents'") for kind in loop.state.verdict.doubts["other_route"])


def test_a_lost_cache_is_disputed_once_and_priced():
    loop = Loop(*CLAUDE, price=Price(**PRICE), currency="EUR").switch(bills_reads_as_writes=True).run(20)
    prefixes = [each.counts.prefix for _, each in loop.samples]
    lost = sum(prefix.tokens for prefix in prefixes if prefix and not prefix.may_be_lost)

    assert (loop.disputed.rewritten_tokens, loop.disputed.uncached_tokens) == (lost, 0)
    assert (
        f"{lost:,} tokens, which cost {lost * 5.75 / 1e6:.2f} EUR more" in loop.alerts["cache_misses"].summary
    )


@pytest.mark.parametrize(("lost", "alerts"), [(0.4, set()), (1, {"cache_misses"})])
def test_geminis_cache_may_miss_often_but_not_always(lost, alerts):
    loop = Loop(Api.GEMINI, "gemini-3-flash").run(8).switch(lost_cache_share=lost).run(50)

    assert loop.raised.keys() == alerts


def test_one_miss_in_each_of_many_conversations_is_a_restart_and_no_finding():
    loop = Loop(*GPT)
    agents = [loop.agent() for _ in range(12)]
    for lost in (0, 0, 1, 0):
        loop.switch(lost_cache_share=lost)
        for agent in agents:
            loop.step(agent)

    assert loop.raised == {}


def test_accepting_a_hidden_prompt_does_not_hide_later_padding():
    loop = Loop(*GPT).switch(hidden_tokens=4400).run(15)
    loop.state = monitor.accept(
        loop.state, Context(loop.now, 0, Policy(None, 0), None), "", "padded_bill"
    ).state
    assert loop.run(15).alerts == {}

    assert "input" in loop.switch(input_factor=1.3).run(25).alerts["padded_bill"].after


def plain(watch, turns, tokens, cached=0):
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    request = {"model": watch.model, "messages": turns}
    choice = {"message": {"content": "Yes"}, "finish_reason": "stop"}
    usage = {
        "prompt_tokens": tokens,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    reply = {"choices": [choice], "usage": usage}
    watch.exchange("/v1/chat/completions", json.dumps(request).encode(), json.dumps(reply).encode())


def test_chunks_of_equal_tokens_and_protein_sequences_raise_nothing():
    rng, chunks, proteins = random.Random(0), Watch("gpt-6-sol"), Watch("claude-opus-4-8")
    for _ in range(40):
        plain(chunks, rng.choice((" a", " information", " the")) * 500 + text_of(12, rng), 519)
        length = rng.randrange(300, 900)
        plain(proteins, "".join(rng.choices("ACDEFGHIKLMNPQRSTVWY", k=length)), length + 10)

    assert (chunks.raised, proteins.raised) == ({}, {})


def test_one_odd_text_does_not_count_against_the_rest_of_its_conversation():
    watch, rng = Watch(CLAUDE[1]), random.Random(0)
    turns, tokens = [{"role": "user", "content": text_of(20_000, rng)}], 32_000
    for _ in range(15):
        plain(watch, turns, tokens)
        turns += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": text_of(200, rng)}]
        tokens += 230

    assert watch.raised == {}


def test_a_router_that_takes_turns_between_two_templates_is_not_padding():
    watch, rng = Watch(CLAUDE[1]), random.Random(0)
    turns, tokens = [{"role": "user", "content": text_of(2000, rng)}], 2000
    for number in range(70):
        plain(watch, turns, tokens + 150 * (number > 30 and number % 2))
        size = rng.randrange(200, 400)
        turns += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": text_of(size, rng)}]
        tokens += size + 10

    assert watch.raised == {}


def repeated(corpus, name, first_usage=None, is_varied=True):
    fault = next(each for each in recorded(corpus, "faults.jsonl") if each["name"] == name)
    watch, reply = Watch(fault["request"]["model"]), json.loads(fault["body"])
    path = {"chat": "chat/completions"}.get(fault["api"], fault["api"])
    for number in range(20):
        usage = reply["usage"] | (first_usage if first_usage and not number else {})
        request = json.dumps(fault["request"]).replace("cold garden", f"garden {number * is_varied}")
        watch.exchange(f"/v1/{path}", request.encode(), json.dumps(reply | {"usage": usage}).encode())
    return watch


@pytest.mark.parametrize(
    ("name", "first_usage", "alerts"),
    [
        ("cache-written-never-read", None, {"cache_misses": ""}),
        ("cache-stops-hitting", {"input_tokens_details": {"cached_tokens": 1152}}, {"cache_misses": ""}),
        ("cached-input-counted-twice", None, {"padded_bill": "input counted twice"}),
        ("hidden-prompt-unlisted-model", None, {"padded_bill": "hidden prompt"}),
        ("image-dropped", None, {"cut_context": ""}),
        ("honest-hidden-thinking", None, {}),
        ("honest-cache-left-out-of-usage", {"prompt_tokens": 1190, "total_tokens": 1211}, {}),
        ("honest-long-path-as-name", None, {}),
    ],
)
def test_a_reported_fault_gets_its_right_result(corpus, name, first_usage, alerts):
    watch = repeated(corpus, name, first_usage)

    assert {kind: alert.after for kind, alert in watch.alerts.items()} == alerts


def test_input_that_is_counted_twice_is_no_lost_cache_too(corpus):
    assert repeated(corpus, "cached-input-counted-twice", is_varied=False).raised.keys() == {"padded_bill"}


def test_a_long_path_in_aliases_is_allowed():
    path = f"/srv/{'models/' * 40}house-blend.gguf"
    loop = Loop(Api.CHAT, "sim-aurora-pro", aliases=(path,)).switch(claimed_model=path).run(12)

    assert loop.raised == {}


@pytest.mark.parametrize("is_from_codex", [True, False])
def test_the_tier_that_codexs_backend_always_reports_is_no_lesser_tier(is_from_codex):
    watch = Watch("gpt-6-sol")
    request = {"model": watch.model, "input": "Hello", "service_tier": "priority"}
    reply = {"object": "response", "status": "completed", "service_tier": "default", "output": []}
    for _ in range(12):
        watch.exchange(
            "/v1/responses",
            *(json.dumps(each).encode() for each in (request, reply)),
            is_from_codex=is_from_codex,
        )

    assert ("lesser_tier" in watch.alerts, "lesser_tier" in watch.state.verdict.limits) == (
        not is_from_codex,
        is_from_codex,
    )
