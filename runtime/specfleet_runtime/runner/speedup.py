"""Measures what speculation is worth: how long the steps took, and how long their tokens would have taken at K = 0.

At K = 0, a step that committed three tokens for each sequence would have been three steps without drafts. Their time
is worked out from the step's own, less its drafting, so it follows the real batch and the machine's speed at that
moment. The cost model says how much of that time the draft tokens added. It was measured on an idle machine, so it is
checked all along against pairs of neighbouring steps, of which the second had no drafts. If no such step comes by
itself, one is made: a *control step*.
"""

import time
from collections import defaultdict, deque
from statistics import median

from specfleet_api.stats import DecodeTimes
from specfleet_runtime.runner.cost_model import CostModel
from specfleet_runtime.runner.pending_step import PendingStep
from specfleet_runtime.runner.scheduler_output import ModelRunnerOutput

STEPS_BETWEEN_CONTROLS = 100
NUM_PAIRS = 31  # The median of this many corrects the cost model, for each size of batch.
PRIOR_PAIRS = (1.0, 1.0)  # These keep a first pair that was disturbed from deciding alone.


class SpeedupMeter:
    def __init__(self, cost_model: CostModel, times: DecodeTimes) -> None:
        self.makes_control_steps = True
        self._cost_model = cost_model
        self._times = times
        self._last_end_time = 0.0
        self._steps_since_pair = 0
        # A step's slowness is its real time over the cost model's. This is the last step's, if it had drafts.
        self._last_slowness: tuple[int, float] | None = None  # with the size class of its batch
        # For each size class, the slowness of steps without drafts over that of the steps just before them.
        self._pairs: defaultdict[int, deque[float]] = defaultdict(lambda: deque(PRIOR_PAIRS, NUM_PAIRS))

    def take_control_step(self) -> bool:
        """Whether the next step must verify no drafts."""
        is_due = self.makes_control_steps and self._steps_since_pair >= STEPS_BETWEEN_CONTROLS
        if is_due:
            self._steps_since_pair = 0
        return is_due

    def record(self, step: PendingStep, outputs: ModelRunnerOutput) -> None:
        """Call this once the step's results are unpacked."""
        now = time.perf_counter()
        # Where several steps are in flight, each is charged only the time since the one before it ended.
        seconds = now - max(step.submit_time, self._last_end_time)
        latency = seconds if step.is_overlapped else now - step.submit_time
        self._last_end_time = now

        num_tokens = [len(outputs[decode.request_id].tokens) for decode in step.decodes if decode.request_id in outputs]
        target_seconds = latency - step.drafting_seconds
        if not num_tokens or target_seconds <= 0:
            self._last_slowness = None
            return

        plain_latency = self._plain_latency(step, target_seconds, tokens_per_seq=sum(num_tokens) / len(num_tokens))
        self._times.seconds += seconds
        self._times.plain_seconds += seconds * plain_latency / latency if step.scheduler_output.k else seconds

    def _plain_latency(self, step: PendingStep, target_seconds: float, tokens_per_seq: float) -> float:
        """The time that steps without drafts would have taken to do this step's work."""
        num_seqs = len(step.decodes)
        num_drafts = sum([len(decode.tree.tokens) for decode in step.decodes]) - num_seqs
        num_plain_tokens = step.batch.num_tokens - num_drafts
        num_context_tokens = sum([len(decode.sequence.tokens) for decode in step.decodes])
        size_class = num_plain_tokens.bit_length()

        estimate = self._cost_model.seconds
        slowness = target_seconds / estimate(step.batch.num_tokens, num_context_tokens, num_drafts / num_seqs)
        if not num_drafts:
            self._record_pair(size_class, slowness)
            return target_seconds
        self._last_slowness = size_class, slowness
        self._steps_since_pair += 1

        # Only the first of those steps would have had this one's prefill chunks.
        first_step = estimate(num_plain_tokens, num_context_tokens)
        later_steps = max(tokens_per_seq - 1, 0) * estimate(num_seqs, num_context_tokens)
        return (first_step + later_steps) * slowness * median(self._pairs[size_class])

    def _record_pair(self, size_class: int, slowness: float) -> None:
        if self._last_slowness and self._last_slowness[0] == size_class:
            self._pairs[size_class].append(slowness / self._last_slowness[1])
            self._steps_since_pair = 0
        self._last_slowness = None
