"""Brings a deployment's children into line with a decision whose status has been written."""

from dataclasses import dataclass

from specfleet_api.pod import (
    DRAIN_ANNOTATION,
    FIRST_TOKEN_ANNOTATION,
    K_ANNOTATION,
    MIN_ACCEPTANCE_ANNOTATION,
    REVISION_LABEL,
    TIME_PER_TOKEN_ANNOTATION,
)
from specfleet_operator.act.gates import Gates, endpoint
from specfleet_operator.act.status import tell
from specfleet_operator.act.writer import Writer
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.decide.decision import Decision
from specfleet_operator.kube import Body
from specfleet_operator.labels import (
    FOLLOWING,
    SERVING_LABEL,
    child_metadata,
    gateway_selector,
    serving_selector,
)
from specfleet_operator.manifests import children, gateway, groups, network, probes
from specfleet_operator.manifests.blueprint import blueprint
from specfleet_operator.observe.groups import stages
from specfleet_operator.observe.objects import Objects
from specfleet_operator.revisions import FINDINGS_ANNOTATION, MEMORY_ANNOTATION, Blueprint, Record
from specfleet_operator.snapshot import PROBES, Replica

BUDGET_PAUSE = 60.0  # seconds; a refused budget stalls nothing, so it may stay refused for good


@dataclass
class Actor:
    writer: Writer
    config: RuntimeConfig
    decision: Decision

    @property
    def objects(self) -> Objects:
        return self.writer.objects

    async def act(self) -> None:
        gates = Gates(self.writer, self.config, self.decision)
        try:
            await self._route()
            await gates.route()
        finally:  # traffic moves first, but a transition that is recorded must be told whatever happens
            for event in self.decision.events:
                await tell(self.writer, event)
        await self._draw_record()
        await self._keep_network()  # before any pod that it is to close
        await self._keep_replicas()
        await self._keep_pools()
        await self._keep_records()
        await gates.keep_gateway()
        await gates.keep_checks()
        await self._keep_probes()
        await self._keep_budget()
        await self.writer.repeat()
        for path in self.objects.inherited:
            await self.writer.writing().patch(path, {"metadata": child_metadata(self.objects.resource)})

    def _annotations(self, revision: str) -> dict[str, str]:
        slo = self.objects.spec.slo
        annotations = {MIN_ACCEPTANCE_ANNOTATION: f"{self.objects.spec.speculation.min_acceptance:g}"}
        if slo.time_per_token:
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
        await self.writer.mark(metadata, annotations, {SERVING_LABEL: serving})

    def _blueprints(self) -> list[Blueprint]:
        """Of each revision that has pods, or is about to."""
        running = {pod["metadata"]["labels"].get(REVISION_LABEL) for pod in self.objects.pods.values()}
        running |= set(self.decision.placement.create)
        return [record.blueprint for revision, record in self.objects.records.items() if revision in running]

    def _service(self) -> Body:
        """It names the protocol that the stable revision speaks, whatever the spec has moved on to."""
        objects = self.objects
        stable = objects.records.get(self.decision.status.stable_revision or "")
        tls = stable.blueprint.tls_secret if stable else objects.spec.tls_secret_ref
        selector = gateway_selector if self.decision.gateway_leads else serving_selector
        return children.service(objects.resource, bool(tls), selector(objects.name))

    async def _keep_network(self) -> None:
        objects, decision, blueprints = self.objects, self.decision, self._blueprints()
        front = decision.status.gateway
        clients = gateway.clients(objects.resource) if front and front.sealed else None
        policies = (
            network.policies(objects.resource, blueprints, clients) if objects.spec.network_policy.enabled else []
        )
        services = [self._service(), *network.services(objects.resource, blueprints, decision.pools.wanted.values())]
        for plural, wanted in (("networkpolicies", policies), ("services", services)):
            live = objects.children[plural]
            spare = [name for name in live if decision.pods_leaving or not network.is_part(live[name])]
            await self.writer.keep(plural, wanted, spare)

    async def _keep_budget(self) -> None:
        objects, decision = self.objects, self.decision
        sizes = [stages(objects.replicas[name][0]) for name in decision.placement.serving]
        if stable := objects.records.get(decision.status.stable_revision or objects.revision):
            sizes += [stable.blueprint.stages] * (decision.capacity - len(sizes))
        limits = objects.spec.disruption_budget
        wanted = [children.budget(objects.resource, limits, sizes)] if limits.enabled else []
        if limits.enabled and objects.spec.gateway:
            wanted.append(gateway.budget(objects.resource))
        await self.writer.keep("poddisruptionbudgets", wanted, pause=BUDGET_PAUSE)

    async def _keep_probes(self) -> None:
        objects, live, wanted = self.objects, self.objects.probe_jobs(), {}
        endpoints = [endpoint(objects, name) for name in self.decision.probed]
        if endpoints and objects.spec.rollout.probes:
            canary = objects.records[objects.revision].blueprint
            body = probes.job(objects.resource, canary, objects.spec.rollout.probes, endpoints)
            wanted[body["metadata"]["name"]] = body
        else:
            self.writer.refusals.said.pop(PROBES, None)
        for name in live - wanted.keys():
            await self.writer.writing().delete(f"jobs/{name}", propagationPolicy="Background")
        for name in wanted.keys() - live:
            await self.writer.create("jobs", [wanted[name]], PROBES)

    async def _draw_record(self) -> None:
        objects, records = self.objects, self.objects.records
        if objects.revision not in records:
            drawn = blueprint(objects.name, objects.spec, self.config, self.decision.status.retry_token)
            body = children.record(objects.resource, objects.revision, drawn)
            records[objects.revision] = record = Record(name=body["metadata"]["name"], blueprint=drawn)
            # Applied, so that the data is stored in the server's own spelling: it is compared byte by byte on a patch.
            await self.writer.writing().apply(f"controllerrevisions/{record.name}", body)

    async def _keep_records(self) -> None:
        notes: dict[str, Body] = {}
        for key, values in ((MEMORY_ANNOTATION, self.decision.memories), (FINDINGS_ANNOTATION, self.decision.findings)):
            for revision, value in values.items():
                notes.setdefault(revision, {})[key] = value and value.model_dump_json(by_alias=True, exclude_none=True)
        for revision, annotations in notes.items():
            path = f"controllerrevisions/{self.objects.records[revision].name}"
            await self.writer.writing().patch(path, {"metadata": {"annotations": annotations}})
        for revision in self.decision.forget:
            await self.writer.writing().delete(f"controllerrevisions/{self.objects.records[revision].name}")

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
            await self.writer.create("pods", pods, name)

    async def _create(self, revision: str, forerunner: Replica | None) -> None:
        if (record := self.objects.records.get(revision)) is None:
            return  # status says that it is missing
        drain_timeout = self.objects.spec.rollout.drain_timeout
        body = children.pod(self.objects.resource, revision, record, self._annotations(revision), drain_timeout)
        if (node := self.decision.placement.barred_node) and revision == self.decision.status.canary_revision:
            body = children.kept_off(body, node)
        await self.writer.create("pods", groups.members(body, record.blueprint.stages, forerunner), revision)
