"""The building blocks of pod specs: flags, probes, security contexts and volumes."""

import math

from specfleet_api.base import SecretKeyRef
from specfleet_api.pod import ADMIN_PORT, GRPC_PORT, HTTP_PORT
from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.client import JsonObject

Flags = list[tuple[str, object]]  # Each flag's name, without its dashes, and its value.

NONROOT_UID = 65532
CONTAINER_SECURITY_CONTEXT = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}

PRE_STOP_SECONDS = 3  # An evicted pod serves on for this long, until every kube-proxy has dropped its endpoint.
SHUTDOWN_SECONDS = 7  # A server needs this long to exit after its last request.

DEAD_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
# Kubernetes' own default is 300 s. Either comes on top of the 40 or 50 s after which a silent node is tainted.
DEAD_NODE_SECONDS = 20

PODINFO_DIR = "/etc/specfleet"  # The downward API's files are here.
TLS_DIR = "/etc/specfleet-tls"
TERMINATION_LOG = "/dev/termination-log"

# These are the entries of a kubernetes.io/tls Secret.
TLS_CERTIFICATE = "tls.crt"
TLS_PRIVATE_KEY = "tls.key"


def pod_security_context(config: OperatorConfig) -> JsonObject:
    context = {
        "runAsNonRoot": True,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    if config.fixed_user:
        context |= {"runAsUser": NONROOT_UID, "runAsGroup": NONROOT_UID, "fsGroup": NONROOT_UID}
    return context


def with_dead_node_tolerations(pod_spec: JsonObject) -> JsonObject:
    """Has Kubernetes evict the pod soon after its node is lost. A toleration that it already has for that is kept."""
    tolerations = list(pod_spec.get("tolerations", ()))
    for taint in DEAD_NODE_TAINTS:
        if not any(_tolerates_eviction(toleration, taint) for toleration in tolerations):
            toleration = {"key": taint, "operator": "Exists", "effect": "NoExecute"}
            tolerations.append(toleration | {"tolerationSeconds": DEAD_NODE_SECONDS})
    return pod_spec | {"tolerations": tolerations}


def _tolerates_eviction(toleration: JsonObject, taint: str) -> bool:
    """An empty key or effect matches any."""
    return toleration.get("key") in (None, "", taint) and toleration.get("effect") in (None, "", "NoExecute")


def grace_period_seconds(drain_seconds: float) -> int:
    return math.ceil(drain_seconds) + PRE_STOP_SECONDS + SHUTDOWN_SECONDS


def format_flags(flags: Flags) -> list[str]:
    """A value of None leaves the flag out, and True gives it without a value."""
    arguments = []
    for name, value in flags:
        if value is True:
            arguments.append(f"--{name}")
        elif value is not None:
            arguments.append(f"--{name}={value}")
    return arguments


def listener_flags(*, uses_tls: bool) -> Flags:
    """The runtime and the gateway both take these."""
    flags: Flags = [("port", HTTP_PORT), ("grpc-port", GRPC_PORT)]
    if uses_tls:
        flags += [("tls-cert", f"{TLS_DIR}/{TLS_CERTIFICATE}"), ("tls-key", f"{TLS_DIR}/{TLS_PRIVATE_KEY}")]
    return flags


def find_env_var(container: JsonObject, name: str) -> JsonObject | None:
    return next((variable for variable in container.get("env", ()) if variable["name"] == name), None)


def secret_env_var(name: str, ref: SecretKeyRef) -> JsonObject:
    return {"name": name, "valueFrom": {"secretKeyRef": ref.model_dump()}}


def secret_volume(name: str, secret: str, *entries: str) -> JsonObject:
    items = [{"key": entry, "path": entry} for entry in entries]
    return {"name": name, "secret": {"secretName": secret, "items": items, "defaultMode": 0o440}}


def _http_probe(path: str, period_seconds: int, failure_threshold: int) -> JsonObject:
    return {
        "httpGet": {"path": path, "port": "admin"},
        "timeoutSeconds": 5,
        "periodSeconds": period_seconds,
        "failureThreshold": failure_threshold,
    }


def server_container(config: OperatorConfig) -> JsonObject:
    """The fields that the runtime's container and the gateway's have in common."""
    return {
        "imagePullPolicy": config.image_pull_policy,
        "ports": [
            {"name": "http", "containerPort": HTTP_PORT},
            {"name": "grpc", "containerPort": GRPC_PORT},
            {"name": "admin", "containerPort": ADMIN_PORT},
        ],
        # /live responds while the model loads, so these two never kill a pod for loading slowly.
        "startupProbe": _http_probe("/live", period_seconds=1, failure_threshold=600),
        "livenessProbe": _http_probe("/live", period_seconds=10, failure_threshold=6),
        "readinessProbe": _http_probe("/health", period_seconds=2, failure_threshold=3),
        "lifecycle": {"preStop": {"sleep": {"seconds": PRE_STOP_SECONDS}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "shm", "mountPath": "/dev/shm"},
            {"name": "podinfo", "mountPath": PODINFO_DIR},
        ],
        "securityContext": CONTAINER_SECURITY_CONTEXT,
    }


def server_pod_spec(
    container: JsonObject,
    config: OperatorConfig,
    *,
    spread_labels: dict[str, str],
    podinfo_file: JsonObject,
    tls_secret: str | None,
) -> JsonObject:
    """A pod around a `server_container`. The scheduler spreads the pods that have `spread_labels` over the nodes."""
    volumes: list[JsonObject] = [
        {"name": "tmp", "emptyDir": {}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
        {"name": "podinfo", "downwardAPI": {"items": [podinfo_file]}},
    ]
    if tls_secret:
        # It is mounted as a whole folder, because the kubelet never updates a subPath when a certificate is renewed.
        volumes.append(secret_volume("tls", tls_secret, TLS_CERTIFICATE, TLS_PRIVATE_KEY))
        tls_mount = {"name": "tls", "mountPath": TLS_DIR, "readOnly": True}
        container = container | {"volumeMounts": [*container["volumeMounts"], tls_mount]}

    return {
        "containers": [container],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": config.image_pull_secrets,
        "securityContext": pod_security_context(config),
        "topologySpreadConstraints": [
            {
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": spread_labels},
            }
        ],
        "volumes": volumes,
    }
