"""A pipeline's pods, read as one replica and decided on as one."""

import pytest

from specfleet_api.resource import Spec
from specfleet_api.status import RolloutProgress, Status
from specfleet_api.units import format_time
from specfleet_operator.config import OperatorConfig
from specfleet_operator.decide.decision import decide
from specfleet_operator.decide.health.pod_faults import find_fault
from specfleet_operator.kube.labels import CRASHES_ANNOTATION, SERVING_LABEL
from specfleet_operator.manifests.disruption_budgets import runtime_budget
from specfleet_operator.manifests.pipeline_groups import replica_pods
from specfleet_operator.manifests.pods import runtime_pod
from specfleet_operator.manifests.revision import resolve_revision
from specfleet_operator.observe.replicas import group_by_replica, read_replica
from specfleet_operator.revisions import RevisionRecord
from specfleet_operator.series import StatsSeries
from specfleet_operator.snapshot import Snapshot

NOW = 1_800_000_000.0
SPEC = {"model": {"name": "org/big"}, "gpus": 8, "pipelineParallel": 2}
RECORD = RevisionRecord(
    name="r", resolved=resolve_revision("chat", Spec(**SPEC), OperatorConfig(image="a", cpu_image="b"), None)
)


def runtime(state, ready=False, phase="Running", **more):
    conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": format_time(NOW)}]
    return {"phase": phase, "conditions": conditions, "containerStatuses": [{"name": "runtime", "state": state}]} | more


def ended(code, message="", reason="Error", after=0):
    state = {"exitCode": code, "message": message, "reason": reason, "finishedAt": format_time(NOW + after)}
    return runtime({"terminated": state}, phase="Failed" if code else "Succeeded")


READY = runtime({"running": {}}, ready=True)
LOADING = runtime({"running": {}})
GONE = None
PEER_LOST = ended(1, "Rank 8 is gone.")
EVICTED = ended(137) | {"reason": "Evicted", "message": "The node was low on memory."}
PREEMPTED = ended(137) | {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}
PENDING = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "No GPU."}]}
NO_START = {"phase": "Failed", "initContainerStatuses": [{"name": "fetch", "state": {"terminated": {"exitCode": 3}}}]}


def group_pods(revision="stable", predecessor=None, name="chat", stages=2):
    resource = {"metadata": {"name": name, "namespace": "team", "uid": "1"}}
    return replica_pods(runtime_pod(resource, revision, RECORD, {}, 300), stages, predecessor)


def group(*statuses, revision="stable", predecessor=None, serving=False, age=60, annotations=None):
    pods = [
        pod | {"status": s} for pod, s in zip(group_pods(revision, predecessor), statuses, strict=True) if s is not GONE
    ]
    for pod in pods:
        pod["metadata"] |= {"creationTimestamp": format_time(NOW - age)} | (
            {"annotations": annotations} if annotations else {}
        )
    pods[0]["metadata"]["labels"] |= {SERVING_LABEL: "true"} if serving else {}
    (members,) = group_by_replica(pods).values()
    return read_replica(members, StatsSeries(), None)


def after_crashes(count, *statuses, **options):
    """A group that replaces `count` earlier ones, in each of which the second stage crashed."""
    last = None
    for _ in range(count):
        last = group(PEER_LOST, ended(139, "Segmentation fault", after=1), predecessor=last)
    return group(*statuses, predecessor=last, **options)


def decided(*replicas, after=0, canary=None, **spec):
    status = Status(stable_revision="stable", latest_revision=canary or "stable", k=5)
    status.rollout = canary and RolloutProgress(revision=canary, since=NOW, evidence_since=NOW, k=5)
    records = dict.fromkeys(("stable", canary or "stable"), RECORD)
    return decide(Snapshot(1, Spec(**SPEC | spec), canary or "stable", status, replicas, records), NOW + after)


