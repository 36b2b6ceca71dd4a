"""A whole model as its config.json describes it, and the check that a checkpoint holds nothing beyond that."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from specfleet_api.pod import StartError
from specfleet_runtime.kv_cache.spec import RecurrentSpec
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.embedding import EmbeddingConfig
from specfleet_runtime.layers.lm_head import FINAL_NORM, LMHeadConfig
from specfleet_runtime.layers.mtp import MtpConfig
from specfleet_runtime.layers.per_layer_input import PerLayerEmbeddingConfig
from specfleet_runtime.layers.rotary import RotaryConfig
from specfleet_runtime.loading.checkpoint import CheckpointConfig
from specfleet_runtime.loading.padding import padded_width
from specfleet_runtime.loading.quantization.registry import TENSOR_SUFFIXES
from specfleet_runtime.loading.tensor_names import EMBEDDINGS, LAYER, LM_HEAD
from specfleet_runtime.loading.weight_spec import TensorSplit

# Tensors that a model may leave unread without changing its predictions.
IGNORED_TENSORS = re.compile(
    r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)"  # config.json gives the same
    r"|.*\.(input|output|q|k|v|kv|prob)_(scale|scale_ub|zero_point)"  # for quantising activations and the cache
    r"|.*\.(activation_scale|input_global_scale)"
    r"|(medusa_head|mtp)\..*"  # draft heads that are stored with their model
    r"|v_head\.summary\..*"  # the value head that TRL's PPO stores with its model
)


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}"


@dataclass(frozen=True, eq=False)
class Architecture:
    """Sizes are the checkpoint's, before any padding or sharding."""

    hidden_size: int
    vocab_size: int
    num_heads: int
    max_model_len: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    embedding: EmbeddingConfig
    layers: tuple[DecoderLayerConfig, ...]
    lm_head: LMHeadConfig
    ignored_tensors: tuple[str, ...] = ()  # the family's own patterns, beside `IGNORED_TENSORS`
    mtp: MtpConfig | None = None  # The files may lack it all the same.
    per_layer_embedding: PerLayerEmbeddingConfig | None = None

    @property
    def rotary(self) -> RotaryConfig:
        """The first layer's."""
        return self.layers[0].rotary

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def layer_counts(self) -> Counter[DecoderLayerConfig]:
        """Most models have one or two kinds of layer, so sums over the kinds are quick."""
        return Counter(self.layers)

    @property
    def has_experts(self) -> bool:
        return any(layer.has_experts for layer in self.layer_counts)

    @cached_property
    def mean_layer_rows(self) -> float:
        """The quantisable weights of an average layer, counted in rows of the embedding table."""
        num_weights = 0
        for layer, count in self.layer_counts.items():
            for linear in layer.linears(TensorSplit()):
                if linear.quantizable:
                    num_outputs, num_inputs = linear.local_shape
                    num_weights += count * (linear.num_experts or 1) * num_outputs * num_inputs
        return num_weights // padded_width(self.hidden_size) / self.num_layers

    def count_parameters(self) -> tuple[int, int]:
        """The parameters in matrices: all of them, and those that one token passes through."""
        num_tables = 1 if self.tie_word_embeddings else 2
        num_total = num_active = num_tables * self.vocab_size * self.hidden_size
        for layer, count in self.layer_counts.items():
            for linear in layer.linears(TensorSplit()):
                size = count * sum(matrix.num_outputs * matrix.num_inputs for matrix in linear.matrices)
                num_total += size * (linear.num_experts or 1)
                num_active += size * linear.top_k
        if self.per_layer_embedding:
            projection_size = math.prod(self.per_layer_embedding.projection().local_shape)
            num_total += math.prod(self.per_layer_embedding.table_shape) + projection_size
            num_active += projection_size
        return num_total, num_active

    def unused_tensors(self, names: Iterable[str]) -> list[str]:
        """Those of a checkpoint's tensors that the model would not read, and that might matter."""
        ignored = re.compile("|".join([IGNORED_TENSORS.pattern, *self.ignored_tensors]))
        return [name for name in names if not self._reads(name) and not ignored.fullmatch(name)]

    def _reads(self, name: str) -> bool:
        in_layer = LAYER.match(name)
        if in_layer is None:
            return _is_among(name, *self._names_outside_layers)
        index = int(in_layer[1])
        return index < self.num_layers and _is_among(name[in_layer.end() :], *self._layer_names[index])

    @cached_property
    def _names_outside_layers(self) -> tuple[set[str], set[str]]:
        vectors = {f"{EMBEDDINGS}.weight", f"{FINAL_NORM}.weight"}
        matrices = {LM_HEAD}
        if self.per_layer_embedding:
            vectors.update(self.per_layer_embedding.vector_names())
            matrices.update(self.per_layer_embedding.projection().matrix_names())
        return vectors, matrices

    @cached_property
    def _layer_names(self) -> list[tuple[set[str], set[str]]]:
        names = {layer: _names_in(layer) for layer in self.layer_counts}
        return [names[layer] for layer in self.layers]


def reject_unused_tensors(checkpoint: CheckpointConfig, names: Collection[str]) -> None:
    """A checkpoint with tensors that would stay unread was trained with parts that our model lacks."""
    if not names:
        return
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    raise checkpoint.load_error(f"its weights have {min(names)}{others}, for which config.json gives no use")


def unused_in_layer(layer: DecoderLayerConfig, names: Iterable[str]) -> list[str]:
    """As `Architecture.unused_tensors`, for names within a layer that is not one of the model's own."""
    vectors, matrices = _names_in(layer)
    return [name for name in names if not (_is_among(name, vectors, matrices) or IGNORED_TENSORS.fullmatch(name))]


def _names_in(layer: DecoderLayerConfig) -> tuple[set[str], set[str]]:
    """The names of a layer's vectors, and of its matrices."""
    matrices = {name for linear in layer.linears(TensorSplit()) for name in linear.matrix_names()}
    return set(layer.vector_names()), matrices


def _is_among(name: str, vectors: set[str], matrices: set[str]) -> bool:
    matrix, _, suffix = name.rpartition(".")
    return name in vectors or (matrix in matrices and suffix in TENSOR_SUFFIXES)


def check_model_can_draft(name: str, architecture: Architecture) -> None:
    """A draft model goes back over several passes when its tokens are rejected."""
    specs = [layer.attention.kv_cache_spec(TensorSplit(), "bf16") for layer in architecture.layer_counts]
    if any(isinstance(spec, RecurrentSpec) for spec in specs):
        raise StartError(
            f"Model {name!r} cannot be a draft model: it has recurrent layers, whose state cannot be taken back to "
            "before a rejected draft token. Use the mtp, dflash, eagle3 or suffix drafter."
        )
