"""A deployment of the tiny model in the sandbox, which runs only on the nodes that a test gives it."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from host_folder import mounted
from specfleet_operator.manifests.common.merge import strategic_merge
from specfleet_sandbox.cluster import Cluster
from specfleet_sandbox.demo import workload
from specfleet_sandbox.demo.watch import DeploymentWatch, is_condition_true

NAME = "chat"
TIMEOUT_SECONDS = 600
GOLDEN_CASE = '{"prompt": "hello", "pattern": "(?s).*"}'
QUESTION = {"prompt": "one two three one two", "max_tokens": 24, "temperature": 0, "ignore_eos": True}


@dataclass
class TinyDeployment:
    cluster: Cluster
    folder: Path  # It has the model.

    @property
    def watch(self):
        return DeploymentWatch(self.cluster, NAME)

    @property
    def node_selector(self):
        return {f"specfleet.dev/{self.cluster.namespace}": "allowed"}

    def allow(self, node):
        self.cluster.kubectl("label", "node", node, "--overwrite", f"specfleet.dev/{self.cluster.namespace}=allowed")
        return node

    def apply(self, edition="1", pod=(), container=(), **spec):
        """Another `edition` is another revision."""
        pod_spec = mounted(self.folder, "/model") | {"nodeSelector": self.node_selector}
        pod_spec = strategic_merge(pod_spec, dict(pod) | {"containers": [{"name": "runtime"} | dict(container)]})
        manifest = workload.deployment(NAME)
        manifest["spec"] |= {
            "model": {"name": "/model", "kvCache": {"size": "8Mi"}},
            "resources": {"requests": {"cpu": "20m"}, "limits": {"cpu": 1}},
            "podTemplate": {"metadata": {"labels": {"edition": edition}}, "spec": pod_spec},
            "slo": {"timePerToken": {"limit": "1m"}},  # A busy machine must not make a canary seem slower.
            "rollout": {"steps": [100], "stepDuration": "1s", "keepWarm": "0s", "watchWindow": "0s"},
        } | spec
        self.cluster.apply(manifest)

    def until(self, what, reached):
        """Fails if the deployment is `Stalled` on the way."""
        return self.watch.until(what, reached, TIMEOUT_SECONDS)

    def until_ready(self):
        return self.until("it was Ready", lambda status: is_condition_true(status, "Ready"))

    def until_waiting_for_node(self, text):
        def is_waiting(status):
            reconciling = status.condition("Reconciling")
            return reconciling and reconciling.reason == "WaitingForNode" and text in reconciling.message

        return self.until(f"it waited for a node, saying {text!r}", is_waiting)

    def pods(self, label="specfleet.dev/deployment"):
        """Those that are not terminating."""
        pods = self.cluster.items("pods", f"--selector={label}={NAME}")
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def nodes(self, label="specfleet.dev/deployment"):
        return sorted(pod["spec"].get("nodeName", "") for pod in self.pods(label))

    def event_reasons(self):
        return {event.reason for event in self.watch.events()}


def questions():
    return itertools.repeat(QUESTION)
