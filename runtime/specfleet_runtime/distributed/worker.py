"""The commands with which the driver keeps the workers in step, and the code at both ends of them.

Workers know no requests and make no choices. They run the target model's forward passes on the driver's inputs, and
repeat its KV moves and swaps on their own shards of the cache. So whatever depends on measured time, such as the size
of a draft, is decided only once. A model's MTP layer is sharded too, and has a second graph runner on every rank.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor

from specfleet_runtime.distributed.process_group import ProcessGroup
from specfleet_runtime.kv_cache.storage import CacheStorage
from specfleet_runtime.kv_cache.swap import SwapSpace
from specfleet_runtime.runner.graph_runner import GraphRunner, PaddedBatchShape
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.page_map import MapEntries
from specfleet_runtime.runner.page_tables import PageTableRows
from specfleet_runtime.runner.scheduler_output import PageCopy, StateCopy
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.runner.token_buffer import resolve_on_host


class WorkerCommand(IntEnum):
    """The first int32 word of a command. The comments say what follows it."""

    FORWARD = 0  # a `PaddedBatchShape`, then the contents of the graph runner's input buffer
    MOVE_KV = 1  # pairs of a source slot and a target slot
    SWAP = 2  # the number of pages to swap out, then each `PageCopy` out, then each `PageCopy` in
    WRITE_PAGE_MAP = 3  # pairs of an index and a value
    COPY_STATES = 4  # each `StateCopy`
    FORWARD_MTP = 5  # as `FORWARD`, for the MTP layer


class _ShardGraphRunner(GraphRunner):
    """Receives the residual stream from the stage before this one, and sends it on to the stage after."""

    def __init__(self, process_group: ProcessGroup, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._process_group = process_group

    def _replay(self, shape: PaddedBatchShape) -> None:
        if 0 not in self.model.layer_indices:
            # Capturing a graph also runs it, so any capture has to happen before the real residual arrives.
            self._layers_graph(shape.num_tokens, shape.num_spans, shape.page_table_len, shape.is_flat)
            self._process_group.receive(self.residual[: shape.num_tokens])

        super()._replay(shape)

        if not self.model.logits_width:
            self._process_group.send(self.residual[: shape.num_tokens])


class DriverGraphRunner(_ShardGraphRunner):
    """Sends a pass to the other stages when it is announced, and to the workers of its own when it is launched."""

    forward_command = WorkerCommand.FORWARD

    def __init__(self, process_group: ProcessGroup, *args: Any, **kwargs: Any) -> None:
        super().__init__(process_group, *args, **kwargs)
        self._own_stage_workers = range(0)
        self._other_stage_workers = range(0)
        self._other_stage_table_rows = PageTableRows(self._max_num_spans)  # Those stages are some passes ahead.
        self._announced: deque[InputBatch] = deque()
        self._unsent_moves: tuple[Tensor, Tensor] | None = None

    def start_driving(self) -> None:
        """No pass is sent until this is called, because in the self-check each rank launches the same ones."""
        tp_size = self._process_group.shard.tp_size
        self._table_rows = PageTableRows(self._max_num_spans)  # Workers must see every table that they will use.
        self._own_stage_workers = range(1, tp_size)
        self._other_stage_workers = range(tp_size, self._process_group.world_size)

    def announce(self, batch: InputBatch) -> None:
        self._announced.append(batch)
        if self._other_stage_workers:
            self._send_forward(self._other_stage_workers, self._write_inputs(batch, self._other_stage_table_rows))
            self._send_state_copies(self._other_stage_workers, batch.state_copies)

    def launch(self, batch: InputBatch) -> None:
        if min(batch.input_ids) < 0:  # Negative ids refer to the token buffer, which only the driver has filled.
            batch = replace(batch, input_ids=resolve_on_host(batch.input_ids, self.token_buffer.peek()))
        if not self._announced:
            self.announce(batch)
        self._announced.popleft()
        super().launch(batch)

    def move_kv(self, sources: Tensor, targets: Tensor) -> None:
        """The workers get the move just before their next command, when reading it no longer waits for the device."""
        super().move_kv(sources, targets)
        self._unsent_moves = sources, targets

    def copy_states(self, copies: Sequence[StateCopy]) -> None:
        self._send_state_copies(self._all_workers, copies)
        super().copy_states(copies)

    def broadcast(self, command: WorkerCommand, arguments: Iterable[int]) -> None:
        self._send(range(1, self._process_group.world_size), command, arguments)

    @property
    def _all_workers(self) -> range:
        """There are none until `start_driving`."""
        return range(1, self._other_stage_workers.stop)

    def _send(self, ranks: range, command: WorkerCommand, arguments: Iterable[int]) -> None:
        self._send_moves()
        self._process_group.send_command(ranks, torch.tensor([command, *arguments], dtype=torch.int32))

    def _send_state_copies(self, ranks: range, copies: Sequence[StateCopy]) -> None:
        if ranks and copies:
            self._send(ranks, WorkerCommand.COPY_STATES, chain.from_iterable(copies))

    def _copy_states_after_pass(self, copies: Sequence[StateCopy]) -> None:
        """The other stages were told when the pass was announced, before they could be sent a later one."""
        self._send_state_copies(self._own_stage_workers, copies)
        super().copy_states(copies)

    def _write_page_map(self, entries: MapEntries) -> None:
        if self._all_workers:
            self.broadcast(WorkerCommand.WRITE_PAGE_MAP, chain.from_iterable(entries))
        super()._write_page_map(entries)

    def _replay(self, shape: PaddedBatchShape) -> None:
        if self._own_stage_workers:
            self._send_forward(self._own_stage_workers, shape)
        self._send_moves()  # The next commit would overwrite them.
        super()._replay(shape)

    def _send_forward(self, ranks: range, shape: PaddedBatchShape) -> None:
        self._send_moves()
        inputs = self._inputs.host_words(self._num_unused_words(shape))
        header = inputs.new_tensor([self.forward_command, *shape])
        self._process_group.send_command(ranks, torch.cat([header, inputs]))

    def _send_moves(self) -> None:
        if self._unsent_moves is None:
            return
        sources, targets = self._unsent_moves
        self._unsent_moves = None

        pairs = zip(sources.tolist(), targets.tolist(), strict=True)
        moves = [(source, target) for source, target in pairs if source != target]
        if moves:
            self.broadcast(WorkerCommand.MOVE_KV, chain.from_iterable(moves))


class DriverMtpRunner(DriverGraphRunner):
    forward_command = WorkerCommand.FORWARD_MTP

    def warm(self) -> None:
        """It has no self-check, so each rank launches only the warming passes by itself."""
        super().warm()
        self.start_driving()


class DriverSwapSpace(SwapSpace):
    """Has the workers repeat each swap."""

    def __init__(self, graph_runner: DriverGraphRunner, caches: list[CacheStorage], num_bytes: int) -> None:
        super().__init__(caches, num_bytes)
        self._graph_runner = graph_runner

    def start(self, swap_out: tuple[PageCopy, ...], swap_in: tuple[PageCopy, ...]) -> None:
        if swap_out or swap_in:
            pages = chain.from_iterable(swap_out + swap_in)
            self._graph_runner.broadcast(WorkerCommand.SWAP, [len(swap_out), *pages])
        super().start(swap_out, swap_in)


class WorkerGraphRunner(_ShardGraphRunner):
    def __init__(self, process_group: ProcessGroup, *args: Any, **kwargs: Any) -> None:
        super().__init__(process_group, *args, **kwargs)
        max_moves = self.limits.max_num_logits
        self._move_slots = StagingBuffer(self.residual.device, sources=max_moves, targets=max_moves)
        self._pages_by_table_row: dict[int, list[int]] = {}
        self.mtp_runner: WorkerGraphRunner | None = None

    def warm(self) -> None:
        super().warm()
        self._run_moves([0, 0])

    def run_commands(self, swap: SwapSpace) -> NoReturn:
        while True:
            words = self._process_group.receive_command()
            arguments = words[1:]
            match int(words[0]):
                case WorkerCommand.FORWARD:
                    self._run_forward(arguments, swap)
                case WorkerCommand.FORWARD_MTP:
                    assert self.mtp_runner is not None
                    self.mtp_runner._run_forward(arguments, swap)
                case WorkerCommand.MOVE_KV:
                    self._run_moves(arguments.tolist())
                case WorkerCommand.SWAP:
                    num_swapped_out, *pages = arguments.tolist()
                    copies = tuple(map(PageCopy, pages[::2], pages[1::2]))
                    swap.start(copies[:num_swapped_out], copies[num_swapped_out:])
                case WorkerCommand.WRITE_PAGE_MAP:
                    self._write_page_map(arguments.view(-1, 2).tolist())
                case WorkerCommand.COPY_STATES:
                    swap.wait(arguments.tolist())
                    self.copy_states(list(map(StateCopy._make, arguments.view(-1, 2).tolist())))

    def _run_forward(self, words: Tensor, swap: SwapSpace) -> None:
        header_len = len(PaddedBatchShape._fields)
        shape = PaddedBatchShape._make(words[:header_len].tolist())
        shape = shape._replace(is_flat=bool(shape.is_flat))
        self._inputs.host_words(self._num_unused_words(shape)).copy_(words[header_len:])
        self._send_inputs(shape)

        host = self._inputs.host
        new_rows = host["new_table_rows"][: shape.num_new_tables].tolist()
        new_tables = host["new_tables"][: shape.num_new_tables * shape.page_table_len].reshape(-1, shape.page_table_len)
        self._pages_by_table_row.update(zip(new_rows, new_tables.tolist(), strict=True))
        span_rows = host["span_table_rows"][: shape.num_spans].tolist()
        token_pages = (page for row in span_rows for page in self._pages_by_table_row.get(row, ()))
        swap.wait(self.with_attached_pages(token_pages))
        self._replay(shape)

    def _run_moves(self, slot_pairs: list[int]) -> None:
        num_moves = len(slot_pairs) // 2
        self._move_slots.host["sources"][:num_moves] = slot_pairs[::2]
        self._move_slots.host["targets"][:num_moves] = slot_pairs[1::2]
        self._move_slots.send()

        on_device = self._move_slots.device
        self.move_kv(on_device["sources"][:num_moves], on_device["targets"][:num_moves])
