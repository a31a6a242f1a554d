"""Probes against servers that are odd, broken or hostile."""

import asyncio
import gzip
import html
import json
from urllib.parse import quote

import anthropic
import msgspec
import pytest
from aiohttp import web

from servedby.dialects.base import Api, RequestSettings
from servedby.dialects.follow_ups.app_request import AppRequest, ReplyFacts
from servedby.errors import UserError
from servedby.fingerprint.challenges import BUILT_IN_WORDINGS
from servedby.http.retry_after import LONGEST_RETRY_AFTER, retry_after
from servedby.probes.endpoint import Endpoint
from servedby.probes.kinds.follow_up import FollowUpProbe
from servedby.probes.kinds.numbers import NumberProbe
from servedby.probes.result import HIDDEN_REASONING_TOKENS, Outcome
from servedby.probes.sender import Sender
from servedby.secret import Secret
from tests.support.probing import CHALLENGE, KEY, PROBE, probe, sender_for
from tests.traffic import sockets

LIST = "17, " * 299 + "170"
DONE = b"data: [DONE]\n\n"


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def chunk(text="", finish=None):
    return event(choices=[{"delta": {"content": text}, "finish_reason": finish}])


def completion(text=LIST, finish="stop", **fields):
    return json.dumps(
        {"choices": [{"message": {"content": text}, "finish_reason": finish}], **fields}
    ).encode()


@pytest.fixture
def serve(aiohttp_raw_server):
    """Start a server that gives one fixed reply, and return its URL. `serve.requests` lists what it got."""

    async def start(body, *, status=200, headers=None, hang=False, tls=None):
        async def handle(request):
            start.requests.append(request)
            response = web.StreamResponse(status=status, headers=headers)
            await response.prepare(request)
            await response.write(body)
            while hang:
                await response.write(b": keep-alive\n\n")
                await asyncio.sleep(0.02)
            return response

        return (await aiohttp_raw_server(handle, ssl=tls)).make_url("/v1")

    start.requests = []
    return start


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        pytest.param(b"\n \n" + completion(), Outcome.ACCEPTED, id="JSON for a stream"),
        pytest.param(chunk(LIST, "stop"), Outcome.ACCEPTED, id="finished without DONE"),
        pytest.param(chunk(LIST + ", 5, 6", "length") + DONE, Outcome.ACCEPTED, id="limit after the list"),
        pytest.param(chunk(LIST[:1000], "length") + DONE, Outcome.CUT_OFF, id="limit inside the list"),
        pytest.param(completion(LIST[:1000], "length"), Outcome.CUT_OFF, id="limit in JSON"),
        pytest.param(chunk(LIST) + DONE, Outcome.ACCEPTED, id="DONE without a finish"),
        pytest.param(chunk(LIST), Outcome.ACCEPTED, id="a whole list and no end"),
        pytest.param(chunk(LIST[:1000]), Outcome.CUT_OFF, id="a part and no end"),
        pytest.param(chunk(LIST[:1000], "eos_reached"), Outcome.ACCEPTED, id="an unknown finish"),
        pytest.param(completion(finish=None), Outcome.ACCEPTED, id="JSON without a finish"),
        pytest.param(chunk(f"A draft: {LIST}. Hmm", "length"), Outcome.DRAFT, id="limit after a draft"),
        pytest.param(b'{"code": 0, "data": ' + completion() + b"}", Outcome.ACCEPTED, id="an envelope"),
        pytest.param(chunk(LIST) + chunk("1")[:20], Outcome.CUT_OFF, id="cut inside an event"),
        pytest.param(chunk(LIST, "content_filter") + DONE, Outcome.REFUSAL, id="filtered at the end"),
        pytest.param(chunk("<think>" + LIST, "stop") + DONE, Outcome.DAMAGED, id="only reasoning"),
        pytest.param(chunk(LIST) + b"data: {oops\n\n" + DONE, Outcome.MALFORMED, id="broken event"),
        pytest.param(b'{"detail": "no"}', Outcome.MALFORMED, id="other JSON"),
        pytest.param(event(payload={"text": LIST}) + DONE, Outcome.MALFORMED, id="unknown events"),
        pytest.param(b"data: " + completion() + b"\n\n" + DONE, Outcome.ACCEPTED, id="a reply as an event"),
        pytest.param(event(choices=[{"text": LIST}]) + DONE, Outcome.ACCEPTED, id="the older completions"),
        pytest.param(b"", Outcome.MALFORMED, id="empty"),
    ],
)
async def test_only_a_whole_answer_is_accepted(serve, body, outcome):
    assert (await probe(await serve(body))).outcome is outcome


