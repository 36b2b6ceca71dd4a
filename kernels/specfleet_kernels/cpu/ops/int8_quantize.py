"""Quantization to INT8, as `specfleet_kernels.int8` defines it: of weights as they are packed, and of staged rows."""

from typing import Any

import numpy as np
from torch import Tensor

from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit, jit_cdiv
from specfleet_kernels.cpu.int8_microkernel import (
    CODE_OFFSET,
    CODES_PER_STEP,
    FIRST_SUM_WORD,
    RECORD_WORDS,
    SCALE_WORD,
)
from specfleet_kernels.cpu.microkernel import FP8_ORDER, HAS_VNNI, SUBTILE_COLUMNS
from specfleet_kernels.cpu.simd import (
    LANES,
    BF16Ptr,
    F32Ptr,
    I32Ptr,
    Vec,
    absolute,
    load,
    maximum,
    permutation,
    ptr_add,
    ptr_cast,
    reduce_max,
    reduce_sum,
    splat,
    store,
    to_bits,
)
from specfleet_kernels.cpu.vector_math import ROUNDING_BIAS, hadamard_block
from specfleet_kernels.int8 import GROUP_SIZE, MAX_CODE, MIN_SCALE, WEIGHT_SCALE_MARGIN
from specfleet_kernels.interface import KV_SCALE_BLOCK, WIDTH_ALIGNMENT

_even_then_odd = permutation(FP8_ORDER)


def pack_weight(
    matrix: Tensor, smoothing: Tensor, feature_order: Tensor, codes: Tensor, scales: Tensor
) -> KernelLaunch:
    out_features, in_features = matrix.shape
    return _pack_weight_kernel.bind(
        grid=out_features // SUBTILE_COLUMNS,
        scratch_floats=GROUP_SIZE + GROUP_SIZE // CODES_PER_STEP,
        matrix=matrix,
        factors=smoothing.reciprocal(),
        feature_order=feature_order,
        codes=codes,
        scales=scales,
        in_features=in_features,
    )


@CpuKernel
def _pack_weight_kernel(
    subtile: int,
    scratch: F32Ptr,
    matrix: BF16Ptr,
    factors: F32Ptr,
    feature_order: I32Ptr,
    codes: I32Ptr,  # [num_subtiles, num_steps, SUBTILE_COLUMNS]
    scales: BF16Ptr,  # [num_subtiles, num_groups, SUBTILE_COLUMNS]
    in_features: int,
) -> None:
    words = ptr_cast(ptr_add(scratch, GROUP_SIZE), np.int32)
    num_groups = jit_cdiv(in_features, GROUP_SIZE)
    for column in range(SUBTILE_COLUMNS):
        row = ptr_add(matrix, feature_order[subtile * SUBTILE_COLUMNS + column] * in_features)
        for group in range(num_groups):
            start = group * GROUP_SIZE
            count = min(GROUP_SIZE, in_features - start)
            largest = _rotate_group(ptr_add(row, start), ptr_add(factors, start), count, scratch)

            # A scale is rounded to bfloat16 by storing it.
            rounded_scale = ptr_cast(words, np.uint16)
            store(rounded_scale, 0, splat(_scale_for(largest / np.float32(count))) * WEIGHT_SCALE_MARGIN)
            scales[(subtile * num_groups + group) * SUBTILE_COLUMNS + column] = rounded_scale[0]
            multiplier = splat(1 / count) / load(rounded_scale, 0)

            for i in range(0, count, LANES):
                store(
                    ptr_cast(words, np.uint8), i, to_bits(load(scratch, i) * multiplier + ROUNDING_BIAS) + CODE_OFFSET
                )
            first_step = (subtile * in_features + start) // CODES_PER_STEP
            for step in range(count // CODES_PER_STEP):
                codes[(first_step + step) * SUBTILE_COLUMNS + column] = words[step]


@jit
def stage_row(
    x: BF16Ptr, smoothing: F32Ptr, in_features: int, scratch: F32Ptr, records: F32Ptr, block_rows: int
) -> None:
    """Fills one row's records, the first of which is at `records`. `scratch` holds a group of floats."""
    for start in range(0, in_features, GROUP_SIZE):
        count = min(GROUP_SIZE, in_features - start)
        scale = _scale_for(_rotate_group(ptr_add(x, start), ptr_add(smoothing, start), count, scratch))
        fill_record(scratch, count, scale, ptr_add(records, start // GROUP_SIZE * block_rows * RECORD_WORDS))


@jit
def fill_record(x: F32Ptr, count: int, scale: float, record: F32Ptr) -> None:
    multiplier = np.float32(1) / scale
    code_sums = splat(0.0)
    for i in range(0, count, LANES):
        biased = load(x, i) * multiplier + ROUNDING_BIAS
        code_sums = code_sums + (biased - ROUNDING_BIAS)
        store_codes(record, i, biased)
    record[SCALE_WORD] = scale
    ptr_cast(record, np.int32)[FIRST_SUM_WORD] = -CODE_OFFSET * np.int32(reduce_sum(code_sums))


@jit
def block_scale(x: F32Ptr) -> Any:
    """The scale of `KV_SCALE_BLOCK` elements."""
    maxima = absolute(load(x, 0))
    for i in range(LANES, KV_SCALE_BLOCK, LANES):
        maxima = maximum(maxima, absolute(load(x, i)))
    return _scale_for(reduce_max(maxima))


@jit
def store_codes(record: F32Ptr, index: int, biased: Vec) -> None:
    """The codes are in the low bits of `biased`."""
    if HAS_VNNI:
        store(ptr_cast(record, np.uint8), index, to_bits(biased))
    else:
        store(ptr_cast(record, np.int16), index, to_bits(_even_then_odd(biased)))


@jit
def _scale_for(largest: float) -> Any:
    return largest * np.float32(1 / MAX_CODE) + np.float32(MIN_SCALE)


@jit
def _rotate_group(x: BF16Ptr, factors: F32Ptr, count: int, out: F32Ptr) -> Any:
    """Smooths and transforms one group. Returns its largest magnitude, which is NaN if any input is."""
    low = _rotate_half(x, factors)
    maxima = splat(0.0)
    if count == WIDTH_ALIGNMENT:
        for i in range(len(low)):
            store(out, i * LANES, low[i])
            maxima = maximum(maxima, absolute(low[i]))
        return reduce_max(maxima)

    high = _rotate_half(ptr_add(x, WIDTH_ALIGNMENT), ptr_add(factors, WIDTH_ALIGNMENT))
    for i in range(len(low)):
        store(out, i * LANES, low[i] + high[i])
        store(out, WIDTH_ALIGNMENT + i * LANES, low[i] - high[i])
        maxima = maximum(maxima, absolute(low[i]) + absolute(high[i]))  # This is the larger of the two.
    return reduce_max(maxima)


@jit
def _rotate_half(x: BF16Ptr, factors: F32Ptr) -> tuple[Vec, Vec, Vec, Vec]:
    return hadamard_block(
        load(x, 0) * load(factors, 0),
        load(x, LANES) * load(factors, LANES),
        load(x, 2 * LANES) * load(factors, 2 * LANES),
        load(x, 3 * LANES) * load(factors, 3 * LANES),
    )
