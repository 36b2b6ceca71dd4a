"""Runs one step of the engine on the device.

1. Draft. The drafters propose a tree of likely next tokens for each decoding sequence. Its root is the sequence's last
   token, so plain decoding is the case of a tree with one node.
2. Verify. The target model runs one forward pass over all the trees and prefill chunks, and samples after every node.
3. Commit. In each tree, the path that agrees with the target is accepted, and its keys and values are moved into place.

`submit` queues all three on the device. `collect` then waits for the device, once, and reads the results. In between,
sampled tokens stay on the device, as `token_buffer.py` explains. The next step can be submitted in between too, as
`overlap.py` explains. A step allocates no device memory.
"""

from collections.abc import Iterable
from itertools import chain

from specfleet_api.stats import EngineStats
from specfleet_runtime.kv_cache.swap import SwapSpace
from specfleet_runtime.runner.grammar_stalls import GrammarStalls
from specfleet_runtime.runner.graph_runner import GraphRunner
from specfleet_runtime.runner.overlap import OverlapPolicy, PendingTokens
from specfleet_runtime.runner.pending_step import PendingStep
from specfleet_runtime.runner.result_unpacker import ResultUnpacker
from specfleet_runtime.runner.scheduler_output import ModelRunnerOutput, NewRequest, PageUpdates, SchedulerOutput
from specfleet_runtime.runner.speedup import SpeedupMeter
from specfleet_runtime.runner.step_timer import StepTimer
from specfleet_runtime.sampling.grammar_manager import GrammarManager
from specfleet_runtime.sampling.logits_processor import LogitsProcessor
from specfleet_runtime.sampling.logprobs import LogprobsProcessor
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.drafters.interface import DraftRequest
from specfleet_runtime.spec_decode.planner import StepLoad
from specfleet_runtime.spec_decode.speculator import Speculator
from specfleet_runtime.spec_decode.tree import DraftTree
from specfleet_runtime.spec_decode.verify import TreeVerifier


