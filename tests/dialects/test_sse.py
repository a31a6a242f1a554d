import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai._streaming import SSEDecoder

from servedby.dialects.sse import EventTooLarge, SseParser, encode_event

LINES = ["data: one", "data:two", "data:  é, 三", ": keep-alive", "event: delta", "id: 7", "", ""]
streams = st.lists(st.tuples(st.sampled_from(LINES), st.sampled_from(["\n", "\r\n", "\r"]))).map(
    lambda lines: "".join(line + end for line, end in lines).encode() + b"\n\n"
)


def read(*chunks):
    parser = SseParser()
    return [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish()


@given(streams, st.booleans())
def test_a_stream_cut_at_any_byte_reads_the_same(stream, marked):
    whole = read(stream)
    stream = b"\xef\xbb\xbf" * marked + stream

    assert all(read(stream[:cut], b"", stream[cut:]) == whole for cut in range(len(stream)))
    assert read(*(bytes([byte]) for byte in stream)) == whole


@given(streams)
def test_events_are_those_that_the_openai_sdk_reads(stream):
    assert read(stream) == [e.data.encode() for e in SSEDecoder().iter_bytes(iter([stream])) if e.data]


def test_a_last_event_needs_no_blank_line():
    assert read(encode_event(b"1", "first"), b"data: 2") == [b"1", b"2"]


@pytest.mark.parametrize("piece", [b"x" * 100, b"data: x\n" * 100, b"data:\n" * 100])
def test_an_event_that_never_ends_is_refused(piece):
    parser = SseParser(limit=1000)
    with pytest.raises(EventTooLarge):
        for _ in range(20):
            parser.feed(piece)


def test_the_limit_is_on_one_event_and_not_on_the_stream():
    assert len(SseParser(limit=100).feed(b"data: x\n\n: comment\n" * 1000)) == 1000
