"""Drafts with an EAGLE-3 head.

The head's input at position t is the target's hidden states at t, paired with the token at t + 1. At deeper levels of
a tree, where the target has computed nothing, the head's own output takes the place of the hidden states.

The head keeps its KV under the target's page ids. The last position of a shared page was paired with the next token of
whichever request filled the page. That can cost a draft token, and never changes an output.
"""

from collections.abc import Callable
from functools import cache
from itertools import chain

import torch

from specfleet_api.settings import CacheType, DrafterSettings
from specfleet_runtime.kv_cache.spec import page_bytes
from specfleet_runtime.kv_cache.storage import CacheStorage
from specfleet_runtime.runner.cost_model import CostModel
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch, TokenRange, split_into_passes
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sequence import NO_SHIFT, Sequence
from specfleet_runtime.spec_decode.drafters.eagle3.model import TENSOR_PREFIXES, Eagle3Model
from specfleet_runtime.spec_decode.drafters.head_checkpoint import HeadCheckpoint
from specfleet_runtime.spec_decode.drafters.head_ops import DraftVocabSampler, RowGatherer, warm_and_time
from specfleet_runtime.spec_decode.drafters.interface import (
    ComputedTokens,
    Drafter,
    DraftRequest,
    TargetModel,
    TargetOutputs,
)
from specfleet_runtime.spec_decode.drafters.tree_drafter import TreeDrafter, frontier_shapes, requests_of
from specfleet_runtime.spec_decode.drafters.tree_group import NUM_CHILDREN, Children, TreeGroup, read_children

WEIGHT_FILES = [["model*.safetensors"], ["pytorch_model*.bin"]]
KV_CACHE_DTYPE: CacheType = "bf16"  # One layer's KV is too small to be worth FP8.
MAX_BACKLOG_ROWS = 32  # More hidden states than this are worth a forward pass of their own.


