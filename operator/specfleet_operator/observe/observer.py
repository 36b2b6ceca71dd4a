"""Builds one deployment's snapshots."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from pydantic import ValidationError

from specfleet_api.orders import ANNOTATIONS
from specfleet_api.pod import DEPLOYMENT_LABEL, REVISION_LABEL
from specfleet_api.resource import PLURAL, Spec
from specfleet_api.status import Cause, Status
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.kube import Body, Kube
from specfleet_operator.labels import SERVING_LABEL, inherits, label_value, owns, short_name
from specfleet_operator.observe.pods import is_ready, replica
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
from specfleet_operator.snapshot import Snapshot

PROBES = "probes"  # among the refusals, whose other keys are revisions
Note = TypeVar("Note", Findings, Memory)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Objects:
    """A deployment as the API server last showed it."""

    resource: Body
    spec: Spec
    status: Status
    revision: str
    pods: dict[str, Body]  # by name, less those that are terminating
    terminating: int
    records: dict[str, Record]
    service: Body | None
    budget: Body | None
    jobs: set[str]
    inherited: list[str]  # the paths of children that are still to be adopted

    def is_ours(self, child: Body) -> bool:
        return _is_ours(self.resource, child)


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


async def fetch(kube: Kube, name: str) -> Objects | None:
    """Asks the API server and no cache, so a decision sees the last one's writes and no missed event can mislead it."""
    selector = f"{DEPLOYMENT_LABEL}={label_value(name)}"
    resource, pods, records, service, budget = await asyncio.gather(
        kube.get(f"{PLURAL}/{name}"),
        kube.select("pods", selector),
        kube.select("controllerrevisions", selector),
        kube.get(f"services/{short_name(name)}"),
        kube.get(f"poddisruptionbudgets/{short_name(name)}"),
    )
    if resource is None or "deletionTimestamp" in resource["metadata"]:
        return None
    spec, status = Spec.model_validate(resource["spec"]), Status.model_validate(resource.get("status", {}))
    may_probe = spec.rollout.probes or (status.rollout and status.rollout.probing)
    jobs = await kube.select("jobs", selector) if may_probe else []
    ours = [pod for pod in pods if _is_ours(resource, pod)]
    staying = {pod["metadata"]["name"]: _essentials(pod) for pod in ours if "deletionTimestamp" not in pod["metadata"]}
    found: dict[str, Sequence[Body | None]] = {
        "pods": pods,
        "controllerrevisions": records,
        "services": [service],
        "poddisruptionbudgets": [budget],
    }
    return Objects(
        resource=resource,
        spec=spec,
        status=status,
        revision=revision_of(resource["spec"]),
        pods=staying,
        terminating=len(ours) - len(staying),
        records=_records([record for record in records if _is_ours(resource, record)]),
        service=service,
        budget=budget,
        jobs={
            j["metadata"]["name"] for j in jobs if _is_ours(resource, j) and "deletionTimestamp" not in j["metadata"]
        },
        inherited=[
            f"{plural}/{child['metadata']['name']}"
            for plural, children in found.items()
            for child in children
            if child and inherits(resource, child)
        ],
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


class Observer:
    def __init__(self, scraper: Scraper, config: RuntimeConfig) -> None:
        self._config = config
        self._scraper = scraper
        self._left: dict[str, float] = {}  # a new leader starts these clocks again, which only lengthens a drain

    async def read(self, objects: Objects) -> None:
        pods = objects.pods.items()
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
            replicas=tuple(replica(pod, self._scraper.series(name), self._left.get(name)) for name, pod in pods),
            records=objects.records,
            orders={verb: annotations[key] for verb, key in ANNOTATIONS.items() if key in annotations},
            terminating=objects.terminating,
            conflict=_conflict(objects),
            refusals=refusals,
            probe_refusal=refusals.get(PROBES),
            newer_images=_newer_images(objects.records, self._config),
            name=metadata["name"],
        )

    def close(self) -> None:
        self._scraper.keep(set())
