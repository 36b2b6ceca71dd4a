"""Gives a pod the credentials for the stores that its models come from. The operator itself never reads them."""

from collections.abc import Iterator

from specfleet_api.resource import RUNTIME_CONTAINER, ModelSpec
from specfleet_operator.kube.client import JsonObject

REQUIRED_S3_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
OPTIONAL_S3_VARIABLES = ("AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION")
DOCKER_CONFIG_DIR = "/etc/specfleet-registry"
DOCKER_CONFIG_VOLUME = "registry-credentials"


def store_credentials(model: ModelSpec) -> Iterator[JsonObject]:
    """Yields strategic merge patches for the pod's spec."""
    if model.s3_secret_ref:
        yield _s3_credentials(model.s3_secret_ref.name)
    if model.registry_secret_ref:
        yield _registry_credentials(model.registry_secret_ref.name)


def _s3_credentials(secret: str) -> JsonObject:
    """Each variable is named, since `envFrom` would let the Secret set any other too."""
    env = []
    for name in (*REQUIRED_S3_VARIABLES, *OPTIONAL_S3_VARIABLES):
        entry = {"name": secret, "key": name, "optional": name in OPTIONAL_S3_VARIABLES}
        env.append({"name": name, "valueFrom": {"secretKeyRef": entry}})
    return {"containers": [{"name": RUNTIME_CONTAINER, "env": env}]}


def _registry_credentials(secret: str) -> JsonObject:
    items = [{"key": ".dockerconfigjson", "path": "config.json"}]
    container = {
        "name": RUNTIME_CONTAINER,
        "env": [{"name": "DOCKER_CONFIG", "value": DOCKER_CONFIG_DIR}],
        "volumeMounts": [{"name": DOCKER_CONFIG_VOLUME, "mountPath": DOCKER_CONFIG_DIR, "readOnly": True}],
    }
    volume = {"name": DOCKER_CONFIG_VOLUME, "secret": {"secretName": secret, "items": items, "defaultMode": 0o440}}
    return {"containers": [container], "volumes": [volume]}
