"""Gives a pod the requests for memory and disk that the user has not set. `decide/health/pod_sizes.py` sizes them."""

from pathlib import PurePosixPath

from specfleet_api.pod import DISK_REQUEST_VARIABLE, MEMORY_REQUEST_VARIABLE, PodSize
from specfleet_api.resource import RUNTIME_CONTAINER
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import SIZE_ANNOTATION
from specfleet_operator.manifests.common.merge import strategic_merge
from specfleet_operator.revisions import runtime_container


def cache_volume(pod_spec: JsonObject) -> JsonObject:
    """The volume that models are downloaded to, or {}. A `podTemplate` may have moved them to one of its own."""
    container: JsonObject = next((each for each in pod_spec["containers"] if each["name"] == RUNTIME_CONTAINER), {})
    env = {variable["name"]: variable.get("value", "") for variable in container.get("env", ())}
    folder = PurePosixPath(env.get("HF_HUB_CACHE") or f"{env.get('HF_HOME', '')}/hub")

    volumes = {volume["name"]: volume for volume in pod_spec.get("volumes", ())}
    mounted = {PurePosixPath(mount["mountPath"]): mount["name"] for mount in container.get("volumeMounts", ())}
    name = next((mounted[path] for path in (folder, *folder.parents) if path in mounted), None)
    volume: JsonObject = volumes.get(name, {})
    return volume


def with_requests(pod: JsonObject, size: PodSize) -> JsonObject:
    """No limit is set, since an estimate that is too low must not kill a pod."""
    user_resources = _resources_set_by_user(pod)
    requests = {}
    variables = {MEMORY_REQUEST_VARIABLE: "", DISK_REQUEST_VARIABLE: ""}

    if "memory" not in user_resources:
        requests["memory"] = f"{size.memory_gib}Gi"
        variables[MEMORY_REQUEST_VARIABLE] = str(size.memory_gib)

    # The kubelet counts a download as the pod's ephemeral storage only in an emptyDir on the node's disk.
    empty_dir = cache_volume(pod["spec"]).get("emptyDir")
    is_cache_counted = empty_dir is not None and not empty_dir.get("medium")
    if is_cache_counted and "ephemeral-storage" not in user_resources:
        requests["ephemeral-storage"] = f"{size.disk_gib}Gi"
        variables[DISK_REQUEST_VARIABLE] = str(size.disk_gib)

    env = [{"name": name, "value": value} for name, value in variables.items()]
    container: JsonObject = {"name": RUNTIME_CONTAINER, "env": env}
    if requests:
        container["resources"] = {"requests": requests}
    annotations = {} if size == PodSize() else {SIZE_ANNOTATION: size.message}
    return strategic_merge(pod, {"metadata": {"annotations": annotations}, "spec": {"containers": [container]}})


def _resources_set_by_user(pod: JsonObject) -> set[str]:
    """A limit counts too, because Kubernetes takes it as the request. So do the resources of the pod as a whole."""
    names: set[str] = set()
    for resources in (runtime_container(pod).get("resources", {}), pod["spec"].get("resources", {})):
        names.update(resources.get("requests", ()), resources.get("limits", ()))
    return names
