"""A new certificate authority for each cluster, and a certificate and kubeconfig for each party."""

import base64
from pathlib import Path

import yaml

from specfleet_sandbox.host import STATE
from specfleet_sandbox.node.network import API_ADDRESS, API_SERVICE_IP, NODE_IP, NODE_NAME
from specfleet_sandbox.shell import run

FOLDER = STATE / "credentials"
CONTEXT = "specfleet-sandbox"

CLIENTS = {
    "admin": "/O=system:masters/CN=admin",
    "controllers": "/CN=system:kube-controller-manager",
    "scheduler": "/CN=system:kube-scheduler",
    "proxy": "/CN=system:kube-proxy",
    "dns": "/CN=coredns",
    "kubelet": f"/O=system:nodes/CN=system:node:{NODE_NAME}",
}
API_NAMES = (
    f"IP:{NODE_IP},IP:{API_SERVICE_IP},"
    "DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
)


def certificate(party: str) -> Path:
    return FOLDER / f"{party}.crt"


def key(party: str) -> Path:
    return FOLDER / f"{party}.key"


def kubeconfig(party: str) -> Path:
    return FOLDER / f"{party}.kubeconfig"


def issue_all() -> None:
    FOLDER.mkdir(mode=0o700)
    _issue("ca", "/CN=specfleet-sandbox", "basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign")
    _issue("service-accounts", "/CN=service-accounts")
    # The API server is also the kubelet's client, for logs and exec.
    _issue("api", "/O=system:masters/CN=kube-apiserver", f"subjectAltName={API_NAMES}")
    for party, subject in CLIENTS.items():
        _issue(party, subject, *([f"subjectAltName=IP:{NODE_IP}"] if party == "kubelet" else []))
        _write_kubeconfig(party)


def _issue(party: str, subject: str, *extensions: str) -> None:
    issuer = [] if party == "ca" else ["-CA", str(certificate("ca")), "-CAkey", str(key("ca"))]
    run(
        [
            *("openssl", "req", "-x509", "-config", "/dev/null", "-days", "365", "-subj", subject, *issuer),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"),
            *("-keyout", key(party), "-out", certificate(party)),
            *(word for extension in extensions for word in ("-addext", extension)),
        ]
    )


def _write_kubeconfig(party: str) -> None:
    def data(path: Path) -> str:
        return base64.b64encode(path.read_bytes()).decode()

    cluster = {"server": API_ADDRESS, "certificate-authority-data": data(certificate("ca"))}
    user = {"client-certificate-data": data(certificate(party)), "client-key-data": data(key(party))}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": CONTEXT, "cluster": cluster}],
        "users": [{"name": party, "user": user}],
        "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": party}}],
        "current-context": CONTEXT,
    }
    kubeconfig(party).touch(mode=0o600)
    kubeconfig(party).write_text(yaml.safe_dump(config))
