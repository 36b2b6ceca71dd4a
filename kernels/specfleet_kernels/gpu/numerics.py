"""Conversions and products that the kernels share.

Triton's interpreter truncates to bfloat16 and cannot multiply it, so those two have a separate path for it.
"""

import triton
import triton.language as tl

from specfleet_kernels import fp8

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_INVERSE_MAX_VALUE = tl.constexpr(1 / fp8.MAX_VALUE)
_MIN_NORMAL = tl.constexpr(fp8.MIN_NORMAL)
_MIN_SCALE = tl.constexpr(fp8.MIN_SCALE)


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    """Rounds float32 to nearest even."""
    if INTERPRETED:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(tl.bfloat16)
    return rounded


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Adds the product of two bfloat16 matrices to a float32 accumulator, on tensor cores."""
    if INTERPRETED:
        # This uses float64, so that the result does not depend on how the host's BLAS orders a sum for each shape.
        a = (a.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True).to(tl.float64)
        b = (b.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True).to(tl.float64)
        acc += tl.dot(a, b, out_dtype=tl.float64).to(tl.float32)
    else:
        acc = tl.dot(a, b, acc)
    return acc


@triton.jit
def decode_fp8(data: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Widens FP8 bytes to bfloat16, exactly. Data that is already bfloat16 passes through."""
    if data.dtype == tl.bfloat16:
        values = data
    else:
        if ARCH >= 89:
            wide = data.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
        else:
            # This moves the fields to their places in a float32, clears the sign's copies, and corrects the bias.
            bits = data.to(tl.int8, bitcast=True).to(tl.int32) << 20 & ~0x780FFFFF
            wide = bits.to(tl.float32, bitcast=True) * 2.0**120
        # Truncating loses nothing, and avoids the slow instruction from float16 to bfloat16.
        values = (wide.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def quantize(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`fp8.quantize` for the rows of a matrix. Integer rounding gives the same bytes on every processor."""
    scales = absmax_scale(absmax(x, 1))
    return encode_fp8(x, scales[:, None]), scales


@triton.jit
def absmax(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The largest magnitude along an axis of float32, or NaN if there is one, which `tl.max` would ignore."""
    if INTERPRETED:  # The interpreter is quick only with its own reductions. As an integer, NaN is the largest.
        largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis).to(tl.float32, bitcast=True)
    else:
        largest = tl.reduce(tl.abs(x), axis, _maximum_or_nan)
    return largest


@triton.jit
def _maximum_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def absmax_scale(largest: tl.tensor) -> tl.tensor:
    """A NaN stays in the scale. The bytes cannot carry one, since Ampere reads every byte as a finite number."""
    return _maximum_or_nan(largest * _INVERSE_MAX_VALUE, _MIN_SCALE)


@triton.jit
def encode_fp8(x: tl.tensor, scales: tl.tensor) -> tl.tensor:
    scaled = tl.div_rn(x, scales)
    bits = scaled.to(tl.uint32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    rounded = (magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20  # to nearest even, with 3 bits of mantissa
    code = rounded - (120 << 3)  # The exponent's bias falls from 127 to 7.
    return tl.where(tl.abs(scaled) < _MIN_NORMAL, 0, code | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def popcount(bits: tl.tensor) -> tl.tensor:
    """Counts the set bits of non-negative int32."""
    bits -= bits >> 1 & 0x55555555
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return ((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24
