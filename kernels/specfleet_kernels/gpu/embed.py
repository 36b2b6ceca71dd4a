"""The embedding lookup. The grid is (rows, blocks of columns)."""

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_wait_and_trigger
from specfleet_kernels.gpu.numerics import to_bfloat16

BLOCK_SIZE = 1024


def embed(launcher: TritonLauncher, table: Tensor, input_ids: Tensor, out: Tensor, multiplier: float) -> None:
    num_rows, hidden_size = out.shape
    block_rows, block_columns = table.shape[2:] if table.dim() == 4 else (1, BLOCK_SIZE)
    launcher(
        _embed_kernel,
        (num_rows, triton.cdiv(hidden_size, BLOCK_SIZE)),
        table=table,
        input_ids=input_ids,
        out=out,
        multiplier=float(multiplier),
        vocab_size=len(table) * block_rows,
        hidden_size=hidden_size,
        TABLE_BLOCK_ROWS=block_rows,
        TABLE_BLOCK_COLUMNS=block_columns,
        BLOCK_SIZE=BLOCK_SIZE,
    )


@triton.jit(do_not_specialize=["input_ids", "vocab_size"])
def _embed_kernel(
    table: tl.tensor,
    input_ids: tl.tensor,
    out: tl.tensor,
    multiplier: tl.tensor,
    vocab_size: tl.tensor,
    hidden_size: tl.tensor,
    TABLE_BLOCK_ROWS: tl.constexpr,
    TABLE_BLOCK_COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger(ARCH)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    token_id = tl.load(input_ids + row).to(tl.int64)

    row_in_block = token_id % TABLE_BLOCK_ROWS
    columns_in_block = columns % TABLE_BLOCK_COLUMNS
    source = table + (token_id - row_in_block) * hidden_size + row_in_block * TABLE_BLOCK_COLUMNS
    offsets = (columns - columns_in_block) * TABLE_BLOCK_ROWS + columns_in_block
    num_columns = tl.where(token_id < vocab_size, hidden_size, 0)
    values = tl.load(source + offsets, mask=columns < num_columns, other=0.0)
    values = to_bfloat16(values.to(tl.float32) * multiplier)
    tl.store(out + row * hidden_size + columns, values.to(tl.float32), mask=columns < hidden_size)
