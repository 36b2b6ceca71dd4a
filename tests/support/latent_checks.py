"""What every back end must do for latent attention. Subclass `LatentChecks` beside a `kernels` fixture."""

import pytest
import torch

from kernel_checks import BF16, PATH, REFERENCE, TREE, both_precisions, ints, normal
from specfleet_kernels.interface import MAX_SPAN_ROWS, PAGE_SIZE, AttentionMetadata, PackedWeight
from specfleet_kernels.latent import ROTARY_KEY_DIM, LatentCache, LatentQueries, LatentTransform, tile_head_weights
from specfleet_kernels.reference.latent import read_latent_cache

PAGES = [5, 2, 7, 0, 3, 11, 9, 1, 10, 4]


class LatentLayer:
    """Layer 1 of a cache that starts full of NaN, holding one sequence in scattered pages.

    Its pages lie apart, as they do beside other kinds of layer.
    """

    def __init__(self, kernels, quantized, num_heads=3, latent_dim=128):
        self.kernels = kernels
        self.num_heads = num_heads
        self.latent_dim = latent_dim
        wide = kernels.allocate_latent_cache(2, 24, latent_dim, quantized)
        self.cache = LatentCache(*(None if tensor is None else tensor[:, ::2] for tensor in vars(wide).values()))
        for tensor in self.tensors():
            tensor.fill_(0x7F if tensor.dtype == torch.uint8 else torch.nan)

        frequencies = 1e4 ** -(torch.arange(0, ROTARY_KEY_DIM, 2) / ROTARY_KEY_DIM)
        angles = torch.arange(len(PAGES) * PAGE_SIZE)[:, None] * frequencies
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(kernels.device)
        self.transform = LatentTransform((1 + normal(latent_dim, seed=2) / 4).to(kernels.device), 0.1, cos_sin)

    def tensors(self):
        return [tensor for tensor in vars(self.cache).values() if tensor is not None]

    def rows(self, count, seed=0):
        """A row is its latent and rotary key, and then a query of that shape for each head."""
        return normal(count, 1 + self.num_heads, self.latent_dim + ROTARY_KEY_DIM, seed=seed)

    def slots(self, indices):
        return ints(self.kernels, [PAGES[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in indices])

    def attend(self, rows, prefix_lens, tree_masks, padding=0, only_writes=False):
        kernels = self.kernels
        count = len(rows)
        indices = [length + mask.bit_length() - 1 for length, mask in zip(prefix_lens, tree_masks, strict=True)]
        starts = [*range(0, count, MAX_SPAN_ROWS), *[count] * (1 + padding)]
        metadata = AttentionMetadata(
            prefix_lens=ints(kernels, [*prefix_lens, *[0] * padding]),
            tree_masks=ints(kernels, [*tree_masks, *[0] * padding]),
            slot_mapping=self.slots([*indices, *[0] * padding]),
            query_start_loc=ints(kernels, starts),
            page_tables=ints(kernels, [PAGES] * (len(starts) - 1)),
        )
        rows = torch.cat([rows, self.rows(padding)]).to(kernels.device)
        unrotated = rows[..., self.latent_dim :].contiguous()[:, 1:]  # These rows lie apart, as a layer's do.
        absorbed = rows[:, 1:, : self.latent_dim].bfloat16().contiguous()
        queries = LatentQueries(absorbed, torch.zeros(unrotated.shape, device=kernels.device))
        out = torch.zeros_like(absorbed)

        kv = rows[:, 0].contiguous()
        kernels.latent_rope_and_cache(kv, unrotated, self.transform, metadata, self.cache, 1, queries.rotary)
        if not only_writes:
            kernels.latent_attention(queries, metadata, self.cache, 1, rows.shape[2] ** -0.5, out)
        return out[:count].cpu()

    def extend(self, rows, start=0, **options):
        return self.attend(rows, range(start, start + len(rows)), [1] * len(rows), **options)

    def with_context(self, length):
        """The reference writes the context, which is quicker than in Triton's interpreter."""
        source = LatentLayer(REFERENCE, self.cache.scales is not None, self.num_heads, self.latent_dim)
        source.extend(source.rows(length, seed=9), only_writes=True)
        for tensor, written in zip(self.tensors(), source.tensors(), strict=True):
            tensor.copy_(written)
        return self

    def read(self, indices):
        return torch.cat(read_latent_cache(self.cache, 1, self.slots(indices)), 1).cpu()


def run_head_linear(kernels, x, matrices):
    out = torch.zeros(*x.shape[:2], matrices.shape[1], dtype=torch.bfloat16, device=kernels.device)
    spaced = x.repeat(1, 2, 1).to(kernels.device)[:, : x.shape[1]]
    kernels.head_linear(spaced, PackedWeight(tile_head_weights(matrices).to(kernels.device), None, False), out)
    return out.cpu()


class LatentChecks:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
    def test_each_head_is_multiplied_by_its_own_matrix_with_the_same_bits_among_any_rows(self, kernels, dtype):
        x = normal(67, 2, 192).to(dtype)
        matrices = (normal(2, 128, 192, seed=1) / 14).bfloat16()
        whole = run_head_linear(kernels, x, matrices)
        expected = torch.einsum("rhi,hoi->rho", x.bfloat16().float(), matrices.float())
        torch.testing.assert_close(whole.float(), expected, **BF16)
        for count in (1, 5):
            assert torch.equal(run_head_linear(kernels, x[-count:], matrices), whole[-count:])

    @both_precisions
    def test_the_latent_cache_holds_what_the_reference_writes(self, kernels, quantized):
        """A norm's sum may differ in its last bit, which can move an element by one step."""
        actual, reference = (LatentLayer(k, quantized) for k in (kernels, REFERENCE))
        rows = actual.rows(5) * torch.logspace(-3, 2, 5)[:, None, None]
        rows[3] = 0
        for layer in (actual, reference):
            layer.extend(rows, start=PAGE_SIZE - 2, padding=1, only_writes=True)
        written = range(PAGE_SIZE - 2, PAGE_SIZE + 3)
        assert torch.isclose(actual.read(written), reference.read(written), rtol=1e-5, atol=0).float().mean() > 0.99
        assert actual.read([0]).isnan().all()  # This is the padding row's slot.

    @both_precisions
    @pytest.mark.parametrize(("num_heads", "latent_dim", "length"), [(3, 64, 125), (16, 512, 62), (2, 128, 580)])
    def test_latent_attention_matches_the_reference(self, kernels, quantized, num_heads, latent_dim, length):
        def run(kernels):
            layer = LatentLayer(kernels, quantized, num_heads, latent_dim).with_context(length)
            return layer.attend(layer.rows(len(TREE)), [length] * len(TREE), TREE, padding=2)

        torch.testing.assert_close(run(kernels), run(REFERENCE), rtol=2e-2, atol=1e-2)

    @both_precisions
    @pytest.mark.parametrize("length", [1, 62, 510])
    def test_a_path_through_a_tree_of_latents_has_the_bits_of_decoding_and_of_prefill(self, kernels, quantized, length):
        tree, plain, prefill = (LatentLayer(kernels, quantized).with_context(length) for _ in range(3))
        nodes = tree.rows(len(TREE))
        expected = prefill.extend(nodes[PATH], length)
        assert torch.equal(torch.cat([plain.extend(nodes[[n]], length + i) for i, n in enumerate(PATH)]), expected)
        assert torch.equal(tree.attend(nodes, [length] * len(TREE), TREE)[PATH], expected)

        sources = tree.slots(length + node for node in PATH)
        kernels.copy_latent_slots(tree.cache, sources, tree.slots(range(length, length + len(PATH))))
        assert torch.equal(tree.read(range(length + len(PATH))), prefill.read(range(length + len(PATH))))

    @both_precisions
    def test_an_unwritten_slot_among_a_nodes_ancestors_changes_nothing(self, kernels, quantized):
        sparse, plain = (LatentLayer(kernels, quantized).with_context(9) for _ in range(2))
        nodes = plain.rows(2)
        assert torch.equal(sparse.attend(nodes, [9, 9], [0b1, 0b1001]), plain.extend(nodes, 9))
