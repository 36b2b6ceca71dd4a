"""What a drafter is, and when each of its methods is called.

A drafter proposes tokens that may follow a sequence. The target model accepts a draft token only if it is the token
that it would have chosen itself, so a drafter can change the speed of an output and never its content.

Not all that it proposes is verified: the `Planner` keeps the tokens whose acceptance probability pays for their time,
up to a depth of K (`--k`). Now and then a drafter is also asked for a *probe*, a draft that serves only to measure
acceptance (see `prober.py`).

To add a drafter of type `foo`:

1. Write the class `FooDrafter` in `foo.py`, beside this file. It subclasses `Drafter` and implements `propose`. Every
   other method is optional. `suffix.py` is a small real one.
2. Add "foo" to a list of drafter types in `crds/specfleet_api/settings.py`. Then `--drafter foo` works, and so does the
   resource, once `python -m specfleet_api.generate` has updated the CRD.

This one proposes that the last token repeats:

    class RepeatDrafter(Drafter):
        def propose(self, requests: list[DraftRequest], budget: DraftBudget) -> DraftProposal:
            nodes_by_request = []
            for request in requests:
                token = request.sequence.tokens[request.prefix_len - 1]
                key = ("repeat",)
                acceptance_prob = self.calibration.acceptance_prob(key, prior=0.1)
                nodes_by_request.append([DraftNode(token, ROOT, acceptance_prob, key)])
            return DraftProposal(nodes_by_request, seconds=0.0)
"""

import math
from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from specfleet_api.settings import CacheType, DrafterSettings
from specfleet_runtime.kv_cache.storage import CacheStorage
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.models.interface import Model
from specfleet_runtime.models.mtp import MtpModel
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.sequence import NO_SHIFT, PositionShift, Sequence
from specfleet_runtime.spec_decode.drafters.calibration import Calibration, CalibrationKey

ROOT = -1  # the parent of a draft token that directly follows the prefix


@dataclass(frozen=True)
class DraftRequest:
    """Asks for tokens to follow `sequence.tokens[:prefix_len]`.

    In a probe the sequence may already be longer than the prefix, and a drafter must not look past the prefix. From one
    request for a sequence to the next, `prefix_len` never falls.

    For a drafter that `follows_pending_tokens`, the prefix may end with the sequence's pending tokens. `prefix_len`
    then counts the first of them, and the real prefix is longer by `shift`.
    """

    sequence: Sequence
    prefix_len: int
    max_depth: int  # the most draft tokens on one branch; at least 1 in any request that reaches a drafter
    uncovered_prob: float = 1.0  # the probability that the drafters asked before this one have left anything to add
    shift: PositionShift = NO_SHIFT

    @property
    def max_prefix_len(self) -> int:
        return self.prefix_len + self.shift.limit


@dataclass(frozen=True)
class DraftBudget:
    """What time is worth in this step, so that a slow drafter can tell when to stop. A fast one can ignore it."""

    tokens_per_second: float  # what a second yields when it is not spent on drafts
    node_cost: float  # the time to verify one more draft token, converted to tokens
    spare_seconds: float = math.inf  # what drafting and verifying together may add to the step
    host_idle_seconds: float = math.inf  # how much longer the device takes than the host, in a step without drafts
    is_probe: bool = False  # Propose something even if it will not pay. The proposal is scored, and never verified.
    is_forced: bool = False  # Propose one branch to the full depth, whatever it costs.
    chains_only: bool = False  # Only the likeliest branch of a tree can be verified.


class DraftNode(NamedTuple):
    """One draft token. A proposal is a list of these, which forms a chain or a tree."""

    token: int  # a token id, or a negative placeholder for one that is still in the `DeviceTokenBuffer`
    parent: int  # the index of an earlier node in the same list, or ROOT
    acceptance_prob: float  # given that its parent is accepted
    calibration_key: CalibrationKey  # The node's outcome is recorded under this key in the drafter's calibration.


class DraftProposal(NamedTuple):
    nodes_by_request: abc.Sequence[abc.Sequence[DraftNode]]  # in the order of the requests; one may have no nodes
    seconds: float  # what drafting takes, on the host or on the device, which the planner counts against it


class DeferredProposal(Protocol):
    """A drafter's proposal for a probe, which it will know only after it has seen more of the sequence."""

    is_complete: bool

    def result(self, budget: DraftBudget) -> DraftProposal | None:
        """What the drafter would have proposed, or None if it never got that far. Called once it is complete."""


@dataclass(frozen=True)
class TargetModel:
    """The model that a drafter drafts for."""

    checkpoint: Checkpoint
    model: Model
    token_buffer: DeviceTokenBuffer
    limits: BatchLimits
    kv_cache_dtype: CacheType
    mtp: MtpModel | None = None  # this rank's part of its MTP layer, if that is to draft
    # Makes the MTP layer's graph runner. On a sharded model, that has the workers repeat its passes.
    create_mtp_runner: Callable[..., GraphRunner] = GraphRunner


class TargetOutputs(NamedTuple):
    """The target's static buffers on the device. Each of its forward passes overwrites them."""

    hidden_states: dict[int, Tensor]  # bfloat16 [rows, padded hidden_size] for each of the `hidden_state_layers`
    final_states: Tensor  # float32 [rows, padded hidden_size], the last layer's output, which is always there
    logits: Tensor  # [rows, padded vocab_size]
    # uint8 [num_pages, the drafter's page_bytes]. If this is given, the drafter's KV cache must lie in it.
    page_memory: Tensor | None = None


