"""The pod template of a revision, with every default resolved and the user's `podTemplate` merged in."""

from specfleet_api.pod import ADMIN_PORT
from specfleet_api.resource import RUNTIME_CONTAINER, DrafterSpec, Spec
from specfleet_api.settings import default_cache_type
from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import IN_SERVICE_GATE, deployment_selector
from specfleet_operator.manifests.common import istio
from specfleet_operator.manifests.common.merge import strategic_merge
from specfleet_operator.manifests.common.pod_spec import (
    PODINFO_DIR,
    TERMINATION_LOG,
    Flags,
    format_flags,
    listener_flags,
    secret_env_var,
    server_container,
    server_pod_spec,
)
from specfleet_operator.manifests.common.stores import store_credentials
from specfleet_operator.manifests.common.telemetry import telemetry_env, telemetry_flags
from specfleet_serving.auth.key_sources import API_KEY_VARIABLE

CACHE_VOLUME = "cache"
DEFAULT_ENV = {
    "HOME": "/tmp",
    "USER": "specfleet",  # torch asks for a user name, and the image may have none for our uid.
    "HF_HOME": "/cache/huggingface",
    "NUMBA_CACHE_DIR": "/cache/numba",
    "TRITON_CACHE_DIR": "/cache/triton",
}


def runtime_template(deployment: str, spec: Spec, config: OperatorConfig) -> JsonObject:
    pod_spec = server_pod_spec(
        _container(deployment, spec, config),
        config,
        spread_labels=deployment_selector(deployment),
        podinfo_file={"path": "annotations", "fieldRef": {"fieldPath": "metadata.annotations"}},
        tls_secret=spec.tls_secret_ref.name if spec.tls_secret_ref else None,
    )
    pod_spec["volumes"].insert(0, {"name": CACHE_VOLUME, **_cache_volume_source(spec, config)})
    if spec.gpus and config.runtime_class_name:
        pod_spec["runtimeClassName"] = config.runtime_class_name
    if config.drain_by_readiness:
        pod_spec["readinessGates"] = [{"conditionType": IN_SERVICE_GATE}]
    for patch in store_credentials(spec.model):
        pod_spec = strategic_merge(pod_spec, patch)

    annotations = istio.pod_annotations(config, is_pipeline_stage=spec.pipeline_parallel > 1)
    metadata = {"annotations": annotations} if annotations else {}
    template = strategic_merge({"metadata": metadata, "spec": pod_spec}, spec.pod_template)

    # This comes after the merge, in which the user's own tolerations would have replaced it.
    if spec.gpus:
        toleration = {"key": config.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
        template["spec"]["tolerations"] = [*template["spec"].get("tolerations", ()), toleration]
    return template


def chart_image(spec: Spec, config: OperatorConfig) -> str:
    return config.image if spec.gpus else config.cpu_image


def model_flags(spec: Spec, config: OperatorConfig) -> Flags:
    """`specfleet serve` and `specfleet pool` both take these."""
    model = spec.model
    flags: Flags = [
        ("revision", model.revision),
        ("host", config.listen_host),
        ("admin-port", ADMIN_PORT),
        ("device", "cuda" if spec.gpus else "cpu"),
        ("weights", model.weights),
        ("activations", model.activations),
        ("kv-cache", model.kv_cache.dtype or default_cache_type(model.weights)),
        ("kv-cache-size", model.kv_cache.size),
        ("max-context", model.max_context),
        ("max-num-seqs", spec.max_num_seqs),
        ("max-num-batched-tokens", spec.max_num_batched_tokens),
    ]
    # An older image does not know these two flags, so they are left out where they would be 1.
    if spec.ranks_per_pod > 1:
        flags.append(("tensor-parallel", spec.ranks_per_pod))
    if spec.pipeline_parallel > 1:
        flags.append(("pipeline-parallel", spec.pipeline_parallel))
    flags.append(("termination-log", TERMINATION_LOG))
    return flags


def _container(deployment: str, spec: Spec, config: OperatorConfig) -> JsonObject:
    resources = spec.resources.model_dump(exclude_defaults=True)
    if spec.gpus:
        resources = strategic_merge(resources, {"limits": {config.gpu_resource: spec.gpus}})

    container: JsonObject = server_container(config) | {
        "name": RUNTIME_CONTAINER,
        "image": spec.image or chart_image(spec, config),
        "args": _serve_arguments(deployment, spec, config),
        "env": _env(spec, config),
        "resources": resources,
    }
    container["volumeMounts"].insert(0, {"name": CACHE_VOLUME, "mountPath": "/cache"})
    return container


def _serve_arguments(deployment: str, spec: Spec, config: OperatorConfig) -> list[str]:
    unique_names = dict.fromkeys([deployment, *spec.model.served_names])

    flags = model_flags(spec, config) + listener_flags(uses_tls=spec.tls_secret_ref is not None)
    flags += [("adapter", spec.model.adapter), ("adapter-revision", spec.model.adapter_revision)]
    flags += [("served-model-name", name) for name in unique_names]
    flags += [("swap-size", spec.model.kv_cache.swap_size), ("max-queue", spec.max_queue)]
    flags += [("drafter", _drafter_argument(drafter)) for drafter in spec.speculation.drafters or ()]
    flags += [("allowed-origins", origin) for origin in spec.allowed_origins]
    if spec.model.chat_template:
        # Kubernetes would expand $(NAME) to a variable, which may be a key. It reads $$ as one $.
        flags.append(("chat-template", spec.model.chat_template.replace("$", "$$")))
    flags.append(("annotations", f"{PODINFO_DIR}/annotations"))
    flags += telemetry_flags(spec.telemetry)
    if not spec.telemetry.risk_score:
        flags.append(("no-risk-score", True))
    return ["serve", spec.model.name, *format_flags(flags)]


def _drafter_argument(drafter: DrafterSpec) -> str:
    """TYPE[:NAME][@COMMIT]"""
    argument: str = drafter.type
    if drafter.name:
        argument += f":{drafter.name}"
    if drafter.revision:
        argument += f"@{drafter.revision}"
    return argument


def _env(spec: Spec, config: OperatorConfig) -> list[JsonObject]:
    """The chart's variables override the defaults, and those that follow from the spec override both."""
    defaults = [{"name": name, "value": value} for name, value in DEFAULT_ENV.items()]
    from_chart = strategic_merge(defaults, config.env, field="env")

    from_spec = []
    if spec.api_key_secret_ref:
        from_spec.append(secret_env_var(API_KEY_VARIABLE, spec.api_key_secret_ref))
    if spec.model.hub_token_secret_ref:
        from_spec.append(secret_env_var("HF_TOKEN", spec.model.hub_token_secret_ref))
    from_spec += telemetry_env(spec.telemetry)

    overridden = {variable["name"] for variable in from_spec}
    return [variable for variable in from_chart if variable["name"] not in overridden] + from_spec


def _cache_volume_source(spec: Spec, config: OperatorConfig) -> JsonObject:
    if spec.model.cache_claim:
        return {"persistentVolumeClaim": {"claimName": spec.model.cache_claim}}
    return config.cache_volume or {"emptyDir": {}}
