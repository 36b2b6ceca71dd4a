"""`python -m gateway_bench [SECTION]...`. Linux only."""

from gateway_bench import affinity, failover, latency
from serving_bench.sections import run

SECTIONS = {"latency": latency.measure, "failover": failover.measure, "affinity": affinity.measure}

if __name__ == "__main__":
    run("gateway_bench", SECTIONS)
