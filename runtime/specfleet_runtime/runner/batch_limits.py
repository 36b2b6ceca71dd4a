"""The size of the largest forward pass, which fixes the size of every static buffer."""

from dataclasses import dataclass, replace

from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.kv_cache.layout import num_token_pages_for

# However few the sequences, there is room for this many logits, so that each can have a large draft tree.
MIN_NUM_LOGITS = {"cpu": 64, "cuda": 256}
# A smaller GPU has no KV cache for many sequences, and their logits would take much of what it has.
MIN_LARGE_GPU_BYTES = 32 << 30
SMALL_GPU_MAX_NUM_SEQS = 128
PAGE_TABLE_COPIES = 3  # A graph runner stages, stores and gathers its page tables.


@dataclass(frozen=True)
class BatchLimits:
    max_num_tokens: int
    max_num_seqs: int
    max_num_logits: int  # tokens after which the next one is sampled
    # The limit on prefill tokens in a batch that also decodes, since those sequences' next tokens wait for them.
    max_mixed_prefill_tokens: int
    # Lengths of page tables, in pages. A batch whose tables all fit in one of these runs a graph of its own, so each
    # adds as many graphs again.
    page_table_buckets: tuple[int, ...] = ()

    @property
    def max_num_spans(self) -> int:
        return self.max_num_seqs + self.max_num_tokens // MAX_SPAN_ROWS


BATCH_LIMITS = {
    "cpu": BatchLimits(max_num_tokens=96, max_num_seqs=32, max_num_logits=64, max_mixed_prefill_tokens=24),
    "cuda": BatchLimits(
        max_num_tokens=2048,
        max_num_seqs=512,
        max_num_logits=2048,
        max_mixed_prefill_tokens=512,
        # Only a model with a context beyond the second has graphs for it. Its whole tables would slow every step.
        page_table_buckets=(64, num_token_pages_for(256 << 10)),
    ),
}


def choose_batch_limits(gpu_bytes: int | None, max_num_seqs: int | None, max_num_tokens: int | None) -> BatchLimits:
    """Takes the user's limits, and keeps the others in the proportions of the defaults. A CPU has no `gpu_bytes`."""
    device_type = "cpu" if gpu_bytes is None else "cuda"
    defaults = BATCH_LIMITS[device_type]
    if max_num_seqs is None:
        max_num_seqs = min(defaults.max_num_seqs, max_num_tokens or defaults.max_num_tokens)
        if gpu_bytes is not None and gpu_bytes < MIN_LARGE_GPU_BYTES:
            max_num_seqs = min(max_num_seqs, SMALL_GPU_MAX_NUM_SEQS)
    if max_num_tokens is None:
        max_num_tokens = max(defaults.max_num_tokens, defaults.max_num_tokens * max_num_seqs // defaults.max_num_seqs)

    if (max_num_seqs, max_num_tokens) == (defaults.max_num_seqs, defaults.max_num_tokens):
        return defaults

    num_logits = max(defaults.max_num_logits * max_num_seqs // defaults.max_num_seqs, MIN_NUM_LOGITS[device_type])
    return replace(
        defaults,
        max_num_tokens=max_num_tokens,
        max_num_seqs=max_num_seqs,
        max_num_logits=min(num_logits, max_num_tokens),
        max_mixed_prefill_tokens=defaults.max_mixed_prefill_tokens * max_num_tokens // defaults.max_num_tokens,
    )


def logits_buffer_bytes(limits: BatchLimits, logits_width: int, num_learned_drafters: int, tp_size: int) -> int:
    """An upper estimate of the buffers that are as wide as the vocabulary, which are allocated after the KV cache."""
    num_copies = 2.0  # the target's logits, before and after the sampling rules
    num_copies += 2 * num_learned_drafters  # A draft head has its own logits, and a copy in the target's vocabulary.
    if tp_size > 1:
        num_copies += 4 / tp_size  # A rank's part goes through a buffer that keeps every power of two it has been.

    num_penalty_rows = 2 * limits.max_num_seqs  # of biases, and of token counts
    bytes_per_row = 4 * logits_width
    return int(num_copies * limits.max_num_logits + num_penalty_rows) * bytes_per_row


def page_table_bytes(limits: BatchLimits, max_model_len: int, num_window_groups: int, num_learned_drafters: int) -> int:
    """An estimate of the page tables, which also come after the KV cache. They can take gigabytes."""
    num_graph_runners = 1 + 2 * num_learned_drafters  # A DFlash head has two.
    num_copies = PAGE_TABLE_COPIES * num_graph_runners + num_window_groups
    return 4 * num_copies * limits.max_num_spans * num_token_pages_for(max_model_len)
