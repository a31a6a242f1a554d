import threading

import pytest

from servedby.config.loading import complete
from servedby.config.schema import Config, Target, Upstream
from servedby.errors import UserError
from servedby.store import running
from servedby.store.running import RunningTargets
from tests.support.serving import Served, settings
from tests.support.waiting import free_port


@pytest.fixture
def start(tmp_path):
    started = []

    def start(url, model="m", **options):
        config = Config(
            upstreams={"main": Upstream(url=url)}, targets=(Target(model=model),), data_dir=tmp_path
        )
        started.append(RunningTargets())
        started[-1].register(complete(config), **options)
        return started[-1]

    yield start
    for each in started:
        each.release()


def test_one_name_at_two_urls_is_refused_with_the_remedy_and_no_key(start, monkeypatch):
    monkeypatch.setattr(running, "DYING_SECONDS", 0.1)
    start("http://a.example/v1?key=hunter2")

    with pytest.raises(UserError, match=r"main/m at http://a\.example/v1 .*--data-dir") as refusal:
        start("http://b.example/v1")
    assert "hunter2" not in str(refusal.value)


def test_replicas_other_names_reloads_and_successors_are_let_in(start, tmp_path):
    others = [
        start("http://a.example"),
        start("http://a.example"),
        start("http://b.example", is_reload=True),
    ]
    start("http://c.example", model="another")
    for each in others:
        each.release()
    start("http://d.example")

    assert len(list(tmp_path.glob("running/*.json"))) == 2


def test_a_proxy_that_is_still_dying_keeps_no_other_out(tmp_path, start):
    threading.Timer(0.2, start("http://a.example").release).start()

    start("http://b.example")

    assert [b"b.example" in each.read_bytes() for each in tmp_path.glob("running/*.json")] == [True]


async def test_a_killed_proxy_keeps_no_other_out(tmp_path, start, monkeypatch):
    config = settings(tmp_path, f"http://127.0.0.1:{free_port()}", target={"name": "main/m"})
    async with Served(tmp_path, config | {"data_dir": str(tmp_path)}) as proxy:
        with monkeypatch.context() as patch, pytest.raises(UserError, match="--data-dir"):
            patch.setattr(running, "DYING_SECONDS", 0)
            start("http://b.example")
        await proxy.kill()
        start("http://b.example")
