"""Builds one deployment's snapshots."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic import ValidationError

from specfleet_api.orders import ANNOTATIONS
from specfleet_api.pod import DEPLOYMENT_LABEL, REVISION_LABEL
from specfleet_api.resource import PLURAL, Spec
from specfleet_api.status import Cause, Status
from specfleet_operator.act import gateway, golden
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.gates import EDITION_ANNOTATION, GATEWAY_LABEL, GOLDEN_LABEL, Front
from specfleet_operator.kube import Body, Kube
from specfleet_operator.labels import POOL_LABEL, SERVING_LABEL, inherits, label_value, owns, short_name
from specfleet_operator.observe import gates, groups
from specfleet_operator.observe.pods import is_ready
from specfleet_operator.observe.scraper import Scraper
from specfleet_operator.revisions import (
    FINDINGS_ANNOTATION,
    MEMORY_ANNOTATION,
    Blueprint,
    Findings,
    Memory,
    Record,
    revision_of,
)
from specfleet_operator.series import Series
from specfleet_operator.snapshot import Snapshot

PROBES = "probes"  # among the refusals, whose other keys are revisions and pools
LISTED = ("services", "networkpolicies")  # kinds of which a deployment has as many as it needs
Note = TypeVar("Note", Findings, Memory)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Objects:
    """A deployment as the API server last showed it."""

    resource: Body
    spec: Spec
    status: Status
    revision: str
    pods: dict[str, Body]  # the target's, by name, less those that are terminating
    replicas: dict[str, list[Body]]  # the same pods, by replica
    pool: dict[str, list[Body]]  # the draft pools' pods, by replica
    terminating: int
    records: dict[str, Record]
    service: Body | None
    budget: Body | None
    jobs: set[str]
    listed: dict[str, dict[str, Body]]  # by kind and name, with those that are not ours
    inherited: list[str]  # the paths of children that are still to be adopted
    gateway_pods: list[Body] = field(default_factory=list)  # terminating ones too
    golden_pods: list[Body] = field(default_factory=list)

    def is_ours(self, child: Body) -> bool:
        return _is_ours(self.resource, child)

    def ours(self, plural: str) -> list[Body]:
        return [child for child in self.listed.get(plural, {}).values() if self.is_ours(child)]

    def golden_jobs(self) -> list[Body]:
        return [
            job
            for job in self.listed.get("jobs", {}).values()
            if gates.is_golden(job)
            and "deletionTimestamp" not in job["metadata"]
            and (self.is_ours(job) or any(owns(nightly, job) for nightly in self.ours("cronjobs")))
        ]


def _is_ours(resource: Body, child: Body) -> bool:
    return owns(resource, child) or inherits(resource, child)


def _note(metadata: Body, key: str, kind: type[Note]) -> Note | None:
    """Anyone can edit an annotation. A damaged one must not stop a rollback, and is written afresh."""
    try:
        return kind.model_validate_json(text) if (text := metadata.get("annotations", {}).get(key)) else None
    except ValidationError:
        log.warning("The annotation %s of %s is damaged, and is ignored", key, metadata["name"])
        return None


def _record(body: Body) -> Record:
    return Record(
        name=body["metadata"]["name"],
        blueprint=Blueprint.model_validate(body["data"]),
        findings=_note(body["metadata"], FINDINGS_ANNOTATION, Findings),
        memory=_note(body["metadata"], MEMORY_ANNOTATION, Memory),
    )


def _records(bodies: list[Body]) -> dict[str, Record]:
    """A restore may bring back a second record of a revision. The one that knows more wins."""
    found = [(body["metadata"]["labels"][REVISION_LABEL], _record(body)) for body in bodies]
    return dict(sorted(found, key=lambda pair: (bool(pair[1].memory), bool(pair[1].findings), pair[1].name)))


def _essentials(pod: Body) -> Body:
    return {"metadata": pod["metadata"], "spec": {"nodeName": pod["spec"].get("nodeName")}, "status": pod["status"]}


def _by_name(children: list[Body]) -> dict[str, Body]:
    return {child["metadata"]["name"]: child for child in children}


def _optional(spec: Spec, status: Status) -> list[str]:
    """The kinds that are listed only for a deployment that uses them, or has until now."""
    checked = spec.golden or status.golden or status.condition("GoldenPassed")
    uses = {
        "deployments": spec.gateway or status.gateway,
        "poddisruptionbudgets": spec.gateway or status.gateway,
        "cronjobs": checked,
        "jobs": checked or spec.rollout.probes or (status.rollout and status.rollout.probing),
    }
    return [plural for plural, used in uses.items() if used]


async def fetch(kube: Kube, name: str) -> Objects | None:
    """Asks the API server and no cache, so a decision sees the last one's writes and no missed event can mislead it."""
    selector = f"{DEPLOYMENT_LABEL}={label_value(name)}"
    resource, service, budget, (pods, records, *lists) = await asyncio.gather(
        kube.get(f"{PLURAL}/{name}"),
        kube.get(f"services/{short_name(name)}"),
        kube.get(f"poddisruptionbudgets/{short_name(name)}"),
        asyncio.gather(*(kube.select(plural, selector) for plural in ("pods", "controllerrevisions", *LISTED))),
    )
    if resource is None or "deletionTimestamp" in resource["metadata"]:
        return None
    spec, status = Spec.model_validate(resource["spec"]), Status.model_validate(resource.get("status", {}))
    listed = dict(zip(LISTED, lists, strict=True))
    listed |= {plural: await kube.select(plural, selector) for plural in _optional(spec, status)}
    gateway_pods, golden_pods = [
        await kube.select("pods", f"{label}={label_value(name)}") if listed.get(plural) else []
        for plural, label in (("deployments", GATEWAY_LABEL), ("jobs", GOLDEN_LABEL))
    ]
    probes = [job for job in listed.get("jobs", ()) if _is_ours(resource, job) and not gates.is_golden(job)]
    ours = [pod for pod in pods if _is_ours(resource, pod)]
    staying = [_essentials(pod) for pod in ours if "deletionTimestamp" not in pod["metadata"]]
    targets = [pod for pod in staying if POOL_LABEL not in pod["metadata"]["labels"]]
    found = {"pods": pods, "controllerrevisions": records, "poddisruptionbudgets": [budget] if budget else []} | listed
    return Objects(
        resource=resource,
        spec=spec,
        status=status,
        revision=revision_of(resource["spec"]),
        pods=_by_name(targets),
        replicas=groups.by_replica(targets),
        pool=groups.by_replica(pod for pod in staying if POOL_LABEL in pod["metadata"]["labels"]),
        terminating=len(ours) - len(staying),
        records=_records([record for record in records if _is_ours(resource, record)]),
        service=service,
        budget=budget,
        jobs={job["metadata"]["name"] for job in probes if "deletionTimestamp" not in job["metadata"]},
        listed={plural: _by_name(children) for plural, children in listed.items()},
        inherited=[
            f"{plural}/{child['metadata']['name']}"
            for plural, children in found.items()
            for child in children
            if inherits(resource, child) and plural != "jobs"
        ],
        gateway_pods=gates.pods_of(gateway.name_of(resource), gateway_pods),
        golden_pods=[_essentials(pod) for pod in golden_pods],
    )


