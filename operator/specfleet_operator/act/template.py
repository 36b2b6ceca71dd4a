"""A revision's pod template, with every default resolved."""

from specfleet_api.pod import ADMIN_PORT, DEPLOYMENT_LABEL, GRPC_PORT, HTTP_PORT
from specfleet_api.resource import CONTAINER, Drafter, SecretKey, Spec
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
MOUNTS = {"cache": "/cache", "tmp": "/tmp", "shm": "/dev/shm", "podinfo": "/etc/specfleet"}
TLS = "/etc/specfleet-tls"
CERTIFICATE, PRIVATE_KEY = "tls.crt", "tls.key"  # the entries of a kubernetes.io/tls Secret


def secret_volume(name: str, secret: str, *entries: str) -> Body:
    items = [{"key": entry, "path": entry} for entry in entries]
    return {"name": name, "secret": {"secretName": secret, "items": items, "defaultMode": 0o440}}


def _drafter(drafter: Drafter) -> str:
    name = f":{drafter.name}" if drafter.name else ""
    return f"{drafter.type}{name}@{drafter.revision}" if drafter.revision else f"{drafter.type}{name}"


def command(name: str, model: str, flags: Flags) -> list[str]:
    return [name, model, *(f"--{flag}={value}" for flag, value in flags if value is not None)]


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
        ("termination-log", "/dev/termination-log"),
    ]


def _arguments(name: str, spec: Spec) -> list[str]:
    model, tls = spec.model, spec.tls_secret_ref
    flags = [
        *model_flags(spec),
        ("port", HTTP_PORT),
        ("grpc-port", GRPC_PORT),
        ("tls-cert", tls and f"{TLS}/{CERTIFICATE}"),
        ("tls-key", tls and f"{TLS}/{PRIVATE_KEY}"),
        *(("served-model-name", served) for served in dict.fromkeys([name, *model.served_names])),
        ("swap-size", model.kv_cache.swap_size),
        ("max-queue", spec.max_queue),
        *(("drafter", _drafter(drafter)) for drafter in spec.speculation.drafters),
        ("annotations", f"{MOUNTS['podinfo']}/annotations"),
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
    kept = [variable for variable in plain if not secrets.get(variable["name"])]
    return kept + [
        {"name": key, "valueFrom": {"secretKeyRef": ref.model_dump()}} for key, ref in secrets.items() if ref
    ]


def _cache(spec: Spec, config: RuntimeConfig) -> Body:
    if claim := spec.model.cache_claim:
        return {"persistentVolumeClaim": {"claimName": claim}}
    return config.cache_volume or {"emptyDir": {}}


def _container(name: str, spec: Spec, config: RuntimeConfig) -> Body:
    resources = spec.resources.model_dump(exclude_defaults=True)
    ports = {"http": HTTP_PORT, "grpc": GRPC_PORT, "admin": ADMIN_PORT}
    return {
        "name": CONTAINER,
        "image": spec.image or (config.image if spec.gpus else config.cpu_image),
        "imagePullPolicy": config.image_pull_policy,
        "args": _arguments(name, spec),
        "env": _environment(spec, config),
        "ports": [{"name": key, "containerPort": port} for key, port in ports.items()],
        "resources": merge(resources, {"limits": {config.gpu_resource: spec.gpus}}) if spec.gpus else resources,
        # /live answers while the model loads, so no load is too long for these.
        "startupProbe": _probe("/live", period=1, failures=600),
        "livenessProbe": _probe("/live", period=10, failures=6),
        "readinessProbe": _probe("/health", period=2, failures=3),
        "lifecycle": {"preStop": {"sleep": {"seconds": PRE_STOP}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": key, "mountPath": path} for key, path in MOUNTS.items()],
        "securityContext": CONFINED,
    }


def template(name: str, spec: Spec, config: RuntimeConfig) -> Body:
    annotations = {"path": "annotations", "fieldRef": {"fieldPath": "metadata.annotations"}}
    pod: Body = {
        "containers": [_container(name, spec, config)],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": config.image_pull_secrets,
        "securityContext": IDENTITY,
        "topologySpreadConstraints": [
            {
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": {DEPLOYMENT_LABEL: label_value(name)}},
            }
        ],
        "volumes": [
            {"name": "cache", **_cache(spec, config)},
            {"name": "tmp", "emptyDir": {}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            {"name": "podinfo", "downwardAPI": {"items": [annotations]}},
        ],
    }
    if spec.tls_secret_ref:  # as a whole folder, since a renewal would never reach a subPath
        pod["volumes"].append(secret_volume("tls", spec.tls_secret_ref.name, CERTIFICATE, PRIVATE_KEY))
        pod["containers"][0]["volumeMounts"].append({"name": "tls", "mountPath": TLS, "readOnly": True})
    if spec.gpus and config.runtime_class_name:
        pod["runtimeClassName"] = config.runtime_class_name
    merged = merge({"metadata": {}, "spec": pod}, spec.pod_template)
    if spec.gpus:  # after the merge, where a user's own tolerations would have replaced it
        toleration = {"key": config.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
        merged["spec"]["tolerations"] = [*merged["spec"].get("tolerations", ()), toleration]
    return merged