class ComputedTokens(NamedTuple):
    """Consecutive tokens of a sequence that the target's last pass computed. Rejected draft tokens are left out."""

    sequence: Sequence
    start: int  # the first one's position; any earlier tokens that were never reported came from the prefix cache
    rows: list[int]  # each token's row in `TargetOutputs.hidden_states`
    is_prefill: bool
    # The rows of `TargetOutputs.logits` from which output tokens were chosen. They belong to the last of these tokens:
    # to all of them in a decode, to one in the chunk that ends a prefill, and to none in an earlier chunk.
    logits_rows: list[int]


class Drafter(ABC):
    """The base of every drafter. Its methods are called on the engine's thread, and none may wait on a network.

    At start, once each:

        load                  after the target model has loaded
        allocate              once the size of the KV cache is known
        measure_costs         once every rank is ready to run forward passes

    In every step, in this order:

        invalidate_pages      with the pages that were newly allocated
        remove_sequence       for each sequence that left the batch
        add_sequence          for each that joined it
        defer_probe           for each probe; if it returns None, `propose` is called for the probe
        propose               for the decoding sequences, unless K is 0 or the step has no room for drafts
        catch_up              for work that the drafter has put off, such as prefilling its own KV
        ... the target's forward pass runs, and the tokens that it commits are appended to each `Sequence.tokens` ...
        save_hidden_states    with the tokens that the pass computed
        observe               with the same
        can_probe             when a probe falls due on a sequence
        num_computed_tokens   for each sequence in the pass

    On a GPU, a step is often queued before the host has read the one before (see `runner/overlap.py`). That one's
    `save_hidden_states` then comes first, and its `observe` after this step's `catch_up`. Unless a drafter
    `follows_pending_tokens`, its proposals in such a step serve only to decide whether steps should wait for it.
    """

    # Whether drafting runs a model. Such a drafter is asked after the others, and is limited to one token for a
    # sequence with low acceptance.
    runs_model: bool = False
    # Whether it can draft after tokens that are still on the device. If not, and it runs a model or reads hidden
    # states, no step overlaps.
    follows_pending_tokens: bool = False
    # Whether it reads the target's layers. This is read from the class, to refuse a pipeline before anything loads.
    reads_hidden_states: bool = False
    # The target's layers whose inputs it needs. The index one past the last layer stands for that layer's output.
    hidden_state_layers: tuple[int, ...] = ()
    page_bytes: int = 0  # the size of its own KV for each of the target's pages
    hub_commits: Mapping[str, str] = {}  # the hub commit of each checkpoint that it loaded, by name

    def __init__(self) -> None:
        self.calibration = Calibration()

    @classmethod
    def load(cls, settings: DrafterSettings, target: TargetModel) -> "Drafter":
        """Creates the drafter. Override it to load weights, or if the constructor takes arguments."""
        return cls()

    @abstractmethod
    def propose(self, requests: list[DraftRequest], budget: DraftBudget) -> DraftProposal:
        """Proposes draft tokens for each request. The planner then chooses which of them are verified."""

    def allocate(self, num_pages: int, outputs: TargetOutputs) -> CacheStorage | None:
        """Allocates buffers and warms up, since no step may do either.

        A drafter keeps its own KV under the target's page ids. If it could not compute that KV again from the tokens
        alone, it returns the cache, which is then swapped along with the target's.
        """
        return None

    def measure_costs(self, num_pages: int) -> None:
        """Times its own work. It may overwrite any page of its KV cache."""
        return

    def invalidate_pages(self, pages: tuple[int, ...]) -> None:
        """These pages are about to hold other tokens."""
        return

    def add_sequence(self, sequence: Sequence) -> None:
        """A request that was preempted comes back as a new `Sequence`, with its output so far among the tokens."""
        return

    def remove_sequence(self, sequence: Sequence) -> None:
        """The sequence has finished, or was aborted or preempted."""
        return

    def catch_up(self, is_drafting: bool, spare_seconds: float) -> None:
        """Does up to one forward pass of deferred work, within `spare_seconds` if it can. At K = 0 nothing drafts."""
        return

    def save_hidden_states(self, computed: list[ComputedTokens]) -> None:
        """Takes what it needs from `TargetOutputs`, which stay valid until the target's next pass.

        If the pass's tokens are pending, a decode has a row for each pending token, and the rows may be placeholders.
        """
        return

    def observe(self, computed: list[ComputedTokens]) -> None:
        """Sees what the target's pass computed, once the tokens that it committed are in their sequences."""
        return

    def num_computed_tokens(self, sequence: Sequence) -> int:
        """The tokens for which the cache that `allocate` returned is filled. Only those are shared or swapped."""
        return len(sequence.tokens)

    def can_probe(self, sequence: Sequence) -> bool:
        """False if the drafter is so far behind on this sequence that a probe would understate what it can do."""
        return True

    def defer_probe(self, request: DraftRequest, spare_seconds: float) -> DeferredProposal | None:
        """For a drafter too slow to draft to full depth within a step. A step without prefill has `spare_seconds`."""
        return None


DrafterFactory = Callable[[TargetModel], Drafter]
