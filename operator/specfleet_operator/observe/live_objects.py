"""Fetches a SpeculativeDeployment and the objects that it owns.

Reads go to the API server, and not to a cache that the watches fill. A decision therefore always sees the writes of the
one before, and a missed watch event cannot mislead it.
"""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import TypeVar

from pydantic import ValidationError

from specfleet_api.pod import REVISION_LABEL
from specfleet_api.resource import PLURAL, Spec
from specfleet_api.status import Status
from specfleet_operator.kube.client import JsonObject, KubeClient
from specfleet_operator.kube.labels import (
    GOLDEN_LABEL,
    POOL_LABEL,
    deployment_selector,
    format_selector,
    gateway_selector,
    golden_selector,
)
from specfleet_operator.kube.names import dns_label, gateway_name
from specfleet_operator.kube.ownership import is_managed_by, is_owned_by, is_terminating, should_adopt
from specfleet_operator.manifests.pod_requests import cache_volume
from specfleet_operator.observe.pods import has_ended, is_stuck_terminating
from specfleet_operator.observe.replicas import group_by_replica
from specfleet_operator.revision_diff import flatten_spec
from specfleet_operator.revisions import (
    FINDINGS_ANNOTATION,
    STATUS_BACKUP_ANNOTATION,
    ResolvedRevision,
    RevisionFindings,
    RevisionRecord,
    StatusBackup,
    revision_of,
)

ObjectsByKind = dict[str, dict[str, JsonObject]]  # By the kind's plural, and then by name.
RecordAnnotation = TypeVar("RecordAnnotation", RevisionFindings, StatusBackup)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LiveObjects:
    """A deployment as the API server last showed it."""

    resource: JsonObject
    spec: Spec
    status: Status
    revision: str  # The revision that the spec describes.
    spec_fields: dict[str, str]  # See `revision_diff.flatten_spec`.
    records: dict[str, RevisionRecord]  # By revision.

    # Terminating pods are left out of these three.
    pods: dict[str, JsonObject]  # The runtime's pods, by name.
    replicas: dict[str, list[JsonObject]]  # The same pods, by the name of their replica.
    pool_replicas: dict[str, list[JsonObject]]  # The draft pools' pods, by the name of their replica.
    num_terminating: int
    terminating_pods: list[JsonObject]  # Those of the runtime.

    gateway_pods: list[JsonObject]  # These include terminating pods, which need routes until they are gone.
    golden_pods: list[JsonObject]
    by_kind: ObjectsByKind  # Every other kind. Some of these objects may belong to someone else.
    orphan_paths: list[str]  # The objects that are still to be adopted.

    @property
    def name(self) -> str:
        return self.resource["metadata"]["name"]

    @property
    def service(self) -> JsonObject | None:
        """The Service that has the name that clients use, whoever owns it."""
        return self.by_kind["services"].get(dns_label(self.name))

    def is_ours(self, obj: JsonObject) -> bool:
        return is_managed_by(obj, self.resource)

    def owned(self, plural: str) -> list[JsonObject]:
        return [obj for obj in self.by_kind[plural].values() if self.is_ours(obj)]

    def revision_of_pod(self, pod_name: str) -> str:
        return self.pods[pod_name]["metadata"]["labels"].get(REVISION_LABEL, "")

    def probe_job_names(self) -> set[str]:
        jobs = [job for job in self.owned("jobs") if not _is_golden(job) and not is_terminating(job)]
        return {job["metadata"]["name"] for job in jobs}

    def golden_jobs(self) -> list[JsonObject]:
        """Those that the operator created, and those that its CronJob did."""
        cron_jobs = self.owned("cronjobs")
        jobs = [job for job in self.by_kind["jobs"].values() if _is_golden(job) and not is_terminating(job)]
        return [job for job in jobs if self.is_ours(job) or any(is_owned_by(job, owner) for owner in cron_jobs)]


async def fetch_live_objects(kube: KubeClient, name: str) -> LiveObjects | None:
    """Returns None if the resource is gone or is being deleted."""
    selector = format_selector(deployment_selector(name))
    resource, service, budget, all_pods, all_revisions = await asyncio.gather(
        kube.get(f"{PLURAL}/{name}"),
        kube.get(f"services/{dns_label(name)}"),
        kube.get(f"poddisruptionbudgets/{dns_label(name)}"),
        kube.list_objects("pods", selector),
        kube.list_objects("controllerrevisions", selector),
    )
    if resource is None or is_terminating(resource):
        return None

    spec = Spec.model_validate(resource["spec"])
    status = Status.model_validate(resource.get("status", {}))
    records = _parse_records([obj for obj in all_revisions if is_managed_by(obj, resource)])

    by_kind = await _list_kinds_in_use(kube, selector, spec, status, records)
    # These two were fetched by name, because someone else's object may have the name without our label.
    if service:
        by_kind["services"].setdefault(dns_label(name), service)
    if budget:
        by_kind["poddisruptionbudgets"].setdefault(dns_label(name), budget)

    our_pods = [pod for pod in _without_stuck(all_pods) if is_managed_by(pod, resource)]
    staying_pods = [_trim_pod(pod) for pod in our_pods if not is_terminating(pod)]
    runtime_pods = [pod for pod in staying_pods if POOL_LABEL not in pod["metadata"]["labels"]]
    pool_pods = [pod for pod in staying_pods if POOL_LABEL in pod["metadata"]["labels"]]
    everything = {"pods": _by_name(all_pods), "controllerrevisions": _by_name(all_revisions)} | by_kind

    return LiveObjects(
        resource=resource,
        spec=spec,
        status=status,
        revision=revision_of(resource["spec"]),
        spec_fields=flatten_spec(resource["spec"]),
        records=records,
        pods=_by_name(runtime_pods),
        replicas=group_by_replica(runtime_pods),
        pool_replicas=group_by_replica(pool_pods),
        num_terminating=len(our_pods) - len(staying_pods),
        terminating_pods=[
            pod for pod in our_pods if is_terminating(pod) and POOL_LABEL not in pod["metadata"]["labels"]
        ],
        gateway_pods=await _list_gateway_pods(kube, name) if by_kind["deployments"] else [],
        golden_pods=await _list_golden_pods(kube, name) if by_kind["jobs"] else [],
        by_kind=by_kind,
        orphan_paths=_orphan_paths(resource, everything),
    )


