"""Whole rollouts, in a simulated cluster."""

import random
from dataclasses import replace

import pytest

from fleet_simulator import Fleet, PodStartup
from pod_model import Behaviour
from specfleet_api.status import Cause, Condition
from specfleet_operator.decide.decision import decide
from specfleet_operator.snapshot import ContainerExit

SLO = {"timePerToken": {"limit": "50ms"}}
QUICK = {"stepDuration": "10s", "keepWarm": "30s", "watchWindow": "2m"}
SLOW = Behaviour(step_seconds=0.15)


@pytest.fixture
def fleet():
    fleet = Fleet()
    fleet.behaviours["slow"] = SLOW
    return fleet


def true_conditions(fleet):
    return {kind for kind in ("Ready", "Reconciling", "Stalled", "Available") if fleet.is_true(kind)}


def test_the_conditions_follow_the_table_from_loading_to_a_rollback_and_back(fleet):
    assert fleet.status.observed_generation == -1
    fleet.apply(slo=SLO)
    fleet.run(2)
    assert true_conditions(fleet) == {"Reconciling"}
    fleet.run(15)
    assert true_conditions(fleet) == {"Ready", "Available"}
    fleet.apply("slow", slo=SLO)
    fleet.run(1)
    assert true_conditions(fleet) == {"Reconciling", "Available"}
    fleet.run(30)
    assert true_conditions(fleet) == {"Stalled", "Available"}
    assert fleet.status.condition("Reconciling") is None
    fleet.apply(slo=SLO)
    fleet.tick()
    assert true_conditions(fleet) == {"Ready", "Available"}
    assert {condition.observed_generation for condition in fleet.status.conditions} == {3}
    reasons = ["RolloutStarted", "Promoted", "RolloutStarted", "SLOBreached", "RolledBack"]
    assert [event.reason for event in fleet.events] == reasons


@pytest.mark.parametrize(
    ("replicas", "surge", "unavailable"), [(1, 1, 0), (1, 0, 1), (2, 1, 0), (4, 1, 0), (4, 0, 2), (5, 2, 1), (3, 9, 0)]
)
@pytest.mark.parametrize("model", ["better", "slow"])
def test_a_rollout_stays_within_its_budget_whichever_way_it_ends(fleet, model, replicas, surge, unavailable):
    spec = {"replicas": replicas, "slo": SLO, "rollout": QUICK | {"maxSurge": surge, "maxUnavailable": unavailable}}
    fleet.start_steady(**spec)
    fleet.apply(model, **spec)
    winner = "good" if model == "slow" else model
    fleet.run_until(
        lambda: not fleet.status.canary_revision and fleet.models() == fleet.serving() == [winner] * replicas
    )
    assert fleet.max_pods <= replicas + surge
    assert fleet.min_serving >= replicas - unavailable
    assert fleet.status.replicas == replicas


@pytest.mark.parametrize(("replicas", "shares"), [(1, [50, 100]), (4, [20, 50, 100]), (10, [10, 50, 100])])
def test_steps_round_to_whole_pods_and_status_shows_the_real_share(fleet, replicas, shares):
    fleet.start_steady(replicas=replicas, rollout=QUICK)
    fleet.apply("better", replicas=replicas, rollout=QUICK)
    seen = []

    def promoted():
        progress = fleet.status.rollout
        assert progress.phase == "Waiting" or progress.traffic_percent > 0
        if progress.phase == "Analysing" and fleet.now - progress.since > 2:
            seen.append(progress.traffic_percent)
        return fleet.event_messages("Promoted")

    fleet.run_until(promoted)
    assert sorted(set(seen)) == shares


def test_a_revision_three_times_over_its_limit_leaves_traffic_within_seconds(fleet):
    fleet.start_steady(slo=SLO)
    fleet.apply("slow", slo=SLO)
    fleet.run_until(lambda: "slow" in fleet.serving())
    assert fleet.run_until(lambda: fleet.serving() == ["good"]) <= 3.5
    assert "timePerToken P99 is 15" in fleet.event_messages("SLOBreached")[0]
    assert "7.5x as long" in fleet.event_messages("RolledBack")[0]


