import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from multidict import CIMultiDict

from servedby.dialects.base import Api
from servedby.dialects.chat import Chat
from servedby.dialects.table import DIALECTS, route_of
from servedby.dialects.usage import Usage
from servedby.files import KIB, MIB
from servedby.traffic import observer as observer_module
from servedby.traffic.inflate import inflater
from servedby.traffic.memory import Memory
from servedby.traffic.observer import observer_for
from servedby.traffic.outcomes import RequestOutcome
from tests.traffic import samples
from tests.traffic.rig import MODEL
from tests.traffic.samples import COMPRESSORS, PATHS, ending, events, failure, opening, token
from tests.traffic.sockets import STREAM_HEAD, chunk, reply, request


def observe(api, pieces, encoding="identity"):
    headers = CIMultiDict({"Content-Type": "text/event-stream; charset=utf-8", "Content-Encoding": encoding})
    observer = observer_for(*route_of(PATHS.get(api, f"/v1/{api}")), 200, headers, Memory())
    for piece in pieces:
        observer.feed(piece)
    observer.close()
    return observer


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("encoding", COMPRESSORS)
async def test_tokens_and_times_are_counted_in_every_dialect_streamed_or_compressed(rig, api, encoding):
    await rig.start()

    await rig.exchange(samples.ask(api), samples.whole_reply(samples.document(api), encoding))
    forwarded, _ = await rig.exchange(
        samples.ask(api), samples.streamed_reply(samples.events(api, 500), encoding)
    )

    assert samples.ask(api).endswith(b"\r\n\r\n" + forwarded.body)
    assert await rig.outcomes() == {(api, MODEL, "ok"): 2}
    totals = rig.ledger.take_totals()["main", MODEL]
    assert (totals.requests, totals.input_tokens, totals.output_tokens) == (2, 22, 14)

    tally = rig.ledger.tallies()["main", MODEL]
    assert (sum(tally.duration.counts), sum(tally.first_token.counts)) == (2, 1)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/v1/messages/count_tokens", None),
        ("/v1/responses/input_tokens", None),
        (f"/v1beta/models/{MODEL}:countTokens", None),
        ("/v1/responses/compact", (1, 1, 3, 1)),
    ],
)
async def test_a_token_count_is_no_call_to_the_model_and_an_unread_call_lacks_usage(rig, path, expected):
    await rig.start()
    ask = request(path, f'{{"model": "{MODEL}"}}'.encode())
    for status in ("200 OK", *["503 Service Unavailable"] * 3):
        await rig.exchange(ask, reply(b"{}", status=status))
    await rig.outcomes()

    totals = rig.ledger.take_totals().get(("main", MODEL))
    assert (totals and (totals.requests, totals.succeeded, totals.failed, totals.unreported)) == expected


@settings(max_examples=60)
@given(
    api=st.sampled_from(list(PATHS)),
    encoding=st.sampled_from(list(COMPRESSORS)),
    tokens=st.integers(1, 300),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    step=st.sampled_from([1, 7, 100, 5000, 10**6]),
)
def test_a_stream_reads_the_same_however_it_is_cut(api, encoding, tokens, newline, step):
    body = COMPRESSORS[encoding](samples.events(api, tokens).replace(b"\n", newline))

    observer = observe(api, (body[start : start + step] for start in range(0, len(body), step)), encoding)

    assert (observer.reply.usage, observer.reply.model, observer.judge(RequestOutcome.OK)) == (
        Usage(11, 7),
        "v1",
        RequestOutcome.OK,
    )


@pytest.mark.parametrize("api", PATHS)
def test_the_opening_event_and_keep_alives_are_not_the_first_token(api):
    assert observe(api, [opening(api), b": ping\n\n"]).first_token_at is None
    assert observe(api, [opening(api), token(api)]).first_token_at is not None


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("before", [0, 1, 2, 3, 4, 5, 6, 7, 8, 500])
def test_an_error_anywhere_in_a_stream_is_not_a_success(api, before):
    stream = opening(api) + token(api) * before + failure(api) + token(api) * 500 + ending(api)

    assert observe(api, [stream]).judge(RequestOutcome.OK) is RequestOutcome.REPLY_ERROR


