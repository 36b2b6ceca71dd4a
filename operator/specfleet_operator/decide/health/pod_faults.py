"""Says what is wrong with a pod, and whether its revision is responsible."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from specfleet_api.pod import Exit
from specfleet_api.status import Cause
from specfleet_operator.decide.health.pod_sizes import find_larger_size
from specfleet_operator.decide.health.restarts import is_crash_cause_pending
from specfleet_operator.snapshot import DISK_FULL, ContainerExit, Replica

CRASH_LOOP = "CrashLoop"
NODE_FAULT = "NodeFault"
MISCONFIGURED = "Misconfigured"
OOM_KILLED = "OOMKilled"

HUNG_SECONDS = 60.0  # An engine that has had work and finished no step for this long is hung.
FROZEN_SECONDS = 15.0  # A runtime turns unready once its engine has stood still for this long.
CRASH_LOOP_RESTARTS = 2
MIN_DOWNLOAD_RETRY_SECONDS = 60.0  # A retry is taken to be working after this long, and twice as long as the last try.
EVICTED = "Evicted"  # The kubelet's reason for a pod that it ends, or turns away, for lack of disk or memory.
DEVICE_ALLOCATION_FAILED = "UnexpectedAdmissionError"  # The kubelet's reason when a device plugin gives no GPU.
# A node's fault does not always come with its own exit code. The first two patterns are from the runtimes of earlier
# releases, which exit with 78. The rest are from the container runtime, which fails before ours starts.
NODE_FAULT_MESSAGE = re.compile(
    r"The GPU cannot be used|but torch (?!\S*\+cpu)(\S+ )?finds (none|\d)"
    r"|nvidia-container-cli|unresolvable CDI devices|failed to initialize NVML",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class PodFault:
    cause: Cause
    is_revision_fault: bool  # Otherwise a node, the cluster or the hub is at fault, and it is worth retrying.
    onset: float
    node: str | None = None  # Where it happened, if another node might have done better.


def _make_fault(replica: Replica, reason: str, message: str, *, is_revision_fault: bool) -> PodFault:
    """In a pipeline group, the fault names the pod and the node of the stage that failed."""
    last_exit = replica.last_exit
    failed_pod = replica.blocked_pod or (last_exit and last_exit.pod)
    pod = failed_pod if failed_pod and not replica.ready else replica.name
    node = replica.blocked_node or (last_exit and last_exit.node) or replica.node
    cause = Cause(reason=reason, message=f"Pod {pod}: {message}")
    return PodFault(cause, is_revision_fault, onset=replica.ready_changed_at, node=node)


def seconds_without_step(replica: Replica, now: float) -> float:
    """How long the engine has had work and finished no step."""
    stats = replica.series.fresh_stats(now)
    return stats.longest_wait if stats else 0.0


def _hang_limit(replica: Replica) -> float:
    """A pod that has found its own engine frozen is restarted by the kubelet before `HUNG_SECONDS` are sure to show.

    A pipeline group may instead be unready, and wait, because another stage's node has died.
    """
    is_read_while_unready = not replica.ready and replica.series.read_at > replica.ready_changed_at
    return FROZEN_SECONDS if is_read_while_unready and replica.num_stages == 1 else HUNG_SECONDS


def is_hung(replica: Replica, now: float) -> bool:
    return seconds_without_step(replica, now) >= _hang_limit(replica)


def find_node_fault(replica: Replica, now: float) -> PodFault | None:
    """Finds a pod that cannot run because of its node's GPU, driver, device plugin, disk or memory."""
    if replica.ready:
        return None
    obstacle = replica.obstacle
    if obstacle and obstacle.reason == EVICTED:
        return _make_fault(replica, NODE_FAULT, f"it was evicted. {obstacle.message}", is_revision_fault=False)
    if obstacle and (obstacle.reason == DEVICE_ALLOCATION_FAILED or NODE_FAULT_MESSAGE.search(obstacle.message)):
        return _make_fault(replica, NODE_FAULT, obstacle.message, is_revision_fault=False)

    last_exit = replica.last_exit
    is_exit_inherited = replica.num_stages > 1 and not replica.crashed  # It is that of the group which this replaces.
    if last_exit is None or is_exit_inherited:
        return None
    is_node_disk_full = last_exit.code == Exit.DISK_FULL and not replica.has_shared_cache
    if not (last_exit.code == Exit.NODE_FAULT or is_node_disk_full or NODE_FAULT_MESSAGE.search(last_exit.message)):
        return None

    fault = _make_fault(replica, NODE_FAULT, last_exit.description, is_revision_fault=False)
    # The stage that reported first may only be repeating another stage's error, so its node is not yet named.
    return replace(fault, node=None) if is_crash_cause_pending(replica, now) else fault


