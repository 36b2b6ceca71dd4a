"""Adds the running sandbox's nodes, and makes them fail as real machines do."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from specfleet_sandbox import image_store
from specfleet_sandbox.connection import connect, is_up
from specfleet_sandbox.host import LOGS, exclusive
from specfleet_sandbox.node import layout, network, supervisor
from specfleet_sandbox.node.layout import MAX_NODES, Hardware, Node
from specfleet_sandbox.shell import SandboxError, wait_for

GPU_RESOURCE = "nvidia.com/gpu"
MIN_DISK_BYTES = 64 * 2**20
BOOT_SECONDS = 300


def names() -> list[str]:
    """Returns every node's name, whether it runs or not. The first has the control plane."""
    return [node.name for node in layout.all_nodes()]


def add(gpus: int = 0, disk_bytes: int | None = None) -> str:
    """Adds a worker, waits until it is ready, and returns its name."""
    hardware = Hardware(gpus, disk_bytes)
    check_hardware(hardware)
    with exclusive():
        return add_workers(1, hardware)[0].name


def stop(name: str) -> None:
    """Cuts a worker's power. Its link goes first, so that nobody hears its connections close."""
    worker = _find_worker(name)
    if worker.join_file.exists():
        network.cut_off(worker)
    supervisor.power_off(worker)


def start(name: str) -> None:
    """Boots a stopped worker with the disk that it had, and waits until it is ready."""
    with exclusive():
        worker = _find_worker(name)
        if worker.pid_file.exists():
            raise SandboxError(f"The node {name} is running already.")
        _boot([worker])


def cut_off(name: str) -> None:
    network.cut_off(_find_running_worker(name))


def reconnect(name: str) -> None:
    network.reconnect(_find_running_worker(name))


def remove(name: str) -> None:
    with exclusive():
        _discard(_find_worker(name))


def set_gpus(name: str, count: int) -> None:
    """Advertises the resource, as a device plugin would."""
    node = _find(name)
    node.set_hardware(replace(node.hardware, gpus=count))
    resources = {GPU_RESOURCE: str(count) if count else None}
    patch = json.dumps({"status": {"capacity": resources, "allocatable": resources}})
    connect().kubectl("patch", "node", name, "--subresource=status", "--type=merge", f"--patch={patch}")


def check_hardware(hardware: Hardware) -> None:
    if hardware.disk_bytes is not None and hardware.disk_bytes < MIN_DISK_BYTES:
        raise SandboxError(f"A node's disk needs at least {MIN_DISK_BYTES // 2**20}Mi.")


def add_workers(count: int, hardware: Hardware) -> list[Node]:
    """The caller must hold the sandbox's lock."""
    connect()  # It refuses if the sandbox is down.
    free = [node for node in map(Node, range(2, MAX_NODES + 1)) if node not in layout.workers()]
    if count > len(free):
        raise SandboxError(f"The sandbox runs at most {MAX_NODES} nodes.")
    workers = free[:count]
    for worker in workers:
        worker.set_hardware(hardware)
    try:
        _boot(workers)
    except BaseException:
        for worker in workers:
            _discard(worker)
        raise
    return workers


def wait_until_booted(node: Node) -> None:
    def has_booted() -> bool:
        _check_alive(node)
        return node.booted_file.exists()

    wait_for(f"{node.name} to boot (its logs are in {node.logs})", has_booted, BOOT_SECONDS, interval=0.1)


def wait_until_ready(node: Node) -> None:
    """A node that was stopped briefly is still shown as ready, so a worker's report must be from this boot."""
    booted_at = 0 if node.is_first else int(node.join_file.stat().st_mtime)

    def is_ready() -> bool:
        _check_alive(node)
        found = connect().items("nodes", f"--field-selector=metadata.name={node.name}")
        conditions = found[0]["status"].get("conditions", []) if found else []
        for condition in conditions:
            if condition["type"] == "Ready" and condition["status"] == "True":
                return datetime.fromisoformat(condition["lastHeartbeatTime"]).timestamp() >= booted_at
        return False

    wait_for(f"{node.name} to be ready (its logs are in {node.logs})", is_ready, BOOT_SECONDS)


def _check_alive(node: Node) -> None:
    if not is_up() or not (node.is_first or node.power_file.exists()):
        raise SandboxError(f"{node.name} did not start: {(LOGS / 'node.log').read_text().strip()}\nSee {node.logs}.")


def _boot(workers: Sequence[Node]) -> None:
    try:
        for worker in workers:
            supervisor.power_on(worker)
        for worker in workers:
            wait_until_booted(worker)
            network.plug_in(worker)
            image_store.share_with(worker)
            worker.join_file.touch()
        for worker in workers:
            wait_until_ready(worker)
            set_gpus(worker.name, worker.hardware.gpus)
    except BaseException:
        for worker in workers:
            supervisor.power_off(worker)
        raise


def _discard(worker: Node) -> None:
    stop(worker.name)
    connect().kubectl("delete", "node", worker.name, "--ignore-not-found")
    shutil.rmtree(worker.folder)


def _find(name: str) -> Node:
    connect()  # It refuses if the sandbox is down.
    for node in layout.all_nodes():
        if node.name == name:
            return node
    raise SandboxError(f"There is no node {name!r}. The sandbox has {', '.join(names())}.")


def _find_worker(name: str) -> Node:
    node = _find(name)
    if node.is_first:
        raise SandboxError(
            f"The node {name} has the control plane. Choose another, or add one with `sandbox node add`."
        )
    return node


def _find_running_worker(name: str) -> Node:
    worker = _find_worker(name)
    if not worker.join_file.exists():
        raise SandboxError(f"The node {name} is stopped.")
    return worker
