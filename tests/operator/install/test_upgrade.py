"""Upgrading, uninstalling and reinstalling with the real helm, on an API server of their own."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from chart import CHART
from control_plane import KubectlError, control_plane, free_port, is_serving, manifest, process
from fake_kubelet import FakeKubelet
from specfleet_api.pod import K_ANNOTATION
from specfleet_operator.kube.client import KubeClient
from specfleet_sandbox.demo.watch import current_status

HOME = "fleet"  # the release's name, and its namespace


@pytest.fixture(scope="module")
def plane(programs, tmp_path_factory):
    with control_plane(programs, tmp_path_factory.mktemp("upgrade")) as plane:
        plane.kubectl("delete", "crd", "--all")
        yield plane


def helm(plane, *arguments):
    homes = {f"HELM_{kind}_HOME": str(plane.folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
    command = [plane.programs / "helm", f"--kubeconfig={plane.folder}/admin", f"--namespace={HOME}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | homes | {"no_proxy": "*"})
    assert not done.returncode, done.stderr


@contextlib.contextmanager
def released_operator(plane):
    """Runs the release's container as a kubelet would: its arguments, its environment and its service account."""
    pod = json.loads(plane.kubectl("get", "-n", HOME, f"deployment/{HOME}-operator", "-ojson"))["spec"]["template"][
        "spec"
    ]
    plane.kubeconfig("released", plane.kubectl("create", "token", pod["serviceAccountName"], "-n", HOME).strip())
    (container,) = pod["containers"]
    fields = {"metadata.namespace": HOME, "metadata.name": "the-pod", "status.podIP": "127.0.0.1"}
    env = {name: value for name, value in os.environ.items() if not name.startswith(("KUBERNETES_", "SPECFLEET_"))}
    env |= {v["name"]: v.get("value") or fields[v["valueFrom"]["fieldRef"]["fieldPath"]] for v in container["env"]}
    env |= {"KUBECONFIG": str(plane.folder / "released"), "no_proxy": "*"}
    command = [sys.executable, "-c", "from specfleet_cli.main import main; main()", *container["args"]]
    with process([*command, "--health-host=127.0.0.1", f"--health-port={free_port()}"], plane.log, env):
        yield


def earlier_chart(folder):
    """A release with other images, whose CRD has no `podTemplate`."""
    shutil.copytree(CHART, folder)
    (folder / "Chart.yaml").write_text("{apiVersion: v2, name: specfleet, version: 0.0.1, appVersion: 0.0.1}")
    crd = folder / "templates/crd.yaml"
    crd.write_text(crd.read_text().replace("podTemplate", "formerTemplate"))
    return folder


class Cluster:
    def __init__(self, plane, namespace):
        self.plane = plane
        self.namespace = namespace

    def kubectl(self, *arguments, stdin=""):
        return self.plane.kubectl("-n", self.namespace, *arguments, stdin=stdin)

    def apply(self, *flags, model="org/good", step="1h", **spec):
        rollout = {"steps": [50, 100], "stepDuration": step}
        self.kubectl("apply", *flags, "-f-", stdin=manifest(model=model, replicas=2, rollout=rollout, **spec))

    def pods(self):
        return json.loads(self.kubectl("get", "pods", "-ojson"))["items"]

    def serving(self):
        pods = (pod for pod in self.pods() if is_serving(pod))
        return {pod["metadata"]["uid"]: pod["spec"]["containers"][0]["image"] for pod in pods}

    def until(self, reached):
        deadline = time.monotonic() + 120
        while True:
            status = current_status(json.loads(self.kubectl("get", "specdep/chat", "-ojson")))
            if status and reached(status):
                return status
            assert time.monotonic() < deadline, (status, self.plane.log.read_text())
            time.sleep(0.3)


def upgrade(cluster, earlier):
    plane = cluster.plane
    template = {"metadata": {"labels": {"a": "b"}}}
    helm(plane, "install", HOME, earlier, "--create-namespace")
    plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
    with pytest.raises(KubectlError, match="unknown field"):
        cluster.apply("--dry-run=server", podTemplate=template)
    with released_operator(plane):
        cluster.apply()
        before = cluster.until(lambda status: status.ready_replicas == 2 and status.precision)
    pods = cluster.serving()
    assert set(pods.values()) == {"localhost/specfleet-runtime:0.0.1"}

    helm(plane, "upgrade", HOME, CHART, "--set=tag=2")
    with released_operator(plane):
        cluster.apply(speculation={"allowedK": [3]})  # the older runtimes still take orders
        after = cluster.until(lambda _: {p["metadata"]["annotations"][K_ANNOTATION] for p in cluster.pods()} == {"3"})
        cluster.apply("--dry-run=server", podTemplate=template)
        assert (after.stable_revision, after.condition("Ready").status) == (before.stable_revision, "True")
        assert before.condition("Outdated") is None
        assert "specfleet-runtime:2" in after.condition("Outdated").message
        assert cluster.serving() == pods and len(cluster.pods()) == 2

        cluster.apply(model="org/better")
        return cluster.until(lambda status: status.canary_revision and status.rollout.traffic_percent)


def reinstall(cluster, midway):
    plane = cluster.plane
    pods = cluster.serving()
    assert len(set(pods.values())) == 2
    # No garbage collector runs here, so it is the owner's survival that shows that a cluster would keep the pods.
    owner = ("get", "specdep/chat", "-ojsonpath={.metadata.uid}{.metadata.deletionTimestamp}")
    uid = cluster.kubectl(*owner)
    helm(plane, "uninstall", HOME)
    assert not plane.kubectl("get", "deployments,clusterroles", "-A", f"-lapp.kubernetes.io/instance={HOME}")
    assert not plane.kubectl("get", "crd", "-ojsonpath={.items[*].metadata.deletionTimestamp}")
    assert cluster.kubectl(*owner) == uid and pods.items() <= cluster.serving().items()

    helm(plane, "install", HOME, CHART, "--set=tag=3", f"--set=watchNamespaces={{{cluster.namespace}}}")
    with released_operator(plane):
        cluster.apply(model="org/better", step="1s")
        done = cluster.until(lambda status: status.stable_revision == midway.canary_revision and status.ready_replicas)
        cluster.until(lambda _: set(cluster.serving().values()) == {"localhost/specfleet-runtime:2"})
    assert [ending.outcome for ending in done.history] == ["Promoted", "Promoted"]
    assert pods.keys() & cluster.serving().keys()  # the canary's own pod went on


async def test_an_upgrade_restarts_no_pod_and_a_reinstall_takes_up_the_rollout(plane, api, namespace, tmp_path):
    cluster = Cluster(plane, namespace)
    async with FakeKubelet(KubeClient(api, namespace)) as kubelet:
        midway = await asyncio.to_thread(upgrade, cluster, earlier_chart(tmp_path / "chart"))
        kubelet.fewest_serving = None
        await asyncio.to_thread(reinstall, cluster, midway)
    assert kubelet.fewest_serving >= 2
    log = [json.loads(line) for line in plane.log.read_text().splitlines()]
    assert [entry for entry in log if entry["level"] == "error" or "403: " in entry["message"]] == []
