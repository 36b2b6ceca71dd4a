"""What the runner knows about a step between `submit` and `collect`."""

from dataclasses import dataclass, field
from typing import NamedTuple

from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.scheduler_output import ScheduledPrefill, SchedulerOutput, StateSnapshot
from specfleet_runtime.sampling.logits_processor import SampledTree
from specfleet_runtime.sampling.logprobs import PendingLogprobs
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.tree import DraftTree


class BatchedDecode(NamedTuple):
    request_id: int
    sequence: Sequence
    tree: DraftTree
    first_row: int  # Trees come first in the batch and every node has logits, so this is also a row of the logits.


class BatchedPrefill(NamedTuple):
    request_id: int
    sequence: Sequence
    start: int  # the position of the chunk's first token
    end: int
    rows: range
    logits_rows: range
    is_last_chunk: bool  # If so, the last of `logits_rows` gives an output token.


@dataclass(eq=False)
class PendingStep:
    """The runner fills this in as the step goes on. To the engine it is only a handle to pass to `collect`."""

    scheduler_output: SchedulerOutput
    is_overlapped: bool  # It was submitted before the step before it was collected.
    draft_mask_seconds: float = 0.0  # the processor time left for the grammar masks of draft tokens

    # These are set by the next step, if that overlaps this one.
    has_successor: bool = False
    released: dict[Sequence, int] = field(default_factory=dict)  # For each, how many tokens the drafters had computed.

    # The forward pass.
    batch: InputBatch = field(default_factory=InputBatch)
    decodes: list[BatchedDecode] = field(default_factory=list)
    prefills: list[BatchedPrefill] = field(default_factory=list)
    sampled_trees: list[SampledTree] = field(default_factory=list)
    snapshot_positions: dict[int, int] = field(default_factory=dict)  # by request id

    # Where the results will be among the token buffer's entries.
    sampled_tokens_entry: int = 0  # the first of one entry for each row of logits
    accepted_paths_entry: int | None = None  # the first of one entry for each decode, if any has draft tokens
    logprobs: PendingLogprobs | None = None
    unmasked_rows: set[int] = field(default_factory=set)  # Their masks were late or empty, so their tokens are invalid.

    # These belong to `StepTimer`.
    submit_time: float = 0.0
    start_time: float = 0.0  # of the target model's part
    launch_seconds: float = 0.0  # the host's, for an overlapped step
    drafting_seconds: float = 0.0  # On a GPU, this is the drafters' own estimate.

    @property
    def is_empty(self) -> bool:
        """Such a step launches nothing. It may still have released requests or swapped pages."""
        return not (self.decodes or self.prefills)

    def add_decode(self, request_id: int, sequence: Sequence, tree: DraftTree) -> None:
        """Every decode must be added before any prefill."""
        first_row = self.batch.num_tokens
        prefix_len = sequence.min_length - 1  # The tree's root is the sequence's last token.
        self.batch.add_tree_nodes(sequence, prefix_len, tree.tokens, tree.ancestor_masks(), sequence.pending_shift)
        self.decodes.append(BatchedDecode(request_id, sequence, tree, first_row))
        self.sampled_trees.append(SampledTree(sequence, tree, first_row))

    def add_output_snapshots(self) -> None:
        """Copies the states of the decodes that may reach the edge of a page.

        If the step before may already have passed the edge, its own copy may be the right one, and is left alone.
        """
        snapshots = {decode.request_id: decode.snapshot for decode in self.scheduler_output.decodes}
        for request_id, sequence, tree, _ in self.decodes:
            snapshot = snapshots[request_id]
            max_root_position = sequence.min_length - 1 + sequence.pending_shift.limit
            if snapshot and max_root_position < snapshot.position <= max_root_position + len(tree.tokens):
                self._add_snapshot(request_id, snapshot)

    def add_prefill(self, prefill: ScheduledPrefill, sequence: Sequence) -> None:
        first_row = self.batch.num_tokens
        first_logits_row = self.batch.num_logits
        is_last_chunk = prefill.end == len(sequence.tokens)

        self.batch.add_tokens(sequence, prefill.start, prefill.end, prefill.num_logits)
        self.prefills.append(
            BatchedPrefill(
                request_id=prefill.request_id,
                sequence=sequence,
                start=prefill.start,
                end=prefill.end,
                rows=range(first_row, self.batch.num_tokens),
                logits_rows=range(first_logits_row, self.batch.num_logits),
                is_last_chunk=is_last_chunk,
            )
        )
        if prefill.snapshot:
            self._add_snapshot(prefill.request_id, prefill.snapshot)
        if is_last_chunk:
            root_only = DraftTree(sequence.tokens[-1:])
            self.sampled_trees.append(SampledTree(sequence, root_only, self.batch.num_logits - 1))

    def _add_snapshot(self, request_id: int, snapshot: StateSnapshot) -> None:
        self.batch.state_copies += snapshot.copies
        self.snapshot_positions[request_id] = snapshot.position