class ModelRunner:
    num_stages = 1  # of the pipeline. The engine keeps one step pending for each.

    def __init__(
        self,
        graph_runner: GraphRunner,
        speculator: Speculator,
        overlap: OverlapPolicy,
        swap: SwapSpace,
        grammars: GrammarManager,
        stats: EngineStats,
    ) -> None:
        self.graph_runner = graph_runner
        self.token_buffer = graph_runner.token_buffer
        self.overlap = overlap
        self.swap = swap
        self.grammars = grammars
        self.cost_model = speculator.cost_model
        self.verifier = TreeVerifier(graph_runner)

        self._sequences: dict[int, Sequence] = {}  # the running requests, by id
        self._last_step: PendingStep | None = None
        self._speculator = speculator
        self._logits_processor = LogitsProcessor(graph_runner)
        self._logprobs_processor = LogprobsProcessor(graph_runner)
        self._stalls = GrammarStalls(grammars)
        self._unpacker = ResultUnpacker(speculator, self._stalls, stats)
        self._timer = StepTimer(self.token_buffer, stats)
        self.cost_correction = self._timer.cost_correction
        self.speedup_meter = SpeedupMeter(self.cost_model, stats.decode_times)

    @property
    def can_overlap(self) -> bool:
        """Whether the next step may be submitted before the last is collected."""
        if self._last_step is None or self._last_step.is_empty:
            return False
        return self.overlap.allows_overlap and not self._logits_processor.has_host_masks

    def warm(self) -> None:
        self.verifier.warm()
        self._logprobs_processor.warm()
        self._logits_processor.warm()  # This pins host memory, which any later capture would release.

    def submit(self, scheduler_output: SchedulerOutput, overlapped: bool = False) -> PendingStep:
        """Queues a step. It is `overlapped` if the step before is still pending, which `can_overlap` must allow."""
        step = PendingStep(scheduler_output, is_overlapped=overlapped)
        self._timer.start(step)
        if overlapped:
            self._follow_last_step(scheduler_output)
        self._update_sequences(scheduler_output)

        self._draft(step)
        if not step.is_empty:
            self._launch(step)
        self._last_step = step
        return step

    def collect(self, step: PendingStep) -> ModelRunnerOutput:
        """Waits for the device. Steps are collected once each, in the order in which they were submitted."""
        if step.is_empty:
            return {}
        entries = self.token_buffer.read()
        self._timer.stop(step, self.cost_model)
        outputs = self._unpacker.unpack(step, entries)
        self._logits_processor.record_commit()
        self.speedup_meter.record(step, outputs)
        return outputs

    def _follow_last_step(self, scheduler_output: SchedulerOutput) -> None:
        """Takes from the last step, on the device, whatever this one needs before the host has read it."""
        last_step = self._last_step
        assert last_step
        last_step.has_successor = True
        self.token_buffer.start_async_read()

        pending = PendingTokens(last_step, self.graph_runner, self.verifier)
        if self._speculator.reads_hidden_states:
            self._speculator.save_hidden_states(pending.computed_tokens())
        for request_id in scheduler_output.released_ids:
            sequence = self._sequences[request_id]
            last_step.released[sequence] = self._speculator.num_computed_tokens(sequence)

    def _launch(self, step: PendingStep) -> None:
        """In a pipeline, `DriverModelRunner` puts this off until the earlier stages have run."""
        self._verify(step)
        self._commit(step)
        self._speculator.score_drafts()  # These are drafts of earlier steps, scored while the device is busy.

    def _draft(self, step: PendingStep) -> None:
        """Gets a tree for each sequence that can decode, and builds the step's batch."""
        scheduler_output = step.scheduler_output
        decoding, step.draft_mask_seconds = self._stalls.drop_unready(self._sequences_to_decode(scheduler_output))
        trees = self._propose_trees(step, list(decoding.values()))
        if not (decoding or scheduler_output.prefills):
            return

        self._speculator.catch_up(scheduler_output.k > 0)
        self._timer.exclude_drafting(step, self._speculator.drafting_seconds if decoding else 0.0)

        for (request_id, sequence), tree in zip(decoding.items(), trees, strict=True):
            step.add_decode(request_id, sequence, tree)
        if self.graph_runner.cache.layout.num_state_pages:
            step.add_output_snapshots()
        for prefill in scheduler_output.prefills:
            step.add_prefill(prefill, self._sequences[prefill.request_id])

    def _verify(self, step: PendingStep) -> None:
        """Runs the target model, and samples a token after each node and after each finished prefill."""
        sampled_trees = self._logits_processor.resolve_drafts_for_masks(step.sampled_trees)
        self.graph_runner.launch(step.batch)
        self._timer.mark_launched(step)
        step.unmasked_rows = self._logits_processor.resample(sampled_trees, step.draft_mask_seconds)
        step.logprobs = self._logprobs_processor.compute(step.batch)

    def _commit(self, step: PendingStep) -> None:
        """Accepts a path in each tree, and appends the paths and the sampled tokens to the token buffer."""
        trees = [decode.tree for decode in step.decodes]
        if any(len(tree.tokens) > 1 for tree in trees):
            accepted_paths = self.verifier.commit(trees, step.batch.tree_masks)
            step.accepted_paths_entry = self.token_buffer.append(accepted_paths)
        step.sampled_tokens_entry = self.token_buffer.append(self.graph_runner.sampled_tokens)

    def _propose_trees(self, step: PendingStep, sequences: list[Sequence]) -> list[DraftTree]:
        if not sequences:
            return []

        scheduler_output = step.scheduler_output
        requests = []
        for sequence in sequences:
            prefix_len = sequence.min_length
            shift = sequence.pending_shift
            # A step yields one token more than the draft tokens that it accepts.
            max_depth = min(scheduler_output.k, max(sequence.max_length - prefix_len - shift.limit - 1, 0))
            requests.append(DraftRequest(sequence, prefix_len, max_depth, shift=shift))

        num_prefill_tokens = sum(prefill.end - prefill.start for prefill in scheduler_output.prefills)
        load = StepLoad(
            num_decode_seqs=len(sequences),
            num_tokens=len(sequences) + num_prefill_tokens,
            num_context_tokens=sum(request.prefix_len for request in requests),
        )
        max_draft_tokens = 0 if self.speedup_meter.take_control_step() else scheduler_output.max_draft_tokens
        trees = self._speculator.draft(
            requests,
            load,
            max_draft_tokens,
            scheduler_output.min_acceptance,
            scheduler_output.max_step_seconds,
            skipped=self._sequences_without_drafts(step, sequences),
            is_overlapped=step.is_overlapped,
        )
        self.overlap.record_step(requests if max_draft_tokens else [], trees, load)
        return trees

    def _sequences_without_drafts(self, step: PendingStep, sequences: list[Sequence]) -> set[Sequence]:
        """Drafters cannot follow a sequence that sat out the last step, or a prefill that they have not observed."""
        skipped = self._stalls.resume(sequences)
        if step.is_overlapped and self._last_step:
            skipped.update(prefill.sequence for prefill in self._last_step.prefills)
            skipped.update([sequence for sequence in sequences if not sequence.pending_tokens])
        return skipped

    def _sequences_to_decode(self, scheduler_output: SchedulerOutput) -> dict[int, Sequence]:
        """The scheduler works a step ahead, so it may have scheduled a sequence that has ended, or is about to."""
        decoding = {}
        for decode in scheduler_output.decodes:
            sequence = self._sequences[decode.request_id]
            if not sequence.has_ended and sequence.min_length < sequence.max_length:
                decoding[decode.request_id] = sequence
        return decoding

    def _update_sequences(self, scheduler_output: SchedulerOutput) -> None:
        """Applies the scheduler's changes to the running batch and to its pages."""
        self._speculator.invalidate_pages(scheduler_output.new_pages)
        for request_id in scheduler_output.released_ids:
            self._remove_sequence(request_id)

        self.swap.start(scheduler_output.swap_out, scheduler_output.swap_in)
        token_pages = (page for work in scheduler_output.scheduled for page in work.page_table)
        if scheduler_output.page_updates is None:
            self.swap.wait(token_pages)
        else:
            self._update_attached_pages(scheduler_output, scheduler_output.page_updates, token_pages)

        for request in scheduler_output.new_requests:
            self._add_sequence(request)
        for work in scheduler_output.scheduled:
            self._sequences[work.request_id].page_table = work.page_table

    def _update_attached_pages(
        self, scheduler_output: SchedulerOutput, updates: PageUpdates, token_pages: Iterable[int]
    ) -> None:
        self.graph_runner.attach_pages(updates)
        self.swap.wait(self.graph_runner.with_attached_pages(token_pages))
        snapshots = (work.snapshot.copies for work in scheduler_output.scheduled if work.snapshot)
        self.swap.wait(copy.target for copies in chain(snapshots, [updates.state_restores]) for copy in copies)
        self.graph_runner.copy_states(updates.state_restores)

    def _add_sequence(self, request: NewRequest) -> None:
        sequence = Sequence(
            tokens=[*request.prompt_tokens, *request.output_tokens],
            sampling=request.sampling,
            max_length=request.max_length,
            stop_tokens=request.stop_tokens,
            tenant=request.tenant,
            may_learn=request.may_learn,
            num_prompt_tokens=len(request.prompt_tokens),
        )
        self._sequences[request.request_id] = sequence
        # A request that was aborted after it was scheduled has already lost its grammar state.
        self._logits_processor.add_sequence(sequence, self.grammars.states.get(request.request_id))
        self._speculator.add_sequence(sequence)

    def _remove_sequence(self, request_id: int) -> None:
        sequence = self._sequences.pop(request_id)
        self._logits_processor.remove_sequence(sequence)
        self._stalls.discard(sequence)
        self._speculator.remove_sequence(sequence)
