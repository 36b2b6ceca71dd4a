"""The model runner's one way to the drafters."""

import math
import random
import sys
from collections import abc, deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from specfleet_api.stats import EngineStats
from specfleet_runtime.runner.cost_model import CostModel
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.drafters.interface import ROOT, ComputedTokens, Drafter, DraftNode, DraftRequest
from specfleet_runtime.spec_decode.learning.reservoir import Reservoir
from specfleet_runtime.spec_decode.planner import Planner, StepLoad
from specfleet_runtime.spec_decode.prober import Prober
from specfleet_runtime.spec_decode.scoring import Draft
from specfleet_runtime.spec_decode.tree import DraftTree

ACCEPTANCE_WEIGHT = 0.1  # of the latest outcome in a sequence's moving average
HOST_SECONDS_PER_SEQ = 1.2e-5  # in a step without drafts, by `make bench-host`
MAX_GAIN_SAMPLES = 8  # The gain from the drafters on the host is estimated from this many of a step's sequences.
# A calibration remembers only a few hundred outcomes, so it learns enough from this many of a step's drafts.
MAX_CALIBRATING_DRAFTS = 12


@dataclass
class _SequenceDrafts:
    mean_acceptance: float = 0.5
    unscored: list[Draft] = field(default_factory=list)


class _UncommittedStep(NamedTuple):
    load: StepLoad
    num_nodes: int
    drafting_seconds: float
    drafts: list[Draft]  # Their placeholders cannot be resolved until the step ends.


