"""The self-check's decoding steps, which verify and commit draft trees with the runner's own code.

A few sequences are first decoded plainly, across the edge of a page. They are then decoded again, with drafts that are
made from those outputs and are right to a depth of 0, 1 or 2 in turn. A wrong sibling comes before the right branch, so
accepted keys and values have to move. Each token and its logits must have the bits of the plain run.
"""

import math
import random
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from specfleet_kernels.interface import PAGE_SIZE
from specfleet_runtime.kv_cache.layout import num_token_pages_for
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.overlap import PendingTokens
from specfleet_runtime.runner.page_map import FixedPages
from specfleet_runtime.runner.pending_step import PendingStep
from specfleet_runtime.runner.scheduler_output import SchedulerOutput
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.drafters.interface import ROOT
from specfleet_runtime.spec_decode.tree import DraftTree
from specfleet_runtime.spec_decode.verify import TreeVerifier, nodes_of_path

SAMPLING = SamplingParams(temperature=0.8, top_p=0.9, seed=1)
MAX_NUM_SEQS = (
    5  # Their trees leave some padding, and pass the 16 rows at which torch's `index_select` changes kernels.
)
MAX_LENGTH = PAGE_SIZE + 12
TREE_PARENTS = [ROOT, 0, 0, 2]  # a root, a wrong child, a second child, and that one's child
CHAIN_PARENTS = [ROOT, 0, 1]  # Recurrent layers verify only chains.
TREE_DEPTH = 2
STEPS_PER_CYCLE = TREE_DEPTH + 1  # In a cycle, a sequence accepts each number of draft tokens once.
TOKENS_PER_CYCLE = sum(range(1, STEPS_PER_CYCLE + 1))
MAX_CYCLES = 4

_NOTHING_SCHEDULED = SchedulerOutput(
    released_ids=(),
    new_pages=(),
    swap_out=(),
    swap_in=(),
    new_requests=(),
    decodes=(),
    prefills=(),
    max_draft_tokens=0,
    k=TREE_DEPTH,
    min_acceptance=0.0,
    max_step_seconds=math.inf,
)


class _Output(NamedTuple):
    token: int
    logits_checksum: int


class _ScriptedStep(NamedTuple):
    step: PendingStep
    checksums_entry: int  # the first of one entry for each row of logits
    expected: list[list[_Output]]  # by sequence


