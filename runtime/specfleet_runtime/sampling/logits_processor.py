"""Applies grammars, bans, `min_tokens`, logit biases, penalties, `top_k` and `min_p`, which are together called rules.

A forward pass samples with temperature and `top_p` alone, which is all that most requests need. If any request in the
batch has rules, the logits are copied under them and sampled again. A row without rules keeps its bits, and so gets
the same token again. The original logits stay, for the log-probabilities.

Each node of a draft tree gets the rules that plain decoding would apply at its position: its penalties count the draft
tokens that lead to it, and its grammar mask comes from following them. Penalties and `min_tokens` also allow for
pending tokens, on the device. A grammar or a bad word of several tokens cannot, since its masks are made on the host.
So no step overlaps another while a request has one.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from specfleet_kernels.interface import MAX_SPAN_ROWS, LogitsRules
from specfleet_runtime.runner.graph_runner import Graph, GraphRunner
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.runner.token_buffer import resolve_on_host
from specfleet_runtime.sampling.grammar import TOKENS_PER_WORD, GrammarState
from specfleet_runtime.sampling.penalties import PenaltyState
from specfleet_runtime.sampling.token_filter import TokenFilter
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.tree import DraftTree

NO_INDEX = -1  # in `grammar_mask_index` and `penalty_index`
DEAD_END = "The completion cannot go on: 'bad_words' or 'allowed_token_ids' rules out every token that could come next."


class SampledTree(NamedTuple):
    """A tree whose nodes have consecutive rows of the logits. The last token of a prefill is a tree of one node."""

    sequence: Sequence
    tree: DraftTree
    first_row: int


class LogitsProcessor:
    def __init__(self, graph_runner: GraphRunner) -> None:
        self._graph_runner = graph_runner
        self._kernels = graph_runner.model.load_config.kernels
        device = graph_runner.logits.device
        max_num_logits, self._logits_width = graph_runner.logits.shape
        self._words_per_mask = self._logits_width // TOKENS_PER_WORD
        self._token_buffer = graph_runner.token_buffer
        self._penalty_state = PenaltyState(device, self._token_buffer, graph_runner.limits, self._logits_width)
        self._grammar_states: dict[Sequence, GrammarState] = {}
        self._host_masked: dict[Sequence, TokenFilter | None] = {}  # A grammar without bans needs no filter.

        # `LogitsRules` describes these arrays. The masks come last, so that only those in use need be sent.
        words_per_row = {
            "shifts": 1,  # These two are not rules. A row keeps its mask only if its shift is below its limit.
            "masked_shift_limits": 1,
            "grammar_mask_index": 1,
            "penalty_index": 1,
            "top_ks": 1,
            "max_logit_gaps": 1,
            "penalties": 3,
            "draft_tokens": MAX_SPAN_ROWS,
            "grammar_masks": self._words_per_mask,
        }
        self._inputs = StagingBuffer(device, **{name: max_num_logits * words for name, words in words_per_row.items()})
        self._host: dict[str, np.ndarray] = {}
        self._device: dict[str, torch.Tensor] = {}
        for name, words in words_per_row.items():
            self._host[name] = self._inputs.host[name][: max_num_logits * words].reshape(max_num_logits, words)
            self._device[name] = self._inputs.device[name][: max_num_logits * words].view(max_num_logits, words)
        self._num_masks = 0  # the rows of `grammar_masks` that this step uses
        self._stop_token_masks: dict[frozenset[int], int] = {}  # those of them that only forbid these stop tokens

        self._processed_logits = torch.zeros_like(graph_runner.logits)
        self._graph = cache(self._capture)

    @property
    def has_host_masks(self) -> bool:
        return bool(self._host_masked)

    def warm(self) -> None:
        self._clear_rules()
        self._inputs.send()
        self._penalty_state.warm()
        for num_logits in self._graph_runner.bucket_sizes(self._graph_runner.limits.max_num_logits):
            self._graph(num_logits)
        self._inputs.warm()  # This is the largest staging buffer, so its pinned blocks serve all the others.

    def add_sequence(self, sequence: Sequence, grammar_state: GrammarState | None) -> None:
        sampling = sequence.sampling
        if sampling.has_bias_or_penalty:
            self._penalty_state.add_sequence(sequence)
        if sampling.needs_host_masks:
            self._host_masked[sequence] = TokenFilter(sampling, self._logits_width) if sampling.bans_tokens else None
        if grammar_state:
            self._grammar_states[sequence] = grammar_state

    def remove_sequence(self, sequence: Sequence) -> None:
        self._penalty_state.remove_sequence(sequence)
        self._grammar_states.pop(sequence, None)
        self._host_masked.pop(sequence, None)

    def record_commit(self) -> None:
        self._penalty_state.record_commit()

    def resolve_drafts_for_masks(self, trees: list[SampledTree]) -> list[SampledTree]:
        """Replaces the trees' placeholder ids if a mask has to follow any, which costs a wait for the drafters.

        Call this before the target is launched. The wait is then short, and masks are made while the target runs.
        """
        if not self._host_masked:
            return trees
        if not any(sampled.sequence in self._host_masked and min(sampled.tree.tokens) < 0 for sampled in trees):
            return trees

        entries = self._token_buffer.peek()
        resolved = []
        for sequence, tree, first_row in trees:
            resolved_tree = replace(tree, tokens=resolve_on_host(tree.tokens, entries))
            resolved.append(SampledTree(sequence, resolved_tree, first_row))
        return resolved

    def resample(self, trees: list[SampledTree], mask_seconds: float) -> set[int]:
        """Samples the last forward pass again under its rules, spending up to `mask_seconds` on grammar masks.

        Returns the rows of logits that got no mask in that time, or in which no token is allowed. Their tokens must
        not be used.
        """
        trees = [sampled for sampled in trees if _has_rules(sampled.sequence)]
        if not trees:
            return set()

        self._clear_rules()
        self._penalty_state.count_new_tokens([sampled.sequence for sampled in trees])
        unmasked_rows: set[int] = set()
        deadline = time.thread_time() + mask_seconds
        for sampled in trees:
            self._write_truncation_and_penalties(sampled)
            if sampled.sequence in self._grammar_states:
                unmasked_rows |= self._write_grammar_masks(sampled, deadline)
            elif self._host_masked.get(sampled.sequence):
                unmasked_rows |= self._write_bad_word_masks(sampled)
            else:
                self._write_min_tokens_masks(sampled)

        num_mask_words = self._num_masks * self._words_per_mask
        self._inputs.send(num_unused_words=len(self._inputs.host["grammar_masks"]) - num_mask_words)
        num_logits = self._kernels.padded_size(len(self._graph_runner.sampled_tokens))
        if self._host["draft_tokens"][:num_logits].min() < 0:
            draft_tokens = self._inputs.device["draft_tokens"][: num_logits * MAX_SPAN_ROWS]
            self._token_buffer.resolve_on_device(draft_tokens)
        if self._host["shifts"][:num_logits].any():
            self._drop_masks_past_min_tokens(num_logits)

        process_and_sample = self._graph(num_logits)
        process_and_sample()
        return unmasked_rows

    def _clear_rules(self) -> None:
        self._num_masks = 0
        self._stop_token_masks.clear()
        self._host["shifts"][:] = 0
        self._host["masked_shift_limits"][:] = 1
        self._host["grammar_mask_index"][:] = NO_INDEX
        self._host["penalty_index"][:] = NO_INDEX
        self._host["top_ks"][:] = 0
        self._host["max_logit_gaps"].view(np.float32)[:] = math.inf
        self._host["draft_tokens"][:] = self._logits_width  # No token has this id.

    def _write_truncation_and_penalties(self, sampled: SampledTree) -> None:
        host = self._host
        sampling = sampled.sequence.sampling
        rows = slice(sampled.first_row, sampled.first_row + len(sampled.tree.tokens))

        if sampling.truncates:
            host["top_ks"][rows] = min(sampling.top_k, self._graph_runner.vocab_size)
            host["max_logit_gaps"].view(np.float32)[rows] = sampling.max_logit_gap

        if sampling.has_bias_or_penalty:
            penalties = (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty)
            host["penalties"].view(np.float32)[rows] = penalties
            host["penalty_index"][rows] = self._penalty_state.row_of(sampled.sequence)
            for draft_tokens, path in zip(host["draft_tokens"][rows], sampled.tree.paths(), strict=True):
                draft_tokens[: len(path)] = path

    def _write_min_tokens_masks(self, sampled: SampledTree) -> None:
        """Without a grammar, a node needs a mask only to forbid the stop tokens."""
        sequence = sampled.sequence
        if sequence.num_output_tokens >= sequence.sampling.min_tokens:
            return

        for row, num_missing in enumerate(_num_missing_tokens(sampled), start=sampled.first_row):
            if num_missing <= 0:
                continue
            if sequence.stop_tokens not in self._stop_token_masks:
                self._stop_token_masks[sequence.stop_tokens] = self._num_masks
                all_tokens = np.full(self._words_per_mask, -1, np.int32)
                _forbid_tokens(self._add_mask(row, all_tokens), sequence.stop_tokens)
            self._host["grammar_mask_index"][row, 0] = self._stop_token_masks[sequence.stop_tokens]

            if num_missing <= sequence.pending_shift.limit:  # The pending tokens may be enough.
                self._host["shifts"][row, 0] = sequence.pending_shift.placeholder
                self._host["masked_shift_limits"][row, 0] = num_missing

    def _drop_masks_past_min_tokens(self, num_logits: int) -> None:
        inputs = self._inputs.device
        shifts = inputs["shifts"][:num_logits]
        self._token_buffer.resolve_on_device(shifts)
        keeps_mask = shifts.lt_(inputs["masked_shift_limits"][:num_logits])
        inputs["grammar_mask_index"][:num_logits].sub_(NO_INDEX).mul_(keeps_mask).add_(NO_INDEX)

    def _write_grammar_masks(self, sampled: SampledTree, deadline: float) -> set[int]:
        """Returns the rows whose masks are not known. A node that the grammar forbids needs no mask."""
        sequence = sampled.sequence
        is_below_min_tokens = [num_missing > 0 for num_missing in _num_missing_tokens(sampled)]
        token_filter = self._host_masked[sequence]
        bad_endings = token_filter.bad_endings(sequence, sampled.tree) if token_filter else []
        unmasked_rows = set()
        for node, grammar_mask in self._grammar_states[sequence].tree_masks(sequence, sampled.tree, deadline).items():
            row = sampled.first_row + node
            if grammar_mask is None:
                unmasked_rows.add(row)
                continue

            mask = self._add_mask(row, grammar_mask.bits)
            if is_below_min_tokens[node]:
                _forbid_tokens(mask, sequence.stop_tokens)
            may_stop = grammar_mask.is_complete and not is_below_min_tokens[node]
            if may_stop or not mask.any():  # A grammar that allows nothing more ends even before `min_tokens`.
                _allow_tokens(mask, sequence.stop_tokens)
            if token_filter:
                mask &= token_filter.allowed_bits
                _forbid_tokens(mask, bad_endings[node])
                if not mask.any():
                    unmasked_rows.add(self._mark_dead_end(sampled, node))
        return unmasked_rows

    def _write_bad_word_masks(self, sampled: SampledTree) -> set[int]:
        """For a sequence without a grammar. Returns the rows in which no token is allowed."""
        sequence = sampled.sequence
        token_filter = self._host_masked[sequence]
        assert token_filter
        num_missing = _num_missing_tokens(sampled)
        dead_rows = set()
        for node, forbidden in enumerate(token_filter.bad_endings(sequence, sampled.tree)):
            if num_missing[node] > 0:
                forbidden |= sequence.stop_tokens
            if not forbidden:
                continue
            mask = self._add_mask(sampled.first_row + node, token_filter.allowed_bits)
            _forbid_tokens(mask, forbidden)
            if not mask.any():
                dead_rows.add(self._mark_dead_end(sampled, node))
        return dead_rows

    def _mark_dead_end(self, sampled: SampledTree, node: int) -> int:
        """Returns the node's row. A draft token fails its sequence only in the next step, if it is the root by then."""
        row = sampled.first_row + node
        self._host["grammar_mask_index"][row] = (
            NO_INDEX  # The sampler needs a token to choose, even one that is unused.
        )
        if node == 0:
            sampled.sequence.error = DEAD_END
        return row

    def _add_mask(self, logits_row: int, bits: np.ndarray) -> np.ndarray:
        """Gives the row a copy of these bits as its mask, and returns the copy for further changes."""
        mask: np.ndarray = self._host["grammar_masks"][self._num_masks]
        self._host["grammar_mask_index"][logits_row] = self._num_masks
        self._num_masks += 1
        mask[:] = np.resize(bits, len(mask))

        # Clear the bits past the vocabulary, so that a mask which allows no real token is all zeros.
        num_full_words, num_extra_bits = divmod(self._graph_runner.vocab_size, TOKENS_PER_WORD)
        mask[num_full_words : num_full_words + 1] &= (1 << num_extra_bits) - 1
        mask[num_full_words + 1 :] = 0
        return mask

    def _capture(self, num_logits: int) -> Graph:
        inputs = self._device
        rules = LogitsRules(
            grammar_mask_index=inputs["grammar_mask_index"][:num_logits, 0],
            grammar_masks=inputs["grammar_masks"],
            penalty_index=inputs["penalty_index"][:num_logits, 0],
            logit_biases=self._penalty_state.logit_biases,
            token_counts=self._penalty_state.token_counts,
            draft_tokens=inputs["draft_tokens"][:num_logits],
            penalties=inputs["penalties"][:num_logits].view(torch.float32),
            top_ks=inputs["top_ks"][:num_logits, 0],
            max_logit_gaps=inputs["max_logit_gaps"][:num_logits, 0].view(torch.float32),
        )
        vocab_size = self._graph_runner.vocab_size
        logits = self._graph_runner.logits[:num_logits]
        processed_logits = self._processed_logits[:num_logits]

        def process_and_sample() -> None:
            self._kernels.process_logits(logits, vocab_size, rules, processed_logits)
            self._graph_runner.sample(processed_logits, vocab_size)

        return self._kernels.capture(process_and_sample)


def _has_rules(sequence: Sequence) -> bool:
    sampling = sequence.sampling
    if sampling.min_tokens and sequence.num_output_tokens < sampling.min_tokens:
        return True
    return bool(sampling.grammar or sampling.top_k or sampling.min_p or sampling.has_bias_or_penalty)


def _num_missing_tokens(sampled: SampledTree) -> list[int]:
    """For each node, how far the output that ends with it is short of `min_tokens`, before any shift."""
    sequence = sampled.sequence
    num_missing_at_root = sequence.num_prompt_tokens + sequence.sampling.min_tokens - sequence.min_length
    return [num_missing_at_root - depth for depth in sampled.tree.depths()]


def _allow_tokens(mask: np.ndarray, tokens: frozenset[int]) -> None:
    words = mask.view(np.uint32)
    for token in tokens:
        word, bit = divmod(token, TOKENS_PER_WORD)
        words[word] |= np.uint32(1 << bit)


def _forbid_tokens(mask: np.ndarray, tokens: Iterable[int]) -> None:
    words = mask.view(np.uint32)
    for token in tokens:
        word, bit = divmod(token, TOKENS_PER_WORD)
        words[word] &= ~np.uint32(1 << bit)
