"""PID 1 of a node's namespaces. It isolates the node from the host, then keeps the cluster's programs running."""

import os
import socket
import sys
import time
from pathlib import Path

from specfleet_sandbox.host import POD_CACHE, STATE
from specfleet_sandbox.node import cgroups, components, credentials, network
from specfleet_sandbox.node.layout import Node
from specfleet_sandbox.shell import SandboxError, run, succeeds, wait_for

MODELS = STATE / "models"  # A symlink to the host's hub cache.
POD_USER = 65532
KUBELET_FOLDER = Path("/var/lib/kubelet")

# The kubelet writes these, and no namespace isolates them. So each is covered with a scratch file, which
# already has the value that the kubelet wants.
HOST_WIDE_SYSCTLS = {"kernel/panic_on_oops": 1, "kernel/panic": 10, "vm/overcommit_memory": 1}


def _isolate(node: Node) -> None:
    socket.sethostname(node.name)
    cgroups.mount()
    run(["mount", "-t", "tmpfs", "tmpfs", "/run"])
    for target, folder in (("/var/lib", node.folder / "lib"), ("/var/log", node.logs)):
        folder.mkdir(exist_ok=True)
        run(["mount", "--bind", folder, target])
    if node.hardware.disk_bytes:
        _mount_disk(node.folder / "disk.img", node.hardware.disk_bytes)

    for folder in (Path("/proc/sys/kernel"), Path("/proc/sys/vm")):
        run(["mount", "--bind", "-o", "ro", folder, folder])
    for name, value in HOST_WIDE_SYSCTLS.items():
        scratch = Path("/run", Path(name).name)
        scratch.write_text(str(value))
        run(["mount", "--bind", scratch, f"/proc/sys/{name}"])
    # Mounts then propagate among the node's own namespaces. Propagation to the host's is already off.
    run(["mount", "--make-rshared", "/"])
    network.bring_up(node)


def _mount_disk(image: Path, size_bytes: int) -> None:
    """The kubelet gets a filesystem in a sparse file. Its loop device is freed when the node's mounts go."""
    if not image.exists():
        with image.open("wb") as file:
            file.truncate(size_bytes)
        run(["mkfs.ext4", "-q", "-m", "0", image])
    KUBELET_FOLDER.mkdir(exist_ok=True)
    run(["mount", "-o", "loop", image, KUBELET_FOLDER])


def _share_models() -> None:
    """Pods may write their cache, which keeps compiled kernels, but only read the host's models inside it."""
    hub = POD_CACHE / "huggingface/hub"
    hub.mkdir(parents=True, exist_ok=True)
    for folder in (POD_CACHE, hub.parent):
        os.chown(folder, POD_USER, POD_USER)
    run(["mount", "--bind", "-o", "ro", MODELS, hub])


class Programs:
    """Starts programs, each with its output appended to a log of its own, and starts again any that ends."""

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._command_by_pid: dict[int, list[str]] = {}

    def start(self, commands: components.Commands) -> None:
        for program, arguments in commands.items():
            self._spawn([program, *arguments])

    def restart_forever(self) -> None:
        while True:
            pid, status = os.wait()
            command = self._command_by_pid.pop(pid, None)
            if command is None:  # As PID 1, this process also reaps every orphan.
                continue
            print(f"{command[0]} ended with status {os.waitstatus_to_exitcode(status)}; starting it again.", flush=True)
            time.sleep(1)
            self._spawn(command)

    def _spawn(self, command: list[str]) -> None:
        log_flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        stdout_to_log = (os.POSIX_SPAWN_OPEN, 1, self._logs / f"{command[0]}.log", log_flags, 0o600)
        stderr_to_stdout = (os.POSIX_SPAWN_DUP2, 1, 2)
        pid = os.posix_spawnp(command[0], command, os.environ, file_actions=[stdout_to_log, stderr_to_stdout])
        self._command_by_pid[pid] = command


def _start_control_plane(programs: Programs) -> None:
    os.environ["KUBECACHEDIR"] = "/run/kubectl"
    credentials.issue_for_control_plane()
    programs.start(components.api_server())
    kubectl = ["kubectl", f"--kubeconfig={credentials.kubeconfig('admin')}"]
    wait_for("the API server", lambda: succeeds([*kubectl, "get", "--raw=/readyz"]), timeout=180)

    resources = "--resource=namespaces,services,endpoints,endpointslices.discovery.k8s.io"
    run([*kubectl, "create", "clusterrole", "coredns", "--verb=list,watch", resources])
    run([*kubectl, "create", "clusterrolebinding", "coredns", "--clusterrole=coredns", "--user=coredns"])
    programs.start(components.controllers())


def main(node: Node) -> None:
    _share_models()
    _isolate(node)
    programs = Programs(node.logs)
    programs.start(components.container_runtime(node))
    if node.is_first:
        _start_control_plane(programs)
    node.booted_file.touch()

    if not node.is_first:
        wait_for("a link and the images", node.join_file.exists, timeout=900, interval=0.1)
    credentials.issue_for_kubelet(node)
    programs.start(components.node_agents(node))
    programs.restart_forever()


if __name__ == "__main__":
    try:
        main(Node(int(sys.argv[1])))
    except SandboxError as error:
        sys.exit(str(error))