class DecodingChecker:
    """Creating one runs the plain steps. The model must not be sharded, since only a driver commits drafts."""

    def __init__(self, graph_runner: GraphRunner, num_pages: int, max_length: int) -> None:
        self._graph_runner = graph_runner
        self._token_buffer = graph_runner.token_buffer
        self._verifier = TreeVerifier(graph_runner)

        length = min(MAX_LENGTH, max_length)
        num_cycles = min(MAX_CYCLES, max(length - TREE_DEPTH - 1, 0) // TOKENS_PER_CYCLE)
        num_outputs = num_cycles * TOKENS_PER_CYCLE
        self._num_steps = num_cycles * STEPS_PER_CYCLE
        self._prompt_len = length - num_outputs - TREE_DEPTH

        limits = graph_runner.limits
        pages = FixedPages(graph_runner.cache.layout, num_pages)
        table_len = num_token_pages_for(length)
        max_num_trees = limits.max_num_logits // len(TREE_PARENTS)
        num_seqs = min(MAX_NUM_SEQS, limits.max_num_seqs, max_num_trees, pages.max_num_seqs(table_len))
        self._page_tables, updates = pages.deal(num_seqs, table_len)
        graph_runner.attach_pages(updates)
        self._plain_outputs = self._decode_plainly(num_outputs)

    def first_wrong_step(self, overlap: bool) -> int | None:
        """Decodes with drafts. Steps are counted from 1."""
        sequences = self._prefill()
        next_step = None
        for index in range(self._num_steps):
            scripted = next_step or self._launch_drafts(sequences, index)
            next_step = None
            if overlap and index + 1 < self._num_steps:
                self._token_buffer.start_async_read()
                PendingTokens(scripted.step, self._graph_runner, self._verifier)  # The sequences get placeholders.
                next_step = self._launch_drafts(sequences, index + 1)

            if self._collect(scripted.step, scripted.checksums_entry) != scripted.expected:
                self._token_buffer.read()  # The next step's entries must not stay behind.
                return index + 1
        return None

    def _decode_plainly(self, num_outputs: int) -> list[list[_Output]]:
        sequences = self._prefill()
        outputs: list[list[_Output]] = [[] for _ in sequences]
        for _ in range(num_outputs):
            step, checksums_entry = self._launch(sequences, [DraftTree([each.last_token]) for each in sequences])
            for so_far, new_outputs in zip(outputs, self._collect(step, checksums_entry), strict=True):
                so_far += new_outputs
        return outputs

    def _prefill(self) -> list[Sequence]:
        """Each prompt's last token is left for the first step."""
        chunk_len = self._graph_runner.limits.max_num_tokens
        sequences = []
        for index, page_table in enumerate(self._page_tables):
            prompt = random.Random(index).choices(range(self._graph_runner.vocab_size), k=self._prompt_len)
            sequence = Sequence(prompt, replace(SAMPLING, seed=index), page_table=page_table)
            sequences.append(sequence)
            for start in range(0, len(prompt) - 1, chunk_len):
                batch = InputBatch()
                batch.add_tokens(sequence, start, min(start + chunk_len, len(prompt) - 1), num_logits=0)
                self._graph_runner.launch(batch)
        return sequences

    def _launch_drafts(self, sequences: list[Sequence], step_index: int) -> _ScriptedStep:
        trees = []
        expected = []
        for index, sequence in enumerate(sequences):
            tokens_by_step = [1 + (index + step) % STEPS_PER_CYCLE for step in range(step_index + 1)]
            outputs = self._plain_outputs[index][sum(tokens_by_step[:-1]) : sum(tokens_by_step)]
            expected.append(outputs)
            trees.append(self._tree_that_yields([output.token for output in outputs], sequence.last_token))
        step, checksums_entry = self._launch(sequences, trees)
        return _ScriptedStep(step, checksums_entry, expected)

    def _tree_that_yields(self, tokens: list[int], root: int) -> DraftTree:
        *accepted, bonus = tokens
        vocab_size = self._graph_runner.vocab_size
        wrong_child = (tokens[0] + 1) % vocab_size
        rejected = [(bonus + 1) % vocab_size] * (TREE_DEPTH - len(accepted))
        if self._graph_runner.cache.layout.num_state_pages:
            return DraftTree([root, *accepted, *rejected], CHAIN_PARENTS)
        return DraftTree([root, wrong_child, *accepted, *rejected], TREE_PARENTS)

    def _launch(self, sequences: list[Sequence], trees: list[DraftTree]) -> tuple[PendingStep, int]:
        """Also returns the token buffer's first entry for the checksums of the logits."""
        graph_runner = self._graph_runner
        step = PendingStep(_NOTHING_SCHEDULED, is_overlapped=bool(sequences[0].pending_tokens))
        for index, (sequence, tree) in enumerate(zip(sequences, trees, strict=True)):
            step.add_decode(index, sequence, tree)
        graph_runner.launch(step.batch)

        if step.batch.num_tokens > len(trees):
            step.accepted_paths_entry = self._token_buffer.append(self._verifier.commit(trees, step.batch.tree_masks))
        step.sampled_tokens_entry = self._token_buffer.append(graph_runner.sampled_tokens)
        logits = graph_runner.logits[: step.batch.num_logits, : graph_runner.vocab_size]
        return step, self._token_buffer.append(row_checksums(logits))

    def _collect(self, step: PendingStep, checksums_entry: int) -> list[list[_Output]]:
        """A faulty GPU could return any number, so paths are kept within their trees and tokens in the vocabulary."""
        entries = self._token_buffer.read()
        outputs_by_seq = []
        for index, sequence, tree, first_row in step.decodes:
            path = [0]
            if step.accepted_paths_entry is not None:
                path = nodes_of_path(entries[step.accepted_paths_entry + index])

            outputs = []
            for row in [first_row + node for node in path if node < len(tree.tokens)]:
                token = entries[step.sampled_tokens_entry + row] % self._graph_runner.vocab_size
                outputs.append(_Output(token, entries[checksums_entry + row]))
            sequence.extend([output.token for output in outputs])
            outputs_by_seq.append(outputs)
        return outputs_by_seq


def row_checksums(rows: Tensor) -> Tensor:
    """The sum of each row's 32-bit words, which wraps around. A change to any one word changes it."""
    return rows.view(torch.int32).sum(1, dtype=torch.int32)
