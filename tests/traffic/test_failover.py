import gzip
import json
import re
from pathlib import Path

import pytest

from servedby.config.loading import load_config
from servedby.config.schema import Keyed, OnMismatch, Target
from servedby.dialects.base import Api
from servedby.dialects.server_state import stored_state
from servedby.files import MIB
from servedby.secret import Secret
from servedby.traffic import body
from tests.traffic import samples
from tests.traffic.rig import MODEL, PROBE_KEY, upstream_at
from tests.traffic.sockets import LAST_CHUNK, STREAM_HEAD, chunk, reply, request

CHAT = "/v1/chat/completions"
SPARE_KEY = "sk-spare-key"
AUTHORIZED = f"Authorization: Bearer {PROBE_KEY}".encode()
BODY = b'{ "messages":[{"content":"\\u00e9","model":"inner"}],\n"seed":1.50, "model" : "%b" }'
ASKED, READDRESSED = BODY % MODEL.encode(), BODY % b"spare-model"


@pytest.fixture
def start(rig, monkeypatch):
    async def start(api=Api.CHAT, spare_path="/api/v3", spare=None, **settings):
        for name, key in {"PROBE_KEY": PROBE_KEY, "SPARE_KEY": SPARE_KEY, "APP_KEY": "sk-app-key"}.items():
            monkeypatch.setenv(name, key)
        rig.upstream, rig.spare = await rig.server(), await rig.server()
        upstreams = {
            "main": upstream_at(rig.upstream.url, api_key_env="PROBE_KEY"),
            "other": upstream_at(rig.spare.url + spare_path, prefix="/other", api_key_env="SPARE_KEY"),
        }
        failover = {"on_mismatch": OnMismatch.FAILOVER, "failover": "spare", **settings}
        targets = [
            Target(name="flagship", upstream="main", model=MODEL, api=api, **failover),
            Target(name="spare", upstream="other", model="spare-model", api=api, **(spare or {})),
        ]
        rig.objections["flagship"] = "It answers like another model."
        await rig.serve(upstreams, targets)

    return start


async def refused(rig, sends):
    answer = await rig.refusal(sends)
    assert (answer.status, rig.upstream.peers, rig.spare.peers) == (403, [], [])
    return json.loads(answer.body)["error"]["message"]


async def test_only_the_key_and_the_name_change_until_the_verdict_clears(rig, start):
    await start()
    sends = request(f"{CHAT}?a=%2F", ASKED, b"x-Custom: \xff", AUTHORIZED)

    forwarded, answer = await rig.exchange(sends, server=rig.spare)

    assert (forwarded.first_line, forwarded.body) == (
        "POST /api/v3/chat/completions?a=%2F HTTP/1.1",
        READDRESSED,
    )
    assert forwarded.lines[1:] == [
        b"x-Custom: \xff",
        f"Authorization: Bearer {SPARE_KEY}".encode(),
        b"Content-Length: %d" % len(READDRESSED),
    ]
    assert (answer.header("X-Servedby-Failover"), rig.upstream.peers) == ("spare", [])
    await rig.outcomes()
    assert [key for key, tally in rig.ledger.tallies().items() if tally.accepted] == [
        ("other", "spare-model")
    ]

    rig.objections.clear()
    forwarded, answer = await rig.exchange(sends)
    assert (forwarded.body, answer.header("X-Servedby-Failover")) == (ASKED, None)


