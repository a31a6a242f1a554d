import gzip
import io
import json

import anthropic
import brotli
import openai
import zstandard
from aiohttp import web

from servedby.blind.documents import MODEL, RATINGS_PATH, SESSIONS_PATH
from servedby.blind.request import MOST_QUESTION_BYTES
from servedby.traffic.model_finder import MOST_DEFERRED_BYTES
from tests.blind.conftest import PATHS, TOKEN, question
from tests.blind.telltale import MARK

CHAT = PATHS["chat"]
LISTING = {"object": "list", "data": [{"id": "real-model"}], "has_more": False, "last_id": "real-model"}
LONG_TURNS = [{"role": "user", "content": "x" * MOST_DEFERRED_BYTES}]


def ids(reply):
    return [model["id"] for model in reply.json["data"]]


async def test_without_the_token_nothing_is_spent(front, upstream):
    replies = [await front.ask(api, key="sk-app") for api in PATHS]
    replies += [await front.call("POST", path, key="") for path in (SESSIONS_PATH, RATINGS_PATH)]
    replies.append(await front.call("GET", RATINGS_PATH, key=TOKEN[:-1]))

    assert {reply.status for reply in replies} == {401}
    assert not upstream.received


async def test_the_token_opens_no_other_model_or_route_and_never_goes_upstream(front, upstream):
    assert (await front.ask(model="real-model")).status == 403
    assert (await front.call("POST", "/v1/embeddings", json=question())).status == 404
    assert (await front.call("GET", "/v1/files", key="", headers={"api-key": TOKEN})).status == 404
    assert (await front.call("GET", PATHS["responses"])).status == 404
    assert ids(await front.call("GET", "/v1/models")) == [MODEL]
    assert not upstream.received


async def test_a_replaced_token_takes_over_and_a_deleted_one_closes_the_test(front):
    (front.folder / "token").write_text("second-token\r\n")
    front.blind.read_token()
    assert [(await front.ask(key=key)).status for key in (TOKEN, "second-token")] == [401, 200]

    (front.folder / "token").unlink()
    front.blind.read_token()
    for model in (MODEL, "real-model"):
        assert (await front.ask(key="second-token", model=model)).status == 503


async def test_other_traffic_passes_byte_for_byte(front, upstream):
    upstream.answer = lambda: web.Response(body=b'{"model" : "real"} ', headers={"X-Request-Id": MARK})
    bodies = [
        b'{ "messages": [{"content": "\\u00e9 blindtest/blind"}],\n"model":"real" }',
        json.dumps(question(turns=LONG_TURNS, model="real")).encode(),
        b"\xff not JSON",
    ]
    for body in bodies:
        reply = await front.call("POST", f"{CHAT}?a=b", data=io.BytesIO(body), key="sk-app")

        request, received = upstream.received[-1]
        assert (request.raw_path, request.headers["Authorization"]) == (f"{CHAT}?a=b", "Bearer sk-app")
        assert received == body
        assert (reply.text, reply.headers["X-Request-Id"]) == ('{"model" : "real"} ', MARK)


async def test_a_blind_request_may_be_long_compressed_or_wait_for_continue(front):
    packed = gzip.compress(json.dumps(question()).encode())
    replies = [
        await front.call("POST", CHAT, data=io.BytesIO(json.dumps(question(turns=LONG_TURNS)).encode())),
        await front.call("POST", CHAT, data=packed, headers={"Content-Encoding": "gzip"}),
        await front.call("POST", CHAT, json=question(), expect100=True),
    ]
    assert [reply.json["model"] for reply in replies] == [MODEL] * 3


