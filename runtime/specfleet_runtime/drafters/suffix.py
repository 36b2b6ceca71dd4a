"""Guesses that the text will go on as it did the last time that it ended this way."""

import time
from collections import defaultdict

from specfleet_runtime.drafters.calibration import Calibration
from specfleet_runtime.drafters.interface import ROOT, Ask, Node, Offer, Prices
from specfleet_runtime.sequence import Sequence

GRAMS = (3, 2, 1)
OCCURRENCES = 8  # the latest that are compared
LONGEST = 12  # a longer match tells no more
BRANCHES = 2
UNLIKELY = 0.02
PRIORS = {"alone": 1.0, "favourite": 0.8, "rival": 0.25}  # until outcomes say better


class _Index:
    """Where each short run of tokens has been followed by another token."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._length = tokens, 1
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)

    def extend(self, length: int) -> None:
        for end in range(self._length, length):
            for size in GRAMS[max(len(GRAMS) - end, 0) :]:
                self._ends[tuple(self._tokens[end - size : end])].append(end)
        self._length = max(self._length, length)

    def matches(self, length: int) -> list[tuple[int, int]]:
        """(tokens matched, where the text went on), the longest and latest first."""
        self.extend(length)
        grams = (tuple(self._tokens[length - size : length]) for size in GRAMS if size <= length)
        ends = {end for gram in grams for end in self._ends.get(gram, ())[-OCCURRENCES:] if end < length}
        return sorted(((self._overlap(end, length), end) for end in ends), reverse=True)

    def _overlap(self, end: int, length: int) -> int:
        tokens, size, most = self._tokens, 1, min(end, LONGEST)
        while size < most and tokens[end - size - 1] == tokens[length - size - 1]:
            size += 1
        return size


class SuffixDrafter:
    learned = False
    reads_layers: tuple[int, ...] = ()
    page_bytes = 0

    def __init__(self) -> None:
        self.commits: dict[str, str] = {}
        self.calibration = Calibration()
        self._indexes: dict[Sequence, _Index] = {}

    def allocate(self, pages: int) -> None:
        """It keeps no KV."""

    def admit(self, sequence: Sequence) -> None:
        self._indexes[sequence] = _Index(sequence.tokens)

    def reuse(self, sequence: Sequence, length: int) -> None:
        """Its index is not in the pages."""

    def settled(self, sequence: Sequence) -> int:
        return len(sequence.tokens)

    def prefilled(self, progress: list[tuple[Sequence, int]]) -> None:
        for sequence, length in progress:
            self._indexes[sequence].extend(length)

    def propose(self, asks: list[Ask], prices: Prices) -> Offer:
        start = time.thread_time()
        return Offer([self._propose(ask) for ask in asks], time.thread_time() - start)

    def release(self, sequence: Sequence) -> None:
        del self._indexes[sequence]

    def _propose(self, ask: Ask) -> list[Node]:
        tokens, nodes = ask.sequence.tokens, list[Node]()
        branches: dict[int, tuple[int, int]] = {}
        for match in self._indexes[ask.sequence].matches(ask.length):
            branches.setdefault(tokens[match[1]], match)
        for rank, (matched, end) in enumerate(list(branches.values())[:BRANCHES]):
            parent, survival = ROOT, 1.0
            for depth in range(ask.depth):
                size = min(matched + depth, LONGEST)
                standing = "alone" if depth or len(branches) == 1 else "rival" if rank else "favourite"
                chance = self.calibration.chance((standing, size), PRIORS[standing] * size / (size + 2))
                survival *= chance
                if survival < UNLIKELY and nodes:
                    break
                # A match that overlaps the end describes a loop, so the guess goes round it again.
                nodes.append(Node(tokens[end + depth % (ask.length - end)], parent, chance, (standing, size)))
                parent = len(nodes) - 1
        return nodes
