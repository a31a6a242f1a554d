"""Probes against the simulated provider. `test_sender_edges` has the servers that it can't play."""

import asyncio

import msgspec
import pytest

from servedby.check.tokenizer import count_input_tokens
from servedby.config.schema import Config, Target, Upstream
from servedby.dialects.base import Api
from servedby.errors import UserError
from servedby.fingerprint.numbers import read_answer
from servedby.probes.result import OUTPUT_LIMIT, Outcome, ProbeResult, Stage
from servedby.probes.sender import Sender
from servedby.secret import Secret
from servedby.simulator.provider import Provider
from servedby.simulator.switches import Fault
from tests.support.probing import CHALLENGE, KEY, MODEL, PROBE, probe, sender_for
from tests.support.waiting import eventually

every_api = pytest.mark.parametrize("api", Api)
both_forms = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture
async def provider():
    async with Provider(key=KEY) as provider:
        yield provider


@every_api
@both_forms
async def test_an_answer_comes_with_its_usage_and_without_its_reasoning(provider, api, stream):
    provider.switch(reasoning="7, " * 500)
    result = await probe(provider.url, api=api, stream=stream)

    assert result.accepted and not result.stopped_early
    assert len(result.numbers) == 300 and result.numbers.count(7) < 50
    assert result.numbers == read_answer(result.text, 300)
    assert result.usage.reasoning_tokens == 1000
    assert result.billed_tokens == (result.usage.input_tokens, 1599)
    assert (result.reported_model, result.request_id) == (MODEL, "req_1")
    assert msgspec.json.decode(msgspec.json.encode(result), type=ProbeResult) == result


@every_api
@both_forms
async def test_every_fault_has_its_outcome_and_is_never_scored(provider, api, stream):
    expected = {
        Fault.UNAUTHORIZED: Outcome.UNAUTHORIZED,
        Fault.RATE_LIMITED: Outcome.RATE_LIMITED,
        Fault.OVERLOADED: Outcome.SERVER_ERROR,
        Fault.HTML: Outcome.MALFORMED,
        Fault.RESET: Outcome.TRANSPORT,
        Fault.REFUSAL: Outcome.REFUSAL,
        Fault.SHORT_LIST: Outcome.SHORT_LIST,
        Fault.CUT_OFF: Outcome.CUT_OFF if stream else Outcome.TRANSPORT,
        Fault.ERROR_UNDER_200: Outcome.UPSTREAM_ERROR,
    }
    for fault, outcome in expected.items():
        provider.fault(fault)
        result = await probe(provider.url, api=api, stream=stream)

        assert (fault, result.outcome, result.numbers) == (fault, outcome, ())
        assert result.detail and KEY not in repr(result)
    assert provider.probes == len(expected) + (api is Api.MESSAGES)  # Its 401 is tried with one key header.


@every_api
async def test_a_list_that_never_ends_is_stopped_and_charged_what_it_may_have_cost(provider, api):
    provider.fault(Fault.ENDLESS_LIST)
    result = await probe(provider.url, api=api)

    assert result.accepted and result.stopped_early and len(result.numbers) == 300
    assert result.usage.output_tokens is None and result.billed_tokens[1] == (
        8192 if api is Api.MESSAGES else OUTPUT_LIMIT
    )
    await eventually(lambda: provider.in_flight == 0)


async def test_a_list_that_runs_a_little_long_still_brings_its_usage(provider):
    provider.replay(["12, " * 350])
    result = await probe(provider.url)

    assert (len(result.numbers), result.stopped_early, result.usage.output_tokens) == (300, False, 700)


async def test_without_the_early_stop_a_late_closing_tag_is_seen(provider):
    provider.replay(["7, " * 2000 + "</think>" + "9, " * 300])
    assert (await probe(provider.url, early_stop=False)).numbers == (9,) * 300


@pytest.mark.parametrize("lead_in", ["", "Let me try a draft. ", "<ponder>"])
async def test_the_early_stop_waits_for_the_end_of_a_draft(provider, lead_in):
    provider.replay([lead_in + "7, " * 900 + "</ponder>" + "9, " * 300])
    assert (await probe(provider.url)).numbers == (9,) * 300


async def test_a_draft_that_runs_on_is_set_aside(provider):
    provider.replay(["Let me try a draft. " + "7, " * 9000 + "</think>" + "9, " * 300])
    result = await probe(provider.url)

    assert (result.outcome, result.numbers) == (Outcome.DRAFT, ())


async def test_a_target_sends_its_system_prompt_and_keeps_no_quote_of_it(provider, tmp_path):
    (tmp_path / "agent.txt").write_text("You are the Falcon agent.\r\n", encoding="utf-8-sig")
    target = Target(model=MODEL, upstream="u", system_prompt_file=tmp_path / "agent.txt")
    provider.replay(["As the Falcon agent: " + "9, " * 300])

    async with Sender.for_target(
        Config(upstreams={"u": Upstream(url=provider.url, api_key_file=key_file(tmp_path))}), target
    ) as sender:
        [result] = await sender.send([PROBE])

    assert provider.received[0].body["messages"][0] == {
        "role": "system",
        "content": "You are the Falcon agent.",
    }
    assert result.accepted and "Falcon" not in repr(result)


