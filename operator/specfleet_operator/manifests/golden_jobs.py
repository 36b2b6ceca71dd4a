"""The Job and the CronJob that run a golden check with `specfleet eval`.

They call a pod and not the Service, where a canary, a fallback or redaction could change the outputs.
"""

import math
from dataclasses import dataclass

from specfleet_api.golden import STARTER_DIGEST
from specfleet_api.sections.golden import GoldenSpec
from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import GOLDEN_KEY_ANNOTATION, GOLDEN_SUBJECT_ANNOTATION, golden_selector
from specfleet_operator.kube.names import dns_label
from specfleet_operator.kube.ownership import owned_metadata
from specfleet_operator.manifests.common import api_keys
from specfleet_operator.manifests.common.jobs import PodEndpoint, job_pod_template
from specfleet_operator.manifests.common.merge import strategic_merge
from specfleet_operator.manifests.common.pod_spec import TERMINATION_LOG, Flags, find_env_var, format_flags
from specfleet_operator.revisions import ResolvedRevision, digest
from specfleet_operator.snapshot import GoldenCheck
from specfleet_serving.auth.key_sources import AGAINST_API_KEY_VARIABLE, API_KEY_VARIABLE

GOLDEN_CONTAINER = "golden"
GOLDEN_SET_DIR = "/etc/specfleet-golden"
JOB_TTL_SECONDS = 24 * 3600  # A finished Job's log can be read for this long.
MAX_NAME_PREFIX_LENGTH = 33  # A CronJob's name may have 52 characters.


@dataclass(frozen=True)
class CheckedPod:
    """A runtime pod that a golden Job sends its cases to."""

    resolved: ResolvedRevision
    endpoint: PodEndpoint


def settings_hash(golden: GoldenSpec) -> str:
    """A digest of the settings that can change a check's result.

    The Job's image is left out. Otherwise every upgrade would accept any drift so far as the new baseline.
    """
    settings = golden.model_dump(exclude={"schedule", "concurrency"}, exclude_defaults=True)
    return digest([settings, None if golden.config_map else STARTER_DIGEST])


