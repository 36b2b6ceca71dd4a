"""Aligned memory on huge pages. A step streams gigabytes, and with small pages it would wait on address lookups."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

LINE = 64
HUGE_PAGE = 2 << 20
CHUNK = 128 << 20


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are written."""
    size = math.prod(shape) * dtype.itemsize
    region = mmap.mmap(-1, -(-size // HUGE_PAGE) * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=dtype, count=math.prod(shape)).view(shape)


class Arena:
    """Lays weights end to end, so that small matrices share huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = allocate((max(size, CHUNK),), torch.uint8)
        taken, self._free = self._free[:size], self._free[-(-size // LINE) * LINE :]
        return taken.view(dtype).view(shape)
