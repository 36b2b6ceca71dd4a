"""Writes a decision: status first, so that nothing is done which a new leader could not find out about."""

import logging
from dataclasses import dataclass
from time import time_ns

from specfleet_api.pod import (
    DRAIN_ANNOTATION,
    FIRST_TOKEN_ANNOTATION,
    K_ANNOTATION,
    MIN_ACCEPTANCE_ANNOTATION,
    REVISION_LABEL,
    TIME_PER_TOKEN_ANNOTATION,
)
from specfleet_api.resource import PLURAL
from specfleet_api.status import Status
from specfleet_api.units import format_time
from specfleet_operator.act import children, gateway, groups, network, probes
from specfleet_operator.act.blueprint import blueprint
from specfleet_operator.act.gates import Gates, endpoint
from specfleet_operator.act.writer import MAX_MESSAGE, Writer
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.decide.decision import Decision
from specfleet_operator.decide.ledger import Event
from specfleet_operator.gates import gateway_selector
from specfleet_operator.kube import MANAGER, ApiError, Body
from specfleet_operator.labels import FOLLOWING, SERVING_LABEL, child_metadata, reference, serving_selector, short_name
from specfleet_operator.observe.groups import stages
from specfleet_operator.observe.observer import PROBES, Objects
from specfleet_operator.revisions import FINDINGS_ANNOTATION, MEMORY_ANNOTATION, Blueprint, Record
from specfleet_operator.snapshot import Replica

log = logging.getLogger(__name__)


def _json(status: Status) -> Body:
    return status.model_dump(mode="json", by_alias=True, exclude_none=True)


