"""Guesses with a smaller model that has the target's vocabulary.

It reads a prompt only after the target has, and only while drafting pays. Otherwise it follows a single sequence, so
that probes can tell when drafting would pay again.
"""

from dataclasses import replace

from torch import Tensor

from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.interface import PAGE
from specfleet_runtime.drafters.growth import CHOICES, Grower, Growth, Guesses
from specfleet_runtime.drafters.interface import Ask, Read, Target
from specfleet_runtime.models import families
from specfleet_runtime.models.checkpoint import Checkpoint
from specfleet_runtime.models.costs import Costs
from specfleet_runtime.models.decoder import Decoder, page_bytes
from specfleet_runtime.models.rows import Rows, passes
from specfleet_runtime.sequence import Sequence

LAG = 32  # unread tokens that are not yet worth a pass of their own
WORTH = 64  # tokens that it will read for each that it may get to guess
LIKELY_ANSWER = 256  # tokens, where the limit is higher


class ModelDrafter(Grower):
    def __init__(self, settings: DrafterSettings, target: Target) -> None:
        super().__init__(target)
        checkpoint = Checkpoint(settings.source, settings.revision)
        if checkpoint.words != target.checkpoint.words:
            raise StartError(
                f"Drafter {settings.name!r} does not match model {target.checkpoint.name!r}: their tokenizers differ "
                f"({len(checkpoint.words)} and {len(target.checkpoint.words)} tokens)."
            )
        # Always FP8: its errors cost a little acceptance and can never change an answer.
        self._model = families.load(checkpoint, replace(target.model.build, fp8=True, context=target.model.context))
        self.page_bytes = page_bytes(self._model, target.fp8_cache)
        self.commits = checkpoint.commits
        self._read: dict[Sequence, int] = {}  # tokens that are in our cache
        self._known: dict[Sequence, int] = {}  # and in the target's
        self._full: set[int] = set()  # pages that we have filled, for any sequence that shares them

    def allocate(self, pages: int, features: dict[int, Tensor]) -> None:
        target, vocab = self._target, min(self._model.vocab, self._target.model.vocab)
        self._decoder = Decoder(self._model, target.board, target.limits, pages, target.fp8_cache, vocab, CHOICES)
        self._decoder.warm()
        self._costs = Costs.measure(self._decoder, pages)

    def recycle(self, pages: tuple[int, ...]) -> None:
        self._full.difference_update(pages)

    def admit(self, sequence: Sequence) -> None:
        self._read[sequence] = self._known[sequence] = 0

    def ready(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) >= self._model.context or self._lag(sequence) <= self._target.limits.rows + LAG

    def catch_up(self, drafting: bool, spare: float) -> None:
        wanted = sorted(
            filter(self._wanted, self._read), key=lambda sequence: len(sequence.tokens) - self._read[sequence]
        )
        room, progress = self._costs.rows_within(spare, 0), []
        for sequence in wanted[:1] + [other for other in wanted[1:] if drafting and self.repays(other)]:
            if self._lag(sequence) >= LAG and room:
                progress.append((sequence, self._read[sequence] + (count := min(self._lag(sequence), room))))
                room -= count
        self._advance(progress)

    def observe(self, reads: list[Read]) -> None:
        for sequence, start, rows, _ in reads:
            if start > (known := self._known[sequence]):  # the page that it had begun has given way to a shared one
                self._read[sequence] = min(self._read[sequence], known // PAGE * PAGE)
            self._known[sequence] = start + len(rows)
            while (page := self._read[sequence] // PAGE) < start // PAGE and sequence.pages[page] in self._full:
                self._read[sequence] = (page + 1) * PAGE

    def release(self, sequence: Sequence) -> None:
        del self._read[sequence], self._known[sequence]

    def reach(self, ask: Ask) -> int:
        return self._model.context - ask.length

    def repays(self, sequence: Sequence) -> bool:
        rows, steps = self._target.limits.rows, min(sequence.limit - len(sequence.tokens), LIKELY_ANSWER) / 2
        return self._lag(sequence) * self._costs.seconds(rows, 0) / rows < steps * self._saving

    def seconds(self, growing: list[Growth]) -> float:
        rows = sum(len(growth.frontier) for growth in growing)
        return self._costs.seconds(rows, sum(growth.ask.length for growth in growing))

    def guess(self, growing: list[Growth], depth: int) -> Guesses:
        rows = Rows()
        if depth:
            for growth in growing:
                growth.add_frontier(rows)
        else:
            self._add_unread(rows, [growth.ask for growth in growing])
        return self._guesses(self.choose(rows), self._decoder.chances)

    def choose(self, rows: Rows) -> Tensor:
        """Starts a pass. Returns the device's buffer of each pick's choices, best first."""
        self._decoder.launch(rows)
        return self._decoder.chosen

    def _lag(self, sequence: Sequence) -> int:
        return self._known[sequence] - self._read[sequence]

    def _wanted(self, sequence: Sequence) -> bool:
        length = len(sequence.tokens)
        if self._known[sequence] < length - 1:  # the target is still reading it
            return False
        return length - self._read[sequence] < WORTH * (min(sequence.limit, self._model.context) - length - 1)

    def _add_unread(self, rows: Rows, asks: list[Ask]) -> None:
        """The tokens committed since the last proposal go in the pass that makes the first guesses, if they fit."""
        room = self._target.limits.rows // len(asks)
        self._advance([(ask.sequence, ask.length - 1) for ask in asks if ask.length - self._read[ask.sequence] > room])
        for ask in asks:
            self._add(rows, ask.sequence, ask.length, picks=1)

    def _advance(self, progress: list[tuple[Sequence, int]]) -> None:
        unread = [(sequence, self._read[sequence], end) for sequence, end in progress]
        for runs in passes(unread, self._target.limits.rows):
            rows = Rows()
            for sequence, _, end in runs:
                self._add(rows, sequence, end, picks=0)
            self._decoder.launch(rows)

    def _add(self, rows: Rows, sequence: Sequence, end: int, picks: int) -> None:
        start, self._read[sequence] = min(self._read[sequence], end - 1), end
        rows.add_run(sequence, start, end, picks)
        self._full.update(sequence.pages[start // PAGE : end // PAGE])
