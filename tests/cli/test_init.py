import asyncio
import re
import signal
from types import SimpleNamespace

import pytest
import yaml
from aiohttp import web
from typer.testing import CliRunner

from servedby.bank.fit import fit_snapshot
from servedby.cli.init import trial
from servedby.cli.main import app
from servedby.config.loading import load_config
from servedby.dialects.base import Api
from servedby.dialects.table import DIALECTS
from tests.support.cli import SERVEDBY
from tests.support.small_bank import REFERENCE, as_lines, batches

KEY = "sk-init-key-51c2"
LIST = ", ".join(str(number * 37 % 355 + 1) for number in range(340))
REPLIES = {
    "chat/completions": {"choices": [{"message": {"content": LIST}, "finish_reason": "stop"}]},
    "messages": {"type": "message", "content": [{"type": "text", "text": LIST}], "stop_reason": "end_turn"},
}
SPELLED = "[tag] vendor/sim-dune-max-20260101"


@pytest.fixture
async def upstream(aiohttp_raw_server):
    """A reseller. One model speaks only Messages, one refuses an effort, and one is down."""
    state = SimpleNamespace(paid=[], posts=0, is_bare=False)
    state.models = [
        SPELLED,
        "sim-aurora-pro",
        "sim-basalt-large",
        "sim-cirrus-flash",
        "novel-1",
        *("text-embedding-3", "all-minilm", "mj_imagine", "wan2.2-t2v", "voyage-3", "kling-v2"),
    ]

    async def handle(request):
        if request.headers.get("Authorization") != f"Bearer {KEY}" and request.headers.get("api-key") != KEY:
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        if request.method == "GET":
            models = [{"id": name} for name in state.models]
            return web.json_response(models if state.is_bare else {"data": models})

        state.posts += 1
        body, route = await request.json(), re.sub(r"^/v1/|^/openai/deployments/[^/]+/", "", request.path)
        model = body.get("model")
        if model == "retired":
            message, status = ("no such model", 404) if route == "chat/completions" else ("no key", 401)
            return web.json_response({"error": {"message": message}}, status=status)
        if route != ("messages" if model == "sim-aurora-pro" else "chat/completions"):
            return web.json_response({"error": {"message": "no such route"}}, status=404)
        if model == "silent":
            await asyncio.Event().wait()
        if model == "sim-cirrus-flash":
            return web.json_response({"error": {"message": "no channel"}}, status=503)
        if model == "sim-basalt-large" and "reasoning_effort" in body:
            return web.json_response({"error": {"message": "unknown reasoning_effort"}}, status=400)
        state.paid.append(model)
        return web.json_response(REPLIES[route])

    state.url = str((await aiohttp_raw_server(handle)).make_url("/v1"))
    return state


@pytest.fixture
def init(tmp_path, upstream, monkeypatch):
    async def fit_here(snapshot):
        return fit_snapshot(snapshot)

    monkeypatch.setattr("servedby.bank.loader.fit_in_child", fit_here)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(trial, "RETRY_PAUSE_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    documents = batches()
    for batch in documents:
        batch["request"]["reasoning_effort"] = "low"
    (tmp_path / REFERENCE).write_bytes(as_lines(documents))

    async def init(*flags, url=upstream.url, typed=""):
        arguments = ["init", "--upstream", url, "--bank", REFERENCE, *flags]
        return await asyncio.to_thread(CliRunner().invoke, app, arguments, input=typed)

    return init


def targets(path):
    assert CliRunner().invoke(app, ["config", "check", str(path)]).exit_code == 0
    return {each.pop("model"): each for each in yaml.safe_load(path.read_text())["targets"]}


async def test_yes_takes_what_the_bank_has_and_pays_one_probe_for_each(init, upstream, tmp_path):
    result = await init("--yes", "--output", "new/servedby.yaml", url=f"{upstream.url}?token=hunter2")

    assert targets(tmp_path / "new/servedby.yaml") == {
        SPELLED: {"expect": "sim-dune-max", "reasoning_effort": "low"},
        "sim-aurora-pro": {"expect": "sim-aurora-pro", "api": "messages", "reasoning_effort": "low"},
        "sim-basalt-large": {"expect": "sim-basalt-large", "reasoning_effort": "default"},
    }
    assert sorted(upstream.paid) == [SPELLED, "sim-aurora-pro", "sim-basalt-large"]
    assert "sim-cirrus-flash: left out: HTTP 503: no channel. The fault is at the provider" in result.output
    assert "text-embedding" not in result.output

    everything = result.output + (tmp_path / "new/servedby.yaml").read_text()
    assert KEY not in everything and "hunter2" not in everything


async def test_the_operator_picks_and_a_mistake_is_asked_again(init, tmp_path):
    result = await init(typed="9\nnovel-2\n2 - 3, novel-1\nn\ny\n")

    assert "9 is not between 1 and 5" in result.output and "did you mean 'novel-1'?" in result.output
    assert list(targets(tmp_path / "servedby.yaml")) == ["novel-1", "sim-aurora-pro", "sim-basalt-large"]
    assert targets(tmp_path / "servedby.yaml")["novel-1"] == {}


@pytest.mark.parametrize("typed", ["\nn\nn\n", "\nn\n", ""])
async def test_nothing_is_spent_or_written_without_consent(init, upstream, tmp_path, typed):
    result = await init(typed=typed)

    assert (result.exit_code, upstream.posts, (tmp_path / "servedby.yaml").exists()) == (1, 0, False)
    assert ("Estimated cost of the trial: 4 probes" in result.output) == bool(typed)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output", REFERENCE], "is never overwritten"),
        (["--output", f"{REFERENCE}/below"], "cannot write"),
        (["--api-key-env", "NO_SUCH"], "NO_SUCH is not set"),
        (["--api-key-env", "HOME"], "could not be listed: HTTP 401"),
        (["--upstream", f"http://127.0.0.1:9/{KEY}/v1"], "the URL holds the key"),
        (["--model", " "], "--model: a name is"),
    ],
)
async def test_a_mistake_is_found_before_anything_is_spent(init, upstream, flags, message):
    result = await init("--yes", *flags)

    assert (message in str(result.exception), upstream.posts) == (True, 0), result.exception


