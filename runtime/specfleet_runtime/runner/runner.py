"""Runs plans: draft, verify, commit. The host queues all three, and waits for the device once, at the end."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from specfleet_api.stats import EngineStats, StepTime
from specfleet_runtime.drafters.interface import Ask
from specfleet_runtime.models.decoder import Decoder
from specfleet_runtime.models.rows import Rows
from specfleet_runtime.runner.acceptance import Committer, path_of
from specfleet_runtime.runner.plan import Plan, Prefill, Result
from specfleet_runtime.runner.planner import Load
from specfleet_runtime.runner.speculator import Speculator
from specfleet_runtime.runner.tree import Tree
from specfleet_runtime.sequence import Sequence


@dataclass(frozen=True)
class _Step:
    decoding: dict[int, Sequence]
    trees: list[Tree]
    prefills: tuple[Prefill, ...]
    paths: int | None  # where the accepted ranks are on the board, if there were guesses
    started: float


class Runner:
    def __init__(self, decoder: Decoder, speculator: Speculator, stats: EngineStats) -> None:
        self.decoder, self.board, self.committer = decoder, decoder.board, Committer(decoder)
        self._speculator, self._stats = speculator, stats
        self._sequences: dict[int, Sequence] = {}

    def submit(self, plan: Plan) -> Callable[[], Result]:
        """Starts a step. Call the handle, which waits for the device, before submitting the next."""
        started, decoding = time.perf_counter(), self._follow(plan)
        if not (decoding or plan.prefills):
            return Result
        sequences = list(decoding.values())
        trees = self._draft(plan, sequences)
        # Only the target's time is recorded, so that revisions at different K can be compared at equal work.
        started = started + self._speculator.drafting_seconds * bool(trees) if self.board.blind else time.perf_counter()
        self._verify(plan, sequences, trees)
        guessed = any(len(tree.tokens) > 1 for tree in trees)
        paths = self.board.post(self.committer.commit(sequences, trees)) if guessed else None
        choices = self.board.post(self.decoder.chosen)
        self._speculator.learn()  # from earlier steps, while the device works
        return lambda: self._collect(_Step(decoding, trees, plan.prefills, paths, started), choices)

    def _follow(self, plan: Plan) -> dict[int, Sequence]:
        for id in plan.released:
            self._speculator.release(self._sequences.pop(id))
        for new in plan.admitted:
            self._sequences[new.id] = Sequence(list(new.tokens), new.sampling, new.limit, new.stop_tokens, new.tenant)
            self._speculator.admit(self._sequences[new.id])
        for work in plan.works:
            self._sequences[work.id].pages = work.pages
        return {work.id: self._sequences[work.id] for work in plan.decodes if not self._sequences[work.id].finish}

    def _draft(self, plan: Plan, sequences: list[Sequence]) -> list[Tree]:
        if plan.prefills:  # even at K=0, or a probe would have to read a whole prompt while every answer waited
            self._speculator.prefilled([(self._sequences[prefill.id], prefill.end) for prefill in plan.prefills])
        if not sequences:
            return []
        asks = [Ask(s, len(s.tokens), min(plan.k, s.limit - len(s.tokens) - 1)) for s in sequences]
        rows = len(asks) + sum(prefill.end - prefill.start for prefill in plan.prefills)
        load = Load(len(asks), rows, sum(ask.length for ask in asks))
        return self._speculator.draft(asks, load, plan.node_budget, plan.min_acceptance)

    def _verify(self, plan: Plan, sequences: list[Sequence], trees: list[Tree]) -> None:
        rows = Rows()
        for sequence, tree in zip(sequences, trees, strict=True):
            rows.add_nodes(sequence, len(sequence.tokens) - 1, tree.tokens, tree.masks())
        for prefill in plan.prefills:
            sequence = self._sequences[prefill.id]
            rows.add_run(sequence, prefill.start, prefill.end, pick=prefill.end == len(sequence.tokens))
        self.decoder.launch(rows)

    def _collect(self, step: _Step, pick: int) -> Result:
        entries, gains = self.board.read(), dict[int, list[int]]()
        self._record_time(step)
        for index, (id, tree) in enumerate(zip(step.decoding, step.trees, strict=True)):
            path = [0] if step.paths is None else path_of(entries[step.paths + index])
            gains[id], pick = [entries[pick + node] for node in path], pick + len(tree.tokens)
            self._record_acceptance(len(tree.tokens) - 1, len(path) - 1)
        ready = [prefill.id for prefill in step.prefills if prefill.end == len(self._sequences[prefill.id].tokens)]
        gains |= {id: [token] for id, token in zip(ready, entries[pick:], strict=True)}
        result = {id: (self._sequences[id].extend(gains[id]), self._sequences[id].finish) for id in gains}
        if step.decoding:
            self._speculator.committed([(s, len(result[id][0])) for id, s in step.decoding.items()], entries)
        return result

    def _record_acceptance(self, drafted: int, accepted: int) -> None:
        self._stats.drafts += drafted > 0
        self._stats.draft_tokens += drafted
        for depth in range(accepted):
            self._stats.accepted_by_depth[depth] += 1

    def _record_time(self, step: _Step) -> None:
        rows = sum(len(tree.tokens) for tree in step.trees) + sum(p.end - p.start for p in step.prefills)
        context = sum(len(s.tokens) for s in step.decoding.values()) + sum(p.end for p in step.prefills)
        key = "/".join(str(1 << (size - 1).bit_length()) for size in (rows, context))
        entry = self._stats.step_times.setdefault(key, StepTime())
        entry.count += 1
        entry.seconds += max(time.perf_counter() - step.started, 0)
