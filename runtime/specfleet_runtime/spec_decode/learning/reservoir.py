"""Keeps the hidden states behind the latest output tokens, in the device's memory only.

A *sample* is an output token with the last layer's output from which it was chosen. Samples are numbered as they
arrive, and lie in a ring, so the newest overwrite the oldest. Each links to the next of its own sequence.
Nothing is kept of a prompt but that output at its last token.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.drafters.heads.ops import RowGatherer
from specfleet_runtime.spec_decode.drafters.interface import ComputedTokens, TargetModel

MAX_RECORDED_SEQS = 32  # at a time, which bounds the host's work in a step
NO_SAMPLE = -1

Samples = NDArray[np.int64]  # their numbers


@dataclass
class _Recording:
    begun_at: int  # the number of samples that had arrived before the request's first
    sampled_as: Sequence  # It has no tokens, and of the request's parameters only those that a drafter applies.
    last_sample: int = NO_SAMPLE
    next_position: int = 0  # of the hidden states that would follow those of `last_sample`


class Reservoir:
    """Its first three methods are called as a `Drafter`'s are. They allocate no tensor, and do not wait."""

    def __init__(self, target: TargetModel, final_states: Tensor, capacity: int) -> None:
        """`final_states` is the buffer in `TargetOutputs`."""
        assert capacity >= target.limits.max_num_tokens
        self.capacity = capacity
        self.num_arrived = 0
        self._hidden_size = target.checkpoint.config["hidden_size"]
        self._source = final_states
        self._gatherer = RowGatherer(target)

        # The target's next pass may start before the host knows which rows were committed, so they wait here.
        self._staged = torch.zeros_like(final_states)
        self._committed = torch.zeros_like(final_states)
        self._first_staged_row: dict[Sequence, int] = {}
        self._recordings: dict[Sequence, _Recording] = {}

        self._states = final_states.new_empty(capacity, final_states.shape[1], dtype=torch.bfloat16)
        self._tokens = np.zeros(capacity, np.int64)
        self._next_samples = np.zeros(capacity, np.int64)
        self._begun_at = np.zeros(capacity, np.int64)
        self._positions = np.zeros(capacity, np.int64)
        self._sampled_as = np.empty(capacity, object)

    @property
    def num_samples(self) -> int:
        return min(self.num_arrived, self.capacity)

    @property
    def num_bytes(self) -> int:
        return self.num_samples * self._states.shape[1] * self._states.element_size()

    def save_hidden_states(self, computed: list[ComputedTokens]) -> None:
        rows: list[int] = []
        self._first_staged_row = {}
        for tokens in computed:
            if tokens.is_prefill:
                self._begin_recording(tokens.sequence)
            if tokens.sequence in self._recordings:
                self._first_staged_row[tokens.sequence] = len(rows)
                rows += tokens.rows[-1:] if tokens.is_prefill else tokens.rows
        if rows:
            self._gatherer.gather(self._source, rows, out=self._staged)

    def observe(self, computed: list[ComputedTokens]) -> None:
        first_sample = self.num_arrived
        staged_rows: list[int] = []
        for tokens in computed:
            first_row = self._first_staged_row.get(tokens.sequence)
            if first_row is None:
                continue
            num_chosen = len(tokens.logits_rows)
            end = tokens.start + len(tokens.rows)
            for position in range(end - num_chosen, end):
                self._add_token(tokens.sequence, position)
            staged_rows += range(first_row, first_row + num_chosen)
        if staged_rows:
            self._store_states(staged_rows, first_sample % self.capacity)

    def remove_sequence(self, sequence: Sequence) -> None:
        self._recordings.pop(sequence, None)
        self._first_staged_row.pop(sequence, None)

    def draw(self, rng: np.random.Generator, count: int) -> Samples:
        """Favours the newer samples. They have been trained on less, and show where the traffic is going."""
        ages = (rng.random(count) ** 2 * self.num_samples).astype(np.int64)
        return self.num_arrived - 1 - ages

    def begun_since(self, num_arrived: int) -> Samples:
        """The samples that have a next, of the requests that began after so many had arrived. The newest come last."""
        samples = np.arange(max(num_arrived, self.num_arrived - self.num_samples), self.num_arrived)
        is_later = self._begun_at[samples % self.capacity] >= num_arrived
        return samples[is_later & (self.next_samples(samples) != NO_SAMPLE)]

    def next_samples(self, samples: Samples) -> Samples:
        """A sample's next is newer than it is, and so is still in the ring."""
        return self._next_samples[samples % self.capacity]

    def tokens(self, samples: Samples) -> NDArray[np.int64]:
        return self._tokens[samples % self.capacity]

    def sample_positions(self, samples: Samples) -> list[tuple[Sequence, int]]:
        """With these, a drafter's sampler draws the noise with which the tokens were chosen."""
        rows = samples % self.capacity
        return list(zip(self._sampled_as[rows], self._positions[rows].tolist(), strict=True))

    def token_counts(self, vocab_size: int) -> NDArray[np.int64]:
        return np.bincount(self._tokens[: self.num_samples], minlength=vocab_size)

    def final_states(self, samples: Samples) -> Tensor:
        rows = torch.from_numpy(samples % self.capacity).to(self._states.device)
        return self._states.index_select(0, rows)[:, : self._hidden_size]

    def _begin_recording(self, sequence: Sequence) -> None:
        if not sequence.may_learn or sequence in self._recordings or len(self._recordings) >= MAX_RECORDED_SEQS:
            return
        # A request that comes back after a preemption may have been trained on, so it never counts as a later one.
        is_new = sequence.num_output_tokens <= 1
        params = sequence.sampling
        sampling = SamplingParams(
            params.temperature, params.top_p, params.seed, params.choice_index, min_p=params.min_p, top_k=params.top_k
        )
        self._recordings[sequence] = _Recording(self.num_arrived if is_new else NO_SAMPLE, Sequence([], sampling))

    def _add_token(self, sequence: Sequence, position: int) -> None:
        """Adds the token that was chosen from the hidden states at `position`."""
        recording = self._recordings[sequence]
        row = self.num_arrived % self.capacity
        self._tokens[row] = sequence.tokens[position + 1]
        self._next_samples[row] = NO_SAMPLE
        self._begun_at[row] = recording.begun_at
        self._positions[row] = position + 1
        self._sampled_as[row] = recording.sampled_as

        is_last_in_ring = recording.last_sample > max(self.num_arrived - self.capacity, NO_SAMPLE)
        if is_last_in_ring and position == recording.next_position:
            self._next_samples[recording.last_sample % self.capacity] = self.num_arrived
        recording.last_sample = self.num_arrived
        recording.next_position = position + 1
        self.num_arrived += 1

    def _store_states(self, staged_rows: list[int], first_row: int) -> None:
        committed = self._gatherer.gather(self._staged, staged_rows, out=self._committed)
        before_wrap = committed[: self.capacity - first_row]
        after_wrap = committed[len(before_wrap) :]
        self._states[first_row : first_row + len(before_wrap)].copy_(before_wrap)
        if len(after_wrap):
            self._states[: len(after_wrap)].copy_(after_wrap)
