"""How soon a slow canary is rolled back, with real pods and kept-alive connections.

The first arm gives the canary clients, and times its first slow token to its last request. The second puts it at a step
of 0 behind a gateway, with a smaller excess, and checks that it answers no client.
"""

import asyncio
import itertools
import statistics
from functools import partial

import numpy as np

from harness.cluster import FIRST_START_SECONDS, BenchDeployment, deployed, run_in_sandbox
from harness.report import BenchmarkResult
from operator_bench.clients import StickyClient, StreamedText, grpc_connection, http_connection
from specfleet_api.resource import RETRY_ANNOTATION
from specfleet_api.status import Status
from specfleet_sandbox.demo.workload import SLOWER_MODEL

NUM_RUNS = 10
TARGET_SECONDS = 5
P99_OVER_LIMIT = 3
MIRRORED_TARGET_SECONDS = 15
MIRRORED_P99_OVER_LIMIT = 1.5
SLOWER_CANARY = {"name": SLOWER_MODEL, "weights": "checkpoint"}
NUM_CALIBRATION_OUTPUTS = 30
NUM_WARM_UP_OUTPUTS = 4
NUM_STABLE_TO_FINISH = 5  # A run ends after this many outputs from stable in a row, each on a new connection.
PROTOCOLS = {"HTTP": http_connection, "gRPC": grpc_connection}


def _slo(limit: str) -> dict[str, object]:
    return {"timePerToken": {"percentile": 99, "limit": limit}}


def _canary_outputs(clients: list[StickyClient]) -> list[StreamedText]:
    return [output for client in clients for output in client.canary_outputs]


async def _wait_for_rollback(deployment: BenchDeployment, clients: list[StickyClient]) -> Status:
    status = await deployment.wait_for(lambda status: status.rejection(status.latest_revision or ""))
    for client in clients:
        client.num_stable_in_a_row = 0
    await deployment.wait_for(lambda _: all(client.num_stable_in_a_row >= NUM_STABLE_TO_FINISH for client in clients))
    return status


async def _calibrate(deployment: BenchDeployment, clients: list[StickyClient]) -> float:
    """Lets the canary serve under a limit that it meets, and then sets the limit to a third of its P99.

    Returns that P99, in milliseconds.
    """
    await deployment.patch({"spec": {"model": SLOWER_CANARY}})
    await deployment.wait_for(lambda _: len(_canary_outputs(clients)) >= NUM_CALIBRATION_OUTPUTS)

    outputs = _canary_outputs(clients)[NUM_WARM_UP_OUTPUTS:]
    gaps = [later - earlier for output in outputs for earlier, later in itertools.pairwise(output.chunk_times)]
    median_ms, p99_ms = 1000 * np.percentile(gaps, [50, 99])
    limit = f"{p99_ms / P99_OVER_LIMIT:.0f}ms"
    print(f"The canary takes {median_ms:.0f} ms a token, and {p99_ms:.0f} ms at P99, so the limit is {limit}")

    await deployment.patch({"spec": {"slo": _slo(limit)}})
    await _wait_for_rollback(deployment, clients)
    return float(p99_ms)


async def _time_one_rollback(deployment: BenchDeployment, clients: list[StickyClient], run: int) -> list[float]:
    """Returns, for each client, the seconds until the last request that it sent to the canary."""
    for client in clients:
        client.canary_outputs.clear()
    await deployment.patch({"metadata": {"annotations": {RETRY_ANNOTATION: str(run)}}})
    await deployment.wait_for(lambda _: _canary_outputs(clients))
    status = await _wait_for_rollback(deployment, clients)
    if run == NUM_RUNS:  # The last run checks that nothing reaches the canary's pod, or fails, until the pod is gone.
        while len(await deployment.pods()) > 1:  # noqa: ASYNC110
            await asyncio.sleep(1)

    first_token_at = min(output.chunk_times[0] for output in _canary_outputs(clients))
    seconds = [
        max((output.sent_at - first_token_at for output in client.canary_outputs), default=0) for client in clients
    ]
    by_protocol = ", ".join(f"{protocol} {last:.2f} s" for protocol, last in zip(PROTOCOLS, seconds, strict=True))
    print(f"Run {run}: {by_protocol}; {status.history[0].message}")
    return seconds


