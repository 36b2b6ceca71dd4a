"""Sends requests from a pod, so that in any cluster they pass through its DNS and the Service, as a client's do."""

import json
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from specfleet_api.pod import HTTP_PORT
from specfleet_checks.client import RequestFailed, TimedCompletion
from specfleet_sandbox.cluster import Cluster, Manifest
from specfleet_sandbox.demo import client_pod
from specfleet_sandbox.demo.workload import DemoRequest
from specfleet_sandbox.shell import SandboxError


class ServiceClient:
    """One user, who has one request in flight at a time. Nothing is retried, and every outcome is kept."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process  # A `kubectl exec` of `client_pod`.
        self.completions: list[TimedCompletion] = []
        self.failures: list[str] = []

    def send(self, request: DemoRequest, on_text: Callable[[str], object] | None = None) -> TimedCompletion:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            print(json.dumps(request | {"on_text": bool(on_text)}), file=self._process.stdin, flush=True)
        outcome = self._read_line()
        while on_text and "piece" in outcome:
            on_text(outcome["piece"])
            outcome = self._read_line()
        if "error" in outcome:
            self.failures.append(outcome["error"])
            raise RequestFailed(outcome["error"], outcome["status"])
        self.completions.append(TimedCompletion(**outcome["answer"]))
        return self.completions[-1]

    def _read_line(self) -> dict[str, Any]:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            self.failures.append("The connection to the client's pod broke.")
            raise SandboxError(self.failures[-1])
        return json.loads(line)

    @contextmanager
    def sending(self, requests: Iterator[DemoRequest]) -> Iterator[None]:
        """Sends requests for as long as the block lasts."""
        stop = threading.Event()

        def send_until_stopped() -> None:
            while not stop.is_set():
                try:
                    self.send(next(requests))
                except RequestFailed:
                    stop.wait(0.5)

        with ThreadPoolExecutor(1) as pool:
            sender = pool.submit(send_until_stopped)
            try:
                yield
            except BaseException:
                self._process.kill()  # This avoids waiting for the request in flight.
                raise
            finally:
                stop.set()
            sender.result()


@contextmanager
def to_service(cluster: Cluster, service: str) -> Iterator[ServiceClient]:
    name = f"{service}-client"
    operator_pod = cluster.operators()[0]["spec"]["template"]["spec"]
    with cluster.applied(_client_pod_manifest(name, operator_pod)):
        cluster.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=5m")
        program = ["python", "-m", client_pod.__name__, f"http://{service}:{HTTP_PORT}"]
        command = cluster.kubectl_command("exec", "--stdin", name, "--", *program)
        client = subprocess.Popen(command, env=cluster.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        try:
            yield ServiceClient(client)
        finally:
            client.kill()
            with suppress(BrokenPipeError):
                client.communicate()


def _client_pod_manifest(name: str, operator: Manifest) -> Manifest:
    """The pod borrows the operator's image, which is small, holds the client, and is known to be pullable."""
    container = {key: operator["containers"][0][key] for key in ("image", "imagePullPolicy", "securityContext")}
    resources = {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "500m", "memory": "256Mi"}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "containers": [{**container, "name": "client", "command": ["sleep", "2h"], "resources": resources}],
            "imagePullSecrets": operator.get("imagePullSecrets", []),
            "securityContext": operator["securityContext"],
            "automountServiceAccountToken": False,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
        },
    }
