"""The part of a model that one rank holds, and its size to the byte, worked out without loading anything."""

import math
from collections import Counter
from functools import cached_property
from typing import NamedTuple

import torch

from specfleet_api import layout
from specfleet_api.settings import CacheType
from specfleet_runtime.kv_cache.spec import KVCacheSpec, SharedKVSpec
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.embedding import TABLE_DTYPE, local_token_ids
from specfleet_runtime.layers.mtp import MtpConfig
from specfleet_runtime.layers.rotary import RotaryConfig
from specfleet_runtime.loading.config import Shard
from specfleet_runtime.loading.padding import padded_width
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.weight_format import WeightFormat
from specfleet_runtime.loading.weight_spec import LinearSpec, TensorSplit
from specfleet_runtime.models.architecture import Architecture
from specfleet_runtime.models.formats import ModelFormats

# Of the drafters that read hidden states. FP8 keys need a calibration, and a head's few layers would save little.
HEAD_KV_CACHE_DTYPE: CacheType = "bf16"


class WeightSize(NamedTuple):
    """The size of one packed weight. In a mixture, each expert has one of this size."""

    num_elements: int
    num_bytes: int  # with its scales
    num_experts: int = 1
    top_k: int = 1
    takes_fp8_activations: bool = False


class ModelPartition:
    def __init__(self, architecture: Architecture, shard: Shard, formats: ModelFormats) -> None:
        self.architecture = architecture
        self.formats = formats
        self.split = TensorSplit(shard.tp_rank, shard.tp_size, formats.declared.split_alignment)

        self.layer_indices = self._choose_layers(shard)
        self.has_embedding = 0 in self.layer_indices
        self.has_lm_head = architecture.num_layers - 1 in self.layer_indices
        self.padded_hidden_size = padded_width(architecture.hidden_size)
        self.num_local_logits = len(local_token_ids(architecture.vocab_size, self.split)) if self.has_lm_head else 0

    @property
    def layers(self) -> tuple[DecoderLayerConfig, ...]:
        return self.architecture.layers[self.layer_indices.start : self.layer_indices.stop]

    @property
    def has_tied_table(self) -> bool:
        """Whether the embeddings are looked up in the LM head's weight, and so take no memory of their own."""
        has_both = self.has_embedding and self.has_lm_head
        return has_both and self.architecture.tie_word_embeddings and not self.formats.lm_head.is_quantized

    @cached_property
    def layer_counts(self) -> Counter[DecoderLayerConfig]:
        return Counter(self.layers)

    @property
    def rotary_configs(self) -> set[RotaryConfig]:
        return {layer.rotary for layer in self.layer_counts}

    def rotary_bytes(self, max_model_len: int) -> int:
        """Of the tables of cosines and sines. Every tensor rank has them whole, and they grow with the context."""
        num_elements = sum(math.prod(rotary.table_shape(max_model_len)) for rotary in self.rotary_configs)
        return num_elements * torch.float32.itemsize

    def kv_cache_specs(self, dtype: CacheType) -> list[KVCacheSpec]:
        return self.whole_model_cache_specs(dtype)[self.layer_indices.start : self.layer_indices.stop]

    def whole_model_cache_specs(self, dtype: CacheType) -> list[KVCacheSpec]:
        """Those of every stage's layers, on this tensor rank."""
        specs = {layer: layer.attention.kv_cache_spec(self.split, dtype) for layer in self.architecture.layer_counts}
        return [specs[layer] for layer in self.architecture.layers]

    def pipeline_error(self) -> str | None:
        """Why this stage cannot run, if it needs more of an earlier stage than the residual stream."""
        if self.architecture.per_layer_embedding and not (self.has_embedding and self.has_lm_head):
            return "every layer reads the model's per-layer embeddings, so it runs in one pipeline stage"
        for index, spec in zip(self.layer_indices, self.kv_cache_specs("bf16"), strict=True):
            if isinstance(spec, SharedKVSpec) and spec.source_layer not in self.layer_indices:
                return f"layer {index} reads the KV cache of a layer in another pipeline stage, so use fewer stages"
        return None

    @cached_property
    def weight_sizes(self) -> Counter[WeightSize]:
        """How many weights of each size a forward pass multiplies by."""
        sizes = Counter[WeightSize]()
        layer_formats = self.formats.layers[self.layer_indices.start : self.layer_indices.stop]
        for (layer, formats), count in Counter(zip(self.layers, layer_formats, strict=True)).items():
            for linear, weight_format in zip(layer.linears(self.split), formats, strict=True):
                sizes[_product_size(weight_format, linear)] += count
        if self.has_lm_head:
            sizes.update(self._lm_head_sizes())
        if self.architecture.per_layer_embedding:
            sizes[_weight_size(BF16, self.architecture.per_layer_embedding.projection().local_shape)] += 1
        return sizes

    @cached_property
    def weight_bytes(self) -> int:
        """Of the matrices, their scales and the embedding table. Norms and biases are too small to count."""
        num_bytes = _total_bytes(self.weight_sizes)
        if self.has_embedding and not self.has_tied_table:
            num_bytes += math.prod(self.architecture.embedding.table_shape(self.split)) * TABLE_DTYPE.itemsize
        if self.architecture.per_layer_embedding:
            num_bytes += math.prod(self.architecture.per_layer_embedding.table_shape) * TABLE_DTYPE.itemsize
        return num_bytes

    def _lm_head_sizes(self) -> list[WeightSize]:
        sizes = [_weight_size(self.formats.lm_head, (self.num_local_logits, self.padded_hidden_size))]
        is_quantized_here = self.formats.lm_head.is_quantized and not self.formats.is_lm_head_stored_quantized
        if is_quantized_here and not self.formats.lm_head.smooths_inputs:
            lm_head = self.architecture.lm_head
            sizes.append(_weight_size(BF16, lm_head.selection_shape()))
            sizes.append(_weight_size(self.formats.lm_head, lm_head.correction_shape(self.split)))
        return sizes

    def _choose_layers(self, shard: Shard) -> range:
        """Gives each pipeline stage about the same bytes, with the embedding table and the LM head counted in."""
        architecture = self.architecture
        layer_size = architecture.mean_layer_rows * self.formats.bytes_per_weight
        embedding_in_layers = TABLE_DTYPE.itemsize * architecture.vocab_size / layer_size
        lm_head_in_layers = self.formats.lm_head.bytes_per_weight * architecture.vocab_size / layer_size
        ranges = layout.layer_ranges(shard.pp_size, architecture.num_layers, embedding_in_layers, lm_head_in_layers)
        return ranges[shard.pp_rank - 1]  # Stage 0 has the last range.


