"""Finds the tensors of one matrix in a checkpoint, whether it stands alone or in a stack of experts."""

from functools import cached_property

import torch
from torch import Tensor

from specfleet_api.pod import StartError
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.weight_spec import MatrixSpec

# Every format keeps a matrix's elements in a tensor with one of these suffixes.
DATA_SUFFIXES = ("weight", "weight_packed", "qweight", "blocks")


class StoredMatrix:
    """Its tensors are those of one expert, with the outputs first. They still hold all the parts of a fused matrix."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, spec: MatrixSpec) -> None:
        self.checkpoint = checkpoint
        self.prefix = prefix
        self.spec = next(filter(self._is_stored_as, spec.layouts()), spec)
        self.name = self._full_name(self.spec)
        self.shape = self.spec.stored_matrix_shape
        self.num_outputs, self.num_inputs = self.shape
        self._num_stacked = self.spec.num_experts if self.spec.is_stacked else None

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.checkpoint

    def dtype(self, suffix: str) -> torch.dtype | None:
        """None if there is no such tensor."""
        return self.checkpoint.peek(f"{self.name}.{suffix}").dtype if self.has(suffix) else None

    def read(self, suffix: str, shape: tuple[int, ...] | None = None, *dtypes: torch.dtype) -> Tensor:
        """`shape` is that of the result, and `dtypes` are the types that it may have. The tensor is memory-mapped."""
        stored_shape = shape
        if shape is not None and self._num_stacked is not None:
            stored_shape = (self._num_stacked, *(shape[::-1] if self._is_transposed else shape))
        tensor = self.checkpoint.read(f"{self.name}.{suffix}", stored_shape)
        if dtypes and tensor.dtype not in dtypes:
            raise self.error(suffix, f"is stored as {tensor.dtype}, but its format needs {dtypes[0]}")
        tensor = self._select_expert(suffix, tensor)

        adapter = self.checkpoint.adapter
        if adapter is not None and suffix == "weight" and self.spec.expert is not None:
            return adapter.merge_into_expert(self.name, tensor, self.spec)
        return tensor

    def error(self, suffix: str, cause: str) -> StartError:
        return self.checkpoint.load_error(f"{self.name}.{suffix} {cause}")

    def _select_expert(self, suffix: str, tensor: Tensor) -> Tensor:
        if self._num_stacked is None or tensor.numel() == 1:  # All the experts of a stack may share one scale.
            return tensor
        if len(tensor) != self._num_stacked:
            raise self.error(suffix, f"has the shape {list(tensor.shape)}, which is not that of a stack of its experts")
        tensor = tensor[self.spec.expert]
        return tensor.T if self._is_transposed and tensor.dim() == 2 else tensor

    def _full_name(self, spec: MatrixSpec) -> str:
        return f"{self.prefix}.{spec.name}" if self.prefix else spec.name

    def _is_stored_as(self, spec: MatrixSpec) -> bool:
        return any(f"{self._full_name(spec)}.{suffix}" in self.checkpoint for suffix in DATA_SUFFIXES)

    @cached_property
    def _is_transposed(self) -> bool:
        """transformers has changed the axes of some families' stacks, so the shape decides wherever it can."""
        if not self.has("weight"):
            return False
        last_axes = self.checkpoint.peek(f"{self.name}.weight").shape[-2:]
        if last_axes == (self.num_outputs, self.num_outputs):
            return self.spec.transposed
        return last_axes[1:] == (self.num_outputs,)
