"""Multi-head latent attention (MLA) in its absorbed form, split over tensor ranks by head.

Every rank computes the whole latent and the whole low-rank query, and then only its own heads.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specfleet_api.settings import CacheType
from specfleet_kernels.interface import AttentionMetadata, DeferredNorm, PackedWeight
from specfleet_kernels.latent import (
    LATENT_DIMS,
    ROTARY_KEY_DIM,
    LatentCache,
    LatentQueries,
    LatentTransform,
    tile_head_weights,
)
from specfleet_kernels.reference import widen_cos_sin
from specfleet_runtime.kv_cache.latent_spec import LatentAttentionSpec
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.linear import load_linear
from specfleet_runtime.layers.norm import RMSNorm
from specfleet_runtime.layers.rotary import RotaryEmbedding
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import pad, padded_head_dim, padded_width
from specfleet_runtime.loading.weight_spec import (
    INPUT_AXIS,
    OUTPUT_AXIS,
    FusedRows,
    LinearSpec,
    MatrixSpec,
    TensorSplit,
    features_of,
)

MAX_HEAD_DIM = 256  # of the part of a query that does not rotate, and of a value


@dataclass(frozen=True)
class LatentAttentionConfig:
    """The sizes have the names that DeepSeek's config.json gives them."""

    name: str  # how its tensors' names start, within a layer
    hidden_size: int
    num_heads: int
    q_lora_rank: int | None  # If None, one product makes the queries.
    kv_lora_rank: int  # the latent's elements
    qk_nope_head_dim: int  # the elements of a query that meet the latent
    qk_rope_head_dim: int  # those that rotate, and meet the rotary key
    v_head_dim: int
    softmax_scale: float
    norm_eps: float  # of the latent's norm and the low-rank query's

    def q_a_proj(self) -> LinearSpec:
        assert self.q_lora_rank is not None
        return LinearSpec((MatrixSpec(f"{self.name}.q_a_proj", self.q_lora_rank, self.hidden_size),))

    def q_proj(self, split: TensorSplit) -> LinearSpec:
        """It gives the part of every query that does not rotate, and then the part of every query that does."""
        name = "q_proj" if self.q_lora_rank is None else "q_b_proj"
        parts = (self.qk_nope_head_dim, self.qk_rope_head_dim)
        return LinearSpec(self._head_parts(name, self.q_lora_rank or self.hidden_size, parts, split))

    def kv_a_proj(self) -> LinearSpec:
        """It gives the latent, and then the rotary key."""
        name = f"{self.name}.kv_a_proj_with_mqa"
        parts = (self.kv_lora_rank, self.qk_rope_head_dim)
        latent = MatrixSpec(name, self.kv_lora_rank, self.hidden_size, rows=FusedRows(parts, 0))
        rotary_key = MatrixSpec(
            name,
            num_outputs=self.qk_rope_head_dim,
            num_inputs=self.hidden_size,
            split_axis=OUTPUT_AXIS,
            local_range=range(self.qk_rope_head_dim),
            head_dim=self.qk_rope_head_dim,
            rows=FusedRows(parts, 1),
        )
        return LinearSpec((latent, rotary_key))

    def kv_b_proj(self, split: TensorSplit) -> LinearSpec:
        """Each head's projections of the latent to a key and to a value.

        They are kept in BF16 whatever their format: the first is multiplied transposed, across its blocks of scales.
        """
        parts = (self.qk_nope_head_dim, self.v_head_dim)
        return LinearSpec(self._head_parts("kv_b_proj", self.kv_lora_rank, parts, split), quantizable=False)

    def o_proj(self, split: TensorSplit) -> LinearSpec:
        heads = self.local_heads(split)
        matrix = MatrixSpec(
            f"{self.name}.o_proj",
            num_outputs=self.hidden_size,
            num_inputs=self.num_heads * self.v_head_dim,
            split_axis=INPUT_AXIS,
            local_range=features_of(heads, self.v_head_dim),
            head_dim=self.v_head_dim,
        )
        return LinearSpec((matrix,))

    def linears(self, split: TensorSplit) -> list[LinearSpec]:
        low_rank = [] if self.q_lora_rank is None else [self.q_a_proj()]
        return [*low_rank, self.q_proj(split), self.kv_a_proj(), self.kv_b_proj(split), self.o_proj(split)]

    def vector_names(self) -> list[str]:
        norms = ["kv_a_layernorm"] if self.q_lora_rank is None else ["kv_a_layernorm", "q_a_layernorm"]
        return [f"{self.name}.{norm}.weight" for norm in norms]

    def local_heads(self, split: TensorSplit) -> range:
        heads, _ = split.local_heads(self.num_heads, self.num_heads)
        return heads

    def local_query_width(self, split: TensorSplit) -> int:
        return len(self.local_heads(split)) * (padded_width(self.kv_lora_rank) + ROTARY_KEY_DIM)

    def kv_cache_spec(self, split: TensorSplit, dtype: CacheType) -> LatentAttentionSpec:
        return LatentAttentionSpec(padded_width(self.kv_lora_rank), dtype)

    def unsupported_features(self) -> list[str]:
        limits = {"qk_nope_head_dim": MAX_HEAD_DIM, "qk_rope_head_dim": ROTARY_KEY_DIM, "v_head_dim": MAX_HEAD_DIM}
        sizes = {key: getattr(self, key) for key in limits}
        features = [f"{key} = {size}" for key, size in sizes.items() if size > limits[key] or size % 2]
        if padded_width(self.kv_lora_rank) not in LATENT_DIMS:
            features.append(f"kv_lora_rank = {self.kv_lora_rank}")
        return features

    def load(
        self, loader: WeightLoader, prefix: str, buffers: SharedBuffers, rotary: RotaryEmbedding
    ) -> "LatentAttention":
        return LatentAttention(self, loader, prefix, buffers, rotary)

    def _head_parts(
        self, name: str, num_inputs: int, parts: tuple[int, int], split: TensorSplit
    ) -> tuple[MatrixSpec, ...]:
        """Treats a tensor that has two parts for each head as two matrices."""
        heads = self.local_heads(split)
        return tuple(
            MatrixSpec(
                f"{self.name}.{name}",
                num_outputs=self.num_heads * size,
                num_inputs=num_inputs,
                split_axis=OUTPUT_AXIS,
                local_range=features_of(heads, size),
                head_dim=size,
                rows=FusedRows(parts, index),
            )
            for index, size in enumerate(parts)
        )


