"""The layout of packed weights: [num_n_tiles, num_k_steps, TILE_N, elements in a step].

N is the axis of output features and K that of input features. Each program of `linear` thus reads one unbroken stretch
of memory. On Hopper, the bytes of each FP8 tile are also swizzled into the order of the registers that feed the tensor
cores. A thread then reads its share 16 bytes at a time instead of two, and undoing the swizzle costs no instruction.
A weight for FP8 activations is not swizzled, because the tensor cores read it straight from shared memory.
A 4-bit weight is int32, in the order that `four_bit` describes.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_kernels.four_bit import limit_group_size, map_groups, scale_bits
from specfleet_kernels.gpu.launcher import prefetch_l2
from specfleet_kernels.gpu.matmul import four_bit
from specfleet_kernels.gpu.matmul.activations import fp8_dtype
from specfleet_kernels.interface import WEIGHT_SCALE_BLOCK, WIDTH_ALIGNMENT, GroupScales, PackedWeight, UnpackedWeight

TILE_N = tl.constexpr(WIDTH_ALIGNMENT)
BLOCK_K_BYTES = WEIGHT_SCALE_BLOCK  # So one step along K of an FP8 weight is one scale block.
_FOUR_BIT_STEP_WORDS = four_bit.STEP_INPUTS.value // 8
_SWIZZLED_ARCH = tl.constexpr(90)
_LOADS_PER_STEP = tl.constexpr(4)  # of 16 bytes, by each thread


def pack(
    matrix: UnpackedWeight, gated: bool, device: torch.device, arch: int, fp8_activations: bool = False
) -> PackedWeight:
    """Scales become [num_scale_blocks, N], with a single block if each output feature has one scale."""
    data, scales = matrix
    if isinstance(scales, GroupScales):
        return _pack_four_bit(data.to(device), scales, gated)
    if scales is not None:
        scales = scales.reshape(-1, len(data)).to(device, copy=True)
        if gated:
            scales = _interleave_gate_and_up(scales.T).T
        scales = scales.contiguous()

    tiles = _to_tiles(data.to(device), gated, BLOCK_K_BYTES // data.element_size())
    if fp8_activations:
        tiles = tiles.view(fp8_dtype(arch))
    if arch == _SWIZZLED_ARCH.value and tiles.dtype == torch.uint8:
        tiles = _swizzle(tiles)
    return PackedWeight(tiles, scales, gated, fp8_activations)


def is_block_scaled(weight: PackedWeight) -> bool:
    return weight.scales is not None and weight.scales.shape[-2] > 1


def step_inputs(weight: PackedWeight) -> int:
    """The depth of one step along K."""
    return weight.data.shape[-1] if weight.groups is None else four_bit.STEP_INPUTS.value


def stack(weights: Iterable[PackedWeight], num_experts: int) -> PackedWeight:
    """Gives every tensor a leading axis of experts."""
    for expert, weight in enumerate(weights):
        groups = weight.groups
        tensors = {"data": weight.data, "scales": weight.scales}
        if groups is not None:
            tensors |= {"group scales": scale_bits(groups), "zeros": groups.zero_points, "order": groups.input_order}
        if expert == 0:
            stacks = {name: x.new_empty(num_experts, *x.shape) for name, x in tensors.items() if x is not None}
        for name, tensor in tensors.items():
            if tensor is not None:
                stacks[name][expert] = tensor

    if groups is not None:
        group_scales = stacks["group scales"].view(groups.scales.dtype)
        groups = groups._replace(scales=group_scales, zero_points=stacks.get("zeros"), input_order=stacks.get("order"))
    return replace(weight, data=stacks["data"], scales=stacks.get("scales"), groups=groups)


def _pack_four_bit(data: Tensor, groups: GroupScales, gated: bool) -> PackedWeight:
    def in_packed_order(rows: Tensor) -> Tensor:
        rows = rows.to(data.device, copy=True)
        return _interleave_gate_and_up(rows) if gated else rows

    scales = None if groups.output_scales is None else in_packed_order(groups.output_scales)[None]
    input_order = None if groups.input_order is None else groups.input_order.to(data.device, copy=True)
    groups = limit_group_size(groups, 2 * data.shape[1])._replace(output_scales=None, input_order=input_order)
    arranged = map_groups(groups, lambda values: four_bit.arrange_groups(in_packed_order(values), groups.group_size))
    tiles = _to_tiles(four_bit.arrange_codes(data), gated, _FOUR_BIT_STEP_WORDS)
    return PackedWeight(tiles, scales, gated, groups=arranged)


def _to_tiles(data: Tensor, gated: bool, block_k: int) -> Tensor:
    if gated:
        data = _interleave_gate_and_up(data)
    data = torch.nn.functional.pad(data, (0, -data.shape[1] % block_k))
    tiles = data.unflatten(1, (-1, block_k)).unflatten(0, (-1, TILE_N.value)).transpose(1, 2)
    return tiles.clone(memory_format=torch.contiguous_format)  # The caller may reuse its memory.


def _swizzle(tiles: Tensor) -> Tensor:
    # N splits into (warp, half, quad) and K into (load, slice, lane, pair). A thread is a (warp, quad, lane).
    return tiles.view(-1, 4, 2, 8, 4, 4, 4, 2).permute(0, 4, 1, 3, 6, 5, 2, 7).reshape(tiles.shape)


def _interleave_gate_and_up(data: Tensor) -> Tensor:
    """Puts each row of the gate projection beside that of the up projection, so that one program computes both."""
    return data.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)


@triton.constexpr_function
def stored_width(dtype: tl.dtype) -> int:
    """The elements that one row of a tile has in a step."""
    return _FOUR_BIT_STEP_WORDS if dtype.primitive_bitwidth == 32 else BLOCK_K_BYTES * 8 // dtype.primitive_bitwidth


@triton.jit
def weight_pointers(
    weight: tl.tensor,
    num_n_tiles: tl.tensor,
    num_k_steps: tl.tensor,
    BLOCK_N: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Pointers to this program's weights for step 0. A block that overhangs the last tile reads the first again."""
    width: tl.constexpr = stored_width(weight.dtype.element_ty)
    if ARCH == _SWIZZLED_ARCH and weight.dtype.element_ty == tl.uint8:
        load_bytes: tl.constexpr = TILE_N * width // _LOADS_PER_STEP
        byte = tl.arange(0, BLOCK_N // TILE_N * load_bytes)[None, :]
        tile = byte // load_bytes
        offset = tl.arange(0, _LOADS_PER_STEP)[:, None] * load_bytes + byte % load_bytes
    else:
        n = tl.arange(0, BLOCK_N)[:, None]
        tile = n // TILE_N
        offset = n % TILE_N * width + tl.arange(0, width)[None, :]
    tile = (tl.program_id(1) * (BLOCK_N // TILE_N) + tile) % num_n_tiles
    return weight + tile.to(tl.int64) * num_k_steps * (TILE_N * width) + offset


@triton.jit
def first_steps_of_tiles(num_n_tiles: tl.tensor, num_k_steps: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """For each of this program's outputs, how many steps of the weight lie before its tile."""
    tile = (tl.program_id(1) * (BLOCK_N // TILE_N) + tl.arange(0, BLOCK_N) // TILE_N) % num_n_tiles
    return tile.to(tl.int64) * num_k_steps


@triton.jit
def prefetch_weights(
    weight: tl.tensor,
    num_n_tiles: tl.tensor,
    num_k_steps: tl.tensor,
    first_step: tl.tensor,
    num_steps: tl.tensor,
    BLOCK_N: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Asks for some steps of this program's weights to be brought into the L2 cache."""
    tile_size: tl.constexpr = TILE_N * stored_width(weight.dtype.element_ty)
    for index in tl.static_range(BLOCK_N // TILE_N):
        tile = (tl.program_id(1) * (BLOCK_N // TILE_N) + index) % num_n_tiles
        start = weight + (tile.to(tl.int64) * num_k_steps + first_step) * tile_size
        prefetch_l2(start, num_steps * (tile_size * weight.dtype.element_ty.primitive_bitwidth // 8), ARCH)


@triton.jit
def load_weights(pointers: tl.tensor, k_step: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """One step's weights as they are stored, with a row for each output."""
    width: tl.constexpr = stored_width(pointers.dtype.element_ty)
    weights = tl.load(pointers + k_step * (TILE_N * width))
    if weights.shape[0] == _LOADS_PER_STEP:  # They are swizzled.
        weights = tl.reshape(weights, (_LOADS_PER_STEP, BLOCK_N // 16, 8, 4, 4, 2, 2))
        weights = tl.reshape(tl.permute(weights, (1, 5, 2, 0, 4, 3, 6)), (BLOCK_N, width))
    return weights
