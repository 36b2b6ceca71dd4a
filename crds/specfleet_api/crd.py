"""Turns the typed resource into a CustomResourceDefinition."""

import ast
import inspect
import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import ModelSchema

from specfleet_api.pod_schema import pod_template_schema
from specfleet_api.resource import GROUP, KIND, PLURAL, REVISION_FIELDS, VERSION, Spec
from specfleet_api.status import Status

Schema = dict[str, Any]

COLUMNS = [
    ("Ready", "string", '.status.conditions[?(@.type=="Ready")].status', 0),
    ("K", "integer", ".status.k", 0),
    ("Acceptance", "number", ".status.acceptanceRate", 0),
    ("Revision", "string", ".status.stableRevision", 0),
    ("Canary", "string", ".status.canaryRevision", 1),
    ("Replicas", "integer", ".status.readyReplicas", 1),
    ("Reason", "string", '.status.conditions[?(@.type=="Ready")].reason', 1),
    ("Age", "date", ".metadata.creationTimestamp", 0),
]


class _Describing(GenerateJsonSchema):
    """As pydantic's `use_attribute_docstrings`, which would parse the sources at the start of every program."""

    def model_schema(self, schema: ModelSchema) -> Schema:
        node, model = super().model_schema(schema), schema["cls"]
        for name, text in _docstrings(model):
            node["properties"][model.model_fields[name].alias]["description"] = text
        return node


def _docstrings(model: type[BaseModel]) -> Iterator[tuple[str, str]]:
    for ancestor in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        source = _classes(inspect.getfile(ancestor))[ancestor.__name__]
        for pair in pairwise(source.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    yield name, text


@cache
def _classes(file: str) -> dict[str, ast.ClassDef]:
    return {node.name: node for node in ast.parse(Path(file).read_bytes()).body if isinstance(node, ast.ClassDef)}


def schema_of(model: type[BaseModel]) -> Schema:
    """The model's JSON Schema with references inlined and optional fields unwrapped."""
    root = model.model_json_schema(schema_generator=_Describing)
    definitions = root.pop("$defs")

    def inline(node: Schema) -> Schema:
        node = {key: value for key, value in node.items() if key != "title" and value is not None}
        if isinstance(node.get("description"), str):
            node["description"] = " ".join(node["description"].split())
        if "anyOf" in node:
            return inline(node.pop("anyOf")[0] | node)
        if "$ref" in node:
            return inline(definitions[node.pop("$ref").rpartition("/")[2]] | node)
        if "properties" in node:
            node["properties"] = {name: inline(child) for name, child in node["properties"].items()}
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                node[key] = inline(node[key])
        return node

    return inline(root)


def makes_revision(path: str) -> bool:
    return any(f"{path}.".startswith(f"spec.{field}.") for field in REVISION_FIELDS)


def _structural(node: Schema, path: str) -> Schema:
    """The same schema in the dialect of OpenAPI 3.0 that Kubernetes takes."""
    node = {key: value for key, value in node.items() if key != "x-unit"}
    if path == "spec.podTemplate":
        return {"description": node["description"]} | pod_template_schema()
    if "default" in node and (makes_revision(path) or path.startswith("status.")):
        value = node.pop("default")
        if makes_revision(path) and value not in ({}, []):
            node["description"] += f" Default: {json.dumps(value)}."
    if "exclusiveMaximum" in node:
        node |= {"maximum": node["exclusiveMaximum"], "exclusiveMaximum": True}
    if "properties" in node:
        node["properties"] = {name: _structural(child, f"{path}.{name}") for name, child in node["properties"].items()}
    for key in ("items", "additionalProperties"):
        if key in node:
            node[key] = _structural(node[key], path)
    return node


def definition() -> Schema:
    # GitOps tools count a resource with no status as healthy, so one that the operator has not seen yet says so.
    unseen = {"default": {"observedGeneration": Status().observed_generation}}
    schema = {
        "type": "object",
        "description": "A language model served with speculative decoding, an adaptive K and judged rollouts.",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": _structural(schema_of(Spec), "spec"),
            "status": _structural(schema_of(Status), "status") | unseen,
        },
    }
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": [
            dict(zip(("name", "type", "jsonPath", "priority"), column, strict=True)) for column in COLUMNS
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    # Deleting the CRD would delete every deployment and its pods.
    keep = {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Prune=false,Delete=false"}
    names = {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["specdep"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": keep},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }
