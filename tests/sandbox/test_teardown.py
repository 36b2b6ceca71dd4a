"""However a cluster ends, the host is left as it was. These nodes have a folder of their own, and no images."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from specfleet_sandbox import host, programs, sandbox
from specfleet_sandbox.node import cgroups, init, network
from specfleet_sandbox.shell import wait_for

OWNER = """
import sys, time
from pathlib import Path
from specfleet_sandbox import nodes, sandbox
from specfleet_sandbox.node import supervisor
from specfleet_sandbox.node.layout import Hardware
supervisor.start(Path(sys.argv[1]), Hardware(), owned=True)
sandbox.wait_for_first_node()
nodes.add(disk_bytes=2**26)
print(supervisor.pid(), flush=True)
time.sleep(600)
"""


def host_state():
    forwarding = (network.IPV4.forwarding_sysctl, network.IPV6.forwarding_sysctl)
    return {
        "mounts": Path("/proc/self/mounts").read_text(),
        "interfaces": socket.if_nameindex(),
        "loop devices": sorted(Path("/sys/block").glob("loop*/loop")),
        "hostname": socket.gethostname(),
        "cgroups": sorted(cgroups.ROOT.rglob("specfleet-*")),
        "sysctls": [Path("/proc/sys", name).read_text() for name in (*init.HOST_WIDE_SYSCTLS, *forwarding)],
        "folders": [sorted(Path(top).glob("*")) for top in ("/etc", "/opt", "/usr/libexec", "/var/lib", "/var/log")],
        "kubeconfig": sorted(Path.home().glob(".kube/**/*")),
    }


def processes(state):
    found = []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if bytes(state) in command.read_bytes():
                found.append(command.parent.name)
        except OSError:  # it has just ended
            pass
    return found


@pytest.mark.parametrize("victim", ["owner", "supervisor"])
def test_nothing_outlives_a_killed_sandbox(can_run_sandbox, tmp_path, victim):
    with sandbox.exclusive():
        programs.fetch()
    home = tmp_path / host.HOME.name
    home.mkdir()
    (home / "programs").symlink_to(host.PROGRAMS)
    env = os.environ | {"SPECFLEET_CACHE": str(tmp_path)}
    state = home / "state"
    before = host_state()

    owner = subprocess.Popen([sys.executable, "-c", OWNER, tmp_path / "models"], env=env, stdout=subprocess.PIPE)
    with owner:
        try:
            supervisor = int(owner.stdout.readline())
            assert len(processes(state)) >= 10
            os.kill(owner.pid if victim == "owner" else supervisor, signal.SIGKILL)
            wait_for("the nodes to end", lambda: not processes(state), timeout=60)
        finally:
            owner.kill()
    if victim == "supervisor":
        subprocess.run([Path(sys.executable).with_name("specfleet"), "sandbox", "down"], env=env, check=True)

    wait_for("the state to go", lambda: not state.exists(), timeout=60)
    assert host_state() == before