@dataclass
class Actor:
    writer: Writer
    config: RuntimeConfig
    decision: Decision

    @property
    def objects(self) -> Objects:
        return self.writer.objects

    @property
    def _name(self) -> str:
        return self.objects.resource["metadata"]["name"]

    async def act(self) -> None:
        gates = Gates(self.writer, self.config, self.decision)
        await self._write_status()
        try:
            await self._route()
            await gates.route()
        finally:  # traffic moves first, but a transition that is recorded must be told whatever happens
            for event in self.decision.events:
                await self._tell(event)
        await self._keep_records()
        await self._keep_network()  # before any pod that it is to close
        await self._keep_replicas()
        await self._keep_pools()
        await self._annotate_records()
        # Last, so that a policy which refuses one of these cannot keep pods from being made.
        await self._keep_service()
        await gates.keep_gateway()
        await gates.keep_checks()
        await self._keep_probes()
        await self._keep_budget()
        for path in self.objects.inherited:
            await self.writer.writing().patch(path, {"metadata": child_metadata(self.objects.resource)})

    async def _write_status(self) -> None:
        """The only writer. The resourceVersion that it sends refuses a decision made on an outdated resource."""
        selector = ",".join(f"{key}={value}" for key, value in serving_selector(self._name).items())
        status = _json(self.decision.status) | {"selector": selector, "serviceName": short_name(self._name)}
        if status != _json(self.objects.status):
            await self.writer.writing().replace(
                f"{PLURAL}/{self._name}/status", self.objects.resource | {"status": status}
            )

    async def _tell(self, event: Event) -> None:
        namespace, time = self.objects.resource["metadata"]["namespace"], format_time(self.writer.now)
        log.info("%s", event.message, extra={"reason": event.reason})
        body = {
            "metadata": {"name": f"{short_name(self._name)}.{time_ns():x}"},  # sorts in order within a second
            "involvedObject": reference(self.objects.resource) | {"namespace": namespace},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message[:MAX_MESSAGE],
            "source": {"component": MANAGER},
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        }
        try:
            await self.writer.kube.create("events", body)
        except ApiError as error:
            log.warning("The event was not stored: %s", error)

    def _annotations(self, revision: str) -> dict[str, str]:
        annotations = {MIN_ACCEPTANCE_ANNOTATION: f"{self.objects.spec.speculation.min_acceptance:g}"}
        if (slo := self.objects.spec.slo) and slo.time_per_token:
            annotations[TIME_PER_TOKEN_ANNOTATION] = f"{slo.time_per_token.limit:g}"
        if slo.time_to_first_token and slo.on_overload == "Shed":
            annotations[FIRST_TOKEN_ANNOTATION] = f"{slo.time_to_first_token.limit:g}"
        k = self.decision.ceilings.get(revision)
        return annotations if k is None else annotations | {K_ANNOTATION: str(k)}

    async def _route(self) -> None:
        """Pods join the Service before any leaves it, so that it is never empty."""
        placement = self.decision.placement
        replicas = self.objects.replicas
        for name in sorted(replicas.keys() - placement.delete, key=lambda name: name not in placement.serving):
            for pod in replicas[name]:
                await self._mark(name, pod["metadata"])

    async def _mark(self, replica: str, metadata: Body) -> None:
        placement, label = self.decision.placement, metadata["labels"].get(SERVING_LABEL)
        role = "true" if metadata["name"] == replica else FOLLOWING
        serving = role if replica in placement.serving else label and "false"
        drain = {DRAIN_ANNOTATION: "true" if replica in placement.draining else None}
        wanted = self._annotations(metadata["labels"].get(REVISION_LABEL, ""))
        annotations = {TIME_PER_TOKEN_ANNOTATION: None, FIRST_TOKEN_ANNOTATION: None, **wanted, **drain}
        if serving != label or any(metadata.get("annotations", {}).get(k) != v for k, v in annotations.items()):
            patch = {"uid": metadata["uid"], "labels": {SERVING_LABEL: serving}, "annotations": annotations}
            await self.writer.writing().patch(f"pods/{metadata['name']}", {"metadata": patch})

    def _blueprints(self) -> list[Blueprint]:
        """Of each revision that has pods, or is about to."""
        running = {pod["metadata"]["labels"].get(REVISION_LABEL) for pod in self.objects.pods.values()}
        running |= set(self.decision.placement.create)
        return [record.blueprint for revision, record in self.objects.records.items() if revision in running]

    async def _keep_network(self) -> None:
        objects, blueprints = self.objects, self._blueprints()
        front = self.decision.status.gateway
        clients = gateway.clients(objects.resource) if front and front.sealed else None
        policies = (
            network.policies(objects.resource, blueprints, clients) if objects.spec.network_policy.enabled else []
        )
        services = network.services(objects.resource, blueprints, self.decision.pools.wanted.values())
        for plural, wanted in (("networkpolicies", policies), ("services", services)):
            live = {name: body for name, body in objects.listed[plural].items() if network.is_part(body)}
            if objects.terminating or self.decision.pools.delete:  # pods on their way out still need theirs
                live = {name: live[name] for body in wanted if (name := body["metadata"]["name"]) in live}
            await self.writer.keep_all(plural, wanted, live)

    async def _keep_service(self) -> None:
        """It names the protocol that the stable revision speaks, whatever the spec has moved on to."""
        objects = self.objects
        stable = objects.records.get(self.decision.status.stable_revision or "")
        tls = stable.blueprint.tls_secret if stable else objects.spec.tls_secret_ref
        selector = gateway_selector if self.decision.gateway_leads else serving_selector
        wanted = children.service(objects.resource, bool(tls), selector(self._name))
        await self.writer.keep("services", wanted, objects.service)

    async def _keep_budget(self) -> None:
        objects, decision = self.objects, self.decision
        sizes = [stages(objects.replicas[name][0]) for name in decision.placement.serving]
        if stable := objects.records.get(decision.status.stable_revision or objects.revision):
            sizes += [stable.blueprint.stages] * (decision.capacity - len(sizes))
        limits, live = objects.spec.disruption_budget, objects.budget
        wanted = [children.budget(objects.resource, limits, sizes)] if limits.enabled else []
        if limits.enabled and objects.spec.gateway:
            wanted.append(gateway.budget(objects.resource))
        found = objects.listed.get("poddisruptionbudgets", {}) | ({live["metadata"]["name"]: live} if live else {})
        await self.writer.keep_all("poddisruptionbudgets", wanted, found)

    async def _keep_probes(self) -> None:
        objects, wanted = self.objects, {}
        endpoints = [endpoint(objects, name) for name in self.decision.probed]
        if endpoints and objects.spec.rollout.probes:
            canary = objects.records[objects.revision].blueprint
            body = probes.job(objects.resource, canary, objects.spec.rollout.probes, endpoints)
            wanted[body["metadata"]["name"]] = body
        else:
            self.writer.refusals.causes.pop(PROBES, None)
        for name in objects.jobs - wanted.keys():
            await self.writer.writing().delete(f"jobs/{name}", propagationPolicy="Background")
        for name in wanted.keys() - objects.jobs:
            await self.writer.try_to_create("jobs", [wanted[name]], PROBES, "ProbesFailed", "The probe Job")

    async def _keep_records(self) -> None:
        objects, records = self.objects, self.objects.records
        for revision in self.decision.forget:
            await self.writer.writing().delete(f"controllerrevisions/{records[revision].name}")
        if objects.revision not in records:
            drawn = blueprint(self._name, objects.spec, self.config, self.decision.status.retry_token)
            body = children.record(objects.resource, objects.revision, drawn)
            records[objects.revision] = record = Record(name=body["metadata"]["name"], blueprint=drawn)
            # Applied, so that the data is stored in the server's own spelling: it is compared byte by byte on a patch.
            await self.writer.writing().apply(f"controllerrevisions/{record.name}", body)

    async def _annotate_records(self) -> None:
        notes: dict[str, Body] = {}
        for key, values in ((MEMORY_ANNOTATION, self.decision.memories), (FINDINGS_ANNOTATION, self.decision.findings)):
            for revision, value in values.items():
                notes.setdefault(revision, {})[key] = value and value.model_dump_json(by_alias=True, exclude_none=True)
        for revision, annotations in notes.items():
            path = f"controllerrevisions/{self.objects.records[revision].name}"
            await self.writer.writing().patch(path, {"metadata": {"annotations": annotations}})

    async def _delete(self, pods: list[Body], seconds: float) -> None:
        for pod in pods:
            path = f"pods/{pod['metadata']['name']}"
            await self.writer.writing().delete(path, gracePeriodSeconds=children.grace_period(seconds))

    async def _keep_replicas(self) -> None:
        placement = self.decision.placement
        for name, seconds in placement.delete.items():
            await self._delete(self.objects.replicas[name], seconds)
        for revision, forerunner in groups.successions(placement.create, placement.forerunners):
            await self._create(revision, forerunner)

    async def _keep_pools(self) -> None:
        placement = self.decision.pools
        for name in placement.delete:
            await self._delete(self.objects.pool[name], 0)
        for name, forerunner in groups.successions(placement.create, placement.forerunners):
            pool = placement.wanted[name]
            pods = groups.members(children.pool_pod(self.objects.resource, pool), pool.stages, forerunner)
            await self.writer.try_to_create("pods", pods, name, "PodRefused", f"A pod of draft pool {name}")

    async def _create(self, revision: str, forerunner: Replica | None) -> None:
        what, record = f"A pod of revision {revision}", self.objects.records.get(revision)
        if record is None:
            return self.writer.refuse(revision, "RecordMissing", what, "its ControllerRevision was deleted")
        drain_timeout = self.objects.spec.rollout.drain_timeout
        body = children.pod(self.objects.resource, revision, record, self._annotations(revision), drain_timeout)
        if (node := self.decision.placement.barred_node) and revision == self.decision.status.canary_revision:
            body = children.kept_off(body, node)
        pods = groups.members(body, record.blueprint.stages, forerunner)
        await self.writer.try_to_create("pods", pods, revision, "PodRefused", what)
