"""What the 4-bit formats mean: a code picks one of 16 values, which is multiplied by the scale of its group."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from specfleet_kernels.interface import GroupScales
from specfleet_kernels.math_utils import cdiv

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_VALUES = (*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES))
DEFAULT_ZERO_POINT = 8
INT4_VALUES = tuple(float(code - DEFAULT_ZERO_POINT) for code in range(16))
MAX_GROUP_SIZE = 128  # that the kernels take


def is_integer(groups: GroupScales) -> bool:
    """Whether the codes are INT4, rather than e2m1."""
    return groups.scales.element_size() == 2


def code_values(groups: GroupScales) -> tuple[float, ...]:
    """What each code stands for, at the default zero point."""
    return INT4_VALUES if is_integer(groups) else E2M1_VALUES


def unpack_codes(data: Tensor) -> Tensor:
    """A byte for each code, from a byte for each two."""
    return torch.stack([data & 0xF, data >> 4], -1).flatten(-2)


def dequantize(data: Tensor, groups: GroupScales) -> Tensor:
    """The matrix in float32, with its columns in the order of the inputs. Any beyond the inputs' width are zeros."""
    values = torch.tensor(code_values(groups), device=data.device)[unpack_codes(data).int()]
    group_ids = torch.arange(values.shape[1], device=data.device) // groups.group_size
    if groups.zero_points is not None:
        values += DEFAULT_ZERO_POINT - groups.zero_points.float()[:, group_ids]
    values *= groups.scales.float()[:, group_ids]
    if groups.output_scales is not None:
        values *= groups.output_scales[:, None]
    if groups.input_order is not None:
        values = torch.zeros_like(values).index_add_(1, groups.input_order, values)
    return values


def scale_bits(groups: GroupScales) -> Tensor:
    """The scales as integers, because torch lacks most operations on 8-bit floats."""
    return groups.scales.view(torch.int16 if is_integer(groups) else torch.uint8)


def map_groups(groups: GroupScales, function: Callable[[Tensor], Tensor]) -> GroupScales:
    """Rearranges the bits of the scales, and the zero points alike."""
    zero_points = None if groups.zero_points is None else function(groups.zero_points)
    return groups._replace(scales=function(scale_bits(groups)).view(groups.scales.dtype), zero_points=zero_points)


def limit_group_size(groups: GroupScales, in_features: int) -> GroupScales:
    """The same scales in groups whose size divides `MAX_GROUP_SIZE`. Those of other groups are repeated."""
    is_whole_row = groups.group_size >= in_features
    size = MAX_GROUP_SIZE if is_whole_row else math.gcd(groups.group_size, MAX_GROUP_SIZE)
    if size == groups.group_size:
        return groups
    sources = torch.arange(cdiv(in_features, size)) * size // groups.group_size
    return map_groups(groups, lambda tensor: tensor[:, sources])._replace(group_size=size)
