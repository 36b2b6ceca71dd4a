"""Pads a checkpoint's tensors with zeros to the sizes that the kernels take. The common models need none of it."""

import torch
from torch import Tensor

from specfleet_kernels.interface import WIDTH_ALIGNMENT
from specfleet_kernels.math_utils import cdiv

PADDING_ELEMENT = -1  # stands for a zero, among the indices of a head's elements


def padded_width(width: int) -> int:
    return cdiv(width, WIDTH_ALIGNMENT) * WIDTH_ALIGNMENT


def padded_head_dim(head_dim: int) -> int:
    next_power_of_two = 1 << (head_dim - 1).bit_length()
    return max(WIDTH_ALIGNMENT, next_power_of_two)


def pad(tensor: Tensor, axis: int | None = None) -> Tensor:
    """Pads one axis to `padded_width`, or every axis if none is given."""
    amounts: list[int] = []  # torch takes a pair for each axis, the last axis first.
    for index in reversed(range(tensor.dim())):
        size = tensor.shape[index]
        num_zeros = padded_width(size) - size if axis in (None, index) else 0
        amounts += [0, num_zeros]
    return torch.nn.functional.pad(tensor, amounts) if any(amounts) else tensor


def slice_with_padding(tensor: Tensor, axis: int, indices: range) -> Tensor:
    """Takes `indices` of an axis, with zeros for those that lie past its end."""
    earlier_axes = (slice(None),) * axis
    tensor = tensor[(*earlier_axes, slice(indices.start, indices.stop))]

    num_missing = len(indices) - tensor.shape[axis]
    if not num_missing:
        return tensor
    num_later_axes = tensor.dim() - 1 - axis
    return torch.nn.functional.pad(tensor, [0, 0] * num_later_axes + [0, num_missing])


def pad_heads(tensor: Tensor, axis: int, head_dim: int) -> Tensor:
    """Pads each half of each head by itself, since the rotary embedding pairs element i with i + head_dim / 2."""
    num_zeros = padded_head_dim(head_dim) - head_dim
    if not num_zeros:
        return tensor
    halves = tensor.movedim(axis, -1).unflatten(-1, (-1, head_dim // 2))
    padded_halves = torch.nn.functional.pad(halves, (0, num_zeros // 2))
    return padded_halves.flatten(-2).movedim(-1, axis)


def reorder_heads(tensor: Tensor, axis: int, head_dim: int, elements: tuple[int, ...]) -> Tensor:
    """Makes each head of an axis from these of its elements."""
    heads = tensor.movedim(axis, 0).unflatten(0, (-1, head_dim))
    with_zero = slice_with_padding(heads, 1, range(head_dim + 1))  # `PADDING_ELEMENT` is the index of the last.
    return with_zero[:, list(elements)].flatten(0, 1).movedim(0, axis)
