"""Real programs in front of the proxy: the official SDKs, and nginx."""

import asyncio
import os
import shutil

import anthropic
import openai
import pytest

from servedby.config.schema import OnMismatch, Target
from servedby.simulator.provider import GREETING, Provider
from tests.traffic.rig import upstream_at
from tests.traffic.sockets import STREAM_HEAD, Peer, chunk, request, until

KEY = "sk-app-key"
MODEL = "sim-aurora-pro"
HELLO = [{"role": "user", "content": "Hello"}]

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp;
    fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    server { listen unix:nginx.socket; location / { proxy_pass %s; } }
}
"""


@pytest.fixture
async def provider(rig):
    async with Provider(key=KEY) as provider:
        await rig.serve(
            {"main": upstream_at(provider.url)}, [Target(model=MODEL, on_mismatch=OnMismatch.BLOCK)]
        )
        yield provider


async def chat(url, stream):
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key=KEY) as client:
        if stream:
            options = {"stream_options": {"include_usage": True}}
            async with client.chat.completions.stream(model=MODEL, messages=HELLO, **options) as events:
                answer = await events.get_final_completion()
        else:
            answer = await client.chat.completions.create(model=MODEL, messages=HELLO)
    return answer.choices[0].message.content, answer.usage.prompt_tokens, answer.usage.completion_tokens


async def responses(url, stream):
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key=KEY) as client:
        if stream:
            async with client.responses.stream(model=MODEL, input=HELLO) as events:
                answer = await events.get_final_response()
        else:
            answer = await client.responses.create(model=MODEL, input=HELLO)
    return answer.output_text, answer.usage.input_tokens, answer.usage.output_tokens


async def messages(url, stream):
    async with anthropic.AsyncAnthropic(base_url=url, api_key=KEY) as client:
        if stream:
            async with client.messages.stream(model=MODEL, messages=HELLO, max_tokens=100) as events:
                answer = await events.get_final_message()
        else:
            answer = await client.messages.create(model=MODEL, messages=HELLO, max_tokens=100)
    return answer.content[-1].text, answer.usage.input_tokens, answer.usage.output_tokens


@pytest.mark.parametrize("call", [chat, responses, messages])
@pytest.mark.parametrize("stream", [False, True])
async def test_the_sdks_work_with_only_their_base_url_changed_and_see_the_usage_that_we_count(
    rig, provider, call, stream
):
    text, *tokens = await call(rig.url, stream)

    assert text == GREETING
    assert await rig.outcomes() == {(call.__name__, MODEL, "ok"): 1}
    assert [[total.input_tokens, total.output_tokens] for total in rig.ledger.take_totals().values()] == [
        tokens
    ]


@pytest.mark.parametrize(("call", "sdk"), [(chat, openai), (responses, openai), (messages, anthropic)])
async def test_the_sdks_raise_a_block_with_its_reason_and_do_not_retry_it(rig, provider, call, sdk):
    rig.objections[f"main/{MODEL}"] = "it is another model"

    with pytest.raises(sdk.PermissionDeniedError, match="it is another model"):
        await call(rig.url, stream=True)

    assert await rig.outcomes() == {(call.__name__, MODEL, "blocked"): 1}
    assert provider.requests == 0


@pytest.fixture
async def nginx(rig, tmp_path, monkeypatch):
    """A connection to nginx, with its default buffering, in front of the proxy."""
    program = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
    if not program:
        pytest.skip("nginx is not installed")
    await rig.start()

    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    (tmp_path / "nginx.conf").write_text(NGINX % rig.url)
    process = await asyncio.create_subprocess_exec(
        program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"
    )
    await until((tmp_path / "nginx.pid").exists)

    app = Peer(*await asyncio.open_unix_connection("nginx.socket"))
    yield app
    app.close()
    process.terminate()
    await process.wait()


async def test_behind_nginx_each_chunk_still_goes_out_as_it_arrives_and_a_break_is_still_a_break(rig, nginx):
    nginx.send(request())
    upstream = await rig.upstream.accept()
    await upstream.read_message()
    upstream.send(STREAM_HEAD)

    for number, piece in enumerate((b"data: 1\n\n", b"data: 2\n\n")):
        upstream.send(chunk(piece))
        if number == 0:
            await nginx.read_head()
        assert await nginx.read_chunk() == piece

    upstream.close()
    assert await nginx.read_to_end() == b""
