"""The Job that sends synthetic probes."""

from specfleet_api.resource import SyntheticProbes
from specfleet_operator.kube import Body
from specfleet_operator.labels import child_metadata, short_name
from specfleet_operator.manifests import jobs
from specfleet_operator.revisions import Blueprint, digest

LIFETIME = 3600  # seconds: it ends by itself if the operator is gone, and is made again if it is still wanted


def job(resource: Body, blueprint: Blueprint, probes: SyntheticProbes, endpoints: list[jobs.Endpoint]) -> Body:
    """Named after what it does, so that other pods or prompts make another Job."""
    metadata, runtime = resource["metadata"], blueprint.runtime
    targets = [f"{each.url}={each.certificate}" if each.certificate else each.url for each in endpoints]
    # Kubernetes would expand $(NAME) in an argument, and so put the key into a prompt.
    prompts = [f"--prompt={prompt.replace('$', '$$')}" for prompt in probes.prompts]
    container = {
        "name": "probe",
        "image": runtime["image"],
        "imagePullPolicy": runtime["imagePullPolicy"],
        "args": ["probe", *targets, f"--max-tokens={probes.max_tokens}", *prompts],
    }
    template = jobs.template(metadata["name"], blueprint, container, endpoints)
    template["spec"]["restartPolicy"] = "OnFailure"
    name = f"{short_name(metadata['name'])[:42]}-probe-{digest([metadata['uid'], template])}"
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": child_metadata(resource) | {"name": name},
        "spec": {"activeDeadlineSeconds": LIFETIME, "ttlSecondsAfterFinished": 30, "template": template},
    }
