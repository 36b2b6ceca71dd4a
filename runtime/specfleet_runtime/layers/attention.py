"""Grouped-query attention with a rotary embedding, split over tensor ranks by head."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specfleet_api.settings import CacheType
from specfleet_kernels.interface import (
    AttentionMetadata,
    AttentionOptions,
    AttentionSinks,
    DeferredNorm,
    KVCache,
    ProjectionNorm,
    QKVTransform,
    SharedKeyOffset,
)
from specfleet_kernels.reference import apply_bias_and_norm
from specfleet_runtime.kv_cache.spec import KVCacheSpec, SharedKVSpec, attention_spec
from specfleet_runtime.layers import key_calibration
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.linear import load_linear
from specfleet_runtime.layers.norm import read_norm_weight
from specfleet_runtime.layers.qk_norm import ProjectionSquareSums, QKNormConfig
from specfleet_runtime.layers.rotary import PositionTemperature, RotaryEmbedding
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import padded_head_dim
from specfleet_runtime.loading.weight_spec import (
    INPUT_AXIS,
    OUTPUT_AXIS,
    FusedRows,
    LinearSpec,
    MatrixSpec,
    TensorSplit,
    features_of,
)

__all__ = ["Attention", "AttentionConfig", "PositionTemperature", "QKNormConfig", "load_qkv_transform"]

MAX_HEAD_DIM = 512


@dataclass(frozen=True)
class AttentionConfig:
    name: str  # how its tensors' names start, within a layer
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    softmax_scale: float

    # What a token attends to. By default that is all the tokens so far, as this layer cached them.
    sliding_window: int | None = None
    chunk_size: int | None = None  # The sequence is cut into chunks, and a token sees only its own.
    # The index in the model of an earlier layer, whose cache this one reads. It then has no keys or values of its own.
    kv_source_layer: int | None = None

    # How the projections are stored.
    has_fused_qkv: bool = False  # One tensor, `qkv_proj`, holds all three.
    values_use_k_proj: bool = False  # There is no `v_proj`.
    has_qkv_bias: bool = False
    has_output_bias: bool = False

    qk_norm: QKNormConfig | None = None
    temperature: PositionTemperature | None = None
    has_sinks: bool = False  # Each head has a learned logit, which joins its softmax and has no value.
    has_output_gate: bool = False  # In `q_proj`, each query is followed by a gate, whose sigmoid multiplies its result.
    output_multiplier: float = 1.0

    @property
    def writes_cache(self) -> bool:
        return self.kv_source_layer is None

    def qkv_proj(self, split: TensorSplit, head_elements: tuple[int, ...] | None = None) -> LinearSpec:
        """Queries, then keys and values, then gates. `head_elements` is the rotary embedding's order."""
        heads, kv_heads = split.local_heads(self.num_heads, self.num_kv_heads)
        queries = self._input_projection("q_proj", self.num_heads, heads)
        keys = self._input_projection("k_proj", self.num_kv_heads, kv_heads)
        values = keys if self.values_use_k_proj else self._input_projection("v_proj", self.num_kv_heads, kv_heads)
        if self.has_fused_qkv:
            sizes = (queries.num_outputs, keys.num_outputs, values.num_outputs)
            queries, keys, values = (
                replace(matrix, name=f"{self.name}.qkv_proj", rows=FusedRows(sizes, part))
                for part, matrix in enumerate((queries, keys, values))
            )

        gates = []
        if self.has_output_gate:
            gates.append(replace(queries, rows=FusedRows((self.head_dim, self.head_dim), 1)))
            queries = replace(queries, rows=FusedRows((self.head_dim, self.head_dim), 0))
        keys_and_values = [replace(keys, head_elements=head_elements), values] if self.writes_cache else []
        return LinearSpec((replace(queries, head_elements=head_elements), *keys_and_values, *gates))

    def o_proj(self, split: TensorSplit) -> LinearSpec:
        heads, _ = split.local_heads(self.num_heads, self.num_kv_heads)
        matrix = MatrixSpec(
            f"{self.name}.o_proj",
            num_outputs=self.hidden_size,
            num_inputs=self.num_heads * self.head_dim,
            split_axis=INPUT_AXIS,
            local_range=features_of(heads, self.head_dim),
            head_dim=self.head_dim,
            bias_name=f"{self.name}.o_proj.bias" if self.has_output_bias else None,
        )
        return LinearSpec((matrix,))

    def linears(self, split: TensorSplit) -> list[LinearSpec]:
        return [self.qkv_proj(split), self.o_proj(split)]

    def vector_names(self) -> list[str]:
        names = []
        if self.has_qkv_bias:
            names += [f"{name}.bias" for name in sorted(self.qkv_proj(TensorSplit()).matrix_names())]
        if self.has_output_bias:
            names.append(f"{self.name}.o_proj.bias")
        if self.qk_norm and self.qk_norm.weights != "none":
            names.append(f"{self.name}.q_norm.weight")
            if self.writes_cache:
                names.append(f"{self.name}.k_norm.weight")
        if self.has_sinks:
            names.append(f"{self.name}.sinks")
        return names

    def local_query_width(self, split: TensorSplit) -> int:
        """The padded elements of all of a rank's queries for one token."""
        heads, _ = split.local_heads(self.num_heads, self.num_kv_heads)
        return len(heads) * padded_head_dim(self.head_dim)

    def kv_cache_spec(self, split: TensorSplit, dtype: CacheType) -> KVCacheSpec:
        if self.kv_source_layer is not None:
            return SharedKVSpec(self.kv_source_layer)
        _, kv_heads = split.local_heads(self.num_heads, self.num_kv_heads)
        window = self.chunk_size or self.sliding_window
        return attention_spec(len(kv_heads), padded_head_dim(self.head_dim), dtype, window)

    def unsupported_features(self) -> list[str]:
        features = []
        if self.head_dim > MAX_HEAD_DIM or self.head_dim % 2:
            features.append(f"heads of {self.head_dim} elements")
        if self.num_kv_heads < 1 or self.num_heads % self.num_kv_heads:
            features.append(f"{self.num_heads} heads with {self.num_kv_heads} for keys")
        if self.has_qkv_bias and self.has_output_gate:
            features.append("biases on attention's gates (attention_bias)")
        if self.has_qkv_bias and self.qk_norm and self.qk_norm.whole_projection:
            features.append("biases before a norm of all the queries (attention_bias)")
        return features

    def load(self, loader: WeightLoader, prefix: str, buffers: SharedBuffers, rotary: RotaryEmbedding) -> "Attention":
        return Attention(self, loader, prefix, buffers, rotary)

    def _input_projection(self, name: str, num_heads: int, local_heads: range) -> MatrixSpec:
        return MatrixSpec(
            f"{self.name}.{name}",
            num_outputs=num_heads * self.head_dim,
            num_inputs=self.hidden_size,
            split_axis=OUTPUT_AXIS,
            local_range=features_of(local_heads, self.head_dim),
            head_dim=self.head_dim,
        )


