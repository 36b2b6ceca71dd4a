"""Compares the operations of latent attention."""

from dataclasses import replace

import torch
from torch import Tensor

from specfleet_kernels.compared.attention import QUERY_ROUNDING_MARGIN
from specfleet_kernels.compared.comparison import (
    REFERENCE,
    Comparison,
    host_copy,
    num_used_pages,
    num_used_positions,
    row_norms,
)
from specfleet_kernels.interface import (
    AttentionMetadata,
    PackedWeight,
)
from specfleet_kernels.latent import LatentCache, LatentQueries, LatentTransform
from specfleet_kernels.reference.latent import read_latent_cache

NUM_SAMPLED_HEADS = 4


class ComparedLatent(Comparison):
    def latent_rope_and_cache(
        self,
        kv: Tensor,
        queries: Tensor,
        transform: LatentTransform,
        metadata: AttentionMetadata,
        cache: LatentCache,
        layer: int,
        out: Tensor,
    ) -> None:
        self._backend.latent_rope_and_cache(kv, queries, transform, metadata, cache, layer, out)
        if not self._should_compare("latent_rope_and_cache"):
            return

        actual_cache = _host_copy_of_used_pages(cache, layer, metadata)
        expected_cache = host_copy(actual_cache)
        expected = torch.zeros(out.shape)
        used_transform = replace(transform, cos_sin_cache=transform.cos_sin_cache[: num_used_positions(metadata)])
        REFERENCE.latent_rope_and_cache(
            kv.cpu(), queries.cpu(), host_copy(used_transform), host_copy(metadata), expected_cache, 0, expected
        )
        self._record_error("latent_rope_and_cache", out, expected)

        slots = metadata.slot_mapping.cpu()
        actual_latents, actual_keys = read_latent_cache(actual_cache, 0, slots)
        expected_latents, expected_keys = read_latent_cache(expected_cache, 0, slots)
        self._record_error("latent_rope_and_cache", actual_latents, expected_latents, stored_as=cache.latents.dtype)
        self._record_error("latent_rope_and_cache", actual_keys, expected_keys, stored_as=cache.rotary_keys.dtype)

    def head_linear(self, x: Tensor, weight: PackedWeight, out: Tensor) -> None:
        self._backend.head_linear(x, weight, out)
        if not self._should_compare("head_linear", weight.data.shape, x.dtype):
            return

        heads = _sample_heads(len(weight.data))
        actual = out.cpu()[:, heads]
        expected = torch.zeros(actual.shape)
        REFERENCE.head_linear(x.cpu()[:, heads], replace(weight, data=weight.data[heads].cpu()), expected)
        self._record_error("head_linear", actual, expected)

    def latent_attention(
        self,
        queries: LatentQueries,
        metadata: AttentionMetadata,
        cache: LatentCache,
        layer: int,
        scale: float,
        out: Tensor,
    ) -> None:
        self._backend.latent_attention(queries, metadata, cache, layer, scale, out)
        if not self._should_compare("latent_attention"):
            return
        host_cache = _host_copy_of_used_pages(cache, layer, metadata)

        def reference_output(rotary_dtype: torch.dtype) -> Tensor:
            result = torch.zeros(out.shape)
            host_queries = LatentQueries(queries.absorbed.cpu(), queries.rotary.cpu().to(rotary_dtype).float())
            REFERENCE.latent_attention(host_queries, host_copy(metadata), host_cache, 0, scale, result)
            return result

        # Tensor cores take BF16 queries. Where scores are very large, that alone moves the result.
        expected = reference_output(torch.float32)
        rounding_error = row_norms(reference_output(torch.bfloat16) - expected)
        self._record_error("latent_attention", out, expected, extra_tolerance=QUERY_ROUNDING_MARGIN * rounding_error)


def _sample_heads(num_heads: int) -> Tensor:
    return torch.randperm(num_heads, generator=torch.Generator().manual_seed(0))[:NUM_SAMPLED_HEADS]


def _host_copy_of_used_pages(cache: LatentCache, layer: int, metadata: AttentionMetadata) -> LatentCache:
    """The result is a cache of one layer."""
    used = (slice(layer, layer + 1), slice(num_used_pages(metadata)))
    scales = None if cache.scales is None else cache.scales[used]
    return host_copy(LatentCache(cache.latents[used], cache.rotary_keys[used], scales))
