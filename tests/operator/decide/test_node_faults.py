"""Pods that cannot start or cannot be read, and whose fault that is."""

from dataclasses import replace

import pytest

from fleet_simulator import Fleet, PodStartup
from gated_fleet import GatedFleet
from pod_model import Behaviour
from specfleet_api.status import Cause
from specfleet_api.units import format_time
from specfleet_operator.decide.decision import decide
from specfleet_operator.observe.replicas import read_replica
from specfleet_operator.series import StatsSeries
from specfleet_operator.snapshot import ContainerExit

QUICK = {"stepDuration": "10s", "keepWarm": "10s", "watchWindow": "2m"}
NO_GPU = PodStartup(exited=ContainerExit(71, "Error", "The GPU failed its check."))
NODE_FAULTS = {
    "ours": NO_GPU,
    "an earlier runtime's": PodStartup(
        exited=ContainerExit(78, "Error", "The GPU cannot be used: CUDA error: device is busy.")
    ),
    "no device": PodStartup(
        exited=ContainerExit(78, "Error", "A GPU was asked for, but torch 2.9.0+cu130 finds none.")
    ),
    "the container runtime's": PodStartup(
        exited=ContainerExit(128, "StartError", "nvidia-container-cli: driver not loaded")
    ),
    "the device plugin's": PodStartup(obstacle=Cause(reason="UnexpectedAdmissionError", message="Allocate failed.")),
}
UNRECOGNISED = {
    "a full GPU": PodStartup(exited=ContainerExit(78, "Error", "The model does not fit in the GPU's memory.")),
    "a crash": PodStartup(exited=ContainerExit(1, "Error", "The engine was killed by SIGILL.")),
}
FAULTS = NODE_FAULTS | UNRECOGNISED


@pytest.fixture
def fleet():
    return Fleet(tick_seconds=1)


def stalled_reasons(fleet, num_ticks):
    """Runs the fleet, and returns each reason that Stalled goes through. None means that it is absent."""
    states = []
    for _ in range(num_ticks):
        fleet.tick()
        state = fleet.reason("Stalled") if fleet.is_true("Stalled") else None
        if not states or states[-1] != state:
            states.append(state)
    return states


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("spec", [{}, {"golden": {}}])
def test_a_canary_on_a_broken_node_is_moved_and_promoted(fault, spec):
    fleet = GatedFleet(tick_seconds=1, nodes=("a", "broken"), node_startups={"broken": FAULTS[fault]})
    fleet.start_steady(**spec)
    better = fleet.apply("better", rollout=QUICK, **spec)
    assert stalled_reasons(fleet, 90) == [None]
    assert (fleet.status.stable_revision, fleet.min_serving) == (better, 1)
    (message,) = fleet.event_messages("NodeFault" if fault in NODE_FAULTS else "SecondOpinion")
    assert "ode broken" in message


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("previous_is_warm", [True, False])
def test_a_node_that_breaks_after_promotion_rejects_nothing(fleet, fault, previous_is_warm):
    fleet.nodes = ("a", "b")
    fleet.start_steady()
    better = fleet.apply("better", rollout=QUICK)
    fleet.run_until(lambda: fleet.event_messages("Promoted") and (previous_is_warm or len(fleet.pods) == 1))
    fleet.node_startups["b"] = FAULTS[fault]
    fleet.run_until(lambda: fleet.status.rollout is None)
    assert (fleet.status.stable_revision, fleet.serving()) == (better, ["better"])
    assert [pod.node for pod in fleet.pods.values()] == ["a"]


def test_a_gpu_that_hangs_after_promotion_rejects_nothing(fleet):
    fleet.nodes = ("a", "b")
    fleet.start_steady()
    better = fleet.apply("better", rollout=QUICK)
    fleet.run_until(lambda: fleet.event_messages("Promoted"))
    fleet.node_behaviours["b"] = Behaviour(hung=True)
    fleet.run_until(lambda: fleet.status.rollout is None)
    assert fleet.status.stable_revision == better


