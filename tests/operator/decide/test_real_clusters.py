"""Nodes that come late, die or run out of disk, downloads that fail, and models that need larger pods."""

from dataclasses import replace

import pytest

from fleet_simulator import UNSCHEDULABLE, Fleet, PodStartup
from pod_model import Behaviour, PodModel
from specfleet_api.pod import Exit, PodSize
from specfleet_api.status import Cause, Status
from specfleet_api.units import format_time
from specfleet_operator.decide.decision import decide
from specfleet_operator.decide.health.pod_faults import find_fault
from specfleet_operator.decide.health.restarts import is_due_for_replacement
from specfleet_operator.observe.gateway import read_gateway
from specfleet_operator.observe.replicas import read_replica
from specfleet_operator.series import StatsSeries
from specfleet_operator.snapshot import ContainerExit, Replica

QUICK = {"stepDuration": "10s", "steps": [100], "keepWarm": "0s", "watchWindow": "0s"}
SLO = {"timePerToken": {"limit": "50ms"}}
LARGE = PodSize(memory_gib=14, disk_gib=132)
EVICTED = PodStartup(obstacle=Cause(reason="Evicted", message="The node was low on resource: ephemeral-storage."))
NO_DISK = PodStartup(exited=ContainerExit(Exit.DISK_FULL, "Error", "The cache's disk has 3.0 GiB free."))
NO_GPU = PodStartup(exited=ContainerExit(Exit.NODE_FAULT, "Error", "The GPU failed its check."))


@pytest.fixture
def fleet():
    return Fleet(tick_seconds=5)


def stalls_within(fleet, seconds):
    for _ in range(round(seconds / fleet.tick_seconds)):
        fleet.tick()
        if fleet.is_true("Stalled"):
            return True
    return False


@pytest.mark.parametrize("change", [None, {"replicas": 2}, {"model": "better"}], ids=["first", "scale-up", "rollout"])
def test_waiting_for_an_autoscaler_is_progress(fleet, change):
    if change:
        fleet.start_steady()
    fleet.gpus = len(fleet.pods)
    fleet.apply(rollout=QUICK, **change or {})
    assert not stalls_within(fleet, 300)
    assert fleet.reason("Reconciling") == "WaitingForNode"
    assert "Insufficient gpu" in fleet.status.condition("Reconciling").message
    assert not [event for event in fleet.events if event.is_warning]

    fleet.gpus += 1
    fleet.run_until(lambda: fleet.is_true("Ready"), limit=60)


@pytest.mark.parametrize("change", [{"replicas": 2}, {"model": "better"}])
def test_a_node_that_never_comes_stalls_it_at_the_deadline(fleet, change):
    fleet.start_steady()
    fleet.gpus = 1
    fleet.apply(rollout={"progressDeadline": "1m"}, **change)
    assert fleet.run_until(lambda: fleet.is_true("Stalled")) == pytest.approx(60, abs=10)
    fleet.run(30)
    assert [event.reason for event in fleet.events if event.is_warning] == ["Unschedulable"]


def test_a_gateway_and_a_pool_may_wait_for_a_node_too(fleet):
    spec = {"gateway": {"redaction": "None"}, "speculation": {"pool": {"model": {"name": "small"}}}}
    fleet.apply(**spec)
    fleet.run(20)
    waiting = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Insufficient cpu."}
    pod = {"metadata": {"name": "g", "creationTimestamp": format_time(fleet.now)}, "status": {"conditions": [waiting]}}
    snapshot = replace(
        fleet.snapshot(),
        gateway=read_gateway(service=None, policies=[], deployment={}, pods=[pod], desired_spec_hash=None, now=0),
        pool_replicas=(Replica("p", "small", ready_changed_at=fleet.now, obstacle=UNSCHEDULABLE),),
    )

    def reasons(seconds):
        status = decide(snapshot, fleet.now + seconds).status
        return status.condition("Ready").reason, status.condition("PoolReady").reason

    assert reasons(1700) == ("WaitingForNode", "PoolLoading")
    assert reasons(1800) == ("GatewayFailed", "PoolDegraded")


def test_a_second_opinion_waits_for_a_new_node_while_stable_serves(fleet):
    fleet.tick_seconds = 2
    fleet.nodes = ("a",)
    fleet.start_steady(slo=SLO)
    fleet.nodes = ("sick",)
    fleet.node_behaviours["sick"] = Behaviour(step_seconds=0.15)
    better = fleet.apply("better", slo=SLO, rollout=QUICK | {"steps": [50, 100]})
    fleet.run_until(lambda: fleet.event_messages("SecondOpinion"))
    assert not stalls_within(fleet, 240)
    assert "avoids node sick" in fleet.status.condition("Reconciling").message
    assert fleet.serving() == ["good"]

    fleet.add_node("new")
    fleet.run_until(lambda: fleet.status.stable_revision == better, limit=90)


def test_a_second_opinion_does_not_wait_while_capacity_is_missing(fleet):
    fleet.nodes = ("a",)
    fleet.start_steady()
    fleet.startups["bad"] = PodStartup(exited=ContainerExit(Exit.MISCONFIGURED, "Error", "No such model."))
    bad = fleet.apply("bad", rollout={"maxSurge": 0, "maxUnavailable": 1})
    fleet.run_until(lambda: fleet.status.rejection(bad), limit=45)
    assert fleet.event_messages("SecondOpinion")