@pytest.mark.parametrize(
    ("slo", "behaviour", "reason"),
    [
        ({"timeToFirstToken": {"percentile": 95, "limit": "300ms"}}, SLOW, "TimeToFirstToken"),
        ({"requestLatency": {"percentile": 50, "limit": "1s"}}, SLOW, "RequestLatency"),
        ({"errorRate": "1%"}, Behaviour(error_share=0.5), "ErrorRate"),
        ({"errorRate": "0%"}, Behaviour(error_share=0.1), "ErrorRate"),
        ({}, SLOW, "SlowerThanStable"),
        ({}, Behaviour(error_share=0.5), "ErrorRate"),
        (SLO, Behaviour(hung=True), "EngineHung"),
        (SLO, Behaviour(num_seqs=4, kv_tokens=512, waiting=9), "TimePerToken"),
    ],
)
def test_each_kind_of_breach_rolls_back_under_its_own_reason(fleet, slo, behaviour, reason):
    fleet.behaviours["bad"] = behaviour
    stable = fleet.start_steady(slo=slo)
    bad = fleet.apply("bad", slo=slo, rollout={"stepDuration": "20s"})
    fleet.run_until(lambda: fleet.is_true("Stalled"))
    assert (fleet.status.rejection(bad).reason, fleet.status.stable_revision) == (reason, stable)
    assert not fleet.event_messages("Promoted")


@pytest.mark.parametrize(
    ("exited", "reason"),
    [
        (ContainerExit(78, "Error", "No model typo/x."), "Misconfigured"),
        (ContainerExit(137, "OOMKilled", ""), "OOMKilled"),
        (ContainerExit(1, "Error", "ValueError: no"), "CrashLoop"),
    ],
)
def test_a_canary_that_cannot_run_is_rejected_with_its_exit_message(fleet, exited, reason):
    fleet.startups["bad"] = PodStartup(exited=exited)
    fleet.start_steady()
    bad = fleet.apply("bad")
    fleet.run(20)
    assert fleet.status.rejection(bad).reason == reason
    assert f"{exited.message} (exit code {exited.code})" in fleet.status.condition("Stalled").message
    assert (fleet.models(), fleet.min_serving) == (["good"], 1)


@pytest.mark.parametrize(
    "start",
    [
        PodStartup(exited=ContainerExit(69, "Error", "The hub is down.")),
        PodStartup(obstacle=Cause(reason="ImagePullFailed", message="")),
    ],
)
def test_a_failure_to_pull_or_download_is_reported_and_rejects_nothing(fleet, start):
    fleet.startups["better"] = start
    fleet.start_steady(rollout=QUICK)
    better = fleet.apply("better", rollout=QUICK)
    fleet.run(60)
    assert true_conditions(fleet) == {"Stalled", "Available"}
    assert len(fleet.event_messages(fleet.reason())) == 1
    fleet.startups["better"] = PodStartup()
    fleet.run_until(lambda: fleet.is_true("Ready"))
    assert fleet.status.stable_revision == better


def test_a_canary_with_no_traffic_is_promoted_and_status_says_there_was_no_evidence(fleet):
    fleet.traffic = False
    fleet.start_steady(slo=SLO)
    fleet.apply("slow", slo=SLO, rollout=QUICK)
    assert fleet.run_until(lambda: fleet.is_true("Ready")) >= 30
    assert "no evidence" in fleet.status.condition("Ready").message


def test_the_watch_window_counts_only_traffic_and_brings_back_pods_that_are_gone(fleet):
    stable = fleet.start_steady(slo=SLO)
    fleet.traffic = False
    fleet.apply("slow", slo=SLO, rollout=QUICK)
    fleet.run_until(lambda: fleet.is_true("Ready"))
    fleet.run(25)
    assert (fleet.models(), fleet.serving(), fleet.status.replicas) == (["good", "slow"], ["slow"], 1)
    fleet.run(10)
    fleet.num_status_writes = 0
    fleet.run(300)
    assert (fleet.models(), fleet.num_status_writes) == (["slow"], 0)
    fleet.traffic = True
    fleet.run_until(lambda: fleet.models() == ["good"])
    assert (fleet.status.stable_revision, fleet.reason(), fleet.min_serving) == (stable, "RolledBack", 1)


def test_a_regression_after_promotion_goes_straight_back_to_the_warm_pod(fleet):
    fleet.start_steady(slo=SLO)
    (warm,) = fleet.pods
    fleet.apply("better", slo=SLO, rollout=QUICK)
    fleet.run_until(lambda: fleet.is_true("Ready"))
    fleet.behaviours["better"] = SLOW
    assert fleet.run_until(lambda: fleet.serving() == ["good"]) <= 10
    assert warm in fleet.pods


