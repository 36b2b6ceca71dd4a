"""What the runner needs of a model."""

from typing import Protocol

from torch import Tensor

from specfleet_api.settings import Activations, CacheType
from specfleet_kernels.interface import AttentionMetadata, KVCache
from specfleet_runtime.kv_cache.spec import KVCacheSpec
from specfleet_runtime.loading.config import LoadConfig


class Model(Protocol):
    """A forward pass is `embed`, then `forward_layer` for each of `layer_indices` in order, then `compute_logits`.

    The residual stream, float32 [num_tokens, padded_hidden_size], belongs to the caller, who may read it between
    layers or send it to the next pipeline stage. Nothing may write it between two layers, because each layer has
    already prepared the next one's norm from it.
    """

    load_config: LoadConfig  # A drafter is loaded with this. It never asks for a shard, even if this model is one.
    weight_format_name: str  # of the layers' matrices
    activations: Activations  # the inputs of the layers' products
    max_model_len: int
    vocab_size: int  # Token ids from here up are padding.
    padded_hidden_size: int
    logits_width: int  # with padding; 0 on a pipeline stage that lacks the LM head
    layer_indices: range  # the layers that this pipeline stage holds
    is_sharded: bool  # If so, the other ranks must make each call of a forward pass too.

    def kv_cache_specs(self, dtype: CacheType) -> list[KVCacheSpec]:
        """One for each of `layer_indices`."""

    def embed(self, tokens: Tensor, residual: Tensor) -> None: ...

    def forward_layer(
        self, index: int, residual: Tensor, batch: AttentionMetadata, cache: KVCache, cache_layer: int
    ) -> None:
        """The layer lies at `cache_layer` in `cache`, and `batch` has the page tables of its own group."""

    def compute_logits(self, residual: Tensor, logits_indices: Tensor, logits: Tensor) -> None:
        """Fills a row of `logits` from each row of `residual` that `logits_indices` names."""
