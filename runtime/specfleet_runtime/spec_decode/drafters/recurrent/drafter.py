"""Drafts with a recurrent head."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from specfleet_api.settings import MAX_K, DrafterSettings
from specfleet_runtime.runner.bucketed_graphs import BucketedGraphs
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sequence import PositionShift, Sequence
from specfleet_runtime.spec_decode.drafters.heads.checkpoint import HeadCheckpoint
from specfleet_runtime.spec_decode.drafters.heads.ops import DraftVocabSampler, RowGatherer, warm_and_time
from specfleet_runtime.spec_decode.drafters.interface import (
    ComputedTokens,
    Drafter,
    DraftRequest,
    TargetModel,
    TargetOutputs,
)
from specfleet_runtime.spec_decode.drafters.recurrent.config import RecurrentConfig
from specfleet_runtime.spec_decode.drafters.recurrent.model import RecurrentModel
from specfleet_runtime.spec_decode.drafters.tree_drafter import TreeDrafter, frontier_shapes
from specfleet_runtime.spec_decode.drafters.tree_group import Children, TreeGroup, read_children

# A level may expand this many nodes, or one for each sequence. Each takes a row as wide as the target's vocabulary.
MAX_LEVEL_ROWS = 256


def config_for(target: TargetModel, draft_vocab_size: int | None = None) -> RecurrentConfig:
    hidden_size = target.checkpoint.config["hidden_size"]
    return RecurrentConfig.for_target(target.model.vocab_size, hidden_size, draft_vocab_size)


def max_level_rows(target: TargetModel) -> int:
    return max(min(target.limits.max_num_logits, MAX_LEVEL_ROWS), target.limits.max_num_seqs)


class RecurrentDrafter(TreeDrafter):
    """It may join a running engine, and then drafts for a sequence from that sequence's next step on."""

    reads_hidden_states = True
    num_calibrated_levels = 3

    @classmethod
    def load(cls, settings: DrafterSettings, target: TargetModel) -> Drafter:
        checkpoint = HeadCheckpoint(settings, [["model.safetensors"]], {})
        config = config_for(target, draft_vocab_size=len(checkpoint.read("target_ids").flatten()))
        tensors = {name: tensor.clone() for name, tensor in checkpoint.tensors.items()}
        if fault := config.find_fault(tensors):
            raise checkpoint.load_error(fault)

        drafter = cls(config, target)
        drafter.set_weights(tensors)
        drafter.loaded_tensors = tensors
        drafter.hub_commits = checkpoint.commits
        return drafter

    def __init__(self, config: RecurrentConfig, target: TargetModel) -> None:
        """Its weights are all zero until `set_weights` is called."""
        target = replace(target, limits=replace(target.limits, max_num_logits=max_level_rows(target)))
        super().__init__(target)
        self.config = config
        self.loaded_tensors: Mapping[str, Tensor] | None = None  # of a head that came from files

        kernels = target.model.load_config.kernels
        max_rows = kernels.padded_size(target.limits.max_num_logits)
        self._model = RecurrentModel(config, target, max_rows)
        self._target_ids = torch.arange(config.draft_vocab_size)
        self._sampler = DraftVocabSampler(self._target_ids, target)
        self._rows = RowGatherer(target)
        self._tokens = RowGatherer(target)
        self._first_level = BucketedGraphs(kernels, self._launch_first_level, max_rows)
        self._deeper_level = BucketedGraphs(kernels, self._launch_deeper_level, max_rows)

        self._last_computed: dict[Sequence, ComputedTokens] = {}
        # For each node that the last level expanded, its row of that level in each of the group's trees.
        self._state_rows: dict[tuple[TreeGroup, int], range] = {}

    def set_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes tensors in which `config` finds no fault. Call it between steps."""
        self._model.set_weights(tensors)
        self._target_ids = tensors["target_ids"]
        self._sampler.set_target_ids(self._target_ids)

    def sample_for_other_head(
        self, logits: Tensor, target_ids: Tensor, positions: list[tuple[Sequence, int]]
    ) -> Tensor:
        """The first draft tokens that a head with these logits would propose. Call it between steps."""
        max_rows = self._target.limits.max_num_logits
        first_choices = []
        self._sampler.set_target_ids(target_ids)
        try:
            for start in range(0, len(positions), max_rows):
                rows = slice(start, start + max_rows)
                tokens, _ = self._sampler.sample(logits[rows].float(), positions[rows], shifts={})
                first_choices.append(tokens[:, 0].clone())
        finally:
            self._sampler.set_target_ids(self._target_ids)
        return torch.cat(first_choices)

    def allocate(self, num_pages: int, outputs: TargetOutputs) -> None:
        self._final_states = outputs.final_states
        self._sampler.warm()
        self._first_level.warm()
        dummy_position = (Sequence([], SamplingParams()), 0)

        def run(num_rows: int) -> None:
            self._run_level(self._deeper_level, [0] * num_rows, [0] * num_rows, [dummy_position] * num_rows, shifts={})

        self._level_seconds = warm_and_time(run, self._target.limits.max_num_logits, self._target)

    def save_hidden_states(self, computed: list[ComputedTokens]) -> None:
        """A decoding sequence is in every pass, so the hidden state that its next draft needs is always in the last."""
        self._last_computed = {tokens.sequence: tokens for tokens in computed}

    def can_probe(self, sequence: Sequence) -> bool:
        return sequence in self._last_computed

    def max_levels(self, request: DraftRequest) -> int:
        return MAX_K if self._hidden_state_row(request) is not None else 0

    def level_seconds(self, groups: list[TreeGroup], depth: int) -> float:
        return self._level_seconds(sum([group.num_frontier_rows for group in groups]))

    def predict_children(self, groups: list[TreeGroup], depth: int) -> list[list[Children]]:
        rows: list[int] = []
        tokens: list[int] = []
        positions: list[tuple[Sequence, int]] = []
        shifts: dict[int, PositionShift] = {}
        state_rows = {}
        for group in groups:
            end_row = len(rows) + group.num_frontier_rows
            for index, node in enumerate(group.frontier):
                state_rows[group, node] = range(len(rows) + index, end_row, len(group.frontier))

            for index, request in enumerate(group.requests):
                for node in group.frontier:
                    if request.shift.limit:
                        shifts[len(rows)] = request.shift
                    row, token = self._node_inputs(group, index, node) if depth else self._root_inputs(request)
                    rows.append(row)
                    tokens.append(token)
                    positions.append((request.sequence, request.prefix_len + depth))
        self._state_rows = state_rows

        level = self._deeper_level if depth else self._first_level
        sampled_tokens, confidences = self._run_level(level, rows, tokens, positions, shifts)
        return read_children(self._target.token_buffer, sampled_tokens, confidences, frontier_shapes(groups))

    def _hidden_state_row(self, request: DraftRequest) -> int | None:
        """The prefix's last token was chosen from the hidden state of the token before it."""
        computed = self._last_computed.get(request.sequence)
        if computed is None:
            return None
        index = request.max_prefix_len - 2 - computed.start
        return computed.rows[index] if 0 <= index < len(computed.rows) else None

    def _root_inputs(self, request: DraftRequest) -> tuple[int, int]:
        row = self._hidden_state_row(request)
        assert row is not None
        sequence = request.sequence
        is_pending = request.prefix_len > len(sequence.tokens)
        return row, sequence.last_token if is_pending else sequence.tokens[request.prefix_len - 1]

    def _node_inputs(self, group: TreeGroup, request_index: int, node: int) -> tuple[int, int]:
        draft_node = group.nodes[node]
        return self._state_rows[group, draft_node.parent][request_index], draft_node.token - request_index

    def _run_level(
        self,
        level: BucketedGraphs,
        rows: list[int],
        tokens: list[int],
        positions: list[tuple[Sequence, int]],
        shifts: dict[int, PositionShift],
    ) -> tuple[Tensor, Tensor]:
        self._rows.upload(rows)
        self._tokens.upload(tokens)
        level(len(rows))
        return self._sampler.sample(self._model.logits, positions, shifts)

    def _launch_first_level(self, num_rows: int) -> None:
        self._model.start(self._final_states, self._rows.indices[:num_rows])
        self._model.advance(self._tokens.indices[:num_rows], parent_rows=None)

    def _launch_deeper_level(self, num_rows: int) -> None:
        self._model.advance(self._tokens.indices[:num_rows], self._rows.indices[:num_rows])
