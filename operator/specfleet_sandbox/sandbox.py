"""Starts the cluster with the chart installed, and stops it."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE
from huggingface_hub.utils import disable_progress_bars

from specfleet_api.pod import StartError
from specfleet_runtime.loading import hub
from specfleet_sandbox import host, image_store, images, nodes, programs
from specfleet_sandbox.cluster import OPERATOR_LABEL, Cluster
from specfleet_sandbox.connection import connect, is_up
from specfleet_sandbox.display import Display
from specfleet_sandbox.host import POD_CACHE, exclusive
from specfleet_sandbox.node import init, layout, network, supervisor
from specfleet_sandbox.node.layout import FIRST_NODE, Hardware
from specfleet_sandbox.shell import SandboxError, succeeds, wait_for

OPERATOR_NAMESPACE = "specfleet-system"
OPERATOR_IMAGE = images.name(images.LOCAL_REGISTRY, "operator")
RUNTIME_IMAGE = images.name(images.LOCAL_REGISTRY, "runtime-cpu")
TARGETS = ("operator", "runtime-cpu", "gateway")

# Pods cannot reach the internet, so they read models from the host's hub cache.
CHART_VALUES = {
    "registry": images.LOCAL_REGISTRY,
    "replicas": 1,  # On one machine, a standby would only take CPU from the models.
    "nodeSelector": {"kubernetes.io/hostname": FIRST_NODE.name},  # That is the node which cannot be lost.
    "runtime": {
        "cacheVolume": {"hostPath": {"path": str(POD_CACHE), "type": "Directory"}},
        "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    },
}


@dataclass(frozen=True)
class Topology:
    """What the cluster must have. A running cluster keeps whatever is left at its default here."""

    num_nodes: int = 1
    ipv6: bool = False
    gpus: int | None = None  # On each node.
    disk_bytes: int | None = None  # On each node.

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.gpus or 0, self.disk_bytes)


ONE_NODE = Topology()


def up(models: Sequence[str], display: Display, topology: Topology = ONE_NODE, *, owned: bool = False) -> Cluster:
    """Starts the sandbox. If it is up already, this adds the models and nodes, and updates the images and the chart.

    An `owned` sandbox ends when the calling process does.
    """
    hub_cache = Path(HF_HUB_CACHE).resolve()
    nodes.check_hardware(topology.hardware)
    with exclusive(), _stopped_on_failure():
        if is_up():
            _check_running_cluster(topology, hub_cache if models else None)
        if models:
            with display.step(f"Fetching {', '.join(models)}"):
                _fetch_models(models)
        with display.step("Fetching the cluster's programs"):
            programs.fetch()
        if not is_up():  # The first node boots while the images build.
            supervisor.start(hub_cache, topology.hardware, owned=owned, ipv6=topology.ipv6)
        _build_images(display)
        with display.step("Starting Kubernetes"):
            wait_for_first_node()
        with display.step("Loading the images"):
            built = [images.name(images.LOCAL_REGISTRY, target) for target in TARGETS]
            changed = image_store.load([images.PAUSE_IMAGE, *built])
        with display.step("Installing the chart"):
            _install_chart(new_operator=OPERATOR_IMAGE in changed)
        _add_nodes(topology, display)
        return connect()


def _check_running_cluster(topology: Topology, hub_cache: Path | None) -> None:
    """Refuses what only a new cluster can have."""
    shared = init.MODELS.resolve()
    if hub_cache and shared != hub_cache:
        raise SandboxError(f"The running sandbox reads models from {shared}, not {hub_cache}. Take it down first.")
    if topology.ipv6 and network.addresses() != network.IPV6:
        raise SandboxError("The running sandbox uses IPv4. Take it down first.")
    for node in layout.all_nodes():
        if topology.disk_bytes and node.hardware.disk_bytes != topology.disk_bytes:
            raise SandboxError(f"The node {node.name} has another disk. Take the sandbox down first, or add a node.")


def _add_nodes(topology: Topology, display: Display) -> None:
    if topology.gpus is not None:
        for name in nodes.names():
            nodes.set_gpus(name, topology.gpus)
    num_missing = topology.num_nodes - len(nodes.names())
    if num_missing > 0:
        with display.step("Adding nodes"):
            nodes.add_workers(num_missing, topology.hardware)


def down(*, purge: bool = False) -> None:
    with exclusive():
        supervisor.stop()
        if purge:
            for folder in host.PERSISTENT_FOLDERS:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def running(models: Sequence[str], display: Display, topology: Topology = ONE_NODE) -> Iterator[Cluster]:
    """A sandbox that was up stays up. Otherwise it ends with the block, or with this process if that is killed."""
    host.require()
    was_up = is_up()
    cluster = up(models, display, topology, owned=True)
    try:
        yield cluster
    finally:
        if not was_up:
            down()


@contextmanager
def _stopped_on_failure() -> Iterator[None]:
    was_up = is_up()
    try:
        yield
    except BaseException:
        if not was_up:
            supervisor.stop()
        raise


def _fetch_models(models: Sequence[str]) -> None:
    disable_progress_bars()
    for model in models:
        try:
            hub.fetch(model, None, weights=True)
        except StartError as error:
            raise SandboxError(str(error)) from error


def _build_images(display: Display) -> None:
    builder = images.Buildah()
    with display.step("Making the base image"):
        builder.make_pause()
        builder.make_base()
    for target in TARGETS:
        with display.step(f"Building {images.TARGETS[target]}"):
            builder.build(images.LOCAL_REGISTRY, target)


def wait_for_first_node() -> None:
    nodes.wait_until_booted(FIRST_NODE)
    nodes.wait_until_ready(FIRST_NODE)
    cluster = connect()
    get_account = cluster.kubectl_command("get", "sa/default")  # No pod can be created before it exists.
    wait_for("the default service account", lambda: succeeds(get_account, cluster.env), timeout=300)


def _install_chart(*, new_operator: bool) -> None:
    cluster = replace(connect(), namespace=OPERATOR_NAMESPACE)
    if new_operator:  # The tag has not changed, so nothing else would replace a running operator.
        cluster.kubectl("delete", "pods", f"--selector={OPERATOR_LABEL}")
    cluster.install_chart(CHART_VALUES)
