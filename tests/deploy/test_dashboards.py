"""The committed dashboards are current, and their queries work on a Prometheus that scraped the demo."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys

import pytest

from servedby.detectors.verdict import TrafficState
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from tests.conftest import ROOT
from tests.support import cli
from tests.support.prometheus import Prometheus
from tests.support.waiting import eventually, free_port

GRAFANA = ROOT / "deploy" / "grafana"
FILES = sorted((GRAFANA / "dashboards").glob("*.json"))
BOARDS = {file.stem: json.loads(file.read_text()) for file in FILES}

# What Grafana would put in.
VARIABLES = {
    "$job": "servedby",
    "$target": "flagship",
    "$upstream": "simulator",
    "$__interval": "2s",
    "$__rate_interval": "10s",
}


def filled(expression):
    return re.sub(r"\$[a-z_]+", lambda name: VARIABLES[name[0]], expression)


def queries(board):
    """The expression of each query, and whether it asks for the present moment only."""
    for panel in board["panels"]:
        for target in panel["targets"]:
            yield filled(target["expr"]), target["instant"]
    for annotation in board["annotations"].get("list", ()):
        yield filled(annotation["expr"]), False
    for variable in board["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            yield f"count by ({label}) ({filled(series)})", True


@contextlib.asynccontextmanager
async def demo(folder, admin):
    with (folder / "demo.log").open("w") as log:
        command = [*cli.SERVEDBY, "demo", "--stay", "--admin-listen", admin]
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield
    finally:
        process.terminate()
        await asyncio.to_thread(process.wait)


def test_the_committed_dashboards_are_what_the_generator_writes(tmp_path):
    subprocess.run([sys.executable, GRAFANA / "generate.py", tmp_path], check=True)

    written = {file.stem: json.loads(file.read_text()) for file in tmp_path.glob("*.json")}
    assert written == BOARDS, "run: python deploy/grafana/generate.py"


@pytest.mark.parametrize("name", BOARDS)
def test_panels_take_the_data_source_from_a_variable_and_never_overlap(name):
    cells = []
    for panel in BOARDS[name]["panels"]:
        assert panel["datasource"]["uid"] == "${datasource}"
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += [(column, row) for column in range(x, x + width) for row in range(y, y + height)]

    assert len(cells) == len(set(cells))
    assert max(cells)[0] < 24


@pytest.mark.parametrize(
    ("title", "states"), [("Identity", IdentityState), ("Drift", DriftState), ("Traffic", TrafficState)]
)
def test_a_timeline_names_every_state(title, states):
    [panel] = [panel for panel in BOARDS["target"]["panels"] if panel["title"] == f"{title} over time"]
    [mapping] = panel["fieldConfig"]["defaults"]["mappings"]

    assert {option["text"] for option in mapping["options"].values()} == set(states)


def test_every_graph_of_traffic_tells_upstreams_apart():
    graphs = [panel for panel in BOARDS["traffic"]["panels"] if panel["type"] == "timeseries"]
    targets = [target for panel in graphs for target in panel["targets"]]

    assert targets
    assert all("by (upstream" in each["expr"] and "{{upstream}}" in each["legendFormat"] for each in targets)


async def has_data(prometheus, expression, is_instant):
    found = await (prometheus.query if is_instant else prometheus.query_range)(expression)
    return any(value != "NaN" for each in found for _, value in each.get("values") or [each["value"]])


async def is_not_doubled(prometheus, expression):
    """Whether two replicas together give no more than one of them alone."""
    alone = expression.replace('{job="', '{instance="a", job="')
    return not await prometheus.query(f"({expression}) unless (({expression}) <= ({alone}))")


async def those_that_never(check, candidates):
    """The replicas are scraped at different instants, and some data comes late, so each gets many tries."""
    waiting = set(candidates)

    async def all_passed():
        waiting.difference_update([each for each in waiting if await check(each)])
        return not waiting

    with contextlib.suppress(AssertionError):
        await eventually(all_passed, timeout=45)
    return waiting


async def test_every_query_returns_data_from_the_demo_and_a_second_replica_doubles_no_audit(tmp_path):
    admin = f"127.0.0.1:{free_port()}"
    every_query = [query for board in BOARDS.values() for query in queries(board)]
    audit = [
        filled(target["expr"])
        for panel in (*BOARDS["fleet"]["panels"], *BOARDS["target"]["panels"])
        for target in panel["targets"]
    ]

    # Replicas report the same audit, so one process under two names stands for two.
    async with Prometheus(tmp_path / "prometheus", {"a": admin, "b": admin}) as server:
        # Scraping takes seconds to begin, and must see the counters before the demo's swap.
        await server.until("count(up) == 2")
        async with demo(tmp_path, admin):
            await server.until("count(servedby_attribution_changes_total > 0) == 2")

            assert not await those_that_never(lambda query: has_data(server, *query), every_query)
            assert not await those_that_never(lambda expression: is_not_doubled(server, expression), audit)
            assert not await is_not_doubled(server, 'sum(servedby_target_info{job="servedby"})')