@pytest.mark.parametrize("watched", [False, True])
def test_a_breach_with_nothing_to_go_back_to_removes_no_pod(fleet, watched):
    fleet.start_steady("earlier" if watched else "good", slo=SLO)
    fleet.apply(slo=SLO, rollout=QUICK)
    fleet.run_until(lambda: fleet.status.rollout is None)
    pods = set(fleet.pods)
    fleet.behaviours["good"] = SLOW
    fleet.run(60)
    assert "nothing to roll back to" in fleet.status.condition("SLOMet").message
    assert (set(fleet.pods), len(fleet.event_messages("SLOBreached")), fleet.is_true("Ready")) == (pods, 1, True)
    fleet.behaviours["good"] = Behaviour()
    fleet.run_until(lambda: fleet.is_true("SLOMet"), limit=70)


def test_a_rejected_revision_stays_rejected_and_a_new_token_gives_exactly_one_try(fleet):
    fleet.start_steady(slo=SLO)
    for model in ("slow", "good", "slow"):
        fleet.apply(model, slo=SLO)
        fleet.run(30)
    assert (len(fleet.event_messages("RolloutStarted")), fleet.models()) == (1, ["good"])
    fleet.commands["retry"] = "again"
    fleet.run(90)
    assert (len(fleet.event_messages("RolloutStarted")), len(fleet.event_messages("RolledBack")), fleet.models()) == (
        2,
        2,
        ["good"],
    )


def test_a_retry_recreates_the_record_of_a_revision_that_never_ran(fleet):
    fleet.startups["good"] = PodStartup(obstacle=Cause(reason="ImagePullFailed", message=""))
    revision = fleet.apply()
    fleet.run(5)
    stuck = set(fleet.pods)
    fleet.commands["retry"] = "again"
    fleet.run(5)
    assert fleet.records[revision].resolved.retry_token == fleet.status.receipt("retry").token
    assert len(fleet.pods) == 1
    assert not stuck & set(fleet.pods)


def test_a_rejected_revisions_record_outlasts_its_pods_since_it_says_which_children_they_need(fleet):
    fleet.start_steady(slo=SLO)
    slow = fleet.apply("slow", slo=SLO)
    fleet.run_until(lambda: fleet.event_messages("RolledBack") and fleet.models() == ["good"])
    fleet.apply(slo=SLO)
    assert [
        decide(replace(fleet.snapshot(), num_terminating=pods), fleet.now).records_to_delete for pods in (1, 0)
    ] == [
        set(),
        {slow},
    ]


def test_a_stable_revision_whose_record_was_deleted_says_so_when_it_needs_a_pod(fleet):
    fleet.behaviours["good"] = Behaviour(requested_model="assistant")  # which holds the next revision back
    del fleet.records[fleet.start_steady()]
    fleet.apply("better", replicas=2)
    assert decide(fleet.snapshot(), fleet.now).status.condition("Stalled").reason == "RecordMissing"


def test_a_rollback_does_not_hide_that_the_stable_revisions_pods_cannot_be_replaced(fleet):
    stable = fleet.start_steady(slo=SLO)
    fleet.apply("slow", slo=SLO)
    fleet.run_until(lambda: fleet.event_messages("RolledBack") and fleet.models() == ["good"])
    del fleet.records[stable]
    assert decide(fleet.snapshot(), fleet.now).status.condition("Stalled").reason == "RolledBack"
    decision = decide(replace(fleet.snapshot(), replicas=()), fleet.now)
    assert decision.status.condition("Stalled").reason == "RecordMissing"
    assert "RecordMissing" in [event.reason for event in decision.events]


@pytest.mark.parametrize("has_service", [True, False])
def test_a_refused_service_cuts_users_off_only_if_theirs_does_not_exist(fleet, has_service):
    fleet.start_steady()
    snapshot = replace(fleet.snapshot(), api_errors={"services": "exceeded quota"}, has_service=has_service)
    assert decide(snapshot, fleet.now).status.condition("Available").status == str(has_service)


