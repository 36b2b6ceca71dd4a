"""A pod or a node that is slow or hangs does not get its revision rejected."""

import pytest

from fleet_simulator import Fleet
from pod_model import Behaviour

SLO = {"timePerToken": {"limit": "50ms"}}
QUICK = {"stepDuration": "10s", "keepWarm": "30s", "watchWindow": "2m"}
SLOW = Behaviour(step_seconds=0.15)


@pytest.fixture
def fleet():
    fleet = Fleet()
    fleet.behaviours["slow"] = SLOW
    return fleet


def test_a_stable_pod_that_hangs_is_reported_and_then_replaced(fleet):
    fleet.tick_seconds = 1
    stable = fleet.start_steady(replicas=2)
    name, pod = next(iter(fleet.pods.items()))
    pod.behaviour = Behaviour(hung=True)
    assert fleet.run_until(lambda: fleet.event_messages("EngineHung")) == pytest.approx(60, abs=2)
    assert fleet.run_until(lambda: name not in fleet.pods) == pytest.approx(60, abs=3)
    fleet.run_until(lambda: fleet.is_true("Ready"))
    assert (fleet.status.stable_revision, fleet.serving(), fleet.min_serving) == (stable, ["good", "good"], 1)


@pytest.mark.parametrize("behaviour", [SLOW, Behaviour(hung=True)])
def test_a_lone_canary_on_a_faulty_node_is_moved_and_not_rejected(fleet, behaviour):
    fleet.tick_seconds = 1
    fleet.nodes = ("a", "sick")
    fleet.node_behaviours = {"sick": behaviour}
    fleet.start_steady(slo=SLO)
    better = fleet.apply("better", slo=SLO, rollout=QUICK)
    fleet.run_until(lambda: fleet.event_messages("SecondOpinion"))
    assert fleet.serving() == ["good"]
    fleet.run_until(lambda: not fleet.status.canary_revision)
    assert (fleet.status.stable_revision, fleet.min_serving, fleet.max_pods) == (better, 1, 2)


@pytest.mark.parametrize("room", [True, False])
def test_a_second_node_confirms_a_bad_revision_and_with_no_room_the_first_result_stands(fleet, room):
    fleet.nodes = ("a", "b")
    fleet.start_steady(slo=SLO)
    slow = fleet.apply("slow", slo=SLO, rollout={"progressDeadline": "20s"})
    fleet.run_until(lambda: fleet.event_messages("SecondOpinion"))
    fleet.nodes = fleet.nodes if room else ("b",)
    fleet.run_until(lambda: fleet.status.rejection(slow), limit=30)
    assert ("no other node has room" in fleet.event_messages("RolledBack")[0]) != room
    assert len(fleet.event_messages("SecondOpinion")) == 1
    fleet.run_until(lambda: fleet.models() == ["good"])


def test_a_faulty_node_that_holds_most_of_a_revision_does_not_condemn_it(fleet):
    spec = {"replicas": 3, "slo": SLO, "rollout": QUICK | {"steps": [100], "maxSurge": 3}}
    fleet.start_steady(**spec)
    fleet.nodes = ("a", "sick", "sick")
    fleet.node_behaviours = {"sick": SLOW}
    better = fleet.apply("better", **spec)
    fleet.run_until(lambda: fleet.event_messages("Promoted") or fleet.event_messages("RolledBack"))
    assert fleet.status.stable_revision == better
