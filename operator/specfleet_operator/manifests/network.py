"""A deployment's Services and NetworkPolicies.

A NetworkPolicy cannot say "and otherwise as the namespace has it". Selecting a pod closes everything that no rule
opens, and every rule opens something that the namespace's default-deny policy had closed. Two things follow:

- Every rule names its peers, which are the deployment's own pods, the operator, or the chart's scrapers.
- Pods that clients call are never selected. So runtime pods have a policy only behind a gateway, and the gateway has
  none. Ranks do not rely on a policy: they listen on loopback, or authenticate each other.
"""

from collections.abc import Iterable

from specfleet_api.pod import ADMIN_PORT, GRPC_PORT, HTTP_PORT, POOL_PORT, REVISION_LABEL
from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import (
    GROUP_LABEL,
    POOL_LABEL,
    STAGE_LABEL,
    deployment_selector,
    gateway_selector,
    job_pod_selector,
)
from specfleet_operator.kube.names import (
    dns_label,
    pods_service_name,
    pool_policy_name,
    pool_service_name,
    ranks_service_name,
    runtime_policy_name,
)
from specfleet_operator.kube.ownership import owned_metadata
from specfleet_operator.manifests.common import istio
from specfleet_operator.manifests.common.merge import strategic_merge
from specfleet_operator.revisions import ResolvedPool, ResolvedRevision

OPERATOR_LABELS = {"app.kubernetes.io/name": "specfleet-operator"}  # The chart puts these on the operator's pods.
NETWORK_COMPONENT_LABELS = {"app.kubernetes.io/component": "network"}
FIRST_STAGE_LABELS = {STAGE_LABEL: "0"}
H2C = "kubernetes.io/h2c"  # HTTP/2 without TLS.


def is_network_component(obj: JsonObject) -> bool:
    """True for the headless Services and the policies, and false for the Service that clients call."""
    return NETWORK_COMPONENT_LABELS.items() <= obj["metadata"].get("labels", {}).items()


def _network_component_metadata(resource: JsonObject, name: str) -> JsonObject:
    return strategic_merge(owned_metadata(resource), {"name": name, "labels": NETWORK_COMPONENT_LABELS})


def client_service(resource: JsonObject, selector: dict[str, str], *, uses_tls: bool) -> JsonObject:
    ports = [
        _client_port("http", HTTP_PORT, app_protocol="https" if uses_tls else "http"),
        _client_port("grpc", GRPC_PORT, app_protocol="https" if uses_tls else H2C),
    ]
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owned_metadata(resource) | {"name": dns_label(resource["metadata"]["name"])},
        "spec": {"selector": selector, "ports": ports},
    }


def _client_port(name: str, port: int, app_protocol: str) -> JsonObject:
    return {"name": name, "port": port, "targetPort": name, "protocol": "TCP", "appProtocol": app_protocol}


def headless_services(
    resource: JsonObject, revisions: Iterable[ResolvedRevision], pools: Iterable[ResolvedPool], config: OperatorConfig
) -> list[JsonObject]:
    """One Service gives the first stage of every pipeline group a DNS name, and each draft pool has another."""
    deployment = resource["metadata"]["name"]
    services = []
    if any(_has_pipeline(resolved) for resolved in revisions):
        # The stages have to find the first one before any of them can be ready.
        spec: JsonObject = {"publishNotReadyAddresses": True}
        services.append(_headless_service(resource, ranks_service_name(deployment), FIRST_STAGE_LABELS, spec))

    # Istio routes HTTP by its Host header, and so would not recognize a call to a pod's address.
    pool_protocol = "tcp" if istio.is_enabled(config) else H2C
    for pool in pools:
        labels = {POOL_LABEL: pool.name}
        if pool.stages > 1:
            labels |= FIRST_STAGE_LABELS
        spec = {"ports": [{"name": "pool", "port": POOL_PORT, "protocol": "TCP", "appProtocol": pool_protocol}]}
        services.append(_headless_service(resource, pool_service_name(deployment, pool.name), labels, spec))
    return services