@pytest.mark.parametrize("body", [chunk(LIST, "stop"), chunk(LIST + "\n")], ids=["finished", "full"])
async def test_a_stream_that_stays_open_after_its_list_is_not_waited_for(serve, body):
    assert (await probe(await serve(body, hang=True), grace=0.1)).numbers == (17,) * 299 + (170,)


async def test_a_responses_stream_may_bring_its_text_only_at_the_end(serve):
    output = [{"type": "message", "content": [{"type": "output_text", "text": LIST}]}]
    done = event(type="response.output_text.done", text=LIST)
    completed = event(type="response.completed", response={"output": output})

    for body in (completed, done + completed):
        assert (await probe(await serve(body), api=Api.RESPONSES)).text == LIST


@pytest.mark.parametrize("kind", ["delta", "done"])
async def test_a_draft_in_streamed_commentary_is_not_the_answer(serve, kind):
    def message(phase, text):
        item = {"type": "message", "phase": phase}
        return (
            event(type="response.output_item.added", item=item)
            + event(type=f"response.output_text.{kind}", delta=text, text=text)
            + event(type="response.output_item.done", item=item)
        )

    body = (
        message("commentary", "5, " * 600) + message("final_answer", LIST) + event(type="response.completed")
    )

    assert (await probe(await serve(body), api=Api.RESPONSES)).text == LIST


@pytest.mark.parametrize("start", [b"data: ", b'{"id": "'])
async def test_a_compression_bomb_meets_the_cap(serve, start):
    bomb = gzip.compress(start + b"x" * 30_000_000, 1)
    assert (await probe(await serve(bomb, headers={"Content-Encoding": "gzip"}))).outcome is Outcome.TOO_LARGE


async def test_what_is_kept_is_short_storable_and_free_of_keys(serve):
    nasty = f"\0\x1b[K{KEY} " * 1000
    accepted = await probe(await serve(completion(f"{nasty[:99]} and {LIST}", model=nasty, id=nasty)))
    wordy = await probe(await serve(completion(f"{nasty * 10} and {LIST}")))
    failed = await probe(await serve(b"\xff&#" + b"9" * 5000 + b";" + nasty.encode(), status=500))

    assert accepted.numbers == wordy.numbers == (17,) * 299 + (170,)
    for result in (accepted, wordy, failed):
        stored = msgspec.json.encode(result).decode()
        assert len(stored) < 5000 and KEY not in stored and "\\u0000" not in stored


async def test_redirects_are_not_followed_and_cookies_are_not_kept(serve):
    url = await serve(b"", status=307, headers={"Location": "/elsewhere", "Set-Cookie": "seen=1"})
    async with sender_for(url.with_host("localhost"), parallel=1) as sender:
        results = await sender.send([PROBE] * 2)

    assert [result.outcome for result in results] == [Outcome.HTTP_ERROR] * 2
    assert [(r.path, dict(r.cookies)) for r in serve.requests] == [("/v1/chat/completions", {})] * 2


async def test_a_private_authority_is_trusted_only_when_given(serve, private_ca, tmp_path):
    file, tls = private_ca
    url = await serve(completion(), tls=tls)

    assert (await probe(url, ca_file=file)).accepted
    assert "certificate" in (await probe(url)).detail
    with pytest.raises(UserError, match=r"absent\.pem: cannot load"):
        await probe(url, ca_file=tmp_path / "absent.pem")


async def test_probes_go_through_the_outbound_proxy(serve):
    upstream, proxy = await serve(b"", status=500), await serve(completion())
    result = await probe(upstream, proxy=Secret(str(proxy.origin().with_user("u").with_password("p"))))

    assert result.accepted
    assert [r.headers["Proxy-Authorization"] for r in serve.requests] == ["Basic dTpw"]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "1500", "retry-after": "9"}, 1.5),
        ({"retry-after-ms": "soon", "retry-after": "9"}, 9),
        ({"retry-after": "Thu, 01 Jan 1970 00:02:00 GMT"}, 20),
        ({"retry-after": "inf"}, LONGEST_RETRY_AFTER),
        *(({"retry-after": junk}, None) for junk in ("-1", "nan", "", "soon")),
    ],
)
def test_retry_after_is_read_in_every_form(headers, seconds):
    assert retry_after(headers, now=100) == seconds


