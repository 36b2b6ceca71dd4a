"""Kills the pod that is streaming a response, so that the demo can show the stream going on from another."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from specfleet_api.pod import ADMIN_PORT
from specfleet_operator.kube.labels import GATEWAY_LABEL
from specfleet_sandbox.cluster import Cluster
from specfleet_sandbox.demo.traffic import ServiceClient
from specfleet_sandbox.demo.watch import DeploymentWatch
from specfleet_sandbox.demo.workload import DemoRequest
from specfleet_sandbox.shell import SandboxError, wait_for

RESUMED_METRIC = "specfleet_gateway_streams_resumed_total"
_PRINT_URL = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"
# A deleted pod lives on for some seconds, in which a small model would finish. So its engine is killed first.
_KILL_ENGINE_IF_BUSY = f"""
import json, psutil, urllib.request
if json.load(urllib.request.urlopen("http://localhost:{ADMIN_PORT}/stats"))["engine"].get("running"):
    for process in psutil.Process(1).children():
        process.kill()
    print("killed")
"""


@dataclass(frozen=True)
class KilledStream:
    pod: str
    text_before_kill: str
    text: str
    longest_pause_seconds: float


def kill_in_mid_stream(watch: DeploymentWatch, user: ServiceClient, request: DemoRequest) -> KilledStream:
    """Raises SandboxError unless the gateway moved the stream."""
    pods = [pod["metadata"]["name"] for pod in watch.pods()]
    pieces: list[str] = []
    arrival_times: list[float] = []

    def receive(piece: str) -> None:
        pieces.append(piece)
        arrival_times.append(time.monotonic())

    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(user.send, request, receive)
        wait_for("the stream to begin", lambda: pieces or stream.done(), timeout=120, interval=0.05)
        victim = next((pod for pod in pods if _kill_if_generating(watch.cluster, pod)), None)
        text_before_kill = "".join(pieces)
        if victim:
            watch.cluster.kubectl("delete", "pod", victim, "--force", "--grace-period=0", "--wait=false")
        text = stream.result().text

    if not victim or not _count_resumed_streams(watch):
        raise SandboxError("The stream ended before its pod did, so there was nothing to resume.")
    pause = max(later - earlier for earlier, later in itertools.pairwise(arrival_times))
    return KilledStream(victim, text_before_kill, text, pause)


def _kill_if_generating(cluster: Cluster, pod: str) -> bool:
    try:
        return "killed" in cluster.kubectl("exec", pod, "--", "python", "-c", _KILL_ENGINE_IF_BUSY)
    except SandboxError as error:
        if "exit code 137" in str(error):  # The pod followed its engine so soon that the command ended with it.
            return True
        raise


def _count_resumed_streams(watch: DeploymentWatch) -> float:
    total = 0.0
    for gateway in watch.cluster.items("pods", f"--selector={GATEWAY_LABEL}={watch.name}"):
        lines = _read_admin_port(watch.cluster, gateway["metadata"]["name"], "/metrics").splitlines()
        total += sum(float(line.split()[-1]) for line in lines if line.startswith(RESUMED_METRIC))
    return total


def _read_admin_port(cluster: Cluster, pod: str, path: str) -> str:
    """It asks from inside the pod, since a NetworkPolicy closes that port to clients."""
    return cluster.kubectl("exec", pod, "--", "python", "-c", _PRINT_URL, f"http://localhost:{ADMIN_PORT}{path}")
