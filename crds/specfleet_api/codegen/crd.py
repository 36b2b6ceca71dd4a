"""Builds the CustomResourceDefinition."""

import json

from specfleet_api.codegen.model_schema import JsonSchema, is_revision_field, model_schema
from specfleet_api.codegen.pod_schema import pod_template_schema
from specfleet_api.resource import GROUP, KIND, PLURAL, VERSION, Spec
from specfleet_api.status import Status

READY_CONDITION = '.status.conditions[?(@.type=="Ready")]'

# A column with priority 1 is shown only by `kubectl get -o wide`.
PRINTER_COLUMNS = [
    {"name": "Ready", "type": "string", "jsonPath": f"{READY_CONDITION}.status", "priority": 0},
    {"name": "K", "type": "integer", "jsonPath": ".status.k", "priority": 0},
    {"name": "Acceptance", "type": "number", "jsonPath": ".status.acceptanceRate", "priority": 0},
    {"name": "Speedup", "type": "number", "jsonPath": ".status.speedup", "priority": 0},
    {"name": "Revision", "type": "string", "jsonPath": ".status.stableRevision", "priority": 0},
    {"name": "Canary", "type": "string", "jsonPath": ".status.canaryRevision", "priority": 1},
    {"name": "Replicas", "type": "integer", "jsonPath": ".status.readyReplicas", "priority": 1},
    {"name": "Reason", "type": "string", "jsonPath": f"{READY_CONDITION}.reason", "priority": 1},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp", "priority": 0},
]
SCALE_SUBRESOURCE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.selector",
}
# Deleting the CRD would delete every deployment and its pods, so Helm and Argo CD are told never to.
KEEP_ANNOTATIONS = {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Prune=false,Delete=false"}


def custom_resource_definition() -> JsonSchema:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, "scale": SCALE_SUBRESOURCE},
        "additionalPrinterColumns": PRINTER_COLUMNS,
        "schema": {"openAPIV3Schema": _resource_schema()},
    }
    names = {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["specdep"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": KEEP_ANNOTATIONS},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }


def _resource_schema() -> JsonSchema:
    status = _to_structural(model_schema(Status), "status")
    # GitOps tools count a resource without a status as healthy. This default shows that no operator has seen it yet.
    status["default"] = {"observedGeneration": Status().observed_generation}
    return {
        "type": "object",
        "description": "A language model served with speculative decoding, adaptive draft depth and canary rollouts.",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": _to_structural(model_schema(Spec), "spec"),
            "status": status,
        },
    }


def _to_structural(node: JsonSchema, path: str) -> JsonSchema:
    """Converts a JSON Schema to a structural schema, the dialect of OpenAPI 3.0 that Kubernetes takes."""
    if path == "spec.podTemplate":
        return {"description": node["description"]} | pod_template_schema()
    node = {key: value for key, value in node.items() if key != "x-unit"}

    if path.startswith("status."):
        node.pop("default", None)
    elif is_revision_field(path) and "default" in node:
        # The API server must not fill it in (see REVISION_FIELDS), so only the description mentions it.
        default = node.pop("default")
        if default not in ({}, []):
            node["description"] += f" Default: {json.dumps(default)}."

    if "exclusiveMaximum" in node:  # In OpenAPI 3.0, this is a flag beside `maximum`.
        node |= {"maximum": node["exclusiveMaximum"], "exclusiveMaximum": True}

    if "properties" in node:
        properties = node["properties"]
        node["properties"] = {name: _to_structural(child, f"{path}.{name}") for name, child in properties.items()}
    for key in ("items", "additionalProperties"):
        if key in node:
            node[key] = _to_structural(node[key], path)
    return node