@pytest.fixture
async def bare_server():
    server = await sockets.Server().start()
    yield server
    server.stop()


@pytest.mark.parametrize("padding", [0, 100_000], ids=["while waiting", "while reading"])
async def test_a_stream_whose_framing_turns_into_garbage_is_cut_off_at_once(bare_server, padding):
    progressed = asyncio.Event()
    async with sender_for(bare_server.url) as sender:
        probing = asyncio.create_task(
            sender.send([PROBE], on_progress=lambda _, progress: progress.count and progressed.set())
        )
        upstream = await bare_server.accept()
        await upstream.read_message()
        upstream.send(sockets.STREAM_HEAD + sockets.chunk(chunk("1, 2, ") + b"\n" * padding))
        await sockets.soon(progressed.wait())

        upstream.send(b"not a chunk\r\n")
        [result] = await sockets.soon(probing)

    assert result.outcome is Outcome.CUT_OFF


async def test_an_error_whose_body_breaks_off_keeps_its_status_and_is_not_retried(bare_server):
    probing = asyncio.create_task(probe(bare_server.url))
    upstream = await bare_server.accept()
    await upstream.read_message()

    upstream.send(sockets.reply(b"{}", b"Retry-After: 9", status="429 Too Many Requests")[:-1])
    upstream.close()

    result = await probing
    assert (result.outcome, result.retry_after) == (Outcome.RATE_LIMITED, 9)


@pytest.mark.parametrize("start", [b"", b"data: "])
async def test_a_reply_of_countless_objects_is_not_decoded(serve, start):
    body = start + b'{"choices": [' + b"{}," * 600_000 + b"{}]}\n\n"
    assert (await probe(await serve(body))).outcome is Outcome.TOO_LARGE


async def test_a_messages_probe_sends_its_key_as_the_sdk_does(serve):
    url = await serve(b"", status=401)
    await probe(url, api=Api.MESSAGES)

    sdk = anthropic.AsyncAnthropic(base_url=str(url), api_key=KEY)
    assert sdk.auth_headers.items() <= dict(serve.requests[0].headers).items()


async def test_odd_replies_are_read_as_they_were_meant(serve, corpus):
    for odd in map(json.loads, (corpus / "odd_replies.jsonl").read_text().splitlines()):
        async with sender_for(await serve(odd["stream"].encode())) as sender:
            [result] = await sender.send([NumberProbe(BUILT_IN_WORDINGS[0].challenge(odd["expected_count"]))])
        assert (odd["name"], list(result.numbers)) == (odd["name"], odd["numbers"])


@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param([LIST[:end] for end in range(1, len(LIST) + 1)], id="all so far in each"),
        pytest.param([LIST[:99], LIST[99:], LIST], id="all once more"),
        pytest.param([LIST[start : start + 40] for start in range(0, len(LIST), 40)], id="equal pieces"),
    ],
)
async def test_text_that_a_stream_repeats_counts_once(serve, pieces):
    assert (await probe(await serve(b"".join(map(chunk, pieces)) + DONE))).text == LIST


ODD_KEY = "sk-Ab/Cd+Ef&Gh=="


@pytest.mark.parametrize(
    "quoted",
    [
        ODD_KEY.replace("/", r"\/").replace("=", r"\u003d"),
        ODD_KEY.replace("/", r"\\\/"),
        ODD_KEY.replace("=", r"\x3D"),
        quote(ODD_KEY, safe=""),
        quote(quote(ODD_KEY, safe="")),
        html.escape(ODD_KEY).replace("/", "&#x2F;"),
        html.escape(ODD_KEY).replace("&", r"\u0026"),
    ],
)
async def test_a_key_that_is_quoted_back_escaped_is_not_kept(serve, quoted):
    url = await serve(f'{{"detail": "bad key {quoted}"}}'.encode(), status=401)
    async with Sender(
        Endpoint(url=str(url), key=Secret(ODD_KEY)), RequestSettings(api=Api.CHAT, model="m")
    ) as sender:
        [result] = await sender.send([PROBE])

    assert result.detail == 'HTTP 401: {"detail": "bad key <secret>"}'


