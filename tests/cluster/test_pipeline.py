"""A replica of two pods with a draft pool, on real processes, through a rollout and the loss of each pod in turn."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

import tiny_model
from host_folder import mounted
from specfleet_api.pod import ADMIN_PORT, REVISION_LABEL
from specfleet_checks.client import RequestFailed
from specfleet_operator.kube.labels import CRASHES_ANNOTATION, POOL_LABEL, STAGE_LABEL
from specfleet_operator.observe.pods import is_ready
from specfleet_sandbox.demo import traffic, workload
from specfleet_sandbox.demo.watch import DeploymentWatch, is_condition_true
from specfleet_sandbox.shell import SandboxError, wait_for

NAME = "sharded"
TIMEOUT_SECONDS = 600
QUESTION = {"prompt": "one two three one two", "max_tokens": 24, "temperature": 0, "ignore_eos": True}
# A container's first process ignores signals from within, so the pod shares its process namespace. The runtime
# is then not the first, and writes its pid to a file.
LAUNCH = ["sh", "-c", 'echo $$$$ > /tmp/pid; exec specfleet "$@"', "-"]


def name(pod):
    return pod["metadata"]["name"]


def names(pods):
    return [name(pod) for pod in pods]


@dataclass
class PipelineDeployment:
    watch: DeploymentWatch
    user: traffic.ServiceClient
    folder: Path
    replicas: int = 1

    def apply(self, model="first", pool=(), launch=LAUNCH, **spec):
        pod = mounted(self.folder, "/models", command=launch) | {"shareProcessNamespace": True}
        resources = {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": 1, "memory": "2Gi"}}
        pool = {"model": {"name": "/models/first", "kvCacheSize": "8Mi"}, "resources": resources} | dict(pool)
        manifest = workload.deployment(NAME, speculation={"pool": pool, "allowedK": [3]}, podTemplate={"spec": pod})
        manifest["spec"] |= {
            "model": {"name": f"/models/{model}", "kvCache": {"size": "8Mi"}},
            "pipelineParallel": 2,
            "resources": resources,
            "slo": {"timePerToken": {"limit": "1m"}},  # A busy machine must not make a canary seem slower.
            "rollout": {"steps": [100], "stepDuration": "1s", "keepWarm": "0s", "watchWindow": "0s"},
        } | spec
        self.watch.cluster.apply(manifest)
        self.replicas = spec.get("replicas", 1)

    def pods(self, label=REVISION_LABEL):
        pods = [pod for pod in self.watch.pods() if "deletionTimestamp" not in pod["metadata"]]
        return [pod for pod in pods if label in pod["metadata"]["labels"]]

    def until(self, what, reached):
        try:
            return wait_for(what, reached, TIMEOUT_SECONDS, interval=1)
        except SandboxError as error:
            raise AssertionError(f"{error}\n{self.watch.status()}") from None

    def signal(self, pod, signal):
        with contextlib.suppress(SandboxError):  # The shell goes down with the container.
            self.watch.cluster.kubectl("exec", name(pod), "--", "sh", "-c", f"kill -s {signal} $(cat /tmp/pid)")

    def pool_stats(self, pod):
        path = f"/api/v1/namespaces/{self.watch.cluster.namespace}/pods/{name(pod)}:{ADMIN_PORT}/proxy/stats"
        return json.loads(self.watch.cluster.kubectl("get", f"--raw={path}"))["engine"]["pool"]

    def wait_until_serving(self, without=()):
        """Waits until just the spec's replicas exist, ready and connected to the pool. Returns their pods."""

        def reached():
            status = self.watch.status()
            pods = self.pods()
            if not (is_condition_true(status, "Ready") and is_condition_true(status, "PoolReady")):
                return None
            if len(pods) != 2 * self.replicas or not all(map(is_ready, pods)):
                return None
            return pods if set(names(pods)).isdisjoint(names(without)) else None

        pods = self.until("every replica to serve", reached)
        leaders = [pod for pod in pods if pod["metadata"]["labels"][STAGE_LABEL] == "0"]
        self.until("the pool to be reached", lambda: all(self.pool_stats(pod)["connected"] for pod in leaders))
        return pods

    def completion_text(self):
        """It retries, since kube-proxy learns of a ready pod a moment after the operator does."""

        def send():
            with contextlib.suppress(RequestFailed):
                return self.user.send(QUESTION)

        return self.until("an answer", send).text

    @contextlib.contextmanager
    def no_failed_requests(self):
        self.completion_text()
        self.user.failures.clear()
        with self.user.sending(iter(lambda: QUESTION, None)):
            yield
        assert self.user.failures == []