async def test_no_credential_of_the_app_reaches_the_spare(rig, start):
    await start(spare={"headers": {"X-Spare-Gateway": Secret("s")}})
    names = ["x-api-key", "api-key", "x-goog-api-key", "Cookie", "OpenAI-Organization", "Helicone-Auth"]
    names += ["cf-aig-authorization", "Ocp-Apim-Subscription-Key", "CF-Access-Client-Secret", "X-Auth-Token"]
    lines = [f"{name}: private-{name}".encode() for name in names]
    lines += [f"X-Copy: a {PROBE_KEY}".encode(), b"Referer: /?k=sk%2Dprobe-key"]
    kept = [b"Idempotency-Key: 1", b"X-Author: me", b"X-Max-Tokens: 5"]
    query = f"key=private&apiKey=private&token=private&copy=sk%2Dprobe-key&{PROBE_KEY}&kept=1"

    sends = request(f"{CHAT}?{query}", ASKED, AUTHORIZED, *kept, *lines)
    forwarded, _ = await rig.exchange(sends, server=rig.spare)

    assert forwarded.first_line == "POST /api/v3/chat/completions?kept=1 HTTP/1.1"
    assert [word for word in (b"private", b"probe") if word in forwarded.head] == []
    assert (forwarded.lines[1:4], forwarded.header("X-Spare-Gateway")) == (kept, "s")


async def test_a_short_key_is_withheld_too_but_a_placeholder_takes_no_header_with_it(rig, start, monkeypatch):
    await start()
    monkeypatch.setenv("PROBE_KEY", "sk-1")
    lines = (b"x-api-key: sk-1", b"X-Copy: Bearer sk-1", b"api-key: chunked", b"X-Kept: chunked")
    sends = request(CHAT, b"", *lines, b"Transfer-Encoding: chunked") + chunk(ASKED) + LAST_CHUNK

    forwarded, _ = await rig.exchange(sends, server=rig.spare)

    assert (b"sk-1" in forwarded.head, forwarded.header("X-Kept")) == (False, "chunked")
    assert forwarded.body == READDRESSED


@pytest.mark.parametrize("start_of_body", [b"\xef\xbb\xbf{", b'{"cut": "\\ud83d",', b'{"top_p": NaN,'])
async def test_json_that_only_a_lenient_server_reads_fails_over_too(rig, start, start_of_body):
    await start()

    forwarded, _ = await rig.exchange(request(CHAT, start_of_body + ASKED[1:], AUTHORIZED), server=rig.spare)

    assert forwarded.body == start_of_body + READDRESSED[1:]


@pytest.mark.parametrize("path", ["messages/count_tokens", "responses/compact"])
async def test_an_agents_calls_beside_the_main_one_fail_over_too(rig, start, path):
    await start(Api(path.partition("/")[0]))

    forwarded, _ = await rig.exchange(request(f"/v1/{path}", ASKED, AUTHORIZED), server=rig.spare)

    assert (forwarded.first_line, forwarded.body) == (f"POST /api/v3/{path} HTTP/1.1", READDRESSED)


@pytest.mark.parametrize("lines", [[], [b"Authorization: Bearer sk-app-key"], [b"Authorization: Bearer "]])
async def test_the_spares_key_is_not_lent_to_any_other_key(rig, start, lines):
    await start()
    assert "key that may fail over" in await refused(rig, request(CHAT, ASKED, *lines))


async def test_the_manuals_example_serves_an_app_with_its_own_key_and_no_stranger(rig, tmp_path, monkeypatch):
    rig.upstream, rig.spare = await rig.server(), await rig.server()
    manual = (Path(__file__).parents[2] / "docs" / "guard.md").read_text()
    example = re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1]
    for host, server in (("reseller.example", rig.upstream), ("api.vendor.example", rig.spare)):
        example = example.replace(f"https://{host}", server.url)
    for name in re.findall(r"api_key_env: (\w+)", example):
        monkeypatch.setenv(name, f"sk-{name}")
    (tmp_path / "servedby.yaml").write_text(example)
    config = load_config(tmp_path / "servedby.yaml")
    await rig.serve(config.upstreams, config.targets)
    rig.objections["flagship"] = "It answers like another model."

    def asking(key):
        return request(CHAT, b'{"model": "gpt-6-sol"}', b"Authorization: Bearer " + key)

    assert "`failover_keys`" in await refused(rig, asking(b"sk-a-guess"))
    forwarded, answer = await rig.exchange(asking(b"sk-APP_API_KEY"), server=rig.spare)
    assert (forwarded.header("Authorization"), answer.status) == ("Bearer sk-VENDOR_API_KEY", 200)


