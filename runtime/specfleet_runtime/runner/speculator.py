"""Asks the drafters for guesses, has the planner choose among them, and learns from how they turn out."""

import random
import time
from dataclasses import dataclass, field, replace

from specfleet_api.settings import MAX_K
from specfleet_api.stats import EngineStats
from specfleet_kernels.interface import SPAN
from specfleet_runtime.drafters.interface import Ask, Drafter, Node, Prices
from specfleet_runtime.runner.planner import Load, Planner
from specfleet_runtime.runner.signal import Draft, Probe
from specfleet_runtime.runner.tree import Tree
from specfleet_runtime.sequence import Sequence

PROBE_SHARE = 0.01  # of decoding time
CLOSEST_PROBES = 2  # positions apart, on average
ACCEPTANCE_MEMORY = 0.9


@dataclass
class _Track:
    acceptance: float = 0.5
    drafts: list[Draft] = field(default_factory=list)  # not yet scored
    due: list[int] = field(default_factory=list)  # lengths to probe from, once the next plan brings pages for it


class Speculator:
    def __init__(self, drafters: list[Drafter], planner: Planner, stats: EngineStats) -> None:
        self._drafters, self._planner, self._stats = drafters, planner, stats
        self._tracks: dict[Sequence, _Track] = {}
        self._random = random.Random(0)
        self._until_probe = 1  # committed tokens, over all sequences
        self._probe_seconds = self._level_seconds = self._drafting = 0.0
        self._load, self._nodes = Load(1, 1, 0), 0

    def admit(self, sequence: Sequence) -> None:
        self._tracks[sequence] = _Track()
        for drafter in self._drafters:
            drafter.admit(sequence)

    def release(self, sequence: Sequence) -> None:
        for draft in self._tracks.pop(sequence).drafts:
            if draft.length < len(sequence.tokens):
                draft.score(sequence.tokens, self._stats.probes)
        for drafter in self._drafters:
            drafter.release(sequence)

    def prefilled(self, progress: list[tuple[Sequence, int]]) -> None:
        for drafter in self._drafters:
            drafter.prefilled(progress)

    def draft(self, asks: list[Ask], load: Load, budget: int, min_acceptance: float) -> list[Tree]:
        """A tree to verify for each sequence, with `budget` nodes at most among them beside their roots."""
        for ask in asks:
            while due := self._tracks[ask.sequence].due:
                self._probe(Ask(ask.sequence, due.pop(0), MAX_K), Load(load.decoding, load.decoding, load.context))
        start = time.perf_counter()
        wanted = [ask for ask in asks if ask.depth and budget]
        cautious = {ask.sequence for ask in wanted if self._tracks[ask.sequence].acceptance < min_acceptance}
        drafts = self._propose(wanted, self._planner.prices(load), cautious)
        trees = {ask.sequence: draft.tree for ask, draft in zip(wanted, drafts, strict=True)}
        for ask, draft in zip(wanted, drafts, strict=True):
            self._tracks[ask.sequence].drafts.append(draft)
        chosen = self._planner.select(
            [trees.get(ask.sequence) or Tree(ask.sequence.tokens[-1:]) for ask in asks], load, budget
        )
        self._load, self._nodes = load, sum(len(tree.tokens) - 1 for tree in chosen)
        self._drafting = time.perf_counter() - start
        return chosen

    def committed(self, gains: list[tuple[Sequence, int]]) -> None:
        """The sequences of the last `draft` have grown by these many tokens."""
        self._planner.record(self._load, self._nodes, self._drafting, sum(count for _, count in gains))
        for sequence, count in gains:
            track, waiting = self._tracks[sequence], []
            for draft in track.drafts:
                if draft.decided(sequence.tokens):
                    matched = draft.score(sequence.tokens, self._stats.probes)
                    track.acceptance += (matched - track.acceptance) * (1 - ACCEPTANCE_MEMORY)
                else:
                    waiting.append(draft)
            track.drafts = waiting
            self._mark_probes(sequence, count)

    def _mark_probes(self, sequence: Sequence, count: int) -> None:
        """Probes fall on positions, even inside an accepted run, because at high K steps start on the hard ones."""
        self._until_probe -= count
        while self._until_probe <= 0:
            self._tracks[sequence].due.append(len(sequence.tokens) + self._until_probe)
            token_seconds = 1 / self._planner.prices(self._load).second
            spacing = max(self._probe_seconds / (PROBE_SHARE * token_seconds), CLOSEST_PROBES)
            self._until_probe += round(self._random.uniform(0.5, 1.5) * spacing)

    def _probe(self, ask: Ask, load: Load) -> None:
        prices, start = replace(self._planner.prices(load), insist=True), time.perf_counter()
        (draft,) = self._propose([ask], prices, set())
        seconds = time.perf_counter() - start
        # Priced as if every sequence in the batch had drafted the same.
        verified = self._planner.select([draft.tree] * load.decoding, load, load.decoding * SPAN)[0]
        depths = [mask.bit_count() - 1 for mask in verified.masks()]
        levels = max(max(mask.bit_count() for mask in draft.tree.masks()) - 1, 1)
        self._probe_seconds += (seconds - self._probe_seconds) * 0.2
        self._level_seconds += (seconds / levels - self._level_seconds) * 0.2

        def cost(k: int, nodes: int) -> float:
            verifying = self._planner.seconds(load, nodes * load.decoding)
            return (verifying + min(k, levels) * self._level_seconds) / self._planner.seconds(load)

        costs = [cost(k, sum(0 < depth <= k for depth in depths)) for k in range(MAX_K + 1)]
        self._stats.break_even = cost(1, 1) - 1
        self._tracks[ask.sequence].drafts.append(replace(draft, probe=Probe(verified, costs)))

    def _propose(self, asks: list[Ask], prices: Prices, cautious: set[Sequence]) -> list[Draft]:
        shallow = [replace(ask, depth=1) if ask.sequence in cautious else ask for ask in asks]
        by_drafter = [drafter.propose(shallow if drafter.learned else asks, prices) for drafter in self._drafters]
        drafts = []
        for index, ask in enumerate(asks):
            proposals: list[list[Node]] = [nodes[index] for nodes in by_drafter]
            tree = Tree.merge(ask.sequence.tokens[ask.length - 1], proposals)
            drafts.append(
                Draft(ask.length, [(d.calibration, p) for d, p in zip(self._drafters, proposals, strict=True)], tree)
            )
        return drafts
