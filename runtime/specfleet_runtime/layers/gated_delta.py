"""The gated delta layer of Qwen3-Next and Qwen3.5, split over tensor ranks by head.

It mixes tokens as attention does, but through a state of one size. `specfleet_kernels.recurrent` has the arithmetic.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_api.settings import CacheType
from specfleet_kernels.interface import AttentionMetadata, DeferredNorm
from specfleet_kernels.recurrent import (
    CONV_WIDTH,
    MAX_HEAD_DIM,
    GatedDeltaWeights,
    RecurrentState,
    StateLayout,
    state_layout,
)
from specfleet_runtime.kv_cache.spec import KVCacheSpec, RecurrentSpec
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.linear import load_linear
from specfleet_runtime.layers.rotary import RotaryEmbedding
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import pad_heads, padded_head_dim, padded_width
from specfleet_runtime.loading.weight_spec import (
    INPUT_AXIS,
    OUTPUT_AXIS,
    FusedRows,
    LinearSpec,
    MatrixSpec,
    TensorSplit,
    features_of,
)


@dataclass(frozen=True)
class GatedDeltaConfig:
    name: str  # how its tensors' names start, within a layer
    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_width: int
    norm_eps: float
    # If so, the inputs are `in_proj_qkvz` and `in_proj_ba`, whose rows are grouped by key head. If not, they are
    # `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    groups_projections: bool

    def qkvz_proj(self, split: TensorSplit) -> LinearSpec:
        if not self.groups_projections:
            return LinearSpec((*self._qkv_parts("in_proj_qkv", split), self._value_part("in_proj_z", None, split)))

        values_per_group = self._group_size * self.value_head_dim
        sizes = (self.key_head_dim, self.key_head_dim, values_per_group, values_per_group)
        query, key = (self._key_part("in_proj_qkvz", FusedRows(sizes, part), split) for part in (0, 1))
        value, gate = (self._value_part("in_proj_qkvz", FusedRows(sizes, part), split) for part in (2, 3))
        return LinearSpec((query, key, value, gate))

    def ba_proj(self, split: TensorSplit) -> LinearSpec:
        """A product of its own, since quantised checkpoints leave these few rows in 16 bits."""
        value_heads, _ = self.local_heads(split)

        def matrix(name: str, rows: FusedRows | None = None) -> MatrixSpec:
            name = f"{self.name}.{name}"
            return MatrixSpec(name, self.num_value_heads, self.hidden_size, OUTPUT_AXIS, value_heads, rows=rows)

        if self.groups_projections:
            sizes = (self._group_size, self._group_size)
            matrices = (matrix("in_proj_ba", FusedRows(sizes, 0)), matrix("in_proj_ba", FusedRows(sizes, 1)))
        else:
            matrices = (matrix("in_proj_b"), matrix("in_proj_a"))
        return LinearSpec(matrices, quantizable=False)

    def out_proj(self, split: TensorSplit) -> LinearSpec:
        value_heads, _ = self.local_heads(split)
        matrix = MatrixSpec(
            f"{self.name}.out_proj",
            num_outputs=self.hidden_size,
            num_inputs=self.num_value_heads * self.value_head_dim,
            split_axis=INPUT_AXIS,
            local_range=features_of(value_heads, self.value_head_dim),
            head_dim=self.value_head_dim,
        )
        return LinearSpec((matrix,))

    def conv_parts(self, split: TensorSplit) -> tuple[MatrixSpec, ...]:
        """How a rank's channels are cut from the convolution's weight."""
        return self._qkv_parts("conv1d", split)

    def linears(self, split: TensorSplit) -> list[LinearSpec]:
        return [self.qkvz_proj(split), self.ba_proj(split), self.out_proj(split)]

    def vector_names(self) -> list[str]:
        return [f"{self.name}.{name}" for name in ("conv1d.weight", "A_log", "dt_bias", "norm.weight")]

    def local_heads(self, split: TensorSplit) -> tuple[range, range]:
        """A rank's value heads and its key heads."""
        if split.tp_size > self.num_value_heads:
            raise ValueError(f"{self.num_value_heads} gated delta heads cannot be shared among {split.tp_size} ranks")
        return split.local_heads(self.num_value_heads, self.num_key_heads)

    def local_query_width(self, split: TensorSplit) -> int:
        return 0  # No query meets a cached token.

    def state_layout(self, split: TensorSplit) -> StateLayout:
        value_heads, key_heads = self.local_heads(split)
        return state_layout(len(key_heads), len(value_heads), padded_head_dim(self.value_head_dim))

    def kv_cache_spec(self, split: TensorSplit, dtype: CacheType) -> KVCacheSpec:
        """The state is float32 whatever the cache's type, since its rounding errors would add up over the tokens."""
        return RecurrentSpec(self.state_layout(split).num_blocks)

    def unsupported_features(self) -> list[str]:
        features = []
        head_dims = (self.key_head_dim, self.value_head_dim)
        pad_alike = padded_head_dim(self.key_head_dim) == padded_head_dim(self.value_head_dim)
        if max(head_dims) > MAX_HEAD_DIM or any(size % 2 for size in head_dims) or not pad_alike:
            features.append(f"gated delta keys of {self.key_head_dim} elements with values of {self.value_head_dim}")
        if self.num_value_heads % self.num_key_heads:
            features.append(f"{self.num_value_heads} gated delta heads with {self.num_key_heads} for keys")
        if self.conv_width != CONV_WIDTH:
            features.append(f"a convolution over {self.conv_width} tokens")
        return features

    def load(self, loader: WeightLoader, prefix: str, buffers: SharedBuffers, rotary: RotaryEmbedding) -> "GatedDelta":
        return GatedDelta(self, loader, prefix, buffers)

    @property
    def _group_size(self) -> int:
        return self.num_value_heads // self.num_key_heads

    def _qkv_parts(self, name: str, split: TensorSplit) -> tuple[MatrixSpec, ...]:
        """Of a tensor with all the queries, then all the keys, then all the values."""
        key_width = self.num_key_heads * self.key_head_dim
        sizes = (key_width, key_width, self.num_value_heads * self.value_head_dim)
        query, key = (self._key_part(name, FusedRows(sizes, part), split) for part in (0, 1))
        return query, key, self._value_part(name, FusedRows(sizes, 2), split)

    def _key_part(self, name: str, rows: FusedRows, split: TensorSplit) -> MatrixSpec:
        _, key_heads = self.local_heads(split)
        return self._heads_part(name, rows, self.num_key_heads, key_heads, self.key_head_dim)

    def _value_part(self, name: str, rows: FusedRows | None, split: TensorSplit) -> MatrixSpec:
        value_heads, _ = self.local_heads(split)
        return self._heads_part(name, rows, self.num_value_heads, value_heads, self.value_head_dim)

    def _heads_part(
        self, name: str, rows: FusedRows | None, num_heads: int, local_heads: range, head_dim: int
    ) -> MatrixSpec:
        return MatrixSpec(
            f"{self.name}.{name}",
            num_outputs=num_heads * head_dim,
            num_inputs=self.hidden_size,
            split_axis=OUTPUT_AXIS,
            local_range=features_of(local_heads, head_dim),
            head_dim=head_dim,
            rows=rows,
        )