class MtpPartition(ModelPartition):
    """A tensor rank's part of the MTP layer. Its passes use the model's LM head, whose bytes are the model's."""

    def __init__(self, mtp: MtpConfig, architecture: Architecture, shard: Shard, formats: ModelFormats) -> None:
        super().__init__(architecture, shard, formats)
        self._mtp = mtp
        self.layer_indices = range(1)

    @property
    def layers(self) -> tuple[DecoderLayerConfig, ...]:
        return (self._mtp.layer,)

    def kv_cache_specs(self, dtype: CacheType) -> list[KVCacheSpec]:
        """A drafter's cache has a data type of its own, whatever the model's is."""
        return [self._mtp.layer.attention.kv_cache_spec(self.split, HEAD_KV_CACHE_DTYPE)]

    @cached_property
    def weight_sizes(self) -> Counter[WeightSize]:
        return self._own_sizes + Counter(self._lm_head_sizes())

    @cached_property
    def weight_bytes(self) -> int:
        return _total_bytes(self._own_sizes)

    @cached_property
    def _own_sizes(self) -> Counter[WeightSize]:
        mtp = self._mtp
        linears = [(mtp.layer_prefix, linear) for linear in mtp.layer.linears(self.split)]
        if self.split.tp_rank == 0:
            linears += [("", half) for half in mtp.projection_halves()]
        return Counter(_product_size(self.formats.format_of(prefix, linear), linear) for prefix, linear in linears)


def _total_bytes(sizes: Counter[WeightSize]) -> int:
    return sum(count * size.num_experts * size.num_bytes for size, count in sizes.items())


def _product_size(weight_format: WeightFormat, linear: LinearSpec) -> WeightSize:
    return WeightSize(
        num_elements=math.prod(linear.local_shape),
        num_bytes=weight_format.product_bytes(linear),
        num_experts=linear.num_experts or 1,
        top_k=linear.top_k,
        takes_fp8_activations=weight_format.takes_fp8_activations,
    )


def _weight_size(weight_format: WeightFormat, shape: tuple[int, int]) -> WeightSize:
    num_outputs, num_inputs = shape
    return WeightSize(num_outputs * num_inputs, weight_format.num_bytes(num_outputs, num_inputs))