@pytest.mark.parametrize("api", PATHS)
def test_a_model_that_writes_about_errors_has_not_failed(api):
    words = token(api, "error") * 200 + token(api, '{"error": {"message": "x"}}') * 200

    assert observe(api, [opening(api) + words + ending(api)]).judge(RequestOutcome.OK) is RequestOutcome.OK


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (samples.streamed_reply(opening("chat") + token("chat")), "incomplete"),
        (samples.streamed_reply(opening("chat") + token("chat") + failure("chat")), "reply_error"),
        (samples.whole_reply(b'{"error": {"message": "no credit"}}'), "reply_error"),
        (reply(b"{}", status="400 Bad Request"), "client_error"),
        (reply(b"{}", status="429 Too Many Requests"), "rate_limited"),
        (reply(b"{}", status="529 Overloaded"), "server_error"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_each_kind_of_failure_has_its_outcome_and_no_latency(rig, answer, outcome):
    await rig.start()

    await rig.exchange(samples.ask(), answer)

    assert await rig.outcomes() == {("chat", MODEL, outcome): 1}
    assert not any(rig.ledger.tallies()["main", MODEL].duration.counts)


async def test_an_app_that_hangs_up_on_the_last_event_was_served(rig):
    await rig.start()
    app, upstream = await rig.open(samples.ask())
    upstream.send(STREAM_HEAD + chunk(samples.events("chat")))
    await app.reader.readuntil(b"[DONE]")

    app.close()

    assert await rig.outcome() == "ok"


async def test_embeddings_count_their_tokens(rig):
    await rig.start()
    answer = samples.whole_reply(b'{"data": [{"embedding": [0.1]}], "usage": {"prompt_tokens": 5}}')

    await rig.exchange(request("/v1/embeddings", b'{"model": "small"}'), answer)

    assert await rig.outcomes() == {("embeddings", "small", "ok"): 1}
    totals = rig.ledger.take_totals()["main", "small"]
    assert (totals.requests, totals.input_tokens, totals.output_tokens) == (1, 5, 0)


@pytest.mark.parametrize("encoding", ["gzip", "br", "zstd"])
async def test_a_reply_that_inflates_a_thousandfold_is_given_up_on_and_flows_on(rig, encoding):
    await rig.start()
    bomb = COMPRESSORS[encoding](b"\n" * 32 * MIB)
    assert len(bomb) < 34 * KIB
    assert len(inflater(encoding)(bomb, MIB)) <= 2 * MIB

    for kind in (b"application/json", b"text/event-stream"):
        lines = (b"Content-Type: " + kind, b"Content-Encoding: " + encoding.encode())
        _, answer = await rig.exchange(samples.ask(), reply(bomb, *lines))
        assert answer.body == bomb

    assert await rig.outcomes() == {("chat", MODEL, "ok"): 2}
    assert rig.ledger.tallies()["main", MODEL].unobserved == 2


@pytest.mark.parametrize("piece", [b"x" * MIB, b"\r" * MIB], ids=["one-line", "carriage-returns"])
def test_a_stream_with_no_end_to_its_line_is_given_up_on(piece):
    assert observe("chat", [token("chat"), *[piece] * 20]).gave_up


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("cut", [1, 100_000])
@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/json"}])
def test_a_stream_is_known_by_its_bytes_under_any_content_type(api, cut, headers):
    stream, dialect = b"\n" + events(api), DIALECTS[Api(api)]
    observer = observer_for(dialect, api, 200, CIMultiDict(headers), Memory())
    observer.keeps_copy = True
    for offset in range(0, len(stream), cut):
        observer.feed(stream[offset : offset + cut])
    observer.close()

    assert (observer.reply.usage, observer.body) == (Usage(11, 7), stream)
    assert observer.first_token_at and observer.judge(RequestOutcome.OK) is RequestOutcome.OK


@pytest.mark.parametrize("count", [1, 10, 3000])
def test_the_output_of_a_stream_without_usage_is_estimated(count):
    event = b'data: {"id": "chatcmpl-1", "choices": [{"delta": {"content": "twelve chars"}}]}\n\n'

    assert observe("chat", [event] * count).estimated_output_tokens == pytest.approx(3 * count, rel=0.1)


def test_an_endless_stream_is_given_up_on(monkeypatch):
    monkeypatch.setattr(observer_module, "MOST_STREAM_BYTES", MIB)

    assert observe("chat", [token("chat") * 1000] * 20).gave_up


@pytest.mark.parametrize("first", [token("chat"), b""])
def test_the_number_of_events_parsed_does_not_grow_with_the_stream(monkeypatch, first):
    parsed, read_event = [], Chat.read_event
    monkeypatch.setattr(Chat, "read_event", lambda *given: parsed.append(given) or read_event(*given))

    observer = observe("chat", [first, *[b"data: {}\n\n" * 1000] * 100, ending("chat")])

    assert observer.reply.usage == Usage(11, 7)
    assert len(parsed) < observer_module.MOST_LINES_AT_START


def test_what_follows_the_end_of_a_gzip_stream_is_neither_kept_nor_taken_for_a_cut():
    observer = observe("chat", map(COMPRESSORS["gzip"], (token("chat"), ending("chat"))), "gzip")

    assert (observer.gave_up, observer.judge(RequestOutcome.OK)) == (True, RequestOutcome.OK)


@pytest.mark.parametrize("where", ["start", "middle", "end"])
def test_a_stream_of_countless_objects_is_given_up_on(where):
    crowd = (b'data: {"error": 0, "choices": [' + b"{}," * 20_000 + b"{}]}\n\n") * 4
    before, after = b"" if where == "start" else token("chat"), b"" if where == "end" else token("chat") * 30

    assert observe("chat", [before + crowd + after]).gave_up


async def test_a_reply_of_countless_objects_is_given_up_on_and_flows_on(rig):
    await rig.start()
    body = b'{"choices": [' + b"{}," * 600_000 + b"{}]}"

    _, answer = await rig.exchange(samples.ask(), samples.whole_reply(body))

    assert (answer.body, await rig.outcome()) == (body, "ok")
    assert rig.ledger.tallies()["main", MODEL].unobserved == 1


def test_a_stream_of_the_older_completions_has_a_first_token():
    assert observe("completions", [samples.event({"choices": [{"text": "Hi"}]})]).first_token_at is not None


@pytest.mark.parametrize(
    "answer",
    [
        samples.whole_reply(b'{"id": "1", "choices": []}'),
        samples.whole_reply(b'{"code": 500, "msg": "no channel"}'),
        samples.whole_reply(b"<html>Sign in</html>"),
        samples.whole_reply(b""),
        samples.whole_reply(b"[]"),
        samples.whole_reply(b'{"choices": {}}'),
        samples.whole_reply(b'{"choices": [{"mess'),
        samples.whole_reply(b'{"data": %b}' % samples.document()),
        samples.streamed_reply(b"data: [DONE]\n\n"),
        samples.streamed_reply(samples.events("messages")),
    ],
)
async def test_a_success_in_which_the_app_finds_no_answer_is_an_error(rig, answer):
    await rig.start()

    await rig.exchange(samples.ask(), answer)

    assert await rig.outcome() == "reply_error"


async def test_a_stream_of_one_event_a_packet_is_read_to_its_end_though_the_app_hangs_up_on_it(rig):
    await rig.start()
    app, upstream = await rig.open(samples.ask())
    upstream.send(STREAM_HEAD)
    await app.read_head()

    for event in (samples.opening("chat"), *[token("chat")] * 100, samples.ending("chat")):
        upstream.send(chunk(event))
        assert await app.read_chunk() == event
    app.reset()

    assert (await rig.outcome(), rig.ledger.tallies()["main", MODEL].output_tokens) == ("ok", 7)


async def test_embeddings_need_no_choices(rig):
    await rig.start()

    await rig.exchange(request("/v1/embeddings"), samples.whole_reply(b'{"data": [{"embedding": [1]}]}'))

    assert await rig.outcome() == "ok"
