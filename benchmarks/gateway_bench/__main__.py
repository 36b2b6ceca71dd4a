"""`python -m gateway_bench [SECTION]...`. Linux only."""

from gateway_bench import affinity, failover, latency
from operator_bench.report import run_sections

if __name__ == "__main__":
    run_sections(
        "gateway_bench", {"latency": latency.measure, "failover": failover.measure, "affinity": affinity.measure}
    )
