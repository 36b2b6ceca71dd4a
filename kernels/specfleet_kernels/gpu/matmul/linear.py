"""Multiplies activations [M, K] by a weight [N, K]. The grid is (blocks of M, blocks of N, splits of K).

The weight is the tensor cores' left operand. So every tiling uses the same instruction (Hopper's needs 64 rows on the
left). For BF16 activations, a quantised weight is decoded in the registers that feed it.

K is split by the weight's shape alone. Each split is summed from zero, and the splits are added in order. When few rows
would leave the GPU short of work, each split has its own program, and the last one to finish adds them. Otherwise one
program takes all the splits in turn. Both ways give the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.gpu.launcher import TritonLauncher, pdl_trigger, pdl_wait, prefetch_l2
from specfleet_kernels.gpu.matmul.activations import round_output
from specfleet_kernels.gpu.matmul.epilogue import add_bias, load_scales, output_offsets, store_activated
from specfleet_kernels.gpu.matmul.operands import accumulate_step, prepare_operands
from specfleet_kernels.gpu.matmul.packing import TILE_N, first_steps_of_tiles, prefetch_weights, weight_pointers
from specfleet_kernels.gpu.matmul.tiling import (
    MAX_K_SPLITS,
    choose_register_limit,
    choose_steps_per_split,
    choose_tiling,
)
from specfleet_kernels.gpu.norm import fill_norm, inverse_rms, norm_tensors
from specfleet_kernels.interface import DeferredNorm, PackedWeight

PREFETCHED_STEPS = tl.constexpr(4)  # For a few hundred programs that is about 12 MiB, a quarter of an H100's L2 cache.
MAX_EPILOGUE_SIZE = tl.constexpr(128 * 128)  # A larger tile is finished in quarters, or it would spill registers.
MAX_UNROLLED_TILE_SIZE = tl.constexpr(32 * 64)
_MAX_K_SPLITS = tl.constexpr(MAX_K_SPLITS)


def linear(
    launcher: TritonLauncher,
    x: Tensor | DeferredNorm,
    weight: PackedWeight,
    out: Tensor,
    add: bool,
    norm: DeferredNorm | None,
) -> None:
    num_rows = len(x.weighted if isinstance(x, DeferredNorm) else x)
    num_n_tiles, num_k_steps = weight.data.shape[:2]
    out_features = num_n_tiles * TILE_N.value
    steps_per_split = choose_steps_per_split(num_n_tiles, num_k_steps)
    num_splits = triton.cdiv(num_k_steps, steps_per_split)
    tiling = choose_tiling(num_rows, weight, num_splits, launcher.arch)

    programs_per_tile = num_splits if tiling.split_k else 1
    num_partial_sums = 0
    if programs_per_tile > 1:
        num_partial_sums = tiling.num_tiles(num_rows, out_features) * num_splits * tiling.block_m * tiling.block_n

    # Programs that read the same weights are adjacent, so they start together and share them through the L2 cache.
    grid = (triton.cdiv(num_rows, tiling.block_m), triton.cdiv(out_features, tiling.block_n), programs_per_tile)
    operands, rounded_output = prepare_operands(
        launcher, x, weight, out, tiling.block_m, grid[0], num_partial_sums, norm
    )
    launcher(
        _linear_kernel,
        grid,
        **operands,
        norm=norm_tensors(launcher, norm),
        scratch=launcher.scratch,
        counters=launcher.counters,
        M=num_rows,
        N=out_features,
        steps_per_split=steps_per_split,
        add=int(add),
        fills_norm=int(norm is not None),
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        SPLIT_K=tiling.split_k,
        LOOPS_OVER_SPLITS=tiling.loops_over_splits,
        NUM_STAGES=tiling.num_stages,
        num_warps=tiling.num_warps,
        maxnreg=choose_register_limit(weight, launcher.arch),
    )
    launcher.handover = rounded_output


@triton.jit(do_not_specialize=["M", "steps_per_split", "completes_norm", "gated", "rounds_output", "add", "fills_norm"])
def _linear_kernel(
    x: tl.tensor,  # bfloat16 [M, K], or the bytes from `quantize_activations`
    x_scales: tl.tensor,  # the scales of those bytes, or None
    square_sums: tl.tensor,
    norm_width: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    channel_scales: tl.tensor,  # [N], or None
    block_scales: tl.tensor,  # [num_k_steps, N], or None
    group_scales: tl.tensor,  # words, for a 4-bit weight
    zero_points: tl.tensor,
    bias: tl.tensor,  # [N], or None
    activation: tl.tuple,
    rounding: tl.tuple,  # see `round_output`
    out: tl.tensor,  # float32 [M, N]
    gated_out: tl.tensor,  # bfloat16 [M, N // 2]
    norm: tl.tuple,
    scratch: tl.tensor,
    counters: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    steps_per_split: tl.tensor,
    completes_norm: tl.tensor,
    gated: tl.tensor,
    rounds_output: tl.tensor,
    add: tl.tensor,
    fills_norm: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    LOOPS_OVER_SPLITS: tl.constexpr,
    FP8_ACTIVATIONS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    # The epilogue's constants are prefetched, since nothing would hide a wait for them at the end.
    n_start = tl.program_id(1) * BLOCK_N
    num_bytes = 4 * tl.minimum(N - n_start, BLOCK_N)
    prefetch_l2(norm[0] + n_start, num_bytes * fills_norm, ARCH)
    if channel_scales is not None:
        prefetch_l2(channel_scales + n_start, num_bytes, ARCH)

    # Memory would idle while the previous kernel ends, so the first weights are fetched meanwhile.
    num_k_steps = (K + BLOCK_K - 1) // BLOCK_K
    if tl.program_id(0) == 0:
        own_step = tl.program_id(2) * steps_per_split
        num_steps = tl.minimum(num_k_steps - own_step, PREFETCHED_STEPS)
        prefetch_weights(weight, N // TILE_N, num_k_steps, own_step, num_steps, BLOCK_N, ARCH)

    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    weight = weight_pointers(weight, N // TILE_N, num_k_steps, BLOCK_N, ARCH)
    groups = (first_steps_of_tiles(N // TILE_N, num_k_steps, BLOCK_N), group_scales, zero_points)

    pdl_wait(ARCH)
    result = tl.full((BLOCK_N, BLOCK_M), 0, tl.float32)
    for split in tl.range(tl.cdiv(num_k_steps, steps_per_split) if LOOPS_OVER_SPLITS else 1, num_stages=1):
        first_step = (tl.program_id(2) + split) * steps_per_split
        acc = tl.full((BLOCK_N, BLOCK_M), 0, tl.float32)
        for k_step in tl.range(
            first_step, tl.minimum(first_step + steps_per_split, num_k_steps), num_stages=NUM_STAGES
        ):
            acc = accumulate_step(
                acc,
                k_step,
                x,
                x_scales,
                rows,
                M,
                K,
                weight,
                block_scales,
                groups,
                N,
                BLOCK_K,
                GROUP_SIZE,
                SCALE_TYPE,
                FP8_ACTIVATIONS,
                ARCH,
            )
        result += acc
    # Any sooner, and the next kernel's programs would crowd onto the few SMs that have room.
    pdl_trigger(ARCH)

    result = tl.trans(result)  # [BLOCK_M, BLOCK_N]
    is_complete = True
    if SPLIT_K:  # noqa: SIM102 (This one is decided when compiling.)
        if tl.num_programs(2) > 1:
            result, is_complete = _reduce_splits(result, scratch, counters, rows, M)

    # An early return would cost several trips through shared memory, since Triton carries no layout across one.
    if is_complete:
        if BLOCK_M * BLOCK_N > MAX_EPILOGUE_SIZE:
            top, bottom = _halve_rows(result)
            parts = _halve_rows(top) + _halve_rows(bottom)
        else:
            parts = (result,)
        for index in tl.static_range(len(parts)):
            part = parts[index]
            part_rows = tl.program_id(0) * BLOCK_M + index * part.shape[0] + tl.arange(0, part.shape[0])
            if channel_scales is not None:
                part *= load_scales(channel_scales, N, BLOCK_N)[None, :]
            if completes_norm != 0:
                part *= inverse_rms(square_sums, part_rows, M, norm_width, eps)
            if bias is not None:
                part = add_bias(part, bias, gated, N)
            if gated != 0:
                store_activated(part, activation, gated_out, part_rows, M, N)
            else:
                _add_and_store(part, out, norm, part_rows, M, N, add, fills_norm)
        if rounding is not None:
            round_output(rounding, rounds_output, rows, M, N, gated, BLOCK_N, ARCH)


@triton.jit
def _halve_rows(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    halves = tl.reshape(tile, (2, tile.shape[0] // 2, tile.shape[1]))
    return tl.split(tl.permute(halves, (1, 2, 0)))


@triton.jit
def _add_and_store(
    result: tl.tensor,
    out: tl.tensor,
    norm: tl.tuple,
    rows: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    add: tl.tensor,
    fills_norm: tl.tensor,
) -> None:
    offsets, mask = output_offsets(result, rows, M, N)
    if add != 0:
        result += tl.load(out + offsets, mask=mask)
    tl.store(out + offsets, result, mask=mask)
    if fills_norm != 0:
        fill_norm(result, norm, rows, M, N)


@triton.jit
def _reduce_splits(
    partial: tl.tensor, scratch: tl.tensor, counters: tl.tensor, rows: tl.tensor, M: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Stores this program's split of a tile. The last program to do so gets the sum of all the splits, and True."""
    tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    num_splits = tl.num_programs(2)
    block_m: tl.constexpr = partial.shape[0]
    block_n: tl.constexpr = partial.shape[1]
    tile_size: tl.constexpr = block_m * block_n
    scratch += tile * num_splits * tile_size + tl.arange(0, block_m)[:, None] * block_n + tl.arange(0, block_n)
    split_pointers = scratch + tl.program_id(2) * tile_size
    tl.store(split_pointers, partial, mask=rows[:, None] < M)

    tl.debug_barrier()  # One thread counts, and its release must cover the stores of all.
    is_last = tl.atomic_add(counters + tile, 1, sem="acq_rel") == num_splits - 1
    total = tl.full(partial.shape, 0, tl.float32)
    if is_last:
        tl.store(counters + tile, 0)
        # A small tile asks for all its splits at once. A large one has only the registers for one at a time.
        unroll: tl.constexpr = _MAX_K_SPLITS if tile_size <= MAX_UNROLLED_TILE_SIZE else 1
        for split in tl.range(unroll if unroll > 1 else num_splits, num_stages=1, loop_unroll_factor=unroll):
            mask = rows[:, None] < tl.where(split < num_splits, M, 0)
            # Other SMs wrote these, so the load must bypass this one's L1 cache.
            total += tl.load(scratch + split * tile_size, mask=mask, other=0.0, cache_modifier=".cg")
    return total, is_last
