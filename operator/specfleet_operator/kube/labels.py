"""The labels and annotations that only the operator reads. Those that a runtime reads are in `specfleet_api.pod`."""

from specfleet_api.pod import DEPLOYMENT_LABEL
from specfleet_operator.kube.names import label_value

# This is absent until a pod joins the Service, "true" while it is in it, and "false" after it has left.
SERVING_LABEL = "specfleet.dev/serving"
# The later stages of a serving pipeline group have this value instead of "true", since they take no requests.
SERVING_LATER_STAGE = "following"

# A pod with this readiness gate leaves the Service by turning unready, and keeps its label until it has drained.
IN_SERVICE_GATE = "specfleet.dev/in-service"

# The pods of a pipeline group have the group's name, their own stage's index, and the number of stages.
GROUP_LABEL = "specfleet.dev/group"
STAGE_LABEL = "specfleet.dev/stage"
STAGES_LABEL = "specfleet.dev/stages"

# A draft pool's pods have this instead of a revision label.
POOL_LABEL = "specfleet.dev/pool"

# The pods of the gateway and of Jobs have these instead of the deployment label, so that they never count as replicas.
GATEWAY_LABEL = "specfleet.dev/gateway"
PROBE_LABEL = "specfleet.dev/probe"  # The pods of both probe Jobs and golden Jobs have it.
GOLDEN_LABEL = "specfleet.dev/golden"

CRASHES_ANNOTATION = "specfleet.dev/crashes"  # A pipeline group's CrashHistory.
AVOIDED_NODES_ANNOTATION = "specfleet.dev/avoided-nodes"  # The faulty nodes that a pod's affinity excludes.
SIZE_ANNOTATION = "specfleet.dev/sized-for"  # The message of the PodSize that a pod was created with.
REPEATED_ANNOTATION = "specfleet.dev/repeated"  # When the kubelet was last made to copy a pod's annotations again.
SPEC_HASH_ANNOTATION = "specfleet.dev/edition"  # A digest of the spec that the operator wrote.

# A golden Job has the subject and the key of the check that it runs.
GOLDEN_SUBJECT_ANNOTATION = "specfleet.dev/subject"
GOLDEN_KEY_ANNOTATION = "specfleet.dev/key"


def deployment_selector(deployment: str) -> dict[str, str]:
    return {DEPLOYMENT_LABEL: label_value(deployment)}


def serving_selector(deployment: str) -> dict[str, str]:
    return deployment_selector(deployment) | {SERVING_LABEL: "true"}


def gateway_selector(deployment: str) -> dict[str, str]:
    return {GATEWAY_LABEL: label_value(deployment)}


def golden_selector(deployment: str) -> dict[str, str]:
    return {GOLDEN_LABEL: label_value(deployment)}


def job_pod_selector(deployment: str) -> dict[str, str]:
    return {PROBE_LABEL: label_value(deployment)}


def format_selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())
