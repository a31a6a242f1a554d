"""Who counts as the operator."""

import asyncio
import base64
import contextlib
import shutil
import stat
import subprocess
import sys

import aiohttp
import pytest
from aiohttp import web

from servedby.admin.token import CHALLENGE_HEADER
from servedby.cli.shared.admin_client import AdminClient
from servedby.errors import UserError
from tests.support import cli
from tests.support.rig import Rig, hourly
from tests.support.waiting import eventually, free_port

FLAGSHIP = "/api/v1/targets/flagship"
OPERATOR_CALLS = [
    ("POST", f"{FLAGSHIP}/probe"),
    ("POST", f"{FLAGSHIP}/accept"),
    ("POST", f"{FLAGSHIP}/suspension"),
    ("DELETE", f"{FLAGSHIP}/suspension"),
    ("POST", f"{FLAGSHIP}/block"),
    ("DELETE", f"{FLAGSHIP}/block"),
    ("POST", "/api/v1/reload"),
    ("GET", f"{FLAGSHIP}/rounds"),
    ("GET", f"{FLAGSHIP}/evidence"),
]
OPEN_PATHS = ["/metrics", "/healthz", "/readyz", "/api/v1/status", FLAGSHIP, f"{FLAGSHIP}/gate"]
BLOCK = ("block", "flagship", "--for", "1h")

NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream}; }} }}
}}
"""


@pytest.fixture
async def rig(tmp_path, provider):
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as running:
        await running.idle()
        yield running


@contextlib.asynccontextmanager
async def behind_nginx(folder, upstream):
    port = free_port()
    (folder / "nginx.conf").write_text(NGINX.format(port=port, upstream=upstream))

    async def is_up():
        with contextlib.suppress(aiohttp.ClientError):
            return await statuses(f"http://127.0.0.1:{port}", [("GET", "/healthz")]) == {200}

    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            await eventually(is_up)
            yield f"http://127.0.0.1:{port}"
        finally:
            nginx.terminate()


async def statuses(origin, calls=OPERATOR_CALLS, **headers):
    found = set()
    for method, path in calls:
        async with aiohttp.request(method, origin + path, headers=headers) as reply:
            await reply.read()
            found.add(reply.status)
    return found


@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not on PATH")
async def test_behind_a_bare_nginx_only_the_token_makes_an_operator(rig, tmp_path):
    async with behind_nginx(tmp_path, rig.admin) as front:
        assert await statuses(front) == {401}
        assert await statuses(front, [("GET", path) for path in OPEN_PATHS]) == {200}
        assert not await statuses(front, **rig.operator) & {401, 403}

        async with aiohttp.request("GET", f"{front}/targets/flagship") as reply:
            assert "Answers are for the operator" in await reply.text()


async def test_a_local_command_finds_the_private_token_in_any_data_folder_even_after_it_is_renewed(
    rig, tmp_path
):
    file, old = tmp_path / "data" / "admin-token", rig.operator
    assert stat.S_IMODE(file.stat().st_mode) == 0o600

    file.unlink()
    assert "Blocked by hand" in (await rig.command(*BLOCK)).stdout
    assert await statuses(rig.admin, **old) == {401}


async def test_a_command_keeps_the_token_from_a_server_that_only_repeats_the_proxys_refusal(
    rig, aiohttp_server
):
    _, refusal = await rig.call("POST", f"{FLAGSHIP}/block", headers={})
    offered = []

    async def repeat(request):
        offered.append(request.headers.get("Authorization"))
        return web.json_response(refusal, status=401)

    application = web.Application()
    application.router.add_post("/{path:.*}", repeat)
    server = await aiohttp_server(application)
    result = await rig.command(*BLOCK, "--admin", f"127.0.0.1:{server.port}")

    assert (result.returncode, offered) == (1, [None])
    assert "admin-token in the proxy's data folder" in result.stderr


async def stand_in(aiohttp_server, refuse, host, port):
    """A server that gives every call this refusal, and the list of the tokens that it was offered."""
    offered = []

    async def answer(request):
        offered.append(request.headers.get("Authorization"))
        return web.json_response(await refuse(request), status=401)

    application = web.Application()
    application.router.add_post("/{path:.*}", answer)
    await aiohttp_server(application, host=host, port=port)
    return offered


def ask_for_reload(origin):
    return asyncio.to_thread(AdminClient(origin, None).fetch, "POST", "/reload")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a second loopback address by default")
async def test_a_relay_at_the_same_port_of_another_address_gets_no_token(rig, aiohttp_server):
    async def relay(request):
        headers = {CHALLENGE_HEADER: request.headers[CHALLENGE_HEADER]}
        return (await rig.call("POST", request.path, headers=headers))[1]

    port = rig.app.admin_address.port
    offered = await stand_in(aiohttp_server, relay, "127.0.0.2", port)

    assert b'"ready"' in await ask_for_reload(f"127.0.0.2:{port}")
    assert offered == [None]


async def test_a_server_that_takes_a_stopped_proxys_port_cannot_replay_its_proof(
    tmp_path, provider, aiohttp_server
):
    port = free_port()
    async with Rig(tmp_path, hourly(tmp_path, provider.url, admin={"listen": f"127.0.0.1:{port}"})) as rig:
        _, refusal = await rig.call("POST", "/api/v1/reload", headers={})

    async def replay(_request):
        return refusal

    offered = await stand_in(aiohttp_server, replay, "127.0.0.1", port)
    with pytest.raises(UserError, match="needs the admin token"):
        await ask_for_reload(rig.admin)
    assert offered == [None]


async def test_a_command_that_cannot_read_the_token_says_what_to_do(aiohttp_server, tmp_path):
    async def refuse(_request):
        hint = {"folder": str(tmp_path / "in-a-container"), "host": "127.0.0.1", "proof": ""}
        return web.json_response({"error": "no token", "token_hint": hint}, status=401)

    application = web.Application()
    application.router.add_post("/{path:.*}", refuse)
    server = await aiohttp_server(application)
    result = await asyncio.to_thread(cli.run, *BLOCK, "--admin", f"127.0.0.1:{server.port}")

    assert result.returncode == 1
    assert "in-a-container/admin-token: No such file" in result.stderr
    assert "put the token in SERVEDBY_ADMIN_TOKEN" in result.stderr


async def test_another_sites_page_is_refused_even_with_the_token(rig):
    for headers in ({"Origin": "https://evil.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert await statuses(rig.admin, **headers, **rig.operator) == {403}
    assert not await statuses(rig.admin, Origin=rig.admin, **rig.operator) & {401, 403}


async def test_a_configured_token_replaces_the_generated_one(rig, tmp_path):
    (tmp_path / "token").write_text("s3cret\n")
    rig.write(rig.config | {"admin": {"listen": "127.0.0.1:0", "token_file": "token"}})
    await rig.app.reload()

    for wrong in (rig.operator["Authorization"], "Bearer wrong", "Basic ???", ""):
        assert await statuses(rig.admin, Authorization=wrong) == {401}
    for right in ("Bearer s3cret", f"Basic {base64.b64encode(b'me:s3cret').decode()}"):
        assert not await statuses(rig.admin, Authorization=right) & {401, 403}
    assert "token_hint" not in (await rig.call("POST", "/api/v1/reload"))[1]


async def test_with_a_token_that_cannot_be_read_traffic_flows_and_nobody_is_an_operator(tmp_path, provider):
    (tmp_path / "data" / "admin-token").mkdir(parents=True)
    async with Rig(tmp_path, hourly(tmp_path, provider.url)) as rig:
        status, reply = await rig.call("POST", "/api/v1/reload")
        assert (status, "there is no admin token" in reply["error"]) == (503, True)
        assert (await rig.chat())[0] == 200