class GatedDelta:
    def __init__(self, config: GatedDeltaConfig, loader: WeightLoader, prefix: str, buffers: SharedBuffers) -> None:
        self._kernels = loader.kernels
        self._qkvz_proj = load_linear(loader, prefix, config.qkvz_proj(loader.split))
        self._ba_proj = load_linear(loader, prefix, config.ba_proj(loader.split))
        self._out_proj = load_linear(loader, prefix, config.out_proj(loader.split))
        self._weights = _load_weights(config, loader, f"{prefix}.{config.name}")

        layout = self._weights.layout
        self._qkvz = buffers.get("qkvz", layout.num_conv_heads + layout.num_value_heads, layout.head_dim)
        self._ba = buffers.get("ba", 2, padded_width(layout.num_value_heads))
        self._output = buffers.get("attention output", layout.num_value_heads * layout.head_dim, dtype=torch.bfloat16)

    def __call__(
        self,
        hidden_states: DeferredNorm,
        residual: Tensor,
        next_norm: DeferredNorm | None,
        batch: AttentionMetadata,
        cache: RecurrentState,
        cache_layer: int,
    ) -> None:
        """Adds the block's result to `residual`, and fills `next_norm` from the sum."""
        qkvz = self._qkvz[: len(residual)]
        ba = self._ba[: len(residual)]
        output = self._output[: len(residual)]

        self._qkvz_proj(hidden_states, qkvz.flatten(1))
        self._ba_proj(hidden_states, ba.flatten(1))
        self._kernels.gated_delta(qkvz, ba, self._weights, batch, cache, output)
        self._out_proj(output, residual, add=True, norm=next_norm)

    def calibrate(self, num_tokens: int) -> None:
        """The state is never quantised, so there is nothing to fit."""


def _load_weights(config: GatedDeltaConfig, loader: WeightLoader, prefix: str) -> GatedDeltaWeights:
    layout = config.state_layout(loader.split)
    value_heads, _ = config.local_heads(loader.split)

    parts = config.conv_parts(loader.split)
    num_channels = sum(part.num_outputs for part in parts)
    stored_conv = loader.checkpoint.read(f"{prefix}.conv1d.weight", (num_channels, 1, CONV_WIDTH))[:, 0].float()
    channels = torch.cat([part.slice_axis(stored_conv, OUTPUT_AXIS) for part in parts])
    conv = channels.unflatten(0, (-1, layout.head_dim)).mT

    rates = -loader.read_vector(f"{prefix}.A_log", config.num_value_heads).exp()
    biases = loader.read_vector(f"{prefix}.dt_bias", config.num_value_heads)
    decay = torch.stack([rates, biases], 1)[value_heads.start : value_heads.stop]

    # Padding dilutes a head's mean square by this factor, which the norm's weight and epsilon make up for.
    dilution = config.value_head_dim / layout.head_dim
    norm = loader.read_vector(f"{prefix}.norm.weight", config.value_head_dim) * dilution**0.5
    # The model divides its queries by the root of their width. Before a norm, that is the same as a larger epsilon.
    norm_eps = config.norm_eps * config.key_head_dim * dilution

    def on_device(tensor: Tensor) -> Tensor:
        return tensor.to(loader.kernels.device, memory_format=torch.contiguous_format, copy=True)

    padded_norm = pad_heads(norm, 0, config.value_head_dim)
    return GatedDeltaWeights(layout, on_device(conv), on_device(decay), on_device(padded_norm), norm_eps)
