"""Carries the sampling kernel's parameters to the device, as three arrays of a larger `StagingBuffer`."""

import struct
from functools import lru_cache
from itertools import repeat
from operator import is_not

import numpy as np
import torch

from specfleet_kernels import noise
from specfleet_kernels.interface import MAX_SPAN_ROWS, Kernels, SamplingMetadata
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.sequence import PositionShift, Sequence

NOISE_KEY_WORDS = 2
NUM_CACHED_NOISE_KEYS = 1 << 14


@lru_cache(NUM_CACHED_NOISE_KEYS)
def _noise_key(seed: int, position: int, choice_index: int) -> bytes:
    """The same position comes up in each level of a draft, in the target's pass, and again after a rejection."""
    return struct.pack("ii", *noise.key(seed, position, choice_index))


def staging_sizes(max_num_logits: int) -> dict[str, int]:
    """The arrays that the `StagingBuffer` must have."""
    return {"temperatures": max_num_logits, "top_ps": max_num_logits, "noise_keys": NOISE_KEY_WORDS * max_num_logits}


def write_sampling_metadata(inputs: StagingBuffer, sample_positions: list[tuple[Sequence, int]]) -> None:
    """Takes, for each row of logits, its sequence and the position of the token to sample.

    The noise is keyed by that position and not by the step, so a token is the same however the step was batched.
    """
    temperatures = inputs.host["temperatures"].view(np.float32)
    temperatures[:] = 0  # Greedy rows and padding need nothing else.
    sequences = [sequence for sequence, _ in sample_positions]
    sampled = {sequence for sequence in set(sequences) if not sequence.sampling.is_greedy}
    if not sampled:
        return

    rows = [row for row, sequence in enumerate(sequences) if sequence in sampled]
    params = [sequences[row].sampling for row in rows]
    keys = [
        _noise_key(sampling.seed, sample_positions[row][1], sampling.choice_index)
        for row, sampling in zip(rows, params, strict=True)
    ]
    row_indices = np.array(rows)
    temperatures[row_indices] = [sampling.temperature for sampling in params]
    inputs.host["top_ps"].view(np.float32)[row_indices] = [sampling.top_p for sampling in params]
    inputs.host["noise_keys"].reshape(-1, NOISE_KEY_WORDS)[row_indices] = _as_words(keys)


class NoiseShifter:
    """Gives a row the noise of its real position, where only the device knows that.

    A key is a hash that the host computes. So the host sends one for each position that the row may have, and the
    device picks among them.
    """

    def __init__(self, kernels: Kernels, token_buffer: DeviceTokenBuffer, inputs: StagingBuffer) -> None:
        self._noise_keys = inputs.device["noise_keys"].view(-1, NOISE_KEY_WORDS)
        max_num_logits = len(self._noise_keys)
        self._staging = StagingBuffer(
            kernels.device,
            shifts=max_num_logits,
            first_candidates=max_num_logits,
            candidates=max_num_logits * MAX_SPAN_ROWS * NOISE_KEY_WORDS,
        )
        self._graph = token_buffer.capture_resolving(kernels, self._staging.device["shifts"], then=self._pick_keys)

    def apply(self, sample_positions: list[tuple[Sequence, int]], shifts: dict[int, PositionShift]) -> None:
        """Call this after the `inputs` have been sent. `shifts` are by row of logits."""
        if not shifts:
            return
        sequences, positions = zip(*sample_positions, strict=True)
        if all(sequence.sampling.is_greedy for sequence in set(sequences)):
            return

        shifted_rows = np.array(list(shifts))
        placeholders, limits = zip(*shifts.values(), strict=True)
        max_shifts = np.zeros(len(positions), np.int32)
        max_shifts[shifted_rows] = limits
        first_candidates, keys = _candidate_keys(sequences, np.array(positions), max_shifts)

        key_words = _as_words(keys).ravel()
        host = self._staging.host
        host["shifts"].fill(0)
        host["shifts"][shifted_rows] = placeholders
        host["first_candidates"].fill(0)
        host["first_candidates"][: len(positions)] = first_candidates
        host["candidates"][: len(key_words)] = key_words
        self._staging.send(num_unused_words=len(host["candidates"]) - len(key_words))
        self._graph()

    def _pick_keys(self) -> None:
        staged = self._staging.device
        chosen = staged["shifts"].add_(staged["first_candidates"])[: len(self._noise_keys)]
        torch.index_select(staged["candidates"].view(-1, NOISE_KEY_WORDS), 0, chosen, out=self._noise_keys)


def _candidate_keys(
    sequences: tuple[Sequence, ...], positions: np.ndarray, max_shifts: np.ndarray
) -> tuple[np.ndarray, list[bytes]]:
    """Lists the keys of every position that a run of one sequence's rows may have. Also returns each row's first."""
    starts_run = np.fromiter(map(is_not, sequences, (None, *sequences)), bool)
    run_starts = starts_run.nonzero()[0]
    lowest = np.minimum.reduceat(positions, run_starts)
    highest = np.maximum.reduceat(positions + max_shifts, run_starts)

    keys: list[bytes] = []
    offsets = []
    for row, low, high in zip(run_starts.tolist(), lowest.tolist(), highest.tolist(), strict=True):
        offsets.append(len(keys) - low)
        sampling = sequences[row].sampling
        if not sampling.is_greedy:  # For a greedy row, whichever key lies at its index will do.
            keys += map(_noise_key, repeat(sampling.seed), range(low, high + 1), repeat(sampling.choice_index))
    return positions + np.array(offsets)[starts_run.cumsum() - 1], keys


def _as_words(keys: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(keys), np.int32).reshape(-1, NOISE_KEY_WORDS)


def device_sampling_metadata(inputs: StagingBuffer, num_logits: int) -> SamplingMetadata:
    return SamplingMetadata(
        temperatures=inputs.device["temperatures"][:num_logits].view(torch.float32),
        top_ps=inputs.device["top_ps"][:num_logits].view(torch.float32),
        noise_keys=inputs.device["noise_keys"][: NOISE_KEY_WORDS * num_logits].view(num_logits, NOISE_KEY_WORDS),
    )
