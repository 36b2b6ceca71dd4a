"""The embedding, RMS norms and the soft cap."""

from torch import Tensor

from specfleet_kernels.interface import WIDTH_ALIGNMENT, DeferredNorm, PackedWeight


class NormOps:
    def as_table(self, weight: PackedWeight) -> Tensor:
        return weight.data.bfloat16()

    def embed(self, table: Tensor, input_ids: Tensor, out: Tensor, multiplier: float = 1.0) -> None:
        blocks = table if table.dim() == 4 else table[:, None, None]
        num_row_blocks, _, block_rows, _ = blocks.shape
        for token_id, row in zip(input_ids.tolist(), out, strict=True):
            block, row_in_block = divmod(token_id, block_rows)
            row[:] = blocks[block, :, row_in_block].flatten() * multiplier if block < num_row_blocks else 0

    def norm(self, x: Tensor, out: DeferredNorm, row_indices: Tensor | None = None) -> None:
        rows = x if row_indices is None else x[row_indices]
        for row, weighted, square_sums in zip(rows, out.weighted, out.square_sums, strict=True):
            weighted.copy_(row * out.weight)
            square_sums.copy_(row.square().view(-1, WIDTH_ALIGNMENT).sum(1))

    def add_normalized(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, scale: float = 1.0, norm: DeferredNorm | None = None
    ) -> None:
        for row, out_row in zip(x, out, strict=True):
            normalized = row * (row.square().mean() + eps).rsqrt() * weight
            out_row.copy_((out_row + normalized) * scale)
        x.zero_()
        if norm is not None:
            self.norm(out, norm)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        for row in x:
            row.copy_(cap * (row / cap).tanh())
