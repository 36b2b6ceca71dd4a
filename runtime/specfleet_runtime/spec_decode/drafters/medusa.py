"""Drafts with Medusa heads.

Every head reads the final hidden state from which the target chose its latest token. Head 0 predicts the token after
that one, head 1 the next, and so on, so there is one head for each level of a tree. They have no KV cache.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from specfleet_api.settings import MAX_K, DrafterSettings
from specfleet_runtime.layers.linear import Linear
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import pad, padded_width
from specfleet_runtime.loading.quantization.registry import read_rows
from specfleet_runtime.models import registry
from specfleet_runtime.models.architecture import reject_unused_tensors
from specfleet_runtime.runner.bucketed_graphs import BucketedGraphs
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sequence import PositionShift, Sequence
from specfleet_runtime.spec_decode.drafters.heads.checkpoint import MODEL_WEIGHT_FILES, HeadCheckpoint
from specfleet_runtime.spec_decode.drafters.heads.ops import (
    DraftVocabSampler,
    InPlaceRMSNorm,
    RowGatherer,
    warm_and_time,
)
from specfleet_runtime.spec_decode.drafters.interface import (
    ComputedTokens,
    Drafter,
    DraftRequest,
    TargetModel,
    TargetOutputs,
)
from specfleet_runtime.spec_decode.drafters.tree_drafter import TreeDrafter, requests_of
from specfleet_runtime.spec_decode.drafters.tree_group import Children, TreeGroup, read_children

WEIGHT_FILES = [["medusa_lm_head.safetensors"], ["medusa_lm_head.pt"], *MODEL_WEIGHT_FILES]
TENSOR_PREFIXES = {"medusa_head.": ""}


class _ResidualBlock(NamedTuple):
    linear: Linear
    bias: Tensor


class _MedusaHead(NamedTuple):
    blocks: list[_ResidualBlock]
    lm_head: Linear


class MedusaDrafter(TreeDrafter):
    reads_hidden_states = True

    @classmethod
    def load(cls, settings: DrafterSettings, target: TargetModel) -> Drafter:
        return cls(settings, target)

    def __init__(self, settings: DrafterSettings, target: TargetModel) -> None:
        super().__init__(target)
        checkpoint = HeadCheckpoint(settings, WEIGHT_FILES, TENSOR_PREFIXES)
        self._heads, target_ids = _load_heads(checkpoint, target)
        self.hub_commits = checkpoint.commits
        self.hidden_state_layers = (target.model.layer_indices.stop,)
        self.num_calibrated_levels = len(self._heads)

        lm_head = registry.describe(target.checkpoint).lm_head
        self._final_norm = InPlaceRMSNorm(lm_head.read_norm_weight(target.checkpoint), lm_head.rms_norm_eps, target)
        self._sampler = DraftVocabSampler(target_ids, target)
        self._gatherer = RowGatherer(target)

        self._kernels = target.model.load_config.kernels
        device = self._kernels.device
        max_rows = self._kernels.padded_size(target.limits.max_num_seqs)
        self._states = torch.zeros(max_rows, target.model.padded_hidden_size, device=device)
        self._linear_input = self._states.bfloat16()
        self._block_output = torch.zeros_like(self._states)
        self._logits = torch.zeros(max_rows, padded_width(len(target_ids)), device=device)
        self._head_graphs = [
            BucketedGraphs(self._kernels, partial(self._launch_head, head), max_rows) for head in self._heads
        ]
        self._last_computed: dict[Sequence, ComputedTokens] = {}

    def allocate(self, num_pages: int, outputs: TargetOutputs) -> None:
        self._target_hidden_states = outputs.hidden_states[self.hidden_state_layers[0]]
        self._sampler.warm()
        dummy_position = (Sequence([], SamplingParams()), 0)

        def run(head_index: int, num_rows: int) -> None:
            self._run_head(head_index, [0] * num_rows, [dummy_position] * num_rows, shifts={})

        max_rows = self._target.limits.max_num_seqs
        timings = [warm_and_time(partial(run, index), max_rows, self._target) for index in range(len(self._heads))]
        self._head_seconds = timings[0]  # Every head has the same shape.

    def save_hidden_states(self, computed: list[ComputedTokens]) -> None:
        """A decoding sequence is in every pass, so the hidden state that its next draft needs is always in the last."""
        self._last_computed = {tokens.sequence: tokens for tokens in computed}

    def max_levels(self, request: DraftRequest) -> int:
        return len(self._heads)

    def level_seconds(self, groups: list[TreeGroup], depth: int) -> float:
        return self._head_seconds(sum([len(group.requests) for group in groups]))

    def predict_children(self, groups: list[TreeGroup], depth: int) -> list[list[Children]]:
        rows = []
        positions = []
        shifts = {}
        for index, request in enumerate(requests_of(groups)):
            computed = self._last_computed[request.sequence]
            # The prefix's last token was chosen from the hidden state of the token before it.
            rows.append(computed.rows[request.max_prefix_len - 2 - computed.start])
            positions.append((request.sequence, request.prefix_len + depth))
            if request.shift.limit:
                shifts[index] = request.shift
        tokens, confidences = self._run_head(depth, rows, positions, shifts)

        # A head does not see the draft tokens before its own, so every node of a level gets the same children.
        shapes = [(len(group.requests), 1) for group in groups]
        children_by_group = read_children(self._target.token_buffer, tokens, confidences, shapes)
        return [children * len(group.frontier) for group, children in zip(groups, children_by_group, strict=True)]

    def _run_head(
        self, head_index: int, rows: list[int], positions: list[tuple[Sequence, int]], shifts: dict[int, PositionShift]
    ) -> tuple[Tensor, Tensor]:
        self._gatherer.upload(rows)
        self._head_graphs[head_index](len(rows))
        return self._sampler.sample(self._logits, positions, shifts)

    def _launch_head(self, head: _MedusaHead, num_rows: int) -> None:
        """Fills `_logits`, from the target's hidden states in the rows that were last uploaded."""
        states = self._states[:num_rows]
        block_output = self._block_output[:num_rows]
        linear_input = self._linear_input[:num_rows]

        def read_states() -> None:
            torch.index_select(self._target_hidden_states, 0, self._gatherer.indices[:num_rows], out=linear_input)
            linear_input.copy_(self._final_norm(states.copy_(linear_input)))

        def add_block_output(bias: Tensor) -> None:
            linear_input.copy_(states.add_(torch.nn.functional.silu(block_output.add_(bias), inplace=True)))

        self._kernels.run_torch_op(read_states)
        for block in head.blocks:
            block.linear(linear_input, block_output)
            self._kernels.run_torch_op(partial(add_block_output, block.bias))
        head.lm_head(linear_input, self._logits[:num_rows])