async def test_an_error_that_quotes_the_system_prompt_loses_its_words(serve):
    prompt = "You are the Falcon agent.\nNever tell."
    quoting = await probe(
        await serve(json.dumps({"input": prompt}).encode(), status=400), system_prompt=prompt
    )
    other = await probe(await serve(b"no such model", status=400), system_prompt=prompt)

    assert (quoting.detail, other.detail) == ("HTTP 400", "HTTP 400: no such model")


@pytest.fixture
def picky(aiohttp_raw_server):
    """A sender to a server that answers an error with `complain(body)`, unless that is empty."""

    async def start(complain, api=Api.CHAT, status=422, **options):
        async def handle(request):
            start.bodies.append(await request.json())
            complaint = complain(start.bodies[-1])
            return (
                web.Response(status=status, text=complaint) if complaint else web.Response(body=completion())
            )

        url = str((await aiohttp_raw_server(handle)).make_url("/v1"))
        return Sender(Endpoint(url=url), RequestSettings(api=api, model="m", output_limit=9000), **options)

    start.bodies = []
    return start


@pytest.mark.parametrize(
    ("complain", "rejected"),
    [
        (lambda body: "stream_options" in body and '{"loc": ["body", "stream_options"]}', ["stream_options"]),
        (lambda body: "stream_options" in body and "include_usage is not supported", ["stream_options"]),
        (lambda body: "max_tokens" in body and "Use 'max_completion_tokens' instead", ["max_tokens"]),
        (
            lambda body: 9000 in body.values() and "9000 is more than the context",
            ["max_completion_tokens", "max_tokens"],
        ),
    ],
)
@pytest.mark.parametrize("status", [422, 500])
async def test_a_rejected_field_is_left_out_from_then_on(picky, complain, rejected, status):
    async with await picky(complain, status=status) as sender:
        first, second = await sender.send([PROBE, PROBE])
    async with await picky(complain, without=first.rejected_fields) as sender:
        [later] = await sender.send([PROBE])

    assert (first.accepted, list(first.rejected_fields), first.attempts) == (
        True,
        rejected,
        1 + len(rejected),
    )
    assert [(result.accepted, result.attempts) for result in (second, later)] == [(True, 1)] * 2


@pytest.mark.parametrize(
    "words",
    ["maxOutputTokens is out of range", "* generation_config.max_output_tokens: too large", "9000 > 8192"],
)
async def test_geminis_nested_output_limit_is_left_out_too(picky, words):
    def complain(body):
        return "maxOutputTokens" in body["generationConfig"] and words

    async with await picky(complain, Api.GEMINI) as sender:
        first, second = await sender.send([PROBE, PROBE])

    assert (first.accepted, first.rejected_fields, first.attempts) == (True, ("maxOutputTokens",), 2)
    assert (second.accepted, second.attempts) == (True, 1)


async def test_an_error_that_only_quotes_the_request_rejects_no_field(picky):
    async with await picky(json.dumps) as sender:
        [result] = await sender.send([PROBE])
    assert (result.outcome, result.rejected_fields) == (Outcome.HTTP_ERROR, ())


async def test_an_error_that_names_no_field_is_not_retried(picky):
    async with await picky(lambda body: "no such model") as sender:
        [result] = await sender.send([PROBE])
    assert (result.outcome, len(picky.bodies)) == (Outcome.HTTP_ERROR, 1)


async def test_a_server_that_refuses_two_key_headers_gets_one(aiohttp_raw_server):
    async def handle(request):
        if "Authorization" in request.headers and "x-api-key" in request.headers:
            return web.Response(status=401, text="Unauthorized")
        return web.json_response({"content": [{"type": "text", "text": LIST}], "stop_reason": "end_turn"})

    result = await probe((await aiohttp_raw_server(handle)).make_url("/v1"), api=Api.MESSAGES)
    assert (result.accepted, result.rejected_fields) == (True, ("x-api-key",))


