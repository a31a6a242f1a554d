"""Probes against servers that are odd, broken or hostile."""

import asyncio
import gzip
import json

import anthropic
import msgspec
import pytest
from aiohttp import web

from servedby.dialects.base import Api
from servedby.errors import UserError
from servedby.probes.http_status import LONGEST_RETRY_AFTER, retry_after
from servedby.probes.result import Outcome
from servedby.secret import Secret
from tests.support.probing import CHALLENGE, KEY, probe, prober_for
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
        pytest.param(chunk(LIST) + DONE, Outcome.CUT_OFF, id="DONE without a finish"),
        pytest.param(chunk(LIST) + chunk("1")[:20], Outcome.CUT_OFF, id="cut inside an event"),
        pytest.param(chunk(LIST, "content_filter") + DONE, Outcome.REFUSAL, id="filtered at the end"),
        pytest.param(chunk("<think>" + LIST, "stop") + DONE, Outcome.SHORT_LIST, id="only reasoning"),
        pytest.param(chunk(LIST) + b"data: {oops\n\n" + DONE, Outcome.MALFORMED, id="broken event"),
        pytest.param(b'{"detail": "no"}', Outcome.MALFORMED, id="other JSON"),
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
    nasty = f"\0\x1b[2J{KEY} " * 1000
    accepted = await probe(await serve(completion(f"{nasty[:99]} and {LIST}", model=nasty, id=nasty)))
    wordy = await probe(await serve(completion(f"{nasty * 10} and {LIST}")))
    failed = await probe(await serve(b"\xff" + nasty.encode(), status=500))

    assert accepted.numbers == wordy.numbers == (17,) * 299 + (170,)
    for result in (accepted, wordy, failed):
        stored = msgspec.json.encode(result).decode()
        assert len(stored) < 5000 and KEY not in stored and "\\u0000" not in stored


async def test_redirects_are_not_followed_and_cookies_are_not_kept(serve):
    url = await serve(b"", status=307, headers={"Location": "/elsewhere", "Set-Cookie": "seen=1"})
    async with prober_for(url.with_host("localhost"), parallel=1) as prober:
        results = await prober.round([CHALLENGE] * 2)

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
    async with prober_for(bare_server.url) as prober:
        probing = asyncio.create_task(
            prober.round([CHALLENGE], on_progress=lambda _, progress: progress.count and progressed.set())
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
