"""The first launch of a product, which copies its rows into the order that the microkernels read.

Rows are staged by expert, and a dense product counts as one expert that has them all. An expert's rows are split evenly
into blocks of at most `MAX_LINEAR_ROWS`. The staging buffer holds three things, each with an entry for every row:

    the rows:    in_features values, or for an INT8 weight the records that `int8_microkernel` describes
    row factors: one float32, which multiplies the row's results
    block terms: with FP8 activations, a scale for each `WEIGHT_SCALE_BLOCK` inputs; with zero points, each group's sum

FP8 activations are rounded as they are staged, and then multiplied like any others. They give the GPU's arithmetic, and
no gain in speed.
"""

from typing import Any

import numpy as np
from torch import Tensor

from specfleet_kernels import int8
from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit, jit_cdiv
from specfleet_kernels.cpu.four_bit_microkernel import CODE_ORDER
from specfleet_kernels.cpu.int8_microkernel import RECORD_WORDS
from specfleet_kernels.cpu.microkernel import FP8_ORDER, FP8_PRESCALE, LINE_WORDS, MAX_LINEAR_ROWS, USE_BF16_DOT
from specfleet_kernels.cpu.ops import int8_quantize, packing
from specfleet_kernels.cpu.ops.norm import inverse_rms
from specfleet_kernels.cpu.ops.quantize import absmax_scale, round_to_fp8
from specfleet_kernels.cpu.simd import (
    LANES,
    BF16Ptr,
    F32Ptr,
    I32Ptr,
    is_given,
    load,
    permutation,
    ptr_add,
    ptr_cast,
    reduce_sum,
    splat,
    store,
)
from specfleet_kernels.interface import WEIGHT_SCALE_BLOCK, DeferredNorm, ExpertRouting, PackedWeight
from specfleet_kernels.math_utils import cdiv

STAGED_PER_WORD = 2 if USE_BF16_DOT else 1
_in_fp8_order = permutation(FP8_ORDER)
_in_code_order = permutation(CODE_ORDER)


def stage(
    x: Tensor | DeferredNorm, weight: PackedWeight, routing: ExpertRouting | None, staged: Tensor, num_threads: int
) -> KernelLaunch:
    is_norm = isinstance(x, DeferredNorm)
    rows = x.weighted if isinstance(x, DeferredNorm) else x
    layout = layout_arguments(weight, routing, len(rows))
    input_order = None if weight.groups is None else weight.groups.input_order
    num_tasks = num_threads if routing else max(cdiv(len(rows), MAX_LINEAR_ROWS), min(len(rows), num_threads))
    return _stage_kernel.bind(
        grid=num_tasks,
        scratch_floats=int8.GROUP_SIZE if input_order is None else layout["in_features"],
        x=rows,
        x_width=rows.shape[1],
        square_sums=x.square_sums if isinstance(x, DeferredNorm) else None,
        eps=float(x.eps) if isinstance(x, DeferredNorm) else None,
        pair_weights=routing.topk_weights if routing and routing.weights_on_inputs and is_norm else None,
        pairs_per_row=layout["num_pairs"] // len(rows),
        input_order=input_order,
        smoothing=weight.smoothing,
        staged=staged,
        **layout,
        num_tasks=num_tasks,
    )


def layout_arguments(weight: PackedWeight, routing: ExpertRouting | None, num_input_rows: int) -> dict[str, Any]:
    """The arguments that tell both launches how the rows are staged."""
    return {
        "expert_num_pairs": routing.expert_num_pairs if routing else None,
        "expert_pairs": routing.expert_pairs if routing else None,
        "num_experts": len(routing.expert_num_pairs) if routing else 1,
        "num_rows": len(routing.topk_ids) if routing else num_input_rows,
        "num_pairs": routing.topk_ids.numel() if routing else num_input_rows,
        "in_features": packing.in_features(weight),
        "row_words": _row_words(weight),
        "weight_bits": packing.weight_bits(weight),
        "block_size": _block_size(weight),
        "num_block_terms": _num_block_terms(weight),
    }


def num_staging_floats(weight: PackedWeight, num_rows: int) -> int:
    return num_rows * (_row_words(weight) + 1 + _num_block_terms(weight))


def _row_words(weight: PackedWeight) -> int:
    if weight.smoothing is not None:
        return cdiv(packing.in_features(weight), int8.GROUP_SIZE) * RECORD_WORDS
    return packing.in_features(weight) // STAGED_PER_WORD


def _block_size(weight: PackedWeight) -> int:
    if weight.smoothing is not None:
        return int8.GROUP_SIZE
    return WEIGHT_SCALE_BLOCK if weight.groups is None else weight.groups.group_size


def _num_block_terms(weight: PackedWeight) -> int:
    has_zero_points = weight.groups is not None and weight.groups.zero_points is not None
    return cdiv(packing.in_features(weight), _block_size(weight)) if weight.fp8_activations or has_zero_points else 0