@pytest.fixture(scope="module")
def deployment(sandbox, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, model in enumerate(("first", "second")):
        tiny_model.write(folder / model, seed)
    tiny_model.write(folder / "stranger", reverse_vocabulary=True)
    with traffic.to_service(sandbox, NAME) as user:
        yield PipelineDeployment(DeploymentWatch(sandbox, NAME), user, folder)
        print(sandbox.kubectl("get", "specdep,pods,events", "--output=wide"))
        sandbox.kubectl("delete", "specdep", NAME, "--ignore-not-found", "--wait=false")


@pytest.mark.slow
def test_it_goes_through_a_rollout_and_the_killing_of_each_pod_in_turn(deployment):
    deployment.apply()
    old = deployment.wait_until_serving()
    (drafter,) = deployment.pods(POOL_LABEL)
    before = deployment.completion_text()
    with deployment.no_failed_requests():
        deployment.apply("second")
        pods = deployment.wait_until_serving(without=old)
    output = deployment.completion_text()
    assert output != before
    deployment.until(
        "a draft to be asked for", lambda: deployment.completion_text() and deployment.pool_stats(pods[0])["asked"]
    )

    for stage in (1, 0):
        deployment.signal(pods[stage], "KILL")
        pods = deployment.wait_until_serving(without=pods)
        assert deployment.completion_text() == output

    with deployment.no_failed_requests():
        deployment.signal(drafter, "KILL")
        deployment.until(
            "the pool to restart",
            lambda: deployment.pods(POOL_LABEL)[0]["status"]["containerStatuses"][0]["restartCount"],
        )
        assert names(deployment.wait_until_serving()) == names(pods)
    assert deployment.completion_text() == output
    assert names(deployment.pods(POOL_LABEL)) == [name(drafter)]


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "signal"), [(0, None), (1, None), (1, "STOP"), (0, "STOP")])
def test_one_replica_serves_on_while_the_other_loses_a_pod_to_deletion_or_a_hang(deployment, stage, signal):
    deployment.apply("second", replicas=2)
    pods = deployment.wait_until_serving()
    output = deployment.completion_text()
    victims = pods[:2]
    spared = pods[2:]
    if signal:
        deployment.signal(victims[stage], signal)
        deployment.until("it to leave the Service", lambda: deployment.watch.status().ready_replicas == 1)
        assert deployment.completion_text() == output
        pods = deployment.wait_until_serving(without=victims)
    else:
        with deployment.no_failed_requests():
            deployment.watch.cluster.kubectl("delete", "pod", name(victims[stage]), "--wait=false")
            pods = deployment.wait_until_serving(without=victims)
    assert {*map(name, spared)} < {*map(name, pods)}


@pytest.mark.slow
def test_a_canary_whose_second_stage_keeps_crashing_is_rolled_back_for_that(deployment):
    deployment.apply("second")
    stable = deployment.wait_until_serving()
    crash = 'case "$*" in *--stage=1*) echo No room for the weights. >&2; exit 3;; esac; exec specfleet "$@"'
    with deployment.no_failed_requests():
        deployment.apply(launch=["sh", "-c", crash, "-"])

        def latest_rejection():
            status = deployment.watch.status()
            return status.rejection(status.latest_revision)

        rejection = deployment.until("a rollback", latest_rejection)
        deployment.until("its pods to go", lambda: names(deployment.pods()) == names(stable))
    assert rejection.reason == "CrashLoop"
    assert "-1: No room for the weights. (exit code 3)" in rejection.message


@pytest.mark.slow
def test_a_pool_of_two_stages_drafts_and_is_replaced_whole(deployment):
    deployment.apply("first", pool={"pipelineParallel": 2})
    deployment.wait_until_serving()

    def pods_of_one_pool():
        pods = deployment.pods(POOL_LABEL)
        return pods if len(pods) == 2 else None

    drafters = deployment.until("one pool to be left", pods_of_one_pool)
    with deployment.no_failed_requests():
        deployment.signal(drafters[1], "KILL")
        deployment.until("new pods", lambda: not {*map(name, deployment.pods(POOL_LABEL))} & {*map(name, drafters)})
        deployment.wait_until_serving()


@pytest.mark.slow
def test_two_ranks_in_each_stage_start_together_with_no_kernel_compiled(deployment):
    cold = 'NUMBA_CACHE_DIR=/tmp/numba exec specfleet "$@"'
    deployment.apply(tensorParallel=2, launch=["sh", "-c", cold, "-"], pool={"replicas": 0})
    deployment.until("it to serve", lambda: is_condition_true(deployment.watch.status(), "Ready"))
    assert deployment.completion_text()
    assert not any(CRASHES_ANNOTATION in pod["metadata"]["annotations"] for pod in deployment.pods())


@pytest.mark.slow
def test_a_pool_with_another_tokenizer_is_named_in_status_and_the_revision_serves(deployment):
    deployment.apply("second", pool={"model": {"name": "/models/stranger", "kvCacheSize": "8Mi"}})

    def degraded():
        status = deployment.watch.status()
        if not is_condition_true(status, "Ready"):
            return None
        pool = status.condition("PoolReady")
        return pool if pool.reason == "PoolDegraded" else None

    assert "tokenizer" in deployment.until("the pool's refusal", degraded).message
    assert deployment.completion_text()