def key_file(folder):
    (folder / "key").write_text(KEY)
    return folder / "key"


@pytest.mark.parametrize("fault", [Fault.ENDLESS_STREAM, Fault.ENDLESS_REASONING])
async def test_endless_output_meets_the_cap_and_little_of_it_is_kept(provider, fault):
    provider.fault(fault)
    result = await probe(provider.url)

    assert (result.outcome, result.text) == (Outcome.TOO_LARGE, "")
    assert result.output_size > 2**20


@pytest.mark.parametrize("fault", [Fault.TRICKLE, Fault.SILENCE])
async def test_the_deadline_holds(provider, fault):
    provider.fault(fault)
    result = await probe(provider.url, deadline=0.3)

    assert (result.outcome, result.billed_tokens[1]) == (Outcome.TIMEOUT, OUTPUT_LIMIT)
    await eventually(lambda: provider.in_flight == 0)


async def test_the_first_byte_limit_ends_with_the_first_byte(provider):
    provider.fault(Fault.SILENCE)
    assert "after 0.2 s waiting for a reply" in (await probe(provider.url, first_byte=0.2)).detail

    provider.fault(Fault.TRICKLE)
    assert "after 2.5 s waiting for the end" in (await probe(provider.url, first_byte=2, deadline=2.5)).detail


@pytest.mark.parametrize(
    ("fault", "times", "allowed", "outcome", "sent"),
    [
        (Fault.RESET, 1, True, Outcome.ACCEPTED, 2),
        (Fault.RESET, None, True, Outcome.TRANSPORT, 2),
        (Fault.RESET, 1, False, Outcome.TRANSPORT, 1),
        (Fault.OVERLOADED, 1, True, Outcome.SERVER_ERROR, 1),
    ],
)
async def test_only_a_transport_failure_is_retried_once_and_if_allowed(
    provider, fault, times, allowed, outcome, sent
):
    provider.fault(fault, times=times)
    async with sender_for(provider.url) as sender:
        [result] = await sender.send([PROBE], may_retry=lambda: asyncio.sleep(0, allowed))

    assert (result.outcome, result.attempts, provider.probes) == (outcome, sent, sent)


async def test_nothing_more_is_sent_into_a_retry_after(provider):
    provider.switch(fault=Fault.RATE_LIMITED, retry_after=40)
    async with sender_for(provider.url, parallel=1) as sender:
        results = await sender.send([PROBE] * 3)

    assert [r.outcome for r in results] == [Outcome.RATE_LIMITED, Outcome.NOT_SENT, Outcome.NOT_SENT]
    assert (results[0].retry_after, provider.probes) == (40, 1)
    assert {result.billed_tokens for result in results} == {(0, 0)}


@pytest.mark.parametrize("parallel", [2, 3])
async def test_cancelling_closes_what_runs_and_sends_nothing_more(provider, parallel):
    provider.fault(Fault.TRICKLE)
    stages = {}

    async with sender_for(provider.url, parallel=parallel) as sender:
        running = asyncio.create_task(
            sender.send([PROBE] * 3, on_progress=lambda index, now: stages.update({index: now.stage}))
        )
        await eventually(lambda: provider.in_flight == parallel)
        running.cancel()

        with pytest.raises(asyncio.CancelledError):
            await running
        await eventually(lambda: provider.in_flight == 0)

    assert list(stages.values()) == [Stage.CANCELLED] * parallel
    assert provider.probes == parallel


async def test_a_target_is_probed_raw_with_its_own_settings_and_its_current_key(provider, tmp_path):
    upstream = Upstream(
        url=f"{provider.origin}/openai/deployments/d?api-version=1", api_key_file=tmp_path / "key"
    )
    target = Target(
        model=MODEL, upstream="u", stream=False, headers={"X-Team": Secret("a")}, body={"user": "u"}
    )
    (tmp_path / "key").write_text(f"{KEY}\n")

    async with Sender.for_target(Config(upstreams={"u": upstream}), target) as sender:
        [result] = await sender.send([PROBE])

    [request] = provider.received
    messages = [{"role": "user", "content": CHALLENGE.prompt}]
    assert result.accepted and result.endpoint == provider.origin.removeprefix("http://")
    assert request.path == "/openai/deployments/d/chat/completions?api-version=1"
    assert request.body == {
        "model": MODEL,
        "messages": messages,
        "stream": False,
        "user": "u",
        "max_tokens": OUTPUT_LIMIT,
    }
    assert (request.headers["api-key"], request.headers["x-team"]) == (KEY, "a")
    assert "servedby" not in repr(request).lower() and "Authorization" not in request.headers


@every_api
async def test_input_tokens_are_counted_or_plainly_absent(provider, api):
    async with sender_for(provider.url, api=api) as sender:
        bare = await count_input_tokens(sender, "Hi")
        provider.switch(hidden_tokens=50)
        assert await count_input_tokens(sender, "Hi") == bare + 50

        provider.switch(reports_usage=False)
        assert await count_input_tokens(sender, "Hi") is None

        provider.switch(fault=Fault.UNAUTHORIZED, fault_hits_traffic=True)
        with pytest.raises(UserError, match="HTTP 401: Incorrect API key provided: <secret>"):
            await count_input_tokens(sender, "Hi")
