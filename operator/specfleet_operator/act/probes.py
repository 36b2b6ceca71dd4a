"""The Job that sends synthetic probes. It mounts the API key, which the operator itself may not read."""

import hashlib
import json
from dataclasses import dataclass

from yarl import URL

from specfleet_api.pod import HTTP_PORT
from specfleet_api.resource import SyntheticProbes
from specfleet_operator.act.template import API_KEY, CERTIFICATE, CONFINED, IDENTITY, TLS, secret_volume
from specfleet_operator.kube import Body
from specfleet_operator.labels import PROBE_LABEL, child_metadata, label_value, short_name
from specfleet_operator.revisions import Blueprint

LIFETIME = 3600  # seconds: it ends by itself if the operator is gone, and is made again if it is still wanted
PLACEMENT = ("imagePullSecrets", "nodeSelector", "tolerations")  # from the canary, whose nodes have the image


@dataclass(frozen=True)
class Endpoint:
    address: str
    tls_secret: str | None

    @property
    def target(self) -> str:
        url = URL.build(scheme="https" if self.tls_secret else "http", host=self.address, port=HTTP_PORT)
        return f"{url}={TLS}/{self.tls_secret}/{CERTIFICATE}" if self.tls_secret else str(url)


def _container(blueprint: Blueprint, probes: SyntheticProbes, targets: list[str], secrets: dict[str, str]) -> Body:
    runtime = blueprint.runtime
    # Kubernetes would expand $(NAME) in an argument, and so put the key into a prompt.
    prompts = [f"--prompt={prompt.replace('$', '$$')}" for prompt in probes.prompts]
    return {
        "name": "probe",
        "image": runtime["image"],
        "imagePullPolicy": runtime["imagePullPolicy"],
        "args": ["probe", *targets, f"--max-tokens={probes.max_tokens}", *prompts],
        "env": [variable for variable in runtime["env"] if variable["name"] == API_KEY],
        "envFrom": runtime.get("envFrom", []),
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"cpu": "500m", "memory": "256Mi"}},
        "volumeMounts": [{"name": name, "mountPath": f"{TLS}/{secret}"} for name, secret in secrets.items()],
        "securityContext": CONFINED,
    }


def job(resource: Body, blueprint: Blueprint, probes: SyntheticProbes, endpoints: list[Endpoint]) -> Body:
    """Named after what it does, so that other pods or prompts make another Job."""
    metadata, canary = resource["metadata"], blueprint.template["spec"]
    names = sorted({endpoint.tls_secret for endpoint in endpoints if endpoint.tls_secret})
    secrets = {f"tls-{index}": secret for index, secret in enumerate(names)}  # by volume
    pod = {name: canary[name] for name in PLACEMENT if name in canary} | {
        "containers": [_container(blueprint, probes, [endpoint.target for endpoint in endpoints], secrets)],
        "volumes": [secret_volume(name, secret, CERTIFICATE) for name, secret in secrets.items()],
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": IDENTITY,
    }
    digest = hashlib.sha256(json.dumps([metadata["uid"], pod], sort_keys=True).encode()).hexdigest()[:8]
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": child_metadata(resource) | {"name": f"{short_name(metadata['name'])[:42]}-probe-{digest}"},
        "spec": {
            "activeDeadlineSeconds": LIFETIME,
            "ttlSecondsAfterFinished": 30,
            "template": {"metadata": {"labels": {PROBE_LABEL: label_value(metadata["name"])}}, "spec": pod},
        },
    }
