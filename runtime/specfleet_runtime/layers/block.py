"""What a decoder layer needs of its two blocks: a token mixer, such as attention, and then an MLP.

Each block comes as two classes. Its config is a frozen dataclass that holds no tensors, and describes the block's
weights and cache for any rank. The block itself loads exactly what its config describes, and runs.

A block reads a `DeferredNorm`, adds this rank's part of its result to `residual`, and fills `next_norm` from the sum.
The layer may pass a buffer of zeros as `residual`, to sum the result over ranks or to normalise it.
"""

from typing import Any, Protocol

from torch import Tensor

from specfleet_api.settings import CacheType
from specfleet_kernels.interface import AttentionMetadata, DeferredNorm
from specfleet_runtime.kv_cache.spec import KVCacheSpec
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.rotary import RotaryEmbedding
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.weight_spec import LinearSpec, TensorSplit


class TokenMixer(Protocol):
    def __call__(
        self,
        hidden_states: DeferredNorm,
        residual: Tensor,
        next_norm: DeferredNorm | None,
        batch: AttentionMetadata,
        cache: Any,  # as the mixer's `KVCacheSpec` allocates it, such as a `KVCache`
        cache_layer: int,
    ) -> None: ...

    def calibrate(self, num_tokens: int) -> None:
        """Called once, after a pass that started a sequence and had a BF16 cache."""


class FeedForward(Protocol):
    def __call__(
        self, hidden_states: DeferredNorm, residual: Tensor, next_norm: DeferredNorm | None, batch: AttentionMetadata
    ) -> None: ...


class BlockConfig(Protocol):
    def linears(self, split: TensorSplit) -> list[LinearSpec]: ...

    def vector_names(self) -> list[str]:
        """The whole names, within a layer, of the tensors that it reads beside those of `linears`."""

    def unsupported_features(self) -> list[str]:
        """Phrases that complete "it uses ...", for sizes or settings that the kernels do not take."""


class TokenMixerConfig(BlockConfig, Protocol):
    def kv_cache_spec(self, split: TensorSplit, dtype: CacheType) -> KVCacheSpec: ...

    def local_query_width(self, split: TensorSplit) -> int:
        """The elements of one token's queries on a rank, each of which meets every cached token."""

    def load(
        self, loader: WeightLoader, prefix: str, buffers: SharedBuffers, rotary: RotaryEmbedding
    ) -> TokenMixer: ...


class FeedForwardConfig(BlockConfig, Protocol):
    def load(self, loader: WeightLoader, prefix: str, buffers: SharedBuffers) -> FeedForward: ...
