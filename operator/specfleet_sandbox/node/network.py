"""The cluster's private network. It has no link to the host's, so these addresses can clash with nothing.

The first node is the router, with a link to each worker. No link uses ARP, and a packet for a node that has no link
goes to a device with no ports. So a lost node is silent: nothing tells a sender that it is gone.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import ip_network
from pathlib import Path

from specfleet_sandbox.host import STATE
from specfleet_sandbox.node.layout import FIRST_NODE, Node
from specfleet_sandbox.programs import BUSYBOX
from specfleet_sandbox.shell import run, succeeds

DOMAIN = "cluster.local"
RESOLV_CONF = STATE / "resolv.conf"
IPV6_FILE = STATE / "ipv6"  # It exists if the cluster uses IPv6.

DEVICE = "node0"  # It holds the node's address, and drops whatever is sent to it.
UPLINK = "veth0"  # The kernel gives this name to the worker's end of its link.
LINK_MAC = "02:00:00:00:00:01"  # Without ARP a frame goes to the sender's own address, so both ends have this one.


@dataclass(frozen=True)
class Addresses:
    """The cluster's addresses in one IP family."""

    node_cidr: str
    cluster_cidr: str  # It holds every node's pods.
    service_cidr: str
    pod_prefix_length: int
    everywhere: str
    forwarding_sysctl: str

    def node_ip(self, node: Node) -> str:
        return str(ip_network(self.node_cidr)[node.number])

    def pod_cidr(self, node: Node) -> str:
        subnets = list(ip_network(self.cluster_cidr).subnets(new_prefix=self.pod_prefix_length))
        return str(subnets[node.number - 1])

    @property
    def api_service_ip(self) -> str:
        return str(ip_network(self.service_cidr)[1])

    @property
    def api_url(self) -> str:
        ip = self.node_ip(FIRST_NODE)
        return f"https://[{ip}]:6443" if ":" in ip else f"https://{ip}:6443"


IPV4 = Addresses(
    node_cidr="10.243.0.0/24",
    cluster_cidr="10.244.0.0/16",
    service_cidr="10.96.0.0/16",
    pod_prefix_length=24,
    everywhere="0.0.0.0/0",
    forwarding_sysctl="net/ipv4/ip_forward",
)
IPV6 = Addresses(
    node_cidr="fd00:10:243::/64",
    cluster_cidr="fd00:10:244::/56",
    service_cidr="fd00:10:96::/112",
    pod_prefix_length=64,
    everywhere="::/0",
    forwarding_sysctl="net/ipv6/conf/all/forwarding",
)


def addresses() -> Addresses:
    """Returns those of the running cluster."""
    return IPV6 if IPV6_FILE.exists() else IPV4


def node_ip(node: Node = FIRST_NODE) -> str:
    return addresses().node_ip(node)


def cni_config(node: Node) -> dict[str, object]:
    # Pods get routed links instead of a bridge, since a Service's rules would see bridged packets only with a kernel
    # module loaded on the host.
    ipam = {"type": "host-local", "subnet": addresses().pod_cidr(node), "routes": [{"dst": addresses().everywhere}]}
    return {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]}


def bring_up(node: Node) -> None:
    """Run inside the node's namespaces, where the sysctl too is the node's own."""
    plan = addresses()
    Path("/proc/sys", plan.forwarding_sysctl).write_text("1")
    commands = [
        "link set lo up",
        f"link add {DEVICE} type bridge",
        f"link set {DEVICE} arp off up",
        f"address add {ip_network(plan.node_ip(node))} dev {DEVICE}",
        # A packet needs some route before a Service's rule can redirect it.
        f"route add {plan.service_cidr} dev {DEVICE}",
        # A running node reports that a pod of its own is gone.
        f"route add unreachable {plan.pod_cidr(node)}",
    ]
    if node.is_first:
        commands += [f"route add {cidr} dev {DEVICE}" for cidr in (plan.node_cidr, plan.cluster_cidr)]
        search = f"default.svc.{DOMAIN} svc.{DOMAIN} {DOMAIN}"
        RESOLV_CONF.write_text(f"nameserver {plan.node_ip(node)}\nsearch {search}\noptions ndots:5\n")
    for command in commands:
        run([BUSYBOX, "ip", *command.split()])


def plug_in(worker: Node) -> None:
    """Links a worker that has just booted to the first node."""
    succeeds(_ip_command(FIRST_NODE, f"link delete {worker.name}"))  # The kernel may not have dropped the last one yet.
    for command in (
        f"link add {worker.name} type veth",
        f"link set {worker.name} netns {FIRST_NODE.pid}",
        f"link set {UPLINK} address {LINK_MAC}",
        f"link set {UPLINK} arp off up",
        f"route add {addresses().everywhere} dev {UPLINK}",
    ):
        run(_ip_command(worker, command))
    run(_ip_command(FIRST_NODE, f"link set {worker.name} address {LINK_MAC}"))
    reconnect(worker)


def cut_off(worker: Node) -> None:
    """The link's routes go with it, so packets for the worker are dropped."""
    run(_ip_command(FIRST_NODE, f"link set {worker.name} down"))


def reconnect(worker: Node) -> None:
    run(_ip_command(FIRST_NODE, f"link set {worker.name} arp off up"))
    for cidr in (ip_network(node_ip(worker)), addresses().pod_cidr(worker)):
        run(_ip_command(FIRST_NODE, f"route replace {cidr} dev {worker.name}"))


def enter(node: Node) -> tuple[str, ...]:
    """Returns a prefix that runs a command in the node's network."""
    return ("nsenter", f"--net=/proc/{node.pid}/ns/net")


def _ip_command(node: Node, command: str) -> list[str]:
    return [*enter(node), str(BUSYBOX), "ip", *command.split()]


def without_proxies(env: Mapping[str, str]) -> dict[str, str]:
    """The host's proxies cannot be reached from this network."""
    return {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
