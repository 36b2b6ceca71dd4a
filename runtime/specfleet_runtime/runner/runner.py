"""Runs plans: draft, verify, commit."""

import time
from collections.abc import Callable

from specfleet_api.stats import EngineStats, StepTime
from specfleet_runtime.drafters.interface import Ask
from specfleet_runtime.models.decoder import Decoder
from specfleet_runtime.models.rows import Rows, slot
from specfleet_runtime.runner.plan import Plan, Result
from specfleet_runtime.runner.planner import Load
from specfleet_runtime.runner.speculator import Speculator
from specfleet_runtime.runner.tree import Tree
from specfleet_runtime.sequence import Sequence


class Runner:
    def __init__(self, decoder: Decoder, speculator: Speculator, stats: EngineStats) -> None:
        self.decoder, self._speculator, self._stats = decoder, speculator, stats
        self._sequences: dict[int, Sequence] = {}

    def submit(self, plan: Plan) -> Callable[[], Result]:
        """Starts a step. Call the handle, which waits for the device, before submitting the next."""
        self._follow(plan)
        if not plan.works:
            return Result
        start = time.perf_counter()
        trees = self._draft(plan)
        self._verify(plan, trees)

        def finish() -> Result:
            result = self._commit(plan, trees)
            self._time_step(plan, trees, time.perf_counter() - start)
            return result

        return finish

    def _follow(self, plan: Plan) -> None:
        for request in plan.released:
            self._speculator.release(self._sequences.pop(request))
        for admission in plan.admitted:
            self._sequences[admission.id] = Sequence(list(admission.tokens), admission.sampling, admission.tenant)
            self._speculator.admit(self._sequences[admission.id])
        for work in plan.works:
            self._sequences[work.id].pages = work.pages

    def _draft(self, plan: Plan) -> list[Tree]:
        if plan.prefills and plan.speculating:
            self._speculator.prefilled([(self._sequences[prefill.id], prefill.end) for prefill in plan.prefills])
        if not plan.decodes:
            return []
        sequences = [self._sequences[decode.id] for decode in plan.decodes]
        asks = [Ask(s, len(s.tokens), decode.depth) for s, decode in zip(sequences, plan.decodes, strict=True)]
        load = Load(len(asks), plan.rows, sum(ask.length for ask in asks))
        return self._speculator.draft(asks, load, plan.node_budget, plan.min_acceptance)

    def _verify(self, plan: Plan, trees: list[Tree]) -> None:
        rows = Rows()
        for decode, tree in zip(plan.decodes, trees, strict=True):
            sequence = self._sequences[decode.id]
            rows.add_nodes(sequence, len(sequence.tokens) - 1, tree.tokens, tree.masks())
        for prefill in plan.prefills:
            sequence = self._sequences[prefill.id]
            rows.add_run(sequence, prefill.start, prefill.end, pick=prefill.end == len(sequence.tokens))
        self.decoder.launch(rows)

    def _commit(self, plan: Plan, trees: list[Tree]) -> Result:
        """Moves each accepted path into place. Rejected nodes need no undoing: they lie past the sequence's end."""
        chosen = (choices[0] for choices in self.decoder.chosen())
        result, moves = Result(), list[tuple[int, int]]()
        for decode, tree in zip(plan.decodes, trees, strict=True):
            sequence, choices = self._sequences[decode.id], [next(chosen) for _ in tree.tokens]
            path, base = tree.accept(lambda node, _, choices=choices: choices[node]), len(sequence.tokens) - 1
            moves += [
                (slot(sequence, base + node), slot(sequence, base + i)) for i, node in enumerate(path) if node != i
            ]
            result[decode.id] = [choices[node] for node in path]
            self._count(len(tree.tokens) - 1, len(path) - 1)
        if moves:
            self.decoder.move(moves)
        result |= {p.id: [next(chosen)] for p in plan.prefills if p.end == len(self._sequences[p.id].tokens)}
        for request, gained in result.items():
            self._sequences[request].tokens += gained
        if plan.decodes:
            self._speculator.committed([(self._sequences[d.id], len(result[d.id])) for d in plan.decodes])
        return result

    def _count(self, drafted: int, accepted: int) -> None:
        self._stats.drafts += drafted > 0
        self._stats.draft_tokens += drafted
        for depth in range(accepted):
            self._stats.accepted_by_depth[depth] += 1

    def _time_step(self, plan: Plan, trees: list[Tree], seconds: float) -> None:
        rows = plan.rows + sum(len(tree.tokens) - 1 for tree in trees)
        context = sum(len(self._sequences[d.id].tokens) for d in plan.decodes) + sum(p.end for p in plan.prefills)
        key = "/".join(str(1 << (size - 1).bit_length()) for size in (rows, context))
        entry = self._stats.step_times.setdefault(key, StepTime())
        entry.count += 1
        entry.seconds += seconds
