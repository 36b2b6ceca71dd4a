"""A revision's pod template, with every default resolved."""

from specfleet_api.pod import ADMIN_PORT, DEPLOYMENT_LABEL, GRPC_PORT, HTTP_PORT
from specfleet_api.resource import CONTAINER, Drafter, SecretKey, Spec
from specfleet_operator.act import telemetry
from specfleet_operator.act.merge import merge
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.kube import Body
from specfleet_operator.labels import label_value

Flags = list[tuple[str, object]]

USER = 65532
API_KEY = "SPECFLEET_API_KEY"
PRE_STOP = 3  # seconds for an evicted pod's leaving to reach every kube-proxy
ENVIRONMENT = {
    "HOME": "/tmp",
    "USER": "specfleet",  # torch asks for a user name, and an image need not have one for the uid
    "HF_HOME": "/cache/huggingface",
    "NUMBA_CACHE_DIR": "/cache/numba",
    "TRITON_CACHE_DIR": "/cache/triton",
}
IDENTITY = {
    "runAsNonRoot": True,
    "runAsUser": USER,
    "runAsGroup": USER,
    "fsGroup": USER,
    "fsGroupChangePolicy": "OnRootMismatch",
    "seccompProfile": {"type": "RuntimeDefault"},
}
CONFINED = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
MOUNTS = {"tmp": "/tmp", "shm": "/dev/shm", "podinfo": "/etc/specfleet"}
TLS = "/etc/specfleet-tls"
CERTIFICATE, PRIVATE_KEY = "tls.crt", "tls.key"  # the entries of a kubernetes.io/tls Secret
TERMINATION_LOG = "/dev/termination-log"


def from_secret(name: str, ref: SecretKey) -> Body:
    return {"name": name, "valueFrom": {"secretKeyRef": ref.model_dump()}}


def secret_volume(name: str, secret: str, *entries: str) -> Body:
    items = [{"key": entry, "path": entry} for entry in entries]
    return {"name": name, "secret": {"secretName": secret, "items": items, "defaultMode": 0o440}}


def _drafter(drafter: Drafter) -> str:
    name = f":{drafter.name}" if drafter.name else ""
    return f"{drafter.type}{name}@{drafter.revision}" if drafter.revision else f"{drafter.type}{name}"


def options(flags: Flags) -> list[str]:
    """None leaves a flag out, and True gives it bare."""
    return [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in flags if value is not None]


def command(name: str, model: str, flags: Flags) -> list[str]:
    return [name, model, *options(flags)]


def listener_flags(tls: bool) -> Flags:
    """Those that a target and a gateway both take."""
    files: Flags = [("tls-cert", f"{TLS}/{CERTIFICATE}"), ("tls-key", f"{TLS}/{PRIVATE_KEY}")] if tls else []
    return [("port", HTTP_PORT), ("grpc-port", GRPC_PORT), *files]


def model_flags(spec: Spec) -> Flags:
    """Those that a target and a draft pool both take. An earlier image knows nothing of ranks, so 1 is left out."""
    model, layout = spec.model, {"tensor-parallel": spec.ranks, "pipeline-parallel": spec.pipeline_parallel}
    return [
        ("revision", model.revision),
        ("host", "0.0.0.0"),
        ("admin-port", ADMIN_PORT),
        ("device", "cuda" if spec.gpus else "cpu"),
        ("weights", model.weights),
        ("kv-cache", model.kv_cache.dtype),
        ("kv-cache-size", model.kv_cache.size),
        ("max-context", model.max_context),
        *((flag, count) for flag, count in layout.items() if count > 1),
        ("termination-log", TERMINATION_LOG),
    ]


def _arguments(name: str, spec: Spec) -> list[str]:
    model = spec.model
    flags = [
        *model_flags(spec),
        *listener_flags(spec.tls_secret_ref is not None),
        *(("served-model-name", served) for served in dict.fromkeys([name, *model.served_names])),
        ("swap-size", model.kv_cache.swap_size),
        ("max-queue", spec.max_queue),
        *(("drafter", _drafter(drafter)) for drafter in spec.speculation.drafters),
        ("annotations", f"{MOUNTS['podinfo']}/annotations"),
        *telemetry.flags(spec.telemetry),
        ("no-risk-score", None if spec.telemetry.risk_score else True),
    ]
    return command("serve", model.name, flags)


