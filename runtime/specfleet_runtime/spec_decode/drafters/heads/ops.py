"""Small operations that the heads share.

A draft's exact bits do not matter, so these use plain torch. They work in place, since a step must not allocate.
"""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from specfleet_runtime.loading.padding import pad
from specfleet_runtime.runner.bucketed_graphs import BucketedGraphs
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.sampling.metadata import (
    NoiseShifter,
    device_sampling_metadata,
    staging_sizes,
    write_sampling_metadata,
)
from specfleet_runtime.sampling.truncation import DraftTruncation
from specfleet_runtime.sequence import PositionShift, Sequence
from specfleet_runtime.spec_decode.drafters.interface import TargetModel
from specfleet_runtime.spec_decode.drafters.tree_group import NUM_CHILDREN

NUM_TIMING_REPEATS = 3


class InPlaceRMSNorm:
    """An RMS norm over the last `num_axes` axes of float32 rows, each of the shape of `weight` once that is padded."""

    def __init__(self, weight: Tensor, eps: float, target: TargetModel, num_axes: int = 1) -> None:
        load_config = target.model.load_config
        self._weight = pad(weight.float(), weight.dim() - 1).to(load_config.kernels.device)
        self._eps = eps
        self._axes = tuple(range(-num_axes, 0))
        self._num_values = weight.shape[-num_axes:].numel()  # without the padding
        reduced_shape = (*weight.shape[:-num_axes], *[1] * num_axes)
        self._norms = self._weight.new_zeros(load_config.max_num_tokens, *reduced_shape)

    def __call__(self, x: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(x, dim=self._axes, keepdim=True, out=self._norms[: len(x)])
        root_mean_squares = norms.square_().div_(self._num_values).add_(self._eps).sqrt_()
        return x.div_(root_mean_squares).mul_(self._weight)


class RowGatherer:
    """Copies rows of a tensor on the device, given their indices on the host, or placeholders for them."""

    def __init__(self, target: TargetModel) -> None:
        load_config = target.model.load_config
        self._staging = StagingBuffer(load_config.kernels.device, rows=load_config.max_num_tokens)
        self.indices = self._staging.device["rows"]  # those of the last upload, and then zeros
        self._resolve_indices = target.token_buffer.capture_resolving(load_config.kernels, self.indices)

    def upload(self, rows: list[int]) -> Tensor:
        """The indices on the device. They are valid until the next call."""
        self._staging.host["rows"].fill(0)
        self._staging.host["rows"][: len(rows)] = rows
        self._staging.send()
        if min(rows, default=0) < 0:
            self._resolve_indices()
        return self.indices[: len(rows)]

    def gather(self, source: Tensor, rows: list[int], out: Tensor) -> Tensor:
        """Fills the first rows of `out`, and returns them."""
        return torch.index_select(source, 0, self.upload(rows), out=out[: len(rows)])


class DraftVocabSampler:
    """Samples from logits over a head's draft vocabulary, which is a subset of the target's.

    The sampling noise depends on a token's id. So the logits are first scattered to the target's ids, and the head then
    draws the same noise as the target will.
    """

    def __init__(self, target_ids: Tensor, target: TargetModel) -> None:
        self._kernels = target.model.load_config.kernels
        self._vocab_size = target.model.vocab_size
        device = self._kernels.device
        max_num_logits = self._kernels.padded_size(target.limits.max_num_logits)

        self._target_ids = target_ids.to(device, copy=True)
        self._staging = StagingBuffer(device, **staging_sizes(max_num_logits))
        self._noise_shifter = NoiseShifter(self._kernels, target.token_buffer, self._staging)
        self.logits = torch.full((max_num_logits, target.model.logits_width), -torch.inf, device=device)
        self._tokens = torch.zeros(max_num_logits, NUM_CHILDREN, dtype=torch.int32, device=device)
        self._probs = torch.zeros(max_num_logits, NUM_CHILDREN, device=device)
        self._graphs = BucketedGraphs(self._kernels, self._launch, max_num_logits)
        self._truncation = DraftTruncation(self._kernels, self.logits, self._vocab_size, self._launch)

    def set_target_ids(self, target_ids: Tensor) -> None:
        """Changes to another draft vocabulary of the same size."""
        self._target_ids.copy_(target_ids)
        self.logits.fill_(-torch.inf)

    def warm(self) -> None:
        self._graphs.warm()
        self._truncation.warm()

    def sample(
        self, draft_logits: Tensor, positions: list[tuple[Sequence, int]], shifts: dict[int, PositionShift]
    ) -> tuple[Tensor, Tensor]:
        """Returns the best tokens for each position and their probabilities, each [positions, NUM_CHILDREN]."""
        num_rows = len(positions)
        self.logits[:num_rows].index_copy_(1, self._target_ids, draft_logits[:num_rows, : len(self._target_ids)])
        write_sampling_metadata(self._staging, positions)
        self._staging.send()
        self._noise_shifter.apply(positions, shifts)
        if not self._truncation.sample_if_needed(positions):
            self._graphs(num_rows)
        return self._tokens[:num_rows], self._probs[:num_rows]

    def _launch(self, num_rows: int) -> None:
        metadata = device_sampling_metadata(self._staging, num_rows)
        logits = self.logits[:num_rows]
        self._kernels.sample(logits, self._vocab_size, metadata, self._tokens[:num_rows], self._probs[:num_rows])


def warm_and_time(run: Callable[[int], object], max_rows: int, target: TargetModel) -> Callable[[int], float]:
    """Calls `run` with each bucket size up to `max_rows`. Returns its time in seconds for any number of rows.

    A back end that pads nothing has too many sizes, so it gets only the powers of two.
    """

    def time_once(num_rows: int) -> float:
        started = time.perf_counter()
        run(num_rows)
        target.token_buffer.peek()  # Wait for the device, without ending a step that may be in flight.
        return time.perf_counter() - started

    padded_size = target.model.load_config.kernels.padded_size
    sizes = sorted({min(padded_size(num_rows), max_rows) for num_rows in range(1, max_rows + 1)})
    if len(sizes) == max_rows:
        sizes = sorted({min(2**power, max_rows) for power in range(max_rows.bit_length() + 1)})
    best_seconds = [min(time_once(size) for _ in range(NUM_TIMING_REPEATS)) for size in sizes]
    seconds_by_num_rows = np.interp(range(max_rows + 1), sizes, best_seconds).tolist()
    return lambda num_rows: seconds_by_num_rows[min(num_rows, max_rows)]
