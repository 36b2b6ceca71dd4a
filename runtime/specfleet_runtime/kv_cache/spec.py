"""What each layer of a model keeps in the KV cache.

A model gives one `KVCacheSpec` for each of its layers. The size of a page, the cache's tensors and the figures of
`specfleet plan` all derive from that list, so a new kind of layer is a new subclass.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specfleet_api.settings import CacheType
from specfleet_kernels.int8 import Int8Kernels
from specfleet_kernels.interface import KV_SCALE_BLOCK, PAGE_SIZE, Kernels, KVCache
from specfleet_kernels.recurrent import STATE_BLOCK_SIZE, RecurrentState

STATE_BLOCK_BYTES = STATE_BLOCK_SIZE * torch.float32.itemsize


class KVCacheSpec(ABC):
    """One layer's needs on one tensor rank. Subclasses are frozen, so that layers which are alike compare equal."""

    @property
    @abstractmethod
    def page_bytes(self) -> int:
        """The bytes that this layer stores for `PAGE_SIZE` tokens."""

    @property
    def storage_spec(self) -> "KVCacheSpec":
        """Layers for which this is equal have one layout, and so can lie in the same tensors."""
        return self

    @abstractmethod
    def num_attended_tokens(self, context_len: int) -> int:
        """How many cached tokens a step reads for a sequence of this length."""

    @abstractmethod
    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int) -> Any:
        """Makes what such layers' kernels take as their cache.

        For layers that store tokens, that is a dataclass of tensors, each [num_layers, num_pages, ...] or None.
        """

    def copy_slots(self, kernels: Kernels, cache: Any, sources: Tensor, destinations: Tensor) -> None:
        """Moves tokens within a cache from `allocate`."""
        kernels.copy_slots(cache, sources, destinations)


@dataclass(frozen=True)
class FullAttentionSpec(KVCacheSpec):
    """A key and a value for every token, all of which each later token attends to."""

    num_kv_heads: int
    head_dim: int  # padded to a size that the kernels take
    dtype: CacheType

    @property
    def page_bytes(self) -> int:
        if self.dtype != "bf16":
            num_scales = self.head_dim // KV_SCALE_BLOCK
            head_bytes = self.head_dim + num_scales * torch.float32.itemsize
        else:
            head_bytes = self.head_dim * torch.bfloat16.itemsize
        token_bytes = 2 * self.num_kv_heads * head_bytes  # a key and a value
        return PAGE_SIZE * token_bytes

    def num_attended_tokens(self, context_len: int) -> int:
        return context_len

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int) -> KVCache:
        if self.dtype == "int8":
            assert isinstance(kernels, Int8Kernels)
            return kernels.allocate_int8_kv_cache(num_layers, num_pages, self.num_kv_heads, self.head_dim)
        return kernels.allocate_kv_cache(num_layers, num_pages, self.num_kv_heads, self.head_dim, self.dtype == "fp8")


@dataclass(frozen=True)
class SlidingWindowSpec(FullAttentionSpec):
    """Stored like full attention, but only the latest tokens are read, so the pages behind them can be freed."""

    sliding_window: int  # in tokens

    @property
    def storage_spec(self) -> KVCacheSpec:
        return FullAttentionSpec(self.num_kv_heads, self.head_dim, self.dtype)

    def num_attended_tokens(self, context_len: int) -> int:
        return min(context_len, self.sliding_window)


@dataclass(frozen=True)
class SharedKVSpec(KVCacheSpec):
    """Stores nothing, and reads the keys and values of an earlier layer."""

    source_layer: int  # in the whole model

    @property
    def page_bytes(self) -> int:
        return 0

    def num_attended_tokens(self, context_len: int) -> int:
        return 0  # It has none of its own.

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int) -> None:
        return None


@dataclass(frozen=True)
class RecurrentSpec(KVCacheSpec):
    """Stores nothing for a token, and a state of one size for each sequence, however long."""

    num_blocks: int  # of `STATE_BLOCK_BYTES`

    @property
    def page_bytes(self) -> int:
        return 0

    def num_attended_tokens(self, context_len: int) -> int:
        return 0

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int) -> RecurrentState:
        """Each of these pages is large enough for a whole state."""
        pages = torch.zeros(num_pages, num_layers * self.num_blocks, STATE_BLOCK_SIZE, device=kernels.device)
        return RecurrentState(pages, first_block=0)


def attention_spec(num_kv_heads: int, head_dim: int, dtype: CacheType, sliding_window: int | None) -> KVCacheSpec:
    if sliding_window is None:
        return FullAttentionSpec(num_kv_heads, head_dim, dtype)
    return SlidingWindowSpec(num_kv_heads, head_dim, dtype, sliding_window)


def page_bytes(specs: Iterable[KVCacheSpec]) -> int:
    """The bytes that these layers store for `PAGE_SIZE` tokens."""
    return sum(spec.page_bytes for spec in specs)
