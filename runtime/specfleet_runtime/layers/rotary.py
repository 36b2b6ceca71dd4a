"""The rotary position embedding.

The kernels know one rotation, which pairs element i of a padded head with the element half a head later. A model that
pairs them otherwise, or rotates only some, has the elements of its queries and keys reordered as they are loaded. That
leaves their dot products as they were.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from specfleet_kernels.interface import PAGE_SIZE, ROTARY_PAIR_ALIGNMENT, Kernels
from specfleet_kernels.math_utils import cdiv
from specfleet_kernels.reference import widen_cos_sin
from specfleet_runtime.kv_cache.spec import FullAttentionSpec
from specfleet_runtime.loading.padding import PADDING_ELEMENT, padded_head_dim

POSITIONS_PER_STEP = 2**16  # A table is computed in steps, since a long one would take gigabytes in float64.


@dataclass(frozen=True)
class LongRope:
    """Frequencies that replace the usual ones in a context longer than `original_max_position_embeddings`.

    transformers switches as a sequence grows, which would invalidate its cached keys. Like vLLM, we choose once, by
    the longest context that is served.
    """

    original_max_position_embeddings: int
    inv_freq: tuple[float, ...]


@dataclass(frozen=True)
class RotaryConfig:
    """The first `2 * len(inv_freq)` elements of a head rotate, so by default none does."""

    head_dim: int
    inv_freq: tuple[float, ...] = ()  # the radians that each pair of elements turns from one position to the next
    attention_factor: float = 1.0  # multiplies the cosines and the sines
    max_position_embeddings: int = 0
    interleaved: bool = False  # If so, neighbours form a pair. Otherwise the two halves of the rotating elements do.
    long_rope: LongRope | None = None

    def __post_init__(self) -> None:
        if 2 * len(self.inv_freq) > self.head_dim:
            raise ValueError(f"it rotates {2 * len(self.inv_freq)} elements of heads of {self.head_dim}")
        long_inv_freq = self.long_rope.inv_freq if self.long_rope else ()
        if not all(map(math.isfinite, (*self.inv_freq, *long_inv_freq, self.attention_factor))):
            raise ValueError("its rotary parameters give no finite angles")

    @property
    def head_elements(self) -> tuple[int, ...] | None:
        """Which of the checkpoint's elements goes to each place in a padded head, or None if the order is the same."""
        num_pairs = len(self.inv_freq)
        if not self.interleaved and 2 * num_pairs in (0, self.head_dim):
            return None

        rotating = range(2 * num_pairs)
        if self.interleaved:
            low, high = rotating[0::2], rotating[1::2]
        else:
            low, high = rotating[:num_pairs], rotating[num_pairs:]
        fixed = range(2 * num_pairs, self.head_dim)
        num_fixed_pairs = len(fixed) // 2
        padding = [PADDING_ELEMENT] * ((padded_head_dim(self.head_dim) - self.head_dim) // 2)
        return (*low, *fixed[:num_fixed_pairs], *padding, *high, *fixed[num_fixed_pairs:], *padding)

    def frequencies(self, max_model_len: int) -> Tensor:
        """Float32, without the last pairs if they never change."""
        inv_freq = list(self.inv_freq)
        if self.long_rope and max_model_len > self.long_rope.original_max_position_embeddings:
            inv_freq = list(self.long_rope.inv_freq)
        while inv_freq and inv_freq[-1] == 0 and self.attention_factor == 1:
            inv_freq.pop()
        return torch.tensor(inv_freq, dtype=torch.float32)

    def table_shape(self, max_model_len: int) -> tuple[int, int]:
        """Of `RotaryEmbedding.cos_sin_cache`, which is float32."""
        num_positions = cdiv(max_model_len, PAGE_SIZE) * PAGE_SIZE
        num_pairs = cdiv(len(self.frequencies(max_model_len)), ROTARY_PAIR_ALIGNMENT) * ROTARY_PAIR_ALIGNMENT
        return num_positions, 2 * num_pairs


@dataclass(frozen=True)
class PositionTemperature:
    """Lengthens the queries of later positions, so that their softmax stays sharp over a long context."""

    floor_scale: int  # The factor rises in steps of this many positions.
    attn_scale: float


class RotaryEmbedding:
    """The tables that all the layers with one `RotaryConfig` share. A row holds cosines, then sines."""

    def __init__(self, config: RotaryConfig, max_model_len: int, kernels: Kernels) -> None:
        self._kernels = kernels
        self._query_scales: dict[PositionTemperature, Tensor] = {}
        self.padded_head_dim = padded_head_dim(config.head_dim)
        self.head_elements = config.head_elements
        self.attention_factor = config.attention_factor
        self.num_positions, rotary_dim = config.table_shape(max_model_len)

        inv_freq = config.frequencies(max_model_len)
        self.cos_sin_cache = torch.empty(self.num_positions, rotary_dim, device=kernels.device)
        for start in range(0, self.num_positions, POSITIONS_PER_STEP):
            rows = self.cos_sin_cache[start : start + POSITIONS_PER_STEP]
            # In float32, the vectorised and scalar cosines differ, which would make the table depend on its length.
            angles = torch.outer(torch.arange(start, start + len(rows)).float(), inv_freq).double()
            cos_sin = torch.cat([angles.cos(), angles.sin()], -1) * self.attention_factor
            rows.copy_(widen_cos_sin(cos_sin.float(), rotary_dim))

        # This is the mean rotation over exponentially distributed positions, whose mean is a quarter of the model's
        # own context. It is near the identity for pairs that hardly turn, and near zero for the rest.
        mean = self.attention_factor / (1 - 1j * inv_freq.double() * config.max_position_embeddings / 4)
        self.mean_cos_sin = widen_cos_sin(torch.cat([mean.real, mean.imag]).float(), self.padded_head_dim)

        # The rotation lengthens each element of a padded head by this factor.
        is_rotated = torch.arange(self.padded_head_dim) % (self.padded_head_dim // 2) < len(inv_freq)
        self.element_factors = torch.ones(self.padded_head_dim, dtype=torch.float64)
        self.element_factors[is_rotated] = self.attention_factor

    @cached_property
    def paged_cos_sin(self) -> Tensor:
        """`cos_sin_cache` laid out as one head's keys in a BF16 cache, which is how a `SharedKeyOffset` holds it."""
        spec = FullAttentionSpec(num_kv_heads=1, head_dim=self.padded_head_dim, dtype="bf16")
        cache = spec.allocate(self._kernels, num_layers=1, num_pages=self.num_positions // PAGE_SIZE)
        pages = cache.keys[0, :, 0]
        return pages.copy_(widen_cos_sin(self.cos_sin_cache.bfloat16(), self.padded_head_dim).view(pages.shape))

    def query_scales(self, temperature: PositionTemperature) -> Tensor:
        """Float32 [num_positions], the factor of each position's queries."""
        if temperature not in self._query_scales:
            steps = torch.arange(1, self.num_positions + 1) // temperature.floor_scale
            scales = steps.double().log1p() * temperature.attn_scale + 1
            self._query_scales[temperature] = scales.to(self._kernels.device, torch.float32)
        return self._query_scales[temperature]
