"""The objects that a deployment owns."""

import math
from typing import get_args

from specfleet_api.pod import GRPC_PORT, HTTP_PORT, REVISION_LABEL
from specfleet_api.resource import CONTAINER, DisruptionBudget
from specfleet_api.settings import DrafterType
from specfleet_operator.act.merge import merge
from specfleet_operator.act.template import PRE_STOP
from specfleet_operator.kube import Body
from specfleet_operator.labels import SERVING_LABEL, child_metadata, serving_selector, short_name
from specfleet_operator.revisions import Blueprint, Record

SHUTDOWN = PRE_STOP + 7  # seconds that a pod needs on top of its requests


def grace_period(drain_timeout: float) -> int:
    return math.ceil(drain_timeout) + SHUTDOWN


def _pinned(arguments: list[str], record: Record) -> list[str]:
    """Pins each checkpoint to the commit that the revision's first pod loaded."""
    commits = record.findings.commits if record.findings else {}
    drafters = {
        f"--drafter={kind}:{name}": f"--drafter={kind}:{name}@{commit}"
        for name, commit in commits.items()
        for kind in get_args(DrafterType)
    }
    pinned = [drafters.get(argument.partition("@")[0], argument) for argument in arguments]
    if commit := commits.get(record.blueprint.model):
        return [*(argument for argument in pinned if not argument.startswith("--revision=")), f"--revision={commit}"]
    return pinned


def _of_revision(resource: Body, revision: str) -> Body:
    return merge(child_metadata(resource), {"labels": {REVISION_LABEL: revision}})


def pod(resource: Body, revision: str, record: Record, annotations: dict[str, str], drain_timeout: float) -> Body:
    template = record.blueprint.template
    arguments = record.blueprint.runtime["args"]
    if arguments[:1] == ["serve"]:  # a pod template may have replaced them
        arguments = [*_pinned(arguments, record), f"--drain-timeout={drain_timeout:g}"]
    stem = f"{short_name(resource['metadata']['name'])[:46]}-{revision}-"  # the API server cuts it at 58
    ours = {
        "metadata": merge(_of_revision(resource, revision), {"generateName": stem, "annotations": annotations}),
        "spec": {"containers": [{"name": CONTAINER, "args": arguments}]},
    }
    base = {"apiVersion": "v1", "kind": "Pod", "spec": {"terminationGracePeriodSeconds": grace_period(drain_timeout)}}
    made = merge(merge(base, template), ours)
    made["metadata"]["labels"].pop(SERVING_LABEL, None)  # or a pod template could put a canary straight into traffic
    return made


def kept_off(made: Body, node: str) -> Body:
    """The same pod, for any node but one. A node need match only one term, so each gets the condition."""
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = made["spec"].get("affinity", {}).get("nodeAffinity", {}).get(required, {}).get("nodeSelectorTerms") or [{}]
    away = {"key": "metadata.name", "operator": "NotIn", "values": [node]}
    terms = [term | {"matchFields": [*term.get("matchFields", ()), away]} for term in terms]
    return merge(made, {"spec": {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}})


def record(resource: Body, revision: str, blueprint: Blueprint) -> Body:
    metadata = resource["metadata"]
    # With the uid, since a namesake's records may not be collected yet.
    name = f"{short_name(metadata['name'])}-{revision}-{metadata['uid'][:5]}"
    return {
        "apiVersion": "apps/v1",
        "kind": "ControllerRevision",
        "metadata": _of_revision(resource, revision) | {"name": name},
        "revision": metadata["generation"],
        "data": blueprint.model_dump(by_alias=True, exclude_none=True),
    }


def service(resource: Body, tls: bool) -> Body:
    name = resource["metadata"]["name"]
    http, grpc = ("https", "https") if tls else ("http", "kubernetes.io/h2c")
    ports = (("http", HTTP_PORT, http), ("grpc", GRPC_PORT, grpc))
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": child_metadata(resource) | {"name": short_name(name)},
        "spec": {
            "selector": serving_selector(name),
            "ports": [
                {"name": key, "port": port, "targetPort": key, "protocol": "TCP", "appProtocol": protocol}
                for key, port, protocol in ports
            ],
        },
    }


def budget(resource: Body, wanted: DisruptionBudget) -> Body:
    name = resource["metadata"]["name"]
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": child_metadata(resource) | {"name": short_name(name)},
        "spec": {
            "selector": {"matchLabels": serving_selector(name)},
            "maxUnavailable": wanted.max_unavailable,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",  # or a broken revision would block every drain
        },
    }


def has_drifted(live: Body, wanted: Body) -> bool:
    """Looks only at the fields that we set: a Service's type, node ports and the rest may be someone else's."""
    ports = live["spec"].get("ports", ())
    return (
        any(live["spec"].get(name) != value for name, value in wanted["spec"].items() if name != "ports")
        or any(
            not wanted["metadata"][kind].items() <= live["metadata"].get(kind, {}).items()
            for kind in ("labels", "annotations")
        )
        or not all(any(port.items() <= other.items() for other in ports) for port in wanted["spec"].get("ports", ()))
    )


def obstruction(live: Body, wanted: Body) -> Body | None:
    """A patch for the edits that an apply cannot undo, since it would leave the object invalid."""
    if "minAvailable" in live["spec"]:
        return {"spec": {"minAvailable": None}}
    # An apply merges ports by number, so a renumbered one would come back as a second of the same name.
    ours = {port["name"]: port for port in wanted["spec"].get("ports", ())}
    ports = live["spec"].get("ports", [])
    mended = [port | ours.get(port.get("name"), {}) for port in ports]
    if mended == ports:
        return None
    return {"metadata": {"resourceVersion": live["metadata"]["resourceVersion"]}, "spec": {"ports": mended}}