class LatentAttention:
    def __init__(
        self,
        config: LatentAttentionConfig,
        loader: WeightLoader,
        prefix: str,
        buffers: SharedBuffers,
        rotary: RotaryEmbedding,
    ) -> None:
        self._config = config
        self._kernels = loader.kernels
        num_heads = len(config.local_heads(loader.split))
        latent_dim = padded_width(config.kv_lora_rank)

        self._low_rank_query = None if config.q_lora_rank is None else _LowRankQuery(config, loader, prefix, buffers)
        self._q_proj = load_linear(loader, prefix, _in_rotary_order(config.q_proj(loader.split), rotary))
        self._kv_a_proj = load_linear(loader, prefix, _in_rotary_order(config.kv_a_proj(), rotary))
        self._transform = _load_transform(config, loader, prefix, rotary)
        self._o_proj = load_linear(loader, prefix, config.o_proj(loader.split))

        # Each is [num_heads, the head's elements, latent_dim].
        to_keys, to_values = (
            loader.read_dense(prefix, matrix).unflatten(0, (num_heads, -1))
            for matrix in config.kv_b_proj(loader.split).matrices
        )
        self._absorb_keys = _pack_heads(to_keys.transpose(1, 2), self._kernels.device)
        self._project_values = _pack_heads(to_values, self._kernels.device)

        nope_dim = padded_head_dim(config.qk_nope_head_dim)
        self._queries = buffers.get("latent queries", num_heads * (nope_dim + ROTARY_KEY_DIM))
        self._kv = buffers.get("latent and rotary key", latent_dim + ROTARY_KEY_DIM)
        self._rotated = buffers.get("rotated queries", num_heads, ROTARY_KEY_DIM)
        self._absorbed = buffers.get("absorbed queries", num_heads, latent_dim, dtype=torch.bfloat16)
        self._attended = buffers.get("attended latents", num_heads, latent_dim, dtype=torch.bfloat16)
        self._output = buffers.get("latent values", num_heads, to_values.shape[1], dtype=torch.bfloat16)

    def __call__(
        self,
        hidden_states: DeferredNorm,
        residual: Tensor,
        next_norm: DeferredNorm | None,
        batch: AttentionMetadata,
        cache: LatentCache,
        cache_layer: int,
    ) -> None:
        """Adds the block's result to `residual`, and fills `next_norm` from the sum."""
        kernels = self._kernels
        num_tokens = len(residual)
        kv = self._kv[:num_tokens]
        queries = LatentQueries(self._absorbed[:num_tokens], self._rotated[:num_tokens])
        attended = self._attended[:num_tokens]
        output = self._output[:num_tokens]

        nope_parts, rope_parts = self._project_queries(hidden_states, num_tokens)
        self._kv_a_proj(hidden_states, kv)
        kernels.latent_rope_and_cache(kv, rope_parts, self._transform, batch, cache, cache_layer, queries.rotary)
        kernels.head_linear(nope_parts, self._absorb_keys, queries.absorbed)
        kernels.latent_attention(queries, batch, cache, cache_layer, self._config.softmax_scale, attended)
        kernels.head_linear(attended, self._project_values, output)
        self._o_proj(output.flatten(1), residual, add=True, norm=next_norm)

    def calibrate(self, num_tokens: int) -> None:
        """There is nothing to fit: latents are normalised, and rotary keys stay in BF16."""

    def _project_queries(self, hidden_states: DeferredNorm, num_tokens: int) -> tuple[Tensor, Tensor]:
        """Returns the parts that do not rotate and those that do, each [num_tokens, num_heads, any]."""
        projected = self._queries[:num_tokens]
        self._q_proj(self._low_rank_query(hidden_states) if self._low_rank_query else hidden_states, projected)

        num_heads = self._rotated.shape[1]
        nope_parts, rope_parts = projected.tensor_split([-num_heads * ROTARY_KEY_DIM], dim=1)
        return nope_parts.unflatten(1, (num_heads, -1)), rope_parts.unflatten(1, (num_heads, -1))


