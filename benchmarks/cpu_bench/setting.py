"""What every section is given."""

from dataclasses import dataclass

from cpu_bench.server import Server
from specfleet_checks.workload import Prompt


@dataclass(frozen=True)
class Setting:
    server: Server
    model: str
    peers: list[str]
    f16_peers: list[str]
    prompts: list[Prompt]  # the first of each category, then the second of each
    limit: int  # prompts for a figure over every category
    rounds: int  # of each comparison with K = 0
