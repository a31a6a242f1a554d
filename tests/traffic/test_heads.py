import pytest

from tests.traffic.sockets import OK, reply, request


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PURGE"])
async def test_a_request_gains_nothing_but_the_upstreams_host(rig, method):
    await rig.start()

    forwarded, _ = await rig.exchange(request("/v1/files", method=method))

    assert (
        forwarded.head
        == f"{method} /v1/files HTTP/1.1\r\nHost: 127.0.0.1:{rig.upstream.port}\r\n\r\n".encode()
    )


async def test_headers_keep_their_order_case_repeats_size_and_bytes_in_both_directions(rig):
    await rig.start()
    lines = [
        b"x-repeated: one",
        b"AUTHORIZATION: Bearer " + b"k" * 16_384,
        b"X-Repeated: two",
        b"X-Latin-1: caf\xe9",
        "X-Utf-8: 模型".encode(),
        b"X-Empty: ",
        b'Cookie: a="b c"; d',
    ]

    forwarded, answer = await rig.exchange(
        request("/", b"{}", *lines), reply(b"{}", *lines, status="299 Très bien")
    )

    assert forwarded.lines[1:] == [*lines, b"Content-Length: 2"]
    assert answer.lines == [*lines, b"Content-Length: 2"]
    assert answer.first_line == "HTTP/1.1 299 Très bien"


async def test_hop_by_hop_headers_go_in_both_directions(rig):
    await rig.start()
    lines = [
        b"Connection: keep-alive, X-Private",
        b"x-private: 1",
        b"Keep-Alive: timeout=5",
        b"Proxy-Authorization: Basic eDp5",
        b"Proxy-Authenticate: Basic",
        b"Proxy-Connection: keep-alive",
        b"TE: trailers",
        b"Trailer: X-Sum",
        b"Upgrade: h2c",
        b"X-Kept: 1",
    ]

    forwarded, answer = await rig.exchange(request("/", b"{}", *lines), reply(b"{}", *lines))

    assert forwarded.lines[1:] == answer.lines == [b"X-Kept: 1", b"Content-Length: 2"]


async def test_an_offer_of_http2_as_java_makes_it_is_dropped_and_the_body_arrives(rig):
    await rig.start()
    offer = [b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAEAAEAA"]

    forwarded, _ = await rig.exchange(request("/", b"{}", *offer))

    assert (forwarded.lines[1:], forwarded.body) == ([b"Content-Length: 2"], b"{}")


async def test_connection_cannot_strip_a_bodys_length_and_so_turn_the_body_into_a_request(rig):
    await rig.start()
    inner = request("/second")

    forwarded, _ = await rig.exchange(request("/first", inner, b"Connection: Content-Length"))

    assert forwarded.body == inner


async def test_redirects_and_cookies_are_passed_on_and_neither_followed_nor_kept(rig):
    await rig.start()
    elsewhere = await rig.server()
    lines = [f"Location: {elsewhere.url}/a%2Fb".encode(), b"Set-Cookie: a=1", b"Set-Cookie: b=2; Path=/"]

    _, answer = await rig.exchange(request(), reply(b"", *lines, status="307 Temporary Redirect"))
    later, _ = await rig.exchange(request())

    assert (answer.status, answer.lines[:3]) == (307, lines)
    assert later.header("Cookie") is None
    assert elsewhere.peers == []


@pytest.mark.parametrize(
    ("method", "head"),
    [
        ("HEAD", b"HTTP/1.1 200 OK\r\nContent-Length: 1234\r\n\r\n"),
        ("GET", b"HTTP/1.1 204 No Content\r\n\r\n"),
        ("GET", b"HTTP/1.1 304 Not Modified\r\nContent-Length: 1234\r\n\r\n"),
    ],
)
async def test_a_reply_with_no_body_passes_as_it_is_and_leaves_both_connections_usable(rig, method, head):
    await rig.start()
    app, upstream = await rig.open(request(method=method))

    upstream.send(head)
    assert (await app.read_head()).head == head

    app.send(request())
    await upstream.read_message()
    upstream.send(OK)
    assert await app.read(len(OK)) == OK
