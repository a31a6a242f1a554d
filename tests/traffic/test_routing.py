import json

import pytest

from tests.traffic.rig import PROBE_KEY, upstream_at
from tests.traffic.sockets import request


@pytest.mark.parametrize(
    ("base", "asked", "forwarded"),
    [
        ("", "/v1/a%2Fb/%7e%20x;p=1?q=a+b%26c&q=%zz&&e=", "/v1/a%2Fb/%7e%20x;p=1?q=a+b%26c&q=%zz&&e="),
        ("", "/v1//a/./../b/?", "/v1//a/./../b/?"),
        ("", "/metrics", "/metrics"),
        ("/", "/v1/models", "/v1/models"),
        ("/api/v3", "/v1/models/a%2Fb", "/api/v3/models/a%2Fb"),
        ("/api/v3/", "/v1", "/api/v3"),
        ("/api/v3", "/models", "/api/v3/models"),
        ("/api/v3", "/v1beta/models", "/api/v3/v1beta/models"),
        ("/api/v1beta", "/v1beta/models", "/api/v1beta/models"),
        ("/api/v3", "/v1/a/../b", "/api/v3/a/../b"),
        ("/openai?api-version=1", "/v1/responses", "/openai/responses?api-version=1"),
        ("/openai?api-version=1", "/v1/responses?x=%2F", "/openai/responses?x=%2F&api-version=1"),
        ("/openai?api-version=1", "/v1/responses?api-version=2", "/openai/responses?api-version=2"),
    ],
)
async def test_the_upstreams_path_stands_in_for_v1_and_every_escape_is_kept(rig, base, asked, forwarded):
    await rig.start(base)

    received, _ = await rig.exchange(request(asked))

    assert received.first_line == f"POST {forwarded} HTTP/1.1"


async def test_the_longest_whole_prefix_wins_and_the_upstream_without_one_takes_the_rest(rig):
    default, short, long = [await rig.server() for _ in range(3)]
    await rig.serve(
        {
            "default": upstream_at(default.url),
            "short": upstream_at(short.url + "/v2", prefix="/a"),
            "long": upstream_at(long.url, prefix="/a/b"),
        }
    )

    for asked, server, forwarded in [
        ("/a/v1/messages", short, "/v2/messages"),
        ("/a/b/v1/messages", long, "/v1/messages"),
        ("/a/b?x", long, "/?x"),
        ("/ab/v1", default, "/ab/v1"),
    ]:
        received, _ = await rig.exchange(request(asked), server=server)
        assert received.first_line == f"POST {forwarded} HTTP/1.1"


async def test_with_no_default_upstream_a_stray_path_is_told_the_prefixes(rig):
    server = await rig.server()
    await rig.serve({"only": upstream_at(server.url, prefix="/only")})

    answer = await rig.refusal(request("/v1/models"))

    assert answer.status == 404
    assert "/only" in json.loads(answer.body)["error"]["message"]
    assert await rig.outcomes() == {("other", "", "rejected"): 1}


@pytest.mark.parametrize(
    "target", ["//{host}/v1", "/@{host}/", "/v1/../../{host}", "/\\{host}", "/http://{host}"]
)
async def test_a_path_or_header_that_names_another_host_still_goes_to_the_upstream(rig, target):
    await rig.start()
    other = await rig.server()
    target = target.format(host=f"127.0.0.1:{other.port}")
    sent = request(target).replace(b"Host: proxy", b"Host: 127.0.0.1:%d" % other.port)

    received, _ = await rig.exchange(sent)

    assert received.first_line == f"POST {target} HTTP/1.1"
    assert received.lines == [b"Host: 127.0.0.1:%d" % rig.upstream.port]
    assert other.peers == []


@pytest.mark.parametrize(
    ("method", "target"), [("GET", "http://{host}/v1"), ("CONNECT", "{host}"), ("OPTIONS", "*")]
)
async def test_it_is_not_a_forward_proxy(rig, method, target):
    await rig.start()
    other = await rig.server()

    answer = await rig.refusal(request(target.format(host=f"127.0.0.1:{other.port}"), method=method))

    assert answer.status == 400
    assert other.peers == rig.upstream.peers == []


@pytest.mark.parametrize("target", ["/v1/../admin", "/v1/a/%2e%2E/..%2Fadmin", "/..", "/v1//..\\admin"])
async def test_a_path_cannot_climb_out_of_the_upstreams_own(rig, target):
    await rig.start("/tenant/v1")

    assert (await rig.refusal(request(target))).status == 400
    assert rig.upstream.peers == []


async def test_a_request_with_no_key_is_not_given_the_probes(rig, monkeypatch):
    monkeypatch.setenv("PROBE_KEY", PROBE_KEY)
    await rig.start(api_key_env="PROBE_KEY")

    received, _ = await rig.exchange(request())

    assert PROBE_KEY.encode() not in received.head
