"""The forward passes of the self-check, and what each must give.

They run the graphs that will serve, over one random text. Every row repeats a token of that text at its own position,
so it must give the bits that it gave the first time, whatever its bucket and its neighbours. They write to the first
pages of the KV cache, so they must run before any request. A recurrent state cannot start in the middle of the text, so
for a model that has one, a batch is made of a few sequences that each start at its beginning.

Every rank of a sharded model runs the same passes. A rank that sees a failure goes on, since the others wait for it.
"""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import cycle

from torch import Tensor

from specfleet_kernels.compared import ComparedKernels
from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.kv_cache.layout import num_token_pages_for
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.page_map import FixedPages
from specfleet_runtime.runner.self_check.decoding import SAMPLING, DecodingChecker, row_checksums
from specfleet_runtime.sequence import Sequence

MAX_TEXT_LEN = 640  # This crosses several pages, and gives attention two KV splits.
MAX_NUM_STATES = 4
SPAN_LENS = (1, 4, MAX_SPAN_ROWS)  # as in plain decoding, in a draft tree and in a prefill
NUM_REFERENCE_TOKENS = 8  # This fills a bucket, since the results of padding are undefined.
REPLAYED_BATCHES = ((1, 1), (12, 4), (96, MAX_SPAN_ROWS))  # the number of tokens, and the length of a span


class CheckKind(IntEnum):
    """When several fail, the lowest is reported, since it says the most about the cause."""

    REFERENCE = 0
    BUCKETS = 1
    REPLAYS = 2
    FINITE = 3
    DRAFTS = 4
    OVERLAP = 5


SYMPTOMS = {
    CheckKind.REFERENCE: "results differ from FP32 torch",
    CheckKind.BUCKETS: "a row's bits depend on its batch",
    CheckKind.REPLAYS: "replays of one graph differ",
    CheckKind.FINITE: "no logits are finite",
    CheckKind.DRAFTS: "steps with drafts differ from plain steps",
    CheckKind.OVERLAP: "overlapped steps differ from steps that wait",
}


@dataclass(frozen=True, order=True)
class GraphFailure:
    kind: CheckKind
    detail: str

    def __str__(self) -> str:
        return f"{SYMPTOMS[self.kind]} ({self.detail})"


