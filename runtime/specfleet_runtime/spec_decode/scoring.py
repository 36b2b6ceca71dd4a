"""Scores drafts against the tokens that were committed after them.

A draft token is right if it equals the token that was later committed at its position. That can be checked on the host,
so drafters learn from every draft, including those that the target never verified.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from specfleet_api.settings import MAX_K
from specfleet_api.stats import Probes
from specfleet_runtime.spec_decode.drafters.calibration import Calibration
from specfleet_runtime.spec_decode.drafters.interface import ROOT, DraftNode, DraftRequest
from specfleet_runtime.spec_decode.tree import DraftTree


@dataclass(frozen=True)
class ProbeCosts:
    """What verifying a probe's draft would have cost."""

    num_verified: int  # nodes that the planner would have kept, the root among them
    step_cost_by_k: list[float]  # in units of a step without drafts


@dataclass
class Draft:
    """Every drafter's proposal for one position of a sequence, kept until enough tokens have followed to score it."""

    request: DraftRequest
    proposals: list[tuple[Calibration, Sequence[DraftNode]]] = field(default_factory=list)
    probe_costs: ProbeCosts | None = None  # Only a probe has them.
    # The token buffer's entries from the draft's step, which resolve its placeholders. Set when that step has ended.
    buffer_entries: list[int] | None = None
    tree: DraftTree = field(init=False)  # Set by `merge`. A probe's root means nothing.

    def merge(self, chains_only: bool) -> DraftTree:
        """Call this once every proposal has been added. Only what the target can verify is kept, in a probe too."""
        tree = DraftTree.merge(self.request.sequence.last_token, [nodes for _, nodes in self.proposals])
        self.tree = tree.best_chain() if chains_only else tree
        return self.tree

    def keep_only_likeliest(self) -> None:
        """Makes scoring cheap. It then only tells whether the likeliest node is right, and calibrates no drafter."""
        self.proposals = []
        self.tree = self.tree.truncated(2)

    def end_step(self, buffer_entries: list[int]) -> None:
        """Takes the entries of the draft's own step, which also say where a draft after pending tokens began."""
        self.buffer_entries = buffer_entries
        request = self.request
        if request.shift.limit:
            prefix_len = request.prefix_len + self.resolve(request.shift.placeholder)
            self.request = DraftRequest(request.sequence, prefix_len, request.max_depth)

    def next_request(self) -> DraftRequest:
        """The request for the next drafter, which can add nothing if an earlier branch is right to the full depth."""
        max_depth = self.request.max_depth
        covered_prob = 0.0
        for _, nodes in self.proposals:
            if len(nodes) < max_depth:
                continue
            depths = {ROOT: 0}
            survival_probs = {ROOT: 1.0}
            for index, node in enumerate(nodes):
                depths[index] = depths[node.parent] + 1
                survival_probs[index] = survival_probs[node.parent] * node.acceptance_prob
                if depths[index] == max_depth:
                    covered_prob = max(covered_prob, survival_probs[index])
        if not covered_prob:
            return self.request
        return replace(self.request, uncovered_prob=1 - covered_prob)

    def is_decided(self) -> bool:
        """Whether the sequence has left the tree, so that later tokens cannot change the score."""
        if self.buffer_entries is None:
            return False
        num_following = len(self.request.sequence.tokens) - self.request.prefix_len
        if not self.proposals:  # Only the first token is scored.
            return num_following > 0
        _, depth = self._deepest_match(len(self.tree.tokens))
        return depth < num_following

    def score(self, probes: Probes) -> bool:
        """Updates the drafters' calibrations, and `probes` for a probe. Returns whether the likeliest node is right."""
        for calibration, nodes in self.proposals:
            self._calibrate(calibration, nodes)

        prefix_len = self.request.prefix_len
        next_token = self.request.sequence.tokens[prefix_len : prefix_len + 1]
        is_first_right = len(self.tree.tokens) > 1 and [self.resolve(self.tree.tokens[1])] == next_token
        if self.probe_costs:
            probes.count += 1
            if is_first_right:
                probes.matched += 1
            self._add_step_costs(probes, self.probe_costs)
        return is_first_right

    def resolve(self, token: int) -> int:
        """The token that a placeholder stands for. Any other token is returned as it is."""
        if token < 0 and self.buffer_entries:
            return self.buffer_entries[~token]
        return token

    def _calibrate(self, calibration: Calibration, nodes: Sequence[DraftNode]) -> None:
        """Only nodes whose parent was right count, since an acceptance probability is conditional on that."""
        tokens = self.request.sequence.tokens
        position_after = {ROOT: self.request.prefix_len}  # for each node that was right
        for index, node in enumerate(nodes):
            position = position_after.get(node.parent)
            if position is None or position >= len(tokens):
                continue
            is_right = self.resolve(node.token) == tokens[position]
            calibration.record(node.calibration_key, is_right)
            if is_right:
                position_after[index] = position + 1

    def _deepest_match(self, num_nodes: int) -> tuple[int, int]:
        """Among the tree's first `num_nodes`, the deepest node whose path was committed, and its depth."""
        tokens = self.request.sequence.tokens
        tree = self.tree
        depths = {0: 0}
        for node in range(1, min(num_nodes, len(tree.tokens))):
            parent_depth = depths.get(tree.parents[node])
            if parent_depth is None:
                continue
            position = self.request.prefix_len + parent_depth
            if position < len(tokens) and self.resolve(tree.tokens[node]) == tokens[position]:
                depths[node] = parent_depth + 1
        deepest = max(depths, key=depths.__getitem__)
        return deepest, depths[deepest]

    def _add_step_costs(self, probes: Probes, costs: ProbeCosts) -> None:
        """For each value of K, adds the share of a step that the probed position would have been charged.

        Probes sample positions, not steps. A run of right draft tokens and the miss that ends it take one step for
        every K + 1 tokens, counted back from the miss. So a position is charged a whole step if its distance to the
        miss is a multiple of K + 1, and otherwise nothing. If the draft ran out before any miss, the step is shared
        evenly between its tokens.
        """
        last_right, run_length = self._deepest_match(costs.num_verified)
        has_next_token = self.request.prefix_len + run_length < len(self.request.sequence.tokens)
        ends_in_miss = has_next_token and last_right in self.tree.parents[: costs.num_verified]
        for k in range(MAX_K + 1):
            if not ends_in_miss:
                share = 1 / (min(run_length, k) + 1)
            elif run_length % (k + 1) == 0:
                share = 1.0
            else:
                share = 0.0
            probes.tokens[k] += 1
            probes.cost[k] += share * costs.step_cost_by_k[k]
