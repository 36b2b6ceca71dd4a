"""From a canary's first slow token to its last request, with real pods and kept-alive HTTP and gRPC clients."""

import asyncio
import itertools
import statistics
from functools import partial

import numpy as np

from operator_bench import real_pods
from operator_bench.clients import Reply, Seeker, over_grpc, over_http
from operator_bench.real_pods import Deployment
from specfleet_api.resource import RETRY_ANNOTATION
from specfleet_api.status import Status
from specfleet_sandbox.demo.workload import SLOWER_MODEL

RUNS = 10
TARGET = 5  # seconds
OVER = 3  # times the limit
CALIBRATION = 30  # answers from the canary
PROTOCOLS = {"HTTP": over_http, "gRPC": over_grpc}
SETTLED = 5  # answers from stable, each on a new connection, that end a run


def _slo(limit: str) -> dict[str, object]:
    return {"timePerToken": {"percentile": 99, "limit": limit}}


def _from_canary(seekers: list[Seeker]) -> list[Reply]:
    return [reply for seeker in seekers for reply in seeker.from_canary]


async def _rolled_back(deployment: Deployment, seekers: list[Seeker]) -> Status:
    status = await deployment.until(lambda status: status.rejection(status.latest_revision or ""))
    for seeker in seekers:
        seeker.stable_in_a_row = 0
    await deployment.until(lambda _: all(seeker.stable_in_a_row >= SETTLED for seeker in seekers))
    return status


async def _calibrate(deployment: Deployment, seekers: list[Seeker]) -> None:
    """Lets the canary serve under a limit that it meets, and then sets the limit to a third of its P99."""
    await deployment.patch({"spec": {"model": {"name": SLOWER_MODEL, "weights": "checkpoint"}}})
    await deployment.until(lambda _: len(_from_canary(seekers)) >= CALIBRATION)
    gaps = [b - a for reply in _from_canary(seekers)[4:] for a, b in itertools.pairwise(reply.arrivals)]
    median, p99 = 1000 * np.percentile(gaps, [50, 99])
    limit = f"{p99 / OVER:.0f}ms"
    print(f"The canary takes {median:.0f} ms a token, and {p99:.0f} ms at P99, so the limit is {limit}")
    await deployment.patch({"spec": {"slo": _slo(limit)}})
    await _rolled_back(deployment, seekers)


async def _time(deployment: Deployment, seekers: list[Seeker], run: int) -> list[float]:
    """For each client, the seconds until the last request that it sent to the canary."""
    for seeker in seekers:
        seeker.from_canary.clear()
    await deployment.patch({"metadata": {"annotations": {RETRY_ANNOTATION: str(run)}}})
    await deployment.until(lambda _: _from_canary(seekers))
    status = await _rolled_back(deployment, seekers)
    if run == RUNS:  # nothing may reach the pod, or fail, for as long as it exists
        while len(await deployment.pods()) > 1:  # noqa: ASYNC110
            await asyncio.sleep(1)
    first = min(reply.arrivals[0] for reply in _from_canary(seekers))
    seconds = [max((reply.sent - first for reply in seeker.from_canary), default=0) for seeker in seekers]
    each = ", ".join(f"{name} {last:.2f} s" for name, last in zip(PROTOCOLS, seconds, strict=True))
    print(f"Run {run}: {each}; {status.history[0].message}")
    return seconds


async def measure() -> tuple[bool, str]:
    rollout = {"steps": [50, 100], "stepDuration": "10m"}
    async with real_pods.deployed(slo=_slo("1m"), rollout=rollout, speculation={"allowedK": [0]}) as deployment:
        async with over_http(deployment.name) as ask:
            await ask(stable := Reply())
        seekers = [Seeker(partial(over, deployment.name), stable.text) for over in PROTOCOLS.values()]
        async with asyncio.TaskGroup() as group:
            traffic = [group.create_task(seeker.run()) for seeker in seekers]
            await _calibrate(deployment, seekers)
            runs = [await _time(deployment, seekers, run) for run in range(1, RUNS + 1)]
            for task in traffic:
                task.cancel()
    for name, seeker, own in zip(PROTOCOLS, seekers, np.median(runs, axis=0), strict=True):
        print(f"{name}: median {own:.1f} s, {seeker.answered} answers, {seeker.moves} moves", *seeker.failures[:3])
    times = [max(run) for run in runs]
    median, failed = statistics.median(times), sum(len(seeker.failures) for seeker in seekers)
    return median <= TARGET and not failed and all(seeker.moves for seeker in seekers), (
        f"first slow token to no new traffic in {median:.1f} s, the median of {RUNS} "
        f"({min(times):.1f} to {max(times):.1f}); {failed} requests failed"
    )


if __name__ == "__main__":
    real_pods.main(__spec__.name, measure)
