"""Packs weights into the layout that the microkernel streams from memory.

A weight is cut into tiles of `TILE_COLUMNS` output features, and a tile into subtiles that are two registers wide. A
subtile holds a 4-byte word for each of its columns at each step along K. A word is two bfloat16 or four FP8 values.

    data:   int32 [num_tiles, subtiles per tile, num_steps, SUBTILE_COLUMNS]
    scales: float32 [num_tiles, num_scale_blocks, TILE_COLUMNS], already multiplied by `FP8_POSTSCALE`

A 4-bit weight has eight codes in a word, and subtiles of four registers. Its groups' scales and zero points keep their
types, as [num_tiles, subtiles per tile, num_groups, columns of a subtile]. Each output has a float32 scale too.

An INT8 weight has four codes in a word. Its bfloat16 scales are arranged as those of a 4-bit weight's groups are.

Each expert's tiles follow the last one's. A tile of a gated weight has 32 columns of the gate projection and then the
matching 32 of the up projection, so that one task can apply the activation.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from specfleet_kernels import four_bit, int8
from specfleet_kernels.cpu import four_bit_microkernel
from specfleet_kernels.cpu.compiler import CpuKernel, KernelLaunch
from specfleet_kernels.cpu.memory import WeightArena
from specfleet_kernels.cpu.microkernel import FP8_POSTSCALE, LINE_WORDS, SUBTILE_COLUMNS, TILE_COLUMNS
from specfleet_kernels.cpu.ops import int8_quantize
from specfleet_kernels.cpu.simd import F32Ptr, I32Ptr, ptr_add
from specfleet_kernels.interface import GroupScales, PackedWeight, UnpackedWeight
from specfleet_kernels.math_utils import cdiv

WORD_BYTES = 4
_FP8_EXPONENTS = 0x78787878  # the exponent bits of each byte of a word
_FP8_SIGNS = 0x80808080


def pack(
    arena: WeightArena,
    run: Callable[[KernelLaunch], None],
    matrices: Iterable[UnpackedWeight],
    num_experts: int,
    gated: bool,
    fp8_activations: bool,
) -> PackedWeight:
    for expert, (data, scales) in enumerate(matrices):
        words = data.contiguous().view(torch.int32)
        out_features, num_steps = words.shape
        subtile_columns = four_bit_microkernel.SUBTILE_COLUMNS if isinstance(scales, GroupScales) else SUBTILE_COLUMNS
        if expert == 0:  # The shape is not known until the first matrix arrives.
            feature_order = _feature_order(out_features, gated)
            shape = (out_features // TILE_COLUMNS, TILE_COLUMNS // subtile_columns, num_steps, subtile_columns)
            packed = arena.allocate((num_experts, *shape), torch.int32)
            stacks: dict[str, Tensor] = {}

        groups = four_bit.limit_group_size(scales, 2 * data.shape[1]) if isinstance(scales, GroupScales) else None
        for name, tensor in _arrange_scales(groups or scales, feature_order).items():
            if expert == 0:
                stacks[name] = arena.allocate((num_experts, *tensor.shape), tensor.dtype)
            stacks[name][expert] = tensor
        launch = _pack_kernel.bind(
            grid=out_features // subtile_columns,
            words=words,
            feature_order=feature_order,
            packed=packed[expert],
            num_steps=num_steps,
            subtile_columns=subtile_columns,
            is_fp8=isinstance(scales, Tensor),
        )
        run(launch)

    if groups is not None:
        group_scales = stacks["group scales"].view(groups.scales.dtype)
        groups = GroupScales(
            group_scales, groups.group_size, stacks.get("zero points"), None, stacks.get("input order")
        )
    tile_scales = stacks["scales"].flatten(0, 1) if stacks else None
    return PackedWeight(packed.flatten(0, 1), tile_scales, gated, fp8_activations, groups)


def pack_int8(
    arena: WeightArena,
    run: Callable[[KernelLaunch], None],
    matrices: Iterable[UnpackedWeight],
    num_experts: int,
    gated: bool,
) -> PackedWeight:
    for expert, (data, factors) in enumerate(matrices):
        assert isinstance(factors, Tensor)
        if expert == 0:
            out_features, width = data.shape
            feature_order = _feature_order(out_features, gated)
            subtiles = (num_experts, out_features // TILE_COLUMNS, TILE_COLUMNS // SUBTILE_COLUMNS)
            codes = arena.allocate((*subtiles, width // WORD_BYTES, SUBTILE_COLUMNS), torch.int32)
            scales = arena.allocate((*subtiles, cdiv(width, int8.GROUP_SIZE), SUBTILE_COLUMNS), int8.WEIGHT_SCALE_DTYPE)
            smoothing = arena.allocate((num_experts, width), torch.float32)
        smoothing[expert] = factors
        run(int8_quantize.pack_weight(data.contiguous(), factors, feature_order, codes[expert], scales[expert]))
    return PackedWeight(codes.flatten(0, 1), scales.flatten(0, 1), gated, smoothing=smoothing)


def as_table(weight: PackedWeight) -> Tensor:
    """Each subtile's step is a block of the table, with two bfloat16 for each of its outputs."""
    return weight.data.flatten(0, 1).view(torch.bfloat16).unflatten(2, (SUBTILE_COLUMNS, -1))


