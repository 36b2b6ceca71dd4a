"""The operator's process against a real API server, with no more rights than the chart gives it."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

import pytest

from control_plane import NAMESPACE, ControlPlane, StandIns, is_serving, manifest
from pod_model import Behaviour
from specfleet_api.pod import DRAIN_ANNOTATION, K_ANNOTATION, MIN_ACCEPTANCE_ANNOTATION, REVISION_LABEL
from specfleet_api.resource import PLURAL
from specfleet_api.status import Status
from specfleet_operator.kube import Kube
from specfleet_operator.labels import SERVING_LABEL

SLO = {"timePerToken": {"percentile": 99, "limit": "50ms"}}
QUICK = {"steps": [50, 100], "stepDuration": "1s"}


@dataclass
class Tenant:
    plane: ControlPlane
    namespace: str
    kube: Kube
    pods: StandIns
    may_be_refused: bool = False

    async def kubectl(self, *arguments, stdin=""):
        return await asyncio.to_thread(self.plane.kubectl, "-n", self.namespace, *arguments, stdin=stdin)

    async def apply(self, *arguments, **spec):
        await self.kubectl("apply", "-f-", stdin=manifest(*arguments, **spec))

    async def eventually(self, probe):
        deadline = time.monotonic() + 60
        while not (found := await probe()):
            assert time.monotonic() < deadline, await self.kubectl("get", "specdep,pods", "-oyaml")
            await asyncio.sleep(0.2)
        return found

    async def status(self, reached):
        async def probe():
            resource = await self.kube.get(f"{PLURAL}/chat")
            status = Status.model_validate(resource["status"])
            return status.observed_generation == resource["metadata"]["generation"] and reached(status) and status

        return await self.eventually(probe)

    async def condition(self, kind):
        return await self.status(lambda status: status.condition(kind) and status.condition(kind).status == "True")

    async def listed(self, plural, reached):
        async def probe():
            items = await self.kube.select(plural, "")
            return reached(items) and [items]

        return (await self.eventually(probe))[0]

    async def event(self, reason):
        events = await self.listed("events", lambda events: any(event["reason"] == reason for event in events))
        return next(event["message"] for event in events if event["reason"] == reason)


@pytest.fixture(scope="module")
def operator(plane):
    """Holds the running operator, so that a test can end it and start another."""
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(plane.operator())]
        yield running, lambda identity: running.append(stack.enter_context(plane.operator(identity)))


@pytest.fixture
async def tenant(plane, operator, api, namespace):
    logged, pods = plane.log.stat().st_size, StandIns(Kube(api, namespace))
    kubelet = asyncio.create_task(pods.run())
    tenant = Tenant(plane, namespace, pods.kube, pods)
    yield tenant
    await tenant.kube.delete(PLURAL)
    kubelet.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await kubelet
    log = plane.log.read_text()[logged:]
    print(log)
    assert " ERROR " not in log
    assert tenant.may_be_refused or "403: " not in log


def annotation(pod, name):
    return pod["metadata"]["annotations"].get(name)


async def test_a_resource_becomes_restricted_gpu_pods_and_a_service_and_then_nothing_is_written(tenant):
    tenant.pods.traffic = False
    await tenant.apply(replicas=2)
    status = await tenant.status(lambda status: status.ready_replicas == 2 and status.precision)
    assert status.condition("Ready").status == "True"
    pods, service = await tenant.kube.select("pods", ""), await tenant.kube.get("services/chat")
    assert [pod["spec"]["containers"][0]["resources"]["limits"] for pod in pods] == [{"nvidia.com/gpu": "1"}] * 2
    assert all(service["spec"]["selector"].items() <= pod["metadata"]["labels"].items() for pod in pods)
    assert {port["name"]: port["port"] for port in service["spec"]["ports"]} == {"http": 8000, "grpc": 9000}
    header, row = (line.split() for line in (await tenant.kubectl("get", "specdep")).splitlines())
    assert header == ["NAME", "READY", "K", "ACCEPTANCE", "REVISION", "AGE"]
    assert row[:4] == ["chat", "True", "5", status.stable_revision]
    assert "finalizers" not in (await tenant.kube.get(f"{PLURAL}/chat"))["metadata"]

    await tenant.listed("controllerrevisions", lambda records: "annotations" in records[0]["metadata"])
    everything = ("get", "specdep,pods,services,controllerrevisions,events", "-oyaml")
    before = await tenant.kubectl(*everything)
    await asyncio.sleep(5)
    assert await tenant.kubectl(*everything) == before


async def test_k_follows_acceptance_onto_the_running_pod(tenant):
    await tenant.apply()
    await tenant.status(lambda status: (status.acceptance_rate or 0) > 0.5)
    (first,) = await tenant.kube.select("pods", "")
    tenant.pods.behaviours["org/good"] = Behaviour(acceptance=0.0)
    await tenant.listed("pods", lambda pods: annotation(pods[0], K_ANNOTATION) == "0")
    assert "acceptance 0." in await tenant.event("KChanged")
    await tenant.apply(speculation={"allowedK": [3], "minAcceptance": 0.4})
    (pod,) = await tenant.listed("pods", lambda pods: annotation(pods[0], K_ANNOTATION) == "3")
    assert annotation(pod, MIN_ACCEPTANCE_ANNOTATION) == "0.4"
    assert pod["metadata"]["uid"] == first["metadata"]["uid"]


async def test_a_slower_revision_is_drained_and_rolled_back_and_a_retry_gives_one_more_try(tenant):
    tenant.pods.behaviours["org/slow"] = Behaviour(step_seconds=0.15)
    await tenant.apply(slo=SLO)
    stable = (await tenant.status(lambda status: status.acceptance_rate)).stable_revision
    await tenant.apply(model="org/slow", slo=SLO)
    await tenant.listed("pods", lambda pods: any(annotation(p, DRAIN_ANNOTATION) and not is_serving(p) for p in pods))
    status = await tenant.condition("Stalled")
    assert (status.stable_revision, status.condition("Available").status) == (stable, "True")
    assert "over the limit of 50ms" in await tenant.event("SLOBreached")
    assert "as long as the stable revision's" in await tenant.event("RolledBack")
    (pod,) = await tenant.listed("pods", lambda pods: len(pods) == 1)
    assert pod["metadata"]["labels"][REVISION_LABEL] == stable

    tenant.pods.behaviours["org/slow"] = Behaviour()
    await tenant.apply(model="org/slow", slo=SLO, rollout=QUICK)
    await tenant.kubectl("annotate", "specdep", "chat", "specfleet.dev/retry=1")
    assert (await tenant.condition("Ready")).stable_revision == status.latest_revision
    assert tenant.pods.fewest_serving == 1


async def test_an_unknown_model_is_named_in_status_while_stable_serves_and_reverting_is_ready(tenant):
    await tenant.apply()
    await tenant.condition("Ready")
    await tenant.apply(model="nobody/nothing")
    stalled = (await tenant.condition("Stalled")).condition("Stalled")
    assert stalled.reason == "Misconfigured"
    assert "No model nobody/nothing. (exit code 78)" in stalled.message
    await tenant.apply()
    assert (await tenant.status(lambda _: True)).condition("Ready").status == "True"
    assert tenant.pods.fewest_serving == 1


async def test_a_pod_that_the_api_server_refuses_is_explained_in_status(tenant):
    mount = {"name": "runtime", "volumeMounts": [{"name": "modles", "mountPath": "/models"}]}
    await tenant.apply(podTemplate={"spec": {"containers": [mount]}})
    stalled = (await tenant.condition("Stalled")).condition("Stalled")
    assert stalled.reason == "PodRefused"
    assert "modles" in stalled.message


async def test_scaling_adds_pods_pinned_to_the_first_ones_commit_and_drift_is_repaired(tenant):
    await tenant.apply()
    await tenant.listed("controllerrevisions", lambda records: records and "annotations" in records[0]["metadata"])
    await tenant.kubectl("scale", "specdep/chat", "--replicas=2")
    status = await tenant.status(lambda status: status.ready_replicas == 2)
    pods = await tenant.kube.select("pods", status.selector)
    assert sorted("--revision=c0ffee" in pod["spec"]["containers"][0]["args"] for pod in pods) == [False, True]

    await tenant.kube.patch(
        "services/chat", {"spec": {"sessionAffinity": "ClientIP", "selector": {SERVING_LABEL: "no"}}}
    )
    (service,) = await tenant.listed(
        "services", lambda services: services[0]["spec"]["selector"][SERVING_LABEL] == "true"
    )
    assert service["spec"]["sessionAffinity"] == "ClientIP"
    await tenant.kubectl("delete", "pods", "--all")
    await tenant.listed("pods", lambda pods: sum(map(is_serving, pods)) == 2)


async def test_a_pod_that_is_ready_but_terminating_is_no_capacity_and_a_disowned_one_is_left_alone(tenant):
    await tenant.apply(replicas=2)
    await tenant.status(lambda status: status.ready_replicas == 2)
    terminating, disowned = (f"pods/{name}" for name in tenant.pods.models)
    await tenant.kube.patch(terminating, {"metadata": {"finalizers": ["example.com/wait"]}})
    await tenant.kube.delete(terminating)
    before = await tenant.kube.patch(disowned, {"metadata": {"ownerReferences": None}})
    await tenant.listed("pods", lambda pods: sum(map(is_serving, pods)) == 4)
    await tenant.apply(replicas=2, speculation={"allowedK": [2]})
    await tenant.listed("pods", lambda pods: sum(annotation(pod, K_ANNOTATION) == "2" for pod in pods) == 2)
    assert (await tenant.status(lambda status: status.k == 2)).ready_replicas == 2
    assert await tenant.kube.get(disowned) == before


async def test_a_service_that_is_someone_elses_is_left_alone(tenant):
    await tenant.kubectl("create", "service", "clusterip", "chat", "--tcp=80")
    before = await tenant.kube.get("services/chat")
    await tenant.apply()
    assert (await tenant.condition("Stalled")).condition("Stalled").reason == "NameConflict"
    assert await tenant.kube.get("services/chat") == before


async def test_one_pod_whose_stats_hang_delays_no_decision_and_shows_in_the_coverage(tenant):
    await tenant.apply(replicas=2)
    await tenant.status(lambda status: status.ready_replicas == 2)
    tenant.pods.silent.add(next(iter(tenant.pods.models)))
    tenant.pods.behaviours["org/good"] = Behaviour(acceptance=0.0)
    await tenant.status(lambda status: (status.k, status.scraped_replicas, status.ready_replicas) == (0, 1, 2))


async def test_an_edit_made_while_the_api_server_refuses_the_operator_is_handled_afterwards(tenant):
    await tenant.apply()
    await tenant.condition("Ready")
    binding = ("patch", "clusterrolebinding/specfleet-operator", "--type=json", "-p")
    rename = '[{"op": "replace", "path": "/subjects/0/name", "value": "%s"}]'

    async def refused():
        return "403: " in tenant.plane.log.read_text()

    await tenant.kubectl(*binding, rename % "someone-else")
    try:
        await tenant.apply(replicas=2)
        await tenant.eventually(refused)
    finally:
        await tenant.kubectl(*binding, rename % "specfleet-operator")
    await tenant.status(lambda status: status.ready_replicas == 2)
    tenant.may_be_refused = True


async def test_a_standby_of_another_release_finishes_a_killed_leaders_rollout_with_the_recorded_image(tenant, operator):
    running, start = operator
    await tenant.apply()
    first = (await tenant.condition("Ready")).stable_revision
    start("second")
    await tenant.apply(model="org/better", rollout={"steps": [50, 100], "stepDuration": "3s", "keepWarm": "0s"})
    await tenant.status(lambda status: status.rollout and status.rollout.phase == "Analysing")
    running[0].kill()
    assert (await tenant.condition("Ready")).previous_revision == first
    await tenant.listed("pods", lambda pods: len(pods) == 1)
    assert tenant.pods.fewest_serving == 1
    await tenant.kubectl("scale", "specdep/chat", "--replicas=2")
    pods = await tenant.listed("pods", lambda pods: len(pods) == 2)
    assert {pod["spec"]["containers"][0]["image"] for pod in pods} == {"runtime:first"}
    holder = ("get", "lease/specfleet-operator", "-n", NAMESPACE, "-ojsonpath={.spec.holderIdentity}")
    assert tenant.plane.kubectl(*holder) == "second"

    running[1].terminate()
    assert await asyncio.to_thread(running[1].wait, 30) == 0
    assert tenant.plane.kubectl(*holder) == ""
    start("third")
