"""Connects to the running sandbox."""

import os
import sys
from pathlib import Path

from specfleet_sandbox import host, programs
from specfleet_sandbox.cluster import Cluster
from specfleet_sandbox.host import STATE
from specfleet_sandbox.node import credentials, network, supervisor
from specfleet_sandbox.node.layout import FIRST_NODE
from specfleet_sandbox.shell import SandboxError


def is_up() -> bool:
    return supervisor.pid() is not None


def connect() -> Cluster:
    """The cluster's commands run with the first node's network and DNS, but the host's files and processes."""
    host.require()
    if not is_up() or not FIRST_NODE.booted_file.exists():
        raise SandboxError("The sandbox is not up. Start it with `specfleet sandbox up`.")
    in_node_network = (*network.enter(FIRST_NODE), "unshare", "--mount")
    mount_then_exec = 'mount --bind "$1" /etc/resolv.conf && shift && exec "$@"'
    with_node_dns = ("sh", "-c", mount_then_exec, "sandbox", str(network.RESOLV_CONF))
    env = network.without_proxies(os.environ) | {
        "PATH": os.pathsep.join([str(programs.CLIENTS), os.environ["PATH"], str(Path(sys.executable).parent)]),
        "KUBECONFIG": str(credentials.kubeconfig("admin")),
        "KUBECACHEDIR": str(STATE / "kubectl"),
        **{f"HELM_{kind}_HOME": str(STATE / "helm") for kind in ("CACHE", "CONFIG", "DATA")},
    }
    return Cluster(credentials.CONTEXT, prefix=(*in_node_network, *with_node_dns), env=env)
