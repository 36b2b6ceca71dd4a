"""Asks the drafters for guesses, has the planner choose among them, and learns from how they turn out."""

import math
import random
import time
from collections import deque
from dataclasses import dataclass, field, replace

from specfleet_api.settings import MAX_K
from specfleet_api.stats import EngineStats
from specfleet_kernels.interface import SPAN
from specfleet_runtime.drafters.interface import Ask, Drafter, Prices, Read
from specfleet_runtime.models.costs import Costs
from specfleet_runtime.runner.planner import Load, Planner
from specfleet_runtime.runner.signal import Draft, Probe
from specfleet_runtime.runner.tree import Tree
from specfleet_runtime.sequence import Sequence

PROBE_SHARE = 0.01  # of decoding time
CLOSEST_PROBES = 2  # positions apart, on average
ACCEPTANCE_RATE = 0.1  # the weight of the latest outcome in a request's moving average
TIMING_RATE = 0.2


@dataclass
class _Track:
    acceptance: float = 0.5
    drafts: list[Draft] = field(default_factory=list)  # not yet scored
    due: list[int] = field(default_factory=list)  # lengths to probe from, once the next plan brings pages for it


class Speculator:
    def __init__(self, drafters: list[Drafter], planner: Planner, stats: EngineStats) -> None:
        self._drafters, self._planner, self._stats = drafters, planner, stats
        self._spare = math.inf  # seconds left in this step
        self._tracks: dict[Sequence, _Track] = {}
        self._fresh: list[Draft] = []  # made in this step
        self._random = random.Random(0)
        self._until_probe = 1  # committed tokens, over all sequences
        self._probe_seconds = self._level_seconds = self.drafting_seconds = 0.0
        self._flying: deque[tuple[Load, int, float]] = deque()  # each step's load, nodes and seconds of drafting

    @property
    def costs(self) -> Costs:
        return self._planner.costs

    def admit(self, sequence: Sequence) -> None:
        self._tracks[sequence] = _Track()
        for drafter in self._drafters:
            drafter.admit(sequence)

    def release(self, sequence: Sequence) -> None:
        for draft in self._tracks.pop(sequence).drafts:
            draft.score(sequence.tokens, self._stats.probes)
        for drafter in self._drafters:
            drafter.release(sequence)

    def recycle(self, pages: tuple[int, ...]) -> None:
        for drafter in self._drafters:
            drafter.recycle(pages)

    def catch_up(self, drafting: bool) -> None:
        for drafter in self._drafters:
            drafter.catch_up(drafting, self._spare)
        self._spare = math.inf

    def observe(self, reads: list[Read]) -> None:
        for drafter in self._drafters:
            drafter.observe(reads)

    def settled(self, sequence: Sequence, target: int) -> int:
        return min([target, *(drafter.settled(sequence) for drafter in self._drafters)])

    def draft(
        self, asks: list[Ask], load: Load, budget: int, min_acceptance: float, seconds: float = math.inf
    ) -> list[Tree]:
        """A tree to verify for each sequence, with `budget` nodes at most among them beside their roots.

        The step is kept within `seconds`, unless even a plain one would be longer: then only drafts can help.
        """
        plain = self._planner.seconds(load)
        self._spare = seconds - plain if self._planner.seconds(load.without_prompts) <= seconds else math.inf
        for ask in asks:
            while due := self._tracks[ask.sequence].due:
                self._probe(Ask(ask.sequence, due.pop(0), MAX_K), load.without_prompts)
        trees = {ask.sequence: Tree(ask.sequence.tokens[-1:]) for ask in asks}
        self.drafting_seconds = 0.0
        if not (wanted := [ask for ask in asks if ask.depth and budget]):
            self._flying.append((load, 0, 0.0))
            return list(trees.values())
        cautious = {ask.sequence for ask in wanted if self._tracks[ask.sequence].acceptance < min_acceptance}
        drafts, self.drafting_seconds = self._propose(
            wanted, replace(self._planner.prices(load), spare=self._spare), cautious
        )
        trees |= {ask.sequence: draft.tree for ask, draft in zip(wanted, drafts, strict=True)}
        chosen = self._planner.select(list(trees.values()), load, budget, self._spare - self.drafting_seconds)
        nodes = sum(len(tree.tokens) - 1 for tree in chosen)
        self._flying.append((load, nodes, self.drafting_seconds))
        self._spare -= self.drafting_seconds + self._planner.seconds(load, nodes) - plain
        return chosen

    def committed(self, gains: list[tuple[Sequence, int]], entries: list[int]) -> None:
        """The oldest `draft` in flight has grown its sequences by these many tokens, and the board held `entries`."""
        load, nodes, drafting = self._flying.popleft()
        self._planner.record(load, nodes, drafting, sum(count for _, count in gains))
        while self._fresh:
            self._fresh.pop().entries = entries
        for sequence, count in gains:
            self._mark_probes(sequence, count, load.without_prompts)

    def learn(self) -> None:
        for sequence, track in self._tracks.items():
            drafts, track.drafts = track.drafts, []
            for draft in drafts:
                if draft.decided(sequence.tokens):
                    matched = draft.score(sequence.tokens, self._stats.probes)
                    track.acceptance += (matched - track.acceptance) * ACCEPTANCE_RATE
                else:
                    track.drafts.append(draft)

    def _mark_probes(self, sequence: Sequence, count: int, load: Load) -> None:
        """Probes fall on positions, even inside an accepted run, because at high K steps start on the hard ones."""
        self._until_probe -= count
        if self._until_probe > 0 or not all(drafter.ready(sequence) for drafter in self._drafters):
            return
        self._until_probe = max(self._until_probe, 1 - count)  # it may have fallen on a sequence that was not ready
        while self._until_probe <= 0:
            self._tracks[sequence].due.append(len(sequence.tokens) + self._until_probe)
            spacing = max(self._probe_seconds * self._planner.prices(load).second / PROBE_SHARE, CLOSEST_PROBES)
            self._until_probe += round(self._random.uniform(0.5, 1.5) * spacing)

    def _probe(self, ask: Ask, load: Load) -> None:
        """Prices the draft as if every sequence of the batch had made the same."""
        start = time.thread_time()
        (draft,), seconds = self._propose([ask], replace(self._planner.prices(load), insist=True), set())
        kept = len(self._planner.select([draft.tree] * load.decoding, load, load.decoding * SPAN)[0].tokens)
        depths = draft.tree.depths()
        levels, plain = max(*depths, 1), self._planner.seconds(load)
        self._level_seconds += (seconds / levels - self._level_seconds) * TIMING_RATE

        def cost(k: int, nodes: int) -> float:
            return (self._planner.seconds(load, nodes * load.decoding) + min(k, levels) * self._level_seconds) / plain

        draft.probe = Probe(kept, [cost(k, sum(depth <= k for depth in depths[1:kept])) for k in range(MAX_K + 1)])
        self._stats.break_even = cost(1, 1) - 1
        self._probe_seconds += (max(seconds, time.thread_time() - start) - self._probe_seconds) * TIMING_RATE

    def _propose(self, asks: list[Ask], prices: Prices, cautious: set[Sequence]) -> tuple[list[Draft], float]:
        """Also returns the seconds that the drafters took."""
        shallow = [replace(ask, depth=1) if ask.sequence in cautious else ask for ask in asks]
        offers = []
        for drafter in self._drafters:
            offers.append(drafter.propose(shallow if drafter.learned else asks, prices))
            prices = replace(prices, spare=prices.spare - offers[-1].seconds)
        drafts = []
        for index, ask in enumerate(asks):
            proposals = [
                (d.calibration, offer.proposals[index]) for d, offer in zip(self._drafters, offers, strict=True)
            ]
            tree = Tree.merge(ask.sequence.tokens[ask.length - 1], (nodes for _, nodes in proposals))
            drafts.append(Draft(ask.length, proposals, tree))
            self._tracks[ask.sequence].drafts.append(drafts[-1])
        self._fresh += drafts
        return drafts, sum(offer.seconds for offer in offers)