def test_a_third_revision_supersedes_the_second_and_traffic_follows_ready_capacity(fleet):
    spec = {"replicas": 4, "rollout": QUICK}
    fleet.start_steady(**spec)
    second = fleet.apply("second", **spec)
    fleet.run_until(lambda: fleet.serving().count("second") == 3)
    fleet.apply("third", **spec)
    fleet.run_until(lambda: fleet.models() == ["third"] * 4)
    assert [ending.outcome for ending in fleet.status.history if ending.revision == second] == ["Superseded"]
    assert (fleet.min_serving, fleet.max_pods) == (4, 5)


def test_new_pods_that_never_turn_ready_stall_at_the_deadline_and_give_capacity_back(fleet):
    fleet.startups["stuck"] = PodStartup(seconds=1e9)
    spec = {"replicas": 2, "rollout": {"maxSurge": 0, "maxUnavailable": 1, "progressDeadline": "1m"}}
    fleet.start_steady(**spec)
    fleet.apply("stuck", **spec)
    assert fleet.run_until(lambda: not fleet.is_true("Reconciling")) == pytest.approx(60, abs=1)
    fleet.run(20)
    assert (fleet.reason("Stalled"), fleet.serving()) == ("ProgressDeadlineExceeded", ["good", "good"])


def test_a_model_that_takes_six_minutes_to_load_is_left_alone(fleet):
    fleet.startups["large"] = PodStartup(seconds=360)
    fleet.start_steady(slo=SLO)
    fleet.apply("large", slo=SLO, rollout=QUICK)
    fleet.run_until(lambda: fleet.is_true("Ready"))
    assert [event.reason for event in fleet.events] == ["RolloutStarted", "Promoted"]
    assert "large-1" in fleet.pods


def test_the_only_pod_crash_looping_turns_ready_false_with_its_reason(fleet):
    fleet.start_steady()
    fleet.startups["good"] = PodStartup(exited=ContainerExit(1, "Error", "RuntimeError: ECC error"))
    fleet.run(2)
    assert (true_conditions(fleet), fleet.reason()) == ({"Stalled"}, "CrashLoop")
    assert "ECC error" in fleet.status.condition("Ready").message


def test_with_one_gpu_a_rollout_says_at_once_that_it_cannot_move_and_moves_when_allowed(fleet):
    fleet.gpus = 1
    fleet.start_steady()
    fleet.apply("better", rollout=QUICK)
    fleet.run(2)
    assert "maxUnavailable" in fleet.status.condition("Reconciling").message
    assert fleet.serving() == ["good"]
    fleet.apply("better", rollout=QUICK | {"maxUnavailable": 1})
    fleet.run_until(lambda: fleet.is_true("Ready") and fleet.models() == ["better"])


def test_with_one_gpu_a_rollback_frees_it_for_the_stable_revision(fleet):
    fleet.gpus = 1
    fleet.start_steady(slo=SLO)
    fleet.apply("slow", slo=SLO, rollout={"maxUnavailable": 1})
    fleet.run_until(lambda: fleet.event_messages("RolledBack") and fleet.models() == fleet.serving() == ["good"])


def test_overload_holds_the_rollout_and_removes_no_pod(fleet):
    fleet.start_steady(slo=SLO)
    fleet.apply("better", slo=SLO, rollout=QUICK | {"progressDeadline": "30s"})
    fleet.behaviours["good"] = fleet.behaviours["better"] = Behaviour(num_seqs=8, waiting=3)
    fleet.run(30)
    fleet.num_status_writes = 0
    fleet.run(90)
    assert (fleet.reason("Reconciling"), fleet.serving()) == ("Overloaded", ["better", "good"])
    assert len(fleet.event_messages("SLOBreached")) == 1
    assert fleet.num_status_writes < 30
    fleet.behaviours.clear()
    fleet.run_until(lambda: fleet.event_messages("Promoted"))


def test_a_canary_that_merely_drew_more_of_the_load_is_not_rejected(fleet):
    fleet.behaviours["better"] = Behaviour(num_seqs=8)
    fleet.start_steady(slo=SLO)
    fleet.apply("better", slo=SLO, rollout=QUICK)
    fleet.run(60)
    assert fleet.reason() == "Overloaded"


