"""Issues a new certificate authority for each cluster, and a certificate and kubeconfig for each identity."""

import base64
from pathlib import Path

import yaml

from specfleet_sandbox.host import STATE
from specfleet_sandbox.node import network
from specfleet_sandbox.node.layout import Node
from specfleet_sandbox.shell import run

FOLDER = STATE / "credentials"
CONTEXT = "specfleet-sandbox"

CLIENT_SUBJECTS = {
    "admin": "/O=system:masters/CN=admin",
    "controllers": "/CN=system:kube-controller-manager",
    "scheduler": "/CN=system:kube-scheduler",
    "proxy": "/CN=system:kube-proxy",
    "dns": "/CN=coredns",
}
API_SERVER_DNS_NAMES = (
    "DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
)


def certificate(identity: str) -> Path:
    return FOLDER / f"{identity}.crt"


def key(identity: str) -> Path:
    return FOLDER / f"{identity}.key"


def kubeconfig(identity: str) -> Path:
    return FOLDER / f"{identity}.kubeconfig"


def issue_for_control_plane() -> None:
    FOLDER.mkdir(mode=0o700)
    _issue("ca", "/CN=specfleet-sandbox", "basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign")
    _issue("service-accounts", "/CN=service-accounts")
    # The API server is also the kubelet's client, for logs and exec.
    alt_names = f"IP:{network.node_ip()},IP:{network.addresses().api_service_ip},{API_SERVER_DNS_NAMES}"
    _issue("api", "/O=system:masters/CN=kube-apiserver", f"subjectAltName={alt_names}")
    for identity, subject in CLIENT_SUBJECTS.items():
        _issue(identity, subject)
        _write_kubeconfig(identity)


def issue_for_kubelet(node: Node) -> None:
    """The identity is the node's name. The kubelet is also a server, so its certificate names its address."""
    _issue(node.name, f"/O=system:nodes/CN=system:node:{node.name}", f"subjectAltName=IP:{network.node_ip(node)}")
    _write_kubeconfig(node.name)


def _issue(identity: str, subject: str, *extensions: str) -> None:
    command = ["openssl", "req", "-x509", "-config", "/dev/null", "-days", "365", "-subj", subject]
    if identity != "ca":
        command += ["-CA", str(certificate("ca")), "-CAkey", str(key("ca"))]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    command += ["-keyout", str(key(identity)), "-out", str(certificate(identity))]
    for extension in extensions:
        command += ["-addext", extension]
    run(command)


def _write_kubeconfig(identity: str) -> None:
    def base64_of(path: Path) -> str:
        return base64.b64encode(path.read_bytes()).decode()

    cluster = {"server": network.addresses().api_url, "certificate-authority-data": base64_of(certificate("ca"))}
    user = {"client-certificate-data": base64_of(certificate(identity)), "client-key-data": base64_of(key(identity))}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": CONTEXT, "cluster": cluster}],
        "users": [{"name": identity, "user": user}],
        "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": identity}}],
        "current-context": CONTEXT,
    }
    kubeconfig(identity).touch(mode=0o600)
    kubeconfig(identity).write_text(yaml.safe_dump(config))
