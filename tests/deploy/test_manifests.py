"""The image, compose and Kubernetes files agree with each other and with the product.

No container engine, compose or kubectl is needed.
"""

import json
import re
from pathlib import PurePosixPath

import pytest
import yaml

from servedby.config.loading import load_config
from servedby.config.schema import default_data_dir
from servedby.simulator.models import MODELS
from tests.conftest import ROOT
from tests.support import cli

DEPLOY = ROOT / "deploy"
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")


def read(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def instruction(name):
    return re.findall(rf"^{name} (.+)$", DOCKERFILE, re.MULTILINE)[-1]


def flag(name):
    command = json.loads(instruction("CMD"))
    return command[command.index(name) + 1]


PORTS = {
    name: int(flag(option).partition(":")[2])
    for name, option in (("traffic", "--listen"), ("admin", "--admin-listen"))
}
CONFIG_FOLDER = str(PurePosixPath(flag("--config")).parent)
SERVICES = read("compose/compose.yaml")["services"]
POD = read("kubernetes/base/deployment.yaml")["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]


@pytest.mark.parametrize("file", sorted(DEPLOY.rglob("servedby.yaml")), ids=lambda file: file.parent.name)
def test_a_shipped_configuration_passes_the_check_once_its_secrets_exist(file, tmp_path):
    (tmp_path / "api-key").write_text("sk-probe\n")
    copy = tmp_path / file.name
    copy.write_text(file.read_text().replace("/run/secrets/servedby", str(tmp_path)))

    provided = SERVICES["servedby"]["environment"]
    if "kubernetes" in file.parts[-3:]:
        provided = [variable["name"] for variable in CONTAINER["env"]]
    result = cli.run("config", "check", copy, env=dict.fromkeys(provided, "a-secret"))

    assert result.returncode == 0, result.stderr
    assert result.stderr == ""


def test_the_image_is_not_root_and_keeps_its_data_on_its_volume(monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", re.search(r"XDG_DATA_HOME=(\S+)", DOCKERFILE)[1])
    user = POD["spec"]["securityContext"]

    assert str(default_data_dir()) == instruction("VOLUME")
    assert instruction("USER") == f"{user['runAsUser']}:{user['runAsGroup']}" != "0:0"
    assert f":{PORTS['admin']}'" in instruction("HEALTHCHECK")


def test_the_build_context_holds_what_links_in_the_package_point_to():
    allowed = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    linked = [path.resolve() for path in (ROOT / "proxy").rglob("*") if path.is_symlink()]

    assert {str(path.relative_to(ROOT.resolve())) for path in linked} <= set(allowed)
    assert all((ROOT / path).exists() for path in allowed)


def test_compose_mounts_what_exists_and_publishes_on_loopback_only():
    for service in (*SERVICES.values(), *read("compose/compose.simulator.yaml")["services"].values()):
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        for volume in service.get("volumes", ()):
            assert not volume.startswith(".") or (DEPLOY / "compose" / volume.partition(":")[0]).is_dir()


def test_the_compose_services_find_each_other():
    def address(service):
        return f"{service}:{SERVICES[service]['ports'][-1].rpartition(':')[2]}"

    prometheus = read("prometheus/prometheus.yml")
    [source] = read("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    [boards] = read("grafana/provisioning/dashboards/servedby.yml")["providers"]

    assert address("servedby") == f"servedby:{PORTS['admin']}"
    assert prometheus["scrape_configs"][0]["static_configs"] == [{"targets": [address("servedby")]}]
    assert prometheus["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] == [
        address("alertmanager")
    ]
    assert source["url"] == f"http://{address('prometheus')}"
    assert f"../grafana/dashboards:{boards['options']['path']}:ro" in SERVICES["grafana"]["volumes"]
    assert f"./upstream:{CONFIG_FOLDER}:ro" in SERVICES["servedby"]["volumes"]


def test_the_simulated_stack_audits_the_simulator_with_its_own_bank():
    config = load_config(DEPLOY / "compose" / "simulator" / "servedby.yaml")
    port = read("compose/compose.simulator.yaml")["services"]["simulator"]["command"][-1].partition(":")[2]

    assert config.bank.source == f"http://simulator:{port}/bank/"
    assert [upstream.url for upstream in config.upstreams.values()] == [f"http://simulator:{port}/v1"]
    assert {target.model for target in config.targets} <= MODELS.keys()


def test_the_service_and_its_monitor_reach_the_pod():
    service = read("kubernetes/base/service.yaml")
    monitor = read("kubernetes/base/service-monitor.yaml")["spec"]

    assert {port["name"]: port["containerPort"] for port in CONTAINER["ports"]} == PORTS
    assert {port["targetPort"]: port["port"] for port in service["spec"]["ports"]} == PORTS
    assert service["spec"]["selector"] == POD["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert [endpoint["port"] for endpoint in monitor["endpoints"]] == ["admin"]


@pytest.mark.parametrize("folder", ["base", "replicas"])
def test_a_pod_has_its_files_and_time_to_drain(folder):
    config = load_config(DEPLOY / "kubernetes" / folder / "servedby.yaml")
    mounts = {mount["name"]: mount["mountPath"] for mount in CONTAINER["volumeMounts"]}
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][-1])

    assert mounts["config"] == CONFIG_FOLDER
    assert mounts["data"] == instruction("VOLUME")
    assert mounts["keys"] == str(config.upstreams["main"].api_key_file.parent)
    assert POD["spec"]["terminationGracePeriodSeconds"] > pause + config.drain_timeout
    assert (config.database is not None) == (folder == "replicas")


@pytest.mark.parametrize("folder", ["base", "replicas"])
def test_a_kustomization_uses_every_file_in_its_folder(folder):
    plan = read(f"kubernetes/{folder}/kustomization.yaml")
    patches = [patch["path"] for patch in plan.get("patches", ()) if "path" in patch]
    used = {"kustomization.yaml", *plan["resources"], *plan["configMapGenerator"][0]["files"], *patches}

    assert used - {"../base"} == {file.name for file in (DEPLOY / "kubernetes" / folder).iterdir()}
