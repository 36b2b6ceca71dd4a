"""Computes the log-probabilities that requests ask for. They reach the host in the token buffer, with the tokens."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from specfleet_kernels.interface import MAX_LOGPROBS, LogprobBuffers
from specfleet_runtime.runner.graph_runner import Graph, GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.sampling.params import Logprob

SKIP_ROW = -1  # in `num_top_logprobs`
SAMPLED_TOKEN = -1  # in `scored_ids`
LIKELIEST_TOKENS = -1  # first in a row of `listed_ids`
VALUES_PER_ROW = 1 + MAX_LOGPROBS  # the scored token's log-probability, then those of the likeliest tokens


@dataclass(frozen=True)
class PendingLogprobs:
    """Says where a step's log-probabilities will be among the token buffer's entries."""

    num_top_logprobs: list[int]  # for each row of logits
    top_ids_entry: int
    values_entry: int
    ranks_entry: int | None  # It is None unless the step scores a prompt.

    def read(self, entries: list[int], logits_row: int) -> Logprob:
        num_top = self.num_top_logprobs[logits_row]
        ids_start = self.top_ids_entry + logits_row * MAX_LOGPROBS
        top_ids = entries[ids_start : ids_start + num_top]

        values_start = self.values_entry + logits_row * VALUES_PER_ROW
        float_bits = np.array(entries[values_start : values_start + 1 + num_top], np.int32)
        value, *top_values = float_bits.view(np.float32).tolist()
        return Logprob(value, tuple(zip(top_ids, top_values, strict=True)))

    def read_with_rank(self, entries: list[int], logits_row: int) -> Logprob:
        """Takes a row that is inside a prompt."""
        assert self.ranks_entry is not None
        return self.read(entries, logits_row)._replace(rank=entries[self.ranks_entry + logits_row])


class LogprobsProcessor:
    def __init__(self, graph_runner: GraphRunner) -> None:
        self._graph_runner = graph_runner
        self._kernels = graph_runner.model.load_config.kernels
        device = graph_runner.logits.device
        max_num_logits = len(graph_runner.logits)
        self._inputs = StagingBuffer(
            device, num_top_logprobs=max_num_logits, scored_ids=max_num_logits, listed_ids=max_num_logits * MAX_LOGPROBS
        )
        self._ranks = torch.zeros(max_num_logits, dtype=torch.int32, device=device)
        self._top_ids = torch.zeros(max_num_logits, MAX_LOGPROBS, dtype=torch.int32, device=device)
        self._values = torch.zeros(max_num_logits, VALUES_PER_ROW, device=device)
        self._graph = cache(self._capture)

    def warm(self) -> None:
        for num_logits in self._graph_runner.bucket_sizes(self._graph_runner.limits.max_num_logits):
            self._graph(num_logits)

    def compute(self, batch: InputBatch) -> PendingLogprobs | None:
        """Queues the work, which must come after the batch's final sampling. Returns None if no request asks for any.

        A row inside a prompt scores the prompt's next token. Any other row scores the token that was sampled.
        """
        num_top_logprobs = []
        scored_ids = []
        listed_ids_by_row = {}
        for sequence, position in batch.sample_positions:
            if position < len(sequence.tokens):
                num_top = sequence.sampling.prompt_logprobs
                scored_ids.append(sequence.tokens[position])
            else:
                num_top = sequence.sampling.logprobs
                if sequence.sampling.logprob_token_ids:
                    listed_ids_by_row[len(scored_ids)] = sequence.sampling.logprob_token_ids
                    num_top = len(sequence.sampling.logprob_token_ids)
                scored_ids.append(SAMPLED_TOKEN)
            num_top_logprobs.append(SKIP_ROW if num_top is None else min(num_top, self._graph_runner.vocab_size))
        if max(num_top_logprobs, default=SKIP_ROW) == SKIP_ROW:
            return None

        num_logits = batch.num_logits
        host = self._inputs.host
        host["num_top_logprobs"][:num_logits] = num_top_logprobs
        host["num_top_logprobs"][num_logits:] = SKIP_ROW
        host["scored_ids"][:num_logits] = scored_ids
        self._write_listed_ids(listed_ids_by_row)
        self._inputs.send()
        compute_logprobs = self._graph(self._kernels.padded_size(num_logits))
        compute_logprobs()

        token_buffer = self._graph_runner.token_buffer
        top_ids_entry = token_buffer.append(self._top_ids[:num_logits])
        values_entry = token_buffer.append(self._values[:num_logits].view(torch.int32))
        ranks_entry = None if max(scored_ids) == SAMPLED_TOKEN else token_buffer.append(self._ranks[:num_logits])
        return PendingLogprobs(num_top_logprobs, top_ids_entry, values_entry, ranks_entry)

    def _write_listed_ids(self, ids_by_row: dict[int, tuple[int, ...]]) -> None:
        listed_ids = self._inputs.host["listed_ids"][: self._top_ids.numel()].reshape(self._top_ids.shape)
        listed_ids[:, 0] = LIKELIEST_TOKENS
        for row, token_ids in ids_by_row.items():
            listed_ids[row, : len(token_ids)] = token_ids

    def _capture(self, num_logits: int) -> Graph:
        logits = self._graph_runner.logits[:num_logits]
        sampled_tokens = self._graph_runner.sampled_buffer[:num_logits, 0]
        buffers = LogprobBuffers(
            num_top_logprobs=self._inputs.device["num_top_logprobs"][:num_logits],
            scored_ids=self._inputs.device["scored_ids"][:num_logits],
            listed_ids=self._inputs.device["listed_ids"][: num_logits * MAX_LOGPROBS].view(num_logits, MAX_LOGPROBS),
            top_ids=self._top_ids[:num_logits],
            logprobs=self._values[:num_logits],
            ranks=self._ranks[:num_logits],
        )

        def compute_logprobs() -> None:
            self._kernels.compute_logprobs(logits, self._graph_runner.vocab_size, sampled_tokens, buffers)

        return self._kernels.capture(compute_logprobs)
