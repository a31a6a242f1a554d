import pytest
from structlog.testing import capture_logs

from servedby.dialects.chat import Chat
from servedby.traffic import body
from servedby.traffic.ledger import Ledger
from servedby.traffic.sampling.sampler import Sampler
from tests.traffic import samples
from tests.traffic.rig import MODEL, PROBE_KEY, Rig
from tests.traffic.sockets import reply, until


@pytest.mark.parametrize(
    "header", ["Authorization: Bearer {}", "x-api-key: {}", "api-key: {}", "X-Gateway: {}"]
)
async def test_another_key_than_the_probes_is_warned_of_once_and_not_kept(rig, header):
    await rig.start(api_key_header="X-Gateway")

    def ask(key):
        return samples.ask("chat", MODEL, header.format(key).encode())

    await rig.exchange(ask(PROBE_KEY))
    await rig.exchange(ask("sk-refused"), reply(status="401 Unauthorized"))
    assert rig.ledger.foreign_key_upstreams() == []

    with capture_logs() as logs:
        await rig.exchange(ask("sk-other"))
        await rig.exchange(ask("sk-other"))

    assert rig.ledger.foreign_key_upstreams() == ["main"]
    assert len(logs) == 1
    assert "sk-other" not in str(logs) + str(vars(rig.ledger))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Rig, "doubted_targets"),
        (Sampler, "add"),
        (Rig, "is_probe_key"),
        (Chat, "read_event"),
        (Chat, "read_whole"),
        (Ledger, "tally"),
        (body, "model_of"),
    ],
)
async def test_a_fault_in_anything_that_watches_never_touches_a_request(
    rig, monkeypatch, logged_faults, owner, name
):
    def fail(*arguments, **keywords):
        raise ValueError("sk-marked-key")

    await rig.start(on_mismatch="block")
    monkeypatch.setattr(owner, name, fail)
    ask = samples.ask("chat", MODEL, b"x-api-key: any")

    _, streamed = await rig.exchange(ask, samples.streamed_reply(samples.events("chat")))
    forwarded, whole = await rig.exchange(ask, samples.whole_reply(samples.document(model="v2")))

    assert ask.endswith(b"\r\n\r\n" + forwarded.body)
    assert (streamed.body, whole.body) == (samples.events("chat"), samples.document(model="v2"))
    await until(lambda: logged_faults and not rig.plane.measuring.waiting)
    assert "sk-marked-key" not in str(logged_faults)
    logged_faults.clear()


async def test_the_probes_key_beside_a_placeholder_is_not_another_key(rig):
    await rig.start()
    lines = (b"x-api-key: unused", b"Authorization: Bearer " + PROBE_KEY.encode())

    await rig.exchange(
        samples.ask("messages", MODEL, *lines), samples.whole_reply(samples.document("messages"))
    )

    assert await rig.outcome() == "ok"
    assert rig.ledger.foreign_key_upstreams() == []
