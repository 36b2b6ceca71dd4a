"""Drafts with a DFlash head.

The head's KV cache holds the *context*: keys and values that each of its layers projects straight from the target's
hidden states. A draft is one forward pass over a *block*, which is the last committed token and then mask tokens. Each
row of the block predicts one level of the tree, so every node of a level gets the same children.

A block's own keys and values lie past the context, and the context overwrites them later.
"""

from functools import partial

from torch import Tensor

from specfleet_api.settings import MAX_K, DrafterSettings
from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.kv_cache.spec import page_bytes
from specfleet_runtime.kv_cache.storage import CacheStorage, allocate_pages
from specfleet_runtime.models.partition import HEAD_KV_CACHE_DTYPE
from specfleet_runtime.runner.cost_model import CostModel
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.spec_decode.drafters.dflash.model import TENSOR_PREFIXES, ContextModel, DflashModel
from specfleet_runtime.spec_decode.drafters.heads.backlog import BacklogDrafter
from specfleet_runtime.spec_decode.drafters.heads.checkpoint import MODEL_WEIGHT_FILES, HeadCheckpoint
from specfleet_runtime.spec_decode.drafters.heads.ops import DraftVocabSampler
from specfleet_runtime.spec_decode.drafters.interface import (
    DraftBudget,
    Drafter,
    DraftProposal,
    DraftRequest,
    TargetModel,
    TargetOutputs,
)
from specfleet_runtime.spec_decode.drafters.tree_drafter import requests_of
from specfleet_runtime.spec_decode.drafters.tree_group import NUM_CHILDREN, Children, TreeGroup, read_children


class DflashDrafter(BacklogDrafter):
    """A block has only as many rows as the deepest draft needs, as in vLLM, and as the batch's limits allow."""

    num_calibrated_levels = MAX_K

    @classmethod
    def load(cls, settings: DrafterSettings, target: TargetModel) -> Drafter:
        return cls(settings, target)

    def __init__(self, settings: DrafterSettings, target: TargetModel) -> None:
        checkpoint = HeadCheckpoint(settings, MODEL_WEIGHT_FILES, TENSOR_PREFIXES)
        self._model = DflashModel(checkpoint, target)
        self._config = self._model.config
        super().__init__(target, self._config.hidden_state_layers)
        self.hub_commits = checkpoint.commits
        self.page_bytes = page_bytes(self._model.kv_cache_specs(HEAD_KV_CACHE_DTYPE))

        target_ids = self._model.target_ids
        self._sampler = None if target_ids is None else DraftVocabSampler(target_ids, target)
        self._first_predicting_row = 0 if self._config.samples_from_anchor else 1
        self._max_levels = 0  # in the current proposal
        self._children_by_level: dict[TreeGroup, list[Children]] = {}  # from the last block

    def allocate(self, num_pages: int, outputs: TargetOutputs) -> CacheStorage:
        self.read_from(outputs)
        target = self._target
        # The two kinds of pass have a graph runner each, and their caches lie in the same memory.
        memory = outputs.page_memory
        if memory is None:
            memory = allocate_pages(self._pass_inputs.device, num_pages, self.page_bytes)
        create_runner = partial(
            GraphRunner,
            token_buffer=target.token_buffer,
            limits=target.limits,
            num_pages=num_pages,
            kv_cache_dtype=HEAD_KV_CACHE_DTYPE,
            vocab_size=self._model.draft_vocab_size,
            num_candidates=NUM_CHILDREN,
            memory=memory,
        )
        self._block_runner = create_runner(self._model)
        self._context_runner = create_runner(ContextModel(self._model, self._pass_inputs))

        self._block_runner.warm()
        self._context_runner.warm()
        if self._sampler:
            self._sampler.warm()
        return self._block_runner.cache

    def measure_costs(self, num_pages: int) -> None:
        self._block_costs = CostModel.measure(self._block_runner, num_pages)
        self._context_costs = CostModel.measure(self._context_runner, num_pages)

    def propose(self, requests: list[DraftRequest], budget: DraftBudget) -> DraftProposal:
        rows_per_request = self._target.limits.max_num_logits // len(requests)
        max_block_size = min(self._config.block_size, MAX_SPAN_ROWS, rows_per_request)
        self._max_levels = max_block_size - self._first_predicting_row
        return super().propose(requests, budget)

    def max_levels(self, request: DraftRequest) -> int:
        return self._max_levels

    def level_seconds(self, groups: list[TreeGroup], depth: int) -> float:
        if depth > 0:
            return 0.0
        block_size = self._block_size(groups)
        num_requests = sum([len(group.requests) for group in groups])
        num_context_tokens = sum([group.num_context_tokens for group in groups])
        block_seconds = self._block_costs.seconds(num_requests * block_size, num_context_tokens, block_size - 1)
        return block_seconds + self._context_costs.seconds(num_requests, 0)

    def expected_tokens(self, groups: list[TreeGroup], depth: int, budget: DraftBudget) -> float:
        """The pass for the first level yields all the others too."""
        if depth > 0:
            return super().expected_tokens(groups, depth, budget)
        expected_tokens = 0.0
        survival_prob = 1.0
        for level in range(max(group.max_depth for group in groups)):
            survival_prob *= self._level_acceptance_prob(level)
            num_trees = sum([group.total_uncovered_prob for group in groups if level < group.max_depth])
            expected_tokens += num_trees * max(survival_prob - budget.node_cost, 0)
        return expected_tokens

    def predict_children(self, groups: list[TreeGroup], depth: int) -> list[list[Children]]:
        if depth == 0:
            self._compute_prefixes(requests_of(groups), num_logits_each=0)
            self._children_by_level = dict(zip(groups, self._forward_blocks(groups), strict=True))
        return [[self._children_by_level[group][depth]] * len(group.frontier) for group in groups]

    def launch_on_hidden_states(self, batch: InputBatch) -> None:
        self._context_runner.launch(batch)

    def _block_size(self, groups: list[TreeGroup]) -> int:
        return self._first_predicting_row + max(group.max_depth for group in groups)

    def _forward_blocks(self, groups: list[TreeGroup]) -> list[list[Children]]:
        """Returns each group's children, by level."""
        block_size = self._block_size(groups)
        mask_tokens = [self._config.mask_token_id] * (block_size - 1)
        chain_masks = [(2 << row) - 1 for row in range(block_size)]

        # A batch samples the token after each row, unless its offset moves that back to the row's own position.
        batch = InputBatch(token_offset=-self._first_predicting_row)
        for request in requests_of(groups):
            sequence = request.sequence
            anchor_position = request.prefix_len - 1
            is_pending = anchor_position == len(sequence.tokens)
            anchor = sequence.last_token if is_pending else sequence.tokens[anchor_position]
            batch.add_tree_nodes(sequence, anchor_position, [anchor, *mask_tokens], chain_masks, request.shift)
        self._model.set_block_size(block_size)
        self._block_runner.launch(batch)

        tokens, confidences = self._sample(batch)
        shapes = [(len(group.requests), block_size) for group in groups]
        children_by_row = read_children(self._target.token_buffer, tokens, confidences, shapes)
        return [children[self._first_predicting_row :] for children in children_by_row]

    def _sample(self, batch: InputBatch) -> tuple[Tensor, Tensor]:
        if self._sampler:
            return self._sampler.sample(self._block_runner.logits, batch.sample_positions, batch.sample_shifts)
        return self._block_runner.sampled_tokens, self._block_runner.sampled_probs
