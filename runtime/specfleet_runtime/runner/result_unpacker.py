"""The host's half of a commit: turns the integers read from the device into each request's new tokens."""

from specfleet_api.stats import EngineStats
from specfleet_runtime.runner.grammar_stalls import GrammarStalls
from specfleet_runtime.runner.pending_step import BatchedPrefill, PendingStep
from specfleet_runtime.runner.scheduler_output import ModelRunnerOutput, StepOutput
from specfleet_runtime.sampling.params import Logprob
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.drafters.interface import ComputedTokens
from specfleet_runtime.spec_decode.speculator import Speculator
from specfleet_runtime.spec_decode.verify import nodes_of_path


class ResultUnpacker:
    """Extends the sequences, and reports what was committed to the drafters and the statistics."""

    def __init__(self, speculator: Speculator, stalls: GrammarStalls, stats: EngineStats) -> None:
        self._speculator = speculator
        self._stalls = stalls
        self._stats = stats

    def unpack(self, step: PendingStep, entries: list[int]) -> ModelRunnerOutput:
        """`entries` are what the token buffer held at the end of the step."""
        outputs: ModelRunnerOutput = {}
        computed: dict[int, ComputedTokens] = {}
        for index, decode in enumerate(step.decodes):
            if decode.sequence.finish_reason:  # It finished in the step that this one overlapped.
                continue
            outputs[decode.request_id], computed[decode.request_id] = self._unpack_decode(step, index, entries)
        for prefill in step.prefills:
            outputs[prefill.request_id], computed[prefill.request_id] = self._unpack_prefill(step, prefill, entries)

        for request_id, position in step.snapshot_positions.items():
            # A snapshot is good only if the draft tokens before its position were accepted.
            if request_id in outputs and position <= outputs[request_id].num_stored_tokens:
                outputs[request_id] = outputs[request_id]._replace(snapshot_position=position)

        running = [tokens for tokens in computed.values() if tokens.sequence not in step.released]
        self._speculator.observe([tokens for tokens in running if not tokens.sequence.error], step.has_successor)
        if step.decodes:
            num_committed = [(tokens.sequence, len(tokens.rows)) for tokens in running if not tokens.is_prefill]
            self._speculator.record_commit(num_committed, entries, step.has_successor)

        # This comes last, because a drafter may compute its own keys and values as it observes the target's.
        for request_id, tokens in computed.items():
            if tokens.sequence in step.released:
                num_stored_by_drafters = step.released[tokens.sequence]
            else:
                num_stored_by_drafters = self._speculator.num_computed_tokens(tokens.sequence)
            output = outputs[request_id]
            lag = output.num_stored_tokens - num_stored_by_drafters
            if lag > 0:
                outputs[request_id] = output._replace(num_stored_tokens=num_stored_by_drafters, drafter_lag=lag)
        return outputs

    def _unpack_decode(self, step: PendingStep, index: int, entries: list[int]) -> tuple[StepOutput, ComputedTokens]:
        """The output tokens are those that the target sampled after each node of the accepted path."""
        _, sequence, tree, first_row = step.decodes[index]
        if step.accepted_paths_entry is None or len(tree.tokens) == 1:
            path_rows = [first_row]
        else:
            path = nodes_of_path(entries[step.accepted_paths_entry + index])
            path_rows = [first_row + node for node in path]
            self._record_acceptance(num_drafted=len(tree.tokens) - 1, num_accepted=len(path_rows) - 1)

        root_position = len(sequence.tokens) - 1
        output = _extend_sequence(sequence, path_rows, step, entries)
        rows = path_rows[: len(output.tokens)]
        return output, ComputedTokens(sequence, root_position, rows, is_prefill=False, logits_rows=rows)

    def _unpack_prefill(
        self, step: PendingStep, prefill: BatchedPrefill, entries: list[int]
    ) -> tuple[StepOutput, ComputedTokens]:
        sequence = prefill.sequence
        rows = list(prefill.rows)
        prompt_logits_rows = list(prefill.logits_rows)
        output_logits_rows = [prompt_logits_rows.pop()] if prefill.is_last_chunk else []

        if step.logprobs and prompt_logits_rows:
            sequence.prompt_logprobs += [step.logprobs.read_with_rank(entries, row) for row in prompt_logits_rows]

        output = StepOutput(num_stored_tokens=prefill.end)
        if prefill.is_last_chunk:
            output = _extend_sequence(sequence, output_logits_rows, step, entries)
            output = output._replace(prompt_logprobs=tuple(sequence.prompt_logprobs))
            sequence.prompt_logprobs.clear()
            if output_logits_rows[0] in step.unmasked_rows:
                # It got no token. Its last one counts as not computed, and is decoded once the mask is ready.
                self._stalls.add(sequence)
                rows.pop()
                output_logits_rows = []
        return output, ComputedTokens(sequence, prefill.start, rows, is_prefill=True, logits_rows=output_logits_rows)

    def _record_acceptance(self, num_drafted: int, num_accepted: int) -> None:
        self._stats.drafts += 1
        self._stats.draft_tokens += num_drafted
        for depth in range(num_accepted):
            self._stats.accepted_by_depth[depth] += 1


def _extend_sequence(sequence: Sequence, logits_rows: list[int], step: PendingStep, entries: list[int]) -> StepOutput:
    """Appends the tokens that were sampled in these rows, up to the first row that lacked its grammar mask."""
    sampled = []
    for row in logits_rows:
        if row in step.unmasked_rows:
            break
        sampled.append(entries[step.sampled_tokens_entry + row])
    tokens = sequence.extend(sampled)

    logprobs: tuple[Logprob, ...] = ()
    if step.logprobs and sequence.sampling.logprobs is not None:
        logprobs = tuple(step.logprobs.read(entries, row) for row in logits_rows[: len(tokens)])
    num_stored_tokens = len(sequence.tokens) - 1  # The last token has been sampled, and not yet computed.
    return StepOutput(tokens, sequence.finish_reason, sequence.error, logprobs, num_stored_tokens=num_stored_tokens)
