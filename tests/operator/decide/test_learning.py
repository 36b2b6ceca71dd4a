"""When the operator has a drafter learned, and how the winner reaches every replica."""

import pytest

from learning_pods import LearningFleet
from pod_model import Behaviour
from specfleet_api.refusals import digest_of, fingerprint
from specfleet_operator.decide.speculation import learning

LEARNING = {"learning": {}}
QUICK = {"steps": [50, 100], "stepDuration": "10s"}


def start(acceptance=0.05, speculation=LEARNING, replicas=3, **fleet_settings):
    fleet = LearningFleet(tick_seconds=4, **fleet_settings)
    fleet.behaviours.default_factory = lambda: Behaviour(acceptance=acceptance, probes_per_second=10, keys=("key",))
    fleet.apply(replicas=replicas, speculation=speculation, rollout=QUICK)
    fleet.run_until(lambda: fleet.is_true("Ready"))
    return fleet


def all_have_the_drafter(fleet):
    return fleet.status.learning.drafter and set(fleet.held()) == {fleet.status.learning.drafter}


def with_drafter(**settings):
    fleet = start(**settings)
    fleet.run_until(lambda: all_have_the_drafter(fleet))
    return fleet


def run_until_phase(fleet, phase, limit=1200):
    return fleet.run_until(lambda: fleet.status.learning.phase == phase, limit)


def test_one_replica_learns_until_it_no_longer_pays_and_again_when_the_traffic_turns():
    fleet = start(speculation={})
    fleet.run_until(lambda: fleet.status.k == 0)
    assert "speculation.learning may win the speed back" in fleet.event_messages("KChanged")[-1]
    pods = set(fleet.pods)
    assert fleet.apply(replicas=3, speculation=LEARNING, rollout=QUICK) == fleet.status.stable_revision

    run_until_phase(fleet, "Learning", limit=30)
    run_until_phase(fleet, "Idle")
    assert "raises acceptance from 5.0% to 37.5% on 2000 tokens" in fleet.event_messages("DrafterImproved")[0]
    assert "added less than a point" in fleet.event_messages("LearningStopped")[0]
    assert all_have_the_drafter(fleet)
    assert (fleet.status.k, fleet.status.learning.replicas) == (5, 3)
    assert fleet.status.learning.acceptance_rate == pytest.approx(0.7, abs=0.04)

    fleet.num_status_writes = 0
    fleet.run(600)
    assert len(fleet.event_messages("LearningStarted")) == 1
    assert fleet.num_status_writes <= 3
    assert len(set(fleet.configs.values())) == 1  # No pod may read another's drafter any more.

    fleet.task = "second"
    run_until_phase(fleet, "Learning", limit=20)
    assert "acceptance has fallen from" in fleet.event_messages("LearningStarted")[1]
    fleet.run_until(lambda: fleet.status.acceptance_rate > 0.6 and fleet.status.k == 5)
    assert (set(fleet.pods), fleet.max_learners) == (pods, 1)

    fleet.apply(replicas=3, rollout=QUICK)
    fleet.run(8)
    assert (set(fleet.pods), set(fleet.held()), fleet.status.learning) == (pods, {""}, None)


@pytest.mark.parametrize(
    "settings", [{"acceptance": 0.9}, {"traffic": False}, {"speculation": LEARNING | {"allowedK": [0]}}]
)
def test_nothing_is_learned_where_there_is_nothing_to_win(settings):
    fleet = start(replicas=1, **settings)
    fleet.run(200)
    assert (fleet.status.learning.phase, fleet.max_learners) == ("Idle", 0)


def test_wins_by_chance_do_not_keep_it_learning_but_a_turn_of_the_traffic_does():
    fleet = with_drafter(replicas=1, luck=0.02)
    fleet.run(500)
    fleet.task = "second"
    fleet.best_acceptance = 0.5
    assert learning.PATIENCE_SECONDS < run_until_phase(fleet, "Idle") < 1.5 * learning.PATIENCE_SECONDS
    assert len(fleet.event_messages("DrafterImproved")) > 30


def test_learning_that_gained_nothing_is_tried_again_hours_later():
    fleet = start(replicas=1, best_acceptance=0.05)
    run_until_phase(fleet, "Learning")
    assert run_until_phase(fleet, "Idle") == pytest.approx(learning.PATIENCE_SECONDS, abs=10)
    fleet.run(100)
    assert fleet.status.learning.phase == "Idle"
    fleet.now += learning.RETRY_SECONDS
    run_until_phase(fleet, "Learning", limit=60)


@pytest.mark.parametrize("lose", ["delete", "restart"])
@pytest.mark.parametrize("index", range(2))
def test_the_drafter_survives_the_loss_of_any_one_pod(lose, index):
    fleet = with_drafter(replicas=2)
    first = fleet.status.learning.drafter
    name = list(fleet.pods)[index]
    fleet.restart(name) if lose == "restart" else fleet.pods.pop(name)

    fleet.run_until(lambda: fleet.held() == [first, first], limit=24)
    fleet.run_until(lambda: all_have_the_drafter(fleet) and fleet.status.learning.drafter != first)
    assert not fleet.event_messages("DrafterLost") and not fleet.event_messages("DrafterReverted")
    assert fleet.max_learners == 1


