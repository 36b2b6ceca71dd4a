"""Loads and runs one rank's partition of a decoder-only transformer.

Loading is also calibration. A short, fixed text is run through each layer as soon as that layer is loaded, on every
tensor rank and from stage to stage. Its activations decide how the layer's weights are quantised and how its keys are
prepared for an FP8 cache. The result depends only on the weights and on the number of tensor ranks.
"""

from dataclasses import replace

import torch
from torch import Tensor

from specfleet_api import layout
from specfleet_api.settings import CacheType
from specfleet_kernels.interface import MAX_SPAN_ROWS, AttentionMetadata, KVCache
from specfleet_runtime.kv_cache.spec import KVCacheSpec, SharedKVSpec
from specfleet_runtime.layers.all_reduce import AllReduce
from specfleet_runtime.layers.attention import Attention
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.decoder_layer import DecoderLayer
from specfleet_runtime.layers.embedding import VocabParallelEmbedding
from specfleet_runtime.layers.lm_head import FINAL_NORM, LMHead
from specfleet_runtime.layers.per_layer_input import PerLayerEmbedding
from specfleet_runtime.layers.rotary import RotaryEmbedding
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig, Shard
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.quantization.fp8 import FP8
from specfleet_runtime.loading.quantization.int4 import gptq_biases
from specfleet_runtime.models.architecture import Architecture, layer_prefix, reject_unused_tensors
from specfleet_runtime.models.formats import ModelFormats
from specfleet_runtime.models.partition import ModelPartition

# More text changes the calibration little. Any other text changes the bits of the logits.
CALIBRATION_TEXT = """The harbour opened in 1874. "Why so late?" asked Maria.

def mean(xs):
    return sum(xs) / len(xs)

Water expands when it freezes, which is why ice floats on a lake in winter."""
NUM_CALIBRATION_TOKENS = 36  # They must fit in one page.

GIB = 2**30


class Transformer:
    """A `Model` of any `Architecture`."""

    def __init__(self, architecture: Architecture, checkpoint: Checkpoint, config: LoadConfig) -> None:
        shard = config.shard
        loader = WeightLoader(checkpoint, config, will_calibrate=True)
        refusal = layout.split_error(architecture.num_heads, architecture.num_layers, shard.tp_size, shard.pp_size)
        if refusal:
            raise checkpoint.load_error(refusal)

        formats = ModelFormats(architecture, loader.declared_formats, config.weight_format)
        partition = ModelPartition(architecture, shard, formats)
        _check_pipeline(partition, checkpoint)
        _check_memory(partition, loader)
        _download_weights(partition, checkpoint, shard)

        self.partition = partition
        self._kernels = config.kernels
        self.load_config = replace(config, shard=Shard(), activations=loader.activations)
        self.weight_format_name = formats.name
        self.activations = loader.activations
        self.max_model_len = min(config.max_model_len or architecture.max_model_len, architecture.max_model_len)
        self.vocab_size = min(architecture.vocab_size, checkpoint.tokenizer_vocab_size)
        self.padded_hidden_size = partition.padded_hidden_size
        self.logits_width = partition.num_local_logits * shard.tp_size
        self.layer_indices = partition.layer_indices
        self.is_sharded = shard.tp_size * shard.pp_size > 1

        buffers = SharedBuffers(max(config.max_num_tokens, NUM_CALIBRATION_TOKENS), self._kernels.device)
        all_reduce = AllReduce(config, buffers, self.padded_hidden_size) if shard.tp_size > 1 else None
        # The largest tensors come first, while there is memory to spare for their copies.
        if partition.has_lm_head:
            self.lm_head = LMHead(architecture.lm_head, loader, buffers)
            loader.release_staging()
        if partition.has_embedding:
            tied_table = self.lm_head.tied_table() if partition.has_tied_table else None
            self.embedding = VocabParallelEmbedding(architecture.embedding, loader, buffers, all_reduce, tied_table)
        self.per_layer_embedding = None
        if architecture.per_layer_embedding:
            self.per_layer_embedding = PerLayerEmbedding(architecture.per_layer_embedding, loader, buffers)
        self.rotaries = {
            rotary: RotaryEmbedding(rotary, self.max_model_len, self._kernels) for rotary in partition.rotary_configs
        }
        self.layers = self._load_and_calibrate_layers(loader, buffers, all_reduce)
        loader.release_staging()

    def kv_cache_specs(self, dtype: CacheType) -> list[KVCacheSpec]:
        return self.partition.kv_cache_specs(dtype)

    def whole_model_cache_specs(self, dtype: CacheType) -> list[KVCacheSpec]:
        return self.partition.whole_model_cache_specs(dtype)

    def embed(self, tokens: Tensor, residual: Tensor) -> None:
        self.embedding(tokens, residual)
        if self.per_layer_embedding:
            self.per_layer_embedding(tokens, residual)

    def forward_layer(
        self, index: int, residual: Tensor, batch: AttentionMetadata, cache: KVCache, cache_layer: int
    ) -> None:
        num_tokens = len(residual)
        layer = self.layers[index]
        if index == self.layer_indices.start:  # For the other layers, the one before has filled this norm.
            self._kernels.norm(residual, layer.attention_norm(num_tokens))

        next_layer = self.layers.get(index + 1)
        next_norm = next_layer.attention_norm(num_tokens) if next_layer else None
        layer(residual, next_norm, batch, cache, cache_layer)

    def compute_logits(self, residual: Tensor, logits_indices: Tensor, logits: Tensor) -> None:
        self.lm_head(residual, logits_indices, logits)

    def _load_and_calibrate_layers(
        self, loader: WeightLoader, buffers: SharedBuffers, all_reduce: AllReduce | None
    ) -> dict[int, DecoderLayer]:
        partition = self.partition
        shard = loader.config.shard
        device = self._kernels.device
        num_tokens = NUM_CALIBRATION_TOKENS
        batch = _calibration_batch(device)

        residual = torch.zeros(num_tokens, self.padded_hidden_size, device=device)
        if partition.has_embedding:
            self.embed(_calibration_tokens(loader.checkpoint, device) % self.vocab_size, residual)

        layers: dict[int, DecoderLayer] = {}
        specs = self.kv_cache_specs("bf16")
        sources = {spec.source_layer for spec in specs if isinstance(spec, SharedKVSpec)}
        source_caches: dict[int, KVCache] = {}
        for index, config, cache_spec in zip(self.layer_indices, partition.layers, specs, strict=True):
            layer = config.load(loader, layer_prefix(index), buffers, self.rotaries[config.rotary], all_reduce)
            if index == self.layer_indices.start and not partition.has_embedding:
                # Waiting for the stage before ours only now lets all the stages download at once.
                shard.require_communicator().receive(residual)

            self._kernels.norm(residual, layer.attention_norm(num_tokens))
            if isinstance(cache_spec, SharedKVSpec):
                layer(residual, None, batch, source_caches[cache_spec.source_layer], cache_layer=0)
                source = layers[cache_spec.source_layer].attention
                assert isinstance(layer.attention, Attention) and isinstance(source, Attention)
                layer.attention.share_calibration(source)
            else:
                cache = cache_spec.allocate(self._kernels, num_layers=1, num_pages=1)
                layer(residual, None, batch, cache, cache_layer=0)
                layer.attention.calibrate(num_tokens)
                if index in sources:
                    source_caches[index] = cache
            layers[index] = layer

        if partition.has_lm_head:
            self.lm_head.calibrate(residual[1:].cpu())  # The first token's activations are not typical.
        else:
            shard.require_communicator().send(residual)
        return layers


