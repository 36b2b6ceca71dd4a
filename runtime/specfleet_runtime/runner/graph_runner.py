"""Runs a model's forward passes by replaying captured graphs.

A graph is a CUDA graph on a GPU, and a recorded list of kernel launches on a CPU. It is tied to fixed buffers and
sizes. So all inputs and outputs live in buffers that are allocated once, and a batch is padded up to one of a few
bucket sizes. The layers and the LM head have separate graphs, since the number of logits varies apart from the number
of tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specfleet_api.settings import CacheType
from specfleet_kernels.interface import MAX_SPAN_ROWS, PAGE_SIZE, WIDTH_ALIGNMENT, AttentionMetadata, DeferredNorm
from specfleet_kernels.math_utils import cdiv
from specfleet_runtime.kv_cache.layout import CacheLayout
from specfleet_runtime.kv_cache.storage import CacheStorage
from specfleet_runtime.models.interface import Model
from specfleet_runtime.runner.batch_limits import BatchLimits
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.page_map import GroupMetadata, MapEntries, PageMap
from specfleet_runtime.runner.page_tables import DevicePageTables, PageTableRows
from specfleet_runtime.runner.position_shift import PositionShifter
from specfleet_runtime.runner.scheduler_output import PageUpdates, StateAttachment, StateCopy
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.sampling.metadata import (
    NoiseShifter,
    device_sampling_metadata,
    staging_sizes,
    write_sampling_metadata,
)
from specfleet_runtime.sampling.truncation import DraftTruncation

# A back end that pads nothing has too many sizes to capture at start. It keeps this many graphs of the layers, and as
# many again of the LM head.
MAX_CACHED_GRAPHS = 512

Graph = Callable[[], None]


class PaddedBatchShape(NamedTuple):
    """A batch's sizes after padding, which choose its graphs."""

    num_tokens: int
    num_spans: int
    page_table_len: int  # in pages
    is_flat: bool  # Every span has one row, as in plain decoding.
    num_logits: int
    num_new_tables: int  # page tables that the device does not have yet. No graph depends on this.


