"""4-bit weights, which are widened to BF16 and scaled in the registers that feed the tensor cores.

That is exact for MXFP4 and NVFP4. A scaled INT4 weight is rounded to nearest even.

A row has 16 words of codes in each step. A word holds four pairs of neighbouring inputs, with a pair's two codes in its
two halves, so one shift and one mask reach both. The words lie in the order in which the threads take them. Arithmetic
is on such pairs of BF16, in int32.

The scales and zero points of a tile's step are [TILE_N, groups in a step], in their own types. They are read as whole
words, because Triton prefetches nothing smaller.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels import four_bit
from specfleet_kernels.gpu.numerics import INTERPRETED, to_bfloat16
from specfleet_kernels.interface import WIDTH_ALIGNMENT, GroupScales

STEP_INPUTS = tl.constexpr(four_bit.MAX_GROUP_SIZE)
_TILE_N = tl.constexpr(WIDTH_ALIGNMENT)
_SCALE_TYPES = {
    torch.float8_e8m0fnu: "e8m0",
    torch.float8_e4m3fn: "e4m3",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
}

_BOTH_HALVES = tl.constexpr(0x00010001)  # A number times this is in both halves of a word.
_ONES = tl.constexpr(0x3F803F80)
_NEGATIVE_ZEROS = tl.constexpr(0x80008000 - 2**32)
_POWERS_126 = tl.constexpr(0x7E807E80)  # 2**126
_POWERS_120 = tl.constexpr(0x7B807B80)  # 2**120
_POWERS_7 = tl.constexpr(0x43004300)  # 128, whose last bit is worth 1
_E2M1_FIELDS = tl.constexpr(0x81C081C0 - 2**32)
_DEFAULT_ZERO_POINT = tl.constexpr(four_bit.DEFAULT_ZERO_POINT)


def arrange_codes(data: Tensor) -> Tensor:
    """Turns bytes [N, K // 2] into words [N, K // 8], after padding K to whole steps."""
    data = torch.nn.functional.pad(data, (0, -data.shape[1] % (STEP_INPUTS.value // 2)))
    # A step's inputs split into (word of the thread, byte of the half, nibble, thread, half).
    codes = four_bit.unpack_codes(data).view(len(data), -1, 4, 2, 2, 4, 2).permute(4, 0, 1, 5, 2, 6, 3)
    return (codes[0] | codes[1] << 4).flatten(1).view(torch.int32)


def arrange_groups(values: Tensor, group_size: int) -> Tensor:
    """Turns scales or zero points [N, num_groups] into [num_n_tiles, num_k_steps, TILE_N, groups in a step]."""
    groups_per_step = STEP_INPUTS.value // group_size
    values = torch.nn.functional.pad(values, (0, -values.shape[1] % groups_per_step))
    tiles = values.unflatten(1, (-1, groups_per_step)).unflatten(0, (-1, _TILE_N.value)).transpose(1, 2)
    return tiles.clone(memory_format=torch.contiguous_format)


def group_arguments(groups: GroupScales | None) -> dict[str, Any]:
    """The arguments of a kernel that may take a 4-bit weight."""
    if groups is None:
        return {"group_scales": None, "zero_points": None, "GROUP_SIZE": None, "SCALE_TYPE": None}
    return {
        "group_scales": groups.scales.flatten().view(torch.int32),
        "zero_points": None if groups.zero_points is None else groups.zero_points.flatten().view(torch.int32),
        "GROUP_SIZE": groups.group_size,
        "SCALE_TYPE": _SCALE_TYPES[groups.scales.dtype],
    }


@triton.jit
def widen(
    words: tl.tensor,  # [BLOCK_N, 16]
    tile_steps: tl.tensor,  # [BLOCK_N], the index of each row's tile and step, among those of all experts
    group_scales: tl.tensor,
    zero_points: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
) -> tl.tensor:
    """One step's weights, as bfloat16 [BLOCK_N, STEP_INPUTS]."""
    block_n: tl.constexpr = words.shape[0]
    num_groups: tl.constexpr = STEP_INPUTS // GROUP_SIZE
    words = tl.permute(tl.reshape(words, (block_n, 4, 4)), (0, 2, 1))
    codes = words[:, :, None, :] >> (4 * tl.arange(0, 4))[None, None, :, None] & 0xF * _BOTH_HALVES
    codes = tl.reshape(codes, (block_n, num_groups, GROUP_SIZE // 2))

    if SCALE_TYPE == "e8m0" or SCALE_TYPE == "e4m3":
        pairs = _widen_e2m1(codes, _load_groups(group_scales, tile_steps, num_groups, 8), SCALE_TYPE)
    else:
        if zero_points is None:
            zeros = tl.full((block_n, num_groups, 1), _DEFAULT_ZERO_POINT, tl.int32)
        else:
            zeros = _load_groups(zero_points, tile_steps, num_groups, 8)
        pairs = _widen_int4(codes, zeros, _load_groups(group_scales, tile_steps, num_groups, 16), SCALE_TYPE)

    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return tl.reshape(halves, (block_n, STEP_INPUTS)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _load_groups(words: tl.tensor, tile_steps: tl.tensor, NUM_GROUPS: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The bits of one step's scales or zero points, as int32 [BLOCK_N, NUM_GROUPS, 1]."""
    row_bits: tl.constexpr = NUM_GROUPS * BITS
    words_per_row: tl.constexpr = (row_bits + 31) // 32
    first_bits = tl.arange(0, tile_steps.shape[0]) % _TILE_N * row_bits
    first_words = tile_steps * (_TILE_N * row_bits // 32) + first_bits // 32
    loaded = tl.load(words + first_words[:, None] + tl.arange(0, words_per_row)[None, :])
    shifts = (first_bits % 32)[:, None, None] + BITS * tl.arange(0, NUM_GROUPS // words_per_row)[None, None, :]
    return tl.reshape(loaded[:, :, None] >> shifts & (1 << BITS) - 1, (tile_steps.shape[0], NUM_GROUPS, 1))


@triton.jit
def _widen_e2m1(codes: tl.tensor, scales: tl.tensor, SCALE_TYPE: tl.constexpr) -> tl.tensor:
    """Moved into place, a narrow float's fields make a BF16 number that is too small by a fixed power of two."""
    fields = codes * (1 << 12 | 1 << 6) & _E2M1_FIELDS  # The product is two shifted copies, for the sign and the rest.
    if SCALE_TYPE == "e8m0":
        scales *= _BOTH_HALVES << 7
    else:
        scales = _multiply((scales & 0x7F) * (_BOTH_HALVES << 4), _POWERS_120)
    return _multiply(_multiply(fields, _POWERS_126), scales)


@triton.jit
def _widen_int4(codes: tl.tensor, zero_points: tl.tensor, scales: tl.tensor, SCALE_TYPE: tl.constexpr) -> tl.tensor:
    """Set into the last bits of 128, a small integer makes the BF16 number that is 128 greater."""
    values = _fma(codes | _POWERS_7, _ONES, zero_points * _BOTH_HALVES | _POWERS_7 | _NEGATIVE_ZEROS)
    if SCALE_TYPE == "bfloat16":
        pairs = _multiply(values, scales * _BOTH_HALVES)
    else:
        # A float16 is the sum of two BF16 numbers. The smaller has so few bits that its product is exact.
        wide = scales.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        high = wide.to(tl.int32, bitcast=True) & -0x10000
        low = (wide - high.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
        pairs = _fma(values, _repeat_high_half(high), _multiply(values, _repeat_high_half(low)))
    return pairs


@triton.jit
def _repeat_high_half(bits: tl.tensor) -> tl.tensor:
    return (bits >> 16 & 0xFFFF) * _BOTH_HALVES


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _fma(a, b, _NEGATIVE_ZEROS)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """A fused multiply-add of pairs of BF16, which keeps subnormals. `b` and `c` are broadcast to the shape of `a`."""
    zeros = tl.full(a.shape, 0, tl.int32)
    b = zeros + b
    c = zeros + c
    if INTERPRETED:
        result = _fma_high_halves(a << 16, b << 16, c << 16) | _fma_high_halves(a, b, c) << 16
    else:
        result = tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], dtype=tl.int32, is_pure=True, pack=1
        )
    return result


@triton.jit
def _fma_high_halves(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """The interpreter's stand-in. Every result here is exact in float32, so it too rounds only once."""
    product = (a & -0x10000).to(tl.float32, bitcast=True) * (b & -0x10000).to(tl.float32, bitcast=True)
    result = to_bfloat16(product + (c & -0x10000).to(tl.float32, bitcast=True))
    return result.to(tl.uint16, bitcast=True).to(tl.int32)
