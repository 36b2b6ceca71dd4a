"""Captures work whose shape depends only on a number of rows."""

from collections.abc import Callable
from functools import cache, partial
from typing import Self

from specfleet_kernels.interface import Kernels


class BucketedGraphs:
    """A graph of `launch(num_rows)` for each bucket up to `max_rows`. Calling this replays the one that fits.

    `launch` also runs over the rows that pad the bucket, so any index in those must be in range. It is bound by the
    rules of `Kernels.capture`. A graph that `warm` has not captured is captured on first use.
    """

    def __init__(self, kernels: Kernels, launch: Callable[[int], None], max_rows: int) -> None:
        self._kernels = kernels
        self._max_rows = max_rows
        self._graph = cache(lambda num_rows: kernels.capture(partial(launch, num_rows)))

    @classmethod
    def of_torch_ops(cls, kernels: Kernels, function: Callable[[int], object], max_rows: int) -> Self:
        return cls(kernels, lambda num_rows: kernels.run_torch_op(partial(function, num_rows)), max_rows)

    def bucket_size(self, num_rows: int) -> int:
        return min(self._kernels.padded_size(num_rows), self._max_rows)

    def warm(self) -> None:
        for size in {self.bucket_size(num_rows) for num_rows in range(1, self._max_rows + 1)}:
            self._graph(size)

    def __call__(self, num_rows: int) -> None:
        self._graph(self.bucket_size(num_rows))()
