"""A decoder layer in which a dense MLP and a mixture of experts run side by side, as in Gemma 4.

Each branch has a norm before it and a norm after it. The sum of the two is the result that `mlp_post_norm` takes.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from specfleet_kernels.interface import AttentionMetadata, DeferredNorm
from specfleet_runtime.layers.all_reduce import AllReduce
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.decoder_layer import DecoderLayer, DecoderLayerConfig, NormLoader
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.layers.rotary import RotaryEmbedding
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.weight_spec import LinearSpec, TensorSplit


@dataclass(frozen=True, kw_only=True)
class ParallelMLPLayerConfig(DecoderLayerConfig):
    """`mlp` and `mlp_norm` are the dense branch's."""

    dense_post_norm: str
    experts: MoEConfig
    experts_norm: str
    experts_post_norm: str

    def linears(self, split: TensorSplit) -> list[LinearSpec]:
        return super().linears(split) + self.experts.linears(split)

    def vector_names(self) -> list[str]:
        norms = [f"{name}.weight" for name in (self.dense_post_norm, self.experts_norm, self.experts_post_norm)]
        return super().vector_names() + norms + self.experts.vector_names()

    def unsupported_features(self) -> list[str]:
        return super().unsupported_features() + self.experts.unsupported_features()

    def load(
        self,
        loader: WeightLoader,
        prefix: str,
        buffers: SharedBuffers,
        rotary: RotaryEmbedding,
        all_reduce: AllReduce | None,
    ) -> "ParallelMLPLayer":
        return ParallelMLPLayer(self, loader, prefix, buffers, rotary, all_reduce)


class ParallelMLPLayer(DecoderLayer):
    def __init__(
        self,
        config: ParallelMLPLayerConfig,
        loader: WeightLoader,
        prefix: str,
        buffers: SharedBuffers,
        rotary: RotaryEmbedding,
        all_reduce: AllReduce | None,
    ) -> None:
        assert config.mlp_post_norm is not None
        super().__init__(replace(config, mlp_post_norm=None), loader, prefix, buffers, rotary, all_reduce)
        self._kernels = loader.kernels

        norms = NormLoader(config, loader, prefix, buffers, all_reduce)
        self._dense_post_norm = norms.after_block(config.dense_post_norm)
        self._experts_norm = norms.before_block(config.experts_norm)
        self._experts = config.experts.load(loader, prefix, buffers)
        self._experts_post_norm = norms.after_block(config.experts_post_norm)
        # Each branch has been summed over the tensor ranks already.
        whole_norms = replace(norms, all_reduce=None)
        self._post_norm = whole_norms.after_block(config.mlp_post_norm, config.mlp_output_scale, "sum of branches")

    def _add_mlp(self, residual: Tensor, next_norm: DeferredNorm | None, batch: AttentionMetadata) -> None:
        num_tokens = len(residual)
        both_branches = self._post_norm.partial[:num_tokens]

        self._mlp(self._mlp_norm(num_tokens), self._dense_post_norm.partial[:num_tokens], None, batch)
        self._dense_post_norm.add_to(both_branches, None)

        experts_input = self._experts_norm(num_tokens)
        self._kernels.norm(residual, experts_input)
        self._experts(experts_input, self._experts_post_norm.partial[:num_tokens], None, batch, router_input=residual)
        self._experts_post_norm.add_to(both_branches, None)

        self._post_norm.add_to(residual, next_norm)
