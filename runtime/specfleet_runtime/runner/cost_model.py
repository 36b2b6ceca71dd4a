"""Estimates how long a forward pass takes, from timings made at start-up.

The scheduler uses the estimate to keep steps within the SLO, and the planner to decide which draft tokens pay. A batch
is priced as the bucket that it is padded to, so on a GPU the price rises in stairs, and a bucket's spare rows are free.
"""

import bisect
import time
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.kv_cache.layout import num_token_pages_for
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.page_map import FixedPages
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sequence import Sequence


class TimingPlan(NamedTuple):
    """What is timed on one type of device. The model, the batch limits and the KV cache may each allow less."""

    max_batch_size: int  # in tokens
    num_seqs: int  # in the batches that time attention
    context_len: int  # of each of those sequences


TIMING_PLANS = {
    "cpu": TimingPlan(max_batch_size=256, num_seqs=1, context_len=1024),
    # One short sequence would leave most of a GPU idle, and its time would be lost in the noise.
    "cuda": TimingPlan(max_batch_size=2048, num_seqs=64, context_len=2048),
}
# These lie closer together where the kernels change their tiling.
TIMED_BATCH_SIZES = (1, 2, 3, 4, 6, 7, 9, 12, 13, 16, 17, 32, 64, 128, 256, 384, 512, 768, 1024, 2048)
NUM_TIMING_ROUNDS = 3

CORRECTION_DECAY = 0.95  # About the last 20 steps matter.
# One step's ratio of real to estimated time is clamped to this range, so that a stall is soon forgotten.
MIN_STEP_RATIO = 0.75
MAX_STEP_RATIO = 2.0


@dataclass(frozen=True)
class CostModel:
    """A table of times by batch size, plus a cost for attention that is linear in the context."""

    seconds_by_num_tokens: tuple[float, ...]  # with no context
    seconds_per_context_token: float = 0.0
    seconds_per_context_token_and_draft: float = 0.0  # added for each draft token of the same sequence
    bucket_sizes: tuple[int, ...] = ()  # ascending; empty if batches are not padded

    def padded_size(self, num_tokens: int) -> int:
        """The size of the largest batch that runs in the same bucket."""
        index = bisect.bisect_left(self.bucket_sizes, num_tokens)
        return self.bucket_sizes[index] if index < len(self.bucket_sizes) else num_tokens

    def seconds(self, num_tokens: int, num_context_tokens: int, drafts_per_seq: float = 0) -> float:
        """`num_context_tokens` is summed over the sequences, each of which has `drafts_per_seq` draft tokens."""
        table = self.seconds_by_num_tokens
        per_context_token = self.seconds_per_context_token + self.seconds_per_context_token_and_draft * drafts_per_seq
        return table[min(num_tokens, len(table) - 1)] + num_context_tokens * per_context_token

    def max_tokens_within(self, seconds: float, num_context_tokens: int) -> int:
        """The size of the largest batch that takes no longer than `seconds`, or 0."""
        attention_seconds = num_context_tokens * self.seconds_per_context_token
        return bisect.bisect(self.seconds_by_num_tokens, seconds - attention_seconds, lo=1) - 1

    @classmethod
    def measure(cls, graph_runner: GraphRunner, num_pages: int) -> Self:
        """Overwrites the first pages of the KV cache, so it must run before any request."""
        limits = graph_runner.limits
        padded_size = graph_runner.model.load_config.kernels.padded_size
        padded_sizes = [padded_size(num_tokens) for num_tokens in range(1, limits.max_num_tokens + 1)]
        max_batch_size = min(_timing_plan(graph_runner).max_batch_size, limits.max_num_logits)
        size_by_bucket = {padded_size(size): size for size in TIMED_BATCH_SIZES if size <= max_batch_size}

        sequences, context_len = _timed_sequences(graph_runner, num_pages)
        batches = [_batch_to_time(sequences[:1], size, context_len=0) for size in size_by_bucket.values()]
        batches.append(_batch_to_time(sequences, 1, context_len))
        batches.append(_batch_to_time(sequences, MAX_SPAN_ROWS, context_len))

        zero_timed_pages(graph_runner)
        rounds = [[_time_forward_pass(graph_runner, batch) for batch in batches] for _ in range(NUM_TIMING_ROUNDS)]
        *seconds_by_bucket, one_token_seconds, full_span_seconds = np.min(rounds, axis=0).tolist()

        table = _fill_table(list(size_by_bucket), seconds_by_bucket, [0, *padded_sizes])
        num_seqs = len(sequences)
        num_context_tokens = num_seqs * context_len
        one_token_rate = max(one_token_seconds - table[num_seqs], 0) / num_context_tokens
        full_span_rate = max(full_span_seconds - table[num_seqs * MAX_SPAN_ROWS], 0) / num_context_tokens

        bucket_sizes = sorted({min(size, limits.max_num_tokens) for size in padded_sizes})
        is_padded = len(bucket_sizes) < limits.max_num_tokens
        return cls(
            seconds_by_num_tokens=table,
            seconds_per_context_token=one_token_rate,
            seconds_per_context_token_and_draft=max(full_span_rate - one_token_rate, 0) / (MAX_SPAN_ROWS - 1),
            bucket_sizes=tuple(bucket_sizes) if is_padded else (),
        )