def _probe(path: str, period: int, failures: int) -> Body:
    check = {"httpGet": {"path": path, "port": "admin"}, "timeoutSeconds": 5}
    return check | {"periodSeconds": period, "failureThreshold": failures}


def _environment(spec: Spec, config: RuntimeConfig) -> list[Body]:
    secrets: dict[str, SecretKey | None] = {
        API_KEY: spec.api_key_secret_ref,
        "HF_TOKEN": spec.model.hub_token_secret_ref,
    }
    plain = merge([{"name": key, "value": value} for key, value in ENVIRONMENT.items()], config.env, "env")
    own = [from_secret(key, ref) for key, ref in secrets.items() if ref] + telemetry.environment(spec.telemetry)
    return [variable for variable in plain if all(variable["name"] != other["name"] for other in own)] + own


def _cache(spec: Spec, config: RuntimeConfig) -> Body:
    if claim := spec.model.cache_claim:
        return {"persistentVolumeClaim": {"claimName": claim}}
    return config.cache_volume or {"emptyDir": {}}


def server(config: RuntimeConfig) -> Body:
    """What the runtime's container and the gateway's have in common."""
    ports = {"http": HTTP_PORT, "grpc": GRPC_PORT, "admin": ADMIN_PORT}
    return {
        "imagePullPolicy": config.image_pull_policy,
        "ports": [{"name": key, "containerPort": port} for key, port in ports.items()],
        # /live answers while the model loads, so no load is too long for these.
        "startupProbe": _probe("/live", period=1, failures=600),
        "livenessProbe": _probe("/live", period=10, failures=6),
        "readinessProbe": _probe("/health", period=2, failures=3),
        "lifecycle": {"preStop": {"sleep": {"seconds": PRE_STOP}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": key, "mountPath": path} for key, path in MOUNTS.items()],
        "securityContext": CONFINED,
    }


def hardened(
    container: Body, config: RuntimeConfig, peers: dict[str, str], podinfo: Body, tls_secret: str | None
) -> Body:
    """A server's pod, which is spread apart from those with the labels `peers`."""
    pod: Body = {
        "containers": [container],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": config.image_pull_secrets,
        "securityContext": IDENTITY,
        "topologySpreadConstraints": [
            {
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": peers},
            }
        ],
        "volumes": [
            {"name": "tmp", "emptyDir": {}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            {"name": "podinfo", "downwardAPI": {"items": [podinfo]}},
        ],
    }
    if tls_secret:  # as a whole folder, since a renewal would never reach a subPath
        pod["volumes"].append(secret_volume("tls", tls_secret, CERTIFICATE, PRIVATE_KEY))
        container["volumeMounts"].append({"name": "tls", "mountPath": TLS, "readOnly": True})
    return pod


def _container(name: str, spec: Spec, config: RuntimeConfig) -> Body:
    resources = spec.resources.model_dump(exclude_defaults=True)
    container: Body = server(config) | {
        "name": CONTAINER,
        "image": spec.image or (config.image if spec.gpus else config.cpu_image),
        "args": _arguments(name, spec),
        "env": _environment(spec, config),
        "resources": merge(resources, {"limits": {config.gpu_resource: spec.gpus}}) if spec.gpus else resources,
    }
    container["volumeMounts"].insert(0, {"name": "cache", "mountPath": "/cache"})
    return container


def template(name: str, spec: Spec, config: RuntimeConfig) -> Body:
    annotations = {"path": "annotations", "fieldRef": {"fieldPath": "metadata.annotations"}}
    tls_secret = spec.tls_secret_ref.name if spec.tls_secret_ref else None
    pod = hardened(
        _container(name, spec, config), config, {DEPLOYMENT_LABEL: label_value(name)}, annotations, tls_secret
    )
    pod["volumes"].insert(0, {"name": "cache", **_cache(spec, config)})
    if spec.gpus and config.runtime_class_name:
        pod["runtimeClassName"] = config.runtime_class_name
    merged = merge({"metadata": {}, "spec": pod}, spec.pod_template)
    if spec.gpus:  # after the merge, where a user's own tolerations would have replaced it
        toleration = {"key": config.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
        merged["spec"]["tolerations"] = [*merged["spec"].get("tolerations", ()), toleration]
    return merged