async def test_a_whole_endpoint_names_the_dialect_and_its_list_is_asked_for_whole(init, provider, tmp_path):
    await init(url=f"{provider.url}/messages", typed="sim-dune-max\nn\ny\n")

    assert targets(tmp_path / "servedby.yaml")["sim-dune-max"]["api"] == "messages"
    assert DIALECTS[Api.MESSAGES].models_url("http://a.example/v1?a=b").endswith("/v1/models?a=b&limit=1000")


async def test_yes_reads_a_bare_list_with_a_null_id_and_takes_no_variant(init, upstream, tmp_path):
    upstream.is_bare, upstream.models = (
        True,
        [None, "sim-dune-max", "sim-dune-max:online", "sim-dune-max:free"],
    )
    await init("--yes")

    assert list(targets(tmp_path / "servedby.yaml")) == upstream.paid == ["sim-dune-max"]


async def test_an_azure_deployment_names_its_own_model(init, upstream, tmp_path):
    url = upstream.url.replace(
        "/v1", "/openai/deployments/sim-dune-max/chat/completions?api-version=2024-10-21"
    )
    await init("--yes", url=url)

    assert list(targets(tmp_path / "servedby.yaml")) == ["sim-dune-max"]
    assert "/deployments/sim-dune-max?api-version=2024-10-21" in (tmp_path / "servedby.yaml").read_text()


async def test_filling_in_the_comments_gives_each_model_its_own_price_with_the_caches(
    init, provider, tmp_path
):
    await init("--model", "claude-opus-4-8", "--model", "gpt-6-sol", "--yes", url=provider.url)
    file, prices = tmp_path / "servedby.yaml", iter("12345678")
    text = re.sub(r"# (price|currency):", r"\1:", file.read_text())
    file.write_text(re.sub(r"\.\.\.", lambda _: next(prices), text))
    config = load_config(file)

    assert [(each.price.input, each.price.cached_input) for each in config.targets] == [(1, 3), (5, 7)]
    assert config.currency == "USD"


async def test_agents_get_their_own_apis_and_follow_ups_at_a_stated_cost(init, provider, tmp_path):
    models = ["--model", "claude-opus-4-8", "--model", "gpt-6-sol", "--model", "sim-dune-max"]
    result = await init(*models, url=provider.url, typed="y\ny\ny\n")
    config = load_config(tmp_path / "servedby.yaml")

    assert [(each.api, each.follow_up.key) for each in config.targets] == [
        (api, "app") for api in (Api.MESSAGES, Api.RESPONSES, Api.CHAT)
    ]
    assert result.output.index("With follow-ups: Expected monthly") < result.output.index(
        "Turn on follow-ups?"
    )


@pytest.mark.parametrize("flags", [[], ["--follow-ups"]])
async def test_a_script_falls_back_to_the_upstreams_api_and_must_ask_for_follow_ups(init, tmp_path, flags):
    await init("--yes", "--agents", "--model", "claude-opus-4-8", *flags)
    [target] = load_config(tmp_path / "servedby.yaml").targets

    assert (target.api, bool(target.follow_up)) == (Api.CHAT, bool(flags))


async def test_no_file_is_left_when_no_model_answers(init, tmp_path):
    result = await init("--yes", "--model", "sim-cirrus-flash", "--model", "retired")

    assert "retired: left out: HTTP 404: no such model" in result.output
    assert "no file was written" in str(result.exception)
    assert not (tmp_path / "servedby.yaml").exists()


async def test_an_interrupt_keeps_the_trials_that_were_paid_for(init, upstream, tmp_path):
    flags = [
        "--upstream",
        upstream.url,
        "--bank",
        REFERENCE,
        "--yes",
        "--model",
        SPELLED,
        "--model",
        "silent",
    ]
    process = await asyncio.create_subprocess_exec(*SERVEDBY, "init", *flags, stderr=asyncio.subprocess.PIPE)
    await process.stderr.readuntil(b"answers with api chat")
    process.send_signal(signal.SIGINT)

    assert (b"has the models tried so far" in await process.stderr.read(), await process.wait()) == (
        True,
        130,
    )
    assert list(targets(tmp_path / "servedby.yaml")) == [SPELLED]


@pytest.mark.parametrize("name", ["4.10", "null", "a: b #c", '"x"\\', "模型 🙂", "*a"])
async def test_any_name_stays_text_in_the_file(init, tmp_path, name):
    await init("--yes", "--model", name)

    assert list(targets(tmp_path / "servedby.yaml")) == [name]