class Speculator:
    """Asks the drafters for proposals, has the planner choose among them, and scores them afterwards.

    In a step, the runner first reports changes to the batch. Then it calls `draft` and `catch_up`, launches the target
    model, and calls `score_drafts` while the device works. When the results are in, it calls `observe` and
    `record_commit`. With overlapping steps or a pipeline, several `draft` calls may await their `record_commit`.

    Methods that have the name of a `Drafter` hook pass the call on to every drafter.
    """

    def __init__(self, drafters: list[Drafter], planner: Planner, stats: EngineStats) -> None:
        self.reservoir: Reservoir | None = None  # While a drafter is being learned, this is shown every step.
        # A probe is due, and needs hidden states that an overlapped step would overwrite.
        self.is_probe_waiting = False
        self._random = random.Random(0)
        self._planner = planner
        self._prober = Prober(planner, stats)
        self._set_drafters(drafters)
        self._stats = stats
        self._drafts: dict[Sequence, _SequenceDrafts] = {}
        self._uncommitted: deque[_UncommittedStep] = deque()
        self._spare_seconds = math.inf  # what the time-per-token SLO leaves of the current step
        self.drafting_seconds = 0.0  # in the latest step

    @property
    def cost_model(self) -> CostModel:
        return self._planner.cost_model

    @property
    def reads_hidden_states(self) -> bool:
        return self._drafts_from_hidden_states or self.reservoir is not None

    def add_drafter(self, drafter: Drafter) -> None:
        """Call it between steps. The drafter must keep no KV cache, and be able to follow pending tokens."""
        for sequence in self._drafts:
            drafter.add_sequence(sequence)
        self._set_drafters([*self._drafters, drafter])

    def remove_drafter(self, drafter: Drafter) -> None:
        for sequence in self._drafts:
            drafter.remove_sequence(sequence)
        self._set_drafters([other for other in self._drafters if other is not drafter])

    def add_sequence(self, sequence: Sequence) -> None:
        self._drafts[sequence] = _SequenceDrafts()
        for drafter in self._drafters:
            drafter.add_sequence(sequence)

    def remove_sequence(self, sequence: Sequence) -> None:
        for draft in self._drafts.pop(sequence).unscored:
            if draft.buffer_entries is not None:
                draft.score(self._stats.probes)
        self._prober.discard_positions(sequence)
        for drafter in self._drafters:
            drafter.remove_sequence(sequence)
        if self.reservoir:
            self.reservoir.remove_sequence(sequence)

    def invalidate_pages(self, pages: tuple[int, ...]) -> None:
        for drafter in self._drafters:
            drafter.invalidate_pages(pages)

    def draft(
        self,
        requests: list[DraftRequest],
        load: StepLoad,
        max_nodes: int,
        min_acceptance: float,
        max_step_seconds: float = math.inf,
        skipped: Collection[Sequence] = (),
        is_overlapped: bool = False,
    ) -> list[DraftTree]:
        """Returns a tree to verify for each request, with at most `max_nodes` draft tokens among them.

        The step is kept within `max_step_seconds`. No drafter is asked about a `skipped` sequence, and its tree is only
        a root. An overlapped step has only the drafters that can follow pending tokens.
        """
        plain_seconds = self._planner.step_seconds(load)
        decode_seconds = self._planner.step_seconds(load.decode_only)
        if decode_seconds > max_step_seconds:
            max_step_seconds = math.inf  # Even a plain step misses the limit, so only drafts can help.

        for sequence in skipped:
            self._prober.discard_positions(sequence)  # Their hidden states belong to an earlier pass, and are gone.
        draftable = [request for request in requests if request.sequence not in skipped]
        probes, probing_seconds = self._prober.start(
            [request.sequence for request in draftable], load.decode_only, max_step_seconds - decode_seconds
        )
        self._spare_seconds = max_step_seconds - plain_seconds - probing_seconds

        trees = {request.sequence: DraftTree([request.sequence.last_token]) for request in requests}
        drafters = self._device_drafters if is_overlapped else self._cheapest_first
        draftable = [request for request in draftable if request.max_depth] if drafters else []
        if not (draftable and max_nodes) or self._planner.step_seconds(load, 1) - plain_seconds > self._spare_seconds:
            self.drafting_seconds = 0.0
            self._uncommitted.append(_UncommittedStep(load, num_nodes=0, drafting_seconds=0.0, drafts=probes))
            return list(trees.values())

        drafts, self.drafting_seconds = self._propose(drafters, draftable, load, min_acceptance)
        self._spare_seconds -= self.drafting_seconds
        for draft in drafts:
            trees[draft.request.sequence] = draft.merge(self._planner.chains_only)
        self._keep_for_scoring(drafts)

        selected = self._planner.select(list(trees.values()), load, max_nodes, self._spare_seconds)
        num_nodes = sum(len(tree.tokens) - 1 for tree in selected)
        self._spare_seconds -= self._planner.step_seconds(load, num_nodes) - plain_seconds
        self._uncommitted.append(_UncommittedStep(load, num_nodes, self.drafting_seconds, probes + drafts))
        return selected

    def gain_from_host_drafters(self, requests: list[DraftRequest], trees: list[DraftTree], load: StepLoad) -> float:
        """The tokens that the drafters on the host should add to each sequence's step, beyond the other drafters'.

        They are asked about the tokens that the host knows, which in an overlapped step are a step old.
        """
        if not self._host_drafters:
            return 0.0
        indices = self._random.sample(range(len(requests)), min(len(requests), MAX_GAIN_SAMPLES))
        draftable = [index for index in indices if requests[index].max_depth]
        if not draftable:
            return 0.0

        known_requests = []
        for index in draftable:
            sequence = requests[index].sequence
            known_requests.append(DraftRequest(sequence, len(sequence.tokens), requests[index].max_depth))
        budget = self._planner.budget(load)
        proposals = [drafter.propose(known_requests, budget).nodes_by_request for drafter in self._host_drafters]

        total_gain = 0.0
        for index, nodes_by_drafter in zip(draftable, zip(*proposals, strict=True), strict=True):
            host_gain = max(_net_tokens(_survival_probs(nodes), budget.node_cost) for nodes in nodes_by_drafter)
            tree = trees[index]
            nodes = zip(tree.tokens[1:], tree.survival_probs[1:], strict=True)
            device_gain = _net_tokens([prob for token, prob in nodes if token < 0], budget.node_cost)
            total_gain += max(host_gain - device_gain, 0)
        return total_gain / len(indices)

    def catch_up(self, is_drafting: bool) -> None:
        for drafter in self._drafters:
            drafter.catch_up(is_drafting, self._spare_seconds)
        self._spare_seconds = math.inf  # A step that only prefills calls no `draft`, and has no time limit.

    def score_drafts(self) -> None:
        """Scores the drafts of earlier steps whose outcome is known by now."""
        for draft in self._prober.collect():
            sequence_drafts = self._drafts.get(draft.request.sequence)
            if sequence_drafts is None:  # The sequence has left, so no more tokens will come.
                draft.score(self._stats.probes)
            else:
                sequence_drafts.unscored.append(draft)

        for sequence_drafts in self._drafts.values():
            if not sequence_drafts.unscored:
                continue
            undecided = []
            for draft in sequence_drafts.unscored:
                if draft.is_decided():
                    outcome = float(draft.score(self._stats.probes))
                    sequence_drafts.mean_acceptance += (outcome - sequence_drafts.mean_acceptance) * ACCEPTANCE_WEIGHT
                else:
                    undecided.append(draft)
            sequence_drafts.unscored = undecided

    def save_hidden_states(self, computed: list[ComputedTokens]) -> None:
        for drafter in self._drafters:
            drafter.save_hidden_states(computed)
        if self.reservoir:
            self.reservoir.save_hidden_states(computed)

    def observe(self, computed: list[ComputedTokens], has_successor: bool = False) -> None:
        """If the step `has_successor`, the runner had the hidden states saved before it queued that one."""
        if not has_successor:
            self.is_probe_waiting = False
            self.save_hidden_states(computed)
        for drafter in self._drafters:
            drafter.observe(computed)
        if self.reservoir:
            self.reservoir.observe(computed)

    def record_commit(
        self, num_committed: list[tuple[Sequence, int]], buffer_entries: list[int], has_successor: bool = False
    ) -> None:
        """Ends the oldest uncommitted step, given each sequence's number of new tokens and the token buffer."""
        step = self._uncommitted.popleft()
        total_committed = sum(count for _, count in num_committed)
        self._planner.record_step(step.load, step.num_nodes, step.drafting_seconds, total_committed)

        for draft in step.drafts:
            draft.end_step(buffer_entries)

        if self._prober.pass_over(total_committed):
            return
        if has_successor and self._drafts_from_hidden_states:
            self.is_probe_waiting = True
            return
        decode_load = step.load.decode_only
        for sequence, count in num_committed:
            self._prober.sample_positions(sequence, count, decode_load)

    def num_computed_tokens(self, sequence: Sequence) -> int:
        """The tokens for which every drafter has its KV in place. Without such a drafter, there is no limit."""
        num_tokens = sys.maxsize
        for drafter in self._drafters_with_kv:
            num_tokens = min(num_tokens, drafter.num_computed_tokens(sequence))
        return num_tokens

    def _set_drafters(self, drafters: list[Drafter]) -> None:
        self._drafters = drafters
        self._cheapest_first = sorted(drafters, key=lambda drafter: drafter.runs_model)
        self._device_drafters = [drafter for drafter in self._cheapest_first if drafter.follows_pending_tokens]
        self._host_drafters = [drafter for drafter in drafters if not drafter.follows_pending_tokens]
        self._drafters_with_kv = [drafter for drafter in drafters if drafter.page_bytes]
        self._drafts_from_hidden_states = any(drafter.reads_hidden_states for drafter in drafters)
        self._prober.drafters = self._cheapest_first

    def _propose(
        self, drafters: list[Drafter], requests: list[DraftRequest], load: StepLoad, min_acceptance: float
    ) -> tuple[list[Draft], float]:
        """Returns a draft for each request, and the seconds that the drafters took.

        Cheap drafters go first, so that a model need not run where they are already confident.
        """
        host_idle_seconds = max(self._planner.step_seconds(load) - HOST_SECONDS_PER_SEQ * load.num_decode_seqs, 0)
        budget = replace(self._planner.budget(load), host_idle_seconds=host_idle_seconds)
        drafts = [Draft(request) for request in requests]
        seconds = 0.0
        for drafter in drafters:
            next_requests = [draft.next_request() for draft in drafts]
            if drafter.runs_model:
                next_requests = [self._limit_depth(request, min_acceptance) for request in next_requests]
            proposal = drafter.propose(next_requests, replace(budget, spare_seconds=self._spare_seconds - seconds))
            seconds += proposal.seconds
            for draft, nodes in zip(drafts, proposal.nodes_by_request, strict=True):
                draft.proposals.append((drafter.calibration, nodes))
        return drafts, seconds

    def _keep_for_scoring(self, drafts: list[Draft]) -> None:
        calibrating = set(self._random.sample(range(len(drafts)), min(len(drafts), MAX_CALIBRATING_DRAFTS)))
        for index, draft in enumerate(drafts):
            if index not in calibrating:
                draft.keep_only_likeliest()
            self._drafts[draft.request.sequence].unscored.append(draft)

    def _limit_depth(self, request: DraftRequest, min_acceptance: float) -> DraftRequest:
        """A sequence with low acceptance still gets one draft token, so that its acceptance can be seen to recover."""
        if self._drafts[request.sequence].mean_acceptance < min_acceptance:
            return replace(request, max_depth=1)
        return request


def _survival_probs(nodes: abc.Sequence[DraftNode]) -> list[float]:
    probs: list[float] = []
    for node in nodes:
        parent_prob = 1.0 if node.parent == ROOT else probs[node.parent]
        probs.append(parent_prob * node.acceptance_prob)
    return probs


def _net_tokens(survival_probs: list[float], node_cost: float) -> float:
    """What the nodes that pay are expected to yield, less the cost of verifying them."""
    return sum(max(prob - node_cost, 0) for prob in survival_probs)
