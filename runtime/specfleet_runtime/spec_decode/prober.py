"""Measures acceptance, and the time per token at every K, whatever K is in force. The operator chooses K from these.

A probe is a draft to full depth at a randomly sampled position. It is never verified, only scored against the tokens
that follow. It goes through four stages:

1. `sample_positions` picks its position, when a step commits tokens.
2. `start` asks the drafters about it in the next step. A drafter may defer its proposal.
3. `collect` returns it once every proposal is in, with what it would have cost to verify.
4. The speculator scores it, like any other draft.
"""

import random
import time
from dataclasses import dataclass, field, replace

from specfleet_api.settings import MAX_K
from specfleet_api.stats import EngineStats
from specfleet_kernels.interface import MAX_SPAN_ROWS
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.drafters.interface import (
    DeferredProposal,
    DraftBudget,
    Drafter,
    DraftProposal,
    DraftRequest,
)
from specfleet_runtime.spec_decode.planner import Planner, StepLoad
from specfleet_runtime.spec_decode.scoring import Draft, ProbeCosts

PROBE_TIME_SHARE = 0.01  # Probes are spaced to take this share of decoding time.
MAX_COLLECT_SHARE = 0.03  # Once collecting has taken this share of a step, the remaining probes wait for the next.
MIN_MEAN_SPACING = 2  # tokens between probes
TIMING_WEIGHT = 0.2  # of the latest measurement in a moving average


@dataclass(eq=False)
class _PendingProbe:
    draft: Draft
    load: StepLoad
    budget: DraftBudget
    deferred: list[tuple[Drafter, DeferredProposal]] = field(default_factory=list)
    drafting_seconds: float = 0.0  # what such a draft would take in a real step
    spent_seconds: float = 0.0  # what the probe has really taken

    @property
    def is_complete(self) -> bool:
        return all(deferred.is_complete for _, deferred in self.deferred)

    def add(self, drafter: Drafter, proposal: DraftProposal) -> None:
        self.draft.proposals.append((drafter.calibration, proposal.nodes_by_request[0]))
        self.drafting_seconds += proposal.seconds

    def add_deferred(self) -> bool:
        """Returns False if a drafter never got as far as the probe's position, in which case the probe is dropped."""
        for drafter, deferred in self.deferred:
            proposal = deferred.result(self.budget)
            if proposal is None:
                return False
            self.add(drafter, proposal)
        return True


