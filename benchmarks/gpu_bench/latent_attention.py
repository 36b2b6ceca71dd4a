"""Latent attention between its products: the rotary step, the two products of each head, and attention itself."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gpu_bench.bench import Bench, check_agreement
from gpu_bench.figures import Figure
from gpu_bench.sizes import AttentionBatch
from specfleet_kernels import fp8
from specfleet_kernels.interface import KV_SCALE_BLOCK, MAX_SPAN_ROWS, PAGE_SIZE, AttentionMetadata, PackedWeight
from specfleet_kernels.latent import ROTARY_KEY_DIM, LatentQueries, LatentTransform, tile_head_weights
from specfleet_kernels.reference.latent import read_latent_cache
from specfleet_runtime.kv_cache.latent_spec import LatentAttentionSpec

HEAD_DIM = 128  # of a value, and of the part of a query that does not rotate
SOFTMAX_SCALE = (HEAD_DIM + ROTARY_KEY_DIM) ** -0.5


def measure(bench: Bench) -> Iterator[Figure]:
    num_heads, latent_dim = bench.sizes.latent_heads
    page_bytes = LatentAttentionSpec(latent_dim, "fp8").page_bytes
    for batch in bench.sizes.decode_batches:
        num_bytes = batch.num_seqs * batch.seq_len // PAGE_SIZE * page_bytes
        seconds = _Layers(bench, batch, num_rows=1, num_layers=bench.num_copies(num_bytes)).time()
        name = f"FP8 latent attention, {batch.num_seqs} x {batch.seq_len} tokens"
        details = {"bytes": num_bytes, "seconds": seconds}
        yield Figure(name, bench.percent_of_bandwidth(num_bytes, seconds), "% of bandwidth", details=details)

    prompt_len = max(PAGE_SIZE, *bench.sizes.all_row_counts)
    seconds = _Layers(bench, AttentionBatch(1, prompt_len), num_rows=prompt_len, num_layers=2).time()
    num_visible_pairs = prompt_len * (prompt_len + 1) // 2
    flops = 2 * num_heads * (2 * latent_dim + ROTARY_KEY_DIM) * num_visible_pairs
    details = {"flops": flops, "seconds": seconds}
    yield Figure(f"FP8 latent attention, a prompt of {prompt_len}", flops / seconds / 1e12, "TFLOP/s", details=details)


class _Layers:
    """A pass over the last `num_rows` tokens of each sequence, through layers that hold the same random cache."""

    def __init__(self, bench: Bench, batch: AttentionBatch, num_rows: int, num_layers: int) -> None:
        self._bench = bench
        self._seq_len = batch.seq_len
        self._metadata = _metadata(batch, num_rows, bench.device)
        num_heads, latent_dim = bench.sizes.latent_heads
        num_tokens = batch.num_seqs * num_rows
        num_pages = batch.num_seqs * batch.seq_len // PAGE_SIZE

        self._cache = bench.kernels.allocate_latent_cache(num_layers, num_pages, latent_dim, fp8=True)
        assert self._cache.scales is not None
        data, scales = fp8.quantize(bench.random(num_pages, PAGE_SIZE, latent_dim // KV_SCALE_BLOCK, KV_SCALE_BLOCK))
        self._cache.latents.copy_(data.flatten(2))
        self._cache.scales.copy_(scales.mT)
        self._cache.rotary_keys.copy_(bench.random(num_pages, PAGE_SIZE, ROTARY_KEY_DIM))

        self._to_keys = (bench.random(num_heads, HEAD_DIM, latent_dim) * latent_dim**-0.5).bfloat16()
        self._to_values = (bench.random(num_heads, HEAD_DIM, latent_dim) * latent_dim**-0.5).bfloat16()
        self._absorb_keys = PackedWeight(tile_head_weights(self._to_keys.mT), None, gated=False)
        self._project_values = PackedWeight(tile_head_weights(self._to_values), None, gated=False)
        angles = bench.random(batch.seq_len, ROTARY_KEY_DIM // 2)
        self._transform = LatentTransform(bench.random(latent_dim), 1e-6, torch.cat([angles.cos(), angles.sin()], 1))

        self._kv = bench.random(num_tokens, latent_dim + ROTARY_KEY_DIM)
        self._nope_parts = bench.random(num_tokens, num_heads, HEAD_DIM)
        self._rope_parts = bench.random(num_tokens, num_heads, ROTARY_KEY_DIM)
        self._attended = bench.random(num_tokens, num_heads, latent_dim, dtype=torch.bfloat16)
        self._queries = LatentQueries(torch.zeros_like(self._attended), torch.zeros_like(self._rope_parts))
        self._out = bench.random(num_tokens, num_heads, HEAD_DIM, dtype=torch.bfloat16)

    def time(self) -> float:
        """The seconds of one layer."""
        num_layers = len(self._cache.latents)
        self._run(num_layers=1)
        check_agreement(self._out[-1], self._expected_last_row())
        return self._bench.time_graph(lambda: self._run(num_layers)) / num_layers

    def _run(self, num_layers: int) -> None:
        kernels = self._bench.kernels
        queries = self._queries
        for layer in range(num_layers):
            location = (self._metadata, self._cache, layer)
            kernels.latent_rope_and_cache(self._kv, self._rope_parts, self._transform, *location, queries.rotary)
            kernels.head_linear(self._nope_parts, self._absorb_keys, queries.absorbed)
            kernels.latent_attention(queries, *location, SOFTMAX_SCALE, self._attended)
            kernels.head_linear(self._attended, self._project_values, self._out)

    def _expected_last_row(self) -> Tensor:
        """By the form that is not absorbed, which makes each head's keys and values."""
        slots = self._metadata.slot_mapping[-1] + 1 + torch.arange(-self._seq_len, 0, device=self._bench.device)
        latents, rotary_keys = read_latent_cache(self._cache, 0, slots)
        keys = self._to_keys.float() @ latents.T  # [num_heads, HEAD_DIM, seq_len]
        values = self._to_values.float() @ latents.T
        scores = (self._nope_parts[-1, :, None] @ keys)[:, 0] + self._queries.rotary[-1] @ rotary_keys.T
        return (values @ (scores * SOFTMAX_SCALE).softmax(-1)[..., None])[..., 0]


def _metadata(batch: AttentionBatch, num_rows: int, device: torch.device) -> AttentionMetadata:
    """Each sequence's pages follow the last one's."""
    slots = torch.arange(batch.num_seqs * batch.seq_len, dtype=torch.int32, device=device).view(batch.num_seqs, -1)
    slot_mapping = slots[:, -num_rows:].flatten().contiguous()
    span_rows = min(num_rows, MAX_SPAN_ROWS)
    return AttentionMetadata(
        prefix_lens=slot_mapping % batch.seq_len,
        tree_masks=torch.ones_like(slot_mapping),
        slot_mapping=slot_mapping,
        query_start_loc=torch.arange(0, len(slot_mapping) + 1, span_rows, dtype=torch.int32, device=device),
        page_tables=(slots[:, ::PAGE_SIZE] // PAGE_SIZE).repeat_interleave(num_rows // span_rows, 0),
        max_query_len=span_rows,
    )
