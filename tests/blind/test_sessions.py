import asyncio
from itertools import pairwise

from servedby.blind.documents import SESSION_HEADER, SESSIONS_PATH
from tests.blind.conftest import TARGETS
from tests.blind.telltale import MARK


def user(content):
    return {"role": "user", "content": content}


async def start(front, **wish):
    return await front.call("POST", SESSIONS_PATH, json=wish)


async def test_named_and_derived_sessions_keep_their_models_across_a_restart(front, upstream):
    async def draws():
        seen = []
        for number in range(15):
            for asked in ({"session": f"s{number}"}, {"turns": [user(f"secret prompt {number}")]}):
                reply = await front.ask(**asked)
                seen.append((reply.headers[SESSION_HEADER], upstream.last_body["model"]))
        return seen

    before = await draws()
    await front.stop()
    await front.start()

    assert await draws() == before
    assert len(dict(before)) == 30
    assert set(dict(before).values()) == {f"{MARK}-chat-1", f"{MARK}-chat-2"}  # Or a chance of 2 in 2**30.
    assert not any(b"secret prompt" in file.read_bytes() for file in (front.folder / "data").iterdir())


async def test_requests_that_begin_a_session_together_get_one_model(front, upstream):
    await asyncio.gather(*(front.ask() for _ in range(10)))
    assert len({body for _, body in upstream.received}) == 1


async def test_a_conversation_stays_in_its_session_as_it_grows_and_is_respelled(front):
    marked = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
    conversations = [
        [{"role": "system", "content": "It is 9:00."}, user(marked)],
        [{"role": "system", "content": "It is 9:05."}, user("Hi"), {"role": "assistant"}, user("More")],
        [user("Hi!")],
    ]
    first, grown, other = [(await front.ask(turns=turns)).headers[SESSION_HEADER] for turns in conversations]

    assert first == grown != other


async def test_a_derived_name_depends_on_the_databases_key(front):
    before = (await front.ask()).headers[SESSION_HEADER]
    await front.stop()
    (front.folder / "data").rename(front.folder / "old")
    await front.start()

    assert (await front.ask()).headers[SESSION_HEADER] != before


async def test_a_session_stays_in_the_api_that_it_began_in(front, upstream):
    await front.ask("messages", session="mixed")
    reply = await front.ask("chat", session="mixed")

    assert (reply.status, reply.json["error"]["code"]) == (400, "wrong_api")
    assert MARK not in reply.text and "messages" not in reply.text
    assert len(upstream.received) == 1


async def test_the_pool_follows_a_reload_and_no_session_changes_its_model_in_silence(front, upstream):
    grown = [user("Hi"), {"role": "assistant", "content": "Hello"}, user("More")]
    front.reload(pool=["chat-1"])
    await front.ask(session="old")
    await front.ask(turns=grown)
    assert (await front.ask("messages")).json["error"]["message"].endswith("use chat")

    front.reload(pool=["chat-1"], targets=[TARGETS[0] | {"model": "successor"}])

    assert (await front.ask(session="old")).status == (await front.ask(turns=grown)).status == 410
    assert (await front.ask(turns=grown[:1])).status == 200
    assert upstream.last_body["model"] == "successor"


async def test_another_model_is_always_a_different_one(front, upstream):
    session, models = None, []
    for _ in range(12):
        new = (await start(front, apis=["chat", "responses", "messages"], other_than=session)).json
        session = new["session"]
        assert (await front.ask(new["api"], session=session)).status == 200
        models.append(upstream.last_body["model"])

    assert all(before != after for before, after in pairwise(models))


async def test_a_pool_of_one_has_no_other_model(front):
    front.reload(pool=["chat-2", "messages-1"])
    session = (await start(front)).json["session"]

    assert (await start(front, other_than=session)).json["error"]["code"] == "no_other_model"
    assert (await start(front, other_than="unheard-of")).status == 404
    assert (await front.ask(session=session)).status == 200
