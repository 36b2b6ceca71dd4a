"""Moves the rows of a batch to their real positions, where only the device knows those.

The host builds an overlapped step as if the step before had accepted no draft token. A sequence's real positions are
higher by its `PositionShift`. So once the batch's inputs have reached the device, and before the forward pass, the
shift is added to them there, and the slots are looked up again in the page tables.

One graph does that for every batch. It covers the whole of each buffer, which takes a GPU no longer than a few rows
would. The rows past the batch are shifted by 0, and get the slot of its first token, to which padding never writes.
"""

import numpy as np
import torch
from torch import Tensor

from specfleet_kernels.interface import PAGE_SIZE, Kernels
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer

PAGE_SIZE_BITS = PAGE_SIZE.bit_length() - 1


class PositionShifter:
    def __init__(
        self, kernels: Kernels, token_buffer: DeviceTokenBuffer, inputs: dict[str, Tensor], page_tables: Tensor
    ) -> None:
        """`inputs` and the flattened `page_tables` are the graph runner's, on the device."""
        self._page_tables = page_tables
        self._inputs = inputs
        self._max_num_tokens = len(inputs["slot_mapping"])
        self._staging = StagingBuffer(
            kernels.device,
            shifts=self._max_num_tokens + len(inputs["logits_indices"]),  # for each row, and then each row of logits
            cache_positions=self._max_num_tokens,  # where in its sequence each row's key and value are stored
            table_starts=self._max_num_tokens,  # where each row's page table starts among the flattened ones
        )
        self._graph = token_buffer.capture_resolving(kernels, self._staging.device["shifts"], then=self._add_shifts)

    def apply(self, batch: InputBatch, page_table_len: int) -> None:
        if not (batch.span_shifts or batch.logits_shifts):
            return

        num_tokens = batch.num_tokens
        num_spans = len(batch.query_start_loc)
        span_of_row = np.repeat(np.arange(num_spans), np.diff([*batch.query_start_loc, num_tokens]))
        span_shifts = np.zeros(num_spans, np.int32)
        span_shifts[list(batch.span_shifts)] = list(batch.span_shifts.values())
        _, mask_bit_lengths = np.frexp(batch.tree_masks)

        host = self._staging.host
        for array in host.values():
            array.fill(0)
        host["shifts"][:num_tokens] = span_shifts[span_of_row]
        host["shifts"][self._max_num_tokens :][list(batch.logits_shifts)] = list(batch.logits_shifts.values())
        host["cache_positions"][:num_tokens] = np.add(batch.prefix_lens, mask_bit_lengths - 1)
        host["table_starts"][:num_tokens] = span_of_row * page_table_len
        self._staging.send()
        self._graph()

    def _add_shifts(self) -> None:
        staged = self._staging.device
        row_shifts, logits_shifts = staged["shifts"].tensor_split([self._max_num_tokens])
        self._inputs["logits_indices"].add_(logits_shifts)
        self._inputs["prefix_lens"].add_(row_shifts)
        positions = staged["cache_positions"].add_(row_shifts)

        page_indices = torch.bitwise_right_shift(positions, PAGE_SIZE_BITS, out=row_shifts)
        page_indices.add_(staged["table_starts"])
        pages = torch.index_select(self._page_tables, 0, page_indices, out=self._inputs["slot_mapping"])
        torch.add(positions.bitwise_and_(PAGE_SIZE - 1), pages, alpha=PAGE_SIZE, out=pages)
