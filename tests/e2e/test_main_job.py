"""The main job, through the real process: forward, probe, attribute, expose."""

import json
import random
import signal

import anthropic
import openai
import pytest

from servedby.simulator.provider import GREETING, Provider
from tests.support.serving import MODEL, PROBE_KEY, Served, settings
from tests.support.site import Site
from tests.support.traffic import SteadyTraffic
from tests.support.waiting import eventually

IN_THE_BANK = ("environment-01", "environment-03", "environment-05")


def split(corpus):
    """A reference file of half of the answers, and each model's other half."""
    batches = [json.loads(line) for line in (corpus / "unified_reference.jsonl").read_text().splitlines()]
    held_out = {}
    for batch in batches:
        rest = [sample["text"] for sample in batch["samples"] if sample["condition"] not in IN_THE_BANK]
        held_out[batch["model"]["id"]] = random.Random(0).sample(rest, len(rest))
        batch["samples"] = [sample for sample in batch["samples"] if sample["condition"] in IN_THE_BANK]
    return "\n".join(map(json.dumps, batches)).encode(), held_out


@pytest.mark.parametrize(("paid_for", "swapped_in"), [("gpt-6.2-sol", "claude-opus-4.7")])
async def test_real_answers_are_attributed_and_a_swap_is_one_change(
    tmp_path, corpus, provider, paid_for, swapped_in
):
    reference, held_out = split(corpus)
    assert len(held_out[paid_for]) == len(held_out[swapped_in]) == 9
    provider.replay(held_out[paid_for])

    with Site({"unified_reference.jsonl": reference}) as site:
        target = {"model": paid_for, "budget": {}}
        config = settings(
            tmp_path, provider.url, target=target, bank={"source": site.url}, false_alarms_per_year=1
        )

        async with Served(tmp_path, config) as proxy:
            async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="sk-app") as sdk:
                reply = await sdk.chat.completions.create(
                    model=paid_for, messages=[{"role": "user", "content": "Hi"}]
                )
            assert reply.choices[0].message.content == GREETING

            await proxy.until_metric("servedby_attributed_model_info", 1, model=paid_for)
            await proxy.until_metric("servedby_probes_total", 9, outcome="accepted")
            provider.replay(held_out[swapped_in])
            await proxy.until_metric("servedby_probes_total", 18, outcome="accepted")
            metrics = await proxy.metrics()

    assert [each.labels["model"] for each in metrics.series("servedby_attributed_model_info")] == [swapped_in]
    assert metrics.total("servedby_attribution_changes_total") == 1
    assert metrics.total("servedby_identity_state", state="mismatch") == 1


async def test_flags_alone_are_enough_and_apps_keep_their_own_key(tmp_path, provider):
    bank = settings(tmp_path, provider.url)["bank"]["source"]
    flags = ["--upstream", provider.url + "/", "--model", MODEL, "--bank", bank, "--data-dir", str(tmp_path)]
    flags += ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]

    async with Served(tmp_path, {}, arguments=flags, env={"OPENAI_API_KEY": PROBE_KEY}) as proxy:
        await proxy.until_metric("servedby_attributed_model_info", 1, target=f"main/{MODEL}", model=MODEL)
        async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key="sk-app") as sdk:
            reply = await sdk.messages.create(
                model=MODEL, max_tokens=99, messages=[{"role": "user", "content": "Hi"}]
            )

    assert reply.content[0].text == GREETING
    assert provider.received[0].headers["Authorization"] == f"Bearer {PROBE_KEY}"
    (forwarded,) = (str(each.headers) for each in provider.received if "messages" in each.path)
    assert ("sk-app" in forwarded, PROBE_KEY in forwarded) == (True, False)
    (expected,) = proxy.logged("Expected monthly cost: 792 probes")
    assert " to " not in expected["event"]  # It is the bank's figure for this model, and not a range.
    assert proxy.process.returncode == 0


async def test_sighup_moves_traffic_to_another_upstream_and_drops_no_request(tmp_path, provider):
    async with (
        Provider() as other,
        Served(tmp_path, settings(tmp_path, provider.url)) as proxy,
        SteadyTraffic(proxy),
    ):
        proxy.write({"upstreams": "broken"})
        proxy.process.send_signal(signal.SIGHUP)
        await proxy.until_metric("servedby_config_last_reload_successful", 0)

        proxy.write(settings(tmp_path, other.url))
        proxy.process.send_signal(signal.SIGHUP)
        await eventually(lambda: other.probes and other.requests > other.probes)


async def test_on_sigterm_readiness_fails_and_a_stream_finishes(tmp_path, provider):
    provider.switch(pause=0.3)
    async with Served(tmp_path, settings(tmp_path, provider.url, targets=[])) as proxy:
        async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="sk-app") as sdk:
            messages = [{"role": "user", "content": "Hi"}]
            stream = await sdk.chat.completions.create(model=MODEL, messages=messages, stream=True)
            proxy.process.send_signal(signal.SIGTERM)

            async def is_draining():
                return (await proxy.call("GET", "/readyz"))[0] == 503

            await eventually(is_draining)
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

        await eventually(lambda: proxy.process.poll() is not None)

    assert (text, proxy.process.returncode) == (GREETING, 0)
