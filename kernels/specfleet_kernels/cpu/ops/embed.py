"""The embedding lookup. A task is one row."""

import numpy as np
from torch import Tensor

from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch
from specfleet_kernels.cpu.simd import LANES, BF16Ptr, F32Ptr, I32Ptr, load, ptr_add, ptr_cast, splat, store


def embed(table: Tensor, input_ids: Tensor, out: Tensor, multiplier: float) -> KernelLaunch:
    num_rows, hidden_size = out.shape
    block_rows, block_columns = table.shape[2:] if table.dim() == 4 else (1, hidden_size)
    return _embed_kernel.bind(
        grid=num_rows,
        table=table,
        input_ids=input_ids,
        out=out,
        multiplier=float(multiplier),
        vocab_size=len(table) * block_rows,
        hidden_size=hidden_size,
        block_rows=block_rows,
        block_columns=block_columns,
    )


@CpuKernel
def _embed_kernel(
    row: int,
    scratch: F32Ptr,
    table: BF16Ptr,
    input_ids: I32Ptr,
    out: F32Ptr,
    multiplier: F32Ptr,
    vocab_size: int,
    hidden_size: int,
    block_rows: int,
    block_columns: int,
) -> None:
    token_id = input_ids[row]
    out_row = ptr_add(out, row * hidden_size)
    if token_id >= vocab_size:
        for i in range(0, hidden_size, LANES):
            store(out_row, i, splat(0.0))
        return

    # The values are gathered in the second half of the output's row, and then widened from the front.
    gathered = ptr_add(ptr_cast(out_row, np.uint16), hidden_size)
    row_in_block = token_id % block_rows
    source = ptr_add(table, (token_id - row_in_block) * hidden_size + row_in_block * block_columns)
    for first_column in range(0, hidden_size, block_columns):
        for i in range(block_columns):
            gathered[first_column + i] = source[first_column * block_rows + i]
    for i in range(0, hidden_size, LANES):
        store(gathered, i, load(gathered, i) * multiplier[0])
        store(out_row, i, load(gathered, i))
