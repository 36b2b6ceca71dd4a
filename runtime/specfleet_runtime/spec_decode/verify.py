"""Accepts draft tokens. It runs on the device, so that the host need not wait for the target model before it commits.

One rule serves every drafter and temperature: a node is accepted if its parent is, and its token is the one that the
target sampled after that parent. The token sampled after the last accepted node is output too, as the bonus token.

No rejection sampling is needed. The target samples by the Gumbel-max trick, with noise that depends only on the
request's seed, the position and the token id, and never on the draft. So the output is exactly that of plain decoding.

A path from the root is encoded as one integer, `depth << MAX_SPAN_ROWS | mask`, where the mask has a bit for each node
on it. The deeper of two paths is then the larger number.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.runner.bucketed_graphs import BucketedGraphs
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.staging_buffer import StagingBuffer
from specfleet_runtime.spec_decode.drafters.interface import ROOT
from specfleet_runtime.spec_decode.tree import DraftTree

ROOT_BIT = 1

# Each of these arrays has an entry for every node of every tree.
NODE_ARRAYS = (
    "tree_ids",  # the index of its tree in the batch
    "parent_rows",  # its parent's row, or its own if it is a root
    "node_bits",  # its own bit in its tree's masks
    "paths",  # the encoded path that ends at it
    "depth_rows",  # its root's row plus its depth. If it is accepted, its key and value move to that row's slot.
)


def find_accepted_paths(
    tokens: Tensor,
    sampled_tokens: Tensor,
    tree_ids: Tensor,
    parent_rows: Tensor,
    node_bits: Tensor,
    paths: Tensor,
    scratch: list[Tensor],
) -> Tensor:
    """Returns the longest accepted path of each tree, encoded, at the index of the tree.

    Every argument has an entry for each node. Siblings may have the same token, since a drafter may not have seen its
    own tokens, so several paths can be valid. Nothing is allocated: `scratch` is two int32 arrays and one of int64, and
    the result is the second of them.
    """
    by_node, by_tree, tree_ids_int64 = scratch

    # Gather, for each tree, the bits of the nodes that differ from what the target sampled after their parents.
    expected_tokens = torch.index_select(sampled_tokens, 0, parent_rows, out=by_node)
    mismatch_bits = expected_tokens.ne_(tokens).mul_(node_bits)
    mismatches_by_tree = by_tree.zero_().index_add_(0, tree_ids, mismatch_bits)

    # A path is valid if it has none of those nodes. The root's bit does not count, as the root is already committed.
    mismatches_on_path = torch.index_select(mismatches_by_tree, 0, tree_ids, out=by_node).bitwise_and_(paths)
    valid_paths = mismatches_on_path.le_(ROOT_BIT).mul_(paths)

    return by_tree.zero_().scatter_reduce_(0, tree_ids_int64.copy_(tree_ids), valid_paths, "amax")


def nodes_of_path(path: int) -> list[int]:
    """Decodes a path into the indices of its nodes, from the root down."""
    return [node for node in range(MAX_SPAN_ROWS) if path & (1 << node)]


class AcceptedPaths(NamedTuple):
    """The accepted paths of a batch, on the device. Each is laid out over the rows of its tree, from the root down.

    A path is seldom as long as its tree is large, and its last value fills the rest of the tree's rows.
    """

    rows: Tensor  # [nodes], the row of the accepted node at each depth
    tokens: Tensor  # [nodes], the token that the target sampled after that node
    num_accepted: Tensor  # [trees], the number of draft tokens on each path


class TreeVerifier:
    def __init__(self, graph_runner: GraphRunner) -> None:
        self._graph_runner = graph_runner
        kernels = graph_runner.model.load_config.kernels
        max_num_nodes = min(graph_runner.limits.max_num_logits, graph_runner.limits.max_num_tokens)
        self._nodes = StagingBuffer(kernels.device, **dict.fromkeys(NODE_ARRAYS, max_num_nodes))
        self._rows = torch.arange(max_num_nodes, dtype=torch.int32, device=kernels.device)
        self._scratch = torch.zeros_like(self._rows)
        self._scratch_int64 = torch.zeros_like(self._rows, dtype=torch.int64)

        self._accepted_paths = torch.zeros_like(self._rows)
        self._is_accepted = torch.zeros_like(self._rows)
        self._source_slots = torch.zeros_like(self._rows)
        self._target_slots = torch.zeros_like(self._rows)
        self._traced = AcceptedPaths(*(torch.zeros_like(self._rows) for _ in AcceptedPaths._fields))
        self._num_nodes = 0  # in the last commit
        self._num_trees = 0

        self._accept_graphs = BucketedGraphs.of_torch_ops(kernels, self._accept, max_num_nodes)
        self._trace_graphs = BucketedGraphs.of_torch_ops(kernels, self._trace, max_num_nodes)

    def warm(self) -> None:
        """Captures the graphs that commit a tree, and loads the kernels that move its keys and values."""
        self._accept_graphs.warm()
        self._trace_graphs.warm()
        self.commit([DraftTree([0])], tree_masks=[ROOT_BIT])

    def commit(self, trees: list[DraftTree], tree_masks: list[int]) -> Tensor:
        """Moves each accepted path's keys and values to the end of its sequence, and returns the encoded paths.

        The trees must be the first rows of the last forward pass, which had these `tree_masks`, and stored their nodes
        in the order of the tree. Rejected nodes need no undoing: they lie past the end of their sequence, and are
        overwritten later.
        """
        self._send_nodes(trees, tree_masks)
        self._accept_graphs(self._num_nodes)
        self._graph_runner.move_kv(self._source_slots[: self._num_nodes], self._target_slots[: self._num_nodes])
        return self._accepted_paths[: len(trees)]

    def trace_paths(self) -> AcceptedPaths:
        """Spells out the paths of the last commit, for a step that cannot wait for the host to decode them."""
        self._trace_graphs(self._num_nodes)
        rows, tokens, num_accepted = self._traced
        return AcceptedPaths(rows[: self._num_nodes], tokens[: self._num_nodes], num_accepted[: self._num_trees])

    def _accept(self, num_nodes: int) -> None:
        nodes = {name: array[:num_nodes] for name, array in self._nodes.device.items()}
        accepted_paths = find_accepted_paths(
            tokens=self._graph_runner.input_ids[:num_nodes],
            sampled_tokens=self._graph_runner.sampled_buffer[:num_nodes, 0],
            tree_ids=nodes["tree_ids"],
            parent_rows=nodes["parent_rows"],
            node_bits=nodes["node_bits"],
            paths=nodes["paths"],
            scratch=[array[:num_nodes] for array in (self._scratch, self._accepted_paths, self._scratch_int64)],
        )
        path_of_own_tree = torch.index_select(accepted_paths, 0, nodes["tree_ids"], out=self._is_accepted[:num_nodes])
        is_accepted = path_of_own_tree.bitwise_and_(nodes["node_bits"]).ne_(0)

        # The host does not know which nodes were accepted, so all are moved, and a rejected one onto itself. The slots
        # are copied, because the driver of a sharded model reads them after the next batch has been written.
        slots = self._source_slots[:num_nodes].copy_(self._graph_runner.slot_mapping[:num_nodes])
        slots_if_accepted = torch.index_select(slots, 0, nodes["depth_rows"], out=self._target_slots[:num_nodes])
        slots_if_accepted.sub_(slots).mul_(is_accepted).add_(slots)

    def _trace(self, num_nodes: int) -> None:
        rows, tokens, num_accepted = (array[:num_nodes] for array in self._traced)
        indices = self._scratch_int64[:num_nodes]
        torch.bitwise_right_shift(self._accepted_paths[:num_nodes], MAX_SPAN_ROWS, out=num_accepted)

        accepted_rows = torch.mul(self._rows[:num_nodes], self._is_accepted[:num_nodes], out=rows)
        depth_rows = indices.copy_(self._nodes.device["depth_rows"][:num_nodes])
        rows_by_depth = self._scratch[:num_nodes].zero_().scatter_reduce_(0, depth_rows, accepted_rows, "amax")

        # Rows rise along a path and from one tree to the next, so a running maximum fills the places past each path.
        torch.cummax(rows_by_depth, 0, out=(rows, indices))
        torch.index_select(self._graph_runner.sampled_buffer[:num_nodes, 0], 0, rows, out=tokens)

    def _send_nodes(self, trees: list[DraftTree], tree_masks: list[int]) -> None:
        """Fills `NODE_ARRAYS` on the device. Each row that pads the bucket is a tree of one node."""
        parents = [parent for tree in trees for parent in tree.parents]
        self._num_nodes = len(parents)
        self._num_trees = len(trees)
        num_rows = self._accept_graphs.bucket_size(self._num_nodes)
        num_padding_rows = num_rows - self._num_nodes

        parent_nodes = np.array(parents + [ROOT] * num_padding_rows)
        masks = np.array(tree_masks[: self._num_nodes] + [ROOT_BIT] * num_padding_rows)
        is_root = parent_nodes == ROOT
        tree_ids = is_root.cumsum() - 1
        root_rows = is_root.nonzero()[0][tree_ids]
        depths = np.bitwise_count(masks).astype(np.int32) - 1

        host = self._nodes.host
        host["tree_ids"][:num_rows] = tree_ids
        host["parent_rows"][:num_rows] = root_rows + np.maximum(parent_nodes, 0)
        host["node_bits"][:num_rows] = 1 << (np.arange(num_rows) - root_rows)
        host["paths"][:num_rows] = depths << MAX_SPAN_ROWS | masks
        host["depth_rows"][:num_rows] = root_rows + depths
        self._nodes.send()
