"""Guesses with a smaller model that has the target's vocabulary. It branches where torn, and stops when unsure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor

from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.interface import SPAN, Cache
from specfleet_runtime.drafters.calibration import ANY, Calibration
from specfleet_runtime.drafters.interface import ROOT, Ask, Node, Offer, Prices, Target
from specfleet_runtime.models import families
from specfleet_runtime.models.checkpoint import Checkpoint
from specfleet_runtime.models.costs import Costs
from specfleet_runtime.models.decoder import Decoder, page_bytes
from specfleet_runtime.models.rows import Rows
from specfleet_runtime.sequence import Sequence

BY_RANK = [0.65, 0.12, 0.04]  # the confidence in each child of a node, when we cannot wait to see the model's own
CHOICES = len(BY_RANK)
BEAM = 3  # nodes of a tree that one pass extends
LEVELS = 10  # of confidence that are calibrated apart
PROMISE = 1.1  # what a pass yields over its children's hit rate, since it also opens the way to deeper ones
UNLIKELY = 0.1  # a node less likely to survive is not extended

Guesses = Iterator[tuple[list[int], list[float]]]  # for each pick, its tokens and the confidence in each


@dataclass
class _Growth:
    """A proposal in the making."""

    ask: Ask
    nodes: list[Node] = field(default_factory=list)
    survivals: dict[int, float] = field(default_factory=lambda: {ROOT: 1.0})
    masks: dict[int, int] = field(default_factory=lambda: {ROOT: 0})  # of the nodes that the model has read
    frontier: list[int] = field(default_factory=lambda: [ROOT])


class ModelDrafter:
    learned = True
    reads_layers: tuple[int, ...] = ()

    def __init__(self, settings: DrafterSettings, target: Target) -> None:
        if not settings.name:
            raise StartError("A drafter of type 'model' needs the name of its model.")
        checkpoint = Checkpoint(settings.name, settings.revision)
        if checkpoint.words != target.checkpoint.words:
            raise StartError(
                f"Drafter {settings.name!r} does not match model {target.checkpoint.name!r}: their tokenizers differ "
                f"({len(checkpoint.words)} and {len(target.checkpoint.words)} tokens)."
            )
        # Always FP8: its errors cost a little acceptance and can never change an answer.
        self._model = families.load(checkpoint, replace(target.model.build, fp8=True, context=target.model.context))
        self._target = target
        self.page_bytes = page_bytes(self._model, target.fp8_cache)
        self.commits = {settings.name: checkpoint.commit} if checkpoint.commit else {}
        self.calibration = Calibration()
        self._read: dict[Sequence, int] = {}  # committed tokens that are in our cache

    def allocate(self, pages: int) -> Cache:
        target, vocab = self._target, min(self._model.vocab, self._target.model.vocab)
        self._decoder = Decoder(self._model, target.board, target.limits, pages, target.fp8_cache, vocab, CHOICES)
        self._decoder.warm()
        self._costs = Costs.measure(self._decoder, pages)
        return self._decoder.cache

    def admit(self, sequence: Sequence) -> None:
        self._read[sequence] = 0

    def reuse(self, sequence: Sequence, length: int) -> None:
        self._read[sequence] = max(self._read[sequence], length)

    def settled(self, sequence: Sequence) -> int:
        return len(sequence.tokens) if self._read[sequence] >= self._model.context else self._read[sequence]

    def prefilled(self, progress: list[tuple[Sequence, int]]) -> None:
        """Reads the start even of a prompt that is too long for it, since a shorter one may share those pages."""
        self._catch_up([(sequence, min(end, self._model.context)) for sequence, end in progress])

    def propose(self, asks: list[Ask], prices: Prices) -> Offer:
        growths = [_Growth(replace(ask, depth=min(ask.depth, self._model.context - ask.length))) for ask in asks]
        growing, depth, spent = [growth for growth in growths if growth.ask.depth > 0], 0, 0.0
        while growing:
            survivals = [growth.survivals[node] for growth in growing for node in growth.frontier]
            seconds = self._costs.seconds(len(survivals), sum(growth.ask.length for growth in growing))
            if self._worth(survivals, prices) < prices.second * seconds and not (prices.insist and depth == 0):
                break
            guesses = self._guess(self._deeper(growing) if depth else self._first(growing))
            depth, spent = depth + 1, spent + seconds
            for growth in growing:
                self._grow(growth, guesses, min(BEAM, self._target.limits.picks // len(growing)), prices.node)
            growing = [growth for growth in growing if growth.frontier and depth < growth.ask.depth]
        return Offer([growth.nodes for growth in growths], spent)

    def release(self, sequence: Sequence) -> None:
        del self._read[sequence]

    def choose(self, rows: Rows) -> Tensor:
        """Starts a pass. Returns the device's buffer of each pick's choices, best first."""
        self._decoder.launch(rows)
        return self._decoder.chosen

    def _worth(self, survivals: list[float], prices: Prices) -> float:
        """Tokens to be gained by extending nodes with these chances of survival."""
        promise = PROMISE * min(CHOICES * self.calibration.chance(ANY, sum(BY_RANK) / CHOICES), 1)
        return sum(max(survival * promise - prices.node, 0) for survival in survivals)

    def _guess(self, rows: Rows) -> Guesses:
        chosen = self.choose(rows)
        if not self._target.board.blind:
            return zip(*self._decoder.look(), strict=True)
        first = self._target.board.post(chosen)
        starts = range(first, first + len(rows.picks) * CHOICES, CHOICES)
        return (([~(start + rank) for rank in range(CHOICES)], BY_RANK) for start in starts)

    def _first(self, growing: list[_Growth]) -> Rows:
        """Reads the tokens committed since the last proposal, in the pass that makes the first guesses."""
        room = self._target.limits.rows // len(growing)
        asks = [growth.ask for growth in growing]
        self._catch_up([(ask.sequence, ask.length - 1) for ask in asks if ask.length - self._read[ask.sequence] > room])
        rows = Rows()
        for ask in asks:
            rows.add_run(ask.sequence, min(self._read[ask.sequence], ask.length - 1), ask.length, picks=1)
            self._read[ask.sequence] = ask.length
        return rows

    def _deeper(self, growing: list[_Growth]) -> Rows:
        rows = Rows()
        for growth in growing:
            for node in growth.frontier:
                growth.masks[node] = growth.masks[growth.nodes[node].parent] | 1 << (len(growth.masks) - 1)
            tokens, masks = zip(
                *((growth.nodes[node].token, growth.masks[node]) for node in growth.frontier), strict=True
            )
            rows.add_nodes(growth.ask.sequence, growth.ask.length, list(tokens), list(masks))
        return rows

    def _grow(self, growth: _Growth, guesses: Guesses, beam: int, floor: float) -> None:
        first, greedy = len(growth.nodes), growth.ask.sequence.sampling.temperature == 0
        for parent in growth.frontier:
            for rank, (token, confidence) in enumerate(zip(*next(guesses), strict=True)):
                cue = (greedy, rank, int(math.sqrt(confidence) * LEVELS) if rank else int(confidence * LEVELS))
                chance = self.calibration.chance(cue, confidence)
                growth.survivals[len(growth.nodes)] = growth.survivals[parent] * chance
                growth.nodes.append(Node(token, parent, chance, cue))
        best = sorted(range(first, len(growth.nodes)), key=growth.survivals.__getitem__, reverse=True)
        room = min(beam, SPAN - len(growth.masks))
        growth.frontier = [node for node in best[:room] if growth.survivals[node] > max(floor, UNLIKELY)]

    def _catch_up(self, progress: list[tuple[Sequence, int]]) -> None:
        rows, most = Rows(), self._target.limits.rows
        for sequence, length in progress:
            while (start := self._read[sequence]) < length:
                self._read[sequence] = min(length, start + most - len(rows.tokens))
                rows.add_run(sequence, start, self._read[sequence], picks=0)
                if len(rows.tokens) == most:
                    self._decoder.launch(rows)
                    rows = Rows()
        if rows.tokens:
            self._decoder.launch(rows)
