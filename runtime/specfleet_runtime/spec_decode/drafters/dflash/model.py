"""DFlash's layers on the runtime's kernels. They are Qwen3's, and differ only in what their attention sees."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from specfleet_api.settings import CacheType
from specfleet_kernels.interface import MAX_SPAN_ROWS, AttentionMetadata, DeferredNorm, KVCache
from specfleet_runtime.kv_cache.spec import KVCacheSpec
from specfleet_runtime.layers.attention import Attention, AttentionConfig
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.linear import Linear
from specfleet_runtime.layers.lm_head import LMHead
from specfleet_runtime.layers.norm import RMSNorm
from specfleet_runtime.layers.rotary import RotaryEmbedding
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import pad, padded_width
from specfleet_runtime.loading.weight_spec import TensorSplit
from specfleet_runtime.models.architecture import Architecture, reject_unused_tensors
from specfleet_runtime.models.families.qwen3 import Qwen3
from specfleet_runtime.spec_decode.drafters.dflash.config import LayerMask, read_config
from specfleet_runtime.spec_decode.drafters.heads import vocabulary
from specfleet_runtime.spec_decode.drafters.heads.checkpoint import HeadCheckpoint
from specfleet_runtime.spec_decode.drafters.interface import TargetModel

TENSOR_PREFIXES = {"model.": ""}
TRAINING_ONLY_PREFIXES = ("t2d", "verifier_", "rotary_emb.")


def _whole_block_masks(buffers: SharedBuffers) -> Tensor:
    """For each row, a tree mask with a bit for every row of its block."""
    return buffers.get("block masks", dtype=torch.int32)


@dataclass(frozen=True)
class BidirectionalAttentionConfig(AttentionConfig):
    def load(self, loader: WeightLoader, prefix: str, buffers: SharedBuffers, rotary: RotaryEmbedding) -> Attention:
        return BidirectionalAttention(self, loader, prefix, buffers, rotary)


class BidirectionalAttention(Attention):
    """A block's rows are rotated and stored as a chain, and then each attends to all of them.

    A sliding window is therefore measured from the block's last row.
    """

    def attend(
        self,
        residual: Tensor,
        next_norm: DeferredNorm | None,
        batch: AttentionMetadata,
        cache: KVCache,
        cache_layer: int,
    ) -> None:
        whole_blocks = replace(batch, tree_masks=_whole_block_masks(self._buffers)[: len(residual)])
        super().attend(residual, next_norm, whole_blocks, cache, cache_layer)


class DflashModel:
    """The `Model` that runs blocks. The caller gives their size to `set_block_size` before each pass."""

    is_sharded = False

    def __init__(self, checkpoint: HeadCheckpoint, target: TargetModel) -> None:
        target_hidden_size = target.checkpoint.config["hidden_size"]
        self.config = read_config(checkpoint, len(target.model.layer_indices), target_hidden_size)
        checkpoint.config = self.config.qwen3_config
        architecture = Qwen3.describe(checkpoint)
        vocabulary.check_vocab_size(checkpoint, architecture, target)
        if self.config.mask_token_id >= architecture.vocab_size:
            raise checkpoint.load_error(f"its mask_token_id, {self.config.mask_token_id}, is outside the vocabulary")

        self.load_config = target.model.load_config.for_drafter()
        self.weight_format_name = self.load_config.weight_format.name
        self.max_model_len = target.model.max_model_len
        self.vocab_size = architecture.vocab_size  # The mask token is often one that the tokenizer lacks.
        self.padded_hidden_size = padded_width(architecture.hidden_size)
        self.layer_indices = range(architecture.num_layers)
        self._kernels = self.load_config.kernels
        buffers = SharedBuffers(self.load_config.max_num_tokens, self._kernels.device)
        self._block_masks = _whole_block_masks(buffers)
        self._block_mask = self._block_masks.new_zeros(())

        # Neither the loader nor the checkpoint is kept, since they hold the files' tensors.
        loader = WeightLoader(checkpoint, self.load_config)
        self.activations = loader.activations
        self.fc = self._load_projection(loader, checkpoint, architecture.hidden_size, target_hidden_size)
        hidden_norm_weight = loader.read_vector("hidden_norm.weight", architecture.hidden_size)
        self.hidden_norm = RMSNorm(hidden_norm_weight, architecture.rms_norm_eps, buffers)
        self._embed = vocabulary.load_embedding(checkpoint, architecture.hidden_size, target, buffers)
        self._load_layers(loader, architecture, buffers)
        self._load_lm_head(checkpoint, loader, architecture, target, buffers)

        unused = [name for name in checkpoint.unused_names() if not name.startswith(TRAINING_ONLY_PREFIXES)]
        reject_unused_tensors(checkpoint, unused)

    def set_block_size(self, block_size: int) -> None:
        self._block_mask.fill_((1 << block_size) - 1)

    def kv_cache_specs(self, dtype: CacheType) -> list[KVCacheSpec]:
        return [layer.attention.kv_cache_spec(TensorSplit(), dtype) for layer in self._layer_configs]

    def embed(self, tokens: Tensor, residual: Tensor) -> None:
        self._embed(tokens, residual)

    def forward_layer(
        self, index: int, residual: Tensor, batch: AttentionMetadata, cache: KVCache, cache_layer: int
    ) -> None:
        num_tokens = len(residual)
        layer = self.layers[index]
        if index == 0:
            self._widen_masks(batch.tree_masks)
            self._kernels.norm(residual, layer.attention_norm(num_tokens))
        next_norm = self.layers[index + 1].attention_norm(num_tokens) if index + 1 < len(self.layers) else None
        layer(residual, next_norm, batch, cache, cache_layer)

    def compute_logits(self, residual: Tensor, logits_indices: Tensor, logits: Tensor) -> None:
        self._lm_head(residual, logits_indices, logits)

    def _widen_masks(self, chain_masks: Tensor) -> None:
        """A padding row keeps its mask of 0."""
        masks = self._block_masks[: len(chain_masks)]

        def widen() -> None:
            torch.clamp_max(chain_masks, 1, out=masks).mul_(self._block_mask).bitwise_or_(chain_masks)

        self._kernels.run_torch_op(widen)

    def _load_projection(
        self, loader: WeightLoader, checkpoint: HeadCheckpoint, hidden_size: int, target_hidden_size: int
    ) -> Linear:
        num_inputs = len(self.config.hidden_state_layers) * target_hidden_size
        # The target's hidden states come padded layer by layer, so the columns are padded in the same way.
        by_layer = checkpoint.read("fc.weight", (hidden_size, num_inputs)).view(hidden_size, -1, target_hidden_size)
        return Linear.from_tensor(loader, pad(by_layer, 2).flatten(1))

    def _load_layers(self, loader: WeightLoader, architecture: Architecture, buffers: SharedBuffers) -> None:
        # A block may reach past the last position of the context.
        rotary = RotaryEmbedding(architecture.rotary, self.max_model_len + MAX_SPAN_ROWS, self._kernels)
        self._layer_configs = list(map(self._with_mask, architecture.layers, self.config.layer_masks))
        self.layers = [
            config.load(loader, f"layers.{index}", buffers, rotary, all_reduce=None)
            for index, config in enumerate(self._layer_configs)
        ]

    def _with_mask(self, layer: DecoderLayerConfig, mask: LayerMask) -> DecoderLayerConfig:
        attention_class = AttentionConfig if mask.is_causal else BidirectionalAttentionConfig
        attention = replace(
            attention_class(**{field.name: getattr(layer.attention, field.name) for field in fields(AttentionConfig)}),
            sliding_window=mask.sliding_window,
            has_qkv_bias=self.config.has_attention_bias,
            has_output_bias=self.config.has_attention_bias,
        )
        return replace(layer, attention=attention)

    def _load_lm_head(
        self,
        checkpoint: HeadCheckpoint,
        loader: WeightLoader,
        architecture: Architecture,
        target: TargetModel,
        buffers: SharedBuffers,
    ) -> None:
        """The authors' heads use the target's output matrix, and those of `speculators` may have their own."""
        self._lm_head: LMHead | vocabulary.DraftLMHead
        self.target_ids: Tensor | None = None  # for each id of a draft vocabulary
        self.draft_vocab_size = target.model.vocab_size
        if "lm_head.weight" in checkpoint or architecture.hidden_size != target.checkpoint.config["hidden_size"]:
            self._lm_head = vocabulary.DraftLMHead(checkpoint, loader, architecture, buffers)
            self.target_ids = self._lm_head.target_ids
            self.draft_vocab_size = len(self.target_ids)
            self.logits_width = self._lm_head.logits_width
        else:
            norm_weight = loader.read_vector("norm.weight", architecture.hidden_size)
            self._lm_head = vocabulary.target_lm_head(target, buffers).with_norm(norm_weight, architecture.rms_norm_eps)
            self.logits_width = padded_width(architecture.vocab_size)


class ContextModel:
    """The `Model` that stores the context. Each layer projects the same states, and none of them attends."""

    is_sharded = False
    logits_width = 0

    def __init__(self, model: DflashModel, hidden_states: Tensor) -> None:
        """The caller fills `hidden_states`, bfloat16 [rows, layers, padded_hidden_size], before each pass."""
        self._model = model
        self._hidden_states = hidden_states.flatten(1)
        self.load_config = model.load_config
        self.weight_format_name = model.weight_format_name
        self.activations = model.activations
        self.max_model_len = model.max_model_len
        self.vocab_size = model.vocab_size
        self.padded_hidden_size = model.padded_hidden_size
        self.layer_indices = model.layer_indices

    def kv_cache_specs(self, dtype: CacheType) -> list[KVCacheSpec]:
        return self._model.kv_cache_specs(dtype)

    def embed(self, tokens: Tensor, residual: Tensor) -> None:
        num_tokens = len(tokens)
        self._model.fc(self._hidden_states[:num_tokens], residual, norm=self._model.hidden_norm(num_tokens))

    def forward_layer(
        self, index: int, residual: Tensor, batch: AttentionMetadata, cache: KVCache, cache_layer: int
    ) -> None:
        attention = self._model.layers[index].attention
        assert isinstance(attention, Attention)
        attention.project_and_cache(self._model.hidden_norm(len(residual)), batch, cache, cache_layer)

    def compute_logits(self, residual: Tensor, logits_indices: Tensor, logits: Tensor) -> None:
        raise NotImplementedError("The context has no logits.")
