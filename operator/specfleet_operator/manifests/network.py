"""How ranks and draft pools find each other, and who else may reach them.

NetworkPolicies add up, so that a second one could only open what the first closes. Each pod is therefore selected by
exactly one, and all of them are written here.
"""

from collections.abc import Iterable

from specfleet_api.pod import ADMIN_PORT, DEPLOYMENT_LABEL, GRPC_PORT, HTTP_PORT, POOL_PORT, REVISION_LABEL
from specfleet_operator.kube import Body
from specfleet_operator.labels import (
    GROUP_LABEL,
    POOL_LABEL,
    STAGE_LABEL,
    child_metadata,
    label_value,
    pool_service,
    ranks_service,
    short_name,
)
from specfleet_operator.manifests.merge import merge
from specfleet_operator.revisions import Blueprint, PoolBlueprint

OUR_PORTS = (HTTP_PORT, GRPC_PORT, ADMIN_PORT, POOL_PORT)
PART = {"app.kubernetes.io/component": "network"}


def is_part(child: Body) -> bool:
    """Whether it is of the kind that is written here, as the serving Service is not."""
    return PART.items() <= child["metadata"].get("labels", {}).items()


def _metadata(resource: Body, name: str) -> Body:
    return merge(child_metadata(resource), {"name": name, "labels": PART})


def _headless(resource: Body, name: str, labels: dict[str, str], **spec: object) -> Body:
    selector = {DEPLOYMENT_LABEL: label_value(resource["metadata"]["name"])} | labels
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _metadata(resource, name),
        "spec": {"clusterIP": "None", "selector": selector, **spec},
    }


def services(resource: Body, blueprints: Iterable[Blueprint], pools: Iterable[PoolBlueprint]) -> list[Body]:
    name, wanted = resource["metadata"]["name"], []
    if any(one.stages > 1 or (one.pool and one.pool.stages > 1) for one in blueprints):
        # Stages have to find the first before any of them can be ready.
        wanted.append(_headless(resource, ranks_service(name), {STAGE_LABEL: "0"}, publishNotReadyAddresses=True))
    port = {"name": "pool", "port": POOL_PORT, "protocol": "TCP", "appProtocol": "kubernetes.io/h2c"}
    for pool in pools:
        labels = {POOL_LABEL: pool.name} | ({STAGE_LABEL: "0"} if pool.stages > 1 else {})
        wanted.append(_headless(resource, pool_service(name, pool.name), labels, ports=[port]))
    return wanted


def _pods(resource: Body, *labels: str) -> Body:
    return {
        "matchLabels": {DEPLOYMENT_LABEL: label_value(resource["metadata"]["name"])},
        "matchExpressions": [{"key": label, "operator": "Exists"} for label in labels],
    }


def _ports(*numbers: int) -> list[Body]:
    return [{"port": number, "protocol": "TCP"} for number in numbers]


def _policy(resource: Body, name: str, role: str, templates: list[Body], rule: Body) -> Body:
    """Ranks talk on ports that the kernel picks, so everything is closed but what a container declares."""
    declared = {
        (port["containerPort"], port.get("protocol", "TCP"))
        for template in templates
        for container in template["spec"]["containers"] + template["spec"].get("initContainers", [])
        for port in container.get("ports", ())
        if port["containerPort"] not in OUR_PORTS
    }
    public = _ports(ADMIN_PORT) + [{"port": number, "protocol": protocol} for number, protocol in sorted(declared)]
    stages = {"from": [{"podSelector": _pods(resource, role, GROUP_LABEL)}]}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": _metadata(resource, short_name(name)),
        "spec": {
            "podSelector": _pods(resource, role),
            "policyTypes": ["Ingress"],
            "ingress": [rule, {"ports": public}, stages],
        },
    }


def policies(resource: Body, blueprints: list[Blueprint], clients: list[Body] | None = None) -> list[Body]:
    """`clients` are the peers that may send requests; None stands for anybody."""
    name, wanted = resource["metadata"]["name"], []
    if clients or any(blueprint.sharded for blueprint in blueprints):
        requests = {"ports": _ports(HTTP_PORT, GRPC_PORT)} | ({"from": clients} if clients else {})
        wanted.append(_policy(resource, f"{name}.runtime", REVISION_LABEL, [b.template for b in blueprints], requests))
    if pools := [blueprint.pool.template for blueprint in blueprints if blueprint.pool]:
        drafts = {"ports": _ports(POOL_PORT), "from": [{"podSelector": _pods(resource, REVISION_LABEL)}]}
        wanted.append(_policy(resource, f"{name}.pool", POOL_LABEL, pools, drafts))
    return wanted
