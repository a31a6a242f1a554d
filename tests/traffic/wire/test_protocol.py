"""The quick way through for a stream's events gives the same bytes as the parser, however they are cut."""

import asyncio
import itertools
from unittest.mock import Mock

from hypothesis import example, given
from hypothesis import strategies as st

from servedby.traffic.wire.protocol import UpstreamProtocol
from tests.traffic.sockets import LAST_CHUNK, STREAM_HEAD, chunk

# Contents that look like framing themselves.
CONTENTS = st.lists(
    st.sampled_from([b"1", b"\r\n", b"data: x\n\n", chunk(b"1"), chunk(b"inner"), LAST_CHUNK]),
    min_size=1,
    max_size=3,
).map(b"".join)


async def relayed(packets):
    protocol = UpstreamProtocol(asyncio.get_running_loop())
    protocol.connection_made(Mock(get_extra_info=lambda name: None))
    protocol.set_response_params()
    protocol.data_received(STREAM_HEAD)
    _, body = await protocol.read()

    def write_chunk(packet):
        while packet:
            size, _, rest = packet.partition(b"\r\n")
            sent.append(rest[: int(size, 16)])
            assert sent[-1] and packet.startswith(chunk(sent[-1]))
            packet = packet.removeprefix(chunk(sent[-1]))

    sent, noted = [], []
    receiver = Mock(
        send=sent.append, chunk_writer=lambda: write_chunk, note=lambda piece: [noted.append(piece)]
    )
    passing = asyncio.create_task(protocol.pass_on_body(receiver))
    await asyncio.sleep(0)
    for packet in packets:
        protocol.data_received(packet)
    assert body.is_eof()
    await passing
    assert b"".join(noted) == b"".join(sent)
    return b"".join(sent) + body.read_nowait(), body.total_bytes


@given(contents=st.lists(CONTENTS, max_size=8), cuts=st.sets(st.integers(0, 150)), is_aligned=st.booleans())
@example(contents=[b"1", chunk(b"inner") * 2], cuts={10, 20, 30}, is_aligned=True)
@example(contents=[b"1", b"1", b"22"], cuts={3, 9, 15}, is_aligned=False)
def test_a_stream_arrives_as_it_was_sent(contents, cuts, is_aligned):
    stream = b""
    for content in contents:
        stream += chunk(content)
        cuts = cuts | {len(stream)} if is_aligned else cuts
    stream += LAST_CHUNK
    edges = sorted({0, len(stream)} | {cut for cut in cuts if cut < len(stream)})

    received, _ = asyncio.run(relayed(stream[start:end] for start, end in itertools.pairwise(edges)))

    assert received == b"".join(contents)


def test_the_parser_reads_only_the_first_of_the_packets_that_are_whole_chunks():
    event = b"data: x\n\n"
    assert asyncio.run(relayed([chunk(event), chunk(event) * 3] * 500 + [LAST_CHUNK])) == (
        event * 2000,
        len(event),
    )
