"""What the runner needs of a model family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from specfleet_kernels.interface import Batch, Cache, Kernels


@dataclass(frozen=True)
class Shard:
    """The part of a model that one process holds: its share of every layer's heads and MLP, in a range of layers."""

    rank: int = 0
    ranks: int = 1
    layers: range | None = None  # all of them by default

    def share(self, size: int) -> slice:
        return slice(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)


@dataclass(frozen=True)
class Build:
    kernels: Kernels
    fp8: bool  # rounds 16-bit weights to FP8; in a model's own `build`, also true if they were stored so
    rows: int  # the most in one pass
    context: int | None = None  # cut to the model's own
    shard: Shard = Shard()
    room: Callable[[], int] | None = None  # the bytes that weights may still take on the device


class Model(Protocol):
    """The residual stream belongs to the caller, who may read it between layers, or send it to the next stage.

    A range's layers run in order, and nothing may write the residual between them: each prepares the next one's norm.
    """

    build: Build
    context: int
    vocab: int  # ids from here up are padding
    width: int  # of the residual stream
    logit_width: int
    kv_heads: int
    head_dim: int
    layers: range

    def embed(self, tokens: Tensor, residual: Tensor) -> None: ...

    def layer(self, index: int, residual: Tensor, batch: Batch, cache: Cache) -> None: ...

    def head(self, residual: Tensor, picks: Tensor, logits: Tensor) -> None: ...
