"""Applies `top_k` and `min_p` to a drafter's logits.

A drafter draws the same noise as the target. Where that noise favours an unlikely token, the target has cut the token
off and chooses another, so a drafter that did not would be wrong. `top_p` is applied by the sampling kernel itself, to
the tokens that are left.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from specfleet_kernels.interface import MAX_SPAN_ROWS, Kernels, LogitsRules
from specfleet_runtime.runner.bucketed_graphs import BucketedGraphs
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.sequence import Sequence


class DraftTruncation:
    """Cuts off `logits` in place, and then has `sample` choose from that many of their rows."""

    def __init__(self, kernels: Kernels, logits: Tensor, vocab_size: int, sample: Callable[[int], None]) -> None:
        self._kernels = kernels
        self._logits = logits
        self._vocab_size = vocab_size
        self._sample = sample
        max_rows = len(logits)
        self._staging = StagingBuffer(kernels.device, top_ks=max_rows, max_logit_gaps=max_rows)
        self._graphs = BucketedGraphs(kernels, self._launch, max_rows)

        # No row has a grammar or a penalty, so the kernel reads nothing of these but the indices.
        self._no_index = torch.full((max_rows,), -1, dtype=torch.int32, device=kernels.device)
        self._unused_ints = torch.zeros(max_rows, MAX_SPAN_ROWS, dtype=torch.int32, device=kernels.device)
        self._unused_floats = torch.zeros(max_rows, 3, device=kernels.device)

    def warm(self) -> None:
        self._write_rules([])
        self._graphs.warm()

    def sample_if_needed(self, sample_positions: list[tuple[Sequence, int]]) -> bool:
        """Returns False, and does nothing, if no row has anything to cut off."""
        sequences = [sequence for sequence, _ in sample_positions]
        if not any(sequence.sampling.truncates for sequence in set(sequences)):
            return False
        self._write_rules(sequences)
        self._graphs(len(sequences))
        return True

    def _write_rules(self, sequences: list[Sequence]) -> None:
        top_ks = self._staging.host["top_ks"]
        max_logit_gaps = self._staging.host["max_logit_gaps"].view(np.float32)
        top_ks[:] = 0
        max_logit_gaps[:] = math.inf
        for row, sequence in enumerate(sequences):
            if sequence.sampling.truncates:
                top_ks[row] = min(sequence.sampling.top_k, self._vocab_size)
                max_logit_gaps[row] = sequence.sampling.max_logit_gap
        self._staging.send()

    def _launch(self, num_rows: int) -> None:
        rules = LogitsRules(
            grammar_mask_index=self._no_index[:num_rows],
            grammar_masks=self._unused_ints,
            penalty_index=self._no_index[:num_rows],
            logit_biases=self._unused_floats,
            token_counts=self._unused_ints,
            draft_tokens=self._unused_ints[:num_rows],
            penalties=self._unused_floats[:num_rows],
            top_ks=self._staging.device["top_ks"][:num_rows],
            max_logit_gaps=self._staging.device["max_logit_gaps"][:num_rows].view(torch.float32),
        )
        logits = self._logits[:num_rows]
        self._kernels.process_logits(logits, self._vocab_size, rules, out=logits)
        self._sample(num_rows)
