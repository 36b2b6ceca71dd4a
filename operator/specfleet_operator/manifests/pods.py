"""Builds a runtime pod or a draft pool's pod from the template in a revision's record.

What may change during a revision's life is added here: annotations, the drain timeout, pinned commits and key files.
"""

import copy
from typing import get_args

from specfleet_api.learning import DRAFTER_DIR_VARIABLE
from specfleet_api.pod import REVISION_LABEL
from specfleet_api.resource import RUNTIME_CONTAINER
from specfleet_api.settings import DrafterType
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import (
    GROUP_LABEL,
    POOL_LABEL,
    SERVING_LABEL,
    STAGE_LABEL,
    STAGES_LABEL,
    deployment_selector,
)
from specfleet_operator.kube.names import dns_label, pool_service_name
from specfleet_operator.kube.ownership import owned_metadata
from specfleet_operator.manifests.common import api_keys
from specfleet_operator.manifests.common.autoscalers import eviction_annotations
from specfleet_operator.manifests.common.merge import strategic_merge
from specfleet_operator.manifests.common.pod_spec import find_env_var, grace_period_seconds, with_dead_node_tolerations
from specfleet_operator.revisions import ResolvedPool, RevisionRecord
from specfleet_serving.auth.key_sources import API_KEY_VARIABLE

# A pod template that set these could put a canary straight into traffic, or a pod into another's group.
RESERVED_LABELS = (SERVING_LABEL, REVISION_LABEL, POOL_LABEL, GROUP_LABEL, STAGE_LABEL, STAGES_LABEL)
# The API server cuts `generateName` at 58 characters, which must include a hash of ten and two dashes.
MAX_NAME_PREFIX_LENGTH = 46
POOL_NAME_SUFFIX = "-pool"
DRAFTERS_DIR = "/cache/drafters"  # Several deployments may share the volume.
REQUIRED_AFFINITY = "requiredDuringSchedulingIgnoredDuringExecution"


def runtime_pod(
    resource: JsonObject, revision: str, record: RevisionRecord, annotations: dict[str, str], drain_seconds: float
) -> JsonObject:
    resolved = record.resolved
    prefix = dns_label(resource["metadata"]["name"])[:MAX_NAME_PREFIX_LENGTH]
    pod = _pod_from_template(
        resource,
        resolved.template,
        generate_name=f"{prefix}-{revision}-",
        labels={REVISION_LABEL: revision},
        drain_seconds=drain_seconds,
    )
    container: JsonObject = {"name": RUNTIME_CONTAINER, "args": _runtime_arguments(resource, record, drain_seconds)}
    pod = strategic_merge(pod, {"metadata": {"annotations": annotations}, "spec": {"containers": [container]}})

    # Every pod gets this, since learning may be turned on while it runs.
    if not find_env_var(resolved.runtime, DRAFTER_DIR_VARIABLE):
        metadata = resource["metadata"]
        folder = f"{DRAFTERS_DIR}/{metadata.get('namespace', 'default')}/{metadata['name']}"
        container = {"name": RUNTIME_CONTAINER, "env": [{"name": DRAFTER_DIR_VARIABLE, "value": folder}]}
        pod = strategic_merge(pod, {"spec": {"containers": [container]}})

    # A sidecar may write the user's own key file, and a second copy of its volume would not hold what it writes.
    if not api_keys.has_user_key_file(resolved):
        keys = api_keys.key_volume(resolved)
        pod["spec"] = api_keys.mount_keys(pod["spec"], RUNTIME_CONTAINER, API_KEY_VARIABLE, keys)
    return pod


def pool_pod(resource: JsonObject, pool: ResolvedPool) -> JsonObject:
    prefix = dns_label(resource["metadata"]["name"])[: MAX_NAME_PREFIX_LENGTH - len(POOL_NAME_SUFFIX)]
    pod = _pod_from_template(
        resource,
        pool.template,
        generate_name=f"{prefix}{POOL_NAME_SUFFIX}-{pool.name}-",
        labels={POOL_LABEL: pool.name},
        drain_seconds=0,
    )
    # The target model serves without its pool, so an autoscaler may always evict it.
    annotations = eviction_annotations(pool.template, is_protected=False)
    pod["metadata"]["annotations"] |= {key: value for key, value in annotations.items() if value}
    return pod


