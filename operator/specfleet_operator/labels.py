"""How the operator marks what is its own."""

from collections.abc import Mapping
from typing import Any

from specfleet_api.pod import DEPLOYMENT_LABEL
from specfleet_api.resource import GROUP, KIND, VERSION
from specfleet_operator.kube import Body

SERVING_LABEL = "specfleet.dev/serving"  # "true" in the Service, "false" after leaving it, absent before joining


def serving_selector(name: str) -> dict[str, str]:
    return {DEPLOYMENT_LABEL: name, SERVING_LABEL: "true"}


def reference(resource: Body) -> Body:
    metadata = resource["metadata"]
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "name": metadata["name"], "uid": metadata["uid"]}


def child_metadata(resource: Body) -> Body:
    """None of the parent's labels: a GitOps tool would take the child for one of its own, and prune it."""
    return {
        "labels": {DEPLOYMENT_LABEL: resource["metadata"]["name"], "app.kubernetes.io/managed-by": "specfleet"},
        "ownerReferences": [reference(resource) | {"controller": True}],
    }


def owns(resource: Body, child: Body) -> bool:
    return any(owner["uid"] == resource["metadata"]["uid"] for owner in child["metadata"].get("ownerReferences", ()))


def deployment_of(metadata: Mapping[str, Any]) -> str:
    """The name of a child's resource. Its label has only a stand-in for a name of over 63 characters."""
    owners = [owner["name"] for owner in metadata.get("ownerReferences", ()) if owner["kind"] == KIND]
    return owners[0] if owners else metadata.get("labels", {}).get(DEPLOYMENT_LABEL, "")
