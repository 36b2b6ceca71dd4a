"""The step of 0, in a simulated cluster."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from pydantic import ValidationError

from fleet_clients import ServedFleet
from fleet_simulator import PodStartup
from gated_fleet import GatedFleet
from pod_model import Behaviour
from specfleet_api.mirror import MirrorStats, PairOutcome
from specfleet_operator.mirror_series import MirrorSeries
from specfleet_operator.observe.scraper import GATEWAY_STATS

GATEWAY = {"redaction": "Secrets"}
SLO = {"timePerToken": {"limit": "50ms"}}
EXPLICIT = {"steps": [0, 50, 100]}
SAME, DIFFERENT = PairOutcome.SAME, PairOutcome.DIFFERENT


def spec(**fields):
    return {"gateway": GATEWAY, "slo": SLO} | fields | {"rollout": {"stepDuration": "20s"} | fields.get("rollout", {})}


def start_canary(fleet, model="new", **fields):
    """Returns once the canary gets copies."""
    fleet.start_steady(**spec(**fields))
    revision = fleet.apply(model, **spec(**fields))
    fleet.run_until(lambda: fleet.reason() == "Analysing")
    return revision


def take_down(fleet, model):
    fleet.startups[model] = PodStartup(seconds=10**6)


def rollback_message(fleet, limit=120):
    fleet.run_until(lambda: fleet.event_messages("RolledBack"), limit)
    fleet.run(10)
    assert fleet.served_models == {"good"} and set(fleet.models()) == {"good"}
    return fleet.event_messages("RolledBack")[0]


@pytest.fixture
def fleet():
    fleet = GatedFleet(tick_seconds=1)
    fleet.behaviours |= dict.fromkeys(["good", "new"], Behaviour(probes_per_second=1))
    return fleet


@pytest.mark.parametrize("replicas", [1, 4])
def test_behind_a_gateway_a_canary_first_shadows_one_stable_pod_and_its_promotion_compares_the_answers(fleet, replicas):
    fleet.pair_outcomes["new"] = [SAME, SAME, SAME, DIFFERENT]
    revision = start_canary(fleet, replicas=replicas)
    assert "in steps of 0%, 10%, 50%, 100%" in fleet.event_messages("RolloutStarted")[0]
    assert "step 1 of 4, with mirrored requests only" in fleet.status.condition("Ready").message
    assert fleet.models() == ["good"] * replicas + ["new"] and fleet.pods[fleet.mirror.source_pod].model == "good"

    fleet.run(2)
    fleet.num_status_writes = 0
    fleet.run(15)
    assert fleet.served_models == {"good"} and revision not in fleet.status.gateway.weights
    assert fleet.num_status_writes <= 1  # The counts of pairs are not written as they grow.

    fleet.run_until(lambda: fleet.status.gateway.weights.get(revision) == 10)
    assert fleet.mirror is None
    fleet.change_leader()
    fleet.run_until(lambda: fleet.event_messages("Promoted"))
    assert "5 of 20 mirrored answers (25.0%) differed" in fleet.event_messages("Promoted")[0]


def test_steps_that_a_release_stored_stay_as_they_are(fleet):
    revision = start_canary(fleet, rollout={"steps": [10, 50, 100]})
    assert fleet.status.gateway.weights[revision] == 10 and fleet.mirror is None


def test_pairs_find_a_small_excess_sooner_than_the_canary_alone_shows_it(fleet):
    fleet.behaviours["new"] = Behaviour(step_seconds=0.055)
    start_canary(fleet)
    message = rollback_message(fleet)
    assert "timePerToken P99" in message and "x the stable revision's on the same requests" in message
    assert "0 of " in message and fleet.status.history[0].seconds_to_decide <= 9


def test_a_slower_revision_that_meets_its_slo_is_promoted(fleet):
    fleet.behaviours["new"] = Behaviour(step_seconds=0.045)
    start_canary(fleet)
    fleet.run_until(lambda: fleet.event_messages("Promoted"))


def test_a_forecast_of_a_breach_that_never_comes_only_prolongs_the_step(fleet):
    fleet.tick_seconds = 2
    fleet.behaviours["good"] = Behaviour(step_seconds=0.049, probes_per_second=1)  # This becomes its P99.
    fleet.start_steady(**spec())
    fleet.behaviours |= {"good": Behaviour(0.02, probes_per_second=1), "new": Behaviour(0.04, probes_per_second=1)}
    fleet.apply("new", **spec(rollout={"stepDuration": "30s"}))
    assert fleet.run_until(lambda: "new" in fleet.serving()) > 300


@pytest.mark.parametrize(("steps", "is_rolled_back"), [([0, 100], False), ([100], True)])
def test_a_revision_that_passed_in_pairs_outlives_a_slow_spell_but_not_a_lasting_breach(fleet, steps, is_rolled_back):
    start_canary(fleet, rollout={"steps": steps})
    fleet.run_until(lambda: fleet.event_messages("Promoted"))
    for seconds, step_seconds in ((8, 0.055), (70, 0.02)):
        fleet.behaviours["new"] = Behaviour(step_seconds, probes_per_second=1)
        fleet.run(seconds)
    assert bool(fleet.event_messages("RolledBack")) == is_rolled_back

    fleet.behaviours["new"] = Behaviour(step_seconds=0.055)
    fleet.run_until(lambda: fleet.event_messages("RolledBack"), limit=20)


@pytest.mark.parametrize(
    ("outcomes", "reason", "words"),
    [
        ([PairOutcome.FAILED, SAME], "ErrorRate", "it failed"),
        ([PairOutcome.HUNG], "ErrorRate", "of those hung"),
        ([PairOutcome.SHED], "RequestsRefused", "429"),
        ([PairOutcome.REFUSED, *[SAME] * 15], "RequestsRefused", "it refused 3 of 33"),
        ([PairOutcome.NOT_FOUND], "RequestsRefused", "it refused 3 of 3"),
    ],
)
def test_a_canary_that_fails_what_stable_answers_meets_no_client(fleet, outcomes, reason, words):
    fleet.pair_outcomes["new"] = outcomes
    start_canary(fleet)
    assert words in rollback_message(fleet) and fleet.status.history[0].reason == reason


@pytest.mark.parametrize(
    "outcomes",
    [
        [PairOutcome.UNCOMPARED, SAME],
        [PairOutcome.STABLE_SHED, PairOutcome.SHED, SAME],
        [PairOutcome.STABLE_FAILED, PairOutcome.FAILED, SAME],
    ],
)
def test_trouble_that_both_revisions_have_is_not_the_canarys(fleet, outcomes):
    fleet.pair_outcomes["new"] = outcomes
    start_canary(fleet, rollout={"steps": [0], "stepDuration": "90s"})
    fleet.run_until(lambda: fleet.event_messages("Promoted"), limit=100)


def test_a_canary_that_leaves_its_copies_unanswered_does_not_advance(fleet):
    fleet.pair_outcomes["new"] = []
    start_canary(fleet)
    fleet.run(40)
    assert fleet.served_models == {"good"} and "suspected" in fleet.status.condition("Ready").message


def test_a_canary_that_nobody_can_reach_is_held_and_not_blamed_for_its_copies(fleet):
    start_canary(fleet)
    fleet.mirrored_pod().readable = False
    fleet.pair_outcomes["new"] = [PairOutcome.FAILED]
    fleet.run(30)
    assert fleet.reason() == "MetricsUnavailable" and fleet.served_models == {"good"}


def test_one_hung_copy_under_thin_traffic_keeps_the_canary_at_its_step_for_a_minute(fleet):
    fleet.traffic = False
    start_canary(fleet)
    fleet.count_pair(PairOutcome.HUNG)
    assert 60 <= fleet.run_until(lambda: "new" in fleet.serving()) < 70


def test_a_bad_client_that_stays_with_the_mirrored_pod_rejects_nothing():
    fleet = ServedFleet(tick_seconds=1)
    fleet.add_client(per_second=8)
    start_canary(fleet, replicas=8, rollout={"steps": [0], "stepDuration": "4m"})
    bad_client = fleet.add_client(per_second=2, connection_age=10**10, refused_as="malformed")
    bad_client.pod = fleet.mirror.source_pod
    fleet.run_until(lambda: fleet.event_messages("Promoted") or fleet.event_messages("RolledBack"))
    assert fleet.event_messages("Promoted")


@pytest.mark.parametrize("ending", ["none", "abort", "supersede", "pause on breach", "new leader"])
def test_the_canary_does_not_stand_in_while_stable_is_down(fleet, ending):
    slo = SLO | {"onBreach": "Pause"}
    start_canary(fleet, slo=slo)
    if ending == "pause on breach":
        fleet.pair_outcomes["new"] = [PairOutcome.REFUSED]
        fleet.run_until(lambda: fleet.reason() == "PausedOnBreach")

    take_down(fleet, "good")
    fleet.tick()
    if ending == "abort":
        fleet.send_command("abort")
    elif ending == "supersede":
        take_down(fleet, "newer")
        fleet.apply("newer", slo=slo)
    elif ending == "new leader":
        fleet.change_leader()
    fleet.run(60)
    assert fleet.serving() == [] and fleet.served_models == {"good"}


def test_the_step_starts_again_when_stable_is_back(fleet):
    start_canary(fleet)
    take_down(fleet, "good")
    fleet.run(60)
    assert "waiting for a gateway and a stable pod" in fleet.status.condition("Ready").message
    del fleet.startups["good"]
    assert fleet.run_until(lambda: "new" in fleet.serving()) >= 20


def test_a_fix_for_a_stable_revision_that_was_down_already_is_not_kept_waiting(fleet):
    fleet.start_steady(**spec())
    take_down(fleet, "good")
    fleet.tick()
    fleet.apply("new", **spec())
    fleet.run_until(lambda: fleet.serving() == ["new"], limit=15)
    assert "no pod that serves" in fleet.event_messages("MirrorSkipped")[0]


def test_without_a_spare_gpu_one_of_two_stable_pods_makes_way(fleet):
    fleet.gpus = 2
    start_canary(fleet, replicas=2, rollout={"maxUnavailable": 2})
    assert fleet.mirrored_pod().model == "new" and fleet.serving() == ["good"]
    fleet.run_until(lambda: fleet.event_messages("Promoted"))
    assert not fleet.event_messages("MirrorSkipped")


@pytest.mark.parametrize("max_surge", [0, 1])
@pytest.mark.parametrize("steps", [{}, EXPLICIT])
def test_with_one_gpu_the_default_step_is_skipped_and_a_named_one_stalls(fleet, max_surge, steps):
    fleet.gpus = 1
    fields = spec(rollout={"maxSurge": max_surge, "maxUnavailable": 1} | steps)
    fleet.start_steady(**fields)
    fleet.apply("new", **fields)
    fleet.run(90)
    if steps:
        assert fleet.reason("Stalled") == "MirrorUnavailable" and fleet.min_serving == 1
        assert fleet.served_models == {"good"}
    else:
        assert "no room" in fleet.event_messages("MirrorSkipped")[0] and fleet.event_messages("Promoted")


def test_a_gateway_of_an_earlier_release_skips_the_default_step_with_a_warning(fleet):
    fleet.gateway_can_mirror = False
    start_canary(fleet)
    fleet.run_until(lambda: "new" in fleet.serving(), limit=40)
    assert "gateway.image" in fleet.event_messages("MirrorSkipped")[0]


def test_a_gateway_of_an_earlier_release_stalls_a_named_step_until_it_is_replaced(fleet):
    fleet.gateway_can_mirror = False
    start_canary(fleet, rollout=EXPLICIT)
    fleet.run(120)
    assert fleet.reason("Stalled") == "MirrorUnavailable" and fleet.served_models == {"good"}
    fleet.gateway_can_mirror = True
    assert fleet.run_until(lambda: "new" in fleet.serving()) >= 20


def test_a_gateway_that_comes_with_the_revision_is_waited_for(fleet):
    fleet.start_steady()
    fleet.gateway_start_error = "no image"
    fleet.apply("new", **spec())
    fleet.run(60)
    fleet.gateway_start_error = None
    fleet.run(15)
    assert fleet.mirrored_pod().model == "new" and fleet.served_models == {"good"}


@pytest.mark.parametrize("had_gateway", [False, True])
def test_adding_or_removing_the_gateway_leaves_a_canary_at_its_weight(fleet, had_gateway):
    before, after = (GATEWAY, None) if had_gateway else (None, GATEWAY)
    start_canary(fleet, replicas=10, gateway=before, rollout={"maxSurge": 10})
    fleet.run_until(lambda: fleet.serving().count("new") == 5)
    fleet.apply("new", **spec(replicas=10, gateway=after, rollout={"maxSurge": 10}))
    fleet.run(10)
    assert fleet.status.rollout.traffic_percent == 50


def test_removing_the_gateway_ends_the_default_step_unless_the_rollout_is_paused(fleet):
    start_canary(fleet)
    fleet.send_command("pause")
    fleet.apply("new", **spec(gateway=None))
    fleet.run(40)
    assert fleet.served_models == {"good"}
    fleet.send_command("resume")
    fleet.run_until(lambda: "new" in fleet.serving(), limit=5)
    assert "gateway was removed" in fleet.event_messages("MirrorSkipped")[0]


def test_a_pause_keeps_mirroring_and_a_promotion_reports_it(fleet):
    start_canary(fleet)
    fleet.send_command("pause")
    fleet.run(40)
    assert fleet.mirrored_pod() and fleet.served_models == {"good"}
    fleet.send_command("promote")
    assert "0 of 42 mirrored answers" in fleet.event_messages("Promoted")[0]


def test_without_traffic_the_step_passes_on_health(fleet):
    fleet.traffic = False
    start_canary(fleet)
    fleet.run_until(lambda: fleet.event_messages("Promoted"))
    assert fleet.status.history[0].reason == "NoEvidence" and not fleet.event_messages("MirrorSkipped")


def test_without_traffic_synthetic_probes_reach_the_canary_outside_the_service(fleet):
    fleet.traffic = False
    fleet.behaviours["new"] = Behaviour(step_seconds=0.15)
    start_canary(fleet, rollout={"probes": {}})
    assert "timePerToken" in rollback_message(fleet)


def test_copies_wait_for_the_golden_check(fleet):
    fleet.start_steady(**spec(golden={}))
    fleet.apply("new", **spec(golden={}))
    fleet.run_until(lambda: fleet.mirror)
    assert fleet.event_messages("GoldenPassed") and fleet.served_models == {"good"}


def test_a_second_opinion_is_taken_on_copies_too(fleet):
    fleet.nodes = ("a", "b")
    fleet.pair_outcomes["new"] = [PairOutcome.FAILED]
    start_canary(fleet, replicas=2)
    rollback_message(fleet)
    assert fleet.event_messages("SecondOpinion")


def test_a_second_opinion_with_no_room_does_not_skip_the_step(fleet):
    fleet.tick_seconds = 2
    fleet.nodes = ("a",)
    fields = spec(rollout={"maxUnavailable": 1, "progressDeadline": "1m"})
    fleet.start_steady(**fields)
    fleet.nodes = ("b",)
    fleet.pair_outcomes["new"] = [PairOutcome.FAILED]
    fleet.apply("new", **fields)
    assert "no other node has room" in rollback_message(fleet, limit=200)
    assert not fleet.event_messages("MirrorSkipped")


def test_one_request_that_came_before_the_gateway_knew_of_the_canary_skips_nothing(fleet):
    fleet.traffic = fleet.gateway_can_mirror = False
    start_canary(fleet)
    fleet.traffic = True
    fleet.run(2)
    fleet.traffic = False
    fleet.gateway_can_mirror = True
    fleet.run(45)
    assert fleet.served_models == {"good"} and not fleet.event_messages("MirrorSkipped")


@pytest.mark.parametrize("is_replaced", [False, True])
def test_copies_that_failed_while_the_canary_was_cut_off_are_not_held_against_it_later(fleet, is_replaced):
    start_canary(fleet)
    canary = fleet.mirrored_pod()
    canary.readable = False
    fleet.pair_outcomes["new"] = [PairOutcome.FAILED]
    fleet.run(15)
    fleet.pair_outcomes["new"] = [SAME]
    canary.readable = True
    if is_replaced:
        del fleet.pods[canary.replica.name]
    fleet.run_until(lambda: "new" in fleet.serving() or fleet.event_messages("RolledBack"), limit=120)
    assert not fleet.event_messages("RolledBack")


def test_the_series_adds_up_gateways_that_come_and_go():
    first = MirrorStats("r", "first", started=3, outcomes={SAME: 2})
    second = MirrorStats("r", "second", started=1, outcomes={DIFFERENT: 1})
    series = MirrorSeries().after_reading([first], now=10)
    series = series.after_reading([replace(first, outcomes={SAME: 3}), second], now=11)
    series = series.after_reading([second], now=12)
    assert [interval.outcomes for interval in series.intervals_since(1)] == [Counter({SAME: 1, DIFFERENT: 1})]
    assert (series.total(SAME), series.total(DIFFERENT), series.num_started) == (3, 1, 4)


@pytest.mark.parametrize("damage", [{"started": -1}, {"outcomes": {"same": 10**400}}, {"run": "x" * 1000}])
def test_a_gateways_malformed_statistics_are_not_read(damage):
    mirror = {"revision": "r", "run": "1", "outcomes": {"same": 1, "of a later release": 1}}
    assert GATEWAY_STATS.validate_json(json.dumps({"mirror": mirror})).mirror.outcomes == {SAME: 1}
    with pytest.raises(ValidationError):
        GATEWAY_STATS.validate_json(json.dumps({"mirror": mirror | damage}))