def pods_service(resource: JsonObject) -> JsonObject:
    """Makes the runtime pods' addresses known to Istio, so that the gateway and Jobs call them with mutual TLS.

    Nothing looks up its name. Its ports name no protocol, because Istio routes a port that is declared as HTTP by the
    Host header alone. Where it selects the same pod as the clients' Service, the older of the two sets the protocol.
    """
    ports = [{"name": f"port{port}", "port": port, "protocol": "TCP"} for port in (HTTP_PORT, GRPC_PORT)]
    spec = {"publishNotReadyAddresses": True, "ports": ports}
    return _headless_service(resource, pods_service_name(resource["metadata"]["name"]), {}, spec)


def _has_pipeline(resolved: ResolvedRevision) -> bool:
    return resolved.stages > 1 or (resolved.pool is not None and resolved.pool.stages > 1)


def _headless_service(resource: JsonObject, name: str, pod_labels: dict[str, str], spec: JsonObject) -> JsonObject:
    selector = deployment_selector(resource["metadata"]["name"]) | pod_labels
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _network_component_metadata(resource, name),
        "spec": {"clusterIP": "None", "selector": selector, **spec},
    }


def runtime_policy(resource: JsonObject, config: OperatorConfig, *, shares_drafter: bool = False) -> JsonObject:
    """Keeps clients from bypassing the gateway."""
    deployment = resource["metadata"]["name"]
    gateway = {"podSelector": {"matchLabels": gateway_selector(deployment)}}
    jobs = {"podSelector": {"matchLabels": job_pod_selector(deployment)}}
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": config.operator_namespace}},
        "podSelector": {"matchLabels": OPERATOR_LABELS},
    }
    rules = [
        _ingress_rule([gateway, jobs], HTTP_PORT, GRPC_PORT),
        _ingress_rule([gateway, operator, *config.scrapers], ADMIN_PORT),
    ]
    if shares_drafter:
        rules.append(_ingress_rule([{"podSelector": _pods_with_labels(resource, REVISION_LABEL)}], ADMIN_PORT))
    return _policy(resource, runtime_policy_name(deployment), REVISION_LABEL, rules)


def pool_policy(resource: JsonObject, config: OperatorConfig) -> JsonObject:
    runtimes = {"podSelector": _pods_with_labels(resource, REVISION_LABEL)}
    rules = [_ingress_rule([runtimes], POOL_PORT), _ingress_rule(config.scrapers, ADMIN_PORT)]
    return _policy(resource, pool_policy_name(resource["metadata"]["name"]), POOL_LABEL, rules)


def _policy(resource: JsonObject, name: str, pod_label: str, rules: list[JsonObject]) -> JsonObject:
    """A policy over those of the deployment's pods that have `pod_label`."""
    # The stages of a pipeline reach each other on ephemeral ports, so all ports are open between them.
    between_stages = _ingress_rule([{"podSelector": _pods_with_labels(resource, pod_label, GROUP_LABEL)}])
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": _network_component_metadata(resource, name),
        "spec": {
            "podSelector": _pods_with_labels(resource, pod_label),
            "policyTypes": ["Ingress"],
            # A rule without peers is left out, because Kubernetes would take it to admit everybody.
            "ingress": [rule for rule in (*rules, between_stages) if rule["from"]],
        },
    }


def _pods_with_labels(resource: JsonObject, *labels: str) -> JsonObject:
    return {
        "matchLabels": deployment_selector(resource["metadata"]["name"]),
        "matchExpressions": [{"key": label, "operator": "Exists"} for label in labels],
    }


def _ingress_rule(peers: list[JsonObject], *ports: int) -> JsonObject:
    """A rule without ports opens all of them."""
    rule = {"from": peers}
    if ports:
        rule["ports"] = [{"port": port, "protocol": "TCP"} for port in ports]
    return rule
