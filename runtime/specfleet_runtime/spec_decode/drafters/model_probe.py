"""Probes a draft model without any extra forward pass, since 15 passes in a row would not fit in a step.

As the draft model catches up on committed tokens, it can also predict the token after each. Those are the predictions
that a draft would have made along the accepted path. So a probe collects one for each level, and builds its tree
afterwards. Nodes off the accepted path are never scored, so the same predictions can stand in for theirs.
"""

from specfleet_runtime.spec_decode.drafters.interface import DraftBudget, DraftProposal, DraftRequest, TargetModel
from specfleet_runtime.spec_decode.drafters.tree_drafter import TreeDrafter
from specfleet_runtime.spec_decode.drafters.tree_group import Children, TreeGroup


class ModelProbe(TreeDrafter):
    """A `DeferredProposal`. It grows its tree as `drafter` would have, from the predictions that it was given."""

    def __init__(self, target: TargetModel, drafter: TreeDrafter, request: DraftRequest) -> None:
        super().__init__(target)
        self.calibration = drafter.calibration
        self._drafter = drafter
        self._request = request
        self._children_by_level: list[Children] = []
        self.is_complete = request.max_depth <= 0

    @property
    def next_position(self) -> int:
        """The position whose prediction it needs next."""
        return self._request.prefix_len + len(self._children_by_level)

    def add_prediction(self, position: int, children: Children) -> None:
        if self.is_complete or position < self.next_position:
            return
        if position > self.next_position:  # The draft model skipped a position, and will not come back to it.
            self.is_complete = True
            return
        self._children_by_level.append(children)
        self.is_complete = len(self._children_by_level) == self._request.max_depth

    def result(self, budget: DraftBudget) -> DraftProposal | None:
        if self._request.max_depth > 0 and not self._children_by_level:
            return None
        return self.propose([self._request], budget)

    def max_levels(self, request: DraftRequest) -> int:
        return len(self._children_by_level)

    def level_seconds(self, groups: list[TreeGroup], depth: int) -> float:
        return self._drafter.level_seconds(groups, depth)

    def predict_children(self, groups: list[TreeGroup], depth: int) -> list[list[Children]]:
        [group] = groups
        return [[self._children_by_level[depth]] * len(group.frontier)]