@pytest.mark.parametrize(
    ("stages", "ready", "replaced_after"),
    [
        ((READY, READY), True, None),
        ((READY, LOADING), False, None),
        ((LOADING, READY), False, None),
        ((LOADING, PENDING), False, None),
        ((READY, GONE), False, 0),
        ((GONE, READY), False, 0),
        ((PEER_LOST, GONE), False, 0),
        ((READY, ended(137)), False, 5),
        ((PEER_LOST, READY), False, 5),  # the second stage hangs
        ((ended(0), ended(0)), False, 5),
        ((LOADING, NO_START), False, 5),
        ((PEER_LOST, EVICTED), False, 10),
    ],
)
def test_a_group_serves_only_whole_and_is_replaced_whole_while_the_others_serve_on(stages, ready, replaced_after):
    one = group(*stages, serving=True, age=0)
    other = group(READY, READY, serving=True)
    for seconds in (0, 4, 5, 9, 10, 600):
        decision = decided(one, other, after=seconds, replicas=2)
        due = replaced_after is not None and seconds >= replaced_after
        assert decision.placement.serving == ({one.name, other.name} if ready else {other.name})
        assert (list(decision.placement.delete), decision.placement.create) == ([one.name] * due, ("stable",) * due)
        assert decision.status.ready_replicas == 1 + ready


@pytest.mark.parametrize(("crashes", "seconds"), [(0, 5), (1, 10), (2, 20), (5, 160), (6, 300), (40, 300)])
def test_each_crash_doubles_the_wait(crashes, seconds):
    crashed = after_crashes(crashes, PEER_LOST, ended(137))
    assert not decided(crashed, after=seconds - 1).placement.create
    placement = decided(crashed, after=seconds).placement
    assert (placement.crashed_groups, placement.delete) == ((crashed,), {crashed.name: 0})


@pytest.mark.parametrize(
    ("crashes", "stages", "reason", "stage", "expected_text"),
    [
        (0, (PEER_LOST, ended(137, reason="OOMKilled", after=2)), "OOMKilled", 1, "out of memory"),
        (0, (ended(78, "No such model."), PEER_LOST), "Misconfigured", 0, "No such model."),
        (2, (PEER_LOST, ended(69, "No hub.")), "DownloadFailed", 1, "No hub."),
        (0, (PEER_LOST, ended(71, "No GPU.", after=1)), "NodeFault", 1, "No GPU."),
        (0, (LOADING, PENDING), "Unschedulable", 1, "No GPU."),
        (2, (LOADING, LOADING), "CrashLoop", 1, "Segmentation fault (exit code 139)"),
        (2, (ended(1, "Rank 8 is gone.", after=1), ended(1, "KeyError")), "CrashLoop", 1, "KeyError"),
        (2, (ended(0), ended(1, "KeyError", after=1)), "CrashLoop", 1, "KeyError"),
        (2, (PEER_LOST, READY), "CrashLoop", 0, "Rank 8 is gone."),
        (2, (LOADING, NO_START), "CrashLoop", 1, "exit code 3"),
        (2, (PEER_LOST, EVICTED), "NodeFault", 1, "low on memory"),
    ],
)
def test_a_fault_names_the_pod_that_caused_it_and_not_the_stages_that_followed(
    crashes, stages, reason, stage, expected_text
):
    cause = find_fault(after_crashes(crashes, *stages), NOW + 7).cause
    assert cause.reason == reason
    assert cause.message.partition(":")[0].endswith(f"-{stage}")
    assert expected_text in cause.message


@pytest.mark.parametrize(
    ("crashes", "stages", "options", "seconds"),
    [
        (1, (LOADING, LOADING), {}, 7),
        (5, (READY, READY), {}, 7),
        (5, (PEER_LOST, GONE), {}, 7),
        (5, (PEER_LOST, PREEMPTED), {}, 7),
        (5, (PEER_LOST, READY), {}, 1),  # the other stage's kubelet may yet report the cause
        (5, (PEER_LOST, ended(137)), {"age": 7200}, 7),
        (5, (LOADING, LOADING), {"annotations": {CRASHES_ANNOTATION: "{"}}, 7),
    ],
)
def test_what_is_no_crash_loop(crashes, stages, options, seconds):
    assert find_fault(after_crashes(crashes, *stages, **options), NOW + seconds) is None


