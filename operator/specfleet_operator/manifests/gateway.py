"""The gateway's Deployment, and the routes that each of its pods is given in an annotation.

A change to the pod template replaces the gateway's pods. Whatever changes during a rollout, such as weights and
backends, is therefore in the routes, which a running pod follows.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import ValidationError

from specfleet_api import routes
from specfleet_api.base import SecretKeyRef
from specfleet_api.pod import ADMIN_PORT, GRPC_PORT
from specfleet_api.resource import Spec
from specfleet_api.sections.gateway import FallbackSpec, GatewaySpec
from specfleet_api.status import Status
from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import SPEC_HASH_ANNOTATION, gateway_selector
from specfleet_operator.kube.names import gateway_name
from specfleet_operator.kube.ownership import owned_metadata
from specfleet_operator.manifests.common import api_keys, istio
from specfleet_operator.manifests.common.jobs import PodEndpoint, certificate_volumes
from specfleet_operator.manifests.common.merge import strategic_merge
from specfleet_operator.manifests.common.pod_spec import (
    PODINFO_DIR,
    TERMINATION_LOG,
    Flags,
    format_flags,
    grace_period_seconds,
    listener_flags,
    secret_env_var,
    server_container,
    server_pod_spec,
    with_dead_node_tolerations,
)
from specfleet_operator.manifests.common.telemetry import telemetry_env, telemetry_flags
from specfleet_operator.revisions import ResolvedRevision, RevisionRecord, digest
from specfleet_serving.auth.key_sources import API_KEY_VARIABLE

GATEWAY_CONTAINER = "gateway"
KEYS_REVISION_ANNOTATION = "specfleet.dev/keys-of"
REDACT_FLAG_VALUES = {"Secrets": "secrets", "PersonalData": "personal-data", "None": "none"}


class MirrorEndpoints(NamedTuple):
    revision: str
    canary: PodEndpoint
    source: PodEndpoint | None


def deployment(resource: JsonObject, gateway: GatewaySpec, template: JsonObject) -> JsonObject:
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": owned_metadata(resource) | {"name": gateway_name(resource["metadata"]["name"])},
        "spec": {
            "replicas": gateway.replicas,
            "selector": {"matchLabels": template["metadata"]["labels"]},
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "100%"}},
            "revisionHistoryLimit": 0,
            "template": template,
        },
    }


def pod_template(
    name: str, spec: Spec, status: Status, records: Mapping[str, RevisionRecord], config: OperatorConfig
) -> JsonObject | None:
    """Clients get the stable revision's certificate and API keys, so there is no template until that has a record."""
    stable_revision = status.stable_revision or status.latest_revision or ""
    if spec.gateway is None or stable_revision not in records:
        return None
    stable = records[stable_revision].resolved

    # The gateway needs the certificate of every revision that it may route to.
    routable = (stable_revision, status.previous_revision, status.canary_revision)
    tls_secrets = [record.resolved.tls_secret for revision, record in records.items() if revision in routable]
    volumes, mounts = certificate_volumes(tls_secrets)
    for volume in volumes:
        volume["secret"]["optional"] = True  # A canary that names a missing Secret must not stop the gateway.
    certificates = {"volumes": volumes, "containers": [{"name": GATEWAY_CONTAINER, "volumeMounts": mounts}]}
    pod_spec = strategic_merge(_pod_spec(name, spec, spec.gateway, config, stable), certificates)

    # Keys from `envFrom`, and all keys in an older image, are read only at start. Naming the revision in the template
    # makes a promotion restart the gateway, which reads them again.
    annotations = istio.pod_annotations(config)
    if any(api_keys.key_environment(stable).values()):
        annotations[KEYS_REVISION_ANNOTATION] = stable_revision
    annotations[SPEC_HASH_ANNOTATION] = digest([pod_spec, annotations])
    return {"metadata": {"labels": gateway_selector(name), "annotations": annotations}, "spec": pod_spec}


def _pod_spec(
    name: str, spec: Spec, gateway: GatewaySpec, config: OperatorConfig, stable: ResolvedRevision
) -> JsonObject:
    routes_field = f"metadata.annotations['{routes.ROUTES_ANNOTATION}']"
    pod_spec = server_pod_spec(
        _container(spec, gateway, config, stable),
        config,
        spread_labels=gateway_selector(name),
        podinfo_file={"path": "routes", "fieldRef": {"fieldPath": routes_field}},
        tls_secret=stable.tls_secret,
    )
    (spread,) = pod_spec["topologySpreadConstraints"]
    spread["matchLabelKeys"] = ["pod-template-hash"]  # Each version spreads by itself.
    pod_spec = api_keys.mount_keys(pod_spec, GATEWAY_CONTAINER, API_KEY_VARIABLE, api_keys.key_volume(stable))
    for variable, secret in _fallback_secrets_by_variable(gateway).items():
        pod_spec = api_keys.mount_keys(pod_spec, GATEWAY_CONTAINER, variable, api_keys.KeyVolume.from_secret(secret))

    pod_spec = pod_spec | {
        "terminationGracePeriodSeconds": grace_period_seconds(spec.rollout.drain_timeout),
        "nodeSelector": gateway.node_selector,
        "tolerations": [toleration.model_dump(exclude_none=True) for toleration in gateway.tolerations],
    }
    return with_dead_node_tolerations(pod_spec)


