"""Names what is wrong with a pod, and whose fault that is."""

from dataclasses import dataclass

from specfleet_api.pod import Exit
from specfleet_api.status import Cause
from specfleet_operator.decide.restarts import is_unsettled
from specfleet_operator.snapshot import Replica

HUNG = 60.0  # seconds for which an engine has had work and finished no step
CRASH_LOOP = 2  # restarts


@dataclass(frozen=True)
class Fault:
    cause: Cause
    of_revision: bool  # otherwise the cluster's or the hub's, and worth retrying
    onset: float


def _culprit(replica: Replica) -> str:
    pod = replica.blocked_pod or (replica.exited and replica.exited.pod)
    return pod if pod and not replica.ready else replica.name


def _fault(replica: Replica, reason: str, message: str, of_revision: bool = True, onset: float | None = None) -> Fault:
    cause = Cause(reason=reason, message=f"Pod {_culprit(replica)}: {message}")
    return Fault(cause, of_revision, onset or replica.ready_changed)


def hung_for(replica: Replica, now: float) -> float:
    stats = replica.series.fresh(now)
    return stats.longest_wait if stats else 0.0


def fault(replica: Replica, now: float) -> Fault | None:
    exited = replica.exited
    if (waited := hung_for(replica, now)) >= HUNG:
        said = f"the engine has finished no step for over {HUNG:.0f}s"
        return _fault(replica, "EngineHung", said, onset=replica.series.read_at - waited)
    if replica.ready:
        return None
    if replica.obstacle:
        return _fault(replica, replica.obstacle.reason, replica.obstacle.message, of_revision=False)
    if exited is None:
        return None
    said = f"{exited.message or exited.reason} (exit code {exited.code})"
    if exited.code == Exit.MISCONFIGURED:
        return _fault(replica, "Misconfigured", said)
    if exited.code == Exit.UNAVAILABLE:
        return _fault(replica, "DownloadFailed", said, of_revision=False)
    if exited.reason == "OOMKilled":
        return _fault(replica, "OOMKilled", f"it ran out of memory (exit code {exited.code})")
    looping = replica.restarts >= CRASH_LOOP and not is_unsettled(replica, now)
    return _fault(replica, "CrashLoop", said) if looping else None


def revision_fault(replicas: list[Replica], now: float) -> Fault | None:
    """A fault of the revision's own that most of its pods share. One sick pod or node does not condemn the rest."""
    faults = [found for replica in replicas if (found := fault(replica, now)) and found.of_revision]
    return faults[0] if len(faults) > len(replicas) / 2 else None