class GraphRunner:
    """Owns a model's KV cache and buffers. The target model has one, and so does each drafter that runs a transformer.

    `launch` only queues work. These hold the last forward pass's values once the device has got that far:

    - `input_ids`, int32 [num_tokens], with placeholder ids resolved;
    - `slot_mapping`, int32 [num_tokens], and `logits_indices`, int32 [num_logits], with their shifts added;
    - `residual`, float32 [num_tokens, padded_hidden_size];
    - `hidden_states`, a bfloat16 copy of the residual stream at the input of each of `hidden_state_layers`, where one
      past the last layer stands for that layer's output;
    - `logits`, float32 [num_logits, logits_width];
    - `sampled_tokens`, int32 [num_logits, num_candidates], best first. It is the used part of `sampled_buffer`.
    """

    def __init__(
        self,
        model: Model,
        token_buffer: DeviceTokenBuffer,
        limits: BatchLimits,
        num_pages: int,
        kv_cache_dtype: CacheType,
        vocab_size: int,
        num_candidates: int = 1,
        hidden_state_layers: Iterable[int] = (),
        layout: CacheLayout | None = None,
        memory: Tensor | None = None,
    ) -> None:
        """Without a `layout`, every layer keeps all of its tokens, and there is one recurrent state for all pages.

        The cache lies in `memory`, if that is given: see `CacheStorage`.
        """
        self.model = model
        self.token_buffer = token_buffer
        self.limits = limits
        self.vocab_size = vocab_size  # Only this many columns of the logits are sampled.
        self._kernels = model.load_config.kernels

        device = self._kernels.device
        max_num_tokens = self._kernels.padded_size(limits.max_num_tokens)
        max_num_logits = self._kernels.padded_size(limits.max_num_logits)
        self._max_num_spans = self._kernels.padded_size(limits.max_num_spans)
        self._max_page_table_len = cdiv(model.max_model_len + MAX_SPAN_ROWS, PAGE_SIZE)
        shorter_buckets = [length for length in limits.page_table_buckets if length < self._max_page_table_len]
        self.page_table_buckets = [*shorter_buckets, self._max_page_table_len]

        self._inputs = self._allocate_inputs(max_num_tokens, max_num_logits)
        self.input_ids = self._inputs.device["input_ids"]
        self.slot_mapping = self._inputs.device["slot_mapping"]
        self.logits_indices = self._inputs.device["logits_indices"]
        self._table_rows = PageTableRows(self._max_num_spans)
        self._page_tables = DevicePageTables(device, self._max_num_spans, self._max_page_table_len)
        self._capture_input_graphs()

        self._allocate_cache(kv_cache_dtype, num_pages, layout, memory)

        hidden_size = model.padded_hidden_size
        self.residual = torch.zeros(max_num_tokens, hidden_size, device=device)
        self.hidden_states = {
            layer: torch.zeros_like(self.residual, dtype=torch.bfloat16) for layer in hidden_state_layers
        }
        self._unit_norm_weight = torch.ones(hidden_size, device=device)
        self._unused_square_sums = torch.zeros(max_num_tokens, hidden_size // WIDTH_ALIGNMENT, device=device)

        self.logits = torch.zeros(max_num_logits, model.logits_width, device=device)
        self.sampled_buffer = torch.zeros(max_num_logits, num_candidates, dtype=torch.int32, device=device)
        self.sampled_tokens = self.sampled_buffer
        self._probs_buffer = torch.zeros(max_num_logits, num_candidates, device=device) if num_candidates > 1 else None
        # Only a drafter has several candidates. The target's logits are left to the `LogitsProcessor`.
        self._truncation: DraftTruncation | None = None
        if num_candidates > 1 and model.logits_width:
            self._truncation = DraftTruncation(
                self._kernels, self.logits, vocab_size, lambda num_rows: self.sample(self.logits[:num_rows], vocab_size)
            )

        # Each of these returns the graph for a size, and captures it on first use.
        self._pads_batches = len(self.bucket_sizes(limits.max_num_tokens)) < limits.max_num_tokens
        max_graphs = None if self._pads_batches else MAX_CACHED_GRAPHS
        self._layers_graph = lru_cache(max_graphs)(self._capture_layers)
        self._head_graph = lru_cache(max_graphs)(self._capture_head)

    @property
    def sampled_probs(self) -> Tensor:
        """The probability of each of `sampled_tokens`. Only a runner with several candidates computes them."""
        assert self._probs_buffer is not None
        return self._probs_buffer[: len(self.sampled_tokens)]

    def bucket_sizes(self, max_size: int) -> set[int]:
        """Every size to which a count from 1 to `max_size` can be padded."""
        return {self._kernels.padded_size(size) for size in range(1, max_size + 1)}

    def warm(self) -> None:
        """Compiles the kernels, and captures every graph if the back end pads batches."""
        sizes = self._padded_tokens_and_spans() if self._pads_batches else [(1, 1)]
        for num_tokens, num_spans in sizes:
            can_be_flat = num_tokens == num_spans
            for page_table_len in self.page_table_buckets:
                for is_flat in (False, True) if can_be_flat else (False,):
                    self._layers_graph(num_tokens, num_spans, page_table_len, is_flat)

        if self.model.logits_width:
            for num_logits in self.bucket_sizes(self.limits.max_num_logits):
                self._head_graph(num_logits)
        if self._truncation:
            self._truncation.warm()

    def recapture(self) -> None:
        """Replaces every graph, after the back end has changed how it launches kernels."""
        self._layers_graph.cache_clear()
        self._head_graph.cache_clear()
        self.warm()

    def launch(self, batch: InputBatch) -> None:
        """Queues a forward pass, and the sampling of a token for each row of logits."""
        shape = self._write_inputs(batch, self._table_rows)
        self._send_inputs(shape)
        self.sampled_tokens = self.sampled_buffer[: batch.num_logits]

        if min(batch.input_ids) < 0:
            self._resolve_input_ids()
        self._position_shifter.apply(batch, shape.page_table_len)
        self._noise_shifter.apply(batch.sample_positions, batch.sample_shifts)

        self._replay(shape)
        if self._truncation:
            self._truncation.sample_if_needed(batch.sample_positions)
        if batch.state_copies:
            self._copy_states_after_pass(batch.state_copies)

    def sample(self, logits: Tensor, vocab_size: int) -> None:
        """Samples into `sampled_buffer`, with the last batch's sampling parameters. This can be captured."""
        num_logits = len(logits)
        metadata = device_sampling_metadata(self._inputs, num_logits)
        probs = None if self._probs_buffer is None else self._probs_buffer[:num_logits]
        self._kernels.sample(logits, vocab_size, metadata, self.sampled_buffer[:num_logits], probs)

    def move_kv(self, sources: Tensor, targets: Tensor) -> None:
        """Copies keys and values between slots, in every layer."""
        if self._page_map and self.cache.layout.num_window_groups:
            window_sources, window_targets = self._page_map.translate_moves(sources, targets)
        for spec, tensors, window_group in self.cache.groups:
            if window_group is None:
                spec.copy_slots(self._kernels, tensors, sources, targets)
            else:
                spec.copy_slots(self._kernels, tensors, window_sources[window_group], window_targets[window_group])

    def attach_pages(self, updates: PageUpdates) -> None:
        """Tells the device which window and state pages later passes will use. A plain model has none."""
        if self._page_map and (updates.window_attachments or updates.state_attachments):
            self._write_page_map(self._page_map.entries_for(updates))

    def with_attached_pages(self, token_pages: Iterable[int]) -> Iterable[int]:
        return self._page_map.with_attached_pages(token_pages) if self._page_map else token_pages

    def copy_states(self, copies: Sequence[StateCopy]) -> None:
        if self._page_map and copies:
            self._page_map.copy_pages(copies)

    def _copy_states_after_pass(self, copies: Sequence[StateCopy]) -> None:
        self.copy_states(copies)

    def _write_page_map(self, entries: MapEntries) -> None:
        assert self._page_map
        self._page_map.write(entries)

    def _padded_tokens_and_spans(self) -> list[tuple[int, int]]:
        """Every pair to which a batch within the limits can be padded."""
        span_buckets = self.bucket_sizes(self._max_num_spans)
        return [
            (num_tokens, num_spans)
            for num_tokens in self.bucket_sizes(self.limits.max_num_tokens)
            for num_spans in span_buckets
            if num_spans <= num_tokens <= self._kernels.padded_size(num_spans * MAX_SPAN_ROWS)
        ]

    def _allocate_cache(
        self, dtype: CacheType, num_pages: int, layout: CacheLayout | None, memory: Tensor | None
    ) -> None:
        specs = dict(zip(self.model.layer_indices, self.model.kv_cache_specs(dtype), strict=True))
        only_state = range(0)
        if layout is None:
            layout = CacheLayout.without_windows(specs)
            only_state = range(num_pages, num_pages + layout.num_state_pages)

        self.cache = CacheStorage(self._kernels, specs, layout, num_pages + len(only_state), memory)
        self._page_map = None
        if layout.is_hybrid:
            self._page_map = PageMap(self.cache, len(self.slot_mapping), self._max_num_spans, self._max_page_table_len)
        if only_state:
            self.attach_pages(
                PageUpdates(state_attachments=(StateAttachment(tuple(range(num_pages)), tuple(only_state)),))
            )

    def _allocate_inputs(self, max_num_tokens: int, max_num_logits: int) -> StagingBuffer:
        return StagingBuffer(
            self._kernels.device,
            input_ids=max_num_tokens,
            prefix_lens=max_num_tokens,
            tree_masks=max_num_tokens,
            slot_mapping=max_num_tokens,
            **staging_sizes(max_num_logits),
            logits_indices=max_num_logits,
            query_start_loc=self._max_num_spans + 1,
            span_table_rows=self._max_num_spans,
            new_table_rows=self._max_num_spans,
            new_tables=self._max_num_spans * self._max_page_table_len,
        )

    def _capture_input_graphs(self) -> None:
        """These fill in the inputs that only the device knows, so that a level of a draft takes few launches."""
        kernels = self._kernels
        token_buffer = self.token_buffer
        clamp_input_ids = partial(self.input_ids.clamp_max_, self.model.vocab_size - 1)
        self._resolve_input_ids = token_buffer.capture_resolving(kernels, self.input_ids, then=clamp_input_ids)
        self._position_shifter = PositionShifter(kernels, token_buffer, self._inputs.device, self._page_tables.gathered)
        self._noise_shifter = NoiseShifter(kernels, token_buffer, self._inputs)

    def _num_unused_words(self, shape: PaddedBatchShape) -> int:
        """The new page tables are the last and largest input, so only the part of them that a batch uses is sent."""
        return self._max_num_spans * self._max_page_table_len - shape.num_new_tables * shape.page_table_len

    def _send_inputs(self, shape: PaddedBatchShape) -> None:
        self._inputs.send(self._num_unused_words(shape))
        inputs = self._inputs.device
        if shape.num_new_tables:
            new_tables = inputs["new_tables"][: shape.num_new_tables * shape.page_table_len]
            new_rows = inputs["new_table_rows"][: shape.num_new_tables]
            self._page_tables.store(new_rows, new_tables.view(-1, shape.page_table_len))
        self._page_tables.gather(inputs["span_table_rows"][: shape.num_spans], shape.page_table_len)

    def _padded_shape(self, batch: InputBatch, num_new_tables: int) -> PaddedBatchShape:
        padded_size = self._kernels.padded_size
        num_spans = len(batch.query_start_loc)
        longest_table = min(max(map(len, batch.page_tables)), self._max_page_table_len)
        return PaddedBatchShape(
            num_tokens=padded_size(batch.num_tokens),
            num_spans=padded_size(num_spans),
            page_table_len=next(length for length in self.page_table_buckets if length >= longest_table),
            is_flat=batch.num_tokens == num_spans,
            num_logits=padded_size(batch.num_logits) if batch.num_logits else 0,
            num_new_tables=num_new_tables,
        )

    def _write_inputs(self, batch: InputBatch, table_rows: PageTableRows) -> PaddedBatchShape:
        """Fills the host's side of the staging buffer, with padding, for devices that hold these `table_rows`."""
        span_table_rows, new_tables = table_rows.assign(batch.page_tables)
        shape = self._padded_shape(batch, len(new_tables))
        host = self._inputs.host
        num_tokens = batch.num_tokens

        # A draft model's vocabulary may lack the last few of the target's ids.
        host["input_ids"][:num_tokens] = np.minimum(batch.input_ids, self.model.vocab_size - 1)
        host["prefix_lens"][:num_tokens] = batch.prefix_lens
        host["tree_masks"][:num_tokens] = batch.tree_masks
        host["slot_mapping"][:num_tokens] = batch.slot_mapping
        host["input_ids"][num_tokens : shape.num_tokens] = 0
        host["tree_masks"][num_tokens : shape.num_tokens] = 0  # This marks a row as padding.

        # The spans that pad the batch are empty: they start and end after its last row.
        num_spans = len(batch.query_start_loc)
        host["query_start_loc"][:num_spans] = batch.query_start_loc
        host["query_start_loc"][num_spans : shape.num_spans + 1] = num_tokens
        host["span_table_rows"][:num_spans] = span_table_rows
        for index, (row, page_table) in enumerate(new_tables.items()):
            pages = page_table[: shape.page_table_len]
            start = index * shape.page_table_len
            host["new_table_rows"][index] = row
            host["new_tables"][start : start + len(pages)] = pages

        host["logits_indices"][: batch.num_logits] = batch.logits_indices
        host["logits_indices"][batch.num_logits :] = 0
        write_sampling_metadata(self._inputs, batch.sample_positions)
        return shape

    def _replay(self, shape: PaddedBatchShape) -> None:
        run_layers = self._layers_graph(shape.num_tokens, shape.num_spans, shape.page_table_len, shape.is_flat)
        run_layers()
        if shape.num_logits and self.model.logits_width:
            run_head = self._head_graph(shape.num_logits)
            run_head()

    def _capture_layers(self, num_tokens: int, num_spans: int, page_table_len: int, is_flat: bool) -> Graph:
        inputs = self._inputs.device
        residual = self.residual[:num_tokens]
        metadata = AttentionMetadata(
            prefix_lens=inputs["prefix_lens"][:num_tokens],
            tree_masks=inputs["tree_masks"][:num_tokens],
            slot_mapping=inputs["slot_mapping"][:num_tokens],
            query_start_loc=inputs["query_start_loc"][: num_spans + 1],
            page_tables=self._page_tables.for_spans(num_spans, page_table_len),
            max_query_len=1 if is_flat else MAX_SPAN_ROWS,
        )

        group_metadata = self._page_map.group_metadata(metadata) if self._page_map else GroupMetadata(metadata)

        def forward() -> None:
            if self._page_map:
                self._kernels.run_torch_op(partial(self._page_map.translate, metadata))
            layer_indices = self.model.layer_indices
            if 0 in layer_indices:  # A later pipeline stage receives its residual stream instead.
                self.model.embed(self.input_ids[:num_tokens], residual)
            for layer in layer_indices:
                self._save_hidden_states(layer, residual)
                cache = self.cache.layers[layer]
                self.model.forward_layer(
                    layer, residual, group_metadata.for_layer(cache), cache.tensors, cache.layer_index
                )
            self._save_hidden_states(layer_indices.stop, residual)

        return self._kernels.capture(forward)

    def _save_hidden_states(self, layer: int, residual: Tensor) -> None:
        """Copies the residual stream to bfloat16, if a drafter wants it at this layer.

        Only kernels can be captured, so the norm kernel makes the copy: it multiplies by a weight, here all ones, and
        leaves the division to whoever reads the sums of squares, here nobody.
        """
        if layer not in self.hidden_states:
            return
        num_tokens = len(residual)
        copy = self.hidden_states[layer][:num_tokens]
        square_sums = self._unused_square_sums[:num_tokens]
        self._kernels.norm(residual, DeferredNorm(self._unit_norm_weight, 0.0, copy, square_sums))

    def _capture_head(self, num_logits: int) -> Graph:
        logits_indices = self._inputs.device["logits_indices"][:num_logits]
        logits = self.logits[:num_logits]

        def compute_logits_and_sample() -> None:
            self.model.compute_logits(self.residual, logits_indices, logits)
            self.sample(logits, self.vocab_size)

        return self._kernels.capture(compute_logits_and_sample)
