"""When a replica that will never run again is replaced.

The kubelet restarts the container of a single pod. The pods of a pipeline group are never restarted: the operator
replaces the whole group, and hands its crash history to the new one, so that the back-off and the crash count go on.
As with single pods, a crash loop is one stage that fails repeatedly. Stages that are each killed once are not one.
"""

from specfleet_operator.snapshot import DISK_FULL, Replica

REPLACE_AFTER_SECONDS = 10.0  # This keeps pods that a node rejects from being created again in a tight loop.
# When one stage crashes, the others fail too. Within this time every kubelet has reported, so the cause can be found.
INITIAL_BACKOFF_SECONDS = 5.0
MAX_BACKOFF_SECONDS = 300.0
MAX_DOUBLINGS = 10  # This keeps the power from overflowing.


def backoff_seconds(initial_seconds: float, num_failures: int) -> float:
    return min(initial_seconds * 2 ** min(num_failures, MAX_DOUBLINGS), MAX_BACKOFF_SECONDS)


def is_due_for_replacement(replica: Replica, now: float) -> bool:
    if replica.incomplete:
        return True
    if not replica.finished:
        return False
    wait_seconds = REPLACE_AFTER_SECONDS
    if replica.crashed:
        wait_seconds = backoff_seconds(INITIAL_BACKOFF_SECONDS, sum(replica.crashes.values()))
    elif replica.obstacle and replica.obstacle.reason == DISK_FULL and replica.series.latest is None:
        wait_seconds = MAX_BACKOFF_SECONDS  # It reached its limit while it loaded, and so will its replacement.
    return now - replica.ready_changed_at >= wait_seconds


def is_crash_cause_pending(replica: Replica, now: float) -> bool:
    """Whether a group crashed so recently that the stage which caused it may not have reported yet."""
    return replica.crashed and now - replica.ready_changed_at < INITIAL_BACKOFF_SECONDS
