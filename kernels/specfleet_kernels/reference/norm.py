"""The embedding and the deferred RMSNorm."""

from torch import Tensor

from specfleet_kernels.interface import (
    WIDTH_ALIGNMENT,
    DeferredNorm,
)


class NormOps:
    def embed(self, table: Tensor, input_ids: Tensor, out: Tensor) -> None:
        out.copy_(table[input_ids])

    def norm(self, x: Tensor, out: DeferredNorm, row_indices: Tensor | None = None) -> None:
        rows = x if row_indices is None else x[row_indices]
        for row, weighted, square_sums in zip(rows, out.weighted, out.square_sums, strict=True):
            weighted.copy_(row * out.weight)
            square_sums.copy_(row.square().view(-1, WIDTH_ALIGNMENT).sum(1))
