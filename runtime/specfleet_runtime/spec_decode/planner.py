"""Chooses which draft tokens a step verifies, across the whole batch."""

import bisect
import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate, repeat
from operator import itemgetter

from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.runner.cost_model import CostModel
from specfleet_runtime.spec_decode.drafters.interface import DraftBudget
from specfleet_runtime.spec_decode.tree import DraftTree

TYPICAL_NODES_PER_SEQ = 3  # The cost of one more node is averaged over a tree of this size.
THROUGHPUT_DECAY = 0.95  # About the last 20 steps count.


@dataclass(frozen=True)
class StepLoad:
    """The work of a step, before any draft tokens are added."""

    num_decode_seqs: int
    num_tokens: int  # one for each decoding sequence, plus the prefill tokens
    num_context_tokens: int  # summed over the decoding sequences

    @property
    def decode_only(self) -> "StepLoad":
        return replace(self, num_tokens=self.num_decode_seqs)


class Planner:
    """Verifies a draft token only if it is expected to yield more tokens than the same time would yield otherwise.

    A node's expected yield is its survival probability. Its time comes from the cost model, and is converted to tokens
    at the recent throughput.
    """

    def __init__(self, cost_model: CostModel, chains_only: bool = False) -> None:
        self.cost_model = cost_model
        self.chains_only = chains_only  # A target with recurrent layers cannot verify a tree that branches.
        # Two decaying sums over recent steps. Their ratio is the speed-up that speculation has been giving.
        self._recent_tokens_per_seq = 1.0
        self._recent_plain_steps = 1.0  # time, in units of a step without drafts

    def step_seconds(self, load: StepLoad, num_nodes: int = 0) -> float:
        """The time of the target's forward pass with `num_nodes` draft tokens added to it."""
        nodes_per_seq = num_nodes / load.num_decode_seqs
        return self.cost_model.seconds(load.num_tokens + num_nodes, load.num_context_tokens, nodes_per_seq)

    def budget(self, load: StepLoad) -> DraftBudget:
        """Prefill tokens count as output tokens do, so drafts take only the time that prefill cannot use."""
        speedup = max(self._recent_tokens_per_seq / self._recent_plain_steps, 1.0)
        num_prefill_tokens = load.num_tokens - load.num_decode_seqs
        plain_seconds = self.step_seconds(load)
        tokens_per_second = (speedup * load.num_decode_seqs + num_prefill_tokens) / plain_seconds

        node_seconds = min(
            (self.step_seconds(load, num_nodes) - plain_seconds) / num_nodes
            for num_nodes in self._typical_node_counts(load)
        )
        return DraftBudget(tokens_per_second, node_cost=tokens_per_second * node_seconds, chains_only=self.chains_only)

    def _typical_node_counts(self, load: StepLoad) -> list[int]:
        """Where batches are padded, these are the counts that fill a bucket, as `select` tends to.

        A bucket without a spare row for every sequence does not count. It would have a draft model work for all of
        them as if their nodes were free.
        """
        max_num_tokens = len(self.cost_model.seconds_by_num_tokens) - 1
        num_nodes = min(TYPICAL_NODES_PER_SEQ * load.num_decode_seqs, max(max_num_tokens - load.num_tokens, 1))
        largest = self.cost_model.padded_size(load.num_tokens + num_nodes)
        smallest = load.num_tokens + load.num_decode_seqs
        sizes = [size for size in self.cost_model.bucket_sizes if smallest <= size < largest]
        return [size - load.num_tokens for size in (*sizes, largest)]

    def select(
        self, trees: list[DraftTree], load: StepLoad, max_nodes: int, spare_seconds: float = math.inf
    ) -> list[DraftTree]:
        """Truncates the trees to the draft tokens that pay: at most `max_nodes`, adding at most `spare_seconds`."""
        candidates: list[tuple[float, int]] = []
        for tree_index, tree in enumerate(trees):
            candidates += zip(tree.survival_probs[1:MAX_SPAN_ROWS], repeat(tree_index))
        candidates.sort(reverse=True)

        added_seconds = self._added_seconds(load, min(len(candidates), max_nodes))
        del added_seconds[bisect.bisect(added_seconds, spare_seconds, lo=1) :]

        # A step's time rises in stairs. So the best count may lie beyond a node that does not pay by itself, and a
        # batch moves to a larger bucket only if all the nodes that it can then hold pay for that together.
        tokens_per_second = self.budget(load).tokens_per_second
        expected_tokens = accumulate(map(itemgetter(0), candidates), initial=0.0)
        profits = [
            tokens - tokens_per_second * seconds
            for tokens, seconds in zip(expected_tokens, added_seconds, strict=False)
        ]
        best_num_nodes = profits.index(max(profits))

        num_kept = Counter(map(itemgetter(1), candidates[:best_num_nodes]))
        return [tree.truncated(1 + num_kept[tree_index]) for tree_index, tree in enumerate(trees)]

    def _added_seconds(self, load: StepLoad, max_nodes: int) -> list[float]:
        """What each number of draft tokens from 0 to `max_nodes` adds to the step, as far as a batch can hold them."""
        cost_model = self.cost_model
        table = cost_model.seconds_by_num_tokens
        batch_seconds = table[min(load.num_tokens, len(table) - 1) :][: max_nodes + 1]
        attention_seconds = cost_model.seconds(0, load.num_context_tokens)
        per_node = cost_model.seconds(0, load.num_context_tokens, 1 / load.num_decode_seqs) - attention_seconds
        return [seconds - batch_seconds[0] + num_nodes * per_node for num_nodes, seconds in enumerate(batch_seconds)]

    def record_step(self, load: StepLoad, num_nodes: int, drafting_seconds: float, num_committed: int) -> None:
        tokens_per_seq = num_committed / load.num_decode_seqs
        plain_steps = (drafting_seconds + self.step_seconds(load, num_nodes)) / self.step_seconds(load)
        self._recent_tokens_per_seq = self._recent_tokens_per_seq * THROUGHPUT_DECAY + tokens_per_seq
        self._recent_plain_steps = self._recent_plain_steps * THROUGHPUT_DECAY + plain_steps


class ForcedPlanner(Planner):
    """For `--force-k`. It speculates as a server with a fixed K does: one node for each level, whatever that costs."""

    def budget(self, load: StepLoad) -> DraftBudget:
        return replace(super().budget(load), is_forced=True)

    def select(
        self, trees: list[DraftTree], load: StepLoad, max_nodes: int, spare_seconds: float = math.inf
    ) -> list[DraftTree]:
        max_nodes_per_tree = max_nodes // len(trees)
        return [tree.truncated(1 + min(max(tree.depths()), max_nodes_per_tree)) for tree in trees]