class GraphChecker:
    """One attempt at all the checks."""

    def __init__(self, graph_runner: GraphRunner, kernels: ComparedKernels, num_pages: int) -> None:
        self._graph_runner = graph_runner
        self._limits = graph_runner.limits
        self._has_lm_head = graph_runner.model.logits_width > 0  # A pipeline's earlier stages have none.
        self._kernels = kernels
        self._num_pages = num_pages
        self._is_recurrent = graph_runner.cache.layout.num_state_pages > 0
        pages = FixedPages(graph_runner.cache.layout, num_pages)
        text_len = min(MAX_TEXT_LEN, graph_runner.model.max_model_len, pages.max_num_slots - MAX_SPAN_ROWS)
        table_len = num_token_pages_for(text_len)
        num_tables = min(MAX_NUM_STATES, pages.max_num_seqs(table_len)) if self._is_recurrent else 1
        self._page_tables, self._page_updates = pages.deal(num_tables, table_len)
        self._text = random.Random(0).choices(range(graph_runner.vocab_size), k=text_len)
        self._first_checksums: dict[tuple[str, int, int], int] = {}  # by output name, position and token
        self._failures: dict[CheckKind, GraphFailure] = {}  # the first of each kind

    def run(self, num_replays: int, check_overlap: bool) -> GraphFailure | None:
        self.prefill()
        self._check_buckets()
        self._check_replays(num_replays)
        self.compare_with_reference()

        # These come last, because they overwrite the text in the KV cache.
        self._check_tree()
        shard = self._graph_runner.model.load_config.shard
        if shard.tp_size == shard.pp_size == 1:
            self._check_decoding(check_overlap)
        return min(self._failures.values(), default=None)

    def prefill(self) -> None:
        """Puts the text in the KV cache, and records the bits that later passes must repeat."""
        self._graph_runner.attach_pages(self._page_updates)
        chunk_len = min(self._limits.max_num_logits, self._limits.max_num_tokens)
        for start in range(0, len(self._text), chunk_len):
            end = min(start + chunk_len, len(self._text))
            batch = InputBatch()
            batch.add_tokens(self._text_sequence(), start, end, num_logits=end - start)
            self._launch_and_compare(batch, CheckKind.BUCKETS)
            if start == 0 and self._has_lm_head and not self._logits(batch).isfinite().any():
                self._fail(CheckKind.FINITE, f"in {end} rows")

    def compare_with_reference(self) -> dict[str, float]:
        """The graph must give the bits of the same operations run one at a time, and those must match the reference.

        Returns each operation's error, as a multiple of its tolerance.
        """
        batch = self._random_batch(NUM_REFERENCE_TOKENS, span_len=NUM_REFERENCE_TOKENS // 2)
        self._launch_and_compare(batch, CheckKind.BUCKETS)
        with self._kernels.comparing() as errors:
            self._launch_and_compare(batch, CheckKind.REPLAYS)
        for operation, error in errors.items():
            if error > 1:
                self._fail(CheckKind.REFERENCE, f"{operation} is off by {error:.3g} times its tolerance")
        return errors

    def _check_buckets(self) -> None:
        # A page table one longer than a bucket selects the graphs of the next bucket.
        min_table_lens = cycle([0, *(bucket + 1 for bucket in self._graph_runner.page_table_buckets[:-1])])
        for span_len in SPAN_LENS:
            max_tokens_per_seq = min(span_len, len(self._text))
            max_num_tokens = min(self._limits.max_num_tokens, self._limits.max_num_seqs * max_tokens_per_seq)
            for num_tokens in _batch_sizes_up_to(max_num_tokens):
                if num_tokens >= span_len:
                    batch = self._random_batch(num_tokens, span_len, next(min_table_lens))
                    self._launch_and_compare(batch, CheckKind.BUCKETS)

    def _check_replays(self, num_replays: int) -> None:
        """The batches take turns, so that no replay finds its own last results in the buffers."""
        max_num_tokens = min(self._limits.max_num_tokens, self._limits.max_num_seqs * len(self._text))
        batches = [
            self._random_batch(min(num_tokens, max_num_tokens), span_len) for num_tokens, span_len in REPLAYED_BATCHES
        ]
        for _ in range(num_replays):
            for batch in batches:
                self._launch_and_compare(batch, CheckKind.REPLAYS)

    def _check_tree(self) -> None:
        """Runs the text's last three tokens as a draft tree. The second has a wrong sibling, which must not be seen."""
        if len(self._text) < 3 or self._is_recurrent:
            return
        root, child, grandchild = self._text[-3:]
        wrong_child = (child + 1) % self._graph_runner.vocab_size
        batch = InputBatch()
        batch.add_tree_nodes(
            self._text_sequence(),
            prefix_len=len(self._text) - 3,
            tokens=[root, wrong_child, child, grandchild],
            tree_masks=[0b0001, 0b0011, 0b0101, 0b1101],
        )
        self._launch_and_compare(batch, CheckKind.BUCKETS)

    def _check_decoding(self, check_overlap: bool) -> None:
        checker = DecodingChecker(self._graph_runner, self._num_pages, max_length=len(self._text))
        wrong_step = checker.first_wrong_step(overlap=False)
        if wrong_step:
            self._fail(CheckKind.DRAFTS, f"at step {wrong_step}")
        elif check_overlap:
            wrong_step = checker.first_wrong_step(overlap=True)
            if wrong_step:
                self._fail(CheckKind.OVERLAP, f"at step {wrong_step}")

    def _text_sequence(self, min_table_len: int = 0, index: int = 0) -> Sequence:
        pages = self._page_tables[index]
        return Sequence(self._text, SAMPLING, page_table=pages + (0,) * (min_table_len - len(pages)))

    def _batch_of_prefixes(self, num_tokens: int, span_len: int, min_table_len: int) -> InputBatch:
        """It has fewer tokens if the cache has room for too few sequences, or the batch for too few spans."""
        num_seqs = len(self._page_tables)
        batch = InputBatch()
        for index in range(num_seqs):
            sequence = self._text_sequence(min_table_len, index)
            length = min((num_tokens + index) // num_seqs, len(self._text))
            for start in range(0, length, span_len):
                if len(batch.query_start_loc) == self._limits.max_num_seqs:
                    return batch
                end = min(start + span_len, length)
                batch.add_tokens(sequence, start, end, min(end - start, self._limits.max_num_logits - batch.num_logits))
        return batch

    def _random_batch(self, num_tokens: int, span_len: int, min_table_len: int = 0) -> InputBatch:
        """The first span is the end of the text, and the others lie anywhere in it. Every rank draws the same ones."""
        if self._is_recurrent:
            return self._batch_of_prefixes(num_tokens, span_len, min_table_len)
        sequence = self._text_sequence(min_table_len)
        text_len = len(self._text)
        rng = random.Random(num_tokens * MAX_SPAN_ROWS + span_len)
        batch = InputBatch()
        while batch.num_tokens < num_tokens:
            length = min(span_len, num_tokens - batch.num_tokens, text_len)
            end = rng.randint(length, text_len) if batch.num_tokens else text_len
            num_logits = min(length, self._limits.max_num_logits - batch.num_logits)
            batch.add_tokens(sequence, end - length, end, num_logits)
        return batch

    def _launch_and_compare(self, batch: InputBatch, kind: CheckKind) -> None:
        graph_runner = self._graph_runner
        graph_runner.launch(batch)
        hidden_states = graph_runner.residual[: batch.num_tokens]
        self._compare_bits(kind, "hidden state", batch, range(batch.num_tokens), hidden_states)
        if self._has_lm_head:
            self._compare_bits(kind, "logits", batch, batch.logits_indices, self._logits(batch))
            self._compare_bits(kind, "sampled token", batch, batch.logits_indices, graph_runner.sampled_tokens)

    def _compare_bits(
        self, kind: CheckKind, output_name: str, batch: InputBatch, rows: Iterable[int], values: Tensor
    ) -> None:
        """Compares each row's values with the first that were seen for the same token at the same position."""
        for row, checksum in zip(rows, row_checksums(values).tolist(), strict=True):
            position = batch.prefix_lens[row] + batch.tree_masks[row].bit_count() - 1
            first_checksum = self._first_checksums.setdefault((output_name, position, batch.input_ids[row]), checksum)
            if checksum != first_checksum:
                self._fail(kind, f"in the {output_name} of row {row + 1} of {batch.num_tokens}")

    def _logits(self, batch: InputBatch) -> Tensor:
        return self._graph_runner.logits[: batch.num_logits, : self._graph_runner.vocab_size]

    def _fail(self, kind: CheckKind, detail: str) -> None:
        self._failures.setdefault(kind, GraphFailure(kind, detail))


def _batch_sizes_up_to(max_size: int) -> Iterator[int]:
    """1, 2, 3, 6, 12 and so on: a size in each power-of-two bucket, most of which leave some padding."""
    yield from range(1, min(3, max_size))
    size = 3
    while size < max_size:
        yield size
        size *= 2
    yield max_size
