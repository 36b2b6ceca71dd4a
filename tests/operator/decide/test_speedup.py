import pytest

from fleet_simulator import Fleet
from pod_model import Behaviour


@pytest.mark.parametrize(("gpus", "devices"), [(0, 2), (4, 8)])
def test_status_has_the_speedup_and_the_hours_saved_with_few_writes(gpus, devices):
    fleet = Fleet(tick_seconds=5)
    fleet.behaviours["good"] = Behaviour(speedup=1.5)
    fleet.start_steady(replicas=2, gpus=gpus)
    started_at = fleet.now - 10
    fleet.run(900)
    fleet.change_leader()
    fleet.run(400)

    # A new leader knows nothing of the time between the last write and its first scrape.
    hours = (fleet.status.speedup_measured_at - started_at - 300) / 3600
    assert fleet.status.speedup == 1.5
    assert fleet.status.device_hours_saved == pytest.approx(0.5 * devices * hours, rel=0.03)
    assert fleet.num_status_writes <= 8


def test_the_speedup_follows_a_collapse_and_outlasts_the_traffic():
    fleet = Fleet(tick_seconds=5)
    fleet.behaviours["good"] = Behaviour(speedup=2)
    fleet.start_steady()
    fleet.run(300)
    fleet.behaviours["good"] = Behaviour(speedup=1)
    fleet.run_until(lambda: fleet.status.speedup < 1.05, limit=450)

    fleet.traffic = False
    fleet.run(400)
    fleet.num_status_writes = 0
    fleet.run(1200)
    assert fleet.status.speedup < 1.05
    assert fleet.num_status_writes == 0