class CostCorrection:
    """Tracks how real steps compare with the `CostModel`, which rests on a short sample of an idle machine."""

    def __init__(self) -> None:
        self.ratio = 1.0  # real seconds for each estimated second
        self._total_weight = 0.0

    def record(self, estimated_seconds: float, real_seconds: float) -> None:
        """Updates a moving average in which long steps weigh more, since those are the ones that an SLO limits."""
        if not self._total_weight:  # Start as if many such steps had gone by, so that the first does not dominate.
            self._total_weight = estimated_seconds / (1 - CORRECTION_DECAY)
        self._total_weight = self._total_weight * CORRECTION_DECAY + estimated_seconds

        step_ratio = min(max(real_seconds / estimated_seconds, MIN_STEP_RATIO), MAX_STEP_RATIO)
        self.ratio += (step_ratio - self.ratio) * estimated_seconds / self._total_weight


def zero_timed_pages(graph_runner: GraphRunner) -> None:
    """Writes the pages that the timings read, because memory that was never written is unrealistically quick."""
    cache = graph_runner.cache
    sequences, _ = _timed_sequences(graph_runner, cache.num_pages)
    num_pages = FixedPages(cache.layout, cache.num_pages).num_pages_used(len(sequences), len(sequences[0].page_table))
    for tensor in cache.page_tensors:
        tensor[:, :num_pages] = 0


def _timing_plan(graph_runner: GraphRunner) -> TimingPlan:
    return TIMING_PLANS[graph_runner.model.load_config.kernels.device.type]


def _timed_sequences(graph_runner: GraphRunner, num_pages: int) -> tuple[list[Sequence], int]:
    """The sequences that time attention, and their length. They share no page, which the L2 cache would then hold."""
    plan = _timing_plan(graph_runner)
    limits = graph_runner.limits
    pages = FixedPages(graph_runner.cache.layout, num_pages)
    cache_capacity = pages.max_num_slots - MAX_SPAN_ROWS
    context_len = max(min(plan.context_len, graph_runner.model.max_model_len - 1, cache_capacity), 1)

    table_len = num_token_pages_for(context_len)
    max_num_trees = limits.max_num_logits // MAX_SPAN_ROWS
    num_seqs = min(plan.num_seqs, limits.max_num_seqs, max_num_trees, pages.max_num_seqs(table_len))
    page_tables, updates = pages.deal(max(num_seqs, 1), table_len)
    graph_runner.attach_pages(updates)
    return [Sequence([], SamplingParams(), page_table=page_table) for page_table in page_tables], context_len


def _batch_to_time(sequences: list[Sequence], tokens_per_seq: int, context_len: int) -> InputBatch:
    """Each token attends to the context and to itself only."""
    batch = InputBatch()
    for sequence in sequences:
        for span_start in range(0, tokens_per_seq, MAX_SPAN_ROWS):
            span_len = min(MAX_SPAN_ROWS, tokens_per_seq - span_start)
            batch.add_tree_nodes(sequence, context_len, [0] * span_len, [1 << node for node in range(span_len)])
    return batch


def _time_forward_pass(graph_runner: GraphRunner, batch: InputBatch) -> float:
    start = time.perf_counter()
    graph_runner.launch(batch)
    graph_runner.token_buffer.read()  # This waits for the device.
    return time.perf_counter() - start


def _fill_table(timed_sizes: list[int], seconds: list[float], padded_sizes: list[int]) -> tuple[float, ...]:
    """The time of each of `padded_sizes`. Beyond the largest timed size, it grows in proportion to the batch."""
    # Noise only ever adds time, so a batch that seems slower than a larger one was disturbed.
    denoised = [min(seconds[index:]) for index in range(len(seconds))]
    interpolated = np.interp(padded_sizes, timed_sizes, denoised)
    growth = np.maximum(np.array(padded_sizes) / timed_sizes[-1], 1)
    return tuple((interpolated * growth).tolist())