def test_a_winner_that_is_lost_before_it_was_copied_gives_way_to_the_one_before():
    fleet = with_drafter()
    first = fleet.status.learning.drafter
    fleet.is_partitioned = True
    fleet.run_until(lambda: fleet.status.learning.drafter != first)
    assert fleet.status.learning.replicas == 1

    del fleet.pods[fleet.status.learning.learner]
    fleet.is_partitioned = False
    fleet.run_until(lambda: fleet.held() == [first] * 3, limit=24)


@pytest.mark.parametrize("volume", [{}, None])
def test_the_drafter_survives_the_loss_of_all_pods_only_on_a_volume(volume):
    fleet = with_drafter(volume=volume)
    first = fleet.status.learning.drafter
    fleet.pods.clear()
    fleet.run_until(lambda: fleet.status.ready_replicas == 3)
    run_until_phase(fleet, "Learning")
    assert fleet.status.learning.drafter == (None if volume is None else first)
    assert len(fleet.event_messages("DrafterLost")) == (volume is None)


def test_a_new_leader_goes_on_with_the_same_learner_and_drafter():
    fleet = with_drafter()
    fleet.tick()
    before = fleet.status.learning
    fleet.events.clear()
    fleet.change_leader()
    fleet.apply_decision(fleet.decide())
    fleet.tick()
    assert (fleet.status.learning, fleet.events) == (before, [])


@pytest.mark.parametrize("goes_back_to", [0, 1])
def test_all_replicas_follow_when_the_learner_withdraws_a_drafter(goes_back_to):
    fleet = start()
    fleet.run_until(lambda: len(fleet.drafters) == 2 and fleet.held() == [list(fleet.drafters)[1]] * 3)
    stats = fleet.learning_stats(fleet.status.learning.learner)
    stats.drafter = ["", *fleet.drafters][goes_back_to]
    stats.num_reverts += 1
    fleet.run(12)
    assert fleet.held() == [stats.drafter] * 3
    assert len(fleet.event_messages("DrafterReverted")) == 1


def test_a_revision_of_the_same_model_inherits_the_drafter():
    fleet = with_drafter()
    revision = fleet.apply(replicas=3, speculation=LEARNING, rollout=QUICK, maxQueue=500)
    fleet.run_until(lambda: fleet.status.stable_revision == revision)
    fleet.run_until(lambda: all_have_the_drafter(fleet) and revision == learner_revision(fleet), limit=30)
    assert not fleet.event_messages("DrafterLost")


def learner_revision(fleet):
    learner = fleet.pods.get(fleet.status.learning.learner)
    return learner and learner.replica.revision


def test_another_model_learns_its_own_drafter_and_a_rollback_brings_back_the_first():
    fleet = with_drafter()
    first = fleet.status.stable_revision
    revision = fleet.apply("other", replicas=3, speculation=LEARNING, rollout=QUICK)
    fleet.run_until(lambda: fleet.status.stable_revision == revision)
    held_by_model = {pod.model: fleet.learning_stats(name).drafter for name, pod in fleet.pods.items()}
    assert held_by_model["good"] and not held_by_model["other"]

    fleet.run_until(lambda: fleet.status.learning.drafter)
    assert learner_revision(fleet) == revision
    fleet.send_command("rollback")
    fleet.run_until(lambda: fleet.status.stable_revision == first and fleet.status.learning.drafter, limit=30)
    assert fleet.status.learning.drafter == held_by_model["good"]


def test_leaving_a_tenant_out_discards_what_was_learned_and_a_mistyped_key_is_named():
    fleet = with_drafter(volume={})
    keys = [fingerprint(digest_of("key")), "0123abcd"]
    fleet.apply(replicas=3, speculation={"learning": {"excludedKeys": keys}}, rollout=QUICK)
    fleet.tick()
    assert set(fleet.held()) == {""}
    assert all(set(config.excluded_keys) == set(keys) for config in fleet.configs.values())
    run_until_phase(fleet, "Learning")
    assert fleet.status.learning.message.endswith("No API key in force has the excluded fingerprint 0123abcd.")


@pytest.mark.parametrize(
    ("settings", "cause"), [({"has_old_runtime": True}, "earlier release"), ({"refusal": "Two ranks."}, "Two ranks.")]
)
def test_a_revision_that_cannot_learn_says_why_once(settings, cause):
    fleet = start(**settings)
    fleet.run(40)
    (message,) = fleet.event_messages("LearningUnsupported")
    assert cause in message
    assert (fleet.status.learning.phase, fleet.max_learners, fleet.is_true("Ready")) == ("Unsupported", 0, True)
