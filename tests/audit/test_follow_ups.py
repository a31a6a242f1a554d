"""Follow-ups through the real proxy, against a simulated reseller that is honest only to probes."""

import itertools
import random

import aiohttp
import pytest

from servedby.audit.follow_up import GATHER_SECONDS, LONGEST_PATIENCE
from servedby.probes.kinds.follow_up import LEAD_IN
from tests.support.rig import HOUR, Rig, hourly
from tests.support.serving import IMPOSTOR, MODEL, PROBE_KEY

APP_KEY = "sk-app-key-51c0de"
SECRET = "The launch is on the ninth of Thermidor."
WORDS = "the quick brown fox jumps over 17 lazy dogs, while ravens recite unremarkable poetry"
TOOL = {"name": "lookup", "description": "Looks a thing up."}
SCHEMA = {"type": "object", "properties": {}}


def prose(words, seed):
    return " ".join(random.Random(seed).choices(WORDS.split(), k=words))


def app_request(api, text, *, stream=False, tools=False):
    """The path and the body of a request with a system prompt."""
    user = {"role": "user", "content": text}
    if api == "gemini":
        path = f"/v1/models/{MODEL}:{'streamGenerateContent?alt=sse' if stream else 'generateContent'}"
        body = {"systemInstruction": {"parts": [{"text": SECRET}]}, "contents": [{"parts": [{"text": text}]}]}
        return path, body | ({"tools": [{"functionDeclarations": [TOOL]}]} if tools else {})

    path, body, tool = {
        "chat": (
            "/v1/chat/completions",
            {"messages": [{"role": "system", "content": SECRET}, user], "max_tokens": 50},
            {"type": "function", "function": TOOL},
        ),
        "responses": ("/v1/responses", {"instructions": SECRET, "input": text}, {"type": "function", **TOOL}),
        "messages": (
            "/v1/messages",
            {"system": SECRET, "messages": [user], "max_tokens": 50},
            {"input_schema": SCHEMA, **TOOL},
        ),
    }[api]
    usage = {"stream_options": {"include_usage": True}} if stream and api == "chat" else {}
    return path, {"model": MODEL, "stream": stream, **body, **usage, **({"tools": [tool]} if tools else {})}


async def send(rig, path, body):
    headers = {"Authorization": f"Bearer {APP_KEY}", "X-Team": "search", "Idempotency-Key": "once"}
    async with aiohttp.request("POST", rig.url + path, json=body, headers=headers) as reply:
        await reply.read()
        return reply.status


def follow_ups(provider):
    return [each for each in provider.received if SECRET in str(each.body) and "aside" in str(each.body)]


def following(tmp_path, provider, key="app", **target):
    return Rig(tmp_path, hourly(tmp_path, provider.url, target={"follow_up": {"key": key}, **target}))


async def serve_apps(rig, requests, until, most=12):
    """Send the apps' requests in batches, and let a follow-up fall due whenever none is wanted at once."""
    await rig.settle()
    for _ in range(most):
        for path, body in itertools.islice(requests, 2):
            await send(rig, path, body)
        await rig.settle()
        if until(target := await rig.target()):
            return target
        if rig.app.board.status("flagship").follow_up_wanted_at is None:
            rig.clock.passed += 7 * HOUR
            await rig.settle()
    raise AssertionError(f"never reached: {target['verdict']}")


def traffic(state):
    return lambda target: target["verdict"]["traffic"] == state


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", ["chat", "responses", "messages", "gemini"])
async def test_honest_traffic_is_verified_and_nothing_of_it_is_kept(tmp_path, provider, capsys, api, stream):
    requests = (app_request(api, prose(300, seed), stream=stream, tools=True) for seed in itertools.count())
    async with following(tmp_path, provider) as rig:
        target = await serve_apps(rig, requests, traffic("verified"))

    assert target["verdict"]["alarms"] == []
    for sent in follow_ups(provider):
        assert (sent.headers["Authorization"], sent.headers["X-Team"]) == (f"Bearer {APP_KEY}", "search")
        assert "Idempotency-Key" not in sent.headers
        assert (len(sent.body["tools"]), sent.body.get("store", False)) == (1, False)
    assert len(follow_ups(provider)) == 2

    stored = b"".join(file.read_bytes() for file in (tmp_path / "data").rglob("*") if file.is_file())
    kept = stored + "".join(capsys.readouterr()).encode()
    assert [each for each in (APP_KEY, "Thermidor", "ravens") if each.encode() in kept] == []


async def test_a_relay_that_spots_the_challenge_is_not_verified_where_streams_have_no_counts(
    tmp_path, provider
):
    provider.switch(pool={IMPOSTOR: 1}, applies_to="without_challenge")
    path, body = app_request("chat", prose(300, 0), stream=True)
    del body["stream_options"]

    async with following(tmp_path, provider) as rig:
        target = await serve_apps(
            rig, itertools.repeat((path, body)), lambda _: len(follow_ups(provider)) > 2
        )

    assert target["verdict"]["traffic"] == "consistent"
    assert "stream_options.include_usage" in target["summary"]


