"""Revisions that refuse what the stable one serves, and clients that every revision refuses."""

from dataclasses import replace

import pytest

from fleet_clients import ServedFleet
from pod_model import Behaviour
from specfleet_api.refusals import digest_of, fingerprint

GATEWAY = {"gateway": {"redaction": "None"}}
QUICK = {"stepDuration": "10s", "keepWarm": "10s", "watchWindow": "5m", "nameGrace": "30s"}
ONE_GPU = {"maxSurge": 0, "maxUnavailable": 1}
TEAMS = ("red", "blue")
LAYOUTS = {
    "one replica": {"replicas": 1},
    "four replicas": {"replicas": 4},
    "a gateway": {"replicas": 2, "rollout": {"steps": [10, 50, 100]}} | GATEWAY,
    "a gateway that mirrors": {"replicas": 2} | GATEWAY,
    "one GPU": {"replicas": 1, "rollout": ONE_GPU},
}


@pytest.fixture
def fleet():
    return ServedFleet(tick_seconds=1)


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


def outcome(fleet, limit=600):
    fleet.run_until(lambda: fleet.status.rollout is None, limit)
    return fleet.status.history[0]


def promote_and_lose_stable(fleet, model, **spec):
    fleet.apply(model, rollout=QUICK, **spec)
    fleet.run_until(lambda: fleet.event_messages("Promoted") and len(fleet.pods) == 1)
    fleet.change_leader()


def test_a_shorter_context_that_refuses_users_is_rolled_back_within_seconds(fleet, layout):
    fleet.behaviours |= {"good": Behaviour(max_context=4096), "short": Behaviour(max_context=512)}
    fleet.add_client(tokens=100)
    long = fleet.add_client(per_second=2, tokens=758)
    stable = fleet.start_steady(**layout)
    fleet.apply("short", **layout)
    assert outcome(fleet).reason == "RequestsRefused"
    assert not fleet.event_messages("Promoted")
    assert fleet.status.stable_revision == stable
    assert "as context_length that fit the stable revision's context of 4096" in fleet.event_messages("RolledBack")[0]
    assert long.refused.total() < 10


def test_a_shorter_context_that_refuses_only_what_stable_refuses_is_promoted(fleet):
    fleet.behaviours |= {"good": Behaviour(max_context=4096), "short": Behaviour(max_context=512)}
    fleet.add_client(tokens=100)
    fleet.start_steady()
    promote_and_lose_stable(fleet, "short")
    fleet.add_client(per_second=20, tokens=5000)
    assert outcome(fleet).outcome == "Promoted"


@pytest.mark.parametrize("cause", ["unsupported", "queue_full", "malformed"])
def test_any_other_cause_is_compared_with_stable_even_beside_a_bad_client(fleet, layout, cause):
    fleet.behaviours["picky"] = Behaviour(refuses=cause, max_queue=4)
    fleet.add_client(per_second=4)
    fleet.add_client(per_second=4, is_sensitive=True)
    fleet.add_client(per_second=0.2, refused_as=cause)
    fleet.start_steady(**layout)
    fleet.apply("picky", image="newer", **layout)
    ending = outcome(fleet)
    assert (ending.reason, fleet.event_messages("Promoted")) == ("RequestsRefused", [])
    if layout is LAYOUTS["a gateway that mirrors"]:
        assert "mirrored requests" in ending.message and fleet.served_models == {"good"}
    else:
        assert f"as {cause}, where the stable revision refused" in ending.message


def test_a_cause_that_no_change_explains_is_still_found_beside_stable(fleet):
    fleet.add_client()
    fleet.add_client(is_sensitive=True)
    fleet.behaviours["picky"] = Behaviour(refuses="malformed")
    fleet.start_steady()
    fleet.apply("picky")
    assert outcome(fleet).reason == "RequestsRefused"


@pytest.mark.parametrize(
    ("behaviour", "asking", "cause"),
    [
        (Behaviour(keys=TEAMS, max_context=512), {"tokens": 758, "key": "red"}, "context_length"),
        (Behaviour(keys=("red",)), {"key": "blue"}, "api_key"),
        (Behaviour(keys=TEAMS), {"model": "old-name", "key": "red"}, "unknown_model"),
        (Behaviour(keys=TEAMS, refuses="unsupported"), {"is_sensitive": True, "key": "red"}, "unsupported"),
        (Behaviour(keys=TEAMS, refuses="queue_full", max_queue=4), {"is_sensitive": True, "key": "red"}, "queue_full"),
    ],
)
def test_users_who_come_only_after_stables_pods_are_gone_bring_it_back(fleet, behaviour, asking, cause):
    fleet.behaviours |= {"good": Behaviour(keys=TEAMS, names=("chat", "old-name")), "new": behaviour}
    fleet.add_client(key="red")
    stable = fleet.start_steady()
    promote_and_lose_stable(fleet, "new")
    fleet.add_client(**asking)
    ending = outcome(fleet)
    assert (ending.reason, fleet.status.stable_revision) == ("RequestsRefused", stable)
    assert cause in ending.message


