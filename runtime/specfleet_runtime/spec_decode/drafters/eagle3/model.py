"""EAGLE-3's decoder layer on the runtime's kernels. It loads the formats of the authors and of `speculators`."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from specfleet_api.settings import CacheType
from specfleet_kernels.interface import AttentionMetadata, AttentionOptions, KVCache
from specfleet_runtime.kv_cache.spec import KVCacheSpec
from specfleet_runtime.layers.attention import AttentionConfig, QKNormConfig, load_qkv_transform
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.linear import Linear, load_linear
from specfleet_runtime.layers.norm import RMSNorm
from specfleet_runtime.layers.rotary import RotaryEmbedding
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import pad, pad_heads, padded_width
from specfleet_runtime.loading.weight_spec import TensorSplit
from specfleet_runtime.models.architecture import reject_unused_tensors
from specfleet_runtime.models.families.llama import Llama
from specfleet_runtime.spec_decode.drafters.eagle3.config import read_config
from specfleet_runtime.spec_decode.drafters.heads import vocabulary
from specfleet_runtime.spec_decode.drafters.heads.checkpoint import HeadCheckpoint
from specfleet_runtime.spec_decode.drafters.heads.ops import InPlaceRMSNorm
from specfleet_runtime.spec_decode.drafters.interface import TargetModel

TENSOR_PREFIXES = {"midlayer.": "layer.", "layers.0.": "layer."}  # The two formats name the layer differently.
TRAINING_ONLY_PREFIXES = ("t2d", "verifier_", "rotary_emb.", "layer.self_attn.rotary_emb.")


class LlamaWithQKNorm(Llama):
    def attention(self, layer_index: int) -> AttentionConfig:
        return replace(super().attention(layer_index), qk_norm=QKNormConfig(self.config.rms_norm_eps))


class Eagle3Model:
    """A `Model` with a second input: each row has a state beside its token.

    Before each forward pass, the caller fills `input_states`, either with `project` or from the last pass's output. The
    caller also applies `input_norm` before `project`, and `output_norm` to an output that it feeds back, if the head
    has them.
    """

    layer_indices = range(1)
    is_sharded = False

    def __init__(self, checkpoint: HeadCheckpoint, target: TargetModel) -> None:
        self._config = read_config(checkpoint, len(target.model.layer_indices))
        checkpoint.config = self._config.llama_config
        family = LlamaWithQKNorm if "layer.self_attn.q_norm.weight" in checkpoint else Llama
        self._architecture = family.describe(checkpoint)
        if self._architecture.num_layers != 1:
            raise checkpoint.load_error(f"it has {self._architecture.num_layers} layers, and only one is supported")

        self.hidden_state_layers = self._config.hidden_state_layers
        self.load_config = target.model.load_config.for_drafter()
        self.weight_format_name = self.load_config.weight_format.name
        self.max_model_len = target.model.max_model_len
        self.vocab_size = target.model.vocab_size
        self.padded_hidden_size = padded_width(self._architecture.hidden_size)
        attention = self._architecture.layers[0].attention
        assert isinstance(attention, AttentionConfig)
        self._attention = replace(attention, sliding_window=self._config.sliding_window)
        self._kernels = self.load_config.kernels
        self._buffers = SharedBuffers(self.load_config.max_num_tokens, self._kernels.device)
        self.input_states = self._buffers.get("states", self.padded_hidden_size)
        self._embeddings = self._buffers.get("embedded", self.padded_hidden_size)

        # Neither the loader nor the checkpoint is kept, since they hold the files' tensors.
        loader = WeightLoader(checkpoint, self.load_config)
        self.activations = loader.activations
        self._fc = self._load_projection(loader, checkpoint, target)
        self.input_norm = self._load_input_norm(checkpoint, target)
        vocabulary.check_vocab_size(checkpoint, self._architecture, target)
        self._embed = vocabulary.load_embedding(checkpoint, self._architecture.hidden_size, target, self._buffers)
        self._load_layer(loader, checkpoint)
        self._lm_head = vocabulary.DraftLMHead(checkpoint, loader, self._architecture, self._buffers)
        self.target_ids = self._lm_head.target_ids
        self.logits_width = self._lm_head.logits_width
        self._residual_norm = self._load_optional_norm(checkpoint, target, "norm_before_residual", "layer.hidden_norm")
        self.output_norm = self._load_optional_norm(checkpoint, target, "norm_output", "norm")

        unused = [name for name in checkpoint.unused_names() if not name.startswith(TRAINING_ONLY_PREFIXES)]
        reject_unused_tensors(checkpoint, unused)

    def project(self, hidden_states: Tensor) -> None:
        """Fills `input_states` from the target's, bfloat16 [rows, layers * padded hidden_size]. It can be captured."""
        self._fc(hidden_states, self.input_states[: len(hidden_states)])

    def _start_residual(self, residual: Tensor) -> None:
        residual.copy_(self.input_states[: len(residual)])
        if self._residual_norm:
            self._residual_norm(residual)

    def kv_cache_specs(self, dtype: CacheType) -> list[KVCacheSpec]:
        return [self._attention.kv_cache_spec(TensorSplit(), dtype)]

    def embed(self, tokens: Tensor, residual: Tensor) -> None:
        """The embeddings feed attention only, and not the residual stream."""
        self._kernels.run_torch_op(partial(self._start_residual, residual))
        self._embed(tokens, self._embeddings[: len(tokens)])

    def forward_layer(
        self, index: int, residual: Tensor, batch: AttentionMetadata, cache: KVCache, cache_layer: int
    ) -> None:
        kernels = self._kernels
        num_tokens = len(residual)
        qkv = self._qkv[:num_tokens]
        attention_output = self._attention_output[:num_tokens]

        # The QKV projection takes the embedding and the state side by side. Here that is the sum of two products.
        kernels.norm(self._embeddings[:num_tokens], self._embedding_norm(num_tokens))
        self._qkv_from_embedding(self._embedding_norm(num_tokens), qkv.flatten(1))
        kernels.norm(self.input_states[:num_tokens], self._state_norm(num_tokens))
        self._qkv_from_state(self._state_norm(num_tokens), qkv.flatten(1), add=True)

        kernels.rope_and_cache(qkv, self._qkv_transform, batch, cache, cache_layer)
        options = AttentionOptions(window=self._attention.sliding_window)
        kernels.attention(qkv, batch, cache, cache_layer, self._attention.softmax_scale, attention_output, options)
        self._o_proj(attention_output, residual, add=True, norm=self._mlp_norm(num_tokens))
        self._mlp(self._mlp_norm(num_tokens), residual, None, batch)

    def compute_logits(self, residual: Tensor, logits_indices: Tensor, logits: Tensor) -> None:
        self._lm_head(residual, logits_indices, logits)

    def _load_projection(self, loader: WeightLoader, checkpoint: HeadCheckpoint, target: TargetModel) -> Linear:
        hidden_size = self._architecture.hidden_size
        target_hidden_size = target.checkpoint.config["hidden_size"]
        weight = checkpoint.read("fc.weight", (hidden_size, len(self.hidden_state_layers) * target_hidden_size))
        # The target's hidden states come padded layer by layer, so the columns are padded in the same way.
        by_layer = weight.view(hidden_size, -1, target_hidden_size)
        return Linear.from_tensor(loader, pad(by_layer, 2).flatten(1))

    def _load_input_norm(self, checkpoint: HeadCheckpoint, target: TargetModel) -> InPlaceRMSNorm | None:
        """`norm_before_fc` normalises the layers' hidden states together, and `fc_norm` each by itself."""
        num_layers = len(self.hidden_state_layers)
        target_hidden_size = target.checkpoint.config["hidden_size"]
        eps = self._architecture.rms_norm_eps
        if "norm_before_fc" in self._config.norm_flags:
            weight = checkpoint.read("input_norm.weight", (num_layers * target_hidden_size,))
            return InPlaceRMSNorm(weight.view(-1, target_hidden_size), eps, target, num_axes=2)
        if "fc_norm" in self._config.norm_flags:
            weights = [checkpoint.read(f"fc_norm.{index}.weight", (target_hidden_size,)) for index in range(num_layers)]
            return InPlaceRMSNorm(torch.stack(weights), eps, target)
        return None

    def _load_layer(self, loader: WeightLoader, checkpoint: HeadCheckpoint) -> None:
        architecture = self._architecture
        attention = self._attention

        projections = [
            checkpoint.read(f"layer.{matrix.name}.weight", (matrix.num_outputs, 2 * matrix.num_inputs))
            for matrix in attention.qkv_proj(loader.split).matrices
        ]
        from_embedding, from_state = pad_heads(torch.cat(projections), 0, attention.head_dim).chunk(2, dim=1)
        self._qkv_from_embedding = Linear.from_tensor(loader, from_embedding)
        self._qkv_from_state = Linear.from_tensor(loader, from_state)
        self._embedding_norm = self._load_norm(loader, "layer.input_layernorm")
        self._state_norm = self._load_norm(loader, "layer.hidden_norm")

        rotary = RotaryEmbedding(architecture.rotary, self.max_model_len, self._kernels)
        self._qkv_transform = load_qkv_transform(attention, loader, "layer", rotary)
        self._o_proj = load_linear(loader, "layer", attention.o_proj(loader.split))
        self._qkv = self._buffers.get("qkv", *self._qkv_transform.gains.shape)
        attention_width = attention.local_query_width(loader.split)
        self._attention_output = self._buffers.get("attended", attention_width, dtype=torch.bfloat16)

        self._mlp_norm = self._load_norm(loader, "layer.post_attention_layernorm")
        self._mlp = architecture.layers[0].mlp.load(loader, "layer", self._buffers)

    def _load_norm(self, loader: WeightLoader, name: str) -> RMSNorm:
        weight = loader.read_vector(f"{name}.weight", self._architecture.hidden_size)
        return RMSNorm(weight, self._architecture.rms_norm_eps, self._buffers)

    def _load_optional_norm(
        self, checkpoint: HeadCheckpoint, target: TargetModel, flag: str, name: str
    ) -> InPlaceRMSNorm | None:
        if flag not in self._config.norm_flags:
            return None
        return InPlaceRMSNorm(checkpoint.read(f"{name}.weight"), self._architecture.rms_norm_eps, target)
