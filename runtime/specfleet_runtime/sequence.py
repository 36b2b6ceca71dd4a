"""A request as the runner and the drafters know it."""

from dataclasses import dataclass

from specfleet_runtime.sampling import Sampling


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then every committed token
    sampling: Sampling
    tenant: str = ""
    pages: tuple[int, ...] = ()  # when it may speculate, with room for a tree after its end