@pytest.mark.parametrize(
    "asking",
    [
        {"key": "stolen"},
        {"key": "red", "model": "nonsense"},
        {"key": "red", "tokens": 100_000},
        {"key": "red", "refused_as": "malformed"},
        {"key": "red", "refused_as": "queue_full"},
        {"key": "red", "refused_as": "other_endpoint"},
    ],
)
def test_a_bad_client_that_comes_only_after_promotion_rolls_nothing_back(fleet, asking):
    fleet.behaviours |= {"good": Behaviour(keys=TEAMS), "new": Behaviour(keys=("red",))}
    fleet.add_client(key="red")
    fleet.start_steady()
    promote_and_lose_stable(fleet, "new", image="newer")
    fleet.add_client(per_second=20, **asking)
    assert outcome(fleet).outcome == "Promoted"


@pytest.mark.parametrize(("key", "ends"), [("blue", "RolledBack"), ("stolen", "Promoted")])
def test_after_promotion_the_keys_that_the_gateway_refuses_count_too(fleet, key, ends):
    fleet.behaviours |= {"good": Behaviour(keys=TEAMS), "new": Behaviour(keys=("red",))}
    fleet.add_client(key="red")
    fleet.start_steady(**GATEWAY)
    promote_and_lose_stable(fleet, "new", **GATEWAY)
    fleet.gateway = replace(fleet.gateway, refused_keys={fingerprint(digest_of(key)): 49})
    assert outcome(fleet).outcome == ends


@pytest.mark.parametrize(("model", "keys"), [("good", ("red",)), ("new", TEAMS)])
def test_a_dropped_key_stops_counting_once_both_secrets_agree(fleet, model, keys):
    fleet.behaviours |= {"good": Behaviour(keys=TEAMS), "new": Behaviour(keys=("red",))}
    fleet.add_client(key="red")
    fleet.start_steady(**GATEWAY)
    fleet.apply("new", rollout={"stepDuration": "10s", "watchWindow": "1m"}, **GATEWAY)
    fleet.run_until(lambda: fleet.event_messages("Promoted"))
    fleet.behaviours[model] = Behaviour(keys=keys)
    fleet.run(2)
    fleet.gateway = replace(fleet.gateway, refused_keys={fingerprint(digest_of("blue")): 49})
    assert outcome(fleet).outcome == "Promoted"


BAD_CLIENTS = {
    "steady": {"per_second": 5},
    "rare": {"per_second": 0.1},
    "kept alive": {"per_second": 20, "connection_age": 10},
    "bursts": {"per_second": 200, "connection_age": 2, "burst": (3, 17)},
}


@pytest.mark.parametrize("habit", BAD_CLIENTS)
def test_a_client_that_both_revisions_refuse_rolls_nothing_back(fleet, layout, habit):
    fleet.tick_seconds = 2
    fleet.add_client(per_second=2, connection_age=10)
    fleet.add_client(refused_as="unsupported", **BAD_CLIENTS[habit])
    fleet.start_steady(**layout)
    fleet.run(30)
    fleet.apply("better", image="newer", **layout | {"rollout": layout.get("rollout", {}) | {"watchWindow": "1m"}})
    assert outcome(fleet).outcome == "Promoted"
    assert not fleet.event_messages("SLOBreached")


@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 0.05)])
def test_a_bad_client_rolls_nothing_back_when_the_others_are_quiet(fleet, before, after):
    good = fleet.add_client(per_second=before)
    fleet.add_client(per_second=2, refused_as="unsupported")
    fleet.start_steady()
    promote_and_lose_stable(fleet, "better", image="newer")
    good.per_second = after
    fleet.run(150)
    assert not fleet.event_messages("RolledBack")


def test_with_one_gpu_a_bad_client_that_stable_met_for_seconds_rolls_nothing_back(fleet):
    good = fleet.add_client(per_second=3)
    fleet.start_steady()
    fleet.add_client(per_second=5, refused_as="unsupported")
    fleet.run(5)
    fleet.apply("better", rollout=QUICK | ONE_GPU)
    good.per_second = 0.3
    fleet.run(150)
    assert fleet.event_messages("Promoted")
    assert not fleet.event_messages("RolledBack")