def _conflict(objects: Objects) -> Cause | None:
    if objects.service is None or objects.is_ours(objects.service):
        return None
    name = objects.service["metadata"]["name"]
    return Cause(reason="NameConflict", message=f"A Service named {name} exists and belongs to something else.")


def _newer_images(records: dict[str, Record], config: RuntimeConfig) -> dict[str, str]:
    return {
        revision: image
        for revision, record in records.items()
        if (source := record.blueprint.chart_image)
        and (image := getattr(config, source)) != record.blueprint.runtime["image"]
    }


def _front(objects: Objects, config: RuntimeConfig) -> Front:
    pods = gateway.pod_template(
        objects.resource["metadata"]["name"], objects.spec, objects.status, objects.records, config
    )
    edition = pods["metadata"]["annotations"][EDITION_ANNOTATION] if pods else None
    service, deployment = None if _conflict(objects) else objects.service, next(iter(objects.ours("deployments")), None)
    return gates.front(service, objects.ours("networkpolicies"), deployment, objects.gateway_pods, edition)


class Observer:
    def __init__(self, scraper: Scraper, config: RuntimeConfig) -> None:
        self._config = config
        self._scraper = scraper
        self._left: dict[str, float] = {}  # a new leader starts these clocks again, which only lengthens a drain

    async def read(self, objects: Objects) -> None:
        pods = [(name, pod) for name, pod in objects.pods.items() if name in objects.replicas]
        await self._scraper.read(
            {n: pod["status"]["podIP"] for n, pod in pods if is_ready(pod) and "podIP" in pod["status"]}
        )

    def snapshot(self, objects: Objects, refusals: dict[str, Cause], now: float) -> Snapshot:
        pods, metadata = objects.pods.items(), objects.resource["metadata"]
        self._scraper.keep(set(objects.pods))
        out = [name for name, pod in pods if pod["metadata"]["labels"].get(SERVING_LABEL) == "false"]
        self._left = {name: self._left.get(name, now) for name in out}
        annotations = metadata.get("annotations", {})
        return Snapshot(
            generation=metadata["generation"],
            spec=objects.spec,
            revision=objects.revision,
            status=objects.status,
            replicas=tuple(
                groups.replica(members, self._scraper.series(name), self._left.get(name))
                for name, members in objects.replicas.items()
            ),
            pool=tuple(groups.replica(members, Series(), None) for members in objects.pool.values()),
            records=objects.records,
            orders={verb: annotations[key] for verb, key in ANNOTATIONS.items() if key in annotations},
            terminating=objects.terminating,
            conflict=_conflict(objects),
            refusals=refusals,
            probe_refusal=refusals.get(PROBES),
            newer_images=_newer_images(objects.records, self._config),
            name=metadata["name"],
            front=_front(objects, self._config),
            golden_runs=tuple(gates.run(job, objects.golden_pods) for job in objects.golden_jobs()),
            golden_edition=golden.edition(objects.spec.golden) if objects.spec.golden else "",
            golden_scheduled=bool(objects.ours("cronjobs")),
        )

    def close(self) -> None:
        self._scraper.keep(set())