def weight_bits(weight: PackedWeight) -> int:
    if weight.groups is not None:
        return 4
    return 16 if weight.scales is None else 8


def in_features(weight: PackedWeight) -> int:
    return weight.data.shape[2] * WORD_BYTES * 8 // weight_bits(weight)


def num_scale_blocks(weight: PackedWeight) -> int:
    """The number of scales for each output feature, which is 0 for BF16."""
    return 0 if weight.scales is None else weight.scales.shape[1]


def _arrange_scales(scales: Tensor | GroupScales | None, feature_order: Tensor) -> dict[str, Tensor]:
    """All that one matrix has beside its data, in the packed order."""

    def by_tile(tensor: Tensor) -> Tensor:
        return tensor[..., feature_order].view(-1, len(feature_order) // TILE_COLUMNS, TILE_COLUMNS).transpose(0, 1)

    def by_subtile(tensor: Tensor) -> Tensor:
        rows = tensor.index_select(0, feature_order)
        return rows.unflatten(0, (-1, four_bit_microkernel.SUBTILE_COLUMNS)).transpose(1, 2)

    if not isinstance(scales, GroupScales):
        return {} if scales is None else {"scales": by_tile(scales) * FP8_POSTSCALE}

    output_scales = torch.ones(len(feature_order)) if scales.output_scales is None else scales.output_scales
    arranged = four_bit.map_groups(scales, by_subtile)
    tensors = {
        "scales": by_tile(output_scales) * four_bit_microkernel.result_factor(scales.scales.dtype),
        "group scales": four_bit.scale_bits(arranged),
        "zero points": arranged.zero_points,
        "input order": scales.input_order,
    }
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _feature_order(out_features: int, gated: bool) -> Tensor:
    """The row of the unpacked matrix that each packed column comes from."""
    features = torch.arange(out_features, dtype=torch.int32)
    if not gated:
        return features
    return features.view(2, -1, TILE_COLUMNS // 2).transpose(0, 1).flatten()


@CpuKernel
def _pack_kernel(
    subtile: int,
    scratch: F32Ptr,
    words: I32Ptr,  # [out_features, num_steps]
    feature_order: I32Ptr,
    packed: I32Ptr,
    num_steps: int,
    subtile_columns: int,
    is_fp8: int,
) -> None:
    out = ptr_add(packed, subtile * num_steps * subtile_columns)
    for first_step in range(0, num_steps, LINE_WORDS):
        for column in range(subtile_columns):
            source = ptr_add(words, feature_order[subtile * subtile_columns + column] * num_steps)
            for step in range(first_step, min(first_step + LINE_WORDS, num_steps)):
                out[step * subtile_columns + column] = source[step]

    # A checkpoint's FP8 subnormals are cleared, since some processors would ignore them and others multiply slowly.
    if is_fp8:
        for i in range(num_steps * subtile_columns):
            # The addition carries into the top bit of each byte whose exponent is not zero.
            is_normal = ((out[i] & _FP8_EXPONENTS) + _FP8_EXPONENTS) & _FP8_SIGNS
            out[i] &= (is_normal >> 7) * 0xFF