def test_overload_that_the_rollouts_own_loss_of_capacity_caused_is_rolled_back(fleet):
    fleet.behaviours["better"] = Behaviour(num_seqs=8)
    fleet.start_steady(replicas=3, slo=SLO)
    fleet.apply("better", replicas=1, slo=SLO, rollout=QUICK | {"steps": [100]})
    fleet.run_until(lambda: fleet.event_messages("RolledBack"))
    assert "left 1 pods serving, of 3 before" in fleet.event_messages("RolledBack")[0]
    fleet.run_until(lambda: fleet.models() == ["good"] * 3)


def test_a_scale_down_that_comes_with_a_revision_reaches_stable_only_on_promotion(fleet):
    fleet.start_steady(replicas=3)
    fleet.apply("better", replicas=1, rollout=QUICK)
    fleet.run_until(lambda: fleet.models().count("good") < 3 or fleet.event_messages("Promoted"))
    assert fleet.event_messages("Promoted")
    fleet.run_until(lambda: fleet.models() == ["better"])


def test_one_faulty_pod_does_not_condemn_its_revision(fleet):
    spec = {"replicas": 3, "slo": SLO, "rollout": QUICK | {"steps": [100], "maxSurge": 3}}
    fleet.start_steady(**spec)
    fleet.apply("better", **spec)
    fleet.tick()
    fleet.pods["better-3"].behaviour = SLOW
    fleet.run_until(lambda: fleet.is_true("Ready"))
    assert not fleet.event_messages("SLOBreached")


def test_k_is_lowered_first_when_speculation_explains_a_marginal_breach(fleet):
    slo = {"timePerToken": {"limit": "22ms"}}
    fleet.behaviours["eager"] = Behaviour(step_seconds=0.025, acceptance=0.4, draft_cost=0.3)
    fleet.start_steady(slo=slo)
    eager = fleet.apply("eager", slo=slo, rollout=QUICK)
    fleet.run_until(lambda: fleet.event_messages("KChanged"))
    assert "K 5 -> 1" in fleet.event_messages("KChanged")[0]
    fleet.behaviours["eager"].step_seconds = 0.02
    fleet.run_until(lambda: fleet.is_true("Ready"))
    assert (fleet.status.stable_revision, fleet.status.k) == (eager, 1)


def test_pause_keeps_the_canary_out_of_traffic_until_a_retry(fleet):
    slo = SLO | {"onBreach": "Pause"}
    fleet.start_steady(slo=slo)
    fleet.apply("slow", slo=slo, rollout=QUICK)
    fleet.run(90)
    assert (true_conditions(fleet), fleet.reason()) == ({"Stalled", "Available"}, "PausedOnBreach")
    assert (fleet.models(), fleet.serving()) == (["good", "slow"], ["good"])
    assert not fleet.is_true("SLOMet")
    fleet.behaviours["slow"] = Behaviour()
    fleet.commands["retry"] = "fixed"
    fleet.run_until(lambda: fleet.is_true("Ready"))
    assert "slow-1" in fleet.pods


def test_observe_reports_a_breach_once_and_goes_on(fleet):
    slo = SLO | {"onBreach": "Observe"}
    fleet.start_steady(slo=slo)
    slow = fleet.apply("slow", slo=slo, rollout=QUICK)
    fleet.run(90)
    assert (fleet.status.stable_revision, len(fleet.event_messages("SLOBreached")), fleet.is_true("SLOMet")) == (
        slow,
        1,
        False,
    )


@pytest.mark.parametrize("model", ["better", "slow"])
@pytest.mark.parametrize("at", [2, 7, 15, 26, 36])
def test_a_change_of_leader_at_any_point_leaves_the_outcome_alone(fleet, model, at):
    fleet.start_steady(slo=SLO)
    fleet.apply(model, slo=SLO, rollout=QUICK)
    fleet.run(at)
    fleet.change_leader()
    fleet.run_until(lambda: len(fleet.pods) == 1 and not fleet.status.canary_revision)
    assert (fleet.serving(), fleet.min_serving) == (["good" if model == "slow" else model], 1)
    assert len(fleet.event_messages("Promoted")) == (model == "better")


def test_scaling_to_zero_and_back_starts_no_rollout(fleet):
    fleet.start_steady(replicas=2)
    fleet.apply(replicas=0)
    fleet.run_until(lambda: not fleet.pods)
    assert true_conditions(fleet) == {"Ready"}
    fleet.apply(replicas=1)
    fleet.run_until(lambda: true_conditions(fleet) == {"Ready", "Available"})
    assert fleet.events == []


