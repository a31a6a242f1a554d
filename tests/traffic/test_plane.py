import asyncio

import pytest
from aiohttp import web

from servedby.errors import UserError
from servedby.traffic.body import RequestBody
from tests.traffic import samples
from tests.traffic.rig import configuration, upstream_at
from tests.traffic.sockets import LAST_CHUNK, OK, PATIENCE, STREAM_HEAD, chunk, request, soon, until


async def streaming(rig, sends=None):
    app, upstream = await rig.open(sends)
    upstream.send(STREAM_HEAD)
    await app.read_head()
    return app, upstream


async def test_draining_fails_readiness_refuses_connections_and_lets_streams_and_uploads_finish(rig):
    await rig.start()
    reader, writing_upstream = await streaming(rig)
    uploader = await rig.app(request("/v1/files", b"", b"Content-Length: 4"))
    reading_upstream = await rig.upstream.accept()
    idle = await rig.app()
    assert rig.plane.ready

    draining = asyncio.create_task(rig.plane.drain(2 * PATIENCE))
    await until(lambda: not rig.plane.ready)
    with pytest.raises(ConnectionRefusedError):
        await rig.app()

    uploader.send(b"file")
    assert (await reading_upstream.read_message()).body == b"file"
    reading_upstream.send(OK)
    assert (await uploader.read_message()).header("Connection") == "close"

    writing_upstream.send(chunk(b"the rest") + LAST_CHUNK)
    assert [await reader.read_chunk() for _ in range(2)] == [b"the rest", b""]

    await soon(draining)
    assert await idle.is_hung_up()


@pytest.mark.parametrize("version", [b"1.1", b"1.0"])
async def test_at_the_deadline_a_stream_is_broken_off_on_both_sides(rig, version):
    await rig.start()
    app, upstream = await streaming(rig, request().replace(b"1.1", version))

    await soon(rig.plane.drain(0.05))

    with pytest.raises(ConnectionResetError):
        await app.read_to_end()
    assert await upstream.is_hung_up()


async def test_a_new_configuration_takes_new_requests_and_drops_no_stream_or_connection(rig):
    await rig.start()
    app, old = await streaming(rig)
    new = await rig.server()

    await rig.plane.reconfigure(configuration({"other": upstream_at(new.url)}))
    old.send(chunk(b"the rest") + LAST_CHUNK)
    assert [await app.read_chunk() for _ in range(2)] == [b"the rest", b""]

    app.send(request("/next"))
    assert (await (await new.accept()).read_message()).first_line == "POST /next HTTP/1.1"


async def test_a_configuration_that_cannot_be_used_changes_nothing(rig, tmp_path):
    await rig.start()
    broken = configuration({"other": upstream_at(rig.upstream.url, ca_file=tmp_path / "missing.pem")})

    with pytest.raises(UserError):
        await rig.plane.reconfigure(broken)

    await rig.exchange(samples.ask(), samples.whole_reply(samples.document()))
    assert await rig.outcomes() == {("chat", "audited-model", "ok"): 1}


async def test_a_handler_in_front_can_take_one_model_and_leave_the_rest_untouched(rig):
    def wrap(forward):
        async def handle(request):
            if await RequestBody.peek_model(request) == "mine":
                return web.Response(body=await RequestBody.of(request).read())
            return await forward(request)

        return handle

    rig.upstream = await rig.server()
    await rig.serve({"main": upstream_at(rig.upstream.url)}, wrap=wrap)

    taken = await rig.refusal(samples.ask("chat", "mine"))
    forwarded, _ = await rig.exchange(samples.ask("chat", "theirs"))

    assert samples.ask("chat", "mine").endswith(b"\r\n\r\n" + taken.body)
    assert samples.ask("chat", "theirs").endswith(b"\r\n\r\n" + forwarded.body)


async def test_a_bug_in_a_handler_is_a_502_that_does_not_quote_the_exception(rig, logged_faults):
    async def fail(request):
        raise KeyError("sk-marked-key")

    await rig.serve({"main": upstream_at((await rig.server()).url)}, wrap=lambda forward: fail)

    answer = await rig.refusal(request())

    assert answer.status == 502
    assert "sk-marked" not in answer.body.decode() + str(logged_faults)
    assert logged_faults.pop()[1] == "KeyError"
