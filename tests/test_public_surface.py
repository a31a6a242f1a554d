"""Everything that users' scripts, dashboards and configurations may depend on.

Later versions may add lines to `public_surface.txt`. They may not remove or change one.
"""

from pathlib import Path

import msgspec.inspect

import servedby
from servedby.blind import documents as blind
from servedby.cli.main import COMMANDS, load_command
from servedby.config.schema import Config
from tests.conftest import ROOT
from tests.support.rig import Rig, hourly
from tests.support.serving import IMPOSTOR, Metrics

PROMISED = Path(__file__).with_name("public_surface.txt").read_text().splitlines()


def promised(kind):
    return {line.removeprefix(f"{kind} ") for line in PROMISED if line.startswith(f"{kind} ")}


def flags(path, command):
    yield path
    for parameter in command.params:
        names = (*parameter.opts, *parameter.secondary_opts)
        yield from (f"{path} {name}" for name in names if name.startswith("-"))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", subcommand)


def keys(kind, path=""):
    match kind:
        case msgspec.inspect.StructType():
            for field in kind.fields:
                yield from keys(field.type, f"{path}.{field.name}".lstrip("."))
        case msgspec.inspect.UnionType():
            yield from keys(kind.types[0], path)
        case msgspec.inspect.DictType(value_type=msgspec.inspect.StructType() as each):
            yield from keys(each, f"{path}.*")
        case msgspec.inspect.VarTupleType(item_type=msgspec.inspect.StructType() as each):
            yield from keys(each, f"{path}[]")
        case _:
            yield path


def routes(rig):
    for route in rig.app._admin._runner.app.router.routes():
        if route.method != "HEAD":
            yield f"{route.method} {route.resource.canonical}"
    yield from (f"traffic {path}" for path in (blind.SESSIONS_PATH, blind.RATINGS_PATH))


def metrics(text):
    names = [line.split()[2] for line in text.splitlines() if line.startswith("# TYPE servedby_")]
    samples = Metrics(text).samples
    for name in names:
        labels = {label for each in samples if each.name in (name, f"{name}_count") for label in each.labels}
        yield " ".join([name, *sorted(labels)])


def test_the_python_names():
    assert set(servedby.__all__) == promised("python")


def test_the_commands_and_their_flags():
    assert {line for name in COMMANDS for line in flags(name, load_command(name))} == promised("command")


def test_the_configuration_keys_which_the_manual_all_explains():
    found = set(keys(msgspec.inspect.type_info(Config)))
    manual = (ROOT / "docs" / "configuration.md").read_text()

    assert found == promised("key")
    assert [key for key in found if f"{key.rpartition('.')[2]}`" not in manual] == []


async def test_the_routes_and_the_metrics_which_the_manual_all_explains(tmp_path, provider):
    (tmp_path / "token").write_text("blind-token")
    async with Rig(tmp_path, hourly(tmp_path, provider.url, blind={"token_file": "token"})) as rig:
        await rig.idle()
        await rig.chat(model="sim-dune-max", stream=True)
        provider.swap(IMPOSTOR)
        await rig.next_round()

        assert set(routes(rig)) == promised("route")
        found = set(metrics(await rig.get("/metrics")))

    manual = (ROOT / "docs" / "reference.md").read_text()
    assert found == promised("metric")
    assert [line for line in found if f"`{line.split()[0].removeprefix('servedby_')}`" not in manual] == []