async def test_with_the_probes_key_the_apps_own_is_not_spent(tmp_path, provider):
    path, body = app_request("chat", "Hello")
    async with following(tmp_path, provider, key="probe") as rig:
        await serve_apps(rig, iter([(path, body)]), lambda _: follow_ups(provider))

    [sent] = follow_ups(provider)
    assert sent.headers["Authorization"] == f"Bearer {PROBE_KEY}"
    assert APP_KEY not in str(sent.headers)
    assert sent.body["messages"][:-1] == body["messages"]
    assert sent.body["messages"][-1]["content"].startswith(LEAD_IN)


@pytest.mark.parametrize(
    ("route", "severity"),
    [
        ({"applies_to": "with_tools"}, "page"),
        ({"applies_to": "long", "long_from": 5000}, "page"),
        ({"applies_to": "other_keys", "honest_key": PROBE_KEY}, "page"),
        ({"applies_to": "without_challenge"}, "ticket"),
        ({"applies_to": "without_challenge", "hosts": {"relay": 1}}, "page"),
    ],
    ids=["tools", "size", "key", "wording", "wording and another shape"],
)
async def test_routing_by_request_diverges_within_nine_follow_ups(tmp_path, provider, route, severity):
    def has_alert(target):
        return ("follow_up", severity) in [
            (each["kind"], each["severity"]) for each in target["verdict"]["alarms"]
        ]

    provider.switch(pool={IMPOSTOR: 1}, **route)
    requests = (
        app_request("chat", prose(1500 if seed % 2 else 200, seed), tools=seed % 2)
        for seed in itertools.count()
    )
    async with following(tmp_path, provider, on_mismatch="block") as rig:
        target = await serve_apps(rig, requests, has_alert)
        status = await send(rig, *next(requests))

    assert (target["verdict"]["identity"], target["verdict"]["traffic"]) == ("match", "diverges")
    assert len(follow_ups(provider)) <= 9
    assert status == (403 if severity == "page" else 200)


@pytest.mark.parametrize(("words", "tools"), [(100, True), (2000, False)], ids=["tools", "long"])
async def test_a_rare_kind_of_request_is_followed_up_next(tmp_path, provider, words, tools):
    usual = [app_request("chat", prose(100, seed)) for seed in range(13)]
    rare = app_request("chat", "Rare. " + prose(words, 0), tools=tools)

    async with following(tmp_path, provider) as rig:
        await rig.settle()
        await send(rig, *usual[0])
        await rig.settle()

        rig.clock.passed += (await rig.target())["follow_up"]["due_at"] - rig.clock.now() - GATHER_SECONDS + 1
        await rig.settle()
        for request in (*usual[1:7], rare, *usual[7:]):
            await send(rig, *request)
        rig.clock.passed += GATHER_SECONDS
        await rig.settle()

    assert ["Rare." in str(each.body) for each in follow_ups(provider)] == [False, True]


async def test_a_doubt_waits_for_a_request_of_its_kind_but_not_for_ever(tmp_path, provider):
    provider.switch(pool={IMPOSTOR: 1}, applies_to="with_tools")
    async with following(tmp_path, provider) as rig:

        async def follow_ups_after(*, tools):
            await send(rig, *app_request("chat", prose(100, len(provider.received)), tools=tools))
            await rig.settle()
            return len(follow_ups(provider))

        await rig.settle()
        assert [await follow_ups_after(tools=each) for each in (True, False, True, False)] == [1, 1, 2, 2]

        rig.clock.passed += LONGEST_PATIENCE
        assert await follow_ups_after(tools=False) == 3


async def test_the_guard_opens_for_the_next_follow_up_and_the_page_ends_with_its_cause(tmp_path, provider):
    provider.switch(pool={IMPOSTOR: 1}, applies_to="with_system_prompt")
    requests = (app_request("chat", prose(100, seed)) for seed in itertools.count())
    async with following(tmp_path, provider, on_mismatch="block") as rig:
        await serve_apps(rig, requests, lambda target: target["guard"]["acting"])

        provider.reset()
        target = await serve_apps(rig, requests, lambda target: not target["verdict"]["alarms"])

    assert (target["verdict"]["traffic"], target["guard"]["acting"]) == ("verified", False)


async def test_a_hidden_prompt_takes_a_control_and_is_no_divergence(tmp_path, provider):
    provider.switch(hidden_tokens=1200)
    requests = (app_request("chat", prose(300, seed)) for seed in itertools.count())
    async with following(tmp_path, provider) as rig:
        target = await serve_apps(rig, requests, traffic("verified"))

    assert "follow_up" not in [each["kind"] for each in target["verdict"]["alarms"]]


async def test_a_follow_up_that_does_not_fit_beside_the_schedule_is_not_sent(tmp_path, provider):
    async with following(tmp_path, provider, budget={"tokens_per_day": 60_000}) as rig:
        await rig.settle()
        await send(rig, *app_request("chat", prose(20_000, 0)))
        await rig.settle()
        failure = rig.app.board.status("flagship").follow_up_failure
        target = await rig.next_round()

    assert (follow_ups(provider), target["problem"]) == ([], None)
    assert "tokens_per_day" in failure


async def test_with_the_setting_off_no_request_is_held_or_sent_again(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        await rig.settle()
        await send(rig, *app_request("chat", "Hello"))
        await rig.settle()

        assert (rig.app.plane.recent_requests.held("main", MODEL), follow_ups(provider)) == ([], [])
