"""Builds one deployment's snapshots."""

import asyncio
from dataclasses import dataclass

from specfleet_api.pod import DEPLOYMENT_LABEL, REVISION_LABEL
from specfleet_api.resource import PLURAL, RETRY_ANNOTATION, Spec
from specfleet_api.status import Cause, Status
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.kube import Body, Kube
from specfleet_operator.labels import SERVING_LABEL, owns
from specfleet_operator.observe.pods import is_ready, replica
from specfleet_operator.observe.scraper import Scraper
from specfleet_operator.revisions import FINDINGS_ANNOTATION, Blueprint, Findings, Record, revision_of
from specfleet_operator.snapshot import Snapshot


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


def _record(body: Body) -> Record:
    findings = body["metadata"].get("annotations", {}).get(FINDINGS_ANNOTATION)
    return Record(
        name=body["metadata"]["name"],
        blueprint=Blueprint.model_validate(body["data"]),
        findings=Findings.model_validate_json(findings) if findings else None,
    )


async def fetch(kube: Kube, name: str) -> Objects | None:
    """Asks the API server and no cache, so a decision sees the last one's writes and no missed event can mislead it."""
    selector = f"{DEPLOYMENT_LABEL}={name}"
    resource, pods, records, service = await asyncio.gather(
        kube.get(f"{PLURAL}/{name}"),
        kube.select("pods", selector),
        kube.select("controllerrevisions", selector),
        kube.get(f"services/{name}"),
    )
    if resource is None or "deletionTimestamp" in resource["metadata"]:
        return None
    ours = [pod for pod in pods if owns(resource, pod)]
    staying = {
        pod["metadata"]["name"]: {"metadata": pod["metadata"] | {"managedFields": None}, "status": pod["status"]}
        for pod in ours
        if "deletionTimestamp" not in pod["metadata"]
    }
    return Objects(
        resource=resource,
        spec=Spec.model_validate(resource["spec"]),
        status=Status.model_validate(resource.get("status", {})),
        revision=revision_of(resource["spec"]),
        pods=staying,
        terminating=len(ours) - len(staying),
        records={r["metadata"]["labels"][REVISION_LABEL]: _record(r) for r in records if owns(resource, r)},
        service=service,
    )


def _conflict(objects: Objects) -> Cause | None:
    if objects.service is None or owns(objects.resource, objects.service):
        return None
    name = objects.service["metadata"]["name"]
    return Cause(reason="NameConflict", message=f"A Service named {name} exists and belongs to something else.")


class Observer:
    def __init__(self, scraper: Scraper, config: RuntimeConfig | None = None) -> None:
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
        return Snapshot(
            generation=metadata["generation"],
            spec=objects.spec,
            revision=objects.revision,
            status=objects.status,
            replicas=tuple(replica(pod, self._scraper.series(name), self._left.get(name)) for name, pod in pods),
            records=objects.records,
            retry_token=metadata.get("annotations", {}).get(RETRY_ANNOTATION),
            terminating=objects.terminating,
            conflict=_conflict(objects),
            refusals=refusals,
        )

    def close(self) -> None:
        self._scraper.keep(set())
