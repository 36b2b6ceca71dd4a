"""The PodDisruptionBudgets over the serving replicas and over the gateway."""

from specfleet_api.resource import DisruptionBudgetSpec
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import (
    SERVING_LABEL,
    SERVING_LATER_STAGE,
    deployment_selector,
    gateway_selector,
    serving_selector,
)
from specfleet_operator.kube.names import dns_label, gateway_name
from specfleet_operator.kube.ownership import owned_metadata


def runtime_budget(resource: JsonObject, budget: DisruptionBudgetSpec, replica_sizes: list[int]) -> JsonObject:
    """`replica_sizes` has the number of pods in each replica that should serve.

    Kubernetes counts pods, but evicting any pod of a pipeline group takes down the whole replica. The budget therefore
    allows only as many pods to be unavailable as replicas may be. The remaining pods of a broken group are unready, and
    so hold back further evictions.
    """
    name = resource["metadata"]["name"]
    spec: JsonObject
    if any(size > 1 for size in replica_sizes):
        is_serving = {"key": SERVING_LABEL, "operator": "In", "values": ["true", SERVING_LATER_STAGE]}
        spec = {
            "selector": {"matchLabels": deployment_selector(name), "matchExpressions": [is_serving]},
            "minAvailable": max(sum(replica_sizes) - budget.max_unavailable, 0),
        }
    else:
        spec = {"selector": {"matchLabels": serving_selector(name)}, "maxUnavailable": budget.max_unavailable}
    return _budget(resource, dns_label(name), spec)


def gateway_budget(resource: JsonObject, num_replicas: int) -> JsonObject:
    """With `maxUnavailable`, a pod on a dead node that outlived its ReplicaSet would block every eviction."""
    name = resource["metadata"]["name"]
    spec = {"selector": {"matchLabels": gateway_selector(name)}, "minAvailable": num_replicas - 1}
    return _budget(resource, gateway_name(name), spec)


def _budget(resource: JsonObject, name: str, spec: JsonObject) -> JsonObject:
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": owned_metadata(resource) | {"name": name},
        # Without this policy, the unready pods of a broken revision would block every node drain.
        "spec": spec | {"unhealthyPodEvictionPolicy": "AlwaysAllow"},
    }