async def _list_kinds_in_use(
    kube: KubeClient, selector: str, spec: Spec, status: Status, records: dict[str, RevisionRecord]
) -> ObjectsByKind:
    """To save requests, a kind is listed only if the deployment uses it, or may have objects of it left to delete."""
    has_gateway = spec.gateway or status.gateway
    has_golden = spec.golden or status.golden or status.condition("GoldenPassed")
    has_probes = spec.rollout.probes or (status.rollout and status.rollout.probing)
    has_ranks_or_pool = any(record.resolved.sharded or record.resolved.pool for record in records.values())
    in_use = {
        "services": has_ranks_or_pool or has_gateway or has_golden or has_probes,
        "networkpolicies": has_ranks_or_pool or has_gateway,
        "deployments": has_gateway,
        "poddisruptionbudgets": has_gateway,
        "cronjobs": has_golden,
        "jobs": has_golden or has_probes,
    }

    by_kind: ObjectsByKind = {}
    for plural, is_used in in_use.items():
        by_kind[plural] = _by_name(await kube.list_objects(plural, selector)) if is_used else {}
    return by_kind


async def _list_gateway_pods(kube: KubeClient, name: str) -> list[JsonObject]:
    # A Deployment owns its pods through ReplicaSets, whose names start with its own.
    replica_set_prefix = f"{gateway_name(name)}-"
    pods = []
    for pod in await kube.list_objects("pods", format_selector(gateway_selector(name))):
        owners = pod["metadata"].get("ownerReferences", ())
        if any(owner["name"].startswith(replica_set_prefix) for owner in owners) and not has_ended(pod):
            pods.append(pod)
    return pods


def _without_stuck(pods: list[JsonObject]) -> list[JsonObject]:
    now = time.time()
    return [pod for pod in pods if not is_stuck_terminating(pod, now)]


async def _list_golden_pods(kube: KubeClient, name: str) -> list[JsonObject]:
    pods = await kube.list_objects("pods", format_selector(golden_selector(name)))
    return [_trim_pod(pod) for pod in pods]


def _orphan_paths(resource: JsonObject, by_kind: ObjectsByKind) -> list[str]:
    paths = []
    for plural, objects in by_kind.items():
        if plural != "jobs":
            paths += [f"{plural}/{name}" for name, obj in objects.items() if should_adopt(obj, resource)]
    return paths


def _parse_records(controller_revisions: list[JsonObject]) -> dict[str, RevisionRecord]:
    """A restore from backup may bring back a second record of a revision. The one that holds more is used."""

    def completeness(entry: tuple[str, RevisionRecord]) -> tuple[bool, bool, str]:
        _, record = entry
        return bool(record.status_backup), bool(record.findings), record.name

    entries = [(obj["metadata"]["labels"][REVISION_LABEL], _parse_record(obj)) for obj in controller_revisions]
    return dict(sorted(entries, key=completeness))  # Of two entries for one revision, the later wins.


def _parse_record(controller_revision: JsonObject) -> RevisionRecord:
    metadata = controller_revision["metadata"]
    return RevisionRecord(
        name=metadata["name"],
        resolved=ResolvedRevision.model_validate(controller_revision["data"]),
        findings=_parse_annotation(metadata, FINDINGS_ANNOTATION, RevisionFindings),
        status_backup=_parse_annotation(metadata, STATUS_BACKUP_ANNOTATION, StatusBackup),
    )


def _parse_annotation(metadata: JsonObject, key: str, model: type[RecordAnnotation]) -> RecordAnnotation | None:
    """Anyone can edit an annotation. A damaged one must not stop a rollback, so it is ignored and written again."""
    text = metadata.get("annotations", {}).get(key)
    if not text:
        return None
    try:
        return model.model_validate_json(text)
    except ValidationError:
        log.warning("The annotation %s of %s is damaged, and is ignored", key, metadata["name"])
        return None


def _trim_pod(pod: JsonObject) -> JsonObject:
    """Drops the parts of a pod's spec that nothing reads, since it stays in memory."""
    containers = [
        {"name": container["name"], "resources": container.get("resources", {})}
        for container in pod["spec"]["containers"]
    ]
    cache = cache_volume(pod["spec"])
    spec = {
        "nodeName": pod["spec"].get("nodeName"),
        "containers": containers,
        "volumes": [cache] if cache else [],
        "readinessGates": pod["spec"].get("readinessGates", []),
    }
    return {"metadata": pod["metadata"], "spec": spec, "status": pod["status"]}


def _by_name(objects: list[JsonObject]) -> dict[str, JsonObject]:
    return {obj["metadata"]["name"]: obj for obj in objects}


def _is_golden(job: JsonObject) -> bool:
    return GOLDEN_LABEL in job["metadata"].get("labels", {})
