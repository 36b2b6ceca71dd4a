"""The back end that gathers the groups of comparisons, with those of the smaller operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specfleet_kernels.compared.attention import ComparedAttention
from specfleet_kernels.compared.comparison import REFERENCE, host_copy
from specfleet_kernels.compared.latent import ComparedLatent
from specfleet_kernels.compared.matmul import ComparedMatmul
from specfleet_kernels.interface import (
    AttentionMetadata,
    DeferredNorm,
    GateActivation,
    SamplingMetadata,
)
from specfleet_kernels.recurrent import GatedDeltaWeights, RecurrentState
from specfleet_kernels.reference.gated_delta import host_copy_of_states

MAX_TOKEN_MISMATCH_RATE = 0.25  # a near tie can make a row sample another token


class ComparedKernels(ComparedMatmul, ComparedAttention, ComparedLatent):
    """Implements `Kernels` by forwarding every call to a back end. The model must be loaded through it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        replay = self._backend.capture(launch)
        return lambda: launch() if self._comparing else replay()

    def embed(self, table: Tensor, input_ids: Tensor, out: Tensor, multiplier: float = 1.0) -> None:
        self._backend.embed(table, input_ids, out, multiplier)
        if self._should_compare("embed", table.dim()):
            expected = torch.empty_like(out)  # The table is too large to copy to the host.
            REFERENCE.embed(table, input_ids, expected, multiplier)
            self._record_error("embed", out, expected.cpu())

    def norm(self, x: Tensor, out: DeferredNorm, row_indices: Tensor | None = None) -> None:
        self._backend.norm(x, out, row_indices)
        if self._should_compare("norm", row_indices is None):
            self._compare_norm("norm", x if row_indices is None else x[row_indices], out)

    def add_normalized(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, scale: float = 1.0, norm: DeferredNorm | None = None
    ) -> None:
        if not self._should_compare("add_normalized", scale == 1, norm is None):
            return self._backend.add_normalized(x, weight, eps, out, scale, norm)

        expected = host_copy(out)
        REFERENCE.add_normalized(host_copy(x), weight.cpu(), eps, expected, scale)
        self._backend.add_normalized(x, weight, eps, out, scale, norm)
        self._record_error("add_normalized", out, expected)
        self._compare_norm("add_normalized", out, norm)

    def activate(self, gates: Tensor, ups: Tensor, first_column: int, activation: GateActivation, out: Tensor) -> None:
        self._backend.activate(gates, ups, first_column, activation, out)
        if self._should_compare("activate"):
            expected = host_copy(out)
            REFERENCE.activate(gates.cpu(), ups.cpu(), first_column, activation, expected)
            self._record_error("activate", out, expected)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        if not self._should_compare("soft_cap"):
            return self._backend.soft_cap(x, cap)

        expected = host_copy(x)
        REFERENCE.soft_cap(expected, cap)
        self._backend.soft_cap(x, cap)
        self._record_error("soft_cap", x, expected)

    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        weights: GatedDeltaWeights,
        metadata: AttentionMetadata,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        if not self._should_compare("gated_delta"):
            return self._backend.gated_delta(qkvz, ba, weights, metadata, state, out)

        host_metadata, host_state = host_copy_of_states(metadata, state, weights.layout)
        expected = torch.zeros(out.shape)
        REFERENCE.gated_delta(qkvz.cpu(), ba.cpu(), host_copy(weights), host_copy(host_metadata), host_state, expected)
        self._backend.gated_delta(qkvz, ba, weights, metadata, state, out)
        self._record_error("gated_delta", out, expected)

    def sample(
        self,
        logits: Tensor,
        vocab_size: int,
        sampling: SamplingMetadata,
        token_ids: Tensor,
        probs: Tensor | None = None,
    ) -> None:
        self._backend.sample(logits, vocab_size, sampling, token_ids, probs)
        if self._should_compare("sample") and logits.isfinite().all():
            expected = host_copy(token_ids)
            REFERENCE.sample(logits.cpu(), vocab_size, host_copy(sampling), expected)
            mismatch_rate = float((token_ids.cpu() != expected).float().mean())
            self._errors["sample"] = mismatch_rate / MAX_TOKEN_MISMATCH_RATE
