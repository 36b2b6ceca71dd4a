"""The base of the heads that keep a KV cache, which they fill from the target's hidden states."""

from abc import abstractmethod
from collections.abc import Iterable

import torch

from specfleet_runtime.runner.input_batch import InputBatch, TokenRange, split_into_passes
from specfleet_runtime.sequence import NO_SHIFT, Sequence
from specfleet_runtime.spec_decode.drafters.heads.ops import RowGatherer
from specfleet_runtime.spec_decode.drafters.interface import ComputedTokens, DraftRequest, TargetModel, TargetOutputs
from specfleet_runtime.spec_decode.drafters.tree_drafter import TreeDrafter

MAX_BACKLOG_ROWS = 32  # More hidden states than this are worth a forward pass of their own.


class BacklogDrafter(TreeDrafter):
    """The target's next pass overwrites its hidden states, so they are copied to a backlog.

    They wait there until the next draft computes the head's KV from them, or until `catch_up` finds the backlog full.
    The head keeps that KV under the target's page ids.
    """

    reads_hidden_states = True
    token_offset = 0  # The hidden states at position t go with the token at t + token_offset.

    def __init__(self, target: TargetModel, hidden_state_layers: tuple[int, ...]) -> None:
        super().__init__(target)
        self.hidden_state_layers = hidden_state_layers
        self._gatherer = RowGatherer(target)

        load_config = target.model.load_config
        row_shape = (len(hidden_state_layers), target.model.padded_hidden_size)
        capacity = MAX_BACKLOG_ROWS + target.limits.max_num_tokens
        self._backlog = torch.zeros(capacity, *row_shape, dtype=torch.bfloat16, device=load_config.kernels.device)
        self._pass_inputs = self._backlog.new_zeros(load_config.max_num_tokens, *row_shape)

        self._num_backlog_rows = 0
        self._backlog_rows: dict[Sequence, dict[int, int]] = {}  # by position
        self._num_computed: dict[Sequence, int] = {}  # positions in the head's KV cache

    @abstractmethod
    def launch_on_hidden_states(self, batch: InputBatch) -> None:
        """Queues a pass that stores the batch's KV. The target's hidden states for it are in `_pass_inputs`."""

    def read_from(self, outputs: TargetOutputs) -> None:
        """A subclass calls this in `allocate`."""
        self._target_hidden_states = [outputs.hidden_states[layer] for layer in self.hidden_state_layers]

    def add_sequence(self, sequence: Sequence) -> None:
        self._backlog_rows[sequence] = {}
        self._num_computed[sequence] = 0

    def remove_sequence(self, sequence: Sequence) -> None:
        del self._backlog_rows[sequence]
        del self._num_computed[sequence]

    def catch_up(self, is_drafting: bool, spare_seconds: float) -> None:
        """Empties a full backlog. Each sequence will have newer hidden states before it is next asked for a draft."""
        if self._num_backlog_rows <= MAX_BACKLOG_ROWS:
            return
        self._compute_up_to([(sequence, max(rows) + 1) for sequence, rows in self._backlog_rows.items() if rows])
        self._backlog_rows = {sequence: {} for sequence in self._backlog_rows}
        self._num_backlog_rows = 0

    def save_hidden_states(self, computed: list[ComputedTokens]) -> None:
        self._copy_to_backlog([row for tokens in computed for row in tokens.rows])
        for tokens in computed:
            sequence = tokens.sequence
            if tokens.start - 1 not in self._backlog_rows[sequence]:
                # Every earlier position is already computed, or came from the prefix cache.
                self._backlog_rows[sequence] = {}
                self._num_computed[sequence] = tokens.start
            for offset in range(len(tokens.rows)):
                self._backlog_rows[sequence][tokens.start + offset] = self._num_backlog_rows + offset
            self._num_backlog_rows += len(tokens.rows)

        # A prompt is computed at once, so that the requests that wait to share its pages can have them.
        prefills = [tokens for tokens in computed if tokens.is_prefill]
        self._compute_up_to([(tokens.sequence, tokens.start + len(tokens.rows)) for tokens in prefills])

    def observe(self, computed: list[ComputedTokens]) -> None:
        """Forgets the positions that were saved for pending tokens which then were not committed."""
        for tokens in computed:
            sequence = tokens.sequence
            end = tokens.start + len(tokens.rows)
            self._num_computed[sequence] = min(self._num_computed[sequence], end)
            backlog_rows = self._backlog_rows[sequence]
            while end in backlog_rows:
                del backlog_rows[end]
                end += 1

    def num_computed_tokens(self, sequence: Sequence) -> int:
        return self._num_computed[sequence]

    def _compute_prefixes(self, requests: list[DraftRequest], num_logits_each: int) -> InputBatch:
        """Fills the KV cache up to each prefix's last token, which has no hidden states yet. Returns the last pass.

        That pass has the position before that token for every request, even if it had been computed.
        """
        max_tokens_each = self._max_first_level_rows(requests)
        far_behind = [
            (request.sequence, request.prefix_len - 2)
            for request in requests
            if request.prefix_len - self._num_computed[request.sequence] > max_tokens_each
        ]
        self._compute_up_to(far_behind)

        token_ranges = []
        for request in requests:
            start = min(self._num_computed[request.sequence], request.prefix_len - 2)
            token_ranges.append((request.sequence, start, request.prefix_len - 1))
        return self._forward_from_backlog(token_ranges, num_logits_each, ends_prefixes=True)

    def _compute_up_to(self, ends: Iterable[tuple[Sequence, int]]) -> None:
        """Fills the head's KV cache up to these positions, in as many forward passes as that takes."""
        uncomputed = [(sequence, self._num_computed[sequence], end) for sequence, end in ends]
        for token_ranges in split_into_passes(uncomputed, self._target.limits.max_num_tokens):
            self._forward_from_backlog(token_ranges, num_logits_each=0, ends_prefixes=False)

    def _forward_from_backlog(
        self, token_ranges: list[TokenRange], num_logits_each: int, ends_prefixes: bool
    ) -> InputBatch:
        batch = InputBatch(token_offset=self.token_offset)
        backlog_rows: list[int] = []
        for sequence, start, end in token_ranges:
            # A draft that follows pending tokens starts from the last of them that is real.
            shift = sequence.pending_shift if ends_prefixes and end >= len(sequence.tokens) else NO_SHIFT
            batch.add_tokens(sequence, start, end, num_logits_each, shift)
            backlog_rows += map(self._backlog_rows[sequence].__getitem__, range(start, end + shift.limit))
            self._num_computed[sequence] = end + shift.limit

        self._gatherer.gather(self._backlog, backlog_rows, out=self._pass_inputs)
        self.launch_on_hidden_states(batch)
        return batch

    def _copy_to_backlog(self, target_rows: list[int]) -> None:
        num_rows = len(target_rows)
        indices = self._gatherer.upload(target_rows)
        destination = self._backlog[self._num_backlog_rows : self._num_backlog_rows + num_rows]
        # A gather needs a contiguous output, and the inputs' buffer is free between passes.
        scratch = self._pass_inputs.flatten(0, 1)[:num_rows]
        for layer_index, hidden_states in enumerate(self._target_hidden_states):
            destination[:, layer_index].copy_(torch.index_select(hidden_states, 0, indices, out=scratch))
