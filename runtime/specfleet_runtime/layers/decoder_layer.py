"""One layer of a decoder: a token mixer and then an MLP, each of which adds its result to the residual stream."""

from dataclasses import dataclass, replace

from torch import Tensor

from specfleet_kernels.interface import AttentionMetadata, DeferredNorm, KVCache
from specfleet_runtime.layers.all_reduce import AllReduce
from specfleet_runtime.layers.block import FeedForwardConfig, TokenMixerConfig
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.norm import NoNorm, PostNorm, RMSNorm, read_norm_weight
from specfleet_runtime.layers.per_layer_input import PerLayerMLP, PerLayerMLPConfig
from specfleet_runtime.layers.rotary import RotaryConfig, RotaryEmbedding
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.weight_spec import LinearSpec, TensorSplit


@dataclass(frozen=True)
class DecoderLayerConfig:
    hidden_size: int
    rms_norm_eps: float
    attention: TokenMixerConfig
    mlp: FeedForwardConfig
    rotary: RotaryConfig  # Layers that rotate alike share one table.
    # The names, within a layer, of the norms on the two blocks' inputs and on their results. Any may be absent.
    attention_norm: str | None = "input_layernorm"
    mlp_norm: str | None = "post_attention_layernorm"
    attention_post_norm: str | None = None
    mlp_post_norm: str | None = None
    zero_centered_norms: bool = False  # If so, the layer's norms multiply by 1 + weight.
    output_scale: str | None = None  # the name of a scalar on the whole layer's output, which needs `mlp_post_norm`
    per_layer_mlp: PerLayerMLPConfig | None = None  # a third block, which reads an input of this layer's own

    @property
    def has_experts(self) -> bool:
        return any(linear.num_experts for linear in self.linears(TensorSplit()))

    @property
    def mlp_output_scale(self) -> str | None:
        """The last block applies `output_scale`."""
        return None if self.per_layer_mlp else self.output_scale

    def linears(self, split: TensorSplit) -> list[LinearSpec]:
        linears = self.attention.linears(split) + self.mlp.linears(split)
        return linears + (self.per_layer_mlp.linears() if self.per_layer_mlp else [])

    def vector_names(self) -> list[str]:
        norms = (self.attention_norm, self.mlp_norm, self.attention_post_norm, self.mlp_post_norm)
        names = [f"{name}.weight" for name in norms if name]
        if self.output_scale:
            names.append(self.output_scale)
        if self.per_layer_mlp:
            names.append(f"{self.per_layer_mlp.post_norm}.weight")
        return names + self.attention.vector_names() + self.mlp.vector_names()

    def unsupported_features(self) -> list[str]:
        features = self.attention.unsupported_features() + self.mlp.unsupported_features()
        return features + (self.per_layer_mlp.unsupported_features() if self.per_layer_mlp else [])

    def load(
        self,
        loader: WeightLoader,
        prefix: str,
        buffers: SharedBuffers,
        rotary: RotaryEmbedding,
        all_reduce: AllReduce | None,
    ) -> "DecoderLayer":
        return DecoderLayer(self, loader, prefix, buffers, rotary, all_reduce)


@dataclass(frozen=True)
class NormLoader:
    """Loads the norms of one layer, by their names within it."""

    config: DecoderLayerConfig
    loader: WeightLoader
    prefix: str
    buffers: SharedBuffers
    all_reduce: AllReduce | None

    def weight(self, name: str) -> Tensor:
        config = self.config
        return read_norm_weight(self.loader, f"{self.prefix}.{name}", config.hidden_size, config.zero_centered_norms)

    def before_block(self, name: str | None) -> RMSNorm:
        if name is None:
            return NoNorm(self.config.hidden_size, self.buffers)
        return RMSNorm(self.weight(name), self.config.rms_norm_eps, self.buffers)

    def after_block(self, name: str, scale_name: str | None = None, buffer_name: str = "block result") -> PostNorm:
        scale = float(self.loader.read_vector(f"{self.prefix}.{scale_name}", 1)) if scale_name else 1.0
        eps = self.config.rms_norm_eps
        return PostNorm(self.weight(name), eps, self.loader.kernels, self.buffers, self.all_reduce, scale, buffer_name)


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
        norms = NormLoader(config, loader, prefix, buffers, all_reduce)
        self.attention_norm = norms.before_block(config.attention_norm)
        self.attention = config.attention.load(loader, prefix, buffers, rotary)
        self._mlp_norm = norms.before_block(config.mlp_norm)
        self._mlp = config.mlp.load(loader, prefix, buffers)

        # A block adds straight to the residual stream, unless its result must first be summed over ranks or normalised.
        self._attention_sum: AllReduce | PostNorm | None = all_reduce
        self._mlp_sum: AllReduce | PostNorm | None = all_reduce
        if config.attention_post_norm:
            self._attention_sum = norms.after_block(config.attention_post_norm)
        if config.mlp_post_norm:
            self._mlp_sum = norms.after_block(config.mlp_post_norm, config.mlp_output_scale)

        self._per_layer_mlp = None
        if config.per_layer_mlp:
            # Every tensor rank computes the whole of this block.
            post_norm = replace(norms, all_reduce=None).after_block(config.per_layer_mlp.post_norm, config.output_scale)
            self._per_layer_mlp = PerLayerMLP(config.per_layer_mlp, loader, prefix, buffers, post_norm)

    def __call__(
        self,
        residual: Tensor,
        next_norm: DeferredNorm | None,
        batch: AttentionMetadata,
        cache: KVCache,
        cache_layer: int,
    ) -> None:
        """Adds the blocks' results to `residual`, and fills `next_norm`. `attention_norm` must be filled already."""
        self._add_attention(residual, batch, cache, cache_layer)
        if self._per_layer_mlp is None:
            self._add_mlp(residual, next_norm, batch)
        else:
            self._add_mlp(residual, self._per_layer_mlp.input_norm(len(residual)), batch)
            self._per_layer_mlp(residual, next_norm)

    def _add_attention(self, residual: Tensor, batch: AttentionMetadata, cache: KVCache, cache_layer: int) -> None:
        num_tokens = len(residual)
        hidden_states = self.attention_norm.output(num_tokens)
        next_norm = self._mlp_norm(num_tokens)
        if self._attention_sum is None:
            self.attention(hidden_states, residual, next_norm, batch, cache, cache_layer)
        else:
            self.attention(hidden_states, self._attention_sum.partial[:num_tokens], None, batch, cache, cache_layer)
            self._attention_sum.add_to(residual, next_norm)

    def _add_mlp(self, residual: Tensor, next_norm: DeferredNorm | None, batch: AttentionMetadata) -> None:
        num_tokens = len(residual)
        hidden_states = self._mlp_norm.output(num_tokens)
        if self._mlp_sum is None:
            self._mlp(hidden_states, residual, next_norm, batch)
        else:
            self._mlp(hidden_states, self._mlp_sum.partial[:num_tokens], None, batch)
            self._mlp_sum.add_to(residual, next_norm)
