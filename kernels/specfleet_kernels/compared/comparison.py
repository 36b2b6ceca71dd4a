"""Decides which calls are compared, and records their errors."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from specfleet_kernels.interface import (
    PAGE_SIZE,
    AttentionMetadata,
    DeferredNorm,
    Kernels,
)
from specfleet_kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
MAX_COMPARED_PER_KIND = 3  # weights of each shape, and calls of each other kind
# The error that a row may have, relative to its L2 norm, by the type that it is stored in. Rounding to BF16 moves a row
# by at most 0.4%. One FP8 element that rounds the other way can move it by 7%.
TOLERANCES = {torch.float32: 0.002, torch.bfloat16: 0.02, torch.uint8: 0.15}

T = TypeVar("T")


class Comparison:
    def __init__(self, backend: Kernels) -> None:
        self._backend = backend
        self._call_counts: Counter[Hashable] = Counter()
        self._errors: dict[str, float] = {}
        self._comparing = False

    @contextmanager
    def comparing(self) -> Iterator[dict[str, float]]:
        """Within this context, captured passes run and are compared one operation at a time.

        A pass must have no padding, and must use the first pages of the cache. This yields each operation's largest
        error, as a multiple of its tolerance. The first error above 1 ends the comparison.
        """
        self._call_counts.clear()
        self._errors = {}
        self._comparing = True
        try:
            yield self._errors
        finally:
            self._comparing = False

    @property
    def _is_active(self) -> bool:
        """After a wrong result, later operations may have inputs that the reference cannot take."""
        return self._comparing and max(self._errors.values(), default=0) <= 1

    def _should_compare(self, *kind: Hashable) -> bool:
        if not self._is_active:
            return False
        self._call_counts[kind] += 1
        return self._call_counts[kind] <= MAX_COMPARED_PER_KIND

    def _compare_norm(self, operation: str, x: Tensor, norm: DeferredNorm | None) -> None:
        if norm is None:
            return
        expected = host_copy(norm)
        REFERENCE.norm(x.cpu(), expected)
        self._record_error(operation, norm.weighted, expected.weighted)
        self._record_error(operation, norm.square_sums, expected.square_sums)

    def _record_error(
        self,
        operation: str,
        actual: Tensor,
        expected: Tensor,
        stored_as: torch.dtype | None = None,
        extra_tolerance: Tensor | float = 0.0,
    ) -> None:
        # A small row may be the difference of large ones and keep their error, so no row counts as under the median.
        norms = row_norms(expected)
        norms = norms.maximum(norms.nanmedian())
        tolerances = TOLERANCES[stored_as or actual.dtype] * norms + extra_tolerance + torch.finfo(torch.float32).tiny

        errors = row_norms(actual.cpu().double() - expected.double()) / tolerances
        errors = errors.nan_to_num(nan=math.inf, posinf=math.inf)
        # A row that is not finite even in the reference is the model's fault, and does not count.
        errors = errors.where(tolerances.isfinite(), 0)
        self._errors[operation] = max(self._errors.get(operation, 0), float(errors.max()))


def row_norms(rows: Tensor) -> Tensor:
    return rows.double().flatten(1).norm(dim=1)


def host_copy(value: T) -> T:
    """Copies a tensor, or a dataclass with its tensors. Anything else is returned as it is."""
    copy: Any = value
    if isinstance(value, Tensor):
        copy = value.to("cpu", copy=True)
    elif is_dataclass(copy):
        copy = type(value)(**{name: host_copy(field) for name, field in vars(value).items()})
    return copy


def num_used_positions(metadata: AttentionMetadata) -> int:
    """A bound, in whole pages."""
    return (int(metadata.prefix_lens.max()) // PAGE_SIZE + 2) * PAGE_SIZE


def num_used_pages(metadata: AttentionMetadata) -> int:
    return int(metadata.slot_mapping.max()) // PAGE_SIZE + 1
