"""The Job that sends synthetic probes. It mounts the API key, which the operator itself may not read."""

import hashlib
import json

from yarl import URL

from specfleet_api.pod import HTTP_PORT
from specfleet_api.resource import SyntheticProbes
from specfleet_operator.act.template import API_KEY, CONFINED, IDENTITY
from specfleet_operator.kube import Body
from specfleet_operator.labels import PROBE_LABEL, child_metadata, label_value, short_name
from specfleet_operator.revisions import Blueprint

LIFETIME = 3600  # seconds: it ends by itself if the operator is gone, and is made again if it is still wanted
PLACEMENT = ("imagePullSecrets", "nodeSelector", "tolerations")  # from the canary, whose nodes have the image


def _container(blueprint: Blueprint, probes: SyntheticProbes, addresses: list[str]) -> Body:
    runtime = blueprint.runtime
    urls = [str(URL.build(scheme="http", host=address, port=HTTP_PORT)) for address in addresses]
    # Kubernetes would expand $(NAME) in an argument, and so put the key into a prompt.
    prompts = [f"--prompt={prompt.replace('$', '$$')}" for prompt in probes.prompts]
    return {
        "name": "probe",
        "image": runtime["image"],
        "imagePullPolicy": runtime["imagePullPolicy"],
        "args": ["probe", *urls, f"--max-tokens={probes.max_tokens}", *prompts],
        "env": [variable for variable in runtime["env"] if variable["name"] == API_KEY],
        "envFrom": runtime.get("envFrom", []),
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"cpu": "500m", "memory": "256Mi"}},
        "securityContext": CONFINED,
    }


def job(resource: Body, blueprint: Blueprint, probes: SyntheticProbes, addresses: list[str]) -> Body:
    """Named after what it does, so that other pods or prompts make another Job."""
    metadata, canary = resource["metadata"], blueprint.template["spec"]
    pod = {name: canary[name] for name in PLACEMENT if name in canary} | {
        "containers": [_container(blueprint, probes, addresses)],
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