class Attention:
    def __init__(
        self,
        config: AttentionConfig,
        loader: WeightLoader,
        prefix: str,
        buffers: SharedBuffers,
        rotary: RotaryEmbedding,
    ) -> None:
        self._config = config
        self._kernels = loader.kernels
        self._buffers = buffers
        self._rotary = rotary

        qkv_spec = config.qkv_proj(loader.split, rotary.head_elements)
        self._qkv_proj = load_linear(loader, prefix, qkv_spec)
        self._o_proj = load_linear(loader, prefix, config.o_proj(loader.split))
        qkv_width, _ = qkv_spec.local_shape
        head_dim = padded_head_dim(config.head_dim)
        self._qkv = buffers.get("qkv", qkv_width // head_dim, head_dim)
        self._output = buffers.get("attention output", config.local_query_width(loader.split), dtype=torch.bfloat16)

        transform = load_qkv_transform(config, loader, prefix, rotary)
        self._square_sums = None
        if config.qk_norm and config.qk_norm.whole_projection:
            sizes = (config.num_heads, config.num_kv_heads, config.head_dim)
            self._square_sums = ProjectionSquareSums(loader, buffers, *sizes, qkv_width)
            transform = replace(transform, projection_norm=self._square_sums.projection_norm)
        if config.has_sinks:
            transform = replace(transform, sinks=_load_sinks(config, loader, prefix, buffers))
        self._bf16_transform = transform
        self._fp8_transform = transform  # until it is calibrated
        self._key_calibration: key_calibration.KeyCalibration | None = None

    @property
    def has_shared_key_offset(self) -> bool:
        return self._fp8_transform.shared_key_offset is not None

    def __call__(
        self,
        hidden_states: DeferredNorm,
        residual: Tensor,
        next_norm: DeferredNorm | None,
        batch: AttentionMetadata,
        cache: KVCache,
        cache_layer: int,
    ) -> None:
        """Adds the block's result to `residual`, and fills `next_norm` from the sum."""
        self.project_and_cache(hidden_states, batch, cache, cache_layer)
        self.attend(residual, next_norm, batch, cache, cache_layer)

    def project_and_cache(
        self, hidden_states: DeferredNorm, batch: AttentionMetadata, cache: KVCache, cache_layer: int
    ) -> None:
        """Stores the rows' keys and values, and leaves their queries for `attend`."""
        num_tokens = len(batch.tree_masks)
        qkv = self._qkv[:num_tokens]
        if self._square_sums is None:
            self._qkv_proj(hidden_states, qkv.flatten(1))
        else:
            self._qkv_proj(hidden_states, qkv.flatten(1), norm=self._square_sums.to_fill(num_tokens))
            self._square_sums.gather(num_tokens)
        self._kernels.rope_and_cache(qkv, self._transform_for(cache), batch, cache, cache_layer)

    def attend(
        self,
        residual: Tensor,
        next_norm: DeferredNorm | None,
        batch: AttentionMetadata,
        cache: KVCache,
        cache_layer: int,
    ) -> None:
        config = self._config
        transform = self._transform_for(cache)
        qkv = self._qkv[: len(residual)]
        output = self._output[: len(residual)]
        options = AttentionOptions(
            window=config.chunk_size or config.sliding_window,
            is_chunked=config.chunk_size is not None,
            shared_key_offset=transform.shared_key_offset,
            sinks=transform.sinks,
            has_gates=config.has_output_gate,
        )
        self._kernels.attention(qkv, batch, cache, cache_layer, config.softmax_scale, output, options)
        self._o_proj(output, residual, add=True, norm=next_norm)

    def calibrate(self, num_tokens: int) -> None:
        """Fits the transform for an FP8 cache to the pass just made, which started a sequence and had a BF16 cache."""
        transform = self._bf16_transform
        num_heads = transform.num_heads
        qkv = self._qkv[:num_tokens].cpu()
        host_transform = replace(transform, biases=transform.biases.cpu(), gains=transform.gains.cpu())
        if transform.projection_norm:
            norm = transform.projection_norm
            host_norm = ProjectionNorm(norm.square_sums[:num_tokens].cpu(), norm.block_weights.cpu())
            host_transform = replace(host_transform, projection_norm=host_norm)
        keys, _ = apply_bias_and_norm(qkv, host_transform, slice(num_tokens))[:, num_heads:].chunk(2, 1)
        # The pass has prepared and rotated the queries in place. That keeps each pair's energy, and no more is needed.
        queries = qkv[:, :num_heads] / self._rotary.element_factors.float()
        self._use_calibration(key_calibration.fit(queries, keys, self._rotary, self._config.softmax_scale))

    def share_calibration(self, source: "Attention") -> None:
        """In place of `calibrate`, for a block that reads the cache of `source`: its queries must suit those keys."""
        if source._key_calibration is not None:
            self._use_calibration(source._key_calibration)

    def _transform_for(self, cache: KVCache) -> QKVTransform:
        return self._bf16_transform if cache.scales is None else self._fp8_transform

    def _use_calibration(self, calibration: key_calibration.KeyCalibration) -> None:
        transform = self._bf16_transform
        device = self._kernels.device
        key_gains = calibration.key_gains
        query_gains = (1 / key_gains).repeat_interleave(transform.num_heads // len(key_gains), 0)
        gains = torch.cat([query_gains, key_gains, torch.ones_like(key_gains)])[: len(transform.gains)]

        shared_key_offset = None
        if calibration.shared_mean_key is not None:
            query_factors = self._buffers.get("query factors", *query_gains.shape)
            means = calibration.shared_mean_key.to(device)
            shared_key_offset = SharedKeyOffset(means, self._rotary.paged_cos_sin, query_factors)

        self._key_calibration = calibration
        self._fp8_transform = replace(
            transform,
            gains=transform.gains * gains.to(device),
            key_offsets=calibration.key_offsets.to(device),
            shared_key_offset=shared_key_offset,
        )


def load_qkv_transform(
    config: AttentionConfig, loader: WeightLoader, prefix: str, rotary: RotaryEmbedding
) -> QKVTransform:
    """Gathers the biases and norm weights of a rank's query, key and value heads, with a row for each head."""
    device = loader.kernels.device
    head_dim = padded_head_dim(config.head_dim)
    norm = config.qk_norm
    # Padding dilutes a head's mean square by this factor, which a norm's weight and epsilon make up for.
    dilution = 1.0 if norm is None or norm.whole_projection else config.head_dim / head_dim

    def read_bias(matrix: MatrixSpec) -> Tensor:
        return loader.read_bias(prefix, matrix) if config.has_qkv_bias else torch.zeros(matrix.local_size(OUTPUT_AXIS))

    def read_gains(matrix: MatrixSpec, norm_name: str) -> Tensor:
        gains = torch.ones(matrix.num_outputs)
        if norm and norm.weights != "none":
            size = matrix.num_outputs if norm.whole_projection else config.head_dim
            name = f"{prefix}.{config.name}.{norm_name}"
            gains = read_norm_weight(loader, name, size, norm.weights == "zero_centered").repeat(len(gains) // size)
        return replace(matrix, rows=None).slice_axis(gains * dilution**0.5, OUTPUT_AXIS)

    matrices = config.qkv_proj(loader.split, rotary.head_elements).matrices[: 3 if config.writes_cache else 1]
    gains = [read_gains(matrix, name) for matrix, name in zip(matrices, ("q_norm", "k_norm"), strict=False)]
    norms_values = norm is not None and norm.includes_values
    if config.writes_cache:
        # The block's result is linear in its values, so they can carry its multiplier.
        value_gain = config.output_multiplier * (dilution**0.5 if norms_values else 1.0)
        gains.append(torch.full_like(gains[-1], value_gain))

    _, kv_heads = loader.split.local_heads(config.num_heads, config.num_kv_heads)
    temperature = config.temperature
    return QKVTransform(
        biases=torch.cat([read_bias(matrix) for matrix in matrices]).view(-1, head_dim).to(device),
        norm_eps=None if norm is None else norm.eps * dilution,
        gains=torch.cat(gains).view(-1, head_dim).to(device),
        cos_sin_cache=rotary.cos_sin_cache,
        key_offsets=torch.zeros(len(kv_heads), head_dim, device=device),
        norms_values=norms_values,
        query_scales=None if temperature is None else rotary.query_scales(temperature),
        writes_cache=config.writes_cache,
    )


def _load_sinks(config: AttentionConfig, loader: WeightLoader, prefix: str, buffers: SharedBuffers) -> AttentionSinks:
    heads, _ = loader.split.local_heads(config.num_heads, config.num_kv_heads)
    logits = loader.read_vector(f"{prefix}.{config.name}.sinks", config.num_heads)[heads.start : heads.stop]
    return AttentionSinks(logits.to(loader.kernels.device, copy=True), buffers.get("score shifts", len(heads)))
