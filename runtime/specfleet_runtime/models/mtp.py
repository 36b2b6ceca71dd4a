"""Loads and runs one rank's part of a model's multi-token prediction (MTP) layer.

The layer is split over the tensor ranks as the model's own layers are, since it is as large as one of them. Only the
driver knows which hidden states a pass needs. So it alone projects the inputs, and the others get the result through
the ranks' usual sum.
"""

import string
from dataclasses import replace

from torch import Tensor

from specfleet_api.settings import CacheType
from specfleet_kernels.interface import AttentionMetadata, KVCache
from specfleet_runtime.kv_cache.spec import KVCacheSpec
from specfleet_runtime.layers.all_reduce import AllReduce
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.linear import load_linear
from specfleet_runtime.layers.lm_head import FINAL_NORM
from specfleet_runtime.layers.mtp import MtpConfig
from specfleet_runtime.layers.norm import RMSNorm, read_norm_weight
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.models.architecture import reject_unused_tensors, unused_in_layer
from specfleet_runtime.models.transformer import Transformer

# Some checkpoints repeat the model's embedding table and LM head within the layer.
COPIES_OF_SHARED_WEIGHTS = ("embed_tokens.", "shared_head.head.")


class MtpModel:
    """A `Model` of one layer, with a second input: the driver fills `input_states` before each pass.

    A row's state is the target's output or this layer's own, after the final norm of whichever made it.
    """

    layer_indices = range(1)

    def __init__(self, config: MtpConfig, target: Transformer, checkpoint: Checkpoint, load_config: LoadConfig) -> None:
        """`load_config` is the one that the target was loaded with."""
        _reject_unused_tensors(config, checkpoint)
        checkpoint.download_prediction_layers()

        self._target = target
        self._config = config
        self.load_config = target.load_config
        self.weight_format_name = target.weight_format_name
        self.activations = target.activations
        self.max_model_len = target.max_model_len
        self.vocab_size = target.vocab_size
        self.padded_hidden_size = target.padded_hidden_size
        self.logits_width = target.logits_width
        self.is_sharded = target.is_sharded
        self._kernels = target.load_config.kernels
        self._is_driver = load_config.shard.tp_rank == 0

        loader = WeightLoader(checkpoint, replace(target.load_config, shard=load_config.shard))
        self._split = loader.split
        buffers = SharedBuffers(self.load_config.max_num_tokens, self._kernels.device)
        self._all_reduce = AllReduce(loader.config, buffers, self.padded_hidden_size) if self.is_sharded else None
        self.input_states = buffers.get("states", self.padded_hidden_size)
        self._embeddings = buffers.get("embedded", self.padded_hidden_size)

        self._load_norms(loader, buffers)
        if self._is_driver:
            halves = [load_linear(loader, "", half) for half in config.projection_halves()]
            self._from_embedding, self._from_state = halves
        rotary = target.rotaries[config.layer.rotary]
        self._layer = config.layer.load(loader, config.layer_prefix, buffers, rotary, self._all_reduce)
        loader.release_staging()

    def kv_cache_specs(self, dtype: CacheType) -> list[KVCacheSpec]:
        return [self._config.layer.attention.kv_cache_spec(self._split, dtype)]

    def embed(self, tokens: Tensor, residual: Tensor) -> None:
        num_tokens = len(tokens)
        self._target.embed(tokens, self._embeddings[:num_tokens])
        if self._all_reduce is None:
            self._project(residual)
            return

        if self._is_driver:
            self._project(self._all_reduce.partial[:num_tokens])
        self._kernels.run_torch_op(residual.zero_)
        self._all_reduce.add_to(residual, norm=None)

    def forward_layer(
        self, index: int, residual: Tensor, batch: AttentionMetadata, cache: KVCache, cache_layer: int
    ) -> None:
        self._kernels.norm(residual, self._layer.attention_norm(len(residual)))
        self._layer(residual, None, batch, cache, cache_layer)

    def compute_logits(self, residual: Tensor, logits_indices: Tensor, logits: Tensor) -> None:
        self._lm_head(residual, logits_indices, logits)

    def _project(self, out: Tensor) -> None:
        """The projection takes the embedding and the state side by side. Here that is the sum of two products."""
        num_tokens = len(out)
        self._kernels.norm(self._embeddings[:num_tokens], self._embedding_norm(num_tokens))
        self._from_embedding(self._embedding_norm(num_tokens), out)
        self._kernels.norm(self.input_states[:num_tokens], self._state_norm(num_tokens))
        self._from_state(self._state_norm(num_tokens), out, add=True)

    def _load_norms(self, loader: WeightLoader, buffers: SharedBuffers) -> None:
        config = self._config
        self.rms_norm_eps = config.layer.rms_norm_eps

        def read_weight(name: str) -> Tensor:
            return read_norm_weight(loader, name, config.layer.hidden_size, config.layer.zero_centered_norms)

        self._embedding_norm = RMSNorm(read_weight(config.embedding_norm), self.rms_norm_eps, buffers)
        self._state_norm = RMSNorm(read_weight(config.hidden_norm), self.rms_norm_eps, buffers)
        self.target_norm_weight = read_weight(FINAL_NORM)
        self.final_norm_weight = read_weight(config.final_norm)
        self._lm_head = self._target.lm_head.with_norm(self.final_norm_weight, self.rms_norm_eps)


def _reject_unused_tensors(config: MtpConfig, checkpoint: Checkpoint) -> None:
    """Any prediction layers after the first are left alone, and the first runs in their place."""
    prefix = f"{config.layer_prefix}."
    any_layer_prefix = config.layer_prefix.rstrip(string.digits)
    own_parts = (config.projection, config.embedding_norm, config.hidden_norm, config.final_norm)
    expected_prefixes = (*(f"{part}." for part in own_parts), *(prefix + name for name in COPIES_OF_SHARED_WEIGHTS))
    names = [
        name
        for name in checkpoint.prediction_tensor_names()
        if name.endswith(".bias") or not name.startswith(expected_prefixes)
    ]

    in_layer = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    unused = [prefix + name for name in unused_in_layer(config.layer, in_layer)]
    unused += [name for name in names if not name.startswith(any_layer_prefix)]
    reject_unused_tensors(checkpoint, unused)
