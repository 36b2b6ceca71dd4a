"""The command line and configuration of each program in the cluster."""

import json

from specfleet_sandbox.images import PAUSE_IMAGE
from specfleet_sandbox.node import network
from specfleet_sandbox.node.credentials import CONTEXT, certificate, key, kubeconfig
from specfleet_sandbox.node.layout import FIRST_NODE, Node
from specfleet_sandbox.node.network import DOMAIN
from specfleet_sandbox.programs import CONDA_ROOT

Commands = dict[str, list[str]]  # Each program's arguments, by its name.

VOLUME_PLUGINS = "/var/lib/kubelet/volume-plugins"  # The default would be made in the host's /usr.


def container_runtime(node: Node) -> Commands:
    return {"containerd": [f"--config={_write_config(node, 'containerd.toml', _containerd_config(node))}"]}


def api_server() -> Commands:
    return {
        "etcd": ["--data-dir=/var/lib/etcd", "--unsafe-no-fsync", "--logger=zap"],
        "kube-apiserver": [
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={network.node_ip()}",
            f"--service-cluster-ip-range={network.addresses().service_cidr}",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--anonymous-auth=false",
            f"--client-ca-file={certificate('ca')}",
            f"--tls-cert-file={certificate('api')}",
            f"--tls-private-key-file={key('api')}",
            f"--kubelet-certificate-authority={certificate('ca')}",
            f"--kubelet-client-certificate={certificate('api')}",
            f"--kubelet-client-key={key('api')}",
            "--kubelet-preferred-address-types=InternalIP",
            f"--service-account-key-file={certificate('service-accounts')}",
            f"--service-account-signing-key-file={key('service-accounts')}",
            f"--service-account-issuer=https://kubernetes.default.svc.{DOMAIN}",
        ],
    }


def controllers() -> Commands:
    """The rest of the control plane, which starts once the API server is ready."""
    single_instance = ["--leader-elect=false", "--secure-port=0"]
    return {
        "kube-controller-manager": [
            f"--kubeconfig={kubeconfig('controllers')}",
            "--use-service-account-credentials",
            f"--root-ca-file={certificate('ca')}",
            f"--flex-volume-plugin-dir={VOLUME_PLUGINS}",
            "--kube-api-qps=200",
            *single_instance,
        ],
        "kube-scheduler": [f"--kubeconfig={kubeconfig('scheduler')}", *single_instance],
        "coredns": [f"-conf={_write_config(FIRST_NODE, 'Corefile', _coredns_config())}"],
    }


def node_agents(node: Node) -> Commands:
    return {
        "kubelet": [
            f"--kubeconfig={kubeconfig(node.name)}",
            f"--config={_write_config(node, 'kubelet.json', json.dumps(_kubelet_config(node)))}",
            f"--node-ip={network.node_ip(node)}",
        ],
        "kube-proxy": [
            f"--kubeconfig={kubeconfig('proxy')}",
            "--proxy-mode=nftables",
            f"--bind-address={network.node_ip(node)}",
            f"--cluster-cidr={network.addresses().cluster_cidr}",
            "--conntrack-max-per-core=0",  # Leave this limit alone, since it is the host's.
        ],
    }


def _write_config(node: Node, name: str, text: str) -> str:
    path = node.folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return str(path)


def _containerd_config(node: Node) -> str:
    _write_config(node, "cni/pods.conflist", json.dumps(network.cni_config(node)))
    return f"""
version = 2
root = "{node.containerd_root}"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "{CONDA_ROOT}/lib/cni", conf_dir = "{node.folder}/cni" }}
"""


def _kubelet_config(node: Node) -> dict[str, object]:
    # No pod is evicted for space on the host's disk. A disk of the node's own has the kubelet's usual threshold.
    min_free_disk = "10%" if node.hardware.disk_bytes else "0%"
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": str(certificate("ca"))}},
        "tlsCertFile": str(certificate(node.name)),
        "tlsPrivateKeyFile": str(key(node.name)),
        "clusterDNS": [network.node_ip()],
        "clusterDomain": DOMAIN,
        "resolvConf": "",
        "volumePluginDir": VOLUME_PLUGINS,
        "failSwapOn": False,
        "featureGates": {"KubeletInUserNamespace": True},  # Carry on where a host-wide setting cannot be changed.
        "imageGCHighThresholdPercent": 100,  # No image can be pulled again.
        "evictionHard": {"nodefs.available": min_free_disk, "imagefs.available": "0%"},
    }


def _coredns_config() -> str:
    return f"""
.:53 {{
    bind {network.node_ip()}
    errors
    kubernetes {DOMAIN} in-addr.arpa ip6.arpa {{
        kubeconfig {kubeconfig("dns")} {CONTEXT}
    }}
}}
"""
