"""The rules pass their promtool tests, and agree with the product and the runbooks."""

import re
import subprocess

import pytest
import yaml
from aiohttp import web

from servedby.admin import runbooks
from servedby.alerts import kinds
from servedby.audit.status import Gap
from servedby.detectors.alert import Alert, Severity
from servedby.detectors.table import DETECTORS
from tests.conftest import ROOT
from tests.support.prometheus import SHIPPED, program, shipped

ALERTS = {rule["alert"]: rule for rule in shipped("rules.yml")["groups"][0]["rules"] if "alert" in rule}
UNIT_TESTS = sorted((SHIPPED / "tests").glob("*.yml"))
RUNBOOKS = (ROOT / "docs" / "runbooks.md").read_text()
LISTED = re.findall(r"^## (Servedby\w+)$", RUNBOOKS, re.MULTILINE)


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
        causes = places(inhibition["source_matchers"])
        assert max(places(inhibition["target_matchers"]) - causes) < min(causes), inhibition


def test_every_alert_links_to_the_status_page_and_its_own_runbook_entry():
    assert sorted(LISTED) == sorted(ALERTS)

    for name, rule in ALERTS.items():
        assert rule["annotations"].keys() == {"summary", "description", "status_url", "runbook_url"}
        assert rule["annotations"]["runbook_url"].endswith(f"#{name.lower()}")


@pytest.mark.parametrize("kind", [*DETECTORS, *Gap, *kinds.ProxyKind, kinds.BLOCKED_BY_HAND])
def test_every_kind_of_alert_has_its_advice_and_a_rule_that_follows_it(kind):
    for severity in Severity if kind in DETECTORS else [Severity.TICKET]:
        alert = Alert(kind, severity, 0)
        rule = ALERTS[kinds.rule(alert)]

        assert kinds.advice(alert)
        assert f'rule="{rule["alert"]}"' in rule["expr"]
        assert rule["labels"]["severity"] == severity


def test_the_rules_name_no_detector():
    assert [kind for kind in DETECTORS if re.search(rf"\b{kind}\b", str(ALERTS))] == []


async def test_the_proxy_serves_an_entry_for_every_alert_with_no_dead_link(aiohttp_client, monkeypatch):
    monkeypatch.setattr(runbooks, "admin_url", lambda request: "http://admin")
    application = web.Application()
    application.add_routes(runbooks.routes)
    client = await aiohttp_client(application)

    page = (await (await client.get("/runbooks")).text()).partition("<main>")[2]
    anchors = re.findall(r' id="(\w+)"', page)

    assert anchors == [name.lower() for name in LISTED]
    assert {link.removeprefix("#") for link in re.findall(r'href="([^"]*)"', page)} <= set(anchors)


def test_the_runbooks_have_a_row_for_every_kind_of_alarm():
    rows = set(re.findall(r"^\| `(\w+)` \|", RUNBOOKS, re.MULTILINE))
    assert set(DETECTORS) - rows == {"new_backend"}  # It raises no alarm, and only asks for a probe.