def test_another_controllers_condition_is_kept_and_changes_nothing(fleet):
    fleet.start_steady()
    fleet.status.conditions.append(Condition(type="Audited", status="False"))
    fleet.run(2)
    assert (fleet.status.condition("Audited").status, true_conditions(fleet)) == ("False", {"Ready", "Available"})


def test_history_and_records_stay_bounded_and_a_rejection_outlasts_them(fleet):
    fleet.start_steady(slo=SLO)
    slow = fleet.apply("slow", slo=SLO)
    fleet.run(20)
    fleet.traffic = False
    for number in range(30):
        fleet.apply(f"model{number}", rollout={"steps": [100], "stepDuration": "0s", "keepWarm": "0s"})
        fleet.run_until(lambda: fleet.is_true("Ready"))
    assert len(fleet.status.history) == 20
    assert len(fleet.records) <= 20
    assert fleet.status.rejection(slow)


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_edits_keeps_a_pod_serving_and_ends_on_the_last_good_spec(fleet, seed):
    choose = random.Random(seed).choice
    fleet.tick_seconds = 1
    fleet.startups["broken"] = PodStartup(exited=ContainerExit(78, "Error", "No."))
    fleet.start_steady(slo=SLO)
    for _ in range(8):
        rollout = QUICK | {"maxSurge": choose([1, 2]), "steps": choose([[100], [10, 50], [25, 100]])}
        slo = SLO | {"onBreach": choose(["Rollback", "Pause"])}
        fleet.apply(choose(["good", "better", "slow", "broken"]), replicas=choose([1, 2, 3]), slo=slo, rollout=rollout)
        choose([fleet.change_leader, fleet.tick])()
        fleet.send_command(choose(["retry", "retry", "pause", "resume", "abort", "rollback"]))
        fleet.run(choose([1, 6, 15, 40]))
    fleet.apply("best", replicas=2, slo=SLO, rollout=QUICK)
    fleet.run_until(lambda: fleet.is_true("Ready") and fleet.models() == fleet.serving() == ["best"] * 2)
    assert fleet.min_serving >= 1
    assert fleet.max_pods <= 5


def test_time_to_decide_and_time_to_recover_are_reported_apart(fleet):
    fleet.startups["good"] = PodStartup(seconds=20)
    spec = {"slo": SLO, "rollout": {"maxSurge": 0, "maxUnavailable": 1}}
    fleet.start_steady(**spec)
    slow = fleet.apply("slow", **spec)
    fleet.run_until(lambda: "slow" in fleet.serving())
    decided = fleet.run_until(lambda: fleet.event_messages("RolledBack"))
    assert fleet.status.rejection(slow).seconds_to_recover is None
    recovered = fleet.run_until(lambda: fleet.serving() == ["good"])
    fleet.run(5)
    ending = fleet.status.rejection(slow)
    assert (ending.seconds_to_decide, ending.seconds_to_recover) == pytest.approx((decided, recovered), abs=1)
    assert recovered > 20


def test_metrics_that_cannot_be_read_stop_the_deadlines_clock(fleet):
    spec = {"replicas": 2, "rollout": {"steps": [100], "maxSurge": 2, "progressDeadline": "1m"}}
    fleet.tick_seconds = 1
    fleet.start_steady(**spec)
    fleet.apply("better", **spec)
    fleet.tick()
    fleet.pods["better-2"].readable = False
    fleet.pods["better-3"].scheduled_at = fleet.now + 1e9
    fleet.run_until(lambda: fleet.reason() == "MetricsUnavailable")
    waited = fleet.now - fleet.status.rollout.since
    fleet.run(90)
    assert fleet.reason("Stalled") == "MetricsUnavailable"
    fleet.pods["better-2"].readable = True
    fleet.tick()
    assert fleet.now - fleet.status.rollout.since == pytest.approx(waited)


def test_an_autoscaler_may_resize_a_rollout_without_restarting_it(fleet):
    fleet.tick_seconds = 1
    fleet.start_steady(replicas=2)
    for replicas in (2, 5, 3):
        fleet.apply("better", replicas=replicas, rollout=QUICK)
        fleet.run(12)
    fleet.run_until(lambda: fleet.models() == ["better"] * 3)
    assert [event.reason for event in fleet.events] == ["RolloutStarted", "Promoted"]