def _describe_oom_kill(replica: Replica, last_exit: ContainerExit) -> str:
    """The kernel does not report how much memory the process needed, so the message says what to change."""
    use_less = "or use less with a smaller model.kvCache.size (on CPU) or model.kvCache.swapSize (on a GPU)"
    if replica.memory_limit is None:
        return (
            f"it ran out of memory on its node, with no limit of its own (exit code {last_exit.code}). "
            f"Set resources.requests.memory so that it gets a node with enough, {use_less}"
        )
    return (
        f"it ran out of memory at its limit of {replica.memory_limit} (exit code {last_exit.code}). "
        f"Raise resources.limits.memory, {use_less}"
    )


def _keeps_failing_to_download(replica: Replica, last_exit: ContainerExit, now: float) -> bool:
    if replica.restarts < CRASH_LOOP_RESTARTS:
        return False
    if replica.running_since is None:
        return True
    return now - replica.running_since < max(MIN_DOWNLOAD_RETRY_SECONDS, 2 * last_exit.run_seconds)


def _find_exit_fault(replica: Replica, last_exit: ContainerExit, now: float) -> PodFault | None:
    if find_larger_size(replica):
        return None
    if last_exit.code == Exit.MISCONFIGURED:
        return _make_fault(replica, MISCONFIGURED, last_exit.description, is_revision_fault=True)
    if last_exit.code in (Exit.UNAVAILABLE, Exit.DISK_FULL):
        if not _keeps_failing_to_download(replica, last_exit, now):
            return None
        reason = "DownloadFailed" if last_exit.code == Exit.UNAVAILABLE else DISK_FULL
        return _make_fault(replica, reason, last_exit.description, is_revision_fault=False)
    if last_exit.reason == OOM_KILLED:
        fault = _make_fault(replica, OOM_KILLED, _describe_oom_kill(replica, last_exit), is_revision_fault=True)
        return replace(fault, node=None)  # The limit is the same on every node.
    if replica.restarts >= CRASH_LOOP_RESTARTS and not is_crash_cause_pending(replica, now):
        return _make_fault(replica, CRASH_LOOP, last_exit.description, is_revision_fault=True)
    return None


def find_fault(replica: Replica, now: float) -> PodFault | None:
    if is_hung(replica, now):
        message = f"the engine has requests, but has finished no step for over {_hang_limit(replica):.0f}s"
        fault = _make_fault(replica, "EngineHung", message, is_revision_fault=True)
        return replace(fault, onset=replica.series.read_at - seconds_without_step(replica, now))
    if replica.ready:
        return None

    node_fault = find_node_fault(replica, now)
    if node_fault:
        return node_fault
    if replica.obstacle:
        return _make_fault(replica, replica.obstacle.reason, replica.obstacle.message, is_revision_fault=False)
    if replica.last_exit:
        return _find_exit_fault(replica, replica.last_exit, now)
    return None


def find_revision_fault(replicas: list[Replica], now: float) -> PodFault | None:
    """Finds a fault of the revision that most of its pods have. One bad pod or node does not condemn the rest."""
    all_faults = [find_fault(replica, now) for replica in replicas]
    faults = [fault for fault in all_faults if fault and fault.is_revision_fault]
    if len(faults) <= len(replicas) / 2:
        return None

    nodes = {fault.node for fault in faults}
    if len(nodes) > 1 or None in nodes:
        return replace(faults[0], node=None)

    # Every fault is on one node. If the revision also has a pod on another node, that node is the likelier cause.
    runs_elsewhere = any(replica.node and replica.node not in nodes and replica.num_stages == 1 for replica in replicas)
    return None if runs_elsewhere else faults[0]


def crashed_groups(deleted: Iterable[Replica], now: float) -> tuple[Replica, ...]:
    """The groups whose crash history passes to their replacements. A node's fault or a resize is no crash."""
    crashed = [replica for replica in deleted if replica.crashed]
    return tuple(replica for replica in crashed if not (find_node_fault(replica, now) or find_larger_size(replica)))
