"""Real kubelets that die, are drained, arrive late, are broken or run out of disk. Nothing may become `Stalled`."""

import contextlib
import time

import pytest

from fake_hub import fake_hub
from sandbox_network import in_the_sandboxs_network
from specfleet_api.pod import Exit
from specfleet_operator.kube.labels import GATEWAY_LABEL
from specfleet_sandbox import nodes
from specfleet_sandbox.demo import traffic
from specfleet_sandbox.demo.watch import is_condition_true
from specfleet_sandbox.host import POD_CACHE
from specfleet_sandbox.node.network import node_ip
from specfleet_sandbox.sandbox import RUNTIME_IMAGE
from specfleet_sandbox.shell import SandboxError, wait_for
from tiny_deployment import NAME, QUESTION, TIMEOUT_SECONDS, questions

pytestmark = pytest.mark.slow

GIB = 2**30
DEFAULT_TOLERATION_SECONDS = 300
ON_CPU = 'exec specfleet "$@" --device=cpu'  # The nodes only advertise their GPUs.


@pytest.fixture
def first_node(chat):
    return chat.allow(nodes.names()[0])


def test_a_dead_nodes_pods_are_replaced_and_hold_up_no_rollout(chat, first_node, add_node):
    gateway = {"redaction": "None", "nodeSelector": chat.node_selector, "resources": {"requests": {"cpu": "20m"}}}
    with traffic.to_service(chat.cluster, NAME) as user:  # Its pod is placed before the node that dies is added.
        worker = chat.allow(add_node())
        chat.apply(replicas=2, gateway=gateway)
        chat.until_ready()
        assert chat.nodes() == chat.nodes(GATEWAY_LABEL) == [first_node, worker]
        answer = user.send(QUESTION).text

        nodes.stop(worker)
        stopped_at = time.monotonic()
        chat.until("they moved", lambda _: chat.nodes() == chat.nodes(GATEWAY_LABEL) == [first_node] * 2)
        moved_seconds = time.monotonic() - stopped_at
        print(f"The pods had another node after {moved_seconds:.0f} s.")
        assert moved_seconds < DEFAULT_TOLERATION_SECONDS
        chat.until_ready()

        chat.apply("2", gateway=gateway | {"redaction": "Secrets", "replicas": 1})
        assert len(chat.until_ready().results_with("Promoted")) == 2
        assert len(chat.cluster.items("pods", f"--field-selector=spec.nodeName={worker}")) == 2
        assert user.send(QUESTION).text == answer

        def may_be_drained():
            return all(budget["status"]["disruptionsAllowed"] for budget in chat.cluster.items("pdb"))

        wait_for("the budgets to allow a drain", may_be_drained, 60)


def test_a_drain_fails_no_request(chat, first_node, add_node):
    with traffic.to_service(chat.cluster, NAME) as user:
        worker = chat.allow(add_node())
        chat.apply(replicas=2)
        chat.until_ready()
        assert chat.nodes() == [first_node, worker]

        with user.sending(questions()):
            chat.cluster.kubectl("drain", worker, "--delete-emptydir-data", f"--timeout={TIMEOUT_SECONDS}s")
            chat.until("it moved", lambda status: status.ready_replicas == 2 and chat.nodes() == [first_node] * 2)
    assert user.failures == []
    assert len({completion.text for completion in user.completions}) == 1


def test_a_broken_node_is_left_and_the_pod_waits_for_one_that_arrives_late(chat, add_node):
    def apply(broken):
        fail = f"echo The GPU is lost. > /dev/termination-log; exit {Exit.NODE_FAULT:d}"
        command = ["sh", "-c", f'if [ "$NODE" = {broken} ]; then {fail}; fi; {ON_CPU}', "-"]
        env = [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]
        chat.apply(gpus=1, image=RUNTIME_IMAGE, container={"command": command, "env": env})

    broken = add_node(gpus=1)
    apply(broken)
    chat.until_waiting_for_node("nodes are available")

    chat.allow(broken)
    chat.until_waiting_for_node(f"avoids node {broken}")
    late = chat.allow(add_node(gpus=1))
    status = chat.until_ready()
    assert (chat.nodes(), [entry.node for entry in status.faulty_nodes]) == ([late], [broken])
    assert chat.event_reasons() & {"NodeFault", "Unschedulable", "RolledBack"} == {"NodeFault"}


def test_a_pod_gets_a_node_with_disk_for_its_model_and_leaves_one_that_fills_up(chat, add_node):
    # The model downloads into an emptyDir, as it does by default. Only the compiled kernels are shared.
    volumes = [{"name": "cache", "emptyDir": {}}, {"name": "kernels", "hostPath": {"path": str(POD_CACHE)}}]
    unread_shard = {"model-extra.safetensors": GIB}
    with contextlib.ExitStack() as stack:
        with in_the_sandboxs_network():
            url, downloaded = stack.enter_context(fake_hub(chat.folder, unread_shard, node_ip()))
        variables = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "NUMBA_CACHE_DIR": "/kernels/numba"}
        container = {
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "volumeMounts": [{"name": "kernels", "mountPath": "/kernels"}],
        }
        small = chat.allow(add_node(disk_bytes=3 * GIB // 2))
        chat.apply(
            model={"name": "owner/tiny", "kvCache": {"size": "8Mi"}}, pod={"volumes": volumes}, container=container
        )
        chat.until_waiting_for_node("Insufficient ephemeral-storage")
        assert "config.json" in downloaded and "model.safetensors" not in downloaded

        large = chat.allow(add_node(disk_bytes=3 * GIB))
        chat.until_ready()
        (pod,) = chat.pods()
        assert (pod["spec"]["nodeName"], pod["status"]["qosClass"]) == (large, "Burstable")
        assert pod["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"] == "2Gi"

        nodes.remove(small)
        spare = chat.allow(add_node(disk_bytes=3 * GIB))
        fill = "fallocate --length $(($(df --output=avail --block-size=1 /tmp | tail -1) - 50000000)) /tmp/ballast"
        with contextlib.suppress(SandboxError):  # The eviction may end the command.
            chat.cluster.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", fill)
        status = chat.until("it moved", lambda status: is_condition_true(status, "Ready") and chat.nodes() == [spare])
    (entry,) = status.faulty_nodes
    assert (entry.node, "ephemeral-storage" in entry.message) == (large, True)
    wait_for("the events", lambda: {"PodResized", "NodeFault"} <= chat.event_reasons(), TIMEOUT_SECONDS)
