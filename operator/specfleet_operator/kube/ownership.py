"""Owner references: which objects belong to a SpeculativeDeployment, and which it adopts."""

from collections.abc import Mapping
from typing import Any

from specfleet_api.pod import DEPLOYMENT_LABEL, OWNER_ANNOTATION
from specfleet_api.resource import GROUP, KIND, VERSION
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import deployment_selector
from specfleet_operator.kube.names import label_value


def object_reference(resource: JsonObject) -> JsonObject:
    metadata = resource["metadata"]
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "name": metadata["name"], "uid": metadata["uid"]}


def owned_metadata(resource: JsonObject) -> JsonObject:
    """The metadata that every object of the resource has.

    The resource's own labels are not copied. A GitOps tool would take such an object for one of its own, and prune it.
    """
    metadata = resource["metadata"]
    return {
        "labels": deployment_selector(metadata["name"]) | {"app.kubernetes.io/managed-by": "specfleet"},
        "annotations": {OWNER_ANNOTATION: metadata["uid"]},
        "ownerReferences": [object_reference(resource) | {"controller": True}],
    }


def is_terminating(obj: JsonObject) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def is_owned_by(obj: JsonObject, owner: JsonObject) -> bool:
    references = obj["metadata"].get("ownerReferences", ())
    return any(reference["uid"] == owner["metadata"]["uid"] for reference in references)


def should_adopt(obj: JsonObject, resource: JsonObject) -> bool:
    """Whether the object is an orphan of an earlier resource with the same name, as after a restore from backup.

    An object that a user detached from this very resource still has its uid in the annotation, and is left alone.
    """
    metadata = obj["metadata"]
    if metadata.get("ownerReferences") or is_terminating(obj):
        return False
    if metadata.get("labels", {}).get(DEPLOYMENT_LABEL) != label_value(resource["metadata"]["name"]):
        return False
    creator_uid = metadata.get("annotations", {}).get(OWNER_ANNOTATION)
    return creator_uid is not None and creator_uid != resource["metadata"]["uid"]


def is_managed_by(obj: JsonObject, resource: JsonObject) -> bool:
    return is_owned_by(obj, resource) or should_adopt(obj, resource)


def owner_name(metadata: Mapping[str, Any]) -> str:
    """The name of the resource that an object belongs to.

    The owner reference is preferred, because the label holds only a shortened form of a name of over 63 characters.
    """
    for reference in metadata.get("ownerReferences", ()):
        if reference["kind"] == KIND:
            return reference["name"]
    return metadata.get("labels", {}).get(DEPLOYMENT_LABEL, "")