@pytest.mark.parametrize("nodes", [("a",), ("a", "b")])
@pytest.mark.parametrize("promoted", [False, True])
def test_a_revision_that_starts_nowhere_is_still_rejected(fleet, nodes, promoted):
    fleet.nodes = nodes
    fleet.start_steady()
    bad = fleet.apply("bad", rollout=QUICK | {"progressDeadline": "10s"})
    fleet.run_until(lambda: fleet.event_messages("Promoted") or not promoted)
    fleet.startups["bad"] = PodStartup(
        exited=ContainerExit(78, "Error", "A GPU was asked for, but torch 2.9.0+cpu finds none.")
    )
    fleet.run_until(lambda: fleet.status.rejection(bad), limit=30)
    assert fleet.status.rejection(bad).reason == "Misconfigured"


def test_a_requested_promotion_is_not_lost_to_a_broken_node(fleet):
    fleet.nodes = ("a", "broken")
    fleet.node_startups = {"broken": UNRECOGNISED["a full GPU"]}
    fleet.start_steady()
    better = fleet.apply("better")
    fleet.tick()
    fleet.send_command("promote")
    fleet.run_until(lambda: fleet.status.stable_revision == better, limit=30)


def test_with_no_other_node_it_stalls_steadily_and_goes_on_when_the_node_is_repaired(fleet):
    fleet.node_startups["only"] = NO_GPU
    fleet.apply(rollout={"progressDeadline": "1m"})
    assert stalled_reasons(fleet, 400) == [None, "NodeFault"]
    assert "node only, and no other node has room" in fleet.status.condition("Stalled").message
    assert 2 < fleet.status.faulty_nodes[0].failures < 6
    fleet.node_startups.clear()
    fleet.run_until(lambda: fleet.is_true("Ready"), limit=320)
    assert fleet.status.faulty_nodes == []


def test_an_image_that_fails_on_every_node_takes_none_away_from_stable(fleet):
    fleet.nodes = ("a", "b")
    fleet.startups["needy"] = NO_GPU
    stable = fleet.start_steady()
    needy = fleet.apply("needy")
    assert stalled_reasons(fleet, 120) == [None, "NodeFault"]
    decision = decide(fleet.snapshot(), fleet.now)
    assert {entry.node for entry in fleet.status.faulty_nodes} == {"a", "b"}
    assert (decision.avoided_nodes(stable), fleet.status.rejection(needy)) == (frozenset(), None)


@pytest.mark.parametrize("spec", [{}, {"replicas": 4}, {"gateway": {"redaction": "None"}}])
def test_a_canary_that_cannot_be_read_never_gets_traffic_and_stalls(spec):
    fleet = GatedFleet(tick_seconds=1)
    fleet.start_steady(**spec)
    better = fleet.apply("better", rollout=QUICK, **spec)
    fleet.tick()
    (pod,) = [pod for pod in fleet.pods.values() if pod.model == "better"]
    pod.readable = False
    assert stalled_reasons(fleet, 40) == [None, "MetricsUnavailable"]
    fleet.change_leader()
    assert stalled_reasons(fleet, 40) == ["MetricsUnavailable"]
    assert fleet.served_models == {"good"}
    pod.readable = True
    fleet.run_until(lambda: fleet.status.stable_revision == better)


@pytest.mark.parametrize("unreadable", [1, 2])
def test_canary_pods_that_can_no_longer_be_read_leave_traffic(fleet, unreadable):
    spec = {"replicas": 4, "rollout": {"steps": [50], "maxSurge": 2}}
    fleet.start_steady(**spec)
    fleet.apply("better", **spec)
    fleet.run_until(lambda: fleet.serving().count("better") == 2)
    for pod in [pod for pod in fleet.pods.values() if pod.model == "better"][:unreadable]:
        pod.readable = False
    assert stalled_reasons(fleet, 120) == [None, "MetricsUnavailable"]
    assert fleet.serving() == ["better"] * (2 - unreadable) + ["good"] * (2 + unreadable)


