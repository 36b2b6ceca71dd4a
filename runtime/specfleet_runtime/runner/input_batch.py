"""The inputs of one forward pass, as lists on the host."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from specfleet_kernels.interface import MAX_SPAN_ROWS, PAGE_SIZE
from specfleet_runtime.runner.scheduler_output import StateCopy
from specfleet_runtime.sequence import NO_SHIFT, PositionShift, Sequence

TokenRange = tuple[Sequence, int, int]  # a sequence, a start position and an end position


@dataclass
class InputBatch:
    """Tokens of many sequences, one to a row, in spans of up to `MAX_SPAN_ROWS` rows of one sequence.

    `AttentionMetadata` explains `prefix_lens` and `tree_masks`, which say what each row attends to.
    """

    # The row at position p holds token p + token_offset of its sequence. EAGLE needs 1, since it pairs each position's
    # hidden state with the token after it.
    token_offset: int = 0

    # One for each row.
    input_ids: list[int] = field(default_factory=list)  # Negative ids are placeholders: see `token_buffer.py`.
    prefix_lens: list[int] = field(default_factory=list)
    tree_masks: list[int] = field(default_factory=list)
    slot_mapping: list[int] = field(default_factory=list)

    # One for each span.
    query_start_loc: list[int] = field(default_factory=list)
    page_tables: list[tuple[int, ...]] = field(default_factory=list)

    # One for each row of logits.
    logits_indices: list[int] = field(default_factory=list)
    sample_positions: list[tuple[Sequence, int]] = field(default_factory=list)  # where the sampled token would go

    # What the device has yet to add to the values above: see `position_shift.py`. Most batches have none of these.
    span_shifts: dict[int, int] = field(default_factory=dict)  # by span, a placeholder to add to its positions
    logits_shifts: dict[int, int] = field(default_factory=dict)  # by row of logits, a placeholder to add to its index
    sample_shifts: dict[int, PositionShift] = field(default_factory=dict)  # by row of logits, for its sample position

    state_copies: list[StateCopy] = field(default_factory=list)  # These follow the forward pass.

    @property
    def num_tokens(self) -> int:
        return len(self.input_ids)

    @property
    def num_logits(self) -> int:
        return len(self.logits_indices)

    def add_tokens(
        self, sequence: Sequence, start: int, end: int, num_logits: int, shift: PositionShift = NO_SHIFT
    ) -> None:
        """Adds committed or pending tokens, and asks for logits after each of the last `num_logits`.

        With a `shift`, the real end lies that much further. Rows are added up to the furthest that it can be, and the
        last row of logits is taken from the real one. The rows after that are wasted, as rejected draft tokens are.
        """
        offset = self.token_offset
        end_row = len(self.input_ids) + end - start
        max_end = end + shift.limit
        self.query_start_loc += range(len(self.input_ids), end_row + shift.limit, MAX_SPAN_ROWS)
        self.page_tables += [sequence.page_table] * (len(self.query_start_loc) - len(self.page_tables))

        self.input_ids += sequence.tokens_between(start + offset, max_end + offset)
        self.prefix_lens += range(start, max_end)
        self.tree_masks += [1] * (max_end - start)
        for page_start in range(start - start % PAGE_SIZE, max_end, PAGE_SIZE):
            first_position = max(page_start, start)
            first_slot = _slot_of(sequence, first_position)
            self.slot_mapping += range(first_slot, first_slot + min(page_start + PAGE_SIZE, max_end) - first_position)

        self.logits_indices += range(end_row - num_logits, end_row)
        self.sample_positions += [(sequence, position + 1 + offset) for position in range(end - num_logits, end)]
        if shift.limit and num_logits:
            self.logits_shifts[self.num_logits - 1] = shift.placeholder
            self.sample_shifts[self.num_logits - 1] = shift

    def add_tree_nodes(
        self,
        sequence: Sequence,
        prefix_len: int,
        tokens: list[int],
        tree_masks: list[int],
        shift: PositionShift = NO_SHIFT,
    ) -> None:
        """Adds nodes of a tree that follows the first `prefix_len + shift` tokens, and asks for logits after each."""
        if shift.limit:
            self.span_shifts[len(self.query_start_loc)] = shift.placeholder
            first_logits_row = self.num_logits
            self.sample_shifts |= dict.fromkeys(range(first_logits_row, first_logits_row + len(tokens)), shift)

        first_row = len(self.input_ids)
        self.query_start_loc.append(first_row)
        self.page_tables.append(sequence.page_table)
        self.input_ids += tokens
        self.prefix_lens += [prefix_len] * len(tokens)
        self.tree_masks += tree_masks
        self.logits_indices += range(first_row, first_row + len(tokens))
        for mask in tree_masks:
            node = mask.bit_length() - 1  # The highest bit is the row's own.
            self.slot_mapping.append(_slot_of(sequence, prefix_len + node))
            # A mask has a bit for its node and one for each ancestor, so it counts the tokens after the prefix.
            self.sample_positions.append((sequence, prefix_len + mask.bit_count() + self.token_offset))


def _slot_of(sequence: Sequence, position: int) -> int:
    """The place in the KV cache of the sequence's token at this position."""
    return sequence.page_table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


def split_into_passes(ranges: Iterable[TokenRange], max_num_tokens: int) -> Iterator[list[TokenRange]]:
    """Packs the ranges, in order, into forward passes of at most `max_num_tokens`, cutting any that does not fit."""
    packed: list[TokenRange] = []
    num_free_rows = max_num_tokens
    for sequence, start, end in ranges:
        while start < end:
            num_tokens = min(end - start, num_free_rows)
            packed.append((sequence, start, start + num_tokens))
            start += num_tokens
            num_free_rows -= num_tokens
            if num_free_rows == 0:
                yield packed
                packed = []
                num_free_rows = max_num_tokens
    if packed:
        yield packed