async def test_a_bad_request_is_refused_by_name_before_anything_is_sent(front, upstream):
    zipped = {"Content-Encoding": "gzip"}
    cases = [
        ({"data": b"{"}, 400, "the request body"),
        ({"data": b'{"a":' + b"[" * 100_000}, 400, "nested too deeply"),
        ({"json": {"model": MODEL, "messages": "Hi"}}, 400, "`messages`"),
        ({"json": question(previous_response_id="resp_1")}, 400, "`previous_response_id`"),
        ({"json": question(), "session": "two words"}, 400, "X-Servedby-Session"),
        ({"json": question(), "session": "x" * 129}, 400, "X-Servedby-Session"),
        ({"data": b"not gzip", "headers": zipped}, 400, "decompressed"),
        ({"data": gzip.compress(b" " * (MOST_QUESTION_BYTES + 1), 1), "headers": zipped}, 413, "larger than"),
    ]
    for options, status, words in cases:
        reply = await front.call("POST", CHAT, **options)
        assert (reply.status, words in reply.json["error"]["message"]) == (status, True), reply.text
    assert not upstream.received


async def test_a_database_that_is_down_fails_blind_requests_alone(front):
    (front.folder / "data").write_text("a file, where the database's folder should be")
    assert (await front.ask()).status == 503
    assert (await front.ask(key="sk-app", model="real")).status == 200

    (front.folder / "data").unlink()
    assert (await front.ask()).status == 200


async def test_both_sdks_find_the_model_in_the_upstreams_list(front, upstream):
    upstream.answer = lambda: web.json_response(LISTING)

    for client in (
        openai.AsyncOpenAI(base_url=f"{front.url}/v1", api_key="sk-app"),
        anthropic.AsyncAnthropic(base_url=front.url, api_key="sk-app"),
    ):
        async with client:
            assert [model.id async for model in client.models.list()] == ["real-model", MODEL]
            assert (await client.models.retrieve(MODEL)).id == MODEL
    assert all("sk-app" in str(request.headers) for request, _ in upstream.received)


async def test_a_compressed_list_gains_the_model(front, upstream):
    for name, pack in {"gzip": gzip.compress, "br": brotli.compress, "zstd": zstandard.compress}.items():
        body, headers = pack(json.dumps(LISTING).encode()), {"Content-Encoding": name, "ETag": '"1"'}
        upstream.answer = lambda body=body, headers=headers: web.Response(
            body=body, headers=headers, content_type="application/json"
        )

        reply = await front.call("GET", "/v1/models", key="sk-app")

        assert ids(reply) == ["real-model", MODEL]
        assert "ETag" not in reply.headers


async def test_an_upstream_with_no_list_lists_the_blind_model_alone(front, upstream):
    upstream.answer = lambda: web.Response(status=404, text="<html>")
    assert ids(await front.call("GET", "/v1/models", key="sk-app")) == [MODEL]


async def test_a_later_page_an_error_and_what_is_no_list_stay_as_they_are(front, upstream, monkeypatch):
    monkeypatch.setattr("servedby.blind.model_list.MOST_LIST_BYTES", 1000)
    for query, status, text in [
        ("?after_id=a", 200, json.dumps(LISTING)),
        ("", 401, '{"error": "bad key"}'),
        ("", 200, "<html>"),
        ("", 200, json.dumps({"data": [{"id": "x" * 500_000}]})),
    ]:
        upstream.answer = lambda status=status, text=text: web.Response(status=status, text=text)
        reply = await front.call("GET", f"/v1/models{query}", key="sk-app")
        assert (reply.status, reply.text) == (status, text)


async def test_a_list_of_models_is_counted_and_shares_the_pool_of_connections(front, upstream):
    upstream.answer = lambda: web.json_response(LISTING | {"data": []})

    for _ in range(2):
        assert ids(await front.call("GET", "/v1/models", key="sk-app")) == [MODEL]

    assert front.plane.ledger.tallies()["main", ""].requests.total() == 2
    assert len({request.protocol for request, _ in upstream.received}) == 1


async def test_the_token_is_known_in_an_upstreams_own_key_header(front, upstream):
    front.reload(api_key_header="X-Gateway-Key")

    reply = await front.call("GET", "/v1/files", key="unused", headers={"X-Gateway-Key": TOKEN})

    assert (reply.status, upstream.received) == (404, [])
