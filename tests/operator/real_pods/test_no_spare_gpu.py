"""One GPU and one replica, with the real scheduler and kubelet. The node only advertises it, so the pod runs on CPU."""

import contextlib
from dataclasses import replace

import pytest

from specfleet_sandbox import nodes
from specfleet_sandbox import sandbox as the_sandbox
from specfleet_sandbox.demo import workload
from specfleet_sandbox.demo.watch import DeploymentWatch, is_condition_true, ready_summary
from specfleet_sandbox.node.layout import FIRST_NODE
from specfleet_sandbox.shell import wait_for

pytestmark = pytest.mark.slow

NAME = "lone"
GPU = "nvidia.com/gpu"
ON_CPU = {
    "spec": {"containers": [{"name": "runtime", "command": ["sh", "-c", 'exec specfleet "$@" --device=cpu', "-"]}]}
}


@contextlib.contextmanager
def one_gpu():
    nodes.set_gpus(FIRST_NODE.name, 1)
    try:
        yield
    finally:
        nodes.set_gpus(FIRST_NODE.name, 0)


@contextlib.contextmanager
def upgraded(cluster):
    """To a release whose pods would differ, if it made them."""
    system = replace(cluster, namespace=the_sandbox.OPERATOR_NAMESPACE)
    values = the_sandbox.CHART_VALUES
    environment = [*values["runtime"]["env"], {"name": "RELEASE", "value": "next"}]
    system.install_chart(values | {"runtime": values["runtime"] | {"env": environment}})
    try:
        wait_for("the old operator to go", lambda: len(system.items("pods")) == 1, timeout=120)
        yield
    finally:
        system.install_chart(values)


def lone(image, **spec):
    return workload.deployment(NAME, gpus=1, image=image, podTemplate=ON_CPU, **spec)


def test_an_upgrade_restarts_nothing_and_a_new_image_is_reported_stuck_until_it_may_replace_in_place(cluster):
    watch = DeploymentWatch(cluster, NAME)
    with one_gpu(), cluster.applied(lone(the_sandbox.RUNTIME_IMAGE)):
        first = watch.until("it was Ready", lambda status: is_condition_true(status, "Ready")).stable_revision
        running = watch.container_ids()
        (pod,) = watch.pods()
        assert pod["spec"]["containers"][0]["resources"]["limits"][GPU] == "1"
        other_image = pod["status"]["containerStatuses"][0]["imageID"]  # another name for the only image there is
        with upgraded(cluster):
            cluster.apply(lone(the_sandbox.RUNTIME_IMAGE, speculation={"allowedK": [2]}))
            watch.until("the new operator acted", lambda status: status.k == 2)
            assert watch.container_ids() == running

            cluster.apply(lone(other_image))
            stuck = watch.until("it said so", lambda status: GPU in ready_summary(status), timeout=60)
            assert (stuck.stable_revision, is_condition_true(stuck, "Available")) == (first, True)

            in_place = {"maxSurge": 0, "maxUnavailable": 1, "steps": [100], "stepDuration": "2s"}
            cluster.apply(lone(other_image, rollout=in_place))
            wait_for("the promotion", lambda: is_condition_true(watch.status(), "Ready"), timeout=300, interval=2)
            (pod,) = watch.pods()
            assert (watch.status().previous_revision, pod["spec"]["containers"][0]["image"]) == (first, other_image)
