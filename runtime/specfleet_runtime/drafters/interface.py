"""The one protocol that every drafter follows."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from specfleet_kernels.interface import Cache
from specfleet_runtime.drafters.calibration import Calibration
from specfleet_runtime.models.board import Board
from specfleet_runtime.models.checkpoint import Checkpoint
from specfleet_runtime.models.decoder import Limits
from specfleet_runtime.models.interface import Model
from specfleet_runtime.sequence import Sequence

ROOT = -1


class Node(NamedTuple):
    token: int  # negative while it is on the `Board` and not yet known
    parent: int  # an earlier node of the same proposal, or ROOT
    chance: float  # that it is right, if its parent is
    cue: Hashable  # what the chance was judged from; the outcome goes back to the calibration under it


class Offer(NamedTuple):
    proposals: list[list[Node]]  # one for each ask
    seconds: float  # that making them takes, on the host or on the device


@dataclass(frozen=True)
class Ask:
    """Guess what follows the first `length` tokens. For one sequence, `length` never falls."""

    sequence: Sequence
    length: int
    depth: int


@dataclass(frozen=True)
class Prices:
    """In tokens that the step could have yielded instead."""

    second: float
    node: float  # of verifying one more
    insist: bool = False  # propose something, even if it will not pay


@dataclass(frozen=True)
class Target:
    checkpoint: Checkpoint
    model: Model
    board: Board
    limits: Limits
    fp8_cache: bool


class Drafter(Protocol):
    learned: bool  # it runs a model, so a request with low acceptance holds it to one token
    reads_layers: tuple[int, ...]  # target layers whose inputs it needs
    page_bytes: int  # its own KV, for each of the target's pages
    commits: dict[str, str]  # of what it loaded from the hub
    calibration: Calibration

    def allocate(self, pages: int) -> Cache | None:
        """Called once, when the size of the cache is known. Returns its KV, which is swapped with the target's.

        The drafter is warm on return.
        """

    def admit(self, sequence: Sequence) -> None: ...

    def reuse(self, sequence: Sequence, length: int) -> None:
        """The sequence's pages already hold this drafter's KV for that many tokens."""

    def settled(self, sequence: Sequence) -> int:
        """Tokens for which the pages hold all the KV that it will want. Only those are shared or swapped."""

    def prefilled(self, progress: list[tuple[Sequence, int]]) -> None:
        """The target has read these sequences up to these lengths. Catch up now, so that proposing is quick."""

    def propose(self, asks: list[Ask], prices: Prices) -> Offer:
        """Commits show in each sequence's `tokens`. A proposal may be empty; making one never waits on a network."""

    def release(self, sequence: Sequence) -> None: ...
