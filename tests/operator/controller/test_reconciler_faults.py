"""Refusals and broken nodes, with the operator's process and a real API server."""

from pod_model import Behaviour, SimulatedRequest
from specfleet_api.pod import Exit, PodSize
from specfleet_operator.kube.labels import AVOIDED_NODES_ANNOTATION
from specfleet_operator.manifests.common.autoscalers import DO_NOT_DISRUPT_ANNOTATION, SAFE_TO_EVICT_ANNOTATION
from specfleet_operator.manifests.common.pod_spec import CONTAINER_SECURITY_CONTEXT
from specfleet_operator.observe.pods import is_ready


async def test_a_pod_that_its_node_fails_is_made_again_for_any_other(tenant):
    await tenant.apply(
        podTemplate={
            "spec": {"initContainers": [{"name": "fetch", "image": "x", "securityContext": CONTAINER_SECURITY_CONTEXT}]}
        }
    )
    await tenant.wait_for_condition("Ready")
    (pod,) = await tenant.kube.list_objects("pods")
    name = pod["metadata"]["name"]
    assert pod["spec"]["initContainers"][0]["terminationMessagePolicy"] == "FallbackToLogsOnError"
    binding = f"{{apiVersion: v1, kind: Binding, metadata: {{name: {name}}}, target: {{name: broken}}}}"
    await tenant.kubectl("create", "-f-", stdin=binding)
    ended = {"state": {"terminated": {"exitCode": Exit.NODE_FAULT, "message": "The GPU is lost."}}}
    containers = [pod["status"]["containerStatuses"][0] | ended]
    unready = [{"type": "Ready", "status": "False"}]
    await tenant.kube.patch(f"pods/{name}/status", {"status": {"containerStatuses": containers, "conditions": unready}})

    assert "Node broken is at fault" in await tenant.wait_for_event("NodeFault")
    pods = await tenant.wait_for_list("pods", lambda pods: any(other["metadata"]["name"] != name for other in pods))
    (new,) = [other for other in pods if other["metadata"]["name"] != name]
    required = new["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    away = {"key": "metadata.name", "operator": "NotIn", "values": ["broken"]}
    assert required["nodeSelectorTerms"] == [{"matchFields": [away]}]
    assert new["metadata"]["annotations"][AVOIDED_NODES_ANNOTATION] == "broken"
    status = await tenant.wait_for_condition("Ready")
    assert [entry.node for entry in status.faulty_nodes] == ["broken"]


async def test_a_canary_that_refuses_what_stable_takes_is_rolled_back(tenant):
    short = tenant.kubelet.behaviours["org/short"] = Behaviour(max_context=512)
    await tenant.apply()
    await tenant.wait_for_condition("Ready")
    (stable,) = tenant.kubelet.models
    await tenant.apply(model="org/short")
    status = await tenant.wait_for_status(lambda status: status.rollout and status.rollout.had_traffic)
    assert status.rollout.refusal_baseline.max_context == 1024
    (canary,) = [model for name, model in tenant.kubelet.models.items() if name != stable]
    for _ in range(28):
        canary.handle(SimulatedRequest(tokens=758), short)
    assert "it refused 28 of" in await tenant.wait_for_event("RolledBack")


async def test_a_pod_that_is_too_small_for_its_model_is_made_again_with_what_it_asks_for(tenant):
    def requests(pod):
        requested = pod["spec"]["containers"][0]["resources"]["requests"]
        return {name: requested[name] for name in ("memory", "ephemeral-storage")}

    await tenant.apply()
    revision = (await tenant.wait_for_condition("Ready")).stable_revision
    (pod,) = await tenant.wait_for_list(
        "pods", lambda pods: DO_NOT_DISRUPT_ANNOTATION in pods[0]["metadata"]["annotations"]
    )
    assert requests(pod) == {"memory": "1Gi", "ephemeral-storage": "1Gi"}

    ended = {"state": {"terminated": {"exitCode": Exit.NEEDS_LARGER_POD, "message": PodSize(14, 132).message}}}
    status = {"containerStatuses": [pod["status"]["containerStatuses"][0] | ended], "conditions": []}
    await tenant.kube.patch(f"pods/{pod['metadata']['name']}/status", {"status": status})
    larger = {"memory": "14Gi", "ephemeral-storage": "132Gi"}
    await tenant.wait_for_list("pods", lambda pods: [requests(pod) for pod in pods] == [larger])

    await tenant.apply(replicas=2)
    evictable = [("true", None, larger)] * 2

    def describe(pod):
        annotations = pod["metadata"]["annotations"]
        return annotations[SAFE_TO_EVICT_ANNOTATION], annotations.get(DO_NOT_DISRUPT_ANNOTATION), requests(pod)

    await tenant.wait_for_list("pods", lambda pods: [describe(pod) for pod in pods] == evictable)
    assert (await tenant.wait_for_condition("Ready")).latest_revision == revision


async def test_a_pod_that_is_stuck_on_a_dead_node_does_not_block_a_rollout_with_no_spare_gpu(tenant):
    await tenant.apply()
    await tenant.wait_for_condition("Ready")
    (lost,) = await tenant.kube.list_objects("pods")
    name = lost["metadata"]["name"]
    binding = f"{{apiVersion: v1, kind: Binding, metadata: {{name: {name}}}, target: {{name: dead}}}}"
    await tenant.kubectl("create", "-f-", stdin=binding)
    evicted = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"}
    await tenant.kube.patch(f"pods/{name}/status", {"status": {"conditions": [evicted]}})
    await tenant.kube.delete(f"pods/{name}")
    await tenant.wait_for_list("pods", lambda pods: len(pods) == 2 and any(map(is_ready, pods)))

    start_pod = tenant.kubelet.sync_pod
    (stable,) = tenant.kubelet.models.keys() - {name}

    async def schedule_on_one_gpu(pod, seconds):
        running = {other["metadata"]["name"] for other in await tenant.kube.list_objects("pods")}
        if pod["metadata"]["name"] in tenant.kubelet.models or stable not in running:
            await start_pod(pod, seconds)
        else:
            no_room = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
            await tenant.kube.patch(f"pods/{pod['metadata']['name']}/status", {"status": {"conditions": [no_room]}})

    tenant.kubelet.sync_pod = schedule_on_one_gpu
    await tenant.apply(model="org/better", rollout={"maxUnavailable": 1})
    await tenant.wait_for_status(lambda status: status.rollout and status.rollout.traffic_percent == 100)
    assert name in [pod["metadata"]["name"] for pod in await tenant.kube.list_objects("pods")]
