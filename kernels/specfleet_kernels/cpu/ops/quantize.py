"""Quantization to FP8, as `specfleet_kernels.fp8` defines it. A task is `WIDTH_ALIGNMENT` rows of a weight."""

from typing import Any

import numpy as np
from torch import Tensor

from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch, jit
from specfleet_kernels.cpu.simd import (
    LANES,
    BF16Ptr,
    BytePtr,
    F32Ptr,
    Vec,
    absolute,
    fma,
    from_bits,
    load,
    maximum,
    ptr_add,
    reduce_max,
    reduce_sum,
    splat,
    store,
    to_bits,
    where,
)
from specfleet_kernels.fp8 import MAX_VALUE, MIN_NORMAL, MIN_SCALE, NUM_SCALE_CANDIDATES
from specfleet_kernels.interface import WIDTH_ALIGNMENT

_DROPPED_BITS = 20  # FP8 keeps 3 of a float32's 23 mantissa bits.
_HALF_ULP = 1 << (_DROPPED_BITS - 1)
_REBIAS = 2.0**-120  # turns float32's exponent bias of 127 into FP8's 7


def quantize_weight(matrix: Tensor, importance: Tensor, data: Tensor, scales: Tensor) -> KernelLaunch:
    out_features, in_features = matrix.shape
    return _quantize_weight_kernel.bind(
        grid=out_features // WIDTH_ALIGNMENT,
        matrix=matrix,
        importance=importance,
        data=data,
        scales=scales,
        in_features=in_features,
    )


@CpuKernel
def _quantize_weight_kernel(
    task: int, scratch: F32Ptr, matrix: BF16Ptr, importance: F32Ptr, data: BytePtr, scales: F32Ptr, in_features: int
) -> None:
    for row in range(task * WIDTH_ALIGNMENT, (task + 1) * WIDTH_ALIGNMENT):
        x = ptr_add(matrix, row * in_features)
        scale = _search_scale(x, importance, in_features)
        scales[row] = scale
        encode_fp8(x, in_features, scale, ptr_add(data, row * in_features))


@jit
def _search_scale(x: BF16Ptr, importance: F32Ptr, count: int) -> Any:
    smallest = absmax_scale(x, count)
    best_scale = np.float32(0)
    best_error = np.inf
    for first in range(0, NUM_SCALE_CANDIDATES, 4):  # Four candidates share each load.
        candidates = (
            _candidate(smallest, first),
            _candidate(smallest, first + 1),
            _candidate(smallest, first + 2),
            _candidate(smallest, first + 3),
        )
        acc0 = acc1 = acc2 = acc3 = splat(0.0)
        for i in range(0, count, LANES):
            values = load(x, i)
            weights = load(importance, i)
            acc0 = _add_squared_error(values, candidates[0], weights, acc0)
            acc1 = _add_squared_error(values, candidates[1], weights, acc1)
            acc2 = _add_squared_error(values, candidates[2], weights, acc2)
            acc3 = _add_squared_error(values, candidates[3], weights, acc3)

        for index, acc in enumerate((acc0, acc1, acc2, acc3)):
            scale = candidates[index]
            error = np.float64(reduce_sum(acc)) * scale * scale
            if error < best_error or best_scale == 0:
                best_scale = scale
                best_error = error
    return best_scale


@jit
def _candidate(smallest: float, step: int) -> Any:
    return smallest * np.float32(1 + step / NUM_SCALE_CANDIDATES)


@jit
def _add_squared_error(x: Vec, scale: float, importance: Vec, acc: Vec) -> Vec:
    """The error is in units of the scale. Ties and subnormals are too rare or too small to matter here."""
    scaled = x * (np.float32(1) / scale)
    rounded = from_bits((to_bits(scaled) + _HALF_ULP) & -(1 << _DROPPED_BITS))
    error = scaled - rounded
    return fma(error * error, importance, acc)


@jit
def absmax_scale(x: F32Ptr | BF16Ptr, count: int) -> Any:
    """The smallest scale at which no element overflows."""
    maxima = splat(0.0)
    for i in range(0, count, LANES):
        maxima = maximum(absolute(load(x, i)), maxima)
    return max(reduce_max(maxima) * np.float32(1 / MAX_VALUE), np.float32(MIN_SCALE))


@jit
def round_to_fp8(scaled: Vec) -> Vec:
    """The nearest FP8 numbers, as floats. Ties go to the even one, and subnormals become zero."""
    bits = to_bits(where(absolute(scaled) < MIN_NORMAL, 0.0, scaled))
    is_odd = (bits >> _DROPPED_BITS) & 1
    return from_bits((bits + (_HALF_ULP - 1) + is_odd) & -(1 << _DROPPED_BITS))


@jit
def encode_fp8(x: F32Ptr | BF16Ptr, count: int, scale: float, out: BytePtr) -> None:
    for i in range(0, count, LANES):
        rounded = round_to_fp8(load(x, i) / scale)
        bits = to_bits(rounded * _REBIAS) >> _DROPPED_BITS  # The sign is at bit 11.
        store(out, i, (bits & 0x7F) | ((bits >> 4) & 0x80))


@jit
def decode_fp8(data: BytePtr, index: int) -> Vec:
    """A vector of what `encode_fp8` wrote, which has yet to be multiplied by its scale."""
    bits = to_bits(load(data, index))
    sign = (bits >> 23) << 31
    return from_bits(sign | ((bits & 0x7F0000) << 4)) * (1 / _REBIAS)
