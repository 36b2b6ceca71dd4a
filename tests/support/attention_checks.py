"""What every back end must do with each variant of attention.

Subclass `AttentionVariantChecks` in a module that has a `kernels` fixture.
"""

from dataclasses import dataclass, replace

import pytest
import torch

from kernel_checks import PATH, REFERENCE, TREE, both_precisions, ints, normal
from specfleet_kernels.interface import (
    MAX_SPAN_ROWS,
    PAGE_SIZE,
    AttentionMetadata,
    AttentionOptions,
    AttentionSinks,
    KVCache,
    ProjectionNorm,
    QKVTransform,
)

PAGES = [2, 0]
NUM_KV_HEADS = 2
NUM_HEADS = 4
NUM_NORM_BLOCKS = 300
PROMPT_ROWS = PAGE_SIZE - 3  # A tree after them straddles two pages.
CLOSE = {"rtol": 2e-2, "atol": 2e-2}


@dataclass(frozen=True)
class Variant:
    head_dim: int = 64
    num_rotary_pairs: int = 32
    window: int | None = None
    is_chunked: bool = False
    norms_values: bool = False
    has_projection_norm: bool = False
    has_query_scales: bool = False
    has_sinks: bool = False
    has_gates: bool = False
    writes_cache: bool = True


VARIANTS = {
    "sinks-in-a-window": Variant(has_sinks=True, window=5),
    "gates-and-a-partial-rotation": Variant(head_dim=128, num_rotary_pairs=16, has_gates=True),
    "chunks-that-end-within-the-tree": Variant(window=21, is_chunked=True),
    "no-rotation-and-a-temperature": Variant(num_rotary_pairs=0, has_query_scales=True),
    "a-norm-of-the-whole-projection": Variant(has_projection_norm=True),
    "wide-heads-and-normed-values": Variant(head_dim=512, num_rotary_pairs=64, norms_values=True),
    "only-queries": Variant(writes_cache=False),
}


def spread_cache(kernels, head_dim, quantized):
    """A cache full of NaN, with a gap after each page."""
    cache = kernels.allocate_kv_cache(1, 2 * (max(PAGES) + 1), NUM_KV_HEADS, head_dim, quantized)
    for tensor in filter(torch.is_tensor, vars(cache).values()):
        tensor.fill_(0x7F if tensor.dtype == torch.uint8 else torch.nan)
    return KVCache(*(tensor if tensor is None else tensor[:, ::2] for tensor in vars(cache).values()))


