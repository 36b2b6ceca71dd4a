"""A person's orders, in a simulated cluster."""

import pytest

from fleet_simulator import Fleet, Start
from pod_model import Behaviour
from specfleet_api.status import Status
from specfleet_operator.snapshot import Exited

SLO = {"timePerToken": {"limit": "50ms"}}
QUICK = {"stepDuration": "10s", "keepWarm": "30s", "watchWindow": "2m"}
SLOW = Behaviour(step_seconds=0.15)


@pytest.fixture
def fleet():
    fleet = Fleet(step=1)
    fleet.behaviours |= {name: Behaviour(probes_per_second=10) for name in ("good", "better", "best")} | {"slow": SLOW}
    fleet.first = fleet.settle(slo=SLO)
    return fleet


def on_trial(fleet, model="better", **spec):
    revision = fleet.apply(model, **{"slo": SLO, "rollout": QUICK} | spec)
    fleet.until(lambda: model in fleet.serving())
    return revision


def promoted(fleet, model):
    revision = on_trial(fleet, model)
    fleet.order("promote")
    return revision


def test_a_pause_suspends_the_rollout_until_a_resume_and_writes_nothing_meanwhile(fleet):
    fleet.traffic = False
    better = on_trial(fleet)
    assert (fleet.order("pause").outcome, fleet.status.receipt("pause").revision) == ("Done", better)
    fleet.run(2)
    fleet.writes = 0
    fleet.run(60)
    assert (fleet.status.rollout.step, fleet.serving(), fleet.writes) == (0, ["better", "good"], 0)
    assert {c.type: c.status for c in fleet.status.conditions} == {
        "Ready": "False",
        "Available": "True",
        "SLOMet": "True",
    }
    assert fleet.reason() == "Paused"
    fleet.order("resume")
    fleet.until(lambda: fleet.holds("Ready"))
    assert (fleet.status.stable_revision, len(fleet.told("OrderDone"))) == (better, 2)


def test_a_paused_canary_is_still_rolled_back_and_its_pause_does_not_reach_the_next(fleet):
    on_trial(fleet)
    fleet.order("pause")
    fleet.behaviours["better"] = SLOW
    fleet.until(lambda: fleet.told("RolledBack"), limit=20)
    best = on_trial(fleet, "best")
    fleet.until(lambda: fleet.status.stable_revision == best)


def test_a_pause_stops_the_deadlines_clock_and_does_not_wind_it_back(fleet):
    fleet.starts["better"] = Start(seconds=1e9)
    fleet.apply("better", rollout={"progressDeadline": "1m"})
    fleet.run(40)
    fleet.order("pause")
    fleet.run(90)
    assert not fleet.holds("Stalled")
    fleet.order("resume")
    assert fleet.until(lambda: fleet.holds("Stalled")) == pytest.approx(20, abs=2)


def test_promote_skips_the_steps_and_keeps_capacity(fleet):
    fleet.settle(replicas=4)
    better = on_trial(fleet, replicas=4, rollout={"stepDuration": "1h"})
    fleet.order("promote")
    assert (fleet.status.stable_revision, fleet.status.history[0].reason) == (better, "Ordered")
    fleet.until(lambda: fleet.serving() == ["better"] * 4)
    assert (fleet.fewest_serving, fleet.most_pods) == (4, 5)


def test_promote_never_makes_stable_what_cannot_run(fleet):
    fleet.starts["better"] = Start(exited=Exited(78, "Error", "No."))
    fleet.apply("better")
    fleet.tick()
    fleet.order("promote")
    fleet.run(15)
    assert (fleet.status.stable_revision, fleet.reason()) == (fleet.first, "Misconfigured")


def test_promote_accepts_the_breach_that_paused_a_rollout(fleet):
    slow = on_trial(fleet, "slow", slo=SLO | {"onBreach": "Pause"})
    fleet.until(lambda: fleet.reason() == "PausedOnBreach")
    fleet.order("promote")
    fleet.run(30)
    assert (fleet.status.stable_revision, fleet.serving(), fleet.holds("SLOMet")) == (slow, ["slow"], False)


@pytest.mark.parametrize("verb", ["abort", "rollback"])
def test_ending_a_trial_rejects_the_canary_and_does_not_act_again_on_its_retry(fleet, verb):
    better = on_trial(fleet)
    fleet.order(verb)
    assert (fleet.status.rejection(better).reason, fleet.serving()) == ("Aborted", ["good"])
    assert fleet.holds("Stalled")
    fleet.order("retry")
    fleet.change_leader()
    fleet.until(lambda: fleet.status.stable_revision == better)