def test_killing_each_stage_once_is_no_crash_loop_but_lengthens_the_wait():
    killed = group(ended(137), PEER_LOST, predecessor=group(PEER_LOST, ended(137)))
    assert find_fault(group(LOADING, LOADING, predecessor=killed), NOW + 60) is None
    again = group(ended(137), PEER_LOST, predecessor=killed)
    assert [bool(decided(again, after=seconds).placement.create) for seconds in (19, 20)] == [False, True]
    assert find_fault(group(LOADING, LOADING, predecessor=again), NOW + 60).cause.reason == "CrashLoop"


def test_a_canary_whose_group_keeps_crashing_is_rolled_back_for_the_real_cause():
    stable = group(READY, READY, serving=True)
    canary = after_crashes(2, LOADING, LOADING, revision="new")
    decision = decided(stable, canary, canary="new")
    rejection = decision.status.rejection("new")
    assert rejection.reason == "CrashLoop"
    assert "Segmentation fault" in rejection.message
    assert (decision.placement.serving, list(decision.placement.delete)) == ({stable.name}, [canary.name])


def test_only_the_node_of_the_stage_that_failed_is_avoided_and_no_crash_is_counted():
    pods = group_pods("new")
    for pod, status, node in zip(pods, (PEER_LOST, ended(71, "No GPU.", after=1)), ("a", "broken"), strict=True):
        pod["metadata"]["creationTimestamp"] = format_time(NOW)
        pod["spec"]["nodeName"] = node
        pod["status"] = status
    canary = read_replica(pods, StatsSeries(), None)
    decision = decided(group(READY, READY, serving=True), canary, canary="new", after=7)
    assert (decision.avoided_nodes("new"), decision.status.rejection("new")) == ({"broken"}, None)
    assert (list(decision.placement.delete), decision.placement.crashed_groups) == ([canary.name], ())


def test_a_surge_of_one_is_one_whole_replica():
    stable = [group(READY, READY, serving=True) for _ in range(2)]
    decision = decided(*stable, canary="new", replicas=2, rollout={"steps": [100]})
    assert (decision.placement.create, decision.placement.delete) == (("new",), {})
    assert decision.status.ready_replicas == 2


@pytest.mark.parametrize("name", ["chat", "a.b-" * 63 + "c"], ids=["plain", "longest"])
def test_each_stage_has_its_gpus_and_the_host_name_of_the_first(name):
    pods = group_pods("0123456789", name=name, stages=64)
    first = pods[0]["spec"]
    for stage, pod in enumerate(pods):
        (container,) = pod["spec"]["containers"]
        assert container["resources"]["limits"] == {"nvidia.com/gpu": 8}
        leader = f"--leader={first['hostname']}.{first['subdomain']}"
        assert {"--tensor-parallel=8", "--pipeline-parallel=2", f"--stage={stage}", leader} <= set(container["args"])
        assert len(pod["spec"]["hostname"]) <= 63


@pytest.mark.parametrize(
    ("sizes", "spared", "limit"),
    [([1, 1], 1, {"maxUnavailable": 1}), ([2, 2, 2], 1, {"minAvailable": 5}), ([1, 4], 2, {"minAvailable": 3})],
)
def test_the_budget_lets_go_as_many_pods_as_replicas_can_be_spared(sizes, spared, limit):
    wanted = Spec(**SPEC, disruptionBudget={"maxUnavailable": spared}).disruption_budget
    spec = runtime_budget({"metadata": {"name": "chat", "uid": "1"}}, wanted, sizes)["spec"]
    assert {key: spec[key] for key in ("maxUnavailable", "minAvailable") if key in spec} == limit
