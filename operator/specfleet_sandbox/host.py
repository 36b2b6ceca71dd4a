"""Checks that the host can run the sandbox, and names the one folder in which the sandbox keeps everything."""

import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specfleet_sandbox.shell import SandboxError, succeeds

# This is always a subfolder, even of SPECFLEET_CACHE, because the sandbox deletes things in it.
HOME = Path(os.environ.get("SPECFLEET_CACHE") or "/var/cache").resolve() / "specfleet-sandbox"

PROGRAMS = HOME / "programs"
BUILDS = HOME / "builds"
CONTAINERD = HOME / "containerd"
POD_CACHE = HOME / "pod-cache"
LOGS = HOME / "logs"
PERSISTENT_FOLDERS = (PROGRAMS, BUILDS, CONTAINERD, POD_CACHE, LOGS)  # Only `down --purge` removes these.
STATE = HOME / "state"  # It is removed when the cluster stops.

# This prefix runs a command so that all of its processes end with the caller, and none of its mounts reach the host.
ISOLATED = ("setpriv", "--pdeathsig", "KILL", "unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")

ALTERNATIVES = (
    "Without the sandbox, `specfleet demo --context NAME` runs in a cluster of yours, "
    "and `specfleet serve MODEL` runs one model with no cluster."
)


def unsupported_reason() -> str | None:
    """Says why the sandbox cannot run here, if it cannot."""
    if sys.platform != "linux":
        return "The sandbox needs Linux: run it with sudo on a Linux machine, real or virtual."
    if os.geteuid() != 0:
        return "The sandbox needs root, to make namespaces and cgroups: run the same command with sudo."
    missing = [name for name in ("apt-get", "perl", "unshare", "nsenter", "setpriv") if not shutil.which(name)]
    if missing:
        return f"The sandbox needs {', '.join(missing)}, as found on Debian and Ubuntu."
    if not succeeds([*ISOLATED, "--net", "--cgroup", "true"]):
        return "The sandbox may not make namespaces here: in a container, it needs --privileged."
    return None


def require() -> None:
    reason = unsupported_reason()
    if reason:
        raise SandboxError(f"{reason}\n{ALTERNATIVES}")


@contextmanager
def exclusive() -> Iterator[None]:
    """Locks the sandbox's folder, so that only one command at a time changes it. Others wait."""
    require()
    os.umask(0o022)  # Pods are not root, and must be able to read images and models.
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


if __name__ == "__main__":  # The Makefile runs this before anything is installed.
    try:
        require()
    except SandboxError as error:
        sys.exit(str(error))