def _check_pipeline(partition: ModelPartition, checkpoint: Checkpoint) -> None:
    refusal = partition.pipeline_error()
    if refusal:
        raise checkpoint.load_error(refusal)


def _check_memory(partition: ModelPartition, loader: WeightLoader) -> None:
    """Needs only config.json, and so refuses a model that cannot fit before any of its weights is downloaded."""
    config = loader.config
    if config.get_free_bytes is None:
        return
    free_bytes = config.get_free_bytes()
    if partition.weight_bytes <= free_bytes:
        return

    needed = f"{partition.weight_bytes / GIB:.2f} GiB"
    if not partition.formats.is_quantized:
        fp8_formats = ModelFormats(partition.architecture, loader.declared_formats, FP8)
        in_fp8 = ModelPartition(partition.architecture, config.shard, fp8_formats)
        needed += f" ({in_fp8.weight_bytes / GIB:.2f} with fp8 weights)"
    memory = "memory" if config.kernels.device.type == "cpu" else "the GPU's memory"
    raise loader.checkpoint.load_error(
        f"its weights need {needed}, and {max(free_bytes, 0) / GIB:.2f} GiB of {memory} is free"
    )


def _download_weights(partition: ModelPartition, checkpoint: Checkpoint, shard: Shard) -> None:
    """Fetches the files that this pipeline stage needs, and refuses tensors that no stage would read."""
    architecture = partition.architecture
    listed = checkpoint.listed_tensor_names()
    spare_biases = gptq_biases(listed)
    reject_unused_tensors(checkpoint, set(architecture.unused_tensors(listed)) - spare_biases)

    if shard.pp_size > 1:
        prefixes = [f"{layer_prefix(index)}." for index in partition.layer_indices]
        if partition.has_embedding:
            prefixes.append(checkpoint.embeddings_name)
        if partition.has_lm_head:
            prefixes += [FINAL_NORM, checkpoint.lm_head_name]
        checkpoint.needed_prefixes = tuple(prefixes)

    # The files may hold tensors that the index leaves out.
    unused = architecture.unused_tensors(checkpoint.stored_tensor_names())
    reject_unused_tensors(
        checkpoint, [name for name in unused if name not in spare_biases or checkpoint.read(name).any()]
    )


def _calibration_tokens(checkpoint: Checkpoint, device: torch.device) -> Tensor:
    filler = range(NUM_CALIBRATION_TOKENS)  # for a tokenizer that makes too few tokens of the text
    tokens = [*checkpoint.tokenizer.encode(CALIBRATION_TEXT).ids, *filler]
    return torch.tensor(tokens[:NUM_CALIBRATION_TOKENS], dtype=torch.int32, device=device)


def _calibration_batch(device: torch.device) -> AttentionMetadata:
    """The prefill of one sequence, all in page 0."""
    positions = torch.arange(NUM_CALIBRATION_TOKENS, dtype=torch.int32, device=device)
    span_starts = range(0, NUM_CALIBRATION_TOKENS, MAX_SPAN_ROWS)
    return AttentionMetadata(
        prefix_lens=positions,
        tree_masks=torch.ones_like(positions),
        slot_mapping=positions,
        query_start_loc=positions.new_tensor([*span_starts, NUM_CALIBRATION_TOKENS]),
        page_tables=positions.new_zeros(len(span_starts), 1),
    )