@pytest.mark.parametrize("fault", [EVICTED, NO_DISK, NO_GPU], ids=["evicted", "no disk", "no GPU"])
def test_a_node_that_fails_its_pod_is_retried_ever_more_slowly_until_another_arrives(fleet, fault):
    fleet.node_startups["only"] = fault
    fleet.apply()
    assert not stalls_within(fleet, 500)
    assert fleet.status.faulty_nodes[0].failures <= 5
    assert len(fleet.event_messages("NodeFault")) == 1
    assert stalls_within(fleet, 300)
    assert fleet.reason("Stalled") == "NodeFault"

    fleet.add_node("new")
    fleet.run_until(lambda: fleet.is_true("Ready"), limit=60)
    assert [pod.node for pod in fleet.pods.values()] == ["new"]


def test_a_model_that_needs_more_gets_one_larger_pod_and_no_blame(fleet):
    fleet.startups["large"] = PodStartup(needs=LARGE)
    fleet.start_steady(replicas=2)
    large = fleet.apply("large", replicas=2, rollout=QUICK)
    assert not stalls_within(fleet, 90)
    assert (fleet.status.stable_revision, fleet.min_serving) == (large, 2)
    assert [pod.replica.sized_for for pod in fleet.pods.values()] == [LARGE, LARGE]
    assert [event.reason for event in fleet.events if event.is_warning] == []
    (message,) = fleet.event_messages("PodResized")
    assert "14Gi of memory and 132Gi of disk" in message

    running = set(fleet.pods)
    fleet.status = Status()  # As after a restore.
    fleet.run(10)
    assert ([entry.disk_gib for entry in fleet.status.needs], set(fleet.pods)) == ([132], running)


def test_a_pod_that_asks_for_what_it_has_is_a_crash_and_is_not_replaced_for_ever(fleet):
    fleet.startups["good"] = PodStartup(exited=ContainerExit(Exit.NEEDS_LARGER_POD, "Error", LARGE.message))
    fleet.apply()
    fleet.run(60)
    assert (fleet.reason("Stalled"), list(fleet.pods)) == ("CrashLoop", ["good-1"])


def fault_of(exit_code, restarts, now, running_since=None, unready_since=0, cache="emptyDir"):
    """The fault of a pod whose last attempt ran from 100 s to 110 s."""
    ended = {"terminated": {"exitCode": exit_code, "startedAt": format_time(100), "finishedAt": format_time(110)}}
    state = {"running": {"startedAt": format_time(running_since)}} if running_since else ended
    container = {"name": "runtime", "restartCount": restarts, "state": state, "lastState": ended}
    unready = {"type": "Ready", "status": "False", "lastTransitionTime": format_time(unready_since)}
    pod = {
        "metadata": {"name": "p", "labels": {}},
        "spec": {"volumes": [{"name": "cache", cache: {}}]},
        "status": {"containerStatuses": [container], "conditions": [unready]},
    }
    fault = find_fault(read_replica([pod], StatsSeries(), None), now)
    return fault and fault.cause.reason


def test_a_download_is_a_failure_only_while_it_keeps_failing():
    assert fault_of(Exit.UNAVAILABLE, restarts=0, now=111) is None
    assert fault_of(Exit.UNAVAILABLE, restarts=1, running_since=112, now=113) is None
    assert fault_of(Exit.UNAVAILABLE, restarts=2, now=111) == "DownloadFailed"
    assert fault_of(Exit.UNAVAILABLE, restarts=3, running_since=150, now=155) == "DownloadFailed"
    assert fault_of(Exit.UNAVAILABLE, restarts=3, running_since=150, now=215) is None


def test_a_full_claim_is_not_the_nodes_fault():
    assert fault_of(Exit.DISK_FULL, restarts=2, now=111) == "NodeFault"
    assert fault_of(Exit.DISK_FULL, restarts=2, now=111, cache="persistentVolumeClaim") == "DiskFull"


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("The node was low on resource: ephemeral-storage. Container runtime exceeds its request of 1Gi.", "NodeFault"),
        ("Pod ephemeral local storage usage exceeds the total limit of containers 9Gi. ", "DiskFull"),
        ('Container runtime exceeded its local ephemeral storage limit "9Gi". ', "DiskFull"),
        ('Usage of EmptyDir volume "cache" exceeds the limit "9Gi". ', "DiskFull"),
    ],
)
def test_an_eviction_at_the_pods_own_limit_blames_no_node_and_is_retried_slowly(message, reason):
    pod = {
        "metadata": {"name": "p", "labels": {}, "creationTimestamp": format_time(100)},
        "status": {"phase": "Failed", "reason": "Evicted", "message": message},
    }
    replica = read_replica([pod], StatsSeries(), None)
    assert find_fault(replica, now=101).cause.reason == reason
    assert is_due_for_replacement(replica, now=200) == (reason == "NodeFault")
    assert is_due_for_replacement(replica, now=400)

    had_served = replace(replica, series=StatsSeries().after_reading(PodModel(seed=0).reading(), now=90))
    assert is_due_for_replacement(had_served, now=200)


def test_a_pod_whose_node_dies_is_not_blamed_for_crashes_that_it_had_recovered_from():
    assert fault_of(1, restarts=2, running_since=111, unready_since=110, now=5000) == "CrashLoop"
    assert fault_of(1, restarts=2, running_since=111, unready_since=4000, now=5000) is None


def test_autoscalers_may_evict_any_pod_but_the_only_replica_and_those_that_load(fleet):
    def protected():
        return decide(fleet.snapshot(), fleet.now).protected_replicas

    fleet.start_steady()
    assert protected() == {"good-0"}
    fleet.startups["good"] = PodStartup(seconds=30)
    fleet.run(30)
    fleet.apply(replicas=2)
    fleet.run(10)
    assert protected() == {"good-1"}
    fleet.run_until(lambda: fleet.is_true("Ready"))
    assert protected() == set()