async def _sticky_clients(deployment: BenchDeployment) -> list[StickyClient]:
    async with http_connection(deployment.name) as generate:
        stable_output = await generate()
    return [StickyClient(partial(connect, deployment.name), stable_output.text) for connect in PROTOCOLS.values()]


async def _measure_with_clients() -> tuple[BenchmarkResult, float]:
    """Also returns the canary's P99, in milliseconds."""
    rollout = {"steps": [50, 100], "stepDuration": "10m"}
    async with deployed(slo=_slo("1m"), rollout=rollout, speculation={"allowedK": [0]}) as deployment:
        clients = await _sticky_clients(deployment)
        async with asyncio.TaskGroup() as group:
            traffic = [group.create_task(client.run()) for client in clients]
            p99_ms = await _calibrate(deployment, clients)
            runs = [await _time_one_rollback(deployment, clients, run) for run in range(1, NUM_RUNS + 1)]
            for task in traffic:
                task.cancel()

    for protocol, client, seconds in zip(PROTOCOLS, clients, np.median(runs, axis=0), strict=True):
        summary = f"{protocol}: median {seconds:.1f} s, {client.num_completed} answers, {client.num_moves} moves"
        print(summary, *client.failures[:3])
    times = [max(run) for run in runs]
    median = statistics.median(times)
    num_failed = sum(len(client.failures) for client in clients)
    met = median <= TARGET_SECONDS and not num_failed and all(client.num_moves for client in clients)
    figure = (
        f"first slow token to no new traffic in {median:.1f} s, the median of {NUM_RUNS} "
        f"({min(times):.1f} to {max(times):.1f}); {num_failed} requests failed"
    )
    return BenchmarkResult(met, figure), p99_ms


async def _time_one_mirrored_rollback(deployment: BenchDeployment, run: int) -> float:
    """Returns the seconds from the start of the step's analysis to the rollback."""
    status = await deployment.wait_for(
        lambda status: status.rollout and status.rollout.phase == "Analysing", FIRST_START_SECONDS
    )
    assert status.rollout
    started_at = status.rollout.since
    status = await deployment.wait_for(lambda status: status.rejection(status.latest_revision or ""), 600)
    result = status.history[0]
    print(f"Mirrored run {run}: {result.time - started_at:.1f} s; {result.message}")
    return result.time - started_at


async def _measure_mirrored(canary_p99_ms: float) -> BenchmarkResult:
    async with deployed(
        slo=_slo(f"{canary_p99_ms / MIRRORED_P99_OVER_LIMIT:.0f}ms"),
        rollout={"steps": [0, 100], "stepDuration": "10m"},
        speculation={"allowedK": [0]},
        gateway={"redaction": "Secrets", "replicas": 1, "resources": {"requests": {"cpu": "50m"}}},
    ) as deployment:
        clients = await _sticky_clients(deployment)
        async with asyncio.TaskGroup() as group:
            traffic = [group.create_task(client.run()) for client in clients]
            await deployment.patch({"spec": {"model": SLOWER_CANARY}})
            times = []
            for run in range(1, NUM_RUNS + 1):
                times.append(await _time_one_mirrored_rollback(deployment, run))
                await deployment.patch({"metadata": {"annotations": {RETRY_ANNOTATION: str(run)}}})
            for task in traffic:
                task.cancel()

    median = statistics.median(times)
    num_from_canary = len(_canary_outputs(clients))
    num_completed = sum(client.num_completed for client in clients)
    num_failed = sum(len(client.failures) for client in clients)
    figure = (
        f"at a step of 0, rolled back in {median:.1f} s ({min(times):.1f} to {max(times):.1f}); "
        f"the canary gave {num_from_canary} of {num_completed} answers; {num_failed} requests failed"
    )
    return BenchmarkResult(median <= MIRRORED_TARGET_SECONDS and not num_from_canary and not num_failed, figure)


async def measure() -> BenchmarkResult:
    with_clients, canary_p99_ms = await _measure_with_clients()
    mirrored = await _measure_mirrored(canary_p99_ms)
    return BenchmarkResult(with_clients.met and mirrored.met, f"{with_clients.figure}; {mirrored.figure}")


if __name__ == "__main__":
    run_in_sandbox(__spec__.name, measure)
