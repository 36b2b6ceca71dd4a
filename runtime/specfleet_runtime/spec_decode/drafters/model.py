"""Drafts with a smaller model that has the target's vocabulary."""

from collections import deque
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.interface import MAX_SPAN_ROWS, PAGE_SIZE
from specfleet_runtime.kv_cache.spec import page_bytes
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.models import registry
from specfleet_runtime.models.architecture import check_model_can_draft
from specfleet_runtime.runner.cost_model import CostModel
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch, split_into_passes
from specfleet_runtime.runner.token_buffer import resolve_on_host
from specfleet_runtime.sequence import NO_SHIFT, Sequence
from specfleet_runtime.spec_decode.drafters.heads.ops import RowGatherer
from specfleet_runtime.spec_decode.drafters.interface import (
    ComputedTokens,
    DeferredProposal,
    Drafter,
    DraftRequest,
    TargetModel,
    TargetOutputs,
)
from specfleet_runtime.spec_decode.drafters.model_probe import ModelProbe
from specfleet_runtime.spec_decode.drafters.tree_drafter import TreeDrafter, frontier_shapes, requests_of
from specfleet_runtime.spec_decode.drafters.tree_group import NUM_CHILDREN, Children, TreeGroup, read_children

CATCH_UP_LAG = 32  # A lag of this many tokens is worth a forward pass of its own.
MIN_PASS_TOKENS = 4  # Fewer tokens are never worth one.
MAX_LAG_PER_OUTPUT_TOKEN = 64  # the most tokens that it will catch up on for each one that it may get to draft
TYPICAL_OUTPUT_TOKENS = 256  # assumed where a request allows more

SequencePosition = tuple[Sequence, int]


@dataclass
class _DraftModelState:
    """How far the draft model has got with one sequence."""

    num_computed: int = 0  # tokens in the draft model's KV cache
    num_target_computed: int = 0  # tokens in the target's
    has_computed_pending: bool = False  # The sequence's pending tokens are in the draft model's KV cache too.
    probes: list[ModelProbe] = field(default_factory=list)  # those that wait for more predictions

    @property
    def lag(self) -> int:
        return self.num_target_computed - self.num_computed


