"""The sandbox's workers, seen from pods and from the API server."""

import subprocess
import sys
from pathlib import Path

import pytest

from specfleet_sandbox import nodes
from specfleet_sandbox.node.layout import FIRST_NODE
from specfleet_sandbox.sandbox import OPERATOR_IMAGE
from specfleet_sandbox.shell import SandboxError, succeeds, wait_for

SPECFLEET = Path(sys.executable).with_name("specfleet")
SERVER = ("python", "-m", "http.server", "8080")
FETCH = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=3)"

# It holds a connection while the test does something. Then it uses that one, and tries a new one.
HOLD_CONNECTION = """
import socket, sys
address = (sys.argv[1], 8080)
held = socket.create_connection(address, timeout=3)
print("connected", flush=True)
input()
for attempt in (lambda: held.send(b"GET") and held.recv(1), lambda: socket.create_connection(address, timeout=4)):
    try:
        print(repr(attempt()))
    except OSError as error:
        print(type(error).__name__)
"""


def node_command(*arguments):
    return subprocess.run([SPECFLEET, "sandbox", "node", *arguments], capture_output=True, text=True)


def start_pod(cluster, name, *command, node=None, gpus=0):
    container = {
        "name": name,
        "image": OPERATOR_IMAGE,
        "command": command,
        "resources": {"limits": {nodes.GPU_RESOURCE: gpus}},
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    }
    spec = {
        "containers": [container],
        "nodeName": node,
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "terminationGracePeriodSeconds": 0,
    }
    metadata = {"name": name, "labels": {"app": name}}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def wait_for_pod(cluster, name):
    cluster.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=3m")
    return cluster.get("pod", name)


def wait_for_answer(cluster, pod, url):
    fetch = cluster.kubectl_command("exec", pod, "--", "python", "-c", FETCH, url)
    wait_for(f"{url} to answer {pod}", lambda: succeeds(fetch, cluster.env), timeout=180)


def what_a_client_meets(cluster, pod_ip, fault):
    """Returns how a connection from before the fault ends, and how a new one does."""
    command = [*cluster.prefix, sys.executable, "-c", HOLD_CONNECTION, pod_ip]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        assert client.stdout.readline() == "connected\n"
        fault()
        return client.communicate("\n")[0].split()


def is_ready(cluster, node):
    conditions = cluster.get("node", node)["status"]["conditions"]
    return any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)


@pytest.mark.slow
def test_a_late_node_takes_a_waiting_pod_serves_the_cluster_and_dies_silently(cluster, add_node):
    start_pod(cluster, "client", "sleep", "1h", node=FIRST_NODE.name)
    start_pod(cluster, "server", *SERVER, gpus=1)
    cluster.kubectl("expose", "pod/server", "--name=web", "--port=80", "--target-port=8080")
    cluster.kubectl("wait", "--for=condition=PodScheduled=false", "pod/server")

    worker = add_node(gpus=1)
    server = wait_for_pod(cluster, "server")
    assert server["spec"]["nodeName"] == worker
    wait_for_answer(cluster, "client", "http://web/?across")
    assert "GET /?across" in cluster.kubectl("logs", "server")

    ending = what_a_client_meets(cluster, server["status"]["podIP"], lambda: node_command("stop", worker))
    assert ending == ["TimeoutError", "TimeoutError"]
    assert "is stopped" in node_command("cut-off", worker).stderr

    assert node_command("start", worker).returncode == 0
    assert cluster.get("node", worker)["status"]["allocatable"][nodes.GPU_RESOURCE] == "1"
    start_pod(cluster, "later", "sleep", "1h", node=worker)
    wait_for_pod(cluster, "later")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["stop", "sandbox"], "has the control plane"),
        (["cut-off", "sandbox-9"], "There is no node 'sandbox-9'"),
        (["add", "--disk=1Mi"], "at least 64Mi"),
    ],
)
def test_what_cannot_be_done_to_a_node_is_refused_with_the_cause(sandbox, arguments, cause):
    result = node_command(*arguments)
    assert result.returncode == 1
    assert cause in result.stderr


@pytest.mark.slow
def test_a_node_that_is_cut_off_keeps_its_pods_running_and_comes_back(cluster, add_node):
    near, far = add_node(), add_node()
    start_pod(cluster, "client", "sleep", "1h", node=near)
    start_pod(cluster, "server", *SERVER, node=far)
    cluster.kubectl("expose", "pod/server", "--name=web", "--port=80", "--target-port=8080")
    before = wait_for_pod(cluster, "server")["status"]
    wait_for_answer(cluster, "client", "http://web/")

    assert what_a_client_meets(cluster, before["podIP"], lambda: nodes.cut_off(far)) == ["TimeoutError", "TimeoutError"]
    wait_for("the node to be missed", lambda: not is_ready(cluster, far), timeout=180, interval=2)
    assert is_ready(cluster, near)

    nodes.reconnect(far)
    wait_for("the node to be back", lambda: is_ready(cluster, far), timeout=180, interval=2)
    wait_for_answer(cluster, "client", "http://web/")
    after = cluster.get("pod", "server")["status"]
    assert after["containerStatuses"][0]["containerID"] == before["containerStatuses"][0]["containerID"]


@pytest.mark.slow
def test_a_pod_that_fills_its_nodes_disk_is_evicted(cluster, add_node):
    worker = add_node(disk_bytes=2**27)
    start_pod(cluster, "writer", "sleep", "1h", node=worker)
    wait_for_pod(cluster, "writer")
    with pytest.raises(SandboxError, match="No space left on device"):
        cluster.kubectl("exec", "writer", "--", "dd", "if=/dev/zero", "of=/scratch/file", "bs=1M", "count=200")
    cluster.kubectl("wait", "--for=jsonpath={.status.reason}=Evicted", "pod/writer", "--timeout=5m")
    assert "ephemeral-storage" in cluster.get("pod", "writer")["status"]["message"]