@dataclass(frozen=True)
class GoldenJobBuilder:
    resource: JsonObject
    golden: GoldenSpec
    config: OperatorConfig
    deadline_seconds: float

    def job(self, check: GoldenCheck, pod: CheckedPod, baseline: CheckedPod | None) -> JsonObject:
        """If a `baseline` pod is given, the Job compares the outputs of `pod` with that one's."""
        name = self._object_name("golden", self.resource["metadata"]["uid"], check.key)
        identity = {"name": name, "annotations": {GOLDEN_KEY_ANNOTATION: check.key}}
        metadata = strategic_merge(owned_metadata(self.resource), identity)
        template = self._job_template(check, pod, baseline)
        return strategic_merge(template, {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata})

    def cron_job(self, check: GoldenCheck, pod: CheckedPod) -> JsonObject:
        return {
            "apiVersion": "batch/v1",
            "kind": "CronJob",
            "metadata": owned_metadata(self.resource) | {"name": self._object_name("nightly")},
            "spec": {
                "schedule": self.golden.schedule,
                "suspend": False,
                "timeZone": "Etc/UTC",
                "concurrencyPolicy": "Forbid",
                "jobTemplate": self._job_template(check, pod, baseline=None),
            },
        }

    @property
    def _deployment(self) -> str:
        return self.resource["metadata"]["name"]

    def _object_name(self, purpose: str, *hashed: str) -> str:
        prefix = dns_label(self._deployment)[:MAX_NAME_PREFIX_LENGTH]
        return f"{prefix}-{purpose}-{digest([self._deployment, *hashed])}"

    def _job_template(self, check: GoldenCheck, pod: CheckedPod, baseline: CheckedPod | None) -> JsonObject:
        labels = owned_metadata(self.resource)["labels"] | golden_selector(self._deployment)
        return {
            "metadata": {"labels": labels, "annotations": {GOLDEN_SUBJECT_ANNOTATION: check.subject}},
            "spec": {
                "backoffLimit": 0,
                "activeDeadlineSeconds": math.ceil(self.deadline_seconds),
                "ttlSecondsAfterFinished": JOB_TTL_SECONDS,
                "template": self._pod_template(check, pod, baseline),
            },
        }

    def _pod_template(self, check: GoldenCheck, pod: CheckedPod, baseline: CheckedPod | None) -> JsonObject:
        container = {
            "name": GOLDEN_CONTAINER,
            "image": self.config.operator_image,  # It is small, and the same for every revision, however old.
            "imagePullPolicy": self.config.image_pull_policy,
            "args": self._eval_arguments(check, pod, baseline),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        endpoints = [pod.endpoint, baseline.endpoint] if baseline else [pod.endpoint]
        template = job_pod_template(self._deployment, pod.resolved, container, endpoints, self.config)
        patch = {"metadata": {"labels": golden_selector(self._deployment)}, "spec": self._pod_spec_patch(baseline)}
        return strategic_merge(template, patch)

    def _pod_spec_patch(self, baseline: CheckedPod | None) -> JsonObject:
        """What a golden Job needs beyond any Job's pod: its cases, and the baseline pod's API keys."""
        env = _baseline_key_env(baseline.resolved) if baseline else []
        container: JsonObject = {"name": GOLDEN_CONTAINER, "env": env}
        patch: JsonObject = {
            "containers": [container],
            "restartPolicy": "Never",
            "imagePullSecrets": self.config.image_pull_secrets,
        }
        if self.golden.config_map:
            # It is optional, so that a missing ConfigMap ends the Job with a message and does not leave it pending.
            patch["volumes"] = [{"name": "set", "configMap": {"name": self.golden.config_map.name, "optional": True}}]
            container["volumeMounts"] = [{"name": "set", "mountPath": GOLDEN_SET_DIR}]
        if baseline:
            keys = api_keys.key_volume(baseline.resolved)
            patch = api_keys.mount_keys(patch, GOLDEN_CONTAINER, AGAINST_API_KEY_VARIABLE, keys)
        return patch

    def _eval_arguments(self, check: GoldenCheck, pod: CheckedPod, baseline: CheckedPod | None) -> list[str]:
        golden = self.golden
        flags: Flags = []
        if golden.config_map:
            flags.append(("set", f"{GOLDEN_SET_DIR}/{golden.config_map.key}"))
            if golden.config_map.baseline_key:
                flags.append(("baseline", f"{GOLDEN_SET_DIR}/{golden.config_map.baseline_key}"))
        flags.append(("pin-cert", pod.endpoint.certificate_path))
        if baseline:
            flags += [("against", baseline.endpoint.url), ("against-pin-cert", baseline.endpoint.certificate_path)]
        flags += [
            ("tolerance", _format_tolerance(check.tolerance)),
            ("min-similarity", golden.min_similarity),
            ("max-tokens", golden.max_tokens),
            ("concurrency", golden.concurrency),
            ("completions", golden.completions or None),
            ("summary", TERMINATION_LOG),
        ]
        return ["eval", pod.endpoint.url, *format_flags(flags)]


def _format_tolerance(fraction: float) -> str:
    """Rounds up, because one failure in three cases would exceed a tolerance of 33.3333%."""
    float_error = 1e-6  # Without this, an exact value such as 5% could be rounded up too.
    parts_per_million = math.ceil(fraction * 1e6 - float_error)
    return f"{parts_per_million / 1e4:.4f}%"


def _baseline_key_env(baseline: ResolvedRevision) -> list[JsonObject]:
    """Gives the baseline revision's API key a variable of its own, since the canary's may differ."""
    variable = find_env_var(baseline.runtime, API_KEY_VARIABLE)
    if variable:
        return [variable | {"name": AGAINST_API_KEY_VARIABLE}]
    if baseline.runtime.get("envFrom"):
        # A variable from `envFrom` cannot be renamed, so the baseline pod is called with the canary's key.
        return [{"name": AGAINST_API_KEY_VARIABLE, "value": f"$({API_KEY_VARIABLE})"}]
    return []
