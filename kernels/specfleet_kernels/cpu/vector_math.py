"""exp and log on vectors, accurate to about one part in ten million, and a Hadamard transform."""

import math

from specfleet_kernels.cpu.compiler import jit
from specfleet_kernels.cpu.simd import (
    Vec,
    absolute,
    fma,
    from_bits,
    hadamard,
    int_to_float,
    maximum,
    splat,
    to_bits,
    where,
)

MANTISSA_BITS = 23
LN2_HIGH = 0.693359375  # has few enough bits that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDING_BIAS = 1.5 * 2**MANTISSA_BITS  # adding it leaves the nearest integer in a float's low bits
SQRT_HALF_BITS = 0x3F3504F3
MIN_EXP_ARGUMENT = -60.0


@jit
def exp(x: Vec) -> Vec:
    """Valid for x <= 0. It gives 0 under `MIN_EXP_ARGUMENT`, which keeps slow subnormals out of the sums that follow.

    With x = exponent * ln(2) + remainder, the result is a Taylor series in the remainder, times 2**exponent.
    """
    clamped = maximum(x, MIN_EXP_ARGUMENT)
    biased_exponent = fma(clamped, 1 / math.log(2), ROUNDING_BIAS)
    exponent = biased_exponent - ROUNDING_BIAS
    remainder = fma(exponent, -LN2_LOW, fma(exponent, -LN2_HIGH, clamped))

    series = splat(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, remainder, coefficient)
    result = from_bits(to_bits(series) + (to_bits(biased_exponent) << MANTISSA_BITS))
    return where(x > MIN_EXP_ARGUMENT, result, 0.0)


@jit
def sigmoid(x: Vec) -> Vec:
    decay = exp(0.0 - absolute(x))  # Our `exp` takes no positive arguments.
    return where(x > 0.0, 1.0, decay) / (decay + 1.0)


@jit
def log(x: Vec) -> Vec:
    """Valid for positive normal x.

    With x = mantissa * 2**exponent and the mantissa between sqrt(1/2) and sqrt(2), log(mantissa) is the series of
    2 * atanh((mantissa - 1) / (mantissa + 1)).
    """
    bits = to_bits(x) - SQRT_HALF_BITS
    exponent = int_to_float(bits & -(1 << MANTISSA_BITS)) * 2.0**-MANTISSA_BITS
    mantissa = from_bits((bits & ((1 << MANTISSA_BITS) - 1)) + SQRT_HALF_BITS)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)

    series = splat(2 / 9)
    for coefficient in (2 / 7, 2 / 5, 2 / 3, 2.0):
        series = fma(series, ratio * ratio, coefficient)
    return fma(exponent, math.log(2), series * ratio)


@jit
def hadamard_block(x0: Vec, x1: Vec, x2: Vec, x3: Vec) -> tuple[Vec, Vec, Vec, Vec]:
    """Transforms 64 values, without normalising. Each vector is transformed alone, and two more levels combine them."""
    v0 = hadamard(x0)
    v1 = hadamard(x1)
    v2 = hadamard(x2)
    v3 = hadamard(x3)
    low_sum = v0 + v1
    low_difference = v0 - v1
    high_sum = v2 + v3
    high_difference = v2 - v3
    return low_sum + high_sum, low_difference + high_difference, low_sum - high_sum, low_difference - high_difference
