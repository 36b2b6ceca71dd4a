"""A tree of draft tokens for one sequence."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from specfleet_runtime.spec_decode.drafters.interface import ROOT, DraftNode

TokenPath = tuple[int, ...]  # the draft tokens from the root down to a node
NUM_CACHED_SHAPES = 1024


@dataclass
class DraftTree:
    """Node 0, the root, is the last committed token. Every other node is a draft token that may follow its parent.

    A node's survival probability is the probability that it and all its ancestors are accepted. Nodes are sorted by it,
    highest first, so a parent comes before its children and any prefix of the nodes is a tree too.
    """

    tokens: list[int]
    parents: list[int] = field(default_factory=lambda: [ROOT])
    survival_probs: list[float] = field(default_factory=lambda: [1.0])

    @classmethod
    def merge(cls, root_token: int, proposals: Iterable[Sequence[DraftNode]]) -> Self:
        """Builds one tree from several drafters' proposals. A path that several propose becomes one node."""
        proposals = [nodes for nodes in proposals if nodes]
        if len(proposals) == 1 and isinstance(proposals[0], _ProposalOfSharedShape):
            tree = proposals[0].first_tree
            offset = proposals[0].offset
            tokens = [token - offset for token in tree.tokens]
            tokens[0] = root_token
            return cls(tokens, tree.parents, tree.survival_probs)

        survival_probs = _survival_probs(_acceptance_probs(proposals))
        paths = sorted(survival_probs, key=survival_probs.__getitem__, reverse=True)
        node_of_path = {path: node for node, path in enumerate(paths)}
        draft_paths = paths[1:]
        return cls(
            tokens=[root_token, *(path[-1] for path in draft_paths)],
            parents=[ROOT, *(node_of_path[path[:-1]] for path in draft_paths)],
            survival_probs=[survival_probs[path] for path in paths],
        )

    def truncated(self, num_nodes: int) -> "DraftTree":
        """The tree of the likeliest `num_nodes` nodes, the root among them."""
        return DraftTree(self.tokens[:num_nodes], self.parents[:num_nodes], self.survival_probs[:num_nodes])

    def best_chain(self) -> "DraftTree":
        """The one path from the root that is expected to yield the most tokens."""
        expected_tokens = [0.0]
        for parent, survival_prob in zip(self.parents[1:], self.survival_probs[1:], strict=True):
            expected_tokens.append(expected_tokens[parent] + survival_prob)
        mask = self.ancestor_masks()[expected_tokens.index(max(expected_tokens))]
        nodes = [node for node in range(len(self.tokens)) if mask >> node & 1]
        return DraftTree(
            tokens=[self.tokens[node] for node in nodes],
            parents=[ROOT, *range(len(nodes) - 1)],
            survival_probs=[self.survival_probs[node] for node in nodes],
        )

    def paths(self) -> list[list[int]]:
        """For each node, the draft tokens that lead to it, ending with its own."""
        paths: list[list[int]] = [[]]
        for token, parent in zip(self.tokens[1:], self.parents[1:], strict=True):
            paths.append([*paths[parent], token])
        return paths

    def depths(self) -> list[int]:
        return [mask.bit_count() - 1 for mask in self.ancestor_masks()]

    def ancestor_masks(self) -> list[int]:
        """For each node, a mask with its own bit and those of its ancestors set: the nodes that it attends to."""
        return list(_ancestor_masks(tuple(self.parents)))


@dataclass(slots=True)
class _ProposalOfSharedShape(Sequence[DraftNode]):
    """Its nodes are made only if somebody reads them. Most such proposals are only merged, which needs none."""

    first_nodes: list[DraftNode]
    first_tree: DraftTree  # those nodes, merged
    offset: int  # Its placeholders are this many entries further on than theirs.

    def __len__(self) -> int:
        return len(self.first_nodes)

    def __iter__(self) -> Iterator[DraftNode]:
        for token, parent, acceptance_prob, key in self.first_nodes:
            yield DraftNode(token - self.offset, parent, acceptance_prob, key)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def proposals_of_one_shape(nodes: list[DraftNode], count: int) -> Sequence[Sequence[DraftNode]]:
    """The nodes' tokens are placeholders. Proposal i has the same nodes, with placeholders i entries further on."""
    tree = DraftTree.merge(0, [nodes])
    return [_ProposalOfSharedShape(nodes, tree, offset) for offset in range(count)]


@lru_cache(NUM_CACHED_SHAPES)
def _ancestor_masks(parents: tuple[int, ...]) -> tuple[int, ...]:
    masks = [1]
    for node in range(1, len(parents)):
        masks.append(masks[parents[node]] | (1 << node))
    return tuple(masks)


def _acceptance_probs(proposals: Iterable[Sequence[DraftNode]]) -> dict[TokenPath, float]:
    """Drafters that propose the same path count as independent evidence for it. Parents come before their children."""
    probs: dict[TokenPath, float] = {}
    for nodes in proposals:
        paths: dict[int, TokenPath] = {ROOT: ()}
        for index, node in enumerate(nodes):
            path = (*paths[node.parent], node.token)
            paths[index] = path
            probs[path] = 1 - (1 - probs.get(path, 0.0)) * (1 - node.acceptance_prob)
    return probs


def _survival_probs(acceptance_probs: dict[TokenPath, float]) -> dict[TokenPath, float]:
    """At most one child of a node is accepted, so children whose probabilities sum to more than 1 are scaled down."""
    sum_of_children: dict[TokenPath, float] = {}
    for path, prob in acceptance_probs.items():
        # A negative token is a placeholder. It may turn out to equal a sibling, so it does not compete with them.
        if path[-1] >= 0:
            parent = path[:-1]
            sum_of_children[parent] = sum_of_children.get(parent, 0.0) + prob

    survival_probs: dict[TokenPath, float] = {(): 1.0}
    for path, prob in acceptance_probs.items():
        parent = path[:-1]
        scale = max(sum_of_children.get(parent, 0.0), 1.0)
        survival_probs[path] = survival_probs[parent] * (prob / scale)
    return survival_probs
