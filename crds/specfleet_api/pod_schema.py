"""The schema of `podTemplate`, from the Kubernetes client's types, so that kubectl names a misspelt field there too."""

from typing import Any

from kubernetes.aio.client import models

from specfleet_api.parts import QUANTITY, rules
from specfleet_api.resource import CONTAINER
from specfleet_api.units import INT_OR_STRING

SCALARS: dict[str, dict[str, Any]] = {
    "str": {"type": "string"},
    "int": {"type": "integer"},
    "bool": {"type": "boolean"},
    "object": INT_OR_STRING,
}
QUANTITIES = {"limits", "requests", "overhead", "sizeLimit", "divisor"}  # the client calls these strings
OMITTED = {"ephemeralContainers"}  # cannot be set when a pod is made
KEYS = {"V1Container": "name", "V1EnvVar": "name", "V1ContainerPort": "containerPort"}  # that the operator reads


def _schema(kind: str, quantity: bool = False) -> dict[str, Any]:
    container, _, inner = kind.removesuffix("]").partition("[")
    if container.lower() == "list":
        return {"type": "array", "items": _schema(inner)}
    if container.lower() == "dict":
        return {"type": "object", "additionalProperties": _schema(inner.removeprefix("str, "), quantity)}
    if kind in SCALARS:
        return dict(QUANTITY if quantity else SCALARS[kind])
    model = getattr(models, kind)
    fields = {model.attribute_map[name]: inner for name, inner in model.openapi_types.items()}
    names = ("labels", "annotations") if kind == "V1ObjectMeta" else [name for name in fields if name not in OMITTED]
    schema = {"type": "object", "properties": {name: _schema(fields[name], name in QUANTITIES) for name in names}}
    return schema | ({"required": [KEYS[kind]]} if kind in KEYS else {})


def pod_template_schema() -> dict[str, Any]:
    """The template is a patch, so nothing is required but what identifies an item to merge."""
    schema = _schema("V1PodTemplateSpec")
    containers = schema["properties"]["spec"]["properties"]["containers"]
    containers["maxItems"] = 32
    containers["items"] |= rules(
        (
            f"self.name == '{CONTAINER}' || has(self.image)",
            f"Specfleet's container is named {CONTAINER}; any other needs an image",
        )
    )
    return schema
