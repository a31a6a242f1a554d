import asyncio
import base64
import socket
import threading

import pytest

from servedby.errors import UserError
from servedby.secret import Secret
from servedby.traffic.wire import pool
from servedby.traffic.wire.downstream import DownstreamReply
from tests.traffic.rig import upstream_at
from tests.traffic.sockets import LAST_CHUNK, OK, STREAM_HEAD, chunk, reply, request, soon, until

CREDENTIALS = "Basic " + base64.b64encode(b"user:p@ss").decode()


def through(proxy):
    return Secret(f"http://user:p%40ss@127.0.0.1:{proxy.port}")


async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)


async def test_an_upstream_with_a_private_ca_is_trusted_once_the_ca_is_configured(rig, private_ca):
    file, tls = private_ca
    await rig.start(tls=tls, ca_file=file)

    _, answer = await rig.exchange(request())

    assert answer.body == b"ok"


async def test_a_break_under_tls_is_a_break(rig, private_ca):
    file, tls = private_ca
    await rig.start(tls=tls, ca_file=file)
    app, upstream = await rig.open()
    upstream.send(STREAM_HEAD + chunk(b"part"))
    await app.reader.readuntil(b"part\r\n")

    upstream.reset()

    assert await app.read_to_end() == b""
    assert await rig.outcome() == "broken"


async def test_an_unknown_ca_is_refused_with_the_reason(rig, private_ca):
    await rig.start(tls=private_ca[1])

    answer = await rig.refusal(request())

    assert answer.status == 502
    assert b"certificate is not trusted" in answer.body


@pytest.mark.parametrize("content", [None, "not a certificate"])
async def test_an_unusable_ca_file_is_named_before_anything_is_served(rig, tmp_path, content):
    file = tmp_path / "ca.pem"
    if content:
        file.write_text(content)

    with pytest.raises(UserError, match=r"upstreams\.main\.ca_file: .*ca\.pem"):
        await rig.start(ca_file=file)


async def test_plain_http_is_addressed_to_the_outbound_proxy(rig):
    proxy, upstream = await rig.server(), await rig.server()
    await rig.serve({"main": upstream_at(upstream.url, proxy=through(proxy))})

    received, _ = await rig.exchange(
        request("//v1/a%2Fb", b"", b"Proxy-Authorization: the app's"), server=proxy
    )

    assert received.first_line == f"POST {upstream.url}//v1/a%2Fb HTTP/1.1"
    assert received.lines[1:] == [f"Proxy-Authorization: {CREDENTIALS}".encode()]
    assert upstream.peers == []


async def test_tls_is_tunnelled_and_neither_side_sees_the_others_secret(rig, private_ca):
    file, tls = private_ca
    proxy = await rig.server()
    await rig.start(tls=tls, ca_file=file, proxy=through(proxy))
    app = await rig.app(request("/v1/models", b"", b"Authorization: Bearer key"))

    tunnel = await proxy.accept()
    connect = await tunnel.read_head()
    assert connect.first_line == f"CONNECT 127.0.0.1:{rig.upstream.port} HTTP/1.1"
    assert (connect.header("Proxy-Authorization"), connect.header("Authorization")) == (CREDENTIALS, None)

    reader, writer = await asyncio.open_connection("127.0.0.1", rig.upstream.port)
    tunnel.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
    copies = [asyncio.create_task(copy(*ends)) for ends in ((tunnel.reader, writer), (reader, tunnel.writer))]

    upstream = await rig.upstream.accept()
    assert (await upstream.read_message()).lines[1:] == [b"Authorization: Bearer key"]
    upstream.send(OK)
    assert (await app.read_message()).body == b"ok"

    for task in copies:
        task.cancel()
    writer.close()


async def test_an_outbound_proxys_refusal_is_a_502_without_its_password(rig, private_ca):
    proxy = await rig.server()
    await rig.start(tls=private_ca[1], proxy=through(proxy))

    _, answer = await rig.exchange(request(), b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n", server=proxy)

    assert answer.status == 502
    assert b"outbound proxy answered 407" in answer.body
    assert b"p%40ss" not in answer.body


async def test_a_proxy_in_the_environment_is_ignored(rig, monkeypatch):
    proxy = await rig.server()
    monkeypatch.setenv("http_proxy", proxy.url)
    await rig.start()

    await rig.exchange(request())

    assert proxy.peers == []


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("framing", ["length", "chunks", "close"])
async def test_a_slow_reader_gets_the_whole_reply_of_an_upstream_that_has_already_closed(
    rig, private_ca, secure, framing
):
    file, tls = private_ca
    await rig.start(**({"tls": tls, "ca_file": file} if secure else {}))
    body = b"x" * 1000 * 8000
    answers = {
        "length": reply(body),
        "chunks": STREAM_HEAD + chunk(body[:1000]) * 8000 + LAST_CHUNK,
        "close": b"HTTP/1.1 200 OK\r\n\r\n" + body,
    }
    app, upstream = await rig.open(b"GET / HTTP/1.0\r\n\r\n")

    upstream.send(answers[framing])
    upstream.close()
    await app.read_head()
    received = 0
    while piece := await soon(app.reader.read(100_000)):
        received += len(piece)
        await asyncio.sleep(0.001)

    assert (received, await rig.outcome()) == (len(body), "ok")


@pytest.mark.parametrize(("ending", "outcome"), [(LAST_CHUNK, "ok"), (b"", "broken")], ids=["whole", "cut"])
async def test_a_burst_that_arrives_with_the_close_waits_for_a_stalled_app_to_its_last_byte(
    rig, private_ca, monkeypatch, ending, outcome
):
    app_reads = asyncio.Event()
    monkeypatch.setattr(DownstreamReply, "wait_for_reader", lambda _: app_reads.wait())
    file, tls = private_ca
    await rig.start(tls=tls, ca_file=file)
    app, upstream = await rig.open(request("/", method="GET"))
    upstream.send(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunk(b"x"))
    await app.read_head()

    # Few enough bytes for one read, and so many chunks that aiohttp's parser pauses among them.
    upstream.send(chunk(b"x") * 4999 + ending)
    upstream.close()
    await soon(upstream.writer.wait_closed())
    app_reads.set()

    received = b""
    while len(received) < 5000:
        received += await app.read_chunk()
    assert (received, await rig.outcome()) == (b"x" * 5000, outcome)


async def stream(app, upstream):
    await upstream.read_message()
    upstream.send(STREAM_HEAD + chunk(b"data: [DONE]\n\n") + LAST_CHUNK)
    assert (await app.read_message()).status == 200


async def test_no_request_goes_to_a_connection_that_the_upstream_closes_just_after_a_stream(rig):
    await rig.start()
    app = await rig.app(request())
    for _ in range(5):
        upstream = await rig.upstream.accept()
        await stream(app, upstream)
        app.send(request())
        asyncio.get_running_loop().call_later(0.01, upstream.close)


async def test_connections_are_reused_after_streams_once_one_has_stayed_open_and_until_one_has_not(
    rig, monkeypatch
):
    await rig.start()
    link = rig.link
    monkeypatch.setattr(pool, "SETTLE_SECONDS", 0.01)
    app = await rig.app(request())
    upstream = await rig.upstream.accept()
    await stream(app, upstream)
    await until(lambda: link.keeps_open_after_streams)

    monkeypatch.setattr(pool, "SETTLE_SECONDS", 60)
    for _ in range(3):
        app.send(request())
        await stream(app, upstream)

    upstream.close()
    await until(lambda: link.keeps_open_after_streams is False)


async def test_upstreams_whose_names_hang_do_not_delay_a_healthy_one(rig, monkeypatch):
    released, asked, look_up = threading.Event(), [], socket.getaddrinfo

    def hang_unless_healthy(host, *args, **options):
        if host.startswith("hangs"):
            asked.append(host)
            released.wait()
        return look_up("127.0.0.1", *args)

    monkeypatch.setattr(socket, "getaddrinfo", hang_unless_healthy)
    rig.upstream = await rig.server()
    names = [f"hangs-{number}" for number in range(40)]  # More than any default pool has threads.
    port = rig.upstream.port
    await rig.serve(
        {name: upstream_at(f"http://{name}.test:{port}", prefix=f"/{name}") for name in [*names, "ok"]}
    )
    try:
        for name in names:
            await rig.app(request(f"/{name}/v1/models"))
        await until(lambda: len(asked) == len(names))

        assert (await rig.exchange(request("/ok/v1/models")))[1].body == b"ok"
    finally:
        released.set()
