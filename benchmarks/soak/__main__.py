"""Soaks two deployments on three nodes, killing runtime pods, nodes, the operator, gateways and the API server."""

import argparse
from functools import partial

from harness.cluster import INSIDE_FLAG, run_in_sandbox
from harness.report import BenchmarkResult, combine
from soak import run, verdicts
from soak.deployments import NUM_NODES


async def measure(minutes: float, seed: int) -> BenchmarkResult:
    record = await run.run_soak(60 * minutes, seed)
    results = []
    for verdict in verdicts.check_all(record):
        for fault in verdict.faults:
            print(f"Fault: {fault}")
        results.append(BenchmarkResult(not verdict.faults, verdict.figure))
    met, figures = combine(results)
    return BenchmarkResult(met, f"in {record.seconds / 60:.0f} minutes, {figures}")


def main() -> None:
    parser = argparse.ArgumentParser("soak", description=__doc__)
    parser.add_argument(
        "--minutes", type=float, default=30, help="how long; it always kills each component once (default 30)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the clients' choices")
    parser.add_argument(INSIDE_FLAG, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be over 0")
    run_in_sandbox("soak", partial(measure, options.minutes, options.seed), models=(), num_nodes=NUM_NODES)


if __name__ == "__main__":
    main()