@pytest.mark.parametrize("evicted_after", [70, 350])
@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"rollout": {"maxUnavailable": 1}},
        {"replicas": 2, "rollout": {"maxSurge": 0, "maxUnavailable": 1}},
        {"replicas": 4, "rollout": {"steps": [50], "maxSurge": 2}},
        {"gateway": {"redaction": "None"}},
    ],
)
def test_the_death_of_a_canarys_node_stalls_nothing(spec, evicted_after):
    fleet = GatedFleet(tick_seconds=5)
    fleet.start_steady(**spec)
    fleet.apply("better", **spec)
    fleet.run_until(lambda: fleet.reason() == "Analysing")
    lost = next(pod for pod in fleet.pods.values() if pod.model == "better")
    lost.readable = False
    assert stalled_reasons(fleet, 50 // 5) == [None] and fleet.is_true("Reconciling")

    lost.node = "dead"  # Kubernetes notices, and makes the pod unready.
    fleet.node_startups["dead"] = PodStartup(seconds=10**6)
    assert stalled_reasons(fleet, (evicted_after - 50) // 5) == [None]

    fleet.pods.pop(lost.replica.name, None)
    fleet.run_until(lambda: fleet.event_messages("Promoted") or fleet.is_true("Stalled"))
    assert fleet.event_messages("Promoted")


def test_with_one_gpu_a_canary_that_keeps_falling_silent_gives_it_back_for_good(fleet):
    fleet.tick_seconds = 2
    fleet.start_steady()
    fleet.apply("better", rollout={"maxSurge": 0, "maxUnavailable": 1})

    def silence_the_canary_until_stable_serves():
        for pod in fleet.pods.values():
            pod.readable &= not (pod.model == "better" and pod.replica.is_serving)
        return fleet.serving() == ["good"]

    fleet.run_until(lambda: fleet.serving() == ["better"])
    fleet.run_until(silence_the_canary_until_stable_serves, limit=150)
    assert stalled_reasons(fleet, 60) == ["MetricsUnavailable"]
    assert "kubectl specfleet retry" in fleet.status.condition("Stalled").message
    assert fleet.send_command("retry").outcome == "Done"
    fleet.run_until(lambda: fleet.event_messages("Promoted"))


FAILED = {"terminated": {"exitCode": 3, "reason": "Error", "message": "starting\nthe bucket does not exist\n"}}
CYCLE = [
    {"state": FAILED},
    {"state": {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 10s"}}, "lastState": FAILED},
    {"state": {"running": {}}, "lastState": FAILED},
    {"state": FAILED, "lastState": FAILED},
]


@pytest.mark.parametrize(
    ("field", "reason"), [("initContainerStatuses", "InitContainerFailed"), ("containerStatuses", "SidecarFailed")]
)
def test_a_container_that_keeps_failing_is_one_steady_failure_with_its_cause(fleet, field, reason):
    revision = fleet.apply()
    metadata = {"name": "p", "labels": {}, "creationTimestamp": format_time(fleet.now)}

    def observe(container):
        status = {"containerStatuses": [{"name": "runtime", "state": {"waiting": {"reason": "PodInitializing"}}}]}
        status[field] = [*status.get(field, ()), {"name": "fetch"} | container]
        seen = replace(read_replica([{"metadata": metadata, "status": status}], StatsSeries(), None), revision=revision)
        decision = decide(replace(fleet.snapshot(), replicas=(seen,)), fleet.now)
        fleet.status = decision.status
        fleet.events += decision.events
        return decision.status.condition("Stalled")

    messages = {observe(container).message for container in CYCLE * 3}
    assert messages == {"Pod p: container fetch: the bucket does not exist (exit code 3)"}
    assert len(fleet.event_messages(reason)) == 1
    assert observe({"state": {"terminated": {"exitCode": 0}}, "lastState": FAILED, "ready": True}) is None