async def test_named_keys_replace_the_probe_key(rig, start):
    await start(failover_keys=(Keyed(api_key_env="APP_KEY"),))

    assert "key that may fail over" in await refused(rig, request(CHAT, ASKED, AUTHORIZED))
    _, answer = await rig.exchange(request(CHAT, ASKED, b"x-api-key: sk-app-key"), server=rig.spare)
    assert answer.status == 200


@pytest.mark.parametrize("method", ["generateContent?", "streamGenerateContent?alt=sse&"])
async def test_gemini_has_its_model_changed_in_the_path_and_its_key_taken_from_the_query(rig, start, method):
    await start(Api.GEMINI, "/v1beta")
    sends = request(f"/v1beta/models/{MODEL}:{method}key={PROBE_KEY}", b'{"contents": []}')

    forwarded, _ = await rig.exchange(sends, server=rig.spare)

    assert forwarded.first_line == f"POST /v1beta/models/spare-model:{method[:-1]} HTTP/1.1"
    assert (forwarded.header("x-goog-api-key"), forwarded.body) == (SPARE_KEY, b'{"contents": []}')


async def test_a_request_that_names_its_model_only_in_an_azure_path_gets_the_name_in_its_body(rig, start):
    await start()
    sends = request(f"/openai/deployments/{MODEL}/chat/completions", b'{"messages": []}', AUTHORIZED)

    forwarded, _ = await rig.exchange(sends, server=rig.spare)

    assert forwarded.first_line == "POST /api/v3/chat/completions HTTP/1.1"
    assert json.loads(forwarded.body) == {"messages": [], "model": "spare-model"}


async def test_a_spare_at_azure_gets_its_own_path_version_and_key_header(rig, start):
    await start(spare_path="/openai/deployments/d?api-version=2")

    forwarded, _ = await rig.exchange(request(f"{CHAT}?api-version=1", ASKED, AUTHORIZED), server=rig.spare)

    assert forwarded.first_line == "POST /openai/deployments/d/chat/completions?api-version=2 HTTP/1.1"
    assert (forwarded.header("api-key"), forwarded.header("Authorization")) == (SPARE_KEY, None)


async def test_a_large_compressed_request_in_chunks_arrives_whole(rig, start):
    await start()
    padding = b'{"photo": "%b",' % (b"x" * 32 * MIB)
    lines = (AUTHORIZED, b"Content-Encoding: gzip", b"Transfer-Encoding: chunked")
    sends = request(CHAT, b"", *lines) + chunk(gzip.compress(padding + ASKED[1:], 1)) + LAST_CHUNK

    forwarded, _ = await rig.exchange(sends, server=rig.spare)

    assert forwarded.header("Content-Encoding") is None
    assert (forwarded.body == padding + READDRESSED[1:]) is True


WEBSOCKET = (b"Connection: upgrade", b"Upgrade: websocket", AUTHORIZED)
STAYING = {
    "only Chat Completions requests": request("/v1/responses", ASKED, AUTHORIZED),
    "WebSocket": request(f"/v1/realtime?model={MODEL}", b"", *WEBSOCKET, method="GET"),
    "depends on an uploaded file": request(CHAT, b'{"file": {"file_id": "f"},' + ASKED[1:], AUTHORIZED),
    "holds its key": request(CHAT, b'{"api_key": "sk\\u002dprobe-key",' + ASKED[1:], AUTHORIZED),
    "more than 500,000 values": request(CHAT, ASKED[:-1] + b',"a":[%b1]}' % (b"[[]]," * 200_000), AUTHORIZED),
    "can't be read": request(CHAT, ASKED[:-1], AUTHORIZED),
}


