"""What a layer of latent attention keeps in the KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_api.settings import CacheType
from specfleet_kernels.interface import KV_SCALE_BLOCK, PAGE_SIZE, Kernels
from specfleet_kernels.latent import ROTARY_KEY_DIM, LatentCache
from specfleet_runtime.kv_cache.spec import KVCacheSpec


@dataclass(frozen=True)
class LatentAttentionSpec(KVCacheSpec):
    """A latent and a rotary key for every token. All heads read them, so every tensor rank has a whole copy."""

    latent_dim: int  # padded to a size that the kernels take
    dtype: CacheType  # Latents have no INT8 form, and take FP8 in its place.

    @property
    def page_bytes(self) -> int:
        if self.dtype != "bf16":
            num_scales = self.latent_dim // KV_SCALE_BLOCK
            latent_bytes = self.latent_dim + num_scales * torch.float32.itemsize
        else:
            latent_bytes = self.latent_dim * torch.bfloat16.itemsize
        return PAGE_SIZE * (latent_bytes + ROTARY_KEY_DIM * torch.bfloat16.itemsize)

    def num_attended_tokens(self, context_len: int) -> int:
        return context_len

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int) -> LatentCache:
        return kernels.allocate_latent_cache(num_layers, num_pages, self.latent_dim, fp8=self.dtype != "bf16")

    def copy_slots(self, kernels: Kernels, cache: LatentCache, sources: Tensor, destinations: Tensor) -> None:
        kernels.copy_latent_slots(cache, sources, destinations)