class _LowRankQuery:
    """The first of the two products that make the queries, and the norm between them."""

    def __init__(
        self, config: LatentAttentionConfig, loader: WeightLoader, prefix: str, buffers: SharedBuffers
    ) -> None:
        spec = config.q_a_proj()
        rank = spec.matrices[0].num_outputs
        weight = loader.read_vector(f"{prefix}.{config.name}.q_a_layernorm.weight", rank)
        self._q_a_proj = load_linear(loader, prefix, spec)
        self._norm = RMSNorm(weight, config.norm_eps, buffers, "low-rank query norm")
        self._projected = buffers.get("low-rank query", padded_width(rank))

    def __call__(self, hidden_states: DeferredNorm) -> DeferredNorm:
        num_tokens = len(hidden_states.weighted)
        normed = self._norm(num_tokens)
        self._q_a_proj(hidden_states, self._projected[:num_tokens], norm=normed)
        return normed


def _in_rotary_order(spec: LinearSpec, rotary: RotaryEmbedding) -> LinearSpec:
    """Orders the outputs of a product's second matrix as the kernels pair them."""
    fixed, rotating = spec.matrices
    return replace(spec, matrices=(fixed, replace(rotating, head_elements=rotary.head_elements)))


def _load_transform(
    config: LatentAttentionConfig, loader: WeightLoader, prefix: str, rotary: RotaryEmbedding
) -> LatentTransform:
    weight = loader.read_vector(f"{prefix}.{config.name}.kv_a_layernorm.weight", config.kv_lora_rank)
    # Padding dilutes the latent's mean square by this factor, which the weight and epsilon make up for.
    dilution = config.kv_lora_rank / padded_width(config.kv_lora_rank)
    table = rotary.cos_sin_cache
    return LatentTransform(
        norm_weight=pad(weight * dilution**0.5).to(loader.kernels.device),
        norm_eps=config.norm_eps * dilution,
        cos_sin_cache=table if table.shape[1] == ROTARY_KEY_DIM else widen_cos_sin(table, ROTARY_KEY_DIM),
    )


def _pack_heads(matrices: Tensor, device: torch.device) -> PackedWeight:
    return PackedWeight(tile_head_weights(matrices).to(device), scales=None, gated=False)
