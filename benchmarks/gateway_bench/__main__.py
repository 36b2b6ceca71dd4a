"""`python -m gateway_bench [SECTION]...`. Linux only."""

from gateway_bench import affinity, failover, latency, resume
from harness.report import run_sections

SECTIONS = {
    "latency": latency.measure,
    "failover": failover.measure,
    "resume": resume.measure,
    "affinity": affinity.measure,
}

if __name__ == "__main__":
    run_sections("gateway_bench", SECTIONS)