class ModelDrafter(TreeDrafter):
    """The draft model has its own KV cache, under the target's page ids, and fills it lazily.

    It prefills a prompt only after the target has, and only while drafting pays, so it can lag behind the target. It
    always keeps up with one *tracked* sequence, even at K = 0, so that probes can show when drafting would pay again.
    """

    @classmethod
    def load(cls, settings: DrafterSettings, target: TargetModel) -> Drafter:
        return cls(settings, target)

    def __init__(self, settings: DrafterSettings, target: TargetModel) -> None:
        super().__init__(target)
        checkpoint = Checkpoint(settings.source, settings.revision)
        if checkpoint.vocab != target.checkpoint.vocab:
            raise StartError(
                f"Drafter {settings.name!r} does not match model {target.checkpoint.name!r}: their tokenizers differ "
                f"({len(checkpoint.vocab)} and {len(target.checkpoint.vocab)} tokens)."
            )
        check_model_can_draft(checkpoint.name, registry.describe(checkpoint))
        load_config = replace(target.model.load_config.for_drafter(), max_model_len=target.model.max_model_len)
        self._model = registry.load(checkpoint, load_config)
        self.page_bytes = page_bytes(self._model.kv_cache_specs(target.kv_cache_dtype))
        self.hub_commits = checkpoint.commits

        self._max_num_tokens = target.limits.max_num_tokens
        self._states: dict[Sequence, _DraftModelState] = {}
        self._full_pages: set[int] = set()  # Any sequence that shares one of these need not compute it.
        self._tracked: Sequence | None = None
        self._probe_predictions: dict[SequencePosition, Children] = {}  # made in this step
        self._unobserved_predictions: deque[dict[SequencePosition, Children]] = deque()  # those of each launched step

    def allocate(self, num_pages: int, outputs: TargetOutputs) -> None:
        target = self._target
        vocab_size = min(self._model.vocab_size, target.model.vocab_size)
        self._graph_runner = GraphRunner(
            self._model,
            target.token_buffer,
            target.limits,
            num_pages,
            target.kv_cache_dtype,
            vocab_size,
            NUM_CHILDREN,
            memory=outputs.page_memory,
        )
        self._graph_runner.warm()
        self._gatherer = RowGatherer(target)
        self._root_tokens = torch.zeros_like(self._graph_runner.sampled_buffer)
        self._root_probs = self._root_tokens.float()

    def measure_costs(self, num_pages: int) -> None:
        self._cost_model = CostModel.measure(self._graph_runner, num_pages)

    def invalidate_pages(self, pages: tuple[int, ...]) -> None:
        self._full_pages.difference_update(pages)

    def add_sequence(self, sequence: Sequence) -> None:
        self._states[sequence] = _DraftModelState()

    def remove_sequence(self, sequence: Sequence) -> None:
        for probe in self._states.pop(sequence).probes:
            probe.is_complete = True

    def catch_up(self, is_drafting: bool, spare_seconds: float) -> None:
        candidates = [sequence for sequence in self._states if self._may_catch_up(sequence)]
        candidates.sort(key=lambda sequence: len(sequence.tokens) - self._states[sequence].num_computed)
        if self._tracked not in candidates:
            self._tracked = candidates[0] if candidates else None

        token_budget = self._cost_model.max_tokens_within(spare_seconds, 0)
        ends = []
        for sequence in candidates:
            if token_budget >= MIN_PASS_TOKENS and self._is_catch_up_due(sequence, is_drafting):
                state = self._states[sequence]
                num_tokens = min(state.lag, token_budget)
                ends.append((sequence, state.num_computed + num_tokens))
                token_budget -= num_tokens
        self._compute_up_to(ends)

        # This is the last call before the step is launched.
        self._unobserved_predictions.append(self._probe_predictions)
        self._probe_predictions = {}

    def observe(self, computed: list[ComputedTokens]) -> None:
        self._feed_probes()
        for tokens in computed:
            state = self._states[tokens.sequence]
            if tokens.start > state.num_target_computed:
                # The target skipped ahead through the prefix cache, which replaced the page that it had half filled.
                page_start = state.num_target_computed // PAGE_SIZE * PAGE_SIZE
                state.num_computed = min(state.num_computed, page_start)
            state.num_target_computed = tokens.start + len(tokens.rows)
            if state.has_computed_pending and not state.probes:  # For a probe, they are computed again with logits.
                state.num_computed = len(tokens.sequence.tokens)
            state.has_computed_pending = False

            for page_index in range(state.num_computed // PAGE_SIZE, tokens.start // PAGE_SIZE):
                if tokens.sequence.page_table[page_index] not in self._full_pages:
                    break
                state.num_computed = (page_index + 1) * PAGE_SIZE

    def can_probe(self, sequence: Sequence) -> bool:
        if sequence is self._tracked:
            return True
        if len(sequence.tokens) >= self._model.max_model_len:  # It can draft nothing here, and a probe should say so.
            return True
        state = self._states[sequence]
        return state.num_computed >= sequence.num_prompt_tokens and state.lag <= MAX_SPAN_ROWS

    def defer_probe(self, request: DraftRequest, spare_seconds: float) -> DeferredProposal:
        if self._cost_model.max_tokens_within(spare_seconds, 0) >= MIN_PASS_TOKENS:
            max_depth = min(request.max_depth, self._model.max_model_len - request.prefix_len)
        else:
            max_depth = 0  # No step has time for a forward pass, so a real draft would be empty too.
        probe = ModelProbe(self._target, self, replace(request, max_depth=max_depth))
        if not probe.is_complete:
            state = self._states[request.sequence]
            state.probes.append(probe)
            state.num_computed = min(state.num_computed, request.prefix_len - 1)  # It may have run ahead of the host.
        return probe

    def max_levels(self, request: DraftRequest) -> int:
        if self._states[request.sequence].lag > self._max_num_tokens + CATCH_UP_LAG:
            return 0
        return self._model.max_model_len - request.max_prefix_len

    def is_worth_catching_up(self, sequence: Sequence) -> bool:
        seconds_per_token = self._cost_model.seconds(self._max_num_tokens, 0) / self._max_num_tokens
        # On average, a sequence has half of its allowance still to come.
        num_steps_left = min(sequence.max_length - len(sequence.tokens), TYPICAL_OUTPUT_TOKENS) / 2
        return self._states[sequence].lag * seconds_per_token < num_steps_left * self._seconds_saved_per_seq

    def level_seconds(self, groups: list[TreeGroup], depth: int) -> float:
        num_tokens = sum([group.num_frontier_rows for group in groups])
        return self._cost_model.seconds(num_tokens, sum([group.num_context_tokens for group in groups]))

    def backlog_seconds(self, requests: list[DraftRequest]) -> float:
        num_tokens = sum([max(self._num_uncomputed(request), 1) + request.shift.limit for request in requests])
        num_passes = max(num_tokens / self._max_num_tokens, 1)
        return self._cost_model.seconds(num_tokens, 0) * num_passes - self._cost_model.seconds(len(requests), 0)

    def predict_children(self, groups: list[TreeGroup], depth: int) -> list[list[Children]]:
        if depth == 0:
            tokens, probs = self._predict_first_level(requests_of(groups))
        else:
            batch = InputBatch()
            for group in groups:
                group.add_frontier_to(batch)
            tokens = self.sample(batch)
            probs = self._graph_runner.sampled_probs
        return read_children(self._target.token_buffer, tokens, probs, frontier_shapes(groups))

    def sample(self, batch: InputBatch) -> Tensor:
        """Launches a forward pass. Returns the device's buffer of sampled tokens, [logits, NUM_CHILDREN]."""
        self._graph_runner.launch(batch)
        return self._graph_runner.sampled_tokens

    def _num_uncomputed(self, request: DraftRequest) -> int:
        return request.prefix_len - self._states[request.sequence].num_computed

    def _may_catch_up(self, sequence: Sequence) -> bool:
        """Whether the target has finished its prefill, and enough output may follow to justify the draft model's."""
        state = self._states[sequence]
        length = len(sequence.tokens)
        if state.num_target_computed < length - 1:
            return False
        num_draftable = min(sequence.max_length, self._model.max_model_len) - length - 1
        return length - state.num_computed < MAX_LAG_PER_OUTPUT_TOKEN * num_draftable

    def _is_catch_up_due(self, sequence: Sequence, is_drafting: bool) -> bool:
        state = self._states[sequence]
        if sequence is self._tracked:
            # The allowed lag starts small, or a short output would end before any of its probes had a prediction.
            num_computed_outputs = state.num_computed - sequence.num_prompt_tokens
            return state.lag >= min(max(num_computed_outputs, MIN_PASS_TOKENS), CATCH_UP_LAG)
        return is_drafting and state.lag >= CATCH_UP_LAG and self.is_worth_catching_up(sequence)

    def _predict_first_level(self, requests: list[DraftRequest]) -> tuple[Tensor, Tensor]:
        """The tokens that were committed since the last proposal go in the same forward pass, if they fit.

        Returns the sampled tokens and their probabilities, with a row for each request.
        """
        max_tokens_each = self._max_first_level_rows(requests)
        far_behind = [request for request in requests if self._num_uncomputed(request) > max_tokens_each]
        self._compute_up_to([(request.sequence, request.prefix_len - 1) for request in far_behind])

        ends = [(request.sequence, request.prefix_len) for request in requests]
        batch = self._forward(ends, num_logits_each=1)
        tokens = self._graph_runner.sampled_tokens
        probs = self._graph_runner.sampled_probs
        if batch.num_logits == len(requests):
            return tokens, probs

        # The other rows are for probes.
        row_of_position = {position: row for row, position in enumerate(batch.sample_positions)}
        rows = [row_of_position[end] for end in ends]
        root_tokens = self._gatherer.gather(tokens, rows, out=self._root_tokens)
        return root_tokens, self._gatherer.gather(probs, rows, out=self._root_probs)

    def _compute_up_to(self, ends: list[SequencePosition]) -> None:
        """Fills the KV cache up to these positions, in as many forward passes as that takes."""
        uncomputed = [(sequence, self._states[sequence].num_computed, end) for sequence, end in ends]
        for token_ranges in split_into_passes(uncomputed, self._max_num_tokens):
            self._forward([(sequence, end) for sequence, _, end in token_ranges], num_logits_each=0)

    def _forward(self, ends: list[SequencePosition], num_logits_each: int) -> InputBatch:
        """One forward pass that takes each sequence up to its end.

        It predicts after each sequence's last `num_logits_each` tokens, and, as far as there is room, wherever a probe
        waits for a prediction.
        """
        batch = InputBatch()
        num_spare_logits = self._target.limits.max_num_logits - num_logits_each * len(ends)
        probed_rows: list[slice] = []
        for sequence, end in ends:
            state = self._states[sequence]
            num_known = len(sequence.tokens)
            start = min(state.num_computed, end - 1)  # The last token is computed again if only its logits are needed.
            state.num_computed = min(end, num_known)
            state.has_computed_pending |= end > num_known

            num_logits = num_logits_each
            if state.probes:
                first_awaited = min(probe.next_position for probe in state.probes)
                num_awaited = end - max(first_awaited - 1, start)
                num_probe_logits = max(min(num_awaited - num_logits_each, num_spare_logits), 0)
                num_spare_logits -= num_probe_logits
                num_logits += num_probe_logits
                probed_rows.append(slice(batch.num_logits, batch.num_logits + num_logits))

            batch.add_tokens(sequence, start, end, num_logits, sequence.pending_shift if end > num_known else NO_SHIFT)
            self._full_pages.update(sequence.page_table[start // PAGE_SIZE : end // PAGE_SIZE])

        if not batch.num_logits:
            self._graph_runner.launch(batch)
            return batch
        tokens = self.sample(batch)
        for rows in probed_rows:
            self._keep_for_probes(batch.sample_positions[rows], tokens[rows], self._graph_runner.sampled_probs[rows])
        return batch

    def _keep_for_probes(self, positions: list[SequencePosition], tokens: Tensor, probs: Tensor) -> None:
        if not positions:
            return
        [predictions] = read_children(self._target.token_buffer, tokens, probs, [(1, len(positions))])
        for (sequence, position), children in zip(positions, predictions, strict=True):
            if position <= len(sequence.tokens):
                self._probe_predictions[sequence, position] = children

    def _feed_probes(self) -> None:
        """This waits for the end of the step, since until then the predicted tokens may be placeholders."""
        buffer_entries = self._target.token_buffer.last_entries
        for (sequence, position), children in self._unobserved_predictions.popleft().items():
            state = self._states.get(sequence)
            if state is None:  # A later step may have removed the sequence since.
                continue
            resolved = Children(resolve_on_host(children.tokens, buffer_entries), children.confidences)
            for probe in state.probes:
                probe.add_prediction(position, resolved)
            state.probes = [probe for probe in state.probes if not probe.is_complete]