@pytest.mark.parametrize("seed", range(4))
def test_short_steps_wait_for_a_verdict_on_light_traffic(seed):
    fleet = ServedFleet(tick_seconds=1, seed=seed)
    fleet.behaviours["picky"] = Behaviour(refuses="unsupported")
    fleet.add_client(per_second=0.5)
    fleet.add_client(per_second=0.5, is_sensitive=True)
    fleet.start_steady()
    fleet.apply("picky", rollout={"stepDuration": "5s"})
    assert (outcome(fleet).reason, fleet.event_messages("Promoted")) == ("RequestsRefused", [])


def test_a_secret_that_lacks_a_teams_key_is_held_before_the_team_meets_it(fleet):
    fleet.behaviours |= {"good": Behaviour(keys=TEAMS), "new": Behaviour(keys=("red", "green"))}
    team = fleet.add_client(per_second=5, key="blue")
    fleet.start_steady()
    fleet.apply("new", rollout=QUICK)
    fleet.run(60)
    fleet.change_leader()
    fleet.num_status_writes = 0
    fleet.run(60)
    assert (fleet.reason("Reconciling"), fleet.serving(), fleet.num_status_writes) == ("ApiKeyInUse", ["good"], 0)
    assert len(fleet.event_messages("ApiKeyInUse")) == 1
    assert not team.refused


@pytest.mark.parametrize("release", ["the key is added", "the team moves", "promote"])
def test_a_held_key_is_released(fleet, release):
    fleet.behaviours |= {"good": Behaviour(keys=TEAMS), "new": Behaviour(keys=("red",))}
    team = fleet.add_client(key="blue")
    fleet.add_client(key="red")
    fleet.start_steady(**GATEWAY)
    fleet.apply("new", rollout=QUICK | {"watchWindow": "1m"}, **GATEWAY)
    fleet.run_until(lambda: fleet.reason() == "ApiKeyInUse")
    if release == "the key is added":
        fleet.behaviours["new"] = Behaviour(keys=TEAMS)
    elif release == "the team moves":
        team.request.key = "red"
    else:
        fleet.send_command("promote")
    assert outcome(fleet).outcome == "Promoted"


def test_with_one_gpu_a_missing_key_gives_it_back_to_stable_once(fleet):
    fleet.behaviours |= {"good": Behaviour(keys=TEAMS), "new": Behaviour(keys=("red",))}
    team = fleet.add_client(key="blue")
    fleet.start_steady()
    fleet.apply("new", rollout=QUICK | ONE_GPU)
    fleet.run_until(lambda: team.refused)
    fleet.run_until(lambda: fleet.serving() == ["good"])
    pods = set(fleet.pods)
    fleet.run(120)
    assert (fleet.reason(), set(fleet.pods)) == ("ApiKeyInUse", pods)
    fleet.behaviours["new"] = Behaviour(keys=TEAMS)
    assert fleet.send_command("retry").outcome == "Done"
    assert outcome(fleet).outcome == "Promoted"


def test_asking_for_a_key_is_held_while_clients_send_none(fleet):
    fleet.behaviours["new"] = Behaviour(keys=TEAMS)
    client = fleet.add_client()
    fleet.start_steady()
    fleet.apply("new")
    fleet.run(300)
    assert (fleet.reason(), fleet.serving()) == ("ApiKeyInUse", ["good"])
    assert client.refused.total() < 5


def test_a_stranger_and_an_unused_key_hold_nothing(fleet, layout):
    fleet.behaviours |= {"good": Behaviour(keys=TEAMS), "new": Behaviour(keys=("red",))}
    fleet.add_client(key="red")
    fleet.start_steady(**layout)
    fleet.add_client(per_second=20, connection_age=1000, key="guess")
    fleet.apply("new", **layout | {"rollout": layout.get("rollout", {}) | QUICK})
    assert fleet.run_until(lambda: fleet.event_messages("Promoted")) < 80


def test_refusals_are_no_traffic_so_a_stranger_does_not_keep_probes_away(fleet):
    fleet.behaviours |= {"good": Behaviour(keys=TEAMS), "new": Behaviour(keys=TEAMS)}
    fleet.add_client(key="guess")
    fleet.start_steady()
    fleet.apply("new", rollout=QUICK | {"probes": {}})
    fleet.run_until(lambda: fleet.synthetic_traffic_pods, limit=60)


@pytest.mark.parametrize(("model", "ends"), [("better", "Promoted"), ("short", "RolledBack")])
def test_an_earlier_runtimes_refusals_are_unknown_but_its_context_is_known(fleet, model, ends):
    fleet.behaviours |= {"good": Behaviour(reports_refusals=False), "short": Behaviour(max_context=512)}
    fleet.add_client(tokens=758)
    fleet.add_client(per_second=5, refused_as="unsupported")
    fleet.start_steady()
    fleet.apply(model, image="newer", rollout={"watchWindow": "2m"})
    assert outcome(fleet).outcome == ends
