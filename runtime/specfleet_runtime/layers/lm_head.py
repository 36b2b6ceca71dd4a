"""The final norm and the projection to logits, split over tensor ranks by token id.

A few inputs of the head are far larger than the rest, and the error from quantising their weights would outweigh that
of all the layers. So when we quantise the head to FP8, calibration finds the inputs that matter most, and a second,
thin product adds back what rounding took from their weights. INT8 smooths those inputs instead, as in any layer.
"""

from copy import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from specfleet_kernels.interface import WIDTH_ALIGNMENT, DeferredNorm
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.layers.buffers import ScratchBuffer, SharedBuffers
from specfleet_runtime.layers.embedding import local_token_ids
from specfleet_runtime.layers.linear import CalibratedLinear, Linear
from specfleet_runtime.layers.norm import RMSNorm, read_norm_weight
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import pad, padded_width, slice_with_padding
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.weight_spec import INPUT_AXIS, OUTPUT_AXIS, LinearSpec, MatrixSpec, TensorSplit

FINAL_NORM = "model.norm"
NUM_CORRECTED_INPUTS = WIDTH_ALIGNMENT
NUM_SAMPLED_ROWS = 512  # of the matrix, from which the size of each input's weights is estimated


@dataclass(frozen=True)
class LMHeadConfig:
    vocab_size: int
    hidden_size: int
    rms_norm_eps: float
    logits_multiplier: float = 1.0
    zero_centered_norm: bool = False  # If so, the final norm multiplies by 1 + weight.
    soft_cap: float | None = None  # If given, the logits become `soft_cap * tanh(logits / soft_cap)`.

    def matrix(self, name: str, split: TensorSplit) -> MatrixSpec:
        token_ids = local_token_ids(self.vocab_size, split)
        return MatrixSpec(name, self.vocab_size, self.hidden_size, split_axis=OUTPUT_AXIS, local_range=token_ids)

    def read_norm_weight(self, checkpoint: Checkpoint) -> Tensor:
        """What the final norm multiplies by, in float32, for heads that take the model's last hidden state."""
        weight = checkpoint.read(f"{FINAL_NORM}.weight", (self.hidden_size,)).float()
        return weight + 1 if self.zero_centered_norm else weight

    def selection_shape(self) -> tuple[int, int]:
        """Of the BF16 matrix that picks the corrected inputs out of a row."""
        return NUM_CORRECTED_INPUTS, padded_width(self.hidden_size)

    def correction_shape(self, split: TensorSplit) -> tuple[int, int]:
        """Of the quantised matrix that holds the rounding errors of those inputs' weights."""
        return len(local_token_ids(self.vocab_size, split)), NUM_CORRECTED_INPUTS


class RoundingCorrection:
    """The second, thin product."""

    def __init__(self, loader: WeightLoader, buffers: SharedBuffers, selection: Tensor, errors: Tensor) -> None:
        self._select = Linear(loader.kernels, loader.fuse([BF16.wrap(selection)]))
        self._multiply = Linear.from_tensor(loader, errors)
        self._selected = buffers.get("selected inputs", NUM_CORRECTED_INPUTS)
        # A product can fill a norm's `weighted` rows as it runs. With weights of 1, those are its output in BF16.
        self._to_bfloat16 = RMSNorm(torch.ones(NUM_CORRECTED_INPUTS), 0.0, buffers, buffer_name="selected inputs")

    def add_to(self, logits: Tensor, hidden_states: DeferredNorm, num_rows: int) -> None:
        selected = self._to_bfloat16(num_rows)
        self._select(hidden_states, self._selected[:num_rows], norm=selected)
        self._multiply(selected.weighted, logits, add=True)