class Eagle3Drafter(TreeDrafter):
    """The target's next pass overwrites its hidden states, so they are copied to a backlog.

    They wait there until the next draft computes the head's KV from them, or until `catch_up` finds the backlog full.
    """

    reads_hidden_states = True
    num_calibrated_levels = 3

    @classmethod
    def load(cls, settings: DrafterSettings, target: TargetModel) -> Drafter:
        return cls(settings, target)

    def __init__(self, settings: DrafterSettings, target: TargetModel) -> None:
        super().__init__(target)
        checkpoint = HeadCheckpoint(settings, WEIGHT_FILES, TENSOR_PREFIXES)
        self._model = Eagle3Model(checkpoint, target)
        self.hub_commits = checkpoint.commits
        self.hidden_state_layers = self._model.hidden_state_layers
        self.page_bytes = page_bytes(self._model.kv_cache_specs(KV_CACHE_DTYPE))

        self._kernels = self._model.load_config.kernels
        self._sampler = DraftVocabSampler(self._model.target_ids, target)
        self._gatherer = RowGatherer(target)
        self._projection_graph = cache(self._capture_projection)

        row_shape = (len(self.hidden_state_layers), target.model.padded_hidden_size)
        backlog_capacity = MAX_BACKLOG_ROWS + target.limits.max_num_tokens
        self._backlog = torch.zeros(backlog_capacity, *row_shape, dtype=torch.bfloat16, device=self._kernels.device)
        self._projection_input = self._backlog.new_zeros(self._model.load_config.max_num_tokens, *row_shape)
        self._norm_scratch = self._projection_input.float() if self._model.input_norm else None

        self._num_backlog_rows = 0
        self._backlog_rows: dict[Sequence, dict[int, int]] = {}  # by position
        self._num_computed: dict[Sequence, int] = {}  # positions in the head's KV cache
        # For each node that the last pass expanded, its row of that pass's logits in each of the group's trees.
        self._output_rows: dict[tuple[TreeGroup, int], range] = {}
        self._parent_rows = torch.zeros(target.limits.max_num_logits, dtype=torch.int32, device=self._kernels.device)

    def allocate(self, num_pages: int, outputs: TargetOutputs) -> CacheStorage:
        target = self._target
        self._target_hidden_states = [outputs.hidden_states[layer] for layer in self.hidden_state_layers]
        draft_vocab_size = len(self._model.target_ids)
        self._graph_runner = GraphRunner(
            self._model,
            target.token_buffer,
            target.limits,
            num_pages,
            KV_CACHE_DTYPE,
            draft_vocab_size,
            NUM_CHILDREN,
            memory=outputs.page_memory,
        )
        self._graph_runner.warm()
        for num_rows in self._graph_runner.bucket_sizes(target.limits.max_num_tokens):
            self._projection_graph(num_rows)
        self._cost_model = CostModel.measure(self._graph_runner, num_pages)

        dummy_position = (Sequence([], SamplingParams()), 0)

        def run_overhead(num_rows: int) -> None:
            """The work of a level outside its forward pass."""
            self._model.start_residual(self._graph_runner.residual[:num_rows])
            self._feed_back_outputs([0] * num_rows)
            self._sampler.sample(self._graph_runner.logits, [dummy_position] * num_rows, shifts={})

        self._overhead_seconds = warm_and_time(run_overhead, target.limits.max_num_logits, target)
        return self._graph_runner.cache

    def add_sequence(self, sequence: Sequence) -> None:
        self._backlog_rows[sequence] = {}
        self._num_computed[sequence] = 0

    def remove_sequence(self, sequence: Sequence) -> None:
        del self._backlog_rows[sequence]
        del self._num_computed[sequence]

    def catch_up(self, is_drafting: bool, spare_seconds: float) -> None:
        """Empties a full backlog. Each sequence will have newer hidden states before it is next asked for a draft."""
        if self._num_backlog_rows <= MAX_BACKLOG_ROWS:
            return
        self._compute_up_to([(sequence, max(rows) + 1) for sequence, rows in self._backlog_rows.items() if rows])
        self._backlog_rows = {sequence: {} for sequence in self._backlog_rows}
        self._num_backlog_rows = 0

    def save_hidden_states(self, computed: list[ComputedTokens]) -> None:
        self._copy_to_backlog([row for tokens in computed for row in tokens.rows])
        for tokens in computed:
            sequence = tokens.sequence
            if tokens.start - 1 not in self._backlog_rows[sequence]:
                # Every earlier position is already computed, or came from the prefix cache.
                self._backlog_rows[sequence] = {}
                self._num_computed[sequence] = tokens.start
            for offset in range(len(tokens.rows)):
                self._backlog_rows[sequence][tokens.start + offset] = self._num_backlog_rows + offset
            self._num_backlog_rows += len(tokens.rows)

        # A prompt is computed at once, so that the requests that wait to share its pages can have them.
        prefills = [tokens for tokens in computed if tokens.is_prefill]
        self._compute_up_to([(tokens.sequence, tokens.start + len(tokens.rows)) for tokens in prefills])

    def observe(self, computed: list[ComputedTokens]) -> None:
        """Forgets the positions that were saved for pending tokens which then were not committed."""
        for tokens in computed:
            sequence = tokens.sequence
            end = tokens.start + len(tokens.rows)
            self._num_computed[sequence] = min(self._num_computed[sequence], end)
            backlog_rows = self._backlog_rows[sequence]
            while end in backlog_rows:
                del backlog_rows[end]
                end += 1

    def num_computed_tokens(self, sequence: Sequence) -> int:
        return self._num_computed[sequence]

    def max_levels(self, request: DraftRequest) -> int:
        return self._model.max_model_len - request.max_prefix_len

    def level_seconds(self, groups: list[TreeGroup], depth: int) -> float:
        num_tokens = sum([group.num_frontier_rows for group in groups])
        num_context_tokens = sum([group.num_context_tokens for group in groups])
        return self._cost_model.seconds(num_tokens, num_context_tokens) + self._overhead_seconds(num_tokens)

    def predict_children(self, groups: list[TreeGroup], depth: int) -> list[list[Children]]:
        batch = self._forward_deeper_level(groups) if depth else self._forward_first_level(requests_of(groups))

        self._output_rows = {}
        first_row = 0
        for group in groups:
            end_row = first_row + group.num_frontier_rows
            for index, node in enumerate(group.frontier):
                self._output_rows[group, node] = range(first_row + index, end_row, len(group.frontier))
            first_row = end_row

        logits = self._graph_runner.logits
        tokens, confidences = self._sampler.sample(logits, batch.sample_positions, batch.sample_shifts)
        return read_children(self._target.token_buffer, tokens, confidences, frontier_shapes(groups))

    def _copy_to_backlog(self, target_rows: list[int]) -> None:
        num_rows = len(target_rows)
        indices = self._gatherer.upload(target_rows)
        destination = self._backlog[self._num_backlog_rows : self._num_backlog_rows + num_rows]
        # A gather needs a contiguous output, and the projection's input is free between passes.
        scratch = self._projection_input.flatten(0, 1)[:num_rows]
        for layer_index, hidden_states in enumerate(self._target_hidden_states):
            destination[:, layer_index].copy_(torch.index_select(hidden_states, 0, indices, out=scratch))

    def _forward_first_level(self, requests: list[DraftRequest]) -> InputBatch:
        """The first draft token comes from position `prefix_len - 2`, which is paired with the prefix's last token."""
        max_tokens_each = self._max_first_level_rows(requests)
        far_behind = [
            (request.sequence, request.prefix_len - 2)
            for request in requests
            if request.prefix_len - self._num_computed[request.sequence] > max_tokens_each
        ]
        self._compute_up_to(far_behind)

        token_ranges = []
        for request in requests:
            start = min(self._num_computed[request.sequence], request.prefix_len - 2)
            token_ranges.append((request.sequence, start, request.prefix_len - 1))
        return self._forward_from_backlog(token_ranges, num_logits_each=1)

    def _forward_deeper_level(self, groups: list[TreeGroup]) -> InputBatch:
        batch = InputBatch(token_offset=1)
        parent_rows: list[int] = []
        for group in groups:
            group.add_frontier_to(batch)
            rows_by_node = [self._output_rows[group, group.nodes[node].parent] for node in group.frontier]
            parent_rows += chain.from_iterable(zip(*rows_by_node, strict=True))
        self._feed_back_outputs(parent_rows)
        self._launch(batch)
        return batch

    def _feed_back_outputs(self, logits_rows: list[int]) -> None:
        """Makes the last pass's outputs behind these rows of its logits the input states of the next pass."""
        rows = self._gatherer.gather(self._graph_runner.logits_indices, logits_rows, out=self._parent_rows)
        states = torch.index_select(self._graph_runner.residual, 0, rows, out=self._model.input_states[: len(rows)])
        if self._model.output_norm:
            self._model.output_norm(states)

    def _compute_up_to(self, ends: list[tuple[Sequence, int]]) -> None:
        """Fills the head's KV cache up to these positions, in as many forward passes as that takes."""
        uncomputed = [(sequence, self._num_computed[sequence], end) for sequence, end in ends]
        for token_ranges in split_into_passes(uncomputed, self._target.limits.max_num_tokens):
            self._forward_from_backlog(token_ranges, num_logits_each=0)

    def _forward_from_backlog(self, token_ranges: list[TokenRange], num_logits_each: int) -> InputBatch:
        batch = InputBatch(token_offset=1)
        backlog_rows = []
        for sequence, start, end in token_ranges:
            # A draft that follows pending tokens starts from the last of them that is real.
            drafts_after_pending = num_logits_each and end + batch.token_offset > len(sequence.tokens)
            shift = sequence.pending_shift if drafts_after_pending else NO_SHIFT
            batch.add_tokens(sequence, start, end, num_logits_each, shift)
            backlog_rows += [self._backlog_rows[sequence][position] for position in range(start, end + shift.limit)]
            self._num_computed[sequence] = end + shift.limit

        num_rows = len(backlog_rows)
        hidden_states = self._gatherer.gather(self._backlog, backlog_rows, out=self._projection_input)
        if self._model.input_norm and self._norm_scratch is not None:
            as_float32 = self._norm_scratch[:num_rows].copy_(hidden_states)
            hidden_states.copy_(self._model.input_norm(as_float32))
        self._projection_graph(self._kernels.padded_size(num_rows))()
        self._launch(batch)
        return batch

    def _launch(self, batch: InputBatch) -> None:
        self._model.start_residual(self._graph_runner.residual[: len(batch.input_ids)])
        self._graph_runner.launch(batch)

    def _capture_projection(self, num_rows: int) -> Callable[[], None]:
        return self._kernels.capture(lambda: self._model.project(self._projection_input[:num_rows].flatten(1)))