@pytest.mark.parametrize("cause", STAYING)
async def test_a_request_that_cannot_move_is_refused_with_the_cause(rig, start, cause):
    await start()
    assert cause in await refused(rig, STAYING[cause])
    [counted] = rig.plane.results.failovers("flagship")
    assert (counted.requests, counted.result != "served", bool(counted.remedy)) == (1, True, True)


async def test_a_repeated_model_is_changed_in_every_place(rig, start):
    await start()
    sends = request(CHAT, b'{"model": "other",' + ASKED[1:], AUTHORIZED)

    forwarded, _ = await rig.exchange(sends, server=rig.spare)

    assert forwarded.body == b'{"model": "spare-model",' + READDRESSED[1:]


async def test_what_became_of_each_request_is_counted(rig, start):
    await start()
    statuses = ["200 OK", "401 No", "401 No", "400 Bad", "529 Busy"]
    for status in statuses:
        answer = reply(
            b'{"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]}', status=status
        )
        await rig.exchange(request(CHAT, ASKED, AUTHORIZED), answer, rig.spare)
    await rig.refusal(request(CHAT, ASKED))
    await rig.refusal(request("/v1/responses", ASKED, AUTHORIZED))
    await rig.outcomes()

    counts = rig.plane.results.failovers("flagship")
    assert "spare target's key" in counts[0].remedy
    assert {each.result.value: each.requests for each in counts} == {
        "spare_refused_key": 2,
        **dict.fromkeys(
            ["served", "spare_refused_request", "spare_failed", "key_not_allowed", "other_api"], 1
        ),
    }


@pytest.mark.parametrize("encoding", ["identity", *samples.COMPRESSORS])
async def test_a_key_that_the_spare_quotes_does_not_reach_the_app(rig, start, encoding):
    gateway = "0123456789abcdefXYZ"
    await start(spare={"headers": {"X-Gateway": Secret(gateway), "X-Version": Secret("2023-06-01")}})
    quote = f"{SPARE_KEY} and {gateway} of 2023-06-01".encode()
    content = samples.COMPRESSORS.get(encoding, bytes)(quote)
    lines = (b"X-Echo: " + quote, b"Content-Encoding: " + encoding.encode())
    answer = reply(content, *lines, status=f"401 {SPARE_KEY}")

    _, answer = await rig.exchange(request(CHAT, ASKED, AUTHORIZED), answer, rig.spare)

    hidden = f"{'*' * len(SPARE_KEY)} and {'*' * len(gateway)} of 2023-06-01"
    assert (answer.status, answer.header("X-Echo"), answer.body.decode()) == (401, hidden, hidden)
    assert SPARE_KEY.encode() not in answer.head


