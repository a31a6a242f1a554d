"""Plain apps that send one request at a time through a rig."""

import itertools
import random

import aiohttp

from tests.support.rig import HOUR, Rig, hourly
from tests.support.serving import MODEL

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
        if rig.app.statuses.status("flagship").job("follow_up").due_at is None:
            rig.clock.passed += 7 * HOUR
            await rig.settle()
    raise AssertionError(f"never reached: {target['verdict']}")


def traffic(state):
    return lambda target: target["verdict"]["traffic"] == state
