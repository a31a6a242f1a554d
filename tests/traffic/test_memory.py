import gzip

import pytest

from servedby.traffic.body import RequestBody
from servedby.traffic.memory import Memory
from tests.traffic.rig import upstream_at
from tests.traffic.sockets import request


def test_copies_share_a_part_of_the_cap_and_the_guard_may_fill_the_rest():
    memory = Memory(300)
    first, second, guard = memory.hold(), memory.hold(), memory.hold(for_guard=True)

    assert [first.resize(60), second.resize(41), second.resize(40)] == [True, False, True]
    assert [guard.resize(201), guard.resize(200), first.resize(10)] == [False, True, True]
    assert memory.used == 250


def test_a_hold_that_is_released_or_dropped_gives_its_bytes_back():
    memory = Memory(300)
    released, dropped = memory.hold(), memory.hold()
    released.resize(10)
    dropped.resize(20)

    released.release()
    del dropped

    assert memory.used == 0


@pytest.mark.parametrize(("room", "is_kept"), [(10**6, True), (10, False)])
async def test_a_copy_of_a_request_is_as_it_was_sent_if_there_is_room_and_ends_with_it(rig, room, is_kept):
    copies, sent = [], gzip.compress(b'{"input": "%b"}' % (b"x" * 1000))

    def wrap(forward):
        def handle(request):
            body = RequestBody.of(request)
            body.keep_copy()
            rig.is_probe_key = lambda *_: copies.append(body.sent_copy())  # Called as the request ends.
            return forward(request)

        return handle

    server = await rig.server()
    await rig.serve({"main": upstream_at(server.url)}, wrap=wrap)
    rig.plane.memory.most_bytes = room
    lines = (b"Content-Encoding: gzip", b"Authorization: Bearer key")
    await rig.exchange(request("/", sent, *lines), server=server)

    assert (copies, rig.plane.memory.used) == ([sent if is_kept else None], 0)
