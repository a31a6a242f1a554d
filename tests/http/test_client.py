import ast
import asyncio
import socket
import threading
from pathlib import Path

import aiohttp.web
import pytest
from aiohttp.client_proto import ResponseHandler

import servedby
from servedby.alerts.heartbeat import beat
from servedby.http.client import BROKEN, ReplyBody, describe, open_session
from servedby.secret import Secret
from tests.traffic.sockets import LAST_CHUNK, OK, STREAM_HEAD, Server, chunk, soon

SOURCE = Path(servedby.__file__).parent
DOCUMENTED_MODULES = {"aiohttp", "aiohttp.abc", "aiohttp.web"}


@pytest.fixture
async def server():
    started = await Server().start()
    yield started
    started.stop()


def nodes_outside(*places):
    for file in SOURCE.rglob("*.py"):
        name = file.relative_to(SOURCE).as_posix()
        if not name.startswith(places):
            yield from ((name, node) for node in ast.walk(ast.parse(file.read_text())))


def imported(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if isinstance(node, ast.ImportFrom) else []


def test_only_the_wire_and_the_client_go_below_the_documented_interface_of_aiohttp():
    def is_private(node):
        if isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) in ("self", "cls")
            return node.attr in ("RequestHandler", "protocol") or (node.attr in private and not is_own)
        return any(name.startswith("aiohttp") and name not in DOCUMENTED_MODULES for name in imported(node))

    classes = (aiohttp.ClientSession, aiohttp.ClientResponse, aiohttp.StreamReader, aiohttp.web.Request)
    private = {name for each in classes for name in dir(each) if name[0] == "_" != name[1]}
    private |= {name for each in classes for name in getattr(each, "ATTRS", ())}

    nodes = nodes_outside("traffic/wire/", "http/client.py", "http/internals.py", "simulator/")
    assert [f"{name}:{node.lineno}" for name, node in nodes if is_private(node)] == []


async def test_the_private_names_of_aiohttp_are_used_in_one_module():
    loop = asyncio.get_running_loop()
    client = ResponseHandler(loop)
    async with aiohttp.ClientSession() as session:
        server = aiohttp.web.Server(None)()
        objects = (client, server, session, session.connector, aiohttp.StreamReader(client, 1, loop=loop))
        private = {name for each in objects for name in dir(each) if name[0] == "_" != name[1]}

    def names(node):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("aiohttp"):
            return {alias.name for alias in node.names if alias.name.startswith("_")}
        return {getattr(node, "attr", None), getattr(node, "name", None)} & private

    private -= {"_connector", "_request", "_size"}  # We have our own of these names.
    places = ("traffic/wire/", "http/")
    used = {(file, name) for file, node in nodes_outside() if file.startswith(places) for name in names(node)}
    assert {each for each in used if each[0] != "http/internals.py"} == set()
    assert ("http/internals.py", "_payload") in used


def test_the_admin_port_does_not_use_the_wire():
    uses = [name for name, node in nodes_outside("traffic/") if "traffic.wire" in "".join(imported(node))]
    assert [name for name in uses if name.startswith("admin/")] == []


def test_there_is_no_second_client():
    def is_client(node):
        if isinstance(node, ast.Call):
            return ast.unparse(node.func).endswith(("ClientSession", "TCPConnector"))
        return bool({"urllib.request", "http.client", "requests", "httpx"} & set(imported(node)))

    # Notices go through apprise's client. Commands call the proxy with urllib, which is quick to import.
    others = nodes_outside("http/client.py", "alerts/notify.py", "cli/shared/calling.py", "simulator/")
    assert [name for name, node in others if is_client(node)] == []


async def test_a_connection_carries_one_request_and_does_not_say_so(server):
    async with await open_session() as session:
        for _ in range(2):
            asking = asyncio.ensure_future(session.post(server.url))
            upstream = await server.accept()
            assert (await upstream.read_head()).header("Connection") is None
            upstream.send(STREAM_HEAD + chunk(b"x") + LAST_CHUNK)
            assert await ReplyBody(await soon(asking)).read_up_to(10) == b"x"


@pytest.mark.parametrize("ending", ["close", "reset"])
async def test_a_request_that_loses_its_connection_is_not_sent_again_and_the_cause_is_plain(server, ending):
    async with await open_session() as session:
        asking = asyncio.ensure_future(session.get(f"{server.url}/?key=secret"))
        upstream = await server.accept()
        await upstream.read_head()
        getattr(upstream, ending)()

        with pytest.raises(BROKEN) as failure:
            await soon(asking)
    assert (describe(failure.value), len(server.peers)) == ("the server closed the connection", 1)


async def test_the_heartbeat_takes_the_proxy_in_the_environment(server, monkeypatch):
    watcher = await Server().start()
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")

    beating = asyncio.ensure_future(beat(Secret(f"{watcher.url}/ping")))
    proxy = await server.accept()
    assert (await proxy.read_head()).first_line == f"GET {watcher.url}/ping HTTP/1.1"
    proxy.send(OK)
    assert await beating is None
    watcher.stop()


async def test_hanging_lookups_take_one_thread_a_name_and_delay_nothing_else(server, monkeypatch):
    released, asked, look_up = threading.Event(), [], socket.getaddrinfo

    def hang_unless_healthy(host, *args, **options):
        if host == "healthy.test":
            return look_up("127.0.0.1", *args)
        asked.append(host)
        released.wait()
        raise socket.gaierror(socket.EAI_AGAIN, "no answer")

    async def fetch(host):
        async with await open_session() as session, session.get(f"http://{host}:{server.port}") as reply:
            return reply.status

    monkeypatch.setattr(socket, "getaddrinfo", hang_unless_healthy)
    names = [f"hangs-{number}.test" for number in range(40)]  # More than any default pool has threads.
    hanging = asyncio.gather(*map(fetch, names * 2), return_exceptions=True)
    try:
        healthy = asyncio.ensure_future(fetch("healthy.test"))
        upstream = await server.accept()
        await upstream.read_head()
        upstream.send(OK)
        assert (await soon(healthy), await soon(asyncio.to_thread(int))) == (200, 0)
    finally:
        released.set()

    assert set(map(describe, await hanging)) == {"the host name does not resolve"}
    assert sorted(asked) == sorted(names)


async def test_a_burst_that_arrives_with_the_close_waits_whole_for_a_slow_reader(private_ca):
    file, tls = private_ca
    server = await Server().start(tls)

    async with await open_session(ca_file=file) as session:
        # The small buffer makes aiohttp's parser pause within one read, as a long backlog would.
        asking = asyncio.ensure_future(session.get(server.url, read_bufsize=100))
        upstream = await server.accept()
        await upstream.read_head()
        upstream.send(STREAM_HEAD)
        body = ReplyBody(await soon(asking))

        upstream.send(chunk(b"x" * 100) * 50 + LAST_CHUNK)
        upstream.close()
        await soon(upstream.writer.wait_closed())
        server.stop()

        assert await body.read_up_to(10_000) == b"x" * 5000
