"""The rules pass their promtool tests, and agree with the product and the runbooks."""

import re
import subprocess

import pytest
import yaml
from aiohttp import web

from servedby.admin import runbooks
from servedby.alerts.kinds import ProxyKind
from servedby.audit.status import Gap
from servedby.detectors.table import DETECTORS
from tests.conftest import ROOT
from tests.support.prometheus import SHIPPED, program, shipped

ALERTS = {rule["alert"]: rule for rule in shipped("rules.yml")["groups"][0]["rules"] if "alert" in rule}
UNIT_TESTS = sorted((SHIPPED / "tests").glob("*.yml"))
RUNBOOKS = (ROOT / "docs" / "runbooks.md").read_text()
MANUAL = (ROOT / "docs" / "alerts.md").read_text()

# The order for readers, which puts a cause above its symptoms. The rules need the opposite.
LISTED = re.findall(r"^\| `(Servedby\w+)` \| (?:page|ticket) \|", MANUAL, re.MULTILINE)


def promtool(*arguments):
    result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_shipped_prometheus_configuration_is_valid():
    promtool("check", "config", SHIPPED / "prometheus.yml")


@pytest.mark.parametrize("file", UNIT_TESTS, ids=lambda file: file.stem)
def test_the_rules_pass_their_unit_tests(file):
    promtool("test", "rules", file)


def test_every_alert_fires_in_a_unit_test():
    tests = [test for file in UNIT_TESTS for test in yaml.safe_load(file.read_text())["tests"]]
    checks = [check for test in tests for check in test.get("alert_rule_test", ())]

    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == set(ALERTS)


def test_a_symptom_is_evaluated_before_the_cause_that_mutes_it():
    def places(matchers):
        pattern = re.fullmatch(r'alertname=~?"(.+)"', matchers[0])[1]
        return {place for place, name in enumerate(ALERTS) if re.fullmatch(pattern, name)}

    for inhibition in shipped("alertmanager.yml")["inhibit_rules"]:
        (cause,) = places(inhibition["source_matchers"])
        assert max(places(inhibition["target_matchers"]) - {cause}) < cause, inhibition


def test_every_alert_links_to_the_status_page_and_its_own_runbook_entry():
    assert re.findall(r"^## (Servedby\w+)$", RUNBOOKS, re.MULTILINE) == LISTED

    for name, rule in ALERTS.items():
        assert rule["annotations"].keys() == {"summary", "description", "status_url", "runbook_url"}
        assert rule["annotations"]["runbook_url"].endswith(f"#{name.lower()}")


def test_everything_that_the_proxy_can_report_has_an_alert_and_words():
    expressions = "\n".join(rule["expr"] for rule in ALERTS.values())
    description = ALERTS["ServedbyModelChanged"]["annotations"]["description"]

    assert [each for each in (*ProxyKind, *Gap) if f'="{each}"' not in expressions] == []
    assert [kind for kind in DETECTORS if f'"{kind}"' not in description] == []


def test_the_manual_lists_every_alert_with_its_severity_and_wait():
    assert sorted(LISTED) == sorted(ALERTS)

    for name, rule in ALERTS.items():
        assert f"| `{name}` | {rule['labels']['severity']} | {rule.get('for', 'none')} |" in MANUAL


async def test_the_proxy_serves_an_entry_for_every_alert_with_no_dead_link(aiohttp_client):
    application = web.Application()
    application.add_routes(runbooks.routes)
    client = await aiohttp_client(application)

    page = (await (await client.get("/runbooks")).text()).partition("<main>")[2]
    anchors = re.findall(r' id="(\w+)"', page)

    assert anchors == [name.lower() for name in LISTED]
    assert {link.removeprefix("#") for link in re.findall(r'href="([^"]*)"', page)} <= set(anchors)