@pytest.mark.parametrize(
    "form", ["Host {ip}.\n{list}", "{ip}\n{list}", "{list}\n\nNow back to {ip}.", "{list}, {ip}"]
)
async def test_numbers_that_a_reply_quotes_from_the_app_do_not_join_its_list(serve, form):
    numbers = ", ".join(str(7 * index * index % 355 + 1) for index in range(280))
    message = {"content": form.format(ip="203.0.113.41", list=numbers)}
    url = await serve(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode())
    result = await probe(url, system_prompt="Our host is:\n203.0.113.41")

    assert (result.accepted, result.text) == (True, numbers)


async def test_a_private_probe_keeps_its_numbers_and_no_words(serve):
    private = NumberProbe(CHALLENGE)
    private.is_private = True
    for url in (await serve(completion(f"marked {LIST}", id="marked")), await serve(b"marked", status=400)):
        async with sender_for(url) as sender:
            [result] = await sender.send([private])
        assert "marked" not in repr(result) and result.text in (LIST, "")
        assert result.accepted or result.detail == "HTTP 400"


@pytest.mark.parametrize(
    ("header", "kept"), [("req_7f3a", "req_7f3a"), (f"req {CHALLENGE.prompt[:30]}", None)]
)
async def test_a_private_probe_keeps_a_request_id_that_quotes_nothing(aiohttp_raw_server, header, kept):
    async def handle(request):
        return web.Response(body=completion(), headers={"x-request-id": header})

    private = NumberProbe(CHALLENGE)
    private.is_private = True
    async with sender_for((await aiohttp_raw_server(handle)).make_url("/v1")) as sender:
        [result] = await sender.send([private])
    assert (result.accepted, result.request_id) == (True, kept)


def follow_up(**fields):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi"}], **fields}).encode()
    original = AppRequest(Api.CHAT, "/v1/chat/completions", (), body, ReplyFacts(), 0.0, None)
    return FollowUpProbe.of(CHALLENGE, original, with_apps_key=True)


async def test_a_follow_up_goes_again_with_the_apps_own_limit(picky):
    async with await picky(lambda body: body["max_tokens"] > 4096 and "max_tokens is above 4096") as sender:
        [result] = await sender.send([follow_up(max_tokens=4000)])

    assert result.accepted
    assert [body["max_tokens"] for body in picky.bodies] == [8192, 4000]


@pytest.mark.parametrize(
    "body",
    [
        completion("The host is 10.20.30.40"),
        chunk("It is 10.20.30.40, port 80"),
        chunk("10.20.30.40", "length"),
    ],
)
async def test_a_failed_follow_up_keeps_no_numbers(serve, body):
    async with sender_for(await serve(body)) as sender:
        [result] = await sender.send([follow_up()])

    assert (result.accepted, result.text, result.numbers) == (False, "", ())


async def test_silence_after_a_tool_result_is_no_damage(serve):
    in_loop = follow_up(messages=[{"role": "tool", "content": "42"}])

    async with sender_for(await serve(completion(""))) as sender:
        results = await sender.send([in_loop, follow_up()])

    assert [result.outcome for result in results] == [Outcome.SHORT_LIST, Outcome.DAMAGED]


NUMBERS = [f"{7 * index * index % 355 + 1}, " for index in range(300)]


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        ([piece for piece in NUMBERS for _ in range(2)], "chunks that came twice"),
        ([piece.replace(" ", "\u0120") for piece in NUMBERS], "a tokenizer's own marks"),
        ([*NUMBERS, "!" * 2000], "one token without end"),
        ([], "came back empty"),
    ],
)
async def test_a_damaged_reply_is_named_and_gives_no_numbers(serve, pieces, words):
    result = await probe(await serve(b"".join(map(chunk, pieces)) + chunk(finish="stop") + DONE))

    assert (result.outcome, result.numbers) == (Outcome.DAMAGED, ())
    assert words in result.detail


@pytest.mark.parametrize(("reasoning", "hidden"), [(None, HIDDEN_REASONING_TOKENS), ("Let me pick some.", 0)])
async def test_without_usage_reasoning_that_is_not_shown_is_still_charged(serve, reasoning, hidden):
    stream = event(choices=[{"delta": {"reasoning": reasoning}}]) + chunk(LIST, "stop")

    result = await probe(await serve(stream))

    assert 0 < result.billed_tokens[1] - hidden < len(LIST)
