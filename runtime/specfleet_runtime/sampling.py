"""How a request's tokens are chosen."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0  # in (0, 1]
    seed: int = 0  # a signed 64-bit integer