def exclude_node(pod: JsonObject, node: str) -> JsonObject:
    """Returns the pod with a node affinity that keeps it off that node."""
    required = pod["spec"].get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED_AFFINITY, {})
    terms = required.get("nodeSelectorTerms") or [{}]

    # A node has to match only one of the terms, so every term gets the condition.
    not_this_node = {"key": "metadata.name", "operator": "NotIn", "values": [node]}
    terms = [term | {"matchFields": [*term.get("matchFields", ()), not_this_node]} for term in terms]
    affinity = {"nodeAffinity": {REQUIRED_AFFINITY: {"nodeSelectorTerms": terms}}}
    return strategic_merge(pod, {"spec": {"affinity": affinity}})


def _pod_from_template(
    resource: JsonObject, template: JsonObject, *, generate_name: str, labels: dict[str, str], drain_seconds: float
) -> JsonObject:
    default_spec = {"terminationGracePeriodSeconds": grace_period_seconds(drain_seconds)}
    pod = strategic_merge({"apiVersion": "v1", "kind": "Pod", "spec": default_spec}, template)
    pod = strategic_merge(pod, {"metadata": owned_metadata(resource)})
    pod = copy.deepcopy(pod)  # The edits below must not reach the record's template.
    pod["spec"] = with_dead_node_tolerations(pod["spec"])

    metadata = pod["metadata"]
    metadata["generateName"] = generate_name
    allowed_labels = {key: value for key, value in metadata["labels"].items() if key not in RESERVED_LABELS}
    metadata["labels"] = allowed_labels | labels

    # Each revision or pool spreads by itself. Otherwise the pods that it replaces could crowd it onto one node.
    # `matchLabelKeys` would say the same, but the API server then refuses the pod when it is restored from a backup.
    own_selector = deployment_selector(resource["metadata"]["name"])
    for constraint in pod["spec"].get("topologySpreadConstraints", ()):
        if constraint.get("labelSelector") == {"matchLabels": own_selector} and "matchLabelKeys" not in constraint:
            constraint["labelSelector"] = {"matchLabels": own_selector | labels}

    # Without this, status could give only the exit code of a user's container that fails.
    for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
        container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    return pod


def _runtime_arguments(resource: JsonObject, record: RevisionRecord, drain_seconds: float) -> list[str]:
    arguments = record.resolved.runtime["args"]
    if arguments[:1] == ["serve"]:  # The user's pod template may have replaced the arguments.
        arguments = [*_pin_commits(arguments, record), f"--drain-timeout={drain_seconds:g}"]

    if record.resolved.pool:
        metadata = resource["metadata"]
        service = pool_service_name(metadata["name"], record.resolved.pool.name)
        arguments = [*arguments, f"--draft-pool={service}.{metadata['namespace']}.svc"]
    return arguments


def _pin_commits(arguments: list[str], record: RevisionRecord) -> list[str]:
    """Pins the model, its adapter and each drafter to the hub commit that the revision's first pod loaded."""
    commits = record.findings.commits if record.findings else {}

    pinned_drafters = {}
    for name, commit in commits.items():
        for drafter_type in get_args(DrafterType):
            unpinned = f"--drafter={drafter_type}:{name}"
            pinned_drafters[unpinned] = f"{unpinned}@{commit}"
    arguments = [pinned_drafters.get(argument.partition("@")[0], argument) for argument in arguments]

    names_by_flag = {"--revision": record.resolved.model}
    for argument in arguments:
        if argument.startswith("--adapter="):
            names_by_flag["--adapter-revision"] = argument.removeprefix("--adapter=")
    for flag, name in names_by_flag.items():
        if name in commits:
            arguments = [argument for argument in arguments if not argument.startswith(f"{flag}=")]
            arguments.append(f"{flag}={commits[name]}")
    return arguments
