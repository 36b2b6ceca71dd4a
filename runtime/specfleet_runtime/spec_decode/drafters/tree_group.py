"""Draft trees as they grow, in groups that have one shape.

On a GPU the host does not see a drafter's tokens or confidences (see `runner/token_buffer.py`). A tree's shape then
follows from the calibration alone, and is the same for all requests that have the same depth and are all greedy or all
sampled. So the host grows one tree for the whole group. Where it does see the tokens, each request is a group.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.runner.input_batch import InputBatch
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer
from specfleet_runtime.spec_decode.drafters.interface import ROOT, DraftNode, DraftRequest
from specfleet_runtime.spec_decode.tree import proposals_of_one_shape

# The confidence assumed for each child of a node, where reading the network's own would mean waiting for the device.
CONFIDENCE_BY_RANK = [0.65, 0.12, 0.04]
NUM_CHILDREN = len(CONFIDENCE_BY_RANK)


class Children(NamedTuple):
    """A network's likeliest tokens after one node, the best first."""

    tokens: list[int]
    confidences: list[float]


class TreeGroup:
    """The nodes are those of the first request. In the request at index i, each placeholder is i entries further on."""

    def __init__(self, requests: list[DraftRequest]) -> None:
        self.requests = requests
        self.max_depth = requests[0].max_depth
        self.is_greedy = requests[0].sequence.sampling.is_greedy
        self.num_context_tokens = sum([request.prefix_len for request in requests])
        self.total_uncovered_prob = sum([request.uncovered_prob for request in requests])

        self.nodes: list[DraftNode] = []
        self.survival_probs = {ROOT: 1.0}
        # Only expanded nodes go through the network, so only they have a place in its KV cache, and a bit in the masks.
        self.ancestor_masks = {ROOT: 0}
        self.frontier = [ROOT]  # the nodes that the next level expands

    @property
    def num_frontier_rows(self) -> int:
        return len(self.requests) * len(self.frontier)

    def choose_frontier(self, new_nodes: range, beam_width: int, min_survival_prob: float) -> None:
        likeliest_first = sorted(new_nodes, key=self.survival_probs.__getitem__, reverse=True)
        candidates = [node for node in likeliest_first if self.survival_probs[node] > min_survival_prob]
        self.frontier = candidates[: min(beam_width, MAX_SPAN_ROWS - len(self.ancestor_masks))]
        for node in self.frontier:
            own_bit = 1 << (len(self.ancestor_masks) - 1)
            self.ancestor_masks[node] = self.ancestor_masks[self.nodes[node].parent] | own_bit

    def add_frontier_to(self, batch: InputBatch) -> None:
        first_tokens = [self.nodes[node].token for node in self.frontier]
        masks = [self.ancestor_masks[node] for node in self.frontier]
        for index, request in enumerate(self.requests):
            tokens = [token - index for token in first_tokens]
            prefix_len = request.prefix_len - batch.token_offset
            batch.add_tree_nodes(request.sequence, prefix_len, tokens, masks, request.shift)

    def proposals(self) -> Sequence[Sequence[DraftNode]]:
        """One for each request."""
        if len(self.requests) == 1:
            return [self.nodes]
        return proposals_of_one_shape(self.nodes, len(self.requests))


def group_requests(requests: list[DraftRequest], async_output: bool) -> list[TreeGroup]:
    if not async_output:
        return [TreeGroup([request]) for request in requests]
    by_shape: dict[tuple[int, bool], list[DraftRequest]] = {}
    for request in requests:
        by_shape.setdefault((request.max_depth, request.sequence.sampling.is_greedy), []).append(request)
    return [TreeGroup(alike) for alike in by_shape.values()]


def read_children(
    token_buffer: DeviceTokenBuffer, tokens: Tensor, confidences: Tensor, group_shapes: list[tuple[int, int]]
) -> list[list[Children]]:
    """Takes a network's samples, each [rows, NUM_CHILDREN]. Returns those of each group's first request, by row.

    `group_shapes` has each group's number of requests, and the number of rows of each. Where waiting for the device is
    slow, the tokens stay in the token buffer and placeholders stand for them.
    """
    children_by_group = []
    first_row = 0
    if not token_buffer.async_output:
        confidences.nan_to_num_(0.0)  # A network that overflows must cost only its drafts.
        children = list(map(Children, tokens.tolist(), confidences.tolist()))
        for _, num_rows in group_shapes:
            children_by_group.append(children[first_row : first_row + num_rows])
            first_row += num_rows
        return children_by_group

    for num_requests, num_rows in group_shapes:
        end_row = first_row + num_requests * num_rows
        # The transpose puts the requests' tokens for the same node side by side.
        first_entry = token_buffer.append(tokens[first_row:end_row].view(num_requests, -1).T)
        placeholders = [~(first_entry + node * num_requests) for node in range(num_rows * NUM_CHILDREN)]
        starts = range(0, len(placeholders), NUM_CHILDREN)
        by_row = [Children(placeholders[start : start + NUM_CHILDREN], CONFIDENCE_BY_RANK) for start in starts]
        children_by_group.append(by_row)
        first_row = end_row
    return children_by_group
