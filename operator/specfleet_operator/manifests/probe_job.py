"""The Job that sends synthetic probes to a canary that gets no traffic. It runs `synthetic_traffic.py`."""

from specfleet_api.resource import SyntheticProbesSpec
from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.names import dns_label
from specfleet_operator.kube.ownership import owned_metadata
from specfleet_operator.manifests.common.jobs import PodEndpoint, job_pod_template
from specfleet_operator.revisions import ResolvedRevision, digest

# The Job ends by itself in case the operator is gone. If it is still needed, the operator creates it again.
DEADLINE_SECONDS = 3600
MAX_NAME_PREFIX_LENGTH = 42


def probe_job(
    resource: JsonObject,
    canary: ResolvedRevision,
    probes: SyntheticProbesSpec,
    endpoints: list[PodEndpoint],
    config: OperatorConfig,
) -> JsonObject:
    """Its name holds a hash of its pod, so that other endpoints or prompts make another Job."""
    metadata = resource["metadata"]
    endpoint_arguments = [_endpoint_argument(endpoint) for endpoint in endpoints]
    # Kubernetes would expand $(NAME) in an argument, and so could put the API key into a prompt.
    prompt_arguments = [f"--prompt={prompt.replace('$', '$$')}" for prompt in probes.prompts]
    container = {
        "name": "probe",
        "image": canary.runtime["image"],
        "imagePullPolicy": canary.runtime["imagePullPolicy"],
        "args": ["probe", *endpoint_arguments, f"--max-tokens={probes.max_tokens}", *prompt_arguments],
    }
    template = job_pod_template(metadata["name"], canary, container, endpoints, config)
    template["spec"]["restartPolicy"] = "OnFailure"

    prefix = dns_label(metadata["name"])[:MAX_NAME_PREFIX_LENGTH]
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": owned_metadata(resource) | {"name": f"{prefix}-probe-{digest([metadata['uid'], template])}"},
        "spec": {"activeDeadlineSeconds": DEADLINE_SECONDS, "ttlSecondsAfterFinished": 30, "template": template},
    }


def _endpoint_argument(endpoint: PodEndpoint) -> str:
    return f"{endpoint.url}={endpoint.certificate_path}" if endpoint.certificate_path else endpoint.url
