"""Beam search over draft trees, for the drafters that run a network."""

import math
from abc import abstractmethod
from dataclasses import replace

from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.drafters.interface import (
    DraftBudget,
    Drafter,
    DraftNode,
    DraftProposal,
    DraftRequest,
    TargetModel,
)
from specfleet_runtime.spec_decode.drafters.tree_group import (
    CONFIDENCE_BY_RANK,
    NUM_CHILDREN,
    Children,
    TreeGroup,
    group_requests,
)

BEAM_WIDTH = 3  # the most nodes of one tree that a level expands
NUM_CONFIDENCE_BINS = 10  # Each is calibrated separately.
DEEPER_LEVELS_BONUS = 1.1  # A level is worth more than its own tokens, since it also opens the way to deeper ones.
MIN_SURVIVAL_PROB = 0.1  # A node that is less likely to survive is not expanded.
HOST_SECONDS_PER_LEVEL = 1e-5  # to put one tree's level in the drafter's batch and the target's, by `make bench-host`
MAX_DRAFTING_SHARE = 0.5  # of the step's spare time; the rest is for verifying
MAX_BACKLOG_SHARE = 0.25  # of the step's spare time


class TreeDrafter(Drafter):
    """Grows all the batch's trees together, one level for each forward pass of its network.

    A level gives each frontier node `NUM_CHILDREN` children, and the likeliest of those become the next frontier. So a
    tree branches where the network is undecided, and ends where no node is likely to survive. Drafting stops when
    another level would take more time than it is expected to save.

    A subclass runs the network in `predict_children`, and says what that costs.
    """

    runs_model = True
    follows_pending_tokens = True
    num_calibrated_levels = 1  # More, for a network that gets worse with depth. Deeper levels share the last.

    def __init__(self, target: TargetModel) -> None:
        super().__init__()
        self._target = target
        self._seconds_saved_per_seq = math.inf  # by a first level, as estimated in the latest step

    @abstractmethod
    def max_levels(self, request: DraftRequest) -> int:
        """How deep the network can draft for this request."""

    @abstractmethod
    def level_seconds(self, groups: list[TreeGroup], depth: int) -> float:
        """The time that `predict_children` takes for these trees."""

    @abstractmethod
    def predict_children(self, groups: list[TreeGroup], depth: int) -> list[list[Children]]:
        """For each group, the children of each frontier node. The frontiers are at `depth`, and a root is at 0."""

    def is_worth_catching_up(self, sequence: Sequence) -> bool:
        """Whether drafts for the rest of its output should save more time than the work deferred for it takes."""
        return True

    def backlog_seconds(self, requests: list[DraftRequest]) -> float:
        """The time that work deferred for these sequences adds to the first level."""
        return 0.0

    def propose(self, requests: list[DraftRequest], budget: DraftBudget) -> DraftProposal:
        async_output = self._target.token_buffer.async_output
        requests = [self._within_max_levels(request) for request in requests]
        groups = group_requests(requests, async_output)

        drafted = [request for request in requests if request.max_depth > 0]
        if not budget.is_probe:
            stall_seconds = max(self._host_lag_seconds(groups, 0) - budget.host_idle_seconds, 0)
            self._seconds_saved_per_seq = (self._seconds_saved(groups, 0, budget) - stall_seconds) / len(requests)
            drafted = [request for request in drafted if self.is_worth_catching_up(request.sequence)]
            drafted = self._within_backlog_limit(drafted, budget.spare_seconds * MAX_BACKLOG_SHARE)
        if len(drafted) < len(requests):
            groups = group_requests(drafted, async_output)

        seconds = self._grow(groups, budget)
        nodes_by_sequence = {
            request.sequence: nodes
            for group in groups
            for request, nodes in zip(group.requests, group.proposals(), strict=True)
        }
        return DraftProposal([nodes_by_sequence.get(request.sequence, ()) for request in requests], seconds)

    def _within_max_levels(self, request: DraftRequest) -> DraftRequest:
        max_levels = self.max_levels(request)
        return request if request.max_depth <= max_levels else replace(request, max_depth=max_levels)

    def _grow(self, groups: list[TreeGroup], budget: DraftBudget) -> float:
        """Adds levels while they pay, and returns the time that they take."""
        depth = 0
        total_seconds = 0.0
        # A probe tries one level that does not pay. Otherwise the calibration could never show that it pays again.
        may_explore = budget.is_probe
        host_idle_seconds = budget.host_idle_seconds
        while groups:
            host_lag_seconds = self._host_lag_seconds(groups, depth)
            stall_seconds = max(host_lag_seconds - host_idle_seconds, 0)
            host_idle_seconds = max(host_idle_seconds - host_lag_seconds, 0)
            if self._seconds_saved(groups, depth, budget) < stall_seconds:
                if not may_explore or depth >= self.num_calibrated_levels:
                    break
                may_explore = False

            seconds = self.level_seconds(groups, depth) + stall_seconds
            if depth == 0:
                seconds += self.backlog_seconds(requests_of(groups))
            if total_seconds + seconds > budget.spare_seconds * MAX_DRAFTING_SHARE:
                break
            total_seconds += seconds

            beam_width, min_survival_prob = self._beam(groups, budget)
            for group, children in zip(groups, self.predict_children(groups, depth), strict=True):
                new_nodes = self._add_level(group, children, depth)
                group.choose_frontier(new_nodes, beam_width, min_survival_prob)
            depth += 1
            groups = [group for group in groups if group.frontier and depth < group.max_depth]
        return total_seconds

    def _beam(self, groups: list[TreeGroup], budget: DraftBudget) -> tuple[int, float]:
        """How many nodes of a tree may be expanded, and the survival probability that they have to exceed."""
        if budget.is_forced:
            return 1, -math.inf
        num_trees = sum([len(group.requests) for group in groups])
        width = 1 if budget.chains_only else min(BEAM_WIDTH, self._target.limits.max_num_logits // num_trees)
        return width, max(budget.node_cost, MIN_SURVIVAL_PROB)

    def _host_lag_seconds(self, groups: list[TreeGroup], depth: int) -> float:
        """How much longer a level takes on the host than on a GPU, which stalls once the host has no idle time left."""
        if not self._target.token_buffer.async_output:
            return 0.0
        num_trees = sum([len(group.requests) for group in groups])
        return HOST_SECONDS_PER_LEVEL * num_trees - self.level_seconds(groups, depth)

    def _within_backlog_limit(self, requests: list[DraftRequest], max_seconds: float) -> list[DraftRequest]:
        """Leaves out a sequence with much to catch up on, so that it does not cost the others their drafts."""
        if not requests or max_seconds == math.inf or self.backlog_seconds(requests) <= max_seconds:
            return requests
        return [request for request in requests if self.backlog_seconds([request]) <= max_seconds / len(requests)]

    def _seconds_saved(self, groups: list[TreeGroup], depth: int, budget: DraftBudget) -> float:
        """The time that one more level is expected to save, less the time that it takes."""
        if budget.is_forced:
            return math.inf
        expected_tokens = self.expected_tokens(groups, depth, budget)
        return expected_tokens / budget.tokens_per_second - self.level_seconds(groups, depth)

    def expected_tokens(self, groups: list[TreeGroup], depth: int, budget: DraftBudget) -> float:
        """What one more level should yield, less the cost of verifying it."""
        tokens_per_node = DEEPER_LEVELS_BONUS * self._level_acceptance_prob(depth)
        expected_tokens = 0.0
        for group in groups:
            for node in group.frontier:
                net_tokens = max(group.survival_probs[node] * tokens_per_node - budget.node_cost, 0)
                expected_tokens += group.total_uncovered_prob * net_tokens
        return expected_tokens

    def _level_acceptance_prob(self, depth: int) -> float:
        """The probability that any child of an accepted node at this depth is accepted."""
        level_key = (self._calibrated_level(depth),)
        child_prob = self.calibration.acceptance_prob(level_key, prior=sum(CONFIDENCE_BY_RANK) / NUM_CHILDREN)
        return min(NUM_CHILDREN * child_prob, 1)

    def _add_level(self, group: TreeGroup, children: list[Children], depth: int) -> range:
        """Gives each frontier node its children. Returns the new nodes."""
        first_new_node = len(group.nodes)
        level = self._calibrated_level(depth)
        for parent, (tokens, confidences) in zip(group.frontier, children, strict=True):
            for rank, (token, confidence) in enumerate(zip(tokens, confidences, strict=True)):
                # The confidences of runners-up are small, and a square root spreads them over more bins.
                spread_confidence = confidence if rank == 0 else math.sqrt(confidence)
                key = (level, group.is_greedy, rank, int(spread_confidence * NUM_CONFIDENCE_BINS))
                acceptance_prob = self.calibration.acceptance_prob(key, prior=confidence)

                group.survival_probs[len(group.nodes)] = group.survival_probs[parent] * acceptance_prob
                group.nodes.append(DraftNode(token, parent, acceptance_prob, key))
        return range(first_new_node, len(group.nodes))

    def _max_first_level_rows(self, requests: list[DraftRequest]) -> int:
        """Each request's share of one forward pass, beside the rows that the shifts add."""
        num_shift_rows = sum([request.shift.limit for request in requests])
        return (self._target.limits.max_num_tokens - num_shift_rows) // len(requests)

    def _calibrated_level(self, depth: int) -> int:
        return min(depth, self.num_calibrated_levels - 1)


def requests_of(groups: list[TreeGroup]) -> list[DraftRequest]:
    """In the order of a batch's rows."""
    return [request for group in groups for request in group.requests]


def frontier_shapes(groups: list[TreeGroup]) -> list[tuple[int, int]]:
    """The `group_shapes` of a pass that has a row for each frontier node."""
    return [(len(group.requests), len(group.frontier)) for group in groups]