async def test_a_key_that_is_split_between_a_streams_chunks_is_hidden_and_no_event_waits(rig, start):
    await start()
    app = await rig.app(request(CHAT, ASKED, AUTHORIZED))
    spare = await rig.spare.accept()
    await spare.read_message()
    spare.send(b"HTTP/1.1 103 Early Hints\r\nLink: %b\r\n\r\n" % SPARE_KEY.encode() + STREAM_HEAD)
    assert (await app.read_head()).header("Link") == "*" * len(SPARE_KEY)
    await app.read_head()

    for event in [b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'] * 3:
        spare.send(chunk(event))
        assert await app.read_chunk() == event
    spare.send(chunk(b"data: " + SPARE_KEY[:5].encode()))
    assert await app.read_chunk() == b"data: "
    spare.send(chunk(SPARE_KEY[5:].encode() + b"\n\n"))
    assert await app.read_chunk() == b"*" * len(SPARE_KEY) + b"\n\n"


async def test_a_reply_that_cannot_be_checked_for_the_key_is_not_passed_on(rig, start):
    await start()
    answer = reply(SPARE_KEY.encode(), b"Content-Encoding: compress")

    _, answer = await rig.exchange(request(CHAT, ASKED, AUTHORIZED), answer, rig.spare)

    assert (answer.status, SPARE_KEY.encode() in answer.body) == (502, False)


async def test_a_spare_with_a_mismatch_of_its_own_gets_nothing_even_if_it_only_observes(rig, start):
    await start()
    rig.mismatches.add("spare")
    assert "mismatch or a block of its own" in await refused(rig, request(CHAT, ASKED, AUTHORIZED))


async def test_a_request_that_gets_no_memory_in_time_is_told_to_try_again(rig, start, monkeypatch):
    monkeypatch.setattr(body, "PATIENCE_SECONDS", 0)
    await start()
    rig.plane.memory.most_bytes = 0

    answer = await rig.refusal(request(CHAT, b'{"photo": "%b",' % (b"x" * MIB) + ASKED[1:], AUTHORIZED))

    assert (answer.status, b"try again" in answer.body, rig.spare.peers) == (503, True, [])


async def test_a_failure_at_the_spare_is_not_sent_anywhere_else(rig, start):
    await start()
    app = await rig.app(request(CHAT, ASKED, AUTHORIZED))
    spare = await rig.spare.accept()
    await spare.read_message()
    spare.close()

    answer = await app.read_message()
    assert (answer.status, answer.header("X-Servedby-Failover")) == (502, "spare")
    assert (len(rig.spare.peers), rig.upstream.peers) == (1, [])


async def test_streams_finish_where_they_began(rig, start):
    await start()
    streams = []
    for server in (rig.spare, rig.upstream):
        app = await rig.app(request(CHAT, ASKED, AUTHORIZED))
        upstream = await server.accept()
        await upstream.read_message()
        upstream.send(STREAM_HEAD + chunk(b"begun"))
        streams.append((app, upstream))
        rig.objections.clear()
    rig.objections["flagship"] = "Again."

    for app, upstream in streams:
        upstream.send(chunk(b" and ended") + LAST_CHUNK)
        assert (await app.read_message()).body == b"begun and ended"


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"conversation": {"id": "conv_1"}},
        {"background": True},
        {"prompt": {"id": "pmpt_1", "variables": {}}},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
        {"input": [{"id": "msg_1"}]},
        {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]},
        {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}]},
        {"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]},
        {"tools": [{"type": "code_interpreter", "container": "cntr_1"}]},
        {"messages": [{"role": "assistant", "audio": {"id": "audio_1"}}]},
        {"messages": [{"content": [{"type": "document", "source": {"type": "file", "file_id": "f"}}]}]},
        {"cachedContent": "cachedContents/1"},
        {"contents": [{"parts": [{"file_data": {"file_uri": "files/abc"}}]}]},
        {"contents": [{"parts": [{"fileData": {"fileUri": "https://host.test/v1beta/files/abc"}}]}]},
    ],
)
def test_state_at_the_first_upstream_is_found(fields):
    assert stored_state(fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": None, "background": False, "store": True, "metadata": {"file_id": "mine"}},
        {"tools": [{"function": {"parameters": {"properties": {"file_id": {"type": "string"}, "id": {}}}}}]},
        {"messages": [{"content": [{"type": "tool_use", "id": "t", "input": {"file_id": "mine"}}]}]},
        {"contents": [{"parts": [{"functionCall": {"name": "f", "args": {"container": "web"}}}]}]},
        {"contents": [{"parts": [{"fileData": {"fileUri": "https://video.test/watch?v=1"}}]}]},
        {"input": [{"type": "reasoning", "id": "rs_1", "encrypted_content": "abc"}]},
        {"tools": [{"type": "code_interpreter", "container": {"type": "auto"}}]},
        {"tools": [{"parameters_json_schema": {"properties": {"id": {"type": "string"}}}}]},
        {"messages": [{"content": '{"previous_response_id": "resp_1"}'}]},
    ],
)
def test_the_apps_own_words_and_data_are_not_state(fields):
    assert stored_state(fields) is None
