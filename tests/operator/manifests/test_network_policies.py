"""Who can reach what through the policies that we write, in an open namespace and in one that denies by default."""

import pytest

from chart import rendered
from network_policies import PORTS, STRANGER, default_deny, open_ports
from specfleet_api.pod import DEPLOYMENT_LABEL, REVISION_LABEL
from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.labels import GATEWAY_LABEL, GROUP_LABEL, POOL_LABEL, PROBE_LABEL
from specfleet_operator.manifests import network

HOME = "team"
RESOURCE = {"metadata": {"name": "chat", "namespace": HOME, "uid": "1"}}
OPERATOR = {"app.kubernetes.io/name": "specfleet-operator"}
SCRAPERS = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]


def pod(labels, namespace=HOME):
    return {"metadata": {"namespace": namespace, "labels": labels}}


PODS = {
    "runtime": pod({DEPLOYMENT_LABEL: "chat", REVISION_LABEL: "r"}),
    "stage": pod({DEPLOYMENT_LABEL: "chat", REVISION_LABEL: "r", GROUP_LABEL: "g"}),
    "pool": pod({DEPLOYMENT_LABEL: "chat", POOL_LABEL: "p"}),
    "gateway": pod({GATEWAY_LABEL: "chat"}),
    "job": pod({PROBE_LABEL: "chat"}),
    "operator": pod(OPERATOR, "fleet"),
    "prometheus": pod({}, "monitoring"),
    "neighbour": pod({}),
    "stranger": STRANGER,
    "another deployment's gateway": pod({GATEWAY_LABEL: "other"}),
    "another deployment's stage": pod({DEPLOYMENT_LABEL: "other", REVISION_LABEL: "r", GROUP_LABEL: "g"}),
    "our labels in another namespace": pod({GATEWAY_LABEL: "chat", PROBE_LABEL: "chat"} | OPERATOR, "elsewhere"),
    "the operator's neighbour": pod({}, "fleet"),
}
TO_RUNTIME = {"gateway": {8000, 9000, 8001}, "job": {8000, 9000}, "operator": {8001}, "stage": PORTS}
TO_POOL = {"runtime": {9001}, "stage": {9001}}


def policies(denies, scrapers=(), **options):
    config = OperatorConfig(image="i", cpu_image="c", operator_namespace="fleet", scrapers=list(scrapers))
    ours = [network.runtime_policy(RESOURCE, config, **options), network.pool_policy(RESOURCE, config)]
    for policy in ours:
        policy["metadata"]["namespace"] = HOME
    return [*ours, default_deny(HOME)] if denies else ours


def reach(policies, target):
    ports = {name: open_ports(policies, source, PODS[target]) for name, source in PODS.items()}
    return {name: found for name, found in ports.items() if found}


@pytest.mark.parametrize("denies", [False, True])
def test_only_the_deployments_own_pods_and_the_operator_reach_a_runtime_or_a_pool(denies):
    assert reach(policies(denies), "runtime") == reach(policies(denies), "stage") == TO_RUNTIME
    assert reach(policies(denies), "pool") == TO_POOL


@pytest.mark.parametrize("denies", [False, True])
def test_the_charts_scrapers_reach_the_admin_port_alone(denies):
    assert reach(policies(denies, SCRAPERS), "runtime") == TO_RUNTIME | {"prometheus": {8001}}
    assert reach(policies(denies, SCRAPERS), "pool") == TO_POOL | {"prometheus": {8001}}


def test_with_learning_the_runtimes_also_reach_each_others_admin_port():
    assert reach(policies(denies=True, shares_drafter=True), "runtime") == TO_RUNTIME | {"runtime": {8001}}


def test_the_namespace_alone_decides_who_reaches_the_gateway():
    assert reach(policies(denies=True), "gateway") == {}
    assert reach(policies(denies=False), "gateway") == dict.fromkeys(PODS, PORTS)


def test_the_chart_labels_the_operator_as_the_policy_expects_and_passes_the_scrapers_on(programs):
    (deployment,) = (o for o in rendered(programs, monitoring={"scrapers": SCRAPERS}) if o["kind"] == "Deployment")
    template = deployment["spec"]["template"]
    assert open_ports(policies(denies=True), pod(template["metadata"]["labels"], "fleet"), PODS["runtime"]) == {8001}
    variables = {variable["name"]: variable.get("value") for variable in template["spec"]["containers"][0]["env"]}
    assert OperatorConfig.model_validate_json(variables["SPECFLEET_RUNTIME"]).scrapers == SCRAPERS