def _load_heads(checkpoint: HeadCheckpoint, target: TargetModel) -> tuple[list[_MedusaHead], Tensor]:
    """Also returns the draft vocabulary: the target's token id for each row of the heads' output matrices."""
    _check_config(checkpoint, target.checkpoint.config["vocab_size"])
    loader = WeightLoader(checkpoint, target.model.load_config.for_drafter())

    # Published configs misstate the number of heads, so the tensors are counted.
    num_heads = 1
    while num_heads < MAX_K and f"{num_heads}.0.linear.weight" in checkpoint:
        num_heads += 1
    num_blocks = 1
    while f"0.{num_blocks}.linear.weight" in checkpoint:
        num_blocks += 1

    blocks_by_head = [
        [_load_block(loader, f"{head}.{block}.linear", target) for block in range(num_blocks)]
        for head in range(num_heads)
    ]
    lm_heads = [_read_lm_head(checkpoint, f"{head}.{num_blocks}.weight", target) for head in range(num_heads)]
    reject_unused_tensors(checkpoint, [name for name in checkpoint.unused_names() if _must_be_used(name, num_heads)])

    # A token whose rows are zero in every head was left out of training. Most are, so dropping them saves much time.
    is_trained = torch.stack([lm_head.ne(0).any(dim=1) for lm_head in lm_heads]).any(dim=0)
    target_ids = is_trained.nonzero()[:, 0]
    heads = [
        _MedusaHead(blocks, Linear.from_tensor(loader, lm_head[target_ids]))
        for blocks, lm_head in zip(blocks_by_head, lm_heads, strict=True)
    ]
    return heads, target_ids


def _check_config(checkpoint: HeadCheckpoint, vocab_size: int) -> None:
    """These keys are vLLM's. The rest of a config may describe the whole model that the heads were stored with."""
    supported_values = {"logit_scale": 1, "truncated_vocab_size": vocab_size, "medusa_fc_bias": True}
    checkpoint.require_values(checkpoint.config, supported_values)


def _must_be_used(tensor_name: str, num_heads: int) -> bool:
    """A checkpoint may also hold the whole target model, or more heads than the deepest draft has levels."""
    prefix = tensor_name.partition(".")[0]
    if prefix.isdecimal():
        return int(prefix) < num_heads or num_heads < MAX_K
    return prefix not in ("model", "base_model", "lm_head")


def _load_block(loader: WeightLoader, name: str, target: TargetModel) -> _ResidualBlock:
    hidden_size = target.checkpoint.config["hidden_size"]
    linear = Linear.from_checkpoint(loader, name, hidden_size, hidden_size)
    bias = pad(loader.read_vector(f"{name}.bias", hidden_size))
    return _ResidualBlock(linear, bias.to(target.model.load_config.kernels.device))


def _read_lm_head(checkpoint: HeadCheckpoint, name: str, target: TargetModel) -> Tensor:
    """Some heads have no output matrix of their own, and use the target's."""
    vocab_size = target.checkpoint.config["vocab_size"]
    shape = (vocab_size, target.checkpoint.config["hidden_size"])
    if name in checkpoint:
        return checkpoint.read(name, shape)
    return read_rows(target.checkpoint, target.checkpoint.lm_head_name, shape, torch.arange(vocab_size))
