"""The arguments of multi-head latent attention (MLA), which all back ends share.

A token caches one latent vector and one rotary key, which every head reads. The kernels run the absorbed form: a head's
key projection is applied to its query, and its value projection to its result. What is left between the two is
attention with a single KV head whose value is its key. Prompts take this form too, since the other has other bits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

ROTARY_KEY_DIM = 64  # A narrower one is padded to this.
LATENT_DIMS = (64, 128, 256, 512)
HEAD_TILE_COLUMNS = 64


@dataclass(frozen=True)
class LatentCache:
    """The latents of all layers. Slots are numbered as in a `KVCache`, and one that is unwritten may hold anything.

    Rotary keys are not normalised and have a wide range, so they stay in bfloat16 beside FP8 latents. Layers and
    pages may lie any multiple of 256 bytes apart.
    """

    latents: Tensor  # [num_layers, num_pages, PAGE_SIZE, latent_dim], bfloat16, or uint8 holding FP8
    rotary_keys: Tensor  # bfloat16 [num_layers, num_pages, PAGE_SIZE, ROTARY_KEY_DIM]
    scales: Tensor | None  # for FP8: float32 [num_layers, num_pages, latent_dim // KV_SCALE_BLOCK, PAGE_SIZE]

    @property
    def page_strides(self) -> tuple[int, int, int]:
        """In the elements of each tensor."""
        return self.latents.stride(1), self.rotary_keys.stride(1), 0 if self.scales is None else self.scales.stride(1)

    def layer_tensors(self, layer: int) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.latents[layer], self.rotary_keys[layer], None if self.scales is None else self.scales[layer]


@dataclass(frozen=True)
class LatentTransform:
    """The RMS norm of a token's latent, and the rotation of its rotary key and queries."""

    norm_weight: Tensor  # float32 [latent_dim]
    norm_eps: float
    cos_sin_cache: Tensor  # float32 [num_positions, ROTARY_KEY_DIM], RoPE's cosines and then its sines


@dataclass(frozen=True)
class LatentQueries:
    absorbed: Tensor  # bfloat16 [num_tokens, num_heads, latent_dim], which meet the latents
    rotary: Tensor  # float32 [num_tokens, num_heads, ROTARY_KEY_DIM], which meet the rotary keys


def tile_head_weights(matrices: Tensor) -> Tensor:
    """Lays out [num_heads, outputs, inputs] for `head_linear`, as bfloat16 [num_heads, tiles, inputs, 64 outputs]."""
    tiles = matrices.unflatten(1, (-1, HEAD_TILE_COLUMNS)).transpose(2, 3)
    return tiles.to(torch.bfloat16).contiguous()