class LMHead:
    def __init__(self, config: LMHeadConfig, loader: WeightLoader, buffers: SharedBuffers) -> None:
        self._config = config
        self._loader = loader
        self._buffers = buffers
        self._kernels = loader.kernels
        self._shard = loader.config.shard
        self._local_logits = ScratchBuffer(self._kernels.device)

        norm_weight = read_norm_weight(loader, FINAL_NORM, config.hidden_size, config.zero_centered_norm)
        self._norm = RMSNorm(norm_weight * config.logits_multiplier, config.rms_norm_eps, buffers)

        self._spec = config.matrix(loader.checkpoint.lm_head_name, loader.split)
        [matrix] = loader.read_matrices("", [self._spec])
        self._linear: Linear | CalibratedLinear
        self._chosen_scales = None
        self._correction: RoundingCorrection | None = None
        if loader.will_calibrate and matrix.target_format.smooths_inputs:
            self._linear = CalibratedLinear(loader, [matrix], LinearSpec((self._spec,)), bias=None)
        else:
            fused = loader.fuse([matrix])
            self._linear = Linear(self._kernels, fused)
            self._chosen_scales = fused.unpacked.scales if matrix.needs_quantizing else None

    def __call__(self, residual: Tensor, logits_indices: Tensor, logits: Tensor) -> None:
        if self._shard.tp_size == 1:
            self._project(residual, logits_indices, logits)
            return

        num_rows = len(logits_indices)
        local_logits = self._local_logits(num_rows, len(self._spec.local_range))
        self._project(residual, logits_indices, local_logits)
        self._shard.require_communicator().gather(local_logits, logits.view(num_rows, self._shard.tp_size, -1))

    def tied_table(self) -> Tensor | None:
        """This rank's embedding table, if the head's own weight can serve as that."""
        checkpoint = self._loader.checkpoint
        table = self._linear.as_table() if isinstance(self._linear, Linear) else None
        if table is None or not checkpoint.config.get("tie_word_embeddings"):
            return None
        if checkpoint.embeddings_name == self._spec.name:
            return table
        # Some tied checkpoints store the matrix under both names.
        embeddings, head = (checkpoint.read(f"{name}.weight") for name in (checkpoint.embeddings_name, self._spec.name))
        return table if embeddings.dtype == head.dtype and torch.equal(embeddings, head) else None

    def with_norm(self, weight: Tensor, eps: float) -> "LMHead":
        """A head that shares this one's matrices, behind the final norm of a drafter."""
        head = copy(self)
        head._norm = RMSNorm(weight * self._config.logits_multiplier, eps, self._buffers)
        return head

    def _project(self, residual: Tensor, logits_indices: Tensor, logits: Tensor) -> None:
        num_rows = len(logits_indices)
        hidden_states = self._norm(num_rows)
        self._kernels.norm(residual, hidden_states, logits_indices)
        self._linear(hidden_states, logits)
        if self._correction is not None:
            self._correction.add_to(logits, hidden_states, num_rows)
        if self._config.soft_cap is not None:
            self._kernels.soft_cap(logits, self._config.soft_cap)

    def calibrate(self, residual: Tensor) -> None:
        """`residual` is a sample of the last layer's output, on the host."""
        if isinstance(self._linear, CalibratedLinear):  # Its first call quantises it.
            rows = torch.arange(len(residual), dtype=torch.int32)
            self._project(residual, rows, torch.empty(len(rows), len(self._spec.local_range)))
            return
        if not isinstance(self._chosen_scales, Tensor):  # The head runs as it is stored.
            return

        stored = self._loader.checkpoint.read(f"{self._spec.name}.weight", self._spec.stored_matrix_shape)
        inputs = self._most_important_inputs(stored, residual)
        selection = torch.zeros(self._config.selection_shape(), dtype=torch.bfloat16)
        selection[np.arange(len(inputs)), inputs] = 1

        local_rows = slice_with_padding(stored, OUTPUT_AXIS, self._spec.local_range)
        exact = pad(local_rows[:, torch.from_numpy(inputs)]).bfloat16().float().cpu()
        rounded = self._loader.config.weight_format.round_trip(exact, self._chosen_scales.cpu())
        errors = (exact - rounded).bfloat16()
        self._correction = RoundingCorrection(self._loader, self._buffers, selection, errors)

    def _most_important_inputs(self, stored: Tensor, residual: Tensor) -> np.ndarray:
        """Ranks inputs by their mean square after the norm, times the mean square of their weights."""
        sampled_rows = stored[:: cdiv(len(stored), NUM_SAMPLED_ROWS)]
        weight_squares = np.square(pad(sampled_rows.float(), INPUT_AXIS).cpu().numpy()).mean(0)

        squares = np.square(residual.numpy())
        normalized_squares = (squares / (squares.mean(1, keepdims=True) + 1e-30)).mean(0)
        input_squares = normalized_squares * np.square(self._norm.weight.cpu().numpy())

        importance = (input_squares * weight_squares)[: self._config.hidden_size]
        return np.argsort(-importance, kind="stable")[:NUM_CORRECTED_INPUTS]
