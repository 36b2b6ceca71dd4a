"""The first process in the namespaces. It walls the node off from the host, then keeps its programs running."""

import os
import socket
import sys
import time
from pathlib import Path

from specfleet_sandbox.host import LOGS, POD_CACHE, STATE
from specfleet_sandbox.node import cgroups, components, credentials, network
from specfleet_sandbox.shell import SandboxError, run, succeeds, wait_for

BOOTED = STATE / "booted"
MODELS = STATE / "models"  # a link to the host's hub cache
POD_USER = 65532

# The kubelet writes these, and no namespace isolates them.
HOST_WIDE_SYSCTLS = {"kernel/panic_on_oops": 1, "kernel/panic": 10, "vm/overcommit_memory": 1}


def isolate() -> None:
    socket.sethostname(network.NODE_NAME)
    cgroups.mount()
    run(["mount", "-t", "tmpfs", "tmpfs", "/run"])
    for target, folder in (("/var/lib", STATE / "lib"), ("/var/log", LOGS)):
        folder.mkdir(exist_ok=True)
        run(["mount", "--bind", folder, target])
    for folder in (Path("/proc/sys/kernel"), Path("/proc/sys/vm")):
        run(["mount", "--bind", "-o", "ro", folder, folder])
    for name, value in HOST_WIDE_SYSCTLS.items():
        scratch = Path("/run", Path(name).name)
        scratch.write_text(str(value))
        run(["mount", "--bind", scratch, f"/proc/sys/{name}"])
    run(["mount", "--make-rshared", "/"])  # among the node's own namespaces: the tie to the host's is already cut
    network.bring_up()


def share_models() -> None:
    """Pods may write their cache, which keeps compiled kernels, but only read the host's models inside it."""
    hub = POD_CACHE / "huggingface/hub"
    hub.mkdir(parents=True, exist_ok=True)
    for folder in (POD_CACHE, hub.parent):
        os.chown(folder, POD_USER, POD_USER)
    run(["mount", "--bind", "-o", "ro", MODELS, hub])


def spawn(program: str, arguments: list[str]) -> int:
    log = (os.POSIX_SPAWN_OPEN, 1, LOGS / f"{program}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    return os.posix_spawnp(program, [program, *arguments], os.environ, file_actions=[log, (os.POSIX_SPAWN_DUP2, 1, 2)])


def main() -> None:
    share_models()
    isolate()
    os.environ["KUBECACHEDIR"] = "/run/kubectl"
    credentials.issue_all()
    first, then = components.foundations(), components.clients()
    running = {spawn(program, arguments): program for program, arguments in first.items()}
    kubectl = ["kubectl", f"--kubeconfig={credentials.kubeconfig('admin')}"]
    wait_for("the API server", lambda: succeeds([*kubectl, "get", "--raw=/readyz"]), timeout=180)
    resources = "--resource=namespaces,services,endpoints,endpointslices.discovery.k8s.io"
    run([*kubectl, "create", "clusterrole", "coredns", "--verb=list,watch", resources])
    run([*kubectl, "create", "clusterrolebinding", "coredns", "--clusterrole=coredns", "--user=coredns"])
    running |= {spawn(program, arguments): program for program, arguments in then.items()}
    BOOTED.touch()

    while True:
        pid, status = os.wait()  # as the first process, this one also reaps every orphan
        if program := running.pop(pid, None):
            print(f"{program} ended with status {os.waitstatus_to_exitcode(status)}; starting it again.", flush=True)
            time.sleep(1)
            running[spawn(program, (first | then)[program])] = program


if __name__ == "__main__":
    try:
        main()
    except SandboxError as error:
        sys.exit(str(error))
