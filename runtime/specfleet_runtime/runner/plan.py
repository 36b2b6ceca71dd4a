"""What the scheduler tells the runner. A plan is frozen and picklable, so that every rank can run the same one."""

from dataclasses import dataclass

from specfleet_runtime.sampling import Sampling
from specfleet_runtime.sequence import Finish


@dataclass(frozen=True)
class Admission:
    id: int
    tokens: tuple[int, ...]  # after a preemption, the answer so far too
    sampling: Sampling
    limit: int
    stop_tokens: frozenset[int]
    tenant: str


@dataclass(frozen=True)
class Prefill:
    """Read tokens from `start` up to `end`. If they are the sequence's last, choose the next."""

    id: int
    pages: tuple[int, ...]
    start: int
    end: int


@dataclass(frozen=True)
class Decode:
    """Read the last token and a tree of guesses, unless the sequence has ended since this was planned."""

    id: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    released: tuple[int, ...]  # first: a preempted request may come back in the same plan
    admitted: tuple[Admission, ...]
    decodes: tuple[Decode, ...]
    prefills: tuple[Prefill, ...]
    node_budget: int
    k: int
    min_acceptance: float

    @property
    def works(self) -> tuple[Decode | Prefill, ...]:
        return (*self.decodes, *self.prefills)


Result = dict[int, tuple[tuple[int, ...], Finish | None]]  # each request's new tokens, and whether they end it