def test_rollback_goes_back_one_promotion_at_a_time_or_to_the_revision_named(fleet):
    better, best = promoted(fleet, "better"), promoted(fleet, "best")
    assert f"{better}, {fleet.first}" in fleet.order("rollback", to="0123456789").message
    fleet.order("rollback")
    assert (fleet.status.stable_revision, fleet.status.rejection(best).reason) == (better, "Ordered")
    assert fleet.order("rollback", to=best).outcome == "Refused"
    fleet.order("rollback", to=fleet.first)
    fleet.until(lambda: fleet.models() == fleet.serving() == ["good"])
    assert (fleet.reason(), fleet.fewest_serving) == ("RolledBack", 1)
    assert "no earlier revision" in fleet.order("rollback").message


def test_an_order_that_an_automatic_rollback_has_overtaken_is_refused(fleet):
    better = promoted(fleet, "better")
    slow = on_trial(fleet, "slow")
    fleet.until(lambda: fleet.told("RolledBack"))
    assert f"moved on to revision {better}" in fleet.order("rollback", revision=slow).message
    assert (fleet.status.stable_revision, fleet.status.last_decision.reason) == (better, "RolledBack")


def test_orders_given_while_the_operator_is_down_are_taken_in_sequence(fleet):
    better = on_trial(fleet)
    for verb, issued in (("resume", 2), ("pause", 1)):
        fleet.orders[verb] = f'{{"revision": "{better}", "issued": "2027-01-01T00:00:0{issued}Z"}}'
    fleet.tick()
    assert [(r.order, r.outcome) for r in fleet.status.orders] == [("resume", "Done"), ("pause", "Done")]


@pytest.mark.parametrize(
    ("verb", "text", "said"),
    [
        ("pause", "true", "not an order"),
        ("pause", '{"revision": "REV", "issued": []}', "not an order"),
        ("pin-k", '{"revision": "REV", "k": 99, "for": "1h"}', "not an order"),
        ("pin-k", '{"revision": "REV", "k": 1}', "both k and for"),
        ("abort", '{"revision": "REV"}', "no canary"),
        ("retry", '{"revision": "REV"}', "neither rejected"),
    ],
)
def test_an_order_that_cannot_be_carried_out_is_refused_once(fleet, verb, text, said):
    fleet.orders[verb] = text.replace("REV", fleet.first)
    fleet.run(3)
    (refusal,) = fleet.told("OrderRefused")
    assert said in refusal
    assert fleet.holds("Ready")


def test_a_pinned_k_ignores_acceptance_and_ends_by_itself(fleet):
    fleet.order("pin-k", k=2, lasts="1m")
    fleet.run(55)
    assert (fleet.status.k, len(fleet.told("KChanged"))) == (2, 1)
    fleet.traffic = False
    fleet.run(10)
    assert (fleet.status.k, fleet.status.pin) == (5, None)


def test_a_pin_covers_a_canary_and_a_pin_of_no_length_lifts_it(fleet):
    fleet.order("pin-k", k=0, lasts="2h")
    on_trial(fleet)
    assert (fleet.status.k, fleet.status.rollout.k) == (0, 0)
    fleet.order("pin-k", k=0, lasts="0s")
    assert (fleet.status.k, fleet.status.rollout.k, fleet.status.pin) == (5, 5, None)


def test_a_restore_recovers_stable_and_rejected_revisions_and_repeats_no_order(fleet):
    better = promoted(fleet, "better")
    slow = on_trial(fleet, "slow")
    fleet.order("abort")
    fleet.order("retry")
    fleet.until(lambda: fleet.status.rejection(slow))
    fleet.run(2)
    fleet.status, fleet.pods, fleet.events = Status(), {}, []
    fleet.run(20)
    assert (fleet.status.stable_revision, fleet.reason(), fleet.models()) == (better, "RolledBack", ["better"])
    assert [event.reason for event in fleet.events] == ["Restored"]
    assert [revision for revision, record in fleet.records.items() if record.memory] == [better]


def test_a_restore_keeps_a_pause(fleet):
    on_trial(fleet)
    fleet.order("pause")
    fleet.status, fleet.pods = Status(), {}
    fleet.run(60)
    assert (fleet.reason(), fleet.serving()) == ("Paused", ["better", "good"])