class Prober:
    def __init__(self, planner: Planner, stats: EngineStats) -> None:
        self.drafters: list[Drafter] = []  # the cheapest first
        self._planner = planner
        self._stats = stats
        self._random = random.Random(0)
        self._tokens_until_probe = 1  # counted over all sequences
        # Prefix lengths to probe from. They wait for the next step, which brings the pages that drafting needs.
        self._sampled: dict[Sequence, list[int]] = {}
        self._pending: list[_PendingProbe] = []
        self._mean_probe_seconds = 0.0
        self._mean_level_seconds = 0.0  # to draft one level of a tree

    def sample_positions(self, sequence: Sequence, num_committed: int, load: StepLoad) -> None:
        """Samples among the tokens that were just committed.

        A probe may fall inside an accepted run. At high K, steps start on the positions that are hard to draft, so
        sampling steps would make the measurement depend on K.
        """
        self._tokens_until_probe -= num_committed
        if self._tokens_until_probe > 0:
            return
        if not all(drafter.can_probe(sequence) for drafter in self.drafters):
            return

        # The probe may have fallen due on an earlier sequence that could not be probed.
        self._tokens_until_probe = max(self._tokens_until_probe, 1 - num_committed)
        probe_cost_tokens = self._mean_probe_seconds * self._planner.budget(load).tokens_per_second
        mean_spacing = max(probe_cost_tokens / PROBE_TIME_SHARE, MIN_MEAN_SPACING)
        while self._tokens_until_probe <= 0:
            self._sampled.setdefault(sequence, []).append(len(sequence.tokens) + self._tokens_until_probe)
            self._tokens_until_probe += round(self._random.uniform(0.5, 1.5) * mean_spacing)

    def pass_over(self, num_committed: int) -> bool:
        """For a step whose tokens cannot be probed. Returns False if a probe was due, which is then put off."""
        if self._tokens_until_probe <= num_committed:
            return False
        self._tokens_until_probe -= num_committed
        return True

    def discard_positions(self, sequence: Sequence) -> None:
        self._sampled.pop(sequence, None)

    def start(self, sequences: list[Sequence], load: StepLoad, spare_seconds: float) -> tuple[list[Draft], float]:
        """Asks the drafters about the sampled positions. Returns the probes' drafts, and the seconds that they took."""
        drafts = []
        seconds = 0.0
        for sequence in sequences:
            for prefix_len in self._sampled.pop(sequence, ()):
                probe = self._start_probe(DraftRequest(sequence, prefix_len, MAX_K), load, spare_seconds)
                self._pending.append(probe)
                drafts.append(probe.draft)
                seconds += probe.spent_seconds
        return drafts, seconds

    def collect(self) -> list[Draft]:
        """The probes' drafts that have every drafter's proposal. Their sequences may have ended meanwhile."""
        drafts = []
        total_seconds = 0.0
        for probe in [probe for probe in self._pending if probe.is_complete]:
            started = time.thread_time()
            self._pending.remove(probe)
            if probe.add_deferred():
                probe.draft.probe_costs = self._estimate_costs(probe)
                drafts.append(probe.draft)
            seconds = time.thread_time() - started

            self._mean_probe_seconds += (probe.spent_seconds + seconds - self._mean_probe_seconds) * TIMING_WEIGHT
            total_seconds += seconds
            if total_seconds > MAX_COLLECT_SHARE * self._planner.step_seconds(probe.load):
                break
        return drafts

    def _start_probe(self, request: DraftRequest, load: StepLoad, spare_seconds: float) -> _PendingProbe:
        started = time.thread_time()
        probe = _PendingProbe(Draft(request), load, replace(self._planner.budget(load), is_probe=True))
        for drafter in self.drafters:
            next_request = probe.draft.next_request()
            deferred = drafter.defer_probe(next_request, spare_seconds)
            if deferred is None:
                probe.add(drafter, drafter.propose([next_request], probe.budget))
            else:
                probe.deferred.append((drafter, deferred))
        probe.spent_seconds = max(probe.drafting_seconds, time.thread_time() - started)
        return probe

    def _estimate_costs(self, probe: _PendingProbe) -> ProbeCosts:
        """Prices a step in which every sequence of the batch has this probe's draft."""
        tree = probe.draft.merge(self._planner.chains_only)
        load = probe.load
        num_seqs = load.num_decode_seqs
        selected = self._planner.select([tree] * num_seqs, load, max_nodes=num_seqs * MAX_SPAN_ROWS)
        num_verified = len(selected[0].tokens)

        depths = tree.depths()
        num_levels = max(*depths, 1)
        self._mean_level_seconds += (probe.drafting_seconds / num_levels - self._mean_level_seconds) * TIMING_WEIGHT
        plain_seconds = self._planner.step_seconds(load)

        def step_cost(k: int, nodes_per_seq: int) -> float:
            drafting_seconds = min(k, num_levels) * self._mean_level_seconds
            return (self._planner.step_seconds(load, nodes_per_seq * num_seqs) + drafting_seconds) / plain_seconds

        # One draft token pays if its acceptance probability exceeds the share of a step that it adds.
        self._stats.break_even = step_cost(k=1, nodes_per_seq=1) - 1

        step_cost_by_k = []
        for k in range(MAX_K + 1):
            num_within_k = sum(depth <= k for depth in depths[1:num_verified])
            step_cost_by_k.append(step_cost(k, num_within_k))
        return ProbeCosts(num_verified, step_cost_by_k)