@jit
def split_evenly(total: int, num_parts: int, part: int) -> tuple[int, int]:
    """The start and the size of one of `num_parts` nearly equal parts."""
    start = total * part // num_parts
    return start, total * (part + 1) // num_parts - start


@jit
def count_pairs(expert_num_pairs: I32Ptr, expert: int, num_rows: int) -> int:
    return expert_num_pairs[expert] if is_given(expert_num_pairs) else num_rows


@jit
def find_pair(expert_pairs: I32Ptr, expert: int, num_rows: int, index: int) -> int:
    return expert_pairs[expert * num_rows + index] if is_given(expert_pairs) else index


@CpuKernel
def _stage_kernel(
    task: int,
    scratch: BF16Ptr,
    x: BF16Ptr,  # [num_pairs // pairs_per_row, x_width]
    x_width: int,
    square_sums: F32Ptr,  # null unless `x` is a norm
    eps: F32Ptr,
    pair_weights: F32Ptr,  # [num_pairs], or null
    pairs_per_row: int,
    input_order: I32Ptr,  # [num_experts, in_features], or null
    smoothing: F32Ptr,  # [num_experts, in_features], or null unless the weight is INT8
    staged: F32Ptr,
    expert_num_pairs: I32Ptr,  # null in a dense product
    expert_pairs: I32Ptr,  # [num_experts, num_rows], and likewise
    num_experts: int,
    num_rows: int,
    num_pairs: int,
    in_features: int,
    row_words: int,
    weight_bits: int,
    block_size: int,
    num_block_terms: int,
    num_tasks: int,
) -> None:
    """A task stages an equal share of the rows."""
    row_factors = ptr_add(staged, num_pairs * row_words)
    block_terms = ptr_add(row_factors, num_pairs)
    task_start, task_rows = split_evenly(num_pairs, num_tasks, task)
    expert_start = 0  # the expert's first staged row
    for expert in range(num_experts):
        expert_rows = count_pairs(expert_num_pairs, expert, num_rows)
        num_blocks = jit_cdiv(expert_rows, MAX_LINEAR_ROWS)
        for block in range(num_blocks):
            block_start, block_rows = split_evenly(expert_rows, num_blocks, block)
            first_row = expert_start + block_start
            for i in range(max(task_start - first_row, 0), min(task_start + task_rows - first_row, block_rows)):
                pair = find_pair(expert_pairs, expert, num_rows, block_start + i)
                row = pair // pairs_per_row
                factor = inverse_rms(square_sums, row, x_width, eps[0]) if is_given(square_sums) else 1.0
                row_factors[first_row + i] = factor * pair_weights[pair] if is_given(pair_weights) else factor

                source = ptr_add(x, row * x_width)
                block_staged = ptr_add(staged, first_row * row_words)
                if is_given(smoothing):
                    factors = ptr_add(smoothing, expert * in_features)
                    records = ptr_add(block_staged, i * RECORD_WORDS)
                    int8_quantize.stage_row(
                        source, factors, in_features, ptr_cast(scratch, np.float32), records, block_rows
                    )
                    continue
                if is_given(input_order):
                    for column in range(in_features):
                        scratch[column] = source[input_order[expert * in_features + column]]
                    source = scratch
                terms = ptr_add(block_terms, (first_row + i) * num_block_terms)
                _fill_block_terms(source, in_features, weight_bits, block_size, terms, num_block_terms)
                _stage_row(source, in_features, weight_bits, terms, num_block_terms, block_staged, block_rows, i)
        expert_start += expert_rows


@jit
def _fill_block_terms(
    x: BF16Ptr, in_features: int, weight_bits: int, block_size: int, terms: F32Ptr, num_terms: int
) -> None:
    for block in range(num_terms):
        values = ptr_add(x, block * block_size)
        count = min(block_size, in_features - block * block_size)
        if weight_bits == 8:
            terms[block] = absmax_scale(values, count)
        else:
            sums = splat(0.0)
            for i in range(0, count, LANES):
                sums = sums + load(values, i)
            terms[block] = reduce_sum(sums)


@jit
def _stage_row(
    x: BF16Ptr,
    in_features: int,
    weight_bits: int,
    terms: F32Ptr,
    num_terms: int,
    staged: F32Ptr,  # the block's part
    block_rows: int,
    row_in_block: int,
) -> None:
    """Interleaves a row with the rest of its block by cache line, so that the microkernel reads them as one stream."""
    line_elements = LINE_WORDS * STAGED_PER_WORD
    for i in range(0, in_features, LANES):
        values = load(x, i)
        if weight_bits == 8:
            if num_terms:
                values = round_to_fp8(values * (np.float32(1) / terms[i // WEIGHT_SCALE_BLOCK]))
            values = _in_fp8_order(values * FP8_PRESCALE)
        elif weight_bits == 4:
            values = _in_code_order(values)
        offset = (i // line_elements * block_rows + row_in_block) * line_elements + i % line_elements
        if USE_BF16_DOT:
            store(ptr_cast(staged, np.uint16), offset, values)
        else:
            store(staged, offset, values)
