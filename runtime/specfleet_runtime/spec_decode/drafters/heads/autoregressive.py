"""Drafts as EAGLE does, with one decoder layer that runs once for each level. MTP layers work in the same way.

The layer's input at position t is the target's hidden states at t, paired with the token at t + 1. At deeper levels of
a tree, where the target has computed nothing, the layer's own output takes the place of the hidden states.

The last position of a page in the prefix cache was paired with the next token of whichever request filled the page.
That can cost a draft token, and never changes an output.
"""

from itertools import chain

import torch
from torch import Tensor

from specfleet_runtime.runner.bucketed_graphs import BucketedGraphs
from specfleet_runtime.runner.cost_model import CostModel
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.spec_decode.drafters.heads.backlog import BacklogDrafter
from specfleet_runtime.spec_decode.drafters.heads.ops import InPlaceRMSNorm, warm_and_time
from specfleet_runtime.spec_decode.drafters.interface import DraftRequest, TargetModel
from specfleet_runtime.spec_decode.drafters.tree_drafter import frontier_shapes, requests_of
from specfleet_runtime.spec_decode.drafters.tree_group import Children, TreeGroup, read_children


class AutoregressiveDrafter(BacklogDrafter):
    token_offset = 1
    num_calibrated_levels = 3

    _graph_runner: GraphRunner  # A subclass makes it in `allocate`.

    def __init__(
        self,
        target: TargetModel,
        hidden_state_layers: tuple[int, ...],
        input_states: Tensor,
        output_norm: InPlaceRMSNorm | None,
    ) -> None:
        """The layer reads each row's state from `input_states`. An output becomes a state through `output_norm`."""
        super().__init__(target, hidden_state_layers)
        self._input_states = input_states
        self._output_norm = output_norm
        # For each node that the last pass expanded, its row of that pass's logits in each of the group's trees.
        self._output_rows: dict[tuple[TreeGroup, int], range] = {}
        max_rows = target.limits.max_num_logits
        self._parent_rows = input_states.new_zeros(max_rows, dtype=torch.int32)
        kernels = target.model.load_config.kernels
        self._feedback_graphs = BucketedGraphs.of_torch_ops(kernels, self._copy_outputs_to_inputs, max_rows)

    def sample(self, batch: InputBatch) -> tuple[Tensor, Tensor]:
        """The best tokens after each row of the last pass's logits, and their probabilities."""
        return self._graph_runner.sampled_tokens, self._graph_runner.sampled_probs

    def run_overhead(self, num_rows: int) -> None:
        """Does the work of a level outside its forward pass, so that it can be timed."""
        self._feed_back_outputs([0] * num_rows)

    def measure_costs(self, num_pages: int) -> None:
        self._cost_model = CostModel.measure(self._graph_runner, num_pages)
        self._overhead_seconds = warm_and_time(self.run_overhead, self._target.limits.max_num_logits, self._target)

    def max_levels(self, request: DraftRequest) -> int:
        return self._target.model.max_model_len - request.max_prefix_len

    def level_seconds(self, groups: list[TreeGroup], depth: int) -> float:
        num_tokens = sum([group.num_frontier_rows for group in groups])
        num_context_tokens = sum([group.num_context_tokens for group in groups])
        return self._cost_model.seconds(num_tokens, num_context_tokens) + self._overhead_seconds(num_tokens)

    def predict_children(self, groups: list[TreeGroup], depth: int) -> list[list[Children]]:
        if depth == 0:
            # The first draft token comes from position `prefix_len - 2`, which is paired with the prefix's last token.
            batch = self._compute_prefixes(requests_of(groups), num_logits_each=1)
        else:
            batch = self._forward_deeper_level(groups)

        self._output_rows = {}
        first_row = 0
        for group in groups:
            end_row = first_row + group.num_frontier_rows
            for index, node in enumerate(group.frontier):
                self._output_rows[group, node] = range(first_row + index, end_row, len(group.frontier))
            first_row = end_row

        tokens, confidences = self.sample(batch)
        return read_children(self._target.token_buffer, tokens, confidences, frontier_shapes(groups))

    def _forward_deeper_level(self, groups: list[TreeGroup]) -> InputBatch:
        batch = InputBatch(token_offset=self.token_offset)
        parent_rows: list[int] = []
        for group in groups:
            group.add_frontier_to(batch)
            rows_by_node = [self._output_rows[group, group.nodes[node].parent] for node in group.frontier]
            parent_rows += chain.from_iterable(zip(*rows_by_node, strict=True))
        self._feed_back_outputs(parent_rows)
        self._graph_runner.launch(batch)
        return batch

    def _feed_back_outputs(self, logits_rows: list[int]) -> None:
        """Makes the last pass's outputs behind these rows of its logits the input states of the next pass."""
        self._gatherer.upload(logits_rows)
        self._feedback_graphs(len(logits_rows))

    def _copy_outputs_to_inputs(self, num_rows: int) -> None:
        logits_rows = self._gatherer.indices[:num_rows]
        rows = torch.index_select(self._graph_runner.logits_indices, 0, logits_rows, out=self._parent_rows[:num_rows])
        states = torch.index_select(self._graph_runner.residual, 0, rows, out=self._input_states[:num_rows])
        if self._output_norm:
            self._output_norm(states)