class VariantLayer:
    """A layer with random constants, whose cache starts with a prompt that the reference wrote."""

    def __init__(self, kernels, variant, quantized, key_offset_size=0.25):
        self.kernels = kernels
        self.variant = variant
        self.key_offset_size = key_offset_size
        self.cache = spread_cache(REFERENCE, variant.head_dim, quantized)

        writer = replace(variant, writes_cache=True)
        prompt = self.rows(PROMPT_ROWS + len(PATH), writer)
        metadata = self.metadata(REFERENCE, range(len(prompt)), [1] * len(prompt))
        REFERENCE.rope_and_cache(prompt, self.transform(prompt, writer), metadata, self.cache, 0)
        written, self.cache = self.cache, spread_cache(kernels, variant.head_dim, quantized)
        for tensor, contents in zip(vars(self.cache).values(), vars(written).values(), strict=True):
            if tensor is not None:
                tensor.copy_(contents)

    def rows(self, count, variant=None, seed=0):
        variant = variant or self.variant
        num_heads = NUM_HEADS + 2 * NUM_KV_HEADS * variant.writes_cache + NUM_HEADS * variant.has_gates
        return normal(count, num_heads, variant.head_dim, seed=seed)

    def transform(self, qkv, variant):
        def constant(*shape, seed):
            return normal(*shape, seed=seed).to(qkv.device)

        positions = torch.arange(len(PAGES) * PAGE_SIZE, device=qkv.device)
        angles = positions[:, None] * 0.9 ** torch.arange(variant.num_rotary_pairs, device=qkv.device)
        num_heads = NUM_HEADS + 2 * NUM_KV_HEADS * variant.writes_cache
        square_sums = qkv.flatten(1)[:, :NUM_NORM_BLOCKS].square()
        block_weights = constant(2, NUM_NORM_BLOCKS, seed=7).square() * qkv.new_tensor([[0.01], [0.002]])
        sinks = AttentionSinks(constant(NUM_HEADS, seed=8) + 1, qkv.new_full((len(qkv), NUM_HEADS), torch.nan))
        return QKVTransform(
            biases=constant(num_heads, variant.head_dim, seed=4) / 2,
            norm_eps=0.1,
            gains=constant(num_heads, variant.head_dim, seed=5) / 4 + 1,
            cos_sin_cache=torch.cat([angles.cos(), angles.sin()], 1),
            key_offsets=constant(NUM_KV_HEADS, variant.head_dim, seed=6) * self.key_offset_size,
            norms_values=variant.norms_values,
            projection_norm=ProjectionNorm(square_sums, block_weights) if variant.has_projection_norm else None,
            query_scales=1 + positions % 3 / 2 if variant.has_query_scales else None,
            sinks=sinks if variant.has_sinks else None,
            writes_cache=variant.writes_cache,
        )

    def metadata(self, kernels, prefix_lens, tree_masks):
        indices = [length + mask.bit_length() - 1 for length, mask in zip(prefix_lens, tree_masks, strict=True)]
        slots = [PAGES[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in indices]
        starts = [*range(0, len(slots), MAX_SPAN_ROWS), len(slots)]
        columns = (list(prefix_lens), tree_masks, slots, starts, [PAGES] * (len(starts) - 1))
        return AttentionMetadata(*(ints(kernels, column) for column in columns))

    def attend(self, qkv, prefix_lens, tree_masks, seen_masks=None):
        kernels, variant = self.kernels, self.variant
        qkv = qkv.to(kernels.device, copy=True)
        out = qkv.new_zeros(len(qkv), NUM_HEADS * variant.head_dim, dtype=torch.bfloat16)
        transform = self.transform(qkv, variant)
        options = AttentionOptions(variant.window, variant.is_chunked, None, transform.sinks, variant.has_gates)
        metadata = self.metadata(kernels, prefix_lens, tree_masks)
        kernels.rope_and_cache(qkv, transform, metadata, self.cache, 0)
        metadata = replace(metadata, tree_masks=ints(kernels, seen_masks or tree_masks))
        kernels.attention(qkv, metadata, self.cache, 0, variant.head_dim**-0.5, out, options)
        return out.cpu()

    def extend(self, qkv):
        return self.attend(qkv, range(PROMPT_ROWS, PROMPT_ROWS + len(qkv)), [1] * len(qkv))


class AttentionVariantChecks:
    @both_precisions
    @pytest.mark.parametrize("name", VARIANTS)
    def test_a_variant_of_attention_matches_the_reference_and_keeps_a_trees_bits(self, kernels, name, quantized):
        variant = VARIANTS[name]
        actual, reference = (VariantLayer(backend, variant, quantized) for backend in (kernels, REFERENCE))
        nodes = actual.rows(len(TREE), seed=1)
        chain = actual.extend(nodes[PATH])
        torch.testing.assert_close(chain, reference.extend(nodes[PATH]), **CLOSE)
        if variant.writes_cache:
            assert torch.equal(actual.attend(nodes, [PROMPT_ROWS] * len(TREE), TREE)[PATH], chain)

    def test_a_key_offset_takes_nothing_from_a_sink_and_gives_it_nothing(self, kernels):
        variant = VARIANTS["sinks-in-a-window"]
        layers = [VariantLayer(kernels, variant, False, key_offset_size) for key_offset_size in (0.0, 1.0)]
        without, with_offset = (layer.extend(layer.rows(3, seed=1)) for layer in layers)
        torch.testing.assert_close(with_offset, without, **CLOSE)

    def test_the_rows_of_a_block_can_all_see_each_other(self, kernels):
        actual, reference = (VariantLayer(backend, Variant(), False) for backend in (kernels, REFERENCE))
        block = (actual.rows(4, seed=1), [PROMPT_ROWS] * 4, [0b1, 0b11, 0b111, 0b1111])
        causal = actual.attend(*block)
        whole = actual.attend(*block, seen_masks=[0b1111] * 4)
        torch.testing.assert_close(whole, reference.attend(*block, seen_masks=[0b1111] * 4), **CLOSE)
        assert [torch.equal(*rows) for rows in zip(whole, causal, strict=True)] == [False, False, False, True]
