"""Keeps logit biases and token counts on the device, for the sequences that have a bias or a penalty."""

import numpy as np
import torch

from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sampling.token_filter import always_banned
from specfleet_runtime.sequence import Sequence

# One count serves all three penalties: its lowest bit says that the token is in the prompt, and the rest count its uses
# in the output.
IN_PROMPT = 1
PER_OUTPUT_USE = 2

# Each of these arrays has an entry for every token to count.
UPDATE_ARRAYS = (
    "row_starts",  # where its sequence's row starts in the flattened counts
    "tokens",
    "shifts",  # its sequence's `PositionShift`, if the token is pending
    "min_shifts",  # A pending token is real, and counts, only if the shift is at least this.
)


class PenaltyState:
    """Two tables of [max_num_seqs, logits_width], in which each such sequence holds a row while it runs.

    A whole row is sent once, when the sequence is added. After that, a step sends only the new tokens.
    """

    def __init__(
        self, device: torch.device, token_buffer: DeviceTokenBuffer, limits: BatchLimits, logits_width: int
    ) -> None:
        self._token_buffer = token_buffer
        self.logit_biases = torch.zeros(limits.max_num_seqs, logits_width, device=device)
        self.token_counts = torch.zeros(limits.max_num_seqs, logits_width, dtype=torch.int32, device=device)
        self._new_row = StagingBuffer(device, logit_biases=logits_width, token_counts=logits_width)
        self._updates = StagingBuffer(device, **dict.fromkeys(UPDATE_ARRAYS, limits.max_num_seqs * MAX_SPAN_ROWS))

        self._free_rows = list(range(limits.max_num_seqs))
        self._rows: dict[Sequence, int] = {}
        self._num_counted_tokens: dict[Sequence, int] = {}
        self._counted_while_pending: list[Sequence] = []

    def warm(self) -> None:
        """Runs each operation once, so that no step has to load its kernel."""
        sequence = Sequence([0], SamplingParams())
        self.add_sequence(sequence)
        sequence.tokens.append(0)
        self.count_new_tokens([sequence])
        self.remove_sequence(sequence)

    def row_of(self, sequence: Sequence) -> int:
        return self._rows[sequence]

    def add_sequence(self, sequence: Sequence) -> None:
        row = self._free_rows.pop()
        self._rows[sequence] = row
        self._num_counted_tokens[sequence] = len(sequence.tokens)

        biases = self._new_row.host["logit_biases"].view(np.float32)
        biases[:] = 0
        for token, bias in sequence.sampling.logit_bias:
            biases[token] = bias
        if sequence.sampling.bans_tokens:
            biases[always_banned(sequence.sampling, len(biases))] = -np.inf

        counts = self._new_row.host["token_counts"]
        counts[:] = 0
        counts[sequence.tokens[: sequence.num_prompt_tokens]] = IN_PROMPT
        np.add.at(counts, sequence.tokens[sequence.num_prompt_tokens :], PER_OUTPUT_USE)

        self._new_row.send()
        self.logit_biases[row].copy_(self._new_row.device["logit_biases"].view(torch.float32))
        self.token_counts[row].copy_(self._new_row.device["token_counts"])

    def remove_sequence(self, sequence: Sequence) -> None:
        if sequence in self._rows:
            self._free_rows.append(self._rows.pop(sequence))
            del self._num_counted_tokens[sequence]

    def count_new_tokens(self, sequences: list[Sequence]) -> None:
        """Counts the tokens that were committed in each sequence's last step. Sequences without a row are skipped."""
        updates = []
        for sequence in sequences:
            if sequence not in self._rows:
                continue
            row_start = self._rows[sequence] * self.token_counts.shape[1]
            new_tokens = sequence.tokens[self._num_counted_tokens[sequence] :]
            updates += [(row_start, token, 0, 0) for token in new_tokens]
            self._num_counted_tokens[sequence] = len(sequence.tokens)

            if sequence.pending_tokens:
                shift = sequence.pending_shift.placeholder
                updates += [(row_start, token, shift, index) for index, token in enumerate(sequence.pending_tokens)]
                self._counted_while_pending.append(sequence)
        if updates:
            self._add_to_counts(updates)

    def record_commit(self) -> None:
        """Tokens that were counted while they were pending have joined their sequences, and must not count again."""
        for sequence in self._counted_while_pending:
            self._num_counted_tokens[sequence] = len(sequence.tokens)
        self._counted_while_pending.clear()

    def _add_to_counts(self, updates: list[tuple[int, int, int, int]]) -> None:
        for name, column in zip(UPDATE_ARRAYS, zip(*updates, strict=True), strict=True):
            self._updates.host[name][: len(updates)] = column
        self._updates.send()

        staged = {name: array[: len(updates)] for name, array in self._updates.device.items()}
        if self._counted_while_pending:
            self._token_buffer.resolve_on_device(staged["tokens"])
            self._token_buffer.resolve_on_device(staged["shifts"])
        flat_indices = staged["tokens"].add_(staged["row_starts"])
        is_real = staged["shifts"].ge_(staged["min_shifts"])
        self.token_counts.view(-1).index_add_(0, flat_indices, is_real, alpha=PER_OUTPUT_USE)
