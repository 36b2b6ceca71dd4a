"""exp and log on vectors, to about one part in ten million."""

import math

from specfleet_kernels.cpu.compiler import routine
from specfleet_kernels.cpu.simd import Lanes, bits_of, fma, from_bits, maximum, splat, to_floats, where

LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
SQRT_HALF_BITS = 0x3F3504F3
FLOOR = -60.0


@routine
def exp(x: Lanes) -> Lanes:
    """For x up to 0. Gives 0 under `FLOOR`, which keeps slow subnormals out of the sums that follow."""
    bounded = maximum(x, FLOOR)
    shifted = fma(bounded, 1 / math.log(2), ROUNDER)
    power = shifted - ROUNDER
    rest = fma(power, -LN2_LOW, fma(power, -LN2_HIGH, bounded))
    series = splat(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, coefficient)
    return where(x > FLOOR, from_bits(bits_of(series) + (bits_of(shifted) << 23)), 0.0)


@routine
def log(x: Lanes) -> Lanes:
    """For positive normal x."""
    offset = bits_of(x) - SQRT_HALF_BITS
    power = to_floats(offset & -(1 << 23)) * 2.0**-23
    mantissa = from_bits((offset & ((1 << 23) - 1)) + SQRT_HALF_BITS)  # from sqrt(1/2) to sqrt(2)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = splat(2 / 9)
    for coefficient in (2 / 7, 2 / 5, 2 / 3, 2.0):
        series = fma(series, ratio * ratio, coefficient)
    return fma(power, math.log(2), series * ratio)
