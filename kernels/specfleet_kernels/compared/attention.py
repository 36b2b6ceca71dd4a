"""Compares attention and its rotary step, on a host copy of the pages in use."""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from specfleet_kernels.compared.comparison import (
    REFERENCE,
    Comparison,
    host_copy,
    num_used_pages,
    num_used_positions,
    row_norms,
)
from specfleet_kernels.interface import (
    PAGE_SIZE,
    PLAIN_ATTENTION,
    AttentionMetadata,
    AttentionOptions,
    KVCache,
    QKVTransform,
    SharedKeyOffset,
)
from specfleet_kernels.reference import read_cache

QUERY_ROUNDING_MARGIN = 3  # times the effect that rounding the queries to BF16 has on the reference


class ComparedAttention(Comparison):
    def rope_and_cache(
        self, qkv: Tensor, transform: QKVTransform, metadata: AttentionMetadata, cache: KVCache, layer: int
    ) -> None:
        if not self._should_compare("rope_and_cache", *_kind_of(transform)):
            return self._backend.rope_and_cache(qkv, transform, metadata, cache, layer)

        expected_qkv = host_copy(qkv)
        expected_cache = _host_copy_of_used_pages(cache, layer, metadata)
        num_positions = num_used_positions(metadata)
        used_transform = replace(
            transform,
            cos_sin_cache=transform.cos_sin_cache[:num_positions],
            query_scales=None if transform.query_scales is None else transform.query_scales[:num_positions],
            shared_key_offset=_used_part(transform.shared_key_offset, metadata),
        )
        host_transform = host_copy(used_transform)
        REFERENCE.rope_and_cache(expected_qkv, host_transform, host_copy(metadata), expected_cache, layer=0)
        self._backend.rope_and_cache(qkv, transform, metadata, cache, layer)

        num_heads = transform.num_heads
        self._record_error("rope_and_cache", qkv[:, :num_heads], expected_qkv[:, :num_heads])
        if transform.shared_key_offset and host_transform.shared_key_offset:
            factors = transform.shared_key_offset.query_factors[: len(qkv)]
            self._record_error("rope_and_cache", factors, host_transform.shared_key_offset.query_factors)
        if transform.sinks and host_transform.sinks:
            shifts = transform.sinks.score_shifts[: len(qkv)]
            self._record_error("rope_and_cache", shifts, host_transform.sinks.score_shifts[: len(qkv)])

        slots = metadata.slot_mapping.cpu()
        actual_kv = read_cache(_host_copy_of_used_pages(cache, layer, metadata), 0, slots)
        expected_kv = read_cache(expected_cache, 0, slots)
        for actual, expected in zip(actual_kv, expected_kv, strict=True):
            self._record_error("rope_and_cache", actual, expected, stored_as=cache.keys.dtype)

    def attention(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cache: KVCache,
        layer: int,
        scale: float,
        out: Tensor,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> None:
        self._backend.attention(qkv, metadata, cache, layer, scale, out, options)
        if not self._should_compare("attention", qkv.shape[1:], options.window, *_kind_of(options)):
            return
        host_cache = _host_copy_of_used_pages(cache, layer, metadata)

        def reference_output(query_dtype: torch.dtype) -> Tensor:
            result = torch.zeros(out.shape)
            host_offset = host_copy(_used_part(options.shared_key_offset, metadata))
            if host_offset:
                host_offset.query_factors.copy_(host_offset.query_factors.to(query_dtype))
            host_options = replace(options, shared_key_offset=host_offset, sinks=host_copy(options.sinks))
            queries = qkv.cpu().to(query_dtype).float()
            REFERENCE.attention(queries, host_copy(metadata), host_cache, 0, scale, result, host_options)
            return result

        # Tensor cores take BF16 queries. Where scores are very large, as in Qwen2, that alone moves the result.
        expected = reference_output(torch.float32)
        rounding_error = row_norms(reference_output(torch.bfloat16) - expected)
        self._record_error("attention", out, expected, extra_tolerance=QUERY_ROUNDING_MARGIN * rounding_error)


def _kind_of(settings: QKVTransform | AttentionOptions) -> list[Hashable]:
    """Which steps are on, and the sizes of their tensors. Layers of one kind run the same code."""
    return [value.shape if isinstance(value, Tensor) else bool(value) for value in vars(settings).values()]


def _host_copy_of_used_pages(cache: KVCache, layer: int, metadata: AttentionMetadata) -> KVCache:
    """The result is a cache of one layer."""
    used = (slice(layer, layer + 1), slice(num_used_pages(metadata)))
    scales = None if cache.scales is None else cache.scales[used]
    return host_copy(KVCache(cache.keys[used], cache.values[used], scales))


def _used_part(offset: SharedKeyOffset | None, metadata: AttentionMetadata) -> SharedKeyOffset | None:
    if offset is None:
        return None
    return replace(
        offset,
        paged_cos_sin=offset.paged_cos_sin[: num_used_positions(metadata) // PAGE_SIZE],
        query_factors=offset.query_factors[: len(metadata.slot_mapping)],
    )
