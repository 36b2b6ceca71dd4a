"""One layer of a decoder: a token mixer and then an MLP, each of which adds its result to the residual stream."""

from dataclasses import dataclass

from torch import Tensor

from specfleet_kernels.interface import AttentionMetadata, DeferredNorm, KVCache
from specfleet_runtime.layers.all_reduce import AllReduce
from specfleet_runtime.layers.block import FeedForwardConfig, TokenMixerConfig
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.norm import RMSNorm, read_norm_weight
from specfleet_runtime.layers.rotary import RotaryConfig, RotaryEmbedding
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.weight_spec import LinearSpec, TensorSplit


@dataclass(frozen=True)
class DecoderLayerConfig:
    hidden_size: int
    rms_norm_eps: float
    attention: TokenMixerConfig
    mlp: FeedForwardConfig
    rotary: RotaryConfig  # Layers that rotate alike share one object, and so one table.
    # The names of the norms before the two blocks, within a layer.
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    zero_centered_norms: bool = False  # If so, the layer's norms multiply by 1 + weight.

    @property
    def has_experts(self) -> bool:
        return any(linear.num_experts for linear in self.linears(TensorSplit()))

    def linears(self, split: TensorSplit) -> list[LinearSpec]:
        return self.attention.linears(split) + self.mlp.linears(split)

    def vector_names(self) -> list[str]:
        norms = [f"{name}.weight" for name in (self.attention_norm, self.mlp_norm)]
        return norms + self.attention.vector_names() + self.mlp.vector_names()

    def unsupported_features(self) -> list[str]:
        return self.attention.unsupported_features() + self.mlp.unsupported_features()

    def load(
        self,
        loader: WeightLoader,
        prefix: str,
        buffers: SharedBuffers,
        rotary: RotaryEmbedding,
        all_reduce: AllReduce | None,
    ) -> "DecoderLayer":
        return DecoderLayer(self, loader, prefix, buffers, rotary, all_reduce)


class DecoderLayer:
    def __init__(
        self,
        config: DecoderLayerConfig,
        loader: WeightLoader,
        prefix: str,
        buffers: SharedBuffers,
        rotary: RotaryEmbedding,
        all_reduce: AllReduce | None,
    ) -> None:
        def load_norm(name: str) -> RMSNorm:
            weight = read_norm_weight(loader, f"{prefix}.{name}", config.hidden_size, config.zero_centered_norms)
            return RMSNorm(weight, config.rms_norm_eps, buffers)

        self._all_reduce = all_reduce
        self.attention_norm = load_norm(config.attention_norm)
        self.attention = config.attention.load(loader, prefix, buffers, rotary)
        self._mlp_norm = load_norm(config.mlp_norm)
        self._mlp = config.mlp.load(loader, prefix, buffers)

    def __call__(
        self,
        residual: Tensor,
        next_norm: DeferredNorm | None,
        batch: AttentionMetadata,
        cache: KVCache,
        cache_layer: int,
    ) -> None:
        """Adds both blocks' results to `residual`, and fills `next_norm`. `attention_norm` must be filled already."""
        num_tokens = len(residual)
        attention_input = self.attention_norm(num_tokens)
        mlp_input = self._mlp_norm(num_tokens)
        if self._all_reduce is None:
            self.attention(attention_input, residual, mlp_input, batch, cache, cache_layer)
            self._mlp(mlp_input, residual, next_norm, batch)
            return

        # A rank has only part of each block's result, so a norm can be filled only after the sum over the ranks.
        partial = self._all_reduce.partial[:num_tokens]
        self.attention(attention_input, partial, None, batch, cache, cache_layer)
        self._all_reduce.add_to(residual, mlp_input)
        self._mlp(mlp_input, partial, None, batch)
        self._all_reduce.add_to(residual, next_norm)
