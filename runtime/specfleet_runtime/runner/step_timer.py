"""Times the steps, for `/stats` and to correct the cost model.

The operator compares revisions by their step times at equal work, and the revisions may differ in K. So a step's time
is that of the target model alone, without the drafters', and an overlapped step counts as if it had not overlapped.
"""

import time

from specfleet_api.stats import EngineStats, StepTime
from specfleet_runtime.runner.cost_model import CostCorrection, CostModel
from specfleet_runtime.runner.pending_step import PendingStep
from specfleet_runtime.runner.token_buffer import DeviceTokenBuffer


class StepTimer:
    def __init__(self, token_buffer: DeviceTokenBuffer, stats: EngineStats) -> None:
        self.cost_correction = CostCorrection()
        self._token_buffer = token_buffer
        self._stats = stats
        self._last_end_time = 0.0

    def start(self, step: PendingStep) -> None:
        step.submit_time = time.perf_counter()
        step.start_time = step.submit_time

    def exclude_drafting(self, step: PendingStep, drafting_seconds: float) -> None:
        step.drafting_seconds = drafting_seconds
        if step.is_overlapped:
            step.start_time = time.perf_counter()
        elif self._token_buffer.async_output:
            # The drafters' work may still be queued on the device, so their own estimate of it has to serve.
            step.start_time += drafting_seconds
        else:
            step.start_time = time.perf_counter()
            step.drafting_seconds = step.start_time - step.submit_time

    def mark_launched(self, step: PendingStep) -> None:
        if step.is_overlapped:
            step.launch_seconds = time.perf_counter() - step.start_time

    def stop(self, step: PendingStep, cost_model: CostModel) -> None:
        """Call this as soon as the device has finished, and before the sequences are extended."""
        start_time = step.start_time
        if step.is_overlapped:
            # The device began this step as it ended the last. Without overlap, the launch would have come between.
            start_time = self._last_end_time + step.drafting_seconds - step.launch_seconds
        self._last_end_time = time.perf_counter()
        seconds = max(self._last_end_time - start_time, 0)

        num_tokens = step.batch.num_tokens
        num_context_tokens = sum(len(decode.sequence.tokens) for decode in step.decodes)
        num_context_tokens += sum(prefill.end for prefill in step.prefills)
        bucket = f"{_next_power_of_two(num_tokens)}/{_next_power_of_two(num_context_tokens)}"
        step_time = self._stats.step_times.setdefault(bucket, StepTime())
        step_time.count += 1
        step_time.seconds += seconds

        if step.decodes:  # The correction serves the time-per-token SLO, which does not limit a step of only prefills.
            num_nodes = sum(len(decode.tree.tokens) for decode in step.decodes)
            drafts_per_seq = num_nodes / len(step.decodes) - 1
            estimated_seconds = cost_model.seconds(num_tokens, num_context_tokens, drafts_per_seq)
            self.cost_correction.record(estimated_seconds, seconds - step.launch_seconds)  # No token waited for that.


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
