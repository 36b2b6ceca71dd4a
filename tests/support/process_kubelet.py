"""Plays the kubelet of one namespace with real runtime processes, each on a loopback address of its own."""

import asyncio
import json
import signal
from dataclasses import dataclass
from pathlib import Path

from control_plane import ADDRESSES
from fake_kubelet import FakeKubelet
from serving import Runtime
from specfleet_api.learning import DRAFTER_DIR_VARIABLE
from specfleet_operator.manifests.common.pod_spec import PODINFO_DIR, TERMINATION_LOG
from specfleet_operator.observe.pods import is_ready

PASSED_VARIABLES = ("SPECFLEET_API_KEY", DRAFTER_DIR_VARIABLE)  # The others would move the machine's caches.


@dataclass
class PodProcess:
    address: str
    folder: Path  # It stands for the pod's own volumes.
    runtime: Runtime | None = None
    restarts: int = 0

    def write_annotations(self, annotations):
        staged = self.folder / "annotations.new"
        staged.write_text("\n".join(f"{key}={json.dumps(value)}" for key, value in annotations.items()))
        staged.replace(self.folder / "annotations")

    def start(self, container):
        def localize(text):
            text = text.replace("0.0.0.0", self.address).replace(TERMINATION_LOG, f"{self.folder}/termination-log")
            return text.replace(PODINFO_DIR, str(self.folder)).replace("/cache/", f"{self.folder}/cache/")

        passed = [variable for variable in container["env"] if variable["name"] in PASSED_VARIABLES]
        environment = {variable["name"]: localize(variable["value"]) for variable in passed}
        # Without the flag, a tiny model or a slow machine might not draft.
        self.runtime = Runtime([*map(localize, container["args"]), "--force-k"], environment)

    def crash(self):
        self.runtime.signal(signal.SIGKILL)
        self.runtime.process.wait()


class ProcessKubelet(FakeKubelet):
    """It starts a process again when it exits, and kills it when its pod is deleted."""

    def __init__(self, kube, folder):
        super().__init__(kube)
        self.folder = folder
        self.processes = {}  # By pod name.

    async def __aexit__(self, *error):
        try:
            await super().__aexit__(*error)
        finally:
            for name in list(self.processes):
                self._stop(name)

    async def sync_pod(self, pod, elapsed_seconds):
        name = pod["metadata"]["name"]
        if name not in self.processes:
            self.processes[name] = PodProcess(next(ADDRESSES), self.folder / name)
            self.processes[name].folder.mkdir()
        process = self.processes[name]
        process.write_annotations(pod["metadata"]["annotations"])

        if process.runtime and process.runtime.process.poll() is not None:
            await asyncio.to_thread(process.runtime.__exit__)
            process.runtime = None
            process.restarts += 1
        if process.runtime is None:
            process.start(pod["spec"]["containers"][0])

        ready = "Ready in" in process.runtime.log
        if ready != is_ready(pod) or "podIP" not in pod["status"]:
            container = {"name": "runtime", "image": "x", "imageID": "", "restartCount": process.restarts}
            status = {
                "phase": "Running",
                "podIP": process.address,
                "containerStatuses": [container | {"ready": ready}],
                "conditions": [{"type": "Ready", "status": str(ready)}],
            }
            await self.kube.patch(f"pods/{name}/status", {"status": status})

    def _count_serving(self, pods):
        """This is called with every listing of the pods."""
        super()._count_serving(pods)
        for name in self.processes.keys() - {pod["metadata"]["name"] for pod in pods}:
            self._stop(name)

    def _stop(self, name):
        runtime = self.processes.pop(name).runtime
        if runtime:
            runtime.__exit__()
            print(f"The log of {name}:\n{runtime.log}")
