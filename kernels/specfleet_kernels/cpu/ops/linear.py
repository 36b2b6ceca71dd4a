"""Multiplies rows of activations by a packed weight, or by their experts' weights, in two launches.

The first is in `staging`. In the second, each task takes a range of the weight's tiles, and multiplies every block of
rows by a tile while that tile is in the processor's cache. The tasks share out only the tiles of the experts that some
row chose.

One task sums each output along the whole of K, in order. So neither the number of rows nor the number of threads can
change its bits.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from specfleet_kernels.cpu import four_bit_microkernel, int8_microkernel, microkernel
from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit, jit_cdiv
from specfleet_kernels.cpu.four_bit_microkernel import CODES_PER_WORD, FIRST_WIDE_SCALE_TYPE, SCALE_TYPES
from specfleet_kernels.cpu.microkernel import MAX_LINEAR_ROWS, SUBTILE_COLUMNS, TILE_COLUMNS
from specfleet_kernels.cpu.ops import packing, staging
from specfleet_kernels.cpu.ops.activation import activation_tensor, join_halves
from specfleet_kernels.cpu.ops.norm import fill_norm_block, output_norm_arguments
from specfleet_kernels.cpu.ops.packing import WORD_BYTES
from specfleet_kernels.cpu.ops.staging import STAGED_PER_WORD, count_pairs, find_pair, split_evenly
from specfleet_kernels.cpu.simd import (
    LANES,
    BF16Ptr,
    BytePtr,
    F32Ptr,
    I32Ptr,
    fma,
    is_given,
    load,
    ptr_add,
    ptr_cast,
    splat,
    store,
)
from specfleet_kernels.interface import WEIGHT_SCALE_BLOCK, DeferredNorm, ExpertRouting, PackedWeight
from specfleet_kernels.math_utils import cdiv

# Scratch memory holds a block's accumulators, and the partial sums of one scale block.
ACCUMULATOR_FLOATS = 2 * MAX_LINEAR_ROWS * TILE_COLUMNS
MIN_TASK_BYTES = 1 << 20
MAX_TASKS_PER_THREAD = 8
_FP8_PER_STEP = WORD_BYTES


class _Weight(NamedTuple):
    """The pointers are to the first tile, and null for what the weight lacks."""

    data: Any
    scales: Any
    num_scale_blocks: int
    group_scales: Any
    zero_points: Any
    scale_type: int
    block_size: int
    in_features: int


class _RowBlock(NamedTuple):
    """A block of staged rows."""

    x: Any
    num_rows: int
    terms: Any  # [num_rows, num_terms]
    num_terms: int


class _Epilogue(NamedTuple):
    out: Any  # float32 [num_pairs, out_features], or bfloat16 and half as wide if there is an activation
    out_features: int
    bias: Any  # [num_experts, out_features], or null
    activation: Any  # the fields of a `GateActivation`, or null
    add: int
    norm_weight: Any  # null if there is no norm to fill
    norm_weighted: Any
    norm_square_sums: Any


def linear(
    x: Tensor | DeferredNorm,
    weight: PackedWeight,
    out: Tensor,
    staged: Tensor,
    num_threads: int,
    routing: ExpertRouting | None = None,
    add: bool = False,
    norm: DeferredNorm | None = None,
) -> list[KernelLaunch]:
    layout = staging.layout_arguments(weight, routing, len(out))
    num_experts = layout["num_experts"]
    tiles_per_expert = len(weight.data) // num_experts
    max_num_blocks = min(len(out), num_experts) if routing else cdiv(len(out), MAX_LINEAR_ROWS)
    num_tasks = choose_num_tasks(weight.data.nbytes // num_experts * max_num_blocks, num_threads)
    num_tasks = min(num_tasks, len(weight.data))

    groups = weight.groups
    multiply = _choose_kernel(weight).bind(
        grid=num_tasks,
        scratch_floats=ACCUMULATOR_FLOATS,
        staged=staged,
        **layout,
        data=weight.data,
        scales=weight.scales,
        num_scale_blocks=packing.num_scale_blocks(weight),
        group_scales=None if groups is None else groups.scales,
        zero_points=None if groups is None else groups.zero_points,
        scale_type=0 if groups is None else SCALE_TYPES.index(groups.scales.dtype),
        tiles_per_expert=tiles_per_expert,
        num_tasks=num_tasks,
        out=out,
        bias=weight.bias,
        activation=activation_tensor(weight.activation) if weight.gated else None,
        add=add,
        **output_norm_arguments(norm),
    )
    return [staging.stage(x, weight, routing, staged, num_threads), multiply]


def choose_num_tasks(num_bytes: int, num_threads: int) -> int:
    """How many ways to split the reading of this many bytes of weights."""
    tasks_per_thread = num_bytes // (num_threads * MIN_TASK_BYTES)
    return num_threads * max(1, min(MAX_TASKS_PER_THREAD, tasks_per_thread))


def _choose_kernel(weight: PackedWeight) -> CpuKernel:
    if weight.smoothing is not None:
        return _int8_linear_kernel
    return _linear_kernel if weight.groups is None else _four_bit_linear_kernel


def _make_kernel(name: str, is_four_bit: bool = False, is_int8: bool = False) -> CpuKernel:
    """4-bit and INT8 weights have kernels of their own, so that other models do not wait for those to compile."""

    def kernel(
        task: int,
        acc: F32Ptr,
        staged: F32Ptr,
        expert_num_pairs: I32Ptr,
        expert_pairs: I32Ptr,
        num_experts: int,
        num_rows: int,
        num_pairs: int,
        in_features: int,
        row_words: int,
        weight_bits: int,
        block_size: int,
        num_block_terms: int,
        data: BytePtr,
        scales: F32Ptr,
        num_scale_blocks: int,
        group_scales: BytePtr,
        zero_points: BytePtr,
        scale_type: int,
        tiles_per_expert: int,
        num_tasks: int,
        out: F32Ptr,
        bias: F32Ptr,
        activation: F32Ptr,
        add: int,
        norm_weight: F32Ptr,
        norm_weighted: BF16Ptr,
        norm_square_sums: F32Ptr,
        fills_norm: int,
    ) -> None:
        weight = _Weight(data, scales, num_scale_blocks, group_scales, zero_points, scale_type, block_size, in_features)
        width = tiles_per_expert * TILE_COLUMNS
        epilogue = _Epilogue(out, width, bias, activation, add, norm_weight, norm_weighted, norm_square_sums)
        row_factors = ptr_add(staged, num_pairs * row_words)
        block_terms = ptr_add(row_factors, num_pairs)

        num_active_tiles = 0
        for expert in range(num_experts):
            if count_pairs(expert_num_pairs, expert, num_rows):
                num_active_tiles += tiles_per_expert
        # `first_tile` is kept relative to the current expert's tiles, so it goes negative once the task has begun.
        first_tile, task_tiles = split_evenly(num_active_tiles, num_tasks, task)

        expert_start = 0  # the expert's first staged row
        for expert in range(num_experts):
            expert_rows = count_pairs(expert_num_pairs, expert, num_rows)
            if expert_rows == 0:
                continue
            num_blocks = jit_cdiv(expert_rows, MAX_LINEAR_ROWS)
            for tile in range(max(first_tile, 0), min(first_tile + task_tiles, tiles_per_expert)):
                for block in range(num_blocks):
                    block_start, block_rows = split_evenly(expert_rows, num_blocks, block)
                    first_row = expert_start + block_start
                    x = ptr_add(staged, first_row * row_words)
                    rows = _RowBlock(x, block_rows, ptr_add(block_terms, first_row * num_block_terms), num_block_terms)
                    if is_int8:
                        _multiply_int8_tile(rows, weight, expert * tiles_per_expert + tile, acc)
                    elif is_four_bit:
                        _multiply_four_bit_tile(rows, weight, expert * tiles_per_expert + tile, acc)
                    else:
                        _multiply_tile(rows, weight, expert * tiles_per_expert + tile, acc)
                    for i in range(block_rows):
                        pair = find_pair(expert_pairs, expert, num_rows, block_start + i)
                        sums = ptr_add(acc, i * TILE_COLUMNS)
                        _finish_row(sums, row_factors[first_row + i], epilogue, expert, pair, tile)
            first_tile -= tiles_per_expert
            expert_start += expert_rows

    kernel.__qualname__ = name  # numba names its cache's files after this.
    return CpuKernel(kernel)


_linear_kernel = _make_kernel("_linear_kernel")
_four_bit_linear_kernel = _make_kernel("_four_bit_linear_kernel", is_four_bit=True)
_int8_linear_kernel = _make_kernel("_int8_linear_kernel", is_int8=True)


@jit
def _clear(sums: F32Ptr, num_rows: int) -> None:
    for i in range(0, num_rows * TILE_COLUMNS, LANES):
        store(sums, i, splat(0.0))


@jit
def _multiply_tile(rows: _RowBlock, weight: _Weight, tile: int, acc: F32Ptr) -> None:
    """Multiplies a block of rows by one tile, into the first [num_rows, TILE_COLUMNS] floats of `acc`."""
    num_steps = weight.in_features // (_FP8_PER_STEP if weight.num_scale_blocks else 2)
    tile_weights = ptr_add(weight.data, tile * num_steps * TILE_COLUMNS * WORD_BYTES)
    _clear(acc, rows.num_rows)
    if weight.num_scale_blocks == 0:
        microkernel.weight_matmul_bf16(rows.num_rows, num_steps, tile_weights, num_steps, rows.x, acc)
        return

    # Each scale block is summed from zero, and then added times its scales.
    num_outputs = rows.num_rows * TILE_COLUMNS
    partial = ptr_add(acc, num_outputs)
    num_partial_sums = max(weight.num_scale_blocks, rows.num_terms)
    steps_per_block = WEIGHT_SCALE_BLOCK // _FP8_PER_STEP if num_partial_sums > 1 else num_steps
    for scale_block in range(num_partial_sums):
        _clear(partial, rows.num_rows)
        first_step = scale_block * steps_per_block
        block_steps = min(steps_per_block, num_steps - first_step)
        block_x = ptr_add(rows.x, first_step * _FP8_PER_STEP * rows.num_rows // STAGED_PER_WORD)
        block_weights = ptr_add(tile_weights, first_step * SUBTILE_COLUMNS * WORD_BYTES)
        microkernel.weight_matmul_fp8(rows.num_rows, block_steps, block_weights, num_steps, block_x, partial)

        if rows.num_terms:
            for i in range(0, num_outputs, LANES):
                input_scale = rows.terms[i // TILE_COLUMNS * rows.num_terms + scale_block]
                store(partial, i, load(partial, i) * input_scale)

        weight_block = scale_block if weight.num_scale_blocks > 1 else 0
        block_scales = ptr_add(weight.scales, (tile * weight.num_scale_blocks + weight_block) * TILE_COLUMNS)
        for i in range(0, num_outputs, LANES):
            store(acc, i, fma(load(partial, i), load(block_scales, i % TILE_COLUMNS), load(acc, i)))


@jit
def _multiply_four_bit_tile(rows: _RowBlock, weight: _Weight, tile: int, acc: F32Ptr) -> None:
    num_steps = weight.in_features // CODES_PER_WORD
    first_scale = tile * jit_cdiv(weight.in_features, weight.block_size) * TILE_COLUMNS
    scale_bytes = 2 if weight.scale_type >= FIRST_WIDE_SCALE_TYPE else 1
    _clear(acc, rows.num_rows)
    four_bit_microkernel.weight_matmul(
        rows.num_rows,
        num_steps,
        weight.block_size // CODES_PER_WORD,
        weight.scale_type,
        ptr_add(weight.data, tile * num_steps * TILE_COLUMNS * WORD_BYTES),
        ptr_add(weight.group_scales, first_scale * scale_bytes),
        ptr_add(weight.zero_points, first_scale if is_given(weight.zero_points) else 0),
        rows.x,
        rows.terms,
        acc,
    )
    for i in range(0, rows.num_rows * TILE_COLUMNS, LANES):
        store(acc, i, load(acc, i) * load(weight.scales, tile * TILE_COLUMNS + i % TILE_COLUMNS))


@jit
def _multiply_int8_tile(rows: _RowBlock, weight: _Weight, tile: int, acc: F32Ptr) -> None:
    codes = ptr_add(weight.data, tile * weight.in_features * TILE_COLUMNS)
    first_scale = tile * jit_cdiv(weight.in_features, weight.block_size) * TILE_COLUMNS
    scales = ptr_add(ptr_cast(weight.scales, np.uint16), first_scale)
    _clear(acc, rows.num_rows)
    int8_microkernel.weight_matmul(rows.num_rows, weight.in_features // WORD_BYTES, codes, scales, rows.x, acc)


@jit
def _finish_row(sums: F32Ptr, row_factor: float, epilogue: _Epilogue, expert: int, pair: int, tile: int) -> None:
    """Turns one row of a tile's sums into its part of the result."""
    half = TILE_COLUMNS // 2
    is_gated = is_given(epilogue.activation)
    for i in range(0, TILE_COLUMNS, LANES):
        result = load(sums, i) * row_factor
        if is_given(epilogue.bias):
            feature = tile * TILE_COLUMNS + i
            if is_gated:
                feature = i // half * (epilogue.out_features // 2) + tile * half + i % half
            result = result + load(epilogue.bias, expert * epilogue.out_features + feature)
        store(sums, i, result)

    offset = pair * epilogue.out_features + tile * TILE_COLUMNS
    if is_gated:
        _activate(sums, epilogue.activation, ptr_add(ptr_cast(epilogue.out, np.uint16), offset // 2))
        return
    out = ptr_add(epilogue.out, offset)
    for i in range(0, TILE_COLUMNS, LANES):
        store(out, i, load(sums, i) + load(out, i) if epilogue.add else load(sums, i))
    if is_given(epilogue.norm_weight):
        norm_weight = ptr_add(epilogue.norm_weight, tile * TILE_COLUMNS)
        fill_norm_block(out, norm_weight, epilogue.norm_weighted, epilogue.norm_square_sums, offset)


@jit
def _activate(sums: F32Ptr, activation: F32Ptr, out: BF16Ptr) -> None:
    for i in range(0, TILE_COLUMNS // 2, LANES):
        store(out, i, join_halves(load(sums, i), load(sums, TILE_COLUMNS // 2 + i), activation))
