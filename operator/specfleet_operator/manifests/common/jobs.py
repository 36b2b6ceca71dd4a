"""What golden Jobs and probe Jobs have in common.

Both send requests straight to runtime pods. They are Jobs because they need the API key, which a pod can mount and the
operator may not read.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from yarl import URL

from specfleet_api.pod import HTTP_PORT
from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import job_pod_selector
from specfleet_operator.manifests.common import api_keys, istio
from specfleet_operator.manifests.common.pod_spec import (
    CONTAINER_SECURITY_CONTEXT,
    TLS_CERTIFICATE,
    pod_security_context,
    secret_volume,
    with_dead_node_tolerations,
)
from specfleet_operator.revisions import ResolvedRevision
from specfleet_serving.auth.key_sources import API_KEY_VARIABLE

# A Job copies these from the revision's pods, so that it lands on a node that can pull the image.
SCHEDULING_FIELDS = ("imagePullSecrets", "nodeSelector", "tolerations")
PEER_CERTIFICATES_DIR = "/etc/specfleet-peers"


@dataclass(frozen=True)
class PodEndpoint:
    """How a Job or the gateway reaches one runtime pod."""

    address: str
    tls_secret: str | None

    @property
    def url(self) -> str:
        return str(URL.build(scheme="https" if self.tls_secret else "http", host=self.address, port=HTTP_PORT))

    @property
    def certificate_path(self) -> str | None:
        """The caller pins the certificate in this file, because no certificate names a pod's IP address."""
        return f"{PEER_CERTIFICATES_DIR}/{self.tls_secret}/{TLS_CERTIFICATE}" if self.tls_secret else None


def certificate_volumes(tls_secrets: Iterable[str | None]) -> tuple[list[JsonObject], list[JsonObject]]:
    """The volumes and the mounts for the certificates in those Secrets. The private keys are left out."""
    volumes = []
    mounts = []
    for index, secret in enumerate(sorted({secret for secret in tls_secrets if secret})):
        name = f"peer-{index}"
        volumes.append(secret_volume(name, secret, TLS_CERTIFICATE))
        mounts.append({"name": name, "mountPath": f"{PEER_CERTIFICATES_DIR}/{secret}"})
    return volumes, mounts


def job_pod_template(
    deployment: str,
    resolved: ResolvedRevision,
    container: JsonObject,
    endpoints: list[PodEndpoint],
    config: OperatorConfig,
) -> JsonObject:
    """A pod that runs `container` with the revision's API keys, and with the certificates of the endpoints."""
    volumes, mounts = certificate_volumes(endpoint.tls_secret for endpoint in endpoints)
    container_defaults = api_keys.key_environment(resolved) | {
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"cpu": "500m", "memory": "256Mi"}},
        "volumeMounts": mounts,
        "securityContext": CONTAINER_SECURITY_CONTEXT,
    }

    runtime_spec = resolved.template["spec"]
    scheduling = {field: runtime_spec[field] for field in SCHEDULING_FIELDS if field in runtime_spec}
    pod_spec = scheduling | {
        "containers": [container_defaults | container],
        "volumes": volumes,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": pod_security_context(config),
    }
    pod_spec = api_keys.mount_keys(pod_spec, container["name"], API_KEY_VARIABLE, api_keys.key_volume(resolved))
    metadata = {"labels": job_pod_selector(deployment), "annotations": istio.pod_annotations(config)}
    return {"metadata": metadata, "spec": with_dead_node_tolerations(pod_spec)}
