"""Writes the gateway's part of a decision, and the golden checks'."""

from dataclasses import dataclass

from specfleet_api.pod import REVISION_LABEL
from specfleet_api.routes import ROUTES_ANNOTATION
from specfleet_operator.act import gateway
from specfleet_operator.act.children import stamped
from specfleet_operator.act.golden import Asked, Checker
from specfleet_operator.act.jobs import Endpoint
from specfleet_operator.act.writer import Writer
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.decide.decision import Decision
from specfleet_operator.decide.intent import NOT_RUN
from specfleet_operator.gates import GOLDEN
from specfleet_operator.observe.observer import Objects


def _revision(objects: Objects, pod: str) -> str:
    return objects.pods[pod]["metadata"]["labels"].get(REVISION_LABEL, "")


def endpoint(objects: Objects, pod: str) -> Endpoint:
    record = objects.records.get(_revision(objects, pod))
    return Endpoint(objects.pods[pod]["status"]["podIP"], record.blueprint.tls_secret if record else None)


def _asked(objects: Objects, pod: str) -> Asked:
    return Asked(objects.records[_revision(objects, pod)].blueprint, endpoint(objects, pod))


@dataclass(frozen=True)
class Gates:
    writer: Writer
    config: RuntimeConfig
    decision: Decision

    async def route(self) -> None:
        objects, front = self.writer.objects, self.decision.status.gateway
        if front is None:
            return
        members: dict[str, list[Endpoint]] = {}
        for name in sorted(self.decision.placement.serving):
            status = objects.pods.get(name, {}).get("status", {})
            if "podIP" in status and status.get("phase") not in (
                "Failed",
                "Succeeded",
            ):  # or another may have its address
                members.setdefault(_revision(objects, name), []).append(endpoint(objects, name))
        for pod in objects.gateway_pods:
            metadata, routes = pod["metadata"], gateway.routes_for(pod, objects.spec, front.weights, members)
            if metadata.get("annotations", {}).get(ROUTES_ANNOTATION) != routes:
                patch = {"uid": metadata["uid"], "annotations": {ROUTES_ANNOTATION: routes}}
                await self.writer.writing().patch(f"pods/{metadata['name']}", {"metadata": patch})

    async def keep_gateway(self) -> None:
        """While it leaves, it stays as it was."""
        objects, name = self.writer.objects, self.writer.objects.resource["metadata"]["name"]
        pods = gateway.pod_template(name, objects.spec, self.decision.status, objects.records, self.config)
        live = objects.listed.get("deployments", {})
        if objects.spec.gateway and pods:
            wanted = gateway.deployment(objects.resource, objects.spec.gateway, pods)
            await self.writer.keep_all("deployments", [stamped(wanted)], live)
        elif self.decision.gateway_unneeded:
            await self.writer.keep_all("deployments", [], live)

    async def keep_checks(self) -> None:
        objects, checks = self.writer.objects, self.decision.checks
        for name in checks.stop:
            await self.writer.writing().delete(f"jobs/{name}", propagationPolicy="Background")
        if not checks.start:
            self.writer.refusals.causes.pop(GOLDEN, None)
        live = objects.listed.get("cronjobs", {})
        if objects.spec.golden is None:
            return await self.writer.keep_all("cronjobs", [], live)
        checker = Checker(objects.resource, objects.spec.golden, self.config, objects.spec.rollout.progress_deadline)
        for check in checks.start:
            job = checker.job(
                check, _asked(objects, check.pod), _asked(objects, check.against) if check.against else None
            )
            await self.writer.try_to_create("jobs", [job], GOLDEN, NOT_RUN, "The golden Job")
        if checks.nightly:
            wanted = checker.nightly(checks.nightly, _asked(objects, checks.nightly.pod))
            return await self.writer.keep_all("cronjobs", [stamped(wanted)], live)
        for nightly in objects.ours("cronjobs"):  # it has no pod to ask, and would send the key to a stale address
            if not nightly["spec"].get("suspend"):
                await self.writer.writing().patch(
                    f"cronjobs/{nightly['metadata']['name']}", {"spec": {"suspend": True}}
                )
