"""What the scheduler tells the runner. A plan is frozen and picklable, so that every rank can run the same one."""

from dataclasses import dataclass

from specfleet_runtime.sampling import Sampling


@dataclass(frozen=True)
class Admission:
    id: int
    tokens: tuple[int, ...]  # after a preemption, the answer so far too
    sampling: Sampling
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
    """Read the last token, with a tree of guesses up to `depth` deep. The pages have room for a whole tree."""

    id: int
    pages: tuple[int, ...]
    depth: int


@dataclass(frozen=True)
class Plan:
    released: tuple[int, ...]  # first: a preempted request may come back in the same plan
    admitted: tuple[Admission, ...]
    decodes: tuple[Decode, ...]
    prefills: tuple[Prefill, ...]
    speculating: bool  # K is above 0, so drafters should read prompts along with the target
    node_budget: int
    min_acceptance: float

    @property
    def works(self) -> tuple[Decode | Prefill, ...]:
        return (*self.decodes, *self.prefills)

    @property
    def rows(self) -> int:
        """Without drafts."""
        return len(self.decodes) + sum(prefill.end - prefill.start for prefill in self.prefills)


Result = dict[int, list[int]]  # each request's new tokens
