"""Scores drafts against the tokens that were committed later, which needs no verification."""

from dataclasses import dataclass

from specfleet_api.settings import MAX_K
from specfleet_api.stats import Probes
from specfleet_runtime.drafters.calibration import Calibration
from specfleet_runtime.drafters.interface import ROOT, Node
from specfleet_runtime.runner.tree import Tree


@dataclass(frozen=True)
class Probe:
    verified: Tree  # what the planner would have kept
    costs: list[float]  # of the step under each ceiling, in plain steps


@dataclass(frozen=True)
class Draft:
    length: int  # of the sequence when it was made
    proposals: list[tuple[Calibration, list[Node]]]
    tree: Tree
    probe: Probe | None = None

    def decided(self, tokens: list[int]) -> bool:
        """Whether a later token can no longer lengthen the accepted path."""
        return self.length + len(_follow(self.tree, tokens[self.length :])) <= len(tokens)

    def score(self, tokens: list[int], probes: Probes) -> bool:
        """Tells the drafters and `probes` how it went. Returns whether the first guess was right."""
        truth = tokens[self.length :]
        for calibration, nodes in self.proposals:
            depths = {ROOT: 0}  # of the nodes that were right
            for index, node in enumerate(nodes):
                if (depth := depths.get(node.parent, len(truth))) < len(truth):
                    calibration.record(node.cue, node.token == truth[depth])
                    if node.token == truth[depth]:
                        depths[index] = depth + 1
        matched = self.tree.tokens[1:2] == truth[:1]
        if self.probe:
            _tally(probes, self.probe, truth, matched)
        return matched


def _follow(tree: Tree, truth: list[int]) -> list[int]:
    return tree.accept(lambda node, depth: truth[depth] if depth < len(truth) else None)


def _tally(probes: Probes, probe: Probe, truth: list[int], matched: bool) -> None:
    """Adds the share of a step that falls to the probed position, under each ceiling.

    Probes are spread over positions, not steps. A run of right guesses and the miss that ends it take a step for every
    k + 1 tokens, counted back from the miss; so a position owes a whole step if its distance to the miss is a multiple
    of k + 1, and otherwise nothing. Where the draft ran out before any miss, the step is shared evenly.
    """
    path = _follow(probe.verified, truth)
    run, missed = len(path) - 1, len(path) <= len(truth) and path[-1] in probe.verified.parents
    probes.count += 1
    probes.matched += matched
    for k in range(MAX_K + 1):
        share = float(run % (k + 1) == 0) if missed else 1 / (min(run, k) + 1)
        probes.tokens[k] += 1
        probes.cost[k] += share * probe.costs[k]