def _container(spec: Spec, gateway: GatewaySpec, config: OperatorConfig, stable: ResolvedRevision) -> JsonObject:
    flags = [
        ("host", config.listen_host),
        ("admin-port", ADMIN_PORT),
        *listener_flags(uses_tls=stable.tls_secret is not None),
        *_redaction_flags(gateway),
        ("routes", f"{PODINFO_DIR}/routes"),
        ("drain-timeout", f"{spec.rollout.drain_timeout:g}"),
        ("termination-log", TERMINATION_LOG),
        *telemetry_flags(spec.telemetry),
        *(("allowed-origins", origin) for origin in spec.allowed_origins),
    ]

    client_keys = api_keys.key_environment(stable)
    env = [{"name": "HOME", "value": "/tmp"}, *client_keys["env"]]
    env += [secret_env_var(variable, secret) for variable, secret in _fallback_secrets_by_variable(gateway).items()]
    env += telemetry_env(spec.telemetry)

    redacts_names = gateway.redaction == "PersonalData" and gateway.names
    default_resources = {"requests": {"cpu": "250m", "memory": "768Mi" if redacts_names else "256Mi"}}
    return server_container(config) | {
        "name": GATEWAY_CONTAINER,
        "image": gateway.image or config.gateway_image,
        "args": ["gateway", *format_flags(flags)],
        "env": env,
        "envFrom": client_keys["envFrom"],
        "resources": gateway.resources.model_dump(exclude_defaults=True) or default_resources,
    }


def _redaction_flags(gateway: GatewaySpec) -> Flags:
    flags: Flags = [("redact", REDACT_FLAG_VALUES[gateway.redaction])]
    if gateway.redaction == "PersonalData" and not gateway.names:
        flags.append(("no-names", True))
    return flags


def _fallback_key_variable(secret: SecretKeyRef) -> str:
    """It is named after the Secret, and not after the fallback's place in the list.

    A pod that was started with an earlier list of fallbacks can therefore never send one of them another's key.
    """
    return f"SPECFLEET_FALLBACK_KEY_{digest(secret.model_dump()).upper()}"


def _fallback_secrets_by_variable(gateway: GatewaySpec) -> dict[str, SecretKeyRef]:
    secrets = [fallback.api_key_secret_ref for fallback in gateway.fallbacks if fallback.api_key_secret_ref]
    return {_fallback_key_variable(secret): secret for secret in secrets}


def routes_annotation(
    pod: JsonObject,
    spec: Spec,
    weights: dict[str, int],
    backends_by_revision: Mapping[str, Sequence[PodEndpoint]],
    mirror: MirrorEndpoints | None,
) -> str:
    """The routes of one gateway pod. A revision is left out if the pod is too old to have its certificate mounted."""
    revisions = [
        _revision_route(revision, weights.get(revision, 0), endpoints)
        for revision, endpoints in sorted(backends_by_revision.items())
        if _can_verify(pod, endpoints[0])
    ]
    first_token_slo = spec.slo.time_to_first_token
    return routes.Routes(
        revisions=tuple(revisions),
        mirror=_mirror_route(mirror) if mirror and _can_verify(pod, mirror.canary) else None,
        fallbacks=_fallback_routes(pod, spec.gateway) if spec.gateway else (),
        latency_limit=first_token_slo.limit if first_token_slo else routes.DEFAULT_LATENCY_LIMIT,
    ).model_dump_json(exclude_defaults=True)


def _can_verify(pod: JsonObject, endpoint: PodEndpoint) -> bool:
    mounted_secrets = {volume.get("secret", {}).get("secretName") for volume in pod["spec"].get("volumes", ())}
    return endpoint.tls_secret is None or endpoint.tls_secret in mounted_secrets


def _backend(endpoint: PodEndpoint) -> routes.Backend:
    return routes.Backend(url=endpoint.url, grpc_port=GRPC_PORT, admin_port=ADMIN_PORT)


def _mirror_route(mirror: MirrorEndpoints) -> routes.Mirror:
    return routes.Mirror(
        revision=mirror.revision,
        backend=_backend(mirror.canary),
        certificate=mirror.canary.certificate_path,
        source=mirror.source.url if mirror.source else None,
    )


def _revision_route(revision: str, weight: int, endpoints: Sequence[PodEndpoint]) -> routes.Revision:
    backends = [_backend(endpoint) for endpoint in endpoints]
    certificate = endpoints[0].certificate_path
    return routes.Revision(name=revision, weight=weight, backends=tuple(backends), certificate=certificate)


def _fallback_routes(pod: JsonObject, gateway: GatewaySpec) -> tuple[routes.Fallback, ...]:
    """A pod whose redaction is outdated gets no new fallback, since that may be meant only for redacted prompts."""
    fallbacks = [_fallback_route(fallback) for fallback in gateway.fallbacks]
    if not _has_current_redaction(pod, gateway):
        known_urls = _fallback_urls_of(pod)
        fallbacks = [fallback for fallback in fallbacks if fallback.url in known_urls]
    return tuple(fallbacks)


def _fallback_route(fallback: FallbackSpec) -> routes.Fallback:
    secret = fallback.api_key_secret_ref
    return routes.Fallback(
        url=fallback.url,
        model=fallback.model,
        grpc_port=fallback.grpc_port,
        key_variable=_fallback_key_variable(secret) if secret else None,
    )


def _has_current_redaction(pod: JsonObject, gateway: GatewaySpec) -> bool:
    container = next(container for container in pod["spec"]["containers"] if container["name"] == GATEWAY_CONTAINER)
    arguments = [argument for argument in container.get("args", ()) if argument.startswith(("--redact=", "--no-names"))]
    return arguments == format_flags(_redaction_flags(gateway))


def _fallback_urls_of(pod: JsonObject) -> set[str]:
    try:
        current_routes = routes.Routes.model_validate_json(pod["metadata"]["annotations"][routes.ROUTES_ANNOTATION])
    except (KeyError, ValidationError):
        return set()
    return {fallback.url for fallback in current_routes.fallbacks}
